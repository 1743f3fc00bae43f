"""Large inputs are processed in chunks, or rejected immediately."""

import tracemalloc

import numpy as np
import pytest
from sklearn.datasets import make_blobs

from oddhost.estimators import SVDD, SVM, HomogeneousClusterLabeling, SemiSupervisedSVDD, SubspaceRegularization
from oddhost.estimators.validation import MAX_CLASSES, MAX_ROWS


@pytest.mark.parametrize("estimator_class", [SVDD, SVM, SemiSupervisedSVDD])
def test_fit_rejects_too_many_rows(estimator_class):
    with pytest.raises(ValueError, match="1,000,001 rows exceed the limit"):
        estimator_class().fit(np.zeros((MAX_ROWS + 1, 1)), np.arange(MAX_ROWS + 1) % 2)


def test_partial_fit_over_row_limit_keeps_model_and_max_rows_avoids_limit():
    rows = np.random.default_rng(0).normal(size=(MAX_ROWS, 1))
    detector = SVDD(gamma=1).fit(rows[:50])
    with pytest.raises(ValueError, match="exceed the limit"):
        detector.partial_fit(rows)
    assert detector.n_rows_ == 50
    assert detector.set_params(max_rows=100).partial_fit(rows).n_rows_ == 100


@pytest.mark.parametrize("estimator_class", [SVM, HomogeneousClusterLabeling])
def test_fit_rejects_too_many_classes(estimator_class):
    classes = np.arange(3 * (MAX_CLASSES + 1)) // 3
    with pytest.raises(ValueError, match="301 classes exceed the limit"):
        estimator_class().fit(classes[:, None], classes)


@pytest.mark.parametrize(
    "model", [SVM(), HomogeneousClusterLabeling(), SubspaceRegularization(kernel="rbf", n_landmarks=30, random_state=0)]
)
def test_chunking_does_not_change_results(model, monkeypatch):
    rows, classes = make_blobs(200, centers=4, random_state=0)
    expected = model.fit(rows, classes).decision_function(rows), model.predict(rows)
    monkeypatch.setattr("oddhost.estimators.sampling._MAX_CHUNK_VALUES", 200)
    np.testing.assert_allclose(model.fit(rows, classes).decision_function(rows), expected[0], atol=1e-5)
    np.testing.assert_array_equal(model.predict(rows), expected[1])


def test_svm_predict_with_many_classes_bounds_memory():
    rows, classes = make_blobs(100_000, centers=40, random_state=0)
    model = SVM().fit(rows[:300], classes[:300])
    model.predict(rows[:1])
    tracemalloc.start()
    model.predict(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.5 * 8 * len(rows) * 40 * 39 / 2
