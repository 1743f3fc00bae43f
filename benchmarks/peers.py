"""Detectors that a user could run instead of oddhost. No score depends on a later labelled record."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import pairwise

import numpy as np
import polars as pl
from scipy.linalg import solve_triangular
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import NearestNeighbors

TRAINING_DAYS = 12
MAX_NEIGHBOUR_ROWS = 4_000
BAND_ALPHA = 0.002
MIN_BAND_OF_RANGE = 0.02
MAX_BAND_DEVIATION = 1_000

# Takes the training rows and the rows to score, both standardized.
BatchModel = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class HostSeries:
    """One host's values, with each record's time in days since the start of the labels."""

    days: np.ndarray
    values: np.ndarray

    @classmethod
    def from_records(cls, records: pl.DataFrame, since: datetime) -> "HostSeries":
        """Convert one host's records. A missing value repeats the previous one, because no peer accepts NaN."""
        values = records.drop("time", "host").cast(pl.Float64).fill_nan(None).fill_null(strategy="forward").fill_null(0)
        return cls((records["time"] - since).dt.total_seconds(fractional=True).to_numpy() / 86_400, values.to_numpy())

    @property
    def labelled_start(self) -> int:
        """The index of the first labelled record."""
        return int(np.searchsorted(self.days, 0))

    @property
    def calibration_start(self) -> int:
        """The index from which the unlabelled records calibrate a peer's scores."""
        return self.labelled_start * 3 // 4


def score_mahalanobis(training_rows: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the Mahalanobis distance, with a ridge for constant and collinear metrics."""
    covariance = training_rows.T @ training_rows / len(training_rows) + 0.01 * np.eye(rows.shape[1])
    return np.linalg.norm(solve_triangular(np.linalg.cholesky(covariance), rows.T, lower=True), axis=0)


def score_neighbours(training_rows: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the distance to the fifth nearest of a random sample of the training rows."""
    sample = np.random.default_rng(0).permutation(training_rows)[:MAX_NEIGHBOUR_ROWS]
    return NearestNeighbors(n_neighbors=5).fit(sample).kneighbors(rows)[0].max(axis=1)


def score_isolation_forest(training_rows: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the anomaly score of scikit-learn's default forest."""
    return -IsolationForest(random_state=0).fit(training_rows).score_samples(rows)


def score_with_refits(model: BatchModel, series: HostSeries, is_daily: bool) -> np.ndarray:
    """Fit `model` on the last TRAINING_DAYS each day, or else only for calibration and at the start of the labels."""
    refit_indices = {series.calibration_start, series.labelled_start, len(series.days)}
    if is_daily:
        day_starts = np.flatnonzero(np.diff(np.floor(series.days))) + 1
        refit_indices.update(day_starts[day_starts > series.calibration_start].tolist())
    scores = np.full(len(series.days), np.nan)
    for start, stop in pairwise(sorted(refit_indices)):
        training_start = np.searchsorted(series.days, series.days[start - 1] - TRAINING_DAYS) if is_daily else 0
        training_rows = series.values[training_start:start]
        mean, scale = training_rows.mean(axis=0), training_rows.std(axis=0) + 1e-3
        scores[start:stop] = model((training_rows - mean) / scale, (series.values[start:stop] - mean) / scale)
    return scores


def score_moving_bands(series: HostSeries) -> np.ndarray:
    """Return the largest deviation of any metric from its moving mean, in moving standard deviations."""
    value = pl.all()
    width = value.ewm_std(alpha=BAND_ALPHA) + MIN_BAND_OF_RANGE * (value.cum_max() - value.cum_min())
    deviation = (value - value.ewm_mean(alpha=BAND_ALPHA).shift()).abs() / (width.shift() + 1e-9)
    deviations = pl.DataFrame(series.values, orient="row").select(deviation.fill_null(0)).to_numpy()
    return np.minimum(deviations.max(axis=1), MAX_BAND_DEVIATION)


def score_half_space_trees(series: HostSeries) -> np.ndarray:
    """Run River's default model, with the range of the unlabelled records mapped to its unit cube."""
    from river.anomaly import HalfSpaceTrees

    unlabelled_rows = series.values[: series.labelled_start]
    ranges = np.ptp(unlabelled_rows, axis=0)
    scaled_rows = (series.values - unlabelled_rows.min(axis=0)) / np.where(ranges > 0, ranges, 1)
    model, scores = HalfSpaceTrees(seed=0), np.empty(len(scaled_rows))
    for index, row in enumerate(scaled_rows):
        features = dict(enumerate(row.tolist()))
        scores[index] = model.score_one(features)
        model.learn_one(features)
    return scores


PEERS: dict[str, Callable[[HostSeries], np.ndarray]] = {
    "Moving bands": score_moving_bands,
    "Nearest neighbours, refitted daily": partial(score_with_refits, score_neighbours, is_daily=True),
    "Mahalanobis, refitted daily": partial(score_with_refits, score_mahalanobis, is_daily=True),
    "Mahalanobis, fitted once": partial(score_with_refits, score_mahalanobis, is_daily=False),
    "Isolation Forest, refitted daily": partial(score_with_refits, score_isolation_forest, is_daily=True),
    "Half-Space Trees (River)": score_half_space_trees,
}


def compute_peer_scores(peer: str, series: HostSeries) -> np.ndarray:
    """Score the labelled records on a scale that hosts share, so that one threshold can serve them all.

    The median of the host's calibration scores becomes 0, and their 99th percentile 1.
    """
    scores = PEERS[peer](series)
    median, high = np.percentile(scores[series.calibration_start : series.labelled_start], [50, 99])
    return (scores[series.labelled_start :] - median) / max(high - median, 1e-12)
