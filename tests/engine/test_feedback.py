"""The effects of verdicts, sensitivity and muting, and their limits."""

import dataclasses
from datetime import timedelta

import numpy as np
import pytest

from oddhost import Monitor, OddhostError
from tests.engine.synthetic import (
    DAY,
    HOST_PROFILES,
    MINUTE,
    SyntheticHost,
    get_incidents_between,
    get_start_hours,
    give_verdict,
    parametrize_profiles,
    to_datetime,
)


@parametrize_profiles
@pytest.mark.parametrize(("start", "sigmas"), [(8 * DAY + 9, 20), (8 * DAY + 22, 500), (2 * DAY + 14, 25)])
def test_new_normal_closes_incident_and_later_faults_are_detected(profile, start, sigmas):
    host = SyntheticHost(profile, start / DAY + 12)
    host.inject_offset("m1", start, np.inf, sigmas)
    faults = [host.inject_offset("m1", start + hours, 1, 18) for hours in (5, 30, 85, 250)]
    monitor = host.scan(start + 2)
    monitor.verdict_on(monitor.incidents()[0], anomalous=False)
    monitor.observe(host.to_frame(start + 2))
    assert get_start_hours(monitor.incidents()) == pytest.approx(
        [start, *(span[0] for span in faults)], abs=host.records_to_hours(3)
    )
    incident = monitor.incidents()[0]
    assert (incident.ending, incident.anomalous) == ("new normal", False)
    assert incident.end <= to_datetime(start + 2)


@parametrize_profiles
@pytest.mark.parametrize("while_open", [False, True])
@pytest.mark.parametrize("sigmas", [12, 200])
def test_dismissal_suppresses_only_same_pattern_and_magnitude(profile, while_open, sigmas):
    host = SyntheticHost(profile, 14)
    first = host.inject_offset("m0 m1", 200, 1, sigmas)
    for repeat in (207, 230, 261):
        host.inject_offset("m0 m1", repeat, 1, sigmas * host.rng.uniform(0.9, 1.1))
    other_faults = [
        host.inject_offset("m0 m1", 280, 1, 3 * sigmas),
        host.inject_offset("m2", 300, 1, 12),
        host.inject_offset("m0 m1", 320, 1, -12),
    ]
    verdict_hour = 200.7 if while_open else 203
    monitor = host.scan(verdict_hour)
    monitor.verdict_on(monitor.incidents()[0], anomalous=False)
    monitor.observe(host.to_frame(verdict_hour))
    assert get_start_hours(monitor.incidents()) == pytest.approx(
        [span[0] for span in (first, *other_faults)], abs=host.records_to_hours(4)
    )


@parametrize_profiles
@pytest.mark.parametrize(
    ("metrics", "sigmas", "verdict_count"), [("m0 m1 m2", 2.5, 3), ("m1 m3", 3.0, 2), ("m2", 3.5, 3)]
)
def test_reported_weak_fault_is_detected_and_classified(profile, metrics, sigmas, verdict_count):
    host, duration = SyntheticHost(profile, 20), max(SyntheticHost(profile, 1).records_to_hours(20), 1)
    sigmas *= 1 + profile.autocorrelation / 3  # Autocorrelated noise resembles a fault more.
    spans = [host.inject_offset(metrics, start, duration, sigmas) for start in (200, 231, 262)[:verdict_count]]
    last = host.inject_offset(metrics, 317, duration, sigmas)
    assert not get_incidents_between(host.scan(), last[0], last[0] + duration / 2)
    monitor, observed_until = Monitor(), 0
    for span in spans:
        monitor.observe(host.to_frame(observed_until, observed_until := span[1] + 3))
        give_verdict(monitor, span, True, "bad cache")
    monitor.observe(host.to_frame(observed_until))
    assert {incident.fault for incident in get_incidents_between(monitor, *last)} == {"bad cache"}
    assert get_start_hours(get_incidents_between(monitor, observed_until)) == get_start_hours(
        get_incidents_between(monitor, *last)
    )


