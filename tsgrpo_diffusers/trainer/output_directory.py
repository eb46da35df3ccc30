"""A run's `output_dir`. Only files that this package wrote are ever deleted from it, and never an input."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..loaders.model_card import delete_card
from ..loaders.model_files import (
    ADAPTER_FILE,
    MODEL_INDEX_FILE,
    list_adapter_files,
    list_pipeline_files,
    read_json_object,
)
from ..utils.filesystem import (
    InputGuard,
    PathLike,
    check_empty_directory,
    delete_directory,
    delete_files,
    list_files,
    staging_directory,
    sync_directory,
    to_path,
)
from .callbacks import LOG_DIRECTORY
from .checkpointing import OPTIMIZER_FILE, STATE_FILE
from .report import REPORT_FILES
from .serialization import REFERENCE_FILE


def list_checkpoints(directory: Path) -> dict[int, Path]:
    """Return the directories named `checkpoint-N` by step, oldest first, whoever wrote them."""
    matches = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in directory.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), directory / match[0]) for match in matches if match))


def find_checkpoint(resume_from_checkpoint: PathLike | bool | None, output_dir: Path) -> Path | None:
    """Return the checkpoint that `resume_from_checkpoint` names: itself, or the newest one of a run.

    Raises:
        FileNotFoundError: If there is none.
    """
    if not resume_from_checkpoint:
        return None
    directory = output_dir if resume_from_checkpoint is True else to_path(resume_from_checkpoint)
    if (directory / STATE_FILE).exists():
        return directory
    checkpoints = [path for path in list_checkpoints(directory).values() if _list_model_files(path)]
    if not checkpoints:
        raise FileNotFoundError(f"There is no checkpoint to resume from in {directory}.")
    return checkpoints[-1]


class OutputDirectory:
    """Decides what a run may replace, and replaces it only once the run has something to save.

    Args:
        path: The directory.
        input_guard: The run's inputs.
    """

    def __init__(self, path: Path, input_guard: InputGuard) -> None:
        self.path, self.input_guard = path, input_guard
        self._obsolete_checkpoints: list[Path] = []
        self._obsolete_files: list[Path] = []

    @property
    def holds_earlier_run(self) -> bool:
        """Whether the next save will delete the results of an earlier run."""
        return bool(self._obsolete_checkpoints or self._obsolete_files)

    def contains_checkpoint(self, checkpoint: Path | None) -> bool:
        """Return whether `checkpoint` is a direct child of this directory."""
        return checkpoint is not None and checkpoint.resolve().parent == self.path.resolve()

    def prepare(self, checkpoint: Path | None, steps: range, overwrite: bool, is_lora: bool) -> None:
        """Verify that a run can use the directory, and note what it will replace. Nothing changes yet.

        Args:
            checkpoint: The checkpoint that the run resumes from.
            steps: The steps that it may save.
            overwrite: Whether the user allows an earlier run to be replaced.
            is_lora: Whether it saves an adapter.

        Raises:
            FileExistsError: If it would replace an earlier run without `overwrite`, or another program's files.
            ValueError: If it would replace one of its inputs.
        """
        continues_run = self.contains_checkpoint(checkpoint)
        self.input_guard.check_output(self.path)
        if not (overwrite or continues_run):
            advice = "Choose another `output_dir`, or set `resume_from_checkpoint` or `overwrite_output_dir`."
            check_empty_directory(self.path, advice, ignored_names=[LOG_DIRECTORY])

        obsolete_checkpoints = []
        for step, path in list_checkpoints(self.path).items():
            if continues_run and step < steps.start:
                continue
            if _is_own_checkpoint(path):
                obsolete_checkpoints.append(path)
            elif step in steps:
                raise FileExistsError(
                    f"{path} holds files that this trainer did not write. Choose another `output_dir`."
                )
        if obsolete_checkpoints and not overwrite:
            raise FileExistsError(
                f"Resuming from {checkpoint} would replace {obsolete_checkpoints[-1]}. "
                "Choose another `output_dir`, or set `overwrite_output_dir`."
            )

        model_files = _list_model_files(self.path)
        for name in [MODEL_INDEX_FILE, *[ADAPTER_FILE] * is_lora]:
            if (self.path / name).exists() and Path(name) not in model_files:
                raise FileExistsError(f"{self.path / name} belongs to another model. Choose another `output_dir`.")
        replaces_model = bool(obsolete_checkpoints) or not continues_run
        report_files = [name for name in REPORT_FILES if (self.path / name).exists()]
        obsolete_files = [*model_files, *report_files] if replaces_model else []
        for path in {*obsolete_checkpoints, *(self.path / name.parts[0] for name in obsolete_files)}:
            self.input_guard.check_output(path)
        self._obsolete_checkpoints, self._obsolete_files = obsolete_checkpoints, obsolete_files

    def delete_earlier_run(self) -> None:
        """Delete what `prepare` found to be obsolete."""
        if self._obsolete_files:
            delete_files(self.path, self._obsolete_files)
            delete_card(self.path)
        for path in self._obsolete_checkpoints:
            delete_directory(path)
        self._obsolete_checkpoints, self._obsolete_files = [], []

    def get_checkpoint_path(self, step: int) -> Path:
        """Return the directory of the checkpoint at `step`."""
        return self.path / f"checkpoint-{step}"

    @contextmanager
    def create_checkpoint(self, step: int) -> Iterator[Path]:
        """Yield a staging directory, which becomes the checkpoint at `step` only if the block succeeds."""
        with staging_directory(self.path) as staging_path:
            yield staging_path
            sync_directory(staging_path)
            self.delete_earlier_run()
            staging_path.rename(self.get_checkpoint_path(step))

    def rotate_checkpoints(self, limit: int, best_step: int | None) -> None:
        """Delete this run's checkpoints other than the newest `limit`, the best one and any that is an input."""
        checkpoints = [(step, path) for step, path in list_checkpoints(self.path).items() if _is_own_checkpoint(path)]
        for step, path in checkpoints[:-limit]:
            if step != best_step and not self.input_guard.is_input(path):
                delete_directory(path)


def _list_model_files(directory: Path) -> list[Path]:
    return [*list_pipeline_files(directory), *list_adapter_files(directory)]


def _is_own_checkpoint(directory: Path) -> bool:
    """Return whether this package wrote the directory, and nothing has been added to it."""
    if directory.is_symlink() or "format_version" not in read_json_object(directory / STATE_FILE):
        return False
    own_files = {*_list_model_files(directory), *map(Path, (STATE_FILE, OPTIMIZER_FILE, REFERENCE_FILE))}
    return own_files.issuperset(name for name in list_files(directory) if name.name != ".DS_Store")
