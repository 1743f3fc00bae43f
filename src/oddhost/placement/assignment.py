"""Assignment of VMs to hosts within a time limit. A greedy pass runs first, so that there is always a result."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from oddhost.core.arrays import Float64Array
from oddhost.placement.capacity_model import EPSILON, CapacityModel, get_vm_size
from oddhost.placement.greedy import (
    MAX_DISPLACEMENT_HOSTS,
    DisplacementIndex,
    assign_largest_first,
    assign_with_displacement,
)
from oddhost.placement.inventory import Vm
from oddhost.placement.milp import Assignment, AssignmentProblem, TimeBudget

DEFAULT_TIME_LIMIT_SECONDS = 0.4
_MAX_CANDIDATE_PAIRS = 4_000
_CANDIDATES_PER_DISPLACED_VM = 12


def assign_vms(
    model: CapacityModel,
    vms: Sequence[Vm],
    time_limit_seconds: float,
    excess: Float64Array | None = None,
    *,
    allow_displacement: bool = False,
) -> tuple[Assignment, bool]:
    """Find destination hosts for VMs.

    Parameters
    ----------
    model : CapacityModel
        The current allocation. It is not modified.
    vms : sequence of Vm
        The VMs to place.
    time_limit_seconds : float
        The total time limit of the MILP solver.
    excess : ndarray of shape (2,) or None, default=None
        The CPUs and memory to free with as few of `vms` as possible. If None, as many as possible are placed.
    allow_displacement : bool, default=False
        Whether VMs on other hosts may move to free capacity.

    Returns
    -------
    assignment : dict of Vm to int
        The destination host indices, in a valid execution order: displaced VMs come first.
    is_optimal : bool
        Whether the assignment is proven optimal.
    """
    vms = [vm for vm in vms if _fits_an_empty_host(model, vm)]
    greedy_assignment = assign_largest_first(model, vms, excess)
    # With as many candidates as VMs, each VM can have a host of its own, so more candidates could not place more.
    candidate_count = min(len(vms), max(_MAX_CANDIDATE_PAIRS // max(len(vms), 1), 2))
    candidates = {vm: set(model.find_best_hosts(vm, candidate_count)) for vm in vms}
    for vm, host_index in greedy_assignment.items():
        candidates[vm].add(host_index)
    problem = AssignmentProblem(model, {vm: sorted(indices) for vm, indices in candidates.items()}, {}, excess)
    budget = TimeBudget(time_limit_seconds)
    budget_fraction = 0.5 if allow_displacement and problem.compute_shortfall(greedy_assignment) else 1
    best, is_optimal = _improve_assignment(problem, greedy_assignment, budget, budget_fraction)
    if not problem.compute_shortfall(best):
        return best, is_optimal or excess is None
    is_optimal &= candidate_count == len(vms)
    if not allow_displacement:
        return best, is_optimal
    index = DisplacementIndex(model)
    unplaced_first = sorted(vms, key=best.__contains__)
    extended = _add_displaceable_vms(problem, unplaced_first, index)
    if extended.displaceable_vms:
        best, _ = _improve_assignment(extended, assign_with_displacement(model, vms, excess, best, index), budget, 1)
        # Only the most promising hosts were tried, but one displacement is a lower bound.
        is_complete = excess is None and not extended.compute_shortfall(best)
        is_optimal = is_optimal and is_complete and len(best) == len(vms) + 1
    return dict(sorted(best.items(), key=lambda pair: pair[0] in problem.primary_vms)), is_optimal


def _fits_an_empty_host(model: CapacityModel, vm: Vm) -> bool:
    is_large_enough = (get_vm_size(vm) <= model.capacity + EPSILON).all(1)
    return bool((model.get_feasible_hosts(vm, ignore_other_vms=True) & is_large_enough).any())


def _improve_assignment(
    problem: AssignmentProblem, incumbent: Assignment, budget: TimeBudget, budget_fraction: float
) -> tuple[Assignment, bool]:
    """Return the better of `incumbent` and the solver's assignment, and whether it is proven optimal.

    `incumbent` wins a tie, because the greedy pass updated each host's load after every move.
    """
    if problem.is_trivially_optimal(incumbent):
        return incumbent, True
    solution, is_optimal = problem.solve(budget, budget_fraction)
    if solution is None or not _is_within_capacity(problem.capacity_model, solution):
        return incumbent, False
    # After a timeout, the solution may displace VMs from hosts that receive no primary VM.
    destinations = {host_index for vm, host_index in solution.items() if vm in problem.primary_vms}
    host_indices = problem.capacity_model.inventory.host_indices
    solution = {
        vm: host_index
        for vm, host_index in solution.items()
        if vm in problem.primary_vms or host_indices[vm.host] in destinations
    }
    best = min(incumbent, solution, key=lambda assignment: (problem.compute_shortfall(assignment), len(assignment)))
    return best, is_optimal


def _is_within_capacity(model: CapacityModel, assignment: Assignment) -> bool:
    """Check the capacity constraints again, because the solver's feasibility tolerance is as large as 1e-6."""
    used = model.used.copy()
    for vm, host_index in assignment.items():
        used[host_index] += get_vm_size(vm)
        if vm.host:
            used[model.inventory.host_indices[vm.host]] -= get_vm_size(vm)
    return bool((used <= np.maximum(model.capacity, model.used) + EPSILON).all())


def _add_displaceable_vms(
    problem: AssignmentProblem, vms_by_priority: list[Vm], index: DisplacementIndex
) -> AssignmentProblem:
    """Extend `problem` with the unpinned VMs of the hosts that have the smallest capacity deficits."""
    model = problem.capacity_model
    candidate_hosts = (
        host_index
        for vm in vms_by_priority[:MAX_DISPLACEMENT_HOSTS]
        for host_index in index.find_candidate_hosts(model, vm)
    )
    hosts = list(dict.fromkeys(candidate_hosts))[:MAX_DISPLACEMENT_HOSTS]
    movable_vms = [vm for host_index in hosts for vm in index.movable_vms[host_index]]
    displaceable_vms = {
        vm: candidates
        for vm in movable_vms[: _MAX_CANDIDATE_PAIRS // _CANDIDATES_PER_DISPLACED_VM]
        if (candidates := model.find_best_hosts(vm, _CANDIDATES_PER_DISPLACED_VM))
    }
    primary_vms = {}
    for vm, primary_candidates in problem.primary_vms.items():
        is_feasible = model.get_feasible_hosts(vm, ignore_other_vms=True)[hosts]
        primary_vms[vm] = sorted({*primary_candidates, *np.compress(is_feasible, hosts).tolist()})
    return replace(problem, primary_vms=primary_vms, displaceable_vms=displaceable_vms)
