"""The denoiser of format version 1's compact model."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ResidualBlock(nn.Module):
    """Two 3×3 convolutions and an identity shortcut. Stored weights fix the attribute names."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.second(F.leaky_relu(self.first(hidden_states), 0.1, inplace=True)).add_(hidden_states)


class GainConditionedDenoiser(nn.Module):
    """A residual UNet at 1/2, 1/4 and 1/8 scale, for a brightened image and the gain that brightened it."""

    stride = 8
    receptive_radius = 40

    def __init__(self, channels: tuple[int, ...]) -> None:
        super().__init__()
        fine, middle, coarse = channels
        self.entry = nn.Conv2d(12, fine, 3, padding=1)
        self.gain_embedding = nn.Conv2d(1, fine, 1)
        self.down_middle = nn.Sequential(nn.Conv2d(fine, middle, 2, stride=2), ResidualBlock(middle))
        self.down_coarse = nn.Sequential(nn.Conv2d(middle, coarse, 2, stride=2), ResidualBlock(coarse))
        self.up_middle = nn.ConvTranspose2d(coarse, middle, 2, stride=2)
        self.up_fine = nn.Sequential(ResidualBlock(middle), nn.ConvTranspose2d(middle, fine, 2, stride=2))
        self.refine = nn.Conv2d(fine, fine, 3, padding=1)
        self.exit = nn.Conv2d(fine, 12, 3, padding=1)

    def forward(self, brightened: Tensor, gain: Tensor) -> Tensor:
        dtype = self.entry.weight.dtype
        packed = F.pixel_unshuffle(brightened, 2).to(dtype, memory_format=torch.channels_last).sub(0.4).mul_(4)
        fine = self.entry(packed).add_(self.gain_embedding(gain.log().to(dtype) / 2))
        middle = self.down_middle(fine)
        middle = self.up_middle(self.down_coarse(middle)).add_(middle)
        merged = self.up_fine(middle).add_(fine)
        residual = self.exit(merged + F.leaky_relu(self.refine(merged), 0.1, inplace=True))
        return brightened.add(F.pixel_shuffle(residual.contiguous(), 2), alpha=1 / 4)
