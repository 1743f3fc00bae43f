"""The `outbox` table: the undelivered messages of each receiver, in the order of their ids.

Messages that leave it undelivered are recorded for their incidents in `dropped_notifications`.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, exists, func, insert, select

from oddhost.server.store.database import upsert
from oddhost.server.store.schema import dropped_notifications, incidents, outbox

Message = dict[str, Any]
"""The JSON body of a webhook request. It is both a documented and a stored format."""


class QueuedMessage(NamedTuple):
    """A row of the outbox."""

    id: int
    message: Message


class DroppedNotification(NamedTuple):
    """The last message of one `status` about an incident that `receiver` will never get."""

    receiver: str
    status: str
    reason: str
    dropped_wall_us: int


def enqueue_messages(
    connection: Connection, receiver: str, messages: Sequence[Message], max_queued: int, now_us: int
) -> int:
    """Append `messages`, delete all but the newest `max_queued` of `receiver`, and return the number deleted."""
    rows = [{"receiver": receiver, "message": message, "made_wall_us": now_us} for message in messages]
    connection.execute(insert(outbox), rows)
    is_for_receiver = outbox.c.receiver == receiver
    newest_first = select(outbox.c.id).where(is_for_receiver).order_by(outbox.c.id.desc())
    newest_overflow_id = newest_first.offset(max_queued).limit(1).correlate(None).scalar_subquery()
    return _drop_messages(
        connection, is_for_receiver & (outbox.c.id <= newest_overflow_id), "the outbox was full", now_us
    )


def get_oldest_message(connection: Connection, receiver: str) -> QueuedMessage | None:
    """Return the next message to deliver to `receiver`, or None if its queue is empty."""
    query = select(outbox.c.id, outbox.c.message).where(outbox.c.receiver == receiver).order_by(outbox.c.id).limit(1)
    row = connection.execute(query).first()
    return QueuedMessage(row.id, row.message) if row else None


def delete_message(connection: Connection, row_id: int) -> None:
    """Delete the row `row_id`."""
    connection.execute(delete(outbox).where(outbox.c.id == row_id))


def count_messages_by_receiver(connection: Connection) -> dict[str, int]:
    """Return the length of each queue that is not empty."""
    return dict(connection.execute(select(outbox.c.receiver, func.count()).group_by(outbox.c.receiver)).all())


def delete_orphaned_messages(connection: Connection, receivers: Collection[str], now_us: int) -> int:
    """Delete the messages for any receiver that is not in `receivers`, and return their number."""
    return _drop_messages(connection, outbox.c.receiver.not_in(receivers), "the receiver was removed", now_us)


def record_dropped_messages(
    connection: Connection, messages: Iterable[tuple[str, Message]], reason: str, now_us: int
) -> None:
    """Record `reason` for the incidents of `messages`, which are pairs of a receiver and a message."""
    keys = {
        (incident["id"], receiver, message["status"])
        for receiver, message in messages
        for incident in message.get("incidents", ())  # A message about a plan has none.
    }
    rows = [
        {"incident": incident_id, "receiver": receiver, "status": status, "reason": reason, "dropped_wall_us": now_us}
        for incident_id, receiver, status in sorted(keys)
    ]
    upsert(connection, dropped_notifications, rows)


def list_dropped_notifications(connection: Connection, incident_id: str) -> list[DroppedNotification]:
    """Return the messages about an incident that were dropped, oldest first."""
    columns = dropped_notifications.c
    query = select(*columns[DroppedNotification._fields]).where(columns.incident == incident_id)
    rows = connection.execute(query.order_by(columns.dropped_wall_us, columns.receiver, columns.status))
    return [DroppedNotification(*row) for row in rows]


def delete_orphaned_drop_records(connection: Connection) -> None:
    """Delete the dropped notifications of incidents that are no longer stored."""
    has_incident = exists().where(incidents.c.id == dropped_notifications.c.incident)
    connection.execute(delete(dropped_notifications).where(~has_incident))


def _drop_messages(connection: Connection, condition: ColumnElement[bool], reason: str, now_us: int) -> int:
    rows = connection.execute(delete(outbox).where(condition).returning(outbox.c.receiver, outbox.c.message)).all()
    record_dropped_messages(connection, [(row.receiver, row.message) for row in rows], reason, now_us)
    return len(rows)
