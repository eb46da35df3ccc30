"""The directory layouts of the usual low-light datasets, and pairing their files."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..photos.discovery import find_images

PAIRED_NAMES = [("low", "high"), ("low", "normal"), ("low", "gt"), ("input", "target")]
"""Lowercase names of sibling directories of dark images and of their well-lit versions."""
UNPAIRED_NAMES = [("traina", "trainb"), ("testa", "testb")]
"""EnlightenGAN's names, whose well-lit images show other scenes."""
_TEST_SPLIT = re.compile(r"(test|eval|val(id|idation)?)(\d*|[ab]|[-_ ].*)", re.IGNORECASE)


@dataclass(frozen=True)
class ImageSet:
    """A directory of dark images, and the directory of their well-lit versions if there is one."""

    dark_directory: Path
    reference_directory: Path | None = None
    root: Path | None = None
    """The directory that holds both halves of a known layout."""


def find_well_lit_names(names: Iterable[str]) -> set[str]:
    """Return those of the directory or class `names` that mark the well-lit half of a known layout."""
    by_lowercase = {name.lower(): name for name in names}
    layouts = PAIRED_NAMES + UNPAIRED_NAMES
    return {by_lowercase[well_lit] for dark, well_lit in layouts if {dark, well_lit} <= by_lowercase.keys()}


def find_image_sets(directory: Path, split: str) -> list[ImageSet]:
    """Find the sets in known layouts at any depth under `directory`.

    Args:
        directory: A dataset's root, or a parent of several.
        split: "train" or "test". Where sibling sets are named as splits, such as LOL's `our485` and `eval15`, only
            those of this split are returned.

    Returns:
        The sets found. If there is no known layout, one set of all images under `directory`.
    """
    parents = {parent for path in find_images(directory) for parent in path.parents if directory in parent.parents}
    image_sets = []
    for root in sorted({parent.parent for parent in parents}):
        children = {parent.name.lower(): parent for parent in parents if parent.parent == root}
        for dark, well_lit in PAIRED_NAMES + UNPAIRED_NAMES:
            if dark in children and well_lit in children:
                is_paired = (dark, well_lit) in PAIRED_NAMES
                image_sets.append(ImageSet(children[dark], children[well_lit] if is_paired else None, root))

    def get_split_directory(image_set: ImageSet) -> Path:
        return image_set.dark_directory.parent if image_set.reference_directory else image_set.dark_directory

    def is_in_split(image_set: ImageSet) -> bool:
        return bool(_TEST_SPLIT.fullmatch(get_split_directory(image_set).name)) == (split == "test")

    parents_with_split = {get_split_directory(image_set).parent for image_set in image_sets if is_in_split(image_set)}
    image_sets = [
        image_set
        for image_set in dict.fromkeys(image_sets)
        if is_in_split(image_set) or get_split_directory(image_set).parent not in parents_with_split
    ]
    return image_sets or [ImageSet(directory)]


def index_images(directory: Path) -> dict[str, Path]:
    """Key the images under `directory` so that `low00690.png`, `normal00690.png` and `00690.jpg` are one scene.

    Raises:
        ValueError: If there are no images, or two have the same key.
    """
    paths: dict[str, Path] = {}
    for path in find_images(directory):
        stem = re.sub(r"^(low|normal)(?=\d)", "", path.stem.casefold())
        key = unicodedata.normalize("NFC", (path.parent.relative_to(directory) / stem).as_posix())
        if key in paths:
            raise ValueError(f"{paths[key]} and {path} have the same name, so they cannot be paired.")
        paths[key] = path
    return paths


def pair_images(dark_paths: dict[str, Path], directory: Path) -> dict[str, Path]:
    """Return the counterpart in `directory` of each result of `index_images`.

    Raises:
        ValueError: If a file on either side has no counterpart.
    """
    paths = index_images(directory)
    if unmatched := [str((dark_paths | paths)[key]) for key in sorted(dark_paths.keys() ^ paths.keys())]:
        examples = ", ".join(unmatched[:5]) + ", …" * (len(unmatched) > 5)
        raise ValueError(
            f"{directory} does not match the dark images: {len(unmatched)} files are unpaired ({examples})."
        )
    return paths
