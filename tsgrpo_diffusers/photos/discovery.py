"""Finding image files in a directory tree."""

from collections.abc import Callable, Container
from pathlib import Path

from ..utils.filesystem import PathLike, to_path
from .formats import FORMATS, IMAGE_SUFFIXES

SYSTEM_DIRECTORIES = {
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot"),  # Synology and QNAP
    *("$recycle.bin", "system volume information", "__macosx", "lost+found"),
}
"""Lowercase names of directories that hold thumbnails, deleted files or file system data."""


def find_files(
    directory: PathLike, suffixes: Container[str] = IMAGE_SUFFIXES, on_error: Callable[[OSError], None] | None = None
) -> list[Path]:
    """List files recursively in a stable order. Links are followed; hidden and system directories are skipped.

    Args:
        directory: The root of the search.
        suffixes: The lowercase suffixes to list.
        on_error: Receives the error of each unreadable directory. By default, the error is raised.

    Returns:
        The matching paths.

    Raises:
        FileNotFoundError: If `directory` is not a directory.
    """

    def search(parent: Path, ancestors: frozenset[Path]) -> list[Path]:
        if parent.resolve() in ancestors:
            return []
        try:
            children = sorted(parent.iterdir())
        except OSError as error:
            if on_error is None:
                raise
            on_error(error)
            return []
        paths = []
        for path in children:
            if path.name.startswith(".") or path.name.lower() in SYSTEM_DIRECTORIES:
                continue
            if path.is_dir():
                paths += search(path, ancestors | {parent.resolve()})
            elif path.suffix.lower() in suffixes:
                paths.append(path)
        return paths

    root = to_path(directory)
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a directory." if root.exists() else f"{root} does not exist.")
    return search(root, frozenset())


def find_images(directory: PathLike) -> list[Path]:
    """List the images under `directory`, and raise `ValueError` if there are none."""
    paths = find_files(directory)
    if not paths:
        raise ValueError(f"There are no images in {directory}. Expected one of: {', '.join(sorted(FORMATS))}.")
    return paths
