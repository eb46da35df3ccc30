"""The compact model's autoencoder. Its latent is a grid of tone curves and color controls, not an image.

Whatever the latent holds, it can only apply smooth, edge-aware adjustments to the denoised input.
"""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from diffusers import ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor

from ..utils.adjustments import Adjustments
from ..utils.content import (
    THUMBNAIL_SIZE,
    Content,
    erase_hidden_pixels,
    find_content,
    get_relative_positions,
    restore_border,
)
from ..utils.pixels import compute_luma
from ..utils.regions import Region, read_region
from . import tone_mapping
from .autoencoder import Autoencoder, Encoding
from .blind_denoiser import BlindDenoiser

__all__ = ["ModelMixin", "ToneAutoencoder"]  # diffusers looks for `ModelMixin` in a component's module.

MAX_CORRECTION = 15 / 255
"""The most that denoising may change a pixel. A larger change is detail, such as a neon sign, mistaken for noise."""
DISPLAY_GAMMA = 2.2


@dataclass
class ToneEncoding(Encoding):
    """The image, and the analysis of its content's thumbnail."""

    image: Tensor
    content: Content
    coefficients: Tensor
    neutral_log_gain: Tensor
    adjustments: Adjustments = field(default_factory=Adjustments)


class ToneAutoencoder(Autoencoder):
    """Encodes statistics of a thumbnail, and decodes by tone mapping the denoised image.

    Args:
        denoiser_channels: Width of the denoiser at each of its three scales.
    """

    tile_size = 1024
    supports_adjustments = True
    supports_export = True

    @register_to_config
    def __init__(self, denoiser_channels: tuple[int, ...] = (32, 64, 128)) -> None:
        super().__init__()
        self.denoiser = BlindDenoiser(denoiser_channels)

    def encode(self, image: Tensor, crop: Region | None = None) -> ToneEncoding:
        """See `Autoencoder.encode`. The condition describes the whole frame, whatever the crop."""
        return self.encode_with_alpha(image, None, crop)

    def encode_with_alpha(self, image: Tensor, alpha: Tensor | None, crop: Region | None = None) -> ToneEncoding:
        """See `Autoencoder.encode_with_alpha`. Pixels under alpha 0 affect nothing, and decode to black."""
        content, image = find_content(image, alpha, self.device), erase_hidden_pixels(image, alpha)
        analysis = tone_mapping.analyze_thumbnails(content.thumbnail)
        return ToneEncoding(analysis.condition, image, content, analysis.coefficients, analysis.neutral_log_gain)

    def decode(self, latents: Tensor, encoding: ToneEncoding, region: Region) -> Tensor:
        """See `Autoencoder.decode`."""
        frame, content = Region.from_image(encoding.image), encoding.content
        bounds = Region(0, 0, max(frame.bottom, region.bottom), max(frame.right, region.right))
        stride = self.denoiser.stride
        context = region.add_margin(self.denoiser.receptive_radius + 1, bounds.pad_to_multiple(stride), stride)
        blur_context = region.add_margin(1, context, 1)
        noisy = read_region(encoding.image, context, self.device)
        denoised = self.denoise(noisy, encoding.adjustments.denoise, blur_context.relative_to(context))

        inner = region.relative_to(blur_context)
        luma = compute_luma(denoised)
        detail, noisy = inner.crop(luma - tone_mapping.blur(luma)), region.relative_to(context).crop(noisy)
        grain = compute_luma(noisy).sub_(inner.crop(luma))
        rows = get_relative_positions(region.top, region.bottom, content.row_span)
        columns = get_relative_positions(region.left, region.right, content.column_span)
        images = self._render(inner.crop(denoised), latents, encoding, rows, columns, (detail, grain))
        return restore_border(images, noisy, region, content)

    def decode_thumbnail(self, latents: Tensor, encoding: ToneEncoding) -> Tensor:
        """See `Autoencoder.decode_thumbnail`."""
        positions = (torch.arange(THUMBNAIL_SIZE, device=latents.device) + 0.5) / THUMBNAIL_SIZE
        return self._render(encoding.content.thumbnail, latents, encoding, positions, positions)

    def get_content(self, encoding: ToneEncoding, image: Tensor, alpha: Tensor | None) -> Content:
        """See `Autoencoder.get_content`."""
        return encoding.content

    def reflectance(self, images: Tensor) -> Tensor:
        """See `Autoencoder.reflectance`. It is each color divided by its largest channel."""
        return tone_mapping.compute_chromaticity(images)

    def apply_adjustments(self, encoding: ToneEncoding, adjustments: Adjustments) -> ToneEncoding:
        """See `Autoencoder.apply_adjustments`. All adjustments are supported."""
        return replace(encoding, adjustments=adjustments)

    def extract_tone(self, latents: Tensor, encoding: ToneEncoding) -> Tensor:
        """See `Autoencoder.extract_tone`. The tone is the latent, with the neutral gain as one more channel."""
        return torch.cat([latents, encoding.neutral_log_gain.expand_as(latents[:, :1])], 1)

    def apply_tone(self, tone: Tensor, encoding: ToneEncoding) -> tuple[Tensor, ToneEncoding]:
        """See `Autoencoder.apply_tone`."""
        return tone[:, :-1], replace(encoding, neutral_log_gain=tone[:, -1:, :1, :1])

    def denoise(self, noisy: Tensor, amount: float = 1.0, region: Region | None = None) -> Tensor:
        """Remove the share `amount` of the noise from images whose sides are multiples of 8, and return `region`."""
        region = region or Region.from_image(noisy)
        if amount == 0:
            return region.crop(noisy)
        # The gain would turn a residual of a fraction of a level into haze, so a black neighborhood stays black.
        block_means = F.avg_pool2d(noisy.amax(1, keepdim=True), self.denoiser.stride)
        neighborhood_peaks = F.max_pool2d(block_means, 5, stride=1, padding=2)
        limit = F.interpolate(neighborhood_peaks, scale_factor=self.denoiser.stride, mode="bilinear").mul_(2)
        correction = self.denoiser(noisy, region).sub_(region.crop(noisy)).clamp_(-MAX_CORRECTION, MAX_CORRECTION)
        return region.crop(noisy).add(correction.minimum(region.crop(limit)), alpha=amount).clamp_(0, 1)

    def _render(
        self,
        images: Tensor,
        latents: Tensor,
        encoding: ToneEncoding,
        rows: Tensor,
        columns: Tensor,
        texture: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Tone map `images`, whose pixels are at the relative positions `rows` and `columns` of the content."""
        curves, controls = tone_mapping.decode_controls(latents.float())
        with torch.autocast(images.device.type, enabled=False):  # Half precision would show as bands in a sky.
            curves = tone_mapping.upsample_curves(curves, rows, columns)
            coefficients = tone_mapping.upsample_coefficients(encoding.coefficients, rows, columns)
        guide = tone_mapping.compute_guide(images)
        illumination = tone_mapping.estimate_illumination(guide, coefficients)
        log_gain = tone_mapping.compute_log_gain(illumination, curves, encoding.neutral_log_gain)
        if texture is not None:
            detail, grain = texture
            added_texture = (controls["detail"] * detail).addcmul_(controls["grain"], grain)
            images = (images + added_texture).clamp_(0, 1)
        images = tone_mapping.apply_tone(images, log_gain, guide - illumination, controls)
        return _adjust_images(images, illumination, log_gain, encoding.adjustments)


def _adjust_images(images: Tensor, illumination: Tensor, log_gain: Tensor, adjustments: Adjustments) -> Tensor:
    """Apply the user's tone and color adjustments to rendered images."""
    if adjustments.shadows or adjustments.highlights:
        # The weights follow the rendered illumination, so texture is kept, and are too gradual to reverse tones.
        rendered_illumination = illumination + log_gain
        shadow_gain = adjustments.shadows * (-1.8 * (rendered_illumination + 0.7)).sigmoid()
        highlight_gain = adjustments.highlights * (1.8 * (rendered_illumination - 0.8)).sigmoid()
        images = tone_mapping.multiply_odds(images.clamp(0, 1), (shadow_gain + highlight_gain).exp())
    if adjustments.exposure or adjustments.warmth:
        stops = adjustments.exposure + adjustments.warmth * images.new_tensor([0.5, 0.0, -0.7])[:, None, None]
        linear = tone_mapping.multiply_odds(images.clamp(0, 1).pow(DISPLAY_GAMMA), stops.exp2())
        images = linear.pow(1 / DISPLAY_GAMMA)
    if adjustments.saturation:
        images = compute_luma(images).lerp(images, 1 + adjustments.saturation)
    return images
