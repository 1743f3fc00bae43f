"""Reading of a directory of Parquet files by Ray's workers, each of which reads only what its hosts need."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import polars as pl

from oddhost.core.errors import InputError, InputWarning
from oddhost.core.temporary import create_temporary_file
from oddhost.scan.partitioning import spill_by_group
from oddhost.sources.errors import NotARecordingError, emit_warning
from oddhost.sources.files import InputFile, find_files, read_head, wrap_os_errors
from oddhost.sources.formats import read_chunks
from oddhost.sources.merging import ConflictTracker, RecordChunk
from oddhost.sources.options import ReaderOptions
from oddhost.sources.spill import SpillBuffer
from oddhost.sources.tabular.columns import infer_column_roles
from oddhost.sources.tabular.normalizer import TableNormalizer
from oddhost.sources.tabular.parquet import ParquetFile, check_name_count, limit_distinct_names, read_parquet_tables
from oddhost.sources.tabular.partitions import parse_partition_values
from oddhost.sources.tabular.table import RawTable

_LISTING_INDEX = -1  # Sorts the warnings from listing the directories before those of the first file.


class ReadDiagnostics(ConflictTracker):
    """Deferred warnings and conflicting values.

    A worker sees only part of a file, so the driver merges all workers' diagnostics before it reports any.
    """

    def __init__(self) -> None:
        super().__init__()
        self.warnings_by_file: dict[int, list[str]] = {}
        self.deferred_conflicts: list[tuple[str, int, str]] = []

    def add(self, source: str, count: int, example: str) -> None:
        self.deferred_conflicts.append((source, count, example))

    def merge(self, other: "ReadDiagnostics") -> None:
        self.warnings_by_file |= other.warnings_by_file
        self.deferred_conflicts += other.deferred_conflicts
        self.value_counts.update(other.value_counts)

    @contextmanager
    def capture_warnings(self, file_index: int, file: InputFile | None = None) -> Iterator[None]:
        """Store the block's InputWarnings under `file_index`. A file that holds no records becomes a warning too."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", InputWarning)
            try:
                yield
            except NotARecordingError as error:
                emit_warning(file.name if file else error.source, f"skipped: {error.cause}")
        self.warnings_by_file[file_index] = [str(item.message) for item in caught if item.category is InputWarning]

    def emit_warnings(self) -> None:
        """Issue the warnings in file order and then report the conflicts, as a single process does."""
        for file_index in sorted(self.warnings_by_file):
            for message in self.warnings_by_file[file_index]:
                warnings.warn(message, InputWarning, stacklevel=1)
        tracker = ConflictTracker()
        tracker.value_counts = self.value_counts
        for conflict in self.deferred_conflicts:
            tracker.add(*conflict)
        tracker.report()


def find_parquet_files(
    sources: list[str], options: ReaderOptions, diagnostics: ReadDiagnostics
) -> dict[int, InputFile]:
    """Return the Parquet files in `sources`, by their index in reading order.

    The result is empty unless every source is a directory and no file of another format holds records.
    """
    if not all(source != "-" and Path(source).is_dir() for source in sources):
        return {}
    with diagnostics.capture_warnings(_LISTING_INDEX), ExitStack() as stack:
        files = find_files(sources, stack)
    parquet_files = {}
    for index, file in enumerate(files):
        with wrap_os_errors(file.name):
            is_parquet = read_head(file.path).startswith(b"PAR1")
        if is_parquet:
            parquet_files[index] = replace(file, path=file.path.resolve())
            continue
        with diagnostics.capture_warnings(index, file):
            if next(read_chunks(file, options), None):
                return {}
    return parquet_files


class FileSize(NamedTuple):
    """The number of rows of each host in a file, and approximately how many metrics they have."""

    row_counts: dict[str, int]
    column_count: int


