import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.svm import OneClassSVM

from oddhost.estimators import SVDD

X = np.random.default_rng(0).normal(size=(1000, 12)) + 1
PROBES = X[::7] * 1.1


def assert_matches_cold_fit(model, rows, **fit_arguments):
    cold = clone(model).set_params(gamma=model.kernel_.gamma).fit(rows, **fit_arguments)
    expected = cold.decision_function(PROBES)
    assert model.n_rows_ == len(rows)
    assert_allclose(model.decision_function(PROBES), expected, atol=1e-3 * expected.std())
    assert_array_equal(model.support_vectors_, rows[model.support_])


def test_gaussian_decision_is_multiple_of_one_class_svm():
    weights = np.random.default_rng(1).integers(1, 4, len(X))
    model, reference = (
        estimator_class(nu=0.1, tol=1e-5).fit(X, sample_weight=weights) for estimator_class in (SVDD, OneClassSVM)
    )
    factor = 2 / (0.1 * weights.sum())
    assert_allclose(model.decision_function(PROBES), factor * reference.decision_function(PROBES), atol=1e-5)
    assert_allclose(model.score_samples(PROBES), factor * reference.score_samples(PROBES), atol=1e-5)
    assert model.gap_ <= 1e-5


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "exponential", "log", "linear", "poly"])
def test_nu_is_between_outlier_and_support_fractions(kernel):
    model = SVDD(nu=0.2, kernel=kernel, tol=1e-5).fit(X)
    values = model.decision_function(X)
    assert np.mean(values < -1e-3 * values.std()) <= 0.2 <= len(model.support_) / len(X)


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
def test_fitted_attributes_reproduce_decision(kernel):
    model = SVDD(kernel=kernel, gamma=0.05).fit(X)
    kernel_parameters = {"metric": kernel, "filter_params": True, "gamma": 0.05, "coef0": 0}
    values = (
        pairwise_kernels(PROBES, model.support_vectors_, **kernel_parameters) @ model.dual_coef_[0] + model.intercept_
    )
    self_kernel = 0 if kernel == "rbf" else pairwise_kernels(PROBES, **kernel_parameters).diagonal()
    assert_allclose(model.decision_function(PROBES), values - self_kernel, atol=1e-4)


def test_labelled_anomaly_is_excluded():
    rows, labels = np.vstack([X[:200, :2], [1, 1]]), [0] * 200 + [-1]
    assert SVDD(gamma=0.5).fit(rows[:-1]).decision_function(rows[-1:]) > 0
    model = SVDD(gamma=0.5).fit(rows, labels=labels)
    assert model.support_[-1] == 200
    assert model.dual_coef_[0, -1] < 0
    assert model.decision_function(rows[-1:]) < 1e-4


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_sliding_window_matches_cold_fit_across_pickling(kernel):
    labels = np.where(np.arange(len(X)) % 97 == 0, -1, 0)
    model = SVDD(kernel=kernel, nu=0.2, max_rows=600, tol=1e-5).fit(X[:700], labels=labels[:700])
    for index in range(700, 1000):
        model.partial_fit(X[index : index + 1], labels=labels[index : index + 1])
        model = pickle.loads(pickle.dumps(model)) if index == 850 else model
    assert_matches_cold_fit(model, X[400:], labels=labels[400:])


def test_partial_fit_retires_rows_by_index():
    rows = X[:100].copy()
    model = SVDD(tol=1e-5).fit(rows)
    rows[:] = 0
    model.partial_fit(X[100:110], retire=[3, -1, 3]).partial_fit(X[:0], retire=0)
    assert_matches_cold_fit(model, np.delete(X[:110], [0, 3, 99], axis=0))


def test_stream_may_start_with_one_row_and_change_parameters():
    model = SVDD(tol=1e-5)
    for row in X[:128]:
        model.partial_fit(row[None])
    assert model.kernel_.gamma == pytest.approx(1 / (12 * X[:128].var()))
    assert_matches_cold_fit(model.set_params(nu=0.4).partial_fit(X[128:130]), X[:130])


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        (np.full((1, 12), np.nan), {}, "NaN"),
        (X[:1, :5], {}, "5 features"),
        (X[:1], {"retire": [50]}, "into the 50 training rows"),
        (X[:1], {"labels": [2]}, "labels must be"),
        (X[:1], {"labels": [-1], "retire": range(50)}, "not negative"),
        (X[:0], {"retire": range(50)}, "needs a row"),
    ],
)
def test_rejected_update_keeps_training_rows(rows, arguments, message):
    model = SVDD(tol=1e-5).fit(X[:50])
    with pytest.raises(ValueError, match=message):
        model.partial_fit(rows, **arguments)
    assert_matches_cold_fit(model.partial_fit(X[50:51]), X[:51])


@pytest.mark.parametrize(
    "parameters", [{"nu": 0}, {"nu": "a"}, {"gamma": -1}, {"gamma": "a"}, {"kernel": "a"}, {"tol": 0}, {"max_rows": 0}]
)
def test_fit_error_names_invalid_parameter(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        SVDD(**parameters).fit(X)


def test_fit_warns_at_max_iter_and_for_sigmoid_kernel():
    with pytest.warns(ConvergenceWarning):
        SVDD(max_iter=2).fit(X)
    with pytest.warns(UserWarning, match="indefinite"):
        SVDD(kernel="sigmoid").fit(X)


def test_array_fast_path_still_checks_feature_names():
    model = SVDD().fit(pd.DataFrame(X).add_prefix("m"))
    with pytest.warns(UserWarning, match="valid feature names"):
        model.predict(X)
    assert not hasattr(model.fit(X), "feature_names_in_")


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "exponential"])
def test_median_gamma_is_scale_invariant(kernel):
    unscaled, scaled = (
        SVDD(kernel=kernel, gamma="median").fit(scale * X).decision_function(scale * X) for scale in (1, 1000)
    )
    assert_allclose(unscaled, scaled, atol=1e-2 * np.abs(unscaled).max())
