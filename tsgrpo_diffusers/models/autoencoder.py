"""The interface between an autoencoder and the pipeline and trainer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any

from diffusers import ConfigMixin, ModelMixin
from torch import Tensor

from ..utils.adjustments import Adjustments
from ..utils.content import Content, find_content
from ..utils.regions import Region


@dataclass
class Encoding:
    """One encoded image. An autoencoder's subclass adds what its decoder needs."""

    condition: Tensor
    """The UNet's input beside the latent, of shape `(1, condition_channels, latent_height, latent_width)`."""


class Autoencoder(ModelMixin, ConfigMixin, ABC):
    """The frozen networks before and after the UNet.

    A subclass implements `encode`, `decode` and `reflectance`. The other methods are optional features.
    """

    tile_size: int = 512
    """Side of the largest region that the pipeline decodes at once. It changes memory use, not the result."""
    supports_adjustments = False
    supports_export = False
    """Whether the latent has a fixed size, and `encode` and `decode` accept symbolic image sizes."""

    @abstractmethod
    def encode(self, image: Tensor, crop: Region | None = None) -> Encoding:
        """Encode one dark image.

        Args:
            image: Shape `(3, height, width)` on any device: uint8, uint16, or floating point in [0, 1].
            crop: In training, the only region that will be decoded. It may extend past the image.

        Returns:
            The condition, and whatever `decode` needs.
        """

    @abstractmethod
    def decode(self, latents: Tensor, encoding: Any, region: Region) -> Tensor:
        """Render one region of the encoded image under each latent.

        Args:
            latents: Shape `(num_latents, latent_channels, latent_height, latent_width)`.
            encoding: The result of `encode`.
            region: The region to render.

        Returns:
            Float32 images of shape `(num_latents, 3, region.height, region.width)`. The caller clamps them.
        """

    @abstractmethod
    def reflectance(self, images: Tensor) -> Tensor:
        """Compute the features that should not depend on the illumination, for the color reward.

        Args:
            images: Shape `(batch_size, 3, height, width)`, in [0, 1].

        Returns:
            Features of shape `(batch_size, channels, feature_height, feature_width)`.
        """

    def encode_with_alpha(self, image: Tensor, alpha: Tensor | None, crop: Region | None = None) -> Encoding:
        """Encode an image that may have an `alpha` of shape `(1, height, width)`. By default, alpha is ignored."""
        return self.encode(image, crop)

    def decode_thumbnail(self, latents: Tensor, encoding: Any) -> Tensor | None:
        """Render the whole frame at the size of `utils.content`'s thumbnail, for the exposure and color rewards.

        Returns:
            Images of shape `(num_latents, 3, 128, 128)`, or `None` if the cost would grow with the image's size.
            Those rewards then receive the crop.
        """
        return None

    def get_content(self, encoding: Any, image: Tensor, alpha: Tensor | None) -> Content:
        """Return `find_content` of the encoded `image`. An autoencoder that has already computed it overrides this."""
        return find_content(image, alpha, encoding.condition.device)

    def check_adjustments(self, adjustments: Adjustments) -> None:
        """Raise `ValueError` if an adjustment that this autoencoder lacks differs from its default."""
        for field in fields(adjustments):
            if getattr(adjustments, field.name) != field.default and not self.supports_adjustments:
                raise ValueError(f"This model ({type(self).__name__}) has no `{field.name}` adjustment.")

    def apply_adjustments(self, encoding: Any, adjustments: Adjustments) -> Encoding:
        """Return an encoding that decodes with the user's adjustments, if `supports_adjustments`."""
        self.check_adjustments(adjustments)
        return encoding

    def extract_tone(self, latents: Tensor, encoding: Any) -> Tensor | None:
        """Return the tone curves and white balance in a form that can be averaged and applied to another image.

        Returns:
            Shape `(1, channels, grid_height, grid_width)`, or `None` if the latent cannot be transferred.
        """
        return None

    def apply_tone(self, tone: Tensor, encoding: Any) -> tuple[Tensor, Encoding]:
        """Return the latents and the encoding that render the encoded image with a result of `extract_tone`."""
        raise NotImplementedError
