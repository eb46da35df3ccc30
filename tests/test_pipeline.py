import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from conftest import create_dark_image, to_batch
from diffusers import DDIMScheduler, DPMSolverMultistepScheduler, EulerDiscreteScheduler
from PIL import Image
from safetensors.torch import load_file, save_file

from tsgrpo_diffusers import LightenDiffusionPipeline
from tsgrpo_diffusers.metrics.reference import compute_psnr
from tsgrpo_diffusers.utils.regions import Region, read_region


def enhance(pipeline, image, **options):
    return pipeline(image, output_type="pt", **options).images


def test_a_image_gives_the_same_result_alone_or_in_a_mixed_batch(pipeline):
    batch = [create_dark_image(33, 50), create_dark_image(64, 40, 1), create_dark_image(33, 50, 2)]
    for image, result in zip(batch, enhance(pipeline, batch), strict=True):
        assert torch.equal(enhance(pipeline, image)[0], result)


def test_every_kind_of_input_and_output_agrees(compact, tmp_path):
    image = create_dark_image()
    Image.fromarray(image).save(tmp_path / "a.png")
    expected = enhance(compact, image)
    inputs = [tmp_path / "a.png", str(tmp_path / "a.png"), Image.fromarray(image), image / 255, image[None]]
    inputs += [image.astype(np.uint16) * 257, to_batch(image), to_batch(image)[0], image[::-1].copy()[::-1]]
    for source in inputs:
        torch.testing.assert_close(enhance(compact, source), expected)
    floats = expected.permute(0, 2, 3, 1).numpy()
    np.testing.assert_array_equal(compact(image, output_type="np").images, floats)
    np.testing.assert_array_equal(compact(image).images[0], (floats[0] * 255).round())
    assert compact([image, image], output_type="latent", return_dict=False)[0].shape == (2, 13, 8, 8)


def test_generators_and_latents_choose_the_sample(compact):
    image, create_generator = create_dark_image(), lambda seed: torch.Generator().manual_seed(seed)
    first, second = enhance(compact, [image, image], generator=[create_generator(1), create_generator(2)])
    assert not torch.equal(first, second)
    assert torch.equal(enhance(compact, image, generator=create_generator(2))[0], second)
    assert torch.equal(
        enhance(compact, image, latents=torch.randn(1, 13, 8, 8, generator=create_generator(1)))[0], first
    )


def test_the_trajectory_has_log_probs_only_in_the_window(compact):
    compact.scheduler.set_window(1, 2, 1.0)
    output = compact(create_dark_image(), num_inference_steps=5, output_type="latent", return_trajectory=True)
    (trajectory,) = output.trajectories
    assert [log_prob is not None for log_prob in trajectory.log_probs] == [False, True, True, False, False]
    assert len(trajectory.latents) == 6
    assert torch.equal(trajectory.latents[-1], output.images)


def test_strength_blends_with_the_input(compact):
    image = create_dark_image()
    np.testing.assert_array_equal(compact(image, strength=0).images[0], image)
    torch.testing.assert_close(
        enhance(compact, image, strength=0.25), 0.75 * to_batch(image) + 0.25 * enhance(compact, image)
    )


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (2, 3), (31, 32), (65, 7)])
def test_any_size_works(pipeline, size):
    assert enhance(pipeline, create_dark_image(*size)).shape == (1, 3, *size)


@pytest.mark.parametrize("seed", range(8))
def test_regions_past_the_edge_mirror_as_numpy_does(seed):
    rng = np.random.default_rng(seed)
    image = rng.random((3, *rng.integers(1, 12, 2)), dtype=np.float32)
    top, left, height, width = rng.integers(1, 20, 4).tolist()
    expected = np.pad(image, [(0, 0), (0, 40), (0, 40)], "reflect")[:, top : top + height, left : left + width]
    np.testing.assert_array_equal(
        read_region(torch.tensor(image), Region(top, left, top + height, left + width))[0], expected
    )


