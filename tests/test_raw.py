import numpy as np
import pytest
import tifffile
from conftest import create_dark_image
from PIL import ExifTags, Image

from tsgrpo_diffusers.photos.photo import PhotoError
from tsgrpo_diffusers.photos.reading import read_photo

XYZ_TO_SRGB = [3.2406, -1.5372, -0.4986, -0.9689, 1.8758, 0.0415, 0.0557, -0.2040, 1.0570]


def write_dng(path, linear_rgb):
    """Write an RGGB mosaic whose red and blue need gains of 2 and 1.25."""
    neutral = np.array([0.5, 1, 0.8])
    channels = np.tile([[0, 1], [1, 2]], np.array(linear_rgb.shape[:2]) // 2)
    mosaic = np.take_along_axis(linear_rgb * neutral, channels[..., None], 2)[..., 0]

    def to_rationals(values):
        return [part for value in values for part in (round(value * 10000), 10000)]

    tags = [
        (271, "s", 0, "Nightcam"),
        (33421, "H", 2, (2, 2)),
        (33422, "B", 4, (0, 1, 1, 2)),
        (50706, "B", 4, (1, 4, 0, 0)),
        (50717, "I", 1, 65535),
        (50721, "2i", 9, to_rationals(XYZ_TO_SRGB)),
        (50728, "2I", 3, to_rationals(neutral)),
    ]
    tifffile.imwrite(path, (mosaic * 65535).round().astype(np.uint16), photometric="cfa", extratags=tags, metadata=None)
    return path


def test_development_uses_the_cameras_white_balance_and_does_not_brighten(tmp_path):
    photo = read_photo(write_dng(tmp_path / "a.dng", np.full((64, 96, 3), 0.02)))
    expected = 1.055 * 0.02 ** (1 / 2.4) - 0.055
    assert photo.rgb.dtype == np.uint16
    np.testing.assert_allclose(photo.rgb.mean((0, 1)) / 65535, expected, atol=0.01)


def test_a_raw_file_becomes_a_16_bit_tiff_and_does_not_collide_with_its_jpeg(tsgrpo, tmp_path):
    (tmp_path / "in").mkdir()
    write_dng(tmp_path / "in/a.DNG", (create_dark_image(64, 96) / 255) ** 2.2)
    Image.fromarray(create_dark_image()).save(tmp_path / "in/a.jpg")
    for flags, expected in [([], ["a.jpg", "a.tif"]), (["--format", "jpg"], ["a.DNG.jpg", "a.jpg"])]:
        output = tmp_path / f"out{len(flags)}"
        assert tsgrpo("enhance", tmp_path / "in", "-o", output, *flags)[0] == 0
        assert sorted(path.name for path in output.iterdir()) == expected
    pixels = tifffile.imread(tmp_path / "out0/a.tif")
    assert (pixels.dtype, pixels.shape) == (np.uint16, (64, 96, 3))
    assert pixels.mean() / 65535 > 2 * create_dark_image(64, 96).mean() / 255
    assert Image.open(tmp_path / "out2/a.DNG.jpg").getexif()[ExifTags.Base.Make] == "Nightcam"


def test_a_truncated_or_oversized_raw_file_is_refused(tmp_path):
    path = write_dng(tmp_path / "a.dng", np.full((64, 96, 3), 0.02))
    with pytest.raises(PhotoError, match="over the limit"):
        read_photo(path, max_pixels=1000)
    path.write_bytes(path.read_bytes()[:6000])
    with pytest.raises(PhotoError, match=r"a\.dng: damaged"):
        read_photo(path)
