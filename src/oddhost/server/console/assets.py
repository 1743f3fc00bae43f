"""The routes that pages request in the background: static files, and the status that live updates poll."""

import hashlib
from functools import cache
from importlib.resources import files

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from oddhost.core.errors import NotFoundError
from oddhost.server.auth import OperatorPrincipal
from oddhost.server.context import ServerDependency

_ASSETS = {
    "report.css": ("text/css", files("oddhost.report") / "templates/report.css"),
    "console.css": ("text/css", files(__package__) / "static/console.css"),
    "console.js": ("text/javascript", files(__package__) / "static/console.js"),
    "icon.svg": ("image/svg+xml", files(__package__) / "static/icon.svg"),
}

router = APIRouter(include_in_schema=False)


@cache
def build_asset_url(name: str) -> str:
    """Return the URL of a static file. It includes a hash of the content, so that browsers can cache it permanently."""
    _, file = _ASSETS[name]
    return f"/static/{name}?{hashlib.sha256(file.read_bytes()).hexdigest()[:10]}"


@router.get("/static/{name}")
def get_asset(name: str) -> Response:
    """Return a static file."""
    if name not in _ASSETS:
        raise NotFoundError(f"there is no file {name!r}")
    media_type, file = _ASSETS[name]
    return Response(file.read_bytes(), headers={"Cache-Control": "max-age=31536000, immutable"}, media_type=media_type)


@router.get("/pulse")
async def get_service_status(server: ServerDependency, _: OperatorPrincipal) -> JSONResponse:
    """Return the service's commit count. A page polls it, and fetches itself again only when it has changed."""
    status = {"commit_count": server.service.commit_count, "outage": not await server.check_health_async()}
    return JSONResponse(status, headers={"Cache-Control": "no-store"})
