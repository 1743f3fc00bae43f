"""The `inbox` table: the write-ahead log of acknowledged requests."""

from typing import NamedTuple

from sqlalchemy import Connection, delete, func, insert, select

from oddhost.server.store.schema import inbox


class InboxRow(NamedTuple):
    """A stored request. `adapter_name` names the ingest adapter that decodes its body."""

    id: int
    adapter_name: str
    arrived_wall_us: int
    body: bytes


def insert_request(connection: Connection, adapter_name: str, arrived_wall_us: int, body: bytes) -> int:
    """Append a request, and return its id."""
    statement = insert(inbox).values(feed=adapter_name, arrived_wall_us=arrived_wall_us, body=body)
    request_id: int = connection.execute(statement.returning(inbox.c.id)).scalar_one()
    return request_id


def list_requests(connection: Connection, *, after_id: int, limit: int) -> list[InboxRow]:
    """Return the first `limit` requests whose id is greater than `after_id`."""
    query = select(*inbox.c["id", "feed", "arrived_wall_us", "body"]).where(inbox.c.id > after_id)
    return [InboxRow(*row) for row in connection.execute(query.order_by(inbox.c.id).limit(limit))]


def get_last_request_id(connection: Connection) -> int:
    """Return the highest request id, or 0 if the inbox is empty."""
    return connection.scalar(select(func.max(inbox.c.id))) or 0


def get_backlog_bytes(connection: Connection, *, after_id: int) -> int:
    """Return the total body size of the requests whose id is greater than `after_id`."""
    return connection.scalar(select(func.sum(func.length(inbox.c.body))).where(inbox.c.id > after_id)) or 0


def delete_processed_requests(connection: Connection, *, through_id: int, now_us: int, retention_us: int) -> None:
    """Delete the requests up to `through_id` that arrived over `retention_us` before `now_us`.

    Those that seem to have arrived that long after it are deleted too: they precede a backward step of the clock.
    """
    is_recent = inbox.c.arrived_wall_us.between(now_us - retention_us, now_us + retention_us)
    connection.execute(delete(inbox).where(inbox.c.id <= through_id, ~is_recent))
