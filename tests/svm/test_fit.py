import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.svm import SVC, OneClassSVM

from oddhost.svm import Kernel, fit_svdd, fit_svm
from oddhost.svm.dual import Dual, DualProblem
from oddhost.svm.space import InputSpace
from tests.svm.reference import (
    CONVEX_KERNELS,
    KERNELS,
    DenseProblem,
    compute_kernel_matrix,
    get_kernel_name,
    make_two_classes,
)

RBF = Kernel("rbf", 0.3)
ROW_COUNTS = [60, 700, 4200]  # solved on all rows, on all rows and then in working sets, and in working sets


@pytest.fixture(params=["svdd", "svm"])
def fit_machine(request):
    if request.param == "svdd":
        return lambda rows, signs, kernel=RBF, **options: fit_svdd(rows, kernel, 0.2, **{"tolerance": 1e-6} | options)
    return lambda rows, signs, kernel=RBF, **options: fit_svm(rows, signs, kernel, 1, **{"tolerance": 1e-6} | options)


@pytest.mark.parametrize("kernel", CONVEX_KERNELS, ids=get_kernel_name)
def test_fit_svdd_with_negatives_and_weights_matches_dense_reference(kernel):
    rows, negative, weights = make_two_classes(40)[0], np.arange(40) % 9 == 0, np.linspace(0.2, 2, 40)
    machine = fit_svdd(rows, kernel, 0.2, negative=negative, weights=weights, tolerance=1e-6)
    problem, b = DenseProblem.for_svdd(rows, kernel, 0.2, negative, weights), machine.coefficients
    problem.assert_solved_by(b, 1e-4)
    assert problem.compute_objective(b) == pytest.approx(problem.find_minimum(), rel=1e-5)
    distance = np.diag(problem.gram) - 2 * problem.gram @ b + b @ problem.gram @ b
    radius = distance[(b > problem.lower + 1e-9) & (b < problem.upper - 1e-9)].mean()
    assert_allclose(machine.fitted, radius - distance, atol=1e-4)
    assert_allclose(machine.decision(rows), radius - distance, atol=1e-4)


@pytest.mark.parametrize("kernel", CONVEX_KERNELS, ids=get_kernel_name)
def test_fit_svm_matches_dense_reference(kernel):
    (rows, signs), costs = make_two_classes(40), np.linspace(0, 3, 40)
    machine, problem = (
        fit_svm(rows, signs, kernel, costs, tolerance=1e-6),
        DenseProblem.for_svm(rows, signs, kernel, costs),
    )
    problem.assert_solved_by(machine.coefficients, 1e-4)
    assert problem.compute_objective(machine.coefficients) == pytest.approx(problem.find_minimum(), rel=1e-5)


def test_dual_solves_semi_supervised_problem_at_successive_margins():
    rows, signs = make_two_classes(40)
    labels = signs * (np.arange(40) < 10)
    lower, upper = np.minimum(labels, 0), np.where(labels == 0, 0.2, np.maximum(labels, 0))
    dual = Dual(RBF.spec, InputSpace.from_rows(rows, RBF).transform(rows))
    for margin in 0.0, 0.4, 0.1:
        dual_problem = DualProblem(-margin / 2 * labels, lower, upper, 1.0)
        dual.set_problem(dual_problem)
        dual.solve(1e-7)
        problem = DenseProblem(compute_kernel_matrix(RBF, rows, rows), *dual_problem)
        problem.assert_solved_by(dual.coefficients, 1e-5)
        assert problem.compute_objective(dual.coefficients) == pytest.approx(problem.find_minimum(), abs=1e-6)


@pytest.mark.parametrize("row_count", ROW_COUNTS)
def test_fit_svdd_matches_scikit_learn(row_count):
    rows, test_rows, weights = (
        make_two_classes(row_count)[0],
        make_two_classes(50, seed=1)[0],
        np.linspace(0.5, 2, row_count),
    )
    machine = fit_svdd(rows, RBF, 0.1, weights=weights, tolerance=1e-6)
    reference = OneClassSVM(gamma=RBF.gamma, nu=0.1, tol=1e-6).fit(rows, sample_weight=weights)
    assert_allclose(
        machine.decision(test_rows), 2 / (0.1 * weights.sum()) * reference.decision_function(test_rows), atol=1e-5
    )
    assert_allclose(
        machine.decision(test_rows),
        2 * compute_kernel_matrix(RBF, test_rows, rows) @ machine.coefficients + machine.offset,
        0,
        1e-6,
    )


