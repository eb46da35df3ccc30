"""The one image reader behind the pipeline, the trainer and the evaluator."""

import io
import os
import stat
import struct
from dataclasses import replace

import numpy as np
import pyvips
from PIL import Image

from ..utils.filesystem import PathLike, to_path
from ..utils.imports import MissingExtraError
from . import exif, xmp
from .color import check_standard_dynamic_range
from .decoders import DecodedImage, decode_file, decode_pil_image
from .formats import RAW_SUFFIXES
from .photo import MAX_PIXELS, Photo, PhotoError
from .raw import decode_raw
from .vips import attach_blocks, describe_codec_error, to_array

CODEC_ERRORS = (pyvips.Error, OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error, LookupError)
"""What the codec libraries raise for a damaged file."""
# For each EXIF orientation: whether to mirror the columns, and then the counterclockwise quarter turns.
_ORIENTATIONS = {2: (True, 0), 3: (False, 2), 4: (True, 2), 5: (True, 1), 6: (False, 3), 7: (True, 3), 8: (False, 1)}


def read_photo(path: PathLike, content: bytes | None = None, max_pixels: int = MAX_PIXELS) -> Photo:
    """Read an image or camera RAW file, upright and at its full depth.

    Args:
        path: The file. Its content selects the decoder, except that a RAW file is recognized by its suffix.
        content: The file's bytes, if they are already in memory.
        max_pixels: The size limit, which is checked from the header.

    Returns:
        The pixels and the metadata.

    Raises:
        PhotoError: If the file is missing, damaged, unsupported or too large.
        MissingExtraError: If it is a RAW file and rawpy is not installed.
    """
    path = to_path(path)
    decode = decode_raw if path.suffix.lower() in RAW_SUFFIXES else decode_file
    try:
        with path.open("rb") if content is None else io.BytesIO(content) as file:
            file_mode = stat.S_IMODE(os.fstat(file.fileno()).st_mode) if content is None else None
            return replace(_build_photo(decode(file, max_pixels)), file_mode=file_mode)
    except MissingExtraError as error:
        raise MissingExtraError(f"{path}: {error}") from error
    except CODEC_ERRORS as error:
        raise PhotoError(f"{path}: {describe_codec_error(error)}") from error


def convert_pil_image(image: Image.Image) -> Photo:
    """Return the pixels, alpha and color encoding of a PIL image, as `read_photo` would for its file."""
    return _build_photo(decode_pil_image(image, MAX_PIXELS))


def _build_photo(decoded: DecodedImage) -> Photo:
    metadata, pixels = decoded.metadata, decoded.pixels
    check_standard_dynamic_range(metadata)
    if decoded.is_cmyk:
        pixels = _convert_cmyk_to_srgb(pixels, metadata.icc_profile)
    orientation = decoded.orientation or exif.read_orientation(metadata.exif) or xmp.read_orientation(metadata.xmp)
    if orientation in _ORIENTATIONS:
        is_mirrored, quarter_turns = _ORIENTATIONS[orientation]
        pixels = np.ascontiguousarray(np.rot90(pixels[:, ::-1] if is_mirrored else pixels, quarter_turns))

    height, width, channels = pixels.shape
    color_channels = 1 if channels < 3 else 3
    if channels > color_channels + 1:
        raise ValueError(f"it has {channels} channels, and the extra ones would be lost")
    updated_exif = exif.update_exif(metadata.exif, width, height) if metadata.exif else None
    omitted_content = xmp.list_appended_content(metadata.xmp) or decoded.omitted_content
    omitted_content += ["corrupt EXIF"] * bool(metadata.exif and not updated_exif)
    return Photo(
        rgb=pixels[..., :1].repeat(3, axis=2) if color_channels == 1 else pixels[..., :3],
        alpha=pixels[..., color_channels] if channels > color_channels else None,
        color_model="cmyk" if decoded.is_cmyk else "gray" if color_channels == 1 else "rgb",
        metadata=replace(metadata, exif=updated_exif, xmp=metadata.xmp and xmp.update_xmp(metadata.xmp)),
        is_lossless=decoded.is_lossless,
        omitted_content=tuple(dict.fromkeys(omitted_content)),
    )


def _convert_cmyk_to_srgb(pixels: np.ndarray, icc_profile: bytes | None) -> np.ndarray:
    if icc_profile is None:  # Viewers show untagged CMYK as the complement of RGB.
        white = np.iinfo(pixels.dtype).max
        rgb = (white - pixels[..., :3]) * ((white - pixels[..., 3:4]) / np.float32(white))
        return np.dstack([rgb.round().astype(pixels.dtype), pixels[..., 4:]])
    image = attach_blocks(pyvips.Image.new_from_array(pixels, interpretation="cmyk"), {"icc-profile-data": icc_profile})
    # Without compensation, the deepest black of ink would read as a dark gray, and be brightened.
    options = {"depth": 8 * pixels.itemsize, "black_point_compensation": True}
    return to_array(image.icc_transform("srgb", embedded=True, input_profile="cmyk", **options))
