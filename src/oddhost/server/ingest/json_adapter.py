"""Records sent as a JSON array.

Each record keeps its own metric names, so hosts without common metrics cost no more than hosts with the same ones.
`parse_records` validates a request, `encode_records` converts it for the inbox, and `JsonAdapter` decodes that form.
"""

import io
import json
from typing import Any

import numpy as np
import polars as pl
from pydantic_core import from_json

from oddhost.core.errors import OddhostError
from oddhost.core.records import TIME_DTYPE
from oddhost.server.ingest.adapters import CompleteRecordAdapter, HostRecord
from oddhost.server.ingest.reorder_buffer import MAX_NAME_LENGTH, is_valid_name
from oddhost.sources.errors import CellError, quote_value
from oddhost.sources.tabular.jsonlines import mask_outside_strings
from oddhost.sources.text import view_as_array
from oddhost.sources.timestamps import TimestampParser
from oddhost.sources.timezones import convert_to_utc

ADAPTER_NAME = "json"
MAX_RECORDS_PER_REQUEST = 500_000
_VALUE_TYPES = frozenset({float, int, bool, type(None)})
_NAME_RULE = f"must be text of 1 to {MAX_NAME_LENGTH} characters, without NUL"
_RECORD_OVERHEAD_BYTES = 300

_MetricNames = tuple[str, ...]


def parse_records(body: bytes, timezone: str | None) -> list[HostRecord]:
    """Parse a request body, or raise OddhostError that names the first invalid record.

    `timezone` applies to the times that have no UTC offset.
    """
    _check_record_count(body)
    try:
        objects = from_json(body.decode("utf-8-sig"))
    except ValueError as error:
        raise OddhostError(f"the body is not valid JSON: {error}") from None
    if not isinstance(objects, list):
        raise OddhostError('the body must be an array of records, such as [{"time": ..., "host": ..., "cpu": 0.5}]')
    if not objects:
        return []
    try:
        times_us = _parse_times([_pop_time(row, fields) for row, fields in enumerate(objects)], timezone)
        valid_names: dict[_MetricNames, _MetricNames] = {}
        return [_parse_record(row, fields, times_us[row], valid_names) for row, fields in enumerate(objects)]
    except CellError as error:
        raise OddhostError(f"record {error.row} (counted from 0): {error}") from None


def _check_record_count(body: bytes) -> None:
    """Count arrays and objects before parsing, because an empty one takes 30 times its text in memory."""
    is_opening_bracket = view_as_array(body) | 0x20 == ord("{")  # this bit maps "[" to "{"
    max_count = MAX_RECORDS_PER_REQUEST + 1
    if (
        np.count_nonzero(is_opening_bracket) > max_count
        and np.count_nonzero(is_opening_bracket & mask_outside_strings(body)) > max_count
    ):
        raise OddhostError(f"a request may hold at most {MAX_RECORDS_PER_REQUEST:,} records, each a flat object")


def _pop_time(row: int, fields: Any) -> str:
    if not isinstance(fields, dict):
        raise CellError(row, "is not an object")
    if type(time := fields.pop("time", None)) not in (str, int, float):
        raise CellError(row, "needs a `time`, as ISO 8601 text or seconds since 1970")
    return str(time)


def _parse_times(texts: list[str], timezone: str | None) -> list[int]:
    times, is_utc = TimestampParser(None).parse(pl.Series(texts))
    converted_times = convert_to_utc(times.clone().scatter(is_utc.arg_true(), None), timezone)
    return converted_times.fill_null(times.cast(TIME_DTYPE)).to_physical().to_list()


def _parse_record(
    row: int, fields: dict[str, Any], time_us: int, valid_names: dict[_MetricNames, _MetricNames]
) -> HostRecord:
    """Build a record. `valid_names` interns the tuples of metric names that have been validated."""
    host = fields.pop("host", None)
    if type(host) not in (str, int) or not is_valid_name(str(host)):
        raise CellError(row, f"`host` {_NAME_RULE}")
    if not (names := tuple(fields)):
        raise CellError(row, "has no metrics")
    if names not in valid_names and not all(map(is_valid_name, names)):
        raise CellError(row, f"a metric's name {_NAME_RULE}")
    if not _VALUE_TYPES.issuperset(map(type, fields.values())):
        name = next(name for name, value in fields.items() if type(value) not in _VALUE_TYPES)
        raise CellError(row, f"metric {quote_value(name)} is {quote_value(fields[name])}, not a number or null")
    try:
        values = np.array([*fields.values()], float)
    except OverflowError:
        raise CellError(row, "has a number that is too large") from None
    return HostRecord(str(host), time_us, valid_names.setdefault(names, names), values)


def encode_records(records: list[HostRecord], request_key: str | None = None) -> bytes:
    """Encode records for the inbox, in a form that is far smaller than the request and fast to decode.

    The first line is JSON: the distinct lists of metric names; for each record its host, time and list index; and
    `request_key`. All values follow as one Arrow IPC column.
    """
    layout_indices: dict[_MetricNames, int] = {}
    rows = [
        (record.host, record.time_us, layout_indices.setdefault(record.names, len(layout_indices)))
        for record in records
    ]
    body = io.BytesIO()
    body.write(json.dumps([list(layout_indices), rows, request_key]).encode() + b"\n")
    pl.DataFrame({"value": np.concatenate([record.values for record in records])}).write_ipc(body, compression="lz4")
    return body.getvalue()


class JsonAdapter(CompleteRecordAdapter):
    """The adapter for the bodies that `encode_records` writes."""

    def decode(self, body: bytes) -> list[HostRecord]:
        header, _, arrow_bytes = body.partition(b"\n")
        name_lists, rows, *keys = json.loads(header)
        request_key = keys[0] if keys else None  # version 0.1.0 stored none
        layouts = [tuple(names) for names in name_lists]
        values = pl.read_ipc(io.BytesIO(arrow_bytes)).to_series().to_numpy()
        records, offset = [], 0
        for host, time_us, layout_index in rows:
            names = layouts[layout_index]
            records.append(
                HostRecord(host, time_us, names, values[offset : offset + len(names)], request_key=request_key)
            )
            offset += len(names)
        return records

    def estimate_size(self, payload: list[HostRecord]) -> int:
        return sum(_RECORD_OVERHEAD_BYTES + record.values.nbytes for record in payload)

    def add_payload(self, payload: list[HostRecord], arrived_us: int) -> None:
        self._ready_records += payload
