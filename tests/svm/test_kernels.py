import subprocess
import sys

import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from oddhost.svm import Kernel, fast_exp, fit_svdd, fit_svm
from oddhost.svm.kernel_sums import build_panels, compute_kernel_sums
from oddhost.svm.space import InputSpace
from tests.svm.reference import KERNELS, compute_kernel_matrix, get_kernel_name, make_two_classes


@pytest.mark.parametrize("fastmath", [False, True])
def test_fast_exp_is_accurate_inside_compiled_loop(fastmath):
    @njit(fastmath=fastmath)
    def apply_exp(values):
        for t in range(len(values)):
            values[t] = fast_exp(values[t])
        return values

    values = np.linspace(-87, 0, 200_001, dtype=np.float32)
    assert_allclose(apply_exp(values.copy()), np.exp(values.astype(float)), rtol=4e-7)
    assert apply_exp(np.array([0, -88, -1e30], np.float32)).tolist() == [1, 0, 0]


@pytest.mark.parametrize("kernel", KERNELS, ids=get_kernel_name)
@pytest.mark.parametrize(("row_count", "column_count"), [(1, 1), (17, 3), (600, 5), (70, 300), (20, 2500)])
def test_kernel_values_match_formulas(kernel, row_count, column_count):
    rows = np.random.default_rng(0).normal(size=(row_count, column_count)) * 2 / np.sqrt(column_count)
    points = InputSpace(kernel, np.zeros(column_count)).transform(rows)
    support = points[:7]
    values = compute_kernel_sums(build_panels(points), [(kernel.spec, support, np.eye(len(support)))])[:, :row_count]
    assert_allclose(values, compute_kernel_matrix(kernel, rows[:7], rows), rtol=1e-5, atol=3e-6)


@pytest.mark.parametrize("kernel", KERNELS, ids=get_kernel_name)
def test_decision_is_bit_identical_in_any_batch(kernel):
    machine = fit_svm(*make_two_classes(90, 40), kernel, 1.0)
    rows = make_two_classes(2000, 40, seed=1)[0]
    batches = [machine.decision(batch) for batch in np.split(rows, [0, 1, 2, 19, 700])]
    assert_array_equal(np.concatenate(batches), machine.decision(rows))


@pytest.mark.parametrize("column_count", [10, 53, 400])
@pytest.mark.parametrize("cluster_distance", [0, 3.5, 1000])
def test_quick_decision_matches_formula_in_any_batch(column_count, cluster_distance):
    rows = np.random.default_rng(0).normal(size=(300, column_count)) / column_count**0.5 + 1e6
    rows[:60, 0] += cluster_distance
    machine = fit_svdd(rows, Kernel(), 0.3)
    expected = 2 * np.exp(-cdist(rows, rows, "sqeuclidean")) @ machine.coefficients + machine.offset
    scores = machine.decision(rows, quick=True)
    assert_allclose(scores, expected, atol=1e-5)
    assert_array_equal(scores[:70], [machine.decision(row[None], quick=True)[0] for row in rows[:70]])
    assert machine.decision(np.full((1, column_count), 1e30), quick=True) == machine.offset


def test_from_width_sets_gamma():
    assert Kernel.from_width("rbf", 2).gamma == 1 / 8
    assert Kernel.from_width("exponential", 3).gamma == Kernel.from_width("laplacian", 18).gamma == 1 / 18


@pytest.mark.parametrize(
    "parameters", [{"name": "cubic"}, {"gamma": 0}, {"gamma": np.nan}, {"degree": 2.5}, {"coef0": np.inf}, {"power": 3}]
)
def test_kernel_error_names_invalid_parameter(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters)).replace("name", "unknown kernel")):
        Kernel(**parameters)


def test_svm_package_does_not_import_scikit_learn():
    subprocess.run([sys.executable, "-c", "import sys, oddhost.svm; assert 'sklearn' not in sys.modules"], check=True)
