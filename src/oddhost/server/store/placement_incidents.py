"""The placement controller's queries of incidents and verdicts."""

from collections.abc import Collection

from sqlalchemy import Connection, exists, func, select

from oddhost.core.incident import Incident, Verdict
from oddhost.core.time import from_us
from oddhost.server.store.incidents import (
    IS_FORECAST,
    IS_NO_DATA,
    IS_OPEN,
    SELECT_INCIDENTS,
    row_to_incident,
    try_decode_record,
)
from oddhost.server.store.schema import events, incidents, plans, verdicts
from oddhost.server.store.verdicts import IS_ACTIVE


def list_recent_incidents(connection: Connection, since_us: int) -> list[Incident]:
    """Return the incidents that are open or ended after `since_us`."""
    query = SELECT_INCIDENTS.where(IS_OPEN | (incidents.c.end_us > since_us))
    return [row_to_incident(row) for row in connection.execute(query)]


def list_confirmed_faults(connection: Connection, since_us: int) -> list[Verdict]:
    """Return the active `anomalous` verdicts whose range ends after `since_us`."""
    columns = verdicts.c
    query = select(columns.id, columns.host, columns.start_us, columns.end_us, columns.fault, columns.author)
    return [
        Verdict(row.id, row.host, from_us(row.start_us), from_us(row.end_us), True, row.fault, row.author)
        for row in connection.execute(query.where(columns.anomalous, IS_ACTIVE, columns.end_us > since_us))
    ]


def get_last_verdict_wall_us(connection: Connection, host: str, author: str) -> int:
    """Return the wall-clock time of the last verdict of `author` on `host`, or 0 if there is none."""
    query = select(func.max(verdicts.c.given_wall_us)).where(verdicts.c.host == host, verdicts.c.author == author)
    return connection.scalar(query) or 0


def list_unplanned_incident_ids(connection: Connection, hosts: Collection[str], min_duration_us: int) -> list[str]:
    """Return the open detector incidents on `hosts` that need a plan, oldest first.

    An incident needs a plan if it is not backfilled, has lasted `min_duration_us`, and has only expired plans. It
    stays open for a while after its fault ends, so its duration is measured up to its last anomalous record.
    """
    query = select(incidents.c.id, incidents.c.episode).where(
        IS_OPEN,
        incidents.c.host.in_(hosts),
        ~IS_NO_DATA,
        ~IS_FORECAST,
        exists().where(events.c.incident == incidents.c.id),  # A backfilled incident has no event.
        ~exists().where(plans.c.incident == incidents.c.id, plans.c.status != "expired"),
    )
    records = {
        incident_id: try_decode_record(incident_id, data)
        for incident_id, data in connection.execute(query.order_by(incidents.c.start_us))
    }
    return [
        incident_id
        for incident_id, record in records.items()
        if record and record.end_us - record.start_us >= min_duration_us
    ]


def list_unlabelled_incidents(
    connection: Connection, hosts: Collection[str], min_start_us: int, opened_span_us: tuple[int, int]
) -> list[Incident]:
    """Return the unsent incidents on `hosts` that have neither a verdict nor a plan.

    They must start at or after the event time `min_start_us`, and have opened in the wall-clock `opened_span_us`.
    """
    query = SELECT_INCIDENTS.join(events, events.c.incident == incidents.c.id).where(
        incidents.c.host.in_(hosts),
        incidents.c.start_us >= min_start_us,
        incidents.c.anomalous.is_(None),
        ~IS_FORECAST,
        events.c.change == "opened",
        ~events.c.handled,
        events.c.made_wall_us.between(*opened_span_us),
        ~exists().where(plans.c.incident == incidents.c.id),
        # This includes withdrawn verdicts, which must not be given again.
        ~exists().where(verdicts.c.host == incidents.c.host, verdicts.c.start_us == incidents.c.start_us),
    )
    return [row_to_incident(row) for row in connection.execute(query)]
