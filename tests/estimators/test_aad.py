import numpy as np
import pytest
from sklearn.svm import OneClassSVM

from oddhost.estimators import AAD


def make_gaussian_rows(row_count, seed=0):
    return np.random.default_rng(seed).normal(size=(row_count, 3))


def test_aad_without_labels_matches_one_class_svm():
    rows = make_gaussian_rows(400)
    expected = OneClassSVM(nu=0.1, gamma=0.3, tol=1e-6).fit(rows).decision_function(rows) * 2 / 40
    np.testing.assert_allclose(AAD(nu=0.1, gamma=0.3).fit(rows).decision_function(rows), expected, atol=2e-4)


@pytest.mark.parametrize(("row_count", "outlier_fraction"), [(100, 0.909), (1000, 0.5), (9000, 0.1)])
def test_aad_published_cost_sets_outlier_fraction_by_row_count(row_count, outlier_fraction):
    detector = AAD(rule="published", window=row_count).fit(make_gaussian_rows(row_count))
    assert detector.nu_ == pytest.approx(outlier_fraction, abs=0.001)
    assert (detector.predict(make_gaussian_rows(row_count)) < 0).mean() == pytest.approx(outlier_fraction, abs=0.02)


def test_aad_published_step_is_same_for_misses_and_false_alarms():
    for row, label in ([0, 0, 0], -1), ([9, 9, 9], 1):
        detector = AAD(rule="published", gamma=0.2, gamma_step=0.1, cost_step=0.002).fit(make_gaussian_rows(1000))
        detector.partial_fit([row], labels=[label])
        assert (detector.gamma_, detector.nu_) == pytest.approx((0.18, 0.25))


def test_aad_searches_only_after_misclassifications():
    detector, rows = AAD().fit(make_gaussian_rows(300)), 1.5 * make_gaussian_rows(200, seed=1)
    detector.partial_fit(rows, labels=detector.predict(rows))
    detector.partial_fit(rows[:9], labels=-detector.predict(rows[:9]))
    assert (detector.n_searches_, detector.nu_) == (0, 0.05)
    detector.partial_fit(rows[9:10], labels=-detector.predict(rows[9:10]))
    assert detector.n_searches_ == 1


def test_aad_search_recovers_from_bad_start_within_gamma_bounds():
    detector = AAD(nu=0.8, gamma=0.1).fit(make_gaussian_rows(300))
    labels = np.where(np.arange(200) % 10, 1, -1)
    for seed in range(1, 15):
        detector.partial_fit(make_gaussian_rows(200, seed) + 4.0 * (labels < 0)[:, None], labels=labels)
        assert 0.1 / 64 <= detector.gamma_ <= 0.1 * 64
    assert detector.nu_ <= 0.1


def test_aad_weights_audited_rows_by_inverse_labelling_rate():
    detector, rows = (
        AAD(patience=10**6, refit_every=4000, random_state=0).fit(make_gaussian_rows(500)),
        make_gaussian_rows(4000, seed=1),
    )
    is_predicted_normal, is_audited = detector.predict(rows) > 0, detector.wants_audit(rows)
    assert not (is_audited & ~is_predicted_normal).any()
    assert is_audited[is_predicted_normal].mean() == pytest.approx(0.05, abs=0.012)
    np.testing.assert_array_equal(detector.wants_audit(rows[100:]), is_audited[100:])
    training_window = detector._window
    detector.partial_fit(rows, labels=(is_audited | ~is_predicted_normal).astype(int))
    assert detector._labelled_rows.alarms.mean() > 0.4
    specificity = detector._evaluate_candidate(training_window, detector._labelled_rows, 1.0, 0.05)
    assert specificity == pytest.approx(is_predicted_normal.mean(), abs=0.03)
