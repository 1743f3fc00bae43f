"""Parse dates and times written as text, in ISO 8601 or in the many other common formats."""

import re

import polars as pl

from oddhost.sources.errors import CellError, quote_value

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:length]: str(number) for number, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, 9)
}

_ISO_DATETIME = re.compile(r"\d{4}-\d\d-\d\d([T ])\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:?\d\d)?")
_GENERAL_DATETIME = (
    r"^(?P<field1>\d{1,4}|[a-z]{3,9})(?P<separator>[-/. ]) ?"
    r"(?P<field2>\d{1,2}|[a-z]{3,9})[-/., ]+(?P<field3>\d{4}|\d{1,2})"
    r"(?:[t ,_:@]+(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r" ?(?P<meridiem>[ap]m)? ?(?P<utc>z|utc|gmt)?"
    r"(?:(?P<offset_sign>[+-])(?P<offset_hours>[01]?\d)(?::?(?P<offset_minutes>[0-5]\d))?(?: [a-z]{3,5})?)?)?$"
)
# These substitutions convert other formats to one that _GENERAL_DATETIME matches.
_NORMALIZATIONS = [
    (r"\s+", " "),
    (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ", ""),
    (r"^([a-z]{3} \d+|\d+ [a-z]{3}) (\d+:.*) (\d{4})$", "${1} ${3} ${2}"),  # date(1) puts the year last
    (r"^(\d{4})(\d\d)(\d\d)[t _-]?(\d\d)(\d\d)(\d\d)", "${1}-${2}-${3} ${4}:${5}:${6}"),
    (r"^(\d{4})(\d\d)(\d\d)(\d\d)(\d\d)$", "${1}-${2}-${3} ${4}:${5}"),
    (r"^(\d{4})(\d\d)(\d\d)( |$)", "${1}-${2}-${3}${4}"),
]

_FIELD1, _FIELD2, _FIELD3 = pl.col("field1"), pl.col("field2"), pl.col("field3")
_IS_YEAR_FIRST = _FIELD1.str.contains(r"^\d{4}$")
_DEPENDS_ON_ORDER = ~_IS_YEAR_FIRST & (_FIELD1 + _FIELD2).str.contains(r"^\d+$")


def infer_date_order(first_field: int, second_field: int, separator: str) -> str | None:
    """Return "dmy" or "mdy" if the first two fields of a numeric date with the year last imply it, otherwise None."""
    if second_field > 12:
        return "mdy"
    if first_field > 12 or separator == ".":
        return "dmy"
    return None


def describe_ambiguous_date(text: str) -> str:
    """Return the error message for a date whose order of day and month is unknown."""
    return f"{quote_value(text)} may have the day or the month first; specify --date-order dmy or mdy"


def parse_iso_column(texts: pl.Series) -> pl.Series | None:
    """Parse a column that uses one ISO 8601 format throughout, or return None.

    This is the fast path. The result has a time zone if the text has one.
    """
    match = _ISO_DATETIME.fullmatch(texts[0])
    if not match:
        return None
    separator, fraction, zone = match.groups()
    zone_format = "" if not zone else "Z" if zone == "Z" else "%#z"
    time_format = f"%Y-%m-%d{separator}%H:%M:%S{'%.f' if fraction else ''}{zone_format}"
    times = texts.str.to_datetime(time_format, time_unit="us", strict=False)
    if times.has_nulls():
        return None
    return times.dt.replace_time_zone("UTC") if zone == "Z" else times


class DateColumn:
    """A column of dates with optional times, in any mix of the supported formats, split into fields."""

    def __init__(self, texts: pl.Series) -> None:
        self._texts = texts.alias("text")
        normalized = pl.col("text").str.strip_chars().str.to_lowercase()
        for pattern, replacement in _NORMALIZATIONS:
            normalized = normalized.str.replace_all(pattern, replacement)
        distinct = self._texts.unique(maintain_order=True).to_frame()
        self._fields = distinct.with_columns(fields=normalized.str.extract_groups(_GENERAL_DATETIME)).unnest("fields")

    def infer_order(self) -> str | None:
        """Return the order of day and month that the first conclusive date implies, or None."""
        # 24-01-31 is not conclusive, because the year may come first.
        has_year_last = (pl.col("separator") != "-") | (_FIELD3.str.len_bytes() == 4)
        dates = self._fields.filter(_DEPENDS_ON_ORDER, has_year_last).select("field1", "field2", "separator")
        for first_field, second_field, separator in dates.unique(maintain_order=True).iter_rows():
            if date_order := infer_date_order(int(first_field), int(second_field), separator):
                return date_order
        return None

    def find_ambiguity(self) -> CellError | None:
        """Return the error to raise if the order of day and month stays unknown, or None if no date depends on it."""
        ambiguous = self._fields.filter(_DEPENDS_ON_ORDER, _FIELD1.str.zfill(2) != _FIELD2.str.zfill(2))["text"]
        if ambiguous.is_empty():
            return None
        return CellError(self._texts.index_of(ambiguous[0]) or 0, describe_ambiguous_date(ambiguous[0]))

    def parse(self, date_order: str | None) -> tuple[pl.Series, pl.Series]:
        """Return naive datetimes (null where invalid), and a mask of those that are UTC because they had a zone."""
        is_utc = pl.col("utc").is_not_null() | pl.col("offset_sign").is_not_null()
        offset_sign = pl.when(pl.col("offset_sign") == "-").then(-1).otherwise(1)
        offset_minutes = (_parse_integer("offset_hours") * 60 + _parse_integer("offset_minutes")) * offset_sign
        iso_text = pl.concat_str(_format_iso_date(date_order), _format_iso_time_of_day(), separator=" ")
        time = iso_text.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False)
        distinct = self._fields.select("text", time=time - pl.duration(minutes=offset_minutes), is_utc=is_utc)
        parsed = self._texts.to_frame().join(distinct, on="text", how="left", maintain_order="left")
        return parsed["time"], parsed["is_utc"]


def _parse_integer(field: str) -> pl.Expr:
    return pl.col(field).cast(pl.Int64).fill_null(0)


def _format_iso_date(date_order: str | None) -> pl.Expr:
    is_month_first = _FIELD1.str.contains("^[a-z]") | (_DEPENDS_ON_ORDER & pl.lit(date_order == "mdy"))
    year = (
        pl.when(_IS_YEAR_FIRST)
        .then(_FIELD1)
        .when(_FIELD3.str.len_bytes() == 2)
        .then("20" + _FIELD3)
        .when(_FIELD3.str.len_bytes() == 4)
        .then(_FIELD3)
    )
    month = pl.when(is_month_first).then(_FIELD1).otherwise(_FIELD2).replace(_MONTH_NUMBERS)
    day = pl.when(_IS_YEAR_FIRST).then(_FIELD3).when(is_month_first).then(_FIELD2).otherwise(_FIELD1)
    return pl.concat_str(year, month.str.zfill(2), day.str.zfill(2), separator="-")


def _format_iso_time_of_day() -> pl.Expr:
    hour, meridiem = _parse_integer("hour"), pl.col("meridiem")
    hour_from_meridiem = hour % 12 + (meridiem == "pm").cast(pl.Int64) * 12
    hour = pl.when(meridiem.is_null()).then(hour).when(hour <= 12).then(hour_from_meridiem)
    fields = (hour, _parse_integer("minute"), _parse_integer("second"))
    padded = (field.cast(pl.String).str.zfill(2) for field in fields)
    return pl.concat_str(*padded, separator=":") + "." + pl.col("fraction").fill_null("0").str.head(6)
