"""Saving an image with the depth, color model and metadata that it was read with."""

import io
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
import pyvips
from PIL import Image

from ..utils.filesystem import PathLike, atomic_file, to_path
from .color import convert_to_srgb, replace_color_tags
from .decoders import MILLIMETERS_PER_INCH
from .exif import EXIF_PREFIX, embed_exif
from .formats import FORMATS
from .photo import Photo, PhotoError
from .png_chunks import insert_png_metadata
from .reading import CODEC_ERRORS
from .vips import attach_blocks, describe_codec_error, to_array, to_vips

PHOTOSHOP_SIGNATURE = b"Photoshop 3.0\0"
"""The start of the JPEG segment that holds IPTC data."""


def write_photo(photo: Photo, path: PathLike) -> None:
    """Write an image atomically, with all the depth and metadata that the format can hold.

    Args:
        photo: The result of `read_photo` or `enhance_photo`.
        path: The destination, whose suffix selects the format. An existing file is replaced.

    Raises:
        PhotoError: If the format is not supported, or the file cannot be written.
    """
    path = to_path(path)
    if (file_format := FORMATS.get(path.suffix.lower())) is None:
        raise PhotoError(f"{path}: expected a suffix among {', '.join(sorted(FORMATS))}, got {path.suffix!r}")
    try:
        photo = _convert_color(photo, file_format)
        with atomic_file(path, photo.file_mode) as partial_path:
            if file_format == "tiff":
                _write_tiff(photo, partial_path)
            else:  # Through memory, because some encoders do not report a full disk.
                partial_path.write_bytes(_ENCODERS[file_format](photo))
    except CODEC_ERRORS as error:
        raise PhotoError(f"{path}: could not be written: {describe_codec_error(error)}") from error


def _convert_color(photo: Photo, file_format: str) -> Photo:
    """Express the color model and encoding in a way that the format can hold."""
    if photo.color_model == "cmyk" and file_format not in ("jpeg", "tiff"):
        photo = replace(photo, color_model="rgb", metadata=replace(photo.metadata, icc_profile=None))
    if file_format == "bmp" or (photo.color_model == "gray" and file_format == "webp"):
        return convert_to_srgb(photo)
    if file_format == "png" or (file_format == "heic" and not photo.metadata.gamma):
        return photo
    return replace_color_tags(photo)


def _merge_channels(photo: Photo) -> np.ndarray:
    """Return the pixels in the file's color model, with alpha: `(height, width, channels)`."""
    pixels = photo.rgb
    if photo.color_model == "gray":
        image = to_vips(pixels)
        pixels = to_array((image.recomb([[0.299, 0.587, 0.114]]) + 0.5).cast(image.format))
    elif photo.color_model == "cmyk":
        pixels = _convert_srgb_to_cmyk(pixels, photo.metadata.icc_profile)
    return pixels if photo.alpha is None else np.dstack([pixels, photo.alpha])


def _convert_srgb_to_cmyk(rgb: np.ndarray, icc_profile: bytes | None) -> np.ndarray:
    if icc_profile is None:
        white, max_channel = np.iinfo(rgb.dtype).max, rgb.max(2, keepdims=True)
        inks = (max_channel - rgb) * (np.float32(white) / max_channel.clip(min=1))
        return np.dstack([inks.round().astype(rgb.dtype), white - max_channel])
    connection_space = attach_blocks(to_vips(rgb).icc_import(input_profile="srgb"), {"icc-profile-data": icc_profile})
    return to_array(connection_space.icc_export(depth=8 * rgb.itemsize, black_point_compensation=True))


def _build_vips_image(photo: Photo, blocks: dict[str, bytes | None]) -> pyvips.Image:
    image = to_vips(_merge_channels(photo))
    if photo.color_model == "cmyk":
        image = image.copy(interpretation="cmyk")
    horizontal, vertical = photo.metadata.pixels_per_inch or (72, 72)
    image = image.copy(xres=horizontal / MILLIMETERS_PER_INCH, yres=vertical / MILLIMETERS_PER_INCH)
    return attach_blocks(image, {"icc-profile-data": photo.metadata.icc_profile} | blocks)


