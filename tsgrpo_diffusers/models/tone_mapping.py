"""Edge-aware tone mapping: the latent is a coarse grid of curves over an illumination map.

As in LightenDiffusion, an image is split into illumination and reflectance. The curves change the illumination, so a
shadow opens without flattening its texture or the sky beside it. Quantities are log-odds of display values, where a
camera's S-shaped response makes a change of exposure a shift.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.content import THUMBNAIL_SIZE
from ..utils.pixels import compute_clipped_mean, compute_luma, compute_quantiles

GRID_SIZE = 8
CONDITION_CHANNELS = 39
NEUTRAL_LEVEL = 0.42
"""A zero latent raises a lower mean level to this one, and leaves a brighter image unchanged."""
MAX_LOG_GAIN = 4.3
GUIDED_FILTER_RADII = (2, 6, 16)
GUIDED_FILTER_EPSILON = 0.15
CURVE_KNOTS = (-2.4, -1.2, 0.0, 1.5)
ZONE_CENTERS = (-3.6, -2.4, -1.2, 0.0, 1.5, 3.0)


class Control(NamedTuple):
    """The meaning of one latent channel."""

    scale: float
    """Change per unit of latent. It sets how much of a reward's variance in a group this control causes."""
    limit: float
    """Largest change, approached through tanh."""
    locality: float = 0.0
    """Share of a cell's difference from the grid's mean that is applied. Low values prevent blotches."""


# Saved weights depend on these tables, as they do on the layers' shapes.
LOCAL_CONTROLS = {
    "exposure": Control(0.35, 4.0, 0.3),
    **{f"log_slope_{index}": Control(0.3, 1.6, 0.35) for index in range(len(CURVE_KNOTS) + 1)},
}
GLOBAL_CONTROLS = {
    "local_contrast": Control(0.2, 0.5),
    "red": Control(0.12, 0.9),
    "blue": Control(0.12, 0.9),
    "saturation": Control(0.18, 0.9),
    "shadow_saturation": Control(0.18, 0.9),
    "detail": Control(1.5, 1.2),
    "grain": Control(0.3, 0.25),
}
LATENT_CHANNELS = len(LOCAL_CONTROLS) + len(GLOBAL_CONTROLS)


class ToneAnalysis(NamedTuple):
    """What tone mapping needs from the whole frame."""

    condition: Tensor
    """The UNet's condition, of shape `(batch_size, CONDITION_CHANNELS, GRID_SIZE, GRID_SIZE)`."""
    coefficients: Tensor
    """The guided filter's slope and intercept, of shape `(batch_size, 2, THUMBNAIL_SIZE, THUMBNAIL_SIZE)`."""
    neutral_log_gain: Tensor
    """The log gain under a zero latent, of shape `(batch_size, 1, 1, 1)`."""


def compute_guide(images: Tensor) -> Tensor:
    """Return the log-odds of brightness: the mean of luma and the largest channel, so that red light counts."""
    brightness = compute_luma(images).add_(images.amax(1, keepdim=True)).mul_(0.478).add_(0.004)
    return (brightness / (1 - brightness)).log()


def fit_guided_filter(guide: Tensor) -> Tensor:
    """Return the coefficients of a self-guided filter (He et al., 2010), averaged over `GUIDED_FILTER_RADII`.

    Args:
        guide: Shape `(batch_size, 1, size, size)`.

    Returns:
        Slope and intercept, of shape `(batch_size, 2, size, size)`. They are smooth, so they can be upsampled.
    """
    indices = torch.arange(guide.shape[-1], device=guide.device)
    coefficients = []
    for radius in GUIDED_FILTER_RADII:
        box = F.normalize(((indices[:, None] - indices).abs() <= radius).float(), p=1)
        mean, mean_square = (box @ torch.cat([guide, guide.square()], 1) @ box.T).chunk(2, 1)
        variance = (mean_square - mean.square()).clamp(min=0)
        slope = variance / (variance + GUIDED_FILTER_EPSILON)
        coefficients.append(box @ torch.cat([slope, mean * (1 - slope)], 1) @ box.T)
    return torch.stack(coefficients).mean(0)


