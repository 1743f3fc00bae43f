"""Run the engine on a host's new records, and stage the rows that result."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from oddhost.core.arrays import BoolArray, Float64Array, Int64Array
from oddhost.core.errors import UnavailableError
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.engine.batch import RecordBatch
from oddhost.engine.incidents.record import IncidentRecord
from oddhost.engine.interface import Engine
from oddhost.engine.parameters import WARM_UP_RECORDS
from oddhost.server.detection.detector_cache import DetectorCache
from oddhost.server.detection.score_buckets import update_buckets
from oddhost.server.detection.write_batch import Rebuild, WriteBatch
from oddhost.server.ingest.adapters import HostRecord
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.merging import count_values
from oddhost.server.ingest.reorder_buffer import ReleasedRecords
from oddhost.server.store.hosts import HostRow
from oddhost.server.store.incidents import IncidentRow, incident_to_row, try_decode_record
from oddhost.server.store.records import StoredRecord, compute_layout_id, make_record_row
from oddhost.server.store.silences import Silence

MAX_LIVE_AGE_US = 900 * MICROSECONDS_PER_SECOND
"""A record that is older than this on arrival is historical, and causes no notification."""

logger = logging.getLogger(__name__)


class _HostMemo(NamedTuple):
    """What the last round computed for a host, so that the next need not."""

    names: tuple[str, ...]
    """The names that the host row's `layout_id` stands for."""
    invalid_value_count: int


