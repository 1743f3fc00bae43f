"""The assignment of VMs to hosts as a mixed-integer linear program (MILP) for HiGHS."""

import time
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from oddhost.core.arrays import Float64Array
from oddhost.placement.capacity_model import EPSILON, MAX_HOST_COST, CapacityModel, get_vm_size
from oddhost.placement.inventory import Vm

Assignment = dict[Vm, int]
"""The inventory index of each VM's destination host."""


def compute_remaining_excess(excess: Float64Array, moved_vms: Iterable[Vm]) -> Float64Array:
    """Return the CPUs and memory of `excess` that remain after `moved_vms` have left the host."""
    return np.maximum(excess - sum(map(get_vm_size, moved_vms), np.zeros(2)), 0)


@dataclass
class TimeBudget:
    """The solver time that remains, shared by consecutive solves."""

    remaining_seconds: float


@dataclass(frozen=True)
class AssignmentProblem:
    """The VMs to assign, each with its candidate hosts.

    Attributes
    ----------
    capacity_model : CapacityModel
        The allocation before any move.
    primary_vms : mapping of Vm to sequence of int
        The VMs to place, with their candidate host indices.
    displaceable_vms : mapping of Vm to sequence of int
        VMs on other hosts that may move to free capacity. They move first, so they can use only what is free now.
    excess : ndarray of shape (2,) or None, default=None
        The CPUs and memory to free with as few primary VMs as possible. If None, all primary VMs must be placed.
    """

    capacity_model: CapacityModel
    primary_vms: Mapping[Vm, Sequence[int]]
    displaceable_vms: Mapping[Vm, Sequence[int]]
    excess: Float64Array | None = None

    def compute_shortfall(self, assignment: Assignment) -> float:
        """Return the number of unplaced primary VMs or, with `excess`, the sum of its remaining fractions."""
        if self.excess is None:
            return len(self.primary_vms.keys() - assignment.keys())
        remaining = compute_remaining_excess(self.excess, (vm for vm in assignment if vm in self.primary_vms))
        return round(float((remaining / np.maximum(self.excess, EPSILON)).sum()), 6)

    def is_trivially_optimal(self, assignment: Assignment) -> bool:
        """Return whether a counting bound proves `assignment` optimal, which avoids importing the solver."""
        if self.excess is None:
            placeable_vms = {vm for vm, candidates in self.primary_vms.items() if candidates}
            return assignment.keys() == (self.primary_vms.keys() if self.displaceable_vms else placeable_vms)
        if self.compute_shortfall(assignment):
            return False
        # With one move fewer, even the largest VMs would free too few CPUs or too little memory.
        descending_sizes = -np.sort(-np.array([get_vm_size(vm) for vm in self.primary_vms]).reshape(-1, 2), axis=0)
        max_freed = descending_sizes[: len(assignment) - 1].sum(axis=0)
        return not assignment or bool((max_freed < self.excess * (1 - 1e-6)).any())

    def solve(self, budget: TimeBudget, budget_fraction: float) -> tuple[Assignment | None, bool]:
        """Minimise the shortfall, then the number of moves, then the host costs, in `budget_fraction` of `budget`.

        Return the assignment, or None if none was found, and whether the first two objectives are proven optimal.
        """
        pairs = [
            (vm, host_index)
            for vms in (self.primary_vms, self.displaceable_vms)
            for vm, candidates in vms.items()
            for host_index in candidates
        ]
        if not pairs:
            return {}, True
        # These imports take half a second, and most plans do not need them.
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import csr_array

        program = _MilpFormulation(self, pairs)
        rows, columns, coefficients = np.array(program.entries).T
        matrix = csr_array((coefficients, (rows.astype(np.int32), columns.astype(np.int32))))
        is_binary = np.arange(len(program.costs)) < len(pairs)
        start_time = time.monotonic()
        result = milp(
            program.costs,
            integrality=is_binary,
            bounds=Bounds(0, np.where(is_binary, 1, np.inf)),
            constraints=LinearConstraint(matrix, ub=program.upper_bounds),
            options={
                "time_limit": max(budget_fraction * budget.remaining_seconds, 0.01),
                "mip_rel_gap": program.relative_gap,
            },
        )
        budget.remaining_seconds -= time.monotonic() - start_time
        if result.x is None:
            return None, False
        return dict(pair for pair, value in zip(pairs, result.x, strict=False) if value > 0.5), result.status == 0


