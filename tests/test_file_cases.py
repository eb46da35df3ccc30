"""Files as cameras and editors write them. All of `cases/` derive from the synthetic 96×64 scene in `plain.png`."""

import io
import struct

import numpy as np
import pillow_heif
import pytest
import pyvips
from conftest import ROOT
from PIL import ExifTags, Image, ImageCms, IptcImagePlugin

from tsgrpo_diffusers.photos.photo import PhotoError
from tsgrpo_diffusers.photos.reading import read_photo
from tsgrpo_diffusers.photos.writing import write_photo

CASES = ROOT / "tests/cases"
Tag = ExifTags.Base
pillow_heif.register_heif_opener()


@pytest.fixture
def enhance(tsgrpo, tmp_path):
    def run(name, *flags, suffix=None):
        output = (tmp_path / name).with_suffix(suffix) if suffix else tmp_path / name
        status, _, errors = tsgrpo("enhance", CASES / name, "-o", output, *flags)
        assert status == 0, errors
        return output

    return run


def read_pixels(path):
    return np.asarray(Image.open(path).convert("RGB"), float)


def has_display_p3_profile(path):
    return "P3" in ImageCms.getProfileDescription(io.BytesIO(Image.open(path).info["icc_profile"]))


@pytest.mark.parametrize(
    ("directory", "flags", "expected"),
    [
        ("bigtiff", [], ["a_bigtiff.tif", "b_valid.png"]),
        ("corrupt_exif", ["--format", "tif"], ["a_corrupt_exif.tif", "b_valid.tif"]),
        ("corrupt_exif", ["--format", "heic"], ["a_corrupt_exif.heic", "b_valid.heic"]),
        ("hif", [], ["camera.HIF", "valid.png"]),
        ("synology", [], ["photo.jpg"]),
    ],
)
def test_exactly_the_images_of_a_directory_are_written(tsgrpo, tmp_path, directory, flags, expected):
    assert tsgrpo("enhance", CASES / directory, "-o", tmp_path, *flags)[0] == 0
    assert sorted(path.name for path in tmp_path.rglob("*")) == expected


@pytest.mark.parametrize(
    "name", ["jpeg_content.HEIC", "heic_content.jpg", "raw_profile_exif.png", "xmp_orientation.jpg", "preview_page.tif"]
)
def test_the_main_image_is_decoded_by_content_and_upright(enhance, name):
    assert np.abs(read_pixels(enhance(name)) - read_pixels(enhance("plain.png"))).mean() < 12


def test_color_tags_are_kept_or_become_a_profile(enhance):
    nclx = pillow_heif.open_heif(enhance("display_p3.heic")).info["nclx_profile"]
    assert (nclx["color_primaries"], nclx["transfer_characteristics"]) == (12, 13)
    assert b"cICP" + bytes([12, 13, 0, 1]) in enhance("cicp.png").read_bytes()
    assert b"cICP" + bytes([12, 13, 0, 1]) in enhance("display_p3.heic", suffix=".png").read_bytes()
    assert has_display_p3_profile(enhance("display_p3.avif"))
    assert has_display_p3_profile(enhance("cicp.png", suffix=".jpg"))
    assert Image.open(enhance("gama.png")).info["gamma"] == 0.55556


def test_a_gamma_that_the_format_cannot_hold_is_applied_to_the_pixels(tmp_path):
    write_photo(read_photo(CASES / "gama.png"), str(tmp_path / "a.bmp"))
    linear = (read_pixels(CASES / "gama.png") / 255) ** 1.8
    expected = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    np.testing.assert_allclose(read_pixels(tmp_path / "a.bmp"), 255 * expected, atol=0.6)


def test_hdr_and_an_unsupported_suffix_are_refused(tmp_path):
    with pytest.raises(PhotoError, match=r"hlg\.heic: HDR \(HLG\)"):
        read_photo(CASES / "hlg.heic")
    with pytest.raises(PhotoError, match=r"a\.gif: expected a suffix"):
        write_photo(read_photo(CASES / "plain.png"), tmp_path / "a.gif")


def test_a_linear_profile_gives_the_same_appearance_as_srgb(enhance):
    linear, srgb = (
        pyvips.Image.new_from_file(enhance(name)).icc_transform("srgb", embedded=True, input_profile="srgb", depth=8)
        for name in ("linear_icc.tif", "linear_icc_srgb_copy.tif")
    )
    assert (linear - srgb).abs().avg() < 3


