"""Parse the report that `sar` prints: a banner with host and date, then rows that start with a time of day."""

import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import polars as pl

from oddhost.core.errors import InputError
from oddhost.sources.date_parsing import describe_ambiguous_date, infer_date_order
from oddhost.sources.errors import quote_value
from oddhost.sources.sysstat.sections import (
    ActivitySection,
    read_lines,
    reject_rows,
    split_into_sections,
    warn_skipped_rows,
)

BANNER_PATTERN = r"^[ \t\f]*Linux\s+\S+\s+\((?P<host>[^\s()]+)\)\s+(?P<date>\S+)"
CPU_HEADER_PATTERN = r"^\d\d:\d\d:\d\d +([AP]M +)?CPU +%use?r +%nice "

_ROW_PATTERN = (
    r"^(?P<hour>\d?\d)[:.](?P<minute>[0-5]\d)[:.](?P<second>[0-5]\d) (?:(?P<meridiem>(?i:[AP]M)) )?(?P<values>.*)"
)
_NUMBER_PATTERN = r"(^| )-?\d[\d.,]*[%BkMGTP]?( |$)"
_HUMAN_READABLE_PATTERN = r"(^| )\d+[.,]\d[%BkMGTP]( |$)"
_SUMMARY_PATTERN = r"^[^\d:]{2,16}:"  # Average:, Durchschn.:, Summary:
# A smaller backward step is the end of daylight saving time or a clock adjustment, not midnight.
_MIN_MIDNIGHT_STEP_SECONDS = 3 * 3600


def parse_sections(path: Path, source: str, date_order: str | None) -> Iterator[ActivitySection]:
    """Parse a file of one or more reports into one section for each header."""
    text = pl.col("text")
    lines = read_lines(path, source).with_columns(text.str.replace_all(r"\s+", " "))
    last_line = lines["line"][-1]
    lines = lines.with_columns(text.str.extract_groups(BANNER_PATTERN).struct.unnest())
    lines = lines.with_columns(
        text.str.extract_groups(_ROW_PATTERN).struct.unnest(),
        pl.col("host", "date").forward_fill(),
        banner_line=pl.when(pl.col("host").is_not_null()).then("line").forward_fill(),
    )
    has_time = pl.col("values").is_not_null()
    is_unexpected = ~has_time & (pl.col("line") > pl.col("banner_line")) & ~text.str.contains(_SUMMARY_PATTERN)
    warn_skipped_rows(lines.filter(is_unexpected), source, "without a sample")
    rows = lines.filter(has_time)
    cause = "has no date or host; keep the first line that sar prints, which starts with Linux"
    reject_rows(rows.filter(pl.col("banner_line").is_null()), source, cause)
    reject_rows(rows.filter(pl.col("hour").cast(pl.Int64) > 23), source, "does not start with a time of day")
    rows = _assign_headers(_add_time_of_day(rows))
    if rows.is_empty():
        return
    rows = _add_times(rows, source, date_order)
    rows = rows.filter(~pl.col("is_header")).select("line", "host", "time", "header", text="values", zone=pl.lit(""))
    cause = "contains values that -h or --human has rounded; run sar again without that option"
    reject_rows(rows.filter(text.str.contains(_HUMAN_READABLE_PATTERN)), source, cause)
    yield from split_into_sections(rows, source, " ", last_line)


def _add_time_of_day(rows: pl.DataFrame) -> pl.DataFrame:
    """Add the `second_of_day` of each row, and that of the first row of its report as `first_second_of_day`."""
    hour, minute, second = (pl.col(name).cast(pl.Int64) for name in ("hour", "minute", "second"))
    hour = (hour % 12 + 12 * (pl.col("meridiem").str.to_uppercase() == "PM")).fill_null(hour)
    rows = rows.with_columns(second_of_day=hour * 3600 + minute * 60 + second)
    return rows.with_columns(first_second_of_day=pl.col("second_of_day").first().over("banner_line"))


def _assign_headers(rows: pl.DataFrame) -> pl.DataFrame:
    """Drop restarts and comments, and add `is_header` and the `header` that applies to each row."""
    values = pl.col("values")
    rows = rows.with_columns(is_header=~values.str.contains(_NUMBER_PATTERN))
    rows = rows.filter(~values.str.contains(r"^(LINUX RESTART|COM\b)"))
    return rows.with_columns(header=pl.when("is_header").then(values).forward_fill().over("banner_line"))


def _add_times(rows: pl.DataFrame, source: str, date_order: str | None) -> pl.DataFrame:
    """Add the naive `time`. Each activity restarts at the banner's date, and passes midnight where its time drops."""
    step = pl.col("second_of_day") - pl.col("second_of_day").shift().fill_null(pl.col("first_second_of_day"))
    rows = rows.with_columns(day_offset=(step < -_MIN_MIDNIGHT_STEP_SECONDS).cum_sum().over("banner_line", "header"))
    reports = rows.group_by("banner_line", maintain_order=True).agg(
        pl.col("date").first(),
        has_meridiem=pl.col("meridiem").is_not_null().any(),
        has_decimal_comma=pl.col("values").str.contains(r"\d,\d\d( |$)").any(),
    )
    dates = {
        banner_line: _parse_banner_date(text, source, banner_line, date_order, has_meridiem, has_decimal_comma)
        for banner_line, text, has_meridiem, has_decimal_comma in reports.iter_rows()
    }
    midnight = pl.col("banner_line").replace_strict(dates, return_dtype=pl.Datetime("us"))
    return rows.with_columns(time=midnight + pl.duration(days="day_offset", seconds="second_of_day"))


def _parse_banner_date(
    text: str, source: str, line_number: int, date_order: str | None, has_meridiem: bool, has_decimal_comma: bool
) -> datetime:
    invalid_date = InputError(source, f"{quote_value(text)} is not a date; run sar with S_TIME_FORMAT=ISO", line_number)
    if not (match := re.fullmatch(r"(\d{1,4})([-./])(\d\d?)[-./](\d{1,4})\.?", text)):
        raise invalid_date
    first, separator, second, third = int(match[1]), match[2], int(match[3]), int(match[4])
    if len(match[1]) == 4:
        year, month, day = first, second, third
    else:
        # The month comes first in the en_US locale, which has AM and PM, and in sar's default, the C locale.
        is_c_locale = len(match[4]) == 2 and not has_decimal_comma
        locale_order = "mdy" if separator == "/" and (has_meridiem or is_c_locale) else None
        date_order = date_order or infer_date_order(first, second, separator) or locale_order
        if date_order is None and first != second:
            raise InputError(source, describe_ambiguous_date(text), line_number)
        day, month = (first, second) if date_order == "dmy" else (second, first)
        year = third + 2000 if third < 100 else third
    try:
        return datetime(year, month, day)
    except ValueError:
        raise invalid_date from None
