"""HAD's blend, admission and eviction rules, and the query rule."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddhost.svm.learning_rules import (
    Credibility,
    compute_blend_weights,
    compute_query_costs,
    select_new_samples,
    select_retained_samples,
)


@pytest.mark.parametrize(("anomaly_fraction", "expected"), [(0, 0.8), (0.05, 0.375), (0.1, -0.05), (0.4, -0.05)])
def test_blend_weights_combine_opposite_decisions(anomaly_fraction, expected):
    one_class_weight, two_class_weight = compute_blend_weights(0.8, 0.9, anomaly_fraction)
    assert one_class_weight - two_class_weight == pytest.approx(expected)


def test_credibility_is_zero_for_always_predicting_normal():
    credibility = Credibility()
    for anomalous in [False] * 98 + [True] * 98:
        credibility.record_prediction(anomalous, is_correct=not anomalous)
    credibility.record_prediction(True, is_correct=False)
    assert credibility.compute_score() == 0


def test_select_new_samples_admits_anomalies_errors_and_margin_rows():
    anomalous, is_misclassified = np.array([1, 0, 0, 0], bool), np.array([0, 1, 0, 0], bool)
    decisions = np.array([-2, 2, 0.5, 2.0])
    assert select_new_samples(anomalous, is_misclassified, decisions, 0.1).tolist() == [True, True, True, False]
    assert select_new_samples(anomalous, is_misclassified, decisions, 0.5).tolist() == [False, True, True, False]


@given(st.lists(st.tuples(st.floats(-1, 5), st.booleans()), min_size=1, max_size=40), st.integers(1, 30))
def test_select_retained_samples_keeps_capacity_and_prefers_support_vectors(rows, capacity):
    margins, is_support = map(np.array, zip(*rows, strict=True))
    is_retained = select_retained_samples(margins, is_support, capacity)
    assert is_retained.sum() <= capacity
    is_interior = ~is_support & (margins >= margins.max() / 2)
    assert is_retained.all() if len(rows) <= capacity else not (is_retained & is_interior).any()


def test_query_costs_weigh_closeness_against_neighbour_labels():
    decisions, neighbours = np.array([-0.5, 0.1, 1.0]), np.array([[-1, -1], [0, 0], [1, 1]], np.int8)
    assert compute_query_costs(decisions, neighbours, 1).argmin() == 1
    assert compute_query_costs(decisions, neighbours, 0).tolist() == [0, 0.5, 1]
