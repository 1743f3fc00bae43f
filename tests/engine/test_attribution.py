"""An incident lists the metrics that raised it, and is named after the first."""

import pytest

from oddhost.knowledge import Knowledge
from tests.engine.synthetic import DAY, HostProfile, SyntheticHost


@pytest.mark.parametrize(
    ("steady_name", "rising_name", "interval", "unit"),
    [("cpu_pct", "mem_pct", 300, 1), ("cpu.%user", "memory.%memused", 60, 1), ("m0", "m1", 300, 1e6)],
)
def test_steady_metric_is_not_blamed_for_ramp_of_another(steady_name, rising_name, interval, unit):
    host = SyntheticHost(HostProfile(1, interval, 0, unit), 14)
    host.columns[steady_name] = unit * (30 + 10 * host.generate_daily_cycle() + 5 * host.generate_noise())
    host.columns[rising_name] = unit * (30 + 69 * host.hours / (14 * DAY) + 0.05 * host.generate_noise())
    assert {incident.metrics[0].name for incident in host.scan().incidents()} == {rising_name}


@pytest.mark.parametrize("leading_name", ["net[eth0].rxkB/s", "latency_ms"])
def test_fault_is_subsystem_of_first_metric(leading_name):
    host = SyntheticHost(HostProfile(2, 300, 0, 100), 5)
    disk_names = "disk[sda].rkB/s disk[sda].wkB/s io.bread/s io.bwrtn/s"
    host.columns |= {name: 1e4 + host.sigma * host.generate_noise() for name in [leading_name, *disk_names.split()]}
    host.inject_offset(disk_names, 100, 1, 40)
    host.inject_offset(leading_name, 100, 1, 70)
    (incident,) = host.scan().incidents()
    assert (incident.metrics[0].name, incident.fault) == (leading_name, Knowledge().about(leading_name).subsystem)


def test_change_too_small_to_matter_is_not_listed():
    host = SyntheticHost(HostProfile(3, 300, 1, 1), 5)
    host.columns["cpu_pct"] = 20 + 0.01 * host.generate_noise() + 4 * host.get_mask(100, 1)
    host.inject_offset("m0", 100, 1, 20)
    assert [[metric.name for metric in incident.metrics] for incident in host.scan().incidents()] == [["m0"]]
