"""The outbox, and the workers that deliver it: in order, at least once, and with exponential backoff."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress

from oddhost.core.backoff import ExponentialBackoff
from oddhost.core.errors import UnavailableError
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.server.notify.receivers import DeliveryOutcome, DeliveryResult, ExpiringReceiver, Receiver
from oddhost.server.store import notifications, outbox
from oddhost.server.store.database import Connection, Database
from oddhost.server.store.outbox import Message

_INITIAL_RETRY_DELAY_US = MICROSECONDS_PER_SECOND
_MAX_RETRY_DELAY_US = 60 * MICROSECONDS_PER_SECOND
_RESEND_INTERVAL_US = 60 * MICROSECONDS_PER_SECOND

logger = logging.getLogger(__name__)


class Outbox:
    """A bounded, persistent message queue for each receiver.

    Parameters
    ----------
    receivers : sequence of Receiver
        The configured receivers.
    max_queued : int
        The maximum length of each queue. The oldest messages are dropped first.

    Attributes
    ----------
    overflow_counts : dict of str to int
        The number of messages that this process has dropped, by receiver name.
    """

    def __init__(self, receivers: Sequence[Receiver], max_queued: int) -> None:
        self._receivers, self._max_queued = receivers, max_queued
        self._receiver_names = [receiver.name for receiver in receivers]
        self.overflow_counts = dict.fromkeys(self._receiver_names, 0)

    def enqueue_messages(
        self, connection: Connection, messages: Sequence[Message], now_us: int, *, are_plans: bool = False
    ) -> dict[str, int]:
        """Queue `messages` for every receiver of incidents, or of plans. Return the number that each queue dropped."""
        return {
            receiver.name: outbox.enqueue_messages(connection, receiver.name, messages, self._max_queued, now_us)
            for receiver in self._receivers
            if messages and receiver.receives_plans == are_plans
        }

    def record_overflow(self, dropped_counts: Mapping[str, int]) -> None:
        """Log and count the dropped messages that `enqueue_messages` reported."""
        for name, dropped_count in dropped_counts.items():
            if dropped_count:
                logger.error("The outbox of %s is full; its %d oldest messages were dropped", name, dropped_count)
                self.overflow_counts[name] += dropped_count

    def count_queued_messages(self, connection: Connection) -> dict[str, int]:
        """Return the length of each queue, by receiver name."""
        return dict.fromkeys(self._receiver_names, 0) | outbox.count_messages_by_receiver(connection)

    def delete_orphaned_messages(self, connection: Connection, now_us: int) -> None:
        """Delete the messages of receivers that are no longer configured."""
        if deleted_count := outbox.delete_orphaned_messages(connection, self._receiver_names, now_us):
            logger.warning("Dropped %d messages for receivers that are no longer configured", deleted_count)


class DeliveryWorker:
    """Delivers the queued messages of one receiver.

    Attributes
    ----------
    receiver : Receiver
        The receiver.
    outcome_counts : dict of DeliveryOutcome to int
        The number of requests that this process has made, by outcome.
    """

    def __init__(self, receiver: Receiver, database: Database) -> None:
        self.receiver, self._database = receiver, database
        self.outcome_counts = dict.fromkeys(DeliveryOutcome, 0)
        self._backoff = ExponentialBackoff(_INITIAL_RETRY_DELAY_US, _MAX_RETRY_DELAY_US)
        self._last_failure_us = self._last_resend_us = self._last_sent_row_id = 0
        self._last_result = DeliveryResult(DeliveryOutcome.DELIVERED)
        # Without this cache, all alerts would expire in Alertmanager during a database outage.
        self._firing_messages: dict[str, Message] = {}

    def deliver_next(self, now_us: int) -> bool:
        """Make the next request that is due, and return whether another one may be due immediately."""
        # A negative elapsed time means that the clock was set back, and does not delay a request.
        if 0 <= now_us - self._last_failure_us < self._backoff.delay:
            return False
        if isinstance(self.receiver, ExpiringReceiver) and not 0 <= now_us - self._last_resend_us < _RESEND_INTERVAL_US:
            return self._resend_firing_messages(self.receiver, now_us)
        with self._database.open_connection() as connection:
            queued = outbox.get_oldest_message(connection, self.receiver.name)
        if queued is None:
            return False
        if queued.id != self._last_sent_row_id:  # Otherwise it was sent, but deleting its row failed.
            result = self.receiver.send_message(queued.message, now_us)
            if not self._record_result(result, now_us):
                return False
            self._last_sent_row_id, self._last_result = queued.id, result
            self._update_firing_messages(queued.message)
        with self._database.begin_transaction() as connection:
            outbox.delete_message(connection, queued.id)
            self._record_refusal(connection, [queued.message], self._last_result, now_us)
        return True

    def _update_firing_messages(self, message: Message) -> None:
        if message["status"] == "firing":
            self._firing_messages[message["notification"]] = message
        elif message["status"] == "resolved":
            self._firing_messages.pop(message["notification"], None)

    def _resend_firing_messages(self, receiver: ExpiringReceiver, now_us: int) -> bool:
        with suppress(UnavailableError), self._database.open_connection() as connection:
            firing = notifications.list_firing_notifications(connection)
            self._firing_messages = {key: notification.message for key, notification in firing.items()}
        if messages := list(self._firing_messages.values()):
            result = receiver.resend_messages(messages, now_us)
            if not self._record_result(result, now_us):
                return False
            if result.outcome is DeliveryOutcome.REFUSED:
                with suppress(UnavailableError), self._database.begin_transaction() as connection:
                    self._record_refusal(connection, messages, result, now_us)
        self._last_resend_us = now_us
        return True

    def _record_refusal(
        self, connection: Connection, messages: Sequence[Message], result: DeliveryResult, now_us: int
    ) -> None:
        if result.outcome is DeliveryOutcome.REFUSED:
            refused = [(self.receiver.name, message) for message in messages]
            outbox.record_dropped_messages(connection, refused, f"refused with {result.cause}", now_us)

    def _record_result(self, result: DeliveryResult, now_us: int) -> bool:
        """Update the counters and the backoff, and return whether the request is finished and needs no retry."""
        self.outcome_counts[result.outcome] += 1
        if result.outcome is DeliveryOutcome.FAILED:
            if not self._backoff.is_failing:
                logger.warning("Delivery to %s failed and will be retried: %s", self.receiver.name, result.cause)
            self._last_failure_us = now_us
            self._backoff.record_failure()
            return False
        if result.outcome is DeliveryOutcome.REFUSED:
            logger.error("%s refused a message, which is dropped: %s", self.receiver.name, result.cause)
        elif self._backoff.is_failing:
            logger.warning("Delivery to %s has resumed", self.receiver.name)
        self._backoff.reset()
        return True
