"""The routes that list the monitored hosts, and the values that were dropped."""

from typing import Any

from fastapi import APIRouter

from oddhost.core.text import format_iso_time
from oddhost.core.time import from_us
from oddhost.report.drop_reasons import get_drop_reason
from oddhost.server.api import responses
from oddhost.server.api.parameters import API_PREFIX, DEFAULT_PAGE_SIZE, Name, PageSize, split_page
from oddhost.server.auth import OperatorPrincipal
from oddhost.server.context import ServerDependency
from oddhost.server.store.drops import DropTotal, list_host_drops, list_unknown_host_drops
from oddhost.server.store.host_queries import list_hosts_by_name
from oddhost.server.store.hosts import HostRow

router = APIRouter(prefix=API_PREFIX, tags=["hosts"])


@router.get("/hosts")
def list_hosts(
    _: OperatorPrincipal, server: ServerDependency, cursor: Name | None = None, limit: PageSize = DEFAULT_PAGE_SIZE
) -> responses.Hosts:
    """List the hosts, ordered by name."""
    with server.database.open_connection() as connection:
        hosts = list_hosts_by_name(connection, after_name=cursor, limit=limit + 1)
        drops_by_host = list_host_drops(connection, [host.name for host in hosts])
    page, next_cursor = split_page(hosts, limit, lambda host: host.name)
    serialized_hosts = [_serialize_host(host, drops_by_host.get(host.name, [])) for host in page]
    return responses.Hosts(hosts=serialized_hosts, next=next_cursor)


@router.get("/drops")
def list_drops(_: OperatorPrincipal, server: ServerDependency) -> responses.Drops:
    """List the dropped values that belong to no known host, the most recent first."""
    with server.database.open_connection() as connection:
        totals = list_unknown_host_drops(connection)
    return responses.Drops(
        drops=[responses.UnknownHostDrop(host=total.host or None, **_get_drop_fields(total)) for total in totals]
    )


def _get_drop_fields(total: DropTotal) -> dict[str, Any]:
    reason = get_drop_reason(total.reason)
    return {
        "reason": total.reason,
        "count": total.value_count,
        "last": format_iso_time(from_us(total.last_wall_us)),
        "harmless": reason.is_harmless,
        "explanation": reason.explanation,
    }


def _serialize_host(host: HostRow, drop_totals: list[DropTotal]) -> responses.Host:
    return responses.Host(
        name=host.name,
        first=format_iso_time(from_us(host.first_us)),
        last=format_iso_time(from_us(host.last_us)),
        interval=host.interval,
        records_needed=host.records_needed,
        score=host.score,
        trouble=host.error,
        drops=[responses.Drop(**_get_drop_fields(total)) for total in drop_totals],
    )
