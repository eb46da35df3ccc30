"""Enhancing consecutive video frames without flicker."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.autoencoder import Encoding
from ..pipelines.image_processor import preprocess_image
from ..pipelines.pipeline_lighten_diffusion import LightenDiffusionPipeline
from ..utils.pixels import to_float
from .options import EnhancementOptions

SIGNATURE_SIZE = 8
CUT_THRESHOLD = 0.2
"""A cut is a median change in log brightness above this, over the signature's cells, between consecutive frames."""
UPDATE_THRESHOLD = 0.04
"""The UNet runs again when the mean change in log brightness since its last run exceeds this."""
MIN_UPDATE_SECONDS = 0.25
SMOOTHING_SECONDS = 0.6
MAX_SMOOTHING_WEIGHT = 0.08
"""The largest share of a change of tone that one frame shows, which bounds flicker at low frame rates."""


class FrameEnhancer:
    """Smooths the tone over time, resets it at a cut, and runs the UNet only when the scene has changed.

    A model whose latent cannot be applied to another frame is sampled for each frame, from the same noise.

    Args:
        pipeline: The model.
        options: The user's choices.
    """

    def __init__(self, pipeline: LightenDiffusionPipeline, options: EnhancementOptions) -> None:
        self.pipeline, self.options = pipeline, options
        self._tone: Tensor | None = None
        self._target_tone = self._previous_signature = self._update_signature = torch.zeros(())
        self._previous_time = self._update_time = 0.0

    @torch.no_grad()
    def enhance_frame(self, pixels: np.ndarray, time: float) -> np.ndarray:
        """Return the enhanced version of an upright frame of shape `(height, width, 3)`, shown at `time` seconds."""
        pipeline, options = self.pipeline, self.options
        image = preprocess_image(pixels)
        encoding = pipeline.encode_image(image, options.adjustments)
        if options.tone is not None:
            latents, encoding = pipeline.autoencoder.apply_tone(options.tone.values, encoding)
        else:
            latents, encoding = self._get_smoothed_latents(encoding, _compute_signature(image.pixels), time)
        return pipeline.decode_latents(latents, encoding, image, "native", options.strength)

    def _get_smoothed_latents(self, encoding: Encoding, signature: Tensor, time: float) -> tuple[Tensor, Encoding]:
        autoencoder = self.pipeline.autoencoder
        is_cut = self._tone is None or (signature - self._previous_signature).abs().median() > CUT_THRESHOLD
        has_changed = (signature - self._update_signature).abs().mean() > UPDATE_THRESHOLD
        if is_cut or (has_changed and time - self._update_time >= MIN_UPDATE_SECONDS):
            generator = torch.Generator().manual_seed(self.options.seed)
            latents = self.pipeline.sample_latents(encoding, generator).latents[-1]
            if (tone := autoencoder.extract_tone(latents, encoding)) is None:
                return latents, encoding
            self._target_tone, self._update_signature, self._update_time = tone, signature, time

        weight = min(1 - math.exp(-abs(time - self._previous_time) / SMOOTHING_SECONDS), MAX_SMOOTHING_WEIGHT)
        self._tone = self._target_tone if is_cut or self._tone is None else self._tone.lerp(self._target_tone, weight)
        self._previous_signature, self._previous_time = signature, time
        return autoencoder.apply_tone(self._tone, encoding)


def _compute_signature(pixels: Tensor) -> Tensor:
    """Return the log brightness of each channel on a coarse grid."""
    stride = max(min(pixels.shape[1:]) // 128, 1)
    return (F.adaptive_avg_pool2d(to_float(pixels[:, ::stride, ::stride]), SIGNATURE_SIZE) + 0.01).log()
