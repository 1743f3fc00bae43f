"""Support vector clustering (Ben-Hur et al.): the clusters are the connected components of an SVDD's interior."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from oddhost.core.arrays import BoolArray, Float64Array, IndexArray
from oddhost.estimators.distances import Gamma, find_nearest_neighbors, resolve_gamma
from oddhost.estimators.sampling import sample_indices
from oddhost.estimators.validation import check_positive_integers, check_positive_numbers, warn_if_not_converged
from oddhost.svm import Kernel, Machine, fit_svdd
from oddhost.svm.dual import MAX_ITERATIONS

DEFAULT_MAX_SAMPLES = 2000

# Where a segment is tested. It most often leaves the sphere at its midpoint, so the order starts there.
_SEGMENT_FRACTIONS = sorted(np.arange(1, 21) / 21, key=lambda fraction: abs(fraction - 0.5))
_DECISION_ROUNDING_ERROR = 1e-6  # of a sum of float32 kernel values

# The default gamma.
_MAX_DENSITY_ROWS = 250
_DENSITY_QUANTILE = 0.1
_DENSITY_FACTOR = 0.6  # times sqrt(rows): a lower value splits moons, and a higher one joins a ring to its core
_MAX_LOG_GAMMA_FACTOR = 24.0  # relative to the gamma of the median distance
_MIN_DENSITY_ROWS = 10
_FALLBACK_WIDTH_DIVISOR = 8  # Without a density estimate, the width is the median distance divided by this.


class SupportVectorClustering(ClusterMixin, BaseEstimator):
    """Clustering by the connected components of a Gaussian SVDD's interior.

    Two free (unbounded) support vectors are linked if 20 points on the segment between them are all inside the sphere.
    Linked vectors form a cluster, and every row gets the cluster of its nearest free vector. Features should be on a
    common scale.

    Parameters
    ----------
    nu : float, default=0.05
        Upper bound on the fraction of rows outside the sphere. A larger value separates clusters that touch.
    gamma : float, {"median", "scale", "auto"} or None, default=None
        Kernel coefficient; a larger value gives more clusters. None selects the narrowest kernel for which 90% of the
        n distinct rows have kernel values with the others that sum to at least 0.6 sqrt(n).
    n_neighbors : int, default=100
        Number of nearest free vectors against which each free vector is tested.
    max_samples : int, default=2000
        With more rows than this, the SVDD is fitted to a fixed random sample.
    tol : float, default=1e-3
        Optimality gap at which the solver stops.
    max_iter : int, default=10_000_000
        Maximum number of solver iterations. Reaching it issues a `ConvergenceWarning`.

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
        Cluster of each training row.
    n_clusters_ : int
        Number of clusters.
    sample_ : ndarray of shape (n_sampled,)
        Indices of the rows to which the SVDD was fitted.
    support_ : ndarray of shape (n_SV,)
        Indices of the support vectors in the training rows.
    boundary_vectors_ : ndarray of shape (n_boundary_vectors, n_features)
        The distinct free support vectors, or all support vectors if none is free.
    boundary_labels_ : ndarray of shape (n_boundary_vectors,)
        Their clusters.
    gamma_ : float
        The kernel coefficient in use.
    n_iter_ : int
        Number of solver iterations.
    machine_ : oddhost.svm.Machine
        The fitted SVDD.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of those features. Defined only if `X` had string column names.

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> from oddhost.estimators import SupportVectorClustering
    >>> X, _ = make_blobs(300, centers=[[0, 0], [10, 0], [0, 10]], cluster_std=0.4, random_state=0)
    >>> SupportVectorClustering().fit(X).n_clusters_
    3
    """

    def __init__(
        self,
        *,
        nu: float = 0.05,
        gamma: Gamma | None = None,
        n_neighbors: int = 100,
        max_samples: int = DEFAULT_MAX_SAMPLES,
        tol: float = 1e-3,
        max_iter: int = MAX_ITERATIONS,
    ) -> None:
        self.nu = nu
        self.gamma = gamma
        self.n_neighbors = n_neighbors
        self.max_samples = max_samples
        self.tol = tol
        self.max_iter = max_iter

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Find the clusters.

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
        check_positive_numbers(nu=self.nu, tol=self.tol)
        check_positive_integers(n_neighbors=self.n_neighbors, max_samples=self.max_samples, max_iter=self.max_iter)
        rows = validate_data(self, X, dtype=np.float64)
        self.sample_ = sample_indices(len(rows), self.max_samples)
        sample = rows[self.sample_]
        self.gamma_ = _estimate_gamma(sample) if self.gamma is None else resolve_gamma(self.gamma, sample)
        kernel = Kernel("rbf", self.gamma_)
        machine = fit_svdd(sample, kernel, self.nu, tolerance=self.tol, max_iterations=self.max_iter)
        warn_if_not_converged(machine)
        self.machine_, self.n_iter_ = machine, max(machine.iterations, 1)
        coefficient_scale = self.nu * len(sample)  # Scales the coefficients' upper bound to 1.
        support = np.flatnonzero(machine.coefficients)
        free = support[machine.coefficients[support] * coefficient_scale < 1 - 1e-9]
        self.support_ = self.sample_[support]
        self.boundary_vectors_ = np.unique(sample[free if len(free) else support], axis=0)
        # The solver may leave a free vector's decision value this far from 0.
        slack = 2 * self.tol / max(coefficient_scale, 1) + _DECISION_ROUNDING_ERROR
        self.boundary_labels_ = _label_components(machine, self.boundary_vectors_, self.n_neighbors, slack)
        self.n_clusters_ = int(self.boundary_labels_.max()) + 1
        self.labels_ = self._assign_clusters(rows)
        return self

    def predict(self, X: ArrayLike) -> IndexArray:
        """Assign each row to the cluster of its nearest boundary vector.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.

        Returns
        -------
        ndarray of shape (n_samples,)
            Cluster indices, from 0 to `n_clusters_ - 1`.
        """
        check_is_fitted(self)
        return self._assign_clusters(validate_data(self, X, dtype=np.float64, reset=False))

    def _assign_clusters(self, rows: Float64Array) -> IndexArray:
        return np.asarray(self.boundary_labels_[find_nearest_neighbors(self.boundary_vectors_, rows)[1][:, 0]])


def _estimate_gamma(rows: Float64Array) -> float:
    """Return the largest gamma for which 90% of the rows have a high enough sum of kernel values with the others.

    No fixed fraction of the median distance works: with many features, a row's nearest neighbour is nearly that far.
    """
    distinct_rows = np.unique(rows, axis=0)
    median_gamma = resolve_gamma("median", distinct_rows)
    fallback_gamma = _FALLBACK_WIDTH_DIVISOR**2 * median_gamma
    if len(distinct_rows) < _MIN_DENSITY_ROWS:
        return fallback_gamma
    probes = distinct_rows[sample_indices(len(distinct_rows), _MAX_DENSITY_ROWS)]
    exponents = median_gamma * cdist(probes, distinct_rows, "sqeuclidean")

    def compute_excess_density(log_factor: float) -> float:
        densities = np.exp(-np.exp(log_factor) * exponents).sum(axis=1) - 1
        return float(np.quantile(densities, _DENSITY_QUANTILE) - _DENSITY_FACTOR * np.sqrt(len(distinct_rows)))

    low, high = -_MAX_LOG_GAMMA_FACTOR, _MAX_LOG_GAMMA_FACTOR
    if compute_excess_density(low) * compute_excess_density(high) > 0:  # The distances span more than float32 resolves.
        return fallback_gamma
    return float(median_gamma * np.exp(brentq(compute_excess_density, low, high, xtol=1e-3)))


def _label_components(machine: Machine, vectors: Float64Array, neighbor_count: int, slack: float) -> IndexArray:
    """Return each vector's cluster. Near pairs are tested first, so most far ones are already connected and skipped."""
    vector_count = len(vectors)
    clusters = np.arange(vector_count)
    neighbors_by_rank = find_nearest_neighbors(vectors, vectors, min(neighbor_count + 1, vector_count))[1].T
    for neighbors, is_new_pair in zip(neighbors_by_rank, _mark_first_occurrences(neighbors_by_rank), strict=True):
        candidates = np.flatnonzero(is_new_pair & (clusters != clusters[neighbors]))
        for fraction in _SEGMENT_FRACTIONS:
            if len(candidates):
                points = vectors[candidates] + fraction * (vectors[neighbors[candidates]] - vectors[candidates])
                candidates = candidates[machine.decision(points) >= -slack]
        if len(candidates):
            edges = clusters[candidates], clusters[neighbors[candidates]]
            graph = coo_array((np.ones(len(candidates)), edges), (vector_count, vector_count))
            clusters = connected_components(graph, directed=False)[1][clusters]
    return np.unique(clusters, return_inverse=True)[1]


def _mark_first_occurrences(neighbors_by_rank: IndexArray) -> BoolArray:
    """Mark the first occurrence of each unordered pair, since its segment needs only one test."""
    indices = np.arange(neighbors_by_rank.shape[1])
    pair_ids = np.minimum(indices, neighbors_by_rank) * len(indices) + np.maximum(indices, neighbors_by_rank)
    is_first = np.zeros(neighbors_by_rank.shape, bool)
    is_first.flat[np.unique(pair_ids, return_index=True)[1]] = True
    return is_first
