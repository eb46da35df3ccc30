"""Digests that identify a model. They are stored in adapters and checkpoints, so their definitions cannot change."""

import hashlib
import json
from typing import Any

from torch import Tensor

_SCHEDULER_KEYS = (
    *("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas", "rescale_betas_zero_snr"),
    *("prediction_type", "timestep_spacing", "steps_offset", "set_alpha_to_one"),
    *("clip_sample", "clip_sample_range", "thresholding", "dynamic_thresholding_ratio", "sample_max_value"),
)


def compute_fingerprint(state_dict: dict[str, Tensor]) -> str:
    """Return a digest of a network's weights."""
    digest = hashlib.sha256()
    for _, tensor in sorted(state_dict.items()):
        digest.update(tensor.detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def compute_frozen_fingerprint(pipeline: Any) -> str:
    """Return a digest of what GRPO does not tune: the autoencoder, the noise schedule and the pipeline's settings."""
    description = [
        compute_fingerprint(pipeline.autoencoder.state_dict()),
        [pipeline.scheduler.config.get(key) for key in _SCHEDULER_KEYS],
        pipeline.config.default_num_inference_steps,
        pipeline.config.center_noise,
    ]
    return hashlib.sha256(json.dumps(description, default=list).encode()).hexdigest()[:16]
