"""Read CSV and TSV files.

Polars parses regular blocks. The csv module parses the others, and provides the line number of each error.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import Path

import numpy as np
import polars as pl

from oddhost.core.errors import InputError
from oddhost.sources import limits
from oddhost.sources.errors import NotARecordingError, check_column_count, quote_value
from oddhost.sources.files import HEAD_BYTES
from oddhost.sources.options import ReaderOptions
from oddhost.sources.tabular.columns import find_time_columns, is_unnamed, make_missing_time_error
from oddhost.sources.tabular.table import MAX_TEXT_TABLE_CELLS, NumericColumnSelector, RawTable
from oddhost.sources.text import TextBlock, mask_outside_quotes, read_blocks, view_as_array

_SEPARATORS = ",;\t|"
_TIMESTAMP_PATTERN = re.compile(
    r"\d{1,4}([-/])\d\d?\1\d{1,4}\b.*|\d\d?\.\d\d?\.\d{4}\b.*|\d{4}-\d\d-\d\dT.*|\d{10,19}(\.\d+)?"
)


@dataclass(frozen=True)
class CsvHeader:
    """The header line of a CSV file."""

    names: list[str]
    separator: str
    line_number: int

    @cached_property
    def required_cell_count(self) -> int:
        """The number of columns up to the last one that has a name."""
        return max((index for index, name in enumerate(self.names, 1) if not is_unnamed(name)), default=0)


def find_header(path: Path, source: str, options: ReaderOptions) -> CsvHeader:
    """Find the header below any title lines: the first line that names a time column and contains no timestamp."""
    widest_row: list[str] = []
    has_data_above = False
    for line in islice(_read_lines(path, source), limits.MAX_TITLE_LINES + 1):
        splits = [(_split_line(line.text, separator), separator) for separator in _SEPARATORS]
        splits.sort(key=lambda split: -len(split[0]))
        for cells, separator in splits:
            if len(cells) > 1 and _is_header(cells, options):
                if has_data_above:
                    raise InputError(source, "there are rows of data above the header", line.first_line)
                line.check_encoding()
                return _make_header(cells, separator, source, line.first_line)
        cells = splits[0][0]
        has_data_above |= _is_data_row(cells)
        widest_row = max(widest_row, cells, key=len)
    if len(widest_row) < 2:
        raise NotARecordingError(source, "is not CSV with a header, JSON Lines, Parquet or sysstat data")
    raise make_missing_time_error(source, widest_row, options)


class CsvReader:
    """Reads the rows below a header. The header may recur with other columns, as in concatenated files."""

    def __init__(
        self, header: CsvHeader, options: ReaderOptions, select_numeric_columns: NumericColumnSelector
    ) -> None:
        self._header = header
        self._options = options
        self._select_numeric_columns = select_numeric_columns

    def read_tables(self, path: Path, source: str) -> Iterator[RawTable]:
        """Read the file as tables of bounded size. `source` is its name in messages."""
        for block in read_blocks(path, source, skip_lines=self._header.line_number, multiline_cells=True):
            cells = self._parse_regular_block(block)
            if cells is not None:
                yield RawTable(cells, range(block.first_line, block.first_line + cells.height), block.progress)
            elif not block.utf8.isspace():
                yield from self._parse_irregular_block(block)

    def _get_time_column(self) -> str:
        return next(iter(find_time_columns(self._header.names, self._options)), self._header.names[0])

    def _parse_regular_block(self, block: TextBlock) -> pl.DataFrame | None:
        """Return the cells if every line is one full-width row, and none is a comment or a header. Otherwise None."""
        names, separator, data = self._header.names, self._header.separator, block.utf8
        is_separator = view_as_array(data) == ord(separator)
        if b'"' in data:
            if f'{separator} "'.encode() in data:
                return None
            is_separator &= mask_outside_quotes(data)
        # Polars would pad a short row with nulls, regardless of which cell is missing.
        if np.count_nonzero(is_separator) != block.line_count * (len(names) - 1):
            return None
        numeric_columns = self._select_numeric_columns(names)
        cells = self._parse_with_polars(data, numeric_columns) if numeric_columns else None
        cells = self._parse_with_polars(data, ()) if cells is None else cells
        if cells is None or cells.height != block.line_count:
            return None
        time_column = self._get_time_column()
        has_header = any((column == time_column).any() for column in cells if column.dtype == pl.String)
        has_comment = b"#" in data and cells.to_series().cast(pl.String).str.starts_with("#").any()
        return None if has_header or has_comment else cells

    def _parse_with_polars(self, data: bytes, numeric_columns: Collection[str]) -> pl.DataFrame | None:
        schema = {name: pl.Float64 if name in numeric_columns else pl.String for name in self._header.names}
        try:
            return pl.read_csv(data, has_header=False, separator=self._header.separator, schema=schema)
        except pl.exceptions.PolarsError:
            return None

    def _parse_irregular_block(self, block: TextBlock) -> Iterator[RawTable]:
        rows: list[list[str]] = []
        line_numbers: list[int] = []
        time_column, width = self._get_time_column(), 0
        for line_number, cells in self._split_rows(block):
            if time_column in cells and _is_header(cells, self._options):
                yield self._build_table(rows, line_numbers, block.progress)
                self._header = _make_header(cells, self._header.separator, block.source, line_number)
                rows, line_numbers, width = [], [], 0
            elif not self._is_comment(cells, time_column):
                rows.append(self._fit_to_header(cells, block.source, line_number))
                line_numbers.append(line_number)
                width = max(width, len(rows[-1]))
                if width * len(rows) > MAX_TEXT_TABLE_CELLS:
                    yield self._build_table(rows, line_numbers, block.progress)
                    rows, line_numbers, width = [], [], 0
        yield self._build_table(rows, line_numbers, block.progress)

    def _split_rows(self, block: TextBlock) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the cells of each row that is not blank."""
        text = io.StringIO(block.text)
        reader = csv.reader(text, delimiter=self._header.separator, skipinitialspace=True, strict=True)
        line_number = block.first_line
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line_number, cells
                line_number = block.first_line + reader.line_num
        except csv.Error as error:
            raise InputError(block.source, f"a quote is misplaced or never closed ({error})", line_number) from None

    def _is_comment(self, cells: list[str], time_column: str) -> bool:
        names = self._header.names
        return cells[0].startswith("#") and (len(cells) != len(names) or names[0] == time_column)

    def _fit_to_header(self, cells: list[str], source: str, line_number: int) -> list[str]:
        """Trim a row. Only trailing empty cells and trailing unnamed columns may differ from the header."""
        names = self._header.names
        if len(cells) == len(names):
            return cells
        if any(map(str.strip, cells[len(names) :])) or len(cells) < self._header.required_cell_count:
            raise InputError(source, f"the header has {len(names)} cells, but this row has {len(cells)}", line_number)
        return cells[: len(names)]

    def _build_table(self, rows: list[list[str]], line_numbers: list[int], progress: float) -> RawTable:
        columns = zip(self._header.names, zip_longest(*rows, fillvalue=""), strict=False)
        cells = pl.DataFrame([pl.Series(name, values, pl.String).replace("", None) for name, values in columns])
        return RawTable(cells, line_numbers, progress)


