"""Small copies of an image, for comparisons and screens."""

from dataclasses import replace

import numpy as np

from .color import convert_to_srgb
from .photo import Photo
from .vips import to_array, to_vips


def downscale_pixels(pixels: np.ndarray, max_size: int) -> np.ndarray:
    """Scale integer pixels of shape `(height, width, channels)` down, if needed, to at most `max_size` per side."""
    scale = max_size / max(pixels.shape[:2])
    if scale >= 1:
        return pixels
    horizontal_scale, vertical_scale = (max(scale, 1 / side) for side in pixels.shape[1::-1])
    return to_array(to_vips(pixels).resize(horizontal_scale, vscale=vertical_scale))


def downscale_photo(photo: Photo, max_size: int) -> Photo:
    """Scale a photo down to at most `max_size` per side. Pixels under alpha 0 do not affect the result."""
    if photo.alpha is None:
        return replace(photo, rgb=downscale_pixels(photo.rgb, max_size))
    visible_rgb = np.where(photo.alpha[..., None] > 0, photo.rgb, 0)
    alpha = downscale_pixels(photo.alpha[..., None], max_size)[..., 0]
    return replace(photo, rgb=downscale_pixels(visible_rgb, max_size), alpha=alpha)


def render_preview(photo: Photo, max_size: int) -> np.ndarray:
    """Return 8-bit sRGB pixels of shape `(height, width, 3)`, at most `max_size` per side, composited over black."""
    photo = convert_to_srgb(downscale_photo(photo, max_size))
    white = np.iinfo(photo.rgb.dtype).max
    opacity = np.float32(1) if photo.alpha is None else photo.alpha[..., None] / np.float32(white)
    return (photo.rgb * (opacity * np.float32(255 / white))).round().astype(np.uint8)
