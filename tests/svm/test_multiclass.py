import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs
from sklearn.svm import SVC

from oddhost.svm import Kernel, fit_one_against_one

ROWS, CLASS_INDICES = make_blobs(300, 3, centers=4, cluster_std=4, random_state=0)
FAULTS = np.array(["network", "cpu", "memory", "disk"])[CLASS_INDICES]


@pytest.mark.parametrize("name", ["rbf", "linear"])
def test_one_vs_one_matches_scikit_learn(name):
    costs = np.linspace(0.1, 1, 300)
    model = fit_one_against_one(ROWS, FAULTS, Kernel(name, 0.05), costs, tolerance=1e-6)
    reference = SVC(kernel=name, gamma=0.05, tol=1e-6, decision_function_shape="ovo").fit(ROWS, FAULTS, costs)
    assert_allclose(model.decisions(ROWS), reference.decision_function(ROWS), atol=5e-3)
    assert_array_equal(model.predict(ROWS), reference.predict(ROWS))


@pytest.mark.parametrize("name", ["rbf", "linear"])
def test_one_vs_one_with_single_class_always_predicts_it(name):
    model = fit_one_against_one(ROWS, FAULTS, Kernel(name), FAULTS == "disk")
    assert model.predict(ROWS[:3]).tolist() == ["disk"] * 3


@pytest.mark.parametrize("labels", [CLASS_INDICES[1:], np.where(CLASS_INDICES, CLASS_INDICES, np.nan)])
def test_one_vs_one_rejects_invalid_labels(labels):
    with pytest.raises(ValueError, match="labels"):
        fit_one_against_one(ROWS, labels, Kernel(), 1)
