"""A cost that the demand does not explain, while each metric stays inside its usual range."""

import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter

from oddhost import Monitor
from oddhost.engine import parameters as params
from oddhost.engine.features.load import BREAK_WINDOWS, WINDOW_RECORDS
from oddhost.engine.serialization import load_host
from tests.engine.synthetic import (
    DAY,
    HOST_PROFILES,
    SyntheticHost,
    get_incidents_between,
    get_start_hours,
    give_verdict,
    parametrize_profiles,
)

NAMES = [("http_requests/s", "cpu.%user"), ("x7", "x2"), ("x2", "x7")]


class LoadedHost(SyntheticHost):
    """A host whose random load, from 0.2 to 1, drives a demand metric and a cost metric."""

    def __init__(self, profile, days, names=NAMES[0]):
        super().__init__(profile, days)
        self.demand_name, self.cost_name = names
        walk = lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], self.rng.normal(size=len(self.hours)))
        self.load, self.cost_factor = 0.6 + 0.4 * np.tanh(walk), np.ones(len(self.hours))
        self.noise = 1 + 0.02 * self.rng.normal(size=(3, len(self.hours)))

    def inject_cost(self, start, duration, factor=1.8):
        """Raise the cost while the load is low enough for it to stay in its range."""
        mask = self.get_mask(start, duration)
        self.load[mask], self.cost_factor[mask] = 0.25 + self.load[mask] / 4, factor

    def to_frame(self, start=0, end=np.inf):
        self.columns[self.demand_name] = 900 * self.profile.unit * self.load * self.noise[0]
        self.columns[self.cost_name] = (2 + 30 * self.load * self.cost_factor) * self.noise[1]
        return super().to_frame(start, end)


def follow_relation(demand, cost, interval):
    """The slow twin, from the first window that the regression learns: return its line and the first break's window."""
    windows, weights, outlier_count = [], np.zeros(0), 0
    min_alpha = min(WINDOW_RECORDS * interval / params.LOAD_MEMORY, 1 / params.WARM_UP_RECORDS)
    for index, (x, y) in enumerate(zip(demand, cost, strict=True)):
        if len(windows) >= params.WARM_UP_RECORDS:
            xs, ys = np.array(windows).T
            line = np.polyfit(xs, ys, 1, w=np.sqrt(weights))
            expected, noise = np.polyval(line, x), np.sqrt(weights @ (ys - np.polyval(line, xs)) ** 2)
            noise *= max(expected / (weights @ ys), 1)
            is_outlier = abs(y - expected) >= max(params.LOAD_LIMIT * noise, params.LOAD_MIN_FRACTION * expected)
            if outlier_count or is_outlier:
                outlier_count += 1 if is_outlier else -1
                if outlier_count == BREAK_WINDOWS:
                    return line, index
                continue
        windows.append((x, y))
        alpha = max(min_alpha, 1 / len(windows))
        weights = np.append(weights * (1 - alpha), alpha)
    raise AssertionError("the relation has no break")


@pytest.mark.parametrize("profile", HOST_PROFILES[1:3], ids=str)
def test_regression_and_break_match_slow_twin(profile):
    host = LoadedHost(profile, 6, NAMES[2])
    host.inject_cost(120, 4)

    def read_state(end):
        registry = load_host(host.scan(end).engine.export_host("web"), "the host").registry
        return registry.get_state(registry.names.index(host.cost_name)).load

    state, early_count = read_state(123), 100
    first = early_count - read_state(host.records_to_hours(early_count * WINDOW_RECORDS)).window_count
    demand, cost = (host.columns[name].reshape(-1, WINDOW_RECORDS).mean(axis=1)[first:] for name in NAMES[2])
    line, break_index = follow_relation(demand, cost, profile.interval)
    assert state.covariance / state.variance_x == pytest.approx(line[0], rel=1e-6)
    assert state.mean_y == pytest.approx(np.polyval(line, state.mean_x), rel=1e-6)
    expected_start = host.records_to_hours((first + break_index + 1) * WINDOW_RECORDS)
    assert get_start_hours(host.scan().incidents()) == pytest.approx([expected_start], abs=host.records_to_hours(1.1))