def _encode_with_pillow(photo: Photo, file_format: str, **options: Any) -> bytes:
    """Encode 8-bit pixels. Pillow writes EXIF as the bytes that it is given, where libvips would rebuild it."""
    pixels, metadata = _merge_channels(photo), photo.metadata
    if pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    mode = "CMYK" if photo.color_model == "cmyk" else ("L", "LA", "RGB", "RGBA")[pixels.shape[2] - 1]
    image = Image.frombuffer(mode, pixels.shape[1::-1], np.ascontiguousarray(pixels), "raw", mode, 0, 1)
    optional_values = {
        "icc_profile": metadata.icc_profile,
        "exif": metadata.exif and EXIF_PREFIX + metadata.exif,
        "xmp": metadata.xmp,
        "dpi": metadata.pixels_per_inch,
    }
    options |= {name: value for name, value in optional_values.items() if value}
    content = io.BytesIO()
    (image.convert("RGBA") if mode == "LA" else image).save(content, file_format, **options)
    return content.getvalue()


def _encode_jpeg(photo: Photo) -> bytes:
    if photo.alpha is not None:  # JPEG has no alpha, and must not reveal the pixels under it.
        image = to_vips(np.dstack([photo.rgb, photo.alpha]))
        photo = replace(photo, rgb=to_array(image.flatten(max_alpha=np.iinfo(photo.rgb.dtype).max)), alpha=None)
    iptc, iptc_segment = photo.metadata.iptc or b"", b""
    if iptc.startswith(PHOTOSHOP_SIGNATURE):
        iptc_segment = b"\xff\xed" + (len(iptc) + 2).to_bytes(2) + iptc
    options = {"comment": photo.metadata.comment, "extra": iptc_segment}
    return _encode_with_pillow(photo, "JPEG", quality=95, subsampling="4:4:4", **options)


def _encode_webp(photo: Photo) -> bytes:
    options = {"lossless": True, "exact": True, "quality": 25} if photo.is_lossless else {"quality": 95}
    return _encode_with_pillow(photo, "WEBP", **options)


def _encode_avif(photo: Photo) -> bytes:
    metadata = photo.metadata
    if photo.rgb.dtype == np.uint8:
        return _encode_with_pillow(photo, "AVIF", quality=90, subsampling="4:4:4", speed=8)
    image = _build_vips_image(
        photo, {"exif-data": metadata.exif and EXIF_PREFIX + metadata.exif, "xmp-data": metadata.xmp}
    )
    keep = "all" if metadata.exif else "icc,xmp"  # libvips would otherwise create an EXIF block.
    return image.write_to_buffer(".avif", Q=90, subsample_mode="off", effort=2, keep=keep)


def _encode_png(photo: Photo) -> bytes:
    png = _build_vips_image(photo, {}).write_to_buffer(".png", compression=3, filter="up", keep="icc")
    return insert_png_metadata(png, photo.metadata)


def _encode_heic(photo: Photo) -> bytes:
    pixels, metadata = _merge_channels(photo), photo.metadata
    mode = ("L", "LA", "RGB", "RGBA")[pixels.shape[2] - 1] + (";16" if pixels.dtype == np.uint16 else "")
    heif = pillow_heif.from_bytes(mode.replace("L;", "I;"), pixels.shape[1::-1], pixels.tobytes())
    blocks = {
        "icc_profile": metadata.icc_profile,
        "exif": metadata.exif and EXIF_PREFIX + metadata.exif,
        "xmp": metadata.xmp,
    }
    heif.info.update({name: block for name, block in blocks.items() if block})
    color_tags = dict(zip(("color_primaries", "transfer_characteristics"), metadata.cicp or (), strict=False))
    content = io.BytesIO()
    heif.save(content, quality=85, enc_params={"preset": "ultrafast"}, **color_tags)
    return content.getvalue()


def _encode_bmp(photo: Photo) -> bytes:
    return _encode_with_pillow(photo, "BMP")


def _write_tiff(photo: Photo, path: Path) -> None:
    metadata = photo.metadata
    image = _build_vips_image(photo, {"xmp-data": metadata.xmp, "iptc-data": metadata.iptc})
    options = {"compression": "deflate", "level": 1, "predictor": "horizontal", "resunit": "inch"}
    image.write_to_target(pyvips.Target.new_to_file(os.fsencode(path)), ".tiff", keep="icc,xmp,iptc", **options)
    if metadata.exif:
        embed_exif(path, metadata.exif)


_ENCODERS = {
    "jpeg": _encode_jpeg,
    "png": _encode_png,
    "webp": _encode_webp,
    "avif": _encode_avif,
    "heic": _encode_heic,
    "bmp": _encode_bmp,
}
