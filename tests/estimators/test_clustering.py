import tracemalloc

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs, make_circles, make_moons
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score, homogeneity_score

from oddhost.estimators import SupportVectorClustering
from oddhost.svm import Machine


@pytest.mark.parametrize("gamma", [2, 10, 40])
@pytest.mark.parametrize("seed", range(3))
def test_clusters_match_exhaustive_segment_test(seed, gamma):
    rows, _ = make_moons(100, noise=0.08, random_state=seed)
    model = SupportVectorClustering(gamma=gamma).fit(rows)
    vectors = model.boundary_vectors_
    segments = np.linspace(vectors[:, None], vectors[None], 22)[1:-1]
    is_inside = model.machine_.decision(segments.reshape(-1, 2)).reshape(segments.shape[:3]) >= -(2e-3 / 5 + 1e-6)
    assert adjusted_rand_score(connected_components(is_inside.all(axis=0))[1], model.boundary_labels_) == 1


@pytest.mark.parametrize("column_count", [2, 17, 100])
def test_sampled_fit_matches_reference_on_same_sample(column_count):
    rows, _ = make_blobs(500, column_count, centers=4, random_state=column_count)
    model = SupportVectorClustering(max_samples=80).fit(rows)
    reference = SupportVectorClustering().fit(rows[model.sample_])
    np.testing.assert_array_equal(model.support_, model.sample_[reference.support_])
    vectors = model.boundary_vectors_
    segments = np.linspace(vectors[:, None], vectors[None], 22)[1:-1]
    is_inside = reference.machine_.decision(segments.reshape(-1, column_count)).reshape(segments.shape[:3]) >= -(
        2e-3 / 4 + 1e-6
    )
    clusters = connected_components(is_inside.all(axis=0))[1]
    assert adjusted_rand_score(clusters[cdist(rows, vectors).argmin(axis=1)], model.labels_) == 1


def test_default_gamma_reaches_target_density_quantile():
    rows, _ = make_blobs(100, 17, random_state=0)
    gamma = SupportVectorClustering().fit(rows).gamma_
    densities = np.exp(-gamma * cdist(rows, rows) ** 2).sum(axis=1) - 1
    assert np.quantile(densities, 0.1) == pytest.approx(0.6 * 10, rel=0.01)


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1, 1e9), (1e6, 0)])
@pytest.mark.parametrize("column_count", [2, 17, 100])
@pytest.mark.parametrize("row_count", [90, 2500])
def test_defaults_find_separate_blobs_at_any_scale(row_count, column_count, scale, offset):
    rows, true_classes = make_blobs(
        row_count, centers=25 * np.eye(3, column_count), cluster_std=[1, 1.5, 0.5], random_state=0
    )
    model = SupportVectorClustering().fit(rows * scale + offset)
    assert adjusted_rand_score(true_classes, model.labels_) > 0.99
    np.testing.assert_array_equal(model.predict(rows * scale + offset), model.labels_)


@pytest.mark.parametrize("row_count", [300, 5000])
@pytest.mark.parametrize("seed", range(3))
def test_defaults_find_moons_and_rings(seed, row_count):
    moons = make_moons(row_count, noise=0.06, random_state=seed)
    for rows, true_classes in moons, make_circles(row_count, factor=0.4, noise=0.04, random_state=seed):
        assert adjusted_rand_score(true_classes, SupportVectorClustering().fit_predict(rows)) > 0.99


def test_defaults_separate_near_blobs_among_far_ones_even_if_rounded():
    rows, true_classes = make_blobs(800, centers=[[0, 0], [12, 0], [500, 0], [512, 0]], random_state=0)
    for variant in rows, rows.round():
        assert adjusted_rand_score(true_classes, SupportVectorClustering().fit_predict(variant)) > 0.99


def test_large_input_bounds_segment_tests_and_memory(monkeypatch):
    rows, true_classes = make_blobs(37_000, 17, random_state=0)
    SupportVectorClustering().fit(rows[:100])
    point_counts, decision = [], Machine.decision
    monkeypatch.setattr(
        Machine, "decision", lambda self, points: point_counts.append(len(points)) or decision(self, points)
    )
    tracemalloc.start()
    labels = SupportVectorClustering().fit_predict(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert adjusted_rand_score(true_classes, labels) == 1
    assert 0 < sum(point_counts) < len(rows)
    assert peak < 10 * rows.nbytes


def test_fit_separates_ring_from_its_core():
    rows, true_classes = make_circles(400, factor=0.2, noise=0.04, random_state=0)
    model = SupportVectorClustering(gamma=10).fit(rows)
    assert homogeneity_score(true_classes, model.labels_) == pytest.approx(1)
    assert model.n_clusters_ < 10


@pytest.mark.parametrize("nu", [0.05, 1])
def test_fit_clusters_duplicate_rows(nu):
    labels = SupportVectorClustering(nu=nu).fit_predict(np.repeat([[0.0], [5.0]], 10, axis=0))
    assert labels.tolist() == [0] * 10 + [1] * 10


def test_fit_rejects_invalid_parameters_and_warns_at_max_iter():
    rows, _ = make_moons(100, random_state=0)
    for name in "nu", "gamma", "n_neighbors", "max_samples", "tol":
        with pytest.raises(ValueError, match=name):
            SupportVectorClustering(**{name: 0}).fit(rows)
    with pytest.warns(ConvergenceWarning):
        SupportVectorClustering(max_iter=1).fit(rows)
