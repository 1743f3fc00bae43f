"""Metrics that are stuck at one value, and metrics that are constant for a harmless reason."""

import itertools
import math

import numpy as np
import pytest

from oddhost import Monitor
from oddhost.engine import parameters as params
from tests.engine.synthetic import (
    DAY,
    HOST_PROFILES,
    SyntheticHost,
    get_start_hours,
    give_verdict,
    parametrize_profiles,
)


def stick_metric(host, name, start, duration):
    """Hold a metric at its median, where no deviation shows."""
    host.columns[name][host.get_mask(start, duration)] = value = np.median(host.columns[name])
    return value


def add_noisy_metric(host, name):
    host.columns[name] = 100 * host.profile.unit + host.sigma * host.generate_noise()


def get_stuck_incidents(monitor):
    return [incident for incident in monitor.incidents() if any(metric.stuck for metric in incident.metrics)]


def find_flatline_starts(values, interval):
    """The slow twin: return the index at which each run of `values` becomes a flatline."""
    starts, usual_duration, previous_flatline, previous_end, first = [], 0.0, 0.0, 0, 0
    for value, run in itertools.groupby(values):
        repeat_count = len(list(run)) - 1
        limit = params.FLATLINE_MARGIN * (usual_duration + interval / 2)
        needed_count = max(math.ceil(params.FLATLINE_MIN_DURATION / interval), math.floor(limit / interval) + 1)
        is_plausible = first * interval >= 86400 and values[:first].min() < value < values[:first].max() and value != 0
        duration = repeat_count * interval
        if is_plausible and repeat_count >= needed_count:
            starts.append(first + needed_count)
            is_daily = (first - previous_end) * interval < 86400
            duration, previous_flatline = min(duration, previous_flatline) * is_daily, duration
            previous_end = first + repeat_count
        decay = 1 - interval / params.RESET_MEMORY
        usual_duration = decay * max(usual_duration, duration)
        first += repeat_count + 1
    return starts


@pytest.mark.parametrize("seed", range(4))
def test_flatlines_match_slow_twin(seed):
    host, rng = SyntheticHost(HOST_PROFILES[2], 30), np.random.default_rng(seed)
    add_noisy_metric(host, "source")
    for day, duration in enumerate([rng.uniform(0.2, 0.3), *rng.uniform(4, 12, 3)]):
        stick_metric(host, "source", (7 * day + 2) * DAY, duration)
    expected = host.hours[find_flatline_starts(host.columns["source"], host.profile.interval)]
    assert len(expected) > 0
    assert get_start_hours(get_stuck_incidents(host.scan())) == pytest.approx(expected, abs=0.2)


@parametrize_profiles
@pytest.mark.parametrize(("name", "period"), [("requests", 0.5), ("m9x", 3.1), ("cpu_temperature", None)])
def test_stuck_metric_is_one_incident_and_is_found_again(profile, name, period):
    host = SyntheticHost(profile, 7)
    add_noisy_metric(host, name)
    if period:
        host.columns[name] += 30 * profile.unit * np.sin(host.hours * 2 * np.pi / period)
    value = stick_metric(host, name, 100, 4)
    stick_metric(host, name, 140, 4)
    first, second = get_stuck_incidents(host.scan())
    assert get_start_hours([first, second]) == pytest.approx([101, 141], abs=0.4)
    assert (first.metrics[0].name, first.metrics[0].actual, first.metrics[0].stuck) == (name, value, True)
    assert (first.severity, first.ending) == ("warning", "recovered")
    assert (first.end - first.start).total_seconds() / 3600 == pytest.approx(3, abs=0.5)


@parametrize_profiles
def test_metrics_that_are_often_constant_are_not_stuck(profile):
    host = SyntheticHost(profile, 9)
    noise, is_late = 100 * profile.unit + host.sigma * host.generate_noise(), host.get_mask(150, 5)
    host.columns |= {
        "idle": np.where(is_late, 0, noise),
        "saturated": np.where(is_late, noise.max(), noise),
        "quantized": np.round(5 + 2 * host.generate_daily_cycle() + 0.1 * host.generate_noise()) * profile.unit,
        "rarely_updated": noise[np.searchsorted(host.hours, host.hours // 6 * 6)],
        "constant_at_night": np.where((host.hours + 2) % DAY < 8, np.median(noise), noise),
    }
    assert get_stuck_incidents(host.scan()) == []


def test_dismissed_flatline_ends_and_its_repeat_is_quiet(tmp_path):
    host = SyntheticHost(HOST_PROFILES[0], 7)
    add_noisy_metric(host, "source")
    stick_metric(host, "source", 100, 4)
    stick_metric(host, "source", 140, 4)
    monitor = host.scan(102)
    give_verdict(monitor, (101, 102), anomalous=False)
    monitor.save(tmp_path / "state")
    monitor = Monitor.load(tmp_path / "state")
    monitor.observe(host.to_frame(102))
    (incident,) = monitor.incidents()
    assert (incident.ending, incident.metrics[0].stuck) == ("new normal", True)


def test_permanent_flatline_is_accepted_once():
    host = SyntheticHost(HOST_PROFILES[2], 9)
    add_noisy_metric(host, "source")
    stick_metric(host, "source", 100, np.inf)
    assert [incident.ending for incident in host.scan().incidents()] == ["accepted"]


def test_each_of_several_flatlines_in_a_fortnight_is_found():
    host, starts = SyntheticHost(HOST_PROFILES[1], 20), [100, 170, 290, 340, 430]
    for start in starts:
        stick_metric(host, "m0", start, 4)
    stuck = [incident for incident in host.scan().incidents() if incident.metrics[0].stuck]
    assert get_start_hours(stuck) == pytest.approx(starts, abs=1.5)
