"""Forecasts of exhaustion: ramps open them in time, and saw-teeth and plateaus do not."""

from datetime import timedelta

import numpy as np
import pytest

from oddhost import Monitor
from oddhost.knowledge import Knowledge
from tests.engine.synthetic import DAY, HostProfile, SyntheticHost, to_datetime

DISK = "fs[/data].%fsused"
RAMP_START = 3 * DAY


def create_host(days, interval=300, **functions):
    """Return a host with a further metric for each function of the hour. `disk` is DISK."""
    host = SyntheticHost(HostProfile(1, interval, 3, 1), days)
    for name, function in functions.items():
        host.columns[DISK if name == "disk" else name] = function(host.hours) + 0.05 * host.generate_noise()
    return host


def make_ramp(duration, start=RAMP_START, low=40, high=100):
    return lambda hours: np.interp(hours, [start, start + duration], [low, high])


def get_forecasts(monitor):
    return [incident for incident in monitor.incidents() if incident.kind == "forecast"]


@pytest.mark.parametrize("interval", [60, 600])
@pytest.mark.parametrize(
    ("duration", "open_by", "critical_by"), [(3, 1.5, 1.5), (8, 5, 5), (15, 10, 10), (40, 28, 11), (12 * DAY, 68, 11)]
)
def test_ramp_is_forecast_in_time_and_stays_open(duration, open_by, critical_by, interval):
    full_hour = RAMP_START + duration
    host = create_host(full_hour / DAY + 2, interval, disk=make_ramp(duration))
    monitor = host.scan(full_hour - open_by)
    (forecast,) = get_forecasts(monitor)
    assert abs(forecast.exhaustion_time - to_datetime(full_hour)) < timedelta(hours=0.1 * open_by)
    assert to_datetime(full_hour) - forecast.start < timedelta(days=3.2)
    monitor.observe(host.to_frame(full_hour - open_by, full_hour - critical_by))
    assert get_forecasts(monitor)[0].severity == "critical"
    monitor.observe(host.to_frame(full_hour - critical_by))
    (final,) = get_forecasts(monitor)
    assert (final.id, final.end, final.seconds_left, final.fault) == (forecast.id, None, 0, "disk")
    assert "accepted" not in {incident.ending for incident in monitor.incidents()}


def test_forecast_ends_when_space_is_freed():
    ramp = make_ramp(40)
    host = create_host(6, disk=lambda hours: np.where(hours < RAMP_START + 30, ramp(hours), 45))
    (forecast,) = get_forecasts(host.scan())
    assert forecast.ending == "recovered"
    assert abs(forecast.end - to_datetime(RAMP_START + 30)) <= timedelta(minutes=30)


def test_forecast_ends_when_ramp_stops_short():
    (forecast,) = get_forecasts(create_host(7, disk=make_ramp(20, high=70)).scan())
    assert to_datetime(RAMP_START + 20) < forecast.end < to_datetime(RAMP_START + 32)


@pytest.mark.parametrize(("period", "peak"), [(6, 70), (DAY, 70), (DAY, 92), (7 * DAY, 85)])
def test_saw_tooth_is_quiet_after_its_first_reset(period, peak):
    def saw_tooth(hours):
        return 40 + (peak - 40) * (hours % period) / period

    starts = [forecast.start for forecast in get_forecasts(create_host(24, disk=saw_tooth).scan())]
    assert all(start < to_datetime(max(period, 12) + 1) for start in starts)


def test_saw_tooth_that_misses_a_reset_is_forecast():
    host = create_host(
        9, disk=lambda hours: np.minimum(40 + 1.25 * np.where(hours < 6 * DAY, hours % DAY, hours - 6 * DAY), 100)
    )
    assert [forecast.end for forecast in get_forecasts(host.scan(6 * DAY + 48 - 6))][-1:] == [None]


@pytest.mark.parametrize(
    "function",
    [
        *(lambda hours, tau=tau: 85 - 55 * np.exp(-np.maximum(hours - DAY, 0) / tau) for tau in (2, 10, 50)),
        lambda hours: np.where(hours < 50, 30, 80),
        lambda hours: 50 + 8 * np.sin(hours * 2 * np.pi / DAY),
        lambda hours: 40 + hours / DAY,
    ],
)
def test_plateau_step_cycle_and_slow_growth_are_quiet(function):
    assert get_forecasts(create_host(10, disk=function).scan()) == []


