"""Decoding a dataset's rows into training examples."""

import math
import zlib
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from datasets.utils.file_utils import is_local_path, xopen
from torch import Tensor
from tqdm.auto import tqdm

from ..photos.reading import read_photo
from ..pipelines.image_processor import InputImage, downscale_image, preprocess_image
from ..utils.hub import limit_hub_timeout
from ..utils.prefetch import prefetch
from .datasets import Row, Rows, derive_seed, is_stream

DEFAULT_MAX_SHORT_SIDE = 1024
MAX_CACHE_BYTES = 2**30


@dataclass
class Example:
    """One dark image, ready for rollouts."""

    image: InputImage
    columns: Row
    """The dataset's other columns, which rewards receive."""
    generator: torch.Generator
    """The source of this example's crop, its initial noise and its rollouts' noise."""
    ground_truth: Tensor | None = None
    """The paired well-lit pixels, in the shape of the image's."""


class ExampleReader:
    """Decodes rows in background threads.

    Args:
        max_short_side: A larger image is scaled down by an integer factor to at most this, so that a crop covers a
            meaningful part of it. Such files are cached, up to `MAX_CACHE_BYTES`. `None` keeps every size.
        with_ground_truth: Whether to decode the column `ground_truth` too.
    """

    def __init__(self, max_short_side: int | None = None, with_ground_truth: bool = False) -> None:
        self.max_short_side, self.with_ground_truth = max_short_side, with_ground_truth
        self._cache: dict[Path, InputImage] = {}
        self._cache_bytes = 0

    def read_examples(self, rows: Iterable[tuple[int, Row]], seed: int, buffer_size: int = 1) -> Generator[Example]:
        """Decode `(position, row)` pairs in order.

        An example's randomness comes from `seed` and its position, so it is the same in any process and after a resume.
        """
        futures = prefetch(lambda item: self._read_example(item[1], derive_seed(seed, item[0])), rows, buffer_size)
        return (future.result() for future in futures)

    def validate_rows(self, rows: Rows, show_progress: bool = True) -> str:
        """Decode every row, or the first of a stream.

        Returns:
            The number of images and a checksum, in the form that checkpoints store.

        Raises:
            ValueError: If there are no rows, or any cannot be read. The message names each.
        """
        checked_rows = list(islice(rows, 1)) if is_stream(rows) else rows
        if len(checked_rows) == 0:
            raise ValueError("The dataset is empty.")
        checksum, failures = 0, []
        futures = prefetch(self._validate_row, checked_rows, buffer_size=4)
        for future in tqdm(
            futures, "Checking images", len(checked_rows), leave=False, delay=2, disable=not show_progress
        ):
            try:
                checksum = zlib.crc32(future.result(), checksum)
            except ValueError as error:
                failures.append(str(error))
        if failures:
            summary = f"{len(failures)} of the dataset's {len(checked_rows)} images cannot be read:"
            raise ValueError("\n  ".join([summary, *failures]))
        return f"{'streamed' if is_stream(rows) else len(rows)} photos, checksum {checksum:08x}"

    def _validate_row(self, row: Row) -> bytes:
        return self._read_example(row, 0).image.pixels[:, ::16, ::16].float().numpy().tobytes()

    def _read_example(self, row: Row, seed: int) -> Example:
        image_columns = ("image", "ground_truth") if self.with_ground_truth else ("image",)
        if "image" not in row:
            raise ValueError(f"The dataset needs an `image` column, and has only {list(row)}.")
        if self.with_ground_truth and "ground_truth" not in row:
            raise ValueError("A reward needs ground truth: use a paired layout, or a `ground_truth` column of images.")
        image, *references = (self._read_image(row[name]) for name in image_columns)
        if references and references[0].pixels.shape != image.pixels.shape:
            raise ValueError(f"The ground truth of {row['image']!s:.200} has another size than the image.")
        columns = {name: value for name, value in row.items() if name not in image_columns}
        return Example(
            image, columns, torch.Generator().manual_seed(seed), references[0].pixels if references else None
        )

    def _read_image(self, source: Any) -> InputImage:
        if isinstance(source, dict):  # An undecoded `datasets.Image`.
            path, content = source["path"] or "an image in the dataset", source["bytes"]
            if content is None and not is_local_path(path):
                with limit_hub_timeout(), xopen(path, "rb") as file:
                    content = file.read()
            source = Path(path) if content is None else read_photo(path.split("::")[0], content)
        if isinstance(source, Path) and source in self._cache:
            return self._cache[source]
        image = preprocess_image(source)
        factor = math.ceil(min(image.pixels.shape[1:]) / self.max_short_side) if self.max_short_side else 1
        image = downscale_image(image, factor)
        if factor > 1 and isinstance(source, Path) and self._cache_bytes < MAX_CACHE_BYTES:
            self._cache[source] = image
            self._cache_bytes += image.pixels.nbytes
        return image
