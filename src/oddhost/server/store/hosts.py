"""The `hosts` table: the latest status of each host."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Row, func, select

from oddhost.server.store.database import upsert
from oddhost.server.store.schema import hosts


@dataclass(slots=True)
class HostActivity:
    """The columns of a host that show whether it is still reporting."""

    name: str
    last_us: int
    """The event time of the last record."""
    arrived_wall_us: int
    """The wall time at which the last record arrived."""
    interval: float | None
    """The typical number of seconds between records; None until there are two."""
    records_needed: int
    """The number of records until the warm-up ends."""
    evaluated_wall_us: int = field(default=0, kw_only=True)
    """The arrival time of the last record of which at least one value was evaluated; 0 if there is none."""


@dataclass(slots=True)
class HostRow(HostActivity):
    """A row of the `hosts` table."""

    first_us: int
    """The event time of the first record."""
    layout_id: str
    """Identifies the metric names of the last record."""
    score: float | None
    """The anomaly score of the last record, if it has one."""
    score_buckets: bytes
    """The highest score in each half hour of the last day; see `oddhost.server.detection.score_buckets`."""
    error: str | None
    """The exception that prevented the evaluation of the last records, if any."""


def row_to_host(row: Row[Any]) -> HostRow:
    """Convert a result row that has all columns of the `hosts` table."""
    return HostRow(
        name=row.name,
        last_us=row.last_us,
        arrived_wall_us=row.arrived_wall_us,
        interval=row.interval,
        records_needed=row.records_needed,
        first_us=row.first_us,
        layout_id=row.layout,
        score=row.score,
        score_buckets=row.heat,
        error=row.trouble,
        evaluated_wall_us=row.evaluated_wall_us,
    )


def _host_to_row(host: HostRow) -> dict[str, Any]:
    return {
        "name": host.name,
        "last_us": host.last_us,
        "arrived_wall_us": host.arrived_wall_us,
        "interval": host.interval,
        "records_needed": host.records_needed,
        "first_us": host.first_us,
        "layout": host.layout_id,
        "score": host.score,
        "heat": host.score_buckets,
        "trouble": host.error,
        "evaluated_wall_us": host.evaluated_wall_us,
    }


def save_hosts(connection: Connection, rows: Iterable[HostRow]) -> None:
    """Insert or update hosts."""
    upsert(connection, hosts, [_host_to_row(row) for row in rows])


def get_host(connection: Connection, name: str) -> HostRow | None:
    """Return a host, or None if it is unknown."""
    row = connection.execute(select(hosts).where(hosts.c.name == name)).first()
    return row_to_host(row) if row else None


def list_hosts(connection: Connection) -> list[HostRow]:
    """Return all hosts, in no particular order."""
    return [row_to_host(row) for row in connection.execute(select(hosts))]


def list_host_activity(connection: Connection) -> list[HostActivity]:
    """Return the activity of all hosts, without reading their larger columns."""
    query = select(*hosts.c["name", "last_us", "arrived_wall_us", "interval", "records_needed", "evaluated_wall_us"])
    return [HostActivity(*row[:-1], evaluated_wall_us=row[-1]) for row in connection.execute(query)]


def list_host_names(connection: Connection) -> list[str]:
    """Return the names of all hosts, in no particular order."""
    return list(connection.scalars(select(hosts.c.name)))


def get_last_record_times(connection: Connection) -> dict[str, int]:
    """Return the event time of each host's last record, in microseconds."""
    return dict(connection.execute(select(hosts.c.name, hosts.c.last_us)).all())


def compute_host_names_checksum(connection: Connection) -> tuple[int, ...]:
    """Return a value that changes when the set of host names does. PostgreSQL only."""
    return tuple(connection.execute(select(func.count(), func.sum(func.hashtext(hosts.c.name)))).one())
