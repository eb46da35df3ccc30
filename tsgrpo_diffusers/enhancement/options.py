"""The user's choices for a batch of files."""

from dataclasses import dataclass, field

from ..pipelines.pipeline_lighten_diffusion import Tone
from ..utils.adjustments import Adjustments


@dataclass(frozen=True)
class EnhancementOptions:
    """How each image or frame is enhanced.

    Args:
        strength: From 0, the input, to 1, the model's result.
        seed: Determines the initial noise.
        adjustments: Changes on top of the model's result.
        tone: A result of `compute_tone`, to apply instead of each image's own.
    """

    strength: float = 1.0
    seed: int = 0
    adjustments: Adjustments = field(default_factory=Adjustments)
    tone: Tone | None = None
