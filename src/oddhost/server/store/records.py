"""The `records` and `layouts` tables: the history for charts, and the log from which detectors are rebuilt.

A layout is a list of metric names, stored once under its hash. A record stores only its layout id and its values.
"""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple, TypedDict

import numpy as np
import polars as pl
from sqlalchemy import Connection, bindparam, func, select, update

from oddhost.core.arrays import Float64Array, Int64Array
from oddhost.core.records import TIME_DTYPE
from oddhost.server.store.database import insert_missing, upsert
from oddhost.server.store.schema import hosts, layouts, records

_VALUE_DTYPE = "<f8"
_ROWS_PER_QUERY = 500
_SELECT_STORED = select(*records.c["time_us", "layout", "readings", "judged", "evaluated_count", "score"]).where(
    records.c.host == bindparam("host")
)
_SELECT_AT_TIMES = _SELECT_STORED.where(records.c.time_us.in_(bindparam("times_us", expanding=True)))
_SELECT_NAMES = select(layouts.c.names).where(layouts.c.id == bindparam("layout_id"))


class RecordRow(TypedDict):
    """A row of the `records` table, by column name."""

    host: str
    time_us: int
    layout: str
    readings: bytes
    judged: bool
    score: float | None
    evaluated_count: int | None


class StoredRecord(NamedTuple):
    """One record of a host. The detector has seen its first `evaluated_count` values; the others arrived late."""

    time_us: int
    names: tuple[str, ...]
    values: Float64Array
    evaluated_count: int
    score: float | None


@dataclass(frozen=True)
class RecordBlock:
    """Consecutive records of one host that have the same metrics. `values` has a row per record."""

    names: tuple[str, ...]
    times_us: Int64Array
    values: Float64Array
    scores: Float64Array


@lru_cache(256)
def compute_layout_id(names: tuple[str, ...]) -> str:
    """Hash an ordered list of metric names to the id under which it is stored."""
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:20]


def encode_values(values: Float64Array) -> bytes:
    """Convert a record's values to the `readings` column."""
    return values.astype(_VALUE_DTYPE).tobytes()


def decode_values(readings: bytes) -> Float64Array:
    """Convert the `readings` column to a read-only array."""
    return np.frombuffer(readings, _VALUE_DTYPE)


def make_record_row(
    host: str, time_us: int, layout_id: str, values: Float64Array, evaluated_count: int, score: float | None
) -> RecordRow:
    """Build a row. Only the first `evaluated_count` values are replayed into a detector."""
    return {
        "host": host,
        "time_us": time_us,
        "layout": layout_id,
        "readings": encode_values(values),
        "judged": evaluated_count > 0,
        "score": score,
        "evaluated_count": evaluated_count if 0 < evaluated_count < len(values) else None,
    }


def save_records(
    connection: Connection, rows: Sequence[RecordRow], names_by_layout_id: Mapping[str, tuple[str, ...]]
) -> None:
    """Insert records and their layouts, replacing the records that have the same host and time."""
    layout_rows = [{"id": layout_id, "names": names} for layout_id, names in names_by_layout_id.items()]
    insert_missing(connection, layouts, layout_rows)
    upsert(connection, records, rows)


def mark_late_layouts(connection: Connection, layout_ids: Collection[str], now_us: int) -> None:
    """Note that late records use these layouts, so that a running `delete_unused_layouts` keeps them."""
    if layout_ids:
        statement = update(layouts).where(layouts.c.id == bindparam("layout_id")).values(late_wall_us=now_us)
        connection.execute(statement, [{"layout_id": layout_id} for layout_id in sorted(layout_ids)])


def exclude_records_after(connection: Connection, host: str, time_us: int) -> None:
    """Mark a host's records after `time_us` as not evaluated, so that they are not replayed."""
    statement = update(records).where(records.c.host == host, records.c.time_us > time_us)
    connection.execute(statement.values(judged=False, evaluated_count=None, score=None))


def get_last_time_us(connection: Connection, host: str, until_us: int) -> int | None:
    """Return the time of a host's last record up to `until_us`, if there is one."""
    query = select(func.max(records.c.time_us)).where(records.c.host == host, records.c.time_us <= until_us)
    last_us: int | None = connection.scalar(query)
    return last_us


