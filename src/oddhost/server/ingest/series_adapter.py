"""The adapter for protocols that push individual series: Prometheus remote write and OTLP.

The labels of a series are parsed once. Afterwards its key leads to a row of the series table, which holds the scrape
buffer and the column that receive its samples.
"""

import heapq
from collections import Counter
from collections.abc import Callable
from itertools import count, pairwise
from typing import Protocol

import numpy as np

from oddhost.core.arrays import BoolArray, Int64Array
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.server.ingest.adapters import HostRecord
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.reorder_buffer import MAX_CLOCK_SKEW_US, is_valid_name
from oddhost.server.ingest.scrape_buffer import (
    FIRST_SCRAPE_DELAY_US,
    MAX_PENDING_SCRAPES,
    SERIES_STALENESS_US,
    ColumnSamples,
    ScrapeBuffer,
)
from oddhost.server.ingest.sender_router import SenderRouter
from oddhost.server.ingest.series_table import IGNORED_ID, IGNORED_INDEX, UNREGISTERED_INDEX, SeriesTable
from oddhost.sources.prometheus.sender_labels import SenderMatcher
from oddhost.sources.series import MappedSeries, SampleBatch, SeriesRole, validate_series

MAX_SERIES_PER_SENDER = 20_000
_SERIES_EXPIRY_US = 3_600 * MICROSECONDS_PER_SECOND
_EXPIRY_CHECK_INTERVAL_US = 60 * MICROSECONDS_PER_SECOND
_FAILED_EVICTION_INTERVAL_US = MICROSECONDS_PER_SECOND
_MAX_SENDERS_PER_HOST = 2  # on average, over `max_hosts`
_MAX_DROPPED_SERIES_FRACTION = 0.9
"""Above this fraction of `max_series`, only series that are in use get a row."""

# A negative `buffer_id` encodes why the samples of the series are dropped. The empty reason is for series that map to
# no metric, and is not counted. The reasons from `too_many_series` on are capacity limits.
_DROP_REASONS = ("", "unmapped", "no_host", "bad_name", "labels_too_large", "too_many_series", "too_many_hosts")


class IngestLimits(Protocol):
    """The service options that `SeriesAdapter` reads. `grace` is in seconds."""

    @property
    def grace(self) -> float: ...

    @property
    def max_hosts(self) -> int: ...


