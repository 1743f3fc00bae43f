import tracemalloc

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import scale

from oddhost.estimators import UFKLDA, UFLDA
from oddhost.estimators.criteria import separation
from oddhost.estimators.datasets import make_artificial
from oddhost.estimators.discriminant import SmallClusterWarning

ROWS, CLASSES = make_artificial("easy_doughnut", 400, noise=0.2, random_state=0)


@pytest.mark.parametrize("objective", ["ridge", "published"])
@pytest.mark.parametrize("offset", [0, 1e9])
def test_transform_separates_held_out_doughnut_rows(objective, offset):
    model = UFKLDA(2, objective=objective, random_state=0).fit(ROWS[:200] + offset)
    assert separation(model.transform(ROWS[200:] + offset), CLASSES[200:]).eta > 0.9


def test_linear_kernel_matches_uflda():
    rows = scale(make_artificial("four_gauss", random_state=0)[0])
    kernel = UFKLDA(4, kernel="linear", random_state=0).fit(rows)
    linear = UFLDA(4, r=1, ridge=0.01, random_state=0).fit(rows)
    assert kernel.objective_ == pytest.approx(linear.objective_)
    assert np.allclose(np.abs(kernel.transform(rows)), np.abs(linear.transform(rows)))


def test_published_objective_uses_kernel_matrix_columns():
    model = UFKLDA(2, objective="published", gamma=0.1, random_state=0).fit(ROWS[:60])
    columns = rbf_kernel(ROWS[:60], gamma=0.1)
    within = sum(
        np.mean(mask) * np.cov(columns[mask].T, bias=True) for mask in (model.labels_ == 0, model.labels_ == 1)
    )
    between = np.cov(columns.T, bias=True) - within
    expected = np.trace(np.linalg.solve((within + np.diag(within.diagonal())) / 2, between))
    assert model.objective_ == pytest.approx(expected, rel=1e-4)


def test_single_outlier_dominates_only_published_objective():
    rows = np.vstack([ROWS[:199], np.full(12, 100)])
    assert adjusted_rand_score(CLASSES[:199], UFKLDA(2, random_state=0).fit(rows).labels_[:199]) == 1
    with pytest.warns(SmallClusterWarning, match="only 1 of 200"):
        UFKLDA(2, objective="published", random_state=0).fit(rows)


@pytest.mark.parametrize("max_samples", [100, 2000])
def test_extra_components_have_own_names_and_are_uncorrelated(max_samples):
    model = UFKLDA(2, 4, max_samples=max_samples, random_state=0).fit(ROWS)
    features = model.transform(ROWS)
    assert model.get_feature_names_out().tolist() == ["ufklda0", "ufklda_pc0", "ufklda_pc1", "ufklda_pc2"]
    assert np.allclose(features.mean(axis=0), 0)
    assert np.allclose(features.T @ features / len(ROWS), np.eye(4))


def test_fit_on_100_000_rows_bounds_memory():
    rows, classes = make_artificial("easy_doughnut", 100_000, random_state=0)
    tracemalloc.start()
    features = UFKLDA(2, random_state=0).fit_transform(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6  # The embedded rows alone would take 205 MB.
    assert separation(features, classes).eta > 0.9


@pytest.mark.filterwarnings("ignore::oddhost.estimators.discriminant.SmallClusterWarning")
@pytest.mark.parametrize("model", [UFLDA(), UFKLDA(), UFKLDA(objective="published")], ids=repr)
@pytest.mark.parametrize("distinct_count", [2, 3, 7])
def test_few_distinct_rows_give_unit_variance_features(model, distinct_count):
    rows = np.tile(ROWS[:distinct_count], (30, 1))
    assert np.allclose(model.set_params(random_state=0).fit_transform(rows).std(axis=0), 1)


def test_fit_warns_at_max_iter():
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        UFKLDA(2, n_init=1, max_iter=1, random_state=0).fit(ROWS)


@pytest.mark.parametrize(
    "parameters",
    [{"objective": "x"}, {"kernel": "x"}, {"gamma": -1}, {"gamma": None}, {"ridge": -1}, {"n_clusters": 0}, {"r": 2}],
)
def test_fit_error_names_invalid_parameter(parameters):
    with pytest.raises(ValueError, match=f"^{next(iter(parameters))} must"):
        UFKLDA(**parameters).fit(ROWS)


def test_fit_rejects_identical_rows():
    with pytest.raises(ValueError, match="all rows of X are the same"):
        UFKLDA().fit(np.ones((20, 3)))
