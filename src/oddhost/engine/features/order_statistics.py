"""Order statistics of the few dozen values that a component keeps."""

import math

import numpy as np

from oddhost.core.arrays import Float32Array
from oddhost.core.jit import compile_subroutine


@compile_subroutine
def insert_sorted(sorted_values: Float32Array, count: int, value: float) -> int:
    """Insert `value` among the first `count` of `sorted_values`, unless it is NaN, and return the new count."""
    if math.isnan(value):
        return count
    # Visiting every index is faster than stopping at the right one, a branch that the processor cannot predict.
    inserted, previous = np.float32(value), np.float32(-np.inf)
    sorted_values[count] = np.inf
    for index in range(count + 1):
        current = sorted_values[index]
        sorted_values[index], previous = max(previous, min(current, inserted)), current
    return count + 1


@compile_subroutine
def interpolate_quantile(sorted_values: Float32Array, count: int, quantile: float) -> float:
    """Return a quantile of the first `count` of `sorted_values`, or NaN if `count` is 0."""
    if count == 0:
        return math.nan
    position = quantile * (count - 1)
    index = int(position)
    lower, upper = sorted_values[index], sorted_values[min(index + 1, count - 1)]
    return float(lower + (position - index) * (upper - lower))


@compile_subroutine
def compute_quantile(values: Float32Array, length: int, quantile: float, sort_buffer: Float32Array) -> float:
    """Return a quantile of the first `length` of `values`, ignoring NaN."""
    count = 0
    for index in range(length):
        count = insert_sorted(sort_buffer, count, values[index])
    return interpolate_quantile(sort_buffer, count, quantile)
