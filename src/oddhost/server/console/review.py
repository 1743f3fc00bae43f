"""The review page: time ranges that opened no incident, and whose verdicts would be the most informative."""

from fastapi import Request, Response

from oddhost.core.incident import Suggestion
from oddhost.core.time import MICROSECONDS_PER_SECOND, to_us
from oddhost.server.auth import OperatorPrincipal
from oddhost.server.console.rendering import create_page_router, render_page
from oddhost.server.console.series import HostSeries
from oddhost.server.context import ServerDependency
from oddhost.server.store.hosts import HostRow, get_host
from oddhost.server.store.verdict_queries import list_recent_fault_names

_MARGIN_RECORDS = 45

router = create_page_router()


@router.get("/review")
def show_suggestions(request: Request, server: ServerDependency, principal: OperatorPrincipal) -> Response:
    """Show each suggestion with charts of its metrics and a verdict form."""
    suggestions, cards = server.service.get_suggestions(), []
    with server.database.open_connection() as connection:
        for suggestion in suggestions:
            if host := get_host(connection, suggestion.host):
                range_us = _compute_chart_range(suggestion, host)
                series = HostSeries.load(connection, host.name, suggestion.metrics, *range_us)
                plots = series.build_metric_plots(server.knowledge, server.timezone)
                cards.append((suggestion, series.time_scale, plots))
        fault_names = list_recent_fault_names(connection)
    return render_page(request, "review.html", principal, cards=cards, fault_names=fault_names)


def _compute_chart_range(suggestion: Suggestion, host: HostRow) -> tuple[int, int]:
    """Return the suggestion's range in microseconds, with a margin on both sides, clipped to the host's records."""
    margin_us = round(_MARGIN_RECORDS * (host.interval or 0) * MICROSECONDS_PER_SECOND)
    return max(to_us(suggestion.start) - margin_us, host.first_us), min(to_us(suggestion.end) + margin_us, host.last_us)
