"""DDIM as a policy: deterministic, except for Gaussian steps inside a window."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import DDIMScheduler, SchedulerMixin
from diffusers.utils import BaseOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

__all__ = ["SchedulerMixin", "WindowedDDIMScheduler"]  # diffusers looks for `SchedulerMixin` in this module.


@dataclass
class WindowedDDIMSchedulerOutput(BaseOutput):
    """The result of one step.

    Args:
        prev_sample: The next latent, which is the policy's action, of shape `(batch_size, channels, height, width)`.
        pred_original_sample: The network's estimate of the clean latent, of the same shape.
        mean: The mean μ of the step's Gaussian, of the same shape.
        log_prob: The action's log-density in float32, of shape `(batch_size,)`. `None` where σ = 0.
    """

    prev_sample: Tensor
    pred_original_sample: Tensor
    mean: Tensor
    log_prob: Tensor | None = None


def compute_log_prob(action: Tensor, mean: Tensor, sigma: float) -> Tensor:
    """Compute the policy's log N(action; mean, σ²) (Eqs. 1 and 3), averaged over latent elements as in DDPO.

    Args:
        action: Shape `(batch_size, ...)`. No gradient flows through it.
        mean: Same shape as `action`.
        sigma: The standard deviation, above 0.

    Returns:
        Log-probabilities of shape `(batch_size,)`.
    """
    squared_error = (action.detach() - mean).square().flatten(1).mean(1)
    return -squared_error / (2 * sigma**2) - math.log(sigma * math.sqrt(2 * math.pi))


class WindowedDDIMScheduler(DDIMScheduler):
    """A `DDIMScheduler`, with the same arguments, that adds noise only in a window of steps and gives log-probs.

    Steps are counted from pure noise: step 0 is `timesteps[0]`.

    Example:
        >>> import torch
        >>> from tsgrpo_diffusers import WindowedDDIMScheduler
        >>> scheduler = WindowedDDIMScheduler()
        >>> scheduler.set_timesteps(4)
        >>> scheduler.set_window(start=1, length=2)
        >>> sample = torch.randn(1, 3, 8, 8)
        >>> [scheduler.step(sample, timestep, sample).log_prob is not None for timestep in scheduler.timesteps]
        [False, True, True, False]
    """

    window = range(0)
    eta = 0.0

    def set_window(self, start: int, length: int, eta: float = 1.0) -> None:
        """Add noise at steps `start` to `start + length - 1` until the window is moved or cleared (Eqs. 7 and 8).

        Args:
            start: Index k of the window's first step.
            length: Number of steps L in the window.
            eta: η inside the window, from 0 to 1.

        Raises:
            ValueError: If an argument is out of range, or the window ends after the last step.
        """
        if start < 0 or length < 1:
            raise ValueError(f"Expected a window with `start` >= 0 and `length` >= 1, got {start} and {length}.")
        _validate_eta(eta)
        if self.num_inference_steps is not None:
            _validate_window(range(start, start + length), self.num_inference_steps)
        self.window, self.eta = range(start, start + length), eta

    def clear_window(self) -> None:
        """Return to deterministic DDIM."""
        self.window, self.eta = range(0), 0.0

    def set_timesteps(self, num_inference_steps: int, device: str | torch.device | None = None) -> None:
        """Choose the timesteps.

        Args:
            num_inference_steps: Number of sampling steps N.
            device: Device of `timesteps`. On the default, the CPU, reading one needs no synchronization.

        Raises:
            ValueError: If there are too few steps for the window.
        """
        if num_inference_steps < 1:
            raise ValueError(f"`num_inference_steps` must be at least 1, got {num_inference_steps}.")
        _validate_window(self.window, num_inference_steps)
        super().set_timesteps(num_inference_steps, device)

    def sigma(self, timestep: int | Tensor, eta: float = 0.0) -> float:
        """Compute σ = η · √((1 − ᾱ′) / (1 − ᾱ)) · √(1 − ᾱ / ᾱ′), where ᾱ′ belongs to the next step (Eqs. 2 and 8).

        Args:
            timestep: One of `timesteps`.
            eta: η outside the window. Inside it, the window's own η applies.

        Returns:
            The standard deviation of the step's noise.
        """
        _validate_eta(eta)
        alpha_prod_t, alpha_prod_t_prev = self._get_alpha_products(int(timestep))
        if int(timestep) in self.timesteps[self.window.start : self.window.stop].tolist():
            eta = self.eta
        if eta == 0:
            return 0.0
        return eta * math.sqrt((1 - alpha_prod_t_prev) / (1 - alpha_prod_t) * (1 - alpha_prod_t / alpha_prod_t_prev))

    def step(
        self,
        model_output: Tensor,
        timestep: int | Tensor,
        sample: Tensor,
        eta: float = 0.0,
        *,
        generator: torch.Generator | list[torch.Generator] | None = None,
        variance_noise: Tensor | None = None,
        prev_sample: Tensor | None = None,
        return_dict: bool = True,
    ) -> Any:
        """Take one step x′ = μ + σ·z (Eq. 1), or compute the log-probability of a stored action.

        The arithmetic is at least float32. A noisy action stays so, since rounding would change its log-probability.

        Args:
            model_output: The network's output, of shape `(batch_size, channels, height, width)`.
            timestep: One of `timesteps`.
            sample: The current latent, of the same shape.
            eta: η outside the window. Inside it, the window's own η applies.
            generator: Source of z.
            variance_noise: z itself, instead of `generator`.
            prev_sample: A stored action to score instead of sampling one.
            return_dict: Whether to return an output class instead of a tuple.

        Returns:
            A `WindowedDDIMSchedulerOutput`, or the tuple `(prev_sample, log_prob)`.

        Raises:
            ValueError: If `set_timesteps` has not been called.
        """
        alpha_prod_t, alpha_prod_t_prev = self._get_alpha_products(int(timestep))
        sigma = self.sigma(timestep, eta)
        dtype = torch.promote_types(sample.dtype, torch.float32)
        pred_original_sample, pred_epsilon = self._convert_output(
            model_output.to(dtype), sample.to(dtype), alpha_prod_t
        )
        direction = math.sqrt(max(1 - alpha_prod_t_prev - sigma**2, 0)) * pred_epsilon
        mean = math.sqrt(alpha_prod_t_prev) * pred_original_sample + direction

        if prev_sample is None and sigma == 0:
            prev_sample = mean.to(sample.dtype)
        elif prev_sample is None:
            if variance_noise is None:
                variance_noise = randn_tensor(mean.shape, generator=generator, device=mean.device, dtype=dtype)
            prev_sample = mean + sigma * variance_noise
        log_prob = compute_log_prob(prev_sample, mean, sigma) if sigma > 0 else None

        if not return_dict:
            return prev_sample, log_prob
        return WindowedDDIMSchedulerOutput(prev_sample, pred_original_sample, mean, log_prob)

    def _get_alpha_products(self, timestep: int) -> tuple[float, float]:
        """Return ᾱ at this step and at the next."""
        if self.num_inference_steps is None:
            raise ValueError("Call `set_timesteps` before `step`.")
        prev_timestep = timestep - self.config.num_train_timesteps // self.num_inference_steps
        alpha_prod_t_prev = self.alphas_cumprod[prev_timestep] if prev_timestep >= 0 else self.final_alpha_cumprod
        return float(self.alphas_cumprod[timestep]), float(alpha_prod_t_prev)

    def _convert_output(self, model_output: Tensor, sample: Tensor, alpha_prod_t: float) -> tuple[Tensor, Tensor]:
        """Return the clean latent x̂₀ and the noise ε, whichever the network predicts."""
        signal_scale, noise_scale = math.sqrt(alpha_prod_t), math.sqrt(1 - alpha_prod_t)
        match self.config.prediction_type:
            case "epsilon":
                original, epsilon = (sample - noise_scale * model_output) / signal_scale, model_output
            case "v_prediction":
                original = signal_scale * sample - noise_scale * model_output
                epsilon = signal_scale * model_output + noise_scale * sample
            case "sample":
                original, epsilon = model_output, (sample - signal_scale * model_output) / noise_scale
            case unknown:
                raise ValueError(f"`prediction_type` must be epsilon, v_prediction or sample, got {unknown!r}.")
        if self.config.thresholding:
            original = self._threshold_sample(original)
        elif self.config.clip_sample:
            original = original.clamp(-self.config.clip_sample_range, self.config.clip_sample_range)
        return original, epsilon


def _validate_eta(eta: float) -> None:
    if not 0 <= eta <= 1:
        raise ValueError(f"`eta` must be between 0 and 1, got {eta}.")


def _validate_window(window: range, num_inference_steps: int) -> None:
    if window.stop > num_inference_steps:
        raise ValueError(
            f"The window covers steps {window.start} to {window.stop - 1}, but `num_inference_steps` is only "
            f"{num_inference_steps}."
        )
