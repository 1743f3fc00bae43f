"""Subsampling and chunking, which bound the time and memory that large inputs take."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddhost.core.arrays import Float64Array, IndexArray

_MAX_CHUNK_VALUES = 2**22  # 32 MiB of float64


def sample_indices(row_count: int, max_count: int) -> IndexArray:
    """Return up to `max_count` sorted indices below `row_count`, the same ones in every call.

    They are pseudo-random, because a constant stride could coincide with a period of the data.
    """
    return np.sort(np.random.default_rng(0).choice(row_count, min(row_count, max_count), replace=False))


def sample_rows(rows: Float64Array, max_count: int, rng: np.random.RandomState) -> Float64Array:
    """Return `max_count` random rows in their original order, or `rows` itself if it has no more than that."""
    return rows if len(rows) <= max_count else rows[np.sort(rng.choice(len(rows), max_count, replace=False))]


def split_rows(rows: NDArray[Any], values_per_row: int) -> list[NDArray[Any]]:
    """Split `rows` into chunks for which a result with `values_per_row` columns takes at most 32 MiB."""
    chunk_size = max(_MAX_CHUNK_VALUES // max(values_per_row, 1), 1)
    return [rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size)]
