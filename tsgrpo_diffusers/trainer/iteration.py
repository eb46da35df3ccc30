"""One GRPO iteration, from top to bottom: sample rollouts, score them, compute advantages, update the policy."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor

from ..data.examples import Example
from ..grpo.advantages import compute_independent_advantages, compute_summed_advantages
from ..grpo.objective import compute_clip_fraction, compute_clipped_loss, compute_gaussian_kl
from ..grpo.rollouts import Groups, Rollouts, create_scheduler
from ..models.scheduler import WindowedDDIMSchedulerOutput
from ..pipelines.denoising_loop import Network, recompute_step, sample_trajectory, stack_log_probs
from ..rewards.protocol import Reward, check_finite_scores
from .grpo_config import GRPOLowLightConfig
from .policy import Policy


class GRPOIteration:
    """The paper's algorithm. Standard GRPO and each ablation are settings of it.

    Args:
        policy: The model to tune.
        rewards: The rewards.
        optimizer: The optimizer of the policy's parameters.
        args: The settings.

    Raises:
        ValueError: If `reward_weights` or `temporal_rewards` does not match the rewards.
    """

    def __init__(
        self, policy: Policy, rewards: list[Reward], optimizer: AcceleratedOptimizer, args: GRPOLowLightConfig
    ) -> None:
        self.policy, self.rewards, self.optimizer, self.args = policy, rewards, optimizer, args
        self.accelerator = policy.accelerator
        self.scheduler = create_scheduler(policy.pipeline, args.num_inference_steps)
        self.deterministic_scheduler = create_scheduler(policy.pipeline, args.num_inference_steps)
        self.sliding_window = args.create_sliding_window(self.scheduler.num_inference_steps)
        self.temporal_weight = args.create_temporal_weight(self.scheduler.num_inference_steps)
        self._metrics: dict[str, list[Tensor]] = defaultdict(list)

        names = [reward.name for reward in rewards]
        self.reward_weights = args.reward_weights or [reward.default_weight for reward in rewards]
        if len(self.reward_weights) != len(rewards):
            raise ValueError(f"Expected {len(rewards)} `reward_weights` for {names}, got {len(self.reward_weights)}.")
        default_temporal_rewards = [reward.name for reward in rewards if reward.uses_temporal_weight]
        self.temporal_rewards = default_temporal_rewards if args.temporal_rewards is None else args.temporal_rewards
        if unknown_names := set(self.temporal_rewards) - set(names):
            raise ValueError(f"`temporal_rewards` names {sorted(unknown_names)}, but the rewards are {names}.")

    def run(
        self,
        step: int,
        batches: list[list[Example]],
        allow_interruption: Callable[[], AbstractContextManager] = nullcontext,
    ) -> dict[str, float]:
        """Run one iteration.

        Args:
            step: The iteration's index, which determines the window.
            batches: This process's `gradient_accumulation_steps` batches of dark images.
            allow_interruption: A context for the part that changes no weights.

        Returns:
            The metrics to log.

        Raises:
            ValueError: If a reward or the gradient is not finite. The weights are then unchanged.
        """
        window = self.sliding_window.get_steps(step)
        self.scheduler.set_window(window.start, len(window), self.args.eta)
        self.optimizer.zero_grad()
        self._metrics.clear()

        experience = []
        with allow_interruption():
            for examples in batches:
                rollouts = self.sample_rollouts(examples)
                advantages = self.compute_advantages(rollouts.rewards, window)
                # The policy has not changed yet, so the rollout's own graph serves the first update.
                self.accumulate_gradients(rollouts, advantages, [rollouts.trajectory.steps[index] for index in window])
                experience.append((rollouts, advantages))
        rewards = self.gather_rewards([rollouts.rewards for rollouts, _ in experience])
        self.update_policy()

        for _ in range(self.args.num_iterations - 1):
            for rollouts, advantages in experience:
                self.accumulate_gradients(rollouts, advantages, self.recompute_window(self.policy, rollouts))
            self.update_policy()
        return self.collect_metrics(rewards, window)

    def sample_rollouts(self, examples: list[Example]) -> Rollouts:
        """Sample M rollouts of each image from one x_T, and score them against the frozen model's result from it."""
        args = self.args
        groups = Groups.from_examples(self.policy.pipeline, examples, args.resolution)
        with self.policy.use_reference() as reference_network:
            reference_latents = groups.sample_final_latents(reference_network, self.deterministic_scheduler)
        trajectory = sample_trajectory(
            self.policy,
            self.scheduler,
            groups.condition,
            groups.initial_latents,
            groups.generators,
            num_branches=args.num_generations,
            mirrored_noise=args.mirrored_noise,
            requires_grad=True,
        )
        rewards = groups.compute_rewards(
            self.rewards, trajectory.latents[-1], reference_latents, args.reward_batch_size
        )
        return Rollouts(groups.condition, trajectory, rewards)

    def compute_advantages(self, rewards: Tensor, window: range) -> Tensor:
        """Return one advantage per rollout, with the perceptual rewards scaled by the window's weight (Eq. 17)."""
        window_weight = self.temporal_weight.get_window_weight(window)
        weights = [
            weight * window_weight if reward.name in self.temporal_rewards else weight
            for reward, weight in zip(self.rewards, self.reward_weights, strict=True)
        ]
        reward_weights = torch.tensor(weights).to(rewards.device, non_blocking=rewards.is_cuda)
        is_independent = self.args.multi_objective_aggregation == "normalize_then_sum"
        aggregate = compute_independent_advantages if is_independent else compute_summed_advantages
        return aggregate(rewards, reward_weights, self.args.scale_rewards).flatten()

    def accumulate_gradients(
        self, rollouts: Rollouts, advantages: Tensor, steps: list[WindowedDDIMSchedulerOutput]
    ) -> None:
        """Add the gradient of one batch's loss (Eq. 18). `steps` are the window's steps under the current policy."""
        args = self.args
        old_log_probs = stack_log_probs(rollouts.trajectory.steps).detach()
        ratio = (stack_log_probs(steps) - old_log_probs).exp()
        clip_range = args.epsilon, args.epsilon_high or args.epsilon
        loss = compute_clipped_loss(ratio, advantages, *clip_range)
        if args.beta:
            loss = loss + args.beta * self.compute_kl(rollouts, steps)
        self.accelerator.backward(loss / args.gradient_accumulation_steps)
        self._record(loss=loss, ratio=ratio.mean(), clip_fraction=compute_clip_fraction(ratio, advantages, *clip_range))

    def update_policy(self) -> None:
        """Average and clip the gradients, and take one optimizer step."""
        self.policy.average_gradients()
        grad_norm = self.accelerator.clip_grad_norm_(self.policy.parameters, self.args.max_grad_norm)
        # With fp16 the scaler expects overflows, and skips those updates itself.
        if self.accelerator.scaler is None and not grad_norm.isfinite():
            raise ValueError("The gradient is not finite, so the weights were not updated. Lower `learning_rate`.")
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._record(grad_norm=grad_norm)

    def recompute_window(self, network: Network, rollouts: Rollouts) -> list[WindowedDDIMSchedulerOutput]:
        """Score the window's stored actions under `network`."""
        condition, trajectory = rollouts.condition, rollouts.trajectory
        return [
            recompute_step(network, self.scheduler, condition, trajectory, index) for index in self.scheduler.window
        ]

    def compute_kl(self, rollouts: Rollouts, steps: list[WindowedDDIMSchedulerOutput]) -> Tensor:
        """Return the mean KL divergence from the frozen model over the window (Eq. 6)."""
        with self.policy.use_reference() as reference_network:
            reference_steps = self.recompute_window(reference_network, rollouts)
        divergences = []
        for index, step, reference_step in zip(self.scheduler.window, steps, reference_steps, strict=True):
            sigma = self.scheduler.sigma(self.scheduler.timesteps[index])
            divergences.append(compute_gaussian_kl(step.mean, reference_step.mean, sigma))
        kl = torch.stack(divergences).mean()
        self._record(kl=kl)
        return kl

    def gather_rewards(self, batch_rewards: list[Tensor]) -> Tensor:
        """Collect the rewards of all processes, so that all of them stop on a bad one."""
        rewards_by_group = torch.cat(batch_rewards, 1).transpose(0, 1).contiguous()
        rewards = self.accelerator.gather(rewards_by_group).transpose(0, 1).cpu()
        check_finite_scores(self.rewards, rewards)
        return rewards

    def collect_metrics(self, rewards: Tensor, window: range) -> dict[str, float]:
        """Return this iteration's logs, averaged over processes."""
        metrics: dict[str, float] = {}
        for reward, scores in zip(self.rewards, rewards, strict=True):
            metrics[f"rewards/{reward.name}/mean"] = scores.mean().item()
            metrics[f"rewards/{reward.name}/std"] = scores.std(1).mean().item()
        metrics |= {"window_start": window.start, "window_weight": self.temporal_weight.get_window_weight(window)}
        local_means = torch.stack([torch.stack(values).mean() for values in self._metrics.values()])
        return metrics | dict(zip(self._metrics, self.accelerator.reduce(local_means, "mean").tolist(), strict=True))

    def _record(self, **metrics: Tensor) -> None:
        for name, value in metrics.items():
            self._metrics[name].append(value.detach())
