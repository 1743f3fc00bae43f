import numpy as np
import pytest
from scipy.linalg import eigh, subspace_angles
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from oddhost.estimators import UFLDA
from oddhost.estimators.criteria import separation
from oddhost.estimators.datasets import make_artificial
from oddhost.estimators.fisher import FisherCriterion, find_local_optimum

ROWS, CLASSES = load_iris(return_X_y=True)
POINTS = ROWS - ROWS.mean(axis=0)
COVARIANCE = POINTS.T @ POINTS / len(POINTS)


def summarize_clusters(memberships):
    return memberships.mean(axis=0), memberships.T @ POINTS / memberships.sum(axis=0)[:, None]


def compute_reference_scatter(memberships, r, ridge):
    """Compute B and R term by term."""
    between, within = np.zeros((2, 4, 4))
    for weights, fraction, center in zip(memberships.T, *summarize_clusters(memberships), strict=True):
        between += fraction * np.outer(center, center)
        within += (POINTS - center).T * weights @ (POINTS - center) / len(POINTS)
    return between, r * within + (1 - r) * np.diag(within.diagonal()) + ridge * np.trace(COVARIANCE) * np.eye(4)


def compute_reference_objective(memberships, r, ridge):
    between, regularized = compute_reference_scatter(memberships, r, ridge)
    return np.trace(np.linalg.solve(regularized, between))


def test_true_memberships_give_lda_subspace():
    _, directions = FisherCriterion(COVARIANCE, 1, 1e-10).compute_discriminants(*summarize_clusters(np.eye(3)[CLASSES]))
    assert subspace_angles(directions, LinearDiscriminantAnalysis().fit(ROWS, CLASSES).scalings_).max() < 1e-6


@pytest.mark.parametrize("r", [0, 0.5, 1])
def test_objective_eigenvalues_and_gradient_match_formulas(r):
    memberships = 0.6 * np.eye(3)[CLASSES] + 0.4 * np.random.default_rng(0).dirichlet(np.ones(3), 150)
    criterion = FisherCriterion(COVARIANCE, r, 0.01)
    evaluation, (values, _) = (
        criterion.evaluate_partition(*summarize_clusters(memberships)),
        criterion.compute_discriminants(*summarize_clusters(memberships)),
    )
    assert evaluation.objective == pytest.approx(compute_reference_objective(memberships, r, 0.01))
    assert values == pytest.approx(eigh(*compute_reference_scatter(memberships, r, 0.01))[0][:-3:-1])
    assert values.sum() == pytest.approx(evaluation.objective)
    for row in (0, 70, 149):
        step = np.zeros_like(memberships)
        step[row] = 1e-5, 0, -1e-5
        difference = compute_reference_objective(memberships + step, r, 0.01) - compute_reference_objective(
            memberships - step, r, 0.01
        )
        costs = evaluation.compute_costs(POINTS)[row]
        assert difference / 2e-5 == pytest.approx((costs[2] - costs[0]) / len(POINTS), rel=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_local_search_increases_objective_and_keeps_every_cluster(seed):
    start, r = np.random.default_rng(seed).permutation(150) % 6, seed % 3 / 2
    optimum = find_local_optimum(FisherCriterion(COVARIANCE, r, 0.01), POINTS, start, 100)
    assert optimum.evaluation.objective == pytest.approx(
        compute_reference_objective(np.eye(6)[optimum.labels], r, 0.01)
    )
    assert optimum.evaluation.objective > compute_reference_objective(np.eye(6)[start], r, 0.01)
    assert len(set(optimum.labels)) == 6


def test_transform_separates_classes_in_strong_noise_at_any_scale():
    rows, classes = make_artificial("four_gauss", 400, noise=1, random_state=0)
    rows = np.column_stack([rows * np.logspace(-6, 9, 12), np.full(400, 0.1)])
    model = UFLDA(4, 1, random_state=0).fit(rows[:200])
    assert separation(model.transform(rows[200:]), classes[200:]).eta > 0.85


def test_component_count_is_limited_by_column_count():
    rows, _ = make_artificial("petals", random_state=0)
    assert UFLDA(4, random_state=0).fit_transform(rows).shape == (200, 2)
    with pytest.raises(ValueError, match="at most 2 features"):
        UFLDA(4, 3).fit(rows)
