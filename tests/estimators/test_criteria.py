import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, OneClassSVM

from oddhost.estimators import criteria
from oddhost.estimators.criteria import sensitivity, separation, specificity

ROWS, CLASSES = load_iris(return_X_y=True)


@pytest.mark.parametrize("scale", [1, 1e-9, 1e9])
def test_separation_matches_worked_example_at_any_scale(scale):
    result = separation(np.array([[0], [2], [4], [6]]) * scale, list("aabb"))
    assert (result.within / scale**2, result.between / scale**2, result.eta) == pytest.approx((1, 4, 0.8))


def test_separation_total_is_half_mean_squared_distance():
    assert sum(separation(ROWS, CLASSES)) == pytest.approx(cdist(ROWS, ROWS, "sqeuclidean").mean() / 2)


def test_whitened_eta_ignores_scale_duplicate_and_constant_columns():
    eta = separation(ROWS, CLASSES, whiten=True).eta
    padded = np.column_stack([ROWS * [1e9, 1, 1e-6, 3], ROWS[:, 0], np.full(150, 0.1)])
    assert separation(padded, CLASSES, whiten=True).eta == pytest.approx(eta)
    assert 0 < eta <= 2 / 4
    assert np.isnan(separation(np.full((150, 1), 0.1), CLASSES, whiten=True).eta)


def test_rates_with_constant_alarm_and_empty_denominators():
    assert (sensitivity([0, 1, 2], [1, 1, 1]), specificity([0, 1, 2], [1, 1, 1])) == (1, 0)
    assert np.isnan(sensitivity([0, 0], [0, 1]))
    assert np.isnan(specificity([1, 1], [0, 1]))


@pytest.mark.parametrize(("normal", "anomaly"), [(1, -1), ("ok", "leak")])
def test_rates_require_normal_for_negative_or_string_labels(normal, anomaly):
    y_true, y_pred = [normal, anomaly, anomaly], [normal, normal, anomaly]
    assert (sensitivity(y_true, y_pred, normal=normal), specificity(y_true, y_pred, normal=normal)) == (0.5, 1)
    with pytest.raises(ValueError, match="normal is required"):
        sensitivity(y_true, y_pred)


def test_scorers_distinguish_detector_from_classifier():
    detector, signs = make_pipeline(OneClassSVM(nu=0.1)).fit(ROWS[:50]), np.where(CLASSES == 0, 1, -1)
    assert criteria.sensitivity_scorer(detector, ROWS, signs) == 1
    assert criteria.specificity_scorer(detector, ROWS, signs) == np.mean(detector.predict(ROWS[:50]) == 1)
    assert criteria.specificity_scorer(SVC().fit(ROWS, CLASSES), ROWS, CLASSES) == 1
    with pytest.raises(ValueError, match="-1 for anomalies"):
        criteria.sensitivity_scorer(detector, ROWS, CLASSES > 0)


@pytest.mark.parametrize(
    ("scorer", "expected_components"),
    [(criteria.eta_scorer, 1), (criteria.neg_within_scorer, 1), (criteria.between_scorer, 3)],
)
def test_feature_scorers_select_best_grid_point(scorer, expected_components):
    order = np.random.default_rng(0).permutation(150)
    search = GridSearchCV(PCA(), {"n_components": [2, 1, 3]}, scoring=scorer).fit(ROWS[order], CLASSES[order])
    assert search.best_params_ == {"n_components": expected_components}
