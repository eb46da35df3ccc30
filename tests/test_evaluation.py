import csv
import io
import sys

import numpy as np
import pytest
from conftest import SHARED, compute_checksums, create_dark_image, needs_shared, read_json
from PIL import Image
from scipy import stats
from skimage.metrics import peak_signal_noise_ratio

from tsgrpo_diffusers import evaluate
from tsgrpo_diffusers.commands import main


def write_pairs(root, dark="low", bright="high", prefixes=("", "")):
    for directory, prefix, gain in zip((dark, bright), prefixes, (1, 5), strict=True):
        (root / directory).mkdir(parents=True)
        for seed in range(3):
            Image.fromarray(create_dark_image(seed=seed) * gain).save(root / directory / f"{prefix}0069{seed}.png")
    return root


@pytest.mark.parametrize(
    "layout", [("low", "high"), ("eval15/low", "eval15/high"), ("Test/Low", "Test/Normal", ("low", "normal"))]
)
def test_the_usual_layouts_are_paired_with_no_brightness_matching(tmp_path, layout):
    result = evaluate(write_pairs(tmp_path, *layout), models=[], metrics=["psnr"])
    expected = [
        peak_signal_noise_ratio(create_dark_image(seed=seed) * 5, create_dark_image(seed=seed)) for seed in range(3)
    ]
    assert result.scores["input"]["psnr"] == pytest.approx(expected, abs=1e-4)


def test_a_model_scores_as_its_saved_outputs_do_and_intervals_agree_with_scipy(tsgrpo, tmp_path, monkeypatch):
    monkeypatch.chdir(write_pairs(tmp_path))
    tsgrpo("enhance", "low", "-o", "saved", "--format", "tif")
    command = (
        "evaluate low --reference high --model compact --outputs saved --metrics psnr,ssim --json r.json --sheet s.png"
    )
    status, table, _ = tsgrpo(*command.split())
    assert status == 0
    assert "saved - compact" in table
    assert "11×11 Gaussian" in table
    report = read_json("r.json")
    assert report["per_image"]["saved"] == report["per_image"]["compact"]
    paired = stats.ttest_rel(*(list(report["per_image"][system]["psnr"].values()) for system in ("compact", "input")))
    difference = report["differences"][0]
    assert (difference["low"], difference["high"]) == pytest.approx(tuple(paired.confidence_interval()))
    assert np.asarray(Image.open("s.png")).shape[1] >= 4 * 64
    assert "already exists" in tsgrpo(*command.split())[2]


def test_mismatches_are_refused(tmp_path):
    dark, bright = write_pairs(tmp_path / "v2/Synthetic") / "low", tmp_path / "v2/Synthetic/high"
    with pytest.raises(ValueError, match="without a reference"):
        evaluate(dark, metrics=["psnr"])
    Image.new("RGB", (9, 9)).save(bright / "00690.png")
    with pytest.raises(ValueError, match="not the same size"):
        evaluate(dark, bright, metrics=["psnr"])
    (bright / "00690.png").rename(bright / "1.png")
    with pytest.raises(ValueError, match=r"2 files are unpaired.*00690\.png.*1\.png"):
        evaluate(dark, bright, metrics=["psnr"])


@needs_shared
def test_the_untouched_validation_set_scores_as_it_did_for_the_peers():
    result = evaluate(SHARED / "data/validation/lol", models=[], metrics=["psnr", "ssim"])
    assert (round(result.mean("input", "psnr"), 2), round(result.mean("input", "ssim"), 3)) == (8.28, 0.205)


