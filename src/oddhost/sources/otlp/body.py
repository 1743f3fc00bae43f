"""Decompress and parse the body of an OTLP request, within limits that are checked before the work is done.

An empty message takes two bytes and compresses to nothing, so a limit on bytes does not bound the cost of a body.
"""

import zlib
from contextlib import suppress

import numpy as np
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from oddhost.core.arrays import Int64Array, UInt8Array
from oddhost.core.errors import OddhostError
from oddhost.core.jit import compile_kernel
from oddhost.sources.prometheus.wire import read_field
from oddhost.sources.series import MAX_SAMPLES, RequestTooLargeError

MAX_JSON_DELIMITERS = 500_000
# By message type: its name in errors, and the limit on its count in a request.
_MESSAGE_LIMITS = {
    "ResourceMetrics": ("resources", 50_000),
    "ScopeMetrics": ("scopes", 50_000),
    "Metric": ("metrics", MAX_SAMPLES),
    "NumberDataPoint": ("data points", MAX_SAMPLES),
    "KeyValue": ("attributes", 1_000_000),
    "AnyValue": ("attribute values", 1_000_000),
}
_DEFAULT_MESSAGE_LIMIT = 200_000
_BATCH_SIZE_REMEDY = "lower the sender's batch size (send_batch_max_size in the Collector)"
_MAX_GZIP_MEMBERS = 16
_MAX_DEPTH = 100  # as in the protobuf library
_LENGTH_DELIMITED = 2
_WITHIN_LIMITS, _MALFORMED = -1, -2


def _build_schema_table() -> tuple[list[str], Int64Array]:
    """Return the message types of a request, and by type and field number the index of the field's type, or -1."""
    descriptors, fields = [ExportMetricsServiceRequest.DESCRIPTOR], []
    for type_index, descriptor in enumerate(descriptors):  # the list grows as types are found
        for field in descriptor.fields:
            if (field_type := field.message_type) is not None:
                if field_type not in descriptors:
                    descriptors.append(field_type)
                fields.append((type_index, field.number, descriptors.index(field_type)))
    type_indices, field_numbers, field_types = np.array(fields).T
    table = np.full((len(descriptors), field_numbers.max() + 1), -1, np.int64)
    table[type_indices, field_numbers] = field_types
    return [descriptor.name for descriptor in descriptors], table


_TYPE_NAMES, _FIELD_TYPES = _build_schema_table()
_LIMITS = [_MESSAGE_LIMITS.get(name, (f"{name} messages", _DEFAULT_MESSAGE_LIMIT)) for name in _TYPE_NAMES]


def decompress_gzip(body: bytes, max_bytes: int) -> bytes:
    """Decompress a request body, and raise RequestTooLargeError if the result exceeds `max_bytes`."""
    decompressed = b""
    for _ in range(_MAX_GZIP_MEMBERS):
        decompressor = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
        try:
            decompressed += decompressor.decompress(body, max_bytes + 1 - len(decompressed))
        except zlib.error:
            raise OddhostError("the body is not valid gzip") from None
        if len(decompressed) > max_bytes:
            raise RequestTooLargeError(f"the decompressed body exceeds the limit of {max_bytes:,} bytes")
        if body and not decompressor.eof:
            raise OddhostError("the body is truncated gzip")
        if not (body := decompressor.unused_data.lstrip(b"\0")):
            return decompressed
    raise RequestTooLargeError(f"the body exceeds the limit of {_MAX_GZIP_MEMBERS} gzip members")


def convert_json_to_protobuf(body: bytes) -> bytes:
    """Convert an ExportMetricsServiceRequest from its JSON encoding to its protobuf encoding."""
    # Every JSON value but the outermost follows one of these bytes.
    if sum(map(body.count, b"{[,")) > MAX_JSON_DELIMITERS:
        raise RequestTooLargeError(
            f"the JSON body exceeds the limit of {MAX_JSON_DELIMITERS:,} opening brackets and commas; "
            f"send protobuf, or {_BATCH_SIZE_REMEDY}"
        )
    try:
        request = json_format.Parse(body, ExportMetricsServiceRequest(), ignore_unknown_fields=True)
    except (json_format.ParseError, UnicodeDecodeError) as error:
        raise OddhostError(f"the body is not valid OTLP JSON: {str(error)[:200]!a}") from None
    return request.SerializeToString()


def parse_request(body: bytes) -> ExportMetricsServiceRequest:
    """Parse a request in its protobuf encoding. Raise RequestTooLargeError if it has too many messages of a type."""
    remaining_counts = np.array([limit for _, limit in _LIMITS], np.int64)
    stack = np.empty((_MAX_DEPTH, 2), np.int64)
    result = _count_messages(np.frombuffer(body, np.uint8), _FIELD_TYPES, remaining_counts, stack)
    if result >= 0:
        description, limit = _LIMITS[result]
        raise RequestTooLargeError(f"the request exceeds the limit of {limit:,} {description}; {_BATCH_SIZE_REMEDY}")
    if result == _WITHIN_LIMITS:
        with suppress(DecodeError):
            return ExportMetricsServiceRequest.FromString(body)
    raise OddhostError("the body is not an ExportMetricsServiceRequest")


@compile_kernel
def _count_messages(data: UInt8Array, field_types: Int64Array, remaining_counts: Int64Array, stack: Int64Array) -> int:
    """Decrement `remaining_counts` for each message, and return the first type to go below zero, or a status code.

    `stack` receives the type and the end offset of each enclosing message.
    """
    depth = offset = 0
    stack[0, 0], stack[0, 1] = 0, len(data)
    while depth >= 0:
        if offset == stack[depth, 1]:
            depth -= 1
            continue
        tag, payload_start, offset = read_field(data, offset, stack[depth, 1])
        if offset < 0:
            return _MALFORMED
        if tag & 7 != _LENGTH_DELIMITED or tag >> 3 >= field_types.shape[1]:
            continue
        message_type = int(field_types[stack[depth, 0], tag >> 3])
        if message_type >= 0:
            remaining_counts[message_type] -= 1
            if remaining_counts[message_type] < 0:
                return message_type
            depth += 1
            if depth == len(stack):
                return _MALFORMED
            stack[depth, 0], stack[depth, 1], offset = message_type, offset, payload_start
    return _WITHIN_LIMITS
