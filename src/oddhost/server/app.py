"""The FastAPI application: its routers, and the mapping of exceptions to HTTP responses."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from oddhost.core.errors import OddhostError, UnavailableError
from oddhost.core.text import escape_unprintable
from oddhost.server.api import routes as api_routes
from oddhost.server.api.otlp_errors import OtlpErrorMiddleware
from oddhost.server.api.responses import Problem
from oddhost.server.console import routes as console_routes
from oddhost.server.context import ServerContext
from oddhost.server.middleware import RequestLimitMiddleware, create_error_response

_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {"4XX": {"model": Problem}, 503: {"model": Problem}}


def create_app(server: ServerContext) -> FastAPI:
    """Create the ASGI application that serves the API and the console of `server`."""
    # FastAPI's documentation pages are disabled because they load scripts from another site.
    app = FastAPI(
        title="oddhost", version=version("oddhost"), docs_url=None, redoc_url=None, responses=_ERROR_RESPONSES
    )
    app.state.server = server
    app.add_middleware(RequestLimitMiddleware, server=server)
    app.add_middleware(OtlpErrorMiddleware)
    for router in (*api_routes.ROUTERS, *console_routes.ROUTERS):
        app.include_router(router)
    app.add_exception_handler(OddhostError, _handle_service_error)
    app.add_exception_handler(UnavailableError, _handle_service_error)
    app.add_exception_handler(RequestValidationError, _handle_validation_error)
    return app


def _handle_service_error(_: Request, error: Exception) -> JSONResponse:
    return create_error_response(error)


def _handle_validation_error(_: Request, error: Exception) -> JSONResponse:
    """Report the first invalid field. FastAPI's default response repeats the input, which may not be encodable."""
    assert isinstance(error, RequestValidationError)
    first_error = error.errors()[0]
    location = ".".join(map(str, first_error["loc"]))
    message = "send it as application/json" if isinstance(error.body, bytes) else first_error["msg"]
    return JSONResponse({"detail": escape_unprintable(f"{location}: {message}")}, 422)
