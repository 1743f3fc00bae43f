"""Cold fits of an SVDD and a two-class SVM. The result depends only on the arguments."""

from numpy.typing import ArrayLike

from oddhost.core.arrays import Float64Array, FloatArray
from oddhost.svm.dual import MAX_ITERATIONS, TOLERANCE, Dual
from oddhost.svm.formulations import Formulation, SVDDFormulation, SVMFormulation
from oddhost.svm.kernel import Kernel
from oddhost.svm.kernel_cache import CACHE_BYTES
from oddhost.svm.machine import Machine
from oddhost.svm.space import InputSpace
from oddhost.svm.validation import validate_row_values, validate_rows


def fit_svdd(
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
) -> Machine:
    """Fit the smallest sphere that excludes at most a fraction `nu` of the weight, and the `negative` rows.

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

    Returns
    -------
    Machine
        Its coefficients sum to 1. That of a negative row is in [-negative_cost * weight, 0], and that of any other
        row is in [0, weight / (nu * total weight of the other rows)].
    """
    array = validate_rows(rows)
    bounds = SVDDFormulation.build_bounds(len(array), negative, weights)
    formulation, space = SVDDFormulation(nu, negative_cost), InputSpace.from_rows(array, kernel)
    return fit_machine(formulation, space, array, bounds, start, tolerance, max_iterations, cache_bytes)


def fit_svm(
    rows: ArrayLike,
    signs: ArrayLike,
    kernel: Kernel,
    costs: ArrayLike,
    *,
    start: ArrayLike | None = None,
    tolerance: float = TOLERANCE,
    max_iterations: int = MAX_ITERATIONS,
    cache_bytes: int = CACHE_BYTES,
) -> Machine:
    """Fit a soft-margin SVM that separates the rows of sign +1 from those of sign -1.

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
    start : array-like of shape (n_rows,), default=None
        Initial coefficients, with 0 for new rows. They are adjusted to satisfy the constraints.
    tolerance : float, default=1e-3
        The largest acceptable violation of the KKT conditions.
    max_iterations : int, default=10_000_000
        The maximum number of SMO steps in one solve. Reaching it raises no error: check `converged`.
    cache_bytes : int, default=200 MiB
        The maximum size of the cache of kernel rows.

    Returns
    -------
    Machine
        Its coefficients sum to 0, and each is between 0 and its row's sign times its cost.
    """
    array = validate_rows(rows)
    bounds = SVMFormulation.build_bounds(len(array), signs, costs)
    space = InputSpace.from_rows(array, kernel)
    return fit_machine(SVMFormulation(), space, array, bounds, start, tolerance, max_iterations, cache_bytes)


def fit_machine(
    formulation: Formulation,
    space: InputSpace,
    rows: FloatArray,
    bounds: Float64Array,
    start: ArrayLike | None,
    tolerance: float,
    max_iterations: int,
    cache_bytes: int,
) -> Machine:
    """Solve `formulation` for validated `rows` and their signed `bounds`."""
    formulation.check_feasible(bounds)
    dual = Dual(space.kernel.spec, space.transform(rows), cache_bytes)
    scaled = formulation.build_problem(bounds, space, dual.cache.diagonal)
    dual_start = None if start is None else scaled.coefficient_scale * validate_row_values("start", start, len(rows))
    dual.set_problem(scaled.problem, dual_start)
    result = dual.solve(tolerance * scaled.gap_scale, max_iterations)
    return scaled.build_machine(space, dual, result, tolerance, slice(None))
