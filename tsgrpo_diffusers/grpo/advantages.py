"""From rewards to advantages."""

import math
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

STD_EPSILON = 1e-8
"""δ. It is tiny because a reward's standard deviation within a group can be as small as 1e-5."""


def normalize_rewards(rewards: Tensor, scale_rewards: str = "group") -> Tensor:
    """Compute A = (R − mean R) / (std R + δ), with the mean of each group (Eqs. 5 and 14).

    Args:
        rewards: Shape `(..., num_groups, num_generations)`.
        scale_rewards: "group" for each group's standard deviation, as in the paper; "batch" for that of all rollouts,
            as in TRL; or "none" for no division.

    Returns:
        Advantages of the same shape.
    """
    std, mean = torch.std_mean(rewards, dim=-1, keepdim=True)
    # δ is too small to keep rounding error from becoming a full-size advantage.
    is_constant = std <= 4 * torch.finfo(rewards.dtype).eps * mean.abs()
    if scale_rewards == "batch":
        std = rewards.std(dim=(-2, -1), keepdim=True)
    advantages = rewards - mean if scale_rewards == "none" else (rewards - mean) / (std + STD_EPSILON)
    return torch.where(is_constant, 0, advantages)


def compute_independent_advantages(rewards: Tensor, reward_weights: Tensor, scale_rewards: str = "group") -> Tensor:
    """Normalize each reward within its group, then compute the weighted sum (Eqs. 14 and 17).

    The sum is not normalized again, since that would cancel the temporal weight.

    Args:
        rewards: Shape `(num_rewards, num_groups, num_generations)`.
        reward_weights: Shape `(num_rewards,)`, including the temporal weight.
        scale_rewards: See `normalize_rewards`.

    Returns:
        Advantages of shape `(num_groups, num_generations)`.
    """
    return (reward_weights[:, None, None] * normalize_rewards(rewards, scale_rewards)).sum(0)


def compute_summed_advantages(rewards: Tensor, reward_weights: Tensor, scale_rewards: str = "group") -> Tensor:
    """Compute the weighted sum of the rewards, then normalize it, as standard GRPO does (Eqs. 13 and 5).

    The reward with the largest variance dominates the result.

    Args:
        rewards: Shape `(num_rewards, num_groups, num_generations)`.
        reward_weights: Shape `(num_rewards,)`.
        scale_rewards: See `normalize_rewards`.

    Returns:
        Advantages of shape `(num_groups, num_generations)`.
    """
    return normalize_rewards((reward_weights[:, None, None] * rewards).sum(0), scale_rewards)


@dataclass(frozen=True)
class TemporalWeight:
    """The importance of each sampling step to perceptual quality: one Gaussian peak above a minimum.

    Args:
        minimum: w_min.
        maximum: w_max.
        peak: The step index i_peak.
        width: The Gaussian's standard deviation s, in steps.
    """

    minimum: float
    maximum: float
    peak: float
    width: float

    def get_step_weight(self, step: float) -> float:
        """Return w(i) = w_min + (w_max − w_min) · exp(−(i − i_peak)² / 2s²) (Eq. 15)."""
        return self.minimum + (self.maximum - self.minimum) * math.exp(-(((step - self.peak) / self.width) ** 2) / 2)

    def get_window_weight(self, window: range) -> float:
        """Return w_P(k), the mean of w over the window's steps (Eq. 16)."""
        return fmean(self.get_step_weight(step) for step in window)
