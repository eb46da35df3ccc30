"""diffusers' LoRA methods, for this pipeline's UNet."""

import copy
import json
from pathlib import Path
from typing import Any

from diffusers.loaders.lora_base import LORA_ADAPTER_METADATA_KEY, LoraBaseMixin
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..models.unet import LightenUNet2DModel
from ..utils.filesystem import PathLike, atomic_file, to_path
from .model_files import ADAPTER_FILE
from .sources import pop_hub_options, resolve_model_path


class LightenLoraLoaderMixin(LoraBaseMixin):
    """Adds `load_lora_weights` and `save_lora_weights` to diffusers' other LoRA methods."""

    _lora_loadable_modules = ["unet"]  # noqa: RUF012
    unet: LightenUNet2DModel

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: PathLike | dict[str, Tensor],
        adapter_name: str | None = None,
        weight_name: str | None = None,
        *,
        subfolder: str | None = None,
        hotswap: bool = False,
        low_cpu_mem_usage: bool = False,
        use_safetensors: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """Load an adapter into the UNet.

        Args:
            pretrained_model_name_or_path_or_dict: A directory, a safetensors file, a Hub id or a state dict.
            adapter_name: The name for `set_adapters`.
            weight_name: The file's name within the directory or repository.
            subfolder: The adapter's directory within the directory or repository.
            hotswap: Whether to replace the weights of the adapter `adapter_name` in place.
            low_cpu_mem_usage: Whether to skip the initialization of the adapter's layers.
            use_safetensors: Has no effect, because adapters are always safetensors files.
            **kwargs: Download options, such as `revision` and `token`.

        Raises:
            TypeError: If a keyword argument is unknown.
            ValueError: If the file is damaged, or any of its tensors does not match the UNet.
        """
        source, hub_options = pretrained_model_name_or_path_or_dict, pop_hub_options(kwargs)
        if kwargs:
            raise TypeError(
                f"`load_lora_weights` got unexpected keyword arguments: {sorted(kwargs)}. "
                "To scale an adapter, call `set_adapters(adapter_name, scale)`."
            )
        if isinstance(source, dict):
            state_dict, metadata = dict(source), None
        else:
            path = resolve_model_path(source, subfolder, **hub_options)
            state_dict, metadata = read_adapter_file(path / (weight_name or ADAPTER_FILE) if path.is_dir() else path)
        _validate_adapter(state_dict, self.unet)
        options = {"hotswap": hotswap, "low_cpu_mem_usage": low_cpu_mem_usage, "metadata": metadata}
        self.unet.load_lora_adapter(state_dict, prefix="unet", adapter_name=adapter_name, _pipeline=self, **options)
        self.unet.eval()

    @classmethod
    def save_lora_weights(
        cls,
        save_directory: PathLike,
        unet_lora_layers: dict[str, Tensor],
        unet_lora_adapter_metadata: dict[str, Any] | None = None,
        *,
        weight_name: str | None = None,
        is_main_process: bool = True,
    ) -> None:
        """Write an adapter as a safetensors file.

        Args:
            save_directory: The destination directory.
            unet_lora_layers: The adapter's state dict.
            unet_lora_adapter_metadata: Its `LoraConfig` as a dict. Without it, `lora_alpha` is lost.
            weight_name: The file's name. By default, diffusers' own.
            is_main_process: Other processes write nothing.
        """
        if not is_main_process:
            return
        state_dict = {name: tensor.contiguous() for name, tensor in unet_lora_layers.items()}
        with atomic_file(to_path(save_directory) / (weight_name or ADAPTER_FILE)) as partial_path:
            metadata = {"unet": unet_lora_adapter_metadata}
            cls._save_lora_weights(partial_path.parent, {"unet": state_dict}, metadata, weight_name=partial_path.name)

    def fuse_lora(self, components: list[str] | None = None, *args: Any, **kwargs: Any) -> None:
        """Merge the active adapters into the UNet's weights. See diffusers' `LoraBaseMixin.fuse_lora`."""
        super().fuse_lora(components or ["unet"], *args, **kwargs)

    def unfuse_lora(self, components: list[str] | None = None, **kwargs: Any) -> None:
        """Reverse `fuse_lora`."""
        super().unfuse_lora(components or ["unet"], **kwargs)


def has_adapter(unet: LightenUNet2DModel) -> bool:
    """Return whether any adapter is loaded."""
    return bool(getattr(unet, "peft_config", None))


def get_adapter_state(unet: LightenUNet2DModel) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the state dict and the configuration of the UNet's only adapter."""
    from peft.utils import get_peft_model_state_dict  # Slow to import, and only adapters need it.

    ((name, config),) = unet.peft_config.items()
    return get_peft_model_state_dict(unet, adapter_name=name), config.to_dict() | {"base_model_name_or_path": None}


def create_fused_copy(unet: LightenUNet2DModel) -> LightenUNet2DModel:
    """Return a UNet without adapters that computes what this one does with its active adapters."""
    from peft.tuners.tuners_utils import BaseTunerLayer  # Slow to import, and only adapters need it.

    fused_unet = copy.deepcopy(unet)
    for layer in fused_unet.modules():
        if isinstance(layer, BaseTunerLayer) and not layer.disable_adapters:
            unmerged_names = [name for name in layer.active_adapters if name not in layer.merged_adapters]
            if unmerged_names:
                layer.merge(adapter_names=unmerged_names)
    fused_unet.unload_lora()
    return fused_unet


def read_adapter_file(path: Path) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """Return an adapter's state dict and its configuration, whose keys both start with `unet.`.

    Raises:
        ValueError: If the file is damaged.
    """
    try:
        with safe_open(path, "pt") as file:
            metadata = (file.metadata() or {}).get(LORA_ADAPTER_METADATA_KEY)
            state_dict = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or not a safetensors file: {error}") from error
    return state_dict, json.loads(metadata) if metadata else None


def _validate_adapter(state_dict: dict[str, Tensor], unet: LightenUNet2DModel) -> None:
    """Refuse tensors that match no layer, for which diffusers only logs a warning."""
    if not state_dict:
        raise ValueError("The adapter holds no tensors.")
    layer_weights = {f"unet.{name}": getattr(layer, "weight", None) for name, layer in unet.named_modules()}
    for name in {key.partition(".lora_")[0] for key in state_dict}:
        weight = layer_weights.get(name)
        down, up = state_dict.get(f"{name}.lora_A.weight"), state_dict.get(f"{name}.lora_B.weight")
        if weight is None or down is None or up is None or (len(up), *down.shape[1:]) != weight.shape:
            raise ValueError(
                f"The adapter does not match this model at {name}. Expected a `lora_A` and a `lora_B` in the shape of "
                'a UNet layer, under names that start with "unet.". An adapter from release 0.1 needs `revision="v1"`.'
            )
