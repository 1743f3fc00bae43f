"""Read-only queries on hosts, for the API, the console and `/metrics`."""

from enum import IntEnum
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, case, func, select

from oddhost.server.store.hosts import HostRow, row_to_host
from oddhost.server.store.incidents import IS_OPEN
from oddhost.server.store.schema import hosts, incidents


class HostPriority(IntEnum):
    """The rank of a host by its most severe incident in a time range."""

    NO_INCIDENT = 0
    """It has no incident in the range, or only dismissed ones that have ended."""
    ENDED_INCIDENT = 1
    OPEN_WARNING = 2
    OPEN_CRITICAL = 3


class FleetSummary(NamedTuple):
    """Aggregates over all hosts. `max_interval` is the longest sampling interval in seconds, or 0 if none is known."""

    host_count: int
    warming_up_count: int
    first_us: int
    last_us: int
    max_interval: float


class HostScore(NamedTuple):
    """The score of a host's last record, and the number of records that it needs to finish its warm-up."""

    name: str
    score: float | None
    records_needed: int


def get_fleet_summary(connection: Connection) -> FleetSummary | None:
    """Return the aggregates over all hosts, or None if there is no host."""
    query = select(
        func.count(),
        func.count().filter(hosts.c.records_needed > 0),
        func.min(hosts.c.first_us),
        func.max(hosts.c.last_us),
        func.coalesce(func.max(hosts.c.interval), 0.0),
    )
    summary = FleetSummary(*connection.execute(query).one())
    return summary if summary.host_count else None


def get_newest_record_time(connection: Connection) -> int | None:
    """Return the event time of the newest record of any host, or None if there is no host."""
    last_us: int | None = connection.scalar(select(func.max(hosts.c.last_us)))
    return last_us


def list_hosts_by_name(connection: Connection, *, after_name: str | None, limit: int) -> list[HostRow]:
    """Return the hosts whose names follow `after_name`, ordered by name."""
    query = select(hosts).where(hosts.c.name > (after_name or "")).order_by(hosts.c.name).limit(limit)
    return [row_to_host(row) for row in connection.execute(query)]


def list_host_scores(connection: Connection) -> list[HostScore]:
    """Return the score of every host, in no particular order."""
    query = select(hosts.c.name, hosts.c.score, hosts.c.records_needed)
    return [HostScore(*row) for row in connection.execute(query).all()]


def count_hosts(connection: Connection, search: str) -> int:
    """Return the number of hosts whose names contain each word of `search`, ignoring case."""
    query = select(func.count()).select_from(hosts).where(*_build_search_conditions(search))
    return connection.execute(query).scalar_one()


def list_hosts_by_priority(
    connection: Connection, search: str, since_us: int, *, limit: int, offset: int
) -> list[tuple[HostRow, HostPriority]]:
    """Return the hosts that match `search`, each with its priority by the incidents since `since_us`.

    The order is by descending priority and then by name, so that it does not change with each new score.
    """
    incident_priority = case(
        (IS_OPEN & (incidents.c.severity == "critical"), HostPriority.OPEN_CRITICAL.value),
        (IS_OPEN, HostPriority.OPEN_WARNING.value),
        (incidents.c.anomalous.is_(False), HostPriority.NO_INCIDENT.value),
        else_=HostPriority.ENDED_INCIDENT.value,
    )
    priorities = (
        select(incidents.c.host, func.max(incident_priority).label("priority"))
        .where(IS_OPEN | (incidents.c.end_us >= since_us))
        .group_by(incidents.c.host)
        .subquery()
    )
    priority = func.coalesce(priorities.c.priority, HostPriority.NO_INCIDENT.value).label("priority")
    query = (
        select(hosts, priority)
        .outerjoin(priorities, priorities.c.host == hosts.c.name)
        .where(*_build_search_conditions(search))
        .order_by(priority.desc(), hosts.c.name)
        .offset(offset)
        .limit(limit)
    )
    return [(row_to_host(row), HostPriority(row.priority)) for row in connection.execute(query)]


def _build_search_conditions(search: str) -> list[ColumnElement[bool]]:
    return [hosts.c.name.icontains(word, autoescape=True) for word in search.split()]
