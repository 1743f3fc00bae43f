"""The journal of plans. It commits each change together with its log entry and its webhook message."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Unpack

from oddhost.core.text import format_iso_time
from oddhost.core.time import from_us
from oddhost.placement.plan import MigrationPlan
from oddhost.server.store import plans
from oddhost.server.store.database import Connection, Database
from oddhost.server.store.outbox import Message
from oddhost.server.store.plans import PlanStatus, PlanUpdate, StoredPlan

SYSTEM_AUTHOR = "oddhost"
"""The author of changes that no user requested."""
EnqueueMessage = Callable[[Connection, Message, int], None]
"""Queues a message in the given transaction. The last argument is the wall-clock time in microseconds."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlanJournal:
    """Reads and changes stored plans. `clock` returns the wall-clock time in microseconds."""

    database: Database
    clock: Callable[[], int]
    enqueue_message: EnqueueMessage

    def get_plan(self, plan_id: int) -> StoredPlan:
        """Return the plan `plan_id`, or raise NotFoundError."""
        with self.database.open_connection() as connection:
            return plans.get_plan(connection, plan_id)

    def list_plans_with_status(self, status: PlanStatus) -> list[StoredPlan]:
        """Return the plans with `status`, oldest first."""
        with self.database.open_connection() as connection:
            return plans.list_plans(connection, statuses=[status])[::-1]

    def add_plan(self, plan: MigrationPlan, incident_id: str | None, author: str) -> StoredPlan:
        """Store `plan` with the status `advice`, and return it."""
        with self.database.begin_transaction() as connection:
            plan_id = plans.insert_plan(connection, plan, incident_id, self.clock())
            return self._publish_change(connection, plan_id, author, f"Proposed: {plan.reason}")

    def update_plan(
        self,
        plan_id: int,
        expected_statuses: Collection[PlanStatus] | None,
        author: str,
        text: str,
        **changes: Unpack[PlanUpdate],
    ) -> bool:
        """Apply `changes` and log `text` if the plan has one of `expected_statuses`. Return whether it had.

        If `expected_statuses` is None, any status matches.
        """
        with self.database.begin_transaction() as connection:
            if is_updated := plans.update_plan(connection, plan_id, expected_statuses, changes):
                self._publish_change(connection, plan_id, author, text)
        return is_updated

    def append_log_entry(self, connection: Connection, plan_id: int | None, author: str, text: str) -> int:
        """Log `text` without sending a message, and return the id of the entry."""
        logger.info("%s, by %r: %r", f"Plan {plan_id}" if plan_id else "Placement", author, text)
        return plans.insert_log_entry(connection, plan_id, author, text, self.clock())

    def _publish_change(self, connection: Connection, plan_id: int, author: str, text: str) -> StoredPlan:
        entry_id, now_us = self.append_log_entry(connection, plan_id, author, text), self.clock()
        stored = plans.get_plan(connection, plan_id)
        message = {
            "id": f"plan-{plan_id}-{entry_id}",
            "kind": "plan",
            "time": format_iso_time(from_us(now_us)),
            "status": stored.status,
            "summary": text,
            "plan": stored.to_json(),
        }
        self.enqueue_message(connection, message, now_us)
        return stored
