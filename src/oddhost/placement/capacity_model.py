"""The free capacity of each host, and the constraints that decide which hosts can receive a VM."""

import copy
from collections.abc import Collection

import numpy as np

from oddhost.core.arrays import BoolArray, Float64Array
from oddhost.placement.health import UNREACHABLE, HealthByHost, HostHealth
from oddhost.placement.inventory import Inventory, Vm

CPU, MEMORY = 0, 1
"""The indices of the resources in a size, and in the last axis of a capacity array."""
EPSILON = 1e-9
"""The tolerance for rounding errors in sums of sizes."""
_HEALTH_WEIGHT = 2.0  # A confirmed fault yesterday then costs about as much as a load of two thirds.
MAX_HOST_COST = 1 + _HEALTH_WEIGHT


def get_vm_size(vm: Vm) -> Float64Array:
    """Return the CPUs and the memory of `vm` as an array."""
    return np.array([vm.cpus, vm.memory_gb], float)


class CapacityModel:
    """The mutable allocation state of a cluster during planning. Hosts are identified by their inventory index.

    Parameters
    ----------
    inventory : Inventory
        The cluster.
    health_by_host : mapping of str to HostHealth
        Health by host name. A host that is absent is healthy.
    excluded_hosts : collection of str, default=()
        The names of hosts that must receive no VMs.

    Attributes
    ----------
    host_health : list of HostHealth
        The health of each host.
    capacity : ndarray of shape (n_hosts, 2)
        The CPUs and memory of each host, including overcommit.
    used : ndarray of shape (n_hosts, 2)
        The allocated CPUs and memory of each host.
    """

    def __init__(
        self, inventory: Inventory, health_by_host: HealthByHost, excluded_hosts: Collection[str] = ()
    ) -> None:
        self.inventory = inventory
        self.host_health = [
            UNREACHABLE if host.connection_error else health_by_host.get(host.name, HostHealth())
            for host in inventory.hosts
        ]
        host_sizes = np.array([(host.cpus, host.memory_gb) for host in inventory.hosts], float).reshape(-1, 2)
        self.capacity = host_sizes * (inventory.cpu_overcommit, inventory.memory_overcommit)
        self.used = np.zeros_like(self.capacity)
        self._unhealthy_masks = {
            reason: np.array([health.is_unhealthy and health.exclusion_reason == reason for health in self.host_health])
            for reason in sorted({health.exclusion_reason for health in self.host_health if health.is_unhealthy})
        }
        self._health_penalties = np.array([1 - health.score for health in self.host_health])
        self._excluded_mask = self._build_host_mask(excluded_hosts)
        self._group_member_counts: dict[str, dict[int, int]] = {}
        host_indices = [inventory.host_indices[vm.host] for vm in inventory.vms]
        np.add.at(self.used, host_indices, np.array([(vm.cpus, vm.memory_gb) for vm in inventory.vms]).reshape(-1, 2))
        for vm, host_index in zip(inventory.vms, host_indices, strict=True):
            if vm.group is not None:
                counts = self._group_member_counts.setdefault(vm.group, {})
                counts[host_index] = counts.get(host_index, 0) + 1

    @property
    def free(self) -> Float64Array:
        """The unallocated CPUs and memory of each host."""
        return np.asarray(np.maximum(self.capacity - self.used, 0))

    def copy(self) -> "CapacityModel":
        """Return a copy in which VMs can be moved without changing this model."""
        clone = copy.copy(self)
        clone.used, clone._group_member_counts = self.used.copy(), dict(self._group_member_counts)
        return clone

    def move_vm(self, vm: Vm, host_index: int) -> None:
        """Move the allocation of `vm` from its inventory host, if it has one, to `host_index`."""
        if vm.host:
            self._update_allocation(vm, self.inventory.host_indices[vm.host], -1)
        self._update_allocation(vm, host_index, 1)

    def count_group_members(self, group: str, host_index: int) -> int:
        """Return the number of VMs of `group` on a host."""
        return self._group_member_counts.get(group, {}).get(host_index, 0)

    def get_violations(self, vm: Vm) -> dict[str, BoolArray]:
        """Return a mask of the hosts that cannot receive `vm` now for each reason, most important reason first."""
        is_short, has_group_member = get_vm_size(vm) > self.free + EPSILON, np.zeros(len(self.used), bool)
        if (group := self.inventory.get_anti_affinity_group(vm)) is not None:
            counts = self._group_member_counts.get(group, {})
            has_group_member[[host_index for host_index, member_count in counts.items() if member_count]] = True
        return self._get_static_violations(vm) | {
            f"has another VM of the group {group}": has_group_member,
            "has too little memory free": is_short[:, MEMORY],
            "has too few CPUs free": is_short[:, CPU],
        }

    def get_feasible_hosts(self, vm: Vm, *, ignore_other_vms: bool = False) -> BoolArray:
        """Return a mask of the hosts that can receive `vm`.

        With `ignore_other_vms`, free capacity and anti-affinity are not checked, because other VMs could move away.
        """
        violations = self._get_static_violations(vm) if ignore_other_vms else self.get_violations(vm)
        return np.asarray(~np.any([*violations.values(), self._build_source_mask(vm)], axis=0))

    def compute_loads(self, vm: Vm) -> Float64Array:
        """Return the allocated fraction of each host's scarcer resource if `vm` were added to it."""
        return np.asarray(((self.used + get_vm_size(vm)) / np.maximum(self.capacity, EPSILON)).max(axis=1))

    def compute_costs(self, vm: Vm) -> Float64Array:
        """Return the cost of placing `vm` on each host, from 0 to `MAX_HOST_COST`. Lower is better."""
        return np.asarray(np.minimum(self.compute_loads(vm), 1) + _HEALTH_WEIGHT * self._health_penalties)

    def find_best_hosts(self, vm: Vm, limit: int) -> list[int]:
        """Return the indices of at most `limit` feasible hosts for `vm`, lowest cost first."""
        feasible = np.flatnonzero(self.get_feasible_hosts(vm))
        return list(feasible[np.argsort(self.compute_costs(vm)[feasible], kind="stable")[:limit]].tolist())

    def explain_unplaced(self, vm: Vm) -> str:
        """Describe why no host can receive `vm`. Each other host is counted under its first violation."""
        uncounted, clauses = ~self._build_source_mask(vm), []
        for reason, mask in self.get_violations(vm).items():
            if host_count := int((mask & uncounted).sum()):
                clauses.append(f"{host_count:,} {reason if host_count == 1 else _pluralize_verb(reason)}")
            uncounted &= ~mask
        if not clauses:
            return "there is no other host"
        return f"of the {'other hosts' if vm.host else 'hosts'}, {'; '.join(clauses)}"

    def _update_allocation(self, vm: Vm, host_index: int, sign: int) -> None:
        self.used[host_index, CPU] += sign * vm.cpus
        self.used[host_index, MEMORY] += sign * vm.memory_gb
        if vm.group is not None:
            # Copy on write, because copies of the model share the inner dictionaries.
            counts = self._group_member_counts.get(vm.group, {})
            self._group_member_counts[vm.group] = counts | {host_index: counts.get(host_index, 0) + sign}

    def _get_static_violations(self, vm: Vm) -> dict[str, BoolArray]:
        """Return the violations that do not depend on where other VMs run."""
        group, is_allowed = self.inventory.get_group(vm), np.ones(len(self.used), bool)
        for names in (vm.hosts, group.hosts if group else None):
            if names is not None:
                is_allowed &= self._build_host_mask(names)
        return {
            "is to be avoided": self._excluded_mask,
            **self._unhealthy_masks,
            "is not among the VM's hosts": ~is_allowed,
        }

    def _build_source_mask(self, vm: Vm) -> BoolArray:
        return self._build_host_mask([vm.host] if vm.host else [])

    def _build_host_mask(self, names: Collection[str]) -> BoolArray:
        mask = np.zeros(len(self.inventory.hosts), bool)
        mask[[self.inventory.host_indices[name] for name in names]] = True
        return mask


def _pluralize_verb(reason: str) -> str:
    verb, _, remainder = reason.partition(" ")
    return f"{'are' if verb == 'is' else 'have'} {remainder}"
