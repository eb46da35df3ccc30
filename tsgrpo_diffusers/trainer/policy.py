"""The network being tuned, and the frozen network that it started as."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from peft import LoraConfig
from torch import Tensor

from ..loaders.base_model import BaseModel
from ..loaders.lora import create_fused_copy, has_adapter
from ..pipelines.denoising_loop import Network
from ..pipelines.pipeline_lighten_diffusion import LightenDiffusionPipeline, resolve_pipeline
from ..utils.filesystem import PathLike

DEFAULT_LORA_TARGETS = ["conv1", "conv2", "conv_out", "time_emb_proj", "to_q", "to_k", "to_v", "to_out.0"]


class Policy:
    """A pipeline whose UNet is trainable, fully or through a LoRA adapter.

    The UNet stays in evaluation mode, since dropout would give an update other log-probabilities than its rollout.

    Args:
        model: A pipeline, which is tuned in place, or anything that `from_pretrained` takes.
        peft_config: The adapter to train, or `None` to train the whole UNet.
        accelerator: Provides the device and the precision.

    Raises:
        ValueError: If `peft_config` would make the model without its adapter differ from the starting model.
    """

    def __init__(
        self, model: PathLike | LightenDiffusionPipeline, peft_config: LoraConfig | None, accelerator: Accelerator
    ) -> None:
        self.pipeline = resolve_pipeline(model)
        self.accelerator, self.is_lora = accelerator, peft_config is not None
        had_adapter = has_adapter(self.pipeline.unet)
        if had_adapter:
            self.pipeline.unet = create_fused_copy(self.pipeline.unet)
        self.pipeline.autoencoder.float().to(accelerator.device).requires_grad_(False)
        self.unet = self.pipeline.unet.float().to(accelerator.device).eval().requires_grad_(not self.is_lora)

        self.base = BaseModel.from_pipeline(self.pipeline)
        was_in_memory = isinstance(model, LightenDiffusionPipeline)
        self.embeds_base = self.is_lora and (had_adapter or (was_in_memory and not _matches_source(self.base)))
        if peft_config is None:
            self.frozen_unet = copy.deepcopy(self.unet).requires_grad_(False)
        else:
            self.unet.add_adapter(_prepare_lora_config(peft_config))
            self.frozen_unet = self.unet.eval()
        self.parameters = [parameter for parameter in self.unet.parameters() if parameter.requires_grad]
        for parameter in self.parameters:
            parameter.data.copy_(broadcast(parameter.data.contiguous()))

    def __call__(self, inputs: Tensor, timestep: Tensor) -> Tensor:
        """Return the trainable network's output for the concatenated condition and latent."""
        return self._call_unet(self.unet, inputs, timestep)

    @contextmanager
    def use_reference(self) -> Iterator[Network]:
        """Yield the frozen starting network, without gradients. With LoRA it is the same UNet with its adapter off."""
        if self.is_lora:
            self.unet.disable_adapters()
        try:
            with torch.no_grad():
                yield partial(self._call_unet, self.frozen_unet)
        finally:
            if self.is_lora:
                self.unet.enable_adapters()

    def average_gradients(self) -> None:
        """Average the gradients over processes. DDP expects one forward call per backward call, and GRPO makes many."""
        if self.accelerator.num_processes == 1:
            return
        gradients: list[Any] = [parameter.grad for parameter in self.parameters]
        means = self.accelerator.reduce(torch.cat([gradient.flatten() for gradient in gradients]), "mean")
        for gradient, mean in zip(gradients, means.split([gradient.numel() for gradient in gradients]), strict=True):
            gradient.copy_(mean.view(gradient.shape))

    def describe_lora(self) -> str | None:
        """Return the adapter's settings in the form that checkpoints store, or `None` without LoRA."""
        if not self.is_lora:
            return None
        (config,) = self.unet.peft_config.values()
        targets = config.target_modules
        variants = " rslora" * config.use_rslora + " dora" * config.use_dora
        target_names = targets if isinstance(targets, str) else " ".join(sorted(targets))
        return f"r={config.r} alpha={config.lora_alpha}{variants} on {target_names}"

    def _call_unet(self, unet: torch.nn.Module, inputs: Tensor, timestep: Tensor) -> Tensor:
        # One autocast context per call: across calls it would reuse weights that it had cast without gradients.
        with self.accelerator.autocast():
            return unet(inputs, timestep).sample.float()


def _matches_source(base: BaseModel) -> bool:
    """Return whether a pipeline that was passed in memory equals the model that its source holds."""
    if base.name is None:
        return False
    try:
        stored = LightenDiffusionPipeline.from_pretrained(base.name, revision=base.revision, subfolder=base.subfolder)
    except OSError, ValueError:
        return False
    return not has_adapter(stored.unet) and base.find_difference(BaseModel.from_pipeline(stored)) is None


def _prepare_lora_config(config: LoraConfig) -> LoraConfig:
    if not isinstance(config, LoraConfig):
        raise TypeError(f"`peft_config` must be a LoraConfig, got {type(config).__name__}.")
    if config.lora_dropout:
        raise ValueError(f"`lora_dropout` must be 0 for the ratio to start at 1, got {config.lora_dropout}.")
    if config.bias != "none" or config.modules_to_save or config.init_lora_weights not in (True, "gaussian"):
        raise ValueError(
            "The model with its adapter off must be the starting model, so `bias`, `modules_to_save` and "
            '`init_lora_weights` must have their defaults. `init_lora_weights="gaussian"` is also allowed.'
        )
    config = copy.deepcopy(config)
    config.target_modules = config.target_modules or set(DEFAULT_LORA_TARGETS)
    return config
