"""Scoring and rendering the held-out images, under the starting model and the current one."""

import math
from itertools import islice

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor

from ..data.datasets import Rows
from ..data.examples import ExampleReader
from ..evaluation.figures import SHEET_CELL_SIZE
from ..grpo.rollouts import Groups
from ..pipelines.denoising_loop import sample_trajectory
from ..pipelines.image_processor import downscale_image
from ..utils.pixels import quantize, to_float
from .iteration import GRPOIteration

EVAL_RESOLUTION = 384
"""Side of the crop that is scored, unless the image is smaller or the training crop is larger."""


class HeldOutEvaluator:
    """Evaluates the deterministic results that a user would get, on the same crops and noise every time.

    Args:
        iteration: Provides the policy, the rewards and the sampler.
        reader: Decodes the rows.
        rows: The held-out images.
    """

    def __init__(self, iteration: GRPOIteration, reader: ExampleReader, rows: Rows) -> None:
        self.iteration, self.policy, self.reader, self.rows = iteration, iteration.policy, reader, rows

    @torch.no_grad()
    def compute_rewards(self, include_reference: bool = False) -> Tensor:
        """Score the current model, after the starting model if `include_reference`. Every process must call this.

        Returns:
            Scores of shape `(num_rewards, num_images, 1 or 2)`, on the CPU.
        """
        iteration, accelerator = self.iteration, self.policy.accelerator
        local_rows = islice(enumerate(self.rows), accelerator.process_index, None, accelerator.num_processes)
        scores = []
        for example in self.reader.read_examples(local_rows, seed=0):
            resolution = max(iteration.args.resolution, min(EVAL_RESOLUTION, *example.image.pixels.shape[1:]))
            groups = Groups.from_examples(self.policy.pipeline, [example], resolution)
            with self.policy.use_reference() as reference_network:
                reference_latents = groups.sample_final_latents(reference_network, iteration.deterministic_scheduler)
            latents = groups.sample_final_latents(self.policy, iteration.deterministic_scheduler)
            latents = torch.cat([reference_latents, latents]) if include_reference else latents
            scores.append(groups.compute_rewards(iteration.rewards, latents, reference_latents, batch_size=2).cpu())
        return torch.cat(gather_object(scores), 1)

    @torch.no_grad()
    def render_samples(self, num_images: int) -> list[list[np.ndarray]]:
        """Return small uint8 copies of the first images: the input, the starting model's result and the current one."""
        pipeline, scheduler = self.policy.pipeline, self.iteration.deterministic_scheduler
        rows = []
        for example in self.reader.read_examples(islice(enumerate(self.rows), num_images), seed=0):
            image = downscale_image(example.image, math.ceil(max(example.image.pixels.shape) / SHEET_CELL_SIZE))
            encoding = pipeline.encode_image(image)
            noise = pipeline.prepare_latents(encoding.condition, example.generator)
            with self.policy.use_reference() as reference_network:
                before = sample_trajectory(reference_network, scheduler, encoding.condition, noise).latents[-1]
            after = sample_trajectory(self.policy, scheduler, encoding.condition, noise).latents[-1]
            results = [pipeline.decode_latents(latents, encoding, image, "pt").cpu() for latents in (before, after)]
            opacity = 1 if image.alpha is None else to_float(image.alpha)
            versions = [pixels * opacity for pixels in (to_float(image.pixels), *results)]
            rows.append([quantize(pixels, torch.uint8).permute(1, 2, 0).numpy() for pixels in versions])
        return rows
