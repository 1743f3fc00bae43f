"""The routes for Prometheus remote write and OTLP/HTTP."""

from collections.abc import Iterator
from contextlib import contextmanager
from email.message import Message
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from google.protobuf import json_format
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse

from oddhost.server.auth import AuthenticatedBody
from oddhost.server.context import ServerDependency
from oddhost.sources.otlp.body import convert_json_to_protobuf, decompress_gzip
from oddhost.sources.otlp.decoder import OtlpRequest
from oddhost.sources.series import RequestTooLargeError

# The inbox stores these names with each request, so they must not change.
REMOTE_WRITE_ADAPTER_NAME = "remote_write"
OTLP_ADAPTER_NAME = "otlp"

OTLP_PATH = "/v1/metrics"
PROTOBUF_TYPE = "application/x-protobuf"
JSON_TYPE = "application/json"
_REJECTION_MESSAGES = {
    "histogram": "histograms and summaries are not supported",
    "no_host": "the resource has no host.name, service.instance.id or service.name: add the resourcedetection "
    "processor with the system detector to the Collector's pipeline, or set host.name in OTEL_RESOURCE_ATTRIBUTES",
    "no_time": "a data point needs a time, and a delta also an earlier start time",
}
_MEMORY_TOTAL_WARNING = (
    "memory.%memused needs the total memory: enable system.memory.utilization in the memory scraper's metrics"
)
_PROTOBUF_CONTENT: dict[str, Any] = {PROTOBUF_TYPE: {"schema": {"type": "string", "format": "binary"}}}
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    400: {"description": "The body is malformed"},
    401: {"description": "A valid token is required"},
    413: {"description": "The body is too large"},
    415: {"description": "The content type or encoding is not supported"},
    503: {"description": "The service is unavailable; retry later"},
}

router = APIRouter(tags=["push"], responses=_ERROR_RESPONSES)


@router.post("/api/v1/write", status_code=204, openapi_extra={"requestBody": {"content": _PROTOBUF_CONTENT}})
def remote_write(request: Request, server: ServerDependency, body: AuthenticatedBody) -> Response:
    """Receive samples by Prometheus remote write 1.0."""
    header, _ = _parse_content_headers(request, (PROTOBUF_TYPE,), ("snappy",))
    if header.get_param("proto", "prometheus.WriteRequest") != "prometheus.WriteRequest":
        raise HTTPException(415, "only remote write 1.0 is supported: set protobuf_message to prometheus.WriteRequest")
    with _translate_size_errors():
        server.service.accept_request(REMOTE_WRITE_ADAPTER_NAME, body)
    return Response(status_code=204)


@router.post(
    OTLP_PATH,
    responses={200: {"content": _PROTOBUF_CONTENT}},
    openapi_extra={"requestBody": {"content": {**_PROTOBUF_CONTENT, JSON_TYPE: {"schema": {"type": "object"}}}}},
)
def export_metrics(request: Request, server: ServerDependency, body: AuthenticatedBody) -> Response:
    """Receive samples by OTLP/HTTP. An error is a `google.rpc.Status`, in the encoding of the request."""
    header, encoding = _parse_content_headers(request, (PROTOBUF_TYPE, JSON_TYPE), ("identity", "gzip"))
    is_json = header.get_content_type() == JSON_TYPE
    with _translate_size_errors():
        if encoding == "gzip":
            body = decompress_gzip(body, server.config.max_body_bytes)
        if is_json:
            body = convert_json_to_protobuf(body)
        payload: OtlpRequest = server.service.accept_request(OTLP_ADAPTER_NAME, body)
    result = ExportMetricsServiceResponse()
    messages = list(dict.fromkeys(_REJECTION_MESSAGES[reason] for _, reason in payload.rejected))
    if payload.lacks_memory_total:
        messages.append(_MEMORY_TOTAL_WARNING)
    if messages:  # senders log the message even if no point is rejected
        result.partial_success.rejected_data_points = payload.rejected.total()
        result.partial_success.error_message = "; ".join(messages)
    content = json_format.MessageToJson(result, indent=None) if is_json else result.SerializeToString()
    return Response(content, media_type=header.get_content_type())


@contextmanager
def _translate_size_errors() -> Iterator[None]:
    try:
        yield
    except RequestTooLargeError as error:
        raise HTTPException(413, str(error)) from None


def _parse_content_headers(
    request: Request, media_types: tuple[str, ...], encodings: tuple[str, ...]
) -> tuple[Message, str]:
    """Return the parsed Content-Type and the Content-Encoding. An absent header defaults to the first allowed value."""
    header = Message()
    header["Content-Type"] = request.headers.get("Content-Type", media_types[0])
    encoding = request.headers.get("Content-Encoding", encodings[0]).lower()
    if (media_type := header.get_content_type()) not in media_types:
        raise HTTPException(415, f"Content-Type must be {' or '.join(media_types)}, got {media_type!r}")
    if encoding not in encodings:
        raise HTTPException(415, f"Content-Encoding must be {' or '.join(encodings)}, got {encoding!r}")
    return header, encoding
