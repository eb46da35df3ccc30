"""The one denoising loop, shared by inference, GRPO's rollouts and the branching analysis."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import SchedulerMixin
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from ..models.scheduler import WindowedDDIMScheduler, WindowedDDIMSchedulerOutput
from ..utils.batches import repeat_rows

type Network = Callable[[Tensor, Tensor], Tensor]
"""The UNet, as a function of the concatenated condition and latent, and of the timestep."""
type StepCallback = Callable[[int, Tensor, Tensor], Tensor]
"""Receives a step's index, timestep and result, and returns the latents to continue from."""


@dataclass
class Trajectory:
    """The N steps from noise to the final latent.

    Args:
        timesteps: Shape `(N,)`.
        latents: N + 1 tensors of shape `(batch_size, channels, height, width)`. The rollouts of a group share one row
            until the window begins.
        steps: The scheduler's output at each step.
    """

    timesteps: Tensor
    latents: list[Tensor]
    steps: list[WindowedDDIMSchedulerOutput]

    @property
    def log_probs(self) -> list[Tensor | None]:
        """Each step's log-probabilities, of shape `(batch_size,)`, or `None` for a deterministic step."""
        return [getattr(step, "log_prob", None) for step in self.steps]


def sample_trajectory(
    network: Network,
    scheduler: SchedulerMixin,
    condition: Tensor,
    latents: Tensor,
    generators: Sequence[torch.Generator] = (),
    *,
    eta: float = 0.0,
    num_branches: int = 1,
    mirrored_noise: bool = False,
    requires_grad: bool = False,
    callback: StepCallback | None = None,
) -> Trajectory:
    """Run hybrid ODE-SDE sampling (Eqs. 1 and 8).

    At the first noisy step, each image branches into `num_branches` rollouts in consecutive rows. Everything before
    that, including the step's own network call, is computed once.

    Args:
        network: The denoising network.
        scheduler: A scheduler whose timesteps are set. Branching and log-probabilities need `WindowedDDIMScheduler`.
        condition: Shape `(batch_size, condition_channels, height, width)`.
        latents: The initial noise x_T, of shape `(batch_size, channels, height, width)`.
        generators: One per image, for the noisy steps.
        eta: DDIM's η outside the window.
        num_branches: Number of rollouts M of each image.
        mirrored_noise: Whether rollouts receive their noise in pairs ±z.
        requires_grad: Whether the noisy steps' log-probabilities can be differentiated.
        callback: Called after each step.

    Returns:
        All latents and scheduler outputs.
    """
    latents = latents * scheduler.init_noise_sigma
    trajectory = Trajectory(scheduler.timesteps, [latents], [])
    device_timesteps = scheduler.timesteps.to(latents.device)
    step_kwargs = _select_step_kwargs(scheduler, eta=eta, generator=next(iter(generators), None))
    for index, timestep in enumerate(scheduler.timesteps):
        is_stochastic = isinstance(scheduler, WindowedDDIMScheduler) and scheduler.sigma(timestep, eta) > 0
        with torch.set_grad_enabled(requires_grad and is_stochastic):
            model_input = scheduler.scale_model_input(latents, timestep)
            model_output = _call_network(network, condition, model_input, device_timesteps[index])
            if is_stochastic:
                noise = _sample_noise(latents, generators, num_branches, mirrored_noise)
                model_output, latents = repeat_rows(model_output, len(noise)), repeat_rows(latents, len(noise))
                step = scheduler.step(model_output, timestep, latents, eta, variance_noise=noise)
            else:
                step = scheduler.step(model_output, timestep, latents, **step_kwargs)
        latents = step.prev_sample.detach()
        if callback is not None:
            latents = callback(index, timestep, latents)
        trajectory.latents.append(latents)
        trajectory.steps.append(step)
    return trajectory


def recompute_step(
    network: Network, scheduler: WindowedDDIMScheduler, condition: Tensor, trajectory: Trajectory, index: int
) -> WindowedDDIMSchedulerOutput:
    """Score the stored action of step `index` under `network`, with the batch shape that the rollout had."""
    timestep, (latents, action) = trajectory.timesteps[index], trajectory.latents[index : index + 2]
    model_output = _call_network(network, condition, latents, timestep.to(latents.device, non_blocking=True))
    model_output, latents = repeat_rows(model_output, len(action)), repeat_rows(latents, len(action))
    return scheduler.step(model_output, timestep, latents, prev_sample=action)


def stack_log_probs(steps: Sequence[WindowedDDIMSchedulerOutput]) -> Tensor:
    """Return the log-probabilities of the noisy steps, of shape `(num_noisy_steps, num_rollouts)`."""
    return torch.stack([step.log_prob for step in steps if step.log_prob is not None])


def _select_step_kwargs(scheduler: SchedulerMixin, **kwargs: Any) -> dict[str, Any]:
    """Return the arguments that this scheduler's `step` accepts."""
    parameters = inspect.signature(scheduler.step).parameters
    return {name: value for name, value in kwargs.items() if name in parameters}


def _call_network(network: Network, condition: Tensor, latents: Tensor, timestep: Tensor) -> Tensor:
    inputs = torch.cat([repeat_rows(condition, len(latents)), latents], 1)
    return network(inputs.contiguous(memory_format=torch.channels_last), timestep)


def _sample_noise(latents: Tensor, generators: Sequence[torch.Generator], num_branches: int, mirrored: bool) -> Tensor:
    shape = ((num_branches + 1) // 2 if mirrored else num_branches, *latents.shape[1:])
    samples = [randn_tensor(shape, generator=generator, device=generator.device) for generator in generators]
    noise = torch.cat([torch.cat([sample, -sample])[:num_branches] for sample in samples])
    return noise.to(latents.device, non_blocking=latents.is_cuda)
