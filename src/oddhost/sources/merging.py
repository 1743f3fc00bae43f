"""Merge chunks from any number of files into one frame that is unique by host and time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from oddhost.core.arrays import Float64Array, Int64Array
from oddhost.core.errors import InputError
from oddhost.core.records import KEY_COLUMNS
from oddhost.core.text import format_count
from oddhost.sources.errors import emit_warning, quote_value

# A file that exceeds both limits does not merely repeat samples: the meaning of its rows was misinterpreted.
_MAX_CONFLICT_COUNT = 100
_MAX_CONFLICT_FRACTION = 0.25
_MIN_REPEATED_ROWS = 50_000
_SAMPLE_ROWS = 1000


@dataclass(frozen=True)
class RecordChunk:
    """Records from one source, in any order.

    A wide frame has the columns `time`, `host` and one per metric. A long one has `time`, `host`, `metric` and `value`.
    `metric_order` sets the order of the source's metrics, if that is not the order in which they occur.
    """

    frame: pl.DataFrame
    source: str
    is_long: bool = False
    is_sysstat: bool = False
    metric_order: Sequence[str] = ()

    def get_metric_names(self) -> list[str]:
        """Return the names of the metrics, in order of first occurrence."""
        return self.frame["metric"].unique(maintain_order=True).to_list() if self.is_long else self.frame.columns[2:]

    def count_values(self) -> int:
        """Count the metric values, including nulls."""
        return self.frame.height * (1 if self.is_long else self.frame.width - 2)

    def drop_null_columns(self) -> "RecordChunk":
        """Return the chunk without the metric columns that have no value."""
        columns = self.frame.get_columns()
        metrics = [column for column in columns[2:] if self.is_long or column.null_count() < len(column)]
        return self if len(metrics) == len(columns) - 2 else replace(self, frame=pl.DataFrame(columns[:2] + metrics))

    def drop_repeated_rows(self) -> "RecordChunk":
        """Return the chunk without duplicate rows, if a sample shows that it consists mostly of them.

        Rows with equal times are merged at once, so a compressed file of one repeated row would exhaust memory.
        """
        if self.frame.height < _MIN_REPEATED_ROWS:
            return self
        keys = self.frame[self.frame.columns[: 3 if self.is_long else 2]]
        if keys.sample(_SAMPLE_ROWS, seed=0).n_unique() > 0.95 * _SAMPLE_ROWS:
            return self
        return replace(self, frame=self.frame.unique(maintain_order=True))


class ConflictTracker:
    """Counts the values that were dropped because a different one with the same host, time and metric came first.

    Attributes
    ----------
    value_counts : Counter of str
        Number of values read from each source. The caller maintains it.
    """

    def __init__(self) -> None:
        self.value_counts: Counter[str] = Counter()
        self._conflict_counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, source: str, count: int, example: str) -> None:
        """Record `count` conflicts in `source`, and raise InputError if it now has too many."""
        self._conflict_counts[source] += count
        example = self._examples.setdefault(source, example)
        if self._conflict_counts[source] > max(_MAX_CONFLICT_COUNT, _MAX_CONFLICT_FRACTION * self.value_counts[source]):
            advice = "if these are several hosts, they need a host column (--host-column)"
            raise InputError(source, f"many values conflict with earlier ones, such as {example}; {advice}")

    def report(self) -> None:
        """Emit a warning for each source with conflicts, and reset the counts for another pass over the records."""
        conflict_counts, self._conflict_counts = self._conflict_counts, Counter()
        for source, count in conflict_counts.items():
            cause = f"{format_count(count, 'conflicting value')} dropped in favour of the first read"
            emit_warning(source, f"{cause}, such as {self._examples[source]}")


class ChunkMerger:
    """Merges chunks in two steps: the constructor computes the keys, and `build_records` the values.

    Attributes
    ----------
    keys : polars.DataFrame
        The `time` and `host` of the merged records, sorted by host and time.
    """

    def __init__(self, chunks: list[RecordChunk]) -> None:
        self._chunks = chunks
        keys = pl.concat((chunk.frame[KEY_COLUMNS] for chunk in chunks), rechunk=True)
        host_codes = keys["host"].cast(pl.Enum(keys["host"].unique().sort())).to_physical().to_numpy()
        times_us = keys["time"].to_physical().to_numpy()
        # Each host's times are usually in order already, and then one radix sort is enough.
        self._order = np.argsort(host_codes, kind="stable")
        is_same_host = np.diff(host_codes[self._order]) == 0
        if (np.diff(times_us[self._order])[is_same_host] < 0).any():
            self._order = np.lexsort((times_us, host_codes))
        self._is_new_key = np.append(True, ~is_same_host | (np.diff(times_us[self._order]) != 0))
        self.keys: pl.DataFrame = keys[self._order[self._is_new_key]]

    def build_records(self, metrics: list[str], conflicts: ConflictTracker) -> pl.DataFrame:
        """Build the merged frame, with one column for each of `metrics`, and add dropped values to `conflicts`."""
        if self._is_new_key.all() and not any(chunk.is_long for chunk in self._chunks):
            values = pl.concat((chunk.frame for chunk in self._chunks), how="diagonal").drop(KEY_COLUMNS)
            if (np.diff(self._order) < 0).any():
                values = values.rechunk()[self._order]
            columns = {column.name: column for column in values.get_columns()}
            null_column = pl.Series(dtype=pl.Float64).clear(values.height)
            return self.keys.hstack([columns.get(name, null_column).alias(name) for name in metrics])
        matrix = self._build_matrix(metrics, conflicts)
        return self.keys.hstack(
            [pl.Series(name, row, nan_to_null=True) for name, row in zip(metrics, matrix, strict=True)]
        )

    def _build_matrix(self, metrics: list[str], conflicts: ConflictTracker) -> Float64Array:
        """Scatter all values into an array of shape (metrics, records), with NaN where there is none."""
        record_count = self.keys.height
        remaining_indices = np.empty(len(self._order), dtype=np.int64)
        remaining_indices[self._order] = np.cumsum(self._is_new_key) - 1
        metric_offsets = {name: index * record_count for index, name in enumerate(metrics)}
        metric_dtype, matrix = pl.Enum(metrics), np.full(len(metrics) * record_count, np.nan)
        for chunk in self._chunks:
            record_indices, remaining_indices = np.split(remaining_indices, [chunk.frame.height])
            for column in chunk.frame.get_columns()[3 if chunk.is_long else 2 :]:
                offset = (
                    chunk.frame["metric"].cast(metric_dtype).to_physical().to_numpy() * np.int64(record_count)
                    if chunk.is_long
                    else metric_offsets[column.name]
                )
                indices, dropped_values = _scatter_values(matrix, offset + record_indices, column.to_numpy())
                if len(indices):
                    metric_index, record_index = divmod(int(indices[0]), record_count)
                    time, host = self.keys.row(record_index)
                    example = (
                        f"{quote_value(metrics[metric_index])} of {quote_value(host)} at {time:%Y-%m-%d %H:%M:%S} UTC: "
                        f"{matrix[indices[0]]:.12g}, then {dropped_values[0]:.12g}"
                    )
                    conflicts.add(chunk.source, len(indices), example)
        return matrix.reshape(len(metrics), record_count)


def _scatter_values(target: Float64Array, indices: Int64Array, values: Float64Array) -> tuple[Int64Array, Float64Array]:
    """Write `values` at those `indices` where `target` is NaN. Return the indices and values that conflict with it."""
    is_present = ~np.isnan(values)
    is_writable = is_present & np.isnan(target[indices])
    # In reverse, so that of several values for one index the first is written last.
    target[indices[is_writable][::-1].copy()] = values[is_writable][::-1].copy()
    conflicting = np.flatnonzero(is_present & (target[indices] != values))
    # A copy in another format may have been rounded to 32-bit floats.
    conflicting = conflicting[~np.isclose(target[indices[conflicting]], values[conflicting], rtol=1e-7, atol=0)]
    return indices[conflicting], values[conflicting]
