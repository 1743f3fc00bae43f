"""Whether the load of migrated VMs accounts for an incident."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from oddhost.core.incident import Incident, MetricAttribution
from oddhost.knowledge import Knowledge
from oddhost.knowledge.units import BYTES_PER_UNIT
from oddhost.knowledge.workload import (
    VmMetric,
    is_contention_metric,
    is_error_metric,
    is_network_traffic_metric,
    parse_vm_metric,
)
from oddhost.placement.diagnosis import BUILT_IN_KNOWLEDGE, has_increased, indicates_higher_demand

MigrationRole = Literal["source", "destination", "vm"]

_OVERHEAD_FACTOR = 1.25
"""Allows for the work that the hypervisor does for a VM."""
_MAX_REMAINING_FRACTION = 0.25
"""A change was transient if at most this fraction of it remains after the migration."""
_MAX_INCIDENTAL_FRACTION = 0.25
"""An incident also lists metrics that merely fluctuate. These do not lead it, and change by at most this fraction."""
_BYTES_PER_GB = 2**30
_RUN_QUEUE = re.compile(r"ldavg|load_?(avg|average|\d)|runq|procs_running")
_SWAP = re.compile("swa?p", re.I)


class Resources(NamedTuple):
    """The size of a host, or the total size of VMs."""

    cpus: float
    memory_gb: float


@dataclass(frozen=True)
class MigrationFootprint:
    """What is known about the migrations in which one monitored host had one role.

    Attributes
    ----------
    role : {"source", "destination", "vm"}
        The host's role.
    vm_names : collection of str
        The migrated VMs.
    vm_size, host_size : Resources
        The total size of the VMs, and the size of the host. Zero means unknown.
    vm_usage : mapping of str to float, default={}
        The peak of each demand column of `vm[NAME]` on the host, summed over the VMs, where the agent measures it.
    has_started_during_move : bool, default=False
        Whether the incident started while a migration was running, so that copying the VM may have caused it.
    settled_values : mapping of str to float, or None, default=None
        The values of the incident's metrics after the migrations, or None if the host has not reported them yet.
    """

    role: MigrationRole
    vm_names: Collection[str]
    vm_size: Resources
    host_size: Resources
    vm_usage: Mapping[str, float] = field(default_factory=dict)
    has_started_during_move: bool = False
    settled_values: Mapping[str, float] | None = None


def is_explained_by_migration(
    footprint: MigrationFootprint, incident: Incident, knowledge: Knowledge = BUILT_IN_KNOWLEDGE
) -> bool:
    """Return whether `footprint` accounts for every metric of `incident`.

    Without `footprint.settled_values`, a change that copying the VM can cause is assumed to be transient.
    """
    return bool(incident.metrics) and all(
        _is_metric_explained(footprint, metric, knowledge, is_leading=index == 0)
        for index, metric in enumerate(incident.metrics)
    )


def _is_metric_explained(
    footprint: MigrationFootprint, metric: MetricAttribution, knowledge: Knowledge, *, is_leading: bool
) -> bool:
    if metric.gradual or (is_error_metric(metric.name) and has_increased(metric)):
        return False
    if _is_transient_effect(footprint, metric, knowledge):
        return True
    metadata, change = knowledge.about(metric.name), abs(metric.actual - metric.expected)
    is_incidental = not is_leading and change <= max(_MAX_INCIDENTAL_FRACTION * metric.expected, metadata.least_change)
    if is_contention_metric(metric.name):
        return is_incidental or not has_increased(metric)
    if footprint.role == "vm":  # A migration does not change the guest's own load.
        return is_incidental
    if vm_metric := parse_vm_metric(metric.name):
        # The demand of one VM varies more than the host's total, which is limited below.
        is_usual_demand = not is_leading and vm_metric.is_demand and change < metric.expected
        return is_incidental or is_usual_demand or vm_metric.vm_name in footprint.vm_names
    if indicates_higher_demand(metric, knowledge) != (footprint.role == "destination"):
        return is_incidental
    if (max_change := _compute_max_change(footprint, metric.name, knowledge)) is not None:
        return change <= _OVERHEAD_FACTOR * max_change + metadata.least_change
    # Context switches, the page cache or unmeasured I/O may accompany the VMs' load, but are no evidence of it.
    is_harmless = metadata.bad == "both" or footprint.role == "source" or "cache" in metric.name.lower()
    return is_incidental or (is_harmless and not is_leading)


def _is_transient_effect(footprint: MigrationFootprint, metric: MetricAttribution, knowledge: Knowledge) -> bool:
    """Return whether copying the VM explains `metric`. It loads the hosts' network and CPUs, and slows the guest."""
    is_copy_load = is_network_traffic_metric(metric.name) or knowledge.about(metric.name).subsystem == "cpu"
    if not (footprint.has_started_during_move and (footprint.role == "vm" or is_copy_load)):
        return False
    if footprint.settled_values is None:
        return True
    settled_value = footprint.settled_values.get(metric.name)
    max_remainder = _MAX_REMAINING_FRACTION * abs(metric.actual - metric.expected)
    return settled_value is not None and abs(settled_value - metric.expected) <= max_remainder


def _compute_max_change(footprint: MigrationFootprint, name: str, knowledge: Knowledge) -> float | None:
    """Return the amount that the VMs can add to the host metric `name`, or None if that is unknown."""
    measured = [usage for column, usage in footprint.vm_usage.items() if VmMetric("", column).is_summed_by(name)]
    if measured:
        return max(measured)
    metadata, vm_size, host_size = knowledge.about(name), footprint.vm_size, footprint.host_size
    if metadata.subsystem == "cpu":
        if metadata.unit == "%":
            return footprint.vm_usage.get("%cpu", _compute_percentage(vm_size.cpus, host_size.cpus))
        return vm_size.cpus if _RUN_QUEUE.search(name) else None
    if metadata.subsystem == "memory" and not _SWAP.search(name):
        if metadata.unit == "%":
            return _compute_percentage(vm_size.memory_gb, host_size.memory_gb)
        if metadata.unit in BYTES_PER_UNIT:
            return vm_size.memory_gb * _BYTES_PER_GB / BYTES_PER_UNIT[metadata.unit]
    return None


def _compute_percentage(part: float, total: float) -> float:
    return 100 * part / total if total else 0.0
