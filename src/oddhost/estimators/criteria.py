"""The measures of features and detectors in Wang et al. (2019), as functions and as scorers for `scoring=`."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_outlier_detector
from sklearn.utils.validation import check_consistent_length, check_X_y, column_or_1d

from oddhost.core.arrays import BoolArray, Float64Array
from oddhost.estimators.projection import compute_principal_axes


class Separation(NamedTuple):
    """How well a set of features separates the true classes.

    Attributes
    ----------
    within : float
        The article's dW: the trace of the scatter within classes.
    between : float
        The article's dB: the trace of the scatter between classes.
    """

    within: float
    between: float

    @property
    def eta(self) -> float:
        """The fraction of the variance that is between classes, or NaN without variance. It is independent of scale."""
        total = self.within + self.between
        return self.between / total if total else np.nan


def separation(features: ArrayLike, classes: ArrayLike, *, whiten: bool = False) -> Separation:
    """Compute the scatter within and between the true classes.

    Parameters
    ----------
    features : array-like of shape (n_samples, n_features)
        Features to assess.
    classes : array-like of shape (n_samples,)
        True class of each row.
    whiten : bool, default=False
        Whether to whiten the features first, which makes sets of several features comparable. `eta` is then at most
        (n_classes - 1) / n_features.

    Returns
    -------
    Separation
        `within`, `between`, and their ratio `eta`.
    """
    rows, classes = check_X_y(features, classes, dtype=np.float64)
    rows = rows - rows[0]  # Makes constant columns exactly zero.
    rows -= rows.mean(axis=0)
    if whiten:
        rows = _whiten_rows(rows)
    _, class_indices, class_sizes = np.unique(classes, return_inverse=True, return_counts=True)
    class_sums = np.zeros((len(class_sizes), rows.shape[1]))
    np.add.at(class_sums, class_indices, rows)
    centers = (class_sums / class_sizes[:, None])[class_indices]
    return Separation(float(np.square(rows - centers).sum() / len(rows)), float(np.square(centers).sum() / len(rows)))


def eta_scorer(transformer: Any, X: ArrayLike, y: ArrayLike) -> float:
    """Score a transformer by the `eta` of its whitened output.

    Parameters
    ----------
    transformer : estimator
        A fitted transformer.
    X : array-like of shape (n_samples, n_features)
        Rows to transform.
    y : array-like of shape (n_samples,)
        True classes.

    Returns
    -------
    float
        The score; higher is better.
    """
    return separation(transformer.transform(X), y, whiten=True).eta


def between_scorer(transformer: Any, X: ArrayLike, y: ArrayLike) -> float:
    """Score a transformer by the scatter of its output between classes.

    Parameters
    ----------
    transformer : estimator
        A fitted transformer.
    X : array-like of shape (n_samples, n_features)
        Rows to transform.
    y : array-like of shape (n_samples,)
        True classes.

    Returns
    -------
    float
        The score; higher is better.
    """
    return separation(transformer.transform(X), y).between


def neg_within_scorer(transformer: Any, X: ArrayLike, y: ArrayLike) -> float:
    """Score a transformer by the negated scatter of its output within classes.

    Parameters
    ----------
    transformer : estimator
        A fitted transformer.
    X : array-like of shape (n_samples, n_features)
        Rows to transform.
    y : array-like of shape (n_samples,)
        True classes.

    Returns
    -------
    float
        The score; higher is better.
    """
    return -separation(transformer.transform(X), y).within


def sensitivity(y_true: ArrayLike, y_pred: ArrayLike, *, normal: object = None) -> float:
    """Compute the true positive rate.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        True labels.
    y_pred : array-like of shape (n_samples,)
        Predicted labels.
    normal : object, default=None
        The label of normal rows; every other label is an anomaly. None means 0, and is not allowed with string or
        negative labels.

    Returns
    -------
    float
        The fraction of anomalies that are predicted to be anomalies, or NaN if there are none.
    """
    is_anomaly, is_alarm = _binarize_labels(y_true, y_pred, normal)
    return _compute_rate(is_alarm[is_anomaly])


def specificity(y_true: ArrayLike, y_pred: ArrayLike, *, normal: object = None) -> float:
    """Compute the true negative rate.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        True labels.
    y_pred : array-like of shape (n_samples,)
        Predicted labels.
    normal : object, default=None
        The label of normal rows; every other label is an anomaly. None means 0, and is not allowed with string or
        negative labels.

    Returns
    -------
    float
        The fraction of normal rows that are predicted to be normal, or NaN if there are none.
    """
    is_anomaly, is_alarm = _binarize_labels(y_true, y_pred, normal)
    return _compute_rate(~is_alarm[~is_anomaly])


def sensitivity_scorer(estimator: Any, X: ArrayLike, y: ArrayLike, *, normal: object = None) -> float:
    """Score an estimator by the `sensitivity` of its predictions.

    Parameters
    ----------
    estimator : estimator
        A fitted classifier or outlier detector.
    X : array-like of shape (n_samples, n_features)
        Rows to predict.
    y : array-like of shape (n_samples,)
        True labels. For an outlier detector, +1 for a normal row and -1 for an anomaly.
    normal : object, default=None
        For a classifier, the label of normal rows. None means 0.

    Returns
    -------
    float
        The score; higher is better.
    """
    return sensitivity(y, estimator.predict(X), normal=_resolve_normal_label(estimator, y, normal))


def specificity_scorer(estimator: Any, X: ArrayLike, y: ArrayLike, *, normal: object = None) -> float:
    """Score an estimator by the `specificity` of its predictions.

    Parameters
    ----------
    estimator : estimator
        A fitted classifier or outlier detector.
    X : array-like of shape (n_samples, n_features)
        Rows to predict.
    y : array-like of shape (n_samples,)
        True labels. For an outlier detector, +1 for a normal row and -1 for an anomaly.
    normal : object, default=None
        For a classifier, the label of normal rows. None means 0.

    Returns
    -------
    float
        The score; higher is better.
    """
    return specificity(y, estimator.predict(X), normal=_resolve_normal_label(estimator, y, normal))


def _whiten_rows(centered_rows: Float64Array) -> Float64Array:
    deviations = centered_rows.std(axis=0)
    scaled = centered_rows / np.where(deviations > 0, deviations, 1)
    variances, axes = compute_principal_axes(scaled.T @ scaled / len(scaled))
    whitened: Float64Array = scaled @ axes / np.sqrt(variances)
    return whitened


def _resolve_normal_label(estimator: Any, y: ArrayLike, normal: object) -> object:
    if not is_outlier_detector(estimator):
        return normal
    if not (is_valid := np.isin(y, (-1, 1))).all():
        invalid = np.asarray(y)[~is_valid][0]
        raise ValueError(f"to score a detector, y must be +1 for normal rows and -1 for anomalies, got {invalid}")
    return 1


def _binarize_labels(y_true: ArrayLike, y_pred: ArrayLike, normal: object) -> tuple[BoolArray, BoolArray]:
    """Return whether each true label, and each predicted label, is an anomaly."""
    true_labels, predicted_labels = column_or_1d(y_true), column_or_1d(y_pred)
    check_consistent_length(true_labels, predicted_labels)
    labels = np.concatenate([true_labels, predicted_labels])
    if (labels != labels).any():
        raise ValueError("y_true or y_pred contains NaN")
    # Both 0/1 and +1/-1 are common, and 1 has opposite meanings in them, so only the first is assumed.
    if normal is None and (labels.dtype.kind not in "biuf" or (labels < 0).any()):
        raise ValueError("normal is required with string or negative labels, such as normal=1 for +1 and -1")
    normal = 0 if normal is None else normal
    return true_labels != normal, predicted_labels != normal


def _compute_rate(is_correct: BoolArray) -> float:
    return float(is_correct.mean()) if len(is_correct) else np.nan
