"""The root cause of a host's incident: a fault of the host, one noisy VM, or the combined load of its VMs."""

from collections.abc import Iterable
from dataclasses import dataclass

from oddhost.core.incident import Incident, MetricAttribution
from oddhost.knowledge import Knowledge
from oddhost.knowledge.workload import (
    VmMetric,
    is_contention_metric,
    is_headroom_metric,
    is_throughput_metric,
    parse_vm_metric,
)
from oddhost.placement.inventory import Inventory, Vm
from oddhost.placement.plan import PlanKind

BUILT_IN_KNOWLEDGE = Knowledge()

_RESOURCE_SUBSYSTEMS = ("cpu", "memory", "disk", "network")
_MIN_FRACTION_OF_INCREASE = 0.25
"""A VM is a cause if it accounts for this fraction of the increase in the host's total."""
_MIN_FRACTION_OF_HEADROOM = 1 / 3
"""An increase in demand is harmful if it consumes this fraction of the resource's headroom."""
_KB_PER_GB = 2**20


@dataclass(frozen=True)
class Diagnosis:
    """The kind of plan that an incident requires, and the reason as a sentence."""

    kind: PlanKind
    reason: str


def diagnose_incident(
    inventory: Inventory,
    host: str,
    incident: Incident,
    other_incidents: Iterable[Incident] = (),
    knowledge: Knowledge = BUILT_IN_KNOWLEDGE,
) -> Diagnosis:
    """Decide whether `incident` requires evacuating `host`, relieving it, or no migration.

    Parameters
    ----------
    inventory : Inventory
        The cluster.
    host : str
        The inventory name of the incident's host.
    incident : Incident
        An open incident.
    other_incidents : iterable of Incident, default=()
        Other incidents, which may include those of VMs that are monitored from inside the guest.
    knowledge : Knowledge, default=the built-in metadata
        The metric metadata.

    Returns
    -------
    Diagnosis
    """
    vms, memory_gb = inventory.get_vms_on_host(host), inventory.get_host(host).memory_gb
    harmful_metrics = [metric for metric in incident.metrics if _is_harmful(metric, incident, knowledge)]
    noisy_vms = _find_noisy_vms_by_host_metrics(vms, incident, harmful_metrics, memory_gb, knowledge)
    noisy_vms |= _find_noisy_vms_by_guest_incidents(vms, incident, other_incidents, knowledge)
    prefix = f"{host} has {f'a {incident.fault}' if incident.fault else 'an'} incident"
    if len(noisy_vms) == 1:
        ((vm_name, metric_name),) = noisy_vms.items()
        cause = f"{prefix} because the demand of {vm_name} rose ({metric_name})"
        return Diagnosis("noisy", f"{cause}. Migrating that VM would only move the problem: limit or investigate it")
    if incident.metrics and not harmful_metrics and not incident.anomalous:
        return Diagnosis("noisy", f"{prefix} because its workload changed, but no resource is saturated or running out")
    if noisy_vms:
        return Diagnosis("relieve", f"{prefix} because the demand of {', '.join(sorted(noisy_vms))} rose")
    if _get_subsystems(harmful_metrics, knowledge) == {"cpu"} and _has_higher_throughput(incident, knowledge):
        return Diagnosis("relieve", f"{prefix} because its load is higher than usual")
    return Diagnosis("evacuate", f"{prefix} that none of its VMs accounts for")


def has_increased(metric: MetricAttribution) -> bool:
    """Return whether `metric` is above its expected value."""
    return metric.actual > metric.expected


def indicates_higher_demand(metric: MetricAttribution, knowledge: Knowledge) -> bool:
    """Return whether `metric` shows more use of a resource: a usage metric rose, or a headroom metric fell."""
    return not is_contention_metric(metric.name) and has_increased(metric) != is_headroom_metric(metric.name, knowledge)


def _get_subsystems(metrics: Iterable[MetricAttribution], knowledge: Knowledge) -> set[str | None]:
    return {knowledge.about(metric.name).subsystem for metric in metrics}


