"""The interface of ingest adapters, and the adapter for data frames.

An adapter decodes the request bodies of one protocol into host records. Its name is stored with each request in the
inbox, so the name of a released adapter must not change.
"""

import io
from collections.abc import Iterable
from itertools import compress
from typing import Any, NamedTuple, Protocol

import numpy as np
import polars as pl

from oddhost.core.arrays import Float64Array
from oddhost.engine.batch import RecordBatch

LIVE_FRAME_ADAPTER_NAME = "records"
BACKFILL_FRAME_ADAPTER_NAME = "backfill"


class HostRecord(NamedTuple):
    """The metric values of one host at one time. NaN marks a missing value."""

    host: str
    time_us: int
    names: tuple[str, ...]
    values: Float64Array
    backfilled: bool = False
    is_contiguous: bool = False
    """Whether the adapter knows that no record precedes this one since the host's last, however long the gap."""
    sender: tuple[str, ...] = ()
    """Identifies the sender, where an adapter combines several."""
    is_final: bool = False
    """Whether the adapter has already merged and ordered the host's senders, so that the record need not wait."""
    request_key: str | None = None
    """Identifies the record's request, if its receipt reports what became of the records."""
    has_samples: bool = False
    """Whether the values were computed from samples, so that NaN is a rate that is not known yet."""
    has_replicas: bool = False
    """Whether other senders report the same machine, so that a stored record may already cover its interval."""


class IngestAdapter(Protocol):
    """A decoder for one protocol, with a buffer of the records that are not yet complete.

    After a restart, the bodies that are still in the inbox are decoded and added again, with their original arrival
    times.
    """

    def decode(self, body: bytes) -> Any:
        """Decode a request body into a payload, or raise OddhostError if the body is invalid.

        This runs in the request's thread, before the body is stored.
        """

    def estimate_size(self, payload: Any) -> int:
        """Return the memory that a payload occupies, in bytes. It counts towards the backlog limit."""

    def add_payload(self, payload: Any, arrived_us: int) -> None:
        """Buffer a payload. This runs in the worker thread, in the order in which the bodies were stored."""

    def pop_ready_records(self, now_us: int) -> Iterable[HostRecord]:
        """Remove and return the records that are ready. Every record is ready within the grace period."""


class CompleteRecordAdapter:
    """Base class of the adapters whose payloads hold complete records, which are ready as soon as they are added."""

    def __init__(self) -> None:
        self._ready_records: list[HostRecord] = []

    def pop_ready_records(self, now_us: int) -> list[HostRecord]:
        records, self._ready_records = self._ready_records, []
        return records


class FrameAdapter(CompleteRecordAdapter):
    """The adapter for data frames, such as those polled from Prometheus. Only `encode_frame` writes its bodies."""

    def __init__(self, *, backfill: bool = False) -> None:
        super().__init__()
        self._backfill = backfill

    def decode(self, body: bytes) -> pl.DataFrame:
        return pl.read_ipc(io.BytesIO(body))

    def estimate_size(self, payload: pl.DataFrame) -> int:
        return int(payload.estimated_size())

    def add_payload(self, payload: pl.DataFrame, arrived_us: int) -> None:
        batch = RecordBatch.from_frame(payload, None)
        times_us = batch.times_us.tolist()
        for host, rows in batch.group_rows_by_host(payload["host"].to_list()).items():
            # In a frame of many hosts, most columns may belong to other hosts.
            values = batch.values[rows]
            has_value = np.count_nonzero(~np.isnan(values), axis=0) > 0
            names = batch.names if has_value.all() else tuple(compress(batch.names, has_value))
            self._ready_records += (
                HostRecord(host, times_us[row], names, row_values, self._backfill)
                for row, row_values in zip(rows.tolist(), values[:, has_value], strict=True)
            )


def encode_frame(records: pl.DataFrame) -> bytes:
    """Encode a frame of records as a request body for `FrameAdapter`."""
    body = io.BytesIO()
    records.write_ipc(body, compression="lz4")
    return body.getvalue()


def create_frame_adapters() -> dict[str, IngestAdapter]:
    """Create the adapters that every service has, by name."""
    return {LIVE_FRAME_ADAPTER_NAME: FrameAdapter(), BACKFILL_FRAME_ADAPTER_NAME: FrameAdapter(backfill=True)}
