"""Order and merge the records of each host, and separate those that are too late for that.

A record that follows its host's previous one at the usual interval, with metrics from each of its senders, is released
at once. After a gap, or with a sender missing, it waits for late data until the grace period has passed in either event
time or wall time.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.server.ingest.adapters import HostRecord
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.merging import count_values, merge_values
from oddhost.server.ingest.outcomes import OutcomeLog
from oddhost.sources.series import MAX_NAME_LENGTH as MAX_NAME_LENGTH

MAX_CLOCK_SKEW_US = 300 * MICROSECONDS_PER_SECOND
"""A record whose time is further than this ahead of its arrival is dropped."""
_FIRST_RECORD_DELAY_US = 2 * MICROSECONDS_PER_SECOND
_MAX_ON_TIME_INTERVALS = 1.5
_MAX_SENDERS = 16


class ReleasedRecords(NamedTuple):
    """The records of one host that are ready for evaluation, in time order, and the latest of their arrival times."""

    host: str
    records: list[HostRecord]
    arrived_us: int


class _PendingRecord(NamedTuple):
    record: HostRecord
    arrived_us: int
    part_names: tuple[tuple[str, ...], ...] = ()
    """The names of each distinct record that was merged into it; empty if there was only one."""


@dataclass(slots=True)
class _HostBuffer:
    last_us: int | None = None
    """The time of the last released record."""
    interval_us: float = 0
    last_names: tuple[str, ...] = ()
    stable_names: frozenset[str] = frozenset()
    """The names that every recent record had. Short-lived metrics never enter it, so no record waits for them."""
    sender_names: tuple[frozenset[str], ...] = ()
    """If several senders contributed to the last record, the names that only each of them sent."""
    pending: dict[int, _PendingRecord] = field(default_factory=dict)
    """By record time."""

    def is_next_record(self, record: HostRecord) -> bool:
        """Return whether the record appears complete, and follows the last released one without a gap."""
        if record.is_final:
            return True
        if self.last_us is None:
            return False
        is_on_time = not self.interval_us or record.time_us - self.last_us <= _MAX_ON_TIME_INTERVALS * self.interval_us
        if not (is_on_time or record.is_contiguous):
            return False
        if self.sender_names and any(names.isdisjoint(record.names) for names in self.sender_names):
            return False
        return record.names == self.last_names or self._has_most(self.stable_names.intersection(record.names))

    def release_record(self, time_us: int) -> None:
        record, _, part_names = self.pending.pop(time_us)
        if self.last_us is not None:
            # The estimate moves by at most 10% per record, so that one gap does not distort it.
            gap_us = time_us - self.last_us
            self.interval_us = min(max(gap_us, 0.9 * self.interval_us), 1.1 * self.interval_us) or gap_us
        if record.names != self.last_names:
            self.last_names = record.names
            self.stable_names = self.stable_names.intersection(record.names) or frozenset(record.names)
        self.sender_names = _find_exclusive_names(part_names) if part_names else ()
        self.last_us = time_us

    def _has_most(self, present_names: frozenset[str]) -> bool:
        return not self.stable_names or 2 * len(present_names) > len(self.stable_names)


class ReorderBuffer:
    """Holds each host's records until they can be evaluated in time order, once each.

    Parameters
    ----------
    grace_us : int
        How long a record waits for late data.
    max_hosts : int
        Records of further hosts are dropped.
    max_metrics : int
        The limit on the metrics of one record. Beyond it, the host's known metrics are kept first.
    dropped : DropCounter
        Incremented by the number of dropped values, by reason.
    outcomes : OutcomeLog
        Counts the records that are dropped whole, except those in the future.
    get_tracked_names : callable
        Returns the names that a host's detector tracks. It is called only for records over `max_metrics`.
    """

    def __init__(
        self,
        grace_us: int,
        max_hosts: int,
        max_metrics: int,
        dropped: DropCounter,
        outcomes: OutcomeLog,
        get_tracked_names: Callable[[str], Iterable[str]],
    ) -> None:
        self._grace_us = grace_us
        self._max_hosts = max_hosts
        self._max_metrics = max_metrics
        self._dropped = dropped
        self._outcomes = outcomes
        self._get_tracked_names = get_tracked_names
        self._buffers: dict[str, _HostBuffer] = {}
        self._pending_buffers: dict[str, _HostBuffer] = {}
        self._late_records: dict[str, list[HostRecord]] = {}

    def restore_host(self, host: str, last_us: int, interval_us: int, metric_names: tuple[str, ...]) -> None:
        """Register a host whose records up to `last_us` were released before a restart."""
        self._buffers[host] = _HostBuffer(last_us, interval_us, metric_names, frozenset(metric_names))

    def rewind_host(self, host: str, last_us: int) -> None:
        """Treat the host's records after `last_us` as not yet released."""
        self._buffers[host].last_us = last_us

    def remove_host(self, host: str) -> None:
        self._buffers.pop(host, None)

    def has_pending_records(self, host: str) -> bool:
        return host in self._pending_buffers

    def expect_sender(self, host: str, time_us: int, names: Iterable[str]) -> None:
        """Make the host's next record wait for the sender that added `names` too late to its record at `time_us`."""
        buffer = self._buffers[host]
        if buffer.last_us is not None and buffer.last_us - time_us <= self._grace_us:
            sender_names = buffer.sender_names or (frozenset(buffer.last_names),)
            if all(known_names.isdisjoint(names) for known_names in sender_names):
                buffer.sender_names = (*filter(None, sender_names), frozenset(names))[:_MAX_SENDERS]

    def add_record(self, record: HostRecord, arrived_us: int) -> None:
        """Buffer a record, merge it into a pending one with the same time, or count it as dropped."""
        buffer = self._buffers.get(record.host)
        if reason := self._get_drop_reason(record, buffer, arrived_us):
            self._dropped.record(record.host, reason, count_values(record.values))
            if reason != "future":
                self._outcomes.count_record(record, is_stored=False)
            return
        if buffer is None:
            buffer = self._buffers[record.host] = _HostBuffer()
        if record.names != buffer.last_names and not _are_valid_names(record.names):
            valid_indices = [index for index, name in enumerate(record.names) if is_valid_name(name)]
            record = self._select_metrics(record, valid_indices, "bad_name")
        if len(record.names) > self._max_metrics:
            record = self._limit_metrics(record)
        if buffer.last_us is not None and record.time_us <= buffer.last_us:
            self._late_records.setdefault(record.host, []).append(record)
            return
        self._pending_buffers[record.host] = buffer
        earlier = buffer.pending.get(record.time_us)
        buffer.pending[record.time_us] = (
            self._merge_pending(earlier, record) if earlier else _PendingRecord(record, arrived_us)
        )

    def pop_ready_records(self, now_us: int) -> Iterator[ReleasedRecords]:
        """Remove and yield the records that need not wait any longer, host by host."""
        for host, buffer in list(self._pending_buffers.items()):
            times_us, records, last_arrived_us = sorted(buffer.pending), [], 0
            for time_us in times_us:
                record, arrived_us, _ = buffer.pending[time_us]
                timeout_us = _FIRST_RECORD_DELAY_US if buffer.last_us is None else self._grace_us
                # The wait is negative after a backward step of the clock.
                is_waiting = -self._grace_us < now_us - arrived_us < timeout_us
                if is_waiting and times_us[-1] - time_us < self._grace_us and not buffer.is_next_record(record):
                    break
                buffer.release_record(time_us)
                records.append(record)
                last_arrived_us = max(last_arrived_us, arrived_us)
            if not buffer.pending:
                del self._pending_buffers[host]
            if records:
                yield ReleasedRecords(host, records, last_arrived_us)

    def pop_late_records(self) -> dict[str, list[HostRecord]]:
        """Remove and return the records that are not after their host's last released one: by host, as they arrived."""
        late_records, self._late_records = self._late_records, {}
        return late_records

    def sort_known_first(self, record: HostRecord) -> HostRecord:
        """Reorder the metrics of a known host's record, so that cutting off its end keeps the known ones."""
        indices = self._rank_metrics(record)
        return record._replace(names=tuple(record.names[index] for index in indices), values=record.values[indices])

    def _get_drop_reason(self, record: HostRecord, buffer: _HostBuffer | None, arrived_us: int) -> str | None:
        if record.time_us > arrived_us + MAX_CLOCK_SKEW_US:
            return "future"
        if record.time_us < 0:
            return "bad_time"
        if buffer is not None:
            return None
        if not is_valid_name(record.host):
            return "bad_name"
        return "too_many_hosts" if len(self._buffers) >= self._max_hosts else None

    def _rank_metrics(self, record: HostRecord) -> list[int]:
        """Return the metrics' indices, best known first. Among equals, those with a value come first."""
        buffer, tracked_names = self._buffers[record.host], frozenset(self._get_tracked_names(record.host))
        last_names = frozenset(buffer.last_names)
        ranks = [
            (name not in buffer.stable_names, name not in tracked_names, name not in last_names, is_missing)
            for name, is_missing in zip(record.names, np.isnan(record.values).tolist(), strict=True)
        ]
        return sorted(range(len(ranks)), key=ranks.__getitem__)

    def _limit_metrics(self, record: HostRecord) -> HostRecord:
        return self._select_metrics(record, sorted(self._rank_metrics(record)[: self._max_metrics]), "too_many_metrics")

    def _select_metrics(self, record: HostRecord, indices: list[int], drop_reason: str) -> HostRecord:
        values = record.values[indices]
        self._dropped.record(record.host, drop_reason, count_values(record.values) - count_values(values))
        return record._replace(names=tuple(record.names[index] for index in indices), values=values)

    def _merge_pending(self, earlier: _PendingRecord, second: HostRecord) -> _PendingRecord:
        first = earlier.record
        merged = merge_values(first.names, first.values, second)
        merged.record_drops(first.host, self._dropped)
        if merged.is_rejected:
            self._outcomes.count_record(second, is_stored=False)
        if not merged.added_names:
            return earlier
        record = first._replace(names=merged.names, values=merged.values)
        if len(record.names) > self._max_metrics:
            record = self._limit_metrics(record)
        part_names = (*(earlier.part_names or (first.names,)), second.names)[:_MAX_SENDERS]
        return _PendingRecord(record, earlier.arrived_us, part_names)


def _find_exclusive_names(part_names: Sequence[tuple[str, ...]]) -> tuple[frozenset[str], ...]:
    """Return the names that only one part has, for each part that has any."""
    counts = Counter(chain.from_iterable(part_names))
    return tuple(filter(None, (frozenset(name for name in names if counts[name] == 1) for names in part_names)))


def is_valid_name(name: str) -> bool:
    """Return whether a host or metric name can be stored."""
    return 0 < len(name) <= MAX_NAME_LENGTH and "\0" not in name


@lru_cache(256)
def _are_valid_names(names: tuple[str, ...]) -> bool:
    return all(map(is_valid_name, names))
