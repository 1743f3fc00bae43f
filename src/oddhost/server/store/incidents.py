"""The `incidents` table, and the mapping between its rows and incidents."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypedDict, cast

from sqlalchemy import Connection, Row, delete, select, update

from oddhost.core.errors import OddhostError
from oddhost.core.incident import Ending, Incident, MetricAttribution, Severity
from oddhost.core.time import from_us, to_us
from oddhost.engine.incidents.record import IncidentRecord
from oddhost.engine.serialization import dump_incident, load_incident
from oddhost.server.store.database import upsert
from oddhost.server.store.schema import incidents

IS_NO_DATA = incidents.c.episode.is_(None)
"""Selects the `no data` and `not evaluated` incidents. No detector raised them, so they have no record."""
IS_FORECAST = incidents.c.exhaustion_us.is_not(None)
IS_OPEN = incidents.c.end_us.is_(None)
SELECT_INCIDENTS = select(*(column for column in incidents.c if column is not incidents.c.episode))
"""The query whose rows `row_to_incident` converts. It omits the large incident record."""

_SELECT_RECORDS = select(incidents.c.id, incidents.c.host, incidents.c.episode).where(~IS_NO_DATA)
_ROWS_PER_FETCH = 200

logger = logging.getLogger(__name__)


class IncidentRow(TypedDict):
    """A row of the `incidents` table, by column name. `episode` is the serialized incident record."""

    id: str
    host: str
    start_us: int
    end_us: int | None
    severity: Severity
    fault: str | None
    score: float
    ending: Ending | None
    anomalous: bool | None
    metrics: list[dict[str, Any]]
    backfilled: bool
    episode: bytes | None
    cause: str | None
    exhaustion_us: int | None
    seconds_left: float | None


def incident_to_row(incident: Incident, record: IncidentRecord | None, backfilled: bool) -> IncidentRow:
    """Build a row. `record` is None for a `no data` incident."""
    return {
        "id": incident.id,
        "host": incident.host,
        "start_us": to_us(incident.start),
        "end_us": None if incident.end is None else to_us(incident.end),
        "severity": incident.severity,
        "fault": incident.fault,
        "score": incident.score,
        "ending": incident.ending,
        "anomalous": incident.anomalous,
        "metrics": [_attribution_to_json(attribution) for attribution in incident.metrics],
        "backfilled": backfilled,
        "episode": None if record is None else dump_incident(record),
        "cause": incident.cause,
        "exhaustion_us": None if incident.exhaustion_time is None else to_us(incident.exhaustion_time),
        "seconds_left": incident.seconds_left,
    }


def row_to_incident(row: Row[Any]) -> Incident:
    """Convert a result row of `SELECT_INCIDENTS`."""
    return Incident(
        id=row.id,
        host=row.host,
        start=from_us(row.start_us),
        end=None if row.end_us is None else from_us(row.end_us),
        severity=row.severity,
        fault=row.fault,
        metrics=_decode_attributions(row.id, row.metrics, row.exhaustion_us is not None),
        score=row.score,
        ending=row.ending,
        anomalous=row.anomalous,
        cause=row.cause,
        exhaustion_time=None if row.exhaustion_us is None else from_us(row.exhaustion_us),
        seconds_left=row.seconds_left,
    )


def _attribution_to_json(attribution: MetricAttribution) -> dict[str, Any]:
    return {
        "name": attribution.name,
        "actual": attribution.actual,
        "expected": attribution.expected,
        "rate": attribution.rate,
        "gradual": attribution.gradual,
        **({"stuck": True} if attribution.stuck else {}),
    }


def _decode_attributions(incident_id: str, stored: Any, is_forecast: bool) -> tuple[MetricAttribution, ...]:
    """Convert the `metrics` column. A damaged one gives no metrics, so that it cannot fail a list of incidents."""
    try:
        return tuple(_json_to_attribution(item, is_forecast) for item in stored)
    except (KeyError, TypeError, ValueError):
        _log_damage_once(f"the stored incident {incident_id} is damaged: its list of metrics is invalid")
        return ()


def _json_to_attribution(stored: Mapping[str, Any], is_forecast: bool) -> MetricAttribution:
    return MetricAttribution(
        name=str(stored["name"]),
        actual=float(stored["actual"]),
        expected=float(stored["expected"]),
        rate=stored.get("rate", False),
        gradual=stored.get("gradual", False),
        is_expected_capacity=is_forecast,
        stuck=stored.get("stuck", False),
    )


def decode_record(incident_id: str, data: bytes) -> IncidentRecord:
    """Deserialize the `episode` column, or raise OddhostError that names the damaged incident."""
    return load_incident(data, f"the stored incident {incident_id}")


def try_decode_record(incident_id: str, data: bytes) -> IncidentRecord | None:
    """Deserialize the `episode` column. Return None if it is damaged, so that it cannot affect other incidents."""
    try:
        return decode_record(incident_id, data)
    except OddhostError as error:
        _log_damage_once(str(error))
        return None


@lru_cache(1_000)
def _log_damage_once(message: str) -> None:
    logger.error("Skipping damaged data: %s", message)


def save_incidents(connection: Connection, rows: Iterable[IncidentRow]) -> None:
    """Insert or update incidents. An incident keeps the `backfilled` flag with which it was first stored."""
    upsert(connection, incidents, list(rows), keep=["backfilled"])


def delete_incidents(connection: Connection, incident_ids: Collection[str]) -> None:
    """Delete incidents. Retention deletes their events."""
    if incident_ids:
        connection.execute(delete(incidents).where(incidents.c.id.in_(incident_ids)))


def get_incident(connection: Connection, incident_id: str) -> Incident | None:
    """Return an incident, or None if it is unknown."""
    row = connection.execute(SELECT_INCIDENTS.where(incidents.c.id == incident_id)).first()
    return row_to_incident(row) if row else None


def get_incident_host(connection: Connection, incident_id: str) -> str | None:
    """Return an incident's host, or None if the incident is unknown."""
    host: str | None = connection.scalar(select(incidents.c.host).where(incidents.c.id == incident_id))
    return host


