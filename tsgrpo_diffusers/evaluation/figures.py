"""Comparison sheets and plots."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from ..photos.photo import Photo
from ..photos.writing import write_photo
from ..utils.filesystem import atomic_file

SHEET_CELL_SIZE = 400
HEADER_HEIGHT = 28
CELL_GAP = 4


def save_sheet(
    path: Path, labels: Sequence[str], rows: Sequence[Sequence[np.ndarray]], file_mode: int | None = None
) -> None:
    """Write a grid with a labeled column for each version and a row for each image.

    Args:
        path: The image file to write.
        labels: The column headings.
        rows: uint8 arrays of shape `(height, width, 3)`. A row may lack its last columns.
        file_mode: Permission bits that the file may not exceed.
    """
    column_width = max(row[0].shape[1] for row in rows) + CELL_GAP
    *row_tops, height = np.cumsum([HEADER_HEIGHT, *(row[0].shape[0] + CELL_GAP for row in rows)]).tolist()
    sheet = Image.new("RGB", (column_width * len(labels), height), "white")
    for index, label in enumerate(labels):
        ImageDraw.Draw(sheet).text((index * column_width + CELL_GAP, CELL_GAP), label[-40:], "black", font_size=17)
    for top, row in zip(row_tops, rows, strict=True):
        for index, cell in enumerate(row):
            sheet.paste(Image.fromarray(cell), (index * column_width, top))
    write_photo(Photo(np.asarray(sheet), file_mode=file_mode), path)


def save_figure(figure: Figure, path: Path) -> None:
    """Write a figure atomically, in the format that the suffix names."""
    with atomic_file(path) as partial_path:
        figure.savefig(partial_path, dpi=110)


def save_reward_plot(path: Path, log_history: list[dict[str, Any]]) -> None:
    """Plot each reward's mean over the training rollouts, and over the held-out images, against the step."""
    keys = dict.fromkeys(key for logs in log_history for key in logs if key.startswith("rewards/"))
    names = [key.removeprefix("rewards/").removesuffix("/mean") for key in keys if key.endswith("/mean")]
    if not names:
        return
    figure = Figure((3.4 * len(names), 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        series = {"rollouts": (f"rewards/{name}/mean", "-"), "held out": (f"eval_rewards/{name}", "o-")}
        for label, (key, style) in series.items():
            if points := [(logs["step"], logs[key]) for logs in log_history if key in logs]:
                axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set_title(name, parse_math=False)
        axes.set_xlabel("step")
    figure.axes[0].legend()
    save_figure(figure, path)
