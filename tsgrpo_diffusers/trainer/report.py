"""The evidence at the end of a run: held-out rewards before and after, a sheet of images and a plot."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from ..evaluation.figures import save_reward_plot, save_sheet
from ..evaluation.statistics import compute_paired_difference
from ..evaluation.tables import format_table
from ..utils.filesystem import write_text

RESULTS_FILE, SHEET_FILE, PLOT_FILE = REPORT_FILES = [
    Path("report", name) for name in ("results.json", "sheet.jpg", "rewards.png")
]
MAX_SHEET_ROWS = 8


@dataclass(frozen=True)
class HeldOutResults:
    """Each reward on each held-out image, before and after tuning.

    Args:
        reward_names: The rewards.
        scores: Shape `(num_rewards, num_images, 2)`.
    """

    reward_names: list[str]
    scores: Tensor

    @property
    def num_images(self) -> int:
        """Number of held-out images."""
        return self.scores.shape[1]

    def to_dict(self) -> dict[str, dict[str, float]]:
        """Return each reward's mean before and after, and the paired difference with its 95 % interval."""
        results = {}
        for name, (before, after) in zip(self.reward_names, self.scores.mT.tolist(), strict=True):
            results[name] = {"before": float(np.mean(before)), "after": float(np.mean(after))}
            if self.num_images > 1:
                difference = compute_paired_difference(after, before)
                results[name] |= {"change": difference.mean, "low": difference.low, "high": difference.high}
        return results

    def format_rows(self) -> list[list[str]]:
        """Return each reward's name, means and change as text."""
        rows = []
        for name, result in self.to_dict().items():
            margin = f" ± {result['high'] - result['change']:.2g}" if "high" in result else ""
            change = f"{result['after'] - result['before']:+.3g}{margin}"
            # The starting model's distance from itself is rounding error, which should read as 0.
            rows.append([name, *(f"{round(result[key], 10):z.4g}" for key in ("before", "after")), change])
        return rows

    def format_summary(self) -> str:
        """Return a table for the terminal."""
        table = format_table([["reward", "before", "after", "change"], *self.format_rows()], "text")
        return f"Rewards on {self.num_images} held-out images. Higher is better; ± is a paired 95 % interval.\n{table}"


def write_report(
    output_dir: Path, log_history: list[dict], results: HeldOutResults | None, samples: list[list[np.ndarray]]
) -> None:
    """Write the reward plot and, if there are held-out images, their results and their sheet."""
    save_reward_plot(output_dir / PLOT_FILE, log_history)
    if results is not None:
        content = {"num_images": results.num_images, "rewards": results.to_dict()}
        write_text(output_dir / RESULTS_FILE, json.dumps(content, indent=1))
        # The sheet shows the user's images, which may be private.
        save_sheet(output_dir / SHEET_FILE, ["input", "before", "after"], samples, file_mode=0o600)
