"""The files of an evaluation: each dark image with its set, its reference and other tools' outputs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..data.layouts import ImageSet, find_image_sets, index_images, pair_images
from ..photos.discovery import find_files, find_images
from ..utils.filesystem import PathLike, to_path


@dataclass(frozen=True)
class Sample:
    """One dark image and its counterparts."""

    name: str
    set_name: str
    dark: Path
    reference: Path | None
    outputs: dict[str, Path]
    """Another tool's result, by the name of its directory."""

    @property
    def paths(self) -> list[Path]:
        """All of the files."""
        return [self.dark, *filter(None, [self.reference]), *self.outputs.values()]


def list_samples(
    directories: Sequence[PathLike], reference: PathLike | None, outputs: Sequence[PathLike]
) -> list[Sample]:
    """Find the sets in `directories`, and pair their files by name.

    With several sets, `reference` and each of `outputs` hold a subdirectory with the name of each set.

    Raises:
        ValueError: If a file has no counterpart.
    """
    named_sets = [entry for directory in directories for entry in _find_sets(to_path(directory)).items()]
    if len(dict(named_sets)) < len(named_sets):  # Two directories have the same last name.
        named_sets = [(os.fspath(image_set.root or image_set.dark_directory), image_set) for _, image_set in named_sets]
    samples = []
    for set_name, image_set in named_sets:
        subdirectory = set_name if len(named_sets) > 1 else ""
        dark_paths = index_images(image_set.dark_directory)
        reference_directory = to_path(reference) / subdirectory if reference else image_set.reference_directory
        references = pair_images(dark_paths, reference_directory) if reference_directory else {}
        output_paths = {os.fspath(path): pair_images(dark_paths, to_path(path) / subdirectory) for path in outputs}
        for key, path in dark_paths.items():
            name = Path(subdirectory, path.relative_to(image_set.dark_directory)).as_posix()
            sample_outputs = {label: paths[key] for label, paths in output_paths.items()}
            samples.append(Sample(name, set_name, path, references.get(key), sample_outputs))
    return samples


def _find_sets(directory: Path) -> dict[str, ImageSet]:
    """Return the directory as one set if it holds images or is a known layout, and otherwise its subdirectories."""
    own_name = Path(os.path.abspath(directory)).name
    image_sets = find_image_sets(directory, "test")
    layouts = {image_set.root: image_set for image_set in image_sets if image_set.root}
    if directory in layouts:
        return {own_name: layouts[directory]}
    sets = {root.relative_to(directory).as_posix(): image_set for root, image_set in layouts.items()}
    children = sorted({directory / path.relative_to(directory).parts[0] for path in find_images(directory)})
    if not layouts and (len(children) == 1 or any(not child.is_dir() for child in children)):
        return {own_name: ImageSet(directory)}
    for child in children:
        if child.is_dir() and find_files(child) and find_image_sets(child, "test")[0].root is None:
            sets[child.name] = ImageSet(child)
    return dict(sorted(sets.items())) if len(sets) > 1 else {own_name: next(iter(sets.values()))}
