import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.svm import SVC

from oddhost.estimators import SVM


def make_classes(row_count, class_count):
    rng = np.random.default_rng(0)
    class_indices = np.minimum(rng.integers(class_count + 1, size=row_count), class_count - 1)
    return 0.7 * rng.normal(size=(class_count, 10))[class_indices] + rng.normal(size=(row_count, 10)), np.array(
        [*"abcd"]
    )[class_indices]


def assert_matches_cold_fit(model, X, y, weights=None):
    cold = clone(model).fit(X, y, weights)
    assert_allclose(model.decision_function(X), cold.decision_function(X), atol=2e-3)
    assert_array_equal(model.support_vectors_, X[model.support_])


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
@pytest.mark.parametrize("class_weight", [None, "balanced", {"a": 3}])
def test_results_match_svc(class_count, kernel, class_weight):
    X, y = make_classes(150, class_count)
    weights = np.random.default_rng(1).uniform(0.5, 2, len(X))
    model, reference = (
        estimator_class(kernel=kernel, class_weight=class_weight, tol=1e-6).fit(X, y, weights)
        for estimator_class in (SVM, SVC)
    )
    assert_array_equal(model.predict(X), reference.predict(X))
    assert_allclose(model.decision_function(X), reference.decision_function(X), atol=1e-3)
    for name in ["support_", "n_support_", "dual_coef_", "intercept_"] + ["coef_"] * (kernel == "linear"):
        assert_allclose(getattr(model, name), getattr(reference, name), atol=5e-3, err_msg=name)
    assert model.n_iter_.shape == reference.n_iter_.shape


def test_two_points_give_identity_decision():
    assert_allclose(SVM(kernel="linear", C=0.5).fit([[-1], [1]], [-1, 1]).decision_function([[-3], [0.5]]), [-3, 0.5])


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("class_weight", [None, "balanced", {"a": 3}])
def test_sliding_window_matches_cold_fit_across_pickling(class_count, class_weight):
    X, y = make_classes(900, class_count)
    model = SVM(gamma=0.1, class_weight=class_weight, max_rows=700, tol=1e-5, decision_function_shape="ovo")
    model.fit(X[:690], y[:690])
    for new in range(690, 900):
        model.partial_fit(X[new : new + 1], y[new : new + 1])
        model = pickle.loads(pickle.dumps(model)) if new == 800 else model
    assert_matches_cold_fit(model, X[200:], y[200:])


@pytest.mark.parametrize("class_count", [2, 4])
def test_random_updates_match_cold_fit(class_count):
    (X, y), rng = make_classes(600, class_count), np.random.default_rng(2)
    weights, current = rng.choice([0, 1, 1, 2.5], 600), np.arange(100)
    model = SVM(gamma=0.1, tol=1e-5, decision_function_shape="ovo").fit(X[current], y[current], weights[current])
    for step in range(200):
        new, retire = rng.integers(600, size=rng.integers(3)), rng.choice(len(current), rng.integers(3))
        model.partial_fit(X[new], y[new], sample_weight=weights[new], retire=retire)
        current = np.concatenate((np.delete(current, retire), new))
        if step % 20 == 19:
            assert_matches_cold_fit(model, X[current], y[current], weights[current])


def test_partial_fit_adds_and_empties_classes():
    X, y = make_classes(90, 3)
    model = SVM(gamma=0.1, tol=1e-5).partial_fit(X[y == "c"], y[y == "c"])
    assert set(model.predict(X)) == {"c"}
    model.partial_fit(X[y != "c"], y[y != "c"])
    order = np.argsort(y != "c", kind="stable")
    assert_matches_cold_fit(model, X[order], y[order])
    model.partial_fit(X[:0], y[:0], retire=range(np.sum(y == "c")))
    assert model.classes_.tolist() == ["a", "b", "c"]
    assert_array_equal(model.predict(X), clone(model).fit(X[y != "c"], y[y != "c"]).predict(X))


def test_rejected_update_adds_no_class():
    X, y = make_classes(60, 2)
    model = SVM(gamma=0.1, tol=1e-5).fit(X[:59], y[:59])
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit(X[:1] * np.nan, ["A"])
    assert_matches_cold_fit(model.partial_fit(X[59:], y[59:]), X, y)


@pytest.mark.parametrize(
    "parameters", [{"C": 0}, {"class_weight": "a"}, {"class_weight": {"z": 2}}, {"decision_function_shape": "a"}]
)
def test_fit_error_names_invalid_parameter(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        SVM(**parameters).fit(*make_classes(30, 2))