@pytest.mark.parametrize("row_count", ROW_COUNTS)
@pytest.mark.parametrize("kernel", [RBF, Kernel("linear"), Kernel("poly", 0.2, coef0=1)], ids=get_kernel_name)
def test_fit_svm_matches_scikit_learn(row_count, kernel):
    (rows, signs), test_rows, costs = (
        make_two_classes(row_count),
        make_two_classes(50, seed=1)[0],
        np.linspace(0.5, 2, row_count),
    )
    machine = fit_svm(rows, signs, kernel, costs, tolerance=1e-6)
    reference = SVC(kernel=kernel.name, gamma=kernel.gamma, coef0=kernel.coef0, tol=1e-6).fit(rows, signs, costs)
    problem, b = DenseProblem.for_svm(rows, signs, kernel, costs), np.zeros(row_count)
    b[reference.support_] = reference.dual_coef_[0]
    assert machine.converged
    assert problem.compute_objective(machine.coefficients) == pytest.approx(problem.compute_objective(b), rel=1e-6)
    assert_allclose(machine.decision(test_rows), reference.decision_function(test_rows), atol=5e-3)
    assert_allclose(machine.decision(rows), machine.fitted, atol=1e-3)


def test_fit_svm_on_two_points_gives_identity_function():
    machine = fit_svm([[-1], [1]], [-1, 1], Kernel("linear"), 1)
    assert_allclose(machine.decision([[-3], [0.5]]), [-3, 0.5])


