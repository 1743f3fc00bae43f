"""Checks that a command makes before it starts its work."""

from datetime import datetime
from importlib.util import find_spec

import typer

from oddhost.core.errors import OddhostError

_MODULES_BY_EXTRA = {
    "papers": ("matplotlib",),
    "server": (
        "alembic",
        "cramjam",
        "fastapi",
        "opentelemetry",
        "platformdirs",
        "prometheus_client",
        "pydantic_settings",
        "sqlalchemy",
        "uvicorn",
    ),
}


class UsageError(typer.TyperException):
    """An invalid combination of options."""

    exit_code = 2


def require_extra(name: str) -> None:
    """Raise OddhostError unless the packages of the extra `name` are installed."""
    if not all(map(find_spec, _MODULES_BY_EXTRA[name])):
        raise OddhostError(f"this command needs the `{name}` extra: pip install 'oddhost[{name}]'")


def parse_time_option(option: str, text: str, timezone: str | None, date_order: str | None) -> datetime:
    """Parse the time in `text`. An error names `option`."""
    from oddhost.sources.timestamps import parse_time

    try:
        return parse_time(text, timezone, date_order)
    except OddhostError as error:
        raise OddhostError(f"{option}: {error}") from None