def test_metrics_of_one_resource_share_a_forecast():
    ramp, host = make_ramp(15), create_host(4, disk=make_ramp(15))
    host.columns["fs[/data].MBfsfree"] = 10_000 * (100 - ramp(host.hours))
    host.columns["fs[/data].%Iused"] = host.columns["fs[/logs].%fsused"] = ramp(host.hours)
    assert len({forecast.id for forecast in get_forecasts(host.scan())}) == 3


def test_stated_capacity_is_forecast_and_mute_ends_it():
    host = create_host(4, connections=make_ramp(30, low=100, high=500))
    assert get_forecasts(host.scan()) == []
    monitor = host.scan(4 * DAY - 1, knowledge=Knowledge({"connections": {"capacity": 500}}))
    (forecast,) = get_forecasts(monitor)
    assert (forecast.end, forecast.metrics[0].expected) == (None, 500)
    monitor.mute = "connections"
    monitor.observe(host.to_frame(4 * DAY - 1))
    assert get_forecasts(monitor)[0].end is not None


def test_trace_projects_to_the_capacity():
    monitor = create_host(4, disk=make_ramp(40)).scan()
    (trace,) = monitor.traces(forecast := get_forecasts(monitor)[0])
    assert abs(trace.times[-1].item() - forecast.exhaustion_time.replace(tzinfo=None)) < timedelta(seconds=1)
    assert (np.diff(trace.times) > np.timedelta64(0)).all()
    assert (np.isnan(trace.actual[-1]), trace.expected[-1]) == (True, pytest.approx(100))
    assert np.nanmax(np.abs(trace.actual - trace.expected)) < 0.5


@pytest.mark.parametrize("is_withdrawn", [False, True])
def test_dismissed_forecast_returns_at_half_the_headroom(is_withdrawn):
    host = create_host(6, disk=make_ramp(60))
    monitor = host.scan(RAMP_START + 20)
    verdict_id = monitor.verdict_on(get_forecasts(monitor)[0], anomalous=False)
    assert [(incident.kind, incident.ending) for incident in monitor.incidents() if incident.anomalous is False] == [
        ("forecast", "new normal")
    ]
    if is_withdrawn:
        monitor.withdraw(verdict_id)
    monitor.observe(host.to_frame(RAMP_START + 20))
    first, *later = get_forecasts(monitor)
    if is_withdrawn:
        assert (first.end, later) == (None, [])
    else:
        assert abs(later[0].start - to_datetime(RAMP_START + 40)) < timedelta(hours=1)


def test_forecasts_do_not_depend_on_batches_or_restarts(tmp_path):
    host, monitor = create_host(5, disk=make_ramp(30)), Monitor()
    for start in np.arange(0, 5 * DAY, 3.4):
        monitor.observe(host.to_frame(start, start + 3.4))
        monitor.save(tmp_path / "state")
        monitor = Monitor.load(tmp_path / "state")
    assert monitor.incidents() == host.scan().incidents()
    assert len(get_forecasts(monitor)) == 1


def test_disk_that_fills_at_once_stays_open_until_dismissed():
    host = create_host(10, disk=lambda hours: np.where(hours < RAMP_START, 40, 100))
    host.columns[DISK] = np.minimum(host.columns[DISK], 100)
    monitor = host.scan(8 * DAY)
    (forecast,) = get_forecasts(monitor)
    assert (forecast.end, forecast.severity, forecast.seconds_left) == (None, "critical", 0)
    monitor.verdict_on(forecast, anomalous=False)
    monitor.observe(host.to_frame(8 * DAY))
    assert [forecast.ending for forecast in get_forecasts(monitor)] == ["new normal"]


def test_freed_disk_is_not_accepted_at_its_peak():
    ramp = make_ramp(40)
    monitor = create_host(6, disk=lambda hours: np.where(hours < RAMP_START + 30, ramp(hours), 40)).scan()
    assert "accepted" not in {incident.ending for incident in monitor.incidents()}


def test_dismissal_ends_when_space_is_freed():
    first, second = make_ramp(20), make_ramp(20, start=6 * DAY)
    host = create_host(7, disk=lambda hours: np.where(hours < RAMP_START + 22, first(hours), second(hours)))
    monitor = host.scan(RAMP_START + 21)
    monitor.verdict_on(get_forecasts(monitor)[0], anomalous=False)
    monitor.observe(host.to_frame(RAMP_START + 21))
    assert get_forecasts(monitor)[-1].start > to_datetime(6 * DAY)
    assert get_forecasts(monitor)[-1].start < to_datetime(6 * DAY + 10)
