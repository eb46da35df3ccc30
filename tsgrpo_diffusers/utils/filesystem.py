"""Writing files and directories so that an interruption, a full disk or a second process loses nothing."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

type PathLike = str | os.PathLike[str]

PARTIAL_PREFIX = ".partial-"
LOCK_FILE = ".tsgrpo.lock"


def to_path(path: PathLike) -> Path:
    """Return `path` with a leading `~` expanded, as a shell would."""
    return Path(path).expanduser()


class InputGuard:
    """Refuses to let a writer replace or delete one of its inputs, under any spelling or link.

    Args:
        inputs: Files and directories that the job reads. Those that do not exist are ignored.
    """

    def __init__(self, inputs: Iterable[PathLike]) -> None:
        self._inputs = {_get_identity(path): path for path in map(Path, inputs) if os.path.exists(path)}

    def is_input(self, path: Path) -> bool:
        """Return whether `path` is one of the inputs."""
        return os.path.exists(path) and _get_identity(path) in self._inputs

    def check_output(self, path: Path) -> None:
        """Raise `ValueError` if `path` is one of the inputs."""
        if self.is_input(path):
            raise ValueError(f"The output {path} would replace the input {self._inputs[_get_identity(path)]}.")


@contextmanager
def atomic_file(path: Path, mode: int | None = None) -> Iterator[Path]:
    """Yield a hidden path to write to, which becomes `path` only if the block succeeds.

    Args:
        path: The destination. Its parent directories are created.
        mode: Permission bits of the file that the content comes from. The result is no more open than that.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = _get_partial_path(path)
    try:
        partial_path.touch(0o666 if mode is None else mode & 0o666 | 0o600)
        yield partial_path
        _sync_file(partial_path)
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, as UTF-8."""
    with atomic_file(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


@contextmanager
def staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden directory in `parent`, which is deleted after the block unless the block has renamed it.

    Raises:
        OSError: If a write fails. torch and safetensors report a full disk with other exception types.
    """
    staging_path = _get_partial_path(parent / "directory")
    try:
        staging_path.mkdir(parents=True)
        yield staging_path
    except FileExistsError:
        raise
    except (OSError, SafetensorError, RuntimeError) as error:
        free_space = f" The disk has {shutil.disk_usage(parent).free >> 20} MiB free." if parent.is_dir() else ""
        raise OSError(f"{parent} could not be written: {error}.{free_space}") from error
    finally:
        shutil.rmtree(staging_path, ignore_errors=True)


def list_files(directory: Path) -> list[Path]:
    """Return the paths of all files under `directory`, relative to it and sorted."""
    return sorted(path.relative_to(directory) for path in directory.rglob("*") if path.is_file())


def sync_directory(directory: Path) -> None:
    """Flush every file under `directory` to the disk."""
    for name in list_files(directory):
        _sync_file(directory / name)


def delete_files(directory: Path, names: Iterable[Path]) -> None:
    """Delete files by their names relative to `directory`, and the subdirectories that this leaves empty."""
    for name in names:
        (directory / name).unlink(missing_ok=True)
        for parent in name.parents[:-1]:
            if (directory / parent).is_dir() and not any((directory / parent).iterdir()):
                (directory / parent).rmdir()


def delete_directory(directory: Path) -> None:
    """Delete `directory`. It is renamed first, so that an interruption leaves no incomplete copy under its name."""
    shutil.rmtree(directory.rename(_get_partial_path(directory)))


def check_empty_directory(directory: Path, advice: str, ignored_names: Iterable[str] = ()) -> None:
    """Raise `FileExistsError` with `advice` if `directory` holds anything but our lock and incomplete writes."""
    if not directory.exists():
        return
    ignored_names = {LOCK_FILE, *ignored_names}
    if not directory.is_dir() or any(
        path.name not in ignored_names and not path.name.startswith(PARTIAL_PREFIX) for path in directory.iterdir()
    ):
        raise FileExistsError(f"{directory} already exists and is not empty. {advice}")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and exclude other writers during the block. One thread may nest this context.

    Raises:
        FileExistsError: If another process holds the lock.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory.resolve() / LOCK_FILE, blocking=False, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise FileExistsError(f"Another run is writing to {directory}. Choose another directory.") from None
    try:
        if lock.lock_counter == 1:
            for abandoned_directory in directory.glob(f"{PARTIAL_PREFIX}{'[0-9a-f]' * 12}"):
                shutil.rmtree(abandoned_directory, ignore_errors=True)
        yield
    finally:
        lock.release()


def _get_identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _get_partial_path(path: Path) -> Path:
    return path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}{path.suffix}")


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
