"""Parse the output of `sadf -d`: host, interval, timestamp and values, separated by semicolons."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from oddhost.sources.sysstat.horizontal import split_horizontal_rows
from oddhost.sources.sysstat.sections import (
    ActivitySection,
    read_lines,
    reject_rows,
    split_into_sections,
    warn_skipped_rows,
)

HEADER_PATTERN = r'^ *"?# ?hostname[;,\t" ]+interval[;,\t" ]+timestamp[;,\t" ]'


def parse_sections(path: Path, source: str) -> Iterator[ActivitySection]:
    """Parse a file into one section for each header."""
    text = pl.col("text")
    lines = read_lines(path, source).with_columns(_undo_spreadsheet_formatting(text)).filter(text != "")
    if lines.is_empty():
        return
    last_line = lines["line"][-1]
    fields = text.str.splitn(";", 4).struct.rename_fields(["host", "interval", "timestamp", "values"])
    lines = lines.with_columns(fields.struct.unnest(), is_header=text.str.contains(f"(?i){HEADER_PATTERN}"))
    lines = lines.with_columns(header=pl.when("is_header").then("values").forward_fill())
    # Restarts and comments have the interval -1.
    lines = lines.filter(~pl.col("is_header") & pl.col("interval").ne_missing("-1"))
    is_sample = pl.col("values").is_not_null()
    is_title = pl.col("header").is_null() | text.str.starts_with("#")
    warn_skipped_rows(lines.filter(~is_sample & ~is_title), source, "without a sample")
    rows = _parse_timestamps(lines.filter(is_sample), source)
    rows = rows.with_columns(text="values").drop("values", "timestamp", "interval")
    yield from split_into_sections(split_horizontal_rows(rows, source, last_line), source, ";", last_line)


def _undo_spreadsheet_formatting(text: pl.Expr) -> pl.Expr:
    """Restore semicolons as separators, and remove quotes and the padding of rows to one width."""
    text = text.str.replace_all("\t", ";", literal=True).str.replace_all('"', "", literal=True)
    text = pl.when(text.str.contains(";", literal=True)).then(text).otherwise(text.str.replace_all(",", ";"))
    return text.str.replace_all(" +; *|; +", ";").str.strip_chars_end(";")


def _parse_timestamps(rows: pl.DataFrame, source: str) -> pl.DataFrame:
    """Add the columns `time` and `zone`."""
    timestamp = pl.col("timestamp")
    formatted_time = timestamp.str.head(19).str.to_datetime("%Y-%m-%d %H:%M:%S", time_unit="us", strict=False)
    epoch_seconds = timestamp.cast(pl.UInt32, strict=False).cast(pl.Int64)
    rows = rows.with_columns(
        time=formatted_time.fill_null((epoch_seconds * 10**6).cast(pl.Datetime("us"))),
        zone=pl.when(epoch_seconds.is_null()).then(timestamp.str.slice(19).str.strip_chars()).otherwise(pl.lit("UTC")),
    )
    reject_rows(rows.filter(pl.col("time").is_null()), source, "is not a time in sadf's format", "timestamp")
    return rows