def get_incident_record(connection: Connection, incident_id: str) -> IncidentRecord | None:
    """Return an incident's traces and deviation sample, or None if it has no record or that is damaged."""
    data = connection.scalar(select(incidents.c.episode).where(incidents.c.id == incident_id))
    return None if data is None else try_decode_record(incident_id, data)


def has_record(connection: Connection, incident_id: str) -> bool:
    """Return whether a detector raised the incident, so that it has a record, though that may be damaged."""
    return connection.scalar(select(incidents.c.id).where(incidents.c.id == incident_id, ~IS_NO_DATA)) is not None


def list_open_no_data_incidents(connection: Connection) -> list[Incident]:
    """Return the `no data` incidents that have not ended."""
    return [row_to_incident(row) for row in connection.execute(SELECT_INCIDENTS.where(IS_OPEN, IS_NO_DATA))]


def list_open_anomaly_rows(connection: Connection) -> list[IncidentRow]:
    """Return the rows of the open incidents that a detector raised."""
    rows = connection.execute(select(incidents).where(IS_OPEN, ~IS_NO_DATA))
    return [cast(IncidentRow, row._asdict()) for row in rows]


def list_ended_records(connection: Connection, host: str, start_us: int, end_us: int) -> list[IncidentRecord]:
    """Return the intact records of a host's ended incidents that overlap a time range, oldest first."""
    overlaps = (incidents.c.host == host, incidents.c.start_us <= end_us, incidents.c.end_us >= start_us)
    query = _SELECT_RECORDS.where(*overlaps).order_by(incidents.c.start_us)
    return [record for row in connection.execute(query).all() if (record := try_decode_record(row.id, row.episode))]


def list_time_ranges(connection: Connection, host: str, since_us: int) -> list[tuple[int, int]]:
    """Return the start and the end of each of a host's incidents that ended at or after `since_us`."""
    query = select(incidents.c.start_us, incidents.c.end_us)
    query = query.where(incidents.c.host == host, incidents.c.end_us >= since_us)
    return [(start_us, end_us) for start_us, end_us in connection.execute(query)]


def iter_records(connection: Connection) -> Iterator[tuple[str, IncidentRecord]]:
    """Yield the host and the record of every incident that has an intact record, in the order of their ids."""
    query = _SELECT_RECORDS.order_by(incidents.c.id).execution_options(yield_per=_ROWS_PER_FETCH)
    for row in connection.execute(query):
        if record := try_decode_record(row.id, row.episode):
            yield row.host, record


def set_fault_name(connection: Connection, incident_id: str, fault: str | None) -> None:
    """Replace an incident's fault name."""
    connection.execute(update(incidents).where(incidents.c.id == incident_id).values(fault=fault))


def reset_fault_names(connection: Connection, faults: Collection[str]) -> None:
    """Name the incidents that have one of these fault names after their subsystem again."""
    if faults:
        query = _SELECT_RECORDS.where(incidents.c.fault.in_(faults)).order_by(incidents.c.id)
        for row in connection.execute(query).all():
            record = try_decode_record(row.id, row.episode)
            set_fault_name(connection, row.id, record.subsystem if record else None)
