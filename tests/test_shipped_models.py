"""The behavior of the shipped weights, and the adjustments on top of them."""

import io

import numpy as np
import pytest
import skimage.data
import torch
import torch.nn.functional as F
from conftest import ROOT, create_dark_image, to_batch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from tsgrpo_diffusers import LightenDiffusionPipeline
from tsgrpo_diffusers.metrics.reference import compute_psnr
from tsgrpo_diffusers.utils.content import find_content

SCENES = [skimage.data.chelsea(), skimage.data.coffee(), skimage.data.astronaut()]


@pytest.fixture(scope="module", params=["compact", "compact-base"])
def enhance(request):
    pipeline = LightenDiffusionPipeline.from_pretrained(request.param)
    return lambda image, **options: pipeline(image, output_type="pt", **options).images


def get_scene(index):
    return F.avg_pool2d(to_batch(SCENES[index]), 2)


def test_a_dark_image_is_brightened_and_a_well_lit_one_is_left_alone(enhance):
    well_lit = to_batch(SCENES[0])
    assert compute_psnr(enhance(well_lit / 8), well_lit) > 18
    assert compute_psnr(enhance(well_lit), well_lit) > 26


def test_a_backlit_foreground_opens_while_the_sky_keeps_its_tone(enhance):
    scene = get_scene(0) / 7
    scene[:, :, :60] = torch.tensor([0.6, 0.75, 0.9])[:, None, None] + torch.linspace(0, 0.08, 60)[:, None]
    result = enhance(scene)
    assert result[:, :, 60:].mean() > 3 * scene[:, :, 60:].mean()
    assert (result - scene)[:, :, :60].abs().mean() < 0.08


