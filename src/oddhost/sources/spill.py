"""An external sort: buffer parsed chunks in memory or on disk, and return them merged in time windows."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain, groupby, pairwise
from pathlib import Path

import numpy as np
import polars as pl

from oddhost.core.errors import InputError
from oddhost.core.records import KEY_COLUMNS
from oddhost.sources import limits
from oddhost.sources.errors import check_name_length, get_max_length, quote_value
from oddhost.sources.merging import ChunkMerger, ConflictTracker, RecordChunk

MAX_BUFFER_BYTES = 16 << 20
MIN_HOSTS_PER_GROUP = 8  # enough to keep several threads busy

_SEGMENTS_PER_WINDOW = 32
_MIN_SEGMENT_ROWS = 256
_COUNTED_SERIES_PER_HOST = 16
_MAX_SPLIT_CELL_FRACTION = 0.8  # A split that saves fewer cells does not repay the overhead of another frame.
_MAX_TIME_US = np.iinfo(np.int64).max


class HostGrouper:
    """Groups the hosts whose records are adjacent in the input, so that a group can be read back on its own."""

    def __init__(self) -> None:
        self._group_by_host: dict[str, int] = {}
        self._current_group = 0
        self._current_group_size = 0

    def assign_groups(self, hosts: pl.Series) -> None:
        """Assign a group to each new host in the host column of the next part of the input."""
        distinct_hosts = hosts.unique(maintain_order=True)
        if not (new_hosts := [host for host in distinct_hosts if host not in self._group_by_host]):
            return
        # If known and new hosts are interleaved, another group would only fragment the data.
        is_separable = len(distinct_hosts) <= MIN_HOSTS_PER_GROUP or hosts.is_in(new_hosts).sum() > len(hosts) / 4
        if is_separable and self._current_group_size >= MIN_HOSTS_PER_GROUP:
            self._current_group += 1
            self._current_group_size = 0
        self._current_group_size += len(new_hosts)
        self._group_by_host |= dict.fromkeys(new_hosts, self._current_group)

    def split_by_group(self, frame: pl.DataFrame) -> Iterator[tuple[int, pl.DataFrame]]:
        """Yield each group's number and its rows, in their original order."""
        hosts_by_group: dict[int, list[str]] = {}
        for host in frame["host"].unique(maintain_order=True):
            hosts_by_group.setdefault(self._group_by_host[host], []).append(host)
        for group, hosts in hosts_by_group.items():
            yield group, frame.filter(frame["host"].is_in(hosts)) if len(hosts_by_group) > 1 else frame


@dataclass(frozen=True, slots=True)
class SpillSegment:
    """A time range of one chunk, stored in the spill file as an Arrow IPC stream."""

    chunk_index: int
    group: int
    first_us: int
    last_us: int
    offset: int
    length: int


