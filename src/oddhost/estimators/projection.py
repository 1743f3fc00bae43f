"""The base class of the feature extractors, and the kernel embedding and linear algebra that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any, Literal, Self, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import gen_batches
from sklearn.utils.validation import check_is_fitted, validate_data
from threadpoolctl import ThreadpoolController

from oddhost.core.arrays import Float64Array
from oddhost.estimators.distances import Gamma, resolve_gamma
from oddhost.estimators.validation import check_choice, check_positive_numbers

KernelMapGamma = Gamma | Literal["half-median"]
KernelMapName = Literal["rbf", "linear"]
_Function = TypeVar("_Function", bound=Callable[..., Any])

MIN_EIGENVALUE_RATIO = 1e-8  # relative to the largest
_CHUNK_ROWS = 2048

_get_threadpool_controller = cache(ThreadpoolController)


def limit_blas_threads(function: _Function) -> _Function:
    """Run the decorated function, which makes many small BLAS calls, with one BLAS thread.

    NumPy and SciPy each bundle a BLAS with its own thread pool. When calls alternate between them, each pool waits for
    the other's threads to stop spinning, which costs far more than the threads gain.
    """

    @wraps(function)
    def call_with_one_thread(*args: Any, **kwargs: Any) -> Any:
        with _get_threadpool_controller().limit(limits=1, user_api="blas"):
            return function(*args, **kwargs)

    return cast(_Function, call_with_one_thread)


def compute_principal_axes(
    covariance: Float64Array, min_eigenvalue: float | None = None
) -> tuple[Float64Array, Float64Array]:
    """Return the eigenvalues above `min_eigenvalue`, largest first, and their eigenvectors as columns.

    By default `min_eigenvalue` is `MIN_EIGENVALUE_RATIO` times the largest.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    threshold = MIN_EIGENVALUE_RATIO * eigenvalues[-1] if min_eigenvalue is None else min_eigenvalue
    selected = np.flatnonzero(eigenvalues > threshold)[::-1]
    return eigenvalues[selected], eigenvectors[:, selected]


@dataclass
class KernelMap:
    """A callable that embeds rows as their kernel values with a set of landmarks.

    Attributes
    ----------
    origin : ndarray of shape (n_features,)
        Point that is subtracted from the rows.
    landmarks : ndarray of shape (n_landmarks, n_features)
        The landmarks, relative to `origin`.
    gamma : float or None
        Coefficient of the Gaussian kernel, or None for the linear kernel.
    basis : ndarray of shape (n_landmarks, n_embedded_features) or None
        Matrix by which the kernel values are multiplied, if any.
    """

    origin: Float64Array
    landmarks: Float64Array
    gamma: float | None
    basis: Float64Array | None = None

    @classmethod
    def from_landmarks(cls, landmarks: Float64Array, kernel: KernelMapName, gamma: KernelMapGamma) -> Self:
        """Validate an estimator's `kernel` and `gamma`, and create the map to raw kernel values."""
        check_choice("kernel", kernel, ("rbf", "linear"))
        if not isinstance(gamma, str):
            check_positive_numbers(gamma=gamma)
        value = 4 * resolve_gamma("median", landmarks) if gamma == "half-median" else resolve_gamma(gamma, landmarks)
        # Distances computed from dot products lose precision far from the origin.
        origin = np.median(landmarks, axis=0)
        return cls(origin, landmarks - origin, value if kernel == "rbf" else None)

    def to_nystroem(self) -> "KernelMap":
        """Return the Nystroem map, in which dot products approximate kernel values, on the span of the landmarks."""
        if self.gamma is None:  # The input features are exact, and span every direction.
            return KernelMap(self.origin, np.eye(len(self.origin)), None)
        eigenvalues, eigenvectors = compute_principal_axes(self(self.landmarks + self.origin))
        return KernelMap(self.origin, self.landmarks, self.gamma, eigenvectors / np.sqrt(eigenvalues))

    def __call__(self, rows: Float64Array) -> Float64Array:
        rows = rows - self.origin
        values = rows @ self.landmarks.T
        if self.gamma is not None:
            values -= 0.5 * np.square(rows).sum(axis=1, keepdims=True)
            values -= 0.5 * np.square(self.landmarks).sum(axis=1)
            np.exp(2 * self.gamma * np.minimum(values, 0), out=values)
        return values if self.basis is None else values @ self.basis


class ProjectionTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator, ABC):
    """Base class of transformers whose output is `(self._embed(X) - mean_) @ components_.T`."""

    mean_: Float64Array
    components_: Float64Array

    def transform(self, X: ArrayLike) -> Float64Array:
        """Project rows onto the fitted components.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to transform.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            Features that have zero mean and unit variance on the training rows.
        """
        check_is_fitted(self, "components_")
        return self._project(validate_data(self, X, dtype=np.float64, reset=False))

    @abstractmethod
    def _embed(self, rows: Float64Array) -> Float64Array:
        """Map rows to the space in which the projection is linear."""

    def _validate_training_rows(self, X: ArrayLike, min_rows: int = 2) -> Float64Array:
        rows: Float64Array = validate_data(self, X, dtype=np.float64, ensure_min_samples=max(min_rows, 2))
        if not np.ptp(rows, axis=0).any():
            raise ValueError("all rows of X are the same, so there are no features to extract")
        return rows

    def _iterate_centered_chunks(self, rows: Float64Array) -> Iterator[Float64Array]:
        """Yield the embedded rows minus `mean_`, in chunks that bound the memory."""
        return (self._embed(rows[span]) - self.mean_ for span in gen_batches(len(rows), _CHUNK_ROWS))

    def _project(self, rows: Float64Array) -> Float64Array:
        return np.vstack([points @ self.components_.T for points in self._iterate_centered_chunks(rows)])

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)
