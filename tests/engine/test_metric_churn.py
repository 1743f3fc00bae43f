"""Metrics that come and go must neither crowd out the stable ones nor accumulate."""

import numpy as np
import polars as pl
import pytest

from oddhost import Monitor
from oddhost.engine.interface import Engine
from oddhost.engine.settings import EngineSettings
from tests.engine.synthetic import DAY, HostProfile, SyntheticHost, get_start_hours

PROFILE = HostProfile(1, 300, 4, 1)


def generate_hours(host, new_per_hour, lifetime_hours=1):
    """Yield the host's records by the hour, with `new_per_hour` further metrics that each live `lifetime_hours`."""
    for hour in range(round(host.hours[-1])):
        frame = host.to_frame(hour, hour + 1)
        numbers = range(max(hour + 1 - lifetime_hours, 0) * new_per_hour, (hour + 1) * new_per_hour)
        noise = host.rng.normal(100, 1, (len(frame), len(numbers)))
        yield frame.hstack(pl.DataFrame(noise, schema=[f"eni{number}" for number in numbers], orient="row"))


def create_monitor(max_metrics):
    monitor = Monitor()
    monitor.engine = Engine(EngineSettings(max_metrics=max_metrics))
    return monitor


@pytest.mark.parametrize("max_metrics", [20_000, 30, 6])
def test_stable_metrics_are_evaluated_under_churn(max_metrics):
    host, monitor, metric_counts = SyntheticHost(PROFILE, 10), create_monitor(max_metrics), []
    host.inject_offset("m1", 9 * DAY, 1, 30)
    for frame in generate_hours(host, new_per_hour=5):
        scores = monitor.observe(frame)["score"]
        metric_counts.append(monitor.hosts()[0].metrics)
    assert scores.null_count() == 0
    assert get_start_hours(monitor.incidents()) == [9 * DAY]
    assert monitor.incidents()[0].metrics[0].name == "m1"
    assert max(metric_counts) <= min(max_metrics, 60)
    assert (monitor.hosts()[0].untracked_values > 0) == (max_metrics == 6)


def test_dead_metrics_are_evicted_during_a_long_incident():
    host, monitor = SyntheticHost(PROFILE, 4), Monitor()
    host.inject_offset("m1", 80, 12, 30)
    for frame in generate_hours(host, new_per_hour=40):
        monitor.observe(frame)
        assert monitor.hosts()[0].metrics <= 4 + 4 * 40
    (incident,) = monitor.incidents()
    assert set(monitor.traces(incident)[0].actual) <= set(host.columns["m1"])


def test_long_lived_metric_keeps_its_history_through_an_absence():
    host, monitor = SyntheticHost(PROFILE, 7), Monitor()
    host.inject_offset("m1", 6 * DAY + 1, 1, 30)
    host.columns["m1"][host.get_mask(4 * DAY, 2 * DAY)] = np.nan
    for frame in generate_hours(host, new_per_hour=10):
        monitor.observe(frame)
    assert get_start_hours(monitor.incidents()) == [6 * DAY + 1]


def test_expired_metrics_free_their_memory_without_new_ones():
    host = SyntheticHost(PROFILE, 11)
    host.columns["m3"][host.get_mask(DAY, 10 * DAY)] = np.nan
    assert [host.scan(end).hosts()[0].metrics for end in (8 * DAY, 11 * DAY)] == [4, 3]


@pytest.mark.parametrize("max_metrics", [20_000, 12])
def test_eviction_does_not_depend_on_batches_or_restarts(max_metrics):
    host = SyntheticHost(PROFILE, 3)
    host.inject_offset("m1", 50, 5, 30)
    frames, whole, hourly = list(generate_hours(host, 6, 2)), create_monitor(max_metrics), create_monitor(max_metrics)
    expected, results = whole.observe(pl.concat(frames, how="diagonal")), []
    for frame in frames:
        results.append(hourly.observe(frame))
        hourly.engine.import_host(hourly.engine.export_host("web"))
    assert pl.concat(results).equals(expected)
    assert (hourly.incidents(), hourly.hosts()) == (whole.incidents(), whole.hosts())


def test_slow_metrics_are_not_taken_for_dead_ones():
    host, monitor = SyntheticHost(HostProfile(1, 60, 4, 1), 7), Monitor()
    for index in range(40):
        host.columns[f"hourly{index}"] = np.where(np.arange(len(host.hours)) % 60 == 0, host.generate_metric(), np.nan)
    host.inject_offset("hourly0", 6 * DAY, 3, 200)
    for frame in generate_hours(host, new_per_hour=1):
        monitor.observe(frame[:30, :-1])
        monitor.observe(frame[30:])
    assert "hourly0" in {incident.metrics[0].name for incident in monitor.incidents() if incident.metrics}
