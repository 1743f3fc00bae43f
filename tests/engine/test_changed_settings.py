"""A detector that is loaded under other metadata or another time zone, as after a restart of the service."""

import numpy as np
import pytest

from oddhost import Monitor
from oddhost.knowledge import Knowledge
from tests.engine.synthetic import DAY, HostProfile, SyntheticHost, get_start_hours


def restart(monitor, **settings):
    restarted = Monitor(**settings)
    restarted.engine.import_host(monitor.engine.export_host("web"))
    return restarted


@pytest.mark.parametrize("restart_hour", [16 * DAY + 1, 16 * DAY + 22.5])
@pytest.mark.parametrize(
    ("old_zone", "new_zone"), [(None, "Asia/Tokyo"), (None, "America/Lima"), ("Asia/Kathmandu", "Pacific/Honolulu")]
)
def test_changed_timezone_keeps_seasonality(old_zone, new_zone, restart_hour):
    host = SyntheticHost(HostProfile(1, 300, 4, 1), 21)
    host.columns["m0"] += 60 * host.generate_daily_cycle()
    for day in range(21):
        host.inject_offset("m1", day * DAY + 3, 1, 30)
    host.inject_offset("m1", 19 * DAY + 12, 1, 30)
    monitor = restart(host.scan(restart_hour, timezone=old_zone), timezone=new_zone)
    monitor.observe(host.to_frame(restart_hour))
    assert [hour for hour in get_start_hours(monitor.incidents()) if hour > restart_hour] == [19 * DAY + 12]


@pytest.mark.parametrize(("metadata", "expected"), [({}, [100]), ({"bad": "down"}, []), ({"least_change": 500}, [])])
def test_added_metadata_applies_to_known_metrics(metadata, expected):
    host = SyntheticHost(HostProfile(1, 300, 4, 1), 5)
    host.inject_offset("m1", 100, 1, 30)
    monitor = restart(host.scan(99), knowledge=Knowledge({"m1": metadata}))
    monitor.observe(host.to_frame(99))
    assert get_start_hours(monitor.incidents()) == expected


def test_declared_kind_replaces_inferred_one_without_incident():
    host = SyntheticHost(HostProfile(1, 300, 4, 1), 6)
    host.inject_offset("m1", 130, 1, 30)
    host.columns["m1"] = np.cumsum(host.columns["m1"])
    monitor = host.scan(50, knowledge=Knowledge({"m1": {"kind": "gauge"}}))
    monitor = restart(monitor, knowledge=Knowledge({"m1": {"kind": "counter"}}))
    monitor.observe(host.to_frame(50))
    *_, incident = monitor.incidents()
    assert [hour for hour in get_start_hours(monitor.incidents()) if hour > 50] == [130]
    assert (incident.metrics[0].name, incident.metrics[0].rate) == ("m1", True)
