from datetime import UTC, datetime

import pandas as pd
import polars as pl
import pytest

from oddhost import OddhostError
from oddhost.core.records import TIME_DTYPE, normalize_records

NOON = datetime(2024, 1, 31, 12, tzinfo=UTC)


def test_normalize_records_returns_valid_frame_unchanged():
    frame = pl.DataFrame({"time": [NOON], "host": "a", "cpu": pl.Series([1], dtype=pl.Float32), "procs": 3})
    assert normalize_records(frame) is frame


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Tokyo"])
def test_normalize_records_converts_any_unit_and_timezone(unit, zone):
    records = normalize_records(pl.DataFrame({"cpu": 1.0, "time": pl.Series([NOON]).cast(pl.Datetime(unit, zone))}))
    assert records.dtypes[0] == TIME_DTYPE
    assert records.rows() == [(NOON, "localhost", 1.0)]


def test_normalize_records_casts_hosts_and_booleans():
    records = normalize_records(pl.DataFrame({"time": [NOON] * 2, "host": [7, 3], "up": [True, False], "none": None}))
    assert records.rows() == [(NOON, "7", 1.0, None), (NOON, "3", 0.0, None)]
    assert records.dtypes[2:] == [pl.Float64] * 2


def test_normalize_records_converts_pandas_time_index_and_nullable_columns():
    columns = {"host": pd.Categorical(["b", "a"]), "n": pd.array([1, None]), "up": pd.array([None, True]), 5: None}
    frame = pd.DataFrame(columns, index=pd.DatetimeIndex([NOON, NOON]).tz_convert("Europe/Berlin"))
    assert normalize_records(frame).rows() == [(NOON, "b", 1, None, None), (NOON, "a", None, 1, None)]


@pytest.mark.parametrize("library", [pl, pd])
@pytest.mark.parametrize(
    ("column", "values"), [("time", [NOON, None]), ("time", [1, 2]), ("host", ["a", None]), ("cpu", ["low", "high"])]
)
def test_normalize_records_names_invalid_column(library, column, values):
    frame = library.DataFrame({"time": [NOON, NOON], "host": ["a", "b"], "cpu": [1.0, 2.0], column: values})
    with pytest.raises(OddhostError, match=f"column '{column}'"):
        normalize_records(frame)
