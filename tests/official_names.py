"""Our tensor names back to the official checkpoint's, so that conversion can be tested without that file."""

import re

UNET = [
    ("conv_norm_out", "norm_out"),
    ("time_embedding.linear_1", "temb.dense.0"),
    ("time_embedding.linear_2", "temb.dense.1"),
    ("mid_block.resnets.0", "mid.block_1"),
    ("mid_block.resnets.1", "mid.block_2"),
    ("mid_block.attentions.0", "mid.attn_1"),
    *((f"up_blocks.{index}", f"up.{3 - index}") for index in range(4)),
    ("down_blocks", "down"),
    ("resnets", "block"),
    ("attentions", "attn"),
    ("samplers.0", "sample"),
    ("group_norm", "norm"),
    ("to_out.0", "proj_out"),
    ("to_", ""),
    ("time_emb_proj", "temb_proj"),
    ("conv_shortcut", "nin_shortcut"),
]
AUTOENCODER = [
    ("stem", "pyramid.convs"),
    *((f"down_levels.{i}.{part}", f"pyramid.{part}{i}") for i in range(3) for part in ("block", "down")),
    *((f"to_latent.{2 * i}", f"channel_down.conv{i}") for i in range(3)),
    *((f"from_latent.{2 * i}", f"channel_up.conv{i}") for i in range(3)),
    *((f"up_levels.{i}.before_skip", f"block_up{2 * i}") for i in range(3)),
    *((f"up_levels.{i}.after_skip", f"block_up{2 * i + 1}") for i in range(3)),
    *((f"up_levels.{i}.up", f"up_sampling{i}.conv") for i in range(3)),
    *((f"{role}.0", f"{role}.depth_conv") for role in ("query", "key", "value")),
    *((f"{role}.1", f"{role}.point_conv") for role in ("query", "key", "value")),
    *((f"{part}_entry", f"conv{i}") for i, part in enumerate(["reflectance", "illumination"])),
    *((f"{part}_blocks", f"blocks{i}") for i, part in enumerate(["reflectance", "illumination"])),
    *((f"{part}_head", f"conv{i}_1") for i, part in enumerate(["reflectance", "illumination"])),
    ("head.0", "conv2"),
    ("head.2", "conv3"),
    ("first", "model.0"),
    ("second", "model.2"),
    ("shortcut", "conv"),
]


def create_official_state_dict(components):
    weights = {}
    for name, tensor in components["unet"].state_dict().items():
        weights[f"module.Unet.{_rename(name, UNET)}"] = (
            tensor[..., None, None] if re.search(r"to_.*weight", name) else tensor
        )
    for name, tensor in components["autoencoder"].state_dict().items():
        weights[f"module.decom.{'' if 'retinex' in name else 'ReconNet.'}{_rename(name, AUTOENCODER)}"] = tensor
    return weights


def _rename(name, rules):
    for ours, theirs in rules:
        name = name.replace(ours, theirs)
    return name
