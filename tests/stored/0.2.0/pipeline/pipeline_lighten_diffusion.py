"""Lets `DiffusionPipeline.from_pretrained` find this class in the installed package."""

from tsgrpo_diffusers import LightenDiffusionPipeline

__all__ = ["LightenDiffusionPipeline"]
