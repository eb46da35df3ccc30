"""The baselines, written without optimization: eager, unfused, NCHW, float32."""

import copy

import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler


class OfficialSchedule:
    """The official code's sequence of calls, on the same weights as `pipeline`."""

    def __init__(self, pipeline):
        self.autoencoder = copy.deepcopy(pipeline.autoencoder).to(memory_format=torch.contiguous_format)
        self.unet = copy.deepcopy(pipeline.unet).to(memory_format=torch.contiguous_format)
        self.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config)
        self.scheduler.set_timesteps(20)

    def compute_pyramid(self, images):
        features, skips = self.autoencoder.stem(images), []
        for level in self.autoencoder.down_levels:
            features = level.down(level.block(features))
            skips.append(features)
        return skips

    def compute_latent(self, skips):
        return self.autoencoder.to_latent(skips[-1]).sigmoid()

    def decode(self, latents, skips):
        features = self.autoencoder.from_latent(((latents + 1) / 2).clamp(0, 1))
        for level, skip in zip(self.autoencoder.up_levels, skips[::-1], strict=True):
            features = level(features, skip)
        return self.autoencoder.head(features).clamp(0, 1)

    @torch.no_grad()
    def __call__(self, image, latents):
        """Three pyramids, two Retinex splits, 20 UNet calls and one decode."""
        height, width = image.shape[2:]
        padded = F.pad(image, (0, -width % 64, 0, -height % 64), "reflect")
        for _ in range(2):
            latent = self.compute_latent(self.compute_pyramid(padded))
            self.autoencoder.retinex(latent)
        for timestep in self.scheduler.timesteps:
            noise = self.unet(torch.cat([2 * latent - 1, latents], 1), timestep).sample
            latents = self.scheduler.step(noise, timestep, latents).prev_sample
        return self.decode(latents, self.compute_pyramid(padded))[..., :height, :width]


class StandardGRPO(OfficialSchedule):
    """GRPO as public code runs it: noise on every step, no work shared by a group's samples, and a gradient and a
    KL term on every step. The samples are batched and the reference image is made only once.
    """

    def __init__(self, pipeline, rewards):
        super().__init__(pipeline)
        self.frozen, self.rewards = copy.deepcopy(self.unet).requires_grad_(False), rewards
        self.optimizer = torch.optim.AdamW(self.unet.parameters(), 1e-5)

    def compute_step_mean(self, unet, condition, latents, timestep, eta):
        noise = unet(torch.cat([condition, latents], 1), timestep).sample
        zero = torch.zeros_like(latents)
        return self.scheduler.step(noise, timestep, latents, eta=eta, variance_noise=zero).prev_sample

    def compute_sigma(self, timestep):
        return self.scheduler._get_variance(timestep, timestep - 50).sqrt().item()

    def compute_reflectance(self, images):
        return self.autoencoder.retinex(self.compute_latent(self.compute_pyramid(images)))[0]

    def run_iteration(self, dark, group_size):
        timesteps = self.scheduler.timesteps
        with torch.no_grad():
            dark = dark.repeat(group_size, 1, 1, 1)
            skips = self.compute_pyramid(dark)
            condition = 2 * self.compute_latent(skips) - 1
            states = [torch.randn_like(condition)]
            reference, old_squared_errors = states[0][:1], []
            for timestep in timesteps:
                reference = self.compute_step_mean(self.frozen, condition[:1], reference, timestep, 0)
                mean = self.compute_step_mean(self.unet, condition, states[-1], timestep, 1)
                states.append(mean + self.compute_sigma(timestep) * torch.randn_like(mean))
                old_squared_errors.append((states[-1] - mean).square().mean((1, 2, 3)))
            images = self.decode(states[-1], skips)
            reference = self.decode(reference, [skip[:1] for skip in skips]).repeat(group_size, 1, 1, 1)
            total_reward = sum(reward(images, dark=dark, reference=reference) for reward in self.rewards)
            total_reward -= (self.compute_reflectance(images) - self.compute_reflectance(dark)).square().mean((1, 2, 3))
            advantages = (total_reward - total_reward.mean()) / (total_reward.std() + 1e-8)

        for index, timestep in enumerate(timesteps[:-2]):
            mean, scale = (
                self.compute_step_mean(self.unet, condition, states[index], timestep, 1),
                2 * self.compute_sigma(timestep) ** 2,
            )
            ratio = ((old_squared_errors[index] - (states[index + 1] - mean).square().mean((1, 2, 3))) / scale).exp()
            kl = (
                mean - self.compute_step_mean(self.frozen, condition, states[index], timestep, 1)
            ).square().mean() / scale
            objective = torch.minimum(ratio * advantages, ratio.clamp(1 - 1e-4, 1 + 1e-4) * advantages).mean()
            (0.04 * kl - objective).backward()
        torch.nn.utils.clip_grad_norm_(self.unet.parameters(), 1)
        self.optimizer.step()
        self.optimizer.zero_grad()
