"""Convert the raw tables of one file to chunks of records."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import polars as pl

from oddhost.core.errors import InputError
from oddhost.core.records import DEFAULT_HOST, KEY_COLUMNS, TIME_DTYPE
from oddhost.sources.errors import (
    CellError,
    NotARecordingError,
    check_column_count,
    check_name_length,
    emit_warning,
    get_max_length,
    quote_value,
    quote_values,
)
from oddhost.sources.merging import RecordChunk
from oddhost.sources.options import ReaderOptions
from oddhost.sources.tabular.columns import (
    ColumnRoles,
    describe_missing_column,
    find_date_columns,
    has_utc_suffix,
    infer_column_roles,
    make_missing_time_error,
    parse_series_name,
)
from oddhost.sources.tabular.numbers import NumberParser
from oddhost.sources.tabular.partitions import build_partition_columns, parse_partition_values
from oddhost.sources.tabular.table import RawTable
from oddhost.sources.timestamps import TimestampParser
from oddhost.sources.timezones import AmbiguousTimeResolver, convert_unambiguous_to_utc

_TIME_OF_DAY = re.compile(r"\s*\d\d?:\d\d.*")
_SMALL_NUMBER = re.compile(r"\s*-?\d{1,7}([.,]\d*)?\s*")


class TableNormalizer:
    """Converts the tables of one file to records, and remembers what it has inferred from earlier tables.

    Parameters
    ----------
    source : str
        The name of the file in messages. Partition values are taken from it.
    options : ReaderOptions
        The caller's options.
    default_decimal_mark : {".", ","} or None, default="."
        As for `NumberParser`.
    has_lines : bool, default=True
        If false, messages give row numbers instead of line numbers.
    """

    def __init__(
        self, source: str, options: ReaderOptions, default_decimal_mark: str | None = ".", *, has_lines: bool = True
    ) -> None:
        self._source = source
        self._options = options
        self._has_lines = has_lines
        self._number_parser = NumberParser(default_decimal_mark)
        self._time_resolver = AmbiguousTimeResolver()
        self._deferred: list[tuple[RecordChunk, pl.Series]] = []  # rows with ambiguous times, and their line numbers
        self._ignored_columns: dict[str, None] = {}  # an ordered set
        self._has_host_column = False
        self._has_metrics = False

    def select_numeric_columns(self, names: list[str]) -> set[str]:
        """Select the columns that a reader should try to parse directly as Float64."""
        if self._number_parser.decimal_mark == ",":
            return set()
        partition_names = parse_partition_values(self._source, names, self._options)
        roles = infer_column_roles([*names, *partition_names], self._options)
        excluded = {*roles.time_candidates, *find_date_columns(names), *self._number_parser.text_columns}
        return set(roles.values) - excluded

    def normalize_tables(
        self, read_tables: Callable[[], Iterable[RawTable]], on_progress: Callable[[float], None]
    ) -> Iterator[RecordChunk]:
        """Convert all tables of the file.

        `read_tables` reads the file from its start, and is called again if the date order needs a lookahead.
        `on_progress` receives the fraction of the file that has been converted.
        """

        def read_time_cells() -> Iterator[pl.Series]:
            return (self._extract_time_cells(table.cells)[0] for table in _drop_blank_rows(read_tables()))

        timestamp_parser = TimestampParser(self._options.date_order, read_time_cells)
        has_rows = False
        for table in _drop_blank_rows(read_tables()):
            has_rows = True
            try:
                yield from self._normalize_table(table, timestamp_parser)
            except CellError as error:
                raise self._make_input_error(error, table.line_numbers[error.row]) from None
            on_progress(table.progress)
        ignored = list(self._ignored_columns)
        if has_rows and not self._has_metrics:
            cause = f"no column contains numbers; found {quote_values(ignored or ['none'])}"
            raise NotARecordingError(self._source, cause)
        yield from self._resolve_deferred_rows()
        if ignored:
            emit_warning(self._source, f"skipped columns that are not metrics: {quote_values(ignored)}")

    def _make_input_error(self, error: CellError, line_number: int) -> InputError:
        if self._has_lines:
            return InputError(self._source, str(error), line_number)
        return InputError(self._source, f"row {line_number}: {error}")

    def _normalize_table(self, table: RawTable, timestamp_parser: TimestampParser) -> Iterator[RecordChunk]:
        cells = table.cells
        if partition_columns := build_partition_columns(self._source, cells.columns, self._options):
            cells = cells.with_columns(partition_columns)
        check_column_count(self._source, cells.width)
        check_name_length(self._source, get_max_length(pl.Series(cells.columns, dtype=pl.String)))
        time_cells, time_columns = self._extract_time_cells(cells)
        roles = infer_column_roles([name for name in cells.columns if name not in time_columns], self._options)
        roles = _refine_roles(roles, cells)
        values = self._parse_values(cells, roles)
        if not values.width:
            return
        self._has_metrics = True
        naive_times, is_utc = timestamp_parser.parse(time_cells)
        timezone = None if has_utc_suffix(time_columns[0]) or is_utc.all() else self._options.timezone
        times = naive_times.cast(TIME_DTYPE)
        if timezone:
            self._time_resolver.observe(naive_times)
            times = times.zip_with(is_utc, convert_unambiguous_to_utc(naive_times.set(is_utc, None), timezone))
        keys = pl.DataFrame({"time": times, "host": self._extract_hosts(cells, roles.host)})
        for chunk in self._build_chunks(keys, values, cells, roles):
            yield self._defer_ambiguous_rows(chunk, naive_times, table) if times.has_nulls() else chunk

    def _parse_values(self, cells: pl.DataFrame, roles: ColumnRoles) -> pl.DataFrame:
        """Parse the value columns, and record the names of the non-blank columns that are ignored."""
        candidates = cells[roles.values] if roles.values else pl.DataFrame()  # an empty list would select rows
        values = self._number_parser.parse(candidates, require_numbers=roles.metric is not None)
        ignored = [*roles.ignored, *(name for name in roles.values if name in self._number_parser.text_columns)]
        self._ignored_columns.update(dict.fromkeys(name for name in ignored if not _mask_blank(cells[name]).all()))
        return values

    def _extract_time_cells(self, cells: pl.DataFrame) -> tuple[pl.Series, list[str]]:
        """Return the unparsed times, and the names of the one or two columns that they come from."""
        candidates = infer_column_roles(cells.columns, self._options).time_candidates
        if not self._options.time_column:
            candidates += [name for name, dtype in cells.schema.items() if dtype == pl.Datetime]
        if not candidates and self._has_metrics:
            return pl.Series(dtype=pl.String).clear(cells.height), [""]
        if not candidates:
            raise make_missing_time_error(self._source, cells.columns, self._options)
        samples = {name: str(cells[name].drop_nulls().first()) for name in candidates}
        # Beside a timestamp column, a column named `time` may be a duration.
        best = min(candidates, key=lambda name: samples[name] == "None" or bool(_SMALL_NUMBER.fullmatch(samples[name])))
        time_of_day = next((name for name in candidates if _TIME_OF_DAY.fullmatch(samples[name])), None)
        date = next(iter(find_date_columns(cells.columns)), None)
        if time_of_day and date and best in (time_of_day, date):
            return cells[date].cast(pl.String) + " " + cells[time_of_day].cast(pl.String), [time_of_day, date]
        return cells[best], [best]

    def _extract_hosts(self, cells: pl.DataFrame, host_column: str | None) -> pl.Series:
        default_host = self._options.host
        if host_column is None:
            if self._options.host_column:
                raise InputError(self._source, describe_missing_column(self._options.host_column, cells.columns))
            if self._has_host_column and not default_host:
                raise CellError(0, "the row has no host, although earlier rows have one")
            return pl.repeat(default_host or DEFAULT_HOST, cells.height, eager=True)
        self._has_host_column = True
        return _parse_names(cells[host_column], "host", default_host)

    def _build_chunks(
        self, keys: pl.DataFrame, values: pl.DataFrame, cells: pl.DataFrame, roles: ColumnRoles
    ) -> Iterator[RecordChunk]:
        """Assign a host and a metric name to each value. Every chunk has one row per row of the table."""
        labels = [cells[name].cast(pl.String).str.strip_chars() for name in roles.labels]
        if roles.metric:
            names = _parse_names(cells[roles.metric], "metric name")
            yield self._build_long_chunk(keys, names, labels, values.to_series(), roles)
        elif labels:
            for column in values.get_columns():
                names = pl.repeat(column.name, len(column), eager=True)
                yield self._build_long_chunk(keys, names, labels, column, roles)
        else:
            yield from self._build_wide_chunks(keys, values, has_host_column=bool(roles.host))

    def _build_wide_chunks(
        self, keys: pl.DataFrame, values: pl.DataFrame, *, has_host_column: bool
    ) -> Iterator[RecordChunk]:
        """Yield one chunk, or one for each host if the column names contain the hosts."""
        columns_by_host: dict[str | None, dict[str, pl.Series]] = {}
        for column in values.get_columns():
            host, metric = parse_series_name(column.name)
            columns = columns_by_host.setdefault(None if has_host_column else host, {})
            metric = column.name if metric in columns or (host and has_host_column) else metric
            columns[metric] = column.alias(metric)
        for host, columns in columns_by_host.items():
            host_keys = keys.with_columns(host=pl.lit(host)) if host else keys
            yield RecordChunk(host_keys.hstack(list(columns.values())), self._source)

    def _build_long_chunk(
        self, keys: pl.DataFrame, names: pl.Series, labels: list[pl.Series], values: pl.Series, roles: ColumnRoles
    ) -> RecordChunk:
        series = pl.DataFrame({f"part {index}": part for index, part in enumerate([names, *labels])})
        distinct = series.unique(maintain_order=True)
        lengths = distinct.select(pl.sum_horizontal(pl.all().str.len_bytes().cast(pl.Int64)).max())
        check_name_length(self._source, (lengths.item() or 0) + sum(map(len, roles.labels)))
        parsed = [
            parse_series_name(name, tuple(zip(roles.labels, label_values, strict=True)))
            for name, *label_values in distinct.iter_rows()
        ]
        hosts = keys["host"]
        if labels or parsed != [(None, name) for name in distinct.to_series()]:
            lookup = distinct.hstack(pl.DataFrame(parsed, {"host": pl.String, "metric": pl.String}, orient="row"))
            joined = series.join(lookup, on=series.columns, how="left", nulls_equal=True, maintain_order="left")
            hosts = hosts if roles.host else joined["host"].fill_null(hosts)
            names = joined["metric"]
        frame = pl.DataFrame({"time": keys["time"], "host": hosts, "metric": names, "value": values})
        return RecordChunk(frame, self._source, is_long=True)

    def _defer_ambiguous_rows(self, chunk: RecordChunk, naive_times: pl.Series, table: RawTable) -> RecordChunk:
        """Remove the rows with ambiguous local times, and keep them until the row order of the file is known."""
        is_ambiguous = chunk.frame["time"].is_null()
        deferred = chunk.frame.with_columns(time=naive_times).filter(is_ambiguous)
        self._deferred.append((replace(chunk, frame=deferred), pl.Series(table.line_numbers).filter(is_ambiguous)))
        return replace(chunk, frame=chunk.frame.filter(~is_ambiguous))

    def _resolve_deferred_rows(self) -> Iterator[RecordChunk]:
        if not self._deferred:
            return
        keys = pl.concat(
            (chunk.frame[[*KEY_COLUMNS, "metric"] if chunk.is_long else KEY_COLUMNS] for chunk, _ in self._deferred),
            how="diagonal",
        )
        try:
            times = self._time_resolver.resolve(keys["time"], keys.drop("time"), self._options.timezone)
        except CellError as error:
            all_line_numbers = pl.concat(line_numbers for _, line_numbers in self._deferred)
            raise self._make_input_error(error, all_line_numbers[error.row]) from None
        for chunk, line_numbers in self._deferred:
            yield replace(chunk, frame=chunk.frame.with_columns(time=times[: len(line_numbers)]))
            times = times[len(line_numbers) :]


def _refine_roles(roles: ColumnRoles, cells: pl.DataFrame) -> ColumnRoles:
    """Correct, from the cells, the roles that were inferred from the names."""
    if roles.metric:
        non_labels = [name for name in roles.labels if name in roles.time_candidates or _is_measurement(cells[name])]
        labels = [name for name in roles.labels if name not in non_labels]
        return replace(roles, labels=labels, ignored=roles.ignored + non_labels)
    # A column named `disk` may contain the name of the disk, or its usage.
    labels = [name for name in roles.labels if _is_text_column(cells[name])]
    values = {*roles.values, *roles.labels}.difference(labels)
    return replace(roles, labels=labels, values=[name for name in cells.columns if name in values])


def _mask_blank(column: pl.Series) -> pl.Series:
    # If all cells start with a visible ASCII character, only nulls can be blank.
    if column.dtype != pl.String or "!" <= str(column.min()) <= str(column.max()) < "\x7f":
        return column.is_null()
    return column.str.strip_chars().fill_null("") == ""


def _drop_blank_rows(tables: Iterable[RawTable]) -> Iterator[RawTable]:
    for table in tables:
        if table.cells.is_empty():
            continue
        columns = table.cells.iter_columns()
        is_blank = _mask_blank(next(columns))
        while is_blank.any() and (column := next(columns, None)) is not None:
            is_blank &= _mask_blank(column)
        if not is_blank.any():
            yield table
        elif not is_blank.all():
            line_numbers = pl.Series(table.line_numbers).filter(~is_blank).to_list()
            yield RawTable(table.cells.filter(~is_blank), line_numbers, table.progress)


def _parse_names(column: pl.Series, description: str, default: str | None = None) -> pl.Series:
    """Return the cells as stripped strings. A blank cell becomes `default`, or is an error if that is None."""
    if column.dtype.is_nested():
        raise CellError(0, f"column {quote_value(column.name)} contains lists, not a {description}")
    names = column.cast(pl.String)
    distinct = names.unique()
    if not names.has_nulls() and (distinct.str.strip_chars() == distinct).all() and (distinct != "").all():
        return names
    names = names.str.strip_chars()
    is_missing = names.fill_null("") == ""
    if not is_missing.any():
        return names
    if default is None:
        raise CellError(is_missing.arg_true()[0], f"the row has no {description} in column {quote_value(column.name)}")
    return names.set(is_missing, default)


def _is_text_column(column: pl.Series) -> bool:
    is_string = column.dtype in (pl.String, pl.Categorical, pl.Enum)
    return is_string and NumberParser(".").parse(column.to_frame()).width == 0


def _is_measurement(column: pl.Series) -> bool:
    """Return whether a column of a long table is a measurement rather than a label.

    Integers can be labels (cpu 0, status 500). Fractions are labels only as a histogram bucket or a quantile.
    """
    if column.dtype.is_nested() or column.dtype.is_temporal():
        return True
    numbers = column.cast(pl.String).cast(pl.Float64, strict=False)
    return column.name not in ("le", "quantile") and (numbers % 1 > 0).sum() > len(column) / 2
