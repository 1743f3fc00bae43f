"""The page of silences and maintenance windows."""

from fastapi import Request, Response

from oddhost.server.auth import OperatorPrincipal
from oddhost.server.console.rendering import create_page_router, render_page
from oddhost.server.context import ServerDependency
from oddhost.server.store.silences import list_silences

router = create_page_router()


@router.get("/silences")
def show_silences(request: Request, server: ServerDependency, principal: OperatorPrincipal) -> Response:
    """Show the active and scheduled silences, and a form that adds one."""
    now_us = server.service.clock()
    with server.database.open_connection() as connection:
        silences = list_silences(connection, now_us)
    return render_page(request, "silences.html", principal, silences=silences, now_us=now_us)
