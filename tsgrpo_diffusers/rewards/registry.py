"""Rewards by name."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import nn

from ..metrics.lpips import LPIPS
from ..metrics.registry import UnknownMetricError, get_metric_name, load_metric, load_weights
from ..models.autoencoder import Autoencoder
from .color import ColorReward
from .exposure import ExposureReward
from .fidelity import FidelityReward
from .perceptual import GroundTruthReward, PerceptualReward
from .protocol import Reward, RewardFunc

type RewardSpec = str | RewardFunc

DEFAULT_REWARD_WEIGHTS = {"clipiqa": 0.3, "fidelity": 0.15, "exposure": 1.0, "color": 0.1}
"""The default rewards. These weights apply to the built-in rewards only, and any other has a weight of 1."""


@dataclass(frozen=True)
class RewardOptions:
    """The settings of the built-in rewards."""

    exposure: ExposureReward = field(default_factory=ExposureReward)
    fidelity_resolution: int | None = None


def load_rewards(
    specs: Sequence[RewardSpec], autoencoder: Autoencoder, options: RewardOptions | None = None
) -> list[Reward]:
    """Load rewards onto the autoencoder's device. A `torch.nn.Module` is also frozen and put in evaluation mode.

    Args:
        specs: For each reward: a callable; "fidelity", "exposure" or "color"; "module:function"; or a metric's name.
        autoencoder: Provides the color reward's reflectance.
        options: Settings of the built-in rewards.

    Returns:
        The rewards, with distinct names.

    Raises:
        OSError: If a reward's weights cannot be loaded.
        TypeError: If a spec is neither a name nor a callable.
        ValueError: If a name is unknown, or cannot be imported.
    """
    rewards = []
    for name, spec in zip(name_rewards(specs), specs, strict=True):
        function = _load_reward_function(spec, autoencoder, options or RewardOptions())
        if isinstance(function, nn.Module):
            function.to(autoencoder.device).eval().requires_grad_(False)
        rewards.append(Reward(name, function, DEFAULT_REWARD_WEIGHTS.get(spec, 1.0) if isinstance(spec, str) else 1.0))
    return rewards


def name_rewards(specs: Sequence[RewardSpec]) -> list[str]:
    """Return distinct names for logs, which hold no module and no path."""
    names: list[str] = []
    for index, spec in enumerate(specs):
        if isinstance(spec, str):
            name = get_metric_name(spec).rpartition(":")[2]
        else:
            name = getattr(spec, "__name__", type(spec).__name__)
        names.append(f"{name}_{index}" if name in names else name)
    return names


def is_metric_spec(spec: RewardSpec) -> bool:
    """Return whether `spec` is for `load_metric`, and not a callable, an import path or a built-in reward."""
    return isinstance(spec, str) and spec not in ("exposure", "color", "fidelity") and ":" not in get_metric_name(spec)


def _load_reward_function(spec: RewardSpec, autoencoder: Autoencoder, options: RewardOptions) -> RewardFunc:
    if callable(spec):
        return spec
    if not isinstance(spec, str):
        raise TypeError(f"A reward must be a name or a callable, got {type(spec).__name__}.")
    if is_metric_spec(spec):
        try:
            metric = load_metric(spec, autoencoder.device)
        except UnknownMetricError as error:
            raise ValueError(
                f"{error} Other rewards are clipiqa, fidelity, exposure, color and module:function."
            ) from error
        return GroundTruthReward(metric) if metric.needs_reference else PerceptualReward(metric)
    if spec == "exposure":
        return options.exposure
    if spec == "color":
        return ColorReward(autoencoder.reflectance)
    if spec == "fidelity":
        with load_weights("fidelity (LPIPS)"):
            return FidelityReward(LPIPS().to(autoencoder.device), options.fidelity_resolution)
    module_name, _, function_name = spec.partition(":")
    try:
        return getattr(importlib.import_module(module_name), function_name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"The reward {spec} could not be imported: {error}.") from error
