import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from conftest import TSGRPO, compute_checksums, create_dark_image
from PIL import ExifTags, Image

from tsgrpo_diffusers import LightenDiffusionPipeline


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["card/a.png", "card/夜 景/b c.JPG", "card/.hidden.jpg", "other/a.png"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(create_dark_image(seed=seed)).save(name)
    (tmp_path / "card/notes.txt").write_text("not a photo")


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in compute_checksums(directory))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["card"], ["a.png", "夜 景/b c.JPG"]),
        (["card", "other/"], ["card/a.png", "card/夜 景/b c.JPG", "other/a.png"]),
        (["card/a.png", "card/notes.txt", "card/夜 景/b c.JPG"], ["a.png", "b c.JPG"]),
        (["card", "--format", "WEBP"], ["a.webp", "夜 景/b c.webp"]),
        (["other", "--compare"], ["a.compare.png", "a.png"]),
    ],
)
def test_where_outputs_go(tsgrpo, arguments, expected):
    status, summary, errors = tsgrpo("enhance", *arguments, "-o", "out.v2")
    assert (status, errors, list_files("out.v2")) == (0, "", expected)
    assert "0 failed" in summary


def test_the_command_gives_the_pipelines_result(tsgrpo):
    for name, flags in {"plain": ["--compare"], "seeded": ["--seed", 3], "off": ["--strength", 0]}.items():
        assert tsgrpo("enhance", "card/a.png", "-o", f"new/{name}.png", "--device", "cpu", *flags)[0] == 0
    plain, seeded, off, pair = (
        np.asarray(Image.open(f"new/{n}.png")) for n in ("plain", "seeded", "off", "plain.compare")
    )
    np.testing.assert_array_equal(plain, LightenDiffusionPipeline.from_pretrained("compact")("card/a.png").images[0])
    np.testing.assert_array_equal(off, create_dark_image())
    np.testing.assert_array_equal(pair, np.hstack([off, plain]))
    assert (plain != seeded).any()


def test_sixteen_bit_levels_and_alpha_survive_the_model(tsgrpo):
    ramp = np.arange(1024, dtype=np.uint16).reshape(32, 32)
    tifffile.imwrite(
        "deep.tif",
        np.dstack([ramp, 60 * ramp]),
        photometric="minisblack",
        planarconfig="contig",
        extrasamples=["unassalpha"],
    )
    assert tsgrpo("enhance", "deep.tif", "-o", "out")[0] == 0
    gray, alpha = np.moveaxis(tifffile.imread("out/deep.tif"), 2, 0)
    assert len(np.unique(gray)) > 900
    assert gray.mean() > 5 * ramp.mean()
    np.testing.assert_array_equal(alpha, 60 * ramp)


def test_existing_outputs_are_kept_unless_overwritten(tsgrpo, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/a.png").write_text("existing")
    status, _, errors = tsgrpo("enhance", "card", "-o", "out", "--compare")
    assert (status, (tmp_path / "out/a.png").read_text()) == (0, "existing")
    assert "Kept out/a.png" in errors
    assert "0 enhanced, 2 kept" in tsgrpo("enhance", "card", "-o", "out")[1]
    assert "2 enhanced, 0 kept" in tsgrpo("enhance", "card", "-o", "out", "--overwrite")[1]
    assert Image.open("out/a.png").size == (64, 48)


def test_an_output_directory_inside_the_input_can_be_run_again(tsgrpo):
    tsgrpo("enhance", "card", "-o", "card/bright")
    assert "0 enhanced, 2 kept" in tsgrpo("enhance", "card", "-o", "card/bright")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("card -o card", "would replace the input"),
        ("card/a.png -o card/../card/a.png", "would replace the input"),
        ("card -o link", "would replace the input"),
        ("card/a.png -o hard.png", "would replace the input"),
        ("card/a.png other/a.png -o out", "would both be written"),
        ("other twin.jpg twin.png --format tif -o out", "would both be written"),
        ("card -o out.jpg", "one input file"),
        ("card/a.png -o out.gif", "cannot be written"),
        ("card/a.png -o out.jpg --format png", "contradicts"),
        ("card -o card/notes.txt", "is a file"),
        ("card/notes.txt -o out", "no images"),
        ("card -o out --strength 1.5", "between 0 and 1"),
        ("card -o out --warmth 2", "`warmth` must be between -1 and 1"),
        ("card -o out --revision v1 --shadows 1", "has no `shadows` adjustment"),
        ("other -o card --tone-from card/a.png", "would replace the input"),
        ("card -o out --device cuda:9", "no cuda:9 device"),
        ("card -o out --model nothing", "no model at nothing"),
    ],
)
def test_unsafe_or_invalid_requests_change_nothing(tsgrpo, tmp_path, arguments, message):
    (tmp_path / "link").symlink_to("card")
    (tmp_path / "hard.png").hardlink_to("card/a.png")
    before = compute_checksums(tmp_path)
    status, _, errors = tsgrpo("enhance", *arguments.split(), "--overwrite")
    assert status
    assert message in errors
    assert compute_checksums(tmp_path) == before


