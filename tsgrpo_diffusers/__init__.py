"""Brighten dark photos with a diffusion model, and tune that model with GRPO."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from .evaluation.branching import analyze
    from .evaluation.evaluator import evaluate
    from .models.scheduler import WindowedDDIMScheduler
    from .pipelines.pipeline_lighten_diffusion import LightenDiffusionPipeline
    from .trainer.grpo_config import GRPOLowLightConfig
    from .trainer.grpo_trainer import GRPOLowLightTrainer

__all__ = [
    "GRPOLowLightConfig",
    "GRPOLowLightTrainer",
    "LightenDiffusionPipeline",
    "WindowedDDIMScheduler",
    "analyze",
    "evaluate",
]

# The exports are imported on first use: torch and diffusers take seconds, which `tsgrpo --help` should not.
_EXPORT_MODULES = {
    "GRPOLowLightConfig": ".trainer.grpo_config",
    "GRPOLowLightTrainer": ".trainer.grpo_trainer",
    "LightenDiffusionPipeline": ".pipelines.pipeline_lighten_diffusion",
    "WindowedDDIMScheduler": ".models.scheduler",
    "analyze": ".evaluation.branching",
    "evaluate": ".evaluation.evaluator",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_EXPORT_MODULES[name], __name__), name)
