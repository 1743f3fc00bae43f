import json
from datetime import UTC, datetime

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import oddhost
from oddhost.evaluate.evaluation import evaluate_sources
from oddhost.scan import scan_sources
from oddhost.sources import spill, stream
from tests.scan.churn import (
    FAULT_RECORD_COUNT,
    INTERVAL_SECONDS,
    RECORDS_PER_DAY,
    START,
    format_sadf,
    make_activities,
    make_long_table,
    write_recording,
)

FORMATS = ["daily sadf", "monthly sadf", "long CSV", "long Parquet"]
MONTH_RECORD_COUNT = 30 * RECORDS_PER_DAY
FAULT_START = START + (MONTH_RECORD_COUNT - FAULT_RECORD_COUNT) * INTERVAL_SECONDS


@pytest.mark.parametrize("veths_per_hour", [2, 20])
@pytest.mark.parametrize("file_format", FORMATS)
def test_stream_yields_cells_in_proportion_to_values(tmp_path, file_format, veths_per_hour):
    value_count = MONTH_RECORD_COUNT * (1 + 9 * veths_per_hour)
    with stream(write_recording(tmp_path / "data", file_format, 30, veths_per_hour)) as recording:
        assert recording.total == MONTH_RECORD_COUNT
        frames = list(recording.group_by_group() if veths_per_hour == 2 else recording)
    assert pl.concat(frame["time"] for frame in frames).is_sorted()
    assert sum(frame.height for frame in frames) == MONTH_RECORD_COUNT
    assert sum(column.count() for frame in frames for column in frame.get_columns()[2:]) == value_count
    assert max(frame.height * (frame.width - 2) for frame in frames) <= spill.MAX_BUFFER_BYTES // 64


@pytest.mark.parametrize("file_format", FORMATS)
def test_read_returns_same_values_for_each_format(tmp_path, file_format):
    expected = make_long_table(2, 2).pivot("metric", index="time", values="value").drop("time")
    records = oddhost.read(write_recording(tmp_path / "data", file_format, 2, 2))
    assert_frame_equal(records.drop("time", "host"), expected, check_column_order=False, check_exact=True)


def test_read_resolves_repeated_hour_of_short_lived_devices(tmp_path):
    _, net = make_activities(2, 2)
    times = pl.from_epoch(pl.col("time") + 299 * 86_400).dt.replace_time_zone("UTC")
    local_times = times.dt.convert_time_zone("Europe/Berlin").dt.strftime("%F %T")
    (tmp_path / "data").write_text(format_sadf(net.with_columns(local_times)))
    records = oddhost.read(tmp_path / "data", timezone="Europe/Berlin")
    assert records["time"].equals(net.select(times.unique().sort()).to_series())


def test_stream_accepts_json_lines_with_changing_keys(tmp_path):
    rows = ({"time": START + index, "cpu": 1, f"a{index}": 2, f"b{index}": 3} for index in range(6000))
    (tmp_path / "data").write_text("\n".join(map(json.dumps, rows)))
    with stream(tmp_path / "data") as recording:
        assert sum(column.sum() for frame in recording for column in frame.get_columns()[2:]) == 6000 * 6


def test_stream_splits_one_time_of_hosts_with_different_metrics(tmp_path):
    rows = (f"{START},h{index // 10},m{index},1\n" for index in range(20_000))
    (tmp_path / "data").write_text("time,host,metric,value\n" + "".join(rows))
    with stream(tmp_path / "data") as recording:
        shapes = [frame.shape for frame in recording]
    assert sum(height for height, _ in shapes) == 2000
    assert max(height * (width - 2) for height, width in shapes) <= spill.MAX_BUFFER_BYTES // 2


def test_read_names_remedy_for_too_many_cells(tmp_path):
    with pytest.raises(oddhost.InputError, match=r"4,320 records and 129,601 metrics.*oddhost.sources.stream"):
        oddhost.read(write_recording(tmp_path / "data", "long Parquet", 30, 20))


@pytest.mark.parametrize(("file_format", "veths_per_hour"), [("daily sadf", 2), ("long Parquet", 20)])
def test_scan_detects_fault_after_month_of_churn(tmp_path, file_format, veths_per_hour):
    result = scan_sources(write_recording(tmp_path / "data", file_format, 30, veths_per_hour))
    incident = result.incidents[-1]
    assert incident.start.timestamp() >= FAULT_START
    assert incident.metrics[0].name == "cpu.%user"


def test_evaluate_with_operator_accepts_month_of_churn(tmp_path):
    (tmp_path / "labels").write_text(f"start,end\n{FAULT_START},{FAULT_START + 86_400}\n")
    sources, since = [write_recording(tmp_path / "data", "long CSV", 30, 2)], datetime(2024, 1, 8, tzinfo=UTC)
    evaluation = evaluate_sources(oddhost.Monitor, sources, tmp_path / "labels", since=since, with_operator=True)
    assert [summary.overall.caught for summary in evaluation.summaries] == [1, 1]
