"""Camera RAW files, through rawpy."""

from typing import Any, BinaryIO

from PIL import ExifTags, Image

from ..utils.imports import import_extra
from .decoders import DecodedImage
from .exif import EXIF_PREFIX, extract_exif, parse_tiff
from .photo import Metadata, check_image_size

MAX_RAW_PIXELS = 150_000_000
SRGB_CURVE = (2.4, 12.92)


def decode_raw(file: BinaryIO, max_pixels: int) -> DecodedImage:
    """Develop a RAW file to 16-bit sRGB, with the camera's white balance and no automatic brightening.

    Raises:
        MissingExtraError: If rawpy is not installed.
        ValueError: If the file is damaged, unsupported or too large.
    """
    rawpy = import_extra("rawpy", "raw")
    try:
        with rawpy.imread(file) as raw:
            check_image_size(raw.sizes.raw_width, raw.sizes.raw_height, min(max_pixels, MAX_RAW_PIXELS))
            pixels = raw.postprocess(use_camera_wb=True, no_auto_bright=True, output_bps=16, gamma=SRGB_CURVE)
            exif = _read_tiff_exif(file) or _build_exif(raw.other)
    except rawpy.LibRawError as error:
        raise ValueError(f"damaged, or not a camera RAW file that LibRaw supports ({type(error).__name__})") from error
    return DecodedImage(pixels, Metadata(exif=exif), orientation=1)  # LibRaw has already applied the rotation.


def _read_tiff_exif(file: BinaryIO) -> bytes | None:
    """Return the EXIF of a TIFF-based file, without the maker note, whose offsets point into the RAW data."""
    if not (directories := parse_tiff(file)):
        return None
    for exif_directory, *_ in filter(None, directories[0]["tags"].get(ExifTags.IFD.Exif, {}).get("ifds", [])):
        exif_directory["tags"].pop(ExifTags.Base.MakerNote, None)
    return extract_exif(directories[0])


def _build_exif(shot: Any) -> bytes:
    """Return the exposure settings that LibRaw reads from every format."""
    tag, exif = ExifTags.Base, Image.Exif()
    settings = {
        tag.ISOSpeedRatings: min(round(shot.iso_speed), 65535),
        tag.ExposureTime: shot.shutter_speed,
        tag.FNumber: shot.aperture,
        tag.FocalLength: shot.focal_length,
        tag.DateTimeOriginal: shot.timestamp and shot.timestamp.strftime("%Y:%m:%d %H:%M:%S"),
    }
    exif[ExifTags.IFD.Exif] = {key: value for key, value in settings.items() if value}
    return exif.tobytes().removeprefix(EXIF_PREFIX)
