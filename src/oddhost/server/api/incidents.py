"""The routes that read incidents."""

from typing import Annotated

from fastapi import APIRouter, Query

from oddhost.core.incident import Incident
from oddhost.core.text import format_iso_time
from oddhost.core.time import from_us, to_us
from oddhost.report import schemas
from oddhost.report.serialization import serialize_incident
from oddhost.server.api import responses
from oddhost.server.api.parameters import API_PREFIX, DEFAULT_PAGE_SIZE, Name, PageSize, Timestamp, split_page
from oddhost.server.auth import OperatorPrincipal
from oddhost.server.context import ServerDependency
from oddhost.server.store import incident_queries
from oddhost.server.store.incident_queries import IncidentFilter, IncidentKey
from oddhost.server.store.outbox import DroppedNotification, list_dropped_notifications

router = APIRouter(prefix=API_PREFIX, tags=["incidents"])


@router.get("/incidents")
def list_incidents(
    _: OperatorPrincipal,
    server: ServerDependency,
    host: Name | None = None,
    is_open: Annotated[bool | None, Query(alias="open")] = None,
    since: Timestamp | None = None,
    until: Timestamp | None = None,
    cursor: Annotated[str | None, Query(pattern=r"^-?[0-9]{1,18}_[^\x00]+$")] = None,
    limit: PageSize = DEFAULT_PAGE_SIZE,
) -> responses.Incidents:
    """List the incidents, newest first. `since` and `until` select those that overlap the range."""
    incident_filter = IncidentFilter(
        hosts=[host] if host else None,
        is_open=is_open,
        since_us=to_us(since) if since else None,
        until_us=to_us(until) if until else None,
        before=_parse_cursor(cursor) if cursor else None,
    )
    with server.database.open_connection() as connection:
        incidents = incident_queries.list_incidents(connection, incident_filter, limit=limit + 1)
    page, next_cursor = split_page(incidents, limit, _format_cursor)
    return responses.Incidents(
        incidents=[serialize_incident(incident, server.knowledge) for incident in page], next=next_cursor
    )


@router.get("/incidents/{incident_id}")
def get_incident(_: OperatorPrincipal, server: ServerDependency, incident_id: Name) -> schemas.Incident:
    """Get one incident."""
    with server.database.open_connection() as connection:
        incident = incident_queries.require_incident(connection, incident_id)
        dropped_notifications = list_dropped_notifications(connection, incident_id)
    fields = serialize_incident(incident, server.knowledge)
    if dropped_notifications:
        fields["dropped_notifications"] = list(map(_serialize_dropped_notification, dropped_notifications))
    return fields


def _serialize_dropped_notification(dropped: DroppedNotification) -> schemas.DroppedNotification:
    time = format_iso_time(from_us(dropped.dropped_wall_us))
    return {"receiver": dropped.receiver, "status": dropped.status, "reason": dropped.reason, "time": time}


def _format_cursor(incident: Incident) -> str:
    return f"{to_us(incident.start)}_{incident.id}"


def _parse_cursor(cursor: str) -> IncidentKey:
    start_us, incident_id = cursor.split("_", 1)
    return IncidentKey(int(start_us), incident_id)
