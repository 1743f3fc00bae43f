"""Sequential minimal optimisation of  1/2 b'Kb + p'b  with sum b fixed and lower <= b <= upper.

Each step increases the coefficient with the lowest gradient among those that can increase. It decreases the one that
gives the largest reduction of the objective (the second-order rule of Fan, Chen and Lin). Both searches store the row
index in the low bits of an integer key, which turns an argmax into a maximum that vectorises.
"""

import numpy as np
from numpy import float32, int32

from oddhost.core.arrays import Float32Array, Float64Array, IndexArray
from oddhost.core.jit import compile_kernel, inline_kernel
from oddhost.svm.fast_math import get_float_bits
from oddhost.svm.kernel_cache import KernelCache, fetch_row

# The first axis of the solver's `state` array. Padding has both bounds at 0, so its coefficients never change.
COEFFICIENT, GRADIENT, LOWER, UPPER = range(4)
# The first axis of the float32 `scratch` array that the searches read.
_INCREASE_PENALTY, _DECREASE_PENALTY, _RELATIVE_GRADIENT = range(3)

# Replaces the zero curvature between duplicate rows, and a negative curvature under an indefinite kernel.
_MIN_CURVATURE = 1e-12
_RELATIVE_EPSILON = 1e-12


def run_steps(
    cache: KernelCache, state: Float64Array, tolerance: float, max_iterations: int
) -> tuple[int, float, float]:
    """Take up to `max_iterations` steps. Return the step count, the remaining gap and the Lagrange multiplier."""
    return _run_steps(cache, state, np.empty((3, state.shape[1]), float32), tolerance, max_iterations)


@compile_kernel
def find_max_violation(state: Float64Array) -> tuple[int, float, float]:
    """Scan the KKT conditions in float64.

    Return the row with the lowest gradient that can increase, the largest violation (the gap), and the Lagrange
    multiplier of the sum constraint, which is the mean gradient of the free rows.
    """
    best_row, lowest, highest, free_total, free_count = 0, np.inf, -np.inf, 0.0, 0
    for t in range(state.shape[1]):
        gradient = state[GRADIENT, t]
        can_increase, can_decrease = state[COEFFICIENT, t] < state[UPPER, t], state[COEFFICIENT, t] > state[LOWER, t]
        if (gradient < lowest) & can_increase:
            best_row, lowest = t, gradient
        if (gradient > highest) & can_decrease:
            highest = gradient
        if can_increase & can_decrease:
            free_total, free_count = free_total + gradient, free_count + 1
    if free_count:
        multiplier = free_total / free_count
    else:
        multiplier = highest if lowest == np.inf else lowest if highest == -np.inf else (lowest + highest) / 2
    return best_row, highest - lowest if highest > lowest else 0.0, multiplier


@compile_kernel
def compute_slack(state: Float64Array, multiplier: float, slack: Float64Array) -> tuple[int, int]:
    """Set `slack` to each row's distance from violating the KKT conditions.

    Return the number of rows without slack, and the number of rows whose coefficient can change.
    """
    active_count, movable_count = 0, 0
    for t in range(len(slack)):
        excess = state[GRADIENT, t] - multiplier
        increase_slack = excess if state[COEFFICIENT, t] < state[UPPER, t] else np.inf
        decrease_slack = -excess if state[COEFFICIENT, t] > state[LOWER, t] else np.inf
        slack[t] = row_slack = increase_slack if increase_slack < decrease_slack else decrease_slack
        active_count += row_slack <= 0
        movable_count += row_slack < np.inf
    return active_count, movable_count


@inline_kernel
def _set_penalties(state: Float64Array, scratch: Float32Array, t: int) -> None:
    """Give row `t` an infinite penalty for a direction in which it is at a bound, so the searches need no branch."""
    scratch[_INCREASE_PENALTY, t] = 0 if state[COEFFICIENT, t] < state[UPPER, t] else np.inf
    scratch[_DECREASE_PENALTY, t] = 0 if state[COEFFICIENT, t] > state[LOWER, t] else np.inf


@inline_kernel
def _pack_key(bits: int32, index_mask: int, t: int) -> int32:
    # Numba widens every integer result. Narrowing each one again lets LLVM pack eight into a register.
    return int32(int32(bits & int32(~index_mask)) | int32(t))


@inline_kernel
def _select_decreasing_row(
    gradient: Float32Array,
    penalties: Float32Array,
    diagonal: Float32Array,
    kernel_row: Float32Array,
    i: int,
    index_mask: int,
    tolerance: float,
) -> int:
    """Return the best row to pair with row `i`, whose kernel row is `kernel_row`, or -1 if none exceeds `tolerance`."""
    gradient_i, diagonal_i, best_key, max_slope_bits = gradient[i], diagonal[i], int32(0), int32(0)
    for t in range(len(gradient)):
        slope = gradient[t] - gradient_i - penalties[t]
        slope = slope if slope > float32(0) else float32(0)
        curvature = diagonal_i + diagonal[t] - float32(2) * kernel_row[t]
        curvature = curvature if curvature > float32(_MIN_CURVATURE) else float32(_MIN_CURVATURE)
        key, slope_bits = _pack_key(get_float_bits(slope * (slope / curvature)), index_mask, t), get_float_bits(slope)
        best_key = key if key > best_key else best_key
        max_slope_bits = slope_bits if slope_bits > max_slope_bits else max_slope_bits
    return int(best_key & index_mask) if max_slope_bits >= get_float_bits(float32(tolerance)) else -1


