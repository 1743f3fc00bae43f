"""Read Parquet files, within limits on how far they expand."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import polars as pl

from oddhost.core.errors import InputError
from oddhost.sources import limits
from oddhost.sources.errors import check_expansion
from oddhost.sources.files import InputFile
from oddhost.sources.merging import RecordChunk
from oddhost.sources.options import ReaderOptions
from oddhost.sources.tabular.parquet_layout import BYTES_PER_VALUE, make_corruption_error, read_layout
from oddhost.sources.tabular.parquet_probe import MEMORY_LIMIT_BYTES, can_decode_columns
from oddhost.sources.tabular.partitions import build_partition_columns
from oddhost.sources.tabular.table import RawTable, flatten_structs

MAX_CELLS_PER_TABLE = 2_000_000

_MAX_TEXT_BYTES_PER_TABLE = 32 << 20
_TARGET_ROWS_PER_READ = 64_000
_MAX_TABLES_PER_READ = 12
_SAMPLE_ROWS = 1000
_BYTES_PER_NAME = 256  # A longer name counts as several.


class ParquetFile:
    """A Parquet file whose declared sizes are consistent and within the limits. Otherwise InputError is raised.

    Attributes
    ----------
    schema : polars.Schema
        The top-level columns.
    row_count : int
        The number of rows.
    """

    def __init__(self, file: InputFile) -> None:
        self._file = file
        layout = read_layout(file.path, file.name)
        self.row_count = layout.row_count
        self._check_size(self.row_count, "rows", limits.PARQUET_ROWS)
        self._table = pl.scan_parquet(file.path.absolute(), glob=False, hive_partitioning=False)
        self.schema = self._table.collect_schema()
        # A list is never a metric, so its elements are not decoded unless it is a field of a struct.
        dtypes = self.schema.dtypes()
        decoded = {
            index: column
            for index, (column, dtype) in enumerate(zip(layout.columns, dtypes, strict=False))
            if isinstance(dtype, pl.Struct) or not dtype.is_nested()
        }
        self._decoded_indices, columns = set(decoded), decoded.values()
        cells_per_row = sum(_count_cells(dtypes[index]) for index in decoded)
        decoded_bytes = max(
            sum(column.decoded_bytes for column in columns), BYTES_PER_VALUE * cells_per_row * self.row_count
        )
        self._check_size(decoded_bytes, "bytes of values", limits.PARQUET_DECODED_BYTES)
        self._check_size(sum(column.element_count for column in columns), "list elements", limits.PARQUET_ROWS)
        page_bytes = max((column.max_page_bytes for column in columns), default=0)
        self._check_size(page_bytes, "bytes in one page", limits.PARQUET_PAGE_BYTES)
        cells_per_row = decoded_bytes // (BYTES_PER_VALUE * max(self.row_count, 1))
        self._rows_per_table = max(MAX_CELLS_PER_TABLE // max(cells_per_row, 4), 1)
        # Each read decodes its row group from the start, so a wide file is read several tables at a time.
        tables_per_read = min(max(_TARGET_ROWS_PER_READ // self._rows_per_table, 1), _MAX_TABLES_PER_READ)
        self._rows_per_read = self._rows_per_table * tables_per_read
        if delta_indices := [index for index, column in decoded.items() if column.has_delta_encoding]:
            self._check_delta_columns(delta_indices)
        if categoricals := [index for index in decoded if isinstance(dtypes[index], pl.Categorical | pl.Enum)]:
            # Polars hashes such a string in every row, which would take minutes for a whole read of long ones.
            sample = self._table.select(pl.nth(categoricals)).head(_SAMPLE_ROWS).collect()
            self._check_size(_sum_lengths(_list_text_lengths(sample)), "bytes of text", limits.PARQUET_DECODED_BYTES)

    def read_cells(self, column_name: str | None = None) -> Iterator[pl.DataFrame]:
        """Yield consecutive rows as frames of bounded size, with structs flattened: of one column, or of all."""
        names = self.schema.names()
        indices = [names.index(column_name)] if column_name else range(len(names))
        table, text_bytes = self._table, 0
        if skipped := [names[index] for index in indices if index not in self._decoded_indices]:
            table = table.with_columns(pl.lit([], pl.List(pl.Null)).alias(name) for name in skipped)
        if column_name:
            table = table.select(pl.nth(indices))
        for offset in range(0, self.row_count, self._rows_per_read):
            for part in table.slice(offset, self._rows_per_read).collect().iter_slices(self._rows_per_table):
                # Repeated strings share their memory until they are transformed, so they can still be measured here.
                cells = flatten_structs(part)
                lengths = _list_text_lengths(cells)
                part_bytes = _sum_lengths(lengths)
                text_bytes += part_bytes
                self._check_size(text_bytes, "bytes of text", limits.PARQUET_DECODED_BYTES)
                yield from _split_by_text_size(cells, lengths) if part_bytes > _MAX_TEXT_BYTES_PER_TABLE else [cells]

    def _check_size(self, amount: int, unit: str, limit: limits.RelativeLimit) -> None:
        check_expansion(self._file.name, self._file.size, amount, unit, limit)

    def _check_delta_columns(self, column_indices: list[int]) -> None:
        if not can_decode_columns(self._file.path, column_indices, self.row_count, self._rows_per_read):
            cause = f"its delta-encoded columns are corrupt, or exceed the limit of {MEMORY_LIMIT_BYTES >> 30} GB"
            raise InputError(self._file.name, f"{cause}; write the file with another encoding")


def read_parquet_tables(file: InputFile, options: ReaderOptions) -> Iterator[RawTable]:
    """Read a Parquet file as tables of bounded size, with the partition columns in `file.name` added."""
    try:
        parquet_file, end = ParquetFile(file), 0
        for cells in parquet_file.read_cells():
            start, end = end, end + cells.height
            if partition_columns := build_partition_columns(file.name, cells.columns, options):
                cells = cells.with_columns(partition_columns)
            yield RawTable(cells, range(start + 1, end + 1), end / parquet_file.row_count)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise make_corruption_error(file.name, str(error).partition("\n")[0]) from None


def limit_distinct_names(chunks: Iterable[RecordChunk], file: InputFile) -> Iterator[RecordChunk]:
    """Pass on a Parquet file's chunks, and raise InputError if they have too many different hosts and metrics.

    A column of consecutive integers takes almost no space in the file, but each name takes memory in a scan.
    """
    names: set[str] = set()
    name_count = 0
    for chunk in chunks:
        new_names = {*chunk.frame["host"].unique(), *chunk.get_metric_names()} - names
        name_count += sum(1 + len(name) // _BYTES_PER_NAME for name in new_names)
        check_name_count(file, name_count)
        names |= new_names
        yield chunk


def check_name_count(file: InputFile, name_count: int) -> None:
    """Raise InputError if `name_count` different hosts and metrics are too many for the size of a Parquet file."""
    check_expansion(file.name, file.size, name_count, "names of hosts and metrics", limits.PARQUET_NAMES)


def _count_cells(dtype: object) -> int:
    """Count the cells that one row occupies. A fixed-size array occupies all of its cells even if it is null."""
    if isinstance(dtype, pl.Struct):
        return sum(_count_cells(field.dtype) for field in dtype.fields)
    if isinstance(dtype, pl.Array):
        return dtype.size * _count_cells(dtype.inner)
    return _count_cells(dtype.inner) if isinstance(dtype, pl.List) else 1


def _list_text_lengths(cells: pl.DataFrame) -> list[pl.Series]:
    """Return the number of bytes in each cell, for each column of strings."""
    return [lengths for column in cells if (lengths := _get_text_lengths(column.alias(""))) is not None]


def _sum_lengths(lengths: list[pl.Series]) -> int:
    return sum(int(column.cast(pl.Int64).sum()) for column in lengths)


def _get_text_lengths(column: pl.Series) -> pl.Series | None:
    dtype = column.dtype
    if isinstance(dtype, pl.String):
        return column.str.len_bytes()
    if isinstance(dtype, pl.Categorical | pl.Enum):
        return column.cat.len_bytes()
    return column.bin.size().cast(pl.Int64) if isinstance(dtype, pl.Binary) else None


def _split_by_text_size(cells: pl.DataFrame, lengths: list[pl.Series]) -> Iterator[pl.DataFrame]:
    row_bytes = np.zeros(cells.height, np.int64)
    for length in lengths:
        row_bytes += length.fill_null(0).to_numpy()
    _, starts = np.unique(row_bytes.cumsum() // _MAX_TEXT_BYTES_PER_TABLE, return_index=True)
    return (cells[start:end] for start, end in pairwise([*starts.tolist(), cells.height]))