@dataclass
class ParquetReader:
    """A worker's reader for some of the files. `batches` lists the hosts to read, and is not needed for measuring."""

    files: dict[int, InputFile]
    options: ReaderOptions
    batches: list[list[str]] = field(default_factory=list)
    diagnostics: ReadDiagnostics = field(default_factory=ReadDiagnostics)

    def __post_init__(self) -> None:
        self._hosts = list(chain(*self.batches))

    def measure_files(self) -> tuple[dict[int, FileSize], ReadDiagnostics]:
        """Return the size of each file by its index, and the diagnostics from reading them."""
        sizes = {}
        for index, file in self.files.items():
            with self.diagnostics.capture_warnings(index, file):
                sizes[index] = self._measure_host_column(file) or self._measure_whole_file(file)
        return sizes, self.diagnostics

    def read_batches(self) -> Iterator[Iterable[pl.DataFrame]]:
        """Yield the frames of each batch of hosts, from a single pass over the files."""
        # The temporary files are anonymous, so a worker that is killed leaves nothing on disk.
        with create_temporary_file() as spill_path, TemporaryFile() as batch_file:
            buffer = SpillBuffer(spill_path, self.diagnostics)
            for index, file in self.files.items():
                with self.diagnostics.capture_warnings(index, file):
                    for chunk in self._read_chunks(file):
                        is_selected = chunk.frame["host"].is_in(self._hosts)
                        buffer.add(
                            chunk if is_selected.all() else replace(chunk, frame=chunk.frame.filter(is_selected))
                        )
            if len(self.batches) == 1:
                yield buffer.group_by_group()
            else:
                for ipc_chunks in spill_by_group(buffer.group_by_group(), self.batches, batch_file):
                    yield map(pl.read_ipc_stream, chain.from_iterable(ipc_chunks))

    def _measure_host_column(self, file: InputFile) -> FileSize | None:
        """Measure a file from its host column alone. Return None for an unusual or invalid file."""
        with suppress(pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
            parquet_file = ParquetFile(file)
            if any(dtype.is_nested() for dtype in parquet_file.schema.dtypes()):
                return None
            columns = parquet_file.schema.names()
            partition_values = parse_partition_values(file.name, columns, self.options)
            if not (host_column := infer_column_roles([*columns, *partition_values], self.options).host):
                return None
            row_counts = Counter[str]()
            if host_column in partition_values:
                row_counts[(partition_values[host_column] or "").strip()] = parquet_file.row_count
            else:
                for cells in parquet_file.read_cells(host_column):
                    row_counts.update(dict(cells.group_by(_select_host(host_column).alias("host")).len().iter_rows()))
                    check_name_count(file, len(row_counts))
            if parquet_file.row_count and all(row_counts):
                return FileSize(row_counts, len(columns) + len(partition_values))
        return None

    def _measure_whole_file(self, file: InputFile) -> FileSize:
        row_counts, column_count = Counter[str](), 1
        for chunk in self._read_chunks(file):
            row_counts.update(dict(chunk.frame.group_by("host").len().iter_rows()))
            column_count = max(column_count, chunk.frame.width)
        return FileSize(row_counts, column_count)

    def _read_chunks(self, file: InputFile) -> Iterator[RecordChunk]:
        if not file.path.exists():
            raise InputError(file.name, f"a worker cannot find {file.path}; every node needs the files at that path")
        normalizer = TableNormalizer(file.name, self.options, has_lines=False)
        with wrap_os_errors(file.name):
            chunks = normalizer.normalize_tables(
                lambda: map(self._drop_other_hosts, read_parquet_tables(file, self.options)),
                lambda _: None,
            )
            yield from limit_distinct_names(chunks, file)

    def _drop_other_hosts(self, table: RawTable) -> RawTable:
        """Drop other hosts' rows before normalisation, unless they can affect it, as text and local times do."""
        cells, host_column = table.cells, infer_column_roles(table.cells.columns, self.options).host
        if not self._hosts or host_column is None or cells.schema[host_column].is_nested():
            return table
        if not all(self._is_unambiguous(dtype) for name, dtype in cells.schema.items() if name != host_column):
            return table
        is_selected = cells.select(_select_host(host_column)).to_series().fill_null("").is_in([*self._hosts, ""])
        if is_selected.all():
            return table
        line_numbers = pl.Series(table.line_numbers).filter(is_selected).to_list()
        return RawTable(cells.filter(is_selected), line_numbers, table.progress)

    def _is_unambiguous(self, dtype: pl.DataType) -> bool:
        """Return whether a value of `dtype` is interpreted without reference to other rows."""
        if isinstance(dtype, pl.Datetime):
            return bool(dtype.time_zone) or not self.options.timezone
        return dtype.is_numeric()


def _select_host(column: str) -> pl.Expr:
    return pl.col(column).cast(pl.String).str.strip_chars()
