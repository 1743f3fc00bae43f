"""Execution of approved plans, one migration at a time."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from oddhost.core.errors import OddhostError, UnavailableError
from oddhost.core.text import format_count
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.placement import migration
from oddhost.placement.inventory import Inventory, InventoryHost, Vm
from oddhost.placement.migration_effects import MigrationRole, Resources
from oddhost.placement.plan import PlannedMove
from oddhost.placement.planner import find_move_violation
from oddhost.server.placement_controller.journal import SYSTEM_AUTHOR, PlanJournal
from oddhost.server.placement_controller.migration_incidents import TIME_MARGIN_US
from oddhost.server.placement_controller.settings import PlacementSettings
from oddhost.server.placement_controller.snapshot import ClusterSnapshot
from oddhost.server.store import vm_migrations
from oddhost.server.store.plans import ACTIVE_STATUSES, StoredPlan
from oddhost.server.store.silences import add_silence, escape_glob, truncate_silences


@dataclass(frozen=True)
class PlanExecutor:
    """Executes approved plans. Only one thread may use it.

    Attributes
    ----------
    journal : PlanJournal
        Records every step.
    settings : PlacementSettings
        The `[placement]` table.
    load_snapshot : callable
        Returns the current state of the cluster.
    stop_event : threading.Event
        When it is set, the running migration is cancelled.
    """

    journal: PlanJournal
    settings: PlacementSettings
    load_snapshot: Callable[[], ClusterSnapshot]
    stop_event: threading.Event

    def execute_next_plan(self) -> bool:
        """Execute the oldest approved plan to its end, and return whether there was one."""
        self._recover_interrupted_plans()
        if not (approved_plans := self.journal.list_plans_with_status("approved")):
            return False
        try:
            self._execute_plan(approved_plans[0])
        except OddhostError as error:
            self._fail_plan(approved_plans[0], str(error))
        return True

    def _execute_plan(self, stored: StoredPlan) -> None:
        author, move_count = _get_approver(stored), len(stored.plan.moves)
        if reason := self.load_snapshot().get_stale_reason(stored):
            self.journal.update_plan(stored.id, ["approved"], SYSTEM_AUTHOR, f"Expired: {reason}", status="expired")
        elif self.journal.update_plan(stored.id, ["approved"], author, "Started", status="running"):
            for move_index in range(move_count):
                self._execute_move(stored, move_index)
            text = f"Done: {format_count(move_count, 'move')}"
            self.journal.update_plan(stored.id, ["running"], author, text, status="done")

    def _execute_move(self, stored: StoredPlan, move_index: int) -> None:
        move, snapshot = stored.plan.moves[move_index], self.load_snapshot()
        if self._is_cancelled(stored):
            raise OddhostError("the service was stopped")  # A dismissed plan keeps its status and does not log this.
        if violation := find_move_violation(move, snapshot.inventory, snapshot.health_by_host):
            raise OddhostError(f"{move.vm} was not moved, since {violation}")
        migration_id = self._record_migration_start(stored, move_index, snapshot.inventory)
        try:
            migration.migrate_vm(
                snapshot.inventory,
                move,
                timeout_seconds=self.settings.migration_seconds,
                is_cancelled=lambda: self._is_cancelled(stored),
            )
        except OddhostError as error:
            self._record_migration_end(stored, migration_id, False, f"Could not move {move.vm}: {error}")
            raise OddhostError(f"the move of {move.vm} failed") from None
        self._record_migration_end(stored, migration_id, True, f"Moved {move.vm} to {move.destination}")

    def _is_cancelled(self, stored: StoredPlan) -> bool:
        try:
            return self.stop_event.is_set() or self.journal.get_plan(stored.id).status != "running"
        except UnavailableError:
            # A database outage does not abort a running migration. The next one cannot start during the outage.
            return False

    def _record_migration_start(self, stored: StoredPlan, move_index: int, inventory: Inventory) -> int:
        """Silence the source, the destination and the VM, and return the id of the new migration."""
        move, now_us = stored.plan.moves[move_index], self.journal.clock()
        text, participants = (
            f"Moving {move.vm} from {move.source} to {move.destination}",
            _get_participants(move, inventory),
        )
        roles = {participant.monitored_name: role for role, participant in participants.items()}
        sizes = {role: Resources(participant.cpus, participant.memory_gb) for role, participant in participants.items()}
        deadline_us = now_us + round(self.settings.migration_seconds * MICROSECONDS_PER_SECOND)
        span_us = (now_us, self._get_silence_end_us(deadline_us))
        with self.journal.database.begin_transaction() as connection:
            silence_ids = {
                name: add_silence(connection, escape_glob(name), span_us, False, SYSTEM_AUTHOR, text, now_us).id
                for name in roles
            }
            self.journal.append_log_entry(connection, stored.id, _get_approver(stored), text)
            return vm_migrations.insert_migration(
                connection, stored.id, move_index, move.vm, roles, sizes, silence_ids, now_us
            )

    def _record_migration_end(self, stored: StoredPlan, migration_id: int, has_succeeded: bool, text: str) -> None:
        now_us = self.journal.clock()
        with self.journal.database.begin_transaction() as connection:
            silence_ids = vm_migrations.finish_migration(connection, migration_id, has_succeeded, now_us)
            truncate_silences(
                connection, silence_ids, self._get_silence_end_us(now_us) if has_succeeded else now_us - 1
            )
            self.journal.append_log_entry(connection, stored.id, _get_approver(stored), text)

    def _get_silence_end_us(self, migration_end_us: int) -> int:
        return migration_end_us + round(self.settings.settling_seconds * MICROSECONDS_PER_SECOND) + TIME_MARGIN_US

    def _recover_interrupted_plans(self) -> None:
        """Reconcile unfinished migrations, and fail the plans that have the status `running`.

        A plan ends within the call that starts it, so any that is running now was interrupted by a crash or an outage.
        """
        with self.journal.database.open_connection() as connection:
            unfinished_migrations = vm_migrations.list_unfinished_migrations(connection)
        for unfinished in unfinished_migrations:
            stored, inventory = self.journal.get_plan(unfinished.plan_id), self.load_snapshot().inventory
            move, host_name = stored.plan.moves[unfinished.move_index], None
            try:
                host_name = migration.reconcile_migration(inventory, move)
                result = f"It runs on {host_name}"
            except OddhostError as error:
                result = f"Check where it runs: {error}"
            text = f"The move of {move.vm} was interrupted. {result}"
            self._record_migration_end(stored, unfinished.id, host_name == move.destination, text)
        for stored in self.journal.list_plans_with_status("running"):
            self._fail_plan(stored, "it was interrupted, and does not resume automatically")

    def _fail_plan(self, stored: StoredPlan, reason: str) -> None:
        self.journal.update_plan(
            stored.id, ACTIVE_STATUSES, _get_approver(stored), f"Stopped: {reason}", status="failed"
        )


def _get_approver(stored: StoredPlan) -> str:
    return stored.approved_by or SYSTEM_AUTHOR


def _get_participants(move: PlannedMove, inventory: Inventory) -> dict[MigrationRole, InventoryHost | Vm]:
    vm = next(vm for vm in inventory.vms if vm.name == move.vm)
    return {"vm": vm, "source": inventory.get_host(move.source), "destination": inventory.get_host(move.destination)}