class SpillBuffer:
    """Collects chunks, and implements `Recording` on them.

    Parameters
    ----------
    spill_path : Path or None
        File that receives the chunks whenever they exceed MAX_BUFFER_BYTES. With None, everything stays in memory.
    conflicts : ConflictTracker or None, default=None
        Receives the conflicting values. None creates a new tracker.
    """

    def __init__(self, spill_path: Path | None, conflicts: ConflictTracker | None = None) -> None:
        self._spill_path = spill_path
        self._conflicts = conflicts or ConflictTracker()
        self._chunks: list[RecordChunk] = []
        self._buffered_bytes = 0
        self._spilled_chunks: list[tuple[str, bool]] = []  # source and is_long, by chunk index
        self._segments: list[SpillSegment] = []
        self._grouper = HostGrouper()
        self._metric_ranks: dict[str, int] = {}
        self._uncounted_chunks: list[RecordChunk] = []
        self._series_counts = pl.DataFrame(schema={"host": pl.String, "metric": pl.String, "len": pl.Int64})

    @property
    def total(self) -> int:
        """The approximate number of records."""
        return sum(self.hosts.values())

    @property
    def hosts(self) -> dict[str, int]:
        """The approximate number of records of each host: the value count of its most frequent metric."""
        self._update_series_counts()
        return dict(self._series_counts.group_by("host").agg(pl.col("len").max()).iter_rows())

    def add(self, chunk: RecordChunk) -> None:
        """Add a chunk, and spill the buffer if it is full."""
        if chunk.frame.is_empty():
            return
        check_name_length(chunk.source, get_max_length(chunk.frame["host"]))
        chunk = chunk.drop_repeated_rows()
        metrics, ranks = chunk.get_metric_names(), self._metric_ranks
        if len(metrics) > limits.MAX_COLUMNS:
            _check_record_widths(chunk)
        for name in chain(chunk.metric_order, metrics):
            ranks.setdefault(name, len(ranks))
        self._conflicts.value_counts[chunk.source] += chunk.count_values()
        self._chunks.append(chunk)
        if self._spill_path:
            self._uncounted_chunks.append(chunk)
            self._buffered_bytes += _estimate_bytes(chunk.frame)
            if self._buffered_bytes > MAX_BUFFER_BYTES:
                self._flush(self._spill_path)

    def build_frame(self) -> pl.DataFrame:
        """Return all records of a buffer without a `spill_path` as one frame, with a column for every metric."""
        merger, metrics = ChunkMerger(self._chunks), list(self._metric_ranks)
        max_cells = limits.READ_CELLS.compute_maximum(sum(chunk.count_values() for chunk in self._chunks))
        if merger.keys.height * len(metrics) > max_cells:
            raise InputError(
                self._chunks[0].source,
                f"one frame of {merger.keys.height:,} records and {len(metrics):,} metrics exceeds the limit of "
                f"{max_cells:,} cells, and would be mostly null; use oddhost.sources.stream or `oddhost scan`, "
                "whose frames have only the metrics that are present at the time",
            )
        records = merger.build_records(metrics, self._conflicts)
        self._conflicts.report()
        return records

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return self._generate_frames(by_group=False)

    def group_by_group(self) -> Iterator[pl.DataFrame]:
        """Yield all records of one group of hosts before those of the next group."""
        return self._generate_frames(by_group=True)

    def _generate_frames(self, *, by_group: bool) -> Iterator[pl.DataFrame]:
        if self._spill_path and self._segments:
            self._flush(self._spill_path)
            segments_by_group: dict[int, list[SpillSegment]] = {}
            for segment in self._segments:
                segments_by_group.setdefault(segment.group if by_group else 0, []).append(segment)
            for segments in segments_by_group.values():
                for chunks in self._load_windows(self._spill_path, segments):
                    yield from self._merge_chunks(chunks, by_group=by_group)
        elif self._chunks:
            yield from self._merge_chunks(self._chunks, by_group=by_group)
        self._conflicts.report()

    def _update_series_counts(self) -> None:
        if self._uncounted_chunks:
            series = pl.concat(map(_get_series_keys, self._uncounted_chunks), rechunk=True)
            counts = series.group_by("host", "metric").agg(pl.len().cast(pl.Int64))
            counts = pl.concat([self._series_counts, counts]).group_by("host", "metric").sum()
            # Only the most frequent series matter, and the number of short-lived ones is unbounded.
            counts = counts.sort("len", "metric", descending=True)
            self._series_counts = counts.group_by("host").head(_COUNTED_SERIES_PER_HOST)
            self._uncounted_chunks = []

    def _merge_chunks(self, chunks: list[RecordChunk], *, by_group: bool) -> Iterator[pl.DataFrame]:
        """Merge chunks, bisecting them by host or time if the dense result would be too large or mostly null."""
        merger, metrics = ChunkMerger(chunks), _collect_metrics(chunks)
        if halves := _bisect_chunks(chunks, merger.keys, len(metrics), by_group=by_group):
            del merger, metrics
            for half in halves:
                yield from self._merge_chunks(half, by_group=by_group)
            return
        if len(metrics) > limits.MAX_COLUMNS:
            time, host = merger.keys.row(0)
            raise _make_record_width_error(chunks[-1].source, time, host, len(metrics))
        yield merger.build_records(sorted(metrics, key=self._metric_ranks.__getitem__), self._conflicts)

    def _flush(self, spill_path: Path) -> None:
        self._update_series_counts()
        if self._chunks:
            self._grouper.assign_groups(pl.concat(chunk.frame["host"] for chunk in self._chunks))
        runs = groupby(self._chunks, lambda chunk: (chunk.source, chunk.is_long, chunk.frame.columns))
        with spill_path.open("ab") as file:
            for (source, is_long, _), run in runs:
                combined = pl.concat((chunk.frame for chunk in run), rechunk=True)
                for group, frame in self._grouper.split_by_group(combined):
                    self._segments += _write_segments(file, frame, len(self._spilled_chunks), group)
                    self._spilled_chunks.append((source, is_long))
        self._chunks, self._buffered_bytes = [], 0

    def _load_windows(self, spill_path: Path, segments: list[SpillSegment]) -> Iterator[list[RecordChunk]]:
        """Yield the chunks of consecutive time windows, each of about MAX_BUFFER_BYTES."""
        firsts_us, lasts_us, lengths = np.array([(item.first_us, item.last_us, item.length) for item in segments]).T
        order = np.argsort(firsts_us)
        _, window_first_indices = np.unique(np.cumsum(lengths[order]) // MAX_BUFFER_BYTES, return_index=True)
        window_starts_us = np.unique(firsts_us[order[window_first_indices]]).tolist()
        with spill_path.open("rb") as file:
            for start_us, end_us in pairwise([*window_starts_us, _MAX_TIME_US]):
                overlapping = (segments[i] for i in np.flatnonzero((firsts_us < end_us) & (lasts_us >= start_us)))
                chunks = []
                for chunk_index, run in groupby(overlapping, lambda segment: segment.chunk_index):
                    frame = pl.concat(_load_segment(file, segment, start_us, end_us) for segment in run)
                    if frame.height:
                        chunks.append(RecordChunk(frame, *self._spilled_chunks[chunk_index]))
                yield chunks


def _collect_metrics(chunks: list[RecordChunk]) -> set[str]:
    return set().union(*(chunk.get_metric_names() for chunk in chunks))


def _bisect_chunks(
    chunks: list[RecordChunk], keys: pl.DataFrame, metric_count: int, *, by_group: bool
) -> list[list[RecordChunk]] | None:
    """Return the two halves of the chunks with the merged `keys`, or None if they should become one frame."""
    cell_count, hosts, times = keys.height * metric_count, keys["host"], keys["time"]
    is_too_large = metric_count > limits.MAX_COLUMNS or 8 * cell_count > 4 * MAX_BUFFER_BYTES
    is_sparse = cell_count > max(MAX_BUFFER_BYTES // 64, 4 * sum(map(_count_present_values, chunks)))
    if not (is_too_large or is_sparse):
        return None
    has_several_hosts = hosts[0] != hosts[-1]
    if by_group and is_sparse and has_several_hosts:
        return _split_chunks(chunks, pl.col("host") < _find_median_value(hosts), drop_null_columns=True)
    if times.min() == times.max():
        if not (is_too_large and has_several_hosts):
            return None
        return _split_chunks(chunks, pl.col("host") < _find_median_value(hosts), drop_null_columns=True)
    is_early = pl.col("time") < _find_median_value(times)
    halves = _split_chunks(chunks, is_early, drop_null_columns=is_sparse or metric_count > limits.MAX_COLUMNS)
    if is_too_large:
        return halves
    early_count = keys.filter(is_early).height
    early_width, late_width = (len(_collect_metrics(half)) for half in halves)
    split_cell_count = early_count * early_width + (keys.height - early_count) * late_width
    return halves if split_cell_count < _MAX_SPLIT_CELL_FRACTION * cell_count else None


def _split_chunks(chunks: list[RecordChunk], is_first: pl.Expr, *, drop_null_columns: bool) -> list[list[RecordChunk]]:
    halves: list[list[RecordChunk]] = [[], []]
    for chunk in chunks:
        mask = chunk.frame[KEY_COLUMNS].select(is_first).to_series()
        for half, is_selected in zip(halves, (mask, ~mask), strict=True):
            if is_selected.any():
                part = chunk if is_selected.all() else replace(chunk, frame=chunk.frame.filter(is_selected))
                half.append(part.drop_null_columns() if drop_null_columns else part)
    return halves


def _count_present_values(chunk: RecordChunk) -> int:
    null_count = 0 if chunk.is_long else sum(column.null_count() for column in chunk.frame.get_columns())
    return chunk.count_values() - null_count


def _check_record_widths(chunk: RecordChunk) -> None:
    """Reject a long chunk with a record of too many metrics at once, and not only when it is merged."""
    if chunk.is_long:
        widths = chunk.frame.group_by(KEY_COLUMNS, maintain_order=True).agg(pl.col("metric").n_unique())
        if (too_wide := widths.filter(pl.col("metric") > limits.MAX_COLUMNS)).height:
            raise _make_record_width_error(chunk.source, *too_wide.row(0))


def _make_record_width_error(source: str, time: datetime, host: str, metric_count: int) -> InputError:
    cause = f"{quote_value(host)} has {metric_count:,} metrics at {time:%Y-%m-%d %H:%M:%S} UTC"
    return InputError(source, f"{cause}; the limit for one host at one time is {limits.MAX_COLUMNS:,}")


def _get_series_keys(chunk: RecordChunk) -> pl.DataFrame:
    """Return each row's host and metric. In a wide chunk, one metric represents all of them."""
    if chunk.is_long:
        return chunk.frame[["host", "metric"]]
    metric = pl.Series("metric", [min(chunk.get_metric_names(), default="")]).new_from_index(0, chunk.frame.height)
    return pl.DataFrame([chunk.frame["host"], metric])


def _find_median_value(column: pl.Series) -> pl.Expr:
    distinct = column.unique().sort()
    return pl.lit(distinct[len(distinct) // 2], column.dtype)


def _estimate_bytes(frame: pl.DataFrame) -> int:
    return 8 * frame.height * (frame.width + 2)


def _write_segments(file: io.BufferedWriter, frame: pl.DataFrame, chunk_index: int, group: int) -> list[SpillSegment]:
    if not frame["time"].is_sorted():
        frame = frame.sort("time", maintain_order=True)
    row_count = frame.height * MAX_BUFFER_BYTES // _SEGMENTS_PER_WINDOW // _estimate_bytes(frame)
    segments = []
    # Each segment repeats the column names, so a very wide frame needs a minimum number of rows per segment.
    for part in frame.iter_slices(max(_MIN_SEGMENT_ROWS, row_count)):
        data = part.write_ipc_stream(None, compat_level=pl.CompatLevel.oldest()).getvalue()
        times_us = part["time"].to_physical()
        segments.append(SpillSegment(chunk_index, group, times_us[0], times_us[-1], file.tell(), len(data)))
        file.write(data)
    return segments


def _load_segment(file: io.BufferedReader, segment: SpillSegment, start_us: int, end_us: int) -> pl.DataFrame:
    file.seek(segment.offset)
    frame = pl.read_ipc_stream(file.read(segment.length))
    if start_us <= segment.first_us and segment.last_us < end_us:
        return frame
    return frame.filter(frame["time"].to_physical().is_between(start_us, end_us, closed="left"))
