"""A compiled parser for the protobuf messages of remote write 1.0.

    WriteRequest {1: TimeSeries}
    TimeSeries {1: Label, 2: Sample}
    Label {1: name, 2: value}
    Sample {1: double value, 2: int64 milliseconds}

The kernels have no bounds checks, so every read is checked against the end of its message. The protobuf library is too
slow for the ingest path; `python -m benchmarks.remote_write_parser` compares the two.
"""

import secrets
from typing import NamedTuple

import numpy as np

from oddhost.core.arrays import Float64Array, Int64Array, UInt8Array
from oddhost.core.errors import OddhostError
from oddhost.core.jit import compile_kernel
from oddhost.sources.series import MAX_SAMPLES, RequestTooLargeError

MAX_LABELS = 128  # per series
MAX_LABEL_BYTES = 16_384  # per series

# Wire types, and tags, which are field_number << 3 | wire_type.
_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5
_SERIES_TAG = _LABEL_TAG = _LABEL_NAME_TAG = 1 << 3 | _LENGTH_DELIMITED
_SAMPLE_TAG = _LABEL_VALUE_TAG = 2 << 3 | _LENGTH_DELIMITED
_SAMPLE_VALUE_TAG = 1 << 3 | _FIXED64
_SAMPLE_TIME_TAG = 2 << 3 | _VARINT
# Error codes, which the kernels return in place of an offset or a count.
_MALFORMED, _LIMIT_EXCEEDED = -1, -2
# Columns of the output table.
_KEY, _TIME_MS, _VALUE_BITS, _SERIES_START, _SERIES_END = range(5)
_HASH_SEED = secrets.randbits(63)  # random, so that a collision between two series does not outlast the process


class ParsedSamples(NamedTuple):
    """For each sample: the hash of its labels, its time and value, and the byte range of its series in the message."""

    keys: Int64Array
    times_ms: Int64Array
    values: Float64Array
    series_starts: Int64Array
    series_ends: Int64Array


