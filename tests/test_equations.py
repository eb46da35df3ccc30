import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import Normal, kl_divergence

from tsgrpo_diffusers import GRPOLowLightConfig, WindowedDDIMScheduler
from tsgrpo_diffusers.grpo.advantages import (
    TemporalWeight,
    compute_independent_advantages,
    compute_summed_advantages,
    normalize_rewards,
)
from tsgrpo_diffusers.grpo.objective import compute_clip_fraction, compute_clipped_loss, compute_gaussian_kl
from tsgrpo_diffusers.grpo.window import SlidingWindow
from tsgrpo_diffusers.pipelines.denoising_loop import sample_trajectory, stack_log_probs

WEIGHTS = torch.tensor([1.0, 0.5, 2.0])


def sample_rewards(seed):
    return torch.randn(3, 2, 8, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("seed", range(5))
def test_advantages_are_weighted_z_scores(seed):
    rewards = sample_rewards(seed)
    independent = np.tensordot(WEIGHTS, stats.zscore(rewards.numpy(), axis=2, ddof=1), 1)
    summed = stats.zscore(np.tensordot(WEIGHTS, rewards, 1), axis=1, ddof=1)
    np.testing.assert_allclose(compute_independent_advantages(rewards, WEIGHTS), independent, atol=1e-5)
    np.testing.assert_allclose(compute_summed_advantages(rewards, WEIGHTS), summed, atol=1e-5)


@pytest.mark.parametrize(("scale", "shift"), [(100, 0), (1e-4, 0), (1, 70), (3, -5)])
def test_scaling_or_shifting_one_reward_changes_nothing(scale, shift):
    rewards = sample_rewards(0)
    changed = torch.stack([rewards[0], rewards[1] * scale + shift, rewards[2]])
    before, after = (compute_independent_advantages(r, WEIGHTS) for r in (rewards, changed))
    torch.testing.assert_close(after, before, atol=1e-3, rtol=0)


@pytest.mark.parametrize("value", [0.0, 0.1, -3.3, 71.7])
def test_a_constant_reward_gives_zero_even_with_rounding(value):
    rewards = torch.full((1, 7), value)
    assert not normalize_rewards(rewards).any()
    rewards[0, 0] = rewards[0, 0].nextafter(torch.tensor(100.0))
    assert normalize_rewards(rewards).abs().max() < 1e-30


def test_the_window_slides_and_wraps():
    window = SlidingWindow(size=3, span=7, stride=2, interval=2)
    steps = [list(window.get_steps(iteration)) for iteration in range(7)]
    assert steps == [[0, 1, 2], [0, 1, 2], [2, 3, 4], [2, 3, 4], [4, 5, 6], [4, 5, 6], [0, 1, 2]]


def test_no_window_reaches_the_last_two_steps():
    assert GRPOLowLightConfig(window_size=4).create_sliding_window(20).positions[-1] == range(14, 18)
    assert GRPOLowLightConfig(window_size=None).create_sliding_window(20).positions == [range(18)]


def test_the_temporal_weight_is_a_gaussian_averaged_over_the_window():
    gaussian = stats.norm(3, 2).pdf(np.arange(10)) / stats.norm(3, 2).pdf(3)
    assert TemporalWeight(0.5, 2, peak=3, width=2).get_window_weight(range(4, 7)) == pytest.approx(
        (0.5 + 1.5 * gaussian)[4:7].mean()
    )


def test_without_temporal_weighting_the_mean_weight_is_the_same():
    configs = GRPOLowLightConfig(), GRPOLowLightConfig(temporal_weighting=False)
    varying, constant = (
        [c.create_temporal_weight(10).get_window_weight(w) for w in c.create_sliding_window(10).positions]
        for c in configs
    )
    assert np.ptp(varying) > 0.1
    assert constant == pytest.approx([np.mean(varying)] * len(varying))


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [(1.0, 2, -2, -2), (1.5, 2, -2.4, 0), (0.5, 2, -1, -2), (1.5, -2, 3, 2), (0.5, -2, 1.6, 0)],
)
def test_clipping_stops_only_moves_that_have_gone_far_enough(ratio, advantage, loss, slope):
    ratio, advantage = torch.tensor([ratio], requires_grad=True), torch.tensor([float(advantage)])
    result = compute_clipped_loss(ratio, advantage, 0.2, 0.2)
    result.backward()
    assert (result.item(), ratio.grad.item()) == pytest.approx((loss, slope))
    assert compute_clip_fraction(ratio, advantage, 0.2, 0.2) == (slope == 0)


def test_kl_agrees_with_torch():
    a, b, _ = sample_rewards(0)
    torch.testing.assert_close(compute_gaussian_kl(a, b, 0.3), kl_divergence(Normal(a, 0.3), Normal(b, 0.3)).mean())


def test_the_mean_policy_gradient_points_along_the_exact_gradient():
    scheduler = WindowedDDIMScheduler(prediction_type="v_prediction", clip_sample=False)
    scheduler.set_timesteps(6)
    scheduler.set_window(1, 2)
    generator = torch.Generator().manual_seed(0)
    bias, target, start = torch.randn(3, 1, 6, 1, 1, generator=generator)
    bias.requires_grad_()

    def network(inputs, timestep):
        return bias + 0.3 * inputs[:, 1:].tanh()

    def reward(latents):
        return -(latents - 3 * target).square().sum((1, 2, 3))

    trajectory = sample_trajectory(
        network, scheduler, torch.zeros(1, 1, 1, 1), start, [generator], num_branches=20000, requires_grad=True
    )
    log_probs = stack_log_probs(trajectory.steps)
    loss = compute_clipped_loss(
        (log_probs - log_probs.detach()).exp(), normalize_rewards(reward(trajectory.latents[-1])), 1e-4, 1e-4
    )
    (estimate,) = torch.autograd.grad(-loss, bias)

    # By reparameterisation, with the parameters acting in the window only.
    latents = start.expand(20000, -1, -1, -1)
    for index, timestep in enumerate(scheduler.timesteps):
        output = (bias if index in (1, 2) else bias.detach()) + 0.3 * latents.tanh()
        latents = scheduler.step(output, timestep, latents, generator=generator).prev_sample
    (exact,) = torch.autograd.grad(reward(latents).mean(), bias)
    assert torch.cosine_similarity(estimate.flatten(), exact.flatten(), 0) > 0.99


@pytest.mark.parametrize("scale_rewards", ["batch", "none"])
def test_other_reward_scales_center_each_group_and_divide_as_trl_does(scale_rewards):
    rewards = sample_rewards(0).numpy()
    divisor = rewards.std(axis=(1, 2), ddof=1, keepdims=True) if scale_rewards == "batch" else 1
    expected = (rewards - rewards.mean(2, keepdims=True)) / divisor
    np.testing.assert_allclose(normalize_rewards(torch.tensor(rewards), scale_rewards), expected, atol=1e-5)


def test_epsilon_high_moves_only_the_upper_clip():
    ratio, advantages = torch.tensor([1.5, 0.5]), torch.tensor([1.0, -1.0])
    assert compute_clipped_loss(ratio, advantages, 0.1, 0.3).item() == pytest.approx(-(1.3 - 0.9) / 2)
    assert compute_clip_fraction(ratio, advantages, 0.1, 0.6) == 0.5