def _is_harmful(metric: MetricAttribution, incident: Incident, knowledge: Knowledge) -> bool:
    """Return whether `metric` shows saturation, errors or exhaustion. A metric of no known resource always does."""
    metadata, change = knowledge.about(metric.name), abs(metric.actual - metric.expected)
    if is_contention_metric(metric.name):
        return has_increased(metric) and change >= metadata.least_change
    if metadata.subsystem not in _RESOURCE_SUBSYSTEMS:
        return True
    if parse_vm_metric(metric.name) or is_throughput_metric(metric.name, knowledge):
        return False
    if not indicates_higher_demand(metric, knowledge):
        return False
    if metric == incident.metrics[0] and not _has_higher_throughput(incident, knowledge):
        return True  # The size of the change is irrelevant, because a leak starts small.
    headroom = 100 - metric.expected if metadata.unit == "%" and has_increased(metric) else metric.expected
    return metric.gradual or change >= _MIN_FRACTION_OF_HEADROOM * headroom


def _has_higher_throughput(incident: Incident, knowledge: Knowledge) -> bool:
    """Return whether both disk and network throughput rose, as with real load. A runaway process uses only CPU."""
    increased = (
        metric for metric in incident.metrics if is_throughput_metric(metric.name, knowledge) and has_increased(metric)
    )
    return _get_subsystems(increased, knowledge) >= {"disk", "network"}


def _find_noisy_vms_by_host_metrics(
    vms: list[Vm], incident: Incident, harmful_metrics: list[MetricAttribution], memory_gb: float, knowledge: Knowledge
) -> dict[str, str]:
    """Return the VMs whose `vm[NAME]` metrics explain `incident`, each with the name of the first such metric.

    A VM is not a cause if its demand rose on an unaffected resource, or by too little.
    """
    vm_names = {vm.name for vm in vms}
    affected_subsystems = _get_subsystems(harmful_metrics or incident.metrics[:1], knowledge)
    noisy_vms: dict[str, str] = {}
    for metric in incident.metrics:
        vm_metric = parse_vm_metric(metric.name)
        if not (vm_metric and vm_metric.vm_name in vm_names and vm_metric.is_demand):
            continue
        total_increase = _compute_total_increase(vm_metric, incident, memory_gb, knowledge)
        is_affected = knowledge.about(metric.name).subsystem in affected_subsystems
        if is_affected and _explains_increase(metric, total_increase, incident):
            noisy_vms.setdefault(vm_metric.vm_name, metric.name)
    return noisy_vms


def _compute_total_increase(vm_metric: VmMetric, incident: Incident, memory_gb: float, knowledge: Knowledge) -> float:
    """Return the increase of the host metric that sums `vm_metric`, or 0 if `incident` has no such metric."""
    increases = [0.0]
    for metric in incident.metrics:
        if not indicates_higher_demand(metric, knowledge):
            continue
        if vm_metric.is_summed_by(metric.name):
            increases.append(abs(metric.actual - metric.expected))
        elif vm_metric.is_summed_as_memory_percentage_by(metric.name):
            increases.append((metric.actual - metric.expected) / 100 * memory_gb * _KB_PER_GB)
    return max(increases)


def _explains_increase(demand: MetricAttribution, total_increase: float, incident: Incident) -> bool:
    if total_increase:
        return demand.actual - demand.expected >= _MIN_FRACTION_OF_INCREASE * total_increase
    return has_increased(demand) and (demand == incident.metrics[0] or demand.actual >= 2 * demand.expected)


def _find_noisy_vms_by_guest_incidents(
    vms: list[Vm], incident: Incident, other_incidents: Iterable[Incident], knowledge: Knowledge
) -> dict[str, str]:
    """Return the VMs that have an open demand incident with the same fault, each with its leading metric's name."""
    vm_names = {vm.monitored_name: vm.name for vm in vms}
    return {
        vm_names[other.host]: other.metrics[0].name
        for other in other_incidents
        if other.host in vm_names and other.end is None and other.anomalous is not False and other.metrics
        if other.fault == incident.fault and indicates_higher_demand(other.metrics[0], knowledge)
    }
