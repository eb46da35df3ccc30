"""Lets `DiffusionPipeline.from_pretrained` find this class in the installed package."""

from tsgrpo_diffusers.models.scheduler import WindowedDDIMScheduler

__all__ = ["WindowedDDIMScheduler"]
