"""Diagnosis of incidents that the engine raises on a simulated host."""

import pytest

from benchmarks.simulated_cluster import (
    CPU,
    DISK,
    GRADUAL_FAULT_KINDS,
    MEMORY,
    NETWORK,
    SimulatedCluster,
    SimulatedFault,
)
from oddhost import Monitor
from oddhost.core.incident import Incident, MetricAttribution
from oddhost.knowledge import Knowledge
from oddhost.placement.diagnosis import diagnose_incident

HOST, FAULT_MINUTES = "host-0", 40


@pytest.fixture(params=[1, 2])
def cluster(request):
    return SimulatedCluster(request.param, host_count=1, warm_up_days=4, days=1)


def get_fault_span(cluster):
    return slice(cluster.start + 720, cluster.start + 720 + FAULT_MINUTES)


def detect_and_diagnose(cluster):
    monitor = Monitor()
    monitor.observe(cluster.generate_records(HOST, list(cluster.inventory.vms), 0, get_fault_span(cluster).stop))
    (incident,) = (incident for incident in monitor.incidents() if incident.end is None)
    return diagnose_incident(cluster.inventory, HOST, incident)


def add_fault(cluster, kind):
    start = get_fault_span(cluster).start
    cluster.faults.append(SimulatedFault(kind, HOST, start, start + FAULT_MINUTES + 10))


@pytest.mark.parametrize("kind", GRADUAL_FAULT_KINDS)
def test_diagnosis_evacuates_faulty_host(cluster, kind):
    add_fault(cluster, kind)
    assert detect_and_diagnose(cluster).kind == "evacuate"


@pytest.mark.parametrize(
    ("kind", "resource", "factor"),
    [("memory leak", MEMORY, 1.1), ("disk latency", NETWORK, 5), ("memory leak", CPU, 2)],
)
def test_diagnosis_ignores_vm_that_cannot_be_the_cause(cluster, kind, resource, factor):
    add_fault(cluster, kind)
    cluster.scale_demand("vm-3", resource, get_fault_span(cluster), factor)
    assert detect_and_diagnose(cluster).kind == "evacuate"


@pytest.mark.parametrize("resource", [DISK, NETWORK])
def test_diagnosis_names_noisy_vm(cluster, resource):
    cluster.scale_demand("vm-3", resource, get_fault_span(cluster), 10)
    diagnosis = detect_and_diagnose(cluster)
    assert diagnosis.kind == "noisy"
    assert "because the demand of vm-3 rose" in diagnosis.reason


@pytest.mark.parametrize("factor", [0.1, 3])
def test_diagnosis_moves_nothing_for_harmless_traffic_change(cluster, factor):
    for vm in cluster.demands:
        cluster.scale_demand(vm, NETWORK, get_fault_span(cluster), factor)
    assert detect_and_diagnose(cluster).kind == "noisy"


def make_open_incident(*metrics):
    return Incident("id", HOST, None, None, "warning", None, metrics, 1.0)


@pytest.mark.parametrize(
    ("metric", "kind"),
    [
        (MetricAttribution("board_temperature", 95, 50), "evacuate"),
        (MetricAttribution("memory.kbavail", 1e6, 9e6), "evacuate"),
        (MetricAttribution("swap.pswpout/s", 5_000, 0), "evacuate"),
        (MetricAttribution("net[ferry0].rxkB/s", 9_000, 1_000), "noisy"),
        (MetricAttribution("disk[sda].await", 2, 40), "noisy"),
    ],
)
def test_diagnosis_classifies_harmful_metrics(metric, kind):
    assert diagnose_incident(SimulatedCluster(1, 1, 0, 1).inventory, HOST, make_open_incident(metric)).kind == kind


def test_diagnosis_evacuates_host_with_oom_kills(cluster):
    incident = Incident("id", HOST, None, None, "critical", "memory", (MetricAttribution("memory.oomkill/s", 2, 0),), 9)
    assert diagnose_incident(cluster.inventory, HOST, incident).kind == "evacuate"


@pytest.mark.parametrize(
    ("metric", "overrides", "default_kind", "overridden_kind"),
    [
        (MetricAttribution("shop_orders", 900, 100), {"subsystem": "network", "unit": "/s"}, "evacuate", "noisy"),
        (MetricAttribution("disk[sda].await", 40, 2), {"least_change": 100}, "evacuate", "noisy"),
        (MetricAttribution("memory_headroom", 1, 9), {"bad": "down"}, "noisy", "evacuate"),
    ],
)
def test_diagnosis_uses_metadata_overrides(metric, overrides, default_kind, overridden_kind):
    arguments = SimulatedCluster(1, 1, 0, 1).inventory, HOST, make_open_incident(metric)
    assert (
        diagnose_incident(*arguments).kind,
        diagnose_incident(*arguments, (), Knowledge({metric.name: overrides})).kind,
    ) == (default_kind, overridden_kind)
