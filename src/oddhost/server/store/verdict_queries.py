"""Read-only queries on verdicts, for the API and the console."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, func, select

from oddhost.core.incident import Incident, Verdict
from oddhost.core.time import from_us, to_us
from oddhost.server.store.incidents import IS_FORECAST
from oddhost.server.store.schema import incidents, verdicts
from oddhost.server.store.verdicts import IS_ACTIVE, SELECT_VERDICTS


@dataclass(frozen=True)
class StoredVerdict:
    """A row of the verdict log, without its training data. `number` increases in the order of creation."""

    number: int
    id: str
    host: str
    start_us: int
    end_us: int
    anomalous: bool
    fault: str | None
    author: str | None
    note: str | None
    given_wall_us: int
    withdrawn_wall_us: int | None

    def to_verdict(self) -> Verdict:
        """Convert the row to the public type."""
        start, end = from_us(self.start_us), from_us(self.end_us)
        return Verdict(self.id, self.host, start, end, self.anomalous, self.fault, self.author)


class VerdictCounts(NamedTuple):
    """The numbers of active verdicts by label, and the number of hosts that have any."""

    real_count: int
    normal_count: int
    host_count: int


class FaultStatistics(NamedTuple):
    """The use of a fault name.

    Attributes
    ----------
    name : str
        The fault name.
    example_count : int
        The number of active verdicts that give this name.
    incident_count : int
        The number of incidents with this name that started after its earliest example ended.
    classified_count : int
        The number of those incidents that have no verdict, so that the classifier named them.
    """

    name: str
    example_count: int
    incident_count: int
    classified_count: int


def list_active_verdicts(
    connection: Connection,
    *,
    host: str | None = None,
    range_us: tuple[int, int] | None = None,
    before_number: int | None = None,
    limit: int,
) -> list[StoredVerdict]:
    """Return the verdicts that are not withdrawn, newest first.

    `range_us` selects those that overlap a range, which includes both ends. `before_number` is a pagination cursor.
    """
    query = SELECT_VERDICTS.where(IS_ACTIVE).limit(limit)
    if host is not None:
        query = query.where(verdicts.c.host == host)
    if range_us is not None:
        start_us, end_us = range_us
        query = query.where(verdicts.c.start_us <= end_us, verdicts.c.end_us >= start_us)
    if before_number is not None:
        query = query.where(verdicts.c.number < before_number)
    return _fetch_verdicts(connection, query)


def get_incident_verdict(connection: Connection, incident: Incident, end_us: int) -> StoredVerdict | None:
    """Return the latest active verdict on an incident. One that starts with a forecast is about that forecast alone."""
    start_us = to_us(incident.start)
    query = SELECT_VERDICTS.where(IS_ACTIVE, verdicts.c.host == incident.host).limit(1)
    if incident.kind == "forecast":
        query = query.where(verdicts.c.start_us == start_us)
    else:
        forecast_starts = select(incidents.c.start_us).where(
            incidents.c.host == incident.host, IS_FORECAST, incidents.c.start_us != start_us
        )
        overlaps = (verdicts.c.start_us <= end_us, verdicts.c.end_us >= start_us)
        query = query.where(*overlaps, verdicts.c.start_us.not_in(forecast_starts))
    return next(iter(_fetch_verdicts(connection, query)), None)


def list_all_verdicts(connection: Connection, *, limit: int, offset: int) -> list[StoredVerdict]:
    """Return the verdicts, including withdrawn ones, newest first."""
    return _fetch_verdicts(connection, SELECT_VERDICTS.offset(offset).limit(limit))


def count_all_verdicts(connection: Connection) -> int:
    """Return the number of verdicts, including withdrawn ones."""
    return connection.execute(select(func.count()).select_from(verdicts)).scalar_one()


def count_active_verdicts(connection: Connection) -> VerdictCounts:
    """Count the verdicts that are not withdrawn."""
    query = select(
        func.count().filter(verdicts.c.anomalous),
        func.count().filter(~verdicts.c.anomalous),
        func.count(verdicts.c.host.distinct()),
    )
    return VerdictCounts(*connection.execute(query.where(IS_ACTIVE)).one())


def list_recent_fault_names(connection: Connection, *, limit: int = 200) -> list[str]:
    """Return the fault names of active verdicts, the most recently used first."""
    query = select(verdicts.c.fault).where(IS_ACTIVE, verdicts.c.fault.is_not(None)).group_by(verdicts.c.fault)
    return list(connection.scalars(query.order_by(func.max(verdicts.c.number).desc()).limit(limit)))


def list_fault_statistics(connection: Connection, *, limit: int) -> list[FaultStatistics]:
    """Return statistics for the fault names of active verdicts, those with the most examples first."""
    return [FaultStatistics(*row) for row in connection.execute(_build_fault_statistics_query(limit))]


@cache  # the learning page would otherwise rebuild it for each request
def _build_fault_statistics_query(limit: int) -> Select[Any, Any, int, int]:
    faults = (
        select(verdicts.c.fault, func.count().label("example_count"), func.min(verdicts.c.end_us).label("since_us"))
        .where(IS_ACTIVE, verdicts.c.fault.is_not(None))
        .group_by(verdicts.c.fault)
        .subquery()
    )
    return (
        select(
            faults.c.fault,
            faults.c.example_count,
            func.count(incidents.c.id),
            func.count(incidents.c.id).filter(incidents.c.anomalous.is_(None)),
        )
        .select_from(faults)
        .outerjoin(incidents, (incidents.c.fault == faults.c.fault) & (incidents.c.start_us > faults.c.since_us))
        .group_by(faults.c.fault, faults.c.example_count)
        .order_by(faults.c.example_count.desc(), faults.c.fault)
        .limit(limit)
    )


def _fetch_verdicts(connection: Connection, query: Select[Any]) -> list[StoredVerdict]:
    return [StoredVerdict(**row._asdict()) for row in connection.execute(query)]
