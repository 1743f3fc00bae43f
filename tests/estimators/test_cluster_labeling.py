import numpy as np
import pytest
from sklearn.datasets import make_blobs, make_circles, make_moons
from sklearn.preprocessing import scale

from oddhost.estimators import HomogeneousClusterLabeling, SubspaceRegularization
from oddhost.estimators.width import best_width


def mask_labels(true_classes, labels_per_class=1):
    y = np.full(len(true_classes), -1)
    for label in np.unique(true_classes):
        y[np.flatnonzero(true_classes == label)[:labels_per_class]] = label
    return y


@pytest.mark.parametrize("sigma", [0.15, 0.2, 0.3])
@pytest.mark.parametrize("seed", range(3))
def test_fit_separates_moons_from_one_label_each(seed, sigma):
    rows, true_classes = make_moons(200, noise=0.06, random_state=seed)
    model = HomogeneousClusterLabeling(nu=0.02, cluster_gamma=0.5 / sigma**2, gamma=0.5 / 0.3**2, C=10)
    assert model.fit(scale(rows), mask_labels(true_classes)).score(scale(rows), true_classes) == 1


def test_case_1_cluster_gets_its_only_class():
    rows, true_classes = make_blobs(300, centers=[[0, 0], [10, 0], [0, 10]], cluster_std=0.4, random_state=0)
    model = HomogeneousClusterLabeling().fit(rows, mask_labels(true_classes))
    assert model.cases_.tolist() == [1, 1, 1]
    assert model.score(rows, true_classes) == 1
    assert model.gamma_ == pytest.approx(0.5 / best_width(rows[model.training_rows_], model.training_labels_) ** 2)


def test_case_2_label_propagates_along_cluster_chain():
    """The blob at 9 is nearer to the label at 14 than to that at 0, but nearest to the blob at 6."""
    rows, blob_indices = make_blobs(
        250, centers=[[0, 0], [3, 0], [6, 0], [9, 0], [14, 0]], cluster_std=0.1, random_state=0
    )
    y = np.where(np.isin(blob_indices, (0, 4)), mask_labels((blob_indices == 4).astype(int), 20), -1)
    model = HomogeneousClusterLabeling(cluster_gamma=2).fit(rows, y)
    assert sorted(model.cases_) == [1, 1, 2, 2, 2]
    np.testing.assert_array_equal(model.predict(rows), blob_indices == 4)


def test_case_3_mixed_cluster_is_split():
    rows, true_classes = make_blobs(400, centers=[[0, 0], [4, 0]], random_state=0)
    model = HomogeneousClusterLabeling(cluster_gamma=0.02).fit(rows, mask_labels(true_classes, 5))
    assert model.cases_.tolist() == [3]
    assert model.score(rows, true_classes) > 0.93


def test_case_3_accepts_kernel_splitter():
    rows, true_classes = make_circles(200, factor=0.3, noise=0.05, random_state=0)
    model = HomogeneousClusterLabeling(cluster_gamma=0.05, splitter=SubspaceRegularization(3, kernel="rbf"))
    assert model.fit(rows, mask_labels(true_classes, 10)).score(rows, true_classes) > 0.97
    assert model.cases_.tolist() == [3]


@pytest.mark.parametrize("seed", range(10))
def test_fit_keeps_given_labels_and_labels_every_support_vector(seed):
    rng = np.random.default_rng(seed)
    rows, y = rng.normal(size=(60, 2)).round(seed % 2), mask_labels(rng.integers(3, size=60), 3)
    model = HomogeneousClusterLabeling(cluster_gamma=10 ** rng.uniform(-1, 2)).fit(rows, y)
    assigned_labels = np.full(60, -1)
    assigned_labels[model.training_rows_] = model.training_labels_
    np.testing.assert_array_equal(assigned_labels[y >= 0], y[y >= 0])
    assert (assigned_labels[model.clustering_.support_] >= 0).all()


@pytest.mark.parametrize("column_count", [17, 100])
def test_fit_separates_high_dimensional_blobs_from_one_label_each(column_count):
    rows, true_classes = make_blobs(3000, column_count, centers=4, random_state=0)
    model = HomogeneousClusterLabeling().fit(rows, mask_labels(true_classes))
    assert model.cases_.tolist() == [1] * 4
    assert model.score(rows, true_classes) == 1


def test_svm_training_set_is_bounded_and_includes_rare_class():
    rows, true_classes = make_blobs([3000, 3000, 2], centers=[[0, 0], [4, 0], [30, 30]], random_state=0)
    y = np.where((np.arange(len(rows)) % 2 == 0) | (true_classes == 2), true_classes, -1)
    model = HomogeneousClusterLabeling(max_samples=200).fit(rows, y)
    assert len(model.training_rows_) <= 3 * 200 + 2
    assert set(np.flatnonzero(true_classes == 2)) <= set(model.training_rows_)
    assert model.score(rows, true_classes) > 0.95
