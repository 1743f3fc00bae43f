"""The solver of the signed dual problem: feasible starts, warm starts and working sets around the SMO steps."""

import math
from typing import Any, NamedTuple

import numpy as np

from oddhost.core.arrays import Float32Array, Float64Array, IndexArray
from oddhost.core.jit import compile_kernel
from oddhost.svm import smo
from oddhost.svm.kernel import KernelSpec
from oddhost.svm.kernel_cache import (
    CACHE_BYTES,
    KernelCache,
    add_weighted_rows,
    create_cache,
    create_subset_cache,
    replace_cached_points,
)
from oddhost.svm.kernel_sums import add_kernel_sums
from oddhost.svm.simd import LANES
from oddhost.svm.smo import COEFFICIENT, GRADIENT, LOWER, UPPER, find_max_violation
from oddhost.svm.validation import make_overflow_error

TOLERANCE = 1e-3
MAX_ITERATIONS = 10_000_000

# Steps on all rows are fastest while each step is cheap and the points fit in the CPU cache.
_MAX_DIRECT_ROWS = 4096
_MAX_DIRECT_COORDINATES = 400_000
_MAX_FULLY_CACHED_ROWS = 1024
_MIN_WORKING_SET_ROWS = 256
_MAX_WORKING_SET_ROWS = 1024
# A working set is solved to this fraction of the overall gap. The next working set would undo further progress.
_WORKING_SET_GAP_FRACTION = 0.05
_MAX_DENSITY_SAMPLE_ROWS = 32
# After a small change, a few steps on all rows remove the largest violations. The rest use rows near the boundary.
_WARM_DIRECT_STEPS = 12
_MAX_WARM_ROUNDS = 30
_WARM_GAP_FRACTION = 0.2
_WARM_EXTRA_ROWS = 48

_PickledDual = tuple[KernelSpec, Float32Array, int, Float64Array, Float64Array]


class DualProblem(NamedTuple):
    """Minimise 1/2 b'Kb + linear'b  subject to  sum b = total  and  lower <= b <= upper."""

    linear: Float64Array
    lower: Float64Array
    upper: Float64Array
    total: float


class SolverResult(NamedTuple):
    """The state of convergence at the end of a solve."""

    iterations: int
    gap: float  # the highest gradient of a row that can decrease, minus the lowest of a row that can increase
    multiplier: float  # the Lagrange multiplier of the sum constraint, which is the gradient of the free rows


