"""The notifier's threads: one fills the outbox, and one for each receiver drains it."""

import logging
import threading
from collections.abc import Callable, Sequence

from oddhost.core.errors import UnavailableError
from oddhost.core.periodic import PeriodicTask
from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_HOUR
from oddhost.server.notify.delivery import DeliveryWorker, Outbox
from oddhost.server.notify.dispatch import dispatch_events
from oddhost.server.notify.messages import MessageBuilder
from oddhost.server.notify.receivers import create_receivers
from oddhost.server.notify.settings import Endpoint, NotifySettings
from oddhost.server.notify.stages import DispatchReason
from oddhost.server.store.database import Connection, Database
from oddhost.server.store.outbox import Message, delete_orphaned_drop_records

_POLL_INTERVAL_SECONDS = 1.0
_ERROR_DELAY_SECONDS = 30.0

logger = logging.getLogger(__name__)


class Notifier:
    """Sends incidents and plan changes to the configured receivers.

    Parameters
    ----------
    database : Database
        The service's database.
    settings : NotifySettings
        The `[notify]` table.
    builder : MessageBuilder
        Builds the messages about incidents.
    clock : callable
        Returns the wall-clock time in microseconds.
    plan_webhooks : sequence of Endpoint, default=None
        The receivers of messages about migration plans.

    Attributes
    ----------
    outbox : Outbox
        The message queues.
    delivery_workers : list of DeliveryWorker
        One worker for each receiver.
    reasons : dict of str to DispatchReason
        The decision of the last dispatch for each incident that was pending, by id.
    """

    def __init__(
        self,
        database: Database,
        settings: NotifySettings,
        builder: MessageBuilder,
        clock: Callable[[], int],
        plan_webhooks: Sequence[Endpoint] | None = None,
    ) -> None:
        logging.getLogger("httpx").setLevel(logging.WARNING)  # At INFO it logs each URL, which may be a secret.
        self._database, self._builder, self._clock = database, builder, clock
        self._group_wait_us = round(settings.group_wait_seconds * MICROSECONDS_PER_SECOND)
        receivers = create_receivers(settings, plan_webhooks)
        self.outbox = Outbox(receivers, settings.max_queued)
        self.delivery_workers = [DeliveryWorker(receiver, database) for receiver in receivers]
        self.reasons: dict[str, DispatchReason] = {}
        self._stop_event = threading.Event()
        self._tasks = [
            self._create_task("notifier", self.dispatch_events),
            self._create_task("notifier-retention", self._delete_old_drop_records, SECONDS_PER_HOUR),
            *(self._create_task(worker.receiver.name, worker.deliver_next) for worker in self.delivery_workers),
        ]

    def dispatch_events(self, now_us: int) -> None:
        """Queue the incident messages that are due."""
        self.reasons = dispatch_events(self._database, self.outbox, self._builder, self._group_wait_us, now_us)

    def enqueue_plan_message(self, connection: Connection, message: Message, now_us: int) -> None:
        """Queue a message about a plan, in the transaction that changes the plan."""
        self.outbox.record_overflow(self.outbox.enqueue_messages(connection, [message], now_us, are_plans=True))

    def start(self) -> None:
        """Delete the messages of receivers that are no longer configured, and start the threads."""
        with self._database.begin_transaction() as connection:
            self.outbox.delete_orphaned_messages(connection, self._clock())
        for task in self._tasks:
            task.start()

    def stop(self) -> None:
        """Stop the threads, and close the connections to the receivers."""
        for task in self._tasks:
            task.stop()
        for worker in self.delivery_workers:
            worker.receiver.close()

    def _delete_old_drop_records(self, _now_us: int) -> None:
        with self._database.begin_transaction() as connection:
            delete_orphaned_drop_records(connection)

    def _create_task(
        self, name: str, step: Callable[[int], bool | None], interval_seconds: float = _POLL_INTERVAL_SECONDS
    ) -> PeriodicTask:
        """Create a task that repeats `step`, without a delay as long as that returns true."""

        def run_step() -> float | None:
            try:
                return 0.0 if step(self._clock()) else None
            except UnavailableError:  # The detection worker reports database outages.
                return None

        return PeriodicTask(
            name,
            run_step,
            interval_seconds,
            error_message="Sending notifications failed and will be retried",
            error_delay_seconds=_ERROR_DELAY_SECONDS,
            logger=logger,
            stop_event=self._stop_event,
        )