@parametrize_profiles
@pytest.mark.parametrize("mistake", ["dismissal", "miss", "new normal"])
def test_withdrawn_verdict_has_no_further_effect(profile, mistake):
    host = SyntheticHost(profile, 12)
    fault = host.inject_offset("m0 m1", 200, 4, 20)
    host.inject_offset("m0 m1", 250, 2, 20)
    verdict_hour = 202 if mistake == "new normal" else 206
    with_verdict, without_verdict = host.scan(verdict_hour), host.scan(verdict_hour)
    verdict = (
        give_verdict(with_verdict, (195, 198), True, "ghost")
        if mistake == "miss"
        else give_verdict(with_verdict, fault, False)
    )
    for monitor in (with_verdict, without_verdict):
        monitor.observe(host.to_frame(verdict_hour, verdict_hour + 0.5))
    with_verdict.withdraw(verdict)
    output, reference_output = (
        monitor.observe(host.to_frame(verdict_hour + 0.5)) for monitor in (with_verdict, without_verdict)
    )
    assert output["alarm"].equals(reference_output["alarm"])
    assert np.allclose(output["score"][60:], reference_output["score"][60:], rtol=0.02)  # Scores are smoothed.
    assert with_verdict.verdicts() == []
    assert with_verdict.incidents()[-1] == without_verdict.incidents()[-1]


@parametrize_profiles
def test_later_verdict_supersedes_earlier_on_same_range(profile):
    host = SyntheticHost(profile, 12)
    fault, repeat = host.inject_offset("m0", 200, 1, 20), host.inject_offset("m0", 250, 1, 20)
    monitor = host.scan(210)
    give_verdict(monitor, fault, False)
    monitor.verdict_on(monitor.incidents()[0], fault="runaway")
    monitor.observe(host.to_frame(210))
    assert [(incident.fault, incident.anomalous) for incident in monitor.incidents()] == [
        ("runaway", True),
        ("runaway", None),
    ]
    assert get_incidents_between(monitor, *repeat)


@parametrize_profiles
def test_fault_names_distinguish_similar_faults_across_hosts(profile):
    patterns = {
        "backup": {"m0": 20, "m1": 20},
        "crawler": {"m0": 20, "m1": 20, "m2": 14},
        "outage": {"m0": -20, "m1": -20},
    }
    labelled_host, other_host = (
        SyntheticHost(profile, 10),
        SyntheticHost(dataclasses.replace(profile, seed=99), 10, host="other"),
    )
    for index, pattern in enumerate([*patterns.values(), {"m3": 20}]):
        for name, sigmas in pattern.items():
            labelled_host.inject_offset(name, 100 + 11 * index, 1, sigmas)
            other_host.inject_offset(name, 180 + 11 * index, 1, 2 * sigmas)
    monitor = labelled_host.scan(170)
    verdicts = [
        monitor.verdict_on(incident, fault=name) for incident, name in zip(monitor.incidents(), patterns, strict=False)
    ]
    monitor.observe(other_host.to_frame())
    assert [incident.fault for incident in get_incidents_between(monitor, 170)] == [*patterns, None]
    monitor.withdraw(verdicts[2])
    assert [incident.fault for incident in get_incidents_between(monitor, 170)] == ["backup", "crawler", None, None]


def test_verdict_on_old_incident_takes_effect():
    host = SyntheticHost(HOST_PROFILES[0], 12)
    first, _ = host.inject_offset("m0", 100, 1, 20), host.inject_offset("m0", 270, 1, 20)
    monitor = host.scan(260)
    give_verdict(monitor, first, False)
    monitor.observe(host.to_frame(260))
    assert get_start_hours(monitor.incidents()) == [100]


