"""Support vector data description: the smallest sphere around the normal rows."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OutlierMixin
from sklearn.utils.validation import check_is_fitted

from oddhost.core.arrays import Float64Array, IndexArray
from oddhost.estimators.distances import Gamma
from oddhost.estimators.kernel_machine import KernelMachine, validate_sample_weight
from oddhost.estimators.training_window import TrainingBatch, TrainingWindow
from oddhost.estimators.validation import check_numbers, validate_labels, warn_if_not_converged
from oddhost.svm import Kernel, Machine, WarmSVDD, fit_svdd


class SVDD(OutlierMixin, KernelMachine):
    """Support vector data description, an outlier detector that can be updated incrementally.

    Fits the smallest sphere in the kernel's feature space that excludes at most a fraction `nu` of the rows, and the
    rows labelled as anomalies. With a kernel that depends only on distance, the boundary is that of scikit-learn's
    `OneClassSVM`.

    Parameters
    ----------
    nu : float, default=0.05
        Upper bound on the fraction of the sample weight outside the sphere, in (0, 1].
    gamma : float or {"scale", "auto", "median"}, default="scale"
        Kernel coefficient. "scale" and "auto" are as in scikit-learn, and "median" makes the kernel's width the
        median distance between rows. `partial_fit` recomputes these three whenever the training rows have doubled.
    kernel : {"rbf", "exponential", "laplacian", "log", "linear", "poly", "sigmoid"}, default="rbf"
        Kernel function; see `oddhost.svm.Kernel`. "sigmoid" is indefinite and issues a warning.
    degree : int, default=3
        Degree of the "poly" kernel.
    coef0 : float, default=0.0
        Constant term of the "poly" and "sigmoid" kernels.
    power : float, default=2.0
        Exponent of the distance in the "log" kernel.
    negative_cost : float, default=1.0
        Upper bound on the magnitude of a labelled anomaly's coefficient, where all coefficients sum to 1.
    max_rows : int or None, default=None
        Number of newest rows that `partial_fit` keeps, or None for all. `fit` uses every row.
    tol : float, default=1e-3
        Optimality gap at which the solver stops.
    max_iter : int, default=-1
        Maximum number of solver iterations; -1 means ten million. Reaching it issues a `ConvergenceWarning`.
    cache_size : float, default=200
        Size of the kernel cache, in MiB.

    Attributes
    ----------
    support_ : ndarray of shape (n_SV,)
        Indices of the support vectors among the training rows.
    support_vectors_ : ndarray of shape (n_SV, n_features)
        The support vectors.
    n_support_ : ndarray of shape (1,)
        Number of support vectors.
    dual_coef_ : ndarray of shape (1, n_SV)
        Weights of the support vectors in the decision function. They sum to 2.
    intercept_ : ndarray of shape (1,)
        Constant in the decision function. With a dot-product kernel, that function also subtracts k(x, x).
    offset_ : float
        Threshold on `score_samples`.
    machine_ : oddhost.svm.Machine
        The solver's result.
    n_iter_ : int
        Solver iterations in the last call, including the final convergence check.
    gap_ : float
        Largest remaining violation of the optimality conditions, comparable with `tol`.
    kernel_ : oddhost.svm.Kernel
        The kernel, with the numeric gamma in use.
    n_rows_ : int
        Number of training rows, all of which the estimator stores.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of those features. Defined only if `X` had string column names.

    Examples
    --------
    >>> import numpy as np
    >>> from oddhost.estimators import SVDD
    >>> X = np.random.default_rng(0).normal(size=(500, 2))
    >>> SVDD(gamma=0.1).fit(X).predict([[0, 0], [6, 6]]).tolist()
    [1, -1]
    """

    _solution: Machine | WarmSVDD

    def __init__(
        self,
        *,
        nu: float = 0.05,
        gamma: Gamma = "scale",
        kernel: str = "rbf",
        degree: int = 3,
        coef0: float = 0.0,
        power: float = 2.0,
        negative_cost: float = 1.0,
        max_rows: int | None = None,
        tol: float = 1e-3,
        max_iter: int = -1,
        cache_size: float = 200,
    ) -> None:
        self.nu = nu
        self.gamma = gamma
        self.kernel = kernel
        self.degree = degree
        self.coef0 = coef0
        self.power = power
        self.negative_cost = negative_cost
        self.max_rows = max_rows
        self.tol = tol
        self.max_iter = max_iter
        self.cache_size = cache_size

    def fit(
        self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None, *, labels: ArrayLike | None = None
    ) -> Self:
        """Fit the sphere from scratch. Normal and unlabelled rows are treated alike.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Training rows.
        y : ignored
            Present for compatibility with scikit-learn.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weight of each row. None means 1 for all.
        labels : array-like of shape (n_samples,), default=None
            +1 for a normal row, -1 for an anomaly and 0 for an unlabelled row. None means all unlabelled.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._reset()
        self._fit_window(TrainingWindow.from_batch(self._validate_batch(X, sample_weight, labels)))
        warn_if_not_converged(self._solution)
        return self

    def partial_fit(
        self,
        X: ArrayLike,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        labels: ArrayLike | None = None,
        retire: ArrayLike | None = None,
    ) -> Self:
        """Remove the rows at `retire`, append `X`, keep the newest `max_rows`, and refit with a warm start.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to append. May be empty once the estimator is fitted.
        y : ignored
            Present for compatibility with scikit-learn.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weight of each row. None means 1 for all.
        labels : array-like of shape (n_samples,), default=None
            +1 for a normal row, -1 for an anomaly and 0 for an unlabelled row. None means all unlabelled.
        retire : int or array-like of int, default=None
            Indices of training rows to remove first: 0 is the oldest and -1 the newest.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._update_window(self._validate_batch(X, sample_weight, labels), retire)
        warn_if_not_converged(self._solution)
        return self

    def decision_function(self, X: ArrayLike) -> Float64Array:
        """Compute the squared radius minus each row's squared distance from the centre.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.

        Returns
        -------
        ndarray of shape (n_samples,)
            Positive inside the sphere and negative outside.
        """
        rows = self._validate_prediction_rows(X)
        return self.machine_.decision(rows, quick=True)

    def score_samples(self, X: ArrayLike) -> Float64Array:
        """Compute each row's normality score.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.

        Returns
        -------
        ndarray of shape (n_samples,)
            `decision_function(X) + offset_`. Lower is more anomalous.
        """
        return self.decision_function(X) + self.offset_

    def predict(self, X: ArrayLike) -> IndexArray:
        """Predict whether each row lies outside the sphere.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.

        Returns
        -------
        ndarray of shape (n_samples,)
            -1 for an anomaly and +1 for a normal row.
        """
        return np.where(self.decision_function(X) < 0, -1, 1)

    @property
    def machine_(self) -> Machine:
        """The solver's result."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self._solution.machine if isinstance(self._solution, WarmSVDD) else self._solution

    @property
    def support_(self) -> IndexArray:
        """The indices of the support vectors among the training rows."""
        return self.machine_.coefficients.nonzero()[0]

    @property
    def n_support_(self) -> IndexArray:
        """The number of support vectors."""
        return np.array([len(self.support_)])

    @property
    def dual_coef_(self) -> Float64Array:
        """The weights of the support vectors in the decision function, which sum to 2."""
        return self.machine_.scale * self.machine_.coefficients[None, self.support_]

    @property
    def intercept_(self) -> Float64Array:
        """The constant in the decision function."""
        return np.array([self.machine_.intercept])

    @property
    def offset_(self) -> float:
        """The threshold on `score_samples`."""
        return -self.machine_.offset

    @property
    def n_iter_(self) -> int:
        """The solver's iterations in the last call, including the final convergence check."""
        return self.machine_.iterations + self.machine_.converged

    @property
    def gap_(self) -> float:
        """The largest remaining violation of the optimality conditions, comparable with `tol`."""
        return self.machine_.gap

    def _validate_batch(self, X: ArrayLike, sample_weight: ArrayLike | None, labels: ArrayLike | None) -> TrainingBatch:
        """Return a batch in which anomalies have the class index 1, and all other rows 0."""
        rows = self._validate_training_rows(X)
        class_indices = (validate_labels(labels, len(rows)) < 0).astype(np.intp)
        return TrainingBatch(rows, class_indices, validate_sample_weight(sample_weight, len(rows)))

    def _get_subclass_parameters(self) -> tuple[Any, ...]:
        return self.nu, self.negative_cost

    def _get_solver_arguments(self, batch: TrainingBatch) -> dict[str, Any]:
        arguments = {
            "negative": batch.class_indices == 1,
            "weights": batch.weights,
            "negative_cost": self.negative_cost,
        }
        return arguments | self._get_solver_options()

    def _fit_cold(self, batch: TrainingBatch, kernel: Kernel) -> None:
        check_numbers(nu=self.nu, negative_cost=self.negative_cost)
        if not np.count_nonzero(batch.weights):
            raise ValueError("every sample_weight is zero")
        self._solution = fit_svdd(batch.rows, kernel, self.nu, **self._get_solver_arguments(batch))

    def _fit_warm(self, batch: TrainingBatch, retired: IndexArray) -> None:
        if not isinstance(self._solution, WarmSVDD):
            current, start = self._window.to_batch(), self._solution.coefficients
            arguments = self._get_solver_arguments(current)
            self._solution = WarmSVDD(current.rows, self.kernel_, self.nu, start=start, **arguments)
        self._solution.apply_update(batch.rows, np.where(batch.class_indices, -batch.weights, batch.weights), retired)
