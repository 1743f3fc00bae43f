"""Group the samples of one sender and host by scrape, and compute the host's metrics from each scrape."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np

from oddhost.core.arrays import BoolArray, Float64Array, Int64Array
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.server.ingest.adapters import HostRecord
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.metric_formulas import MetricFormulas
from oddhost.sources.series import MappedSeries, SeriesMapping, SeriesRole

MAX_PENDING_SCRAPES = 600
FIRST_SCRAPE_DELAY_US = 10 * MICROSECONDS_PER_SECOND  # twice as long as Prometheus delays a batch
SERIES_STALENESS_US = 300 * MICROSECONDS_PER_SECOND
_MAX_RECENT_SCRAPES = 64
_MAX_GAPS = 4
_MAX_ON_TIME_INTERVALS = 1.5
_NOT_RECEIVED = np.inf  # NaN is taken: it marks a series that reported that it has no value


class ReleasedScrape(NamedTuple):
    """The record of a scrape, and the boot time in seconds that its sender reported, if any."""

    record: HostRecord
    boot_time: float | None


class ColumnSamples(NamedTuple):
    """Samples of one scrape. `values` are finite or NaN; `start_times_us` is as in `SampleBatch`."""

    columns: Int64Array
    values: Float64Array
    start_times_us: Int64Array | None = None

    def select_rows(self, rows: BoolArray | slice) -> "ColumnSamples":
        """Return the samples that a mask or a slice selects."""
        start_times_us = None if self.start_times_us is None else self.start_times_us[rows]
        return ColumnSamples(self.columns[rows], self.values[rows], start_times_us)


@dataclass(slots=True)
class _PendingScrape:
    values: Float64Array
    arrived_us: int
    """The arrival time of its first sample."""
    start_times_us: Int64Array | None = None


@dataclass(slots=True)
class _Readings:
    """The last sample of each column, from which the next rate is computed."""

    values: Float64Array = field(default_factory=lambda: np.empty(0))
    times_us: Int64Array = field(default_factory=lambda: np.empty(0, np.int64))
    start_times_us: Int64Array = field(default_factory=lambda: np.empty(0, np.int64))

    def copy(self, column_count: int) -> "_Readings":
        return _Readings(
            _extend(self.values, column_count, np.nan),
            _extend(self.times_us, column_count, 0),
            _extend(self.start_times_us, column_count, 0),
        )

    def set_samples(self, time_us: int | Int64Array, samples: ColumnSamples) -> None:
        self.values[samples.columns], self.times_us[samples.columns] = samples.values, time_us
        if samples.start_times_us is not None:
            self.start_times_us[samples.columns] = samples.start_times_us


@dataclass(slots=True)
class _ScrapeQueue:
    """Pending scrapes by time, and what the released ones left behind."""

    readings: _Readings
    is_expected: BoolArray
    pending: dict[int, _PendingScrape] = field(default_factory=dict)


class ScrapeBuffer:
    """The pending scrapes of one sender and host, with a column for each series.

    A scrape is complete when it has all the series that the previous scrape had. Scrapes that are no later than the
    last released one go through a second queue, so that a backlog has its own rates and delays no live record.

    Attributes
    ----------
    role : SeriesRole
        The highest role of the series that it has had.
    """

    def __init__(
        self, host: str, sender: tuple[str, ...], grace_us: int, max_pending_scrapes: int, dropped: DropCounter
    ) -> None:
        self.host = host
        self.sender = sender
        self.role = SeriesRole.OTHER
        self._grace_us = grace_us
        self._max_pending_scrapes = max_pending_scrapes
        self._dropped = dropped
        self._mappings_by_column: list[tuple[SeriesMapping, ...]] = []
        self._key_by_column: dict[int, int] = {}
        self._free_columns: list[int] = []
        self._boot_time_column: int | None = None
        self._formulas: MetricFormulas | None = None
        self._live = _ScrapeQueue(_Readings(), np.empty(0, bool))
        self._late: _ScrapeQueue | None = None
        self._queues = [self._live]
        self._last_released_us = self._interval_us = 0
        self._last_mask = b""
        self._received_masks: dict[int, bytes] = {}
        """The columns that each recently released scrape had, by time. Equal masks share one object."""
        self._readings_before_gaps: deque[_Readings] = deque(maxlen=_MAX_GAPS)

    @property
    def series_count(self) -> int:
        return len(self._key_by_column)

    @property
    def is_full(self) -> bool:
        late_count = len(self._late.pending) if self._late else 0
        return max(len(self._live.pending), late_count) > self._max_pending_scrapes

    @property
    def deadline_us(self) -> int | None:
        """The wall time at which the oldest pending scrape is released even if incomplete; None if there is none."""
        arrivals_us = [scrape.arrived_us for queue in self._queues for scrape in queue.pending.values()]
        return min(arrivals_us) + self._timeout_us if arrivals_us else None

    @property
    def _timeout_us(self) -> int:
        return self._grace_us if self._last_released_us else min(self._grace_us, FIRST_SCRAPE_DELAY_US)

    def add_series(self, key: int, series: MappedSeries) -> int:
        """Allocate a column for a series, and return its index."""
        if not self._free_columns:
            self._free_columns.append(len(self._mappings_by_column))
            self._mappings_by_column.append(())
        column = self._free_columns.pop()
        self._key_by_column[column] = key
        self.set_mappings(column, series.mappings)
        self.role = max(self.role, series.role)
        if series.role == SeriesRole.BOOT_TIME:
            self._boot_time_column = column
        return column

    def set_mappings(self, column: int, mappings: tuple[SeriesMapping, ...]) -> None:
        """Change the metrics to which the series in `column` contributes."""
        if mappings != self._mappings_by_column[column] or not mappings:
            self._mappings_by_column[column], self._formulas = mappings, None

    def remove_series(self, column: int) -> list[tuple[int, float, int]]:
        """Free a column, and return the time, value and arrival time of each of its pending samples."""
        self._grow_arrays()
        del self._key_by_column[column]
        self.set_mappings(column, ())
        self._free_columns.append(column)
        if column == self._boot_time_column:
            self._boot_time_column = None
        for readings in (*(queue.readings for queue in self._queues), *self._readings_before_gaps):
            if column < len(readings.values):
                readings.values[column], readings.times_us[column], readings.start_times_us[column] = np.nan, 0, 0
        samples = []
        for queue in self._queues:
            queue.is_expected[column] = False
            for time_us, scrape in queue.pending.items():
                if scrape.values[column] != _NOT_RECEIVED:
                    samples.append((time_us, float(scrape.values[column]), scrape.arrived_us))
                    scrape.values[column] = _NOT_RECEIVED
        return samples

    def find_dead_series(self, *, include_absent: bool) -> list[int]:
        """Return the keys of the series that ended with a stale marker, and optionally of those that just stopped."""
        self._grow_arrays()
        is_dead = np.ones(len(self._mappings_by_column), bool)
        for queue in self._queues:
            is_dead &= ~queue.is_expected
            for scrape in queue.pending.values():
                is_dead &= scrape.values == _NOT_RECEIVED
        if not include_absent:
            is_dead &= np.isnan(self._live.readings.values)
        columns = np.flatnonzero(is_dead).tolist() if is_dead.sum() > len(self._free_columns) else []
        return [self._key_by_column[column] for column in columns if column in self._key_by_column]

    def add_samples(self, time_us: int, samples: ColumnSamples, arrived_us: int) -> None:
        """Add samples to the scrape at `time_us`."""
        self._grow_arrays()
        queue = self._live
        if time_us <= self._last_released_us:
            samples = self._exclude_duplicates(samples, self._get_received_mask(time_us)[samples.columns])
            if not len(samples.columns):
                return
            queue = self._prepare_late_queue(time_us, samples)
        if (scrape := queue.pending.get(time_us)) is None:
            scrape = _PendingScrape(np.full(len(self._mappings_by_column), _NOT_RECEIVED), arrived_us)
            queue.pending[time_us] = scrape
        else:
            samples = self._exclude_duplicates(samples, scrape.values[samples.columns] != _NOT_RECEIVED)
        scrape.values[samples.columns] = samples.values
        if samples.start_times_us is not None:
            if scrape.start_times_us is None:
                scrape.start_times_us = np.zeros(len(scrape.values), np.int64)
            scrape.start_times_us[samples.columns] = samples.start_times_us

    def pop_ready_scrapes(self, now_us: int, max_pending_scrapes: int | None = None) -> Iterator[ReleasedScrape]:
        """Remove and yield the scrapes that are complete, overdue or beyond `max_pending_scrapes`, oldest first."""
        self._grow_arrays()
        for queue in self._queues:
            for time_us in sorted(queue.pending):
                is_missing = queue.pending[time_us].values == _NOT_RECEIVED
                if queue is self._late:
                    is_missing &= ~self._get_received_mask(time_us)
                is_complete = bool(self._last_released_us) and not is_missing[queue.is_expected].any()
                if not (
                    is_complete
                    or len(queue.pending) > (max_pending_scrapes or self._max_pending_scrapes)
                    # The clock may have stepped backwards.
                    or any(abs(now_us - scrape.arrived_us) >= self._timeout_us for scrape in queue.pending.values())
                ):
                    break
                scrape = queue.pending.pop(time_us)
                if record := (
                    self._release_live_scrape(time_us, scrape, is_complete)
                    if queue is self._live
                    else self._release_late_scrape(time_us, scrape, queue)
                ):
                    yield ReleasedScrape(record, self._get_boot_time(scrape))

    def _grow_arrays(self) -> None:
        """Extend the arrays by the columns that were allocated since the last call."""
        if (column_count := len(self._mappings_by_column)) > len(self._live.is_expected):
            for queue in self._queues:
                queue.readings = queue.readings.copy(column_count)
                queue.is_expected = _extend(queue.is_expected, column_count, False)
                for scrape in queue.pending.values():
                    scrape.values = _extend(scrape.values, column_count, _NOT_RECEIVED)
                    if scrape.start_times_us is not None:
                        scrape.start_times_us = _extend(scrape.start_times_us, column_count, 0)

    def _exclude_duplicates(self, samples: ColumnSamples, is_duplicate: BoolArray) -> ColumnSamples:
        if not (duplicate_count := int(np.count_nonzero(is_duplicate))):
            return samples
        self._dropped.record(self.host, "duplicate", duplicate_count)
        return samples.select_rows(~is_duplicate)

    def _get_received_mask(self, time_us: int) -> BoolArray:
        mask = np.frombuffer(self._received_masks.get(time_us, b""), bool)
        return _extend(mask, len(self._mappings_by_column), False)

    def _set_received_mask(self, time_us: int, is_received: BoolArray) -> None:
        if (mask := is_received.tobytes()) != self._last_mask:
            self._last_mask = mask
        self._received_masks[time_us] = self._last_mask
        if len(self._received_masks) > _MAX_RECENT_SCRAPES:
            del self._received_masks[next(iter(self._received_masks))]

    def _get_boot_time(self, scrape: _PendingScrape) -> float | None:
        boot_time = np.nan if self._boot_time_column is None else float(scrape.values[self._boot_time_column])
        return boot_time if abs(boot_time) < np.inf else None

    def _prepare_late_queue(self, time_us: int, samples: ColumnSamples) -> _ScrapeQueue:
        """Return the queue for late samples. The next live scrape expects those that are the newest of their series."""
        if self._late is None:
            self._late = _ScrapeQueue(_Readings().copy(len(self._mappings_by_column)), self._live.is_expected.copy())
            self._queues.append(self._late)
        newest = samples.select_rows(self._live.readings.times_us[samples.columns] < time_us)
        self._live.readings.set_samples(time_us, newest)
        self._live.is_expected[newest.columns] = ~np.isnan(newest.values)
        return self._late

    def _release_live_scrape(self, time_us: int, scrape: _PendingScrape, is_complete: bool) -> HostRecord | None:
        live, readings = self._live, self._live.readings
        if self._last_released_us:
            gap_us = time_us - self._last_released_us
            if gap_us > _MAX_ON_TIME_INTERVALS * self._interval_us or not is_complete:
                self._readings_before_gaps.append(readings.copy(len(readings.values)))
            self._interval_us = min(gap_us, round(_MAX_ON_TIME_INTERVALS * self._interval_us) or gap_us)
        is_received, has_value = scrape.values != _NOT_RECEIVED, np.isfinite(scrape.values)
        is_recent = live.is_expected | (readings.times_us > time_us - SERIES_STALENESS_US)
        is_active = has_value | (~is_received & is_recent & np.isfinite(readings.values))
        names, values = self._compute_metrics(time_us, scrape, readings, is_received, is_active)
        self._last_released_us = time_us
        self._set_received_mask(time_us, is_received)
        if not has_value.any():  # a failed scrape: the host will return with the same series
            return None
        live.is_expected = has_value
        if self._late and not self._late.pending:
            self._late.is_expected = has_value.copy()
        return HostRecord(self.host, time_us, names, values, sender=self.sender, has_samples=True) if names else None

    def _release_late_scrape(self, time_us: int, scrape: _PendingScrape, late: _ScrapeQueue) -> HostRecord | None:
        readings = late.readings
        readings.times_us[readings.times_us >= time_us] = 0
        is_unknown = readings.times_us == 0
        readings.values[is_unknown], readings.start_times_us[is_unknown] = np.nan, 0
        for earlier in self._readings_before_gaps:
            is_closer = (earlier.times_us < time_us) & (earlier.times_us > readings.times_us[: len(earlier.times_us)])
            samples = ColumnSamples(np.arange(len(is_closer)), earlier.values, earlier.start_times_us)
            readings.set_samples(earlier.times_us[is_closer], samples.select_rows(is_closer))
        is_received, has_value = scrape.values != _NOT_RECEIVED, np.isfinite(scrape.values)
        was_received = self._get_received_mask(time_us)
        is_missing = ~is_received & (was_received | late.is_expected | self._live.is_expected)
        names, values = self._compute_metrics(time_us, scrape, readings, is_received, has_value | is_missing)
        self._set_received_mask(time_us, is_received | was_received)
        if has_value.any():
            late.is_expected = has_value | (was_received & late.is_expected)
        if self._formulas and is_missing.any():
            unusable_count = self._formulas.count_unusable_series(has_value, is_missing)
            self._dropped.record(self.host, "incomplete_scrape", unusable_count)
        is_known = ~np.isnan(values)
        names = tuple(compress(names, is_known))
        return HostRecord(self.host, time_us, names, values[is_known], sender=self.sender) if names else None

    def _compute_metrics(
        self, time_us: int, scrape: _PendingScrape, readings: _Readings, is_received: BoolArray, is_active: BoolArray
    ) -> tuple[tuple[str, ...], Float64Array]:
        """Return the names and values of a scrape's metrics, and advance `readings` to it."""
        values = scrape.values
        values[~is_received] = np.nan
        if self._formulas is None and any(self._mappings_by_column):
            self._formulas = MetricFormulas(self._mappings_by_column)
        with np.errstate(all="ignore"):
            rates = (values - readings.values) * MICROSECONDS_PER_SECOND / (time_us - readings.times_us)
            rates[rates < 0] = np.nan  # the counter was reset
            if (start_times_us := scrape.start_times_us) is not None:
                is_known = (start_times_us > 0) & (readings.start_times_us > 0)
                rates[is_known & (start_times_us != readings.start_times_us)] = np.nan
                conflict_count = np.count_nonzero(is_known & (start_times_us < readings.start_times_us))
                self._dropped.record(self.host, "conflicting_senders", int(conflict_count))
                np.copyto(readings.start_times_us, start_times_us, where=is_received)
            metrics = self._formulas.compute_metrics(values, rates, is_active) if self._formulas else ((), values[:0])
        np.copyto(readings.values, values, where=is_received)
        readings.times_us[is_received] = time_us
        return metrics


def _extend(array: np.ndarray, length: int, fill_value: float) -> np.ndarray:
    """Return a copy of `array` that is padded to `length`."""
    return np.append(array, np.full(length - len(array), fill_value, array.dtype))
