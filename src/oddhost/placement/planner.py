"""The dissertation's resource manager: plans that evacuate or relieve a host with the fewest migrations."""

from collections.abc import Collection, Iterable

import numpy as np

from oddhost.core.arrays import Float64Array
from oddhost.core.errors import OddhostError
from oddhost.core.incident import Incident
from oddhost.knowledge import Knowledge
from oddhost.placement.assignment import DEFAULT_TIME_LIMIT_SECONDS, assign_vms
from oddhost.placement.capacity_model import EPSILON, CapacityModel
from oddhost.placement.diagnosis import BUILT_IN_KNOWLEDGE, diagnose_incident
from oddhost.placement.health import UNREACHABLE, HealthByHost
from oddhost.placement.inventory import Inventory, Vm
from oddhost.placement.plan import MigrationPlan, PlanKind, PlannedMove

DEFAULT_RELIEF_FRACTION = 0.25


def plan_evacuation(
    inventory: Inventory,
    host: str,
    health_by_host: HealthByHost | None = None,
    *,
    excluded_hosts: Collection[str] = (),
    time_limit_seconds: float = DEFAULT_TIME_LIMIT_SECONDS,
    reason: str | None = None,
) -> MigrationPlan:
    """Plan to move as many VMs as possible off a host, with the fewest moves.

    Parameters
    ----------
    inventory : Inventory
        The cluster.
    host : str
        The name of the host to evacuate.
    health_by_host : mapping of str to HostHealth, default=None
        Health by host name. A host that is absent is healthy.
    excluded_hosts : collection of str, default=()
        Additional hosts that must receive no VMs.
    time_limit_seconds : float, default=0.4
        The time limit of the MILP solver.
    reason : str, default=None
        The plan's reason. If None, it describes the request.

    Returns
    -------
    MigrationPlan
    """
    model = CapacityModel(inventory, health_by_host or {}, {inventory.get_host(host).name, *excluded_hosts})
    return _build_plan(model, host, "evacuate", reason or f"Evacuate {host}", None, time_limit_seconds)


def plan_relief(
    inventory: Inventory,
    host: str,
    health_by_host: HealthByHost | None = None,
    fraction: float = DEFAULT_RELIEF_FRACTION,
    *,
    excluded_hosts: Collection[str] = (),
    time_limit_seconds: float = DEFAULT_TIME_LIMIT_SECONDS,
    reason: str | None = None,
) -> MigrationPlan:
    """Plan to move `fraction` of a host's allocated CPUs and memory off it, and at least all that exceeds its capacity.

    The other parameters are those of `plan_evacuation`.
    """
    if not 0 < fraction <= 1:
        raise OddhostError(f"the fraction of load to move off a host must be above 0 and at most 1, got {fraction:g}")
    model = CapacityModel(inventory, health_by_host or {}, {inventory.get_host(host).name, *excluded_hosts})
    host_index = inventory.host_indices[host]
    used, capacity = model.used[host_index], model.capacity[host_index]
    excess = np.maximum(fraction * used, used - capacity)
    reason = reason or f"Take {fraction:.0%} of its load off {host}"
    return _build_plan(model, host, "relieve", reason, excess, time_limit_seconds)


def plan_incident_response(
    inventory: Inventory,
    host: str,
    incident: Incident,
    health_by_host: HealthByHost,
    other_incidents: Iterable[Incident] = (),
    *,
    excluded_hosts: Collection[str] = (),
    time_limit_seconds: float = DEFAULT_TIME_LIMIT_SECONDS,
    knowledge: Knowledge = BUILT_IN_KNOWLEDGE,
) -> MigrationPlan:
    """Diagnose an open `incident` on `host`, and return the plan that the diagnosis requires.

    The parameters are those of `diagnose_incident` and `plan_evacuation`.
    """
    inventory.check_reachable(host)
    diagnosis = diagnose_incident(inventory, host, incident, other_incidents, knowledge)
    if diagnosis.kind == "noisy":
        return MigrationPlan(host, "noisy", diagnosis.reason, (), {}, inventory.compute_fingerprint())
    create_plan = plan_relief if diagnosis.kind == "relieve" else plan_evacuation
    return create_plan(
        inventory,
        host,
        health_by_host,
        excluded_hosts=excluded_hosts,
        time_limit_seconds=time_limit_seconds,
        reason=diagnosis.reason,
    )


def find_move_violation(move: PlannedMove, inventory: Inventory, health_by_host: HealthByHost) -> str | None:
    """Return the reason why a planned `move` is no longer valid, or None if it can be executed now."""
    vm = next((vm for vm in inventory.vms if vm.name == move.vm), None)
    if move.source in inventory.unreachable:
        return f"{move.source} {UNREACHABLE.reason}"
    if vm is None or vm.host != move.source:
        return f"{move.vm} is no longer on {move.source}"
    if inventory.is_pinned(vm):
        return f"{move.vm} {_describe_pin(vm)}"
    if move.destination not in inventory.host_indices:
        return f"{move.destination} is no longer in the inventory"
    violations = CapacityModel(inventory, health_by_host).get_violations(vm)
    host_index = inventory.host_indices[move.destination]
    return next((f"{move.destination} {reason}" for reason, mask in violations.items() if mask[host_index]), None)


def _build_plan(
    model: CapacityModel, host: str, kind: PlanKind, reason: str, excess: Float64Array | None, time_limit_seconds: float
) -> MigrationPlan:
    inventory = model.inventory
    inventory.check_reachable(host)
    vms, host_index = inventory.get_vms_on_host(host), inventory.host_indices[host]
    movable_vms = [vm for vm in vms if not inventory.is_pinned(vm)]
    target_usage = np.zeros(2) if excess is None else model.used[host_index] - excess
    assignment, is_optimal = assign_vms(model, movable_vms, time_limit_seconds, excess, allow_displacement=True)
    moves = []
    for vm, destination in assignment.items():
        move_reason = "frees capacity" if vm.host != host else _describe_destination(model, vm, destination)
        moves.append(PlannedMove(vm.name, vm.host, inventory.hosts[destination].name, move_reason))
        model.move_vm(vm, destination)
    is_relieved = excess is not None and (model.used[host_index] <= target_usage + EPSILON).all()
    unplaced = {
        vm.name: f"it {_describe_pin(vm)}" if inventory.is_pinned(vm) else model.explain_unplaced(vm)
        for vm in vms
        if vm not in assignment and not is_relieved
    }
    return MigrationPlan(host, kind, reason, tuple(moves), unplaced, inventory.compute_fingerprint(), is_optimal)


def _describe_pin(vm: Vm) -> str:
    return vm.pin_reason or "is pinned"


def _describe_destination(model: CapacityModel, vm: Vm, host_index: int) -> str:
    return f"{model.compute_loads(vm)[host_index]:.0%} allocated with it; {model.host_health[host_index].reason}"
