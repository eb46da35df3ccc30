"""The scores of an evaluation, and their reports."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np

from ..utils.filesystem import InputGuard, PathLike, to_path, write_text
from .figures import save_sheet
from .statistics import Difference, compute_paired_difference
from .tables import format_table


@dataclass
class Evaluation:
    """Each system's score on each image.

    An image on which a metric is undefined for any system is left out of that metric's means for all systems.

    Args:
        images: The images' names.
        image_sets: The name of each image's set.
        variants: Each metric's implementation and direction.
        scores: `scores[system][metric]` has one value per image, which is NaN where the metric is undefined.
        input_guard: The files that were read, which the reports may not replace.
        thumbnails: The sheet's rows, by system.
        warnings: The reason for each undefined score.
        file_mode: The permission bits that all images of the sheet share.
    """

    images: list[str]
    image_sets: list[str]
    variants: dict[str, str]
    scores: dict[str, dict[str, list[float]]]
    input_guard: InputGuard = field(repr=False)
    thumbnails: list[dict[str, np.ndarray]] = field(default_factory=list, repr=False)
    warnings: list[str] = field(default_factory=list)
    file_mode: int = 0o666

    @property
    def set_names(self) -> list[str]:
        """The distinct sets, in order."""
        return list(dict.fromkeys(self.image_sets))

    def mean(self, system: str, metric: str, set_name: str | None = None) -> float:
        """Return a system's mean score on one set, or by default on all images. It is NaN if there are no scores."""
        return fmean(self._select_scores(system, metric, set_name) or [math.nan])

    def difference(self, system: str, baseline: str, metric: str, set_name: str | None = None) -> Difference:
        """Return `system` minus `baseline`, paired by image. Raises `ValueError` for fewer than two images."""
        return compute_paired_difference(*(self._select_scores(name, metric, set_name) for name in (system, baseline)))

    def table(self, table_format: str = "markdown") -> str:
        """Return each set's means and the differences between models, as "text", "markdown" or "csv"."""
        metrics, is_csv = list(self.variants), table_format == "csv"
        rows = [["set", "images", "system", *metrics]]
        for set_name in self.set_names:
            prefix = [set_name, str(self.image_sets.count(set_name))]
            for system in self.scores:
                rows.append([*prefix, system, *(_format_score(self.mean(system, name, set_name)) for name in metrics)])
            for (system, baseline), differences in self._compare_systems(set_name):
                if baseline != "input" and differences and not is_csv:
                    cells = [_format_difference(differences.get(name)) for name in metrics]
                    rows.append([*prefix, f"{system} - {baseline}", *cells])
        notes = [f"{metric}: {variant}" for metric, variant in self.variants.items()]
        notes += ["Images are rounded to 8 bits. ± is a paired 95 % interval.", *self.warnings]
        return "\n".join([format_table(rows, table_format), *([] if is_csv else ["", *notes])])

    def save_json(self, path: PathLike) -> None:
        """Write every score, mean and interval. An undefined score is `null`."""
        self.input_guard.check_output(to_path(path))
        per_image = {
            system: {
                metric: dict(zip(self.images, map(_replace_nan, values), strict=True))
                for metric, values in scores.items()
            }
            for system, scores in self.scores.items()
        }
        sets = {set_name: self._summarize(set_name) for set_name in self.set_names}
        report = {"metrics": self.variants, **self._summarize(None), "sets": sets, "per_image": per_image}
        write_text(to_path(path), json.dumps(report, indent=1))

    def save_sheet(self, path: PathLike) -> None:
        """Write the first 16 images under every system, side by side."""
        self.input_guard.check_output(to_path(path))
        labels = list(dict.fromkeys(label for row in self.thumbnails for label in row))
        save_sheet(to_path(path), labels, [list(row.values()) for row in self.thumbnails], self.file_mode)

    def _select_scores(self, system: str, metric: str, set_name: str | None) -> list[float]:
        if set_name not in (None, *self.image_sets):
            raise ValueError(f"`set_name` must be one of {self.set_names}, got {set_name!r}.")
        is_defined = ~np.isnan([scores[metric] for scores in self.scores.values()]).any(0)
        entries = zip(self.scores[system][metric], self.image_sets, is_defined, strict=True)
        return [score for score, name, is_included in entries if is_included and set_name in (None, name)]

    def _compare_systems(self, set_name: str | None) -> Iterator[tuple[tuple[str, str], dict[str, Difference]]]:
        for baseline, system in combinations(self.scores, 2):
            metrics = [name for name in self.variants if len(self._select_scores(system, name, set_name)) > 1]
            yield (system, baseline), {name: self.difference(system, baseline, name, set_name) for name in metrics}

    def _summarize(self, set_name: str | None) -> dict[str, Any]:
        means = {
            system: {metric: _replace_nan(self.mean(system, metric, set_name)) for metric in self.variants}
            for system in self.scores
        }
        differences = [
            {"system": system, "baseline": baseline, "metric": metric, **difference._asdict()}
            for (system, baseline), by_metric in self._compare_systems(set_name)
            for metric, difference in by_metric.items()
        ]
        return {"means": means, "differences": differences}


def _replace_nan(value: float) -> float | None:
    return None if math.isnan(value) else value


def _format_score(value: float, sign: str = "") -> str:
    if math.isnan(value):
        return ""
    return f"{value:{sign}.2g}" if 0 < abs(value) < 0.01 else f"{value:{sign}.3f}"


def _format_difference(difference: Difference | None) -> str:
    if difference is None:
        return ""
    return f"{_format_score(difference.mean, '+')} ± {_format_score(difference.high - difference.mean)}"
