"""The autoencoder of LightenDiffusion (Jiang et al., ECCV 2024): a 3-channel latent at 1/8 scale, and three skips."""

from dataclasses import dataclass

import torch
from diffusers import ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn

from ..utils.regions import Region, read_region
from .autoencoder import Autoencoder, Encoding
from .folding import apply_folded_convolutions
from .official_layers import ConvStack, ResidualBlock, create_activation, create_conv
from .retinex import Retinex

__all__ = ["ModelMixin", "OfficialAutoencoder"]  # diffusers looks for `ModelMixin` in a component's module.

PADDING_MULTIPLE = 64
STRIDE = 8
SKIP_STRIDES = (2, 4, 8)
# In image pixels. A tile with this much context is exact.
ENCODER_RECEPTIVE_RADIUS = 56
DECODER_RECEPTIVE_RADIUS = 96
REMAINING_DECODER_RADII = (28, 10, 1)
"""Receptive radius of the decoder's layers after each `UpLevel`."""


@dataclass
class OfficialEncoding(Encoding):
    """The image and its skip connections."""

    skips: list[Tensor]
    """Empty for a large image, whose skips are recomputed for each decoded region."""
    image: Tensor
    frame: Region
    """The padded part of the image that was encoded."""


class DownLevel(nn.Module):
    """A residual block, then a strided convolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.block = ResidualBlock(in_channels, out_channels)
        self.down = create_conv(out_channels, out_channels, stride=2)

    def forward(self, hidden_states: Tensor, stem: tuple[nn.Conv2d, ...] = ()) -> Tensor:
        # `down` is linear, so it folds into each branch of the block; its bias must count only once.
        block = self.block
        residual = (
            apply_folded_convolutions([*stem, block.first], hidden_states) if stem else block.first(hidden_states)
        )
        output = apply_folded_convolutions([block.second, self.down], block.activation(residual))
        output += apply_folded_convolutions([*stem, block.shortcut, self.down], hidden_states)
        return output.sub_(self.down.bias[:, None, None])  # type: ignore[index]


class UpLevel(nn.Module):
    """Two residual blocks with a skip connection added between them, then a transposed convolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.before_skip, self.after_skip = (
            ResidualBlock(in_channels, in_channels),
            ResidualBlock(in_channels, in_channels),
        )
        self.up = nn.ConvTranspose2d(in_channels, out_channels, 3, stride=2, padding=1, output_padding=1)
        self.activation = create_activation()

    def forward(self, hidden_states: Tensor, skip: Tensor) -> Tensor:
        return self.activation(self.up(self.after_skip(self.before_skip(hidden_states).add_(skip))))


class OfficialAutoencoder(Autoencoder):
    """The official checkpoint's `ReconNet` and `retinex`.

    Args:
        width: Number of channels at full resolution. The official checkpoint has 64.
    """

    tile_size = 704
    max_pixels_with_stored_skips = 6_000_000
    """The skips take 112 bytes per pixel, and are held through every denoising step."""

    @register_to_config
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.stem = nn.Sequential(create_conv(3, width, 5), create_conv(width, width, 5))
        self.down_levels = nn.ModuleList(
            map(DownLevel, [width, width, 2 * width], [width, 2 * width, 4 * width], strict=True)
        )
        self.to_latent = ConvStack(4 * width, 2 * width, width, 3)
        self.from_latent = ConvStack(3, width, 2 * width, 4 * width)
        self.up_levels = nn.ModuleList(
            map(UpLevel, [4 * width, 2 * width, width], [2 * width, width, width], strict=True)
        )
        self.head = nn.Sequential(create_conv(width, width), create_activation(), create_conv(width, 3, 1))
        self.retinex = Retinex(width)

    def encode(self, image: Tensor, crop: Region | None = None) -> OfficialEncoding:
        """See `Autoencoder.encode`. Only `crop` is encoded, if it is given."""
        frame = (crop or Region.from_image(image)).pad_to_multiple(PADDING_MULTIPLE)
        stores_skips = frame.height * frame.width <= self.max_pixels_with_stored_skips
        strides = (STRIDE, *SKIP_STRIDES) if stores_skips else (STRIDE,)
        feature_maps: list[Tensor] = []
        for tile in frame.split_into_tiles(self.tile_size):
            tile_maps = self._encode_region(image, tile, frame)
            for index, stride in enumerate(strides):
                if index == len(feature_maps):
                    feature_maps.append(_allocate_feature_map(tile_maps[index], frame, stride))
                tile.relative_to(frame).crop(feature_maps[index], stride).copy_(tile_maps[index])
        latent, *skips = feature_maps
        return OfficialEncoding(2 * latent.float() - 1, skips, image, frame)

    def decode(self, latents: Tensor, encoding: OfficialEncoding, region: Region) -> Tensor:
        """See `Autoencoder.decode`."""
        context = region.add_margin(DECODER_RECEPTIVE_RADIUS, encoding.frame, STRIDE)
        local_context = context.relative_to(encoding.frame)
        if encoding.skips:
            skips = list(map(local_context.crop, encoding.skips, SKIP_STRIDES, strict=True))
        else:
            skips = self._encode_region(encoding.image, context, encoding.frame)[1:]
        latents = ((local_context.crop(latents, STRIDE) + 1) / 2).clamp(0, 1)
        hidden_states = self.from_latent(self._cast_input(latents))
        feature_region, stride = context, STRIDE
        for level, radius in zip(self.up_levels, REMAINING_DECODER_RADII, strict=True):
            hidden_states = level(hidden_states, feature_region.relative_to(context).crop(skips.pop(), stride))
            # The larger feature maps need less context.
            stride //= 2
            next_region = region.add_margin(radius, feature_region, stride)
            hidden_states, feature_region = (
                next_region.relative_to(feature_region).crop(hidden_states, stride),
                next_region,
            )
        return region.relative_to(feature_region).crop(self.head(hidden_states)).float().contiguous()

    def reflectance(self, images: Tensor) -> Tensor:
        """See `Autoencoder.reflectance`. It is the Retinex network's reflectance of the latent."""
        frame = Region.from_image(images).pad_to_multiple(PADDING_MULTIPLE)
        latent = self._compute_pyramid(torch.cat([read_region(image, frame) for image in images]))[0]
        return self.retinex(latent)[0].float()

    def _encode_region(self, image: Tensor, region: Region, frame: Region) -> list[Tensor]:
        """Return the part of the whole frame's pyramid that covers `region`."""
        context = region.add_margin(ENCODER_RECEPTIVE_RADIUS, frame, STRIDE)
        pyramid = self._compute_pyramid(read_region(image, context, self.device))
        return list(map(region.relative_to(context).crop, pyramid, (STRIDE, *SKIP_STRIDES), strict=True))

    def _compute_pyramid(self, images: Tensor) -> list[Tensor]:
        """Return the latent, in (0, 1), and the three skips."""
        first_level, second_level, third_level = self.down_levels
        half = first_level(self._cast_input(images), tuple(self.stem))
        quarter = second_level(half)
        eighth = third_level(quarter)
        return [self.to_latent(eighth).sigmoid(), half, quarter, eighth]

    def _cast_input(self, images: Tensor) -> Tensor:
        return images.to(self.dtype).contiguous(memory_format=torch.channels_last)


def _allocate_feature_map(tile_map: Tensor, frame: Region, stride: int) -> Tensor:
    shape = (1, tile_map.shape[1], frame.height // stride, frame.width // stride)
    return torch.empty(shape, dtype=tile_map.dtype, device=tile_map.device, memory_format=torch.channels_last)
