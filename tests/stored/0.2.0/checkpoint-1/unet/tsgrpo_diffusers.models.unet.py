"""Lets `DiffusionPipeline.from_pretrained` find this class in the installed package."""

from tsgrpo_diffusers.models.unet import LightenUNet2DModel

__all__ = ["LightenUNet2DModel"]
