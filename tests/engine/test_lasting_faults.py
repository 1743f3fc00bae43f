"""Long faults: when a level is accepted, when it is held, and that neither leaves an echo."""

from datetime import timedelta

import numpy as np
import pytest

from tests.engine.synthetic import (
    DAY,
    HOST_PROFILES,
    HostProfile,
    SyntheticHost,
    get_incidents_between,
    get_start_hours,
    give_verdict,
    parametrize_profiles,
    to_datetime,
)


def assert_one_recovered_incident(monitor, host, span):
    anomalies = [incident for incident in monitor.incidents() if incident.kind == "anomaly"]
    assert get_start_hours(anomalies) == pytest.approx([span[0]], abs=host.records_to_hours(10))
    assert anomalies[0].ending == "recovered"
    assert abs(anomalies[0].end - to_datetime(span[1])) <= timedelta(seconds=20 * host.profile.interval)


@parametrize_profiles
@pytest.mark.parametrize("sigmas", [13, 300])
def test_fault_of_most_of_a_day_is_open_throughout(profile, sigmas):
    host = SyntheticHost(profile, 13)
    span = host.inject_offset("m1", 8 * DAY + 5, 22, sigmas)
    assert_one_recovered_incident(host.scan(), host, span)


@parametrize_profiles
@pytest.mark.parametrize(("start", "days", "sigmas"), [(200, 3, 25), (200, 16, -12), (40, 9, 200)])
def test_confirmed_fault_stays_open_until_recovery(profile, start, days, sigmas):
    host = SyntheticHost(profile, start / DAY + days + 9)
    span = host.inject_offset("m1", start, days * DAY, sigmas)
    monitor = host.scan(start + 2)
    monitor.verdict_on(monitor.incidents()[0])
    monitor.observe(host.to_frame(start + 2))
    assert_one_recovered_incident(monitor, host, span)


def test_confirmed_fault_below_freeze_threshold_is_not_absorbed():
    host = SyntheticHost(HostProfile(1, 60, 12, 1), 14)
    span = host.inject_offset(" ".join(host.columns), 200, 3 * DAY, 4.2)
    monitor = host.scan(200.15)
    monitor.verdict_on(monitor.incidents()[0])
    monitor.observe(host.to_frame(200.15))
    assert_one_recovered_incident(monitor, host, span)


@parametrize_profiles
@pytest.mark.parametrize("withdrawal_hour", [205, 400])
def test_withdrawing_confirmation_restores_acceptance(profile, withdrawal_hour):
    host = SyntheticHost(profile, 28)
    host.inject_offset("m1", 200, np.inf, 25)
    monitor = host.scan(202)
    verdict = give_verdict(monitor, (200, 202), True)
    monitor.observe(host.to_frame(202, withdrawal_hour))
    monitor.withdraw(verdict)
    monitor.observe(host.to_frame(withdrawal_hour))
    (incident,) = monitor.incidents()
    assert incident.ending == "accepted"
    assert abs(incident.end - to_datetime(max(withdrawal_hour, 224))) < timedelta(hours=2)


@parametrize_profiles
def test_confirming_accepted_level_reopens_its_incident(profile):
    host = SyntheticHost(profile, 24)
    span = host.inject_offset("m1", 200, 9 * DAY, 25)
    monitor = host.scan(250)
    assert monitor.incidents()[0].ending == "accepted"
    monitor.verdict_on(monitor.incidents()[0])
    monitor.observe(host.to_frame(250))
    assert_one_recovered_incident(monitor, host, span)


@pytest.mark.parametrize("profile", HOST_PROFILES[:3], ids=str)
@pytest.mark.parametrize(
    ("name", "usual", "faulty", "is_held"),
    [
        ("http_latency_ms", 40, 200, True),
        ("net[eth0].rxerr/s", 5, 300, True),
        ("cpu.%user", 30, 97, True),
        ("cpu.%idle", 70, 3, True),
        ("cpu_percent", 20, 96, True),
        ("memory.%memused", 50, 93, True),
        ("cpu.%user", 30, 65, False),
        ("memory.%memused", 50, 70, False),
        ("requests", 30, 97, False),
    ],
)
def test_symptom_or_level_near_capacity_is_not_accepted(profile, name, usual, faulty, is_held):
    host = SyntheticHost(profile, 26)
    span = host.inject_offset("m0", 200, 9 * DAY if is_held else np.inf, 20)  # follows the fault, and so is held too
    host.columns[name] = np.where(host.get_mask(200, span[1] - 200), faulty, usual) + 0.5 * host.generate_noise()
    monitor = host.scan()
    if is_held:
        assert_one_recovered_incident(monitor, host, span)
    else:
        (incident,) = monitor.incidents()
        assert incident.ending == "accepted"