def estimate_illumination(guide: Tensor, coefficients: Tensor) -> Tensor:
    """Return the edge-preserving smoothing of `guide`, from `coefficients` of the same height and width."""
    return torch.addcmul(coefficients[:, 1:], coefficients[:, :1], guide)


def analyze_thumbnails(thumbnails: Tensor) -> ToneAnalysis:
    """Summarize thumbnails as soft illumination histograms per grid cell, and global statistics.

    Args:
        thumbnails: Shape `(batch_size, 3, THUMBNAIL_SIZE, THUMBNAIL_SIZE)`, in [0, 1].

    Returns:
        The condition, the guided filter's coefficients and the neutral gain.
    """
    guide, cell_size = compute_guide(thumbnails), THUMBNAIL_SIZE // GRID_SIZE
    coefficients = fit_guided_filter(guide)
    # Light sources are clipped out of the level, and there is no global maximum among the features: a lamp that
    # enters the frame must not change the rest.
    level = compute_clipped_mean(thumbnails, 4).clamp(0.008, 0.988)
    neutral_log_gain = level.clamp(min=NEUTRAL_LEVEL).logit() - level.logit()
    illumination = estimate_illumination(guide, coefficients)
    texture, illumination = (guide - illumination).abs(), illumination + neutral_log_gain
    zones = torch.cat([-(illumination - center).square() * 1.5 for center in ZONE_CENTERS], 1).softmax(1)
    log_color = (thumbnails + 0.006).log()
    chroma = log_color[:, ::2] - log_color[:, 1:2]
    occupancy = F.avg_pool2d(zones, cell_size)
    local_features = [
        3 * occupancy.sqrt() - 1,
        10 * F.avg_pool2d(zones * texture, cell_size) / (occupancy + 0.05),
        2 * F.avg_pool2d(chroma, cell_size),
        F.max_pool2d(torch.cat([guide + neutral_log_gain, -illumination], 1).clamp(max=3), cell_size) / 2,
        torch.linspace(-1, 1, GRID_SIZE, device=guide.device)[:, None].expand(len(guide), 1, -1, GRID_SIZE),
    ]
    zone_chroma = zones.flatten(2) @ chroma.flatten(2).mT / (zones.sum((2, 3))[..., None] + 300)
    global_features = [
        level.log().flatten(1) + 2,
        compute_quantiles(illumination[..., ::2, ::2], (0.03, 0.1, 0.25, 0.5, 0.7, 0.85, 0.94)) / 1.5,
        compute_quantiles(guide[..., ::2, ::2], (0.5,)) / 2 + 1,
        3 * zone_chroma.flatten(1),
        2 * (log_color.amax(1) - log_color.amin(1)).mean((1, 2))[:, None] - 1,
    ]
    global_planes = torch.cat(global_features, 1)[..., None, None].expand(-1, -1, GRID_SIZE, GRID_SIZE)
    return ToneAnalysis(torch.cat([*local_features, global_planes], 1), coefficients, neutral_log_gain)


