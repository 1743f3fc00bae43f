"""Find what the database rejects in a batch, by writing its parts in transactions that are rolled back."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from oddhost.server.detection.write_batch import WriteBatch
from oddhost.server.ingest.merging import count_values
from oddhost.server.store.database import Database, WriteRejectedError, translate_rejection_errors
from oddhost.server.store.incidents import IncidentRow
from oddhost.server.store.records import RecordRow, compute_layout_id, decode_values, encode_values

Item = TypeVar("Item")

_MAX_PROBES = 2_000
"""For each host and round. Once they are used up, whatever has not been verified counts as rejected."""


class RepairedBatch(NamedTuple):
    """The accepted rows, the number of rejected values, and the times of the records that were rejected whole."""

    batch: WriteBatch
    rejected_value_count: int
    rejected_times_us: set[int]


def repair_batch(database: Database, batch: WriteBatch, now_us: int) -> RepairedBatch:
    """Return one host's batch without the values that the database rejects. This changes nothing."""
    return _BatchRepair(database, batch, now_us).run()


class _BatchRepair:
    def __init__(self, database: Database, batch: WriteBatch, now_us: int) -> None:
        self._database = database
        self._batch = batch
        self._now_us = now_us
        self._layouts = dict(batch.layouts)
        self._probe_count = 0

    def run(self) -> RepairedBatch:
        batch = self._batch
        repaired = WriteBatch(live=batch.live, late_layout_ids=batch.late_layout_ids, rebuilds=batch.rebuilds)
        # The rows of the host come first, so that many rejected records cannot use up their probes.
        for name, host in batch.hosts.items():
            for host_row in (host, replace(host, score=None), replace(host, score=None, interval=None, error=None)):
                if self._is_accepted(WriteBatch(hosts={name: host_row})):
                    repaired.hosts[name] = host_row
                    break
        if self._is_accepted(WriteBatch(checkpoints=batch.checkpoints)):
            repaired.checkpoints = batch.checkpoints
        repaired.incidents = {row["id"]: row for row in map(self._repair_incident, batch.incidents.values()) if row}
        repaired.records = self._repair_records()
        repaired.layouts = {row["layout"]: self._layouts[row["layout"]] for row in repaired.records}
        for name, host in repaired.hosts.items():
            if host.layout_id in batch.layouts and host.layout_id not in repaired.layouts:
                names = repaired.layouts[repaired.records[-1]["layout"]] if repaired.records else ()
                repaired.hosts[name] = replace(host, layout_id=compute_layout_id(names))
                repaired.layouts[compute_layout_id(names)] = names
        rejected_value_count = _count_stored_values(batch.records) - _count_stored_values(repaired.records)
        rejected_times_us = {row["time_us"] for row in batch.records} - {row["time_us"] for row in repaired.records}
        rejected_incident_count = len(batch.incidents) - len(repaired.incidents)
        return RepairedBatch(repaired, rejected_value_count + rejected_incident_count, rejected_times_us)

    def _repair_incident(self, row: IncidentRow) -> IncidentRow | None:
        candidates: list[IncidentRow] = [
            row,
            {**row, "score": 0.0},
            {**row, "fault": None},
            {**row, "metrics": []},
            {**row, "score": 0.0, "fault": None, "metrics": []},
        ]
        return next((row for row in candidates if self._is_accepted(WriteBatch(incidents={row["id"]: row}))), None)

    def _repair_records(self) -> list[RecordRow]:
        all_names = list(dict.fromkeys(name for names in self._batch.layouts.values() for name in names))
        accepted_names = set(self._filter_accepted(all_names, self._are_names_accepted))
        rows = self._batch.records
        if len(accepted_names) < len(all_names):
            rows = [self._select_values(row, accepted_names.__contains__) for row in rows]
        accepted_times_us = {row["time_us"] for row in self._filter_accepted(rows, self._are_records_accepted)}
        repaired_rows = (row if row["time_us"] in accepted_times_us else self._repair_record(row) for row in rows)
        return [row for row in repaired_rows if row]

    def _repair_record(self, row: RecordRow) -> RecordRow | None:
        def are_values_accepted(base_row: RecordRow, names: Sequence[str]) -> bool:
            return self._are_records_accepted([self._select_values(base_row, set(names).__contains__)])

        if not are_values_accepted(row, ()):
            row = {**row, "score": None}
            if not are_values_accepted(row, ()):
                return None
        names = self._filter_accepted(self._layouts[row["layout"]], lambda names: are_values_accepted(row, names))
        repaired_row = self._select_values(row, set(names).__contains__)
        return repaired_row if names and self._are_records_accepted([repaired_row]) else None

    def _select_values(self, row: RecordRow, is_selected: Callable[[str], bool]) -> RecordRow:
        all_names = self._layouts[row["layout"]]
        mask = np.array([is_selected(name) for name in all_names], bool)
        names = tuple(filter(is_selected, all_names))
        self._layouts[layout_id := compute_layout_id(names)] = names
        evaluated_count = None if row["evaluated_count"] is None else int(mask[: row["evaluated_count"]].sum())
        readings = encode_values(decode_values(row["readings"])[mask])
        return {**row, "layout": layout_id, "readings": readings, "evaluated_count": evaluated_count}

    def _filter_accepted(self, items: Sequence[Item], are_accepted: Callable[[Sequence[Item]], bool]) -> list[Item]:
        """Return the items that the database accepts, by bisection."""
        if not items or are_accepted(items):
            return list(items)
        if len(items) == 1 or self._probe_count >= _MAX_PROBES:
            return []
        middle = len(items) // 2
        return self._filter_accepted(items[:middle], are_accepted) + self._filter_accepted(items[middle:], are_accepted)

    def _are_names_accepted(self, names: Sequence[str]) -> bool:
        return self._is_accepted(WriteBatch(layouts={compute_layout_id(tuple(names)): tuple(names)}))

    def _are_records_accepted(self, rows: Sequence[RecordRow]) -> bool:
        layouts = {row["layout"]: self._layouts[row["layout"]] for row in rows}
        return self._is_accepted(WriteBatch(layouts=layouts, records=list(rows)))

    def _is_accepted(self, batch: WriteBatch) -> bool:
        self._probe_count += 1
        if self._probe_count > _MAX_PROBES:
            return False
        try:
            with translate_rejection_errors(), self._database.begin_transaction() as connection:
                batch.write(connection, self._now_us)
                connection.rollback()
        except WriteRejectedError:
            return False
        return True


def _count_stored_values(rows: Sequence[RecordRow]) -> int:
    return sum(count_values(decode_values(row["readings"])) for row in rows)
