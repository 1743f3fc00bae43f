import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from oddhost.estimators import BayesianEnsemble


def make_two_blobs(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(600, 4)) + rng.choice([-4, 4], (600, 1))


def test_single_submodel_gives_smoothed_frequencies():
    rows, expected = make_two_blobs(0), 0
    for column in rows.T:
        counts, edges = np.histogram(column, 10)
        expected += np.log((counts[np.digitize(column, edges[1:-1])] + 1) / (600 + 12))
    detector = BayesianEnsemble(n_submodels=1).fit(rows)
    np.testing.assert_allclose(detector.score_samples(rows), expected)
    assert detector.score_samples([[99, -99, 1e300, -1e300]]) == pytest.approx(4 * np.log(1 / 612))


@pytest.mark.parametrize("seed", range(5))
def test_em_objective_never_decreases(seed):
    objectives = BayesianEnsemble(tol=1e-6, max_iter=5000, random_state=seed).fit(make_two_blobs(seed)).objectives_
    assert len(objectives) > 5
    assert np.diff(objectives).min() > -1e-12


def test_mixture_detects_unusual_combination_of_common_values():
    detector = BayesianEnsemble(random_state=0).fit(make_two_blobs(0))
    assert detector.predict([[4, 4, 4, 4], [4, -4, 4, -4]]).tolist() == [1, -1]
    assert (detector.predict(make_two_blobs(0)) < 0).mean() == pytest.approx(0.05, abs=0.002)


@pytest.mark.parametrize(("rule", "novel_prediction"), [("default", -1), ("published", 1)])
def test_tree_needs_both_classes_and_default_rule_still_detects_novel_faults(rule, novel_prediction):
    detector = BayesianEnsemble(rule=rule, random_state=0).fit(make_two_blobs(0), labels=np.ones(600))
    assert detector.tree_ is None
    detector.partial_fit(np.tile([9.0, 4, 4, 4], (20, 1)), labels=[-1] * 20)
    assert detector.predict([[9, 4, 4, 4], [4, 4, 4, 4], [-50] * 4]).tolist() == [-1, 1, novel_prediction]


def test_em_warns_at_max_iter():
    with pytest.warns(ConvergenceWarning):
        BayesianEnsemble(max_iter=2, tol=0, random_state=0).fit(make_two_blobs(0))


def test_tree_is_refitted_after_one_anomaly_or_enough_normal_rows():
    rows = np.random.default_rng(0).normal(size=(1100, 2))
    detector = BayesianEnsemble(random_state=0).fit(rows[:1000]).partial_fit([[9, 9]], labels=[-1])
    trees = [detector.tree_, *(detector.partial_fit([row], labels=[1]).tree_ for row in rows[1000:])]
    assert len(set(map(id, trees))) == 1 + 100 // 30
    assert detector.partial_fit([[-9, 9]], labels=[-1]).tree_ is not trees[-1]
