"""Parse columns of cells as metrics: missing values, decimal commas, thousands separators and units."""

import math
import re

import polars as pl

from oddhost.sources.errors import quote_value, reject_first_cell

_MISSING_VALUES = [
    *("", "-", "--", "\u2013", "\u2014", "?", "na", "n/a", "<na>", "null", "none", "nil", "undefined", "\\n"),
    *("no data", "\u221e", "-\u221e", "#n/a", "#nv", "#div/0!", "#value!", "#num!", "#ref!", "#null!"),
]
_BOOLEAN_VALUES = {"true": "1", "false": "0"}
_NUMBER_AND_UNIT = r"^(?P<number>[+-]?[\d.,](?:[\d.,'\s]*\d)?(?:[eE][+-]?\d+)?)\s*(?P<unit>[^\d\s]*)$"
# By decimal mark, the pattern of a number with thousands separators.
_GROUPED_NUMBER = {
    mark: rf"^[+-]?[1-9]\d{{0,2}}(?:[{other_mark}'\s]\d{{3}})+(?:[{mark}]\d+)?$" for mark, other_mark in (".,", ",.")
}

_PREFIX_FACTORS = {"": 1.0, "k": 1e3} | {
    letter + infix: base**exponent
    for exponent, letter in enumerate("KMGTP", 1)
    for infix, base in (("", 1e3), ("i", 1024.0))
}
# The units that Grafana writes into formatted exports, as multiples of a byte, a bit, a second or one.
_UNIT_FACTORS = {
    **{
        prefix + unit: factor
        for prefix, factor in _PREFIX_FACTORS.items()
        for unit in ("B", "B/s", "b", "b/s", "bps", "Bps")
    },
    "ns": 1e-9,
    "\u00b5s": 1e-6,
    "\u03bcs": 1e-6,
    "us": 1e-6,
    "ms": 1e-3,
    "s": 1.0,
    "min": 60.0,
    "mins": 60.0,
    "hour": 3600.0,
    "hours": 3600.0,
    "day": 86400.0,
    "days": 86400.0,
    "K": 1e3,
    "Mil": 1e6,
    "Bil": 1e9,
    **dict.fromkeys(("", "%", "\u00b0C", "io/s", "ops/s", "req/s", "p/s"), 1.0),
}


