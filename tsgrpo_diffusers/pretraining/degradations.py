"""Synthetic dark scenes and their targets, from well-lit thumbnails.

The functions work on log-odds, where a camera's S-shaped response makes a change of exposure a shift. All tensors
have the shape `(batch_size, 3, height, width)`, or one channel for a map.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.tone_mapping import compute_guide, estimate_illumination, fit_guided_filter
from ..utils.pixels import apply_box_filter, compute_luma, compute_mean, compute_quantiles
from .random_parameters import sample_log_uniform, sample_mask, sample_smooth_field, sample_uniform

RETAINED_LIGHTING = 0.15
"""Share of the uneven darkening that a target keeps."""
TARGET_LEVEL = 0.46
"""Mean level toward which the targets are normalized."""


def shift_to_level(log_odds: Tensor, level: Tensor) -> Tensor:
    """Shift `log_odds` until each image's mean is `level`."""
    for _ in range(6):
        log_odds = log_odds + level.logit() - compute_mean(log_odds.sigmoid()).logit(1e-6)
    return log_odds


def apply_camera_response(log_odds: Tensor, darkness: Tensor) -> Tensor:
    """Make underexposed regions more saturated, often steeper, and slightly green. `darkness` is in [0, 1]."""
    gray = compute_luma(log_odds)
    chroma = (log_odds - gray) * (1 + darkness * sample_uniform(gray, -0.1, 0.7))
    warmth = sample_uniform(gray, -0.3, 0.3)
    color_cast = torch.cat([warmth - 0.12, 0 * warmth, -warmth], 1) + sample_uniform(gray, -0.12, 0.12, 3)
    return gray * (1 + darkness * sample_uniform(gray, -0.1, 0.35)) + chroma + darkness * color_cast


def simulate_underexposure(images: Tensor, level: Tensor) -> Tensor:
    """Return `images` as a camera would record them at the mean `level`, of shape `(batch_size, 1, 1, 1)`."""
    darkness = ((compute_mean(images).logit(1e-3) - level.logit()) / 2.5).clamp(0, 1)
    # White in a well-lit image is a finite luminance, and darkens with the rest.
    log_odds = (images * (1 - darkness * sample_log_uniform(images, 0.01, 0.1))).logit(1e-4)
    return shift_to_level(apply_camera_response(log_odds, darkness), level).sigmoid()


def simulate_uneven_lighting(images: Tensor, illumination: Tensor) -> tuple[Tensor, Tensor]:
    """Return backlit and night scenes, with darkened objects, falloff and colored light, and their targets."""
    log_odds = images.logit(5e-3)
    shapes = (illumination - compute_mean(illumination)) / (illumination.std((1, 2, 3), keepdim=True) + 0.2)
    shapes = shapes + sample_smooth_field(images, 4) * sample_uniform(images, 0, 0.7)
    is_shadow = ((sample_uniform(images, -0.9, 1.6) - shapes) * sample_log_uniform(images, 2, 14)).sigmoid()
    # A foreground cut out along another image's shapes has every albedo, as a real backlit subject does.
    is_composite = sample_mask(images, 0.4)
    is_shadow = torch.where(is_composite, ((is_shadow.roll(1, 0) - 0.5) * 8).sigmoid(), is_shadow)
    log_odds = torch.where(is_composite, log_odds.roll(1, 0).lerp(log_odds, is_shadow), log_odds)

    highlight = (1 - is_shadow) * sample_uniform(images, 0, 1.2)
    falloff = F.softplus(sample_smooth_field(images, 4) * sample_uniform(images, 0, 1.5), 2)
    shadow = is_shadow * sample_uniform(images, 0.6, 3.2) + falloff * sample_mask(images, 0.6)
    is_night = sample_mask(images, 0.45)
    underexposure = sample_uniform(images, 0, 1.8) * (is_night | sample_mask(images, 0.35))
    shadow_depth = compute_mean(shadow * is_shadow) / (compute_mean(is_shadow) + 1e-3)
    underexposure = underexposure.minimum((4.6 - shadow_depth).clamp(min=0))
    warmth = sample_uniform(images, -0.5, 1.1) * is_night * sample_mask(images, 0.7)
    tint = torch.cat([0.7 * warmth, 0 * warmth, -1.2 * warmth], 1)
    darkening = (shadow + underexposure).clamp(max=5)
    scenes = apply_camera_response(log_odds, (darkening / 4).clamp(max=1)) + highlight - darkening + tint
    targets = (
        log_odds + 0.6 * highlight - RETAINED_LIGHTING * shadow - (0.15 + 0.3 * is_night) * underexposure + 0.6 * tint
    )

    is_sky, sky = sample_night_sky(images)
    is_sky = is_sky * is_night
    scenes = scenes.lerp(sky, is_sky).sigmoid()
    targets = targets.lerp(sky + 0.5 * underexposure + 0.7, is_sky).sigmoid()
    lamps = sample_lamps(images) * is_night
    # Flare and raised blacks would become haze, so the target has none.
    veil = compute_mean(scenes) * sample_uniform(images, 0, 0.3) * sample_mask(images, 0.4)
    return add_light(scenes, lamps.maximum(veil)), add_light(targets, lamps)


