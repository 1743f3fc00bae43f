"""Faults of difficult shapes raise one incident each, attributed to the right metric."""

import itertools
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from oddhost import Monitor
from tests.engine.synthetic import (
    DAY,
    HOST_PROFILES,
    HostProfile,
    SyntheticHost,
    get_incidents_between,
    get_start_hours,
    parametrize_profiles,
    to_datetime,
)


@parametrize_profiles
@pytest.mark.parametrize("name", ["net_errors", "net[eth0].rxerr/s", "unknown"])
def test_jump_in_constant_metric_is_top_attribution(profile, name):
    host = SyntheticHost(profile, 4)
    host.columns[name] = np.where(host.get_mask(80, 1), host.rng.uniform(200, 400, len(host.hours)), 0)
    (incident,) = host.scan().incidents()
    assert get_start_hours([incident]) == [80]
    assert (incident.metrics[0].name, incident.metrics[0].expected) == (name, 0)
    assert 200 < incident.metrics[0].actual < 400


@parametrize_profiles
@pytest.mark.parametrize(("name", "usage"), [("swap.kbswpused", 4), ("swap_used_bytes", 4096), ("swap_kb", 4)])
def test_small_swap_usage_raises_no_incident(profile, name, usage):
    host = SyntheticHost(profile, 4)
    host.columns[name] = usage * (host.hours > 80.0)
    monitor = Monitor()
    assert monitor.observe(host.to_frame())["score"].drop_nulls().is_finite().all()
    assert monitor.incidents() == []


@parametrize_profiles
@pytest.mark.parametrize(("spike_hour", "delay_hours"), [(200, 3), (200, 24), (30, 6), (60, 24)])
def test_large_spike_does_not_mask_later_small_fault(profile, spike_hour, delay_hours):
    host = SyntheticHost(profile, spike_hour / DAY + 4)
    host.columns["m0"][host.get_mask(spike_hour, host.records_to_hours(5))] *= 50
    host.inject_offset("m0", spike_hour + delay_hours, host.records_to_hours(20), 10 if spike_hour > 100 else 18)
    assert get_start_hours(host.scan().incidents()) == pytest.approx(
        [spike_hour, spike_hour + delay_hours], abs=host.records_to_hours(15)
    )


@parametrize_profiles
@pytest.mark.parametrize(
    ("start", "sigmas"), [(8 * DAY + 9, 15), (8 * DAY + 19, 300), (3 * DAY + 8, 20), (DAY + 8, 30)]
)
def test_half_day_fault_is_one_incident_and_does_not_recur(profile, start, sigmas):
    host = SyntheticHost(profile, start / DAY + 6)
    host.inject_offset("m1 m3", start, 12, sigmas)
    monitor = host.scan()
    assert get_start_hours(monitor.incidents()) == pytest.approx([start], abs=host.records_to_hours(2))
    (incident,) = monitor.incidents()
    assert (
        to_datetime(start + 12 - host.records_to_hours(1))
        <= incident.end
        <= to_datetime(start + 12 + host.records_to_hours(8))
    )
    assert (incident.ending, {attribution.name for attribution in incident.metrics[:2]}) == ("recovered", {"m1", "m3"})


@parametrize_profiles
@pytest.mark.parametrize(("start", "sigmas"), [(8 * DAY + 9, 20), (8 * DAY + 22, 500), (2 * DAY + 14, 25)])
def test_level_shift_is_one_incident_and_then_accepted(profile, start, sigmas):
    host = SyntheticHost(profile, start / DAY + 22)
    host.inject_offset("m1", start, np.inf, sigmas)
    faults = [host.inject_offset("m1", start + days * DAY, 1, 20) for days in (1.3, 3.6, 9, 20)]
    monitor = host.scan()
    assert get_start_hours(monitor.incidents()) == pytest.approx(
        [start, *(span[0] for span in faults)], abs=host.records_to_hours(3)
    )
    incident = monitor.incidents()[0]
    assert incident.ending == "accepted"
    assert abs(incident.end - incident.start - timedelta(hours=24)) < timedelta(minutes=30)


@parametrize_profiles
@pytest.mark.parametrize(
    ("name", "start", "noise"), [("memory_used", 10, 0.002), ("leaky", 0, 0.005), ("m0", 14, None)]
)
def test_leak_of_one_percent_a_day_is_detected(profile, name, start, noise):
    host = SyntheticHost(profile, start + 14)
    if noise:
        host.columns[name] = 50 * profile.unit * (1 + noise * host.generate_noise())
    host.columns[name] += host.columns[name].mean() * 0.01 * np.clip(host.hours / DAY - start, 0, None)
    incidents = host.scan().incidents()
    assert 1 <= len(incidents) <= 2
    assert incidents[0].start > to_datetime(start * DAY)
    attribution = incidents[0].metrics[0]
    assert (attribution.name, attribution.actual > attribution.expected) == (name, True)
    assert attribution.gradual or noise


@pytest.mark.parametrize("profile", [HostProfile(5, 300, 518, 1), HostProfile(6, 60, 200, 1e6, 0.5)], ids=str)
def test_one_metric_among_hundreds_is_attributed_and_score_grows_with_size(profile):
    host = SyntheticHost(profile, 5)
    spans = [host.inject_offset("m123", 80 + 9 * step, 1, 10 * 10**step) for step in range(4)]
    monitor = Monitor()
    output = monitor.observe(host.to_frame())
    assert get_start_hours(monitor.incidents()) == pytest.approx(
        [start for start, _ in spans], abs=host.records_to_hours(4)
    )
    for step, incident in enumerate(monitor.incidents()):
        attribution = incident.metrics[0]
        assert attribution.name == "m123"
        assert attribution.expected == pytest.approx(100 * profile.unit, rel=0.3)
        assert attribution.actual - attribution.expected == pytest.approx(10 * 10**step * host.sigma, rel=0.4)
    peaks = [
        output.filter(pl.col("time").is_between(to_datetime(start), to_datetime(end)))["score"].max()
        for start, end in spans
    ]
    assert output.filter(pl.col("time") < to_datetime(80))["score"].quantile(0.99) < peaks[0]
    assert all(stronger > 2 * weaker for weaker, stronger in itertools.pairwise(peaks))


