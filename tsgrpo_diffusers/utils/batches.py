"""Batches in which consecutive rows belong to one group."""

from torch import Tensor


def repeat_rows(batch: Tensor, row_count: int) -> Tensor:
    """Repeat each row of `batch` equally often, so that there are `row_count` rows."""
    return batch if len(batch) == row_count else batch.repeat_interleave(row_count // len(batch), 0)
