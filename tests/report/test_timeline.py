from datetime import UTC, timedelta

import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from oddhost.report.timeline import MAX_CELLS, ScoreSummary, build_timeline
from tests.report.examples import START, get_time_at_minute, make_host, make_incident, make_scores

RECORD_STRATEGY = st.tuples(st.integers(0, 10**7), st.sampled_from("ab"), st.floats(0, 100))


def build_summary(*frames):
    summary = ScoreSummary()
    for frame in frames:
        summary.add(frame)
    return summary


@given(st.lists(RECORD_STRATEGY, min_size=1), st.integers(1, 10))
def test_score_summary_keeps_cell_maxima_for_any_batching(rows, batch_size):
    records = [(START + timedelta(seconds=second), name, score) for second, name, score in rows]
    summary = build_summary(
        *pl.DataFrame(records, schema=["time", "host", "score"], orient="row").iter_slices(batch_size)
    )
    expected = {}
    for time, name, score in records:
        cell = name, time.timestamp() // summary.cell_seconds
        expected[cell] = max(score, expected.get(cell, 0))
    assert {(name, cell): score for name, cell, score in summary.cells.rows()} == expected
    assert summary.cells["cell"].max() - summary.cells["cell"].min() < MAX_CELLS


def test_strip_bridges_sparse_records_but_not_gaps():
    times = [get_time_at_minute(minute) for minute in (0, 10, 20, 30, 80, 90, 100)]
    frame = pl.DataFrame({"time": times, "host": "web-1", "score": [None, 1.0, 30.0, 1.4, 0.9, 1.1, 1.0]})
    (strip,) = build_timeline(build_summary(frame), [make_host(interval=600.0)], [], UTC).strips
    assert strip.level_paths == {
        "unscored": "M0 1H96",
        "quiet": "M96 1H197M299 1H304M800 1H1000",
        "extreme": "M197 1H299",
    }


def test_timeline_sorts_hosts_by_severity_and_counts_out_of_range_incidents():
    incidents = [
        make_incident(host="b", severity="warning"),
        make_incident(host="c", end=None),
        make_incident(host="a", start=get_time_at_minute(-90), end=get_time_at_minute(-60)),
    ]
    timeline = build_timeline(
        build_summary(make_scores(list("abc"))), [make_host(name) for name in "abc"], incidents, UTC
    )
    assert [(strip.host, len(strip.marks)) for strip in timeline.strips] == [("c", 1), ("b", 1), ("a", 0)]
    assert timeline.out_of_range_count == 1
