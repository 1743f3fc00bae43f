"""Read-only queries on incidents, for the API, the console and `/metrics`."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, case, func, select, tuple_

from oddhost.core.errors import NotFoundError
from oddhost.core.incident import Incident
from oddhost.core.time import to_us
from oddhost.server.store.incidents import IS_NO_DATA, IS_OPEN, SELECT_INCIDENTS, get_incident, row_to_incident
from oddhost.server.store.schema import incidents

VerdictFilter = Literal["labelled", "unlabelled", "real", "dismissed"]

_VERDICT_CONDITIONS: dict[VerdictFilter, ColumnElement[bool]] = {
    "labelled": incidents.c.anomalous.is_not(None),
    "unlabelled": incidents.c.anomalous.is_(None) & ~IS_NO_DATA,  # A `no data` incident cannot be labelled.
    "real": incidents.c.anomalous.is_(True),
    "dismissed": incidents.c.anomalous.is_(False),
}
_SEVERITY_RANK = case({"critical": 2, "warning": 1}, value=incidents.c.severity, else_=0)
_sort_key = tuple_(incidents.c.start_us, incidents.c.id)
_NEWEST_FIRST = (incidents.c.start_us.desc(), incidents.c.id.desc())


class IncidentKey(NamedTuple):
    """The position of an incident in chronological order. The id orders incidents that start together."""

    start_us: int
    id: str

    @classmethod
    def from_incident(cls, incident: Incident) -> "IncidentKey":
        return cls(to_us(incident.start), incident.id)


@dataclass(frozen=True, kw_only=True)
class IncidentFilter:
    """Conditions that an incident must all meet. The default of each field matches every incident.

    Attributes
    ----------
    hosts : collection of str or None
        The incident's host is one of these.
    is_open : bool or None
        The incident is open, or has ended.
    verdict : {"labelled", "unlabelled", "real", "dismissed"} or None
        The incident has any verdict, awaits one, is confirmed, or is dismissed.
    since_us, until_us : int or None
        The incident overlaps this range, which includes both ends.
    before : IncidentKey or None
        The incident precedes this position.
    search : str
        Each word occurs in the host or fault name, ignoring case.
    """

    hosts: Collection[str] | None = None
    is_open: bool | None = None
    verdict: VerdictFilter | None = None
    since_us: int | None = None
    until_us: int | None = None
    before: IncidentKey | None = None
    search: str = ""


def _build_conditions(incident_filter: IncidentFilter) -> Iterator[ColumnElement[bool]]:
    columns = incidents.c
    if incident_filter.hosts is not None:
        yield columns.host.in_(incident_filter.hosts)
    if incident_filter.is_open is not None:
        yield IS_OPEN if incident_filter.is_open else ~IS_OPEN
    if incident_filter.verdict is not None:
        yield _VERDICT_CONDITIONS[incident_filter.verdict]
    if incident_filter.since_us is not None:
        yield IS_OPEN | (columns.end_us >= incident_filter.since_us)
    if incident_filter.until_us is not None:
        yield columns.start_us <= incident_filter.until_us
    if incident_filter.before is not None:
        yield _sort_key < tuple(incident_filter.before)
    for word in incident_filter.search.split():
        yield columns.host.icontains(word, autoescape=True) | columns.fault.icontains(word, autoescape=True)


def require_incident(connection: Connection, incident_id: str) -> Incident:
    """Return the incident with this id. Raise NotFoundError if there is none."""
    if (incident := get_incident(connection, incident_id)) is None:
        raise NotFoundError(f"there is no incident {incident_id!r}")
    return incident


def list_incidents(
    connection: Connection, incident_filter: IncidentFilter, *, limit: int, offset: int = 0
) -> list[Incident]:
    """Return the matching incidents, newest first."""
    query = SELECT_INCIDENTS.where(*_build_conditions(incident_filter)).order_by(*_NEWEST_FIRST)
    return [row_to_incident(row) for row in connection.execute(query.offset(offset).limit(limit))]


def count_incidents(connection: Connection, incident_filter: IncidentFilter) -> int:
    """Return the number of matching incidents."""
    query = select(func.count()).select_from(incidents).where(*_build_conditions(incident_filter))
    return connection.execute(query).scalar_one()


def list_open_incidents_by_severity(connection: Connection, *, limit: int) -> list[Incident]:
    """Return the open incidents, the most severe first and then the newest first."""
    query = SELECT_INCIDENTS.where(IS_OPEN).order_by(_SEVERITY_RANK.desc(), incidents.c.start_us.desc(), incidents.c.id)
    return [row_to_incident(row) for row in connection.execute(query.limit(limit))]


def count_open_incidents_by_host(connection: Connection) -> dict[str, int]:
    """Return the number of open incidents of each host that has any."""
    query = select(incidents.c.host, func.count()).where(IS_OPEN).group_by(incidents.c.host)
    return dict(connection.execute(query).all())


def list_unevaluated_hosts(connection: Connection) -> set[str]:
    """Return the hosts that have an open `not evaluated` incident."""
    return set(connection.scalars(select(incidents.c.host).where(IS_OPEN, IS_NO_DATA, incidents.c.cause.is_not(None))))


def get_adjacent_incident_ids(connection: Connection, key: IncidentKey) -> tuple[str | None, str | None]:
    """Return the ids of the incidents directly before and directly after `key`; None where there is none."""
    first_id = select(incidents.c.id).limit(1)
    older_id = connection.scalar(first_id.where(_sort_key < tuple(key)).order_by(*_NEWEST_FIRST))
    newer_id = connection.scalar(first_id.where(_sort_key > tuple(key)).order_by(incidents.c.start_us, incidents.c.id))
    return older_id, newer_id


def get_incident_start_range(connection: Connection) -> tuple[int, int] | None:
    """Return the earliest and latest start of an incident other than `no data`, or None if there is none."""
    query = select(func.min(incidents.c.start_us), func.max(incidents.c.start_us)).where(~IS_NO_DATA)
    first_us, last_us = connection.execute(query).one()
    return None if first_us is None else (first_us, last_us)


def count_incidents_by_bucket(
    connection: Connection, start_us: int, end_us: int, bucket_us: int
) -> dict[tuple[int, bool | None], int]:
    """Count the incidents other than `no data` that start in [`start_us`, `end_us`).

    The key is the index of the bucket of length `bucket_us` in which they start, and their `anomalous` value.
    """
    bucketed = (
        select(((incidents.c.start_us - start_us) // bucket_us).label("bucket"), incidents.c.anomalous)
        .where(~IS_NO_DATA, incidents.c.start_us.between(start_us, end_us - 1))
        .subquery()
    )
    query = select(bucketed.c.bucket, bucketed.c.anomalous, func.count()).group_by(*bucketed.c)
    return {(index, anomalous): incident_count for index, anomalous, incident_count in connection.execute(query)}
