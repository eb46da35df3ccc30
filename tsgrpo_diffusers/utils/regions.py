"""Rectangles of an image, read as float tensors so that a large image can stay in its integer dtype."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .pixels import to_float


class Region(NamedTuple):
    """The rows `top` to `bottom` and the columns `left` to `right`, ends excluded."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_image(cls, image: Tensor) -> Region:
        """Return the whole extent of a tensor of shape `(..., height, width)`."""
        return cls(0, 0, image.shape[-2], image.shape[-1])

    @property
    def height(self) -> int:
        """Number of rows."""
        return self.bottom - self.top

    @property
    def width(self) -> int:
        """Number of columns."""
        return self.right - self.left

    def pad_to_multiple(self, multiple: int) -> Region:
        """Extend the region down and to the right until both sides are multiples of `multiple`."""
        height, width = (_round_up(side, multiple) for side in (self.height, self.width))
        return Region(self.top, self.left, self.top + height, self.left + width)

    def add_margin(self, margin: int, bounds: Region, stride: int) -> Region:
        """Grow the region by at least `margin` pixels, aligned to the `stride` grid of `bounds` and within it."""
        if torch.compiler.is_exporting():  # An exported graph has symbolic sizes, and renders the image as one tile.
            return bounds
        inner = self.relative_to(bounds)
        return Region(
            bounds.top + max(inner.top - margin, 0) // stride * stride,
            bounds.left + max(inner.left - margin, 0) // stride * stride,
            bounds.top + min(_round_up(inner.bottom + margin, stride), bounds.height),
            bounds.left + min(_round_up(inner.right + margin, stride), bounds.width),
        )

    def relative_to(self, outer: Region) -> Region:
        """Return the same region in the coordinates of `outer`."""
        return Region(self.top - outer.top, self.left - outer.left, self.bottom - outer.top, self.right - outer.left)

    def crop(self, image: Tensor, stride: int = 1) -> Tensor:
        """Return a view of this region of an image, or of a feature map that is `stride` times smaller."""
        return image[..., self.top // stride : self.bottom // stride, self.left // stride : self.right // stride]

    def split_into_tiles(self, tile_size: int) -> Iterator[Region]:
        """Cover the region with near-equal tiles whose sides are at most `tile_size`, a multiple of 8."""
        if torch.compiler.is_exporting():
            yield self
            return
        row_count, column_count = math.ceil(self.height / tile_size), math.ceil(self.width / tile_size)
        tile_height = _round_up(math.ceil(self.height / row_count), 8)
        tile_width = _round_up(math.ceil(self.width / column_count), 8)
        for top in range(self.top, self.bottom, tile_height):
            for left in range(self.left, self.right, tile_width):
                yield Region(top, left, min(top + tile_height, self.bottom), min(left + tile_width, self.right))


def read_region(image: Tensor, region: Region, device: torch.device | None = None) -> Tensor:
    """Copy a region of an image, with reflection padding past the image's bottom and right edges.

    Args:
        image: Shape `(channels, height, width)`: uint8, uint16, or floating point in [0, 1].
        region: The region to read.
        device: Device of the result. By default, the image's.

    Returns:
        A float32 tensor of shape `(1, channels, region.height, region.width)`, in [0, 1].
    """
    height, width = image.shape[1:]
    if not torch.compiler.is_exporting() and region.bottom <= height and region.right <= width:
        return to_float(region.crop(image)[None].to(device))
    rows = _get_reflected_indices(region.top, region.bottom, height, image.device)
    columns = _get_reflected_indices(region.left, region.right, width, image.device)
    return to_float(image[:, rows[:, None], columns][None].to(device))


def sample_crop(image: Tensor, size: int, generator: torch.Generator) -> Region:
    """Return a random square of side `size`. On a smaller image it extends past the bottom or right edge."""
    top, left = (int(torch.randint(max(side - size, 0) + 1, (), generator=generator)) for side in image.shape[1:])
    return Region(top, left, top + size, left + size)


def _round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def _get_reflected_indices(start: int, stop: int, size: int, device: torch.device) -> Tensor:
    last_index = torch.full((), size - 1, device=device)
    period = (2 * last_index).clamp(min=1)
    return ((torch.arange(start, stop, device=device) + last_index) % period - last_index).abs()
