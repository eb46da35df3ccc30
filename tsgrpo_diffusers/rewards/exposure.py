"""The exposure reward and its target map E."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from ..models.tone_mapping import multiply_odds
from ..utils.batches import repeat_rows
from ..utils.pixels import compute_clipped_mean, compute_luma, compute_mean, compute_quantiles

CELL_SIZE = 4
"""Side of the cells in which the adaptive map compares brightness, in pixels."""
AGLLDIFF_CELL_SIZE = 16
NIGHT_LEVEL = 0.22
"""Target mean brightness of a scene that is certainly at night."""
BLACK_LEVEL = 0.08
MAX_LOG_GAIN = {"even": 4.5, "night": 2.5}


@dataclass(frozen=True)
class ExposureReward:
    """R_E = −mean((pool(Y(y)) − E)²) (Eq. 11), where the map E depends on the dark input (Eq. 10).

    Args:
        target: E's mean for an evenly lit scene.
        amplitude: If given, E is AGLLDiff's map with this amplitude. By default it is the adaptive map.
        anchor: Moves E from the map, at 0, to the frozen model's own brightness, at 1.
    """

    target: float = 0.57
    amplitude: float | None = None
    anchor: float = 0.0
    uses_whole_frame = True

    def __call__(self, images: Tensor, *, dark: Tensor, reference: Tensor) -> Tensor:
        """Return scores of shape `(batch_size,)` for `images`, given the other inputs per image or per group."""
        exposure_map = self.compute_exposure_map(dark).lerp(self._pool_brightness(reference), self.anchor)
        return -(self._pool_brightness(images) - repeat_rows(exposure_map, len(images))).square().mean((1, 2, 3))

    def compute_exposure_map(self, dark: Tensor) -> Tensor:
        """Return E, of shape `(batch_size, 1, rows, columns)`, for images of shape `(batch_size, 3, height, width)`."""
        brightness = self._pool_brightness(dark)
        if self.amplitude is None:
            return compute_adaptive_map(brightness, self.target)
        return compute_aglldiff_map(brightness, self.target, self.amplitude)

    def _pool_brightness(self, images: Tensor) -> Tensor:
        if self.amplitude is not None:
            return F.avg_pool2d(compute_luma(images), AGLLDIFF_CELL_SIZE, ceil_mode=True)
        # Luma alone underrates red and sodium light, so a reward on it would overexpose them.
        return F.avg_pool2d(compute_luma(images) + images.amax(1, keepdim=True), CELL_SIZE, ceil_mode=True) / 2


def compute_aglldiff_map(brightness: Tensor, target: float, amplitude: float) -> Tensor:
    """Compute E = B + A·n, where n is how much darker than the mean each cell is, over the frame's range.

    It aims dark regions above bright ones, and gives every scene the mean B.

    Args:
        brightness: Shape `(batch_size, 1, rows, columns)`.
        target: B.
        amplitude: A.

    Returns:
        E, in the shape of `brightness`.
    """
    value_range = brightness.amax((2, 3), keepdim=True) - brightness.amin((2, 3), keepdim=True)
    return target + amplitude * (brightness.mean((2, 3), keepdim=True) - brightness) / value_range.clamp(min=1 / 255)


def compute_adaptive_map(brightness: Tensor, target: float) -> Tensor:
    """Compute a map that compresses the range and raises the mean, but keeps the order of tones and never darkens.

    A night scene receives a lower mean than an evenly lit one, and a frame without shadows is its own target.

    Args:
        brightness: Shape `(batch_size, 1, rows, columns)`.
        target: The mean for an evenly lit scene.

    Returns:
        E, in the shape of `brightness`.
    """
    # The statistics ignore how far a light source exceeds its surroundings.
    level = compute_clipped_mean(brightness, 5)
    clipped = brightness.minimum(5 * level + 0.02)
    contrast = compute_mean((clipped - level).abs()) / (level + 0.002)  # About 0.3 in even light, and 0.8 at night.
    upper_rows = clipped[:, :, : max(clipped.shape[2] // 6, 1)]
    sky_excess = (compute_mean(upper_rows) / (level + 0.002) - 1).clamp(-1, 1)  # Positive by day.
    night_weight = (0.82 * (contrast - 0.2) - 0.3 * sky_excess).clamp(0, 1)
    target_level = target + (NIGHT_LEVEL - target) * night_weight
    target_level = target_level.maximum(level + 0.6 * (contrast - 0.3).clamp(0, 0.5))
    max_log_gain = MAX_LOG_GAIN["even"] + (MAX_LOG_GAIN["night"] - MAX_LOG_GAIN["even"]) * night_weight

    log_odds, clipped_log_odds = ((values + 0.002).clamp(max=0.96).logit() for values in (brightness, clipped))
    spread = clipped_log_odds.std((1, 2, 3), keepdim=True, correction=0)
    compression = (0.3 * (spread - 0.4)).clamp(0, 0.45)
    offset = compression * compute_mean(clipped_log_odds)

    def compute_log_gain(values: Tensor) -> Tensor:
        return (offset - compression * values).clamp(min=0).minimum(max_log_gain)

    for _ in range(6):
        mean = compute_mean((clipped_log_odds + compute_log_gain(clipped_log_odds)).sigmoid())
        offset = offset + target_level.logit(1e-3) - mean.logit(1e-3)
    shadow_level = compute_quantiles(brightness, (0.3,))[..., None, None]
    strength = ((0.5 - shadow_level) / 0.38).clamp(0, 1)
    exposure_map = multiply_odds(brightness, (strength * compute_log_gain(log_odds)).exp())

    # Raised blacks look like haze, so the darkest cells move halfway back to `BLACK_LEVEL`.
    darkest = compute_quantiles(exposure_map, (0.02,))[..., None, None].clamp(max=0.99)
    shadow_weight = ((1 - exposure_map) / (1 - darkest)).clamp(max=1).pow(3)
    return (exposure_map - 0.5 * (darkest - BLACK_LEVEL).clamp(min=0) * shadow_weight).maximum(brightness)
