import re
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddhost.core.incident import MetricAttribution
from oddhost.knowledge import Knowledge
from oddhost.report import charts
from oddhost.report.axes import LinearScale, compute_time_ticks
from tests.report.examples import RECORD_COUNT, make_incident, make_trace

LOAD = MetricAttribution("load", 97.0, 20.0)


def build_test_chart(metric=LOAD, **changes):
    return charts.build_incident_chart(make_trace(metric, **changes), make_incident(), Knowledge(), UTC)


def parse_polylines(path):
    """Return the absolute points of each line in SVG path data."""
    pairs = (np.array(re.findall(r"-?\d+", part), int).reshape(-1, 2) for part in path.split("M")[1:])
    return [steps.cumsum(axis=0) for steps in pairs]


def test_chart_values_can_be_decoded_from_ticks():
    chart = build_test_chart()
    (line,) = parse_polylines(chart.actual)
    slope, offset = np.polyfit(
        [tick.position for tick in chart.value_ticks], [float(tick.label) for tick in chart.value_ticks], 1
    )
    heights = np.interp(np.linspace(0, charts.WIDTH, RECORD_COUNT).round(), line[:, 0], line[:, 1])
    decoded = (1 - heights / charts.HEIGHT) * 100 * slope + offset
    np.testing.assert_allclose(decoded, make_trace(LOAD).actual, atol=0.3)
    assert chart.highlight == pytest.approx((150 / 2.99, 30 / 2.99), abs=0.02)


def test_percentage_band_is_clipped_at_100():
    chart = build_test_chart(MetricAttribution("cpu.%idle", 0.0, 90.0), actual=np.linspace(0, 100, RECORD_COUNT))
    assert parse_polylines(chart.band)[0][:, 1].min() == parse_polylines(chart.actual)[0][:, 1].min()


def test_missing_values_and_time_gaps_split_line():
    trace = make_trace(LOAD)
    with_missing = trace.actual.copy()
    with_missing[50:60] = np.nan
    assert len(parse_polylines(build_test_chart(actual=with_missing).actual)) == 2
    with_gap = trace.times + np.where(np.arange(RECORD_COUNT) > 200, 120, 0) * np.timedelta64(1, "m")
    assert len(parse_polylines(build_test_chart(times=with_gap).actual)) == 2
    assert build_test_chart(actual=np.full(RECORD_COUNT, np.nan)) is None


@given(st.floats(-1e18, 1e18), st.floats(0, 1e18))
def test_chart_stays_in_view_box_with_distinct_ticks(level, rise):
    constant = np.full(RECORD_COUNT, level)
    chart = build_test_chart(
        actual=constant + rise * (np.arange(RECORD_COUNT) > 150), expected=constant, low=constant, high=constant
    )
    (line,) = parse_polylines(chart.actual)
    assert ((line >= 0) & (line <= (charts.WIDTH, charts.HEIGHT))).all()
    assert 2 <= len({tick.label for tick in chart.value_ticks}) == len(chart.value_ticks) <= 5


def test_byte_ticks_are_round_in_display_unit():
    chart = build_test_chart(MetricAttribution("kbmemused", 7.5 * 2**20, 2**20))
    assert [tick.label for tick in chart.value_ticks][1:] == ["2 GB", "4 GB", "6 GB"]


def test_time_ticks_follow_daylight_saving_change():
    start = datetime(2026, 3, 28, 18, tzinfo=UTC).timestamp()
    ticks = compute_time_ticks(LinearScale(start, start + 20 * 3600), ZoneInfo("Europe/Berlin"), max_count=4)
    assert ticks == [(25, "29 Mar"), (50, "06:00"), (80, "12:00")]
