"""Fisher's criterion J = trace(inv(R) B) as a function of a partition into clusters, and its maximisation.

B is the scatter between clusters, W = T - B the scatter within them, and R = r W + (1 - r) diag(W) + eps I. A partition
is given by its clusters' `fractions` of the rows and their `centers`, measured from the mean of all rows.
"""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg.blas import dsyrk
from scipy.linalg.lapack import dposv
from sklearn.manifold import spectral_embedding
from sklearn.neighbors import kneighbors_graph
from sklearn.utils.extmath import randomized_svd

from oddhost.core.arrays import Float64Array, IndexArray
from oddhost.estimators.projection import MIN_EIGENVALUE_RATIO

_SPECTRAL_NEIGHBOR_COUNT = 7
_MAX_KMEANS_ITERATIONS = 20


@dataclass(frozen=True)
class PartitionEvaluation:
    """J for one partition, and the metric G in which a row's nearest centre is the one that raises J most."""

    objective: float
    centers: Float64Array
    metric_centers: Float64Array  # G @ centers.T

    def compute_costs(self, points: Float64Array) -> Float64Array:
        """Return each point's squared distance to each centre under G, minus a term that all centres share."""
        costs: Float64Array = (self.centers.T * self.metric_centers).sum(axis=0) - 2 * (points @ self.metric_centers)
        return costs


class FisherCriterion:
    """The criterion for points whose total scatter T is `covariance`, with eps = ridge * trace(T)."""

    def __init__(self, covariance: Float64Array, r: float, ridge: float) -> None:
        self.covariance, self.r = covariance, r
        self._constant_term = r * covariance + ridge * np.trace(covariance) * np.eye(len(covariance))
        self._constant_inverse = np.linalg.inv(self._constant_term) if r == 1 else None

    def evaluate_partition(self, fractions: Float64Array, centers: Float64Array) -> PartitionEvaluation:
        """Compute J and its gradient with respect to the memberships."""
        between_factor = np.sqrt(fractions)[:, None] * centers
        solution = self._solve(between_factor)
        metric_centers = solution / np.sqrt(fractions) + self.r * solution @ (solution.T @ centers.T)
        if self.r < 1:
            metric_centers += (1 - self.r) * np.square(solution).sum(axis=1, keepdims=True) * centers.T
        return PartitionEvaluation(float(np.vdot(between_factor.T, solution)), centers, metric_centers)

    def compute_discriminants(
        self, fractions: Float64Array, centers: Float64Array
    ) -> tuple[Float64Array, Float64Array]:
        """Return the positive eigenvalues of B v = lambda R v, largest first, and their eigenvectors as columns."""
        between_factor = np.sqrt(fractions)[:, None] * centers
        solution = self._solve(between_factor)
        eigenvalues, eigenvectors = np.linalg.eigh(between_factor @ solution)
        largest = np.argsort(-eigenvalues)[: min(len(fractions) - 1, len(self.covariance))]
        selected = largest[eigenvalues[largest] > MIN_EIGENVALUE_RATIO * max(1.0, 1e-6 * eigenvalues[-1])]
        return eigenvalues[selected], solution @ eigenvectors[:, selected]

    def _solve(self, between_factor: Float64Array) -> Float64Array:
        """Return inv(R) @ F.T, where F is `between_factor` and B = F.T @ F."""
        if self._constant_inverse is not None:  # The Woodbury identity leaves one equation per cluster.
            product = between_factor @ self._constant_inverse
            return _solve_positive_definite(np.eye(len(between_factor)) - product @ between_factor.T, product).T
        regularized = dsyrk(-self.r, between_factor.T, beta=1.0, c=self._constant_term.T, lower=True)
        within_diagonal = np.maximum(self.covariance.diagonal() - np.square(between_factor).sum(axis=0), 0)
        np.fill_diagonal(regularized, regularized.diagonal() + (1 - self.r) * within_diagonal)
        return _solve_positive_definite(regularized, between_factor.T)


def _solve_positive_definite(matrix: Float64Array, right_side: Float64Array) -> Float64Array:
    """Solve by Cholesky decomposition of the lower triangle of `matrix`, which is overwritten."""
    solution: Float64Array
    _, solution, error_code = dposv(matrix, right_side, lower=True, overwrite_a=True)
    if error_code:
        raise ValueError("the scatter within clusters is singular; raise ridge")
    return solution


@dataclass(frozen=True)
class LocalOptimum:
    """The partition at which a local search stopped."""

    evaluation: PartitionEvaluation
    labels: IndexArray
    iteration_count: int
    converged: bool


