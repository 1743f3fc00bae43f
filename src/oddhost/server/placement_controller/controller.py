"""The placement controller: the operations of the API and the console, and the periodic tasks of the control loop."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

from oddhost.core.errors import OddhostError, UnavailableError
from oddhost.core.periodic import PeriodicTask
from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY, SECONDS_PER_HOUR
from oddhost.placement import inventory_loader, provisioning
from oddhost.placement.circuit_breaker import CircuitBreaker
from oddhost.placement.disruption_budget import check_disruption_budget
from oddhost.placement.health import HealthByHost
from oddhost.placement.inventory import Inventory, Vm
from oddhost.placement.planner import DEFAULT_RELIEF_FRACTION, plan_evacuation, plan_incident_response, plan_relief
from oddhost.placement.ranking import PlacementResult, choose_hosts
from oddhost.server.detection.options import ServiceOptions
from oddhost.server.placement_controller.executor import PlanExecutor
from oddhost.server.placement_controller.journal import SYSTEM_AUTHOR, EnqueueMessage, PlanJournal
from oddhost.server.placement_controller.migration_incidents import LOOKBACK_US
from oddhost.server.placement_controller.post_migration import (
    LabelIncident,
    label_migration_incidents,
    report_plan_outcomes,
)
from oddhost.server.placement_controller.settings import PlacementSettings
from oddhost.server.placement_controller.snapshot import ClusterSnapshot, build_snapshot
from oddhost.server.store import plans
from oddhost.server.store.database import Database
from oddhost.server.store.locks import LockKey, acquire_transaction_lock
from oddhost.server.store.plans import ACTIVE_STATUSES, StoredPlan
from oddhost.server.store.vm_migrations import is_migration_in_progress

AUTOMATIC_AUTHOR = "automatic mode"
_INVENTORY_REFRESH_SECONDS = 15.0
_POLL_INTERVAL_SECONDS = 1.0
_ERROR_DELAY_SECONDS = 15.0
_CAPACITY_LOCK_TIMEOUT_SECONDS = 120

logger = logging.getLogger(__name__)


class PlacementController:
    """Proposes, executes and follows up migration plans.

    The public operations are thread-safe, and all persistent state is in the database.

    Parameters
    ----------
    database : Database
        The service's database.
    settings : PlacementSettings
        The `[placement]` table.
    clock : callable
        Returns the wall-clock time in microseconds.
    enqueue_message : callable
        Queues a webhook message about a plan, in the given transaction.
    label_incident : callable, default=None
        Gives a verdict on an incident. A controller that is started needs it to label the effects of migrations.
    options : ServiceOptions, default=None
        The service's options, for the metric metadata and the retention time.

    Attributes
    ----------
    inventory_error : str or None
        The error of the last attempt to load the inventory, or None if that succeeded.
    """

    def __init__(
        self,
        database: Database,
        settings: PlacementSettings,
        clock: Callable[[], int],
        enqueue_message: EnqueueMessage,
        label_incident: LabelIncident | None = None,
        options: ServiceOptions | None = None,
    ) -> None:
        self.settings = settings
        self.inventory_error: str | None = None
        self._database, self._clock, self._label_incident = database, clock, label_incident
        self._options = options or ServiceOptions()
        self._knowledge = self._options.engine.knowledge
        self._capacity_lock = threading.Lock()
        self._circuit_breaker = CircuitBreaker()
        # The monotonic load time and the inventory are one tuple, so that threads replace them atomically.
        self._inventory_cache = (-math.inf, Inventory((), ()))
        self._last_full_scan_us = self._last_retention_us = -math.inf
        self._stop_event = threading.Event()
        self._journal = PlanJournal(database, clock, enqueue_message)
        self._executor = PlanExecutor(self._journal, settings, self._load_snapshot_under_lock, self._stop_event)
        # Each task has its own thread, so that a migration or a slow host does not delay a verdict.
        self._tasks = [
            self._create_task("planner", self.plan_for_incidents, _INVENTORY_REFRESH_SECONDS),
            self._create_task("executor", self.execute_next_plan, _POLL_INTERVAL_SECONDS),
            self._create_task("post-migration", self.follow_up_migrations, _POLL_INTERVAL_SECONDS),
            self._create_task("plan-retention", self.delete_old_plans, SECONDS_PER_HOUR),
        ]

    def start(self) -> None:
        """Start the periodic tasks."""
        for task in self._tasks:
            task.start()

    def stop(self) -> None:
        """Stop the periodic tasks. A running migration is cancelled."""
        for task in self._tasks:
            task.stop()

    # Operations of the API and the console

    def load_cluster(self) -> tuple[Inventory, HealthByHost]:
        """Load the current inventory and the health of its hosts."""
        snapshot = self._load_snapshot(self._clock())
        return snapshot.inventory, snapshot.health_by_host

    def get_cached_snapshot(self) -> ClusterSnapshot:
        """Return a snapshot for a page that polls. It reuses an inventory that libvirt has reported recently."""
        load_time, inventory = self._inventory_cache
        uses_libvirt = any(host.uri for host in inventory.hosts)
        if self.inventory_error or not uses_libvirt or time.monotonic() - load_time > _INVENTORY_REFRESH_SECONDS:
            return self._load_snapshot(self._clock())
        return self._build_snapshot(inventory, self._clock())

    @contextmanager
    def lock_cluster(self) -> Iterator[tuple[Inventory, HealthByHost]]:
        """Yield the result of `load_cluster`. No other start and no migration allocates capacity within the block.

        Raise UnavailableError if a plan is being executed.
        """
        with self._hold_capacity_lock():
            if self._is_migration_in_progress():
                raise UnavailableError("a plan is moving VMs; start new ones when it has ended")
            try:
                yield self.load_cluster()
            finally:
                self._invalidate_inventory_cache()

    def start_vms(self, vms: Sequence[Vm], xml_by_name: Mapping[str, str], author: str) -> PlacementResult:
        """Choose hosts for the new `vms`, and start all of them from their domain XML, or none.

        Raise UnavailableError if a plan is being executed, and OddhostError if a VM cannot be started.
        """
        with self.lock_cluster() as (inventory, health_by_host):
            result = choose_hosts(inventory, vms, health_by_host)
            if result.hosts:
                placements = [(host, xml_by_name[vm_name]) for vm_name, host in result.hosts.items()]
                try:
                    provisioning.start_vms(inventory, placements, vms)
                except OddhostError as error:
                    self._log_action(author, f"A start failed: {error}")
                    raise
        for vm_name, host in result.hosts.items():
            self._log_action(author, f"Started {vm_name} on {host}")
        return result

    def propose_plan(self, host: str, kind: Literal["evacuate", "relieve"], author: str) -> StoredPlan:
        """Create and store a plan that the user `author` requested."""
        inventory, health_by_host = self.load_cluster()
        if kind == "evacuate":
            reason = f"{author} asked to move every VM off {host}"
            plan = plan_evacuation(inventory, host, health_by_host, reason=reason)
        else:
            reason = f"{author} asked to take {DEFAULT_RELIEF_FRACTION:.0%} of its load off {host}"
            plan = plan_relief(inventory, host, health_by_host, reason=reason)
        return self._journal.add_plan(plan, None, author)

    def approve_plan(self, plan_id: int, author: str) -> StoredPlan:
        """Approve a plan. Raise OddhostError if it is stale, cannot be executed, or does not have status `advice`."""
        if (stored := self.get_plan(plan_id)).status == "advice":
            snapshot = self._load_snapshot(self._clock())
            if reason := self._expire_if_stale(stored, snapshot):
                raise OddhostError(f"plan {plan_id} has expired: {reason}")
            if reason := snapshot.get_advice_only_reason(stored.plan):
                raise OddhostError(f"plan {plan_id} is only advice: {reason}")
        if not self._mark_approved(plan_id, author):
            raise OddhostError(f"plan {plan_id} cannot be approved: its status is {self.get_plan(plan_id).status}")
        return self.get_plan(plan_id)

    def dismiss_plan(self, plan_id: int, author: str) -> StoredPlan:
        """Dismiss a plan, which cancels its running migration. Raise OddhostError if the plan has finished."""
        stored, expected_statuses = self.get_plan(plan_id), ("advice", *ACTIVE_STATUSES)
        if not self._journal.update_plan(
            stored.id, expected_statuses, author, "Dismissed", status="dismissed", held=None
        ):
            raise OddhostError(f"plan {plan_id} cannot be dismissed: its status is {self.get_plan(plan_id).status}")
        return self.get_plan(plan_id)

    def _log_action(self, author: str, text: str) -> None:
        """Append an entry that belongs to no plan to the placement log."""
        with self._database.begin_transaction() as connection:
            self._journal.append_log_entry(connection, None, author, text)

    def list_plans(self, limit: int, before_id: int | None = None) -> list[StoredPlan]:
        """Return at most `limit` plans with ids below `before_id`, newest first."""
        with self._database.open_connection() as connection:
            return plans.list_plans(connection, before_id=before_id, limit=limit)

    def get_plan(self, plan_id: int) -> StoredPlan:
        """Return the plan `plan_id`, or raise NotFoundError."""
        return self._journal.get_plan(plan_id)

    # Steps of the periodic tasks

    def plan_for_incidents(self) -> None:
        """Expire stale plans, propose plans for incidents that need one, and in automatic mode approve one plan."""
        now_us = self._clock()
        if self._is_migration_in_progress():
            return  # The next migration would make any new plan stale.
        snapshot = self._load_snapshot(now_us)
        proposed_plans = self._journal.list_plans_with_status("advice")
        if [stored for stored in proposed_plans if self._expire_if_stale(stored, snapshot)]:
            snapshot = self._load_snapshot(now_us)
        skipped_hosts = snapshot.maintenance_hosts | snapshot.inventory.unreachable.keys()
        for host, incident in snapshot.unplanned_incidents:
            if host not in skipped_hosts and not self._stop_event.is_set():
                plan = plan_incident_response(
                    snapshot.inventory,
                    host,
                    incident,
                    snapshot.health_by_host,
                    snapshot.open_incidents.values(),
                    knowledge=snapshot.knowledge,
                )
                self._journal.add_plan(plan, incident.id, SYSTEM_AUTHOR)
        if self.settings.automatic:
            self._approve_automatically(snapshot)

    def execute_next_plan(self) -> None:
        """Execute the oldest approved plan, if there is one."""
        if self._executor.execute_next_plan():
            self._invalidate_inventory_cache()

    def follow_up_migrations(self) -> None:
        """Report the outcomes of plans, and label the incidents that migrations caused."""
        now_us = self._clock()
        full_scan = now_us - self._last_full_scan_us >= SECONDS_PER_HOUR * MICROSECONDS_PER_SECOND
        report_plan_outcomes(self._journal, self.settings, now_us, full_scan=full_scan)
        if full_scan:
            self._last_full_scan_us = now_us
        if self._label_incident:
            label_migration_incidents(self._journal, self.settings, self._knowledge, self._label_incident, now_us)

    def delete_old_plans(self) -> None:
        """Once a day, delete the finished plans that are past the retention time and no longer affect decisions."""
        now_us, settings = self._clock(), self.settings
        if now_us - self._last_retention_us < SECONDS_PER_DAY * MICROSECONDS_PER_SECOND:
            return
        effect_seconds = max(
            settings.drained_seconds, settings.cool_down_seconds, settings.settling_seconds, settings.outcome_seconds
        )
        retention_us = max(
            round(self._options.keep_incidents * MICROSECONDS_PER_SECOND),
            round(effect_seconds * MICROSECONDS_PER_SECOND) + LOOKBACK_US,
        )
        with self._database.begin_transaction() as connection:
            plans.delete_finished_plans(connection, now_us - retention_us)
        self._last_retention_us = now_us

    def _create_task(self, name: str, step: Callable[[], None], interval_seconds: float) -> PeriodicTask:
        def run_step() -> None:
            try:
                step()
            except UnavailableError:
                pass  # The detection worker reports database outages.
            except OddhostError as error:
                if str(error) != self.inventory_error:  # An inventory error has already been logged.
                    raise

        return PeriodicTask(
            name,
            run_step,
            interval_seconds,
            error_message="A task of the placement controller failed and will be retried",
            error_delay_seconds=interval_seconds + _ERROR_DELAY_SECONDS,
            logger=logger,
            stop_event=self._stop_event,
        )

    def _approve_automatically(self, snapshot: ClusterSnapshot) -> None:
        """Approve the oldest plan for an incident that automatic mode allows, and record why older ones are held."""
        for stored in self._journal.list_plans_with_status("advice"):
            if stored.incident is None:
                continue
            if not (reason := self._get_hold_reason(stored, snapshot)):
                self._mark_approved(stored.id, AUTOMATIC_AUTHOR)
                return
            if reason != stored.hold_reason:
                self._journal.update_plan(stored.id, ["advice"], AUTOMATIC_AUTHOR, f"Held: {reason}", held=reason)

    def _get_hold_reason(self, stored: StoredPlan, snapshot: ClusterSnapshot) -> str | None:
        if stored.plan.host in snapshot.maintenance_hosts:
            return f"{stored.plan.host} is in maintenance"
        return snapshot.get_advice_only_reason(stored.plan) or check_disruption_budget(
            len(snapshot.inventory.hosts),
            snapshot.unhealthy_hosts,
            snapshot.drained_hosts,
            stored.plan.host,
            snapshot.seconds_since_last_move,
            self.settings.cool_down_seconds,
            self.settings.most_share,
        )

    def _mark_approved(self, plan_id: int, author: str) -> bool:
        return self._journal.update_plan(
            plan_id, ["advice"], author, "Approved", status="approved", approved_by=author, held=None
        )

    def _expire_if_stale(self, stored: StoredPlan, snapshot: ClusterSnapshot) -> str | None:
        if reason := snapshot.get_stale_reason(stored):
            text = f"Expired: {reason}"
            self._journal.update_plan(stored.id, ["advice"], SYSTEM_AUTHOR, text, status="expired", held=None)
        return reason

    def _is_migration_in_progress(self) -> bool:
        with self._database.open_connection() as connection:
            return is_migration_in_progress(connection)

    @contextmanager
    def _hold_capacity_lock(self) -> Iterator[None]:
        """Serialise the allocation of free capacity among all threads and all processes that share the database."""
        # Threads wait on the in-process lock first, so that they do not exhaust the connection pool.
        with self._capacity_lock, self._database.open_connection() as connection:
            acquire_transaction_lock(connection, LockKey.CAPACITY, timeout_seconds=_CAPACITY_LOCK_TIMEOUT_SECONDS)
            yield

    def _load_snapshot_under_lock(self) -> ClusterSnapshot:
        with self._hold_capacity_lock():
            return self._load_snapshot(self._clock())

    def _load_snapshot(self, now_us: int) -> ClusterSnapshot:
        try:
            inventory = inventory_loader.load_inventory(
                self.settings.inventory, self.settings.uris, self._circuit_breaker
            )
        except (OddhostError, OSError) as error:
            if str(error) != self.inventory_error:
                logger.error("No VM is placed or moved until the inventory can be read: %s", error)
            self.inventory_error = str(error)
            raise OddhostError(self.inventory_error) from None
        _, previous_inventory = self._inventory_cache
        for name in sorted(inventory.unreachable.keys() - previous_inventory.unreachable.keys()):
            logger.warning("A host is excluded from plans until it responds: %s", inventory.unreachable[name])
        self.inventory_error, self._inventory_cache = None, (time.monotonic(), inventory)
        return self._build_snapshot(inventory, now_us)

    def _build_snapshot(self, inventory: Inventory, now_us: int) -> ClusterSnapshot:
        with self._database.open_connection() as connection:
            return build_snapshot(connection, inventory, self.settings, self._knowledge, now_us)

    def _invalidate_inventory_cache(self) -> None:
        self._inventory_cache = (-math.inf, self._inventory_cache[1])
