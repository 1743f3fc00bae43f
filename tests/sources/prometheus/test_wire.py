import random
import struct

import cramjam
import pytest
from google.protobuf.message import DecodeError

from oddhost.core.errors import OddhostError
from oddhost.sources.prometheus.remote_write import RemoteWriteDecoder
from oddhost.sources.prometheus.wire import parse_labels, parse_samples
from oddhost.sources.series import MAX_SAMPLES, RequestTooLargeError
from tests.sources.prometheus.write_requests import STALE_MARKER, WriteRequest, encode_write_request

INVALID_LABELS = "invalid UTF-8"


def decode_or_mark_invalid(decode_labels, *arguments):
    try:
        return decode_labels(*arguments)
    except UnicodeDecodeError:
        return INVALID_LABELS


def parse_with_kernels(message):
    return [
        (decode_or_mark_invalid(parse_labels, message, start, end), time_ms, value.tobytes())
        for _, time_ms, value, start, end in zip(*parse_samples(message), strict=True)
    ]


def parse_with_protobuf(message):
    def decode_labels(series):
        return {label.name.decode(): label.value.decode() for label in series.labels}

    return [
        (decode_or_mark_invalid(decode_labels, series), sample.timestamp, struct.pack("<d", sample.value))
        for series in WriteRequest.FromString(message).timeseries
        for sample in series.samples
    ]


def parse_or_none(parse, message):
    try:
        return parse(message)
    except (OddhostError, DecodeError):
        return None


def test_parser_matches_protobuf_on_mutated_messages():
    rng, accepted_count, rejected_count, stricter_count = random.Random(0), 0, 0, 0
    samples = [({"__name__": "up", "é": "x" * size}, time, value) for size, time, value in
               [(0, 0, 0.0), (3, 1.8e9, STALE_MARKER), (130, -5, -1.5)]]  # fmt: skip
    valid_message = encode_write_request(samples)
    assert parse_with_kernels(valid_message) == parse_with_protobuf(valid_message)
    for _ in range(20_000):
        message = bytearray(valid_message)
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(len(message) + 1)
            replacement = rng.choice([rng.randbytes(1), rng.randbytes(1), b"", b"\xff" * 9 + b"\x01"])
            message[offset : offset + rng.choice([1, 1, 1, 0, len(replacement), 999])] = replacement
        actual, expected = (
            parse_or_none(parse_with_kernels, bytes(message)),
            parse_or_none(parse_with_protobuf, bytes(message)),
        )
        assert actual is None or actual == expected, message
        accepted_count += actual is not None
        rejected_count += expected is None
        stricter_count += actual is None and expected is not None
    assert min(accepted_count, rejected_count) > 2_000
    assert stricter_count < 20  # the library skips groups, which proto3 does not support


def test_keys_depend_only_on_labels():
    label_sets = [
        {"a": "bc"},
        {"ab": "c"},
        {"a": "b", "c": ""},
        *({"cpu": str(n), "x": str(n % 97)} for n in range(9999)),
    ]
    first, second = (
        parse_samples(encode_write_request((labels, time, time) for labels in label_sets)).keys for time in (1, 2)
    )
    assert first.tolist() == second.tolist()
    assert len(set(first.tolist())) == len(label_sets)


def test_parse_samples_enforces_sample_limit():
    series_with_one_sample = b"\x0a\x02\x12\x00"
    assert len(parse_samples(series_with_one_sample * MAX_SAMPLES).keys) == MAX_SAMPLES
    with pytest.raises(RequestTooLargeError):
        parse_samples(series_with_one_sample * (MAX_SAMPLES + 1))


def test_decoder_drops_only_series_with_invalid_utf8():
    samples = [({"__name__": "node_load1", "instance": host}, 1, 1.0) for host in ("web-?", "web-2")]
    body = bytes(cramjam.snappy.compress_raw(encode_write_request(samples).replace(b"web-?", b"web-\xff")))
    batch = RemoteWriteDecoder("instance", [], 1 << 20).decode(body)
    assert batch.resolve_series(0) == "bad_name"
    assert batch.resolve_series(1).host == "web-2"
