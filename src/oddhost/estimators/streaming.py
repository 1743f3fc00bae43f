"""The base class of the streaming detectors, their window of rows, and the SVDD that AAD and HAD fit to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from oddhost.core.arrays import BoolArray, Float64Array, IndexArray, Int8Array, Int64Array
from oddhost.estimators.distances import Gamma, resolve_gamma
from oddhost.estimators.validation import check_choice, check_positive_integers, validate_labels
from oddhost.svm import Kernel, Machine, fit_svdd
from oddhost.svm.dual import TOLERANCE

Rule = Literal["default", "published"]

# The anomalies' total cost in an SVDD. Anomalies that look normal push normal rows out of the sphere with them, but
# never more than a fraction nu * (1 + this).
_MAX_TOTAL_ANOMALY_COST = 4.0


@dataclass(frozen=True, slots=True)
class StreamBatch:
    """Rows of a stream, oldest first. Indexing copies rows, and `+` concatenates batches."""

    rows: Float64Array
    labels: Int8Array  # +1 normal, -1 anomaly, 0 unlabelled
    alarms: BoolArray  # whether the row was predicted to be an anomaly when it arrived
    sequence_numbers: Int64Array

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> "StreamBatch":
        return StreamBatch(*(getattr(self, name)[index].copy() for name in self.__slots__))

    def __add__(self, newer: "StreamBatch") -> "StreamBatch":
        return StreamBatch(*(np.concatenate([getattr(self, name), getattr(newer, name)]) for name in self.__slots__))

    @property
    def is_anomaly(self) -> BoolArray:
        """Whether each row is labelled as an anomaly."""
        return self.labels < 0

    @property
    def is_misclassified(self) -> BoolArray:
        """Whether each row has a label that contradicts its alarm."""
        return np.asarray((self.labels != 0) & (self.alarms != self.is_anomaly))

    def exclude_rows(self, other: "StreamBatch") -> "StreamBatch":
        """Return the rows that are not in `other`."""
        return self[~np.isin(self.sequence_numbers, other.sequence_numbers)]

    def keep_newest(self, max_normal: int, max_anomalies: int) -> "StreamBatch":
        """Return the newest rows of each class. Unlabelled rows count as normal."""
        return self._limit_classes(max_normal, max_anomalies, lambda indices, limit: indices[-limit:])

    def sample_rows(self, max_normal: int, max_anomalies: int) -> "StreamBatch":
        """Return a fixed pseudo-random sample of each class. A constant stride could coincide with a period."""
        permute = np.random.default_rng(0).permutation
        return self._limit_classes(max_normal, max_anomalies, lambda indices, limit: permute(indices)[:limit])

    def _limit_classes(
        self, max_normal: int, max_anomalies: int, select: Callable[[IndexArray, int], IndexArray]
    ) -> "StreamBatch":
        normal_indices = select(np.flatnonzero(~self.is_anomaly), max_normal)
        anomaly_indices = select(np.flatnonzero(self.is_anomaly), max_anomalies)
        return self[np.sort(np.concatenate([normal_indices, anomaly_indices]))]


class StreamingDetector(OutlierMixin, BaseEstimator, ABC):
    """Base class of the outlier detectors that predict each batch of a stream and then learn from its labels.

    A subclass implements `_fit_initial`, `_update_model` and `_compute_scores`.
    """

    rule: Rule
    window: int
    max_size: int
    refit_every: int
    offset_: float

    def fit(self, X: ArrayLike, y: object = None, *, labels: ArrayLike | None = None) -> Self:
        """Fit the detector from scratch, on a fixed random sample if `X` exceeds `window` or `max_size`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Training rows, of which at least one must not be labelled as an anomaly.
        y : ignored
            Present for compatibility with scikit-learn.
        labels : array-like of shape (n_samples,), default=None
            +1 for a normal row, -1 for an anomaly and 0 for an unlabelled row. None means all unlabelled.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._process_batch(self._validate_batch(X, labels, reset=True), reset=True)

    def partial_fit(self, X: ArrayLike, y: object = None, *, labels: ArrayLike | None = None) -> Self:
        """Predict new rows, then learn from them and their labels. The first call is equivalent to `fit`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            New rows, oldest first.
        y : ignored
            Present for compatibility with scikit-learn.
        labels : array-like of shape (n_samples,), default=None
            +1 for a normal row, -1 for an anomaly and 0 for an unlabelled row. None means all unlabelled.

        Returns
        -------
        self
            The fitted estimator.
        """
        reset = not self.__sklearn_is_fitted__()
        return self._process_batch(self._validate_batch(X, labels, reset), reset)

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
        return self._compute_scores(self._validate_prediction_rows(X))

    def decision_function(self, X: ArrayLike) -> Float64Array:
        """Compute each row's score relative to the threshold.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.

        Returns
        -------
        ndarray of shape (n_samples,)
            Negative for an anomaly.
        """
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> Int64Array:
        """Predict whether each row is an anomaly, without learning from it.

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

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_samples_seen_")

    @abstractmethod
    def _fit_initial(self, batch: StreamBatch) -> None:
        """Build the first model."""

    @abstractmethod
    def _update_model(self, batch: StreamBatch) -> None:
        """Learn from at most `refit_every` rows, whose `alarms` are the current model's predictions."""

    @abstractmethod
    def _compute_scores(self, rows: Float64Array) -> Float64Array:
        """Return `score_samples` for validated rows."""

    @property
    def _uses_published_rule(self) -> bool:
        return self.rule == "published"

    def _check_parameters(self) -> None:
        check_choice("rule", self.rule, ("default", "published"))
        check_positive_integers(window=self.window, max_size=self.max_size, refit_every=self.refit_every)

    def _validate_prediction_rows(self, X: ArrayLike) -> Float64Array:
        check_is_fitted(self)
        return np.asarray(validate_data(self, X, dtype=np.float64, order="C", reset=False))

    def _validate_batch(self, X: ArrayLike, labels: ArrayLike | None, reset: bool) -> StreamBatch:
        self._check_parameters()
        if reset:
            self.__dict__.pop("n_samples_seen_", None)
        rows = validate_data(self, X, dtype=np.float64, order="C", reset=reset)
        sequence_numbers = np.arange(len(rows)) + getattr(self, "n_samples_seen_", 0)
        return StreamBatch(rows, validate_labels(labels, len(rows)), np.zeros(len(rows), bool), sequence_numbers)

    def _predict_alarms(self, rows: Float64Array) -> BoolArray:
        return self._compute_scores(rows) < self.offset_

    def _process_batch(self, batch: StreamBatch, reset: bool) -> Self:
        if reset:
            if batch.is_anomaly.all():
                raise ValueError("the first batch must include a row that is not labelled as an anomaly")
            self.confusion_ = np.zeros((2, 2), np.int64)
            self._fit_initial(batch)
            self.n_samples_seen_ = len(batch)
            return self
        for start in range(0, len(batch), self.refit_every):
            chunk = batch[start : start + self.refit_every]
            chunk = replace(chunk, alarms=self._predict_alarms(chunk.rows))
            is_labelled = chunk.labels != 0
            cells = chunk.is_anomaly[is_labelled].astype(int), chunk.alarms[is_labelled].astype(int)
            np.add.at(self.confusion_, cells, 1)
            self._update_model(chunk)
            self.n_samples_seen_ += len(chunk)
        return self


