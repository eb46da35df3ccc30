"""Random degradation parameters. Each function draws one value per image of the batch `images`, on its device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def sample_uniform(images: Tensor, low: float, high: float, channels: int = 1) -> Tensor:
    """Return uniform samples of shape `(batch_size, channels, 1, 1)`."""
    return images.new_empty(len(images), channels, 1, 1).uniform_(low, high)


def sample_log_uniform(images: Tensor, low: float, high: float) -> Tensor:
    """Return log-uniform samples of shape `(batch_size, 1, 1, 1)`."""
    return sample_uniform(images, math.log(low), math.log(high)).exp()


def sample_mask(images: Tensor, probability: float | Tensor) -> Tensor:
    """Return Bernoulli samples of shape `(batch_size, 1, 1, 1)`."""
    return sample_uniform(images, 0, 1) < probability


def sample_smooth_field(images: Tensor, cell_count: int) -> Tensor:
    """Return Gaussian noise on a `cell_count`² grid, upsampled to `(batch_size, 1, height, width)`."""
    field = torch.randn(len(images), 1, cell_count, cell_count, device=images.device)
    return F.interpolate(field, images.shape[-2:], mode="bicubic")


def sample_integer(low: int, high: int) -> int:
    """Return one integer in [`low`, `high`] from torch's CPU generator, which needs no device synchronization."""
    return int(torch.randint(low, high + 1, ()))
