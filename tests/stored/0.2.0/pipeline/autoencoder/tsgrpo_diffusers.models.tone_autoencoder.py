"""Lets `DiffusionPipeline.from_pretrained` find this class in the installed package."""

from tsgrpo_diffusers.models.tone_autoencoder import ToneAutoencoder

__all__ = ["ToneAutoencoder"]
