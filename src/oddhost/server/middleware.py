"""Rules for every request: authentication before the body is read, size limits, security headers and error statuses."""

from urllib.parse import unquote_to_bytes

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from oddhost.core.errors import NotFoundError, UnavailableError
from oddhost.server.auth import authenticate_request
from oddhost.server.context import ServerContext

_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src-attr 'unsafe-inline'; img-src 'self' data:; "
    "object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
_API_PREFIXES = ("/api/", "/v1/")
_LARGE_BODY_PATHS = ("/api/v1/records", "/api/v1/write", "/v1/metrics", "/api/v1/placements")
_MAX_SMALL_BODY_BYTES = 256_000
"""The limit on all other paths, whose bodies are a verdict, a silence, a plan request or the login form."""
_RETRY_AFTER_SECONDS = 5


def get_error_status(error: Exception) -> int:
    """Return the HTTP status for an `OddhostError` or an `UnavailableError`."""
    if isinstance(error, UnavailableError):
        return 503
    return 404 if isinstance(error, NotFoundError) else 400


def create_error_response(error: Exception) -> JSONResponse:
    """Create the JSON response for an `HTTPException`, an `OddhostError` or an `UnavailableError`."""
    if isinstance(error, HTTPException):
        return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
    headers = {"Retry-After": str(_RETRY_AFTER_SECONDS)} if isinstance(error, UnavailableError) else None
    return JSONResponse({"detail": str(error)}, get_error_status(error), headers)


class RequestLimitMiddleware:
    """ASGI middleware that rejects unauthenticated, malformed and oversized requests, and adds security headers.

    API requests are authenticated here because FastAPI reads the body before it resolves a route's dependencies.
    """

    def __init__(self, app: ASGIApp, server: ServerContext) -> None:
        self._app = app
        self._server = server

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        send = _add_security_headers(send)
        request = Request(scope)
        max_body_bytes = self._get_max_body_bytes(scope["path"])
        try:
            if scope["path"].startswith(_API_PREFIXES):
                await run_in_threadpool(authenticate_request, request, self._server)
            _check_url(scope)
            _check_body_size(int(request.headers.get("Content-Length", 0)), max_body_bytes)
        except (HTTPException, UnavailableError) as error:
            return await create_error_response(error)(scope, receive, send)
        await self._app(scope, _limit_body_size(receive, max_body_bytes), send)

    def _get_max_body_bytes(self, path: str) -> int:
        max_body_bytes = self._server.config.max_body_bytes
        return max_body_bytes if path in _LARGE_BODY_PATHS else min(max_body_bytes, _MAX_SMALL_BODY_BYTES)


def _check_url(scope: Scope) -> None:
    """Reject NUL, which PostgreSQL cannot store, and invalid UTF-8, which Starlette would replace with U+FFFD."""
    try:
        url = unquote_to_bytes(scope["raw_path"] + b"?" + scope["query_string"]).decode()
    except UnicodeDecodeError:
        raise HTTPException(400, "the URL is not valid UTF-8") from None
    if "\0" in url:
        raise HTTPException(400, "the URL contains a NUL character")


def _check_body_size(byte_count: int, max_body_bytes: int) -> None:
    if byte_count > max_body_bytes:
        raise HTTPException(413, f"the request body exceeds the limit of {max_body_bytes / 1e6:g} MB")


def _limit_body_size(receive: Receive, max_body_bytes: int) -> Receive:
    """Wrap `receive` to enforce the limit on a chunked body, which has no Content-Length."""
    byte_count = 0

    async def receive_within_limit() -> Message:
        nonlocal byte_count
        message = await receive()
        byte_count += len(message.get("body", b""))
        _check_body_size(byte_count, max_body_bytes)
        return message

    return receive_within_limit


def _add_security_headers(send: Send) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message).update(_SECURITY_HEADERS)
        await send(message)

    return send_with_headers
