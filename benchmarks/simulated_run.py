"""The simulation loop of control_loop.py: a policy evaluates the hosts, the planner plans, VMs move and hosts fail."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import polars as pl

from benchmarks.simulated_cluster import MINUTES_PER_DAY, OUTAGE_MINUTES, SimulatedCluster, apply_move
from oddhost.placement.disruption_budget import check_disruption_budget
from oddhost.placement.health import HealthByHost, HostHealth
from oddhost.placement.plan import MigrationPlan, PlannedMove
from oddhost.placement.planner import find_move_violation
from oddhost.server.placement_controller.settings import PlacementSettings

DEFAULT_SETTINGS = PlacementSettings()
MOVE_MINUTES, MOVE_DOWNTIME_MINUTES = 2, 1 / 60
MOVE_CAUSES = FAILING_HOST, TRANSIENT_FAULT, NO_FAULT = "host was failing", "transient fault", "no host fault"


@dataclass
class SimulationResult:
    downtime: Counter[str] = field(default_factory=Counter)
    """VM-minutes, by kind of fault or "moving"."""
    moves: Counter[str] = field(default_factory=Counter)
    """The number of moves, by the state of the source host."""


class NoActionPolicy:
    """The policy that never migrates. Subclasses override `evaluate_hosts`, `get_host_health` and `handle_move`."""

    def __init__(self, cluster: SimulatedCluster) -> None:
        self.cluster, self.inventory, self.result = cluster, cluster.inventory, SimulationResult()
        self.now, self.host_names = cluster.start, [host.name for host in cluster.inventory.hosts]
        self._last_move_minute: dict[str, int] = {}
        self._queue, self._move_end_minute, self._evacuated_host, self._cause = deque[PlannedMove](), 0, "", ""
        self._recovery_minute = dict.fromkeys(self.host_names, 0)
        self._record_cache: dict[str, tuple[int, pl.DataFrame]] = {}

    def simulate(self) -> SimulationResult:
        failures = [fault for fault in self.cluster.faults if fault.peak == 1]
        for minute in range(self.cluster.start, self.cluster.end):
            self.now = minute
            for fault in (fault for fault in failures if fault.end == self.now):
                self.result.downtime[fault.kind] += OUTAGE_MINUTES * len(self.inventory.get_vms_on_host(fault.host))
                self._recovery_minute[fault.host] = self.now + OUTAGE_MINUTES
            if self._queue and self.now >= self._move_end_minute:
                self._complete_move(self._queue.popleft())
            self.evaluate_hosts()
        return self.result

    def evaluate_hosts(self) -> None:
        """Decide on migrations. This is called once for each simulated minute."""

    def get_host_health(self) -> HealthByHost:
        return {}

    def handle_move(self, move: PlannedMove) -> None:
        """Update the state of the policy just before `move` changes the inventory."""

    def get_down_hosts(self) -> list[str]:
        return [name for name in self.host_names if self.now < self._recovery_minute[name]]

    def get_records(self, host: str, start: int, end: int) -> pl.DataFrame:
        """Return the records of `host`. They are generated a day ahead, and cached until its VMs change."""
        first, cached = self._record_cache.get(host, (0, None))
        if cached is None or start < first or end > first + cached.height:
            vms, last = self.inventory.get_vms_on_host(host), min(end + MINUTES_PER_DAY, self.cluster.end)
            first, cached = self._record_cache[host] = start, self.cluster.generate_records(host, vms, start, last)
        return cached.slice(start - first, end - start)

    def _get_drained_hosts(self) -> set[str]:
        return {
            host
            for host, move_minute in self._last_move_minute.items()
            if 60 * (self.now - move_minute) < DEFAULT_SETTINGS.drained_seconds
        }

    def get_destination_health(self) -> HealthByHost:
        return {
            **self.get_host_health(),
            **dict.fromkeys([*self.get_down_hosts(), *self._get_drained_hosts()], HostHealth(0.0, True, "is cordoned")),
        }

    def is_within_budget(self, host: str, unhealthy_hosts: Iterable[str]) -> bool:
        if self._queue or host in self.get_down_hosts():
            return False
        seconds_since_move = 60 * (self.now - max(self._last_move_minute.values())) if self._last_move_minute else None
        return not check_disruption_budget(
            len(self.host_names),
            {*unhealthy_hosts, *self.get_down_hosts()},
            self._get_drained_hosts(),
            host,
            seconds_since_move,
        )

    def enqueue_plan(self, plan: MigrationPlan) -> None:
        faults = (
            candidate
            for candidate in self.cluster.faults
            if candidate.host == plan.host and candidate.start <= self.now < candidate.end
        )
        self._cause = next((FAILING_HOST if fault.peak == 1 else TRANSIENT_FAULT for fault in faults), NO_FAULT)
        self._queue, self._move_end_minute = deque(plan.moves), self.now + MOVE_MINUTES
        self._evacuated_host = plan.host

    def _complete_move(self, move: PlannedMove) -> None:
        if move.source in self.get_down_hosts() or find_move_violation(
            move, self.inventory, self.get_destination_health()
        ):
            return self._queue.clear()
        self.handle_move(move)
        self.inventory, self._move_end_minute = (
            apply_move(self.inventory, move.vm, move.destination),
            self.now + MOVE_MINUTES,
        )
        self._record_cache.pop(move.source, None)
        self._record_cache.pop(move.destination, None)
        self._last_move_minute[self._evacuated_host] = self.now
        self.result.moves[self._cause] += 1
        self.result.downtime["moving"] += MOVE_DOWNTIME_MINUTES
