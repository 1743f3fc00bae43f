"""The `shards` table: the owner and the progress of each shard.

An owner may write only while its row exists, so replacing the row fences the owner permanently.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Row, delete, insert, select, update

from oddhost.core.errors import OddhostError, UnavailableError
from oddhost.server.store.locks import build_idle_timeout_setting
from oddhost.server.store.schema import shards


class ShardFencedError(UnavailableError):
    """The shard has been assigned to another owner."""


@dataclass(frozen=True)
class ShardStatus:
    """What a shard reports periodically. The defaults describe a shard that has not reported yet."""

    processed_id: int = 0
    """The id of the last inbox request that the shard has processed."""
    processed_wall_us: int = 0
    """The wall time up to which the shard has processed all requests."""
    reported_wall_us: int = 0
    """The wall time of the report, or 0 until the shard has caught up after its start."""
    lag_seconds: float = 0
    commit_count: int = 0
    dropped: Mapping[str, int] = field(default_factory=dict)
    hosts_in_memory: int = 0
    machine_name: str | None = None


@dataclass(frozen=True)
class ShardRow:
    """A shard. `owner` is the unique name of its actor."""

    index: int
    owner: str
    status: ShardStatus


def get_shard_index(host: str, shard_count: int) -> int:
    """Return the index of the shard that evaluates `host`."""
    try:
        return zlib.crc32(host.encode()) % shard_count
    except UnicodeEncodeError:
        raise OddhostError(f"host must be valid Unicode text, got {host!r}") from None


def list_shards(connection: Connection) -> list[ShardRow]:
    """Return all shards, ordered by index."""
    rows = connection.execute(select(shards).order_by(shards.c.number))
    return [ShardRow(row.number, row.owner, _row_to_status(row)) for row in rows]


def _row_to_status(row: Row[Any]) -> ShardStatus:
    return ShardStatus(
        processed_id=row.done_id,
        processed_wall_us=row.done_wall_us,
        reported_wall_us=row.reported_wall_us,
        lag_seconds=row.status.get("lag", 0),
        commit_count=row.status.get("rounds", 0),
        dropped=row.status.get("dropped", {}),
        hosts_in_memory=row.status.get("hosts_in_memory", 0),
        machine_name=row.status.get("machine"),
    )


def save_status(connection: Connection, owner: str, status: ShardStatus) -> None:
    """Store the status that the owner of a shard reports."""
    values = {
        "done_id": status.processed_id,
        "done_wall_us": status.processed_wall_us,
        "reported_wall_us": status.reported_wall_us,
        "status": {
            "lag": status.lag_seconds,
            "rounds": status.commit_count,
            "dropped": status.dropped,
            "hosts_in_memory": status.hosts_in_memory,
            "machine": status.machine_name,
        },
    }
    connection.execute(update(shards).where(shards.c.owner == owner).values(values))


def assign_owners(connection: Connection, owners: Mapping[int, str], *, replace_all: bool = False) -> None:
    """Replace the owners of the shards with these indices, once the previous owners' transactions have ended.

    With `replace_all`, every other shard is deleted.
    """
    connection.execute(delete(shards) if replace_all else delete(shards).where(shards.c.number.in_(owners)))
    if owners:
        no_progress = {"done_id": 0, "done_wall_us": 0, "reported_wall_us": 0, "status": {}}
        rows = [{"owner": owner, "number": index, **no_progress} for index, owner in owners.items()]
        connection.execute(insert(shards), rows)


def lock_ownership(connection: Connection, owner: str) -> None:
    """Lock the owner's row until the transaction ends, or raise ShardFencedError if the row no longer exists.

    If the owner freezes in the transaction, PostgreSQL ends its session, so that its successor is not blocked.
    """
    query = select(shards.c.owner, build_idle_timeout_setting()).where(shards.c.owner == owner)
    if connection.execute(query.with_for_update(read=True, key_share=True)).first() is None:
        raise ShardFencedError(f"{owner} no longer owns its shard")
