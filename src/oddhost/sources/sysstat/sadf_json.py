"""Parse the output of `sadf -j`, sample by sample, so that files may be concatenated or truncated."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl

from oddhost.core.errors import InputError
from oddhost.sources.errors import emit_warning
from oddhost.sources.sysstat.activities import get_input_columns
from oddhost.sources.sysstat.sections import ActivitySection, reject_rows
from oddhost.sources.text import read_text

_KEYS_BY_ACTIVITY = {
    "cpu": ("cpu-load", "cpu-load-all"),
    "load": ("queue",),
    "tasks": ("process-and-context-switch",),
    "interrupts": ("interrupts",),
    "pressure": ("psi-cpu", "psi-io", "psi-mem"),
    "memory": ("memory",),
    "swap": ("memory", "swap-pages"),
    "paging": ("paging",),
    "io": ("io", "io-reads", "io-writes"),
    "disk": ("disk",),
    "fs": ("filesystems",),
    "kernel": ("kernel",),
    "net": ("net-dev", "net-edev"),
    "softnet": ("softnet",),
    "sockets": ("net-sock",),
    "tcp": ("net-tcp", "net-etcp"),
    "udp": ("net-udp",),
    "nfs": ("net-nfs",),
    "nfsd": ("net-nfsd",),
}
_CONTAINER_KEYS = ("network", "psi", "io")
_DEVICE_KEYS = ("cpu", "intr", "disk-device", "iface", "filesystem", "mountpoint")
# By parent key and column, the JSON keys that cannot be derived from the column name.
_IRREGULAR_KEYS = {
    "memory": {"kbinact": "inactive"},
    "interrupts": {"intr/s": "value"},
    "psi-cpu": {"%scpu": "some_avg"},
    "psi-io": {"%sio": "some_avg", "%fio": "full_avg"},
    "psi-mem": {"%smem": "some_avg", "%fmem": "full_avg"},
}
_HOST_OR_SAMPLES = re.compile(r'"nodename"\s*:\s*(?=")|(?P<samples>"statistics"\s*:\s*\[)')
_SAMPLE_SEPARATOR = re.compile(r"[\s,]*(?=\{)")
_END_OF_SAMPLES = re.compile(r"\s*\]")


def parse_sections(path: Path, source: str, *, warn_if_truncated: bool = True) -> Iterator[ActivitySection]:
    """Parse a file into one section for each activity and set of columns."""
    tables: dict[tuple[str, tuple[str, ...]], list[tuple[Any, ...]]] = defaultdict(list)
    # sadf copies comments verbatim, so they may be in any encoding.
    samples = _parse_samples(read_text(path, source, errors="replace"), source, warn_if_truncated)
    for line_number, host, sample in samples:
        try:
            common_fields = (line_number, host, *_parse_timestamp(sample["timestamp"]))
            for activity, columns, values in _extract_rows(sample):
                tables[activity, columns].append(common_fields + values)
        except (KeyError, TypeError, AttributeError):
            raise InputError(source, "the sample is not in the format of sadf -j", line_number) from None
    for (activity, columns), table in tables.items():
        schema = {"line": pl.Int64} | dict.fromkeys(("host", "timestamp", "zone", *columns), pl.String)
        try:
            rows = pl.DataFrame(table, schema=schema, orient="row")
        except UnicodeEncodeError as error:
            line_number = next(row[0] for row in table if error.object in row)
            raise InputError(source, "the sample has an escape for a lone surrogate", line_number) from None
        rows = rows.with_columns(time=pl.col("timestamp").str.to_datetime("%F %T", time_unit="us", strict=False))
        reject_rows(rows.filter(pl.col("time").is_null()), source, "is not a time in sadf's format", "timestamp")
        yield ActivitySection(activity, rows)


def _parse_samples(text: str, source: str, warn_if_truncated: bool) -> Iterator[tuple[int, str, dict[str, Any]]]:
    """Yield the line number, the host and the object of each sample."""
    # Numbers stay text, as in the other formats, and are converted column by column.
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
    host, offset = None, 0
    line_number, line_number_offset = 1, 0
    try:
        while marker := _HOST_OR_SAMPLES.search(text, offset):
            offset = marker.end()
            if not marker["samples"]:
                host, offset = decoder.raw_decode(text, offset)
                continue
            while separator := _SAMPLE_SEPARATOR.match(text, offset):
                line_number += text.count("\n", line_number_offset, separator.end())
                line_number_offset = separator.end()
                if not host:
                    raise InputError(source, "the sample has no nodename before it", line_number)
                sample, offset = decoder.raw_decode(text, separator.end())
                if sample:
                    yield line_number, host, sample
            if not _END_OF_SAMPLES.match(text, offset):
                raise json.JSONDecodeError("Expecting a sample", text, offset)
    except RecursionError:
        raise InputError(source, "the sample is nested too deeply", line_number) from None
    except json.JSONDecodeError as error:
        if _is_complete(text) or _HOST_OR_SAMPLES.search(text, offset):
            raise InputError(source, f"not valid JSON: {error.msg}", error.lineno) from None
    if warn_if_truncated and not _is_complete(text):
        emit_warning(source, "is truncated; read the samples before that point")


def _is_complete(text: str) -> bool:
    return "".join(text[-200:].split()).endswith(("]}]}}", '"}]}}'))


def _parse_timestamp(timestamp: dict[str, str]) -> tuple[str, str]:
    """Return the date and time as one text, and the name of the zone."""
    zone = timestamp.get("tz", "UTC" if timestamp.get("utc") == "1" else "")
    return f"{timestamp['date']} {timestamp['time']}", str(zone)


def _extract_rows(sample: dict[str, Any]) -> Iterator[tuple[str, tuple[str, ...], tuple[str, ...]]]:
    """Yield the activity, the columns and the values of each object in a sample."""
    members = dict(sample)
    for container_key in _CONTAINER_KEYS:
        members.update(sample.get(container_key, {}).items())
    for activity, parent_keys in _KEYS_BY_ACTIVITY.items():
        for parent_key in parent_keys:
            member = members.get(parent_key, [])
            for item in member if isinstance(member, list) else [member]:
                columns, keys = _map_columns_to_keys(activity, parent_key, tuple(item))
                if columns:
                    yield activity, columns, tuple(str(item[key] or "") for key in keys)


@cache
def _map_columns_to_keys(
    activity: str, parent_key: str, keys: tuple[str, ...]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return an object's columns and their keys, such as `memfree` for kbmemfree and `util-percent` for %util."""
    key_by_column = next(({"device": key} for key in keys if key in _DEVICE_KEYS), {})
    for column in get_input_columns(activity):
        stem = column.removeprefix("kb").removeprefix("%").removesuffix("/s")
        regular_keys = (column, f"{stem}-percent", stem) if column.startswith("%") else (column, stem)
        irregular_key = _IRREGULAR_KEYS.get(parent_key, {}).get(column)
        if key := next((key for key in ([irregular_key] if irregular_key else regular_keys) if key in keys), None):
            key_by_column[column] = key
    return tuple(key_by_column), tuple(key_by_column.values())
