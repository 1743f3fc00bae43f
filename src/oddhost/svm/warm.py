"""Incremental fits, which keep their gradient and kernel cache while rows are added and removed."""

import numpy as np
from numpy.typing import ArrayLike

from oddhost.core.arrays import Float32Array, Float64Array, FloatArray, IndexArray
from oddhost.svm.dual import MAX_ITERATIONS, TOLERANCE, Dual, SolverResult
from oddhost.svm.formulations import Formulation, ScaledProblem, SVDDFormulation, SVMFormulation
from oddhost.svm.kernel import Kernel
from oddhost.svm.kernel_cache import CACHE_BYTES
from oddhost.svm.machine import Machine
from oddhost.svm.simd import LANES
from oddhost.svm.space import InputSpace
from oddhost.svm.validation import validate_row_values, validate_rows


class _WarmFit:
    """Maps a changing set of rows to the fixed slots of one `Dual`.

    A free slot has both bounds at 0, so the solver ignores it.
    """

    _rows: Float64Array  # by slot
    _bounds: Float64Array  # by slot
    _used_slots: IndexArray  # oldest row first
    _free_slots: IndexArray
    _added_count: int  # rows added since the dual was built
    _scaled: ScaledProblem
    _result: SolverResult
    _machine: Machine | None  # built on demand

    def __init__(
        self,
        formulation: Formulation,
        kernel: Kernel,
        rows: FloatArray,
        bounds: Float64Array,
        start: ArrayLike | None,
        tolerance: float,
        max_iterations: int,
        cache_bytes: int,
    ) -> None:
        self._formulation, self._kernel = formulation, kernel
        self._tolerance, self._max_iterations, self._cache_bytes = tolerance, max_iterations, cache_bytes
        formulation.check_feasible(bounds)
        coefficients = validate_row_values("start", 0 if start is None else start, len(rows))
        self._rebuild_dual(rows, bounds, coefficients * formulation.get_coefficient_scale(bounds))

    def __len__(self) -> int:
        return len(self._used_slots)

    @property
    def rows(self) -> Float64Array:
        """The current rows, oldest first."""
        return self._rows[self._used_slots]

    @property
    def machine(self) -> Machine:
        """The fit to the current rows. Later updates do not modify the returned object."""
        if self._machine is None:
            self._machine = self._scaled.build_machine(
                self._space, self._dual, self._result, self._tolerance, self._used_slots
            )
        return self._machine

    @property
    def gap(self) -> float:
        """The value of `machine.gap`, without building the machine."""
        return self._result.gap / self._scaled.gap_scale

    @property
    def converged(self) -> bool:
        """The value of `machine.converged`, without building the machine."""
        return self._result.gap <= self._tolerance * self._scaled.gap_scale

    def apply_update(
        self, rows: FloatArray, bounds: Float64Array, retire: ArrayLike, formulation: Formulation | None = None
    ) -> None:
        """Implement `update` for validated `rows` and their signed `bounds`. A rejected update removes no row.

        `formulation`, if given, replaces the current one.
        """
        points, removed = self._space.transform(rows), _validate_indices(retire)
        is_same_formulation = formulation is None or formulation == self._formulation
        self._formulation = formulation or self._formulation
        is_small = is_same_formulation and len(rows) <= 1 and removed.size <= 1 and self._added_count < len(self._rows)
        if is_small and (
            self._try_replace_oldest(rows, points, bounds, removed)
            or self._try_update_row_terms(rows, points, bounds, removed)
        ):
            return
        is_retained = np.ones(len(self), bool)
        is_retained[removed] = False
        retained_slots = self._used_slots[is_retained]
        free_slots = np.concatenate((self._used_slots[~is_retained], self._free_slots))
        new_slots, slot_bounds = free_slots[: len(rows)], self._bounds.copy()
        slot_bounds[free_slots] = 0
        # One rebuild per turnover of the rows moves the centre with drifting data, and resets the gradient's rounding.
        if (
            len(rows) > len(free_slots)
            or self._added_count + len(rows) > len(self._rows)
            or len(free_slots) > 2 * len(self) + LANES
        ):
            bounds = np.concatenate((slot_bounds[retained_slots], bounds))
            self._formulation.check_feasible(bounds)
            start = np.concatenate((self._dual.coefficients[retained_slots], np.zeros(len(rows))))
            self._rebuild_dual(np.concatenate((self._rows[retained_slots], rows)), bounds, start)
            return
        slot_bounds[new_slots] = bounds
        self._formulation.check_feasible(slot_bounds)
        self._used_slots, self._free_slots = np.concatenate((retained_slots, new_slots)), free_slots[len(rows) :]
        self._bounds = slot_bounds
        self._rows[new_slots] = rows
        self._added_count += len(rows)
        self._dual.replace_points(new_slots, points)
        self._rebuild_problem(None)

    def _try_replace_oldest(
        self, row: FloatArray, point: Float32Array, bound: Float64Array, removed: IndexArray
    ) -> bool:
        """Reuse the oldest row's slot if the problem's terms stay the same, as they usually do in a stream."""
        slot = self._used_slots[:1]
        terms_depend_on_row = self._scaled.is_svdd and not self._kernel.is_distance_based
        if terms_depend_on_row or not len(row) or removed.tolist() != [0] or self._bounds[slot[0]] != bound[0]:
            return False
        self._used_slots = self._used_slots[1:]
        self._insert_row(slot, row, point)
        return True

    def _try_update_row_terms(
        self, row: FloatArray, point: Float32Array, bound: Float64Array, removed: IndexArray
    ) -> bool:
        """Add a row, or remove one whose coefficient is 0, without rebuilding the problem.

        This applies only to an SVM, in which each row's terms are independent of the other rows.
        """
        formulation, released = self._formulation, self._used_slots[removed]
        if not isinstance(formulation, SVMFormulation) or not 0 < len(self._free_slots) <= 2 * len(self):
            return False
        if len(released):
            if self._dual.coefficients[released[0]] or not self._dual.coefficients.any():
                return False
            self._set_bound(released[0], 0.0, formulation)
            self._used_slots = self._used_slots[self._used_slots != released[0]]
            self._free_slots = np.concatenate((released, self._free_slots))
        if len(row):
            slot, self._free_slots = self._free_slots[:1], self._free_slots[1:]
            self._set_bound(slot[0], float(bound[0]), formulation)
            self._insert_row(slot, row, point)
        else:
            self._solve_dual(warm=True)
        return True

    def _set_bound(self, slot: int, bound: float, formulation: SVMFormulation) -> None:
        self._bounds[slot] = bound
        self._dual.set_row_terms(self._scaled.problem, slot, *formulation.get_row_terms(bound))

    def _insert_row(self, slot: IndexArray, row: FloatArray, point: Float32Array) -> None:
        """Store the newest row in a slot whose terms are already set, and solve."""
        self._used_slots, self._rows[slot[0]] = np.concatenate((self._used_slots, slot)), row[0]
        self._added_count += 1
        if self._dual.coefficients[slot[0]]:
            self._dual.replace_points(slot, point)
            self._dual.set_problem(self._scaled.problem)
        elif result := self._dual.replace_inactive_point(slot, point, self._tolerance * self._scaled.gap_scale):
            self._result, self._machine = result, None
            return
        self._solve_dual(warm=True)

    def _rebuild_dual(self, rows: FloatArray, bounds: Float64Array, start: Float64Array) -> None:
        """Build a new space and dual for `rows`, with free slots for later rows, and solve."""
        free_count = LANES + len(rows) // 16
        space = InputSpace.from_rows(rows, self._kernel)
        points = np.pad(space.transform(rows), ((0, free_count), (0, 0)))
        self._space, self._dual = space, Dual(self._kernel.spec, points, self._cache_bytes)
        self._rows = np.pad(rows.astype(np.float64), ((0, free_count), (0, 0)))
        self._bounds = np.pad(bounds, (0, free_count))
        self._used_slots, self._free_slots = np.arange(len(rows)), np.arange(len(rows), len(points))
        self._added_count = 0
        self._rebuild_problem(np.pad(start, (0, free_count)))

    def _rebuild_problem(self, start: Float64Array | None) -> None:
        """Build the problem for the current bounds, and solve it from `start` or the current coefficients."""
        self._scaled = self._formulation.build_problem(self._bounds, self._space, self._dual.cache.diagonal)
        self._dual.set_problem(self._scaled.problem, start)
        self._solve_dual(warm=start is None)

    def _solve_dual(self, *, warm: bool) -> None:
        self._machine = None
        self._result = self._dual.solve(self._tolerance * self._scaled.gap_scale, self._max_iterations, warm=warm)


