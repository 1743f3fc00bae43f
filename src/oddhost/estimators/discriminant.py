"""Unsupervised fuzzy discriminant analysis (Wang et al. 2019), in its linear and kernel forms."""

import warnings
from itertools import islice
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_random_state

from oddhost.core.arrays import Float64Array
from oddhost.estimators.fisher import (
    FisherCriterion,
    PartitionEvaluation,
    find_best_optimum,
    generate_initial_partitions,
)
from oddhost.estimators.projection import (
    MIN_EIGENVALUE_RATIO,
    KernelMap,
    KernelMapGamma,
    KernelMapName,
    ProjectionTransformer,
    compute_principal_axes,
    limit_blas_threads,
)
from oddhost.estimators.sampling import sample_rows
from oddhost.estimators.validation import check_choice, check_fractions, check_integer, check_positive_integers

_MIN_CLUSTER_FRACTION = 0.02
_MIN_RIDGE = 1e-10  # Keeps R invertible in floating point.
_R_AND_RIDGE_BY_OBJECTIVE = {"ridge": (1.0, 0.01), "published": (0.5, 0.0)}


class SmallClusterWarning(UserWarning):
    """A cluster has less than 2% of the rows, so a feature separates a few outliers and not a large group."""


class UnsupervisedDiscriminant(ProjectionTransformer):
    """Base class of transformers that maximise Fisher's criterion over partitions of the embedded rows."""

    n_clusters: int
    n_components: int | None
    n_init: int
    max_iter: int
    max_samples: int

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[Any]:
        """Get the names of the output features.

        Parameters
        ----------
        input_features : array-like of str or None, default=None
            Only validated against the names seen during `fit`.

        Returns
        -------
        ndarray of shape (n_components,)
            Names such as `uflda0` for the discriminants, then such as `uflda_pc0` for the principal components.
        """
        names: NDArray[Any] = super().get_feature_names_out(input_features)
        prefix = type(self).__name__.lower()
        names[self.n_discriminants_ :] = [f"{prefix}_pc{index}" for index in range(len(names) - self.n_discriminants_)]
        return names

    def _check_parameters(self, r: float, ridge: float) -> None:
        check_positive_integers(n_clusters=self.n_clusters, n_init=self.n_init, max_iter=self.max_iter)
        check_integer("max_samples", self.max_samples, minimum=max(self.n_clusters, 2))
        if self.n_components is not None:
            check_integer("n_components", self.n_components)
        check_fractions(r=r, ridge=ridge)

    def _fit_discriminants(self, rows: Float64Array, r: float, ridge: float, rng: np.random.RandomState) -> None:
        ridge = max(ridge, _MIN_RIDGE)
        sample = sample_rows(rows, self.max_samples, rng)
        points = self._embed(sample)
        if not np.ptp(points, axis=0).any():
            raise ValueError("the sampled rows all have the same embedding; scale X, or raise max_samples")
        self.mean_ = points.mean(axis=0)
        points -= self.mean_
        criterion = FisherCriterion(points.T @ points / len(points), r, ridge)
        initial_partitions = islice(generate_initial_partitions(sample, points, self.n_clusters, rng), self.n_init)
        optimum = find_best_optimum(criterion, points, initial_partitions, self.max_iter)
        if sample is rows:
            self.labels_, cluster_sums = optimum.labels, np.eye(self.n_clusters)[optimum.labels].T @ points
        else:
            covariance, cluster_sums = self._assign_all_rows(rows, optimum.evaluation)
            criterion = FisherCriterion(covariance, r, ridge)
        sizes = np.bincount(self.labels_, minlength=self.n_clusters)
        is_nonempty = sizes > 0
        self.eigenvalues_, discriminants = criterion.compute_discriminants(
            sizes[is_nonempty] / len(rows), cluster_sums[is_nonempty] / sizes[is_nonempty, None]
        )
        self.objective_, self.n_iter_ = float(self.eigenvalues_.sum()), optimum.iteration_count
        component_count = self.n_components or max(discriminants.shape[1], 1)
        self.n_discriminants_ = min(component_count, discriminants.shape[1])
        self.components_ = _build_components(criterion.covariance, discriminants[:, :component_count], component_count)
        if not optimum.converged:
            message = f"the clusters did not converge in {self.max_iter} iterations; raise max_iter"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        if sizes.min() < _MIN_CLUSTER_FRACTION * len(rows):
            message = f"a cluster has only {sizes.min()} of {len(rows)} rows; lower n_clusters or raise ridge"
            warnings.warn(message, SmallClusterWarning, stacklevel=3)

    def _assign_all_rows(self, rows: Float64Array, partition: PartitionEvaluation) -> tuple[Float64Array, Float64Array]:
        """Set `labels_` and `mean_` from all rows, and return their covariance and each cluster's centred sum."""
        labels = []
        products, cluster_sums = np.zeros((len(self.mean_),) * 2), np.zeros_like(partition.centers)
        for points in self._iterate_centered_chunks(rows):
            labels.append(partition.compute_costs(points).argmin(axis=1))
            products += points.T @ points
            cluster_sums += np.eye(self.n_clusters)[labels[-1]].T @ points
        self.labels_ = np.concatenate(labels)
        mean_shift = cluster_sums.sum(axis=0) / len(rows)
        self.mean_ = self.mean_ + mean_shift
        cluster_sums -= np.outer(np.bincount(self.labels_, minlength=self.n_clusters), mean_shift)
        return products / len(rows) - np.outer(mean_shift, mean_shift), cluster_sums


