"""The content of an image: its pixels other than frames, letterbox bars and those under alpha 0.

No result depends on a branch on the data, so that the functions export to ONNX.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .pixels import to_float
from .regions import Region, read_region

THUMBNAIL_SIZE = 128
SAMPLES_PER_LINE = 128
"""Pixels of each row and column that border detection examines."""
RINGING_WIDTH = 8
"""JPEG compression disturbs a border within this many pixels of the content."""


class Content(NamedTuple):
    """Where an image's content is, and a summary of it."""

    thumbnail: Tensor
    """Area averages of the content, of shape `(1, 3, THUMBNAIL_SIZE, THUMBNAIL_SIZE)`."""
    row_span: Tensor
    """The first row and the end row of the content, of shape `(2,)`."""
    column_span: Tensor
    """The same for columns."""
    border_color: Tensor
    """Shape `(1, 3, 1, 1)`. It has no meaning where the spans cover the image."""


def find_content(image: Tensor, alpha: Tensor | None = None, device: torch.device | None = None) -> Content:
    """Locate an image's content and compute its thumbnail.

    Args:
        image: Shape `(3, height, width)`: uint8, uint16, or floating point in [0, 1].
        alpha: Shape `(1, height, width)`, or `None` for an opaque image.
        device: Device of the result.

    Returns:
        The content's extent and thumbnail.
    """
    image = erase_hidden_pixels(image, alpha)
    rows, columns = _sample_lines(image, device), _sample_lines(image.mT, device)
    outer_lines = torch.stack([rows[:, 0], rows[:, -1], columns[:, 0], columns[:, -1]])
    colors = outer_lines.mean(2)
    deviations = (outer_lines - colors[..., None]).abs().mean((1, 2))
    border_color = colors.index_select(0, deviations.argmin()[None])[0]
    row_span, column_span = _find_span(rows, border_color), _find_span(columns, border_color)
    if alpha is not None:
        is_visible = alpha[0].bool()
        row_span = _intersect_span(row_span, is_visible.any(1).to(rows.device))
        column_span = _intersect_span(column_span, is_visible.any(0).to(rows.device))

    thumbnail = compute_thumbnail(image, alpha, row_span, column_span)
    return Content(thumbnail, row_span, column_span, border_color[None, :, None, None])


def erase_hidden_pixels(image: Tensor, alpha: Tensor | None) -> Tensor:
    """Return `image` with black wherever `alpha` is 0."""
    return image if alpha is None else torch.where(alpha.bool(), image, image.new_zeros(()))


def compute_thumbnail(image: Tensor, alpha: Tensor | None, row_span: Tensor, column_span: Tensor) -> Tensor:
    """Resample the visible pixels within the spans to the shape `(1, 3, THUMBNAIL_SIZE, THUMBNAIL_SIZE)`."""
    thumbnail = _average_cells(erase_hidden_pixels(image, alpha), row_span, column_span)
    if alpha is not None:
        thumbnail = _fill_hidden_cells(thumbnail, _average_cells(alpha.bool().byte() * 255, row_span, column_span))
    return thumbnail.clamp(0, 1)


def get_relative_positions(start: int, stop: int, span: Tensor) -> Tensor:
    """Return the centers of pixels `start` to `stop` as fractions of `span`. They leave [0, 1] in a border."""
    return (torch.arange(start, stop, device=span.device) + 0.5 - span[0]) / (span[1] - span[0])


def restore_border(images: Tensor, pixels: Tensor, region: Region, content: Content) -> Tensor:
    """Copy the pixels of the border's color that are outside the content into `images`, in place.

    Args:
        images: Renderings of `region`, of shape `(batch_size, 3, height, width)`.
        pixels: The input's pixels in `region`, of shape `(1, 3, height, width)`.
        region: Position of `pixels` in the image.
        content: The result of `find_content`.

    Returns:
        `images`.
    """
    is_outer_row = (get_relative_positions(region.top, region.bottom, content.row_span) - 0.5).abs() > 0.5
    is_outer_column = (get_relative_positions(region.left, region.right, content.column_span) - 0.5).abs() > 0.5
    # On an accelerator the test would wait for the device, and an exported graph cannot branch on it.
    if pixels.is_cpu and not torch.compiler.is_exporting() and not (is_outer_row.any() or is_outer_column.any()):
        return images
    distance = (pixels - content.border_color).abs_().amax(1, keepdim=True)
    return images.lerp_(pixels, distance.mul_(-25).add_(2).clamp_(0, 1).mul_(is_outer_row[:, None] | is_outer_column))