def get_metric_names(connection: Connection, layout_id: str) -> tuple[str, ...]:
    """Return the metric names of a layout, in the order of the stored values."""
    return tuple(connection.execute(_SELECT_NAMES, {"layout_id": layout_id}).scalar_one())


def load_current_layouts(connection: Connection) -> dict[str, tuple[str, ...]]:
    """Return the metric names of every host's last record, by layout id."""
    query = select(layouts.c.id, layouts.c.names).where(layouts.c.id.in_(select(hosts.c.layout)))
    return {layout_id: tuple(names) for layout_id, names in connection.execute(query)}


def read_records_at(connection: Connection, host: str, times_us: Collection[int]) -> dict[int, StoredRecord]:
    """Return those of a host's records that have one of these times, by time."""
    sorted_times_us, rows = sorted(times_us), list[Sequence[Any]]()
    for offset in range(0, len(sorted_times_us), _ROWS_PER_QUERY):
        parameters = {"host": host, "times_us": sorted_times_us[offset : offset + _ROWS_PER_QUERY]}
        rows += connection.execute(_SELECT_AT_TIMES, parameters)
    return {record.time_us: record for record in _to_stored_records(connection, rows)}


def iter_records_backwards(connection: Connection, host: str, until_us: int) -> Iterator[StoredRecord]:
    """Yield a host's records up to `until_us`, latest first, fetching a bounded number at a time."""
    query = _SELECT_STORED.order_by(records.c.time_us.desc()).limit(_ROWS_PER_QUERY)
    while rows := connection.execute(query.where(records.c.time_us <= until_us), {"host": host}).all():
        yield from _to_stored_records(connection, rows)
        until_us = rows[-1].time_us - 1


def _to_stored_records(connection: Connection, rows: Iterable[Sequence[Any]]) -> Iterator[StoredRecord]:
    names_by_layout_id: dict[str, tuple[str, ...]] = {}
    for time_us, layout_id, readings, is_evaluated, evaluated_count, score in rows:
        if layout_id not in names_by_layout_id:
            names_by_layout_id[layout_id] = get_metric_names(connection, layout_id)
        names = names_by_layout_id[layout_id]
        evaluated_count = (evaluated_count or len(names)) if is_evaluated else 0
        yield StoredRecord(time_us, names, decode_values(readings), evaluated_count, score)


def read_blocks(
    connection: Connection, host: str, start_us: int, end_us: int, *, evaluated_only: bool = False
) -> Iterator[RecordBlock]:
    """Yield a host's records from `start_us` to `end_us`, both included, in time order.

    With `evaluated_only`, yield only the records and values that the host's detector has seen.
    """
    query = select(*records.c["layout", "evaluated_count", "time_us", "readings", "score"])
    query = query.where(records.c.host == host, records.c.time_us.between(start_us, end_us)).order_by(records.c.time_us)
    rows = connection.execute(query.where(records.c.judged) if evaluated_only else query).all()
    names_by_layout_id: dict[str, tuple[str, ...]] = {}
    for (layout_id, limit), group in groupby(rows, key=lambda row: (row[0], row[1] if evaluated_only else None)):
        if layout_id not in names_by_layout_id:
            names_by_layout_id[layout_id] = get_metric_names(connection, layout_id)
        names = names_by_layout_id[layout_id]
        _, _, times_us, value_bytes, scores = zip(*group, strict=True)
        values = np.frombuffer(bytearray().join(value_bytes), _VALUE_DTYPE).reshape(len(times_us), len(names))
        yield RecordBlock(names[:limit], np.array(times_us), values[:, :limit], np.array(scores, float))


def read_frame(connection: Connection, host: str, start_us: int, end_us: int) -> pl.DataFrame:
    """Return a host's records from `start_us` to `end_us`, both included, as one frame."""
    frames = [
        pl.DataFrame(
            {
                "time": pl.Series(block.times_us).cast(TIME_DTYPE),
                "host": host,
                **dict(zip(block.names, block.values.T, strict=True)),
            }
        )
        for block in read_blocks(connection, host, start_us, end_us)
    ]
    return pl.concat([pl.DataFrame(schema={"time": TIME_DTYPE, "host": pl.String}), *frames], how="diagonal")
