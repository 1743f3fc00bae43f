"""Validation of input rows, and of arguments that have one value per row."""

import numpy as np
from numpy.typing import ArrayLike

from oddhost.core.arrays import Float64Array, FloatArray


def validate_rows(rows: ArrayLike) -> FloatArray:
    """Return `rows` as a C-contiguous 2-D array of float32 or float64, copied only if necessary."""
    array = np.asarray(rows)
    if array.ndim != 2 or array.shape[1] == 0:
        raise ValueError(f"rows must be a 2-D table with at least one column, got shape {array.shape}")
    return np.ascontiguousarray(array, np.float32 if array.dtype == np.float32 else np.float64)


def require_finite(rows: FloatArray, first_row_index: int = 0) -> None:
    """Raise `ValueError` at the first NaN or infinity. The message numbers the rows from `first_row_index`."""
    is_finite = np.isfinite(rows)
    if np.count_nonzero(is_finite) < rows.size:
        row, column = np.argwhere(~is_finite)[0]
        cause = f"row {first_row_index + row}, column {column} is {rows[row, column]}"
        raise ValueError(f"rows must be finite, but {cause}; drop or impute NaN and infinity first")


def validate_row_values(name: str, values: ArrayLike, row_count: int, minimum: float = -np.inf) -> Float64Array:
    """Return the argument `name` as `row_count` finite values of at least `minimum`. A scalar is broadcast."""
    array = np.asarray(values, np.float64)
    if array.ndim == 0:
        array = np.full(row_count, array)
    if array.shape != (row_count,):
        raise ValueError(f"{name} must hold one value for each of {row_count} rows, got shape {array.shape}")
    if np.count_nonzero(np.isfinite(array)) < row_count:
        raise ValueError(f"{name} must be finite, got {array[~np.isfinite(array)][0]}")
    if np.count_nonzero(array < minimum):
        raise ValueError(f"{name} must be at least {minimum:g}, got {array.min():g}")
    return array


def make_overflow_error() -> ValueError:
    """Return the error for kernel values outside the range of float32."""
    return ValueError("kernel values overflow float32: scale the rows, or lower gamma or degree")
