"""The rows that the worker has yet to write."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from oddhost.server.ingest.merging import count_values
from oddhost.server.store.checkpoints import Checkpoint, save_checkpoints
from oddhost.server.store.database import Connection
from oddhost.server.store.events import insert_incident_events
from oddhost.server.store.hosts import HostRow, save_hosts
from oddhost.server.store.incidents import IncidentRow, save_incidents
from oddhost.server.store.records import RecordRow, decode_values, mark_late_layouts, save_records
from oddhost.server.store.retention import delete_superseded_incidents


class Rebuild(NamedTuple):
    """The time from which a host's records were evaluated again, and the ids of the incidents that were found."""

    start_us: int
    incident_ids: set[str]


@dataclass
class WriteBatch:
    """The rows of one transaction. Writing a batch is idempotent, so it can be retried."""

    layouts: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The metric names of `records`, by layout id."""
    records: list[RecordRow] = field(default_factory=list)
    hosts: dict[str, HostRow] = field(default_factory=dict)
    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)
    """By host."""
    incidents: dict[str, IncidentRow] = field(default_factory=dict)
    """By id."""
    live: set[str] = field(default_factory=set)
    """The ids of the incidents that are happening now, and may therefore cause a notification."""
    late_layout_ids: set[str] = field(default_factory=set)
    """The layouts of the records that are not after their host's previous last record."""
    rebuilds: dict[str, Rebuild] = field(default_factory=dict)
    """By host."""

    def __bool__(self) -> bool:
        return bool(self.records or self.hosts or self.checkpoints or self.incidents)

    def count_values(self) -> int:
        """Return the number of metric values in `records`."""
        return sum(count_values(decode_values(row["readings"])) for row in self.records)

    def split_by_host(self) -> dict[str, "WriteBatch"]:
        batches: dict[str, WriteBatch] = defaultdict(lambda: WriteBatch(live=self.live))
        for record in self.records:
            batches[record["host"]].records.append(record)
            batches[record["host"]].layouts[record["layout"]] = self.layouts[record["layout"]]
            if record["layout"] in self.late_layout_ids:
                batches[record["host"]].late_layout_ids.add(record["layout"])
        for name, rebuild in self.rebuilds.items():
            batches[name].rebuilds[name] = rebuild
        for name, host in self.hosts.items():
            batches[name].hosts[name] = host
        for name, checkpoint in self.checkpoints.items():
            batches[name].checkpoints[name] = checkpoint
        for incident_id, incident in self.incidents.items():
            batches[incident["host"]].incidents[incident_id] = incident
        return batches

    def write(self, connection: Connection, now_us: int) -> None:
        """Write all rows, and the events of the incidents, in the caller's transaction."""
        save_records(connection, self.records, self.layouts)
        mark_late_layouts(connection, self.late_layout_ids, now_us)
        save_hosts(connection, self.hosts.values())
        save_checkpoints(connection, self.checkpoints.values())
        save_incidents(connection, self.incidents.values())
        insert_incident_events(connection, self.incidents.values(), self.live, now_us)
        for host, rebuild in self.rebuilds.items():
            delete_superseded_incidents(connection, host, rebuild.start_us, rebuild.incident_ids)
