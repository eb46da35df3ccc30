"""The color reward."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..utils.batches import repeat_rows


@dataclass(frozen=True)
class ColorReward:
    """R_C = −mean((R(y) − R(c))²) (Eq. 12): reflectance should not depend on the illumination.

    Args:
        compute_reflectance: The model's own frozen R.
    """

    compute_reflectance: Callable[[Tensor], Tensor]
    uses_whole_frame = True

    def __call__(self, images: Tensor, *, dark: Tensor) -> Tensor:
        """Return scores of shape `(batch_size,)` for `images`, given one row of `dark` per image or per group."""
        dark_reflectance = repeat_rows(self.compute_reflectance(dark), len(images))
        return -(self.compute_reflectance(images) - dark_reflectance).square().mean((1, 2, 3))
