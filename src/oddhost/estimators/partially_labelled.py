"""The base class of the semi-supervised classifiers, whose `y` marks some rows as unlabelled."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from oddhost.core.arrays import BoolArray, Float64Array, IndexArray

UNLABELLED = -1  # the class index of an unlabelled row


class PartiallyLabelledClassifier(ClassifierMixin, BaseEstimator, ABC):
    """Base class of classifiers that have an `unlabelled` parameter. A subclass implements `_compute_class_scores`."""

    unlabelled: object

    def decision_function(self, X: ArrayLike) -> Float64Array:
        """Compute the decision values.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes, positive for the second. With more, a score for each class.
        """
        check_is_fitted(self)
        scores = self._compute_class_scores(validate_data(self, X, dtype=np.float64, reset=False))
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Predict the class with the highest score.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.

        Returns
        -------
        ndarray of shape (n_samples,)
            An element of `classes_` for each row.
        """
        scores = self.decision_function(X)
        return np.asarray(self.classes_[scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0).astype(int)])

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy on the labelled rows, so that a grid search works with partially labelled data.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.
        y : array-like of shape (n_samples,)
            Class of each row, or the `unlabelled_` marker.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weight of each row. None means 1 for all.

        Returns
        -------
        float
            The weighted fraction of labelled rows that are predicted correctly.
        """
        predictions, labels = self.predict(X), column_or_1d(y)
        check_consistent_length(predictions, labels, sample_weight)
        is_labelled = ~_matches_marker(labels, self.unlabelled_)
        if not is_labelled.any():
            raise ValueError(f"y has no labelled row to score: every row has the marker {self.unlabelled_!r}")
        weights = None if sample_weight is None else np.asarray(sample_weight)[is_labelled]
        return float(
            accuracy_score(labels[is_labelled].tolist(), predictions[is_labelled].tolist(), sample_weight=weights)
        )

    @abstractmethod
    def _compute_class_scores(self, rows: Float64Array) -> Float64Array:
        """Return a column for each class, or with two classes one column that is positive for the second."""

    def _validate_training_data(self, X: ArrayLike, y: ArrayLike) -> tuple[Float64Array, IndexArray]:
        """Set `classes_` and `unlabelled_`, and return the rows and each one's index in `classes_` or `UNLABELLED`."""
        rows, labels = validate_data(self, X, y, dtype=np.float64)
        self.unlabelled_ = self.unlabelled
        if self.unlabelled == "auto":
            self.unlabelled_ = None if set(labels.tolist()) == {-1, 1} else -1
        is_labelled = ~_matches_marker(labels, self.unlabelled_)
        if not is_labelled.any():
            raise ValueError(f"y has no labelled row: every row has the marker {self.unlabelled_!r}")
        class_labels = labels[is_labelled]
        if labels.dtype == object and not is_labelled.all():  # Infer the dtype again without the marker.
            class_labels = np.array(class_labels.tolist())
        check_classification_targets(class_labels)
        class_indices = np.full(len(rows), UNLABELLED, np.intp)
        self.classes_, class_indices[is_labelled] = np.unique(class_labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y must contain at least two classes, got one class: {self.classes_.tolist()}")
        return rows, class_indices


def _matches_marker(labels: NDArray[Any], marker: object) -> BoolArray:
    """Compare with `marker` and with its string, since NumPy and CSV readers turn -1 into "-1" among string labels."""
    matches = labels == marker
    return np.asarray(matches if marker is None else matches | (labels == str(marker)))
