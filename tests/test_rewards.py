import functools
import urllib.error
from pathlib import Path

import lpips
import numpy as np
import pyiqa
import pytest
import skimage.data
import timm
import torch
import torch.nn.functional as F
from conftest import to_batch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torchvision.transforms.v2.functional import gaussian_blur

from tsgrpo_diffusers.metrics.lpips import LPIPS
from tsgrpo_diffusers.metrics.reference import compute_psnr, compute_ssim
from tsgrpo_diffusers.metrics.registry import load_metric
from tsgrpo_diffusers.pipelines.image_processor import preprocess_image
from tsgrpo_diffusers.rewards.exposure import ExposureReward
from tsgrpo_diffusers.rewards.registry import load_rewards
from tsgrpo_diffusers.utils.hub import limit_hub_timeout

CLEAN = to_batch(skimage.data.astronaut()[32:224, 128:320])
NOISY = (CLEAN + 0.1 * torch.randn(CLEAN.shape, generator=torch.Generator().manual_seed(0))).clamp(0, 1)
BLURRED = gaussian_blur(CLEAN, 13, 2.5).clamp(0, 1)
TINTED = CLEAN * torch.tensor([0.6, 1.0, 0.6])[:, None, None]


@pytest.mark.parametrize(
    ("name", "better", "worse"),
    [
        pytest.param("clipiqa", CLEAN, [BLURRED], marks=pytest.mark.downloads),
        ("piqe", CLEAN, [BLURRED, NOISY]),
        pytest.param("fidelity", CLEAN * 0.98, [BLURRED, NOISY, TINTED], marks=pytest.mark.downloads),
        ("exposure", CLEAN * 0.8, [CLEAN * 0.2, CLEAN**0.2]),
        ("color", CLEAN, [TINTED, CLEAN.mean(1, keepdim=True).expand_as(CLEAN)]),
    ],
)
def test_each_reward_prefers_the_image_it_should_with_inputs_per_image_or_per_group(compact, name, better, worse):
    reward = load_rewards([name], compact.autoencoder)[0].compute_scores
    images = torch.cat([better, *worse])
    context = {"dark": (CLEAN / 6).expand_as(images), "reference": CLEAN.expand_as(images)}
    scores = reward(images, **context)
    assert (scores[0] > scores[1:]).all()
    other_context = {"dark": (BLURRED / 3).expand_as(images), "reference": BLURRED.expand_as(images)}
    group_context = {name: torch.cat([context[name][:1], other_context[name][:1]]) for name in context}
    expected = torch.cat([scores, reward(images, **other_context)])
    torch.testing.assert_close(reward(torch.cat([images, images]), **group_context), expected)


def test_the_aglldiff_map_is_centered_and_aims_dark_regions_higher():
    dark = torch.cat([torch.full((1, 3, 16, 16), level) for level in (0.0, 0.1, 0.2)], 3)
    assert ExposureReward(0.46, 0.25).compute_exposure_map(dark).flatten().tolist() == pytest.approx(
        [0.585, 0.46, 0.335]
    )
    assert ExposureReward(0.46, 0.25).compute_exposure_map(0 * dark).flatten().tolist() == pytest.approx([0.46] * 3)


def test_the_anchor_moves_the_exposure_target_to_the_reference():
    black = torch.zeros(1, 3, 16, 16)
    reward = ExposureReward(target=0.5, amplitude=0.25, anchor=0.75)(black + 0.4, dark=black, reference=black + 0.1)
    assert reward.item() == pytest.approx(-((0.4 - 0.2) ** 2), abs=1e-5)


def test_psnr_and_ssim_agree_with_scikit_image():
    a, b = (image[0].double().numpy() for image in (CLEAN, NOISY))
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1, "channel_axis": 0}
    assert compute_psnr(NOISY, CLEAN).item() == pytest.approx(peak_signal_noise_ratio(a, b, data_range=1), abs=1e-4)
    assert compute_ssim(NOISY, CLEAN).item() == pytest.approx(structural_similarity(a, b, **options), abs=1e-4)


@pytest.mark.downloads
@limit_hub_timeout()
def test_lpips_agrees_with_its_package_on_timms_vgg_and_leaves_the_generator_alone(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", functools.partial(torch.load, weights_only=False))
        expected = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False)
    vgg = timm.create_model("vgg16.tv_in1k", pretrained=True)
    for parameter, trained in zip(expected.net.parameters(), vgg.features.parameters(), strict=True):
        parameter.data = trained.data
    state = torch.get_rng_state()
    actual = LPIPS()
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(actual(NOISY, CLEAN), expected(NOISY, CLEAN, normalize=True).flatten())


