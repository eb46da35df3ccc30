"""Which sampling steps receive noise in each iteration."""

from dataclasses import dataclass

NUM_DETERMINISTIC_STEPS = 2
"""The last step has σ = 0, and on the official schedule the one before it has σ = 0.01, so no window covers them."""


@dataclass(frozen=True)
class SlidingWindow:
    """The window W(k) of hybrid ODE-SDE sampling (Eq. 7).

    Args:
        size: Number of steps L in the window.
        span: The window stays within this many first steps.
        stride: Number of steps Δk by which it moves.
        interval: Number of iterations I between moves.
    """

    size: int
    span: int
    stride: int = 1
    interval: int = 1

    @property
    def positions(self) -> list[range]:
        """The step indices of every window, from coarse to fine."""
        return [range(start, start + self.size) for start in range(0, self.span - self.size + 1, self.stride)]

    def get_steps(self, iteration: int) -> range:
        """Return the indices of the noisy steps in `iteration` (Eq. 9). After its last position the window restarts."""
        return self.positions[iteration // self.interval % len(self.positions)]