@parametrize_profiles
@pytest.mark.parametrize(
    ("name", "level", "raises_incident"),
    [
        ("http_errors", 50, False),
        ("net[eth0].rxdrop/s", 200, False),
        ("memory_used_bytes", 8e9, False),
        ("memory.kbmemused", 8e6, False),
        ("net_rx_bytes", 5e7, True),
        ("net[eth0].rxkB/s", 5e4, True),
        ("requests", 900, True),
    ],
)
def test_only_harmful_drop_raises_incident(profile, name, level, raises_incident):
    host = SyntheticHost(profile, 6)
    host.columns[name] = level * (1 + 0.03 * host.generate_noise()) * ~host.get_mask(100, 2)
    assert [incident.metrics[0].name for incident in host.scan().incidents()] == [name] * raises_incident


@pytest.mark.parametrize("seed", range(4))
def test_detection_in_twenty_minutes_at_one_second_interval(seed):
    host = SyntheticHost(HostProfile(seed, 1, 12, 10.0**seed, 0.2 * seed), 20 / 60 / DAY)
    spans = [host.inject_offset("m1", (620 + 60 * index) / 3600, 30 / 3600, 15 * 4**index) for index in range(4)]
    monitor = host.scan()
    assert monitor.hosts()[0].warm_from <= to_datetime(10 / 60)
    assert [len(get_incidents_between(monitor, *span)) for span in spans] == [1] * 4
    assert len(monitor.incidents()) == 4


@pytest.mark.parametrize("seed", range(4))
def test_detection_in_one_week_at_ten_minute_interval(seed):
    host = SyntheticHost(HostProfile(seed, 600, 30, 10.0**seed, 0.2 * seed), 7)
    spans = [
        host.inject_offset("m2", 40, 0.5, 30),
        host.inject_offset("m3 m4", 90, 1, 12),
        host.inject_offset("m5", 140, 1 / 6, 30),
    ]
    assert get_start_hours(host.scan().incidents()) == pytest.approx([start for start, _ in spans], abs=0.35)


def test_severity_follows_magnitude_and_fault_follows_metric_names():
    host = SyntheticHost(HostProfile(7, 60, 2, 0.3), 5)
    host.columns |= {"cpu_percent": host.generate_metric(), "disk_wait_ms": 50 * host.generate_metric()}
    host.inject_offset("cpu_percent", 90, 1, 70)
    host.inject_offset("disk_wait_ms", 100, host.records_to_hours(3), 50 * 10)
    host.inject_offset("m0", 110, 1, 70)
    actual = [(incident.severity, incident.fault) for incident in host.scan().incidents()]
    assert actual == [("critical", "cpu"), ("warning", "disk"), ("critical", None)]


@parametrize_profiles
def test_traces_leave_expected_range_only_during_fault(profile):
    host = SyntheticHost(profile, 9)
    start, end = host.inject_offset("m1", 180, 11, 30)
    monitor = host.scan()
    trace = monitor.traces(monitor.incidents()[0].id)[0]
    hours = (trace.times - np.datetime64(to_datetime(0).replace(tzinfo=None))) / np.timedelta64(1, "h")
    inside = (hours >= start) & (hours < end)
    assert trace.name == "m1"
    assert np.array_equal(trace.actual, host.columns["m1"][np.searchsorted(host.hours, hours - 1e-6)])
    assert (hours < start).sum() >= 20 <= (hours >= end).sum()
    assert len(hours) < 200
    assert (trace.actual > trace.high)[inside].all()
    assert ((trace.low < trace.actual) & (trace.actual < trace.high))[~inside].mean() > 0.9


@parametrize_profiles
def test_traffic_loss_at_night_raises_incident(profile):
    host = SyntheticHost(profile, 9)
    daily_traffic = 550 - 450 * np.cos((host.hours - 2) * 2 * np.pi / DAY)
    host.columns["requests"] = daily_traffic * (1 + 0.05 * host.generate_noise()) * ~host.get_mask(8 * DAY + 2, 1)
    assert [incident.metrics[0].name for incident in get_incidents_between(host.scan(), 8 * DAY, 8 * DAY + 3)] == [
        "requests"
    ]


@parametrize_profiles
def test_integer_metric_changing_by_one_raises_no_incident(profile):
    host = SyntheticHost(profile, 12)
    host.columns["memory_percent"] = 45.0 + host.get_mask(150, 20) + host.get_mask(250, 1)
    host.columns["net_errors"] = host.rng.random(len(host.hours)) < 0.002
    assert host.scan().incidents() == []


def test_smooth_leak_is_not_treated_as_counter():
    host = SyntheticHost(HOST_PROFILES[1], 12)
    host.columns["open_fds"] = 4000 * (1 + 0.01 * host.hours / DAY)
    assert host.scan().incidents()[0].metrics[0].name == "open_fds"


def test_data_gap_does_not_count_towards_accepting_fault():
    host = SyntheticHost(HOST_PROFILES[1], 10)
    host.inject_offset("m0", 200, 30, 30)
    monitor = host.scan(201)
    assert monitor.observe(host.to_frame(215, 222))["alarm"].all()
