"""PNG's ancillary chunks, most of which libvips neither reads nor writes."""

import io
import os
import struct
from dataclasses import replace
from typing import BinaryIO

from PIL import PngImagePlugin

from .exif import EXIF_PREFIX
from .photo import Metadata

SIGNATURE_LENGTH = 8
HEADER_LENGTH = SIGNATURE_LENGTH + 25
"""The signature and the IHDR chunk."""
COLOR_CHUNKS = (b"cICP", b"gAMA", b"cHRM", b"sRGB")
TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
XMP_KEYWORD = "XML:com.adobe.xmp"
# ImageMagick and exiv2 store these blocks as hexadecimal text, after three lines of header.
RAW_PROFILES = {"Raw profile type exif": "exif", "Raw profile type APP1": "exif", "Raw profile type xmp": "xmp"}


def read_png_metadata(file: BinaryIO, metadata: Metadata) -> tuple[Metadata, int]:
    """Return `metadata` with the file's text, color and EXIF chunks added, and the file's number of frames."""
    file.seek(SIGNATURE_LENGTH)
    stream, chunks, frame_count = PngImagePlugin.PngStream(file), [], 1
    while (header := stream.read())[0] != b"IEND":
        chunk_type, position, length = header
        if chunk_type == b"acTL":
            frame_count = int.from_bytes(file.read(4))
        elif chunk_type == b"eXIf":
            metadata = replace(metadata, exif=file.read(length).removeprefix(EXIF_PREFIX))
        elif chunk_type in (*COLOR_CHUNKS, *TEXT_CHUNKS):
            data = file.read(length)
            keyword = data.partition(b"\0")[0].decode("latin-1")
            if keyword in RAW_PROFILES:
                file.seek(position)
                stream.call(chunk_type, position, length)
                block = bytes.fromhex(stream.im_text[keyword].split(None, 2)[2]).removeprefix(EXIF_PREFIX)
                name = RAW_PROFILES[keyword]
                metadata = replace(metadata, **{name: getattr(metadata, name) or block})  # type: ignore[arg-type]
            elif keyword != XMP_KEYWORD:
                chunks.append((chunk_type, data))
        file.seek(position + length + 4, os.SEEK_SET)

    data_by_type = dict(chunks)
    if b"cICP" in data_by_type:
        metadata = replace(metadata, cicp=(data_by_type[b"cICP"][0], data_by_type[b"cICP"][1]))
    if b"gAMA" in data_by_type and b"sRGB" not in data_by_type:
        metadata = replace(metadata, gamma=struct.unpack(">I", data_by_type[b"gAMA"])[0] / 100_000)
    return replace(metadata, png_chunks=tuple(chunks)), frame_count


def insert_png_metadata(png: bytes, metadata: Metadata) -> bytes:
    """Return an encoded PNG with the chunks, color tags, EXIF and XMP of `metadata` after its header."""
    chunks = list(metadata.png_chunks)
    if metadata.cicp and b"cICP" not in dict(chunks):
        chunks.append((b"cICP", bytes([*metadata.cicp, 0, 1])))
    if metadata.exif:
        chunks.append((b"eXIf", metadata.exif))
    if metadata.xmp:
        chunks.append((b"iTXt", XMP_KEYWORD.encode() + bytes(5) + metadata.xmp))
    if metadata.comment:
        chunks.append((b"tEXt", b"Comment\0" + metadata.comment.replace(b"\0", b"")))
    encoded_chunks = io.BytesIO()
    for chunk_type, data in chunks:
        PngImagePlugin.putchunk(encoded_chunks, chunk_type, data)
    return b"".join([png[:HEADER_LENGTH], encoded_chunks.getvalue(), memoryview(png)[HEADER_LENGTH:]])
