import numpy as np
import pandas as pd
import pytest
from scipy.stats import entropy, rankdata
from sklearn.metrics import mutual_info_score

from oddhost.estimators import MRMR
from oddhost.estimators.mrmr import MutualInformation, bin_by_quantiles


def make_metrics(seed, row_count=301, column_count=19):
    """Generate correlated columns, every third of which is rounded so that it has ties."""
    rng = np.random.default_rng(seed)
    classes = rng.integers(3, size=row_count)
    loads = rng.normal(size=(row_count, 4)) + rng.normal(size=(3, 4))[classes]
    rows = loads[:, rng.integers(4, size=column_count)] + rng.normal(size=(row_count, column_count)) * rng.random(
        column_count
    )
    rows[:, ::3] = rows[:, ::3].round()
    return rows, classes


def compute_reference_bins(rows, n_bins):
    return (n_bins * (2 * rankdata(rows, axis=0) - 1) // (2 * len(rows))).astype(int)


@pytest.mark.parametrize("row_count", [1, 2, 7, 100, 301])
@pytest.mark.parametrize("n_bins", [2, 10, 256])
def test_bin_by_quantiles_uses_middle_rank(row_count, n_bins):
    rows, _ = make_metrics(row_count, row_count)
    assert np.array_equal(bin_by_quantiles(rows, n_bins), compute_reference_bins(rows, n_bins))


@pytest.mark.parametrize(("row_count", "column_count"), [(3, 2), (1500, 5), (90, 130)])
def test_mutual_information_matches_scikit_learn(row_count, column_count):
    rows, classes = make_metrics(0, row_count, column_count)
    rows[:, 0] = 1  # A constant column is the worst case for overflow of the uint8 counters.
    bins = bin_by_quantiles(rows, 10)
    expected = [mutual_info_score(classes, column) for column in bins.T]
    assert MutualInformation(bins).compute_with(classes) == pytest.approx(expected, abs=1e-12)


def test_mutual_information_with_itself_is_entropy():
    bins = bin_by_quantiles(make_metrics(0)[0], 10)
    assert MutualInformation(bins).compute_with(bins[:, 3])[3] == pytest.approx(entropy(np.bincount(bins[:, 3])))


@pytest.mark.parametrize("seed", range(3))
def test_selection_matches_reference_greedy_rule(seed):
    rows, classes = make_metrics(seed, column_count=10)
    bins = compute_reference_bins(rows, 10).T
    relevance = [mutual_info_score(classes, column) for column in bins]
    selected = [np.argmax(relevance)]
    while len(selected) < 5:
        remaining = [i for i in range(10) if i not in selected]
        scores = [relevance[i] - np.mean([mutual_info_score(bins[i], bins[j]) for j in selected]) for i in remaining]
        selected.append(remaining[np.argmax(scores)])
    assert MRMR(5).fit(rows, classes).selected_.tolist() == selected


def test_published_rule_selects_duplicates_together():
    rows, classes = make_metrics(1, column_count=8)
    rows = np.hstack([rows, rows])
    bins = compute_reference_bins(rows, 10).T
    cost = np.array([np.mean([mutual_info_score(a, b) for b in bins]) - mutual_info_score(a, classes) for a in bins])
    is_selected = MRMR(max_cost=0.15).fit(rows, classes).get_support()
    assert np.array_equal(is_selected, (cost - cost.min()) / np.ptp(cost) <= 0.15)
    assert np.array_equal(is_selected[:8], is_selected[8:])


@pytest.mark.parametrize("sign", [1, -1])
def test_selection_detects_rare_step_from_minimum_or_maximum(sign):
    is_faulty = np.arange(1000) < 10
    rows = np.column_stack([np.zeros(1000), np.random.default_rng(0).random(1000), sign * is_faulty])
    assert MRMR().fit(rows, is_faulty).selected_.tolist() == [2, 1]


@pytest.mark.parametrize("y", [None, ["ok"] * 200])
def test_selection_without_two_classes_removes_only_constants_and_duplicates(y):
    load, other = np.random.default_rng(0).random((2, 200))
    spiked = np.where(load == load.max(), 9, load)
    frame = pd.DataFrame({"flat": 0.1, "busy": load, "idle": 100 - 100 * load, "spiked": spiked, "other": other})
    assert MRMR(1).fit(frame, y).get_feature_names_out().tolist() == ["busy", "spiked", "other"]


@pytest.mark.parametrize(
    "parameters", [{"n_features_to_select": 0}, {"n_bins": 257}, {"n_bins": 2.5}, {"max_cost": np.nan}]
)
def test_fit_error_names_invalid_parameter(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        MRMR(**parameters).fit(*make_metrics(0))