def _read_lines(path: Path, source: str) -> Iterator[TextBlock]:
    """Yield each line as a block of its own."""
    for block in read_blocks(path, source, block_bytes=HEAD_BYTES):
        for line_number, text in enumerate(io.StringIO(block.text), block.first_line):
            yield replace(block, text=text, first_line=line_number, line_count=1)


def _split_line(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line.removesuffix("\n")], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def _clean_name(cell: str) -> str:
    return cell.removeprefix("# ").strip()


def _is_header(cells: list[str], options: ReaderOptions) -> bool:
    names = [_clean_name(cell) for cell in cells]
    if any(map(_TIMESTAMP_PATTERN.fullmatch, names)):
        return False
    # pandas saves its time index as a first column without a name.
    return any(find_time_columns(names, options)) or (not options.time_column and not names[0] and all(names[1:]))


def _is_data_row(cells: list[str]) -> bool:
    has_number = any(re.fullmatch(r"[-+.,\d]+", cell) for cell in cells if not _TIMESTAMP_PATTERN.fullmatch(cell))
    return has_number and any(map(_TIMESTAMP_PATTERN.fullmatch, cells)) and not cells[0].startswith("#")


def _make_header(cells: list[str], separator: str, source: str, line_number: int) -> CsvHeader:
    check_column_count(source, len(cells), line_number)
    names = [_clean_name(cell) for cell in cells]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            cause = f"{count} columns are named {quote_value(name)}; column names must be unique"
            raise InputError(source, cause, line_number)
    return CsvHeader([name or f"Unnamed: {index}" for index, name in enumerate(names)], separator, line_number)
