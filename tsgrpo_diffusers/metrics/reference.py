"""Scores against a reference image. Brightness is never matched first."""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_psnr(images: Tensor, references: Tensor) -> Tensor:
    """Compute PSNR over RGB.

    Args:
        images: Shape `(batch_size, 3, height, width)`, in [0, 1].
        references: Same shape as `images`.

    Returns:
        Decibels, of shape `(batch_size,)`. Identical images score 100, so that means stay finite.
    """
    return -10 * (images - references).square().flatten(1).mean(1).clamp(min=1e-10).log10()


def compute_ssim(images: Tensor, references: Tensor) -> Tensor:
    """Compute SSIM (Wang et al., 2004) averaged over RGB, with an 11×11 Gaussian window of σ = 1.5 and no padding.

    Args:
        images: Shape `(batch_size, 3, height, width)`, in [0, 1].
        references: Same shape as `images`.

    Returns:
        Scores of shape `(batch_size,)`.

    Raises:
        ValueError: If the images are smaller than the window.
    """
    if min(images.shape[-2:]) < 11:
        raise ValueError(f"SSIM needs an image of at least 11×11 pixels, got {tuple(images.shape[-2:])}.")
    # Moments are taken about mid-gray, which keeps more of float32's digits in the variances.
    x, y = images - 0.5, references - 0.5
    moments = torch.cat([x, y, x * x + y * y, x * y], 1).contiguous(memory_format=torch.channels_last)
    window = (-torch.arange(-5, 6, device=images.device).square() / (2 * 1.5**2)).softmax(0).repeat(12, 1, 1, 1)
    averages = F.conv2d(F.conv2d(moments, window, groups=12), window.mT, groups=12)
    mean_x, mean_y, squares, products = averages.contiguous().chunk(4, 1)
    variances, covariance = squares - mean_x**2 - mean_y**2, products - mean_x * mean_y
    mean_x, mean_y = mean_x + 0.5, mean_y + 0.5
    luminance_term = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
    structure_term = (2 * covariance + 0.03**2) / (variances + 0.03**2)
    return (luminance_term * structure_term).flatten(1).mean(1)
