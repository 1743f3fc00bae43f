"""A frame of records as the arrays that the main loop reads and fills."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from oddhost.core.arrays import BoolArray, Float64Array, Int64Array
from oddhost.core.time import MICROSECONDS_PER_SECOND, get_utc_offset

_QUARTER_HOUR_SECONDS = 900


class BatchArrays(NamedTuple):
    """The arrays of a `RecordBatch`, for compiled code."""

    times_us: Int64Array
    local_times: Int64Array
    values: Float64Array
    scores: Float64Array
    alarms: BoolArray


@dataclass(frozen=True)
class RecordBatch:
    """Records that have the same metrics, and the results for them."""

    names: tuple[str, ...]
    times_us: Int64Array
    local_times: Int64Array  # seconds since the Unix epoch on the local clock
    values: Float64Array  # by record and metric
    scores: Float64Array  # NaN until the record gets a score
    alarms: BoolArray

    @classmethod
    def from_frame(cls, records: pl.DataFrame, timezone: str | None) -> Self:
        """Convert a frame of normalized records."""
        # Frames of one row are common, and these calls avoid the overhead of Polars' query engine.
        metrics = records.clone()
        times, _ = metrics.drop_in_place("time"), metrics.drop_in_place("host")
        names = tuple(metrics.columns)
        values = metrics.to_numpy(order="c", writable=True) if names else np.empty((len(records), 0))
        return cls.from_arrays(names, times.to_numpy(writable=True).view(np.int64), values, timezone)

    @classmethod
    def from_arrays(
        cls, names: tuple[str, ...], times_us: Int64Array, values: Float64Array, timezone: str | None
    ) -> Self:
        """Build a batch from `values` by record and metric."""
        local_times = times_us // MICROSECONDS_PER_SECOND
        if timezone:  # UTC offsets change only on a quarter hour
            quarters, inverse = np.unique(local_times // _QUARTER_HOUR_SECONDS, return_inverse=True)
            quarter_us = _QUARTER_HOUR_SECONDS * MICROSECONDS_PER_SECOND
            offsets = [get_utc_offset(quarter * quarter_us, timezone) for quarter in quarters.tolist()]
            local_times += np.array(offsets, np.int64)[inverse]
        scores, alarms = np.full(len(times_us), np.nan), np.zeros(len(times_us), bool)
        return cls(names, times_us, local_times, np.ascontiguousarray(values, np.float64), scores, alarms)

    def get_arrays(self) -> tuple[Any, ...]:
        """Return the fields of `BatchArrays` as a plain tuple."""
        return self.times_us, self.local_times, self.values, self.scores, self.alarms

    def to_result_frame(self, records: pl.DataFrame) -> pl.DataFrame:
        """Return the `time` and `host` of `records` beside each row's `score` and `alarm`."""
        results = [pl.Series("score", self.scores, nan_to_null=True), pl.Series("alarm", self.alarms)]
        return records.to_series(0).to_frame().hstack([records.to_series(1), *results])

    def group_rows_by_host(self, hosts: list[str]) -> dict[str, Int64Array]:
        """Return each host's row indices in time order. Rows with equal times keep their order."""
        host_indices = {host: index for index, host in enumerate(dict.fromkeys(hosts))}
        codes = np.fromiter(map(host_indices.__getitem__, hosts), np.int64, len(hosts))
        order, ends = np.lexsort((self.times_us, codes)), np.bincount(codes).cumsum().tolist()
        return {host: order[start:end] for host, start, end in zip(host_indices, [0, *ends], ends, strict=False)}