@parametrize_profiles
@pytest.mark.parametrize("sigmas_per_hour", [0.5, -20])
def test_worsening_level_is_accepted_only_after_it_levels_off(profile, sigmas_per_hour):
    host = SyntheticHost(profile, 15)
    host.inject_offset("m1", 200, np.inf, 30 * sigmas_per_hour)
    host.columns["m1"] += np.clip(host.hours - 200, 0, 60) * sigmas_per_hour * host.sigma
    (incident,) = host.scan().incidents()
    assert incident.ending == "accepted"
    assert to_datetime(260) < incident.end < to_datetime(275)


@pytest.mark.parametrize("profile", [HOST_PROFILES[0], HOST_PROFILES[3], HostProfile(5, 30, 5, 1e6)], ids=str)
@pytest.mark.parametrize(("start", "hours", "sigmas"), [(5, 17, 80), (6, 21, -300), (14, 1, 60), (34, 0.5, -40)])
def test_fault_on_young_host_leaves_no_echo(profile, start, hours, sigmas):
    host = SyntheticHost(profile, 7)
    span = host.inject_offset("m0 m1", start, hours, sigmas)
    repeat = host.inject_offset("m0 m1", start + 3 * DAY, 1, sigmas)
    monitor = host.scan()
    incidents = [incident for incident in monitor.incidents() if incident.metrics[0].name in ("m0", "m1")]
    assert get_start_hours(incidents) == pytest.approx([span[0], repeat[0]], abs=host.records_to_hours(3))
    assert get_incidents_between(monitor, span[1] - 0.1, span[1])


@pytest.mark.parametrize("profile", HOST_PROFILES[:2], ids=str)
@pytest.mark.parametrize("start", [14, 38])
def test_outage_on_young_host_is_not_expected_on_next_day(profile, start):
    host = SyntheticHost(profile, 4)
    traffic = 500 - 200 * np.cos(host.hours * 2 * np.pi / DAY)
    host.columns["requests"] = traffic * (1 + 0.04 * host.generate_noise()) * ~host.get_mask(start, 1)
    host.columns["requests"][host.get_mask(start + DAY + 0.25, 0.5)] = 0
    monitor = host.scan()
    assert get_start_hours(monitor.incidents()) == pytest.approx([start, start + DAY + 0.25], abs=0.1)
    assert monitor.incidents()[1].metrics[0].expected > 550


def test_shift_left_by_confirmed_fault_that_is_over_is_accepted():
    host = SyntheticHost(HOST_PROFILES[1], 11)
    restart = host.inject_offset("m0", 200, 0.25, 40)
    host.inject_offset("m1", 200, np.inf, -25)
    give_verdict(monitor := host.scan(201), restart, True)
    monitor.observe(host.to_frame(201))
    assert [incident.ending for incident in monitor.incidents()] == ["accepted"]


@parametrize_profiles
@pytest.mark.parametrize("is_confirmed", [False, True])
def test_held_incident_does_not_hide_later_faults(profile, is_confirmed):
    host, held = SyntheticHost(profile, 16), "m0" if is_confirmed else "latency_ms"
    host.columns["latency_ms"] = (100 + 2 * host.generate_noise()) * (1 + (host.hours >= 130) * (not is_confirmed))
    host.inject_offset("m0", 130, np.inf, 50 * is_confirmed)
    faults = [
        host.inject_offset(name, start, 1.5, sigmas) for name, start, sigmas in (("m1", 200, 40), ("m2", 300, 3000))
    ]
    monitor = host.scan(133)
    if is_confirmed:
        monitor.verdict_on(monitor.incidents()[0])
    assert monitor.observe(host.to_frame(133))["alarm"].all()
    incidents = monitor.incidents()
    assert get_start_hours(incidents) == pytest.approx(
        [130, *(span[0] for span in faults)], abs=host.records_to_hours(6)
    )
    assert [incident.ending for incident in incidents] == ["superseded", "superseded", None]
    for incident, name in zip(incidents, (held, "m1", "m2"), strict=True):
        assert name in [metric.name for metric in incident.metrics[:2]]
    assert held in [metric.name for metric in incidents[1].metrics]
