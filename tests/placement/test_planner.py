"""The planner, compared with an exhaustive search on small clusters; host ranking; and host health."""

import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import product

import pytest

from benchmarks.simulated_cluster import apply_move
from oddhost.core.errors import OddhostError
from oddhost.core.incident import Incident, Verdict
from oddhost.placement.health import HostHealth, compute_host_health
from oddhost.placement.inventory import Inventory, InventoryHost, Vm, VmGroup
from oddhost.placement.plan import MigrationPlan, PlannedMove
from oddhost.placement.planner import find_move_violation, plan_evacuation, plan_relief
from oddhost.placement.ranking import choose_hosts

NOW = datetime(2026, 6, 1, tzinfo=UTC)
UNHEALTHY = HostHealth(0, True, "has an open incident (disk)")


def generate_nearly_full_cluster(seed):
    rng = random.Random(seed)
    vms = [
        Vm(
            f"v{number}",
            "h0" if number < 3 else f"h{rng.randint(1, 3)}",
            rng.randint(1, 4),
            rng.choice([0.5, 2, 4, 6]),
            group=rng.choice([None, None, None, "a", "b"]),
            pinned=rng.random() < 0.1,
            hosts=("h1", "h2") if rng.random() < 0.1 else None,
        )
        for number in range(7)
    ]
    hosts = [
        InventoryHost(
            name,
            sum(vm.cpus for vm in vms if vm.host == name) + rng.randint(1, 5),
            sum(vm.memory_gb for vm in vms if vm.host == name) + rng.randint(1, 7),
        )
        for name in ("h0", "h1", "h2", "h3")
    ]
    return Inventory(tuple(hosts), tuple(vms))


def is_valid_sequence(inventory, moves):
    """Return whether every (VM, destination) of `moves`, executed in order, satisfies all constraints."""
    locations = {vm: vm.host for vm in inventory.vms}
    for vm, destination in moves:
        colocated, host = (
            [other for other in locations if locations[other] == destination],
            inventory.get_host(destination),
        )
        if vm.pinned or destination == "h0" or destination not in (vm.hosts or [destination]):
            return False
        if vm.group and any(other.group == vm.group for other in colocated):
            return False
        if sum(item.cpus for item in (*colocated, vm)) > host.cpus:
            return False
        if sum(item.memory_gb for item in (*colocated, vm)) > host.memory_gb:
            return False
        locations[vm] = destination
    return True


def get_moves(inventory, plan):
    by_name = {vm.name: vm for vm in inventory.vms}
    assert all(by_name[move.vm].host == move.source for move in plan.moves)
    return [(by_name[move.vm], move.destination) for move in plan.moves]


def enumerate_plans(inventory):
    """Yield all valid plans. Displaced VMs move first, and only into capacity that is free at the start."""
    vms = sorted(inventory.vms, key=lambda vm: vm.host == "h0")
    for hosts in product(*([vm.host, *({"h1", "h2", "h3"} - {vm.host})] for vm in vms)):
        moves = [(vm, host) for vm, host in zip(vms, hosts, strict=True) if host != vm.host]
        if is_valid_sequence(inventory, moves):
            displacements = [move for move in moves if move[0].host != "h0"]
            if all(
                is_valid_sequence(inventory, [move for move in displacements if move[1] == host])
                for _, host in displacements
            ):
                yield moves


@pytest.mark.parametrize("seed", range(60))
def test_evacuation_places_most_vms_with_fewest_moves(seed):
    inventory = generate_nearly_full_cluster(seed)
    plan = plan_evacuation(inventory, "h0", time_limit_seconds=20)
    assert is_valid_sequence(inventory, get_moves(inventory, plan))
    optimum = min((3 - sum(vm.host == "h0" for vm, _ in moves), len(moves)) for moves in enumerate_plans(inventory))
    assert (len(plan.unplaced), len(plan.moves)) <= optimum  # A chain of displacements can be better still.
    assert {*plan.unplaced, *(move.vm for move in plan.moves)} >= {"v0", "v1", "v2"}
    assert MigrationPlan.from_json(plan.to_json()) == plan


