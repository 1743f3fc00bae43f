import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA, KernelPCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import scale

from oddhost.estimators import KernelICA

SOURCES = np.random.default_rng(0).uniform(-1, 1, (3000, 3))
MIXED = SOURCES @ np.random.default_rng(1).normal(size=(3, 6)) + 1e6


def test_fit_recovers_mixed_uniform_sources():
    features = KernelICA(3, kernel="linear", random_state=0).fit_transform(MIXED)
    assert np.abs(np.corrcoef(features.T, SOURCES.T)[:3, 3:]).max(axis=0).min() > 0.99


def test_distances_match_whitened_kernel_pca():
    expected = scale(KernelPCA(4, kernel="rbf", gamma=0.7).fit_transform(SOURCES[:150]))
    features = KernelICA(4, gamma=0.7, random_state=0).fit_transform(SOURCES[:150])
    assert np.allclose(pdist(features), pdist(expected), atol=1e-4)


def test_linear_default_matches_whitened_pca_at_80_percent_variance():
    expected = scale(PCA(0.8, svd_solver="full").fit_transform(MIXED))
    features = KernelICA(kernel="linear", random_state=0).fit_transform(MIXED)
    assert features.shape == expected.shape
    assert np.allclose(pdist(features[:100]), pdist(expected[:100]), atol=1e-6)


def test_linear_kernel_keeps_column_that_varies_in_one_row():
    rows = np.column_stack([SOURCES[:, 0], np.arange(3000) == 7])
    assert np.abs(KernelICA(2, kernel="linear", random_state=0).fit_transform(rows)).sum(axis=1).argmax() == 7


def test_fit_warns_at_max_iter():
    with pytest.warns(ConvergenceWarning):
        KernelICA(3, max_iter=1, random_state=0).fit(MIXED)


@pytest.mark.parametrize("n_components", [0, 1.5, 4, "all"])
def test_fit_rejects_invalid_n_components(n_components):
    with pytest.raises(ValueError, match="n_components"):
        KernelICA(n_components, kernel="linear").fit(MIXED)
