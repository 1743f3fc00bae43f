import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from oddhost.svm import Kernel, WarmSVDD, WarmSVM, fit_svdd, fit_svm
from tests.svm.reference import CONVEX_KERNELS, DenseProblem, make_two_classes

RBF = Kernel("rbf", 0.3)
update_sizes = st.lists(st.tuples(st.integers(0, 25), st.integers(0, 25)), min_size=1, max_size=8)


@given(update_sizes, st.sampled_from(CONVEX_KERNELS), st.sampled_from([0, 2000, 10**6]))
def test_warm_fits_stay_optimal_as_rows_are_added_and_removed(updates, kernel, cache_bytes):
    (rows, signs), rng = make_two_classes(240), np.random.default_rng(0)
    weights, negative = rng.uniform(0.5, 2, 240), np.arange(240) % 11 == 5
    indices, next_index, options = np.arange(30), 30, {"tolerance": 1e-6, "cache_bytes": cache_bytes}
    svdd = WarmSVDD(rows[:30], kernel, 0.2, negative=negative[:30], weights=weights[:30], **options)
    svm = WarmSVM(rows[:30], signs[:30], kernel, weights[:30], **options)
    for added_count, removed_count in updates:
        new_indices = np.arange(next_index, next_index + added_count)
        retire = 2 + rng.permutation(len(indices) - 2)[:removed_count]
        svdd.update(rows[new_indices], negative=negative[new_indices], weights=weights[new_indices], retire=retire)
        svm.update(rows[new_indices], signs[new_indices], weights[new_indices], retire=retire)
        indices, next_index = np.append(np.delete(indices, retire), new_indices), next_index + added_count
        current_rows = rows[indices]
        DenseProblem.for_svdd(current_rows, kernel, 0.2, negative[indices], weights[indices]).assert_solved_by(
            svdd.machine.coefficients, 1e-3
        )
        DenseProblem.for_svm(current_rows, signs[indices], kernel, weights[indices]).assert_solved_by(
            svm.machine.coefficients, 1e-3
        )
        for warm in svdd, svm:
            assert_array_equal(warm.rows, current_rows)
            assert_allclose(warm.machine.decision(current_rows), warm.machine.fitted, atol=1e-3)


@pytest.mark.parametrize("row_count", [2000, 5000])
def test_sliding_window_matches_cold_fit_in_fewer_iterations(row_count):
    rows, signs = make_two_classes(row_count + 40)
    warm, iteration_counts = WarmSVM(rows[:row_count], signs[:row_count], RBF, 1), []
    for index in range(row_count, row_count + 40):
        warm.update(rows[[index]], signs[index], 1, retire=0)
        iteration_counts.append(warm.machine.iterations)
    cold = fit_svm(rows[40:], signs[40:], RBF, 1)
    assert_allclose(warm.machine.fitted, cold.fitted, atol=0.01)
    assert np.mean(iteration_counts) < cold.iterations / 4


def test_warm_svdd_recentres_after_level_shift():
    rows = make_two_classes(300)[0]
    rows[50:] += 1e9
    warm = WarmSVDD(rows[:50], RBF, 0.2, tolerance=1e-6)
    for row in rows[50:]:
        warm.update([row], retire=0)
    assert_allclose(warm.machine.fitted, fit_svdd(rows[-50:], RBF, 0.2, tolerance=1e-6).fitted, atol=1e-5)


def test_warm_svdd_keeps_state_after_rejected_update_and_deepcopy():
    rows = make_two_classes(60)[0]
    warm = WarmSVDD(rows[:50], RBF, 0.2, tolerance=1e-7)
    clone, earlier_machine = copy.deepcopy(warm), warm.machine
    earlier_decisions = earlier_machine.decision(rows)
    with pytest.raises(ValueError, match="finite"):
        warm.update(rows[:1] * np.nan, retire=0)
    with pytest.raises(ValueError, match="needs a row"):
        warm.update(rows[:0], retire=range(50))
    with pytest.raises(ValueError, match="integer row indices"):
        warm.update(rows[:1], retire=0.5)
    with pytest.raises(IndexError):
        warm.update(rows[:1], retire=50)
    for fit in warm, clone:
        fit.update(rows[50:], retire=range(10))
        assert_allclose(fit.machine.fitted, fit_svdd(rows[10:], RBF, 0.2, tolerance=1e-7).fitted, atol=1e-5)
    assert_array_equal(earlier_machine.decision(rows), earlier_decisions)
