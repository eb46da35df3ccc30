"""Groups of rollouts, and their rewards."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched

import torch
from torch import Tensor

from ..data.examples import Example
from ..models.autoencoder import Encoding
from ..models.scheduler import WindowedDDIMScheduler
from ..pipelines.denoising_loop import Network, Trajectory, sample_trajectory
from ..pipelines.pipeline_lighten_diffusion import LightenDiffusionPipeline
from ..rewards.protocol import Reward
from ..utils.content import compute_thumbnail
from ..utils.regions import Region, read_region, sample_crop


def create_scheduler(
    pipeline: LightenDiffusionPipeline, num_inference_steps: int | None = None
) -> WindowedDDIMScheduler:
    """Return a new scheduler with the pipeline's noise schedule, so that no window is left on the pipeline's own."""
    scheduler = WindowedDDIMScheduler.from_config(pipeline.scheduler.config)
    scheduler.set_timesteps(num_inference_steps or pipeline.config.default_num_inference_steps)
    return scheduler


@dataclass
class Rollouts:
    """One batch of groups, sampled and scored."""

    condition: Tensor
    """Shape `(num_groups, condition_channels, height, width)`."""
    trajectory: Trajectory
    rewards: Tensor
    """Shape `(num_rewards, num_groups, num_generations)`."""


@dataclass
class Groups:
    """What the rollouts of each image share: a crop, an encoding and the initial noise x_T."""

    pipeline: LightenDiffusionPipeline
    examples: list[Example]
    crops: list[Region]
    encodings: list[Encoding]
    condition: Tensor
    initial_latents: Tensor

    @classmethod
    @torch.no_grad()
    def from_examples(cls, pipeline: LightenDiffusionPipeline, examples: list[Example], resolution: int) -> Groups:
        """Encode each example once, with a random crop of side `resolution`."""
        crops, encodings = [], []
        for example in examples:
            crops.append(sample_crop(example.image.pixels, resolution, example.generator))
            encodings.append(
                pipeline.autoencoder.encode_with_alpha(example.image.pixels, example.image.alpha, crops[-1])
            )
        condition = torch.cat([encoding.condition for encoding in encodings])
        latents = torch.cat([pipeline.prepare_latents(condition, example.generator) for example in examples])
        return cls(pipeline, examples, crops, encodings, condition, latents)

    @property
    def generators(self) -> list[torch.Generator]:
        """Each group's source of noise."""
        return [example.generator for example in self.examples]

    def sample_final_latents(self, network: Network, scheduler: WindowedDDIMScheduler) -> Tensor:
        """Return each group's deterministic result under `network` and a `scheduler` with no window."""
        return sample_trajectory(network, scheduler, self.condition, self.initial_latents).latents[-1]

    @torch.no_grad()
    def compute_rewards(
        self, rewards: list[Reward], latents: Tensor, reference_latents: Tensor, batch_size: int
    ) -> Tensor:
        """Decode and score every rollout.

        Args:
            rewards: The rewards to compute.
            latents: Final latents of shape `(num_groups * num_generations, channels, height, width)`.
            reference_latents: The frozen model's final latents, one per group.
            batch_size: Largest number of rollouts that are decoded and scored at once.

        Returns:
            Scores of shape `(num_rewards, num_groups, num_generations)`.
        """
        rollouts = latents.unflatten(0, (len(self.examples), -1))
        scores = []
        for indices in batched(range(len(rollouts)), max(batch_size // rollouts.shape[1], 1), strict=False):
            batch_scores = []
            for batch in rollouts.split(batch_size, 1):
                groups = [_RenderedGroup(self, index, batch[index], reference_latents[index]) for index in indices]
                batch_scores.append(torch.stack([_score_groups(reward, groups) for reward in rewards]))
            scores.append(torch.cat(batch_scores, 2))
        return torch.cat(scores, 1)


class _RenderedGroup:
    """One group's crop and whole frame, each rendered when a reward first needs it.

    Each is a dict of the rollouts, under "images", and one row of each input that they share.
    """

    def __init__(self, groups: Groups, index: int, latents: Tensor, reference_latents: Tensor) -> None:
        self.autoencoder = groups.pipeline.autoencoder
        self.example, self.region, self.encoding = groups.examples[index], groups.crops[index], groups.encodings[index]
        # The reference is decoded with the rollouts, so that the decoder's work on the input is shared.
        self.latents = torch.cat([reference_latents[None], latents])

    @cached_property
    def crop(self) -> dict[str, Tensor]:
        rendered = self.autoencoder.decode(self.latents, self.encoding, self.region)
        read_crop = partial(read_region, region=self.region, device=rendered.device)
        return self._collect_inputs(rendered, read_crop(self.example.image.pixels), read_crop)

    @cached_property
    def whole_frame(self) -> dict[str, Tensor]:
        if (rendered := self.autoencoder.decode_thumbnail(self.latents, self.encoding)) is None:
            return self.crop
        dark = self.example.image
        content = self.autoencoder.get_content(self.encoding, dark.pixels, dark.alpha)
        read_thumbnail = partial(
            compute_thumbnail, alpha=dark.alpha, row_span=content.row_span, column_span=content.column_span
        )
        return self._collect_inputs(rendered, content.thumbnail, read_thumbnail)

    def _collect_inputs(
        self, rendered: Tensor, dark: Tensor, read_ground_truth: Callable[[Tensor], Tensor]
    ) -> dict[str, Tensor]:
        rendered = rendered.clamp_(0, 1)
        inputs = {"images": rendered[1:], "reference": rendered[:1], "dark": dark}
        if self.example.ground_truth is not None:
            inputs["ground_truth"] = read_ground_truth(self.example.ground_truth)
        return inputs


def _score_groups(reward: Reward, groups: list[_RenderedGroup]) -> Tensor:
    """Return scores of shape `(len(groups), num_rollouts)`. A custom reward receives one group per call."""
    views = [group.whole_frame if reward.uses_whole_frame else group.crop for group in groups]
    if not reward.is_custom:
        inputs = {name: torch.cat([view[name] for view in views]) for name in views[0]}
        return reward.compute_scores(inputs.pop("images"), **inputs).unflatten(0, (len(groups), -1))
    scores = []
    for group, view in zip(groups, views, strict=True):
        inputs = {name: pixels.expand_as(view["images"]) for name, pixels in view.items()}
        images = inputs.pop("images")
        columns = {name: [value] * len(images) for name, value in group.example.columns.items()}
        scores.append(reward.compute_scores(images, **columns | inputs))
    return torch.stack(scores)
