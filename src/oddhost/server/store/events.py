"""Insert into the `events` table, from which the notifier learns that an incident has opened or closed."""

from collections.abc import Container, Iterable

from sqlalchemy import Connection, delete, select

from oddhost.server.store.database import insert_missing
from oddhost.server.store.incidents import IncidentRow
from oddhost.server.store.schema import events, incidents


def insert_incident_events(
    connection: Connection, rows: Iterable[IncidentRow], live_ids: Container[str], now_us: int
) -> None:
    """Add the events that are due for incidents that have just been saved. Repeating the call adds nothing.

    An incident gets an `opened` event once its id is in `live_ids`, but one that a backfill found only while it is
    open and critical. Only an incident with an `opened` event gets a `closed` event. If it is open and live after
    that, a `reopened` event replaces the `closed` one.
    """
    changes = []
    for row in rows:
        incident_id = row["id"]
        stored_changes = set(connection.scalars(select(events.c.change).where(events.c.incident == incident_id)))
        has_opened = bool(stored_changes)
        if (
            not has_opened
            and incident_id in live_ids
            and (_is_urgent(row) or not _is_backfilled(connection, incident_id))
        ):
            changes.append((incident_id, "opened"))
            has_opened = True
        if has_opened and row["end_us"] is not None:
            changes.append((incident_id, "closed"))
        elif "closed" in stored_changes and incident_id in live_ids:
            connection.execute(delete(events).where(events.c.incident == incident_id, events.c.change != "opened"))
            changes.append((incident_id, "reopened"))
    values = [
        {"incident": incident_id, "change": change, "made_wall_us": now_us, "handled": False}
        for incident_id, change in changes
    ]
    insert_missing(connection, events, values)


def _is_urgent(row: IncidentRow) -> bool:
    return row["end_us"] is None and row["severity"] == "critical"


def _is_backfilled(connection: Connection, incident_id: str) -> bool:
    return bool(connection.scalar(select(incidents.c.backfilled).where(incidents.c.id == incident_id)))
