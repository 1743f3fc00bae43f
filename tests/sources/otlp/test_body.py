import gzip

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from oddhost.core.errors import OddhostError
from oddhost.sources.otlp.body import convert_json_to_protobuf, decompress_gzip, parse_request
from oddhost.sources.series import RequestTooLargeError
from tests.sources.otlp.export_requests import build_metric, build_resource, encode_request


def wrap_in_field(field_number, payload):
    length, encoded_length = len(payload), bytearray()
    while length >= 0x80:
        encoded_length.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([field_number << 3 | 2, *encoded_length, length]) + payload


@pytest.mark.parametrize(
    ("field_path", "description"),
    [
        ((1,), "resources"),
        ((1, 2), "scopes"),
        ((1, 2, 2), "metrics"),
        ((1, 2, 2, 5, 1), "data points"),
        ((1, 2, 2, 9, 1), "HistogramDataPoint messages"),
        ((1, 2, 2, 5, 1, 5), "Exemplar messages"),
        ((1, 1, 1), "attributes"),
        ((1, 2, 1, 3), "attributes"),
        ((1, 2, 2, 5, 1, 7), "attributes"),
        ((1, 1, 1, 2, 5, 1), "attribute values"),
    ],
)
def test_millions_of_empty_messages_are_refused_before_parsing(field_path, description, monkeypatch):
    body = wrap_in_field(field_path[-1], b"") * 4_000_000
    for field_number in reversed(field_path[:-1]):
        body = wrap_in_field(field_number, body)
    monkeypatch.setattr("oddhost.sources.otlp.body.ExportMetricsServiceRequest", None)
    with pytest.raises(RequestTooLargeError, match=f"{description}; .*send_batch_max_size"):
        parse_request(body)


@pytest.mark.parametrize("element", [b"{}", b"[]", b"0", b"null"])
def test_millions_of_json_values_are_refused_before_parsing(element, monkeypatch):
    monkeypatch.setattr("oddhost.sources.otlp.body.json_format", None)
    with pytest.raises(RequestTooLargeError, match="JSON body"):
        convert_json_to_protobuf(b'{"resourceMetrics":[' + b",".join([element] * 2_000_000) + b"]}")


def test_unknown_fields_are_skipped_and_deep_nesting_is_malformed():
    body = encode_request(build_resource([build_metric("queue", 1.7e9, [({"name": "mail"}, 7)])]))
    body += wrap_in_field(15, b"\xff\xff")
    assert parse_request(body) == ExportMetricsServiceRequest.FromString(body)
    value = b""
    for _ in range(200):
        value = wrap_in_field(5, wrap_in_field(1, value))
    for field_number in (2, 1, 1, 1):
        value = wrap_in_field(field_number, value)
    with pytest.raises(OddhostError, match="not an ExportMetricsServiceRequest"):
        parse_request(value)


def test_gzip_members_are_concatenated_up_to_a_limit():
    assert decompress_gzip(gzip.compress(b"ab") + gzip.compress(b"cd") + bytes(9), 4) == b"abcd"
    with pytest.raises(RequestTooLargeError, match="3 bytes"):
        decompress_gzip(gzip.compress(b"ab") + gzip.compress(b"cd"), 3)
    with pytest.raises(RequestTooLargeError, match="gzip members"):
        decompress_gzip(gzip.compress(b"") * 100_000, 4)
