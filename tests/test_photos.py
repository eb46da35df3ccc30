import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import pyvips
import tifffile
from conftest import SHARED, create_dark_image, needs_shared
from PIL import ExifTags, Image, ImageCms, ImageOps

from tsgrpo_diffusers.photos.discovery import find_files
from tsgrpo_diffusers.photos.photo import Photo, PhotoError
from tsgrpo_diffusers.photos.reading import convert_pil_image, read_photo
from tsgrpo_diffusers.photos.writing import write_photo

pillow_heif.register_heif_opener()
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
IMAGE = create_dark_image(40, 64) * 5
Tag = ExifTags.Base


def create_exif(orientation=1):
    exif = Image.Exif()
    exif.update({Tag.Make: "Nightcam", Tag.Orientation: orientation, ExifTags.IFD.Exif: {Tag.ISOSpeedRatings: 6400}})
    return exif


def rewrite_file(source, name=None):
    target = source.with_name(name or f"copy{source.suffix}")
    write_photo(read_photo(source), target)
    return target


def compute_mean_error(a, b):
    assert np.shape(a) == np.shape(b)
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize("seed", range(24))
def test_lossless_formats_keep_every_bit_at_any_size_and_mode(tmp_path, seed):
    rng = np.random.default_rng(seed)
    bands, dtype, size = seed % 4 + 1, (np.uint8, np.uint16)[seed // 4 % 2], rng.choice([1, 2, 7, 33], 2)
    pixels = rng.integers(0, np.iinfo(dtype).max, (*size, bands), dtype, endpoint=True)
    options = {"photometric": "rgb" if bands > 2 else "minisblack", "extrasamples": ["unassalpha"] * (1 - bands % 2)}
    tifffile.imwrite(
        tmp_path / "a.tif",
        pixels if bands > 1 else pixels[..., 0],
        planarconfig="contig" if bands > 1 else None,
        **options,
    )
    result = tifffile.imread(rewrite_file(rewrite_file(tmp_path / "a.tif", "b.PNG"), "c.tiff"))
    assert result.dtype == dtype
    np.testing.assert_array_equal(result.reshape(pixels.shape), pixels)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif", "heic", "bmp"])
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
@pytest.mark.parametrize("size", [(64, 40), (1, 1)])
def test_each_format_keeps_its_format_mode_and_pixels(tmp_path, suffix, mode, size):
    image = Image.fromarray(IMAGE).resize(size).convert("RGB" if (suffix, mode) == ("jpg", "RGBA") else mode)
    if image.mode == "RGBA":
        image.putalpha(130)
    image.save(source := tmp_path / f"夜 é [1].{suffix.upper()}")
    before, after = Image.open(source), Image.open(rewrite_file(source))
    assert (after.format, after.mode) == (before.format, before.mode) or (suffix, mode) == ("avif", "L")
    assert compute_mean_error(after.convert("RGBA"), before.convert("RGBA")) < 2


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_bmp_keeps_alpha(tmp_path, mode):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 7, len(mode)), np.uint8))
    image.save(tmp_path / "a.png")
    np.testing.assert_array_equal(
        Image.open(rewrite_file(rewrite_file(tmp_path / "a.png", "b.bmp"))), image.convert("RGBA")
    )


def test_deep_heic_stays_deep(tmp_path):
    ramp = np.linspace(0, 16000, 64 * 64).astype(np.uint16).reshape(64, 64, 1).repeat(3, 2)
    pillow_heif.from_bytes("RGB;16", (64, 64), ramp.tobytes()).save(tmp_path / "a.heic", quality=-1)
    for path in (rewrite_file(tmp_path / "a.heic"), rewrite_file(tmp_path / "a.heic", "b.avif")):
        assert compute_mean_error(read_photo(path).rgb, ramp) < 100


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif", "heic"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once_and_metadata_kept(tmp_path, suffix, orientation):
    stored = Image.fromarray(IMAGE)
    stored.getexif()[Tag.Orientation] = orientation
    upright = ImageOps.exif_transpose(stored)
    Image.fromarray(IMAGE).save(
        source := tmp_path / f"a.{suffix}",
        exif=create_exif(orientation).tobytes(),
        icc_profile=PROFILE,
        quality=95 if suffix != "tif" else None,
    )
    assert compute_mean_error(read_photo(source).rgb, upright) < 3
    result = Image.open(rewrite_file(source))
    assert result.getexif().get(Tag.Orientation, 1) == 1
    assert result.getexif()[Tag.Make] == "Nightcam"
    assert result.getexif().get_ifd(ExifTags.IFD.Exif)[Tag.ISOSpeedRatings] == 6400
    assert result.info["icc_profile"] == PROFILE
    assert compute_mean_error(result, upright) < 4