class _MilpFormulation:
    """The costs and the sparse constraint matrix of an `AssignmentProblem`.

    There is a binary variable for each pair of VM and host, followed by a slack variable for each resource of the
    excess. Each constraint is a weighted sum with an upper bound.
    """

    def __init__(self, problem: AssignmentProblem, pairs: list[tuple[Vm, int]]) -> None:
        self._problem, self._model = problem, problem.capacity_model
        self.entries: list[tuple[int, int, float]] = []
        self.upper_bounds: list[float] = []
        self._row_indices: dict[Hashable, int] = {}
        host_costs = {vm: self._model.compute_costs(vm) for vm, _ in pairs}
        vm_count = len(host_costs)
        # A move costs 1, and the host costs of all moves sum to less than 0.5.
        host_cost_weight = 0.4 / (MAX_HOST_COST * vm_count)
        self.costs = [1 + host_cost_weight * host_costs[vm][host_index] for vm, host_index in pairs]
        self._free = self._model.free
        for column, (vm, host_index) in enumerate(pairs):
            self._add_pair_constraints(column, vm, host_index)
        shortfall_penalty = 2.0 * (vm_count + 1) * (1 if problem.excess is None else 1_000)
        self._add_shortfall_terms(pairs, shortfall_penalty)
        # Less than half a move, relative to the largest objective. This proves the number of moves optimal, and
        # saves the time to prove the choice of hosts.
        self.relative_gap = 0.45 / (shortfall_penalty * max(len(problem.primary_vms), 2) + 1.5 * vm_count)

    def _add_term(self, row_key: Hashable, upper_bound: float, column: int, coefficient: float) -> None:
        if row_key not in self._row_indices:
            self._row_indices[row_key] = len(self.upper_bounds)
            self.upper_bounds.append(upper_bound)
        self.entries.append((self._row_indices[row_key], column, coefficient))

    def _add_pair_constraints(self, column: int, vm: Vm, destination: int) -> None:
        inventory, count_members = self._model.inventory, self._model.count_group_members
        is_displaceable = vm in self._problem.displaceable_vms
        source = inventory.host_indices.get(vm.host, -1)
        self._add_term(("one destination", vm.name), 1, column, 1)
        if (group := inventory.get_anti_affinity_group(vm)) is not None:
            self._add_term(("anti-affinity", group, destination), not count_members(group, destination), column, 1)
            if is_displaceable:  # The source can receive a member once all of its current members have left.
                self._add_term(("anti-affinity", group, source), 0, column, -1 / count_members(group, source))
        for resource, size in enumerate(get_vm_size(vm).tolist()):
            free_on_destination = self._free[destination, resource]
            self._add_term(("final capacity", destination, resource), free_on_destination, column, size)
            if is_displaceable:
                self._add_term(("initial capacity", destination, resource), free_on_destination, column, size)
                self._add_term(("final capacity", source, resource), self._free[source, resource], column, -size)

    def _add_shortfall_terms(self, pairs: list[tuple[Vm, int]], penalty: float) -> None:
        primary_columns = [(column, vm) for column, (vm, _) in enumerate(pairs) if vm in self._problem.primary_vms]
        excess = self._problem.excess
        if excess is None:
            for column, _ in primary_columns:
                self.costs[column] -= penalty
            return
        for resource in np.flatnonzero(excess > 0).tolist():
            self._add_term(("relief", resource), -1, len(self.costs), -1)
            self.costs.append(penalty)
            for column, vm in primary_columns:
                self._add_term(("relief", resource), -1, column, -get_vm_size(vm)[resource] / excess[resource])
