"""The `senders` table: the Prometheus senders of each instance, with their host names."""

import json
from collections.abc import Callable, Mapping

from sqlalchemy import Connection, delete, select, update

from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY
from oddhost.server.store.database import Database, insert_missing
from oddhost.server.store.hosts import list_host_names
from oddhost.server.store.schema import senders
from oddhost.sources.prometheus.senders import StoredSenders

_MIN_RETENTION_US = SECONDS_PER_DAY * MICROSECONDS_PER_SECOND  # a host's row is written after its sender's


class DatabaseSenderStore:
    """The `SenderStore` that the poller and all shards share. The first to save a version of an instance wins."""

    def __init__(self, database: Database, clock: Callable[[], int]) -> None:
        self._database = database
        self._clock = clock

    def load_senders(self) -> dict[str, StoredSenders]:
        """Delete the instances whose hosts have all expired, and return the senders of the others."""
        with self._database.open_connection() as connection:
            host_names, rows = set(list_host_names(connection)), connection.execute(select(senders)).all()
        cutoff_us = self._clock() - _MIN_RETENTION_US
        expired_versions = {
            row.instance: row.version
            for row in rows
            if row.updated_wall_us < cutoff_us
            and host_names.isdisjoint(sender["host"] for sender in json.loads(row.state))
        }
        if expired_versions:
            with self._database.begin_transaction() as connection:
                for instance, version in sorted(expired_versions.items()):
                    connection.execute(delete(senders).filter_by(instance=instance, version=version))
        return {
            row.instance: StoredSenders(row.version, row.state) for row in rows if row.instance not in expired_versions
        }

    def save_senders(self, updates: Mapping[str, StoredSenders]) -> dict[str, StoredSenders]:
        """Save each update whose version follows the stored one, and return the stored senders of the others."""
        now_us = self._clock()
        with self._database.begin_transaction() as connection:
            results = {
                instance: _compare_and_swap(connection, instance, new_senders, now_us)
                for instance, new_senders in sorted(updates.items())  # one lock order, so that shards do not deadlock
            }
        return {instance: stored for instance, stored in results.items() if stored}


def _compare_and_swap(
    connection: Connection, instance: str, new_senders: StoredSenders, now_us: int
) -> StoredSenders | None:
    """Write `new_senders` and return None, or return the stored senders if their version is not the previous one."""
    previous_version = new_senders.version - 1
    row = {"instance": instance, "state": new_senders.state, "updated_wall_us": now_us}
    insert_missing(connection, senders, [row | {"version": previous_version}])
    statement = update(senders).filter_by(instance=instance, version=previous_version)
    if connection.execute(statement.values(row | {"version": new_senders.version})).rowcount:
        return None
    query = select(senders.c.version, senders.c.state).filter_by(instance=instance)
    return StoredSenders(*connection.execute(query).one())
