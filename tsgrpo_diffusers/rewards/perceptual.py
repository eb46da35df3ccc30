"""Quality metrics as rewards."""

from dataclasses import dataclass

from torch import Tensor

from ..metrics.registry import Metric
from ..utils.batches import repeat_rows


@dataclass(frozen=True)
class PerceptualReward:
    """The human preference reward R_P (Section 3.3): a no-reference metric, negated if lower is better.

    Args:
        metric: The paper uses MUSIQ.
    """

    metric: Metric
    uses_temporal_weight = True

    def __call__(self, images: Tensor) -> Tensor:
        """Return scores of shape `(batch_size,)` for images of shape `(batch_size, 3, height, width)`."""
        scores = self.metric.score(images)
        return -scores if self.metric.lower_is_better else scores


@dataclass(frozen=True)
class GroundTruthReward:
    """A full-reference metric against a paired dataset's well-lit image, negated if lower is better.

    Args:
        metric: For example PSNR, SSIM or LPIPS.
    """

    metric: Metric

    def __call__(self, images: Tensor, *, ground_truth: Tensor) -> Tensor:
        """Return scores of shape `(batch_size,)` for `images`, given one `ground_truth` per image or per group."""
        scores = self.metric.score(images, repeat_rows(ground_truth, len(images)))
        return -scores if self.metric.lower_is_better else scores
