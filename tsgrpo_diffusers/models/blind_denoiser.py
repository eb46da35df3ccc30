"""A blind denoiser for sRGB images. Each output pixel depends on nearby pixels only, so it tiles exactly."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..utils.regions import Region

SQRT_OFFSET = 0.005
"""Added before the square root, to bound its slope at black."""
INPUT_SCALE = 4.0
UPSAMPLING_RADIUS = 14
"""Receptive radius of the layers from `up_fine` on, in pixels."""


class ResidualBlock(nn.Module):
    """Two 3×3 convolutions and an identity shortcut."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.conv2(F.leaky_relu(self.conv1(hidden_states), 0.1, inplace=True)).add_(hidden_states)


class BlindDenoiser(nn.Module):
    """A residual UNet at 1/2, 1/4 and 1/8 scale, on square-root encoded pixels.

    The encoding gives shadows, whose errors the tone curve amplifies, more of the network's range.

    Args:
        channels: Width at each of the three scales.
    """

    stride = 8
    """The input's height and width must be multiples of this."""
    receptive_radius = 64
    """Largest distance in pixels from an output's 8×8 block to an input that affects it."""

    def __init__(self, channels: tuple[int, ...] = (32, 64, 128)) -> None:
        super().__init__()
        fine, middle, coarse = channels
        self.conv_in = nn.Conv2d(12, fine, 3, padding=1)
        self.down_middle = nn.Sequential(nn.Conv2d(fine, middle, 2, stride=2), ResidualBlock(middle))
        self.down_coarse = nn.Sequential(
            nn.Conv2d(middle, coarse, 2, stride=2), ResidualBlock(coarse), ResidualBlock(coarse)
        )
        self.up_middle = nn.ConvTranspose2d(coarse, middle, 2, stride=2)
        self.up_fine = nn.Sequential(ResidualBlock(middle), nn.ConvTranspose2d(middle, fine, 2, stride=2))
        self.refine = ResidualBlock(fine)
        self.conv_out = nn.Conv2d(fine, 12, 3, padding=1)

    def forward(self, images: Tensor, region: Region | None = None) -> Tensor:
        """Remove noise and compression artifacts.

        Args:
            images: Shape `(batch_size, 3, height, width)`, float32 in [0, 1].
            region: The part of the result to compute. By default, all of it.

        Returns:
            Float32 images of shape `(batch_size, 3, region.height, region.width)`, not clamped.
        """
        frame = Region.from_image(images)
        region = region or frame
        encoded = (images + SQRT_OFFSET).sqrt_()
        packed = F.pixel_unshuffle(encoded, 2).sub(0.5).mul_(INPUT_SCALE)
        fine = self.conv_in(packed.to(self.conv_in.weight.dtype, memory_format=torch.channels_last))
        middle = self.down_middle(fine)
        middle = self.up_middle(self.down_coarse(middle)).add_(middle)
        # The remaining layers are half of the work, and need little of the context around `region`.
        context = region.add_margin(UPSAMPLING_RADIUS, frame, 4)
        packed_residual = self.conv_out(self.refine(self.up_fine(context.crop(middle, 4)).add_(context.crop(fine, 2))))
        residual = region.relative_to(context).crop(F.pixel_shuffle(packed_residual.contiguous(), 2))
        return region.crop(encoded).add(residual, alpha=1 / INPUT_SCALE).square().sub_(SQRT_OFFSET)
