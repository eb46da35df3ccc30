"""The fidelity reward."""

from dataclasses import dataclass

from torch import Tensor
from torchvision.transforms.functional import center_crop

from ..metrics.lpips import LPIPS


@dataclass(frozen=True)
class FidelityReward:
    """R_F = −LPIPS(y, y_ref) (Section 3.3), where y_ref is the frozen starting model's result.

    Args:
        lpips: The distance network.
        resolution: Side of the center crop that LPIPS scores, in pixels. `None` scores the whole image.
    """

    lpips: LPIPS
    resolution: int | None = None

    def __call__(self, images: Tensor, *, reference: Tensor) -> Tensor:
        """Return scores of shape `(batch_size,)` for `images`, given one `reference` per image or per group."""
        return -self.lpips.compute_distance(self._compute_features(images), self._compute_features(reference))

    def _compute_features(self, images: Tensor) -> list[Tensor]:
        size = [min(side, self.resolution or side) for side in images.shape[2:]]
        return self.lpips.compute_features(center_crop(images, size))
