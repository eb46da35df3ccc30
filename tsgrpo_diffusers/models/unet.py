"""The policy network."""

from diffusers import ModelMixin, UNet2DModel
from diffusers.loaders import PeftAdapterMixin

__all__ = ["LightenUNet2DModel", "ModelMixin"]  # diffusers looks for `ModelMixin` in a component's module.


class LightenUNet2DModel(UNet2DModel, PeftAdapterMixin):
    """diffusers' `UNet2DModel`, with support for PEFT adapters.

    Its input is the condition and the latent, concatenated along channels in that order.
    """
