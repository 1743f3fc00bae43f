"""The attribution of incidents to migrations."""

from datetime import UTC, datetime

import pytest

from oddhost.core.incident import Incident, MetricAttribution
from oddhost.knowledge import Knowledge
from oddhost.placement.migration_effects import MigrationFootprint, Resources, is_explained_by_migration


def is_explained(role, changes, knowledge=None, **footprint_fields):
    """Evaluate changes from a value of 50, after the migration of a VM that has a quarter of the host's size."""
    metrics = tuple(MetricAttribution(name, 50 + change, 50) for name, change in changes.items())
    incident = Incident("id", "host", datetime(2026, 1, 1, tzinfo=UTC), None, "warning", None, metrics, 5)
    footprint = MigrationFootprint(role, ["terraform"], Resources(4, 16), Resources(16, 64), **footprint_fields)
    return is_explained_by_migration(footprint, incident, knowledge or Knowledge())


@pytest.mark.parametrize(
    ("name", "vm_load"), [("cpu.%user", 25), ("memory.%memused", 25), ("memory.kbmemused", 2**24), ("load.ldavg-1", 4)]
)
@pytest.mark.parametrize(("role", "sign"), [("destination", 1), ("source", -1)])
def test_migration_explains_load_only_up_to_size_of_vm(role, sign, name, vm_load):
    assert is_explained(role, {name: sign * vm_load})
    assert not is_explained(role, {name: 2 * sign * vm_load})
    assert not is_explained(role, {name: -sign * vm_load})


def test_measured_usage_replaces_size_of_vm():
    assert not is_explained("destination", {"cpu.%user": 25}, vm_usage={"%cpu": 3})
    assert is_explained("destination", {"net[backdrop0].rxkB/s": 900}, vm_usage={"rxkB/s": 1_000})
    assert not is_explained("destination", {"disk[sda].wkB/s": 90_000}, vm_usage={"wkB/s": 1_000})


@pytest.mark.parametrize("name", ["interrupts.intr/s", "net[backdrop0].rxkB/s", "disk[sda].tps"])
def test_unmeasured_load_is_explained_only_with_measured_load(name):
    assert is_explained("destination", {"vm[terraform].%cpu": 20, name: 9_000})
    assert not is_explained("destination", {name: 9_000})


@pytest.mark.parametrize(
    "name",
    [
        *["cpu.%iowait", "disk[sda].await", "node_cpu_seconds_total[steal]", "vm[other].%cpu", "vm[terraform].%steal"],
        *["swap.%swpused", "fs[/install].%fsused", "memory.oomkill/s", "node_vmstat_oom_kill", "net[eth0].rxerr/s"],
        "requests[status=error]/s",
    ],
)
def test_load_of_vm_does_not_hide_other_fault(name):
    assert not is_explained("destination", {"cpu.%user": 20, name: 50})


def test_small_change_of_other_vm_is_ignored_unless_it_leads():
    assert is_explained("destination", {"cpu.%user": 20, "vm[other].%cpu": 30, "disk[sda].await": 5})
    assert not is_explained("destination", {"vm[other].%cpu": 2, "cpu.%user": 20})


@pytest.mark.parametrize(("role", "name"), [("source", "net[eth0].txkB/s"), ("vm", "cpu.%steal"), ("vm", "latency")])
def test_effect_of_copying_is_explained_only_if_it_ends_with_migration(role, name):
    assert not is_explained(role, {name: 40})
    assert is_explained(role, {name: 40}, has_started_during_move=True)
    assert is_explained(role, {name: 40}, has_started_during_move=True, settled_values={name: 52})
    assert not is_explained(role, {name: 40}, has_started_during_move=True, settled_values={name: 85})


def test_migration_never_explains_more_errors_in_vm():
    assert not is_explained("vm", {"net[eth0].rxerr/s": 10}, has_started_during_move=True)


def test_overridden_direction_marks_metric_as_headroom():
    knowledge = Knowledge({"headroom": {"bad": "down", "subsystem": "cpu", "unit": "%"}})
    assert is_explained("source", {"headroom": 20}, knowledge)
    assert not is_explained("destination", {"headroom": 20}, knowledge)