class NumberParser:
    """Parses the metrics of one file, table by table, and remembers the column types and the number format.

    Parameters
    ----------
    default_decimal_mark : {".", ","} or None
        The decimal mark if only ambiguous numbers such as 1,234 occur. With None, they are an error.

    Attributes
    ----------
    decimal_mark : {".", ","} or None
        The inferred decimal mark, or None until a number with a comma occurs.
    text_columns : set of str
        The columns that were found not to be metrics.
    """

    def __init__(self, default_decimal_mark: str | None) -> None:
        self.decimal_mark: str | None = None
        self.text_columns: set[str] = set()
        self._default_decimal_mark = default_decimal_mark
        self._metric_columns: set[str] = set()
        self._columns_with_units: set[str] = set()
        self._required_columns: set[str] = set()

    def parse(self, cells: pl.DataFrame, *, require_numbers: bool = False) -> pl.DataFrame:
        """Return Float64 columns, with null for missing and non-finite values.

        Text columns are omitted, or raise CellError if `require_numbers` is true.
        """
        if require_numbers:
            self._required_columns.update(cells.columns)
        columns = [
            column.cast(pl.String) if column.dtype in (pl.Categorical, pl.Enum) else column
            for column in cells.get_columns()
            if column.name not in self.text_columns
        ]
        if self.decimal_mark is None:
            self.decimal_mark = self._infer_decimal_mark([column for column in columns if column.dtype == pl.String])
        metrics = [metric for metric in map(self._parse_column, columns) if metric is not None]
        self._metric_columns.update(metric.name for metric in metrics if metric.null_count() < len(metric))
        return pl.DataFrame([_nullify_non_finite(metric) for metric in metrics])

    def _infer_decimal_mark(self, columns: list[pl.Series]) -> str | None:
        if not any(column.str.contains(",", literal=True).any() for column in columns):
            return None
        mantissa_pattern = r"^\s*([+-]?[\d.,]+)(?:[eE][+-]?\d+)?\s*[^\d\s]*\s*$"
        mantissa_columns = [column.str.extract(mantissa_pattern) for column in columns]
        mantissas = pl.concat(mantissa_columns).drop_nulls()
        # 12,5 and 12.5 determine the decimal mark; 1,234 and 1.234 do not.
        point_count, comma_count = (
            (
                mantissas.str.contains(rf"^[^{mark}]*[{mark}]\d+$")
                & ~mantissas.str.contains(_GROUPED_NUMBER[other_mark])
            ).sum()
            for mark, other_mark in (".,", ",.")
        )
        if point_count or comma_count:
            return "," if comma_count > point_count else "."
        if mantissas.str.contains(",.*,").any():
            return "."
        if not mantissas.str.contains(",").any():
            return None
        if self._default_decimal_mark is None:
            cause = "may have a decimal comma or a thousands comma; save the numbers with a decimal point"
            for column in mantissa_columns:
                reject_first_cell(column.str.contains(","), column, cause)
        return self._default_decimal_mark

    def _parse_column(self, column: pl.Series) -> pl.Series | None:
        """Return the column as Float64, or None if it is not a metric."""
        if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
            return column.cast(pl.Float64)
        if column.dtype == pl.String:
            return self._parse_strings(column)
        if column.null_count() == len(column):
            return pl.Series(column.name, dtype=pl.Float64).clear(len(column))
        if isinstance(column.dtype, pl.Duration):
            return column.dt.total_microseconds() / 1e6
        self._mark_as_text(column, column.is_not_null())
        return None

    def _parse_strings(self, cells: pl.Series) -> pl.Series | None:
        numbers = self._cast_to_float(cells)
        if numbers.null_count() == cells.null_count():
            return numbers
        rows = (numbers.is_null() & cells.is_not_null()).arg_true()
        formatted = self._parse_formatted_numbers(cells.gather(rows), plain_count=int(numbers.is_finite().sum()))
        numbers = numbers.scatter(rows, formatted)
        is_invalid = numbers.is_null() & cells.is_not_null()
        if is_invalid.sum() > numbers.is_finite().sum():
            self._mark_as_text(cells, is_invalid)
            return None
        _reject_non_numbers(cells, is_invalid)
        return numbers

    def _cast_to_float(self, cells: pl.Series) -> pl.Series:
        """Parse plain numbers with the file's decimal mark, with null for anything else."""
        if self.decimal_mark == ",":
            # A point is then no decimal mark, so it is replaced by a character that fails the cast.
            cells = cells.str.replace(".", "!", literal=True).str.replace(",", ".")
        return cells.cast(pl.Float64, strict=False)

    def _parse_formatted_numbers(self, cells: pl.Series, plain_count: int) -> pl.Series:
        """Parse cells that are not plain numbers, with NaN for a missing-value marker and null for an invalid cell.

        `plain_count` is the number of plain numbers in the same column.
        """
        name, mark = cells.name, self.decimal_mark or "."
        cells = cells.str.strip_chars().str.replace("\u2212", "-", literal=True)
        lowercase = cells.str.to_lowercase()
        digits, units = cells.str.extract_groups(_NUMBER_AND_UNIT).struct.unnest().get_columns()
        is_grouped = digits.str.contains(_GROUPED_NUMBER[mark])
        ungrouped = digits.str.replace_all(rf"[^\d{mark}+-]", "").zip_with(is_grouped, digits)
        # A column is in base units unless its name ends in a unit, as `latency_ms` does.
        factors = units.replace_strict(_UNIT_FACTORS, default=None, return_dtype=pl.Float64) / _get_suffix_factor(name)
        has_unit = (units != "") & factors.is_not_null()
        if name not in self._metric_columns and has_unit.sum() > plain_count:
            self._columns_with_units.add(name)
        factors = factors.set(units == "", 1.0)
        if name not in self._columns_with_units:
            # Among plain numbers, a unit that would change the value is invalid.
            factors = factors.set(factors != 1.0, None)
        keywords = lowercase.replace(_BOOLEAN_VALUES).str.extract(r"^([01]|[+-]?(?:nan|inf|infinity))$")
        numbers = (self._cast_to_float(ungrouped) * factors).fill_null(keywords.cast(pl.Float64))
        return numbers.set(lowercase.is_in(_MISSING_VALUES), float("nan"))

    def _mark_as_text(self, cells: pl.Series, is_invalid: pl.Series) -> None:
        """Exclude a column from the metrics, or raise CellError if it is known to be one."""
        if cells.name in self._metric_columns or cells.name in self._required_columns:
            _reject_non_numbers(cells, is_invalid)
        self.text_columns.add(cells.name)


def _reject_non_numbers(cells: pl.Series, is_invalid: pl.Series) -> None:
    reject_first_cell(is_invalid, cells, f"in column {quote_value(cells.name)} is not a number")


def _get_suffix_factor(name: str) -> float:
    """Return the factor of the unit that ends a column name, or 1."""
    suffix = re.split(r"[\s_(\[]", name.rstrip(")]"))[-1].lower()
    return next((factor for unit, factor in _UNIT_FACTORS.items() if unit.lower() == suffix and len(unit) > 1), 1.0)


def _nullify_non_finite(metric: pl.Series) -> pl.Series:
    # A sum detects non-finite values more cheaply than a mask does.
    return metric if math.isfinite(metric.sum()) else metric.set(~metric.is_finite(), None)