@pytest.mark.parametrize("lead_in", [0, 3])
def test_verdict_on_expired_range_requires_records(lead_in):
    host = SyntheticHost(HOST_PROFILES[0], 16)
    spans = [host.inject_offset("m0 m1 m2", start, 1, 2) for start in (100, 131, 162, 330)]
    monitor = host.scan(300)
    with pytest.raises(OddhostError, match=r"no buffered records .* pass them \(records= in Python"):
        give_verdict(monitor, spans[0], True)
    for start, end in spans[:3]:
        give_verdict(monitor, (start, end), True, "bad cache", records=host.to_frame(start - lead_in, end))
    monitor.observe(host.to_frame(300))
    assert [incident.fault for incident in monitor.incidents()] == ["bad cache"]
    assert get_incidents_between(monitor, *spans[3])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("nobody", to_datetime(1), to_datetime(2)), "no records of a host named 'nobody'"),
        (("web", to_datetime(20), to_datetime(19)), "ends .* before it starts"),
        (("web", to_datetime(30), to_datetime(31)), "its last is from 2026-03-02 23:59"),
        (("web", to_datetime(20), to_datetime(21), False, "disk"), "normal cannot have the fault"),
        (("web", "yesterday", to_datetime(21)), "must be a datetime"),
    ],
)
def test_invalid_verdict_is_rejected(arguments, cause):
    monitor = SyntheticHost(HOST_PROFILES[0], 1).scan()
    with pytest.raises(OddhostError, match=cause):
        monitor.verdict(*arguments)
    assert monitor.verdicts() == []


def test_duplicate_verdict_is_stored_once_and_naive_times_are_utc():
    monitor = SyntheticHost(HOST_PROFILES[0], 1).scan()
    first = monitor.verdict("web", to_datetime(20), to_datetime(21), anomalous=True, author="on-call")
    naive = to_datetime(20).replace(tzinfo=None)
    assert monitor.verdict("web", naive, naive + timedelta(hours=1), anomalous=True, author="on-call") == first
    assert [(verdict.id, verdict.start, verdict.end, verdict.author) for verdict in monitor.verdicts()] == [
        (first, to_datetime(20), to_datetime(21), "on-call")
    ]


@parametrize_profiles
def test_higher_sensitivity_raises_more_incidents(profile):
    host = SyntheticHost(profile, 20)
    for index, sigmas in enumerate(np.geomspace(3, 30, 16)):
        host.inject_offset(f"m{index % 4}", 100 + 23 * index, host.records_to_hours(15), sigmas)
    low_count, default_count, high_count = (
        len(host.scan(sensitivity=sensitivity).incidents()) for sensitivity in (0.3, 3, 10)
    )
    assert 0 < low_count < default_count < high_count


@parametrize_profiles
def test_muted_metric_is_ignored_until_unmuted(profile):
    host = SyntheticHost(profile, 8)
    host.columns["disk[sdb].busy"] = host.generate_metric()
    for start, names in ((100, "disk[sdb].busy"), (120, "disk[sdb].busy m1"), (170, "disk[sdb].busy")):
        host.inject_offset(names, start, 1, 1e3 / min(profile.unit, 1))
    monitor = host.scan(150, mute="disk[sd?].*")
    monitor.mute = []
    monitor.observe(host.to_frame(150))
    assert get_start_hours(monitor.incidents()) == [120, 170]
    assert "disk[sdb].busy" not in [attribution.name for attribution in monitor.incidents()[0].metrics]


def test_worth_a_look_suggests_near_misses_until_labelled():
    host = SyntheticHost(HOST_PROFILES[1], 10)
    weak, strong = host.inject_offset("m1", 200, 1, 5), host.inject_offset("m2", 220, 1, 30)
    monitor = host.scan()
    assert get_start_hours(monitor.incidents()) == [strong[0]]
    suggestions = monitor.worth_a_look(3)
    assert len(suggestions) == 3
    best = suggestions[0]
    assert to_datetime(weak[0]) <= best.start <= best.end <= to_datetime(weak[1])
    assert (best.metrics[0], 0.3 < best.closeness < 1) == ("m1", True)
    assert not any(to_datetime(strong[0]) <= span.end and span.start <= to_datetime(strong[1]) for span in suggestions)
    monitor.verdict(best.host, best.start, best.end, anomalous=False)
    assert best not in monitor.worth_a_look(3)