def test_bad_images_are_reported_and_the_rest_finish(tsgrpo, tmp_path):
    (tmp_path / "card/0 broken.jpg").write_text("no")
    (tmp_path / "card/a.CR2").write_text("raw")
    status, summary, errors = tsgrpo("enhance", "card", "gone.jpg", "-o", "out", "--format", "png")
    assert (status, list_files("out")) == (1, ["a.png", "夜 景/b c.png"])
    assert "2 enhanced, 0 kept, 3 failed" in summary
    assert all(
        part in errors
        for part in ("0 broken.jpg: damaged", "a.CR2: damaged, or not a camera RAW", "gone.jpg: No such file")
    )


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif", "heic", "bmp"])
def test_a_full_disk_leaves_the_old_output_whole(tsgrpo, tmp_path, suffix):
    (tmp_path / f"old.{suffix}").write_text("existing")
    before, limits = compute_checksums(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
    try:
        status, _, errors = tsgrpo("enhance", "card/a.png", "-o", f"old.{suffix}", "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (status, compute_checksums(tmp_path)) == (1, before)
    assert "could not be written" in errors


def test_help_imports_no_numerical_library():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tsgrpo_diffusers", "enhance", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "--strength" in run.stdout
    assert not any(name in run.stderr for name in ("torch", "numpy", "pyvips"))


def test_enhancing_uses_no_network_and_prints_nothing():
    program = """
import sys
sys.addaudithook(lambda event, args: event in ("socket.connect", "socket.getaddrinfo") and print(event))
from tsgrpo_diffusers import LightenDiffusionPipeline
LightenDiffusionPipeline.from_pretrained("compact")("card/a.png").images[0].save("b.png")
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert run.stdout + run.stderr == ""


def test_the_command_in_its_own_process_prints_only_its_summary():
    run = subprocess.run([*TSGRPO, "enhance", "card/a.png", "-o", "b.png"], capture_output=True, text=True, check=True)
    assert re.fullmatch(r"1 enhanced, 0 kept, 0 failed, in [\d.]+ s. Output: b.png\n", run.stdout + run.stderr)


def test_originals_that_are_already_in_the_output_directory_are_enhanced_too(tsgrpo):
    assert "2 enhanced, 0 kept" in tsgrpo("enhance", "card", "-o", "card/夜 景")[1]
    assert list_files("card/夜 景") == ["a.png", "b c.JPG", "夜 景/b c.JPG"]
    assert "0 enhanced, 2 kept" in tsgrpo("enhance", "card", "-o", "card/夜 景")[1]


def test_the_outputs_of_a_private_image_are_private_and_the_comparison_has_no_location(tsgrpo, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N"}
    Image.fromarray(create_dark_image()).save("private.jpg", exif=exif)
    (tmp_path / "private.jpg").chmod(0o600)
    for suffix in ("jpg", "tif"):
        tsgrpo("enhance", "private.jpg", "-o", "out", "--compare", "--format", suffix)
        assert Image.open(f"out/private.{suffix}").getexif().get_ifd(ExifTags.IFD.GPSInfo) == {1: "N"}
        assert ExifTags.IFD.GPSInfo not in Image.open(f"out/private.compare.{suffix}").getexif()
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "out").iterdir()} == {0o600}


def test_an_unreadable_directory_and_a_failed_allocation_do_not_end_the_batch(tsgrpo, tmp_path, monkeypatch):
    iterdir, render_image = Path.iterdir, LightenDiffusionPipeline.render_image

    def iterdir_or_deny(path):
        if path.name == "夜 景":
            raise PermissionError(13, "Permission denied", str(path))
        return iterdir(path)

    def render_or_exhaust_memory(pipeline, latents, encoding, image, *args):
        if image.pixels.shape[1] == 8:
            torch.empty(2**60, dtype=torch.uint8)
        return render_image(pipeline, latents, encoding, image, *args)

    Image.new("RGB", (8, 8)).save("card/0.png")
    monkeypatch.setattr(Path, "iterdir", iterdir_or_deny)
    monkeypatch.setattr(LightenDiffusionPipeline, "render_image", render_or_exhaust_memory)
    status, summary, errors = tsgrpo("enhance", "card", "-o", "out")
    assert (status, list_files("out")) == (1, ["a.png"])
    assert "1 enhanced, 0 kept, 2 failed" in summary
    assert all(part in errors for part in ("夜 景: Permission denied", "0.png: there is not enough memory"))


def test_the_adjustment_flags_and_tone_from_match_the_pipelines_arguments(tsgrpo):
    options = {"exposure": 0.5, "shadows": 0.3, "highlights": -0.4, "warmth": 0.2, "saturation": -0.5, "denoise": 0.5}
    flags = [f"--{name}={value}" for name, value in options.items()]
    assert (
        tsgrpo("enhance", "card/a.png", "-o", "b.png", "--tone-from", "other/a.png", "--device", "cpu", *flags)[0] == 0
    )
    expected = LightenDiffusionPipeline.from_pretrained("compact")("card/a.png", tone_from="other/a.png", **options)
    np.testing.assert_array_equal(Image.open("b.png"), expected.images[0])
