import pytest
import torch

from tsgrpo_diffusers.pipelines.denoising_loop import recompute_step, sample_trajectory, stack_log_probs


@pytest.fixture
def inputs(compact):
    compact.scheduler.set_timesteps(10)
    compact.scheduler.set_window(3, 2)
    generator = torch.Generator().manual_seed(0)
    return torch.randn(2, 39, 8, 8, generator=generator) / 2, torch.randn(2, 13, 8, 8, generator=generator)


def create_generators():
    return [torch.Generator().manual_seed(seed) for seed in (1, 2)]


def test_rollouts_that_share_their_prefix_equal_rollouts_that_do_not(compact, inputs):
    condition, noise = inputs
    shared = sample_trajectory(
        compact.call_unet, compact.scheduler, condition, noise, create_generators(), num_branches=3
    )
    assert [len(latents) for latents in shared.latents] == [2] * 4 + [6] * 7
    for image_index, generator in enumerate(create_generators()):
        draws = {index: torch.randn(3, 13, 8, 8, generator=generator) for index in (3, 4)}
        for branch in range(3):
            latents, row = noise[image_index, None], 3 * image_index + branch
            for index, timestep in enumerate(compact.scheduler.timesteps):
                output = compact.unet(torch.cat([condition[image_index, None], latents], 1), timestep).sample
                z = draws[index][branch, None] if index in draws else None
                step = compact.scheduler.step(output, timestep, latents, variance_noise=z)
                latents = step.prev_sample
                if index in draws:
                    torch.testing.assert_close(step.log_prob[0], shared.log_probs[index][row])
            torch.testing.assert_close(latents[0], shared.latents[-1][row], atol=1e-4, rtol=0)


def test_mirrored_rollouts_take_opposite_noise(compact, inputs):
    step = sample_trajectory(
        compact.call_unet, compact.scheduler, *inputs, create_generators(), num_branches=4, mirrored_noise=True
    ).steps[3]
    noise = (step.prev_sample - step.mean).unflatten(0, (2, 2, 2))
    torch.testing.assert_close(noise[:, 0], -noise[:, 1])
    assert not torch.allclose(noise[:, :, 0], noise[:, :, 1])


def test_rescoring_gives_the_rollouts_own_log_probs_and_gradient(compact, inputs):
    trajectory = sample_trajectory(
        compact.call_unet, compact.scheduler, *inputs, create_generators(), num_branches=3, requires_grad=True
    )
    recomputed = [
        recompute_step(compact.call_unet, compact.scheduler, inputs[0], trajectory, index) for index in (3, 4)
    ]
    log_probs = stack_log_probs(trajectory.steps), stack_log_probs(recomputed)
    assert torch.equal(*log_probs)
    torch.testing.assert_close(*(torch.autograd.grad(value.sum(), compact.unet.conv_in.weight) for value in log_probs))
