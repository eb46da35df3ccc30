"""A decoded image file."""

from dataclasses import dataclass, field

import numpy as np

MAX_PIXELS = 250_000_000


@dataclass(frozen=True)
class Metadata:
    """What a file holds beside its pixels. The blocks are the file's own bytes."""

    icc_profile: bytes | None = None
    cicp: tuple[int, int] | None = None
    """The color primaries and transfer characteristics of ITU-T H.273, from PNG's cICP or HEIF's nclx."""
    gamma: float | None = None
    """The encoding exponent in PNG's gAMA chunk."""
    exif: bytes | None = None
    """A TIFF structure, without the `Exif` prefix."""
    xmp: bytes | None = None
    iptc: bytes | None = None
    comment: bytes | None = None
    png_chunks: tuple[tuple[bytes, bytes], ...] = ()
    """The type and data of each text or color chunk."""
    pixels_per_inch: tuple[float, float] | None = None


@dataclass(frozen=True)
class Photo:
    """Upright pixels, and what is needed to save them as they were stored."""

    rgb: np.ndarray
    """Shape `(height, width, 3)`, uint8 or uint16, in the color encoding that `metadata` describes."""
    alpha: np.ndarray | None = None
    """Shape `(height, width)`, in the same dtype."""
    color_model: str = "rgb"
    """How the file stored color: "rgb", "gray" or "cmyk"."""
    metadata: Metadata = field(default_factory=Metadata)
    is_lossless: bool = False
    """Whether the file was a lossless WebP."""
    file_mode: int | None = None
    """The file's permission bits, which limit those of a file written from it."""
    omitted_content: tuple[str, ...] = ()
    """Descriptions of what was not read, such as a motion photo's video."""


class PhotoError(ValueError):
    """A file that cannot be read or written. The message names the file and the cause."""


def check_image_size(width: int, height: int, max_pixels: int = MAX_PIXELS) -> None:
    """Raise `ValueError` if an image has more than `max_pixels` pixels."""
    if width * height > max_pixels:
        raise ValueError(f"{width}×{height} is over the limit of {max_pixels // 10**6} megapixels")
