import numpy as np
import pytest

from oddhost.estimators import HAD
from oddhost.estimators.had import MAX_EXAMPLES_PER_FAULT, MAX_FAULT_NAMES
from oddhost.papers.streams import make_workload_stream
from oddhost.svm.learning_rules import compute_blend_weights


def make_gaussian_rows(row_count, center=(0, 0), seed=0):
    return np.random.default_rng(seed).normal(size=(row_count, 2)) + center


@pytest.mark.parametrize(("anomaly_fraction", "expected"), [(0, 0.8), (0.05, 0.375), (0.1, -0.05)])
def test_blend_weights_match_equation_58(anomaly_fraction, expected):
    assert np.dot(compute_blend_weights(0.8, 0.9, anomaly_fraction), [1, -1]) == pytest.approx(expected)


def test_only_default_rule_alarms_without_labels():
    assert HAD().fit(make_gaussian_rows(200)).predict([[9, 9]]) == -1
    assert HAD(rule="published").fit(make_gaussian_rows(200)).predict([[9, 9]]) == 1


@pytest.mark.parametrize(("rule", "credibility"), [("default", (4 / 5 + 2 / 4) / 2), ("published", 4 / 5)])
def test_credibility_counts_predictions_made_before_learning(rule, credibility):
    detector = HAD(rule=rule).fit(make_gaussian_rows(200))
    detector.partial_fit([[0, 0], [0, 0.1], [0.1, 0], [9, 9], [0.2, 0], [8, 8]], labels=[1, 1, 1, -1, -1, 0])
    assert detector.credibilities_ == pytest.approx([credibility, 0])
    assert (detector.svm_ is None) == (rule == "published")


@pytest.mark.parametrize("rule", ["default", "published"])
def test_working_set_is_bounded_when_every_row_is_support_vector(rule):
    detector = HAD(rule=rule, gamma=1e4, max_size=25)
    for rows, labels in make_workload_stream(10, seed=0):
        detector.partial_fit(rows, labels=labels)
        anomaly_count = round(detector.working_set_size_ * detector.anomaly_share_)
        assert max(anomaly_count, detector.working_set_size_ - anomaly_count) <= 25
    assert detector.working_set_size_ > 25


def test_working_set_excludes_easy_and_unlabelled_rows_after_warm_up():
    detector = HAD().fit(
        np.vstack([make_gaussian_rows(300), make_gaussian_rows(40, (8, 0))]), labels=[1] * 300 + [-1] * 40
    )
    easy_rows = make_gaussian_rows(100, seed=1)
    easy_rows = easy_rows[(detector.svm_.decision(easy_rows) > 1) & (detector.svdd_.decision(easy_rows) > 0)]
    assert len(easy_rows) > 20
    detector.partial_fit(easy_rows, labels=np.ones(len(easy_rows))).partial_fit(make_gaussian_rows(50, (4, 0)))
    assert detector.working_set_size_ == 340
    assert detector.partial_fit([[8, 0]], labels=[-1]).working_set_size_ == 341


def test_predict_fault_names_only_rows_near_examples():
    detector, probes = HAD().fit(make_gaussian_rows(300)), [[8, 0], [0, 8], [-20, -20], [0, 0]]
    assert detector.predict_fault(probes).tolist() == [None] * 4
    detector.partial_fit([[8.2, 0]], faults=["disk"])
    assert detector.predict_fault(probes).tolist() == ["disk", None, None, None]
    detector.partial_fit(make_gaussian_rows(30, (0, 8)), labels=[-1] * 30, faults=["cpu"] * 27 + [None, "", np.nan])
    assert detector.predict_fault(probes).tolist() == ["disk", "cpu", None, None]


def test_fault_names_and_examples_are_bounded():
    detector = HAD().fit(make_gaussian_rows(300))
    detector.partial_fit(make_gaussian_rows(500, (8, 0)), faults=["old"] * 500)
    assert len(detector._fault_classifier.examples_by_name["old"]) == MAX_EXAMPLES_PER_FAULT
    names = [f"fault {number}" for number in range(MAX_FAULT_NAMES + 5)]
    detector.partial_fit(make_gaussian_rows(len(names), (0, 8)), faults=names)
    assert list(detector._fault_classifier.examples_by_name) == names[5:]


@pytest.mark.parametrize(
    ("faults", "message"), [(["disk"], "each of 2 rows"), ([3, 4], "a name or None"), (["disk", None], "row 0 is")]
)
def test_fit_rejects_invalid_faults(faults, message):
    with pytest.raises(ValueError, match=message):
        HAD().fit(make_gaussian_rows(2), labels=[1, 0], faults=faults)
