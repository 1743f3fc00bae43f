"""The list of incidents, and the page of one incident."""

from dataclasses import replace
from typing import Literal

from fastapi import Request, Response

from oddhost.core.time import MICROSECONDS_PER_SECOND, to_us
from oddhost.report.html_report import build_incident_card
from oddhost.server.auth import OperatorPrincipal
from oddhost.server.console.rendering import (
    PageNumber,
    Pagination,
    SearchQuery,
    build_host_url,
    create_page_router,
    render_page,
)
from oddhost.server.console.similar_incidents import find_similar_incidents
from oddhost.server.context import ServerDependency
from oddhost.server.store.incident_queries import (
    IncidentFilter,
    IncidentKey,
    count_incidents,
    get_adjacent_incident_ids,
    list_incidents,
    require_incident,
)
from oddhost.server.store.incidents import get_incident_record, has_record
from oddhost.server.store.outbox import list_dropped_notifications
from oddhost.server.store.plans import list_plans
from oddhost.server.store.silences import list_silences
from oddhost.server.store.verdict_queries import get_incident_verdict, list_recent_fault_names

_INCIDENTS_PER_PAGE = 50
_MIN_CHART_MARGIN_US = 600 * MICROSECONDS_PER_SECOND

_FilterName = Literal["all", "open", "unjudged", "real", "dismissed"]
_FILTERS: dict[_FilterName, IncidentFilter] = {
    "all": IncidentFilter(),
    "open": IncidentFilter(is_open=True),
    "unjudged": IncidentFilter(verdict="unlabelled"),
    "real": IncidentFilter(verdict="real"),
    "dismissed": IncidentFilter(verdict="dismissed"),
}
"""The filters by the value of the URL parameter `show`, on which bookmarks depend."""

router = create_page_router()


@router.get("/incidents")
def show_incidents(
    request: Request,
    server: ServerDependency,
    principal: OperatorPrincipal,
    show: _FilterName = "all",
    search: SearchQuery = "",
    page: PageNumber = 1,
) -> Response:
    """Show the incidents that match a filter and a search, newest first."""
    incident_filter = replace(_FILTERS[show], search=search)
    with server.database.open_connection() as connection:
        pagination = Pagination(page, _INCIDENTS_PER_PAGE, count_incidents(connection, incident_filter))
        incidents = list_incidents(connection, incident_filter, limit=pagination.page_size, offset=pagination.offset)
    return render_page(
        request, "incidents.html", principal, incidents=incidents, pagination=pagination, selected_filter=show
    )


@router.get("/incidents/{incident_id}")
def show_incident(
    request: Request, server: ServerDependency, principal: OperatorPrincipal, incident_id: str
) -> Response:
    """Show an incident. One that has no record, or a damaged one, has no charts and no verdict form."""
    now_us = server.service.clock()
    with server.database.open_connection() as connection:
        incident = require_incident(connection, incident_id)
        record = get_incident_record(connection, incident_id)
        is_damaged = record is None and has_record(connection, incident_id)
        start_us = to_us(incident.start)
        end_us = record.end_us if record else to_us(incident.end or incident.start)
        verdict = get_incident_verdict(connection, incident, end_us)
        similar_incidents = (
            find_similar_incidents(connection, incident, record) if record and incident.kind == "anomaly" else []
        )
        older_id, newer_id = get_adjacent_incident_ids(connection, IncidentKey.from_incident(incident))
        fault_names = list_recent_fault_names(connection)
        silences = list_silences(connection, now_us)
        plans = list_plans(connection, incident_id=incident_id, limit=1)
        dropped_notifications = list_dropped_notifications(connection, incident_id)
    lead_in_us = start_us - int(record.times_us[0]) if record else 0
    return render_page(
        request,
        "incident.html",
        principal,
        incident=incident,
        is_damaged=is_damaged,
        card=build_incident_card(incident, record.get_traces(), server.knowledge, server.timezone) if record else None,
        verdict=verdict if incident.anomalous is not None else None,
        similar_incidents=similar_incidents,
        older_id=older_id,
        newer_id=newer_id,
        host_url=_build_context_url(incident.host, start_us, end_us, lead_in_us),
        fault_names=fault_names,
        silences=[silence for silence in silences if silence.covers(incident.host, now_us)],
        plans=plans,
        dropped_notifications=dropped_notifications,
    )


def _build_context_url(host: str, start_us: int, end_us: int, lead_in_us: int) -> str:
    """Return the URL of the host page for an incident's range, with a margin on both sides."""
    margin_us = max(end_us - start_us, 3 * lead_in_us, _MIN_CHART_MARGIN_US)
    start, end = (start_us - margin_us) // MICROSECONDS_PER_SECOND, (end_us + margin_us) // MICROSECONDS_PER_SECOND
    return build_host_url(host, start=start, end=end)
