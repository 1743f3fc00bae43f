"""The record schema, which sources produce and the engine consumes: `time`, `host`, then one column per metric."""

from typing import Any

import polars as pl

from oddhost.core.errors import OddhostError

TIME_DTYPE = pl.Datetime("us", "UTC")
DEFAULT_HOST = "localhost"
KEY_COLUMNS = ["time", "host"]

_NUMERIC_DTYPES = frozenset(
    {pl.Float32, pl.Float64, pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64}
)


def normalize_records(frame: Any) -> pl.DataFrame:
    """Convert a Polars or pandas frame to the record schema, preserving row order.

    Naive times are UTC, and a frame without a `host` column belongs to "localhost". Raises OddhostError if a column
    cannot be converted.
    """
    table = frame if isinstance(frame, pl.DataFrame) else _convert_pandas_frame(frame)
    if _has_record_schema(table):
        return table
    if "time" not in table.columns:
        raise OddhostError(f"records need a column named 'time'; the first columns here are {table.columns[:8]}")
    hosts = table["host"] if "host" in table.columns else pl.repeat(DEFAULT_HOST, table.height, eager=True)
    metrics = (_cast_metric_column(column) for column in table.get_columns() if column.name not in KEY_COLUMNS)
    return pl.DataFrame([_cast_time_column(table["time"]), _cast_host_column(hosts.alias("host")), *metrics])


def _has_record_schema(table: pl.DataFrame) -> bool:
    if table.columns[:2] != KEY_COLUMNS:
        return False
    time_dtype, host_dtype, *metric_dtypes = table.dtypes
    return (
        time_dtype == TIME_DTYPE
        and isinstance(host_dtype, pl.String)
        and _NUMERIC_DTYPES.issuperset(map(type, metric_dtypes))
        and not table.to_series(0).has_nulls()
        and not table.to_series(1).has_nulls()
    )


def _check_no_nulls(column: pl.Series) -> None:
    if column.has_nulls():
        raise OddhostError(f"column {column.name!r} has no value in row {column.is_null().arg_max()} (counted from 0)")


def _cast_time_column(column: pl.Series) -> pl.Series:
    _check_no_nulls(column)
    if len(column) and not isinstance(column.dtype, pl.Datetime):
        raise OddhostError(f"column 'time' holds {column.dtype} values; convert it to datetimes")
    return column.cast(TIME_DTYPE)


def _cast_host_column(column: pl.Series) -> pl.Series:
    _check_no_nulls(column)
    if len(column) and not (column.dtype.is_integer() or column.dtype in (pl.String, pl.Categorical, pl.Enum)):
        raise OddhostError(f"column 'host' holds {column.dtype} values; it needs strings or integers")
    return column.cast(pl.String)


def _cast_metric_column(column: pl.Series) -> pl.Series:
    if type(column.dtype) in _NUMERIC_DTYPES:
        return column
    if column.null_count() == len(column):
        return pl.Series(column.name, dtype=pl.Float64).clear(len(column))
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64)
    raise OddhostError(f"column {column.name!r} holds {column.dtype} values, not numbers; convert it or drop it")


def _convert_pandas_frame(frame: Any) -> pl.DataFrame:
    """Convert `frame` column by column, because `pl.from_pandas` needs pyarrow, which pandas does not require."""
    if not (hasattr(frame, "iloc") and hasattr(frame, "columns")):
        raise OddhostError(f"records must be a Polars or pandas DataFrame, not {type(frame).__name__}")
    if frame.columns.has_duplicates:
        raise OddhostError(f"column {frame.columns[frame.columns.duplicated()][0]!r} occurs twice")
    columns = {str(name): column for name, column in frame.items()}
    for level in map(frame.index.get_level_values, range(frame.index.nlevels)):
        if level.dtype.kind == "M" or level.name == "host":
            columns.setdefault("host" if level.name == "host" else "time", level.to_series())
    return pl.DataFrame([_convert_pandas_column(name, column) for name, column in columns.items()])


def _convert_pandas_column(name: str, column: Any) -> pl.Series:
    if column.dtype.kind == "M":
        return pl.Series(name, column.to_numpy(dtype="datetime64[us]"))
    values = column.to_numpy()
    if values.dtype.kind == "O":
        return pl.Series(name, column.to_numpy(dtype=object, na_value=None).tolist(), strict=False)
    return pl.Series(name, values, nan_to_null=True)
