"""The `checkpoints` table: the last saved state of each host's detector."""

from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection, delete, select

from oddhost.server.store.database import upsert
from oddhost.server.store.schema import checkpoints


class Checkpoint(NamedTuple):
    """A detector's compressed `state` after the records up to and including `through_us`."""

    host: str
    through_us: int
    state: bytes


def get_checkpoint(connection: Connection, host: str) -> Checkpoint | None:
    """Return a host's checkpoint, if it has one."""
    query = select(*checkpoints.c["host", "through_us", "state"]).where(checkpoints.c.host == host)
    row = connection.execute(query).first()
    return Checkpoint(*row) if row else None


def save_checkpoints(connection: Connection, rows: Iterable[Checkpoint]) -> None:
    """Insert checkpoints, replacing those of the same hosts."""
    values = [{"host": row.host, "through_us": row.through_us, "state": row.state} for row in rows]
    upsert(connection, checkpoints, values)


def delete_checkpoint_after(connection: Connection, host: str, time_us: int) -> None:
    """Delete a host's checkpoint if it includes records after `time_us`."""
    connection.execute(delete(checkpoints).where(checkpoints.c.host == host, checkpoints.c.through_us > time_us))
