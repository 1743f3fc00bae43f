"""Hive-style partitions: directories such as `host=web-1`, in which pandas, DuckDB and Spark store a column."""

from pathlib import Path
from urllib.parse import unquote

import polars as pl

from oddhost.sources.options import ReaderOptions
from oddhost.sources.tabular.columns import infer_column_roles

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def parse_partition_values(source: str, column_names: list[str], options: ReaderOptions) -> dict[str, str | None]:
    """Return the host, metric and device in the path `source` for which the file has no column of its own.

    Other partition keys, such as a date, do not identify a series and are ignored.
    """
    partitions = dict(part.split("=", 1) for part in Path(source).parent.parts if "=" in part)
    if not (missing_keys := [key for key in partitions if key not in column_names]):
        return {}
    roles = infer_column_roles([*column_names, *missing_keys], options)
    series_keys = (roles.host, roles.metric, *infer_column_roles(missing_keys, options).labels)
    return {
        key: None if partitions[key] == _NULL_PARTITION else unquote(partitions[key])
        for key in missing_keys
        if key in series_keys
    }


def build_partition_columns(source: str, column_names: list[str], options: ReaderOptions) -> list[pl.Expr]:
    """Return the values of `parse_partition_values` as literal columns."""
    values = parse_partition_values(source, column_names, options)
    return [pl.lit(value, pl.String).alias(key) for key, value in values.items()]
