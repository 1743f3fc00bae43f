import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM

from oddhost.estimators import SemiSupervisedSVDD


def make_problem(seed, row_count=30, duplicates=False):
    rows = np.random.default_rng(seed).normal(size=(row_count, 2))
    labels = np.zeros(row_count)
    labels[:4], labels[4:7] = 1, -1
    if duplicates:
        rows[10:17] = rows[:7]
    return rows, labels


def compute_kernel_matrix(rows):
    return np.exp(-0.5 * cdist(rows, rows, "sqeuclidean"))


def compute_dual_objective(rows, coefficients):
    return 1 - coefficients @ compute_kernel_matrix(rows) @ coefficients


@pytest.mark.parametrize("duplicates", [False, True])
@pytest.mark.parametrize("weight", [0.0, 0.5, 3.0, 6.0, 7.0])
@pytest.mark.parametrize("seed", range(3))
def test_primal_objective_equals_dual(seed, weight, duplicates):
    rows, labels = make_problem(seed, duplicates=duplicates)
    model = SemiSupervisedSVDD(nu=0.2, gamma=0.5, margin_weight=weight, tol=1e-5).fit(rows, labels=labels)
    b, f, margin = model.machine_.coefficients, model.decision_function(rows), model.margin_
    radius = f[0] + 1 - 2 * compute_kernel_matrix(rows)[0] @ b + b @ compute_kernel_matrix(rows) @ b
    unlabelled_loss = np.maximum(0, -f[labels == 0]).sum() / (0.2 * 27)
    labelled_loss = np.maximum(0, margin - labels * f)[labels != 0].sum()
    assert radius - weight * margin + unlabelled_loss + labelled_loss == pytest.approx(
        compute_dual_objective(rows, b), abs=1e-4
    )
    assert b.sum() == pytest.approx(1)
    assert labels @ b >= weight - 1e-4
    np.testing.assert_allclose(model.machine_.fitted, f, atol=1e-5)


@pytest.mark.parametrize("weight", [0.5, 6.0])
def test_dual_objective_matches_slsqp(weight):
    rows, labels = make_problem(0)
    kernel = compute_kernel_matrix(rows)
    reference = minimize(
        lambda b: (b @ kernel @ b, 2 * kernel @ b),
        np.full(30, 1 / 30),
        jac=True,
        method="SLSQP",
        bounds=[{0: (0, 1 / (0.2 * 27)), 1: (0, 1), -1: (-1, 0)}[label] for label in labels],
        constraints=[
            {"type": "eq", "fun": lambda b: b.sum() - 1},
            {"type": "ineq", "fun": lambda b: labels @ b - weight},
        ],
        options={"ftol": 1e-12, "maxiter": 500},
    )
    model = SemiSupervisedSVDD(nu=0.2, gamma=0.5, margin_weight=weight, tol=1e-5).fit(rows, labels=labels)
    assert compute_dual_objective(rows, model.machine_.coefficients) == pytest.approx(1 - reference.fun, abs=1e-4)


def test_fit_without_labels_matches_one_class_svm():
    rows, _ = make_problem(0, 200)
    model = SemiSupervisedSVDD(nu=0.1, gamma=0.5, margin_weight=0.5, tol=1e-5).fit(rows, np.arange(200))
    reference = OneClassSVM(nu=0.1, gamma=0.5, tol=1e-6).fit(rows)
    np.testing.assert_allclose(model.decision_function(rows), reference.decision_function(rows) / 10, atol=1e-4)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_labels_make_dense_group_anomalous(kernel):
    rows, _ = make_problem(0, 300)
    rows[:40] = rows[:40] * 0.2 + 4
    labels = np.zeros(300)
    labels[:3], labels[-3:] = -1, 1
    pipeline = make_pipeline(StandardScaler(), SemiSupervisedSVDD(kernel=kernel, nu=0.2))
    assert (pipeline.fit(rows).predict(rows[:40]) == -1).mean() < 0.9
    predictions = pipeline.fit(rows, semisupervisedsvdd__labels=labels).predict(rows)
    assert (predictions[:40] == -1).all()
    assert (predictions[40:] == 1).mean() > 0.85


def test_query_by_closeness_selects_smallest_absolute_decision():
    rows, labels = make_problem(1, 100)
    model = SemiSupervisedSVDD(nu=0.3).fit(rows, labels=labels)
    decisions = model.decision_function(rows)[7:]
    assert model.query(rows, labels=labels, closeness_weight=1) == [7 + np.abs(decisions).argmin()]
    ranking = model.query(rows, labels=labels, strategy="anomalies", count=500)
    np.testing.assert_array_equal(ranking, 7 + decisions.argsort(kind="stable"))
    assert len(model.query(rows, labels=np.ones(100))) == 0


def test_query_by_neighbors_prefers_anomalous_then_unlabelled_then_normal():
    rows = np.array([0, 0.1, 0.2, 5, 5.1, 5.2, 10, 10.1, 10.2])[:, None]
    labels = [1, 0, 1, 0, 0, 0, -1, 0, -1]
    model = SemiSupervisedSVDD().fit(rows, labels=labels)
    assert model.query(rows, labels=labels, closeness_weight=0, n_neighbors=2, count=5).tolist() == [7, 3, 4, 5, 1]


@pytest.mark.parametrize(
    ("parameters", "labels", "message"),
    [
        ({"margin_weight": 1.5}, [1, 0, 0], "allow at most 1"),
        ({"margin_weight": -1}, None, "margin_weight"),
        ({"nu": 2}, None, "nu"),
        ({"kernel": "linear"}, None, "kernel"),
        ({"label_cost": 0.1}, [1, 1, 1], "raise label_cost"),
        ({}, [-1, -1, -1], "not labelled as an anomaly"),
        ({}, [0, 2, 0], "labels must"),
        ({}, [0, 1], "labels must"),
        ({}, [False, True, False], "labels must"),
    ],
)
def test_fit_rejects_invalid_input(parameters, labels, message):
    with pytest.raises(ValueError, match=message):
        SemiSupervisedSVDD(**parameters).fit([[0], [1], [2]], labels=labels)


def test_fit_warns_at_max_iter():
    rows, labels = make_problem(0, 200)
    with pytest.warns(ConvergenceWarning):
        SemiSupervisedSVDD(max_iter=3).fit(rows, labels=labels)


@pytest.mark.parametrize("seed", range(3))
def test_query_with_limited_candidates_matches_exhaustive_search(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    rows, labels = rng.normal(size=(1500, 3)), np.zeros(1500)
    labels[:30], labels[30:100] = -1, 1
    rows[:60] = 0.3 * rows[:60] + 2
    model = SemiSupervisedSVDD().fit(rows, labels=labels)
    surface_distances = np.abs(model.decision_function(rows[100:]))
    mean_neighbor_labels = labels[cdist(rows[100:], rows).argsort(axis=1)[:, 1:11]].mean(axis=1)
    expected = 100 + (surface_distances / surface_distances.max() + (mean_neighbor_labels + 1) / 2).argsort()[:10]
    np.testing.assert_array_equal(model.query(rows, labels=labels, count=10), expected)
    monkeypatch.setattr("oddhost.estimators.semi_supervised._MAX_QUERY_CANDIDATES", 100)
    np.testing.assert_array_equal(model.query(rows, labels=labels, count=10), expected)
