"""Selection of a Gaussian kernel's width from labelled rows (Pannu 2012, equations 36 to 38)."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize_scalar
from scipy.spatial.distance import pdist
from sklearn.utils import check_X_y
from sklearn.utils.multiclass import check_classification_targets

from oddhost.core.arrays import Float64Array
from oddhost.estimators.distances import compute_median_distance

_MAX_ROWS = 1000
_WIDTH_FACTORS = np.geomspace(0.01, 100, 41)  # relative to the median distance


class _ClassDistances:
    """The squared distances within and between classes. Beyond `_MAX_ROWS`, all classes are subsampled equally."""

    def __init__(self, X: ArrayLike, y: ArrayLike) -> None:
        rows, y = check_X_y(X, y, dtype=np.float64)
        check_classification_targets(y)
        classes, class_indices = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y must contain at least two classes, got one class: {classes.tolist()}")
        stride = -(-len(rows) // _MAX_ROWS)
        sample = np.concatenate([np.flatnonzero(class_indices == index)[::stride] for index in range(len(classes))])
        squared_distances, is_between = pdist(rows[sample], "sqeuclidean"), pdist(class_indices[sample, None]) > 0
        self._within, self._between = squared_distances[~is_between], squared_distances[is_between]
        self._row_count = len(sample)
        self.median_distance = compute_median_distance(rows)

    def compute_criterion(self, sigma: float) -> float:
        exponent_factor = -0.5 / sigma**2
        # The mean is over ordered pairs: each pair twice, and each row with itself.
        within_sum = 2 * np.exp(exponent_factor * self._within).sum() + self._row_count
        within_mean = within_sum / (2 * len(self._within) + self._row_count)
        return float(1 - within_mean + np.exp(exponent_factor * self._between).mean())


def width_criterion(X: ArrayLike, y: ArrayLike, sigmas: ArrayLike) -> Float64Array:
    """Compute J(sigma): 1, minus the mean Gaussian kernel value within classes, plus the mean between classes.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        Labelled rows. Beyond 1,000, each class is subsampled by the same factor.
    y : array-like of shape (n_samples,)
        Their classes, of which there must be at least two.
    sigmas : float or array-like
        Positive kernel widths, where gamma is 1 / (2 sigma**2).

    Returns
    -------
    ndarray with the shape of `sigmas`
        J for each width. Lower is better.
    """
    widths = np.asarray(sigmas, np.float64)
    is_valid = np.isfinite(widths) & (widths > 0)
    if not is_valid.all():
        raise ValueError(f"sigmas must be positive and finite, got {widths[~is_valid][0]}")
    return np.asarray(np.vectorize(_ClassDistances(X, y).compute_criterion, otypes=[float])(widths))


def best_width(X: ArrayLike, y: ArrayLike) -> float:
    """Find the sigma that minimises `width_criterion`, within a factor of 100 of the median distance.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        Labelled rows. Beyond 1,000, each class is subsampled by the same factor.
    y : array-like of shape (n_samples,)
        Their classes, of which there must be at least two.

    Returns
    -------
    float
        The width. If the criterion is lowest at the narrow end, as with one row per class, such a kernel would match
        only the rows themselves, so the median distance is returned.
    """
    distances = _ClassDistances(X, y)
    median = distances.median_distance
    best_index = int(np.argmin([distances.compute_criterion(median * factor) for factor in _WIDTH_FACTORS]))
    if best_index == 0:
        return median
    # J can have several local minima, so only the best grid point is refined.
    bounds = np.log(_WIDTH_FACTORS[[best_index - 1, min(best_index + 1, len(_WIDTH_FACTORS) - 1)]])
    result = minimize_scalar(
        lambda log_factor: distances.compute_criterion(median * np.exp(log_factor)), bounds=bounds, method="bounded"
    )
    return float(median * np.exp(result.x))
