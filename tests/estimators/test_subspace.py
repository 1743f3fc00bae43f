import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris, make_circles
from sklearn.decomposition import PCA, KernelPCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV

from oddhost.estimators import SubspaceRegularization


def make_problem(seed=0, labelled_count=20):
    rows = np.random.default_rng(seed).normal(size=(80, 5)) * [5, 3, 2, 1, 0.5]
    y = (rows[:, 1] + 2 * rows[:, 3] > 0).astype(int)
    y[labelled_count:], y[:2] = -1, (0, 1)
    return rows, y


def compute_reference_decisions(rows, y, component_count, alpha):
    """Run the method as published, on explicit residuals."""
    is_labelled, residual = y >= 0, rows - rows.mean(axis=0)
    signs = 2.0 * y[is_labelled] - 1
    targets, values = signs - signs.mean(), np.full(len(rows), signs.mean())
    for _ in range(component_count):
        axis, labelled_residual = np.linalg.svd(residual)[2][0], residual[is_labelled]
        for _ in range(1500):
            slope, beta = (
                targets @ labelled_residual @ axis / np.square(labelled_residual @ axis).sum(),
                residual @ axis,
            )
            system = slope**2 * labelled_residual.T @ labelled_residual + alpha * (beta @ beta) * np.eye(rows.shape[1])
            axis = np.linalg.solve(system, slope * labelled_residual.T @ targets + alpha * residual.T @ beta)
            axis /= np.linalg.norm(axis)
        values += slope * residual @ axis
        targets = targets - slope * labelled_residual @ axis
        residual = residual - np.outer(residual @ axis, axis)
    return values


@pytest.mark.parametrize("labelled_count", [4, 20])
def test_decisions_match_reference_implementation(labelled_count):
    rows, y = make_problem(labelled_count=labelled_count)
    model = SubspaceRegularization(3, alpha=0.01, tol=1e-15).fit(rows, y)
    np.testing.assert_allclose(model.decision_function(rows), compute_reference_decisions(rows, y, 3, 0.01), atol=1e-4)


def test_huge_alpha_gives_pca():
    rows, y = make_problem()
    components = SubspaceRegularization(3, alpha=1e8).fit(rows, y).components_[0]
    np.testing.assert_allclose(np.abs(components @ PCA(3).fit(rows).components_.T), np.eye(3), atol=1e-6)


def test_tiny_alpha_gives_least_squares():
    rows, y = make_problem(labelled_count=80)
    model = SubspaceRegularization(1, alpha=1e-12).fit(rows, y)
    expected = LinearRegression().fit(rows, 2 * y - 1).predict(rows)
    np.testing.assert_allclose(model.decision_function(rows), expected, atol=1e-6)


@pytest.mark.parametrize("alpha", [1e-9, 1e-3, "auto", 10])
@pytest.mark.parametrize("seed", range(4))
def test_loss_never_increases_and_directions_are_orthonormal(seed, alpha):
    model = SubspaceRegularization(9, alpha=alpha).fit(*make_problem(seed, labelled_count=3 + 4 * seed))
    losses = np.concatenate(model.loss_curves_)
    assert (np.diff(losses) <= 1e-9 * losses[0]).all()
    np.testing.assert_allclose(model.components_[0] @ model.components_[0].T, np.eye(5), atol=1e-9)


def test_kernel_form_equals_linear_form_on_kernel_principal_scores():
    rows, y = make_problem()
    scores = KernelPCA(kernel="rbf", gamma=0.02).fit_transform(rows)
    kernel = SubspaceRegularization(kernel="rbf", gamma=0.02).fit(rows + 1e6, y).decision_function(rows + 1e6)
    np.testing.assert_allclose(kernel, SubspaceRegularization().fit(scores, y).decision_function(scores), atol=1e-4)


def test_kernel_form_with_landmarks_separates_circles():
    rows, true_classes = make_circles(600, factor=0.3, noise=0.05, random_state=0)
    y = np.where(np.arange(600) < 20, true_classes, -1)
    assert (
        SubspaceRegularization(3, kernel="rbf", n_landmarks=60, random_state=0).fit(rows, y).score(rows, true_classes)
        > 0.97
    )
    assert SubspaceRegularization().fit(rows, y).score(rows, true_classes) < 0.75


def test_grid_search_scores_only_labelled_rows():
    rows, true_classes = load_iris(return_X_y=True)
    y = np.where(np.arange(150) % 3, -1, true_classes)
    search = GridSearchCV(SubspaceRegularization(), {"n_components": [1, 3], "alpha": [0.01, 1]}, cv=3).fit(rows, y)
    assert search.best_score_ > 0.7


@pytest.mark.parametrize(
    ("y", "unlabelled", "expected"),
    [
        ([0, -1, -1, 1], "auto", [0, 0, 1, 1]),
        ([-1, -1, 1, 1], "auto", [-1, -1, 1, 1]),
        ([-1, 0, 0, 1], 0, [-1, -1, 1, 1]),
        (["a", -1, -1, "b"], "auto", list("aabb")),
        (np.array(["a", -1, -1, "b"], object), "auto", list("aabb")),
        (np.array([3, None, None, 5], object), None, [3, 3, 5, 5]),
        (pd.Series(["a", "?", "?", "b"]), "?", list("aabb")),
    ],
)
def test_unlabelled_marker_variants(y, unlabelled, expected):
    rows = [[0], [1], [8], [9]]
    model = SubspaceRegularization(unlabelled=unlabelled).fit(rows, y)
    assert model.predict(rows).tolist() == expected
    assert model.score(rows, y) == 1


def test_constant_rows_predict_majority_class():
    assert SubspaceRegularization().fit(np.ones((4, 2)), [0, 1, 1, -1]).predict([[3, 3]]) == [1]


def test_fit_rejects_invalid_input_and_warns_at_max_iter():
    rows, y = make_problem()
    for name, value in ("alpha", 0), ("alpha", "big"), ("n_components", 0), ("kernel", "poly"):
        with pytest.raises(ValueError, match=name):
            SubspaceRegularization(**{name: value}).fit(rows, y)
    with pytest.raises(ValueError, match="gamma"):
        SubspaceRegularization(kernel="rbf", gamma=-1).fit(rows, y)
    with pytest.raises(ValueError, match="every row"):
        SubspaceRegularization().fit(rows, np.full(80, -1))
    with pytest.warns(ConvergenceWarning):
        SubspaceRegularization(max_iter=1).fit(rows, y)