def _sample_lines(image: Tensor, device: torch.device | None) -> Tensor:
    """Return evenly spaced pixels of every row: `(3, height, SAMPLES_PER_LINE)`."""
    indices = (2 * torch.arange(SAMPLES_PER_LINE, device=image.device) + 1) * image.shape[2] // (2 * SAMPLES_PER_LINE)
    return to_float(image[:, :, indices].to(device))


def _find_span(lines: Tensor, color: Tensor) -> Tensor:
    """Return the range of `lines` that remains without the bars of `color` at either end."""
    line_count = torch.full((), lines.shape[1], device=lines.device)
    tolerance = 1.5 / 255 + 0.04 * color.mean()
    distances = (lines - color[:, None, None]).abs().amax(0) / tolerance
    distances = torch.stack([distances, distances.flip(0)])  # From the first line, and from the last.
    content_share, contrast_share = (distances > 1).float().mean(2), (distances > 2.5).float().mean(2)
    depth = torch.arange(lines.shape[1], device=lines.device)

    # A bar is uniform up to a straight, abrupt edge. A dark sky ends gradually, or along a ragged line.
    first_disturbed = torch.where(content_share > 0.3, depth, line_count).amin(1)[:, None]
    edge_distances = distances.mean(2) * (depth <= first_disturbed + RINGING_WIDTH)
    thickness = torch.where(edge_distances >= 0.4 * edge_distances.amax(1, keepdim=True), depth, line_count).amin(1)
    is_uniform = (content_share * (depth < first_disturbed - RINGING_WIDTH)).amax(1) <= 0.05
    edge_share = (contrast_share * (depth <= first_disturbed + RINGING_WIDTH)).amax(1)
    is_bar = is_uniform & (edge_share > 0.3) & (first_disturbed[:, 0] > 0)
    # Where a caption or black content hides a bar's edge, it has the thickness of the opposite bar.
    opposite_thickness = thickness.flip(0)
    mirrored_share = (content_share * (depth < opposite_thickness[:, None])).sum(1) / opposite_thickness.clamp(min=1)
    is_mirrored_bar = is_bar.flip(0) & (mirrored_share < 0.1)
    has_two_bars = (is_bar | is_mirrored_bar).long().sum() == 2
    is_black_or_white = (color.amax(0) < 2 / 255) | (color.amin(0) > 250 / 255)
    is_accepted = has_two_bars | (is_bar & is_black_or_white & (edge_share > 0.8))

    thickness = torch.where(is_bar, thickness, opposite_thickness) * is_accepted
    thickness = thickness * (thickness.sum() < 0.9 * line_count)
    return torch.stack([thickness[0], line_count - thickness[1]]).float()


def _intersect_span(span: Tensor, is_visible: Tensor) -> Tensor:
    """Shrink `span` to the visible lines within it, if there are any."""
    indices = torch.arange(len(is_visible), device=span.device)
    visible = indices[is_visible & (indices >= span[0]) & (indices < span[1])]
    return torch.stack([visible[0], visible[-1] + 1]).float() if len(visible) else span


def _get_area_weights(start: int, stop: int, span: Tensor) -> Tensor:
    """Return the share of each thumbnail cell that each pixel covers: `(THUMBNAIL_SIZE, stop - start)`."""
    edges = (torch.arange(start, stop + 1, device=span.device) - span[0]) * THUMBNAIL_SIZE / (span[1] - span[0])
    covered = (edges - torch.arange(THUMBNAIL_SIZE, device=span.device)[:, None]).clamp(0, 1)
    return covered[:, 1:] - covered[:, :-1]


def _average_cells(image: Tensor, row_span: Tensor, column_span: Tensor) -> Tensor:
    """Resample the spans to a thumbnail, tile by tile so that a large image is never held as floats."""
    thumbnail = row_span.new_zeros(())
    with torch.autocast(row_span.device.type, enabled=False):
        for tile in Region.from_image(image).split_into_tiles(512):
            row_weights = _get_area_weights(tile.top, tile.bottom, row_span)
            column_weights = _get_area_weights(tile.left, tile.right, column_span)
            thumbnail = thumbnail + row_weights @ read_region(image, tile, row_span.device) @ column_weights.T
    return thumbnail


def _fill_hidden_cells(thumbnail: Tensor, coverage: Tensor) -> Tensor:
    """Replace hidden cells with an even sample of the visible ones, which preserves their histogram."""
    cells = (thumbnail / coverage.clamp(min=1e-6)).flatten(2)
    is_hidden = coverage.flatten() < 1e-3
    visible_indices, hidden_count = (~is_hidden).nonzero()[:, 0], int(is_hidden.sum())
    if len(visible_indices) and hidden_count:
        sample_indices = torch.arange(hidden_count, device=cells.device) * len(visible_indices) // hidden_count
        cells[..., is_hidden] = cells[..., visible_indices[sample_indices]]
    return cells.view_as(thumbnail)