class SeriesAdapter:
    """Assembles pushed samples into one record per host, sender and scrape.

    Parameters
    ----------
    decode : callable
        Decodes a request body into samples.
    limits : IngestLimits
        The grace period and the limit on hosts.
    max_series : int
        The size of the series table. If it is full of live series, the samples of further ones are dropped.
    dropped : DropCounter
        Receives the number of dropped samples.
    max_pending_scrapes : int
        The number of incomplete scrapes of one sender that may wait.
    router : SenderRouter, optional
        Separates the machines that share a host name, and merges the replicas of each.
    """

    def __init__(
        self,
        decode: Callable[[bytes], SampleBatch],
        limits: IngestLimits,
        max_series: int,
        dropped: DropCounter,
        *,
        max_pending_scrapes: int = MAX_PENDING_SCRAPES,
        router: SenderRouter | None = None,
    ) -> None:
        self._decode = decode
        self._grace_us = round(limits.grace * MICROSECONDS_PER_SECOND)
        self._max_buffers = _MAX_SENDERS_PER_HOST * limits.max_hosts
        self._max_series = max_series
        self._max_pending_scrapes = max_pending_scrapes
        self._dropped = dropped
        self._router = router
        self._table = SeriesTable()
        self._last_expiry_check_us = self._last_failed_eviction_us = self._last_pop_us = 0
        self._buffers: dict[int, ScrapeBuffer] = {}
        self._buffer_ids_by_host: dict[str, dict[tuple[str, ...], int]] = {}
        self._buffer_ids = count()
        self._buffer_ids_to_check: set[int] = set()
        self._deadline_heap: list[tuple[int, int]] = []  # (deadline_us, buffer_id)
        self._buffer_ids_in_heap: set[int] = set()
        self._remap_functions: dict[str, dict[int, Callable[[SenderMatcher], MappedSeries]]] = {}
        """The `remap` of each series that has one, by host and key."""
        self._hosts_to_remap: set[str] = set()
        self._unmapped_counts: dict[str, tuple[int, int]] = {}
        """By host, oldest first: the number of unmapped samples that are not yet reported, and the first's arrival."""
        self._ready_records: list[HostRecord] = []

    def decode(self, body: bytes) -> SampleBatch:
        return self._decode(body)

    def estimate_size(self, payload: SampleBatch) -> int:
        return payload.estimate_size()

    def add_payload(self, payload: SampleBatch, arrived_us: int) -> None:
        for reason, sample_count in payload.rejected.items():
            self._dropped.record(None, reason, sample_count)
        indices = self._get_series_indices(payload, arrived_us)
        buffer_ids, times_us = self._table.rows["buffer_id"][indices], payload.times_us
        is_usable = buffer_ids >= 0
        if (is_dropped := buffer_ids < IGNORED_ID).any():
            self._count_dropped_series(indices[is_dropped], arrived_us)
        for reason, is_invalid in (("future", times_us > arrived_us + MAX_CLOCK_SKEW_US), ("no_time", times_us <= 0)):
            if is_invalid.any():
                for host, sample_count in Counter(self._table.hosts[indices[is_invalid & is_usable]]).items():
                    self._dropped.record(host, reason, sample_count)
                is_usable &= ~is_invalid
        rows = np.flatnonzero(is_usable)
        if len(rows):
            rows = rows[np.lexsort((times_us[rows], buffer_ids[rows]))]
            values = np.where(np.isfinite(payload.values), payload.values, np.nan)
            start_times_us = None if payload.start_times_us is None else payload.start_times_us[rows]
            samples = ColumnSamples(self._table.rows["column"][indices[rows]], values[rows], start_times_us)
            self._distribute_samples(buffer_ids[rows], times_us[rows], samples, arrived_us)

    def pop_ready_records(self, now_us: int) -> list[HostRecord]:
        is_clock_step = now_us < self._last_pop_us - self._grace_us - FIRST_SCRAPE_DELAY_US
        self._last_pop_us = now_us
        while self._deadline_heap and (self._deadline_heap[0][0] <= now_us or is_clock_step):
            _, buffer_id = heapq.heappop(self._deadline_heap)
            self._buffer_ids_in_heap.discard(buffer_id)
            self._buffer_ids_to_check.add(buffer_id)
        for buffer_id in sorted(self._buffer_ids_to_check):
            if (buffer := self._buffers.get(buffer_id)) is not None:
                self._drain_buffer(buffer, now_us)
                # A buffer's deadline only moves later, so one heap entry per buffer is enough.
                if buffer_id not in self._buffer_ids_in_heap and (deadline_us := buffer.deadline_us) is not None:
                    self._buffer_ids_in_heap.add(buffer_id)
                    heapq.heappush(self._deadline_heap, (deadline_us, buffer_id))
        self._buffer_ids_to_check.clear()
        records, self._ready_records = self._ready_records, []
        if self._router:
            records += self._router.pop_ready_records(now_us)
        self._report_unmapped_samples(now_us)
        if abs(now_us - self._last_expiry_check_us) >= _EXPIRY_CHECK_INTERVAL_US:
            self._remove_expired_series(now_us)
        return records

    def _drain_buffer(self, buffer: ScrapeBuffer, now_us: int, max_pending_scrapes: int | None = None) -> None:
        scrapes = list(buffer.pop_ready_scrapes(now_us, max_pending_scrapes))
        if self._router:
            self._router.add_scrapes(buffer, scrapes, now_us)
        else:
            self._ready_records += (scrape.record for scrape in scrapes)

    def _distribute_samples(
        self, buffer_ids: Int64Array, times_us: Int64Array, samples: ColumnSamples, arrived_us: int
    ) -> None:
        """Add samples, which are sorted by buffer and then by time, to their scrapes."""
        boundaries = np.flatnonzero((buffer_ids[1:] != buffer_ids[:-1]) | (times_us[1:] != times_us[:-1])) + 1
        for start, end in pairwise([0, *boundaries.tolist(), len(buffer_ids)]):
            buffer_id = int(buffer_ids[start])
            buffer = self._buffers[buffer_id]
            buffer.add_samples(int(times_us[start]), samples.select_rows(slice(start, end)), arrived_us)
            self._buffer_ids_to_check.add(buffer_id)
            if buffer.is_full:
                self._drain_buffer(buffer, arrived_us)

    def _count_dropped_series(self, indices: Int64Array, arrived_us: int) -> None:
        """Count a sample for each of these rows. The unmapped series of a host with metrics are ignored from now on."""
        buffer_ids, hosts = self._table.rows["buffer_id"], self._table.hosts[indices].tolist()
        for (host, buffer_id), sample_count in Counter(zip(hosts, buffer_ids[indices].tolist(), strict=True)).items():
            self._count_dropped_samples(host, buffer_id, sample_count, arrived_us)
        if mapped_hosts := set(filter(self._is_mapped_host, set(hosts))):
            is_ignored = np.fromiter(map(mapped_hosts.__contains__, hosts), bool, len(hosts))
            buffer_ids[indices[is_ignored & (buffer_ids[indices] == _encode_drop_reason("unmapped"))]] = IGNORED_ID

    def _count_dropped_samples(self, host: str, buffer_id: int, sample_count: int, arrived_us: int) -> None:
        if (reason := _DROP_REASONS[IGNORED_ID - buffer_id]) == "unmapped":
            earlier_count, first_arrived_us = self._unmapped_counts.get(host, (0, arrived_us))
            self._unmapped_counts[host] = earlier_count + sample_count, first_arrived_us
        elif reason:
            self._dropped.record(host if is_valid_name(host) else None, reason, sample_count)

    def _is_mapped_host(self, host: str) -> bool:
        """Return whether a host has metrics. Series without a host, as from recording rules, go with any other."""
        if not host:
            return bool(self._buffers)
        return host in self._buffer_ids_by_host or bool(self._router and self._router.is_known_instance(host))

    def _report_unmapped_samples(self, now_us: int) -> None:
        """Count the samples of hosts without metrics, once the rest of their first scrape would have arrived."""
        due_hosts = []
        for host, (_, arrived_us) in self._unmapped_counts.items():
            if abs(now_us - arrived_us) < FIRST_SCRAPE_DELAY_US:
                break
            due_hosts.append(host)
        for host in due_hosts:
            sample_count, _ = self._unmapped_counts.pop(host)
            if not self._is_mapped_host(host):
                self._dropped.record(None, "unmapped", sample_count)  # such an instance is no host

    def _get_series_indices(self, samples: SampleBatch, arrived_us: int) -> Int64Array:
        """Return each sample's row in the series table, registering the series that are new."""
        indices = self._table.find_indices(samples.keys.tolist())
        new_rows = np.flatnonzero(indices == UNREGISTERED_INDEX)
        indices[new_rows] = IGNORED_INDEX
        self._table.rows["seen_us"][indices] = arrived_us  # this protects them from eviction
        if len(new_rows):
            keys = samples.keys[new_rows].tolist()
            sample_counts, index_by_key = Counter(keys), dict[int, int]()
            for row, key in zip(new_rows.tolist(), keys, strict=True):
                if key not in index_by_key:
                    series = samples.resolve_series(row)
                    index_by_key[key] = self._register_series(key, series, sample_counts[key], arrived_us)
            indices[new_rows] = [index_by_key[key] for key in keys]
            while self._hosts_to_remap:
                self._remap_series(self._hosts_to_remap.pop())
        return indices

    def _register_series(self, key: int, series: MappedSeries | str, sample_count: int, arrived_us: int) -> int:
        """Return the new row of a series. A `series` of type str is the reason to drop it."""
        host, remap = ("", None) if isinstance(series, str) else (series.host, series.remap)
        if remap and self._router:
            series = remap(self._router.get_matcher(host))
        if isinstance(series, MappedSeries):
            series = validate_series(series) or "unmapped"
        if isinstance(series, MappedSeries):
            if self._get_exceeded_limit(series):
                self._evict_series(series, arrived_us)
            series = self._get_exceeded_limit(series) or series
        if isinstance(series, MappedSeries):
            if remap:
                self._remap_functions.setdefault(host, {})[key] = remap
            return self._table.add_series(key, host, *self._assign_column(key, series), arrived_us)
        if len(self._table) < _MAX_DROPPED_SERIES_FRACTION * self._max_series:
            return self._table.add_series(key, host, _encode_drop_reason(series), 0, arrived_us)
        self._count_dropped_samples(host, _encode_drop_reason(series), sample_count, arrived_us)
        return IGNORED_INDEX

    def _get_buffer_id(self, series: MappedSeries) -> int | None:
        return self._buffer_ids_by_host.get(series.host, {}).get(series.sender)

    def _get_exceeded_limit(self, series: MappedSeries) -> str | None:
        """Return the drop reason of the limit that a new series would exceed, if any."""
        if len(self._table) >= self._max_series:
            return "too_many_series"
        if (buffer_id := self._get_buffer_id(series)) is None:
            return "too_many_hosts" if len(self._buffers) >= self._max_buffers else None
        return "too_many_series" if self._buffers[buffer_id].series_count >= MAX_SERIES_PER_SENDER else None

    def _assign_column(self, key: int, series: MappedSeries) -> tuple[int, int]:
        """Return the buffer id and the column for a series."""
        if (buffer_id := self._get_buffer_id(series)) is None:
            buffer_id = self._buffer_ids_by_host.setdefault(series.host, {})[series.sender] = next(self._buffer_ids)
            self._buffers[buffer_id] = ScrapeBuffer(
                series.host, series.sender, self._grace_us, self._max_pending_scrapes, self._dropped
            )
        buffer = self._buffers[buffer_id]
        is_role_new = not buffer.series_count or series.role > buffer.role
        if buffer.role < SeriesRole.LIVENESS <= series.role:
            self._hosts_to_remap.add(series.host)
        column = buffer.add_series(key, series)
        if is_role_new and self._router:
            self._router.update_sender(buffer)
        return buffer_id, column

    def _remap_series(self, host: str) -> None:
        """Update the series that depend on the node_exporter senders of `host`, which has a new one."""
        if not self._router or host not in self._remap_functions:
            return
        matcher, rows = self._router.get_matcher(host), self._table.rows
        for key, remap in self._remap_functions[host].items():
            series, index = remap(matcher), self._table.get_index(key)
            old_id, old_column = int(rows["buffer_id"][index]), int(rows["column"][index])
            if series.sender == self._buffers[old_id].sender:
                self._buffers[old_id].set_mappings(old_column, series.mappings)
                continue
            buffer_id, column = rows["buffer_id"][index], rows["column"][index] = self._assign_column(key, series)
            for time_us, value, arrived_us in self._free_column(old_id, old_column):
                samples = ColumnSamples(np.array([column]), np.array([value]))
                self._buffers[buffer_id].add_samples(time_us, samples, arrived_us)
            self._buffer_ids_to_check.update((old_id, buffer_id))

    def _free_column(self, buffer_id: int, column: int) -> list[tuple[int, float, int]]:
        """Remove a series from its buffer, and the buffer if it is then empty. Return the pending samples."""
        buffer = self._buffers[buffer_id]
        pending_samples = buffer.remove_series(column)
        if not buffer.series_count:
            del self._buffers[buffer_id], self._buffer_ids_by_host[buffer.host][buffer.sender]
            if not self._buffer_ids_by_host[buffer.host]:
                del self._buffer_ids_by_host[buffer.host]
            if self._router:
                self._router.remove_sender(buffer)
        return pending_samples

    def _evict_series(self, series: MappedSeries, now_us: int) -> None:
        """Make room for `series` by removing every series that is dead, and if necessary those that are not in use."""
        if abs(now_us - self._last_failed_eviction_us) < _FAILED_EVICTION_INTERVAL_US:
            return
        rows = self._table.rows
        is_evicted = np.abs(now_us - rows["seen_us"]) > self._grace_us + SERIES_STALENESS_US
        if len(self._table) >= self._max_series:
            is_evicted |= rows["buffer_id"] < 0
        for buffer in self._buffers.values():
            self._drain_buffer(buffer, now_us, max_pending_scrapes=1)  # the older ones may wait for dead series
        self._remove_series((is_evicted | self._find_dead_series(include_absent=True)) & (rows["seen_us"] != now_us))
        if self._get_exceeded_limit(series):
            self._last_failed_eviction_us = now_us

    def _remove_expired_series(self, now_us: int) -> None:
        self._last_expiry_check_us = now_us
        buffer_ids, age_us = self._table.rows["buffer_id"], np.abs(now_us - self._table.rows["seen_us"])
        is_expired = age_us > self._grace_us + np.where(buffer_ids >= 0, _SERIES_EXPIRY_US, SERIES_STALENESS_US)
        # Series that hit a capacity limit are removed too, so that they can register again.
        is_over_limit = buffer_ids <= _encode_drop_reason("too_many_series")
        self._remove_series(is_expired | is_over_limit | self._find_dead_series(include_absent=False))

    def _find_dead_series(self, *, include_absent: bool) -> BoolArray:
        is_dead = np.zeros(len(self._table.rows), bool)
        for buffer in self._buffers.values():
            if keys := buffer.find_dead_series(include_absent=include_absent):
                is_dead[self._table.find_indices(keys)] = True
        return is_dead

    def _remove_series(self, is_removed: BoolArray) -> None:
        rows = self._table.rows
        indices = np.flatnonzero(is_removed & rows["is_used"])
        for key, _, buffer_id, column, _ in rows[indices[rows["buffer_id"][indices] >= 0]].tolist():
            host = self._buffers[buffer_id].host
            if self._remap_functions.get(host, {}).pop(key, None) and not self._remap_functions[host]:
                del self._remap_functions[host]
            self._dropped.record(host, "incomplete_scrape", len(self._free_column(buffer_id, column)))
        self._table.remove_rows(indices)


def _encode_drop_reason(reason: str) -> int:
    return IGNORED_ID - _DROP_REASONS.index(reason)
