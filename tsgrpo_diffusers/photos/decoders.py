"""One decoder for each codec library. The file's content selects it."""

import io
import os
import re
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

import numpy as np
import pillow_heif
import pyvips
from PIL import BmpImagePlugin, ExifTags, Image, JpegImagePlugin

from .exif import EXIF_PREFIX, extract_exif, get_tag_value, parse_tiff
from .photo import Metadata, check_image_size
from .png_chunks import read_png_metadata
from .vips import describe_codec_error, to_array

MILLIMETERS_PER_INCH = 25.4
VIPS_LOADERS = ("jpeg", "uhdr", "png", "tiff", "webp", "heif")
VIPS_BLOCKS = {"icc_profile": "icc-profile-data", "exif": "exif-data", "xmp": "xmp-data", "iptc": "iptc-data"}


@dataclass
class DecodedImage:
    """Pixels and metadata as a file stores them."""

    pixels: np.ndarray
    """Shape `(height, width, channels)`."""
    metadata: Metadata
    is_cmyk: bool = False
    orientation: int | None = None
    """The container's own orientation, which takes precedence over that in EXIF and XMP."""
    is_lossless: bool = False
    omitted_content: list[str] = field(default_factory=list)


def decode_file(file: BinaryIO, max_pixels: int) -> DecodedImage:
    """Decode an open file at its full depth.

    Raises:
        ValueError: If it is not a supported image, has several frames, or has more than `max_pixels` pixels.
    """
    signature = file.read(16)
    if pillow_heif.get_file_mimetype(signature).startswith(("image/heic", "image/heif")) and _is_hevc(file):
        return _decode_heic(file, max_pixels)
    if signature.startswith(b"BM"):
        file.seek(0)
        return decode_pil_image(BmpImagePlugin.BmpImageFile(file), max_pixels)
    return _decode_with_vips(file, max_pixels)


def decode_pil_image(image: Image.Image, max_pixels: int) -> DecodedImage:
    """Convert a PIL image of any mode that has a fixed white level."""
    check_image_size(*image.size, max_pixels)
    if image.mode in ("I", "F"):
        raise ValueError(f"a PIL image of mode {image.mode} has no fixed white level; pass an array in [0, 1]")
    if image.mode.startswith("I;16"):
        pixels = np.asarray(image).astype(np.uint16)
    elif image.mode == "CMYK":
        pixels = np.asarray(image)
    else:
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        pixels = np.asarray(image.convert(mode + "A" * image.has_transparency_data))
    gamma = None if "srgb" in image.info else image.info.get("gamma")
    metadata = Metadata(icc_profile=image.info.get("icc_profile"), cicp=_get_cicp(image.info), gamma=gamma)
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except SyntaxError:  # Pillow's error for corrupt EXIF.
        orientation = None
    return DecodedImage(np.atleast_3d(pixels), metadata, image.mode == "CMYK", orientation)


def _check_frame_count(frame_count: int) -> None:
    if frame_count > 1:
        raise ValueError(f"it has {frame_count} frames, and all but the first would be lost")


def _is_hevc(file: BinaryIO) -> bool:
    """Return whether a HEIF file's brands exclude AVIF, which may also have the generic major brand."""
    file.seek(0)
    return b"avif" not in file.read(48)


def _get_cicp(info: dict[Any, Any]) -> tuple[int, int] | None:
    nclx = info.get("nclx_profile")
    return (nclx["color_primaries"], nclx["transfer_characteristics"]) if nclx else None


