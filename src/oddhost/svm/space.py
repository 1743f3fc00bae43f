"""The transform from the caller's rows to the centred and scaled float32 points that compiled code uses."""

from typing import NamedTuple

import numpy as np
from numpy import float32, int32
from numpy.typing import ArrayLike

from oddhost.core.arrays import Float32Array, Float64Array, FloatArray
from oddhost.core.jit import compile_kernel, inline_kernel
from oddhost.svm.fast_math import get_float_bits
from oddhost.svm.kernel import Kernel
from oddhost.svm.validation import make_overflow_error, require_finite, validate_rows

# Sums of squares of coordinates below this are finite in float32.
_MAX_COORDINATE = float32(1e15)


class InputSpace(NamedTuple):
    """A kernel, and the origin from which rows are measured.

    Attributes
    ----------
    kernel : Kernel
        The kernel, which determines the scale of the points.
    centre : ndarray of shape (n_columns,)
        The origin. It is subtracted in float64, so a large common offset loses no precision.
    """

    kernel: Kernel
    centre: Float64Array

    @classmethod
    def from_rows(cls, rows: FloatArray, kernel: Kernel) -> "InputSpace":
        """Return a space centred on `rows`, or on the origin if a translation would change the fitted model."""
        if not len(rows):
            raise ValueError("there are no rows to fit")
        centre = np.zeros(rows.shape[1])
        if kernel.is_distance_based or kernel.name == "linear":
            _estimate_centre(rows, centre)
        return cls(kernel, centre)

    def validate_rows(self, rows: ArrayLike) -> FloatArray:
        """Return `rows` as an array, or raise `ValueError` if their column count differs from this space's."""
        array = validate_rows(rows)
        if array.shape[1] != len(self.centre):
            raise ValueError(f"rows have {array.shape[1]} columns, but the fit had {len(self.centre)}")
        return array

    def transform(self, rows: FloatArray, first_row_index: int = 0) -> Float32Array:
        """Centre and scale validated `rows`. Error messages number the rows from `first_row_index`."""
        points = np.empty(rows.shape, float32)
        if _transform_rows(rows, self.centre, self.kernel.input_scale, points):
            return points
        require_finite(rows, first_row_index)
        if not self.kernel.is_distance_based:
            raise make_overflow_error()
        return np.clip(points, -_MAX_COORDINATE, _MAX_COORDINATE)


@inline_kernel
def _compute_sample_median(rows: FloatArray, first: int, step: int, column: int) -> float:
    """Return the median of `column` at three of nine evenly spaced rows, numbered 0 to 8."""
    last = len(rows) - 1
    a = rows[first * last // 8, column]
    b = rows[(first + step) * last // 8, column]
    c = rows[(first + 2 * step) * last // 8, column]
    return _compute_median(float(a), float(b), float(c))


@inline_kernel
def _compute_median(a: float, b: float, c: float) -> float:
    low, high = (a, b) if a < b else (b, a)
    return low if c < low else high if c > high else c


@compile_kernel
def _estimate_centre(rows: FloatArray, centre: Float64Array) -> None:
    """Set `centre` to a median of medians of nine rows, which is robust to an outlier and takes constant time."""
    for column in range(len(centre)):
        centre[column] = _compute_median(
            _compute_sample_median(rows, 0, 3, column),
            _compute_sample_median(rows, 1, 3, column),
            _compute_sample_median(rows, 2, 3, column),
        )


@compile_kernel
def _transform_rows(rows: FloatArray, centre: Float64Array, scale: float, points: Float32Array) -> bool:
    """Fill `points`, and return whether every coordinate is a number of magnitude below `_MAX_COORDINATE`."""
    max_bits = int32(0)
    for row in range(len(rows)):
        for column in range(len(centre)):
            value = float32((rows[row, column] - centre[column]) * scale)
            points[row, column] = value
            bits = get_float_bits(abs(value))
            max_bits = bits if bits > max_bits else max_bits
    return bool(max_bits < get_float_bits(_MAX_COORDINATE))