@pytest.mark.parametrize("row_count", ROW_COUNTS)
def test_fit_svdd_treats_duplicate_rows_as_weights(row_count):
    rows = make_two_classes(row_count // 3)[0]
    tripled = fit_svdd(np.tile(rows, (3, 1)), RBF, 0.2, tolerance=1e-6)
    assert_allclose(tripled.decision(rows), fit_svdd(rows, RBF, 0.2, tolerance=1e-6).fitted, atol=1e-5)


@pytest.mark.parametrize("row_count", [3, *ROW_COUNTS])
def test_fit_converges_on_identical_rows(fit_machine, row_count):
    machine = fit_machine(np.full((row_count, 2), 7.0), make_two_classes(row_count)[1])
    assert machine.converged
    assert_allclose(machine.fitted, 0 if machine.scale == 2 else 1, atol=1e-9)


def test_fit_ignores_constant_columns(fit_machine):
    rows, signs = make_two_classes(80)
    assert_array_equal(
        fit_machine(np.insert(rows, [0, 2], [1e12, 0], axis=1), signs).fitted, fit_machine(rows, signs).fitted
    )


@pytest.mark.parametrize("kernel", CONVEX_KERNELS[:-1], ids=get_kernel_name)
def test_fit_is_invariant_to_large_offset(fit_machine, kernel):
    rows, signs = make_two_classes(80)
    assert_allclose(
        fit_machine(rows + 1e9, signs, kernel).decision(rows + 1e9), fit_machine(rows, signs, kernel).fitted, atol=1e-4
    )


@pytest.mark.parametrize("unit", [1e-60, 1e60])
def test_fit_is_invariant_to_units(fit_machine, unit):
    rows, signs = make_two_classes(80)
    assert_allclose(
        fit_machine(rows * unit, signs, Kernel("rbf", 0.3 / unit**2)).fitted, fit_machine(rows, signs).fitted, atol=1e-5
    )


@pytest.mark.parametrize("unit", [1e-6, 1e9])
def test_fit_svdd_with_linear_kernel_scales_with_rows(unit):
    rows = make_two_classes(80)[0]
    scaled, unscaled = (fit_svdd(array, Kernel("linear"), 0.2, tolerance=1e-6) for array in (rows * unit, rows))
    assert scaled.converged
    assert_allclose(scaled.fitted / unit**2, unscaled.fitted, atol=1e-4)


@pytest.mark.parametrize("column_count", [3, 100])
def test_fit_svm_is_accurate_on_distant_clusters(column_count):
    (rows, signs), kernel = make_two_classes(200, column_count), Kernel("rbf", 1 / column_count)
    rows[100:] += 1000
    machine = fit_svm(rows, signs, kernel, 1, tolerance=1e-6)
    reference = SVC(gamma=kernel.gamma, tol=1e-6).fit(rows, signs)
    assert_allclose(machine.decision(rows), reference.decision_function(rows), atol=5e-4)


def test_fit_is_robust_to_one_extreme_row(fit_machine):
    rows, signs = make_two_classes(80)
    distant, extreme = rows.copy(), rows.copy()
    distant[0], extreme[0] = 100, 1e300
    assert_allclose(fit_machine(extreme, signs).decision(extreme), fit_machine(distant, signs).fitted, atol=1e-5)


@pytest.mark.parametrize("row_count", ROW_COUNTS)
def test_fit_is_independent_of_cache_size(fit_machine, row_count):
    rows, signs = make_two_classes(row_count, 30)
    kernel = Kernel("rbf", 0.02)
    for cache_bytes in 0, 40 * row_count:
        assert_allclose(
            fit_machine(rows, signs, kernel, cache_bytes=cache_bytes).fitted,
            fit_machine(rows, signs, kernel).fitted,
            atol=1e-5,
        )


@pytest.mark.parametrize("row_count", ROW_COUNTS)
def test_fit_is_independent_of_start(fit_machine, row_count):
    rows, signs = make_two_classes(row_count)
    cold = fit_machine(rows, signs)
    assert fit_machine(rows, signs, start=cold.coefficients, tolerance=2e-6).iterations == 0
    for start in np.zeros(row_count), np.full(row_count, 9.0), np.random.default_rng(0).normal(size=row_count):
        assert_allclose(fit_machine(rows, signs, start=start).fitted, cold.fitted, atol=1e-4)


@pytest.mark.parametrize("row_count", ROW_COUNTS)
def test_fit_is_deterministic_and_does_not_modify_arguments(fit_machine, row_count):
    rows, signs = make_two_classes(row_count)
    rows, start = rows.astype(np.float32), np.full(row_count, 0.01)
    first = fit_machine(rows, signs, start=start)
    assert_array_equal(fit_machine(np.asfortranarray(rows, float), signs, start=start).coefficients, first.coefficients)
    assert_array_equal(start, 0.01)
    assert_array_equal(rows, make_two_classes(row_count)[0].astype(np.float32))


@pytest.mark.parametrize("row_count", ROW_COUNTS)
def test_fit_svm_reports_early_stop(row_count):
    rows, signs = make_two_classes(row_count)
    machine = fit_svm(rows, signs, RBF, 1, max_iterations=5)
    assert (machine.iterations, machine.converged) == (5, False)
    assert machine.gap == pytest.approx(
        DenseProblem.for_svm(rows, signs, RBF, 1.0).compute_gap(machine.coefficients), abs=1e-5
    )


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("row", [0, 13])
def test_non_finite_value_error_names_row_and_column(fit_machine, value, row):
    rows, signs = make_two_classes(30)
    machine = fit_machine(rows, signs)
    rows[row, 2] = value
    for operation in lambda: fit_machine(rows, signs), lambda: machine.decision(rows):
        with pytest.raises(ValueError, match=f"row {row}, column 2"):
            operation()


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda x, y: fit_svdd(x[:0], RBF, 0.1), "no rows"),
        (lambda x, y: fit_svdd(x[0], RBF, 0.1), "table"),
        (lambda x, y: fit_svdd(x, RBF, 0), "nu"),
        (lambda x, y: fit_svdd(x, RBF, 0.1, negative=y), "boolean"),
        (lambda x, y: fit_svdd(x, RBF, 0.1, negative=y != 0), "not negative"),
        (lambda x, y: fit_svdd(x, RBF, 0.1, weights=y), "weights must be at least 0"),
        (lambda x, y: fit_svdd(x, RBF, 0.1, start=y[1:]), "start"),
        (lambda x, y: fit_svdd(x, RBF, 0.1, tolerance=0), "tolerance"),
        (lambda x, y: fit_svdd(x, RBF, 0.1).decision(x[:, 1:]), "3 columns"),
        (lambda x, y: fit_svm(x, y > 0, RBF, 1), "signs"),
        (lambda x, y: fit_svm(x, y, RBF, y > 0), "each sign"),
        (lambda x, y: fit_svm(x, y, RBF, np.nan), "costs must be finite"),
        (lambda x, y: fit_svm(x * 1e9, y, Kernel("poly"), 1), "overflow"),
        (lambda x, y: fit_svdd(x * 1e9, Kernel("poly"), 0.1), "overflow"),
        (lambda x, y: fit_svm(x, y, Kernel("poly"), 1).decision(x * 1e14), "overflow"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_invalid_arguments_raise_value_error(operation, message):
    with pytest.raises(ValueError, match=message):
        operation(*make_two_classes(30))


# A coarse grid makes duplicates, ties and constant columns common.
row_arrays = arrays(
    float, st.tuples(st.integers(2, 40), st.integers(1, 4)), elements=st.integers(-6, 6).map(lambda v: v / 2)
)


@given(row_arrays, st.sampled_from(KERNELS), st.floats(0.01, 1))
def test_fit_svdd_is_optimal_and_nu_bounds_outlier_and_support_fractions(rows, kernel, nu):
    machine, problem = fit_svdd(rows, kernel, nu, tolerance=1e-6), DenseProblem.for_svdd(rows, kernel, nu)
    slack = 1e-5 * max(1, np.abs(problem.gram).max())
    assert machine.converged
    problem.assert_solved_by(machine.coefficients, slack)
    assert np.mean(machine.fitted < -slack) - 1e-9 <= nu <= np.mean(machine.coefficients > 0) + 1e-9


@given(row_arrays, st.sampled_from(KERNELS), st.floats(0.01, 10), st.integers(0, 99))
def test_fit_svm_is_optimal_from_any_start(rows, kernel, cost, seed):
    signs, start = make_two_classes(len(rows))[1], np.random.default_rng(seed).normal(size=len(rows))
    machine, problem = fit_svm(rows, signs, kernel, cost, start=start), DenseProblem.for_svm(rows, signs, kernel, cost)
    assert machine.converged
    problem.assert_solved_by(machine.coefficients, 1e-3 + 1e-5 * cost * np.abs(problem.gram).max())