def test_the_dark_thumbnail_and_xmps_rotation_are_dropped(tmp_path):
    thumbnail = io.BytesIO()
    Image.new("RGB", (16, 16)).save(thumbnail, "JPEG")
    image = pyvips.Image.new_from_array(IMAGE, interpretation="srgb").copy()
    image.set_type(pyvips.GValue.blob_type, "jpeg-thumbnail-data", thumbnail.getvalue())
    image.set_type(pyvips.GValue.blob_type, "xmp-data", b'<x tiff:Orientation="6" xmp:Rating="5"/>')
    image.jpegsave(tmp_path / "a.jpg")
    assert thumbnail.getvalue() in (tmp_path / "a.jpg").read_bytes()
    result = rewrite_file(tmp_path / "a.jpg")
    assert thumbnail.getvalue() not in result.read_bytes()
    assert Image.open(result).info["xmp"] == b'<x tiff:Orientation="1" xmp:Rating="5"/>'


def test_a_palette_with_transparency_becomes_rgba(tmp_path):
    Image.fromarray(IMAGE).quantize(16).save(tmp_path / "a.png", transparency=3)
    np.testing.assert_array_equal(
        Image.open(rewrite_file(tmp_path / "a.png")), Image.open(tmp_path / "a.png").convert("RGBA")
    )


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
@pytest.mark.parametrize("keep", ["all", "none"])
def test_cmyk_stays_cmyk_where_it_can(tmp_path, suffix, keep):
    ink = pyvips.Image.new_from_array(IMAGE, interpretation="srgb").icc_transform(
        "cmyk", input_profile="srgb", black_point_compensation=True
    )
    ink.write_to_file(source := tmp_path / f"a.{suffix}", keep=keep, Q=98)
    photo, result = read_photo(source), rewrite_file(source)
    assert compute_mean_error(photo.rgb, IMAGE if keep == "all" else Image.open(source).convert("RGB")) < 15
    assert Image.open(result).mode == "CMYK"
    assert keep == "none" or Image.open(result).info["icc_profile"] == Image.open(source).info["icc_profile"]
    assert compute_mean_error(read_photo(result).rgb, photo.rgb) < 6
    np.testing.assert_array_equal(Image.open(rewrite_file(source, "b.png")), photo.rgb)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"])
def test_a_pil_image_reads_as_its_file_does(tmp_path, mode):
    image = (
        Image.fromarray(IMAGE[..., 0].astype(np.uint16) * 200)
        if mode == "I;16"
        else Image.fromarray(IMAGE).convert(mode)
    )
    image.save(tmp_path / "a.png", exif=create_exif(6))
    np.testing.assert_array_equal(
        convert_pil_image(Image.open(tmp_path / "a.png")).rgb, read_photo(tmp_path / "a.png").rgb
    )


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif", "heic", "bmp"])
@pytest.mark.parametrize("fraction", [0, 0.1, 0.7])
def test_truncated_files_raise_errors(tmp_path, suffix, fraction):
    Image.fromarray(create_dark_image(200, 200) * 5).save(path := tmp_path / f"cut.{suffix}")
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(PhotoError, match=rf"cut\.{suffix}: \S"):
        read_photo(path)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "avif", "heic"])
def test_files_with_several_frames_are_refused(tmp_path, suffix):
    frames = [Image.fromarray(IMAGE), Image.fromarray(255 - IMAGE)]
    frames[0].save(tmp_path / f"a.{suffix}", save_all=True, append_images=frames[1:])
    with pytest.raises(PhotoError, match="frames"):
        read_photo(tmp_path / f"a.{suffix}")


def test_raw_floating_point_and_huge_files_are_refused(tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.NEF", "TIFF")
    tifffile.imwrite(tmp_path / "float.tif", IMAGE / np.float32(255))
    Image.fromarray(IMAGE).save(tmp_path / "huge.png")
    png = (tmp_path / "huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 20000, 13000) + png[24:29]
    (tmp_path / "huge.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    for name, message in {
        "a.NEF": "not a camera RAW file",
        "float.tif": "floating point",
        "huge.png": "250 megapixels",
    }.items():
        with pytest.raises(PhotoError, match=message):
            read_photo(tmp_path / name)


def test_a_file_that_changes_is_read_afresh(tmp_path):
    for level in (10, 200):
        write_photo(Photo(np.full((4, 4, 3), level, np.uint8)), tmp_path / "a.png")
        assert read_photo(tmp_path / "a.png").rgb[0, 0, 0] == level


def test_directories_are_searched_through_links_without_looping(tmp_path):
    for name in ("in/a.JPG", "in/.b.jpg", "in/.cache/c.jpg", "in/notes.txt", "elsewhere/d.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "in/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    assert find_files(tmp_path / "in") == [tmp_path / "in/a.JPG", tmp_path / "in/link/d.png"]


@needs_shared
def test_real_files_survive_a_round_trip(tmp_path):
    for path in find_files(SHARED / "data/formats"):
        photo = read_photo(path)
        write_photo(photo, tmp_path / path.name)
        before, after = (ImageOps.exif_transpose(Image.open(p)) for p in (path, tmp_path / path.name))
        assert compute_mean_error(after.convert("RGBA"), before.convert("RGBA")) < 2, path
        assert after.getexif().get(Tag.Model) == before.getexif().get(Tag.Model)
        assert read_photo(tmp_path / path.name).rgb.dtype == photo.rgb.dtype