class DetectionRunner:
    """Evaluates records, and keeps the current rows of the worker's hosts and of their open incidents.

    Parameters
    ----------
    engine : Engine
        Holds the detectors that `cache` has loaded.
    cache : DetectorCache
        Loads and checkpoints the detectors.
    hosts : iterable of HostRow
        The stored rows of the worker's hosts.
    open_incidents : iterable of IncidentRow
        The stored rows of the incidents that those hosts' detectors have open.
    dropped : DropCounter
        Incremented by the number of values that were not evaluated or not stored, by reason.
    """

    def __init__(
        self,
        engine: Engine,
        cache: DetectorCache,
        hosts: Iterable[HostRow],
        open_incidents: Iterable[IncidentRow],
        dropped: DropCounter,
    ) -> None:
        self._engine = engine
        self._cache = cache
        self._hosts = {host.name: host for host in hosts}
        self._open_incidents: dict[str, list[IncidentRow]] = {}
        for row in open_incidents:
            self._open_incidents.setdefault(row["host"], []).append(row)
        self._dropped = dropped
        self._memos: dict[str, _HostMemo] = {}

    @property
    def hosts(self) -> Mapping[str, HostRow]:
        """The current row of each host, by name."""
        return self._hosts

    def get_tracked_names(self, host: str) -> tuple[str, ...]:
        """Return the names that a host's detector tracks, loading it if necessary. No row of the host may be staged."""
        if host not in self._hosts:
            return ()
        try:
            self._cache.ensure_loaded(host, self._hosts[host].arrived_wall_us)
        except UnavailableError:
            raise
        except Exception:  # `evaluate_records` fails in the same way, and reports it
            return ()
        return self._engine.get_metric_names(host)

    def evaluate_records(
        self, released: ReleasedRecords, maintenance_windows: Sequence[Silence], batch: WriteBatch
    ) -> None:
        """Evaluate one host's new records, and add all resulting rows to `batch`.

        If the detector cannot be loaded now, this raises UnavailableError and changes nothing, so it can be retried.
        """
        name, records, arrived_us = released
        is_new = name not in self._hosts
        row = _create_host_row(name, records[0].time_us) if is_new else self._hosts[name]
        backfilled = any(record.backfilled for record in records)
        row = replace(row, arrived_wall_us=arrived_us, error=None)
        self._evaluate(row, records, maintenance_windows, batch, is_new=is_new, backfilled=backfilled)

    def rebuild_host(
        self, name: str, history: Sequence[StoredRecord], maintenance_windows: Sequence[Silence], batch: WriteBatch
    ) -> None:
        """Replace a host's detector by one that evaluates `history`, which ends with the host's last record.

        This is a backfill. More history may follow and change its incidents, so none is sent before a live record.
        """
        self._discard_detector(name)
        row, start_us, first_row_index = self._hosts[name], history[0].time_us, len(batch.records)
        row = replace(row, first_us=min(row.first_us, start_us), last_us=start_us, score_buckets=b"", error=None)
        records = [HostRecord(name, record.time_us, record.names, record.values) for record in history]
        found_ids = self._evaluate(row, records, maintenance_windows, batch, is_new=True, backfilled=True)
        batch.late_layout_ids.update(record["layout"] for record in batch.records[first_row_index:])
        if name in self._cache:
            self._cache.stage_checkpoint(name, batch)
            batch.rebuilds[name] = Rebuild(start_us, found_ids)

    def stage_late_records(self, name: str, records: Sequence[StoredRecord], batch: WriteBatch) -> None:
        """Add a host's late records to `batch`, without evaluating them."""
        for time_us, names, values, evaluated_count, score in records:
            batch.layouts[layout_id := compute_layout_id(names)] = names
            batch.late_layout_ids.add(layout_id)
            batch.records.append(make_record_row(name, time_us, layout_id, values, evaluated_count, score))
        if (first_us := min(record.time_us for record in records)) < self._hosts[name].first_us:
            self._hosts[name] = batch.hosts[name] = replace(self._hosts[name], first_us=first_us)

    def _evaluate(
        self,
        row: HostRow,
        records: list[HostRecord],
        maintenance_windows: Sequence[Silence],
        batch: WriteBatch,
        *,
        is_new: bool,
        backfilled: bool,
    ) -> set[str]:
        """Evaluate records, update `row` and make it the host's current one. Return the ids of the incidents found."""
        name, arrived_us, memo = row.name, row.arrived_wall_us, self._memos.get(row.name)
        times_us = np.array([record.time_us for record in records])
        in_maintenance = [
            any(window.covers(name, record.time_us) for window in maintenance_windows) for record in records
        ]
        is_evaluated, scores = np.zeros(len(records), bool), np.full(len(records), np.nan)
        incident_ids: set[str] = set()
        try:
            self._cache.ensure_loaded(name, arrived_us, is_new=is_new)
            previous_invalid_count = memo.invalid_value_count if memo else self._update_status(row)
            value_count = self._run_detector(name, records, times_us, in_maintenance, is_evaluated, scores)
            incident_ids = self.stage_incidents(
                name, batch, arrived_us=None if backfilled else arrived_us, backfilled=backfilled
            )
            self._cache.track_update(name, batch)
            invalid_count = self._update_status(row)
            self._dropped.record(name, "impossible_value", invalid_count - previous_invalid_count)
            if value_count > invalid_count - previous_invalid_count:
                row.evaluated_wall_us = arrived_us
            self._memos[name] = _HostMemo(records[-1].names, invalid_count)
        except UnavailableError:
            raise
        except Exception as error:  # one failing host must not stall the others
            logger.exception("Could not evaluate the records of %r", name)
            self._discard_detector(name)
            self._dropped.record(name, "engine_error", sum(count_values(record.values) for record in records))
            is_evaluated[:], scores[:], row.error = False, np.nan, repr(error)
        names = memo.names if memo else None
        for record, was_evaluated, score in zip(records, is_evaluated.tolist(), scores.tolist(), strict=True):
            if record.names != names:
                names, row.layout_id = record.names, compute_layout_id(record.names)
            row.score = None if math.isnan(score) else score
            batch.layouts[row.layout_id] = record.names
            evaluated_count = len(record.names) if was_evaluated else 0
            batch.records.append(
                make_record_row(name, record.time_us, row.layout_id, record.values, evaluated_count, row.score)
            )
        row.score_buckets = update_buckets(row.score_buckets, row.last_us, times_us, scores)
        row.last_us = records[-1].time_us
        self._hosts[name] = batch.hosts[name] = row
        return incident_ids

    def _update_status(self, row: HostRow) -> int:
        """Copy the status of a loaded detector to `row`, and return its total of impossible values."""
        if not self._engine.get_progress(row.name).record_count:
            return 0
        status = self._engine.get_status(row.name)
        row.interval, row.records_needed = status.interval, status.records_needed
        return status.bad_values

    def _run_detector(
        self,
        host: str,
        records: list[HostRecord],
        times_us: Int64Array,
        in_maintenance: list[bool],
        is_evaluated: BoolArray,
        scores: Float64Array,
    ) -> int:
        """Fill `is_evaluated` and `scores`, and return the number of values that the detector took.

        A record in a maintenance window is evaluated only while an incident is open, so that it can end the incident.
        """
        value_count = 0
        groups = groupby(range(len(records)), key=lambda index: (records[index].names, in_maintenance[index]))
        for (names, is_in_maintenance), group in groups:
            for indices in ([index] for index in group) if is_in_maintenance else [list(group)]:
                if is_in_maintenance and not self._engine.is_alarm_open(host):
                    break
                values = np.array([records[index].values for index in indices], np.float64)
                if (present_count := count_values(values)) < values.size or not names:
                    empty_count = int(np.isnan(values).all(axis=1).sum())
                    reason = "no_rate" if records[indices[0]].has_samples else "no_values"
                    self._dropped.record(host, reason, empty_count * max(len(names), 1))
                if not names:
                    continue
                record_batch = RecordBatch.from_arrays(names, times_us[indices], values, self._engine.settings.timezone)
                skipped_count = self._engine.process(host, record_batch)
                self._dropped.record(host, "too_many_metrics", skipped_count)
                rows = slice(indices[0], indices[-1] + 1)
                is_evaluated[rows], scores[rows] = True, record_batch.scores
                value_count += present_count - skipped_count
        return value_count

    def stage_incidents(
        self, host: str, batch: WriteBatch, *, arrived_us: int | None = None, backfilled: bool = False
    ) -> set[str]:
        """Add a loaded host's open incidents, and those that have ended since the last call, to `batch`.

        Return their ids. They are marked as live only if `arrived_us`, the arrival time of the last record, is given.
        """
        records = self._engine.get_incident_records(host)
        if not records and host not in self._open_incidents:
            return set()
        incident_ids = {record.id for record in records}
        self.stage_incident_records(host, records, batch, backfilled=backfilled)
        if arrived_us is not None:
            last_us = self._engine.get_progress(host).last_us
            for record in records:
                # An open forecast is updated only every quarter hour, but holds for the latest record too.
                is_current = record.exhaustion_us is not None and record.ending is None
                if arrived_us - (last_us if is_current else record.end_us) < MAX_LIVE_AGE_US:
                    batch.live.add(record.id)
        # A detector that was rebuilt under other settings may never have had the incident that is stored as open.
        for stored_row in self._open_incidents.pop(host, ()):
            if stored_row["id"] not in incident_ids:
                last_us = max(self._engine.get_progress(host).last_us, stored_row["start_us"])
                batch.incidents[stored_row["id"]] = {**stored_row, "end_us": last_us, "ending": "absorbed"}
        if open_rows := [batch.incidents[record.id] for record in records if record.ending is None]:
            self._open_incidents[host] = open_rows
        self._engine.release_incidents(host)
        return incident_ids

    def stage_incident_records(
        self, host: str, records: list[IncidentRecord], batch: WriteBatch, *, backfilled: bool = False
    ) -> None:
        """Add these incidents to `batch`, with their current verdicts and fault names."""
        for incident, record in zip(self._engine.to_incidents(host, records), records, strict=True):
            staged_row = batch.incidents.get(incident.id)
            was_backfilled = staged_row["backfilled"] if staged_row else backfilled
            batch.incidents[incident.id] = incident_to_row(incident, record, was_backfilled)

    def end_incidents_of_gone_hosts(self, is_gone: Callable[[HostRow], bool], batch: WriteBatch) -> None:
        """End the open incidents of each host that `is_gone`. Its detector is unchanged, in case its records resume."""
        for host in [host for host in self._open_incidents if host in self._hosts and is_gone(self._hosts[host])]:
            for row in self._open_incidents.pop(host):
                assert row["episode"] is not None  # only `no data` incidents have no record
                record = try_decode_record(row["id"], row["episode"])
                end_us = record.end_us if record else self._hosts[host].last_us
                batch.incidents[row["id"]] = {**row, "end_us": end_us, "ending": "gone"}

    def replace_host(self, row: HostRow) -> None:
        """Adopt a row that the caller has stored, and reload the host's detector from the database at its next use."""
        self._hosts[row.name] = row
        self._discard_detector(row.name)

    def roll_back_host(self, host: str, rejected_batch: WriteBatch) -> None:
        """Revert a host's detector to the stored state, after the database has rejected the host's rows."""
        self._discard_detector(host)
        self._open_incidents.pop(host, None)
        self._dropped.record(host, "not_stored", rejected_batch.count_values())

    def remove_host(self, host: str) -> None:
        """Discard everything in memory about a host that was deleted from the database."""
        del self._hosts[host]
        self._open_incidents.pop(host, None)
        self._discard_detector(host)

    def _discard_detector(self, host: str) -> None:
        self._cache.remove_detector(host)
        self._memos.pop(host, None)


def _create_host_row(name: str, first_us: int) -> HostRow:
    return HostRow(
        name=name,
        last_us=first_us,
        arrived_wall_us=0,
        interval=None,
        records_needed=WARM_UP_RECORDS + 1,
        first_us=first_us,
        layout_id="",
        score=None,
        score_buckets=b"",
        error=None,
    )
