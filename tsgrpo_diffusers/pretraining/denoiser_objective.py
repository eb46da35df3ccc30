"""The denoiser's training examples and loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..utils.pixels import apply_box_filter
from .random_parameters import sample_integer, sample_log_uniform, sample_mask, sample_smooth_field, sample_uniform
from .sensor_noise import add_sensor_noise

PATCH_SIZE = 288
"""Side of the stored patches that crops are taken from."""
CROP_SIZE = 144
WINDOW_SIZE = 128
"""Side of the network's input. Its offset within the crop moves the JPEG block grid."""
# (smallest source size, largest source size, noise probability of a well-exposed crop). A camera's pixels are much
# softer than a web image's, so half of the crops are enlarged. Sharp, well-exposed crops are rarely noisy.
CROP_SCALES = ((CROP_SIZE, CROP_SIZE, 0.2), (170, PATCH_SIZE, 0.25), (72, 130, 0.75), (36, 72, 0.85))


def sample_crops(patches: Tensor, crops_per_scale: int) -> tuple[Tensor, Tensor]:
    """Draw augmented crops at each of `CROP_SCALES`.

    Args:
        patches: Shape `(num_patches, 3, PATCH_SIZE, PATCH_SIZE)`, uint8.
        crops_per_scale: Number of crops at each scale.

    Returns:
        Crops of shape `(batch_size, 3, CROP_SIZE, CROP_SIZE)` in [0, 1], and the noise probability of each.
    """
    batches, probabilities = [], []
    for min_size, max_size, noise_probability in CROP_SCALES:
        size = sample_integer(min_size, max_size)
        top, left = sample_integer(0, PATCH_SIZE - size), sample_integer(0, PATCH_SIZE - size)
        indices = torch.randint(len(patches), (crops_per_scale,), device=patches.device)
        crops = patches[indices, :, top : top + size, left : left + size] / 255
        crops = F.interpolate(crops, (CROP_SIZE, CROP_SIZE), mode="bicubic", antialias=True).clamp(0, 1)
        crops = crops.rot90(sample_integer(0, 3), (2, 3))
        batches.append(crops.mT if sample_integer(0, 1) else crops)
        probabilities.append(crops.new_full((crops_per_scale, 1, 1, 1), noise_probability))
    crops = torch.cat(batches)
    desaturation = sample_uniform(crops, 0, 1) * sample_mask(crops, 0.25)
    return crops.lerp(crops.mean(1, keepdim=True), desaturation).contiguous(), torch.cat(probabilities)


def darken_crops(crops: Tensor) -> tuple[Tensor, Tensor]:
    """Return noise-free dark versions of `crops`, and the per-pixel log gain that would restore their exposure."""
    log_odds = (crops * sample_uniform(crops, 0.8, 1)).logit(2e-3)
    level = crops.mean((1, 2, 3), keepdim=True).clamp(0.15, 0.7)
    log_gain = (level.logit() - sample_log_uniform(crops, 0.01, 0.3).logit()).clamp(0, 4.2)
    is_lit = (sample_smooth_field(crops, 3) + log_odds.mean(1, keepdim=True) - 0.8).mul(4).sigmoid()
    log_gain = log_gain * (1 - is_lit * sample_mask(crops, 0.25))
    warmth = sample_uniform(crops, -0.4, 1) * sample_mask(crops, 0.25)
    color_cast = sample_uniform(crops, -0.3, 0.3, 3) + torch.cat([0.9 * warmth, 0 * warmth, -1.3 * warmth], 1)
    dark = (log_odds * sample_uniform(crops, 0.85, 1.25) + color_cast - log_gain).sigmoid()
    # Crushed shadows, up to whole black crops, must stay black.
    black_level = dark.mean((1, 2, 3), keepdim=True) * sample_uniform(crops, 0, 2.5) * sample_mask(crops, 0.08)
    # Stars and distant lamps are signal.
    points = torch.rand_like(crops[:, :1]) < sample_log_uniform(crops, 1e-4, 2e-3)
    points = points * torch.rand_like(crops[:, :1]).square() * sample_mask(crops, 0.08)
    points = (0.5 * points + 1.5 * apply_box_filter(points, 3)) * sample_uniform(crops, 0.5, 1, 3)
    dark = ((dark - black_level).clamp(min=0) + points).clamp(max=1)
    return dark, (log_gain + sample_uniform(crops, -0.4, 0.3)).clamp(min=0)


def apply_gain(images: Tensor, log_gain: Tensor) -> Tensor:
    """Multiply the odds v / (1 − v) by exp(`log_gain`). The function continues linearly below zero."""
    gain = log_gain.exp()
    return gain * images / (1 + (gain - 1) * images.clamp(min=0))


def compute_structure_similarity(images: Tensor, targets: Tensor) -> Tensor:
    """Return the mean of SSIM's contrast and structure term over 7×7 box windows at stride 3."""
    products = torch.cat([images, targets, images * images + targets * targets, images * targets], 1)
    image_mean, target_mean, sum_of_squares, product = F.avg_pool2d(products, 7, 3).chunk(4, 1)
    covariance = product - image_mean * target_mean
    variance_sum = sum_of_squares - image_mean.square() - target_mean.square()
    return ((2 * covariance + 0.03**2) / (variance_sum + 0.03**2)).mean()


def compute_denoiser_loss(denoiser: nn.Module, patches: Tensor, batch_size: int, bf16: bool) -> Tensor:
    """Simulate one batch of dark and well-exposed crops, and compare the denoised and clean ones after brightening.

    The loss is the log of each crop's squared error, so that leaving a clean crop unchanged counts as much as
    cleaning a noisy one, plus a structural term. An LPIPS term makes a network of this size draw a grid on flat areas.

    Args:
        denoiser: The network to train.
        patches: Shape `(num_patches, 3, PATCH_SIZE, PATCH_SIZE)`, uint8, from well-lit images.
        batch_size: Number of crops, rounded up to a multiple of four.
        bf16: Whether to run the network under bfloat16 autocast.

    Returns:
        The scalar loss.
    """
    with torch.no_grad():
        crops, noise_probability = sample_crops(patches, -(-batch_size // len(CROP_SCALES)))
        dark, log_gain = darken_crops(crops)
        is_dark = sample_mask(crops, 0.68)
        clean, log_gain = torch.where(is_dark, dark, crops), log_gain * is_dark
        noise_probability = noise_probability + (0.9 - noise_probability) * (log_gain.mean((2, 3), True) / 2.5).tanh()
        noisy = add_sensor_noise(clean, noise_probability)
        top, left = sample_integer(0, CROP_SIZE - WINDOW_SIZE), sample_integer(0, CROP_SIZE - WINDOW_SIZE)
        window = (..., slice(top, top + WINDOW_SIZE), slice(left, left + WINDOW_SIZE))
        targets = apply_gain(clean[window], log_gain[window])
    with torch.autocast(patches.device.type, torch.bfloat16, enabled=bf16):
        denoised = denoiser(noisy[window])
    outputs = apply_gain(denoised, log_gain[window])
    squared_error = (outputs - targets).square().mean((1, 2, 3))
    return (squared_error + (2 / 255) ** 2).log().mean() + 3 * (1 - compute_structure_similarity(outputs, targets))