def fit_window_svdd(window: StreamBatch, gamma: float, nu: float) -> Machine:
    """Fit a Gaussian SVDD to the normal and unlabelled rows of `window`, with its anomalies as negative examples."""
    anomaly_count = int(window.is_anomaly.sum())
    anomaly_cost = min(_MAX_TOTAL_ANOMALY_COST / max(anomaly_count, 1), 1)
    machine = fit_svdd(window.rows, Kernel("rbf", gamma), nu, negative=window.is_anomaly, negative_cost=anomaly_cost)
    # An idle metric repeats the rows on the boundary, and the solver's tolerance must not turn those into alarms.
    slack = machine.scale * TOLERANCE / max(nu * (len(window) - anomaly_count), 1)
    return replace(machine, offset=machine.offset + slack, fitted=machine.fitted + slack)


@dataclass
class GammaTracker:
    """A gamma that is re-estimated whenever the window has doubled or been replaced, since a stream may start small."""

    gamma: float = np.nan
    rows_until_update: int = 0

    def update(self, gamma_parameter: Gamma, window: StreamBatch, new_row_count: int) -> float:
        """Count the rows just added to `window`, and return the current gamma."""
        self.rows_until_update -= new_row_count
        if self.rows_until_update <= 0:
            rows = window.rows[~window.is_anomaly]
            self.gamma, self.rows_until_update = resolve_gamma(gamma_parameter, rows), len(rows)
        return self.gamma