class UFLDA(UnsupervisedDiscriminant):
    """Unsupervised fuzzy linear discriminant analysis.

    Searches for the partition into `n_clusters` that maximises Fisher's criterion J = trace(inv(R) B), and projects
    onto the directions that separate it. B and W are the scatter between and within clusters, and
    R = r W + (1 - r) diag(W) + ridge trace(B + W) I. The input features are standardised first, so that the ridge does
    not dominate those with small units.

    Parameters
    ----------
    n_clusters : int, default=5
        Number of clusters, which give at most `n_clusters - 1` discriminants.
    n_components : int or None, default=None
        Number of output features, or None for all the discriminants. Features beyond the discriminants are principal
        components of the residual.
    r : float, default=0.5
        Weight from 0 to 1 of W against its diagonal.
    ridge : float, default=1e-6
        Regularisation from 0 to 1. A value below 1e-10 is raised to that.
    n_init : int, default=20
        Number of initial partitions: one random, nine by k-means, one spectral, then random ones.
    max_iter : int, default=100
        Maximum number of reassignment iterations from each initial partition.
    max_samples : int, default=2000
        Number of random rows used to search for the partition. All rows are then assigned, and define the features.
    random_state : int, RandomState instance or None, default=None
        Controls the sampling of rows and the initial partitions.

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
        Cluster of each training row.
    objective_ : float
        Fisher's criterion J for that partition.
    eigenvalues_ : ndarray of shape (n_eigenvalues,)
        Each discriminant's contribution to J, largest first.
    n_discriminants_ : int
        Number of output features that are discriminants.
    components_ : ndarray of shape (n_components, n_embedded_features)
        Projection of the centred, embedded rows. Each output feature has unit variance on the training rows.
    mean_ : ndarray of shape (n_embedded_features,)
        Mean of the embedded training rows.
    n_iter_ : int
        Number of iterations from the best initial partition.
    scaler_ : sklearn.preprocessing.StandardScaler
        The standardisation that embeds the rows.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of those features. Defined only if `X` had string column names.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from oddhost.estimators import UFLDA
    >>> UFLDA(3, random_state=0).fit_transform(load_iris().data).shape
    (150, 2)
    """

    def __init__(
        self,
        n_clusters: int = 5,
        n_components: int | None = None,
        *,
        r: float = 0.5,
        ridge: float = 1e-6,
        n_init: int = 20,
        max_iter: int = 100,
        max_samples: int = 2000,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.n_components = n_components
        self.r = r
        self.ridge = ridge
        self.n_init = n_init
        self.max_iter = max_iter
        self.max_samples = max_samples
        self.random_state = random_state

    @limit_blas_threads
    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Find the clusters and their discriminants. A very small cluster issues a `SmallClusterWarning`.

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
        self._check_parameters(self.r, self.ridge)
        rows = self._validate_training_rows(X, self.n_clusters)
        self.scaler_ = StandardScaler().fit(rows)
        self._fit_discriminants(rows, self.r, self.ridge, check_random_state(self.random_state))
        return self

    def _embed(self, rows: Float64Array) -> Float64Array:
        standardized: Float64Array = (rows - self.scaler_.mean_) / self.scaler_.scale_
        return standardized


class UFKLDA(UnsupervisedDiscriminant):
    """Unsupervised fuzzy kernel linear discriminant analysis: `UFLDA` on kernel features.

    The input features should be on a common scale.

    Parameters
    ----------
    n_clusters : int, default=5
        Number of clusters, which give at most `n_clusters - 1` discriminants.
    n_components : int or None, default=None
        Number of output features, or None for all the discriminants. Features beyond the discriminants are principal
        components of the residual.
    objective : {"ridge", "published"}, default="ridge"
        "ridge" uses Nystroem features, r=1 and ridge=0.01. "published" is the article's: columns of the kernel matrix,
        r=0.5 and no ridge, which rewards isolating an outlier without limit.
    kernel : {"rbf", "linear"}, default="rbf"
        Kernel function.
    gamma : float or {"half-median", "median", "scale", "auto"}, default="half-median"
        Coefficient of the "rbf" kernel. "median" makes its width the median distance between landmarks, and
        "half-median" half of that. "scale" and "auto" are as in scikit-learn.
    r : float or None, default=None
        Weight from 0 to 1 of the scatter within clusters against its diagonal. None takes it from `objective`.
    ridge : float or None, default=None
        Regularisation from 0 to 1, raised to at least 1e-10. None takes it from `objective`.
    n_landmarks : int, default=256
        Number of random rows on which the kernel is evaluated. With no more rows than this, the result is exact.
    n_init : int, default=20
        Number of initial partitions: one random, nine by k-means, one spectral, then random ones.
    max_iter : int, default=100
        Maximum number of reassignment iterations from each initial partition.
    max_samples : int, default=2000
        Number of random rows used to search for the partition. All rows are then assigned, and define the features.
    random_state : int, RandomState instance or None, default=None
        Controls the sampling of rows and the initial partitions.

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
        Cluster of each training row.
    objective_ : float
        Fisher's criterion J for that partition.
    eigenvalues_ : ndarray of shape (n_eigenvalues,)
        Each discriminant's contribution to J, largest first.
    n_discriminants_ : int
        Number of output features that are discriminants.
    components_ : ndarray of shape (n_components, n_embedded_features)
        Projection of the centred, embedded rows. Each output feature has unit variance on the training rows.
    mean_ : ndarray of shape (n_embedded_features,)
        Mean of the embedded training rows.
    n_iter_ : int
        Number of iterations from the best initial partition.
    embedding_ : KernelMap
        The kernel embedding.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of those features. Defined only if `X` had string column names.

    Examples
    --------
    >>> from oddhost.estimators import UFKLDA
    >>> from oddhost.estimators.datasets import make_artificial
    >>> X, _ = make_artificial("easy_doughnut", random_state=0)
    >>> UFKLDA(2, 2, random_state=0).fit(X).get_feature_names_out().tolist()
    ['ufklda0', 'ufklda_pc0']
    """

    def __init__(
        self,
        n_clusters: int = 5,
        n_components: int | None = None,
        *,
        objective: Literal["ridge", "published"] = "ridge",
        kernel: KernelMapName = "rbf",
        gamma: KernelMapGamma = "half-median",
        r: float | None = None,
        ridge: float | None = None,
        n_landmarks: int = 256,
        n_init: int = 20,
        max_iter: int = 100,
        max_samples: int = 2000,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.n_components = n_components
        self.objective = objective
        self.kernel = kernel
        self.gamma = gamma
        self.r = r
        self.ridge = ridge
        self.n_landmarks = n_landmarks
        self.n_init = n_init
        self.max_iter = max_iter
        self.max_samples = max_samples
        self.random_state = random_state

    @limit_blas_threads
    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Find the clusters and their discriminants. A very small cluster issues a `SmallClusterWarning`.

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
        check_choice("objective", self.objective, _R_AND_RIDGE_BY_OBJECTIVE)
        check_integer("n_landmarks", self.n_landmarks, minimum=2)
        default_r, default_ridge = _R_AND_RIDGE_BY_OBJECTIVE[self.objective]
        r = default_r if self.r is None else self.r
        ridge = default_ridge if self.ridge is None else self.ridge
        self._check_parameters(r, ridge)
        rows = self._validate_training_rows(X, self.n_clusters)
        rng = check_random_state(self.random_state)
        kernel_map = KernelMap.from_landmarks(sample_rows(rows, self.n_landmarks, rng), self.kernel, self.gamma)
        self.embedding_ = kernel_map if self.objective == "published" else kernel_map.to_nystroem()
        self._fit_discriminants(rows, r, ridge, rng)
        return self

    def _embed(self, rows: Float64Array) -> Float64Array:
        return self.embedding_(rows)


def _build_components(covariance: Float64Array, discriminants: Float64Array, component_count: int) -> Float64Array:
    """Return `component_count` rows of unit variance: the discriminants, then principal axes of their residual."""
    directions = _scale_to_unit_variance(covariance, discriminants)
    if (missing_count := component_count - directions.shape[1]) > 0:
        regression = np.linalg.solve(directions.T @ covariance @ directions, directions.T @ covariance)
        residual = np.eye(len(covariance)) - directions @ regression
        min_eigenvalue = MIN_EIGENVALUE_RATIO * covariance.diagonal().max()
        axes = compute_principal_axes(residual.T @ covariance @ residual, min_eigenvalue)[1]
        if axes.shape[1] < missing_count:
            max_count = directions.shape[1] + axes.shape[1]
            raise ValueError(f"n_components={component_count}, but these rows give at most {max_count} features")
        directions = np.hstack([directions, _scale_to_unit_variance(covariance, residual @ axes[:, :missing_count])])
    return directions.T


def _scale_to_unit_variance(covariance: Float64Array, directions: Float64Array) -> Float64Array:
    scaled: Float64Array = directions / np.sqrt((directions * (covariance @ directions)).sum(axis=0))
    return scaled
