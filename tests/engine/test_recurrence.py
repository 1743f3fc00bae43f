"""Blips, scheduled jobs, batch work and a change of regime become quiet without verdicts, and faults still fire."""

import numpy as np
import pytest

from oddhost import Monitor
from tests.engine.synthetic import (
    DAY,
    HOST_PROFILES,
    MINUTE,
    SyntheticHost,
    get_incidents_between,
    get_start_hours,
    give_verdict,
    parametrize_profiles,
)

WEEK = 7 * DAY


def inject_job(host, period, duration, sigmas, names="m0 m2"):
    """Add a run every `period` hours, a little early or late and of varying size. Return the starts."""
    starts = np.arange(5.3, host.hours[-1], period)
    starts += host.rng.uniform(-1, 1, len(starts)) * min(8 * MINUTE, period / 50)
    for start in starts:
        host.inject_offset(names, start, duration, sigmas * host.rng.uniform(0.9, 1.1))
    return starts


def inject_blips(host, count_per_day, names="m1", sigmas=25):
    starts = np.sort(host.rng.uniform(0, host.hours[-1], round(count_per_day * host.hours[-1] / DAY)))
    for start in starts:
        host.inject_offset(names, start, host.records_to_hours(3), sigmas * host.rng.uniform(0.85, 1.15))
    return starts


@parametrize_profiles
@pytest.mark.parametrize("period", [0.75, 1, 5, 7, 17, 36, 60, 100, WEEK])
def test_job_of_any_period_becomes_quiet(profile, period):
    learning_hours = max(4 * period, 4 * DAY)
    host = SyntheticHost(profile, (learning_hours + max(2 * period, WEEK)) / DAY)
    inject_job(host, period, min(period / 4, 0.5), 30)
    fault = host.inject_offset("m3", learning_hours + 2 * DAY, 1, 60)
    starts = get_start_hours(get_incidents_between(host.scan(), learning_hours))
    assert starts[0] == pytest.approx(fault[0], abs=host.records_to_hours(3))
    assert starts[-1] < fault[1]


@parametrize_profiles
@pytest.mark.parametrize("change", ["off schedule", "larger", "longer"])
def test_scheduled_job_that_changes_raises_incident(profile, change):
    host = SyntheticHost(profile, 17)
    start = inject_job(host, 60, 0.5, 30)[-1]
    start, duration, sigmas = {
        "off schedule": (start + 21, 0.5, 30),
        "larger": (start, 0.5, 150),
        "longer": (start + 0.5, 5, 30),
    }[change]
    span = host.inject_offset("m0 m2", start, duration, sigmas)
    monitor = host.scan()
    assert len(get_incidents_between(monitor, *span)) == len(get_incidents_between(monitor, 10 * DAY)) == 1


@parametrize_profiles
@pytest.mark.parametrize("count_per_day", [2, 5, 20])
def test_random_blips_stay_within_promised_rate(profile, count_per_day):
    host = SyntheticHost(profile, 35)
    inject_blips(host, count_per_day)
    fault = host.inject_offset("m2 m3", 30 * DAY, 1, 40)
    monitor = host.scan()
    assert get_incidents_between(monitor, *fault)
    assert len(get_incidents_between(monitor, WEEK)) <= 4 * 3


@parametrize_profiles
def test_random_batch_work_stays_within_promised_rate(profile):
    host = SyntheticHost(profile, 28)
    for start in host.rng.uniform(0, 28 * DAY, 28 * 5):
        host.inject_offset("m0 m1 m2", start, host.rng.uniform(10, 70) * MINUTE, host.rng.uniform(25, 40))
    assert len(get_incidents_between(host.scan(), WEEK)) <= 3 * 3


@parametrize_profiles
def test_change_of_regime_is_quiet_after_two_days(profile):
    host = SyntheticHost(profile, 24)
    for name in ("m0", "m1", "m2"):
        noise = host.rng.standard_t(5, len(host.hours))
        host.columns[name] += host.sigma * (20 + 6 * noise) * (host.hours > 10.4 * DAY)
    monitor = host.scan()
    assert get_incidents_between(monitor, 10.4 * DAY, 10.5 * DAY)
    assert len(get_incidents_between(monitor, 12.4 * DAY)) <= 5


def test_scheduled_fault_that_was_confirmed_goes_on_raising_incidents():
    host = SyntheticHost(HOST_PROFILES[1], 17)
    starts, monitor = inject_job(host, 60, 0.5, 30), Monitor()
    monitor.observe(host.to_frame(0, starts[1] + 2))
    give_verdict(monitor, (starts[1], starts[1] + 0.5), anomalous=True)
    monitor.observe(host.to_frame(starts[1] + 2))
    assert all(get_incidents_between(monitor, start, start + 0.5) for start in starts[1:])


def test_scheduled_symptom_goes_on_raising_incidents():
    host = SyntheticHost(HOST_PROFILES[1], 17)
    host.columns["http_latency_ms"] = host.generate_metric()
    starts = inject_job(host, 60, 0.5, 200, "http_latency_ms")
    monitor = host.scan()
    assert all(get_incidents_between(monitor, start, start + 0.5) for start in starts[1:])


def test_frequent_dismissals_raise_thresholds_until_withdrawn():
    host = SyntheticHost(HOST_PROFILES[1], 9)
    spans = [host.inject_offset(f"m{index}", 100 + 13 * index, 0.25, 15) for index in range(6)]
    weak, strong = host.inject_offset("m10", 190, 1 / 4, 16), host.inject_offset("m11", 200, 0.5, 30)
    monitors = [host.scan(180) for _ in range(2)]
    for monitor in monitors:
        verdict_ids = [give_verdict(monitor, span, anomalous=False) for span in spans]
    for verdict_id in verdict_ids[3:]:
        monitors[1].withdraw(verdict_id)
    for monitor in monitors:
        monitor.observe(host.to_frame(180))
    assert [len(get_incidents_between(monitor, *weak)) for monitor in monitors] == [0, 1]
    assert all(get_incidents_between(monitor, *strong) for monitor in monitors)
