import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from sklearn.datasets import make_moons

from oddhost.estimators.width import best_width, width_criterion


@pytest.mark.parametrize(("within", "across"), [(1, 2), (1, 10), (3e-4, 5e-4)])
def test_best_width_matches_closed_form_for_two_pairs(within, across):
    half, height = within / 2, np.sqrt(across**2 - within**2 / 2)
    rows = [[half, 0, 0], [-half, 0, 0], [0, half, height], [0, -half, height]]
    expected = (across**2 - within**2) / (2 * np.log(2 * across**2 / within**2))
    assert best_width(rows, list("aabb")) ** 2 == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_criterion_matches_dense_definition_and_fine_grid(seed):
    rows, classes = make_moons((30, 15), noise=0.1, random_state=seed)
    sigmas, is_same_class = np.geomspace(0.01, 100, 400), classes[:, None] == classes
    kernels = np.exp(-cdist(rows, rows, "sqeuclidean") / (2 * sigmas[:, None, None] ** 2))
    dense = 1 - kernels[:, is_same_class].mean(axis=1) + kernels[:, ~is_same_class].mean(axis=1)
    np.testing.assert_allclose(width_criterion(rows, classes, sigmas), dense)
    assert width_criterion(rows, classes, best_width(rows, classes)) <= dense.min() + 1e-9


def test_best_width_with_one_row_per_class_is_median_distance():
    rows = np.random.default_rng(0).normal(size=(5, 2))
    assert best_width(rows, range(5)) == pytest.approx(np.median(pdist(rows)))


def test_best_width_is_stable_under_subsampling():
    large, small = (best_width(*make_moons(row_count, noise=0.1, random_state=0)) for row_count in (50_000, 1000))
    assert large == pytest.approx(small, rel=0.1)


def test_best_width_and_criterion_reject_invalid_input():
    with pytest.raises(ValueError, match="two classes"):
        best_width([[0], [1]], [0, 0])
    with pytest.raises(ValueError, match="NaN"):
        best_width([[0], [np.nan]], [0, 1])
    with pytest.raises(ValueError, match="sigma"):
        width_criterion([[0], [1]], [0, 1], [0])