@pytest.mark.parametrize("tile_size", [72, 160])
def test_tiled_output_equals_untiled(pipeline, tile_size):
    image = create_dark_image(300, 341) + np.random.default_rng(0).integers(0, 9, (300, 341, 3), np.uint8)
    whole = enhance(pipeline, image)
    pipeline.autoencoder.tile_size = tile_size
    assert whole.std() > 0.02
    torch.testing.assert_close(enhance(pipeline, image), whole, atol=2e-5, rtol=0)


def test_a_large_images_skips_are_not_held_and_its_result_is_the_same(small_official):
    image = create_dark_image(400, 441) + np.random.default_rng(0).integers(0, 9, (400, 441, 3), np.uint8)
    whole, autoencoder = enhance(small_official, image), small_official.autoencoder
    autoencoder.tile_size, autoencoder.max_pixels_with_stored_skips = 120, 100_000
    assert not autoencoder.encode(to_batch(image)[0]).skips
    torch.testing.assert_close(enhance(small_official, image), whole, atol=2e-5, rtol=0)


def test_a_training_crop_is_that_part_of_the_compact_models_whole_result(compact):
    image, crop = to_batch(create_dark_image(200, 200))[0], Region(61, 75, 125, 139)
    latents = compact(image, output_type="latent").images
    decoded = compact.autoencoder.decode(latents, compact.autoencoder.encode(image, crop), crop).clamp(0, 1)
    torch.testing.assert_close(decoded, crop.crop(enhance(compact, image)), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.full((8, 8, 3), 200.0), {}, r"range \[0, 1\]"),
        (torch.full((3, 8, 8), -0.5), {}, r"range \[0, 1\]"),
        (torch.tensor([[0.5, torch.nan]]), {}, "NaN"),
        (torch.zeros(8, 8, 3), {}, "shape"),
        (np.zeros((3, 8, 8)), {}, "shape"),
        (np.zeros((0, 8, 3)), {}, "shape"),
        (np.zeros((8, 8, 3), np.int64), {}, "dtype"),
        (np.broadcast_to(np.uint8(0), (16000, 16000)), {}, "250 megapixels"),
        (42, {}, "must be a path"),
        ([], {}, "no images"),
        ("missing.jpg", {}, "missing.jpg: No such file"),
        (np.zeros((8, 8)), {"output_type": "jpeg"}, "output_type"),
        (np.zeros((8, 8)), {"strength": 2}, "strength"),
        (np.zeros((8, 8)), {"num_inference_steps": 0}, "at least 1"),
        (np.zeros((8, 8)), {"generator": []}, "0 generators"),
        (np.zeros((8, 8)), {"latents": torch.zeros(1, 3, 8, 8)}, "latents of shape"),
        (np.zeros((8, 8)), {"latents": torch.full((1, 13, 8, 8), torch.nan)}, "not finite"),
    ],
)
def test_bad_input_raises_an_error(compact, image, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compact(image, **options)


def test_saving_and_loading_keeps_the_result_and_no_local_path(pipeline, tmp_path):
    pipeline.save_pretrained(tmp_path / "first")
    LightenDiffusionPipeline.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    loaded = LightenDiffusionPipeline.from_pretrained(tmp_path / "second").to("cpu")
    torch.testing.assert_close(enhance(loaded, create_dark_image()), enhance(pipeline, create_dark_image()))
    assert not any(str(tmp_path) in path.read_text() for path in tmp_path.rglob("*.json"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_close(compact, dtype):
    half = LightenDiffusionPipeline.from_pretrained("compact-base", dtype=dtype)
    assert half.unet.dtype == dtype
    assert compute_psnr(enhance(half, create_dark_image()), enhance(compact, create_dark_image())) > 40


def test_a_directory_that_lacks_a_tensor_is_refused(compact, tmp_path):
    compact.save_pretrained(tmp_path)
    (path,) = (tmp_path / "unet").glob("*.safetensors")
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if name != "conv_in.bias"}, path)
    with pytest.raises(ValueError, match=r"conv_in\.bias"):
        LightenDiffusionPipeline.from_pretrained(tmp_path)


def test_shipped_names_are_not_shadowed_by_directories(small_official, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small_official.save_pretrained("compact")
    assert LightenDiffusionPipeline.from_pretrained("compact").unet.config.out_channels == 13
    assert LightenDiffusionPipeline.from_pretrained("./compact").unet.config.out_channels == 3
    with pytest.raises(FileNotFoundError, match="no model at compat"):
        LightenDiffusionPipeline.from_pretrained("compat")


@pytest.mark.parametrize("scheduler_class", [DDIMScheduler, DPMSolverMultistepScheduler, EulerDiscreteScheduler])
def test_a_stock_scheduler_can_be_swapped_in_and_saved(compact, scheduler_class, tmp_path):
    expected = enhance(compact, create_dark_image())
    compact.scheduler = scheduler_class.from_config(compact.scheduler.config)
    compact.save_pretrained(tmp_path)
    loaded = LightenDiffusionPipeline.from_pretrained(tmp_path)
    assert type(loaded.scheduler) is scheduler_class
    tolerance = 1 if scheduler_class is DDIMScheduler else 6
    assert (enhance(loaded, create_dark_image()) - expected).abs().max() < tolerance / 255


def test_threads_with_different_step_counts_do_not_interfere(compact):
    def sample(num_inference_steps):
        return compact(create_dark_image(), num_inference_steps, output_type="latent").images

    step_counts = [3, 10] * 6
    expected = {count: sample(count) for count in set(step_counts)}
    with ThreadPoolExecutor(2) as executor:
        for count, latents in zip(step_counts, executor.map(sample, step_counts), strict=True):
            assert torch.equal(latents, expected[count])


def test_a_step_callback_sees_each_step_and_can_replace_the_latents(compact):
    calls = []

    def callback(pipeline, index, timestep, tensors):
        calls.append((index, int(timestep), sorted(tensors)))
        return {"latents": torch.zeros_like(tensors["latents"])} if index == 1 else {}

    latents = compact(create_dark_image(), 2, output_type="latent", callback_on_step_end=callback).images
    assert calls == [(0, 999, ["latents"]), (1, 499, ["latents"])]
    assert not latents.any()


def test_several_results_per_image_and_eta(compact):
    image = create_dark_image()
    first, second = enhance(compact, image, num_images_per_prompt=2)
    assert torch.equal(first, enhance(compact, image)[0])
    assert not torch.equal(first, second)
    assert not torch.equal(first, enhance(compact, image, eta=1.0)[0])


def test_the_progress_bar_follows_its_config(compact, capsys):
    compact.set_progress_bar_config(desc="sampling")
    compact(create_dark_image())
    assert "10/10" in capsys.readouterr().err
    compact.set_progress_bar_config(disable=True)
    compact(create_dark_image())
    assert not capsys.readouterr().err


def test_from_pipe_shares_the_components_and_keeps_the_settings(pipeline):
    copy = LightenDiffusionPipeline.from_pipe(pipeline)
    assert copy.autoencoder is pipeline.autoencoder
    assert torch.equal(enhance(copy, create_dark_image()), enhance(pipeline, create_dark_image()))


def test_loading_never_runs_the_code_in_a_directory(compact, tmp_path):
    compact.save_pretrained(tmp_path)
    for path in tmp_path.rglob("*.py"):
        path.write_text("raise AssertionError")
    loaded = LightenDiffusionPipeline.from_pretrained(tmp_path, trust_remote_code=True)
    assert torch.equal(enhance(loaded, create_dark_image()), enhance(compact, create_dark_image()))


def test_importing_and_enhancing_leave_global_state_unchanged():
    program = """
import os, sys, huggingface_hub.constants as constants, pyvips, torch
def get_state():
    hidden_modules = [name for name, module in sys.modules.items() if module is None]
    return os.environ["HF_HUB_ETAG_TIMEOUT"], constants.HF_HUB_ETAG_TIMEOUT, pyvips.cache_get_max(), hidden_modules
before = get_state()
from tsgrpo_diffusers import *
LightenDiffusionPipeline.from_pretrained("compact")(torch.zeros(3, 8, 8))
assert get_state() == before
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"HF_HUB_ETAG_TIMEOUT": "1500000000"}, check=True)
