"""Paired comparisons."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import stdtrit


class Difference(NamedTuple):
    """A mean of per-image differences, and its 95 % interval from Student's t distribution."""

    mean: float
    standard_error: float
    low: float
    high: float


def compute_paired_difference(scores: Sequence[float], baseline_scores: Sequence[float]) -> Difference:
    """Return `scores` minus `baseline_scores`, or raise `ValueError` if there are fewer than two pairs."""
    differences = [score - baseline for score, baseline in zip(scores, baseline_scores, strict=True)]
    if len(differences) < 2:
        raise ValueError(f"An interval needs at least 2 images, got {len(differences)}.")
    mean, standard_error = fmean(differences), stdev(differences) / math.sqrt(len(differences))
    margin = float(stdtrit(len(differences) - 1, 0.975)) * standard_error
    return Difference(mean, standard_error, mean - margin, mean + margin)
