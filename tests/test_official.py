import argparse
import functools
import os
import runpy

import pyiqa
import pytest
import torch
from conftest import ROOT, SHARED, flatten_weights, initialize_weights, needs_shared, read_json
from official_names import create_official_state_dict
from safetensors.torch import load_file
from torch import nn

from tsgrpo_diffusers import LightenDiffusionPipeline
from tsgrpo_diffusers.loaders.single_file import create_official_components
from tsgrpo_diffusers.metrics.registry import load_metric
from tsgrpo_diffusers.models.folding import apply_folded_convolutions
from tsgrpo_diffusers.models.retinex import CrossAttention
from tsgrpo_diffusers.utils.regions import Region


@pytest.fixture(scope="module")
def components():
    torch.manual_seed(0)
    return {
        name: part if name == "scheduler" else initialize_weights(part)
        for name, part in create_official_components().items()
    }


@pytest.fixture(scope="module")
def checkpoint(components, tmp_path_factory):
    path = tmp_path_factory.mktemp("official") / "stage2_weight.pth.tar"
    torch.save(
        {"state_dict": create_official_state_dict(components), "params": argparse.Namespace(lr=1), "step": 3}, path
    )
    return path


@needs_shared
@torch.no_grad()
def test_every_reference_tensor_matches(components, tmp_path):
    directory = SHARED / "lightendiffusion"
    layout = {name: list(tensor.shape) for name, tensor in create_official_state_dict(components).items()}
    assert layout == read_json(directory / "checkpoint_layout.json")
    torch.save(
        {"state_dict": runpy.run_path(directory / "synthetic_weights.py")["synthetic_state_dict"]()}, tmp_path / "w"
    )
    pipeline, reference = (
        LightenDiffusionPipeline.from_single_file(tmp_path / "w"),
        load_file(directory / "reference.safetensors"),
    )

    autoencoder, image = pipeline.autoencoder, reference["image"]
    encoding, frame = autoencoder.encode(image[0]), Region.from_image(image)
    latent = (encoding.condition + 1) / 2
    final = pipeline(image, latents=reference["noise"], output_type="latent").images
    actual = {
        "latent": latent,
        "reflectance": autoencoder.reflectance(image),
        "illumination": autoencoder.retinex(latent)[1],
        "eps_t500": pipeline.unet(torch.cat([encoding.condition, reference["noise"]], 1), 500).sample,
        "final_latent": final,
        "decoded_probe": autoencoder.decode(2 * reference["probe_latent"] - 1, encoding, frame),
        "output": autoencoder.decode(final, encoding, frame),
    }
    assert actual.keys() == reference.keys() - {"image", "noise", "probe_latent"}
    for name, tensor in actual.items():
        assert (tensor - reference[name]).abs().max() <= 1e-4 * reference[name].abs().max(), name


def test_conversion_keeps_every_tensor(components, checkpoint, tsgrpo, tmp_path):
    assert tsgrpo("convert", checkpoint, "-o", tmp_path / "converted")[0] == 0
    for source in (checkpoint, tmp_path / "converted"):
        pipeline = LightenDiffusionPipeline.from_pretrained(source, device_map="cpu", low_cpu_mem_usage=True)
        for name in ("unet", "autoencoder"):
            assert torch.equal(flatten_weights(getattr(pipeline, name)), flatten_weights(components[name]))
    assert "not empty" in tsgrpo("convert", checkpoint, "-o", tmp_path / "converted")[2]


def test_the_settings_that_the_reference_tensors_do_not_cover(checkpoint):
    pipeline = LightenDiffusionPipeline.from_single_file(checkpoint)
    image = torch.rand(3, 20, 65, generator=torch.Generator().manual_seed(0))
    output = pipeline(image, output_type="pt", return_trajectory=True)
    assert {layer.eps for layer in pipeline.unet.modules() if isinstance(layer, nn.GroupNorm)} == {1e-6}
    assert output.trajectories[0].timesteps.tolist() == list(range(950, -1, -50))
    assert output.trajectories[0].latents[0].shape == (1, 3, 8, 16)
    assert pipeline.scheduler.final_alpha_cumprod == 1
    assert output.images.min() == 0
    pipeline.autoencoder.head[2].bias.data += 1
    assert pipeline(image, output_type="pt").images.max() == 1


