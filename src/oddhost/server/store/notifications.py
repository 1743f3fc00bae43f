"""The `notifications` table, and the queries that the notification dispatcher makes of other tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, func, select, update

from oddhost.core.incident import Incident
from oddhost.server.store.database import upsert
from oddhost.server.store.incidents import IS_NO_DATA, IS_OPEN, SELECT_INCIDENTS, row_to_incident
from oddhost.server.store.outbox import Message
from oddhost.server.store.schema import events, hosts, incidents, notifications

_MAX_IDS_PER_QUERY = 5_000


class Notification(NamedTuple):
    """The time of a notification's first message, and its latest message."""

    created_us: int
    message: Message


class OpeningEvent(NamedTuple):
    """An unhandled `opened` or `reopened` event, with the current state of its incident."""

    incident_id: str
    host: str
    is_no_data: bool
    created_us: int
    has_ended: bool
    is_dismissed: bool
    is_not_evaluated: bool
    is_reopened: bool


class OpenIncidentRow(NamedTuple):
    """The columns of an open incident that decide whether it escalates."""

    host: str
    severity: str


def list_firing_notifications(connection: Connection) -> dict[str, Notification]:
    """Return the unresolved notifications by id, oldest first."""
    rows = connection.execute(select(notifications).order_by(notifications.c.made_wall_us))
    return {row.id: Notification(row.made_wall_us, row.message) for row in rows}


def save_notifications(connection: Connection, notifications_by_id: Mapping[str, Notification]) -> None:
    """Insert or update the notifications that are firing, and delete those that are resolved."""
    firing_rows, resolved_ids = [], []
    for notification_id, (created_us, message) in notifications_by_id.items():
        if message["status"] == "resolved":
            resolved_ids.append({"notification_id": notification_id})
        else:
            firing_rows.append({"id": notification_id, "made_wall_us": created_us, "message": message})
    upsert(connection, notifications, firing_rows)
    if resolved_ids:
        connection.execute(
            delete(notifications).where(notifications.c.id == bindparam("notification_id")), resolved_ids
        )


def list_opening_events(connection: Connection) -> list[OpeningEvent]:
    """Return the unhandled `opened` and `reopened` events, oldest first."""
    query = (
        select(incidents.c.id, incidents.c.host, IS_NO_DATA, events.c.made_wall_us, ~IS_OPEN)
        .add_columns(incidents.c.anomalous.is_(False), incidents.c.cause.is_not(None), events.c.change == "reopened")
        .join(events, events.c.incident == incidents.c.id)
        .where(~events.c.handled, events.c.change != "closed")
        .order_by(events.c.id)
    )
    return [OpeningEvent(*row) for row in connection.execute(query)]


def list_closed_incident_ids(connection: Connection) -> list[str]:
    """Return the ids of the incidents that have an unhandled `closed` event."""
    return list(connection.scalars(select(events.c.incident).where(~events.c.handled, events.c.change == "closed")))


def mark_events_handled(connection: Connection, incident_ids: Sequence[str], *, is_reopening: bool = False) -> None:
    """Mark the `opened` and `closed` events of incidents as handled or, with `is_reopening`, the `reopened` ones."""
    if incident_ids:
        has_change = events.c.change == "reopened" if is_reopening else events.c.change != "reopened"
        statement = update(events).where(events.c.incident == bindparam("incident_id"), has_change).values(handled=True)
        connection.execute(statement, [{"incident_id": incident_id} for incident_id in incident_ids])


def list_open_incident_rows(connection: Connection) -> dict[str, OpenIncidentRow]:
    """Return the host and severity of every open incident, by id."""
    rows = connection.execute(select(incidents.c.id, incidents.c.host, incidents.c.severity).where(IS_OPEN))
    return {row.id: OpenIncidentRow(row.host, row.severity) for row in rows}


def load_incidents(connection: Connection, incident_ids: Iterable[str]) -> list[Incident]:
    """Return those of the incidents that still exist, sorted by start and host."""
    sorted_ids, loaded = sorted(incident_ids), list[Incident]()
    for offset in range(0, len(sorted_ids), _MAX_IDS_PER_QUERY):
        query = SELECT_INCIDENTS.where(incidents.c.id.in_(sorted_ids[offset : offset + _MAX_IDS_PER_QUERY]))
        loaded += map(row_to_incident, connection.execute(query))
    return sorted(loaded, key=lambda incident: (incident.start, incident.host))


def count_evaluated_hosts(connection: Connection, since_us: int) -> int:
    """Return the number of hosts that have finished their warm-up and have sent a record after `since_us`."""
    query = select(func.count()).where(hosts.c.records_needed == 0, hosts.c.arrived_wall_us > since_us)
    return connection.execute(query).scalar_one()