@parametrize_profiles
def test_confirmed_daily_fault_is_not_learned_as_seasonality(profile):
    host = SyntheticHost(profile, 14)
    spans = [
        host.inject_offset(
            "m0 m1", day * DAY + 3.1, max(host.records_to_hours(3), 0.1), 25 * (1 + profile.interval / 300)
        )
        for day in range(4, 14)
    ]
    monitor, observed_until = Monitor(), 0
    for span in spans:
        monitor.observe(host.to_frame(observed_until, observed_until := span[1] + 2))
        give_verdict(monitor, span, True)
    assert not get_incidents_between(host.scan(), *spans[-1])
    assert get_incidents_between(monitor, *spans[-1])


@parametrize_profiles
def test_correcting_new_normal_restores_alarm(profile):
    host = SyntheticHost(profile, 10)
    host.inject_offset("m0", 200, 8, 30)
    monitor = host.scan(201)
    give_verdict(monitor, (200, 201), False)
    give_verdict(monitor, (200, 201), True)
    assert monitor.observe(host.to_frame(201, 208))["alarm"][10:].all()


@pytest.mark.parametrize("profile", HOST_PROFILES[:2], ids=str)
def test_dismissing_start_of_incident_keeps_later_fault_open(profile):
    host = SyntheticHost(profile, 10)
    host.inject_offset("m0", 200, 1, 30)
    host.inject_offset("m1", 200.9, 6, 30)
    monitor = host.scan(202)
    give_verdict(monitor, (200, 200.3), False)
    assert monitor.observe(host.to_frame(202, 206))["alarm"].all()


@parametrize_profiles
def test_new_normal_covers_noise_and_seasonality_that_scale_with_level(profile):
    host = SyntheticHost(profile, 16)
    host.columns["m0"][host.hours >= 200] *= 3
    monitor, without_verdict = host.scan(202), host.scan(202)
    give_verdict(monitor, (200, 202), False)
    assert without_verdict.observe(host.to_frame(202))["alarm"].mean() > 0.05
    assert monitor.observe(host.to_frame(202))["alarm"].mean() < 0.003
    first, *later = monitor.incidents()
    assert first.ending == "new normal"
    # The larger daily cycle is not yet learned on the first day, so m0 may raise one brief incident then.
    m0_start_hours = get_start_hours([incident for incident in later if incident.metrics[0].name == "m0"])
    assert len(m0_start_hours) <= 1
    assert all(start < 200 + DAY for start in m0_start_hours)
    assert len(later) <= 2
    assert all(incident.end - incident.start <= timedelta(seconds=3 * profile.interval) for incident in later)


@pytest.mark.parametrize(("offset_minutes", "expected_fault"), [(-1, "spike"), (-24, None)])
def test_verdict_between_downsampled_records_uses_nearest(offset_minutes, expected_fault):
    """Of each 12 old records the history keeps only the most anomalous, which at hour 30.1 is the spike."""
    host = SyntheticHost(HOST_PROFILES[0], 6)
    for start in (30.1, 130):
        host.inject_offset("m0 m1", start, MINUTE, 60)
    monitor = host.scan(120)
    verdict_time = to_datetime(30.1 + offset_minutes * MINUTE)
    monitor.verdict("web", verdict_time, verdict_time, fault="spike")
    monitor.observe(host.to_frame(120))
    assert [incident.fault for incident in monitor.incidents()] == [None, expected_fault]


def test_verdict_between_downsampled_records_is_accepted():
    monitor = SyntheticHost(HOST_PROFILES[0], 5).scan()
    for minute in range(24):
        monitor.verdict(
            "web", to_datetime(30) + timedelta(minutes=minute), to_datetime(30) + timedelta(minutes=minute), False
        )
    assert len(monitor.verdicts()) == 24


@parametrize_profiles
def test_dismissing_accepted_shift_does_not_mask_later_faults(profile):
    host = SyntheticHost(profile, 20)
    host.inject_offset("m1", 200, np.inf, 30)
    faults = [host.inject_offset("m1", start, 1, 25) for start in (250, 420)]
    monitor = host.scan(230)
    monitor.verdict_on(monitor.incidents()[0], anomalous=False)
    monitor.observe(host.to_frame(230))
    assert get_start_hours(monitor.incidents())[1:] == pytest.approx(
        [start for start, _ in faults], abs=host.records_to_hours(3)
    )