def test_cross_attention_divides_by_root_eight_at_any_size():
    attention, (a, b) = initialize_weights(CrossAttention(16)), torch.randn(2, 1, 16, 5, 11)
    scores = torch.einsum("bchw,bdhw->bhcd", attention.query(a), attention.key(b)) / 8**0.5
    expected = torch.einsum("bhcd,bdhw->bchw", scores.softmax(-1), attention.value(b))
    torch.testing.assert_close(attention(a, b), expected)


@pytest.mark.parametrize(
    "layers", [[(5, 1), (5, 1), (3, 1)], [(3, 1), (3, 2)], [(1, 1), (3, 2)], [(5, 1), (5, 1), (1, 1), (3, 2)]]
)
@pytest.mark.parametrize("size", [(96, 104), (97, 99), (8, 120)])
def test_a_folded_chain_equals_the_plain_one_at_the_borders_too(layers, size):
    chain = initialize_weights(
        nn.Sequential(*(nn.Conv2d(3 + i, 4 + i, k, stride, k // 2) for i, (k, stride) in enumerate(layers)))
    )
    features = torch.randn(2, 3, *size)
    torch.testing.assert_close(apply_folded_convolutions(list(chain), features), chain(features), atol=2e-5, rtol=0)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_checkpoints_raise_errors_and_run_nothing(components, checkpoint, tmp_path):
    weights, path = create_official_state_dict(components), tmp_path / "bad.pth.tar"
    first = next(iter(weights))
    cases = {
        "could hold code": {"state_dict": {}, "extra": Payload(tmp_path / "ran")},
        "stage 1": {"model": {name[13:]: tensor for name, tensor in weights.items() if "decom" in name}},
        "not a LightenDiffusion checkpoint": nn.Linear(2, 2).state_dict(),
        "1 tensors are missing": {"state_dict": {name: tensor for name, tensor in weights.items() if name != first}},
        "wrong shape": {"state_dict": weights | {first: torch.zeros(1)}},
    }
    for message, content in cases.items():
        torch.save(content, path)
        with pytest.raises(ValueError, match=message):
            LightenDiffusionPipeline.from_single_file(path)
    torch.save(cases["could hold code"], path)
    with pytest.raises(OSError, match="could hold code"):
        load_metric(f"musiq={path}", torch.device("cpu"))
    assert not (tmp_path / "ran").exists()
    torch.save({}, path, _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match=r"before PyTorch 1\.6"):
        LightenDiffusionPipeline.from_single_file(path)
    for length in (0, 100_000):
        path.write_bytes(checkpoint.read_bytes()[:length])
        with pytest.raises(ValueError, match="truncated"):
            LightenDiffusionPipeline.from_single_file(path)


@pytest.mark.downloads
@pytest.mark.parametrize("lora", [False, True])
def test_the_paper_recipe_takes_real_steps(
    components, checkpoint, image_directory, tsgrpo, tmp_path, monkeypatch, lora
):
    monkeypatch.setattr(pyiqa, "create_metric", functools.partial(pyiqa.create_metric, pretrained=False))
    small = "--max_steps 2 --resolution 64 --num_generations 2 --per_device_train_batch_size 1 --use_cpu"
    small += " --eval_fraction 0"
    status, _, error = tsgrpo(
        *("train", ROOT / "examples/recipes/paper.yaml", "--model", checkpoint, "--dataset", image_directory),
        *("--output_dir", tmp_path, "--gradient_accumulation_steps", 1, "--use_peft", lora, *small.split()),
    )
    assert status == 0, error
    logs = read_json(tmp_path / "checkpoint-2/trainer_state.json")["log_history"][-1]
    assert all(logs[f"rewards/{name}/std"] > 0 for name in ("musiq", "fidelity", "exposure", "color"))
    inputs, tuned = torch.randn(1, 6, 8, 8), LightenDiffusionPipeline.from_pretrained(tmp_path)
    assert (tuned.unet(inputs, 500).sample - components["unet"](inputs, 500).sample).abs().max() > 1e-4
    assert torch.equal(flatten_weights(tuned.autoencoder), flatten_weights(components["autoencoder"]))
