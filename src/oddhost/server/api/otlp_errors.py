"""Errors on the OTLP route, which the protocol requires to be a `google.rpc.Status` in the request's encoding."""

import json

from google.protobuf.wrappers_pb2 import Int32Value, StringValue
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from oddhost.server.api.push import JSON_TYPE, OTLP_PATH, PROTOBUF_TYPE

# google.rpc.Code by HTTP status.
_STATUS_CODES = {400: 3, 401: 16, 403: 7, 404: 5, 405: 12, 413: 8, 415: 3, 429: 8, 500: 13, 503: 14}
_UNKNOWN_CODE = 2
_MESSAGE_FIELD_TAG = b"\x12"


class OtlpErrorMiddleware:
    """ASGI middleware that converts every error on the OTLP route. It must enclose the middleware that sends some."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] != OTLP_PATH:
            return await self._app(scope, receive, send)
        start: Message = {}
        error_body = bytearray()

        async def send_or_capture(message: Message) -> None:
            if not start:
                start.update(message)
            if start["status"] < 400:
                await send(message)
            else:
                error_body.extend(message.get("body", b""))

        try:
            await self._app(scope, receive, send_or_capture)
        except Exception:
            if not start:
                await _create_response(scope, 500, "internal server error")(scope, receive, send)
            raise  # for the server to log
        if start and start["status"] >= 400:
            response = _create_response(scope, start["status"], _parse_detail(error_body))
            for name, value in MutableHeaders(scope=start).items():
                response.headers.setdefault(name, value)
            await response(scope, receive, send)


def _parse_detail(body: bytearray) -> str:
    try:
        return str(json.loads(body)["detail"])
    except (ValueError, KeyError, TypeError):
        return body.decode(errors="replace")


def _create_response(scope: Scope, http_status: int, message: str) -> Response:
    code = _STATUS_CODES.get(http_status, _UNKNOWN_CODE)
    if Headers(scope=scope).get("Content-Type", "").partition(";")[0].strip().lower() == JSON_TYPE:
        return Response(json.dumps({"code": code, "message": message}), http_status, media_type=JSON_TYPE)
    # Status is {1: int32 code, 2: string message}. The wrapper types encode a field 1, which saves a dependency.
    message_field = _MESSAGE_FIELD_TAG + StringValue(value=message or "error").SerializeToString()[1:]
    return Response(Int32Value(value=code).SerializeToString() + message_field, http_status, media_type=PROTOBUF_TYPE)
