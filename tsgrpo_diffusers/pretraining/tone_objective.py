"""The UNet's training examples and loss."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models import tone_mapping
from ..models.scheduler import WindowedDDIMScheduler
from ..models.unet import LightenUNet2DModel
from ..utils.content import THUMBNAIL_SIZE
from ..utils.pixels import compute_mean
from .degradations import sample_training_pairs
from .random_parameters import sample_uniform

PIXEL_STRIDE = 8
"""The loss compares every 8th pixel of a thumbnail, which is enough to determine smooth controls."""
SYNTHESIS_BATCH_SIZE = 50
CONDITION_NOISE = 0.12
"""Without it the UNet recognizes each simulation by its artifacts, and its result on real images changes abruptly."""


class ToneExamples(NamedTuple):
    """Analyzed scenes and their targets. The maps are subsampled by `PIXEL_STRIDE`."""

    condition: Tensor
    neutral_log_gain: Tensor
    scenes: Tensor
    illumination: Tensor
    log_reflectance: Tensor
    targets: Tensor


def sample_views(thumbnails: Tensor, num_views: int) -> Tensor:
    """Return random crops of uint8 `thumbnails`, half of them mirrored, as floats at `THUMBNAIL_SIZE`."""
    images = thumbnails[torch.randint(len(thumbnails), (num_views,), device=thumbnails.device)] / 255
    zoom = sample_uniform(images, 0.6, 1, channels=2)[..., 0]
    shift = (1 - zoom) * sample_uniform(images, -1, 1, channels=2)[..., 0]
    zoom[::2, 0] *= -1
    transform = torch.cat([zoom[..., 0].diag_embed(), shift], 2)
    grid = F.affine_grid(transform, [num_views, 3, THUMBNAIL_SIZE, THUMBNAIL_SIZE], align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


@torch.no_grad()
def synthesize_examples(thumbnails: Tensor, num_examples: int) -> ToneExamples:
    """Simulate and analyze at least `num_examples` scenes from well-lit uint8 `thumbnails`."""
    batches = []
    for _ in range(0, num_examples, SYNTHESIS_BATCH_SIZE):
        scenes, targets = sample_training_pairs(sample_views(thumbnails, SYNTHESIS_BATCH_SIZE))
        analysis, guide = tone_mapping.analyze_thumbnails(scenes), tone_mapping.compute_guide(scenes)
        illumination = tone_mapping.estimate_illumination(guide, analysis.coefficients)
        samples = slice(PIXEL_STRIDE // 2, None, PIXEL_STRIDE)
        maps = (
            tensor[..., samples, samples].clone() for tensor in (scenes, illumination, guide - illumination, targets)
        )
        batches.append((analysis.condition, analysis.neutral_log_gain, *maps))
    return ToneExamples(*(torch.cat(tensors) for tensors in zip(*batches, strict=True)))


def render_examples(latents: Tensor, examples: ToneExamples) -> Tensor:
    """Tone map the examples' scenes, differentiably."""
    size = examples.scenes.shape[-1]
    positions = (torch.arange(size, device=latents.device) + 0.5) / size
    curves, controls = tone_mapping.decode_controls(latents)
    curves = tone_mapping.upsample_curves(curves, positions, positions)
    log_gain = tone_mapping.compute_log_gain(examples.illumination, curves, examples.neutral_log_gain)
    return tone_mapping.apply_tone(examples.scenes, log_gain, examples.log_reflectance, controls)


def compute_tone_loss(
    unet: LightenUNet2DModel, scheduler: WindowedDDIMScheduler, examples: ToneExamples, bf16: bool
) -> Tensor:
    """Train the UNet to predict the best controls from pure noise, and a unit Gaussian around them at other steps.

    Diffusing each target's own controls would reproduce their whole variance, and make the result depend on the
    seed. A unit Gaussian lets GRPO explore, while the decoder's averaging keeps its effect invisible.

    Args:
        unet: The network to train.
        scheduler: A v-prediction schedule.
        examples: One batch.
        bf16: Whether to run the network under bfloat16 autocast.

    Returns:
        The scalar loss.
    """

    def predict_velocity(condition: Tensor, latents: Tensor, timesteps: Tensor | int) -> Tensor:
        with torch.autocast(latents.device.type, torch.bfloat16, enabled=bf16):
            return unet(torch.cat([condition, latents], 1), timesteps).sample.float()

    feature_noise = torch.randn_like(examples.condition) + torch.randn_like(examples.condition[..., :1, :1])
    condition = examples.condition + CONDITION_NOISE * feature_noise
    last_timestep = scheduler.config.num_train_timesteps - 1
    noise = torch.randn_like(condition[:, : tone_mapping.LATENT_CHANNELS])
    best_latents = -predict_velocity(condition, noise, last_timestep)  # In pure noise, v = −x₀.
    squared_error = compute_mean((render_examples(best_latents, examples) - examples.targets).square())
    rendering_loss = (squared_error + 1e-4).sqrt().mean()
    spatial_variance = best_latents.var((2, 3)).mean()
    # Thumbnails do not show detail or grain, the last two controls, so those stay at zero.
    texture_loss = best_latents[:, -2:].square().mean()

    # The target is the usual velocity's expectation given the noisy latent: the same optimum with less variance.
    condition, mean = condition[: len(condition) // 2], best_latents[: len(condition) // 2].detach()
    timesteps = torch.randint(last_timestep, (len(mean),), device=mean.device)
    noisy_latents = scheduler.add_noise(mean + torch.randn_like(mean), torch.randn_like(mean), timesteps)
    velocity = scheduler.get_velocity(mean, torch.zeros_like(mean), timesteps)
    diffusion_loss = F.mse_loss(predict_velocity(condition, noisy_latents, timesteps), velocity)
    return rendering_loss + 0.004 * spatial_variance + 0.1 * texture_loss + 0.03 * diffusion_loss
