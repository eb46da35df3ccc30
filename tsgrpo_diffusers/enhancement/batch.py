"""Enhancing many files, with reading and writing overlapped with the model."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch

from ..photos.formats import FORMATS, RAW_SUFFIXES
from ..photos.photo import Metadata, Photo, PhotoError
from ..photos.preview import downscale_photo
from ..photos.reading import read_photo
from ..photos.writing import write_photo
from ..pipelines.pipeline_lighten_diffusion import LightenDiffusionPipeline
from ..utils.devices import is_out_of_memory, select_device
from ..utils.errors import summarize_error
from ..utils.filesystem import PathLike
from ..utils.imports import MissingExtraError
from ..utils.prefetch import prefetch
from . import enhance_photo
from .options import EnhancementOptions
from .tasks import Task, is_video
from .video import enhance_video

COMPARISON_SIZE = 1600


@dataclass(frozen=True)
class Outcome:
    """The result of one task."""

    task: Task
    error: str | None = None
    """The file's name and the cause, if the task failed."""
    needs_extra: bool = False
    """Whether the cause is a package that is not installed."""
    omitted_content: tuple[str, ...] = ()
    """What the input has and the output lacks."""


def load_pipeline(
    model: PathLike,
    base_model: PathLike | None = None,
    device: str | None = None,
    dtype: str = "float32",
    revision: str | None = None,
) -> LightenDiffusionPipeline:
    """Load a model onto `device`, which is by default the accelerator if there is one."""
    target_device = select_device(device)
    pipeline = LightenDiffusionPipeline.from_pretrained(
        model, base_model=base_model, dtype=getattr(torch, dtype), revision=revision
    )
    return pipeline.to(target_device)


def enhance_files(
    pipeline: LightenDiffusionPipeline, tasks: Sequence[Task], options: EnhancementOptions, overwrite: bool = False
) -> Iterator[Outcome]:
    """Run each task in order, and yield its outcome. A task that fails does not stop the others.

    Raises:
        ValueError: If the model lacks one of the adjustments in `options`.
    """
    pipeline.autoencoder.check_adjustments(options.adjustments)
    pipeline_kwargs = asdict(options.adjustments) | {"tone_from": options.tone}

    def run_model() -> Iterator[tuple[Task, Photo, Photo] | Outcome]:
        for task, future in zip(tasks, prefetch(_read_source, tasks), strict=True):
            try:
                if (photo := future.result()) is None:
                    yield Outcome(task, omitted_content=enhance_video(pipeline, task.source, task.output, options))
                else:
                    yield task, photo, enhance_photo(pipeline, photo, options.strength, options.seed, **pipeline_kwargs)
            except Exception as error:
                yield _describe_failure(task, error)

    def write_result(result: tuple[Task, Photo, Photo] | Outcome) -> Outcome:
        if isinstance(result, Outcome):
            return result
        task, before, after = result
        try:
            if overwrite or not task.output.exists():
                write_photo(after, task.output)
            if task.comparison and (overwrite or not task.comparison.exists()):
                write_photo(create_comparison(before, after), task.comparison)
        except Exception as error:
            return _describe_failure(task, error)
        return Outcome(task, omitted_content=before.omitted_content)

    return (future.result() for future in prefetch(write_result, run_model()))


def create_comparison(before: Photo, after: Photo) -> Photo:
    """Place small copies side by side. A comparison is for sharing, so its only metadata is its color encoding."""
    halves, metadata = [downscale_photo(photo, COMPARISON_SIZE) for photo in (before, after)], before.metadata
    return replace(
        before,
        rgb=np.hstack([half.rgb for half in halves]),
        alpha=None if before.alpha is None else np.hstack([half.alpha for half in halves if half.alpha is not None]),
        metadata=Metadata(metadata.icc_profile, metadata.cicp, metadata.gamma),
    )


def _read_source(task: Task) -> Photo | None:
    """Return the task's image, or `None` for a video, which is streamed."""
    if is_video(task.source):
        return None
    if task.source.exists() and task.source.suffix.lower() not in {*FORMATS, *RAW_SUFFIXES}:
        raise PhotoError(f"{task.source}: not a supported format ({', '.join(sorted(FORMATS))})")
    return read_photo(task.source)


def _describe_failure(task: Task, error: Exception) -> Outcome:
    if isinstance(error, PhotoError | MissingExtraError):
        return Outcome(task, str(error), needs_extra=isinstance(error, MissingExtraError))
    if is_out_of_memory(error):
        return Outcome(task, f"{task.source}: there is not enough memory to enhance it")
    return Outcome(task, f"{task.source}: {type(error).__name__}: {summarize_error(error)}")