def decode_controls(latents: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Scale and bound each latent channel.

    Args:
        latents: Shape `(batch_size, LATENT_CHANNELS, GRID_SIZE, GRID_SIZE)`.

    Returns:
        The grid of curves, which holds an intercept, the first slope and the change of slope at each knot, of shape
        `(batch_size, 6, GRID_SIZE, GRID_SIZE)`; and each global control, of shape `(batch_size, 1, 1, 1)`.
    """
    table = latents.new_tensor([*LOCAL_CONTROLS.values(), *GLOBAL_CONTROLS.values()])
    scale, limit, locality = table.T[..., None, None]
    mean = latents.mean((2, 3), keepdim=True)
    controls = limit * torch.tanh(scale / limit * (mean + locality * (latents - mean)))
    exposure, slopes = controls[:, :1], controls[:, 1 : len(LOCAL_CONTROLS)].exp()
    slope_changes = slopes[:, 1:] - slopes[:, :-1]
    # With this intercept, the slopes do not change the exposure at mid-gray.
    ramps_at_mid_gray = latents.new_tensor([max(-knot, 0) for knot in CURVE_KNOTS])[:, None, None]
    intercept = exposure - (slope_changes * ramps_at_mid_gray).sum(1, keepdim=True)
    curves = torch.cat([intercept, slopes[:, :1], slope_changes], 1)
    global_values = controls[:, len(LOCAL_CONTROLS) :, :1, :1].split(1, 1)
    return curves, dict(zip(GLOBAL_CONTROLS, global_values, strict=True))


def upsample_curves(curves: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Interpolate the grid at relative positions with Gaussian weights, which cannot overshoot."""
    row_weights, column_weights = (
        (-_get_cell_distances(positions, GRID_SIZE).square() / 2).softmax(1) for positions in (rows, columns)
    )
    return row_weights @ curves @ column_weights.T


def upsample_coefficients(coefficients: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Interpolate the guided filter's coefficients bilinearly at relative positions."""
    row_weights, column_weights = (
        F.normalize((1 - _get_cell_distances(positions, THUMBNAIL_SIZE).abs()).clamp(min=0), p=1)
        for positions in (rows, columns)
    )
    return row_weights @ coefficients @ column_weights.T


def compute_log_gain(illumination: Tensor, curves: Tensor, neutral_log_gain: Tensor) -> Tensor:
    """Apply a smooth, increasing, piecewise-linear curve to the illumination.

    Args:
        illumination: Shape `(batch_size or 1, 1, height, width)`.
        curves: The curves from `decode_controls` at each pixel, of shape `(batch_size, 6, height, width)`.
        neutral_log_gain: The result where the exposure is 0 and all slopes are 1.

    Returns:
        The change of the illumination, of shape `(batch_size, 1, height, width)`, at most `MAX_LOG_GAIN`.
    """
    normalized = illumination + neutral_log_gain
    intercept, slope, *slope_changes = curves.split(1, 1)
    log_gain = torch.addcmul(intercept, slope, normalized).sub_(illumination)
    for knot, slope_change in zip(CURVE_KNOTS, slope_changes, strict=True):
        log_gain.addcmul_(F.softplus(normalized - knot, beta=3), slope_change)
    return MAX_LOG_GAIN - F.softplus(MAX_LOG_GAIN - log_gain, beta=3)


def multiply_odds(images: Tensor, gain: Tensor | float) -> Tensor:
    """Multiply the odds v / (1 − v) by `gain`. Black and white stay in place, and nothing clips."""
    scaled = images * gain
    return scaled / (scaled - images).add_(1)


def apply_tone(images: Tensor, log_gain: Tensor, log_reflectance: Tensor, controls: dict[str, Tensor]) -> Tensor:
    """Apply the gain, local contrast, white balance and saturation.

    Args:
        images: Shape `(batch_size or 1, 3, height, width)`, in [0, 1].
        log_gain: The result of `compute_log_gain`.
        log_reflectance: The guide minus the illumination.
        controls: The global controls.

    Returns:
        Images of shape `(batch_size, 3, height, width)`, not clamped.
    """
    gain = torch.addcmul(log_gain, controls["local_contrast"], log_reflectance).exp()
    white_balance = torch.cat([controls["red"], torch.zeros_like(controls["red"]), controls["blue"]], 1).exp()
    toned = multiply_odds(images, gain * white_balance)
    saturation = torch.addcmul(controls["saturation"], controls["shadow_saturation"] / 3, log_gain).exp()
    return compute_luma(toned).lerp(toned, saturation)


def blur(images: Tensor) -> Tensor:
    """Apply the 3×3 binomial filter, with replicate padding."""
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    rows = (padded[..., :-2, :] + padded[..., 2:, :]).add_(padded[..., 1:-1, :], alpha=2)
    return (rows[..., :-2] + rows[..., 2:]).add_(rows[..., 1:-1], alpha=2).div_(16)


def compute_chromaticity(images: Tensor) -> Tensor:
    """Return each 8×8 block's mean color divided by its largest channel. Pooling keeps noise out of the ratio."""
    pooled = F.avg_pool2d(images, 8, ceil_mode=True) + 1 / 255
    return pooled / pooled.amax(1, keepdim=True)


def _get_cell_distances(positions: Tensor, cell_count: int) -> Tensor:
    """Return the distance in cells from each position to each cell's center: `(len(positions), cell_count)`."""
    return (positions.clamp(0, 1) * cell_count - 0.5)[:, None] - torch.arange(cell_count, device=positions.device)