def parse_samples(message: bytes) -> ParsedSamples:
    """Parse the samples of a decompressed WriteRequest, without decoding the labels."""
    table = np.empty((min(len(message) // 2, MAX_SAMPLES), len(ParsedSamples._fields)), np.int64)
    row_count = _parse_request(np.frombuffer(message, np.uint8), _HASH_SEED, table)
    if row_count == _LIMIT_EXCEEDED:
        raise RequestTooLargeError(
            f"the request exceeds the limit of {MAX_SAMPLES:,} samples; lower max_samples_per_send"
        )
    if row_count == _MALFORMED:
        raise OddhostError("the body is not a prometheus.WriteRequest")
    keys, times_ms, value_bits, series_starts, series_ends = table[:row_count].T.copy()
    return ParsedSamples(keys, times_ms, value_bits.view(np.float64), series_starts, series_ends)


def parse_labels(message: bytes, start: int, end: int) -> dict[str, str] | None:
    """Decode the labels of a series that `parse_samples` found, or return None if they exceed the limits.

    Raises UnicodeDecodeError if a label is not UTF-8, as protobuf requires of a string.
    """
    spans = np.empty((MAX_LABELS, 4), np.int64)
    label_count = _find_labels(np.frombuffer(message, np.uint8), start, end, spans)
    if label_count == _LIMIT_EXCEEDED:
        return None
    return {
        message[name_start:name_end].decode(): message[value_start:value_end].decode()
        for name_start, name_end, value_start, value_end in spans[:label_count].tolist()
    }


@compile_kernel
def _read_varint(data: UInt8Array, offset: int, end: int) -> tuple[int, int]:
    """Return the value, and the offset after it or _MALFORMED."""
    value = shift = 0
    while offset < end and shift < 64:
        byte = int(np.int64(data[offset]))
        value |= (byte & 0x7F) << shift
        offset += 1
        shift += 7
        if byte < 0x80:
            return value, offset
    return 0, _MALFORMED


@compile_kernel
def read_field(data: UInt8Array, offset: int, end: int) -> tuple[int, int, int]:
    """Return a field's tag, its numeric value or the offset of its payload, and the offset after it or _MALFORMED."""
    tag, offset = _read_varint(data, offset, end)
    if offset < 0 or not 8 <= tag < 1 << 32:
        return 0, 0, _MALFORMED
    wire_type = tag & 7
    if wire_type == _FIXED64 and end - offset >= 8:
        bits = 0
        for byte_index in range(8):
            bits |= int(np.int64(data[offset + byte_index])) << 8 * byte_index
        return tag, bits, offset + 8
    if wire_type == _FIXED32 and end - offset >= 4:
        return tag, 0, offset + 4
    value, offset = _read_varint(data, offset, end)
    if offset >= 0 and wire_type == _VARINT:
        return tag, value, offset
    if offset >= 0 and wire_type == _LENGTH_DELIMITED and 0 <= value <= end - offset:
        return tag, offset, offset + value
    return 0, 0, _MALFORMED


@compile_kernel
def _parse_label(data: UInt8Array, offset: int, end: int) -> tuple[int, int, int, int]:
    """Return the start and end of a label's name and of its value. The first is _MALFORMED on error."""
    name_start = name_end = value_start = value_end = 0
    while offset < end:
        tag, payload_start, offset = read_field(data, offset, end)
        if offset < 0:
            return _MALFORMED, 0, 0, 0
        if tag == _LABEL_NAME_TAG:
            name_start, name_end = payload_start, offset
        elif tag == _LABEL_VALUE_TAG:
            value_start, value_end = payload_start, offset
    return name_start, name_end, value_start, value_end


@compile_kernel
def _update_hash(key: int, data: UInt8Array, start: int, end: int) -> int:
    state = np.uint64(key) + np.uint64(end - start)
    for word_start in range(start, end, 8):
        word = np.uint64(0)
        for offset in range(word_start, min(word_start + 8, end)):
            word = word << np.uint64(8) | np.uint64(data[np.uint64(offset)])
        state = (state ^ word) * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
        state ^= state >> np.uint64(29)
    return int(np.int64(state))


@compile_kernel
def _parse_sample(data: UInt8Array, offset: int, end: int, row: Int64Array) -> bool:
    """Write a sample's time and value to `row`, and return whether the sample is well-formed."""
    row[_TIME_MS] = row[_VALUE_BITS] = 0
    while 0 <= offset < end:
        tag, value, offset = read_field(data, offset, end)
        if tag == _SAMPLE_TIME_TAG:
            row[_TIME_MS] = value
        elif tag == _SAMPLE_VALUE_TAG:
            row[_VALUE_BITS] = value
    return offset >= 0


@compile_kernel
def _parse_series(data: UInt8Array, start: int, end: int, seed: int, table: Int64Array, first_row: int) -> int:
    """Write a series' samples to `table` from `first_row`, and return the new row count or an error code."""
    offset, row_count, key = start, first_row, seed
    while offset < end:
        tag, payload_start, offset = read_field(data, offset, end)
        if offset < 0 or (tag == _LABEL_TAG and _parse_label(data, payload_start, offset)[0] < 0):
            return _MALFORMED
        if tag == _LABEL_TAG:
            key = _update_hash(key, data, payload_start, offset)
        elif tag == _SAMPLE_TAG:
            if row_count == len(table):
                return _LIMIT_EXCEEDED
            if not _parse_sample(data, payload_start, offset, table[row_count]):
                return _MALFORMED
            row_count += 1
    for row in range(first_row, row_count):
        table[row, _KEY], table[row, _SERIES_START], table[row, _SERIES_END] = key, start, end
    return row_count


@compile_kernel
def _parse_request(data: UInt8Array, seed: int, table: Int64Array) -> int:
    """Write all samples to `table`, and return the row count or an error code."""
    offset = row_count = 0
    while offset < len(data) and row_count >= 0:
        tag, payload_start, offset = read_field(data, offset, len(data))
        if offset < 0:
            return _MALFORMED
        if tag == _SERIES_TAG:
            row_count = _parse_series(data, payload_start, offset, seed, table, row_count)
    return row_count


@compile_kernel
def _find_labels(data: UInt8Array, offset: int, end: int, spans: Int64Array) -> int:
    """Write the byte ranges of a series' labels to `spans`, and return their count or _LIMIT_EXCEEDED."""
    count = total_bytes = 0
    while 0 <= offset < end:
        tag, start, offset = read_field(data, offset, min(end, len(data)))
        if tag == _LABEL_TAG:
            total_bytes += offset - start
            if count == len(spans) or total_bytes > MAX_LABEL_BYTES:
                return _LIMIT_EXCEEDED
            spans[count, 0], spans[count, 1], spans[count, 2], spans[count, 3] = _parse_label(data, start, offset)
            count += 1
    return count
