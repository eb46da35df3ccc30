import pytest
import torch
from conftest import create_dark_image, flatten_weights
from diffusers import DDIMScheduler
from peft import LoraConfig
from safetensors.torch import load_file

from tsgrpo_diffusers import LightenDiffusionPipeline
from tsgrpo_diffusers.loaders.lora import get_adapter_state

load = LightenDiffusionPipeline.from_pretrained


def get_latents(pipeline):
    return pipeline(create_dark_image(), output_type="latent").images


def is_same_model(first, second):
    return torch.allclose(get_latents(first), get_latents(second), atol=1e-4)


@pytest.fixture
def train_adapter(create_trainer, tmp_path):
    def train(model="compact-base", name="adapter"):
        config = LoraConfig(r=2, lora_alpha=12)
        trainer = create_trainer(model=model, directory=f"run-{name}", peft_config=config, learning_rate=3e-3)
        trainer.train()
        trainer.save_model(tmp_path / name)
        return trainer

    return train


def test_an_adapter_loads_fuses_and_unloads(train_adapter, compact, tmp_path):
    trainer = train_adapter()
    assert trainer.setup.policy.frozen_unet is trainer.model.unet
    assert {path.name for path in (tmp_path / "adapter").iterdir()} == {
        "README.md",
        "base_model.json",
        "pytorch_lora_weights.safetensors",
    }
    assert not is_same_model(trainer.model, compact)
    assert is_same_model(load(tmp_path / "adapter"), trainer.model)

    pipeline = load("compact-base")
    pipeline.load_lora_weights(tmp_path / "adapter")
    assert is_same_model(pipeline, trainer.model)
    pipeline.unload_lora_weights()
    assert torch.equal(flatten_weights(pipeline.unet), flatten_weights(compact.unet))

    pipeline.load_lora_weights(tmp_path / "adapter/pytorch_lora_weights.safetensors", adapter_name="mine")
    pipeline.set_adapters("mine", 0.0)
    assert is_same_model(pipeline, compact)
    pipeline.set_adapters("mine", 1.0)
    pipeline.fuse_lora()
    pipeline.unfuse_lora()
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    assert is_same_model(pipeline, trainer.model)


@pytest.mark.parametrize("fused", [False, True])
def test_save_pretrained_with_a_live_adapter_writes_the_model_as_it_behaves(train_adapter, tmp_path, fused):
    pipeline = train_adapter().model
    expected = get_latents(pipeline)
    if fused:
        pipeline.fuse_lora()
    pipeline.save_pretrained(tmp_path / "whole")
    for candidate in (load(tmp_path / "whole"), pipeline):
        torch.testing.assert_close(get_latents(candidate), expected, atol=1e-4, rtol=0)


def test_an_adapter_that_does_not_match_is_an_error(train_adapter, compact, small_official, tmp_path):
    train_adapter()
    weights = load_file(tmp_path / "adapter/pytorch_lora_weights.safetensors")
    unprefixed = {name.removeprefix("unet."): tensor for name, tensor in weights.items()}
    for pipeline, adapter in [
        (compact, unprefixed),
        (compact, dict(list(weights.items())[1:])),
        (small_official, weights),
    ]:
        with pytest.raises(ValueError, match="does not match"):
            pipeline.load_lora_weights(adapter)
    compact.unet.conv_out.bias.data += 0.1
    compact.save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match="other UNet weights"):
        load(tmp_path / "adapter", base_model=tmp_path / "other")


def test_a_base_that_has_moved_can_be_named(train_adapter, compact, image_directory, tsgrpo, tmp_path):
    compact.save_pretrained(tmp_path / "base")
    trainer = train_adapter(tmp_path / "base")
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    command = "enhance", image_directory, "-o", tmp_path / "out", "--model", tmp_path / "adapter"
    assert "--base-model" in tsgrpo(*command)[2]
    assert tsgrpo(*command, "--base-model", moved)[0] == 0
    assert is_same_model(load(tmp_path / "adapter", base_model=moved), trainer.model)


def test_a_base_that_exists_only_in_memory_is_saved_with_its_adapter(train_adapter, compact, tmp_path):
    compact.unet.conv_out.bias.data += 0.1
    first = train_adapter(compact, "first")
    second = train_adapter(tmp_path / "first", "second")
    assert is_same_model(load(tmp_path / "first"), first.model)
    assert is_same_model(load(tmp_path / "second"), second.model)


@pytest.mark.parametrize("component", ["autoencoder", "scheduler"])
def test_an_adapter_and_a_checkpoint_refuse_a_base_with_an_edited_component(
    train_adapter, create_trainer, compact, tmp_path, component
):
    compact.save_pretrained(tmp_path / "base")
    train_adapter(tmp_path / "base")
    if component == "autoencoder":
        compact.autoencoder.denoiser.conv_out.bias.data += 1
    else:
        compact.scheduler.register_to_config(prediction_type="epsilon")
    compact.save_pretrained(tmp_path / "base")
    with pytest.raises(ValueError, match="other autoencoder, scheduler"):
        load(tmp_path / "adapter")
    trainer = create_trainer(model=tmp_path / "base", learning_rate=3e-3)
    with pytest.raises(ValueError, match="other autoencoder, scheduler"):
        trainer.train(resume_from_checkpoint=tmp_path / "run-adapter")


def test_an_adapter_accepts_the_usual_loading_arguments(train_adapter, compact, tmp_path):
    trainer = train_adapter(name="models/adapter")
    scheduler = DDIMScheduler.from_config(compact.scheduler.config)
    options = {"device_map": "cpu", "use_safetensors": True, "low_cpu_mem_usage": True, "scheduler": scheduler}
    pipeline = load(tmp_path / "models", subfolder="adapter", **options)
    assert pipeline.scheduler is scheduler
    assert is_same_model(pipeline, trainer.model)

    compact.save_lora_weights(
        tmp_path / "saved/sub", *get_adapter_state(trainer.model.unet), weight_name="a.safetensors"
    )
    with pytest.raises(TypeError, match=r"scale.*set_adapters"):
        compact.load_lora_weights(tmp_path / "models/adapter", scale=0.0)
    compact.load_lora_weights(tmp_path / "saved", subfolder="sub", weight_name="a.safetensors")
    assert is_same_model(compact, trainer.model)
