"""Merge the records of a host's senders, which have intervals and phases of their own, into one regular sequence.

The engine counts in records, so it needs them at a steady interval. The sender with the shortest interval is the
host's *leader*. Each of its records is released at once, with the values that the other senders have pending.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.server.ingest.adapters import HostRecord
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.reorder_buffer import is_valid_name
from oddhost.sources.otlp.decoder import COLLECTION_WINDOW_US

MAX_SENDERS_PER_HOST = 1_000
_DEFAULT_INTERVAL_US = 60 * MICROSECONDS_PER_SECOND  # of the Collector and the SDKs
_OVERDUE_INTERVALS = 1.5
_GONE_INTERVALS = 5
_LEADER_CHANGE_RATIO = 0.9  # so that jitter does not change the leader


class _PendingRecord(NamedTuple):
    time_us: int
    arrived_us: int
    values: dict[str, float]


@dataclass(slots=True, eq=False)
class _Sender:
    labels: tuple[str, ...]
    first_us: int
    last_us: int
    arrived_us: int
    active_since_us: int
    """The wall time since which its records have arrived without interruption."""
    last_gap_us: int = 0
    measured_interval_us: int = 0
    """The longer of the last two gaps, since a slow collection can arrive as two records. 0 until there is one."""
    released_us: int = 0
    """The time of the last merged record that has values of this sender."""
    pending: deque[_PendingRecord] = field(default_factory=deque)

    @property
    def interval_us(self) -> int:
        return self.measured_interval_us or _DEFAULT_INTERVAL_US


class SenderMerger:
    """Merges the records of one host.

    Parameters
    ----------
    host : str
        The name of the host.
    grace_us : int
        The limit on how long a value waits for the leader, and on how far its time is moved forward.
    dropped : DropCounter
        Counts the values of senders beyond `MAX_SENDERS_PER_HOST`.
    """

    def __init__(self, host: str, grace_us: int, dropped: DropCounter) -> None:
        self._host = host
        self._grace_us = grace_us
        self._dropped = dropped
        self._senders: dict[tuple[str, ...], _Sender] = {}
        self._leader: _Sender | None = None
        self._owners: dict[str, tuple[_Sender, int]] = {}
        """By metric name: the sender whose values it has, and the wall time of the last of them."""
        self._late_records: list[HostRecord] = []
        self._newest_us = 0
        self._last_released_us = 0
        self.deadline_us: int | None = None
        """The wall time at which `pop_ready_records` must be called again; None if nothing is pending."""

    @property
    def is_empty(self) -> bool:
        return not self._senders

    def add_record(self, record: HostRecord, values: dict[str, float], now_us: int) -> None:
        """Buffer `values`, which have the sender and the time of `record`."""
        time_us, sender = record.time_us, self._senders.get(record.sender)
        if sender is None:
            if len(self._senders) >= MAX_SENDERS_PER_HOST:
                self._dropped.record(self._host, "too_many_series", len(values))
                return
            sender = self._senders[record.sender] = _Sender(record.sender, time_us, time_us, now_us, now_us)
        if now_us - sender.arrived_us > _OVERDUE_INTERVALS * sender.interval_us:
            sender.active_since_us = now_us
        if (gap_us := time_us - sender.last_us) > 0:
            sender.measured_interval_us, sender.last_gap_us = max(gap_us, sender.last_gap_us), gap_us
            sender.last_us = time_us
        sender.arrived_us, self._newest_us = now_us, max(self._newest_us, time_us)
        if gap_us <= -COLLECTION_WINDOW_US or time_us < self._last_released_us - self._grace_us:
            self._late_records.append(self._build_record(time_us, self._assign_names(sender, values, now_us)))
        else:
            sender.pending.append(_PendingRecord(time_us, now_us, values))

    def pop_ready_records(self, now_us: int) -> Iterator[HostRecord]:
        """Remove and yield the merged records that need not wait any longer, in time order."""
        yield from self._late_records
        self._late_records, self.deadline_us = [], None
        waiting = [sender for sender in self._senders.values() if sender.pending]
        if not waiting:
            return
        leader = self._elect_leader(now_us)
        timeout_us = min(self._grace_us, round(_OVERDUE_INTERVALS * leader.interval_us))
        while waiting:
            oldest = min((sender.pending[0] for sender in waiting), key=lambda record: record.time_us)
            time_us = max(oldest.time_us, self._last_released_us + 1)
            if not leader.pending:
                deadline_us = min(sender.pending[0].arrived_us for sender in waiting) + timeout_us
                if now_us < deadline_us:
                    self.deadline_us = deadline_us
                    return
            elif leader.pending[0].time_us - time_us <= max(timeout_us, COLLECTION_WINDOW_US):
                time_us = max(time_us, leader.pending[0].time_us)
            yield self._release_record(time_us, waiting, now_us)
            waiting = [sender for sender in waiting if sender.pending]

    def remove_inactive_senders(self, inactive_since_us: int) -> None:
        """Remove the senders and the metric names that have had no value since the wall time `inactive_since_us`."""
        self._senders = {
            labels: sender
            for labels, sender in self._senders.items()
            if sender.pending or sender.arrived_us >= inactive_since_us
        }
        self._owners = {name: entry for name, entry in self._owners.items() if entry[1] >= inactive_since_us}

    def _elect_leader(self, now_us: int) -> _Sender:
        def compute_rank(sender: _Sender) -> tuple[bool, bool, float]:
            is_overdue = self._count_silent_intervals(sender, now_us) > _OVERDUE_INTERVALS
            bias = _LEADER_CHANGE_RATIO if sender is self._leader else 1
            return is_overdue, not sender.measured_interval_us, bias * sender.interval_us

        self._leader = min(self._senders.values(), key=compute_rank)
        return self._leader

    def _count_silent_intervals(self, sender: _Sender, now_us: int) -> float:
        """Return the time since the sender's last record in its intervals, by event time or wall time if longer."""
        return max(now_us - sender.arrived_us, self._newest_us - sender.last_us) / sender.interval_us

    def _release_record(self, time_us: int, senders: list[_Sender], now_us: int) -> HostRecord:
        """Combine the values that are pending up to `time_us`. A second value of a metric stays for the next record."""
        merged: dict[str, float] = {}
        for sender in senders:
            values: dict[str, float] = {}
            while sender.pending and sender.pending[0].time_us < time_us + COLLECTION_WINDOW_US:
                if values and not _can_combine(values, sender.pending[0].values):
                    break
                values = values | sender.pending.popleft().values | _select_present(values)
            if values:
                sender.released_us = time_us
                merged |= self._assign_names(sender, values, now_us)
        self._last_released_us = time_us
        return self._build_record(time_us, merged)

    def _assign_names(self, sender: _Sender, values: dict[str, float], now_us: int) -> dict[str, float]:
        """Return the values by their final names. A name that another sender owns gets a `{key=value}` suffix."""
        renamed, entry = {}, (sender, now_us)
        for name, value in values.items():
            final_name = name
            while (owner := self._owners.get(final_name, entry)[0]) is not sender:
                if self._can_replace(sender, owner, now_us):
                    break
                label = next((label for label in sender.labels if label not in owner.labels), sender.labels[-1])
                final_name += f"{{{label}}}"
            if final_name is name or is_valid_name(final_name):
                self._owners[final_name], renamed[final_name] = entry, value
            else:
                self._dropped.record(self._host, "bad_name", 1)
        return renamed

    def _can_replace(self, sender: _Sender, owner: _Sender, now_us: int) -> bool:
        """Return whether `owner` has stopped, so that `sender` may take over its metric names."""
        if owner.labels == sender.labels:
            return True
        if owner.pending or owner.released_us > self._last_released_us:
            return False
        if owner.last_us < sender.first_us:  # a restarted process
            return self._count_silent_intervals(owner, now_us) >= _OVERDUE_INTERVALS
        # An outage that silences both must not exchange their names.
        return now_us - max(owner.arrived_us, sender.active_since_us) >= _GONE_INTERVALS * owner.interval_us

    def _build_record(self, time_us: int, values: dict[str, float]) -> HostRecord:
        names = tuple(sorted(values))
        return HostRecord(
            self._host, time_us, names, np.array([values[name] for name in names]), is_final=True, has_samples=True
        )


def _can_combine(first: dict[str, float], second: dict[str, float]) -> bool:
    """Return whether two records of a sender are parts of one collection: each has values, and none in common."""
    first, second = _select_present(first), _select_present(second)
    return bool(first and second) and first.keys().isdisjoint(second)


def _select_present(values: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in values.items() if not math.isnan(value)}
