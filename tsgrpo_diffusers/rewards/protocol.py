"""Calling a reward with the arguments that it declares, and validating its result."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

type RewardFunc = Callable[..., Any]


class Reward:
    """A reward function with its name and its requirements.

    Args:
        name: The name in logs and errors.
        function: The callable. See the package's docstring for its arguments.
        default_weight: Its weight if `reward_weights` is not set.
    """

    def __init__(self, name: str, function: RewardFunc, default_weight: float = 1.0) -> None:
        self.name, self.function, self.default_weight = name, function, default_weight
        self.is_custom = not type(function).__module__.startswith(__package__)
        self.uses_whole_frame = getattr(function, "uses_whole_frame", False)
        self.uses_temporal_weight = getattr(function, "uses_temporal_weight", False)
        signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
        parameters = list(signature.parameters.values())[1:]
        self._accepts_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._keywords = {parameter.name for parameter in named}
        self._required_keywords = {parameter.name for parameter in named if parameter.default is parameter.empty}
        self.needs_ground_truth = "ground_truth" in self._keywords

    def accepts_keyword(self, name: str) -> bool:
        """Return whether the function would receive the argument `name`."""
        return self._accepts_any_keyword or name in self._keywords

    def compute_scores(self, images: Tensor, /, **available_kwargs: Any) -> Tensor:
        """Call the function.

        Args:
            images: Shape `(batch_size, 3, height, width)`, in [0, 1].
            **available_kwargs: Every argument that a reward could ask for.

        Returns:
            Float32 scores of shape `(batch_size,)`.

        Raises:
            ValueError: If the function requires an argument that is not available, or returns anything else.
        """
        if missing_names := self._required_keywords - available_kwargs.keys():
            raise ValueError(
                f"The reward {self.name} requires {sorted(missing_names)}, but only {sorted(available_kwargs)} exist."
            )
        kwargs = {name: value for name, value in available_kwargs.items() if self.accepts_keyword(name)}
        result = self.function(images, **kwargs)
        try:
            scores = torch.as_tensor(result, dtype=torch.float32, device=images.device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"The reward {self.name} must return one number per image, got {result!r:.60}.") from error
        if scores.shape != (len(images),):
            raise ValueError(
                f"The reward {self.name} returned the shape {tuple(scores.shape)}, expected ({len(images)},)."
            )
        return scores


def check_finite_scores(rewards: list[Reward], scores: Tensor) -> None:
    """Raise `ValueError` if a reward's row of `scores`, of shape `(num_rewards, ...)`, holds NaN or infinity."""
    for reward, is_finite in zip(rewards, scores.isfinite().flatten(1).all(1).tolist(), strict=True):
        if not is_finite:
            raise ValueError(f"The reward {reward.name} returned NaN or infinity.")
