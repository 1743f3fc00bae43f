"""The route that ingests JSON records."""

import secrets
import threading

from fastapi import APIRouter, HTTPException

from oddhost.core.errors import UnavailableError
from oddhost.server.api import responses
from oddhost.server.api.parameters import API_PREFIX
from oddhost.server.api.refusals import count_refused_records
from oddhost.server.auth import AuthenticatedBody
from oddhost.server.context import ServerContext, ServerDependency
from oddhost.server.detection.service import DetectionService
from oddhost.server.ingest import json_adapter
from oddhost.server.ingest.adapters import HostRecord
from oddhost.server.ingest.outcomes import RequestOutcome
from oddhost.server.ingest.reorder_buffer import MAX_CLOCK_SKEW_US

router = APIRouter(prefix=API_PREFIX, tags=["records"])

_FLUSH_TIMEOUT_SECONDS = 10
_RECORD_SCHEMA = {
    "type": "object",
    "required": ["time", "host"],
    "properties": {"time": {"type": ["string", "number"]}, "host": {"type": ["string", "integer"]}},
    "additionalProperties": {"type": ["number", "boolean", "null"]},
    "examples": [{"time": "2026-03-02T14:00:00Z", "host": "web-1", "cpu": 0.31}],
}
_REQUEST_BODY = {
    "required": True,
    "content": {"application/json": {"schema": {"type": "array", "items": _RECORD_SCHEMA}}},
}

# Parsed JSON needs many times the memory of its text, and the GIL prevents parallel parsing anyway.
_parse_lock = threading.Lock()
# Waiting for the worker is optional, and must not occupy the whole thread pool.
_flush_semaphore = threading.Semaphore(8)


@router.post("/records", openapi_extra={"requestBody": _REQUEST_BODY})
def send_records(server: ServerDependency, body: AuthenticatedBody) -> responses.Receipt:
    """Store an array of records atomically: all of them, or none."""
    service = server.service
    with _parse_lock:
        records = json_adapter.parse_records(body, server.config.timezone)
    _check_host_limit(records, server)
    future_count, request_key = _count_future_records(records, service), secrets.token_hex(8)
    if records:
        service.accept_request(json_adapter.ADAPTER_NAME, json_adapter.encode_records(records, request_key))
    outcome = _try_wait_for_outcome(service, request_key)
    late_count, rejected_count = outcome or RequestOutcome()
    return responses.Receipt(
        accepted=len(records) - future_count - rejected_count,
        future=future_count,
        judged=outcome is not None,
        late_count=late_count,
    )


def _count_future_records(records: list[HostRecord], service: DetectionService) -> int:
    """Count the records that will be dropped, or raise UnavailableError if a pending clock step would admit some."""
    max_time_us = service.clock() + MAX_CLOCK_SKEW_US
    future_times_us = [record.time_us for record in records if record.time_us > max_time_us]
    if future_times_us and min(future_times_us) <= max_time_us + service.service_clock.pending_step_us:
        raise UnavailableError("the server's clock has just stepped forward; send this request again later")
    return len(future_times_us)


def _check_host_limit(records: list[HostRecord], server: ServerContext) -> None:
    """Raise a 413 error if the records exceed `max_hosts`."""
    service, max_hosts = server.service, server.service.options.max_hosts
    new_host_count = sum(not service.has_host(host) for host in {record.host for record in records})
    if new_host_count and service.host_count + new_host_count > max_hosts:
        count_refused_records(server, records, "too_many_hosts")
        raise HTTPException(413, f"these records would exceed the limit of {max_hosts:,} hosts (max_hosts)")


def _try_wait_for_outcome(service: DetectionService, request_key: str) -> RequestOutcome | None:
    """Wait for the request to be processed, or return None if the worker is busy. It is durable in either case."""
    if not _flush_semaphore.acquire(blocking=False):
        return None
    try:
        return service.wait_for_outcome(request_key, _FLUSH_TIMEOUT_SECONDS)
    except UnavailableError:
        return None
    finally:
        _flush_semaphore.release()
