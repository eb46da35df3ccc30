import pytest
import torch
from diffusers import DDIMScheduler
from torch.distributions import Normal

from tsgrpo_diffusers import WindowedDDIMScheduler

CONFIGS = [
    {},
    {"clip_sample": False},
    {"prediction_type": "sample", "steps_offset": 1, "set_alpha_to_one": False},
    {"prediction_type": "v_prediction", "beta_schedule": "squaredcos_cap_v2", "timestep_spacing": "trailing"},
    {"thresholding": True, "timestep_spacing": "linspace"},
]


def create_schedulers(config, steps=10):
    pair = WindowedDDIMScheduler(**config), DDIMScheduler(**config)
    for scheduler in pair:
        scheduler.set_timesteps(steps)
    return pair


def sample_tensors(count):
    return torch.randn(count, 3, 2, 4, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("steps", [7, 20])
def test_without_a_window_it_is_ddim(config, steps):
    windowed, stock = create_schedulers(config, steps)
    output, sample = sample_tensors(2)
    for timestep in stock.timesteps:
        step = windowed.step(output, timestep, sample)
        torch.testing.assert_close(
            step.prev_sample, stock.step(output, timestep, sample).prev_sample, atol=5e-5, rtol=1e-4
        )
        assert step.log_prob is None


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("eta", [0.3, 1.0])
def test_exactly_the_window_is_stochastic_ddim_with_gaussian_log_probs(config, eta):
    windowed, stock = create_schedulers(config)
    windowed.set_window(2, 3, eta)
    output, sample, noise = sample_tensors(3)
    for index, timestep in enumerate(stock.timesteps):
        inside = index in (2, 3, 4)
        mean, one_sigma, action = (
            stock.step(output, timestep, sample, eta=eta * inside, variance_noise=z).prev_sample
            for z in (0 * noise, 0 * noise + 1, noise)
        )
        step = windowed.step(output, timestep, sample, variance_noise=noise)
        torch.testing.assert_close(step.prev_sample, action, atol=5e-5, rtol=1e-4)
        if inside:
            expected = Normal(mean, one_sigma - mean).log_prob(action).mean((1, 2, 3))
            torch.testing.assert_close(step.log_prob, expected, atol=1e-4, rtol=1e-4)
        else:
            assert step.log_prob is None


def test_a_stored_action_is_rescored_and_has_the_gaussians_gradient():
    scheduler, _ = create_schedulers({"clip_sample": False})
    scheduler.set_window(0, 4)
    output, sample = sample_tensors(2)
    timestep = scheduler.timesteps[3]
    output.requires_grad_()
    sampled = scheduler.step(output, timestep, sample, generator=torch.Generator().manual_seed(1))
    recomputed = scheduler.step(output, timestep, sample, prev_sample=sampled.prev_sample)
    assert torch.equal(recomputed.log_prob, sampled.log_prob)
    expected = Normal(recomputed.mean, scheduler.sigma(timestep)).log_prob(sampled.prev_sample.detach()).mean((1, 2, 3))
    gradients = [torch.autograd.grad(value.sum(), output)[0] for value in (sampled.log_prob, expected)]
    torch.testing.assert_close(*gradients)
    assert gradients[0].any()


def test_half_precision_still_gives_float32_log_probs_that_can_be_reproduced():
    scheduler, _ = create_schedulers({})
    scheduler.set_window(0, 1)
    output, sample = sample_tensors(2).bfloat16()
    sampled = scheduler.step(output, scheduler.timesteps[0], sample)
    recomputed = scheduler.step(output, scheduler.timesteps[0], sample, prev_sample=sampled.prev_sample)
    assert sampled.log_prob.dtype == torch.float32
    assert torch.equal(sampled.log_prob, recomputed.log_prob)


def test_the_last_step_has_no_density_and_ends_at_the_clean_latent():
    scheduler, _ = create_schedulers({"clip_sample": False}, 20)
    scheduler.set_window(18, 2)
    output, sample = sample_tensors(2)
    step = scheduler.step(output, 0, sample)
    assert scheduler.sigma(50) == pytest.approx(0.01, abs=1e-4)
    assert step.log_prob is None
    assert torch.equal(step.prev_sample, step.pred_original_sample)


@pytest.mark.parametrize("window", [(-1, 2, 1), (0, 0, 1), (8, 3, 1), (0, 2, 1.5)])
def test_bad_windows_are_refused(window):
    with pytest.raises(ValueError, match=r"window|eta"):
        create_schedulers({})[0].set_window(*window)


def test_a_window_that_no_longer_fits_is_refused():
    scheduler, _ = create_schedulers({})
    scheduler.set_window(6, 2)
    with pytest.raises(ValueError, match="only 5"):
        scheduler.set_timesteps(5)


def test_eta_applies_outside_the_window_as_in_stock_ddim():
    windowed, stock = create_schedulers({})
    output, sample, noise = sample_tensors(3)
    for timestep in stock.timesteps:
        actual, expected = (s.step(output, timestep, sample, eta=0.7, variance_noise=noise) for s in (windowed, stock))
        torch.testing.assert_close(actual.prev_sample, expected.prev_sample, atol=5e-5, rtol=1e-4)
