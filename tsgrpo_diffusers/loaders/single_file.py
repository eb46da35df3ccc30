"""Reading the official LightenDiffusion checkpoint, `stage2_weight.pth.tar`."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..models.official_autoencoder import OfficialAutoencoder
from ..models.scheduler import WindowedDDIMScheduler
from ..models.unet import LightenUNet2DModel
from ..utils.torch_files import load_torch_file

# Patterns of the checkpoint's keys and their replacements, applied in order.
_UNET_RENAMES = [
    (r"^temb\.dense\.(\d)", lambda match: f"time_embedding.linear_{int(match[1]) + 1}"),
    (r"^up\.(\d)", lambda match: f"up_blocks.{3 - int(match[1])}"),
    (r"^mid\.block_(\d)", lambda match: f"mid_block.resnets.{int(match[1]) - 1}"),
    (r"^mid\.attn_1", "mid_block.attentions.0"),
    (r"^down\.", "down_blocks."),
    (r"^norm_out", "conv_norm_out"),
    (r"\.block\.", ".resnets."),
    (r"\.attn\.", ".attentions."),
    (r"\.(down|up)sample\.", r".\1samplers.0."),
    (r"\.norm\.", ".group_norm."),
    (r"\.([qkv])\.", r".to_\1."),
    (r"proj_out", "to_out.0"),
    (r"temb_proj", "time_emb_proj"),
    (r"nin_shortcut", "conv_shortcut"),
]
_AUTOENCODER_RENAMES = [
    (r"^ReconNet\.", ""),
    (r"^pyramid\.convs", "stem"),
    (r"^pyramid\.(block|down)(\d)", r"down_levels.\2.\1"),
    (r"^channel_down\.conv(\d)", lambda match: f"to_latent.{2 * int(match[1])}"),
    (r"^channel_up\.conv(\d)", lambda match: f"from_latent.{2 * int(match[1])}"),
    (r"^block_up(\d)", lambda match: f"up_levels.{int(match[1]) // 2}.{('before', 'after')[int(match[1]) % 2]}_skip"),
    (r"^up_sampling(\d)\.conv", r"up_levels.\1.up"),
    (r"^conv2", "head.0"),
    (r"^conv3", "head.2"),
    (r"\.conv0_1\.", ".reflectance_head."),
    (r"\.conv1_1\.", ".illumination_head."),
    (r"\.conv0\.", ".reflectance_entry."),
    (r"\.conv1\.", ".illumination_entry."),
    (r"\.blocks0\.", ".reflectance_blocks."),
    (r"\.blocks1\.", ".illumination_blocks."),
    (r"depth_conv", "0"),
    (r"point_conv", "1"),
    (r"\.model\.0", ".first"),
    (r"\.model\.2", ".second"),
    (r"\.conv\.", ".shortcut."),
]


def create_official_components(width: int = 64) -> dict[str, Any]:
    """Return the official architecture and schedule, untrained. The checkpoint's `width` is 64."""
    unet = LightenUNet2DModel(
        in_channels=6,
        out_channels=3,
        block_out_channels=tuple(width * multiple for multiple in (1, 2, 3, 4)),
        layers_per_block=2,
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
        norm_num_groups=width // 2,
        norm_eps=1e-6,
        downsample_padding=0,
        flip_sin_to_cos=False,
        freq_shift=1,
    )
    scheduler = WindowedDDIMScheduler(beta_start=1e-4, beta_end=0.02, beta_schedule="linear", clip_sample=False)
    return {"autoencoder": OfficialAutoencoder(width), "unet": unet, "scheduler": scheduler}


def load_official_checkpoint(path: Path) -> dict[str, Any]:
    """Return the pipeline's components, with every tensor taken from the checkpoint.

    Raises:
        ValueError: If the file is damaged, holds code, or does not match the architecture exactly.
    """
    state_dict = _read_state_dict(path)
    unet_state = _rename_keys(state_dict, "Unet.", _UNET_RENAMES)
    if not unet_state:
        is_stage_one = any("ReconNet." in name for name in state_dict)
        cause = "has no UNet, so it is probably stage 1" if is_stage_one else "is not a LightenDiffusion checkpoint"
        raise ValueError(f"{path} {cause}. Expected stage2_weight.pth.tar.")
    with torch.random.fork_rng(devices=[]):
        components = create_official_components()
    # The checkpoint's attention uses 1×1 convolutions where diffusers uses linear layers.
    unet_state |= {name: tensor.squeeze() for name, tensor in unet_state.items() if ".to_" in name}
    _load_state_dict(components["unet"], unet_state, path)
    _load_state_dict(components["autoencoder"], _rename_keys(state_dict, "decom.", _AUTOENCODER_RENAMES), path)
    return components


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    checkpoint = load_torch_file(path)
    if not isinstance(checkpoint, dict):
        return {}
    state_dict = checkpoint.get("state_dict", checkpoint.get("model", checkpoint))
    entries = state_dict.items() if isinstance(state_dict, dict) else ()
    return {str(name).removeprefix("module."): tensor for name, tensor in entries if isinstance(tensor, Tensor)}


def _rename_keys(state_dict: dict[str, Tensor], prefix: str, renames: list[Any]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in state_dict.items():
        if name.startswith(prefix):
            new_name = name.removeprefix(prefix)
            for pattern, replacement in renames:
                new_name = re.sub(pattern, replacement, new_name)
            renamed[new_name] = tensor
    return renamed


def _load_state_dict(network: nn.Module, state_dict: dict[str, Tensor], path: Path) -> None:
    expected = network.state_dict()
    common_names = state_dict.keys() & expected.keys()
    mismatches = {
        "missing": expected.keys() - common_names,
        "unexpected": state_dict.keys() - common_names,
        "of the wrong shape": {name for name in common_names if state_dict[name].shape != expected[name].shape},
    }
    for kind, names in mismatches.items():
        if names:
            raise ValueError(
                f"{path} does not match LightenDiffusion: {len(names)} tensors are {kind}, such as {min(names)}."
            )
    network.load_state_dict(state_dict)
