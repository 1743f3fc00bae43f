"""What all pages share: the template environment, URLs, pagination and error pages."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any
from urllib.parse import quote, urlencode

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from jinja2 import ChoiceLoader, Environment, PackageLoader

from oddhost.core.errors import OddhostError, UnavailableError
from oddhost.core.incident import WHOLE_FEED
from oddhost.core.time import from_us
from oddhost.report.drop_reasons import get_drop_reason
from oddhost.report.html_report import get_template_environment
from oddhost.server.auth import compute_csrf_token
from oddhost.server.console.assets import build_asset_url
from oddhost.server.context import ServerContext
from oddhost.server.middleware import get_error_status
from oddhost.server.store.host_queries import HostPriority
from oddhost.server.store.silences import escape_glob
from oddhost.server.store.tokens import Principal

HOSTS_PER_PAGE = 50

PageNumber = Annotated[int, Query(ge=1, le=1_000_000)]
SearchQuery = Annotated[str, Query(alias="q", max_length=1_000)]


@dataclass(frozen=True)
class Pagination:
    """One page of a list. Pages are numbered from 1, and a number past the end selects the last page."""

    requested_page: int
    page_size: int
    item_count: int

    @property
    def last_page(self) -> int:
        return max(-(-self.item_count // self.page_size), 1)

    @property
    def current_page(self) -> int:
        return min(self.requested_page, self.last_page)

    @property
    def offset(self) -> int:
        return (self.current_page - 1) * self.page_size

    @property
    def item_slice(self) -> slice:
        return slice(self.offset, self.offset + self.page_size)


class _PageRoute(APIRoute):
    """A route that responds to an error with an HTML page or a redirect to the login form, instead of JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle_request = super().get_route_handler()

        async def handle_page_request(request: Request) -> Response:
            try:
                return await handle_request(request)
            except HTTPException as error:
                if error.status_code != 401 or "authorization" in request.headers:
                    raise
                return _redirect_to_login(request)
            except RequestValidationError as error:
                first_error = error.errors()[0]
                message = f"{first_error['loc'][-1]}: {first_error['msg']}"
                return render_page(request, "error.html", None, 400, message=message)
            except (OddhostError, UnavailableError) as error:
                return render_page(request, "error.html", None, get_error_status(error), message=str(error))

        return handle_page_request


def _redirect_to_login(request: Request) -> Response:
    next_url = quote(request.scope["path"]) + (f"?{query}" if (query := request.url.query) else "")
    return RedirectResponse("/login" if next_url == "/" else f"/login?{urlencode({'next': next_url})}", 303)


def create_page_router() -> APIRouter:
    """Create a router for HTML pages, which the OpenAPI document omits."""
    return APIRouter(route_class=_PageRoute, include_in_schema=False)


def build_host_url(name: str, **query: object) -> str:
    """Return the URL of a host's page, with `query` as its query parameters."""
    # Browsers resolve `.` and `..` in a path even if they are percent-encoded, and routes do not match a line break.
    if name in (".", "..") or not name.isprintable():
        name, query = "", {"name": name, **query}
    return f"/hosts/{quote(name, safe='')}{'?' if query else ''}{urlencode(query)}"


def render_page(
    request: Request, template_name: str, principal: Principal | None, status_code: int = 200, **variables: Any
) -> HTMLResponse:
    """Render a template with `variables` and the variables that all pages share.

    If `principal` is None, the page has no navigation and no script, and shows nothing of the server's state.
    """
    server: ServerContext = request.app.state.server

    def update_query(**changes: object) -> str:
        """Return the current query string with `changes` applied. A value of None removes a parameter."""
        query = {**request.query_params, **changes}
        return f"?{urlencode({name: value for name, value in query.items() if value is not None})}"

    template = _get_console_environment().get_template(template_name)
    html = template.render(
        principal=principal,
        csrf_token=compute_csrf_token(request),
        zone=server.timezone,
        knowledge=server.knowledge,
        poller=server.poller if principal else None,
        has_placement=server.placement_controller is not None,
        query=request.query_params,
        update_query=update_query,
        **variables,
    )
    return HTMLResponse(html, status_code, {"Cache-Control": "no-store"})


@cache
def _get_console_environment() -> Environment:
    loader = ChoiceLoader([PackageLoader("oddhost.server.console"), PackageLoader("oddhost.report")])
    environment = get_template_environment().overlay(loader=loader)
    # An overlay shares its parent's globals, so they are copied instead of updated.
    environment.globals = {
        **environment.globals,
        "build_asset_url": build_asset_url,
        "build_host_url": build_host_url,
        "escape_glob": escape_glob,
        "from_us": from_us,
        "get_drop_reason": get_drop_reason,
        "HostPriority": HostPriority,
        "WHOLE_FEED": WHOLE_FEED,
    }
    return environment