def sample_night_sky(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return a soft mask above a random horizon in half of the images, and the log-odds of a dark sky."""
    rows = torch.linspace(0, 1, images.shape[2], device=images.device)[:, None] + 0.08 * sample_smooth_field(images, 7)
    is_sky = ((sample_uniform(images, 0.15, 0.6) - rows) * 80).sigmoid() * sample_mask(images, 0.5)
    color = sample_uniform(images, -6, -2.2) + sample_uniform(images, -0.4, 0.4, 3)
    return is_sky, color + rows * sample_uniform(images, 0, 2)


def sample_lamps(images: Tensor) -> Tensor:
    """Return colored point lights with a glow, in [0, 1]."""
    points = torch.rand_like(images[:, :1]) < sample_log_uniform(images, 1e-4, 3e-3)
    points = points * torch.rand_like(images[:, :1])
    glow = 5 * apply_box_filter(points, 3) + 12 * apply_box_filter(apply_box_filter(points, 5), 5)
    return ((points + glow) * sample_uniform(images, 0.6, 1, 3)).clamp(0, 1)


def add_light(images: Tensor, light: Tensor) -> Tensor:
    """Blend `light` into `images` in screen mode, which cannot exceed white."""
    return images + (1 - images) * light


def simulate_steep_night(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return night JPEGs with a steep curve and crushed blacks, and targets that are still night scenes."""
    log_odds = images.logit(5e-3) + sample_smooth_field(images, 4) * sample_uniform(images, 0.2, 1.2)
    warmth = sample_uniform(images, -0.4, 1.3) * sample_mask(images, 0.7)
    tint = torch.cat([0.7 * warmth, 0 * warmth, -1.3 * warmth], 1)
    level = sample_log_uniform(images, 0.025, 0.22)
    scenes = shift_to_level(log_odds * sample_uniform(images, 1.2, 2.2) + tint, level).sigmoid()
    black_level = level * sample_uniform(images, 0, 0.25)
    scenes = ((scenes - black_level) / (1 - black_level)).clamp(min=0)
    scene_log_odds = scenes.logit(1e-4)
    compressed = scene_log_odds - 0.3 * (compute_guide(scenes) + tint)
    return scenes, torch.maximum(shift_to_level(compressed, 0.2 + 0.8 * level), scene_log_odds - 0.1).sigmoid()


def normalize_exposure(images: Tensor, illumination: Tensor) -> tuple[Tensor, Tensor]:
    """Give the targets one style, since a dark frame does not show how its photographer would have exposed it.

    Returns:
        Images with a mean near `TARGET_LEVEL` and no large region in deep shadow, and their illumination.
    """
    shadow_depth = -compute_quantiles(illumination[..., ::2, ::2], (0.12,))[..., None, None]
    lift = (1 - 1.5 / shadow_depth.clamp(min=1.5)).clamp(max=0.55) * F.softplus(-illumination, 2)
    log_odds = images.logit(1e-3) + lift
    level = (TARGET_LEVEL + 0.35 * (compute_mean(log_odds.sigmoid()) - 0.47)).clamp(0.3, 0.62)
    return shift_to_level(log_odds, level).sigmoid(), illumination + lift


def sample_training_pairs(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return scenes and targets: underexposed, unevenly lit, steep night and well-lit ones."""
    guide = compute_guide(images)
    normalized, illumination = normalize_exposure(images, estimate_illumination(guide, fit_guided_filter(guide)))
    counts = [round(share * len(images)) for share in (0.34, 0.66, 0.8)]
    for_underexposure, for_uneven, for_night, well_lit = normalized.tensor_split(counts)

    level = sample_log_uniform(for_underexposure, 0.012, 0.3)
    # The darkest frames stay slightly dimmer, which shows less of their noise.
    dimmed = (for_underexposure.logit(1e-4) + 0.4 * (level / 0.065).log().clamp(-0.9, 0)).sigmoid()
    well_lit = shift_to_level(well_lit.logit(1e-3), sample_uniform(well_lit, 0.38, 0.7)).sigmoid()
    originals = images[counts[2] :]
    well_lit = torch.where(compute_mean(originals) > 0.38, originals, well_lit)
    pairs = [
        (simulate_underexposure(for_underexposure, level), dimmed),
        simulate_uneven_lighting(for_uneven, illumination[counts[0] : counts[1]]),
        simulate_steep_night(for_night),
        (well_lit, well_lit),
    ]
    scenes, targets = (torch.cat(batches) for batches in zip(*pairs, strict=True))

    # A small light source must not change the rest of the frame.
    field = sample_smooth_field(images, 9)
    patch = ((field - field.amax((2, 3), keepdim=True) + sample_uniform(images, 0.05, 0.7)) * 40).sigmoid()
    patch = patch * sample_mask(images, 0.35) * sample_uniform(images, 0.7, 1.3).clamp(max=1)
    return add_light(scenes, patch), add_light(targets, patch)
