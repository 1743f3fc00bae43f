"""Subspace regularization (Pannu 2012, section 3.2.4): least squares along directions in which all the rows vary."""

import warnings
from collections.abc import Iterator
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import null_space
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from oddhost.core.arrays import Float64Array
from oddhost.estimators.distances import Gamma
from oddhost.estimators.partially_labelled import UNLABELLED, PartiallyLabelledClassifier
from oddhost.estimators.projection import KernelMap
from oddhost.estimators.sampling import sample_rows, split_rows
from oddhost.estimators.validation import check_choice, check_positive_integers, check_positive_numbers

_MIN_SINGULAR_VALUE_RATIO = 1e-10  # relative to the largest


class _Direction(NamedTuple):
    axis: Float64Array
    slope: float
    losses: list[float]  # after each iteration
    converged: bool


class SubspaceRegularization(PartiallyLabelledClassifier):
    """A semi-supervised least-squares classifier, regularised by the reconstruction error of all the rows.

    Finds orthonormal directions that minimise the squared error on the labelled rows plus `alpha` times the error of
    reconstructing every row from those directions. More than two classes are fitted one-vs-rest. Features should be on
    a common scale.

    Parameters
    ----------
    n_components : int, default=2
        Number of directions, which is limited to the rank of the rows.
    alpha : float or "auto", default="auto"
        Weight of the reconstruction error. A large value gives principal component regression, and a small one least
        squares. "auto" makes both errors equal at the start.
    kernel : {"linear", "rbf"}, default="linear"
        With "rbf", the method works on kernel principal scores.
    gamma : float or {"median", "scale", "auto"}, default="median"
        Coefficient of the "rbf" kernel. "median" makes its width the median distance between landmarks. "scale" and
        "auto" are as in scikit-learn.
    n_landmarks : int, default=300
        Number of random rows on which the kernel is evaluated. With no more rows than this, the result is exact.
    unlabelled : object, default="auto"
        Value of `y` that marks an unlabelled row. "auto" means -1, unless `y` contains exactly -1 and +1, which are
        then two classes.
    max_iter : int, default=10_000
        Maximum number of iterations for each direction. Reaching it issues a `ConvergenceWarning`.
    tol : float, default=1e-8
        A direction has converged when an iteration lowers its loss by at most this fraction of the initial loss.
    random_state : int, RandomState instance or None, default=None
        Controls the choice of landmarks.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        Class labels, sorted.
    unlabelled_ : object
        The value of `y` that marked unlabelled rows.
    components_ : ndarray of shape (n_problems, n_components, n_embedded_features)
        The directions. There is one binary problem with two classes, and otherwise one for each class.
    slopes_ : ndarray of shape (n_problems, n_components)
        Regression coefficient along each direction.
    intercept_ : ndarray of shape (n_problems,)
        Constant in each decision function.
    mean_ : ndarray of shape (n_embedded_features,)
        Mean of the embedded training rows.
    feature_map_ : KernelMap or None
        The kernel embedding, or None for the linear kernel.
    loss_curves_ : list of list of float
        For each direction of each problem, the loss after each iteration.
    n_iter_ : int
        Largest number of iterations for any direction.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of those features. Defined only if `X` had string column names.

    Examples
    --------
    >>> from oddhost.estimators import SubspaceRegularization
    >>> X = [[0], [1], [8], [9]]
    >>> SubspaceRegularization().fit(X, [0, -1, -1, 1]).predict(X).tolist()
    [0, 0, 1, 1]
    """

    def __init__(
        self,
        n_components: int = 2,
        *,
        alpha: float | Literal["auto"] = "auto",
        kernel: Literal["linear", "rbf"] = "linear",
        gamma: Gamma = "median",
        n_landmarks: int = 300,
        unlabelled: object = "auto",
        max_iter: int = 10_000,
        tol: float = 1e-8,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_components = n_components
        self.alpha = alpha
        self.kernel = kernel
        self.gamma = gamma
        self.n_landmarks = n_landmarks
        self.unlabelled = unlabelled
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the directions and their slopes.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Training rows.
        y : array-like of shape (n_samples,)
            Class of each row, or the `unlabelled` marker. At least two classes must be present.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._check_parameters()
        rows, class_indices = self._validate_training_data(X, y)
        self.feature_map_ = None
        if self.kernel == "rbf":
            landmarks = sample_rows(rows, self.n_landmarks, check_random_state(self.random_state))
            self.feature_map_ = KernelMap.from_landmarks(landmarks, "rbf", self.gamma).to_nystroem()
        self.mean_ = np.sum([chunk.sum(axis=0) for chunk in self._embed_chunks(rows)], axis=0) / len(rows)
        singular_values, axes = _compute_chunked_svd(chunk - self.mean_ for chunk in self._embed_chunks(rows))
        is_labelled = class_indices != UNLABELLED
        positive_classes = np.arange(len(self.classes_)) if len(self.classes_) > 2 else np.array([1])
        signs_by_problem = np.where(class_indices[is_labelled] == positive_classes[:, None], 1.0, -1.0)
        self.intercept_ = signs_by_problem.mean(axis=1)
        scores = np.concatenate([(chunk - self.mean_) @ axes.T for chunk in self._embed_chunks(rows[is_labelled])])
        solutions = [
            self._fit_problem(np.square(singular_values), scores, signs - signs.mean()) for signs in signs_by_problem
        ]
        self._set_fitted_attributes(solutions, axes)
        return self

    def _check_parameters(self) -> None:
        check_positive_integers(n_components=self.n_components, n_landmarks=self.n_landmarks, max_iter=self.max_iter)
        check_positive_numbers(tol=self.tol)
        if self.alpha != "auto":
            check_positive_numbers(alpha=self.alpha)
        check_choice("kernel", self.kernel, ("linear", "rbf"))

    def _fit_problem(
        self, sums_of_squares: Float64Array, labelled_scores: Float64Array, targets: Float64Array
    ) -> list[_Direction]:
        """Find the directions of one binary problem, in the basis of the principal axes.

        `sums_of_squares` is over all rows' scores on each axis, and `labelled_scores` belong to the centred `targets`.
        """
        alpha = float(targets @ targets / (sums_of_squares.sum() or 1) if self.alpha == "auto" else self.alpha)
        scatter, basis, directions = np.diag(sums_of_squares), np.eye(len(sums_of_squares)), []
        for _ in range(min(self.n_components, len(sums_of_squares))):
            # Searching in a basis of the orthogonal complement keeps the axes orthogonal, however small alpha is.
            local = _fit_direction(
                basis.T @ scatter @ basis, labelled_scores @ basis, targets, alpha, self.max_iter, self.tol
            )
            directions.append(local._replace(axis=basis @ local.axis))
            targets = targets - local.slope * labelled_scores @ directions[-1].axis
            basis = basis @ null_space(local.axis[None])
        return directions

    def _set_fitted_attributes(self, solutions: list[list[_Direction]], axes: Float64Array) -> None:
        directions = [direction for solution in solutions for direction in solution]
        shape = len(solutions), len(solutions[0])
        self.components_ = np.reshape([direction.axis for direction in directions], (*shape, len(axes))) @ axes
        self.slopes_ = np.array([direction.slope for direction in directions]).reshape(shape)
        self.loss_curves_ = [direction.losses for direction in directions]
        self.n_iter_ = max(map(len, self.loss_curves_), default=1) - 1
        if not all(direction.converged for direction in directions):
            message = f"a direction did not converge in {self.max_iter} iterations; raise max_iter or tol"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def _embed_chunks(self, rows: Float64Array) -> Iterator[Float64Array]:
        """Yield the embedded rows in chunks, since there are many more kernel features than input features."""
        if self.feature_map_ is None:
            return iter([rows])
        return map(self.feature_map_, split_rows(rows, len(self.feature_map_.landmarks)))

    def _compute_class_scores(self, rows: Float64Array) -> Float64Array:
        weights = np.einsum("cp,cpd->dc", self.slopes_, self.components_)
        scores = np.concatenate([(chunk - self.mean_) @ weights for chunk in self._embed_chunks(rows)])
        return np.asarray(scores + self.intercept_)


def _compute_chunked_svd(centered_chunks: Iterator[Float64Array]) -> tuple[Float64Array, Float64Array]:
    """Return the non-negligible singular values of the stacked chunks, and their right singular vectors as rows.

    The triangular factor of a QR decomposition has the same ones, in few rows.
    """
    triangular = next(centered_chunks)
    for chunk in centered_chunks:
        triangular = np.asarray(np.linalg.qr(np.vstack([triangular, chunk]), mode="r"))
    _, singular_values, axes = np.linalg.svd(triangular, full_matrices=False)
    is_significant = singular_values > _MIN_SINGULAR_VALUE_RATIO * singular_values[0]
    return singular_values[is_significant], axes[is_significant]


def _fit_direction(
    scatter: Float64Array, labelled_scores: Float64Array, targets: Float64Array, alpha: float, max_iter: int, tol: float
) -> _Direction:
    """Run alternating least squares from the first principal axis. One SVD solves every iteration's linear system."""
    _, singular_values, row_space = np.linalg.svd(labelled_scores, full_matrices=False)
    axis = np.linalg.eigh(scatter)[1][:, -1]
    target_products, total_scatter = labelled_scores.T @ targets, float(np.trace(scatter))
    losses: list[float] = []
    while True:
        projections, scatter_product = labelled_scores @ axis, scatter @ axis
        slope = float(targets @ projections / (projections @ projections)) if projections.any() else 0.0
        explained_scatter = float(axis @ scatter_product)
        regression_error = float(np.square(targets - slope * projections).sum())
        losses.append(regression_error + alpha * (total_scatter - explained_scatter))
        converged = len(losses) > 1 and losses[-2] - losses[-1] <= tol * abs(losses[0])
        if converged or len(losses) > max_iter:
            return _Direction(axis, slope, losses, converged)
        ridge, row_space_product = alpha * explained_scatter, row_space @ scatter_product
        right_side = slope * row_space @ target_products + alpha * row_space_product
        axis = row_space.T @ (right_side / ((slope * singular_values) ** 2 + ridge))
        # Add the component that is orthogonal to all labelled rows.
        axis += (scatter_product - row_space.T @ row_space_product) / explained_scatter
        axis /= np.linalg.norm(axis)
