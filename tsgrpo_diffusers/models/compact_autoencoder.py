"""The compact autoencoder of format version 1, with one nearly global tone curve.

Stored pipelines name this module and must give the same pixels, so its arithmetic cannot change. New models use
`tone_autoencoder`.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from diffusers import ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor

from ..utils.pixels import compute_luma, compute_mean, compute_quantiles
from ..utils.regions import Region, read_region
from .autoencoder import Autoencoder, Encoding
from .gain_denoiser import GainConditionedDenoiser
from .tone_mapping import Control, blur, compute_chromaticity

__all__ = ["CompactAutoencoder", "ModelMixin"]  # diffusers looks for `ModelMixin` in a component's module.

GRID_SIZE = 8
THUMBNAIL_SIZE = 64
NEUTRAL_LEVEL = 0.42
MIN_LEVEL = 0.012
MAX_NOISE = 14 / 255
CONTROLS = {
    "exposure": Control(0.3, 4.0, 0.3),
    "shadows": Control(0.12, 0.8, 0.2),
    "highlights": Control(0.25, 1.5, 0.2),
    "red": Control(0.12, 0.8, 0.1),
    "blue": Control(0.12, 0.8, 0.1),
    "saturation": Control(0.2, 0.9, 0.1),
    "detail": Control(3.0, 1.2, 0.05),
    "grain": Control(0.7, 0.5, 0.05),
}


@dataclass
class CompactEncoding(Encoding):
    """The image, its mean level, and the largest change that denoising may make to a pixel."""

    image: Tensor
    level: Tensor
    noise_limit: Tensor


class CompactAutoencoder(Autoencoder):
    """Encodes statistics of a thumbnail, and decodes by applying the latent's controls to the denoised image.

    Args:
        denoiser_channels: Width of the denoiser at each of its three scales.
    """

    @register_to_config
    def __init__(self, denoiser_channels: tuple[int, ...] = (48, 80, 128)) -> None:
        super().__init__()
        self.denoiser = GainConditionedDenoiser(denoiser_channels)

    def encode(self, image: Tensor, crop: Region | None = None) -> CompactEncoding:
        """See `Autoencoder.encode`."""
        thumbnail = _compute_thumbnail(image, self.device)
        level = compute_mean(thumbnail).clamp(MIN_LEVEL, 1 - MIN_LEVEL)
        noise_limit = (MAX_NOISE * (1 - _compute_neutral_gain(level) ** -2)).minimum(8 * thumbnail.mean())
        return CompactEncoding(_compute_condition(thumbnail, level), image, level, noise_limit)

    def decode(self, latents: Tensor, encoding: CompactEncoding, region: Region) -> Tensor:
        """See `Autoencoder.decode`."""
        frame, stride = Region.from_image(encoding.image), self.denoiser.stride
        bounds = Region(0, 0, max(frame.bottom, region.bottom), max(frame.right, region.right))
        context = region.add_margin(self.denoiser.receptive_radius + 1, bounds.pad_to_multiple(stride), stride)
        noisy = read_region(encoding.image, context, self.device)
        gain, limit = _compute_neutral_gain(encoding.level), encoding.noise_limit
        denoised = _apply_gain(self.denoiser(_apply_gain(noisy, gain), gain).clamp_(0, 1), 1 / gain)
        denoised = denoised.sub_(noisy).clamp_(-limit, limit).add_(noisy)

        inner, luma = region.relative_to(context), compute_luma(denoised)
        detail = inner.crop(luma - blur(luma))
        grain = compute_luma(inner.crop(noisy)).sub_(inner.crop(luma))
        controls = _upsample_controls(latents.float(), encoding.level, frame, region)
        log_gains, shadow_slope, highlight_slope, saturation, detail_gain, grain_gain = controls.split([3, *[1] * 5], 1)
        textured = (inner.crop(denoised) + (detail_gain * detail).addcmul_(grain_gain, grain)).clamp_(0, 1)
        toned = _compute_log_odds(textured, shadow_slope, highlight_slope).add_(log_gains).sigmoid_()
        return compute_luma(toned).lerp(toned, saturation)

    def reflectance(self, images: Tensor) -> Tensor:
        """See `Autoencoder.reflectance`."""
        return compute_chromaticity(images)


def _apply_gain(images: Tensor, gain: Tensor) -> Tensor:
    return (gain * images).div_(((gain - 1) * images).add_(1))


def _compute_neutral_gain(level: Tensor) -> Tensor:
    return (level.clamp(min=NEUTRAL_LEVEL).logit() - level.logit()).exp()


def _compute_log_odds(values: Tensor, shadow_slope: Tensor, highlight_slope: Tensor) -> Tensor:
    return ((values + 1e-4).log_() * shadow_slope).addcmul_((1.0001 - values).log_(), highlight_slope, value=-1)


def _compute_thumbnail(image: Tensor, device: torch.device) -> Tensor:
    height, width = image.shape[1:]
    strip_height, narrow_strips = max(2**19 // width, 1), []
    for top in range(0, height, strip_height):
        strip = read_region(image, Region(top, 0, min(top + strip_height, height), width), device)
        narrow_strips.append(F.adaptive_avg_pool2d(strip, (strip.shape[2], THUMBNAIL_SIZE)))
    return F.adaptive_avg_pool2d(torch.cat(narrow_strips, 2), THUMBNAIL_SIZE)


def _compute_condition(thumbnails: Tensor, level: Tensor) -> Tensor:
    log_ratio = ((thumbnails + 0.004) / (level + 0.004)).log()
    lightness, peak = log_ratio.mean(1, keepdim=True), thumbnails.amax(1, keepdim=True)
    harmonic_mean = 1 / compute_mean(1 / (compute_luma(thumbnails) + 0.04))
    cell_size = THUMBNAIL_SIZE // GRID_SIZE
    local_features = [
        F.avg_pool2d(log_ratio, cell_size),
        2 * F.max_pool2d(peak, cell_size).sqrt() - 1,
        -F.max_pool2d(-lightness, cell_size) / 2,
    ]
    global_features = [
        level.log().flatten(1) + 2,
        2 * harmonic_mean.log().flatten(1) + 3,
        compute_quantiles(lightness, (0.05, 0.25, 0.5, 0.75, 0.95)),
        3 * compute_quantiles(peak, (0.99, 1.0)).sqrt() - 1.5,
        3 * (log_ratio[:, ::2] - log_ratio[:, 1:2]).mean((2, 3)),
        2 * (log_ratio.amax(1) - log_ratio.amin(1)).mean((1, 2))[:, None] - 1,
    ]
    global_planes = torch.cat(global_features, 1)[..., None, None].expand(-1, -1, GRID_SIZE, GRID_SIZE)
    return torch.cat([*local_features, global_planes], 1)


def _upsample_controls(latents: Tensor, level: Tensor, frame: Region, region: Region) -> Tensor:
    """Return three log gains, two slopes, saturation, detail and grain at each pixel of `region`."""
    means = latents.mean((2, 3), keepdim=True)
    exposure, shadows, highlights, red, blue, saturation, detail, grain = (
        control.limit * torch.tanh(control.scale / control.limit * mean.lerp(cells, control.locality))
        for control, mean, cells in zip(CONTROLS.values(), means.split(1, 1), latents.split(1, 1), strict=True)
    )
    slopes = shadows.exp(), highlights.exp()
    gain = exposure + level.clamp(min=NEUTRAL_LEVEL).logit() - _compute_log_odds(level, *slopes)
    grid = torch.cat([gain + red, gain, gain + blue, *slopes, saturation.exp(), detail, grain], 1)
    row_weights = _get_interpolation_weights(region.top, region.bottom, frame.height, grid.device)
    column_weights = _get_interpolation_weights(region.left, region.right, frame.width, grid.device)
    with torch.autocast(grid.device.type, enabled=False):
        return row_weights @ grid @ column_weights.T


def _get_interpolation_weights(start: int, stop: int, size: int, device: torch.device) -> Tensor:
    positions = (torch.arange(start, stop, device=device) + 0.5) * (GRID_SIZE / size) - 0.5
    distances = positions.clamp(max=GRID_SIZE)[:, None] - torch.arange(GRID_SIZE, device=device)
    return (-distances.square() / 2).softmax(1)