@parametrize_profiles
@pytest.mark.parametrize("names", NAMES, ids="-".join)
def test_excess_cost_names_its_metric_and_is_not_learned(profile, names):
    host = LoadedHost(profile, 8, names)
    host.inject_cost(120, 10)
    host.inject_cost(160, 3)
    first, second = host.scan().incidents()
    assert get_start_hours([first, second]) == pytest.approx([120, 160], abs=host.records_to_hours(14))
    assert (first.end - first.start).total_seconds() > 8 * 3600
    for incident in (first, second):
        metric = incident.metrics[0]
        assert (metric.name, incident.ending) == (host.cost_name, "recovered")
        assert (metric.actual - 2) / (metric.expected - 2) == pytest.approx(1.8, rel=0.1)
        assert metric.actual < host.columns[host.cost_name][host.hours < 120].max()


def test_duplicate_metrics_do_not_hide_their_shared_fault():
    host = LoadedHost(HOST_PROFILES[0], 6, NAMES[1])
    host.inject_cost(120, 3)
    frame = host.to_frame().with_columns(x1=2 * pl.col("x2"), x8=3 * pl.col("x7"))
    (monitor := Monitor()).observe(frame)
    (incident,) = monitor.incidents()
    assert incident.metrics[0].name in ("x1", "x2")


@parametrize_profiles
@pytest.mark.parametrize("names", NAMES[:2], ids="-".join)
def test_surge_at_usual_cost_is_no_break(profile, names):
    host = LoadedHost(profile, 6, names)
    host.load[host.get_mask(100, 3)], host.load[host.get_mask(120, 3)] = 1.1, 3
    monitor = host.scan(122.9)
    assert get_incidents_between(monitor, 0, 119) == []
    registry = load_host(monitor.engine.export_host("web"), "the host").registry
    assert not any(registry.get_state(index).finding.kind for index in range(len(registry.names)))


@pytest.mark.parametrize("factor", [1.6, 0.7])
def test_lasting_change_of_cost_is_relearned(factor):
    host = LoadedHost(HOST_PROFILES[1], 12)
    host.inject_cost(250, 3, 2.2 * factor)
    host.cost_factor[host.get_mask(100, 150) | host.get_mask(253, np.inf)] = factor
    monitor = host.scan()
    assert [incident.ending for incident in get_incidents_between(monitor, 0, 250)] == ["accepted"] * (factor > 1)
    assert [incident.metrics[0].name for incident in get_incidents_between(monitor, 250)] == [host.cost_name]


def test_nightly_cost_is_quiet_but_is_found_at_noon():
    host = LoadedHost(HOST_PROFILES[0], 10)
    for start in [*range(2, 10 * DAY, DAY), 8 * DAY + 12]:
        host.inject_cost(start, 1)
    assert get_start_hours(get_incidents_between(host.scan(), 4 * DAY)) == pytest.approx([8 * DAY + 12], abs=0.3)


def test_dismissed_cost_is_quiet_until_it_is_far_worse():
    host = LoadedHost(HOST_PROFILES[0], 8)
    for start, factor in ((100, 1.4), (130, 1.4), (160, 2.4)):
        host.inject_cost(start, 2, factor)
    monitor = host.scan(101)
    give_verdict(monitor, (100, 101), anomalous=False)
    monitor.observe(host.to_frame(101))
    assert get_start_hours(monitor.incidents()) == pytest.approx([100, 160], abs=0.5)


@pytest.mark.parametrize("names", NAMES[:2], ids="-".join)
def test_relation_survives_missing_values_evictions_and_a_restart(names, tmp_path):
    host = LoadedHost(HOST_PROFILES[1], 12, names)
    host.inject_cost(260, 4)
    host.noise[:2][host.rng.random(host.noise[:2].shape) < 0.1] = np.nan
    # This one is first in the host's order, is a predictor for a while, and is evicted shortly before the fault.
    host.columns["a"] = np.where(host.hours < 50, host.load, np.nan)
    host.scan(200).save(tmp_path / "state")
    (monitor := Monitor.load(tmp_path / "state")).observe(host.to_frame(200))
    assert [incident.metrics[0].name for incident in monitor.incidents()] == [host.cost_name]
    assert monitor.incidents() == host.scan().incidents()
