"""The base class of `SVDD` and `SVM`: kernel parameters, the training rows, and the choice of a cold or warm start."""

import warnings
from abc import ABC, abstractmethod
from numbers import Integral
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from oddhost.core.arrays import Float64Array, FloatArray, IndexArray
from oddhost.estimators.distances import Gamma, resolve_gamma
from oddhost.estimators.training_window import TrainingBatch, TrainingWindow
from oddhost.estimators.validation import check_numbers, check_positive_numbers, check_row_count
from oddhost.svm import Kernel
from oddhost.svm.dual import MAX_ITERATIONS
from oddhost.svm.validation import require_finite, validate_row_values

_FLOAT_DTYPES = (np.float64, np.float32)
_get_shared_parameters = attrgetter("kernel", "gamma", "degree", "coef0", "power", "tol", "max_iter", "cache_size")


class KernelMachine(BaseEstimator, ABC):
    """Base class of the kernel machines that `partial_fit` updates with a warm start.

    Fitted attributes are properties, so that an update costs only the solver's work.
    """

    kernel: str
    gamma: Gamma
    degree: int
    coef0: float
    power: float
    tol: float
    max_iter: int
    cache_size: float
    max_rows: int | None
    kernel_: Kernel
    _window: TrainingWindow

    @abstractmethod
    def _get_subclass_parameters(self) -> tuple[Any, ...]:
        """Return the subclass's parameters that require a cold start when they change."""

    @abstractmethod
    def _fit_cold(self, batch: TrainingBatch, kernel: Kernel) -> None:
        """Fit `batch` from scratch."""

    @abstractmethod
    def _fit_warm(self, batch: TrainingBatch, retired: IndexArray) -> None:
        """Update the fit: remove the window's rows at the indices `retired`, and append `batch`."""

    @property
    @abstractmethod
    def support_(self) -> IndexArray:
        """The indices of the support vectors among the training rows."""

    @property
    def support_vectors_(self) -> FloatArray:
        """The support vectors."""
        support = self.support_  # Raises NotFittedError before `_window` is read.
        return self._window.buffer.rows[self._window.buffer_indices[support]]

    @property
    def n_rows_(self) -> int:
        """The number of training rows."""
        check_is_fitted(self)
        return len(self._window.buffer_indices)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_window")

    def _reset(self) -> None:
        """Discard the fit, so that a failed `fit` cannot leave the old model with the new input's feature names."""
        if self.__sklearn_is_fitted__():
            del self._window

    def _validate_rows(self, X: ArrayLike, *, reset: bool, min_rows: int = 1) -> FloatArray:
        rows: Any = X
        if not (_is_float_matrix(X) and self._accepts_unnamed_columns(rows.shape[1], reset=reset)):
            rows = validate_data(self, X, reset=reset, dtype=_FLOAT_DTYPES, ensure_min_samples=min_rows)
        return np.ascontiguousarray(rows)

    def _validate_training_rows(self, X: ArrayLike) -> FloatArray:
        """Validate `X`, which may be empty once the estimator is fitted."""
        is_fitted = self.__sklearn_is_fitted__()
        return self._validate_rows(X, reset=not is_fitted, min_rows=0 if is_fitted else 1)

    def _validate_prediction_rows(self, X: ArrayLike) -> FloatArray:
        if not self.__sklearn_is_fitted__():  # Faster than check_is_fitted, which raises the standard error.
            check_is_fitted(self)
        return self._validate_rows(X, reset=False)

    def _accepts_unnamed_columns(self, column_count: int, *, reset: bool) -> bool:
        if reset:
            self.n_features_in_ = column_count
        return column_count == self.n_features_in_ and not hasattr(self, "feature_names_in_")

    def _get_solver_options(self) -> dict[str, Any]:
        return {
            "tolerance": self.tol,
            "max_iterations": MAX_ITERATIONS if self.max_iter == -1 else self.max_iter,
            "cache_bytes": int(self.cache_size * 2**20),
        }

    def _validate_max_rows(self) -> int | None:
        max_rows = self.max_rows
        if max_rows is not None and not (isinstance(max_rows, int | np.integer) and max_rows > 0):
            raise ValueError(f"max_rows must be None or a positive integer, got {max_rows!r}")
        return max_rows

    def _create_kernel(self, rows: FloatArray) -> Kernel:
        check_positive_numbers(tol=self.tol, cache_size=self.cache_size)
        check_numbers(degree=self.degree, coef0=self.coef0, power=self.power)
        if not isinstance(self.max_iter, Integral) or self.max_iter < -1:
            raise ValueError(f"max_iter must be a non-negative integer, or -1 for ten million, got {self.max_iter!r}")
        if not isinstance(self.gamma, str):
            check_positive_numbers(gamma=self.gamma)
            gamma = self.gamma
        else:
            require_finite(rows)
            gamma = resolve_gamma(self.gamma, np.asarray(rows, np.float64), self.kernel)
        if self.kernel == "sigmoid":
            warnings.warn("the sigmoid kernel is indefinite, so the fit may be only a local optimum", stacklevel=4)
        return Kernel(str(self.kernel), float(gamma), self.degree, self.coef0, self.power)

    def _fit_window(self, window: TrainingWindow) -> None:
        """Fit `window` from scratch and make it the training set."""
        self._validate_max_rows()
        check_row_count(len(window.buffer_indices))
        batch = window.to_batch()
        if not len(batch.rows):
            raise ValueError("the update would leave no training rows")
        kernel = self._create_kernel(batch.rows)
        self._fit_cold(batch, kernel)
        self.kernel_, self._window, self._cold_start_row_count = kernel, window, len(batch.rows)
        self._fitted_parameters = self._get_fit_parameters()

    def _get_fit_parameters(self) -> tuple[Any, ...]:
        return _get_shared_parameters(self), self._get_subclass_parameters()

    def _update_window(self, batch: TrainingBatch, retire: ArrayLike | None, *, force_cold: bool = False) -> None:
        """Append `batch`, remove the rows at `retire` and refit. A rejected update leaves the previous rows fitted."""
        max_rows, is_fitted = self._validate_max_rows(), self.__sklearn_is_fitted__()
        require_finite(batch.rows)
        batch = batch.keep_newest(max_rows)
        if not is_fitted:
            if retire is not None and np.size(retire):
                raise ValueError(f"retire must be empty before the first fit, got {retire!r}")
            self._fit_window(TrainingWindow.from_batch(batch))
            return
        retired = self._window.select_retired(retire, None if max_rows is None else max_rows - len(batch.rows))
        window = self._window.apply_update(batch, retired)
        row_count = len(window.buffer_indices)
        check_row_count(row_count)
        # A gamma estimated from the first few rows of a stream is too inaccurate to keep.
        is_gamma_stale = isinstance(self.gamma, str) and row_count >= 2 * self._cold_start_row_count
        if force_cold or is_gamma_stale or self._fitted_parameters != self._get_fit_parameters():
            self._fit_window(window)
            return
        try:
            self._fit_warm(batch, retired)
        except (ValueError, KeyboardInterrupt):
            self._fit_cold(self._window.to_batch(), self.kernel_)
            raise
        self._window = window


def _is_float_matrix(rows: object) -> bool:
    """Return whether `rows` can skip scikit-learn's slow validation. The solver itself rejects NaN."""
    return type(rows) is np.ndarray and rows.ndim == 2 and rows.size > 0 and rows.dtype in _FLOAT_DTYPES


def validate_sample_weight(sample_weight: ArrayLike | None, row_count: int) -> Float64Array:
    """Return one non-negative weight for each row. None means all 1."""
    if sample_weight is None:
        return np.ones(row_count)
    return validate_row_values("sample_weight", sample_weight, row_count, minimum=0)