def test_saturated_fine_detail_is_not_removed_as_noise(enhance):
    stripes = 1 - torch.eye(3)[(torch.arange(48)[:, None] // 3 + torch.arange(48) // 3) % 3].permute(2, 0, 1)[None]
    assert compute_psnr(enhance(stripes), stripes) > 24


def test_a_quarter_size_copy_gets_the_same_tones(enhance):
    image = to_batch(create_dark_image(512, 512))
    large, small = enhance(image), enhance(F.avg_pool2d(image, 4))
    assert compute_psnr(F.avg_pool2d(large, 32), F.avg_pool2d(small, 8)) > 34


@pytest.mark.parametrize(("level", "low", "high"), [(0, 0, 0), (20, 0.15, 0.65), (128, 0.45, 0.6), (255, 0.97, 1)])
def test_a_uniform_image_stays_uniform(enhance, level, low, high):
    result = enhance(np.full((96, 96, 3), level, np.uint8))
    assert low <= result.mean() <= high
    assert result.std((2, 3)).max() < 0.03


@pytest.mark.parametrize("index", range(3))
def test_a_lamp_changes_the_rest_of_the_frame_little(enhance, index):
    scene = get_scene(index) / 8
    height, width = scene.shape[2:]
    with_lamp = scene.clone()
    with_lamp[..., height // 2 : height * 6 // 10, width // 5 : width * 3 // 10] = 1
    assert (enhance(with_lamp) - enhance(scene))[..., width // 2 :].mean().abs() < 8 / 255


@pytest.mark.parametrize("index", range(3))
def test_the_default_model_never_makes_a_brighter_exposure_clearly_darker(index):
    exposures = torch.cat([get_scene(index) * gain for gain in np.geomspace(0.05, 1, 8).tolist()])
    levels = LightenDiffusionPipeline.from_pretrained("compact")(exposures, output_type="np").images.mean((1, 2, 3))
    assert (np.maximum.accumulate(levels) - levels).max() < 16 / 255


def test_the_denoiser_cleans_a_well_exposed_noisy_jpeg_and_keeps_a_clean_one():
    denoiser = LightenDiffusionPipeline.from_pretrained("compact").autoencoder.denoiser.requires_grad_(False)
    clean = np.asarray(Image.fromarray(SCENES[1][100:228, 200:328]).resize((256, 256), Image.Resampling.LANCZOS))
    noisy = (clean + np.random.default_rng(0).normal(0, 6, clean.shape)).clip(0, 255).round().astype(np.uint8)
    Image.fromarray(noisy).save(jpeg := io.BytesIO(), "JPEG", quality=85)
    noisy = np.asarray(Image.open(jpeg))
    gain = compute_psnr(denoiser(to_batch(noisy)), to_batch(clean)) - peak_signal_noise_ratio(clean, noisy)
    assert gain > 1.5
    sharp = get_scene(2)
    assert compute_psnr(denoiser(sharp), sharp) > 38


def measure(name, images):
    brightness = images.mean(1).flatten().sort().values
    return {
        "exposure": images.mean(),
        "shadows": brightness[: len(brightness) // 3].mean(),
        "highlights": brightness[-len(brightness) // 5 :].mean(),
        "warmth": (images[:, 0] - images[:, 2]).mean(),
        "saturation": (images.amax(1) - images.amin(1)).mean(),
        "denoise": -images.diff().abs().mean(),
    }[name].item()


@pytest.mark.parametrize("name", ["exposure", "shadows", "highlights", "warmth", "saturation", "denoise"])
def test_each_adjustment_is_monotonic_and_continuous_at_its_default(enhance, name):
    image = create_dark_image(96, 128) + np.random.default_rng(0).integers(0, 6, (96, 128, 3), np.uint8)
    values, default = (np.linspace(0, 1, 4), 1) if name == "denoise" else (np.linspace(-1, 1, 5), 0)
    measurements = [measure(name, enhance(image, **{name: value})) for value in values.tolist()]
    assert (np.diff(measurements) > 1e-3).all()
    torch.testing.assert_close(enhance(image, **{name: default - 1e-4}), enhance(image), atol=1e-3, rtol=0)


def test_one_stop_of_exposure_doubles_the_light_in_the_shadows(enhance):
    plain, brighter = (enhance(create_dark_image(), exposure=stops) ** 2.2 for stops in (0, 1))
    is_shadow = (plain > 0.001) & (plain < 0.05)
    assert (brighter / plain)[is_shadow].mean().item() == pytest.approx(2, abs=0.1)


def test_tone_from_keeps_the_order_of_a_bracket_and_matches_overlapping_frames(enhance):
    scene = get_scene(1) / 6
    levels = [enhance(scene * gain, tone_from=scene).mean().item() for gain in (0.5, 1, 2)]
    assert (np.diff(levels) > 0.06).all()
    left, right = (enhance(frame, tone_from=scene) for frame in (scene[..., :200], scene[..., 100:]))
    assert (left[..., 100:] - right[..., :100]).abs().mean() < 2 / 255


def test_a_model_without_adjustments_refuses_each_by_name(small_official):
    for name, value in {"warmth": 0.5, "denoise": 0, "tone_from": create_dark_image()}.items():
        with pytest.raises(ValueError, match=f"`{name}`"):
            small_official(create_dark_image(), **{name: value})


@pytest.mark.parametrize("seed", range(12))
def test_a_border_is_found_after_jpeg_compression(seed):
    rng = np.random.default_rng(seed)
    vertical, horizontal = rng.integers(9, 40, 2) * [(1, 0), (0, 1), (1, 1)][seed % 3]
    padding = [(vertical, vertical), (horizontal, horizontal), (0, 0)]
    bordered = np.pad(SCENES[0] // 5, padding, constant_values=[0, 255, 16, 128][seed % 4])
    Image.fromarray(bordered).save(jpeg := io.BytesIO(), "JPEG", quality=90)
    content = find_content(to_batch(np.asarray(Image.open(jpeg)))[0])
    height, width = bordered.shape[:2]
    expected = [vertical, height - vertical, horizontal, width - horizontal]
    assert [*content.row_span.tolist(), *content.column_span.tolist()] == pytest.approx(
        expected, abs=4
    )  # Half a block.


def test_a_dark_sky_is_not_a_border():
    scene = SCENES[0] // 5
    scene[:120] = np.linspace(6, 14, 120)[:, None, None]
    assert find_content(to_batch(scene)[0]).row_span.tolist() == [0, len(scene)]


def test_all_shipped_weights_total_under_25_megabytes():
    assert sum(path.stat().st_size for path in (ROOT / "tsgrpo_diffusers/weights").rglob("*.safetensors")) < 25e6