@pytest.mark.parametrize("is_parent", [False, True])
def test_several_sets_are_reported_set_by_set(tsgrpo, tmp_path, is_parent):
    write_pairs(tmp_path / "=lol", "eval15/low", "eval15/high")
    write_pairs(tmp_path / "=lol", "our485/low", "our485/high")
    (tmp_path / "night").mkdir()
    Image.fromarray(create_dark_image()).save(tmp_path / "night/a.png")
    directories = [tmp_path] if is_parent else [tmp_path / "=lol", tmp_path / "night"]
    status, table, _ = tsgrpo("evaluate", *directories, "--metrics", "psnr,exposure", "--format", "csv")
    rows = [row for row in csv.DictReader(io.StringIO(table)) if row["system"] == "input"]
    expected = np.mean(
        [peak_signal_noise_ratio(5 * image, image) for image in (create_dark_image(seed=seed) for seed in range(3))]
    )
    assert status == 0
    assert [(row["set"].partition("/")[0], row["images"], row["psnr"]) for row in rows] == [
        ("'=lol", "3", f"{expected:.3f}"),
        ("night", "1", ""),
    ]


def test_pipelines_in_memory_and_callable_metrics(compact, tmp_path):
    def brightness(images):
        return images.mean((1, 2, 3))

    result = evaluate(write_pairs(tmp_path), models=[compact], metrics=[brightness, "color"])
    expected = [np.mean(compact(create_dark_image(seed=seed)).images[0]) / 255 for seed in range(3)]
    assert result.scores["model_0"]["brightness"] == pytest.approx(expected, abs=1e-5)
    assert result.mean("model_0", "color") < result.mean("input", "color") == 0


def test_an_undefined_score_leaves_out_one_image_for_every_system(tmp_path):
    def log_brightness(images):
        return images.mean((1, 2, 3)).log()

    Image.new("RGB", (64, 48)).save(write_pairs(tmp_path) / "low/00690.png")
    result = evaluate(tmp_path, metrics=[log_brightness])
    assert result.mean("input", "log_brightness") == pytest.approx(
        np.log([create_dark_image(seed=seed).mean() / 255 for seed in (1, 2)]).mean()
    )
    assert "00690.png" in result.table()


@needs_shared
def test_niqe_skips_a_black_frame(tmp_path):
    Image.new("RGB", (200, 200)).save(tmp_path / "black.png")
    Image.fromarray(create_dark_image(200, 200)).save(tmp_path / "scene.png")
    result = evaluate(tmp_path, models=[], metrics=[f"niqe={SHARED}/data/niqe/modelparameters.mat"])
    assert np.isnan(result.scores["input"]["niqe"]).tolist() == [True, False]


def test_a_large_image_is_scored_in_tiles_with_the_exact_psnr(tmp_path):
    dark, sizes = create_dark_image(900, 1000), []

    def record_size(images):
        sizes.append(images[0, 0].numel())
        return images.mean((1, 2, 3))

    for name, pixels in {"low": dark, "high": 5 * dark}.items():
        (tmp_path / name).mkdir()
        Image.fromarray(pixels).save(tmp_path / name / "a.png")
    result = evaluate(tmp_path, models=[], metrics=["psnr", record_size])
    assert result.mean("input", "psnr") == pytest.approx(peak_signal_noise_ratio(5 * dark, dark), abs=1e-3)
    assert result.mean("input", "record_size") == pytest.approx(dark.mean() / 255)
    assert max(sizes) <= 768**2


def test_composed_and_decomposed_names_are_paired(tmp_path):
    write_pairs(tmp_path, prefixes=("\u00e9", "e\u0301"))
    assert len(evaluate(tmp_path, models=[], metrics=["psnr"]).images) == 3


def test_a_report_never_replaces_an_input(tsgrpo, tmp_path):
    before, path = compute_checksums(write_pairs(tmp_path)), tmp_path / "low/00690.png"
    assert "would replace the input" in tsgrpo("evaluate", tmp_path, "--sheet", path, "--overwrite")[2]
    with pytest.raises(ValueError, match="would replace the input"):
        evaluate(tmp_path, models=[], metrics=["psnr"]).save_sheet(path)
    assert compute_checksums(tmp_path) == before


def test_a_console_that_cannot_encode_the_table_still_gets_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    arguments = ["evaluate", str(write_pairs(tmp_path / "夜")), "--metrics", "psnr", "--json", str(tmp_path / "a.json")]
    assert main(arguments) == 0
    assert "夜" in read_json(tmp_path / "a.json")["sets"]
