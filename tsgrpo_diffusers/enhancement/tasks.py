"""The output path of each input file. Whatever could lose a file is refused here, before any work starts."""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..photos.discovery import find_files
from ..photos.formats import FORMATS, IMAGE_SUFFIXES, RAW_SUFFIXES, VIDEO_FORMATS, VIDEO_SUFFIXES
from ..utils.filesystem import InputGuard

MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES


@dataclass(frozen=True)
class Task:
    """One input file and its outputs."""

    source: Path
    output: Path
    comparison: Path | None = None

    @property
    def targets(self) -> list[Path]:
        """The files to write."""
        return [self.output, self.comparison] if self.comparison else [self.output]


def is_video(path: Path) -> bool:
    """Return whether the suffix is that of a video, supported or not."""
    return path.suffix.lower() in VIDEO_SUFFIXES


def build_enhancement_tasks(
    inputs: Sequence[Path],
    output: Path,
    *,
    suffix: str | None = None,
    compare: bool = False,
    overwrite: bool = False,
    other_inputs: Sequence[Path] = (),
    on_error: Callable[[OSError], None] | None = None,
) -> list[Task]:
    """Return one task for each image, RAW file and video.

    Args:
        inputs: Files, and directories to search recursively.
        output: A directory, or a file name for a single input.
        suffix: Converts images to this format. By default an image keeps its format, and a RAW file becomes a TIFF.
        compare: Whether each image also gets a side-by-side comparison.
        overwrite: Whether existing outputs will be replaced.
        other_inputs: Further files that no output may replace.
        on_error: Receives the error of each unreadable directory.

    Raises:
        ValueError: If there is no input, an output would replace an input, or two outputs would have the same name.
    """
    if output.suffix.lower() in MEDIA_SUFFIXES:
        outputs = [(_get_single_source(inputs, output, suffix), output)]
    elif output.exists() and not output.is_dir():
        raise ValueError(f"{output} is a file, and cannot be the output directory.")
    else:
        outputs = _convert_suffixes(
            [(source, output / name) for source, name in _list_sources(inputs, on_error)], suffix
        )
        # With `overwrite`, earlier results stay inputs, and so are protected: nothing proves that they are results.
        outputs = outputs if overwrite else _drop_earlier_results(outputs)
    if not outputs:
        raise ValueError(f"There are no images or videos in {', '.join(map(str, inputs))}.")
    tasks = [
        Task(source, path, _get_comparison_path(path) if compare and not is_video(source) else None)
        for source, path in outputs
    ]
    _validate_targets(tasks, other_inputs)
    return tasks


def _get_comparison_path(output: Path) -> Path:
    return output.with_suffix(f".compare{output.suffix}")


def _resolve_parent(path: Path) -> Path:
    return path.parent.resolve() / path.name


def _get_collision_key(path: Path) -> str:
    """Memory cards, Windows and macOS do not distinguish names by case, or by how an accent is encoded."""
    return unicodedata.normalize("NFC", os.fspath(path.resolve())).casefold()


def _get_single_source(inputs: Sequence[Path], output: Path, suffix: str | None) -> Path:
    if len(inputs) > 1 or inputs[0].is_dir():
        raise ValueError(f"{output} names one file, so there must be one input file. Give a directory as the output.")
    formats = VIDEO_FORMATS if is_video(inputs[0]) else FORMATS
    if output.suffix.lower() not in formats:
        raise ValueError(f"{inputs[0]} cannot be written as {output.suffix}. Use one of {', '.join(sorted(formats))}.")
    if suffix and FORMATS[suffix] != formats[output.suffix.lower()]:
        raise ValueError(f"The format {suffix} contradicts the name {output}.")
    return inputs[0]


def _list_sources(inputs: Sequence[Path], on_error: Callable[[OSError], None] | None) -> list[tuple[Path, Path]]:
    """Return each file, and its name relative to the output directory."""
    has_several_directories = sum(path.is_dir() for path in set(inputs)) > 1
    sources = []
    for path in inputs:
        if path.is_dir():
            prefix = Path(Path(os.path.abspath(path)).name if has_several_directories else "")
            sources += [(file, prefix / file.relative_to(path)) for file in find_files(path, MEDIA_SUFFIXES, on_error)]
        elif path.suffix.lower() in MEDIA_SUFFIXES or not path.exists():
            sources.append((path, Path(path.name)))
    return list(dict.fromkeys(sources))


def _convert_suffixes(outputs: list[tuple[Path, Path]], suffix: str | None) -> list[tuple[Path, Path]]:
    """Give each output its suffix. A RAW file keeps its own as well where a JPEG beside it has the same name."""

    def convert(path: Path) -> Path:
        if path.suffix.lower() in RAW_SUFFIXES:
            return path.with_suffix(suffix or ".tif")
        return path.with_suffix(suffix) if suffix and path.suffix.lower() in FORMATS else path

    name_counts = Counter(_get_collision_key(convert(path)) for _, path in outputs)
    converted = []
    for source, path in outputs:
        target = convert(path)
        keeps_raw_suffix = path.suffix.lower() in RAW_SUFFIXES and name_counts[_get_collision_key(target)] > 1
        converted.append((source, path.with_name(path.name + target.suffix) if keeps_raw_suffix else target))
    return converted


def _drop_earlier_results(outputs: list[tuple[Path, Path]]) -> list[tuple[Path, Path]]:
    """Leave out the sources that are outputs of other sources, as when the output directory is inside the input."""
    result_paths: set[Path] = set()
    earlier_results = set()
    for source, path in sorted(outputs, key=lambda entry: len(entry[0].parts)):
        if _resolve_parent(source) in result_paths:
            earlier_results.add(source)
        elif path.resolve() != source.resolve():
            result_paths |= {_resolve_parent(path), _resolve_parent(_get_comparison_path(path))}
    return [(source, path) for source, path in outputs if source not in earlier_results]


def _validate_targets(tasks: list[Task], other_inputs: Sequence[Path]) -> None:
    input_guard = InputGuard([*(task.source for task in tasks), *other_inputs])
    sources_by_target: dict[str, Path] = {}
    for task in tasks:
        for target in task.targets:
            input_guard.check_output(target)
            if (key := _get_collision_key(target)) in sources_by_target:
                raise ValueError(f"{sources_by_target[key]} and {task.source} would both be written to {target}.")
            sources_by_target[key] = task.source
