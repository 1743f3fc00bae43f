"""The soft-margin support vector classifier."""

from collections.abc import Iterator
from itertools import combinations
from math import comb
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import assert_all_finite, check_is_fitted, column_or_1d

from oddhost.core.arrays import Float64Array, FloatArray, IndexArray
from oddhost.estimators.distances import Gamma
from oddhost.estimators.kernel_machine import KernelMachine, validate_sample_weight
from oddhost.estimators.one_vs_one import IncrementalOneVsOne
from oddhost.estimators.sampling import split_rows
from oddhost.estimators.training_window import TrainingBatch, TrainingWindow
from oddhost.estimators.validation import check_choice, check_class_count, check_positive_numbers, warn_if_not_converged
from oddhost.svm import Kernel
from oddhost.svm.multiclass import count_votes, find_unique_labels
from oddhost.svm.validation import require_finite, validate_row_values


class SVM(ClassifierMixin, KernelMachine):
    """C-support vector classifier that can be updated incrementally.

    Solves the problem of scikit-learn's `SVC`: one binary SVM for each pair of classes, and a majority vote.

    Parameters
    ----------
    C : float, default=1.0
        Penalty for a row within the margin, multiplied by its sample weight and class weight.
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
    class_weight : dict, "balanced" or None, default=None
        Factor on `C` for each class. "balanced" is inversely proportional to the class's number of training rows.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
        With more than two classes, whether `decision_function` has a column for each class or for each pair.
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
    classes_ : ndarray of shape (n_classes,)
        Class labels, sorted.
    support_ : ndarray of shape (n_SV,)
        Indices of the support vectors among the training rows, grouped by class.
    support_vectors_ : ndarray of shape (n_SV, n_features)
        The support vectors.
    n_support_ : ndarray of shape (n_classes,)
        Number of support vectors in each class.
    dual_coef_ : ndarray of shape (n_classes - 1, n_SV)
        Signed weight of each support vector against each other class, laid out as in `SVC`.
    intercept_ : ndarray of shape (n_pairs,)
        Constant in each pair's decision function.
    coef_ : ndarray of shape (n_pairs, n_features)
        Each pair's feature weights. Defined only for the linear kernel.
    n_iter_ : ndarray of shape (n_pairs,)
        Iterations in each pair's last solve, including the final convergence check.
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
    >>> from oddhost.estimators import SVM
    >>> SVM(kernel="linear").fit([[-1], [1]], ["idle", "busy"]).predict([[3]]).tolist()
    ['busy']
    """

    classes_: NDArray[Any]
    _model: IncrementalOneVsOne

    def __init__(
        self,
        *,
        C: float = 1.0,
        gamma: Gamma = "scale",
        kernel: str = "rbf",
        degree: int = 3,
        coef0: float = 0.0,
        power: float = 2.0,
        class_weight: dict[Any, float] | Literal["balanced"] | None = None,
        decision_function_shape: Literal["ovr", "ovo"] = "ovr",
        max_rows: int | None = None,
        tol: float = 1e-3,
        max_iter: int = -1,
        cache_size: float = 200,
    ) -> None:
        self.C = C
        self.gamma = gamma
        self.kernel = kernel
        self.degree = degree
        self.coef0 = coef0
        self.power = power
        self.class_weight = class_weight
        self.decision_function_shape = decision_function_shape
        self.max_rows = max_rows
        self.tol = tol
        self.max_iter = max_iter
        self.cache_size = cache_size

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the classifier from scratch.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Training rows.
        y : array-like of shape (n_samples,)
            Class of each row. At least two classes must be present.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weight of each row. None means 1 for all.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._reset()
        rows, labels = self._validate_training_data(X, y)
        self.classes_ = find_unique_labels(labels)
        if len(self.classes_) < 2:
            raise ValueError(f"y must contain at least two classes, got one class: {self.classes_.tolist()}")
        if isinstance(self.class_weight, dict):
            weighted, classes = set(self.class_weight), set(self.classes_.tolist())
            if weighted - classes and classes - weighted:
                raise ValueError(f"class_weight has classes that are not in y: {sorted(weighted - classes, key=str)}")
        batch = TrainingBatch(
            rows, self.classes_.searchsorted(labels), validate_sample_weight(sample_weight, len(rows))
        )
        self._fit_window(TrainingWindow.from_batch(batch))
        warn_if_not_converged(*self._model.solutions)
        return self

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        retire: ArrayLike | None = None,
    ) -> Self:
        """Remove the rows at `retire`, append `X`, keep the newest `max_rows`, and refit with a warm start.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to append. May be empty once the estimator is fitted.
        y : array-like of shape (n_samples,)
            Class of each row. A new class is added to `classes_`.
        classes : array-like of shape (n_classes,), default=None
            Classes to add to `classes_` in place of those in `y`. A class is never predicted while it has no rows.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weight of each row. None means 1 for all.
        retire : int or array-like of int, default=None
            Indices of training rows to remove first: 0 is the oldest and -1 the newest.

        Returns
        -------
        self
            The fitted estimator.
        """
        rows, labels = self._validate_training_data(X, y)
        weights, old_attributes = validate_sample_weight(sample_weight, len(rows)), vars(self).copy()
        try:
            has_new_classes = self._add_classes(labels if classes is None else np.asarray(classes))
            if classes is not None and (unknown := set(labels.tolist()).difference(self.classes_.tolist())):
                raise ValueError(f"y has labels that are not in classes: {sorted(unknown, key=str)}")
            batch = TrainingBatch(rows, self.classes_.searchsorted(labels), weights)
            self._update_window(batch, retire, force_cold=has_new_classes)
        except ValueError:
            if vars(self).get("classes_") is not old_attributes.get("classes_"):
                self.__dict__ = old_attributes
            raise
        warn_if_not_converged(*self._model.solutions)
        return self

    def decision_function(self, X: ArrayLike) -> Float64Array:
        """Compute the decision values.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.

        Returns
        -------
        ndarray of shape (n_samples,), (n_samples, n_classes) or (n_samples, n_pairs)
            With two classes, positive for the second. With more, see `decision_function_shape`.
        """
        rows = self._validate_prediction_rows(X)
        if len(self.classes_) == 2:
            return np.asarray(-self._model.compute_decisions(rows)[0])
        if self.decision_function_shape == "ovo":
            return self._model.compute_decisions(rows).T
        return np.concatenate([self._compute_class_scores(chunk) for chunk in self._iterate_pair_decisions(rows)])

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Predict the class that wins the most pairs, or the first such class in a tie.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.

        Returns
        -------
        ndarray of shape (n_samples,)
            An element of `classes_` for each row.
        """
        chunks = self._iterate_pair_decisions(self._validate_prediction_rows(X))
        winners = [count_votes(decisions, len(self.classes_)).argmax(axis=0) for decisions in chunks]
        return np.asarray(self.classes_[np.concatenate(winners)])

    @property
    def support_(self) -> IndexArray:
        """The indices of the support vectors among the training rows, grouped by class as in `SVC`."""
        support = np.flatnonzero(self._fitted_model.collect_coefficients().any(axis=0))
        return support[self._model.class_indices[support].argsort(kind="stable")]

    @property
    def n_support_(self) -> IndexArray:
        """The number of support vectors in each class."""
        return np.bincount(self._fitted_model.class_indices[self.support_], minlength=len(self.classes_))

    @property
    def dual_coef_(self) -> Float64Array:
        """Each support vector's signed weight against each other class, laid out as in `SVC`."""
        return self._decision_sign * self._fitted_model.collect_coefficients()[:, self.support_]

    @property
    def intercept_(self) -> Float64Array:
        """The constant in each pair's decision function."""
        model = self._fitted_model
        return self._decision_sign * model.map_machines(
            lambda machine: machine.intercept, model.get_default_decisions()
        )

    @property
    def coef_(self) -> Float64Array:
        """Each pair's feature weights, for the linear kernel."""
        model, zeros = self._fitted_model, np.zeros((len(self.intercept_), self.n_features_in_))
        if self.kernel_.name != "linear":
            raise AttributeError(f"coef_ is defined only for kernel='linear', got {self.kernel_.name!r}")
        return self._decision_sign * model.map_machines(lambda machine: machine.direction, zeros)

    @property
    def n_iter_(self) -> IndexArray:
        """The iterations in each pair's last solve, including the final convergence check."""
        zeros = np.zeros(len(self._fitted_model.get_default_decisions()))
        return self._model.map_machines(lambda machine: machine.iterations + machine.converged, zeros).astype(np.intp)

    @property
    def gap_(self) -> float:
        """The largest remaining violation of the optimality conditions in any pair, comparable with `tol`."""
        return max((solution.gap for solution in self._fitted_model.solutions), default=0.0)

    @property
    def _fitted_model(self) -> IncrementalOneVsOne:
        check_is_fitted(self)
        return self._model

    @property
    def _decision_sign(self) -> float:
        """-1 with two classes, where `SVC`'s decision is positive for the second class and not the first."""
        check_is_fitted(self)
        return -1.0 if len(self.classes_) == 2 else 1.0

    def _iterate_pair_decisions(self, rows: FloatArray) -> Iterator[Float64Array]:
        """Yield the pairs' decisions in chunks of rows, since the number of pairs is quadratic in the classes."""
        chunks = split_rows(rows, comb(len(self.classes_), 2))
        if len(chunks) > 1:
            require_finite(rows)  # So that an error gives the row's index in X, not in its chunk.
        return map(self._model.compute_decisions, chunks)

    def _compute_class_scores(self, pair_decisions: Float64Array) -> Float64Array:
        class_count = len(self.classes_)
        margins = np.zeros((class_count, pair_decisions.shape[1]))
        for decisions, (first, second) in zip(pair_decisions, combinations(range(class_count), 2), strict=True):
            margins[first] += decisions
            margins[second] -= decisions
        # As in SVC, margins are scaled to less than a third of a vote, so that they only break ties.
        return np.asarray(count_votes(pair_decisions, class_count) + margins / (3 * (np.abs(margins) + 1))).T

    def _validate_training_data(self, X: ArrayLike, y: ArrayLike) -> tuple[FloatArray, NDArray[Any]]:
        rows = self._validate_training_rows(X)
        labels: Any = y
        if not _is_label_vector(labels):
            labels = column_or_1d(y, warn=True)
            assert_all_finite(labels, input_name="y")
            check_classification_targets(labels)
        if len(labels) != len(rows):
            raise ValueError(f"X and y have inconsistent numbers of samples: {len(rows)} and {len(labels)}")
        return rows, labels

    def _add_classes(self, labels: NDArray[Any]) -> bool:
        """Add new labels to `classes_`, update the training rows' class indices, and return whether any was new."""
        if not self.__sklearn_is_fitted__():
            self.classes_ = np.unique(labels)
            return True
        if set(labels.tolist()).issubset(self.classes_.tolist()):
            return False
        classes, buffer = unique_labels(self.classes_, labels), self._window.buffer
        buffer = buffer._replace(class_indices=classes.searchsorted(self.classes_)[buffer.class_indices])
        self.classes_, self._window = classes, self._window._replace(buffer=buffer)
        return True

    def _get_subclass_parameters(self) -> tuple[Any, ...]:
        return self.C, dict(self.class_weight) if isinstance(self.class_weight, dict) else self.class_weight

    def _fit_cold(self, batch: TrainingBatch, kernel: Kernel) -> None:
        check_positive_numbers(C=self.C)
        check_class_count(len(self.classes_))
        check_choice("decision_function_shape", self.decision_function_shape, ("ovr", "ovo"))
        class_costs = self.C * _validate_class_weight(self.class_weight, self.classes_)
        is_balanced = self.class_weight == "balanced"
        self._model = IncrementalOneVsOne(batch, kernel, class_costs, is_balanced, self._get_solver_options())

    def _fit_warm(self, batch: TrainingBatch, retired: IndexArray) -> None:
        if not self._model.try_update(self._window, batch, retired):
            self._fit_cold(self._window.apply_update(batch, retired).to_batch(), self.kernel_)


def _validate_class_weight(class_weight: Any, classes: NDArray[Any]) -> Float64Array:
    """Return each class's constant factor on C. The factors of "balanced" depend on the rows, and are applied later."""
    if isinstance(class_weight, dict):
        weights = [class_weight.get(label, 1) for label in classes.tolist()]
        return validate_row_values("class_weight", weights, len(classes), minimum=0)
    if class_weight is not None and not (isinstance(class_weight, str) and class_weight == "balanced"):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict, got {class_weight!r}")
    return np.ones(len(classes))


def _is_label_vector(labels: Any) -> bool:
    """Return whether scikit-learn's slower validation would accept `labels` as class labels without conversion."""
    if type(labels) is not np.ndarray or labels.ndim != 1:
        return False
    if labels.dtype.kind == "f":
        return not np.count_nonzero(np.isinf(labels) | (labels != np.rint(labels)))
    return labels.dtype.kind in "biuU"
