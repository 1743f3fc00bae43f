"""Store the records that arrive after later ones were evaluated, and evaluate those of a host that is warming up."""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.engine.parameters import WARM_UP_RECORDS
from oddhost.server.detection.options import ServiceOptions, seconds_to_us
from oddhost.server.detection.runner import DetectionRunner
from oddhost.server.detection.write_batch import WriteBatch
from oddhost.server.ingest.adapters import HostRecord
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.merging import MergeResult, count_values, merge_values
from oddhost.server.ingest.outcomes import OutcomeLog
from oddhost.server.ingest.reorder_buffer import ReorderBuffer
from oddhost.server.ingest.replica_filter import COVERED_INTERVALS
from oddhost.server.store.database import Connection, Database
from oddhost.server.store.hosts import HostRow
from oddhost.server.store.records import StoredRecord, iter_records_backwards, read_blocks, read_records_at
from oddhost.server.store.silences import Silence

# The cost of a record is its number of metrics, with a minimum for the work that each row needs.
_MIN_RECORD_COST = 80
_MAX_REBUILD_COST = 2_000_000
_MAX_TOTAL_REBUILD_COST = 10 * _MAX_REBUILD_COST
_MIN_REBUILD_RECORDS = 2 * WARM_UP_RECORDS


@dataclass(slots=True)
class _RebuildBudget:
    """A host's warm-up as it was at its first rebuild. History often needs several requests, and the first ends it."""

    last_us: int
    records_needed: int
    remaining_cost: int = _MAX_TOTAL_REBUILD_COST

    def has_expired(self, host: HostRow) -> bool:
        """Return whether the host would have warmed up by now without its history."""
        duration_us = self.records_needed * (host.interval or 0) * MICROSECONDS_PER_SECOND
        return not host.records_needed and host.last_us - self.last_us >= duration_us


class _MergedRecord(NamedTuple):
    record: HostRecord
    result: MergeResult
    is_new_time: bool
    has_unevaluated_values: bool


