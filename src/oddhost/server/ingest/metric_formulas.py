"""Compute a host's metrics from the values and rates of its series."""

from itertools import compress

import numpy as np

from oddhost.core.arrays import BoolArray, Float64Array
from oddhost.sources.series import SeriesMapping


class MetricFormulas:
    """The mappings of all series columns, compiled into arrays.

    Each metric is `offset + factor * numerator / divisor`, where both terms are sums of series values or rates. The
    numerator of metric `i` is sum `2 * i`, and its divisor is sum `2 * i + 1`.
    """

    def __init__(self, mappings_by_column: list[tuple[SeriesMapping, ...]]) -> None:
        columns, mappings = zip(
            *((column, mapping) for column, mappings in enumerate(mappings_by_column) for mapping in mappings),
            strict=True,
        )
        metrics = dict(sorted({mapping.metric: mapping for mapping in mappings}.items()))
        metric_indices = {name: index for index, name in enumerate(metrics)}
        self._names = tuple(metrics)
        self._present_names = self._names
        self._present_mask_bytes = np.ones(len(metrics), bool).tobytes()
        self._columns = np.array(columns)
        is_rate = np.array([mapping.is_rate for mapping in mappings])
        self._input_indices = self._columns + len(mappings_by_column) * is_rate
        self._sum_indices = np.array([2 * metric_indices[mapping.metric] + mapping.in_divisor for mapping in mappings])
        self._has_no_divisor = np.array([not mapping.is_ratio for mapping in metrics.values()])
        scales = np.array([mapping.scale for mapping in metrics.values()], float)
        is_complement = np.array([mapping.complement for mapping in metrics.values()])
        self._offsets = scales * is_complement
        self._factors = np.where(is_complement, -scales, scales)

    def compute_metrics(
        self, values: Float64Array, rates: Float64Array, is_active: BoolArray
    ) -> tuple[tuple[str, ...], Float64Array]:
        """Return the names and values of the metrics that have an active series. The arguments are by column.

        A sum that lacks the value of an active series is NaN: without its idle time, any host would look busy.
        """
        is_included, sum_count = is_active[self._columns], 2 * len(self._names)
        sum_indices = self._sum_indices[is_included]
        inputs = np.concatenate((values, rates))[self._input_indices[is_included]]
        sums = np.bincount(sum_indices, inputs, sum_count)
        term_counts = np.bincount(sum_indices, minlength=sum_count)
        is_present = (term_counts[::2] > 0) & (self._has_no_divisor | (term_counts[1::2] > 0))
        if is_present.tobytes() != self._present_mask_bytes:
            self._present_mask_bytes = is_present.tobytes()
            self._present_names = tuple(compress(self._names, is_present))
        numerators, divisors = sums[::2], sums[1::2] + self._has_no_divisor
        results = np.where(divisors == 0, 0 * numerators, self._offsets + self._factors * numerators / divisors)
        results = results[is_present]
        results[np.isinf(results)] = np.nan
        return self._present_names, results

    def count_unusable_series(self, has_value: BoolArray, is_missing: BoolArray) -> int:
        """Count the series with a value whose metrics all lack another series. The arguments are by column."""
        metric_indices = self._sum_indices // 2
        is_incomplete = np.bincount(metric_indices, is_missing[self._columns], len(self._names)) > 0
        terms = has_value[self._columns]
        return len(np.setdiff1d(self._columns[terms], self._columns[~is_incomplete[metric_indices]]))