@pytest.mark.parametrize("seed", range(40))
def test_relief_uses_fewest_moves(seed):
    inventory = generate_nearly_full_cluster(seed)

    def frees_enough(moves):
        moved_vms = [vm for vm, _ in moves if vm.host == "h0"]
        return all(
            sum(getattr(vm, size) for vm in moved_vms)
            >= 0.4 * sum(getattr(vm, size) for vm in inventory.vms[:3]) - 1e-9
            for size in ("cpus", "memory_gb")
        )

    plan = plan_relief(inventory, "h0", fraction=0.4, time_limit_seconds=20)
    planned_moves, min_move_count = (
        get_moves(inventory, plan),
        min(map(len, filter(frees_enough, enumerate_plans(inventory))), default=None),
    )
    assert is_valid_sequence(inventory, planned_moves)
    assert (len(planned_moves) if frees_enough(planned_moves) else None) == min_move_count
    assert bool(plan.unplaced) == (min_move_count is None)


def make_cluster(*vms, hosts=3, size=8, **constraints):
    return Inventory(tuple(InventoryHost(f"h{number}", size, size) for number in range(hosts)), vms, **constraints)


def test_evacuation_displaces_another_vm_first():
    plan = plan_evacuation(
        make_cluster(Vm("big", "h0", 6, 6), Vm("a", "h1", 4, 4), Vm("b", "h2", 4, 4, pinned=True)), "h0"
    )
    assert [(move.vm, move.destination) for move in plan.moves] == [("a", "h2"), ("big", "h1")]
    assert plan.is_optimal


def test_evacuation_explains_unplaced_vms():
    vms = Vm("huge", "h0", 2, 9), Vm("db-1", "h0", 1, 1, "db"), Vm("db-2", "h1", 1, 1, "db", True)
    plan = plan_evacuation(
        make_cluster(*vms, Vm("fixed", "h0", 1, 1, "f"), groups=(VmGroup("f", pinned=True),)), "h0", {"h2": UNHEALTHY}
    )
    assert plan.unplaced == {
        "huge": "of the other hosts, 1 has an open incident; 1 has too little memory free",
        "db-1": "of the other hosts, 1 has an open incident; 1 has another VM of the group db",
        "fixed": "it is pinned",
    }


def test_evacuation_overcommits_only_when_configured():
    vms = Vm("a", "h0", 6, 1), Vm("b", "h1", 6, 1)
    assert list(plan_evacuation(make_cluster(*vms, hosts=2), "h0").unplaced) == ["a"]
    assert not plan_evacuation(make_cluster(*vms, hosts=2, cpu_overcommit=1.5), "h0").unplaced


def test_evacuation_tolerates_rounding_errors():
    inventory = Inventory(
        (InventoryHost("h0", 1, 1), InventoryHost("h1", 0.3, 0.3)), tuple(Vm(f"v{n}", "h0", 0.1, 0.1) for n in range(3))
    )
    assert len(plan_evacuation(inventory, "h0").moves) == 3


def test_evacuation_balances_load_and_avoids_degraded_host():
    plan = plan_evacuation(
        make_cluster(*(Vm(f"v{n}", "h0", 1, 1) for n in range(4)), hosts=4), "h0", {"h1": HostHealth(0.5)}
    )
    assert Counter(move.destination for move in plan.moves) == {"h2": 2, "h3": 2}


def test_planner_handles_empty_or_only_host():
    assert plan_evacuation(make_cluster(), "h0").moves == plan_relief(make_cluster(), "h0").moves == ()
    assert plan_evacuation(make_cluster(Vm("a", "h0", 1, 1), hosts=1), "h0").unplaced == {"a": "there is no other host"}


