"""Rows of dark images from a directory, a Hub id or a `datasets` dataset, in an order that depends only on the seed."""

import math
import os
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path, PurePath
from typing import Any

import datasets
import numpy as np

from ..photos.discovery import find_images
from ..utils.filesystem import PathLike, to_path
from ..utils.hub import describe_hub_error, is_hub_id, limit_hub_timeout
from .layouts import find_image_sets, find_well_lit_names, index_images, pair_images

type Row = dict[str, Any]
type Rows = list[Row] | datasets.Dataset | datasets.IterableDataset
type DatasetSource = PathLike | Rows

MAX_HELD_OUT_IMAGES = 16
MIN_IMAGES_TO_HOLD_OUT = 4
SHUFFLE_BUFFER_SIZE = 256


def derive_seed(*numbers: int) -> int:
    """Return a seed that is a well-mixed function of `numbers`."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def load_dataset(
    source: DatasetSource, split: str = "train", streaming: bool = False, with_ground_truth: bool = False
) -> Rows:
    """Open a dataset of dark images. The well-lit half of a known layout or of a labeled dataset is left out.

    Args:
        source: A directory, a Hub id, or one split of a dataset with an `image` column.
        split: The split of a Hub dataset. For a directory with LOL's splits, "train" or any other for the test split.
        streaming: Whether to stream a Hub dataset.
        with_ground_truth: Whether to add a directory's paired well-lit images as the column `ground_truth`.

    Returns:
        Rows whose images are not decoded yet, since the library's decoder loses depth and metadata.

    Raises:
        OSError: If the dataset does not exist, or cannot be downloaded.
        TypeError: If `source` has an unsupported type.
        ValueError: If it is empty, has no `image` column, or holds several sets.
    """
    if is_hub_id(source):
        try:
            with limit_hub_timeout():
                source = datasets.load_dataset(source, split=split, streaming=streaming)
        except (OSError, ValueError) as error:
            raise OSError(
                f"{source} is not a directory, nor a dataset on the Hub: {describe_hub_error(error)}"
            ) from error
    elif isinstance(source, str | os.PathLike):
        return _list_directory(to_path(source), "train" if split == "train" else "test", with_ground_truth)
    if not isinstance(source, list | datasets.Dataset | datasets.IterableDataset):
        raise TypeError(
            f"A dataset must be a directory, a Hub id or one split of a dataset, got {type(source).__name__}."
        )
    if not is_stream(source) and len(source) == 0:
        raise ValueError("The dataset is empty.")
    return source if isinstance(source, list) else _prepare_library_dataset(source)


def is_stream(rows: Rows) -> bool:
    """Return whether `rows` has no length and no random access."""
    return isinstance(rows, datasets.IterableDataset)


def split_held_out(rows: Rows, fraction: float) -> tuple[Rows, Rows | None]:
    """Split off evenly spaced rows for evaluation: `fraction` of them, at least 2 and at most `MAX_HELD_OUT_IMAGES`.

    Returns:
        The training rows, and the held-out rows or `None` if there are too few. A stream gives its first rows.
    """
    first_rows = list(islice(rows, math.ceil(MAX_HELD_OUT_IMAGES / fraction))) if is_stream(rows) and fraction else rows
    if not fraction or len(first_rows) < MIN_IMAGES_TO_HOLD_OUT:
        return rows, None
    row_count = len(first_rows)
    held_out_count = min(max(round(fraction * row_count), 2), MAX_HELD_OUT_IMAGES)
    if isinstance(rows, datasets.IterableDataset):
        return rows.skip(held_out_count), first_rows[:held_out_count]
    held_out = [(2 * index + 1) * row_count // (2 * held_out_count) for index in range(held_out_count)]
    remaining = sorted(set(range(row_count)) - set(held_out))
    if isinstance(rows, list):
        return [rows[index] for index in remaining], [rows[index] for index in held_out]
    return rows.select(remaining), rows.select(held_out)


def iterate_shuffled_rows(rows: Rows, seed: int, start: int = 0) -> Iterator[tuple[int, Row]]:
    """Yield `(position, row)` without end, reshuffled in each epoch, from position `start` on."""
    if isinstance(rows, datasets.IterableDataset):
        epochs = (rows.shuffle(seed=derive_seed(seed, epoch), buffer_size=SHUFFLE_BUFFER_SIZE) for epoch in count())
        yield from islice(enumerate(row for epoch in epochs for row in epoch), start, None)
        return
    for epoch in count(start // len(rows)):
        order = np.random.default_rng((seed, epoch)).permutation(len(rows))
        for position, index in enumerate(order.tolist(), epoch * len(rows)):
            if position >= start:
                yield position, rows[index]


def _list_directory(directory: Path, split: str, with_ground_truth: bool) -> list[Row]:
    image_set, *other_sets = find_image_sets(directory, split)
    if other_sets:
        names = ", ".join(str(each.dark_directory.parent) for each in (image_set, *other_sets))
        raise ValueError(f"{directory} holds several sets. Name one of them: {names}.")
    if not (with_ground_truth and image_set.reference_directory):
        return [{"image": path} for path in find_images(image_set.dark_directory)]
    dark_paths = index_images(image_set.dark_directory)
    reference_paths = pair_images(dark_paths, image_set.reference_directory)
    return [{"image": path, "ground_truth": reference_paths[key]} for key, path in dark_paths.items()]


def _prepare_library_dataset(dataset: Any) -> Rows:
    if dataset.column_names is not None and "image" not in dataset.column_names:
        raise ValueError(f"The dataset needs an `image` column, and has only {dataset.column_names}.")
    features = dataset.features or {}
    if not is_stream(dataset) and dataset.format["type"] == "custom":
        return dataset  # Its transform expects decoded images.
    if isinstance(features.get("image"), datasets.Image):
        dataset = dataset.cast_column("image", datasets.Image(decode=False)).with_format(None)

    if isinstance(label := features.get("label"), datasets.ClassLabel):
        well_lit_labels = {label.str2int(name) for name in find_well_lit_names(label.names)}
        if well_lit_labels:
            return dataset.filter(lambda value: value not in well_lit_labels, input_columns="label")
    if isinstance(features.get("image"), datasets.Image) and not is_stream(dataset):
        parent_names = [PurePath(image["path"] or "").parent.name for image in dataset["image"]]
        if well_lit_names := find_well_lit_names(parent_names):
            return dataset.select([index for index, name in enumerate(parent_names) if name not in well_lit_names])
    return dataset
