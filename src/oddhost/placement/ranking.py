"""The dissertation's coordinator: the choice of hosts for a new VM or a group of new VMs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oddhost.core.errors import OddhostError
from oddhost.placement.assignment import DEFAULT_TIME_LIMIT_SECONDS, assign_vms
from oddhost.placement.capacity_model import CPU, MEMORY, CapacityModel
from oddhost.placement.health import HealthByHost
from oddhost.placement.inventory import Inventory, Vm

MAX_NEW_VMS = 1_000


@dataclass(frozen=True)
class HostCandidate:
    """One host in the ranking for a new VM. The field names are also its JSON keys.

    Attributes
    ----------
    host : str
        The host's name.
    fits : bool
        Whether the host satisfies all constraints of the VM.
    load : float
        The fraction of its CPUs or memory, whichever is scarcer, that would be allocated with the VM.
    health : float
        Its health score, from 0 to 1.
    reasons : tuple of str
        The constraints that it violates, its free capacity, and the explanation of its health.
    """

    host: str
    fits: bool
    load: float
    health: float
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class PlacementResult:
    """The hosts that were chosen for new VMs.

    Attributes
    ----------
    ranking : tuple of HostCandidate
        All hosts, ranked for the first VM. Those that fit come first, lowest cost first.
    hosts : dict of str to str
        The host of each VM. Placement is atomic, so this is empty if any VM is in `unplaced`.
    unplaced : dict of str to str
        The VMs that no host can receive, each with the reason.
    """

    ranking: tuple[HostCandidate, ...]
    hosts: dict[str, str]
    unplaced: dict[str, str]

    def to_json(self) -> dict[str, Any]:
        """Return the result as a JSON object."""
        return {
            "placed": [{"vm": vm, "host": host} for vm, host in self.hosts.items()],
            "unplaced": list(self.unplaced),
            "why_unplaced": self.unplaced,
            "ranking": [vars(candidate) for candidate in self.ranking],
        }


def create_sized_vms(count: int, cpus: float, memory_gb: float, group: str | None = None) -> list[Vm]:
    """Return `count` unplaced VMs of equal size, with generated names."""
    names = ["new VM"] if count == 1 else [f"new VM {number}" for number in range(1, count + 1)]
    return [Vm(name, "", cpus, memory_gb, group) for name in names]


def choose_hosts(
    inventory: Inventory, vms: Sequence[Vm], health_by_host: HealthByHost | None = None
) -> PlacementResult:
    """Choose a host for each of the new `vms`, whose `host` is empty. Either all of them are placed, or none."""
    _validate_new_vms(inventory, vms)
    model = CapacityModel(inventory, health_by_host or {})
    ranking = _rank_hosts(model, vms[0])
    assignment, _ = assign_vms(model, vms, DEFAULT_TIME_LIMIT_SECONDS)
    for vm, host_index in assignment.items():
        model.move_vm(vm, host_index)
    if unplaced := {vm.name: model.explain_unplaced(vm) for vm in vms if vm not in assignment}:
        return PlacementResult(ranking, {}, unplaced)
    return PlacementResult(ranking, {vm.name: inventory.hosts[assignment[vm]].name for vm in vms}, {})


def _validate_new_vms(inventory: Inventory, vms: Sequence[Vm]) -> None:
    if not 1 <= len(vms) <= MAX_NEW_VMS:
        raise OddhostError(f"the number of VMs to place must be from 1 to {MAX_NEW_VMS:,}, got {len(vms):,}")
    used_names = {vm.name for vm in inventory.vms}
    for vm in vms:
        if vm.name in used_names:
            raise OddhostError(f"a VM named {vm.name!r} already exists")
        if not (0 < vm.cpus < np.inf and 0 < vm.memory_gb < np.inf):
            raise OddhostError(
                f"VM {vm.name!r}: cpus and memory_gb must be finite and above 0, got {vm.cpus:g} and {vm.memory_gb:g}"
            )
        inventory.check_host_names(f"VM {vm.name!r}", vm.hosts or ())
        used_names.add(vm.name)


def _rank_hosts(model: CapacityModel, vm: Vm) -> tuple[HostCandidate, ...]:
    violations, is_feasible = model.get_violations(vm), model.get_feasible_hosts(vm)
    loads, free = model.compute_loads(vm), model.free

    def build_candidate(index: int) -> HostCandidate:
        health = model.host_health[index]
        reasons = [reason for reason, mask in violations.items() if mask[index]]
        reasons.append(f"{free[index, CPU]:g} CPUs and {free[index, MEMORY]:.4g} GB free")
        if not health.is_unhealthy:  # Otherwise the reason is among the violations.
            reasons.append(health.reason)
        return HostCandidate(
            host=model.inventory.hosts[index].name,
            fits=bool(is_feasible[index]),
            load=round(float(loads[index]), 4),
            health=round(health.score, 4),
            reasons=tuple(reasons),
        )

    return tuple(map(build_candidate, np.lexsort((model.compute_costs(vm), ~is_feasible)).tolist()))
