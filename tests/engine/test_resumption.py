"""Undoing a dismissal while the fault goes on gives back the one incident."""

import numpy as np
import pytest

from oddhost import Monitor
from tests.engine.synthetic import DAY, HOST_PROFILES, SyntheticHost, give_verdict, parametrize_profiles, to_datetime


def summarize_incidents(monitor):
    return [(incident.id, incident.start, incident.end, incident.ending) for incident in monitor.incidents()]


def reload_monitor(monitor, path):
    monitor.save(path)
    return Monitor.load(path)


@parametrize_profiles
@pytest.mark.parametrize("delay", [0, 0.5, 5])
@pytest.mark.parametrize("correction", ["withdrawal", "confirmation"])
def test_undone_dismissal_reopens_incident(profile, delay, correction, tmp_path):
    host = SyntheticHost(profile, 10)
    host.inject_offset("m0 m1", 200, 10, 30)
    monitor = host.scan(201)
    (incident,) = monitor.incidents()
    verdict = monitor.verdict_on(incident, anomalous=False)
    monitor.observe(host.to_frame(201, 201 + delay))
    monitor = reload_monitor(monitor, tmp_path / "state")
    monitor.withdraw(verdict) if correction == "withdrawal" else monitor.verdict_on(incident.id)
    assert summarize_incidents(monitor) == [(incident.id, incident.start, None, None)]
    monitor = reload_monitor(monitor, tmp_path / "state")
    assert monitor.observe(host.to_frame(201 + delay, 210))["alarm"].all()
    monitor.observe(host.to_frame(210))
    (ended,) = monitor.incidents()
    assert (ended.id, ended.ending, ended.anomalous) == (incident.id, "recovered", correction == "confirmation" or None)
    assert to_datetime(209.8) <= ended.end < to_datetime(212)
    times = monitor.traces(ended)[0].times
    assert times[0] < np.datetime64(incident.start.replace(tzinfo=None))
    assert (np.diff(times) > np.timedelta64(0)).all()


@parametrize_profiles
def test_undone_dismissal_leaves_recovered_incident_ended(profile):
    host = SyntheticHost(profile, 10)
    host.inject_offset("m0", 200, 3, 30)
    monitor = host.scan(201)
    verdict = monitor.verdict_on(monitor.incidents()[0], anomalous=False)
    monitor.observe(host.to_frame(201, 210))
    expected = summarize_incidents(monitor)
    monitor.withdraw(verdict)
    assert summarize_incidents(monitor) == expected


@parametrize_profiles
def test_reopened_incident_takes_over_later_open_one(profile):
    host = SyntheticHost(profile, 10)
    host.inject_offset("m0", 200, 10, 30)
    host.inject_offset("m0", 204, 6, 90)
    monitor = host.scan(201)
    verdict = give_verdict(monitor, (199, 201), False)
    monitor.observe(host.to_frame(201, 205))
    assert len(monitor.incidents()) == 2
    monitor.withdraw(verdict)
    monitor.observe(host.to_frame(205))
    assert summarize_incidents(monitor) == summarize_incidents(host.scan())


def test_incident_stays_ended_while_another_dismissal_covers_it():
    host = SyntheticHost(HOST_PROFILES[1], 10)
    host.inject_offset("m0", 200, 10, 30)
    monitor = host.scan(201)
    first, second = (monitor.verdict_on(monitor.incidents()[0], False, author=author) for author in ("ann", "bob"))
    monitor.withdraw(first)
    assert not monitor.observe(host.to_frame(201, 203))["alarm"].any()
    monitor.withdraw(second)
    assert [incident.end for incident in monitor.incidents()] == [None]


def test_undone_dismissal_reopens_symptom_days_later():
    host = SyntheticHost(HOST_PROFILES[1], 20)
    host.columns["latency_ms"] = 40 + 200 * host.get_mask(200, 8 * DAY) + host.generate_noise()
    monitor = host.scan(201)
    verdict = monitor.verdict_on(monitor.incidents()[0], anomalous=False)
    monitor.observe(host.to_frame(201, 250))
    monitor.withdraw(verdict)
    monitor.observe(host.to_frame(250))
    assert summarize_incidents(monitor) == summarize_incidents(host.scan())


@pytest.mark.parametrize("delay", [0, 3])
def test_undone_dismissal_reopens_forecast(delay):
    host = SyntheticHost(HOST_PROFILES[1], 6)
    host.columns["fs[/data].%fsused"] = np.clip(40 + 2 * (host.hours - 100), 40, 100)
    monitor = host.scan(112)
    (forecast,) = (incident for incident in monitor.incidents() if incident.kind == "forecast")
    verdict = monitor.verdict_on(forecast, anomalous=False)
    monitor.observe(host.to_frame(112, 112 + delay))
    monitor.withdraw(verdict)
    monitor.observe(host.to_frame(112 + delay))
    assert [(item.id, item.end) for item in monitor.incidents() if item.kind == "forecast"] == [(forecast.id, None)]
