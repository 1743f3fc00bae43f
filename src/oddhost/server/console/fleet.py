"""The fleet page: open incidents, recently ended ones, and a heat map of each host's last day."""

from fastapi import Request, Response

from oddhost.report.axes import compute_time_ticks
from oddhost.server.auth import OperatorPrincipal
from oddhost.server.console.drops import summarize_drops
from oddhost.server.console.heat_map import HeatMapWindow, load_heat_strips
from oddhost.server.console.rendering import (
    HOSTS_PER_PAGE,
    PageNumber,
    Pagination,
    SearchQuery,
    create_page_router,
    render_page,
)
from oddhost.server.context import ServerDependency
from oddhost.server.store.drops import list_host_drops, list_unknown_host_drops
from oddhost.server.store.host_queries import count_hosts, get_fleet_summary, list_hosts_by_priority
from oddhost.server.store.incident_queries import (
    IncidentFilter,
    count_incidents,
    list_incidents,
    list_open_incidents_by_severity,
    list_unevaluated_hosts,
)

_MAX_OPEN_INCIDENTS = 10
_MAX_ENDED_INCIDENTS = 5

router = create_page_router()


@router.get("/")
def show_fleet(
    request: Request,
    server: ServerDependency,
    principal: OperatorPrincipal,
    search: SearchQuery = "",
    page: PageNumber = 1,
) -> Response:
    """Show the fleet, or instructions for sending metrics if there is no host yet."""
    now_us = server.service.clock()
    with server.database.open_connection() as connection:
        unknown_host_drops = summarize_drops(list_unknown_host_drops(connection), now_us)
        if (fleet := get_fleet_summary(connection)) is None:
            return render_page(request, "empty.html", principal, url=server.config.url, drops=unknown_host_drops)
        window = HeatMapWindow.from_fleet(fleet)
        pagination = Pagination(page, HOSTS_PER_PAGE, count_hosts(connection, search))
        ranked_hosts = list_hosts_by_priority(
            connection, search, window.start_us, limit=pagination.page_size, offset=pagination.offset
        )
        strips = load_heat_strips(connection, [host for host, _ in ranked_hosts], window)
        drops_by_host = list_host_drops(connection, strips.keys())
        unevaluated_hosts = list_unevaluated_hosts(connection)
        open_count = count_incidents(connection, IncidentFilter(is_open=True))
        open_incidents = list_open_incidents_by_severity(connection, limit=_MAX_OPEN_INCIDENTS)
        ended_incidents = list_incidents(connection, IncidentFilter(is_open=False), limit=_MAX_ENDED_INCIDENTS)
    dropping_hosts = {name for name, totals in drops_by_host.items() if summarize_drops(totals, now_us)[0].is_warning}
    return render_page(
        request,
        "fleet.html",
        principal,
        fleet=fleet,
        open_count=open_count,
        open_incidents=open_incidents,
        ended_incidents=ended_incidents,
        ranked_hosts=ranked_hosts,
        strips=strips,
        drops=unknown_host_drops,
        dropping_hosts=dropping_hosts,
        unevaluated_hosts=unevaluated_hosts,
        ticks=compute_time_ticks(window.time_scale, server.timezone, max_count=8),
        pagination=pagination,
    )
