"""Independent component analysis of kernel principal components."""

from numbers import Real
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.decomposition import FastICA
from sklearn.utils import check_random_state

from oddhost.core.arrays import Float64Array
from oddhost.estimators.projection import (
    KernelMap,
    KernelMapGamma,
    KernelMapName,
    ProjectionTransformer,
    compute_principal_axes,
    limit_blas_threads,
)
from oddhost.estimators.sampling import sample_rows
from oddhost.estimators.validation import check_integer


class KernelICA(ProjectionTransformer):
    """Whitened kernel PCA, rotated by FastICA.

    This is not Bach and Jordan's method of the same name. The rotation preserves distances, so a distance-based
    detector gains nothing over whitened kernel PCA. Features should be on a common scale.

    Parameters
    ----------
    n_components : int or float, default=0.8
        Number of components, or if between 0 and 1, the fraction of the variance that they must explain.
    kernel : {"rbf", "linear"}, default="rbf"
        Kernel function. "linear" gives PCA followed by ICA.
    gamma : float or {"half-median", "median", "scale", "auto"}, default="half-median"
        Coefficient of the "rbf" kernel. "median" makes its width the median distance between landmarks, and
        "half-median" half of that. "scale" and "auto" are as in scikit-learn.
    n_landmarks : int, default=256
        Number of random rows on which the kernel is evaluated. With no more rows than this, the result is exact.
    max_iter : int, default=200
        Maximum number of FastICA iterations.
    tol : float, default=1e-4
        FastICA's convergence tolerance.
    random_state : int, RandomState instance or None, default=None
        Controls the choice of landmarks and the initialisation of FastICA.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_embedded_features)
        Projection of the centred, embedded rows. Each output feature has unit variance on the training rows.
    mean_ : ndarray of shape (n_embedded_features,)
        Mean of the embedded training rows.
    embedding_ : KernelMap
        The kernel embedding.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        Fraction of the variance that each principal component explains, before the rotation.
    n_iter_ : int
        Number of FastICA iterations.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of those features. Defined only if `X` had string column names.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from oddhost.estimators import KernelICA
    >>> KernelICA(2, random_state=0).fit_transform(load_iris().data).shape
    (150, 2)
    """

    def __init__(
        self,
        n_components: float = 0.8,
        *,
        kernel: KernelMapName = "rbf",
        gamma: KernelMapGamma = "half-median",
        n_landmarks: int = 256,
        max_iter: int = 200,
        tol: float = 1e-4,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_components = n_components
        self.kernel = kernel
        self.gamma = gamma
        self.n_landmarks = n_landmarks
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    @limit_blas_threads
    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Find the independent components.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Training rows.
        y : ignored
            Present for compatibility with scikit-learn.

        Returns
        -------
        self
            The fitted estimator.
        """
        check_integer("n_landmarks", self.n_landmarks, minimum=2)
        rows = self._validate_training_rows(X)
        rng = check_random_state(self.random_state)
        landmarks = sample_rows(rows, self.n_landmarks, rng)
        self.embedding_ = KernelMap.from_landmarks(landmarks, self.kernel, self.gamma).to_nystroem()
        variances, axes = compute_principal_axes(self._fit_mean_and_covariance(rows, landmarks))
        variance_ratios = variances / variances.sum()
        component_count = self._resolve_component_count(variance_ratios)
        self.explained_variance_ratio_ = variance_ratios[:component_count]
        self.components_ = (axes[:, :component_count] / np.sqrt(variances[:component_count])).T
        ica = FastICA(whiten=False, max_iter=self.max_iter, tol=self.tol, random_state=rng).fit(self._project(rows))
        self.components_, self.n_iter_ = ica.components_ @ self.components_, ica.n_iter_
        return self

    def _embed(self, rows: Float64Array) -> Float64Array:
        return self.embedding_(rows)

    def _fit_mean_and_covariance(self, rows: Float64Array, landmarks: Float64Array) -> Float64Array:
        """Set `mean_` to the mean of the embedded rows and return their covariance, in one pass."""
        self.mean_ = self._embed(landmarks).mean(axis=0)
        mean_shift, second_moments = np.zeros_like(self.mean_), np.zeros((len(self.mean_),) * 2)
        for points in self._iterate_centered_chunks(rows):
            mean_shift += points.sum(axis=0) / len(rows)
            second_moments += points.T @ points / len(rows)
        self.mean_ += mean_shift
        covariance: Float64Array = second_moments - np.outer(mean_shift, mean_shift)
        return covariance

    def _resolve_component_count(self, variance_ratios: Float64Array) -> int:
        if isinstance(self.n_components, Real) and 0 < self.n_components < 1:
            return int(np.searchsorted(variance_ratios.cumsum()[:-1], self.n_components)) + 1
        check_integer("n_components, unless a fraction below 1,", self.n_components, maximum=len(variance_ratios))
        return int(self.n_components)
