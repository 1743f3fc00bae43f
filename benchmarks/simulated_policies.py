"""The two policies that control_loop.py compares. Both use the same planner and the same disruption budget."""

from collections import defaultdict

import numpy as np

from benchmarks.simulated_cluster import SimulatedCluster, minute_to_datetime
from benchmarks.simulated_run import DEFAULT_SETTINGS, MOVE_MINUTES, NoActionPolicy
from oddhost import Monitor
from oddhost.core.incident import Incident
from oddhost.placement.diagnosis import diagnose_incident
from oddhost.placement.health import HealthByHost, HostHealth, compute_host_health
from oddhost.placement.migration_effects import MigrationFootprint, Resources, is_explained_by_migration
from oddhost.placement.plan import PlannedMove
from oddhost.placement.planner import plan_evacuation, plan_incident_response

MIN_INCIDENT_MINUTES, SETTLING_MINUTES = (
    round(DEFAULT_SETTINGS.lasting_seconds / 60),
    round(DEFAULT_SETTINGS.settling_seconds / 60),
)
SUSTAINED_MINUTES = 5


class ThresholdPolicy(NoActionPolicy):
    """Evacuates a host whose CPU or memory usage has exceeded `percent` for five minutes."""

    def __init__(self, cluster: SimulatedCluster, percent: float) -> None:
        super().__init__(cluster)
        self._percent, self._threshold_cache = percent, dict[str, tuple[int, np.ndarray]]()

    def _is_over_threshold(self, host: str) -> bool:
        first, over = self._threshold_cache.get(host, (0, ()))
        if self.now - first >= len(over):
            first = self.now + 1 - SUSTAINED_MINUTES
            frame = self.get_records(host, first, min(first + 360, self.cluster.end))
            usage = np.maximum(100 - frame["cpu.%idle"].to_numpy(), frame["memory.%memused"].to_numpy())
            over = np.convolve(usage > self._percent, np.ones(SUSTAINED_MINUTES))[: len(usage)] == SUSTAINED_MINUTES
            self._threshold_cache[host] = first, over
        return bool(over[self.now - first])

    def handle_move(self, move: PlannedMove) -> None:
        self._threshold_cache.pop(move.source, None)
        self._threshold_cache.pop(move.destination, None)

    def get_host_health(self) -> HealthByHost:
        return {
            host: HostHealth(0.0, True, "is over the threshold")
            for host in self.host_names
            if self._is_over_threshold(host)
        }

    def evaluate_hosts(self) -> None:
        over = [host for host in self.host_names if self._is_over_threshold(host)]
        for host in over:
            if self.is_within_budget(host, over):
                self.enqueue_plan(plan_evacuation(self.inventory, host, self.get_destination_health()))


class AutomaticPolicy(NoActionPolicy):
    """oddhost's automatic mode, with its defaults."""

    def __init__(self, cluster: SimulatedCluster) -> None:
        super().__init__(cluster)
        self.monitor, self._next_minute = Monitor(), dict.fromkeys(self.host_names, 0)
        self._open_since, self._planned = dict[str, int](), set[tuple[str, int]]()
        self._diagnosed_ids, self._moves = set[str](), defaultdict[str, list[tuple[int, PlannedMove]]](list)

    def _observe_records(self, host: str) -> None:
        first, self._next_minute[host] = self._next_minute[host], self.now + 1
        if first > self.now:
            return
        alarms = self.monitor.observe(self.get_records(host, first, self.now + 1))["alarm"].to_list()
        if not all(alarms):
            self._open_since.pop(host, None)
        if alarms[-1]:
            self._open_since.setdefault(host, self.now + 1 - [*reversed(alarms), False].index(False))

    def _get_open_incident(self, host: str) -> Incident | None:
        self._observe_records(host)
        return next(
            (candidate for candidate in self.monitor.incidents() if candidate.host == host and candidate.end is None),
            None,
        )

    def _label_migration_effect(self, host: str) -> None:
        since = self._open_since[host]
        moves = [move for minute, move in self._moves[host] if -MOVE_MINUTES <= since - minute <= SETTLING_MINUTES]
        if moves and (incident := self._get_open_incident(host)) and incident.id not in self._diagnosed_ids:
            vm_names, host_entry = {move.vm for move in moves}, self.inventory.get_host(host)
            vms = [vm for vm in self.inventory.vms if vm.name in vm_names]
            footprint = MigrationFootprint(
                "source" if moves[-1].source == host else "destination",
                vm_names,
                Resources(sum(vm.cpus for vm in vms), sum(vm.memory_gb for vm in vms)),
                Resources(host_entry.cpus, host_entry.memory_gb),
            )
            if is_explained_by_migration(footprint, incident):
                self.monitor.verdict_on(incident, anomalous=False)
                self._moves[host].clear()
                del self._open_since[host]

    def handle_move(self, move: PlannedMove) -> None:
        self._planned.clear()  # Plans expire when the cluster changes.
        for host in (move.source, move.destination):
            self._observe_records(host)
            self._moves[host].append((self.now, move))

    def get_host_health(self) -> HealthByHost:
        for host in self.host_names:
            self._observe_records(host)
            if host in self._open_since:
                self._label_migration_effect(host)
        return compute_host_health(self.inventory, self.monitor.incidents(), minute_to_datetime(self.now))

    def evaluate_hosts(self) -> None:
        for host in self.host_names:
            # An incident needs a minimum duration to get a plan, so records can be evaluated in batches.
            if self.now - self._next_minute[host] >= MIN_INCIDENT_MINUTES:
                self._observe_records(host)
                if host in self._open_since:
                    self._label_migration_effect(host)
        for host, since in list(self._open_since.items()):
            is_due = self.now >= since + MIN_INCIDENT_MINUTES and (host, since) not in self._planned
            if is_due and self.is_within_budget(host, self._open_since) and (incident := self._get_open_incident(host)):
                # Like the service, measure the duration up to the last anomalous record.
                record = self.monitor.engine.get_incident_records(host)[-1]
                if record.end_us - record.start_us < MIN_INCIDENT_MINUTES * 60e6:
                    continue
                self._diagnosed_ids.add(incident.id)
                if diagnose_incident(self.inventory, host, incident).kind != "noisy":  # Otherwise retry later.
                    self._planned.add((host, since))
                    self.enqueue_plan(
                        plan_incident_response(self.inventory, host, incident, self.get_destination_health())
                    )
