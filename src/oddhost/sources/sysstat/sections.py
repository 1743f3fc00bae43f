"""The output of the sysstat parsers, and what `sar` and `sadf -d` share: rows of fields under repeating headers."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from oddhost.core.errors import InputError
from oddhost.core.text import format_count
from oddhost.sources.errors import emit_warning, quote_value
from oddhost.sources.sysstat.activities import IGNORED_ACTIVITY_COLUMNS, identify_activity
from oddhost.sources.text import read_blocks

MAX_HEADERS = 1_000  # sysstat has about 45


@dataclass(frozen=True)
class ActivitySection:
    """The rows of one activity in file order, with its values as text under sysstat's column names.

    The other columns are `line`, `host`, `time` (naive), `zone` ("UTC", another name or "") and optionally `device`.
    """

    activity: str
    rows: pl.DataFrame


def read_lines(path: Path, source: str) -> pl.DataFrame:
    """Return the `line` number and the stripped `text` of each line that is not blank."""
    # sar's translated words, which are not parsed, are in the encoding of the locale that printed them.
    parts = [pl.DataFrame(schema={"line": pl.UInt32, "text": pl.String})]
    for block in read_blocks(path, source, errors="replace"):
        texts = pl.Series("text", block.text.split("\n")[:-1], pl.String).str.strip_chars()
        parts.append(texts.to_frame().with_row_index("line", offset=block.first_line).filter(texts != ""))
    return pl.concat(parts)


def reject_rows(rows: pl.DataFrame, source: str, cause: str, column: str = "text") -> None:
    """Raise InputError for the first of `rows`, if there is one, quoting its value in `column`."""
    if rows.height:
        raise InputError(source, f"{quote_value(rows[column][0])} {cause}", rows["line"][0])


def warn_skipped_rows(rows: pl.DataFrame, source: str, cause: str) -> None:
    """Warn that `rows` are skipped, if there are any."""
    if rows.height:
        message = f"skipped {format_count(rows.height, 'line')} {cause}: {quote_value(rows['text'][0])}"
        emit_warning(f"{source}:{rows['line'][0]}", message)


def split_into_sections(rows: pl.DataFrame, source: str, separator: str, last_line: int) -> Iterator[ActivitySection]:
    """Split rows into fields, and group them by activity.

    `rows` has the common columns of a section, and each row's `text` and `header`, both without the time.
    `last_line` is the number of the file's last line, which may be truncated.
    """
    reject_rows(rows.filter(pl.col("header").is_null()), source, "has no header above it")
    if rows["header"].n_unique() > MAX_HEADERS:
        raise InputError(source, f"has more than {MAX_HEADERS:,} different headers, which sysstat does not write")
    for (header_text,), group in rows.partition_by("header", as_dict=True).items():
        header = str(header_text).split(separator)
        if IGNORED_ACTIVITY_COLUMNS.intersection(header):
            continue
        if not (identified := identify_activity(header)):
            warn_skipped_rows(group, source, f"under the unknown header {quote_value(header_text)}")
            continue
        activity, indices = identified
        group = group.with_columns(fields=pl.col("text").str.split(separator))
        group = _select_complete_rows(group, header, source, last_line)
        fields = {column: pl.col("fields").list.get(index) for column, index in indices.items()}
        if header[-1] == "MOUNTPOINT":
            fields["device"] = pl.col("fields").list.slice(indices["device"]).list.join(separator)
        yield ActivitySection(activity, group.select("line", "host", "time", "zone", **fields))


def _select_complete_rows(rows: pl.DataFrame, header: list[str], source: str, last_line: int) -> pl.DataFrame:
    """Drop a truncated last line, and reject any other row with the wrong number of fields."""
    extra_field_count = pl.col("fields").list.len().cast(pl.Int64) - len(header)
    is_truncated = (extra_field_count < 0) & (pl.col("line") == last_line)
    warn_skipped_rows(rows.filter(is_truncated), source, "truncated at the end of the file")
    # CPU* stands for one column per CPU, and a mount point may contain spaces.
    is_mismatch = extra_field_count < 0 if header[-1] in ("CPU*", "MOUNTPOINT") else extra_field_count != 0
    cause = f"does not match the {len(header)} columns of its header"
    reject_rows(rows.filter(is_mismatch & ~is_truncated), source, cause)
    return rows.filter(~is_truncated)
