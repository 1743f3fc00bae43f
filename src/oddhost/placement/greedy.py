"""Greedy heuristics that assign one VM at a time. The MILP solver's result replaces theirs only if it is better."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np

from oddhost.core.arrays import Float64Array
from oddhost.placement.capacity_model import EPSILON, CapacityModel, get_vm_size
from oddhost.placement.inventory import Vm
from oddhost.placement.milp import Assignment, compute_remaining_excess

MAX_DISPLACEMENT_HOSTS = 24
"""The number of hosts whose VMs are considered for displacement."""
_MAX_DISPLACEMENT_ATTEMPTS = 1_000  # counted in VMs


class DisplacementIndex:
    """Finds the hosts that could receive a VM if their own unpinned VMs moved away.

    Attributes
    ----------
    movable_vms : dict of int to list of Vm
        The unpinned VMs, by host index.
    """

    def __init__(self, model: CapacityModel) -> None:
        self.movable_vms: dict[int, list[Vm]] = defaultdict(list)
        self._pinned_usage = model.used.copy()
        for vm in model.inventory.vms:
            if not model.inventory.is_pinned(vm):
                host_index = model.inventory.host_indices[vm.host]
                self.movable_vms[host_index].append(vm)
                self._pinned_usage[host_index] -= (vm.cpus, vm.memory_gb)
        is_over_capacity = (model.used > model.capacity + EPSILON).any(axis=1)
        self._pinned_usage[is_over_capacity] = np.inf

    def find_candidate_hosts(self, model: CapacityModel, vm: Vm) -> list[int]:
        """Return the indices of the hosts that could receive `vm`, smallest capacity deficit first."""
        has_capacity = (self._pinned_usage + get_vm_size(vm) <= model.capacity + EPSILON).all(axis=1)
        candidates = np.flatnonzero(model.get_feasible_hosts(vm, ignore_other_vms=True) & has_capacity)
        deficits = np.maximum(get_vm_size(vm) - model.free[candidates], 0)
        relative_deficits = (deficits / np.maximum(model.capacity[candidates], EPSILON)).sum(1)
        return list(candidates[np.argsort(relative_deficits, kind="stable")[:MAX_DISPLACEMENT_HOSTS]].tolist())


def assign_largest_first(model: CapacityModel, vms: Sequence[Vm], excess: Float64Array | None) -> Assignment:
    """Assign each of `vms`, largest first, to its lowest-cost host. With `excess`, stop once that much is freed."""
    model, assignment = model.copy(), Assignment()
    for vm in sorted(vms, key=lambda vm: (-vm.memory_gb, -vm.cpus)):
        if _needs_to_move(vm, assignment, vms, excess):
            for host_index in model.find_best_hosts(vm, 1):
                model.move_vm(vm, host_index)
                assignment[vm] = host_index
    return assignment


def assign_with_displacement(
    model: CapacityModel, vms: Sequence[Vm], excess: Float64Array | None, initial: Assignment, index: DisplacementIndex
) -> Assignment:
    """Extend the assignment `initial` with those of `vms` for which a host can free capacity by moving its own VMs."""
    model, assignment, attempt_count = model.copy(), dict(initial), 0
    for vm, host_index in initial.items():
        model.move_vm(vm, host_index)
    for vm in sorted(set(vms) - initial.keys(), key=lambda vm: (vm.memory_gb, vm.cpus, vm.name)):
        if attempt_count >= _MAX_DISPLACEMENT_ATTEMPTS or not _needs_to_move(vm, assignment, vms, excess):
            continue
        options, free = [], model.free
        fits_any_host = cache(lambda *size: (size <= free + EPSILON).all(axis=1).any())  # noqa: B023
        for host_index in index.find_candidate_hosts(model, vm):
            displaceable = [
                other
                for other in index.movable_vms[host_index]
                if fits_any_host(other.cpus, other.memory_gb) and other not in assignment
            ]
            max_free = free[host_index] + sum(map(get_vm_size, displaceable))
            if (get_vm_size(vm) > max_free + EPSILON).any() or attempt_count > _MAX_DISPLACEMENT_ATTEMPTS:
                continue
            attempt_count += len(displaceable)
            if option := _displace_vms(model.copy(), vm, host_index, displaceable):
                options.append(option)
                if len(option) <= 2:
                    break
        for moved_vm, host_index in min(options, key=len, default={}).items():
            model.move_vm(moved_vm, host_index)
            assignment[moved_vm] = host_index
    return assignment


def _displace_vms(model: CapacityModel, vm: Vm, host_index: int, displaceable: list[Vm]) -> Assignment | None:
    """Move `displaceable` VMs away until `vm` fits on the host. Return all the moves, or None if it never fits."""
    moves, group = Assignment(), model.inventory.get_anti_affinity_group(vm)

    def can_receive_vm() -> bool:
        has_capacity = (model.used[host_index] + get_vm_size(vm) <= model.capacity[host_index] + EPSILON).all()
        return bool(has_capacity) and (group is None or not model.count_group_members(group, host_index))

    for other in sorted(displaceable, key=lambda other: (group is None or other.group != group, -other.memory_gb)):
        if can_receive_vm():
            break
        for destination in model.find_best_hosts(other, 1):
            model.move_vm(other, destination)
            moves[other] = destination
    return moves | {vm: host_index} if can_receive_vm() else None


def _needs_to_move(vm: Vm, assignment: Assignment, vms: Sequence[Vm], excess: Float64Array | None) -> bool:
    if excess is None:
        return True
    remaining = compute_remaining_excess(excess, (other for other in vms if other in assignment))
    return bool((get_vm_size(vm) * (remaining > EPSILON)).any())