def test_find_move_violation_detects_changes():
    inventory, move = make_cluster(Vm("a", "h0", 6, 6), Vm("b", "h2", 6, 6)), PlannedMove("a", "h0", "h1", "")
    assert find_move_violation(move, inventory, {}) is None
    assert find_move_violation(move, inventory, {"h1": UNHEALTHY}) == "h1 has an open incident"
    assert find_move_violation(move, apply_move(inventory, "b", "h1"), {}) == "h1 has too little memory free"
    assert find_move_violation(move, apply_move(inventory, "a", "h2"), {}) == "a is no longer on h0"


def test_choose_hosts_ranks_by_fit_health_and_load():
    inventory = make_cluster(Vm("a", "h0", 7, 7), Vm("b", "h1", 2, 2), hosts=5)
    placement = choose_hosts(
        inventory, [Vm("new", "", 2, 2)], {"h2": UNHEALTHY, "h3": HostHealth(0.5, False, "2 incidents")}
    )
    assert [(item.host, item.fits) for item in placement.ranking[:3]] == [("h4", True), ("h1", True), ("h3", True)]
    assert {item.host: item.reasons[0] for item in placement.ranking[3:]} == {
        "h0": "has too little memory free",
        "h2": "has an open incident",
    }
    assert placement.hosts == {"new": "h4"}


def test_choose_hosts_places_group_atomically_with_anti_affinity():
    inventory, members = make_cluster(Vm("old", "h0", 1, 1, "web")), [Vm(f"w{n}", "", 1, 1, "web") for n in range(3)]
    assert sorted(choose_hosts(inventory, members[:2]).hosts.values()) == ["h1", "h2"]
    assert (choose_hosts(inventory, members).hosts, len(choose_hosts(inventory, members).unplaced)) == ({}, 1)
    assert len(choose_hosts(make_cluster(groups=(VmGroup("web", anti_affinity=False),), hosts=1), members).hosts) == 3
    with pytest.raises(OddhostError, match="named 'old' already exists"):
        choose_hosts(inventory, [Vm("old", "", 1, 1)])


def test_host_health_depends_on_incidents_verdicts_and_age():
    def make_aged_incident(host, days_ago, anomalous=None):
        end = None if days_ago is None else NOW - timedelta(days=days_ago)
        return Incident(host, host, (end or NOW) - timedelta(hours=1), end, "warning", "disk", (), 5, None, anomalous)

    names = ["healthy", "dismissed", "expired", "old", "unlabelled", "reported", "confirmed", "open"]
    inventory = Inventory(tuple(InventoryHost(name.upper(), 1, 1, monitored_as=name) for name in names), ())
    incidents = [
        make_aged_incident("dismissed", None, False),
        make_aged_incident("expired", 15, True),
        make_aged_incident("old", 10, True),
    ]
    incidents += [
        make_aged_incident("unlabelled", 0),
        make_aged_incident("confirmed", 0, True),
        make_aged_incident("open", None),
    ]
    verdicts = [
        Verdict("", host, time, time, True, None, None)
        for host, time in (("reported", NOW - timedelta(days=1)), ("confirmed", NOW))
    ]
    health_by_host = compute_host_health(inventory, incidents, NOW, verdicts)
    scores = [health_by_host[name.upper()].score for name in names]
    assert scores[:3] == [1, 1, 1]
    assert scores[2:] == sorted(set(scores), reverse=True)
    assert [name for name in health_by_host if health_by_host[name].is_unhealthy] == ["OPEN"]
    assert health_by_host["CONFIRMED"].reason == "1 incident in 14 days, 1 confirmed"


def test_evacuation_distinguishes_cordoned_host_from_incident():
    health = {"h1": HostHealth.create_cordoned("is in maintenance"), "h2": UNHEALTHY}
    assert plan_evacuation(make_cluster(Vm("v", "h0", 1, 1)), "h0", health).unplaced == {
        "v": "of the other hosts, 1 has an open incident; 1 is in maintenance"
    }
