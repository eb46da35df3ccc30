"""Color encodings. The models expect sRGB's transfer curve, and work in any primaries."""

import re
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np
import pyvips

from .photo import Metadata, Photo
from .vips import attach_blocks, to_array, to_vips

HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
SRGB_TRANSFER = 13
DISPLAY_P3_PRIMARIES = 12
TRANSFER_GAMMAS = {5: 1 / 2.8, 8: 1.0, 17: 1 / 2.6}
"""The H.273 transfer characteristics that are far from sRGB's, as encoding exponents."""
PRIMARIES_TO_SRGB = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    DISPLAY_P3_PRIMARIES: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}
"""Linear-light matrices for BT.2020 and Display P3."""
CURVE_TOLERANCE = 0.04
"""A transfer curve within this distance of sRGB's, such as a gamma of 2.2, is treated as sRGB's."""
_LEVELS = np.linspace(0, 1, 65536)


def check_standard_dynamic_range(metadata: Metadata) -> None:
    """Raise `ValueError` if the color tags or the ICC profile's `cicp` tag declare an HDR transfer curve."""
    profile_tag = re.search(rb"cicp\0{4}.(.)", metadata.icc_profile or b"", re.DOTALL)
    for transfer in (metadata.cicp and metadata.cicp[1], profile_tag and profile_tag[1][0]):
        if transfer in HDR_TRANSFERS:
            raise ValueError(f"HDR ({HDR_TRANSFERS[transfer]}) is not supported; export it as SDR first")


def get_transfer_curve(photo: Photo) -> np.ndarray | None:
    """Return the sRGB-encoded value, in [0, 1], of each 16-bit level, or `None` if the file's curve is sRGB's."""
    metadata = photo.metadata
    if photo.color_model == "cmyk":  # The reader has converted it to sRGB.
        return None
    if metadata.icc_profile:
        return _measure_transfer_curve(metadata.icc_profile, 1 if photo.color_model == "gray" else 3)
    gamma = TRANSFER_GAMMAS.get(metadata.cicp[1]) if metadata.cicp else metadata.gamma
    return _discard_if_srgb(_encode_srgb(_LEVELS ** (1 / gamma))) if gamma else None


def apply_transfer_curve(pixels: np.ndarray, curve: np.ndarray) -> np.ndarray:
    """Convert uint8 or uint16 pixels to uint16 with sRGB's transfer curve. The primaries do not change."""
    table = (curve * 65535).round().astype(np.uint16)
    return _apply_table(pixels, table[::257] if pixels.dtype == np.uint8 else table)


def invert_transfer_curve(pixels: np.ndarray, curve: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert uint16 pixels with sRGB's transfer curve back to the file's curve and `dtype`."""
    table = np.interp(_LEVELS, curve, _LEVELS) * np.iinfo(dtype).max
    return _apply_table(pixels, table.round().astype(dtype))


def convert_to_srgb(photo: Photo) -> Photo:
    """Convert the pixels to sRGB, and remove the color tags and the ICC profile."""
    metadata, pixels = photo.metadata, photo.rgb
    if (curve := get_transfer_curve(photo)) is not None and (photo.color_model == "gray" or not metadata.icc_profile):
        pixels = invert_transfer_curve(apply_transfer_curve(pixels, curve), _LEVELS, pixels.dtype)
    image = to_vips(pixels)
    if metadata.icc_profile and photo.color_model == "rgb":
        image = attach_blocks(image, {"icc-profile-data": metadata.icc_profile})
        image = image.icc_transform("srgb", embedded=True, input_profile="srgb", depth=8 * photo.rgb.itemsize)
    elif metadata.cicp and metadata.cicp[0] in PRIMARIES_TO_SRGB:
        linear = image.colourspace("scrgb").recomb(PRIMARIES_TO_SRGB[metadata.cicp[0]])
        image = linear.colourspace(image.interpretation)
    return replace(photo, rgb=to_array(image), metadata=replace(metadata, icc_profile=None, cicp=None, gamma=None))


def replace_color_tags(photo: Photo) -> Photo:
    """Return a photo with the same appearance and no color tags, for a format that holds only an ICC profile."""
    metadata = photo.metadata
    has_wide_gamut = metadata.cicp is not None and metadata.cicp[0] in PRIMARIES_TO_SRGB and photo.color_model == "rgb"
    if metadata.icc_profile or not (has_wide_gamut or get_transfer_curve(photo) is not None):
        return photo
    if has_wide_gamut and metadata.cicp == (DISPLAY_P3_PRIMARIES, SRGB_TRANSFER):
        return replace(photo, metadata=replace(metadata, icc_profile=_load_display_p3_profile(), cicp=None))
    return convert_to_srgb(photo)


@cache
def _load_display_p3_profile() -> bytes:
    return bytes(pyvips.Image.profile_load("p3"))


@lru_cache(maxsize=8)
def _measure_transfer_curve(icc_profile: bytes, channels: int) -> np.ndarray | None:
    """Convert a gray ramp through the profile. A profile that libvips cannot use counts as sRGB."""
    ramp = np.arange(65536, dtype=np.uint16).reshape(256, 256, 1).repeat(channels, 2)
    try:
        image = attach_blocks(to_vips(ramp), {"icc-profile-data": icc_profile})
        linear = to_array(image.icc_import(embedded=True, pcs="xyz"))[..., 1].flatten()
    except pyvips.Error:
        return None
    linear = np.maximum.accumulate(linear)
    return _discard_if_srgb(_encode_srgb((linear - linear[0]) / (linear[-1] - linear[0]))) if np.ptp(linear) else None


def _encode_srgb(linear: np.ndarray) -> np.ndarray:
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def _discard_if_srgb(curve: np.ndarray) -> np.ndarray | None:
    return None if np.abs(curve - _LEVELS).max() < CURVE_TOLERANCE else curve


def _apply_table(pixels: np.ndarray, table: np.ndarray) -> np.ndarray:
    return to_array(to_vips(pixels).maplut(to_vips(table[None])))
