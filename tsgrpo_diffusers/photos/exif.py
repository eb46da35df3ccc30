"""EXIF blocks. They are patched in place and never rebuilt, because maker notes hold absolute offsets."""

import io
import struct
from pathlib import Path
from typing import Any, BinaryIO

import tifftools
from PIL import ExifTags

Tag = ExifTags.Base
EXIF_PREFIX = b"Exif\0\0"
DESCRIPTIVE_TAGS = (
    *(Tag.ImageDescription, Tag.Make, Tag.Model, Tag.Software, Tag.DateTime, Tag.Artist, Tag.Copyright),
    *(ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo),
)
"""The tags of a TIFF's first directory that describe the image. The others describe how its pixels are stored."""
PARSE_ERRORS = (tifftools.TifftoolsError, struct.error, ValueError, LookupError, OverflowError, RecursionError)
_INTEGER_FORMATS = {tifftools.Datatype.SHORT.value: "H", tifftools.Datatype.LONG.value: "L"}


def parse_tiff(source: bytes | BinaryIO) -> list[dict[str, Any]]:
    """Return the image file directories of a TIFF file or an EXIF block, or an empty list if it is corrupt."""
    try:
        return tifftools.read_tiff(io.BytesIO(source) if isinstance(source, bytes) else source)["ifds"]
    except PARSE_ERRORS:
        return []


def get_tag_value(directory: dict[str, Any], tag: int) -> Any:
    """Return the first value of a numeric tag, or `None`."""
    return next(iter(directory["tags"].get(tag, {}).get("data") or ()), None)


def read_orientation(exif: bytes | None) -> int | None:
    """Return the EXIF orientation, or `None` if there is none."""
    directories = parse_tiff(exif) if exif else []
    return get_tag_value(directories[0], Tag.Orientation) if directories else None


def update_exif(exif: bytes, width: int, height: int) -> bytes | None:
    """Make a block describe upright pixels of the given size, and erase its thumbnail, which would stay dark.

    Returns:
        A block in which no data has moved, or `None` if `exif` is corrupt.
    """
    if not (directories := parse_tiff(exif)):
        return None
    first, block = directories[0], bytearray(exif)
    byte_order = ">" if first["bigEndian"] else "<"

    def set_integer(directory: dict[str, Any], tag: int, value: int) -> None:
        entry = directory["tags"].get(tag)
        if entry and entry["datatype"] in _INTEGER_FORMATS and entry["count"] == 1:
            struct.pack_into(byte_order + _INTEGER_FORMATS[entry["datatype"]], block, entry["datapos"], value)

    try:
        set_integer(first, Tag.Orientation, 1)
        for exif_directory, *_ in filter(None, first["tags"].get(ExifTags.IFD.Exif, {}).get("ifds", [])):
            set_integer(exif_directory, Tag.ExifImageWidth, width)
            set_integer(exif_directory, Tag.ExifImageHeight, height)
        for thumbnail_directory in directories[1:]:
            start = get_tag_value(thumbnail_directory, Tag.JpegIFOffset) or 0
            stop = start + (get_tag_value(thumbnail_directory, Tag.JpegIFByteCount) or 0)
            block[start:stop] = bytes(len(block[start:stop]))
        next_directory_offset = first["offset"] + 2 + 12 * first["tagcount"]
        block[next_directory_offset : next_directory_offset + 4] = bytes(4)
    except PARSE_ERRORS:
        return None
    return bytes(block)


def extract_exif(directory: dict[str, Any]) -> bytes | None:
    """Return the descriptive tags of a TIFF's directory as an EXIF block, or `None` if it has none."""
    if not (tags := _select_descriptive_tags(directory)):
        return None
    block = io.BytesIO()
    try:
        tifftools.write_tiff(directory | {"tags": tags}, block, bigtiff=False)
    except PARSE_ERRORS:
        return None
    return block.getvalue()


def embed_exif(path: Path, exif: bytes) -> None:
    """Add the descriptive tags of an EXIF block to the TIFF file at `path`."""
    tiff = tifftools.read_tiff(path)
    tiff["ifds"][0]["tags"].update(_select_descriptive_tags(parse_tiff(exif)[0]))
    tifftools.write_tiff(tiff, path, allowExisting=True)


def _select_descriptive_tags(directory: dict[str, Any]) -> dict[int, Any]:
    return {int(tag): directory["tags"][tag] for tag in DESCRIPTIVE_TAGS if tag in directory["tags"]}
