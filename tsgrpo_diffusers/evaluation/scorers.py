"""Scoring an image of any size with a metric or a reward, in bounded memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..metrics.registry import Metric, load_metric
from ..models.autoencoder import Autoencoder
from ..rewards.protocol import Reward
from ..rewards.registry import RewardSpec, is_metric_spec, load_rewards, name_rewards
from ..utils.content import compute_thumbnail, find_content
from ..utils.regions import Region, read_region

TILE_SIZE = 512
MAX_WHOLE_PIXELS = {"no-reference": 3_200_000, "other": 768**2}
"""A larger image is scored in tiles. LPIPS needs about five times the memory per pixel that CLIP-IQA does."""


@dataclass(frozen=True)
class Scorer:
    """A metric or a reward, with one calling convention."""

    name: str
    variant: str
    compute_scores: Callable[..., Tensor]
    """Takes images, and the keywords `dark`, `reference` and `ground_truth` where they exist."""
    needs_ground_truth: bool
    max_whole_pixels: int = MAX_WHOLE_PIXELS["other"]
    uses_whole_frame: bool = False

    def score(self, image: Tensor, context: dict[str, Tensor], device: torch.device) -> float:
        """Score an image of shape `(3, height, width)`, with `context` images of the same shape.

        Returns:
            The score, or for a large image the mean of its tiles' scores by area.

        Raises:
            ValueError: If the score is undefined for this image.
        """
        images = {"images": image} | context
        if self.uses_whole_frame:
            content = find_content(context["dark"], device=device)
            spans = content.row_span, content.column_span
            thumbnails = {name: compute_thumbnail(pixels, None, *spans) for name, pixels in images.items()}
            scores, areas = [self._call(thumbnails)], [1]
        else:
            frame = Region.from_image(image)
            is_large = frame.height * frame.width > self.max_whole_pixels
            tiles = list(frame.split_into_tiles(TILE_SIZE)) if is_large else [frame]
            scores = [
                self._call({name: read_region(pixels, tile, device) for name, pixels in images.items()})
                for tile in tiles
            ]
            areas = [tile.height * tile.width for tile in tiles]
        is_defined = np.isfinite(scores)
        if not is_defined.any():
            raise ValueError("the metric is undefined for this image")
        values, weights = np.array(scores)[is_defined], np.array(areas)[is_defined]
        if self.name == "psnr":  # Averaging the squared errors gives the whole image's PSNR exactly.
            return -10 * math.log10(np.average(10 ** (-values / 10), weights=weights))
        return float(np.average(values, weights=weights))

    def _call(self, images: dict[str, Tensor]) -> float:
        try:
            return float(self.compute_scores(images.pop("images"), **images))
        except torch.linalg.LinAlgError:  # NIQE on a uniform image.
            return math.nan


def load_scorers(
    specs: Sequence[RewardSpec], get_autoencoder: Callable[[], Autoencoder], device: torch.device
) -> list[Scorer]:
    """Load metrics and rewards. `get_autoencoder` is called only for a reward."""
    return [
        _wrap_metric(name, load_metric(spec, device))
        if isinstance(spec, str) and is_metric_spec(spec)
        else _wrap_reward(name, load_rewards([spec], get_autoencoder())[0])
        for name, spec in zip(name_rewards(specs), specs, strict=True)
    ]


def _wrap_metric(name: str, metric: Metric) -> Scorer:
    def compute_scores(images: Tensor, **context: Tensor) -> Tensor:
        return metric.score(images, context["ground_truth"]) if metric.needs_reference else metric.score(images)

    variant = f"{metric.variant}; {'lower' if metric.lower_is_better else 'higher'} is better"
    max_whole_pixels = MAX_WHOLE_PIXELS["other" if metric.needs_reference else "no-reference"]
    return Scorer(name, variant, compute_scores, metric.needs_reference, max_whole_pixels)


def _wrap_reward(name: str, reward: Reward) -> Scorer:
    variant = "reward; higher is better"
    return Scorer(
        name, variant, reward.compute_scores, reward.needs_ground_truth, uses_whole_frame=reward.uses_whole_frame
    )
