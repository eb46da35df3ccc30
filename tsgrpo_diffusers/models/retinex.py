"""LightenDiffusion's Retinex network: the "RNet" of the color reward. Inference does not use it."""

import torch.nn.functional as F
from torch import Tensor, nn

from .official_layers import ResidualBlock, create_conv

NUM_HEADS = 8


class CrossAttention(nn.Module):
    """Attention within each image row, with channels as tokens and the width as their features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (
            nn.Sequential(create_conv(width, width, groups=width), create_conv(width, width, 1)) for _ in range(3)
        )

    def forward(self, illumination: Tensor, reflectance: Tensor) -> Tensor:
        projected = self.query(illumination), self.key(reflectance), self.value(reflectance)
        query, key, value = (hidden_states.transpose(1, 2) for hidden_states in projected)
        return F.scaled_dot_product_attention(query, key, value, scale=NUM_HEADS**-0.5).transpose(1, 2)


class SelfAttention(nn.Module):
    """Attention with channels as tokens and all pixels as their features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = create_conv(width, 3 * width, 1)
        self.qkv_dwconv = create_conv(3 * width, 3 * width, groups=3 * width)
        self.project_out = create_conv(width, width, 1)

    def forward(self, hidden_states: Tensor) -> Tensor:
        query, key, value = (
            self.qkv_dwconv(self.qkv(hidden_states)).flatten(2).unflatten(1, (3, NUM_HEADS, -1)).unbind(1)
        )
        scores = F.normalize(query, dim=-1) @ F.normalize(key, dim=-1).mT
        return self.project_out((scores.softmax(-1) @ value).reshape(hidden_states.shape))


class Retinex(nn.Module):
    """Splits a 3-channel latent in (0, 1) into 3-channel reflectance and 1-channel illumination."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.reflectance_entry, self.illumination_entry = create_conv(3, width), create_conv(1, width)
        self.reflectance_blocks, self.illumination_blocks = (
            nn.Sequential(ResidualBlock(width, width), ResidualBlock(width, width)) for _ in range(2)
        )
        self.cross_attention, self.self_attention = CrossAttention(width), SelfAttention(width)
        self.reflectance_head, self.illumination_head = (
            nn.Sequential(ResidualBlock(width, width), create_conv(width, channels)) for channels in (3, 1)
        )

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        max_channel = latent.amax(1, keepdim=True)
        reflectance = self.reflectance_blocks(self.reflectance_entry(latent / max_channel.clamp(min=1e-6)))
        illumination = self.illumination_blocks(self.illumination_entry(max_channel))
        content = self.self_attention(illumination)
        return (
            self.reflectance_head(self.cross_attention(illumination, reflectance) + content).sigmoid(),
            self.illumination_head(illumination - content).sigmoid(),
        )
