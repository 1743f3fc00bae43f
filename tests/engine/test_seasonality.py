"""Daily and weekly patterns become normal, but faults that recur irregularly do not."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

import oddhost
from tests.engine.synthetic import (
    DAY,
    MINUTE,
    SyntheticHost,
    get_incidents_between,
    get_start_hours,
    parametrize_profiles,
    to_datetime,
)


@parametrize_profiles
def test_healthy_month_has_at_most_one_incident(profile):
    assert len(SyntheticHost(profile, 30).scan().incidents()) <= 1


@parametrize_profiles
def test_heavy_tailed_healthy_month_has_few_incidents(profile):
    host = SyntheticHost(profile, 30)
    host.columns["m0"] = profile.unit * host.rng.lognormal(0, 0.8, len(host.hours))
    host.columns["m1"] += host.sigma * host.rng.standard_t(4, len(host.hours))
    host.columns["m2"] = host.rng.poisson(0.05, len(host.hours)).astype(float)
    assert len(host.scan().incidents()) <= 8  # well within the default of three a week


@parametrize_profiles
def test_irregularly_recurring_fault_is_detected_each_time(profile):
    host = SyntheticHost(profile, 14)
    spans = [host.inject_offset("m1 m2", start, 1, 12) for start in (30, 61, 83, 112, 140, 175, 200, 251, 301)]
    monitor = host.scan()
    assert [len(get_incidents_between(monitor, *span)) for span in spans] == [1] * len(spans)
    assert len(monitor.incidents()) == len(spans)


@parametrize_profiles
@pytest.mark.parametrize(("hour", "minutes", "sigmas"), [(2, 30, 25), (23.9, 10, 12), (4.5, 90, 200)])
def test_nightly_job_is_learned_but_same_load_at_noon_is_detected(profile, hour, minutes, sigmas):
    host = SyntheticHost(profile, 16)
    for day in range(16):
        jitter, size = host.rng.uniform(-10, 10) * MINUTE, sigmas * host.rng.uniform(0.9, 1.1)
        host.inject_offset("m0 m2", day * DAY + hour + jitter, minutes * MINUTE, size)
    noon = host.inject_offset("m0 m2", 12 * DAY + 12, minutes * MINUTE, sigmas)
    incidents = get_incidents_between(host.scan(), 7 * DAY)
    assert get_start_hours(incidents) == pytest.approx([noon[0]], abs=host.records_to_hours(3))


def make_weekly_host(profile, days, pattern):
    host = SyntheticHost(profile, days)
    weekend = host.hours // DAY % 7 >= 5
    office_load = np.clip(np.sin((host.hours % DAY - 7) * np.pi / 12), 0, None)
    load = {
        "lower": 80.0 * ~weekend,
        "no peak": 80 * office_load * ~weekend,
        "half": (40 + 80 * office_load) / (1 + weekend),
    }[pattern]
    for name in ("m0", "m1"):
        host.columns[name] = profile.unit * (50 + load) + host.sigma * host.generate_noise()
    return host


@parametrize_profiles
@pytest.mark.parametrize("pattern", ["lower", "no peak", "half"])
def test_weekly_seasonality_is_learned_in_four_weeks_and_faults_are_detected(profile, pattern):
    host = make_weekly_host(profile, 43, pattern)
    faults = [host.inject_offset("m0", 37 * DAY + 13, 1, -25), host.inject_offset("m1", 40 * DAY + 13, 1, 45)]
    assert get_start_hours(get_incidents_between(host.scan(), 28 * DAY)) == pytest.approx(
        [start for start, _ in faults], abs=max(host.records_to_hours(3), 10 * MINUTE)
    )


@parametrize_profiles
@pytest.mark.parametrize("pattern", ["lower", "no peak", "half"])
def test_one_verdict_suppresses_following_weekends(profile, pattern):
    host = make_weekly_host(profile, 22, pattern)
    monitor = host.scan(7.5 * DAY)
    assert get_incidents_between(monitor, 5 * DAY, 7 * DAY)
    monitor.verdict("web", to_datetime(5 * DAY), to_datetime(7 * DAY), anomalous=False)
    monitor.observe(host.to_frame(7.5 * DAY))
    assert get_start_hours(get_incidents_between(monitor, 8 * DAY)) == []


@parametrize_profiles
@pytest.mark.parametrize("first_day", [datetime(2026, 3, 16, tzinfo=UTC), datetime(2026, 10, 12, tzinfo=UTC)])
def test_daylight_saving_change_raises_no_incident(profile, first_day, tmp_path):
    host, zone = SyntheticHost(profile, 20), "Europe/Berlin"
    frame = host.to_frame().with_columns(pl.col("time") + (first_day - to_datetime(0)))
    local = pl.col("time").dt.convert_time_zone(zone)
    busy = (local.dt.hour().is_between(9, 16) | (local.dt.hour() == 4)) * 30 * host.sigma
    frame.with_columns(pl.col("m0") + busy, time=local.dt.replace_time_zone(None)).write_csv(tmp_path / "local.csv")
    monitor = oddhost.Monitor(timezone=zone)
    output = monitor.observe(oddhost.read(tmp_path / "local.csv", timezone=zone))
    assert output["time"].equals(frame["time"])
    assert [
        incident.start.astimezone(ZoneInfo(zone))
        for incident in monitor.incidents()
        if (incident.start - first_day).days >= 7
    ] == []