def test_text_metadata_is_kept(enhance):
    assert Image.open(enhance("raw_profile_exif.png")).getexif()[Tag.Make] == "Example"
    assert Image.open(enhance("copyright_text.png")).text["Copyright"] == "Example copyright"
    assert Image.open(enhance("comment.jpg")).info["comment"] == b"Example comment"


def test_iptc_is_kept(tmp_path):
    record = b"\x1c\x02\x78\x00\x05night"
    segment = b"Photoshop 3.0\x008BIM\x04\x04\x00\x00" + struct.pack(">I", len(record)) + record
    Image.open(CASES / "plain.png").save(
        tmp_path / "a.jpg", extra=b"\xff\xed" + struct.pack(">H", len(segment) + 2) + segment
    )
    write_photo(read_photo(tmp_path / "a.jpg"), tmp_path / "b.jpg")
    assert IptcImagePlugin.getiptcinfo(Image.open(tmp_path / "b.jpg"))[2, 120] == b"night"


@pytest.mark.parametrize("name", ["resolution_300.webp", "resolution_300.avif"])
def test_the_resolution_is_kept(enhance, name):
    exif = Image.open(enhance(name)).getexif()
    assert (exif[Tag.XResolution], exif[Tag.YResolution], exif[Tag.ResolutionUnit]) == (300, 300, 2)


def test_a_maker_notes_offsets_stay_valid(enhance):
    exif = Image.open(enhance("maker_note.jpg")).info["exif"].removeprefix(b"Exif\0\0")
    _, _, length, offset = struct.unpack_from("<HHII", exif, exif.index(struct.pack("<HH", 0xB020, 2)))
    assert exif[offset : offset + length].rstrip(b"\0") == b"Standard"


def test_a_motion_photos_video_is_reported_and_its_tags_are_dropped(tsgrpo, tmp_path):
    assert "Left out of the outputs: video (1)" in tsgrpo("enhance", CASES / "motion_photo.jpg", "-o", tmp_path)[1]
    xmp = Image.open(tmp_path / "motion_photo.jpg").info["xmp"]
    assert b'xmp:Rating="4"' in xmp
    assert not any(text in xmp for text in (b"MotionPhoto", b"video/mp4"))


def test_untagged_cmyk_stays_untagged_and_neutral(enhance):
    output = enhance("untagged_cmyk.jpg")
    assert (Image.open(output).mode, Image.open(output).info.get("icc_profile")) == ("CMYK", None)
    np.testing.assert_allclose(
        read_pixels(output).mean((0, 1)), read_pixels(enhance("plain.png")).mean((0, 1)), atol=12
    )


def test_lossless_webp_stays_lossless(tmp_path):
    write_photo(read_photo(CASES / "lossless.webp"), tmp_path / "a.webp")
    np.testing.assert_array_equal(read_pixels(tmp_path / "a.webp"), read_pixels(CASES / "lossless.webp"))


@pytest.mark.parametrize(
    ("name", "scene"), [("white_frame.png", np.s_[16:80, 16:112]), ("letterbox.png", np.s_[24:88])]
)
def test_a_border_stays_unchanged_and_does_not_affect_the_exposure(enhance, name, scene):
    output, source = read_pixels(enhance(name)), read_pixels(CASES / name)
    assert np.abs(output[scene] - read_pixels(enhance("plain.png"))).mean() < 4
    output[scene] = source[scene]
    np.testing.assert_array_equal(output, source)


def test_pixels_under_alpha_zero_affect_nothing(enhance):
    white, black = (read_pixels(enhance(f"transparent_{color}.png"))[:, :96] for color in ("white", "black"))
    np.testing.assert_array_equal(white, black)
    assert np.abs(white - read_pixels(enhance("plain.png"))).mean() < 4


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_a_comparison_does_not_reveal_pixels_under_alpha_zero(enhance, suffix):
    output = enhance("transparent_checkerboard.png", "--compare", suffix=suffix)
    for half in np.hsplit(read_pixels(output.with_suffix(f".compare{suffix}")), 2):
        assert half[16:48, 32:64].max() <= 2
