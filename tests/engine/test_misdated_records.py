"""A record that is dated far ahead must not block the records that follow it."""

import lzma
from datetime import timedelta
from pathlib import Path

import polars as pl
import pytest

from oddhost import Monitor
from oddhost.scan import scan_sources
from tests.engine.synthetic import DAY, HostProfile, SyntheticHost, get_start_hours


def create_host():
    host = SyntheticHost(HostProfile(1, 300, 3, 1), 6)
    host.inject_offset("m1", 130, 1, 30)
    return host


def shift_times(frame, days):
    return frame.with_columns(pl.col("time") + timedelta(days=days))


@pytest.mark.parametrize("shifts", [[2], [365], [365, 3650]])
@pytest.mark.parametrize("record_count", [1, 5])
def test_later_records_undo_misdated_ones(shifts, record_count, tmp_path):
    host = create_host()
    monitor, reference = host.scan(100), host.scan(100)
    for days in shifts:
        monitor.observe(shift_times(host.to_frame(100)[:record_count], days).with_columns(pl.col("m0") * 9))
    monitor.save(tmp_path / "state")
    monitor = Monitor.load(tmp_path / "state")
    assert monitor.observe(host.to_frame(100)).equals(reference.observe(host.to_frame(100)))
    assert monitor.incidents() == reference.incidents()
    assert monitor.hosts()[0].misdated_records == record_count * len(shifts)


def test_misdated_first_record_is_undone():
    host, monitor = create_host(), Monitor()
    monitor.observe(shift_times(host.to_frame()[:1], 365))
    assert monitor.observe(host.to_frame()).equals(Monitor().observe(host.to_frame()))


def test_real_gap_is_kept_when_records_are_repeated_and_once_confirmed():
    host = create_host()
    before, inside, after = host.to_frame(0, 40), host.to_frame(50, 60), host.to_frame(4 * DAY)
    monitor, expected = Monitor(), Monitor().observe(pl.concat([before, after]))
    monitor.observe(pl.concat([before, after[:5]]))
    size_with_copy = monitor.engine.estimate_memory("web")
    assert monitor.observe(pl.concat([before, after]))[len(before) + 5 :].equals(expected[len(before) + 5 :])
    assert monitor.observe(inside)["score"].null_count() == len(inside)
    assert monitor.hosts()[0].misdated_records == 0
    assert monitor.engine.estimate_memory("web") < 0.75 * size_with_copy


@pytest.mark.parametrize("record_count", [1, 400])
def test_scan_discards_records_from_the_future(record_count, tmp_path):
    host, state = create_host(), tmp_path / "state"
    future = shift_times(host.to_frame(100)[:record_count], 100 * 365)
    pl.concat([host.to_frame(0, 100), future]).write_parquet(tmp_path / "first.parquet")
    host.to_frame(100).write_parquet(tmp_path / "second.parquet")
    first = scan_sources(tmp_path / "first.parquet", state=state)
    assert first.hosts[0].last == host.to_frame(0, 100)["time"][-1]
    assert [f"discarded {record_count} record" in warning for warning in first.warnings] == [True]
    second = scan_sources(tmp_path / "second.parquet", state=state)
    assert (get_start_hours(second.incidents), second.warnings) == ([130], [])


def test_released_state_with_misdated_record_recovers(tmp_path):
    """Release 0.1.0 saved this state after the first 100 hours and a record dated five years ahead."""
    host, state = create_host(), tmp_path / "state"
    state.write_bytes(lzma.decompress(Path(__file__).with_name("misdated_state.xz").read_bytes()))
    monitor = Monitor.load(state)
    assert monitor.hosts()[0].last.year == 2031
    assert monitor.observe(host.to_frame(100))["score"].null_count() == 0
    assert get_start_hours(monitor.incidents()) == [130]
    monitor.save(state)
    assert Monitor.load(state).hosts()[0].last == host.to_frame()["time"][-1]
