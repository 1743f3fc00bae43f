"""Parse a time column of any type, a single time, or a duration."""

import re
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta

import polars as pl

from oddhost.core.errors import OddhostError
from oddhost.sources.date_parsing import DateColumn, parse_iso_column
from oddhost.sources.errors import CellError, reject_first_cell
from oddhost.sources.options import ReaderOptions
from oddhost.sources.timezones import convert_to_utc

DURATION_PATTERN = re.compile(r"(\d{1,6}(?:\.\d+)?) ?(s|min|m|h|d|w)")

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_NAIVE_DTYPE = pl.Datetime("us")
_VALID_TIME_RANGE = (datetime(1969, 12, 31), datetime(2200, 1, 1))
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d{4}|\d{6})?")
_SPREADSHEET_SERIAL_RANGE = (36_526, 55_000)  # the years 2000 to 2050
_INVALID_TIME_MESSAGE = "is not a time; use a date and time such as 2024-01-31T12:00:00Z, or seconds since 1970"


def parse_duration(name: str, value: str | timedelta) -> timedelta:
    """Parse a duration such as "10min". `name` is the name of the parameter in the error message."""
    if isinstance(value, timedelta):
        return value
    if not (match := DURATION_PATTERN.fullmatch(value)):
        raise OddhostError(f"{name} must be a number and a unit, such as 30s, 10min, 1h or 1d, got {value!r}")
    return timedelta(seconds=float(match[1]) * _SECONDS_PER_UNIT[match[2]])


def parse_time(text: str, timezone: str | None = None, date_order: str | None = None) -> datetime:
    """Parse one time, in any format that a file may use, to UTC. `timezone` applies if the text has none."""
    options = ReaderOptions(timezone=timezone, date_order=date_order)
    naive_times, is_utc = TimestampParser(options.date_order).parse(pl.Series([text]))
    time: datetime = convert_to_utc(naive_times, None if is_utc[0] else options.timezone)[0]
    return time


class TimestampParser:
    """Parses the time column of one file, chunk by chunk.

    Parameters
    ----------
    date_order : {"dmy", "mdy"} or None
        Order of day and month. None infers it from the dates.
    read_all_chunks : callable, default=no chunks
        Returns all chunks of the column. It is called only if one chunk is not enough to infer the date order.
    """

    def __init__(self, date_order: str | None, read_all_chunks: Callable[[], Iterable[pl.Series]] = tuple) -> None:
        self._date_order = date_order
        self._read_all_chunks = read_all_chunks
        self._is_first_chunk = True

    def parse(self, cells: pl.Series) -> tuple[pl.Series, pl.Series]:
        """Return naive datetimes, and a mask of those that are UTC rather than local. Raises CellError."""
        if cells.has_nulls():
            raise CellError(cells.is_null().arg_true()[0], "the row has values but no time")
        times = self._parse_uniform(cells)
        if times is None:
            naive_times, is_utc = self._parse_mixed(cells.cast(pl.String))
        else:
            has_timezone = isinstance(times.dtype, pl.Datetime) and times.dtype.time_zone is not None
            naive_times, is_utc = times.cast(_NAIVE_DTYPE), pl.repeat(has_timezone, len(times), eager=True)
        is_valid = naive_times.is_between(*_VALID_TIME_RANGE).fill_null(False)
        reject_first_cell(~is_valid, cells.to_physical(), _INVALID_TIME_MESSAGE)
        self._is_first_chunk = False
        return naive_times, is_utc

    def _parse_uniform(self, cells: pl.Series) -> pl.Series | None:
        """Parse a column that is all datetimes, all one ISO 8601 format or all epoch times, or return None."""
        if cells.dtype in (pl.Datetime, pl.Date):
            return cells
        if cells.dtype.is_nested() or cells.dtype in (pl.Boolean, pl.Binary, pl.Time, pl.Duration):
            raise CellError(0, f"the time column contains {cells.dtype} values, not dates with times")
        if _COMPACT_DATE.fullmatch(str(cells[0])):
            return None
        if not cells.dtype.is_numeric():
            cells = cells.cast(pl.String)
            if (times := parse_iso_column(cells)) is not None:
                return times
        for dtype in (pl.Float64,) if cells.dtype.is_float() or cells.dtype.is_decimal() else (pl.Int64, pl.Float64):
            if not (numbers := cells.cast(dtype, strict=False)).has_nulls():
                return self._convert_epoch_times(numbers)
        return None

    def _parse_mixed(self, texts: pl.Series) -> tuple[pl.Series, pl.Series]:
        dates = DateColumn(texts)
        self._date_order = self._date_order or dates.infer_order()
        if not self._date_order and (ambiguity := dates.find_ambiguity()):
            orders = (DateColumn(chunk.cast(pl.String)).infer_order() for chunk in self._read_all_chunks())
            self._date_order = next(filter(None, orders), None)
            if not self._date_order:
                raise ambiguity
        naive_times, is_utc = dates.parse(self._date_order)
        if not naive_times.has_nulls():
            return naive_times, is_utc
        # Among dates, a number is accepted as an epoch time only if it has enough digits for a recent one.
        numbers = texts.str.strip_chars().str.replace(",", ".").str.extract(r"^(\d{9,}(?:\.\d+)?)$")
        epoch_times = self._convert_epoch_times(numbers.cast(pl.Float64)).cast(_NAIVE_DTYPE)
        return naive_times.fill_null(epoch_times), is_utc | naive_times.is_null()

    def _convert_epoch_times(self, numbers: pl.Series) -> pl.Series:
        """Convert seconds, ms, us or ns since 1970. For any date after 1973 the magnitude determines the unit."""
        if self._is_first_chunk and numbers.is_between(*_SPREADSHEET_SERIAL_RANGE).fill_null(False).all():
            cause = "looks like a spreadsheet serial date; format the column as date and time, and save it again"
            reject_first_cell(numbers.is_not_null(), numbers, cause)
        number = pl.col("number")
        # Small numbers are elapsed seconds only if all are small. Among epoch times they are placeholders or truncated.
        is_outlier = (number < 10**8) & (number.max() >= 10**9)
        time_us = (
            pl.when((number < 0) | is_outlier)
            .then(None)
            .when(number < 10**11)
            .then(number * 10**6)
            .when(number < 10**14)
            .then(number * 10**3)
            .when(number < 10**17)
            .then(number)
            .otherwise(number // 10**3)
        )
        time = time_us.round().cast(pl.Int64, strict=False).cast(pl.Datetime("us", "UTC"))
        return numbers.to_frame("number").select(time).to_series()
