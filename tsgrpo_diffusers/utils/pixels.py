"""Conversions between pixel representations."""

import torch
import torch.nn.functional as F
from torch import Tensor


def get_white_level(dtype: torch.dtype) -> int:
    """Return the value of white: 1 for floating point, and the maximum for an integer dtype."""
    return 1 if dtype.is_floating_point else torch.iinfo(dtype).max


def to_float(pixels: Tensor) -> Tensor:
    """Return a contiguous float32 copy of uint8, uint16 or floating-point pixels, in [0, 1]."""
    converted = pixels.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    return converted.div_(get_white_level(pixels.dtype))


def quantize(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert pixels in [0, 1] to the nearest levels of `dtype`."""
    return (pixels if dtype.is_floating_point else (pixels * get_white_level(dtype)).round_()).to(dtype)


def compute_luma(images: Tensor) -> Tensor:
    """Return Rec. 601 luma of shape `(..., 1, height, width)` for images of shape `(..., 3, height, width)`."""
    red, green, blue = images.split(1, dim=-3)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def compute_mean(images: Tensor) -> Tensor:
    """Return each image's mean, of shape `(batch_size, 1, 1, 1)`."""
    return images.mean((1, 2, 3), keepdim=True)


def compute_clipped_mean(images: Tensor, max_ratio: float) -> Tensor:
    """Return each image's mean with values limited to about `max_ratio` times that mean, so a lamp hardly moves it."""
    mean = compute_mean(images)
    for _ in range(3):
        mean = compute_mean(images.minimum(max_ratio * mean + 0.02))
    return mean


def apply_box_filter(images: Tensor, size: int) -> Tensor:
    """Return the mean over each `size`×`size` neighborhood, with zero padding. `size` is odd."""
    kernel = images.new_full((images.shape[1], 1, size, size), size**-2)
    return F.conv2d(images, kernel, padding=size // 2, groups=len(kernel))  # Faster than `avg_pool2d` on a CPU.


def compute_quantiles(images: Tensor, fractions: tuple[float, ...]) -> Tensor:
    """Return each image's quantiles without interpolation, of shape `(batch_size, len(fractions))`."""
    ordered = images.flatten(1).sort().values
    return torch.stack([ordered[:, int((ordered.shape[1] - 1) * fraction)] for fraction in fractions], 1)