@pytest.mark.downloads
@limit_hub_timeout()
def test_clipiqa_agrees_with_open_clips_own_forward_pass(compact):
    import open_clip

    from tsgrpo_diffusers.metrics.clipiqa import CLIP_REPO, PROMPT_PAIRS

    clip = open_clip.create_model(f"hf-hub:{CLIP_REPO}").eval().requires_grad_(False)
    clip.visual.attnpool.positional_embedding.zero_()
    image = F.interpolate(CLEAN, 224)
    mean, std = (torch.tensor(v)[:, None, None] for v in (open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD))
    logits = clip.get_logits((image - mean) / std, open_clip.tokenize(list(np.ravel(PROMPT_PAIRS))))[0]
    score = load_rewards(["clipiqa"], compact.autoencoder)[0].compute_scores(image)
    assert score.item() == pytest.approx(logits.view(5, 2).softmax(1)[:, 0].mean().item(), abs=1e-4)


def test_musiq_runs_through_pyiqas_own_class(create_trainer, monkeypatch):
    monkeypatch.setattr(pyiqa, "create_metric", functools.partial(pyiqa.create_metric, pretrained=False))
    trainer = create_trainer(["musiq"], max_steps=1, num_generations=2, per_device_train_batch_size=1, resolution=64)
    logs = trainer.train().metrics
    assert trainer.setup.iteration.temporal_rewards == ["musiq"]
    assert logs["rewards/musiq/std"] > 0
    assert logs["grad_norm"] > 0


def test_unreachable_weights_stop_the_run_and_name_the_alternatives(create_trainer, monkeypatch, tmp_path):
    def fail_download(*args, **kwargs):
        raise urllib.error.URLError("no route")

    monkeypatch.setattr("pyiqa.utils.download_util.DEFAULT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("pyiqa.utils.download_util.download_url_to_file", fail_download)
    with pytest.raises(OSError, match=r"musiq.*no route.*clipiqa.*piqe"):
        create_trainer(["musiq"])
    assert not (tmp_path / "run").exists()


def test_a_damaged_cache_file_is_not_reported_as_a_network_fault(create_trainer, monkeypatch, tmp_path):
    monkeypatch.setattr("pyiqa.utils.download_util.DEFAULT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        "pyiqa.utils.download_util.download_url_to_file", lambda url, path, **_: Path(path).write_text("<html>")
    )
    with pytest.raises(OSError, match=rf"damaged.*{tmp_path}.*delete it") as raised:
        create_trainer(["musiq"])
    assert "network" not in str(raised.value)


@pytest.mark.parametrize("seed", range(6))
def test_the_adaptive_map_keeps_the_order_of_tones_and_never_darkens(seed):
    rng = np.random.default_rng(seed)
    cells = torch.tensor(rng.random((1, 1, 16, 16)) ** rng.uniform(1, 6) * rng.uniform(0.05, 0.95)).float()
    exposure_map = ExposureReward().compute_exposure_map(F.interpolate(cells, scale_factor=4).expand(1, 3, -1, -1))
    assert (exposure_map >= cells - 1e-6).all()
    assert (exposure_map.flatten()[cells.flatten().argsort()].diff() >= -1e-6).all()


def test_the_adaptive_map_keeps_night_darker_than_a_dim_room_and_a_well_lit_image_unchanged():
    dim, well_lit = 0.05 + CLEAN / 10, 0.45 + CLEAN / 2
    night = CLEAN**5 * torch.linspace(0, 1, CLEAN.shape[2])[:, None]
    reward = ExposureReward()
    night_level, dim_level = (reward.compute_exposure_map(image).mean() for image in (night, dim))
    assert night_level < 0.4
    assert dim_level > night_level + 0.1
    assert reward(well_lit, dark=well_lit, reference=well_lit).item() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("name", "message"),
    [("colour", "Unknown metric or reward 'colour'.*color"), ("nowhere:f", "imported")],
)
def test_bad_reward_names_are_explained(compact, name, message):
    with pytest.raises(ValueError, match=message):
        load_rewards([name], compact.autoencoder)


def test_a_missing_module_is_not_reported_as_a_network_fault(compact, monkeypatch):
    def import_missing_module(*args, **kwargs):
        raise ModuleNotFoundError("No module named 'pkg_resources'", name="pkg_resources")

    monkeypatch.setattr(pyiqa, "create_metric", import_missing_module)
    with pytest.raises(OSError, match="needs the module `pkg_resources`") as raised:
        load_rewards(["clipiqa+"], compact.autoencoder)
    assert "network" not in str(raised.value)


def test_nothing_in_float64_is_sent_to_an_mps_device(monkeypatch):
    devices, create_metric = [], pyiqa.create_metric
    monkeypatch.setattr(
        pyiqa, "create_metric", lambda name, device: devices.append(device) or create_metric(name, device=device)
    )
    load_metric("piqe", torch.device("mps"))
    assert devices == [torch.device("cpu")]
    assert preprocess_image(np.zeros((4, 4, 3), np.float64)).pixels.dtype == torch.float32
