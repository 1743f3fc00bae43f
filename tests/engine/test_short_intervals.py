"""Detection on records a few seconds apart, on a host with only minutes of history."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from oddhost import Monitor

FIRST_FAULT_ROW = 400
parametrize_intervals = pytest.mark.parametrize("interval", [1, 10])


def scan_with_offsets(offsets, interval, total_rows=1_600):
    """Return the incidents and alarms. Each offset is (metric, first row, row count, standard deviations)."""
    values = np.random.default_rng(interval).normal(100, 1, (total_rows, 12))
    for metric, first_row, row_count, sigmas in offsets:
        values[first_row : first_row + row_count, metric] += sigmas
    times = [datetime(2026, 3, 2, tzinfo=UTC) + timedelta(seconds=interval * index) for index in range(total_rows)]
    monitor = Monitor()
    alarms = monitor.observe(pl.DataFrame(values).with_columns(time=pl.Series(times), host=pl.lit("a")))["alarm"]
    return monitor.incidents(), alarms.to_numpy()


@parametrize_intervals
def test_strong_faults_do_not_mask_weak_faults_between_them(interval):
    offsets = [(index % 12, FIRST_FAULT_ROW + 35 * index, 15, 25 if index % 5 == 4 else 500) for index in range(30)]
    incidents, alarms = scan_with_offsets(offsets, interval)
    assert len(incidents) == len(offsets)
    assert all(alarms[first_row + 1 : first_row + 15].all() for _, first_row, _, _ in offsets)
    assert not any(alarms[first_row + 17 : first_row + 35].any() for _, first_row, _, _ in offsets)


@parametrize_intervals
def test_flapping_fault_raises_at_most_two_incidents(interval):
    incidents, _ = scan_with_offsets([(0, FIRST_FAULT_ROW + 12 * index, 6, 100) for index in range(20)], interval)
    assert 1 <= len(incidents) <= 2


@parametrize_intervals
def test_incident_stays_open_through_short_pause_in_long_fault(interval):
    incidents, _ = scan_with_offsets([(0, FIRST_FAULT_ROW, 250, 100), (0, FIRST_FAULT_ROW + 258, 100, 100)], interval)
    assert len(incidents) == 1


@parametrize_intervals
def test_adjacent_spikes_form_one_incident(interval):
    incidents, _ = scan_with_offsets([(0, FIRST_FAULT_ROW + 6 * index, 1, 100) for index in range(8)], interval)
    assert len(incidents) == 1


@parametrize_intervals
@pytest.mark.parametrize(("metric", "sigmas", "expected_count"), [(0, 40, 1), (0, 900, 2), (5, 40, 2)])
def test_only_faint_tail_of_resolved_fault_raises_no_incident(interval, metric, sigmas, expected_count):
    offsets = [(0, FIRST_FAULT_ROW, 30, 1000), (metric, FIRST_FAULT_ROW + 35, 2, sigmas)]
    assert len(scan_with_offsets(offsets, interval)[0]) == expected_count
