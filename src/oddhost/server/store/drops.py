"""The totals of dropped values by host and reason, and the inbox position up to which they are counted."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, delete, exists, func, select
from sqlalchemy.dialects import postgresql, sqlite

from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY
from oddhost.server.store.database import insert_missing, upsert
from oddhost.server.store.schema import drop_watermarks, drops, hosts

NO_HOST = ""
"""The `host` of the drops that have no usable host name, or that exceed `MAX_UNKNOWN_HOSTS`."""
MAX_UNKNOWN_HOSTS = 100
"""The number of hosts without any stored record whose drops are kept by name."""
UNKNOWN_HOST_RETENTION_US = SECONDS_PER_DAY * MICROSECONDS_PER_SECOND
"""How long after its last drop a row is kept if its host is not in `hosts`. Other rows last as long as their host."""

_NAMES_PER_QUERY = 500
_IS_UNKNOWN_HOST = ~exists().where(hosts.c.name == drops.c.host)


class DropTotal(NamedTuple):
    """A row of the `drops` table."""

    host: str
    reason: str
    value_count: int
    last_wall_us: int


class DropWatermark(NamedTuple):
    """The last inbox request, and the wall time, up to which a worker's drops are stored."""

    processed_id: int
    processed_wall_us: int


def add_drops(
    connection: Connection, counts: Mapping[tuple[str, str], int], now_us: int, is_own_host: Callable[[str], bool]
) -> None:
    """Add `counts`, by host and reason, to the totals. `is_own_host` saves the lookup of the caller's own hosts."""
    excess_names = _find_excess_hosts(connection, {host for host, _ in counts if host and not is_own_host(host)})
    totals = Counter[tuple[str, str]]()
    for (host, reason), value_count in counts.items():
        totals[NO_HOST if host in excess_names else host, reason] += value_count
    statement = sqlite.insert(drops) if connection.dialect.name == "sqlite" else postgresql.insert(drops)
    updates = {"value_count": drops.c.value_count + statement.excluded.value_count, "last_wall_us": now_us}
    # Sorted, so that shards lock the rows that they share in the same order.
    rows = [DropTotal(*key, value_count, now_us)._asdict() for key, value_count in sorted(totals.items())]
    connection.execute(statement.on_conflict_do_update(index_elements=["host", "reason"], set_=updates), rows)


def _find_excess_hosts(connection: Connection, names: set[str]) -> set[str]:
    """Return those of `names` that are not in `hosts`, and for which `MAX_UNKNOWN_HOSTS` leaves no room."""
    sorted_names, unknown_names = sorted(names), set(names)
    for start in range(0, len(names), _NAMES_PER_QUERY):
        query = select(hosts.c.name).where(hosts.c.name.in_(sorted_names[start : start + _NAMES_PER_QUERY]))
        unknown_names.difference_update(connection.scalars(query))
    if not unknown_names:
        return unknown_names
    stored_names = set(connection.scalars(select(drops.c.host).where(_IS_UNKNOWN_HOST, drops.c.host != NO_HOST)))
    return set(sorted(unknown_names - stored_names)[max(MAX_UNKNOWN_HOSTS - len(stored_names), 0) :])


def delete_expired_drops(connection: Connection, now_us: int) -> None:
    """Delete the expired rows of hosts that are not in `hosts`, including those dated ahead by a clock step."""
    is_expired = func.abs(drops.c.last_wall_us - now_us) > UNKNOWN_HOST_RETENTION_US
    # A row that another shard has locked is skipped, because waiting for it could deadlock.
    expired = select(drops.c.host, drops.c.reason).where(is_expired, _IS_UNKNOWN_HOST).with_for_update(skip_locked=True)
    for host, reason in connection.execute(expired).all():
        connection.execute(delete(drops).where(drops.c.host == host, drops.c.reason == reason))


def list_host_drops(connection: Connection, names: Collection[str]) -> dict[str, list[DropTotal]]:
    """Return the totals of each of these hosts that has any, the most recent first."""
    totals_by_host: dict[str, list[DropTotal]] = {}
    query = select(drops).where(drops.c.host.in_(names)).order_by(drops.c.last_wall_us.desc(), drops.c.reason)
    for row in connection.execute(query):
        totals_by_host.setdefault(row.host, []).append(DropTotal(*row))
    return totals_by_host


def list_unknown_host_drops(connection: Connection) -> list[DropTotal]:
    """Return the totals that belong to no host in `hosts`, the most recent first."""
    query = select(drops).where(_IS_UNKNOWN_HOST).order_by(drops.c.last_wall_us.desc(), drops.c.host, drops.c.reason)
    return [DropTotal(*row) for row in connection.execute(query)]


def list_recent_drops(connection: Connection, *, excluded_reasons: Collection[str], limit: int) -> list[DropTotal]:
    """Return the `limit` most recently updated totals that have a host name."""
    query = select(drops).where(drops.c.host != NO_HOST, drops.c.reason.not_in(excluded_reasons))
    query = query.order_by(drops.c.last_wall_us.desc(), drops.c.host, drops.c.reason).limit(limit)
    return [DropTotal(*row) for row in connection.execute(query)]


def list_drops_since_evaluation(connection: Connection, min_delay_us: int) -> list[DropTotal]:
    """Return the totals whose last drop came more than `min_delay_us` after their host's last evaluated value."""
    query = select(drops).outerjoin(hosts, hosts.c.name == drops.c.host)
    is_after_evaluation = drops.c.last_wall_us > func.coalesce(hosts.c.evaluated_wall_us, 0) + min_delay_us
    return [DropTotal(*row) for row in connection.execute(query.where(drops.c.host != NO_HOST, is_after_evaluation))]


def get_watermark(connection: Connection, shard: tuple[int, int]) -> DropWatermark:
    """Return the watermark of `shard`, an index and a shard count. After resharding, that is the furthest old one."""
    index, count = shard
    columns = drop_watermarks.c
    query = select(columns.processed_id, columns.processed_wall_us)
    query = query.where((columns.shard_index == index) | (columns.shard_count != count))
    row = connection.execute(query.order_by(columns.processed_id.desc()).limit(1)).first()
    return DropWatermark(*row) if row else DropWatermark(0, 0)


def reshard_watermarks(connection: Connection, shard_count: int, watermark: DropWatermark) -> None:
    """Delete the watermarks of other shard counts, and give `watermark` to each current shard that has none."""
    if connection.execute(delete(drop_watermarks).where(drop_watermarks.c.shard_count != shard_count)).rowcount:
        rows = [_watermark_to_row((index, shard_count), watermark) for index in range(shard_count)]
        insert_missing(connection, drop_watermarks, rows)


def save_watermark(connection: Connection, shard: tuple[int, int], watermark: DropWatermark) -> None:
    """Replace the watermark of `shard`, an index and a shard count."""
    upsert(connection, drop_watermarks, [_watermark_to_row(shard, watermark)])


def _watermark_to_row(shard: tuple[int, int], watermark: DropWatermark) -> dict[str, int]:
    return {"shard_index": shard[0], "shard_count": shard[1], **watermark._asdict()}