def find_best_optimum(
    criterion: FisherCriterion, points: Float64Array, initial_partitions: Iterable[IndexArray], max_iter: int
) -> LocalOptimum:
    """Search from each initial partition, once for those that differ only in their cluster numbers."""
    distinct = {np.unique(labels, return_index=True)[1][labels].tobytes(): labels for labels in initial_partitions}
    optima = (find_local_optimum(criterion, points, labels, max_iter) for labels in distinct.values())
    return max(optima, key=lambda optimum: optimum.evaluation.objective)


def find_local_optimum(
    criterion: FisherCriterion, points: Float64Array, labels: IndexArray, max_iter: int
) -> LocalOptimum:
    """Reassign all centred `points` to their nearest centre under G, while that raises J and empties no cluster.

    J is convex in the memberships, so its maximum is at a hard partition and no fuzzy one needs to be tried.
    """
    one_hot = np.eye(labels.max() + 1)

    def evaluate_labels(labels: IndexArray, sizes: IndexArray) -> PartitionEvaluation:
        return criterion.evaluate_partition(sizes / len(points), one_hot[labels].T @ points / sizes[:, None])

    best = evaluate_labels(labels, np.bincount(labels))
    for iteration in range(1, max_iter + 1):
        new_labels = best.compute_costs(points).argmin(axis=1)
        sizes = np.bincount(new_labels, minlength=len(one_hot))
        if (
            (new_labels == labels).all()
            or not sizes.all()
            or (evaluation := evaluate_labels(new_labels, sizes)).objective <= best.objective
        ):
            return LocalOptimum(best, labels, iteration, converged=True)
        best, labels = evaluation, new_labels
    return LocalOptimum(best, labels, max_iter, converged=False)


def generate_initial_partitions(
    rows: Float64Array, points: Float64Array, cluster_count: int, rng: np.random.RandomState
) -> Iterator[IndexArray]:
    """Yield partitions without end: the article's random one, nine by k-means, one spectral, then random ones.

    J has many local maxima, hence the variety. `points` are the `rows`, embedded and centred.
    """
    balanced_labels = np.arange(len(rows)) % cluster_count
    yield rng.permutation(balanced_labels)
    if 1 < cluster_count < len(rows) - 1:
        rows = rows - rows.mean(axis=0)
        left_vectors, singular_values, _ = randomized_svd(points, 2 * cluster_count, n_iter=2, random_state=rng)
        scores = left_vectors * singular_values
        leading_scores = [scores[:, :count] for count in (cluster_count - 1, cluster_count, 2 * cluster_count)]
        # None stands for the spectral embedding. It is the most expensive and comes last, so a low n_init skips it.
        for features in [*leading_scores, rows, *leading_scores, rows, rows, None]:
            if features is None:
                features = _compute_spectral_embedding(rows, cluster_count, rng)
            labels = _run_kmeans(features, cluster_count, rng)
            yield labels if np.bincount(labels, minlength=cluster_count).all() else rng.permutation(balanced_labels)
    while True:
        yield rng.permutation(balanced_labels)


def _compute_spectral_embedding(rows: Float64Array, dimension: int, rng: np.random.RandomState) -> Float64Array:
    graph = kneighbors_graph(rows, min(_SPECTRAL_NEIGHBOR_COUNT, len(rows) - 1))
    with warnings.catch_warnings(action="ignore"):  # It warns about a disconnected graph, which is the best case here.
        embedding: Float64Array = spectral_embedding(
            graph + graph.T, n_components=dimension, drop_first=False, random_state=rng
        )
    return embedding


def _run_kmeans(features: Float64Array, cluster_count: int, rng: np.random.RandomState) -> IndexArray:
    """Run Lloyd's algorithm from k-means++ seeds. scikit-learn's overhead exceeds the local search that follows."""
    seeds, squared_distances = [rng.randint(len(features))], np.full(len(features), np.inf)
    for uniform in rng.random_sample(cluster_count - 1):
        squared_distances = np.minimum(squared_distances, np.square(features - features[seeds[-1]]).sum(axis=1))
        cumulative = squared_distances.cumsum()
        seeds.append(int(np.searchsorted(cumulative, uniform * cumulative[-1])))
    centers, labels = features[seeds], np.full(len(features), -1)
    for _ in range(_MAX_KMEANS_ITERATIONS):
        previous_labels, labels = labels, (np.square(centers).sum(axis=1) - 2 * (features @ centers.T)).argmin(axis=1)
        if (labels == previous_labels).all():
            break
        memberships = labels == np.arange(cluster_count)[:, None]
        centers = memberships @ features / np.maximum(memberships.sum(axis=1, keepdims=True), 1)
    return labels
