"""A change that is clear against a metric's noise raises an incident only if it is large enough to matter."""

import pytest

from oddhost.knowledge import Knowledge
from tests.engine.synthetic import HostProfile, SyntheticHost, get_start_hours

SMALL_START, LARGE_START = 80, 100


def create_host(name, level, small_change, large_change, interval=300):
    host = SyntheticHost(HostProfile(interval, interval, 0, 1), 5)
    noise = small_change / 100 * host.generate_noise()
    changes = small_change * host.get_mask(SMALL_START, 2) + large_change * host.get_mask(LARGE_START, 2)
    host.columns[name] = level + noise + changes
    return host


@pytest.mark.parametrize("interval", [60, 600])
@pytest.mark.parametrize(
    ("name", "level", "small_change", "large_change"),
    [
        ("CPU usage [%]", 3, 3, 12),
        ("CPUUtilization", 40, 3, 12),
        ("cpu_percent", 0.4, 0.03, 0.12),  # stored as 0 to 1
        ("cpu_percent", 0.3, 3, 12),  # an idle host
        ("percentagePartition(%)", 76.6, 0.2, 3),
        ("usedPartition", 7.66e8, 2e6, 4e7),
        ("usedPartition", 0.766, 0.002, 0.04),
        ("jvm_heap_used_bytes", 3e10, 1e8, 2e9),
        ("jvm_heap_used_bytes", 3e7, 1e5, 5e6),
        ("Disk write throughput [KB/s]", 5, 200, 2000),
        ("net[eth0].rxkB/s", 5e5, 1e4, 1.5e5),
        ("requests", 9e4, -3e3, -3e4),
        ("latency_ms", 200, 8, 60),
        ("availability(%)", 99.9, -0.02, -0.5),
    ],
)
def test_only_change_that_matters_raises_incident(name, level, small_change, large_change, interval):
    incidents = create_host(name, level, small_change, large_change, interval).scan().incidents()
    assert get_start_hours(incidents) == pytest.approx([LARGE_START], abs=0.5 + interval / 500)


@pytest.mark.parametrize(
    ("name", "overrides"), [("m1", {}), ("usedPartition", {"usedPartition": {"least_change": 1e5}})]
)
def test_relative_least_change_applies_neither_to_unknown_name_nor_over_stated_value(name, overrides):
    monitor = create_host(name, 7.66e8, 2e6, 0).scan(knowledge=Knowledge(overrides))
    assert get_start_hours(monitor.incidents()) == pytest.approx([SMALL_START], abs=0.2)


def test_spike_does_not_change_the_scale_of_a_fraction():
    host = create_host("cpu_percent", 0.2, 0.03, 0.3)
    host.columns["cpu_percent"][host.get_mask(90, 0.1)] *= 50
    assert get_start_hours(host.scan().incidents()) == pytest.approx([90, LARGE_START], abs=0.2)