@inline_kernel
def _select_increasing_row(gradient: Float32Array, penalties: Float32Array, index_mask: int) -> int:
    best_key = int32(2**31 - 1)
    for t in range(len(gradient)):
        bits = get_float_bits(gradient[t] + penalties[t])
        # The bit patterns of negative floats sort in reverse order.
        key = _pack_key(int32(bits ^ int32(2**31 - 1)) if bits < 0 else bits, index_mask, t)
        best_key = key if key < best_key else best_key
    return int(best_key & index_mask)


@inline_kernel
def _update_gradient(
    gradient: Float64Array,
    relative_gradient: Float32Array,
    kernel_row_i: Float32Array,
    kernel_row_j: Float32Array,
    step: float,
    origin: float,
) -> None:
    """Apply a step to the gradient, and to the float32 copy that the searches read.

    The copy is relative to `origin`, a value near the lowest gradient, where the searches need the most precision.
    """
    for t in range(len(gradient)):
        value = gradient[t] + step * (np.float64(kernel_row_i[t]) - np.float64(kernel_row_j[t]))
        gradient[t], relative_gradient[t] = value, value - origin


@inline_kernel
def _optimize_pair(state: Float64Array, i: int, j: int, curvature: float) -> float:
    """Transfer the optimal amount from row `j` to row `i`, and return it. A bound that is reached is set exactly."""
    max_increase, max_decrease = state[UPPER, i] - state[COEFFICIENT, i], state[COEFFICIENT, j] - state[LOWER, j]
    step = (state[GRADIENT, j] - state[GRADIENT, i]) / (curvature if curvature > _MIN_CURVATURE else _MIN_CURVATURE)
    step = max_increase if max_increase < step else step
    step = max_decrease if max_decrease < step else step
    if step > 0:
        padded_step = step * (1 + _RELATIVE_EPSILON)
        state[COEFFICIENT, i] = state[UPPER, i] if padded_step >= max_increase else state[COEFFICIENT, i] + step
        state[COEFFICIENT, j] = state[LOWER, j] if padded_step >= max_decrease else state[COEFFICIENT, j] - step
    return float(step)


@compile_kernel
def _run_steps(
    cache: KernelCache, state: Float64Array, scratch: Float32Array, tolerance: float, max_iterations: int
) -> tuple[int, float, float]:
    gradient, relative_gradient, step_count, index_mask = state[GRADIENT], scratch[_RELATIVE_GRADIENT], 0, 1
    while index_mask < len(gradient) - 1:
        index_mask = 2 * index_mask + 1
    # The keys are rounded, so only the exact scan decides convergence.
    i, gap, multiplier = find_max_violation(state)
    while gap > tolerance and step_count < max_iterations:
        previous_step_count = step_count
        for t in range(len(gradient)):
            _set_penalties(state, scratch, t)
            relative_gradient[t] = gradient[t] - gradient[i]
        while step_count < max_iterations:
            kernel_row_i = cache.cached_rows[fetch_row(cache, i, i)]
            j = _select_decreasing_row(
                relative_gradient, scratch[_DECREASE_PENALTY], cache.diagonal, kernel_row_i, i, index_mask, tolerance
            )
            if j < 0:
                break
            kernel_row_j = cache.cached_rows[fetch_row(cache, j, i)]
            curvature = np.float64(kernel_row_i[i]) + np.float64(kernel_row_j[j]) - 2.0 * kernel_row_i[j]
            step = _optimize_pair(state, i, j, curvature)
            if not step > 0:
                break
            _set_penalties(state, scratch, i)
            _set_penalties(state, scratch, j)
            _update_gradient(gradient, relative_gradient, kernel_row_i, kernel_row_j, step, gradient[i])
            i = _select_increasing_row(relative_gradient, scratch[_INCREASE_PENALTY], index_mask)
            step_count += 1
        i, gap, multiplier = find_max_violation(state)
        if step_count == previous_step_count:
            break
    return step_count, gap, multiplier


@compile_kernel
def clip_to_bounds(state: Float64Array, coefficients: Float64Array, total: float) -> float:
    """Clip `coefficients` in place, snapping those within rounding of a bound. Return `total` minus their sum."""
    magnitude, deficit = abs(total), total
    for t in range(len(coefficients)):
        value, lower, upper = coefficients[t], state[LOWER, t], state[UPPER, t]
        value = upper if value >= upper - _RELATIVE_EPSILON * abs(upper) else value
        value = lower if value <= lower + _RELATIVE_EPSILON * abs(lower) else value
        coefficients[t] = value
        if value != 0:
            magnitude, deficit = magnitude + abs(value), deficit - value
    return deficit if abs(deficit) > _RELATIVE_EPSILON * magnitude else 0.0


@compile_kernel
def distribute_deficit(state: Float64Array, coefficients: Float64Array, order: IndexArray, deficit: float) -> None:
    """Add `deficit` to the sum by moving coefficients to their bounds, in `order`, or in reverse if it is negative."""
    is_increase, epsilon = deficit > 0, _RELATIVE_EPSILON * abs(deficit)
    for index in range(len(order)):
        t = order[index if is_increase else len(order) - 1 - index]
        bound = state[UPPER if is_increase else LOWER, t]
        capacity = bound - coefficients[t]
        if abs(capacity) > abs(deficit) + epsilon:
            coefficients[t] += deficit
            return
        coefficients[t] = bound
        deficit -= capacity
        if abs(deficit) <= epsilon:
            return