class Dual:
    """The solver of a `DualProblem` on a set of points. A changed problem is solved from the previous solution.

    Parameters
    ----------
    spec : KernelSpec
        The value of `Kernel.spec`.
    points : ndarray of shape (n_rows, n_columns), dtype float32
        The result of `InputSpace.transform`. It is not copied, and `replace_points` modifies it.
    cache_bytes : int, default=200 MiB
        The maximum size of the cache of kernel rows.

    Attributes
    ----------
    coefficients : ndarray of shape (n_rows,)
        The current solution b.
    gradient : ndarray of shape (n_rows,)
        K b + linear, always consistent with `coefficients`.
    cache : KernelCache
        The points and their cached kernel rows.
    """

    def __init__(self, spec: KernelSpec, points: Float32Array, cache_bytes: int = CACHE_BYTES) -> None:
        self.cache = create_cache(spec, points, cache_bytes)
        self._cache_bytes = cache_bytes
        self._state = np.zeros((4, len(self.cache.diagonal)))
        self._linear: Float64Array = np.zeros(len(points))
        self.coefficients: Float64Array = self._state[COEFFICIENT, : len(points)]
        self.gradient: Float64Array = self._state[GRADIENT, : len(points)]

    def __getstate__(self) -> _PickledDual:
        """Omit the cache, and the views of the state, which a copy would turn into independent arrays."""
        return self.cache.spec, self.cache.points, self._cache_bytes, self._state, self._linear

    def __setstate__(self, pickled: _PickledDual) -> None:
        spec, points, cache_bytes, state, linear = pickled
        Dual.__init__(self, spec, points.copy(), cache_bytes)
        self._state[:], self._linear = state, linear

    def set_problem(self, problem: DualProblem, start: Float64Array | None = None) -> None:
        """Set the problem to solve, and move to a feasible starting point.

        Parameters
        ----------
        problem : DualProblem
            A problem that has a feasible solution.
        start : ndarray of shape (n_rows,), default=None
            Initial coefficients, which are adjusted to satisfy the constraints. None uses the current ones.
        """
        state, row_count = self._state, len(self.coefficients)
        state[LOWER, :row_count], state[UPPER, :row_count] = problem.lower, problem.upper
        self.gradient += problem.linear - self._linear
        self._linear = problem.linear
        target = np.array(self.coefficients if start is None else start)
        deficit = smo.clip_to_bounds(state, target, problem.total)
        self._set_all_coefficients(target)
        if deficit:
            priority = self.gradient if np.count_nonzero(target) else self._estimate_gradient(problem.total)
            smo.distribute_deficit(state, target, priority.argsort(), deficit)
            self._set_all_coefficients(target)

    def replace_points(self, rows: IndexArray, points: Float32Array) -> None:
        """Replace the points at `rows`, and set their coefficients to 0. Call `set_problem` before the next solve."""
        if np.count_nonzero(self.coefficients[rows]):
            self._set_coefficients(rows, np.zeros(len(rows)))
        replace_cached_points(self.cache, rows, points, self._state[COEFFICIENT], self._state[GRADIENT], self._linear)

    def set_row_terms(self, problem: DualProblem, row: int, linear: float, lower: float, upper: float) -> None:
        """Change the terms of `row`, whose coefficient is 0, in the solver and in the current `problem`."""
        self.gradient[row] += linear - self._linear[row]
        self._linear[row] = problem.linear[row] = linear
        self._state[LOWER, row] = problem.lower[row] = lower
        self._state[UPPER, row] = problem.upper[row] = upper

    def replace_inactive_point(self, row: IndexArray, point: Float32Array, tolerance: float) -> SolverResult | None:
        """Replace one point whose coefficient is 0. Return a result if the solution is still optimal, or else None."""
        gap, multiplier = _replace_point_and_scan(tuple(self.cache), self._state, self._linear, row, point)
        return SolverResult(0, gap, multiplier) if gap <= tolerance else None

    def solve(self, tolerance: float, max_iterations: int = MAX_ITERATIONS, *, warm: bool = False) -> SolverResult:
        """Optimise `coefficients` until the gap is at most `tolerance`.

        Parameters
        ----------
        tolerance : float
            The largest acceptable violation of the KKT conditions, positive.
        max_iterations : int, default=10_000_000
            The maximum number of SMO steps.
        warm : bool, default=False
            Whether the current coefficients are close to the solution. It selects the strategy only.

        Returns
        -------
        SolverResult
            The step count, the remaining gap and the Lagrange multiplier.
        """
        if not tolerance > 0:
            raise ValueError(f"tolerance must be positive, got {tolerance}")
        row_count = len(self.coefficients)
        if row_count <= 2 * _MIN_WORKING_SET_ROWS:
            direct_steps = max_iterations
        elif warm:
            direct_steps = min(max_iterations, _WARM_DIRECT_STEPS)
        elif row_count <= _MAX_DIRECT_ROWS and self.cache.points.size <= _MAX_DIRECT_COORDINATES:
            # A problem that needs more steps is hard, and benefits from the cheaper steps of a working set.
            direct_steps = min(max_iterations, 2 * row_count)
        else:
            direct_steps = 0
        result = SolverResult(*smo.run_steps(self.cache, self._state, float(tolerance), int(direct_steps)))
        if result.gap > tolerance and result.iterations == direct_steps:
            if warm:
                result = self._solve_near_boundary(result, float(tolerance), int(max_iterations))
            result = self._solve_by_working_sets(result, float(tolerance), int(max_iterations))
        if not math.isfinite(result.multiplier + self.gradient.sum()):
            raise make_overflow_error()
        return result

    def _solve_by_working_sets(self, result: SolverResult, tolerance: float, max_iterations: int) -> SolverResult:
        """Alternate between steps within a small working set and one tiled update of the whole gradient."""
        iterations, gap, multiplier = result
        rows = np.empty(0, np.intp)
        while gap > tolerance and iterations < max_iterations:
            rows = self._select_working_set(rows)
            cache = create_cache(self.cache.spec, self.cache.points.take(rows, axis=0), self._cache_bytes)
            target_gap = max(0.9 * tolerance, _WORKING_SET_GAP_FRACTION * gap)
            step_count = self._solve_subproblem(rows, cache, target_gap, max_iterations - iterations)
            if not step_count:
                break
            iterations += step_count
            _, gap, multiplier = find_max_violation(self._state)
        return SolverResult(iterations, gap, multiplier)

    def _solve_near_boundary(self, result: SolverResult, tolerance: float, max_iterations: int) -> SolverResult:
        """Solve subproblems on the rows that a small change of the problem is likely to affect."""
        for _ in range(_MAX_WARM_ROUNDS):
            if result.gap <= tolerance or result.iterations >= max_iterations:
                break
            rows = self._select_boundary_rows(result.multiplier)
            if len(rows) > _MAX_WORKING_SET_ROWS:
                break
            # A large set is slow to solve and shrinks as the gap closes, so it is solved partly and selected again.
            target_gap = max(0.9 * tolerance, _WARM_GAP_FRACTION * result.gap * (len(rows) > _MIN_WORKING_SET_ROWS))
            cache = create_subset_cache(self.cache, rows)
            step_count = self._solve_subproblem(rows, cache, target_gap, max_iterations - result.iterations)
            result = SolverResult(result.iterations + step_count, *find_max_violation(self._state)[1:])
        return result

    def _solve_subproblem(self, rows: IndexArray, cache: KernelCache, target_gap: float, max_iterations: int) -> int:
        """Optimise only `rows`, whose kernel submatrix is in `cache`, and return the number of steps."""
        state = np.zeros((4, len(cache.diagonal)))
        state[:, : len(rows)] = self._state.take(rows, axis=1)
        step_count = smo.run_steps(cache, state, target_gap, min(max_iterations, 100 * len(rows)))[0]
        if step_count:
            self._set_coefficients(rows, state[COEFFICIENT, : len(rows)])
        return step_count

    def _select_working_set(self, previous_rows: IndexArray) -> IndexArray:
        """Return the worst violators in both directions, and the previous set's free rows, which prevent zigzagging."""
        coefficients, gradient, lower, upper = self._state
        can_increase, can_decrease = coefficients < upper, coefficients > lower
        is_free = can_increase[previous_rows] & can_decrease[previous_rows]
        retained = previous_rows[is_free][: _MAX_WORKING_SET_ROWS // 2]
        count = max(_MIN_WORKING_SET_ROWS - len(retained), len(retained)) // 2  # per direction
        groups = [retained]
        for is_candidate, sign in (can_increase, 1), (can_decrease, -1):
            is_candidate[groups[-1]] = is_candidate[retained] = False
            rows = is_candidate.nonzero()[0]
            groups.append(rows[(sign * gradient[rows]).argpartition(count)[:count]] if len(rows) > count else rows)
        return np.concatenate(groups[::-1])

    def _select_boundary_rows(self, multiplier: float) -> IndexArray:
        """Return the free rows, the rows that violate the KKT conditions, and the few that are closest to violating."""
        slack = np.empty(self._state.shape[1])
        active_count, movable_count = smo.compute_slack(self._state, multiplier, slack)
        count = min(movable_count, (active_count + _WARM_EXTRA_ROWS) // LANES * LANES)
        return slack.argpartition(count - 1)[:count]

    def _set_all_coefficients(self, values: Float64Array) -> None:
        rows = (values != self.coefficients).nonzero()[0]
        if len(rows):
            self._set_coefficients(rows, values[rows])

    def _set_coefficients(self, rows: IndexArray, values: Float64Array) -> None:
        """Set the coefficients at `rows`, and update the gradient."""
        deltas = values - self.coefficients[rows]
        self.coefficients[rows] = values
        changed = deltas.nonzero()[0]
        rows, values = rows[changed], values[changed]
        # A coefficient at a bound seldom changes again, so in a large problem its kernel row is not cached.
        should_cache = (values > self._state[LOWER][rows]) & (values < self._state[UPPER][rows])
        should_cache |= len(self.coefficients) <= _MAX_FULLY_CACHED_ROWS
        add_weighted_rows(self.cache, rows, deltas[changed], should_cache, self._state[GRADIENT])

    def _estimate_gradient(self, total: float) -> Float64Array:
        """Return the gradient if `total` were divided equally among a sample of the rows.

        It is lowest in sparse regions, where the support vectors are.
        """
        cache, row_count = self.cache, len(self.coefficients)
        sample = np.ascontiguousarray(cache.points[:: row_count // min(_MAX_DENSITY_SAMPLE_ROWS, 1 + row_count // 64)])
        sums: Float64Array = self._state[GRADIENT][None].copy()
        add_kernel_sums(cache.spec, cache.panels, sample, np.full((1, len(sample)), total / len(sample)), sums)
        return sums[0, :row_count]


@compile_kernel
def _replace_point_and_scan(
    cache_fields: Any, state: Float64Array, linear: Float64Array, row: IndexArray, point: Float32Array
) -> tuple[float, float]:
    """Replace one point, and return the gap and the multiplier. Most streaming updates need only this call.

    The cache is passed as a plain tuple, which Numba dispatches much faster than a NamedTuple.
    """
    replace_cached_points(KernelCache(*cache_fields), row, point, state[COEFFICIENT], state[GRADIENT], linear)
    _, gap, multiplier = find_max_violation(state)
    return gap if np.isfinite(state[GRADIENT, row[0]]) else np.inf, multiplier
