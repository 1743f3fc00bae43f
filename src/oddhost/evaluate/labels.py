"""Labelled time ranges, and the reader of the CSV file that lists them."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import datetime
from os import PathLike
from pathlib import Path

import polars as pl

from oddhost.core.errors import InputError, OddhostError
from oddhost.core.records import TIME_DTYPE
from oddhost.core.time import from_us, to_us
from oddhost.sources.errors import CellError, NotARecordingError, quote_values, reject_first_cell
from oddhost.sources.files import decompress_file, find_files, wrap_os_errors
from oddhost.sources.options import ReaderOptions
from oddhost.sources.tabular.columns import has_utc_suffix, infer_column_roles, normalize_name
from oddhost.sources.tabular.delimited import CsvReader, find_header
from oddhost.sources.tabular.table import RawTable
from oddhost.sources.timestamps import TimestampParser
from oddhost.sources.timezones import convert_unambiguous_to_utc

_START_COLUMNS = ("start", "start time", "start_time", "starttime", "start (utc)", "start_utc", "from", "begin")
_END_COLUMNS = ("end", "endtime", "endutc", "to", "until", "stop")
_DATE_ONLY_PATTERN = r"^(\w+[-/. ]+\w+[-/., ]+\d{1,4}|(19|20)\d{6})$"


@dataclass(frozen=True)
class Label:
    """A time range in which a host was faulty.

    Parameters
    ----------
    host : str or None
        The host's name. It may be None if the records have only one host.
    start, end : datetime
        The range, both ends included. Naive times are UTC.
    fault : str or None, default=None
        The fault name that the incident should get.
    metrics : tuple of str, default=()
        The metrics that the incident should be attributed to.
    line : int or None, default=None
        The label's line number in its file, for messages. Comparisons ignore it.
    """

    host: str | None
    start: datetime
    end: datetime
    fault: str | None = None
    metrics: tuple[str, ...] = ()
    line: int | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        for name in ("start", "end"):
            object.__setattr__(self, name, from_us(to_us(getattr(self, name))))
        if self.end < self.start:
            raise OddhostError(f"the range ends ({self.end}) before it starts ({self.start})")


def read_labels(
    source: str | PathLike[str],
    *,
    host_column: str | None = None,
    host: str | None = None,
    timezone: str | None = None,
    date_order: str | None = None,
) -> list[Label]:
    """Read labels from a CSV file.

    Parameters
    ----------
    source : str or path
        A file with the columns `start` and `end`, and optionally `host`, `fault` and `metrics`.
    host_column : str or None, default=None
        The name of the host column. None infers it from the header.
    host : str or None, default=None
        The host of rows that name none.
    timezone : str or None, default=None
        The IANA time zone of times without an offset. None means UTC.
    date_order : {"dmy", "mdy"} or None, default=None
        How to read an ambiguous date such as 01/02/2024.

    Returns
    -------
    list of Label
        The labels, in file order.

    Raises
    ------
    InputError
        If the file cannot be read or a row is invalid.
    """
    source_name, options = str(source), ReaderOptions(None, host_column, host, timezone, date_order)
    if Path(source).is_dir():
        raise InputError(source_name, "is a directory; name a CSV file of labels")
    with ExitStack() as stack, wrap_os_errors(source_name):
        (file,) = find_files([source], stack)
        with decompress_file(file) as path:
            tables = [table for table in _read_tables(path, source_name) if table.cells.height]
    if not tables:
        return []
    cells = pl.concat((table.cells for table in tables), how="diagonal")
    cells = cells.select(pl.all().str.strip_chars().replace("", None))
    is_nonempty = cells.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
    if not is_nonempty.any():
        return []
    line_numbers = pl.Series([line for table in tables for line in table.line_numbers]).filter(is_nonempty)
    try:
        return list(_parse_labels(cells.filter(is_nonempty), line_numbers, source_name, options))
    except CellError as error:
        # Starts and ends are parsed as one column, so the row of an invalid end is offset by the row count.
        raise InputError(source_name, str(error), line_numbers[error.row % len(line_numbers)]) from None


def _read_tables(path: Path, source_name: str) -> Iterator[RawTable]:
    for start_column in _START_COLUMNS:
        with suppress(NotARecordingError):
            options = ReaderOptions(time_column=start_column)
            reader = CsvReader(find_header(path, source_name, options), options, lambda _: ())
            return reader.read_tables(path, source_name)
    raise InputError(source_name, "labels need a CSV header with the columns start and end, and host for several hosts")


def _find_column(cells: pl.DataFrame, *names: str) -> pl.Series | None:
    """Return the first column that has one of `names`, ignoring case and punctuation."""
    normalized_names = [normalize_name(name) for name in names]
    return next((column for column in cells.iter_columns() if normalize_name(column.name) in normalized_names), None)


def _get_optional_values(cells: pl.DataFrame, *names: str) -> list[str | None]:
    column = _find_column(cells, *names)
    return [None] * cells.height if column is None else column.to_list()


def _parse_labels(
    cells: pl.DataFrame, line_numbers: pl.Series, source_name: str, options: ReaderOptions
) -> Iterator[Label]:
    starts, ends = _find_column(cells, *_START_COLUMNS), _find_column(cells, *_END_COLUMNS)
    if starts is None or ends is None:
        raise InputError(source_name, f"no column is named 'end'; found {quote_values(cells.columns)}")
    host_column = options.host_column
    if host_column not in cells.columns:
        host_column = infer_column_roles(cells.columns, ReaderOptions()).host
    hosts = _get_optional_values(cells, *filter(None, [host_column]))
    faults = _get_optional_values(cells, "fault", "faults")
    metric_lists = _get_optional_values(cells, "metrics", "metric")
    # Starts and ends are parsed as one column, so that any of them can determine the order of day and month.
    timezone = None if has_utc_suffix(starts.name) else options.timezone
    times = _parse_times(pl.concat([starts, ends]), timezone, options.date_order)
    rows = zip(hosts, times[: cells.height], times[cells.height :], faults, metric_lists, strict=True)
    for row, (host, start, end, fault, metrics) in enumerate(rows):
        try:
            yield Label(host or options.host, start, end, fault, _split_metric_names(metrics or ""), line_numbers[row])
        except OddhostError as error:
            raise CellError(row, str(error)) from None


def _parse_times(texts: pl.Series, timezone: str | None, date_order: str | None) -> list[datetime]:
    if texts.has_nulls():
        raise CellError(texts.is_null().arg_true()[0], "a range needs both a start and an end")
    is_date_only = texts.str.contains(_DATE_ONLY_PATTERN)
    reject_first_cell(is_date_only, texts, "has no time of day; add one, such as 00:00 or 23:59")
    parsed_times, is_utc = TimestampParser(date_order).parse(texts)
    converted_times = convert_unambiguous_to_utc(parsed_times.set(is_utc, None), timezone)
    times = parsed_times.cast(TIME_DTYPE).zip_with(is_utc, converted_times)
    reject_first_cell(times.is_null(), texts, f"occurred twice in {timezone}; add its offset from UTC, such as +01:00")
    return times.to_list()


def _split_metric_names(text: str) -> tuple[str, ...]:
    """Split `text` at commas and semicolons or, if it has none, at whitespace. Text in braces is never split."""
    separators = ",;" if re.search("[,;]", re.sub(r"\{[^{}]*\}", "", text)) else r"\s"
    return tuple(filter(None, map(str.strip, re.findall(rf"(?:\{{[^{{}}]*\}}|[^{separators}])+", text))))
