"""The loss that GRPO minimizes."""

import torch
from torch import Tensor


def compute_clipped_loss(ratio: Tensor, advantages: Tensor, epsilon_low: float, epsilon_high: float) -> Tensor:
    """Compute −mean(min(ρ·A, clip(ρ, 1 − ε_low, 1 + ε_high)·A)) (Eq. 18).

    Args:
        ratio: ρ = π_θ / π_old, of shape `(num_window_steps, num_rollouts)`.
        advantages: Shape `(num_rollouts,)`.
        epsilon_low: The clip range below 1.
        epsilon_high: The clip range above 1.

    Returns:
        The scalar loss.
    """
    clipped_ratio = ratio.clamp(1 - epsilon_low, 1 + epsilon_high)
    return -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()


def compute_clip_fraction(ratio: Tensor, advantages: Tensor, epsilon_low: float, epsilon_high: float) -> Tensor:
    """Return the share of actions whose gradient `compute_clipped_loss`, with the same arguments, sets to zero."""
    is_clipped = ((ratio - 1 > epsilon_high) & (advantages > 0)) | ((1 - ratio > epsilon_low) & (advantages < 0))
    return is_clipped.float().mean()


def compute_gaussian_kl(mean: Tensor, reference_mean: Tensor, sigma: float) -> Tensor:
    """Compute standard GRPO's KL term for one step, mean((μ − μ_ref)²) / 2σ² (Eq. 6).

    Args:
        mean: The policy's μ, of shape `(num_rollouts, channels, height, width)`.
        reference_mean: The frozen model's μ, of the same shape.
        sigma: The standard deviation that both share.

    Returns:
        The scalar divergence per latent element.
    """
    return (mean - reference_mean).square().mean() / (2 * sigma**2)
