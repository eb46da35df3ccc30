"""Conversions between arrays and libvips images."""

import numpy as np
import pyvips


def to_vips(pixels: np.ndarray) -> pyvips.Image:
    """Wrap uint8 or uint16 pixels of shape `(height, width[, channels])`: gray or RGB, with or without alpha."""
    height, width, channels = np.atleast_3d(pixels).shape
    is_16_bit = pixels.dtype == np.uint16
    buffer = np.ascontiguousarray(pixels).data
    image = pyvips.Image.new_from_memory(buffer, width, height, channels, "ushort" if is_16_bit else "uchar")
    gray, color = ("grey16", "rgb16") if is_16_bit else ("b-w", "srgb")
    return image.copy(interpretation=gray if channels < 3 else color)


def to_array(image: pyvips.Image) -> np.ndarray:
    """Compute an image's pixels, in the shape `(height, width, channels)`."""
    return image.numpy().reshape(image.height, image.width, image.bands)


def attach_blocks(image: pyvips.Image, blocks: dict[str, bytes | None]) -> pyvips.Image:
    """Return a copy of `image` with the metadata `blocks` that are not empty, under libvips' field names."""
    image = image.copy()
    for name, block in blocks.items():
        if block:
            image.set_type(pyvips.GValue.blob_type, name, block)
    return image


def describe_codec_error(error: Exception) -> str:
    """Return the cause of a codec or file system error in one line, without the path."""
    if isinstance(error, pyvips.Error):
        lines = (error.detail.strip() or error.message).splitlines()
        return "; ".join(dict.fromkeys(line.split(": ", 1)[-1] for line in lines))
    return getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__