def _decode_heic(file: BinaryIO, max_pixels: int) -> DecodedImage:
    heif = pillow_heif.open_heif(file, convert_hdr_to_8bit=False)
    check_image_size(heif.size[0], heif.size[1], max_pixels)
    _check_frame_count(len(heif))
    info = heif.info
    exif = (info.get("exif") or b"").removeprefix(EXIF_PREFIX) or None
    metadata = Metadata(icc_profile=info.get("icc_profile"), cicp=_get_cicp(info), exif=exif, xmp=info.get("xmp"))
    omitted_content = ["gain map" if "gainmap" in name else "auxiliary image" for name in info.get("aux", ())]
    omitted_content += ["depth map" for _ in info.get("depth_images", ())]
    # libheif has already applied the rotation.
    return DecodedImage(np.atleast_3d(np.asarray(heif)), metadata, orientation=1, omitted_content=omitted_content)


def _open_with_vips(file: BinaryIO, loader: Any = None, **options: Any) -> pyvips.Image:
    # A source, because libvips reads options from a file name that ends in brackets.
    if isinstance(file, io.BytesIO):
        source = pyvips.Source.new_from_memory(file.getvalue())
    else:
        source = pyvips.Source.new_from_file(os.fsencode(file.name))
    options |= {"access": "sequential", "fail_on": "error"}
    try:
        return loader(source, **options) if loader else pyvips.Image.new_from_source(source, "", **options)
    except pyvips.Error as error:
        raise ValueError(f"damaged, or not an image ({describe_codec_error(error)})") from error


def _decode_with_vips(file: BinaryIO, max_pixels: int) -> DecodedImage:
    image = _open_with_vips(file)
    loader = image.get("vips-loader").partition("load")[0]
    if loader not in VIPS_LOADERS:
        raise ValueError(f"its content is {loader.upper()}, which is not a supported format")
    frame_count, tiff_directory = image.get_n_pages(), None
    if loader == "uhdr":  # A JPEG with a gain map.
        loader, image = "jpeg", _open_with_vips(file, pyvips.Image.jpegload_source)
    elif loader == "tiff" and (directories := parse_tiff(file)):
        pages = [index for index, directory in enumerate(directories) if not _is_preview_page(directory)] or [0]
        frame_count, tiff_directory = len(pages), directories[pages[0]]
        image = _open_with_vips(file, page=pages[0])
    check_image_size(image.width, image.height, max_pixels)
    if image.format not in ("uchar", "ushort") or image.interpretation in ("lab", "labq", "labs"):
        raise ValueError("only 8-bit and 16-bit RGB, gray and CMYK are supported, not floating point or Lab")

    blocks: dict[str, Any] = {key: image.get(name) for key, name in VIPS_BLOCKS.items() if image.get_typeof(name)}
    blocks["exif"] = (
        extract_exif(tiff_directory) if tiff_directory else blocks.get("exif", b"").removeprefix(EXIF_PREFIX)
    )
    resolution = image.xres * MILLIMETERS_PER_INCH, image.yres * MILLIMETERS_PER_INCH
    metadata = Metadata(**blocks, pixels_per_inch=resolution if min(image.xres, image.yres) > 1 else None)
    _check_frame_count(frame_count)
    decoded = DecodedImage(to_array(image), metadata, image.interpretation == "cmyk")

    # What libvips does not expose.
    file.seek(0)
    if tiff_directory:
        decoded.orientation = get_tag_value(tiff_directory, ExifTags.Base.Orientation)
    elif loader == "png":
        decoded.metadata, frame_count = read_png_metadata(file, metadata)
        _check_frame_count(frame_count)
    elif loader == "jpeg":
        info = JpegImagePlugin.JpegImageFile(file).info
        decoded.metadata = replace(metadata, comment=info.get("comment"))
        decoded.omitted_content += ["embedded image"] * ("mp" in info)
    elif loader == "webp":
        decoded.is_lossless = re.findall(rb"VP8[ L]", file.read())[:1] == [b"VP8L"]
    elif loader == "heif":
        decoded.metadata = replace(metadata, cicp=_get_cicp(pillow_heif.open_heif(file).info))
        decoded.orientation = 1
    return decoded


def _is_preview_page(directory: dict[str, Any]) -> bool:
    return bool((get_tag_value(directory, ExifTags.Base.NewSubfileType) or 0) & 1)
