"""The host page: charts of a host's score and metrics over a time range, on which a missed anomaly can be reported."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import Query, Request, Response

from oddhost.core.errors import NotFoundError, OddhostError
from oddhost.core.incident import Incident
from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY, SECONDS_PER_HOUR
from oddhost.knowledge import Knowledge
from oddhost.server.auth import OperatorPrincipal
from oddhost.server.console.drops import summarize_drops
from oddhost.server.console.rendering import PageNumber, Pagination, SearchQuery, create_page_router, render_page
from oddhost.server.console.series import HostSeries
from oddhost.server.context import ServerDependency
from oddhost.server.store.drops import list_host_drops
from oddhost.server.store.hosts import HostRow, get_host
from oddhost.server.store.incident_queries import IncidentFilter, list_incidents
from oddhost.server.store.record_queries import get_recent_metric_names
from oddhost.server.store.verdict_queries import list_active_verdicts, list_recent_fault_names

_METRICS_PER_PAGE = 12
_RANGE_PRESETS_SECONDS = {
    "15 min": 900,
    "1 h": SECONDS_PER_HOUR,
    "6 h": 6 * SECONDS_PER_HOUR,
    "1 d": SECONDS_PER_DAY,
    "7 d": 7 * SECONDS_PER_DAY,
}
_MAX_RANGE_SECONDS = 31 * SECONDS_PER_DAY
_MAX_MARKERS = 100
_MAX_DEFAULT_RECORDS = 1_000
_METRIC_LOOKBACK_RECORDS = 30
"""The number of records whose metric names are combined, since a record need not have every metric."""

_EpochSeconds = Annotated[int | None, Query(ge=-(2**35), le=2**37)]

router = create_page_router()


@router.get("/hosts/{path:path}")
def show_host(
    request: Request,
    server: ServerDependency,
    principal: OperatorPrincipal,
    path: str,
    name: Annotated[str, Query(max_length=1_000)] = "",
    start: _EpochSeconds = None,
    end: _EpochSeconds = None,
    duration_seconds: Annotated[int | None, Query(alias="seconds", ge=1, le=_MAX_RANGE_SECONDS)] = None,
    search: SearchQuery = "",
    page: PageNumber = 1,
) -> Response:
    """Show a host. Its name is `path`, or the parameter `name` if a path cannot express it."""
    name = path or name
    with server.database.open_connection() as connection:
        drops = summarize_drops(list_host_drops(connection, [name]).get(name, []), server.service.clock())
        if (host := get_host(connection, name)) is None:
            if name and drops:
                return render_page(request, "unknown_host.html", principal, name=name, drops=drops)
            raise NotFoundError(f"there are no records of a host named {name!r}")
        duration_seconds = duration_seconds or _choose_default_duration(host)
        start_us, end_us = _resolve_range(host, start, end, duration_seconds)
        incident_filter = IncidentFilter(hosts=[name], since_us=start_us, until_us=end_us)
        incidents = list_incidents(connection, incident_filter, limit=_MAX_MARKERS)
        # A `not evaluated` incident may start after the last record, where the range ends.
        open_filter = IncidentFilter(hosts=[name], is_open=True)
        open_incidents = list_incidents(connection, open_filter, limit=_MAX_MARKERS) if drops else []
        recent_names = get_recent_metric_names(connection, name, end_us, record_count=_METRIC_LOOKBACK_RECORDS)
        metric_names = _rank_metrics(recent_names, incidents, server.knowledge, search)
        pagination = Pagination(page, _METRICS_PER_PAGE, len(metric_names))
        series = HostSeries.load(connection, name, metric_names[pagination.item_slice], start_us, end_us)
        verdicts = list_active_verdicts(connection, host=name, range_us=(start_us, end_us), limit=_MAX_MARKERS)
        fault_names = list_recent_fault_names(connection)
    attributions = [attribution for incident in incidents for attribution in incident.metrics]
    return render_page(
        request,
        "host.html",
        principal,
        host=host,
        drops=drops,
        unevaluated_incidents=[incident for incident in open_incidents if incident.cause],
        range_presets=_RANGE_PRESETS_SECONDS,
        selected_seconds=duration_seconds if start is None else None,
        time_scale=series.time_scale,
        score_plot=series.build_score_plot(server.timezone),
        metric_plots=series.build_metric_plots(server.knowledge, server.timezone, attributions),
        pagination=pagination,
        incidents=incidents,
        verdicts=verdicts,
        fault_names=fault_names,
    )


def _choose_default_duration(host: HostRow) -> int:
    """Return the longest preset that needs almost no downsampling, and at least an hour."""
    max_seconds = max(_MAX_DEFAULT_RECORDS * (host.interval or 0), SECONDS_PER_HOUR)
    return max(seconds for seconds in _RANGE_PRESETS_SECONDS.values() if seconds <= max_seconds)


def _resolve_range(host: HostRow, start: int | None, end: int | None, duration_seconds: int) -> tuple[int, int]:
    """Return the range to show, in microseconds. It is clipped to the host's records if it overlaps them."""
    end_us = host.last_us if end is None else end * MICROSECONDS_PER_SECOND
    start_us = end_us - duration_seconds * MICROSECONDS_PER_SECOND if start is None else start * MICROSECONDS_PER_SECOND
    if start_us > end_us:
        raise OddhostError(f"the range ends before it starts: start={start}, end={end_us // MICROSECONDS_PER_SECOND}")
    if start_us <= host.last_us and end_us >= host.first_us:
        start_us, end_us = max(start_us, host.first_us), min(end_us, host.last_us)
    return max(start_us, end_us - _MAX_RANGE_SECONDS * MICROSECONDS_PER_SECOND), end_us


def _rank_metrics(names: set[str], incidents: Sequence[Incident], knowledge: Knowledge, search: str) -> list[str]:
    """Return the metrics that match `search`: the incidents' top contributors first, then those with a known label."""
    ranks: dict[str, int] = {}
    for incident in incidents:
        for rank, attribution in enumerate(incident.metrics):
            ranks[attribution.name] = min(rank, ranks.get(attribution.name, rank))
    labels = {name: knowledge.about(name).label for name in names | ranks.keys()}
    words = search.casefold().split()
    matching = [name for name, label in labels.items() if all(word in f"{name} {label}".casefold() for word in words)]
    return sorted(matching, key=lambda name: (name not in ranks, ranks.get(name, 0), not labels[name], name))
