"""Drift correction: each metric less its moving median, divided by the typical size of that residual.

The papers' methods assume a stationary host, so on raw values they classify any slow change of level as a fault.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from oddhost.core.arrays import BoolArray, Float64Array, Int64Array
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.knowledge import MetricMetadata

_MEDIAN_RECORDS = 240  # a level shift is absorbed after half as many
_SUSTAINED_RECORDS = 3
# After a fault, a metric takes some records to settle. It has recovered while it is under these fractions of its
# residuals of 1, 2, ... records earlier.
_RECOVERY_FRACTIONS = 0.3 * 0.9 ** np.arange(30)
_SCALES_PER_LEAST_CHANGE = 4
_MIN_RELATIVE_SCALE = 0.01
_MAX_DEVIATION = 1e6

CONTEXT_RECORDS = _MEDIAN_RECORDS + len(_RECOVERY_FRACTIONS) + 1  # a counter's first rate needs an earlier reading
RESIDUALS_PER_METRIC = 2


@dataclass
class DriftCorrector:
    """The moving medians of one host's metrics.

    Attributes
    ----------
    is_counter : ndarray of shape (n_metrics,)
        Which metrics are read as rates.
    times_us, readings : ndarray
        The latest `CONTEXT_RECORDS` records. Those before the host's first have NaN readings.
    """

    is_counter: BoolArray
    times_us: Int64Array
    readings: Float64Array

    @classmethod
    def create_empty(cls, is_counter: BoolArray) -> Self:
        """Return a corrector that has seen no record."""
        return cls(is_counter, np.zeros(CONTEXT_RECORDS, np.int64), np.full((CONTEXT_RECORDS, len(is_counter)), np.nan))

    def update_residuals(self, times_us: Int64Array, readings: Float64Array) -> tuple[Float64Array, Float64Array]:
        """Consume the next records, and return their values and their rows of residuals.

        A row has each metric's residual, and then the part of each that was sustained over the last few records. Both
        are 0 for a value that is missing or has recovered.
        """
        times_us, readings = np.concatenate([self.times_us, times_us]), np.concatenate([self.readings, readings])
        self.times_us, self.readings = times_us[-CONTEXT_RECORDS:].copy(), readings[-CONTEXT_RECORDS:].copy()
        values, record_count = readings[1:], len(readings) - CONTEXT_RECORDS
        seconds = np.maximum(np.diff(times_us), 1) / MICROSECONDS_PER_SECOND
        rates = np.diff(readings[:, self.is_counter], axis=0) / seconds[:, None]
        values[:, self.is_counter] = np.where(rates >= 0, rates, np.nan)  # a negative rate is a reset
        residuals = _subtract_moving_medians(values)
        lagged = [residuals[-record_count - lag : -lag] for lag in range(1, len(_RECOVERY_FRACTIONS) + 1)]
        current = residuals[-record_count:].copy()
        for fraction, earlier in zip(_RECOVERY_FRACTIONS, lagged, strict=True):
            current[np.abs(current) < fraction * np.abs(earlier)] = 0
        sustained = current
        for earlier in lagged[: _SUSTAINED_RECORDS - 1]:
            sustained = np.clip(sustained, np.minimum(earlier, 0), np.maximum(earlier, 0))
        return values[-record_count:], np.hstack([current, sustained])


def _subtract_moving_medians(values: Float64Array) -> Float64Array:
    """Return each row after the first `_MEDIAN_RECORDS` less the median of as many before it, with 0 for NaN."""
    # One pass over the concatenated columns. The windows that span two columns are in the rows that are dropped.
    medians = pl.Series(values.T.ravel(), nan_to_null=True).rolling_median(_MEDIAN_RECORDS, min_samples=1)
    baselines = medians.to_numpy().reshape(values.shape[::-1]).T[_MEDIAN_RECORDS - 1 : -1]
    return np.asarray(np.nan_to_num(values[_MEDIAN_RECORDS:] - baselines))


def find_counters(readings: Float64Array, metadata: Sequence[MetricMetadata]) -> BoolArray:
    """Return which columns are counters: by their metadata, or else because they mostly rise and never fall."""
    differences = np.diff(readings, axis=0)
    is_rising = ~(differences < 0).any(axis=0) & ((differences > 0).sum(axis=0) > (differences == 0).sum(axis=0))
    return np.where([item.kind is None for item in metadata], is_rising, [item.kind == "counter" for item in metadata])


class ResidualScaler:
    """Converts residuals to deviations, with scales fitted to `residuals`.

    Attributes
    ----------
    scales : ndarray of shape (n_columns,)
        The root mean square of each column, but at least a fraction of its metric's least change or, without one, of
        its entry in `levels`.
    """

    def __init__(self, residuals: Float64Array, levels: Float64Array, metadata: Sequence[MetricMetadata]) -> None:
        metadata, levels = [*metadata] * RESIDUALS_PER_METRIC, np.tile(np.abs(levels), RESIDUALS_PER_METRIC)
        least_changes = np.array([item.least_change for item in metadata], float)
        least_changes[np.array([item.may_be_fraction for item in metadata]) & (levels <= 1)] /= 100
        min_scales = np.where(least_changes > 0, least_changes / _SCALES_PER_LEAST_CHANGE, _MIN_RELATIVE_SCALE * levels)
        scales = np.maximum(np.sqrt(np.mean(np.square(residuals), axis=0)), min_scales)
        self.scales = np.where(scales > 0, scales, 1.0)
        self._lower_bounds = np.array([-1.0 if item.bad == "up" else -_MAX_DEVIATION for item in metadata])
        self._upper_bounds = np.array([1.0 if item.bad == "down" else _MAX_DEVIATION for item in metadata])

    def compute_deviations(self, residuals: Float64Array) -> Float64Array:
        """Return `residuals` in scales. A change in a metric's benign direction counts as one scale at most."""
        return np.asarray(np.clip(residuals / self.scales, self._lower_bounds, self._upper_bounds))