class LateRecordHandler:
    """Merges late records into the stored ones. Every value is either stored, or counted in `dropped`, or both."""

    def __init__(
        self,
        database: Database,
        options: ServiceOptions,
        runner: DetectionRunner,
        reorder_buffer: ReorderBuffer,
        dropped: DropCounter,
        outcomes: OutcomeLog,
    ) -> None:
        self._database = database
        self._max_metrics = options.max_metrics
        self._retention_us = seconds_to_us(options.keep_records)
        self._runner = runner
        self._reorder_buffer = reorder_buffer
        self._dropped = dropped
        self._outcomes = outcomes
        self._budgets: dict[str, _RebuildBudget] = {}

    def store_records(
        self, records: list[HostRecord], maintenance_windows: Sequence[Silence], now_us: int, batch: WriteBatch
    ) -> None:
        """Add the rows for one host's late records to `batch`. All earlier rows of the host must have been written.

        If the database cannot be read now, this raises UnavailableError and changes nothing, so it can be retried.
        """
        host = self._runner.hosts[records[0].host]
        min_time_us = min(host.last_us, now_us) - self._retention_us
        retained_records = [record for record in records if record.time_us >= min_time_us]
        with self._database.open_connection() as connection:
            stored = read_records_at(connection, host.name, {record.time_us for record in retained_records})
            retained_records = _exclude_standby_records(connection, host, retained_records, stored)
            merged_records = [self._merge_record(record, stored) for record in retained_records]
            changed = {
                merged.record.time_us: stored[merged.record.time_us]
                for merged in merged_records
                if merged.is_new_time or merged.result.added_names
            }
            history = self._read_history(connection, host, changed) if changed and self._can_rebuild(host) else []
        for record in records:
            if record.time_us < min_time_us:
                self._dropped.record(host.name, "too_old", count_values(record.values))
                self._outcomes.count_record(record, is_stored=False)
        evaluated_from_us = history[0].time_us if history else host.last_us + 1
        for merged in merged_records:
            self._count_record(merged, is_evaluated=merged.record.time_us >= evaluated_from_us)
        if unevaluated := [record for record in changed.values() if record.time_us < evaluated_from_us]:
            self._runner.stage_late_records(host.name, unevaluated, batch)
        if history:
            budget = self._budgets.setdefault(host.name, _RebuildBudget(host.last_us, host.records_needed))
            budget.remaining_cost -= sum(map(_get_cost, history))
            self._runner.rebuild_host(host.name, history, maintenance_windows, batch)

    def discard_expired_budgets(self) -> None:
        """Release the state of the hosts that were deleted or have warmed up."""
        hosts = self._runner.hosts
        self._budgets = {
            name: budget
            for name, budget in self._budgets.items()
            if name in hosts and not budget.has_expired(hosts[name])
        }

    def _merge_record(self, record: HostRecord, stored: dict[int, StoredRecord]) -> _MergedRecord:
        """Merge a record into `stored`, which is keyed by time."""
        existing = stored.get(record.time_us)
        base = existing or StoredRecord(record.time_us, (), np.empty(0), 0, None)
        result = merge_values(base.names, base.values, record, self._max_metrics)
        if result.excess_count:
            sorted_record = self._reorder_buffer.sort_known_first(record)
            result = merge_values(base.names, base.values, sorted_record, self._max_metrics)
        # A missing value that is filled in has left the evaluated prefix.
        evaluated_names = set(base.names[: base.evaluated_count]).difference(result.added_names)
        stored[record.time_us] = StoredRecord(
            record.time_us, result.names, result.values, len(evaluated_names), base.score
        )
        has_unevaluated_values = not set(result.names[len(evaluated_names) :]).isdisjoint(record.names)
        return _MergedRecord(record, result, existing is None, has_unevaluated_values)

    def _count_record(self, merged: _MergedRecord, *, is_evaluated: bool) -> None:
        record, result = merged.record, merged.result
        result.record_drops(record.host, self._dropped)
        if result.is_rejected:
            self._outcomes.count_record(record, is_stored=False)
        elif merged.has_unevaluated_values and not is_evaluated:
            self._dropped.record(record.host, "late", len(result.added_names))
            self._outcomes.count_record(record, is_stored=True)
        if result.added_names and not merged.is_new_time:
            self._reorder_buffer.expect_sender(record.host, record.time_us, result.added_names)

    def _can_rebuild(self, host: HostRow) -> bool:
        if budget := self._budgets.get(host.name):
            return budget.remaining_cost > 0 and not budget.has_expired(host)
        return host.records_needed > 0

    def _read_history(
        self, connection: Connection, host: HostRow, changed: Mapping[int, StoredRecord]
    ) -> list[StoredRecord]:
        """Return as many of the host's latest records as one rebuild may evaluate, in time order.

        The result is empty if none of them has changed.
        """
        unchanged: Iterator[StoredRecord] = (
            record
            for record in iter_records_backwards(connection, host.name, host.last_us)
            if record.time_us not in changed
        )
        latest_changed = (changed[time_us] for time_us in sorted(changed, reverse=True))
        history: list[StoredRecord] = []
        cost = 0
        for record in heapq.merge(unchanged, latest_changed, key=lambda record: -record.time_us):
            cost += _get_cost(record)
            if cost > _MAX_REBUILD_COST and len(history) >= _MIN_REBUILD_RECORDS:
                break
            history.append(record)
        return history[::-1] if history[-1].time_us <= max(changed) else []


def _exclude_standby_records(
    connection: Connection, host: HostRow, records: list[HostRecord], stored: Mapping[int, StoredRecord]
) -> list[HostRecord]:
    """Return `records` without those whose interval and metrics a stored record of another replica covers.

    `ReplicaFilter` loses its state at a restart, so the replay of the inbox may select the former standby.
    """
    times_us = {record.time_us for record in records if record.has_replicas}.difference(stored)
    if not (times_us and host.interval):
        return records
    margin_us = seconds_to_us(COVERED_INTERVALS * host.interval)
    stored_times_us, stored_names = list[int](), list[frozenset[str]]()
    for block in read_blocks(connection, host.name, min(times_us) - margin_us, max(times_us) + margin_us):
        stored_times_us += block.times_us.tolist()
        stored_names += [frozenset(block.names)] * len(block.times_us)

    def is_covered(record: HostRecord) -> bool:
        start = bisect_right(stored_times_us, record.time_us - margin_us)
        end = bisect_left(stored_times_us, record.time_us + margin_us)
        return any(names.issuperset(record.names) for names in stored_names[start:end])

    return [
        record for record in records if not (record.has_replicas and record.time_us in times_us and is_covered(record))
    ]


def _get_cost(record: StoredRecord) -> int:
    return max(len(record.names), _MIN_RECORD_COST)