def _validate_indices(retire: ArrayLike) -> IndexArray:
    indices = np.asarray(retire)
    if indices.size and indices.dtype.kind not in "iu":
        raise ValueError(f"retire must hold integer row indices, got dtype {indices.dtype}")
    return indices.astype(np.intp, copy=False).ravel()


class WarmSVDD(_WarmFit):
    """The SVDD of `fit_svdd`, with incremental updates.

    Parameters
    ----------
    rows : array-like of shape (n_rows, n_columns)
        The training rows, finite.
    kernel : Kernel
        The kernel function.
    nu : float
        The maximum fraction of the weight that lies outside the sphere, in (0, 1].
    negative : array-like of shape (n_rows,), dtype bool, default=None
        Marks the rows that should lie outside the sphere.
    weights : float or array-like of shape (n_rows,), default=None
        Non-negative row weights. None gives each row the weight 1.
    negative_cost : float, default=1.0
        The cost, per unit of weight, of a negative row inside the sphere.
    start : array-like of shape (n_rows,), default=None
        Initial coefficients, with 0 for new rows. They are adjusted to satisfy the constraints.
    tolerance : float, default=1e-3
        The largest acceptable violation of the KKT conditions.
    max_iterations : int, default=10_000_000
        The maximum number of SMO steps in one solve. Reaching it raises no error: check `converged`.
    cache_bytes : int, default=200 MiB
        The maximum size of the cache of kernel rows.

    Attributes
    ----------
    machine : Machine
        The fit to the current rows.
    rows : ndarray of shape (n_rows, n_columns)
        The current rows, oldest first.
    """

    def __init__(
        self,
        rows: ArrayLike,
        kernel: Kernel,
        nu: float,
        *,
        negative: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        negative_cost: float = 1.0,
        start: ArrayLike | None = None,
        tolerance: float = TOLERANCE,
        max_iterations: int = MAX_ITERATIONS,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        array = validate_rows(rows)
        bounds = SVDDFormulation.build_bounds(len(array), negative, weights)
        formulation = SVDDFormulation(nu, negative_cost)
        super().__init__(formulation, kernel, array, bounds, start, tolerance, max_iterations, cache_bytes)

    def update(
        self,
        rows: ArrayLike,
        *,
        negative: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        retire: ArrayLike = (),
    ) -> None:
        """Remove the rows at `retire`, append `rows`, and solve again from the previous solution.

        Parameters
        ----------
        rows : array-like of shape (n_new_rows, n_columns)
            The rows to append. There may be none.
        negative : array-like of shape (n_new_rows,), dtype bool, default=None
            Marks the new rows that should lie outside the sphere.
        weights : float or array-like of shape (n_new_rows,), default=None
            The weights of the new rows. None gives each the weight 1.
        retire : int or array-like of int, default=()
            The indices of the rows to remove, where 0 is the oldest.
        """
        array = self._space.validate_rows(rows)
        self.apply_update(array, SVDDFormulation.build_bounds(len(array), negative, weights), retire)


class WarmSVM(_WarmFit):
    """The SVM of `fit_svm`, with incremental updates.

    Parameters
    ----------
    rows : array-like of shape (n_rows, n_columns)
        The training rows, finite.
    signs : array-like of shape (n_rows,)
        The class of each row, +1 or -1.
    kernel : Kernel
        The kernel function.
    costs : float or array-like of shape (n_rows,)
        The non-negative regularisation parameter C, for all rows or for each.
    formulation : SVMFormulation, default=None
        A factor on the costs of each class. None gives both the factor 1.
    start : array-like of shape (n_rows,), default=None
        Initial coefficients, with 0 for new rows. They are adjusted to satisfy the constraints.
    tolerance : float, default=1e-3
        The largest acceptable violation of the KKT conditions.
    max_iterations : int, default=10_000_000
        The maximum number of SMO steps in one solve. Reaching it raises no error: check `converged`.
    cache_bytes : int, default=200 MiB
        The maximum size of the cache of kernel rows.

    Attributes
    ----------
    machine : Machine
        The fit to the current rows.
    rows : ndarray of shape (n_rows, n_columns)
        The current rows, oldest first.
    """

    def __init__(
        self,
        rows: ArrayLike,
        signs: ArrayLike,
        kernel: Kernel,
        costs: ArrayLike,
        *,
        formulation: SVMFormulation | None = None,
        start: ArrayLike | None = None,
        tolerance: float = TOLERANCE,
        max_iterations: int = MAX_ITERATIONS,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        array = validate_rows(rows)
        bounds = SVMFormulation.build_bounds(len(array), signs, costs)
        formulation = formulation or SVMFormulation()
        super().__init__(formulation, kernel, array, bounds, start, tolerance, max_iterations, cache_bytes)

    def update(self, rows: ArrayLike, signs: ArrayLike, costs: ArrayLike, *, retire: ArrayLike = ()) -> None:
        """Remove the rows at `retire`, append `rows`, and solve again from the previous solution.

        Parameters
        ----------
        rows : array-like of shape (n_new_rows, n_columns)
            The rows to append. There may be none.
        signs : int or array-like of shape (n_new_rows,)
            The class of the new rows, +1 or -1.
        costs : float or array-like of shape (n_new_rows,)
            The parameter C of the new rows.
        retire : int or array-like of int, default=()
            The indices of the rows to remove, where 0 is the oldest.
        """
        array = self._space.validate_rows(rows)
        self.apply_update(array, SVMFormulation.build_bounds(len(array), signs, costs), retire)
