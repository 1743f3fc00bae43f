"""The `cursors` table: the positions of the pollers."""

from collections.abc import Mapping

from sqlalchemy import Connection, select

from oddhost.server.store.database import upsert
from oddhost.server.store.schema import cursors


def load_cursors(connection: Connection) -> dict[str, int]:
    """Return the time of each cursor in microseconds, by name."""
    return dict(connection.execute(select(cursors.c.name, cursors.c.time_us)).all())


def save_cursors(connection: Connection, times_us: Mapping[str, int]) -> None:
    """Insert or update cursors, given as times by key."""
    upsert(connection, cursors, [{"name": name, "time_us": time_us} for name, time_us in times_us.items()])
