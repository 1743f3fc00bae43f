"""PostgreSQL advisory locks and their keys. SQLite serves one process, which locks the data directory instead."""

import threading
from contextlib import suppress
from enum import IntEnum

from sqlalchemy import ColumnElement, Connection, Engine, func, select, text
from sqlalchemy.exc import DBAPIError

_MAX_IDLE_IN_TRANSACTION = "60s"
_SELECT_HOLDER_PID = text(
    "select pid from pg_locks join pg_database on pg_database.oid = pg_locks.database"
    " where locktype = 'advisory' and granted and classid = 0 and objid = :key and datname = current_database()"
)


class LockKey(IntEnum):
    """The keys of all advisory locks. Different releases must exclude each other, so the values never change."""

    SERVER = int.from_bytes(b"oddh")
    """Held exclusively by a single server, and shared by the API processes of a cluster."""
    SUPERVISOR = int.from_bytes(b"oddk")
    """Held by the API process that supervises the shards."""
    INBOX = int.from_bytes(b"oddi")
    """Serializes the inserts into the inbox of a cluster."""
    MIGRATION = int.from_bytes(b"oddm")
    """Serializes schema migrations."""
    SHARD_ASSIGNMENT = int.from_bytes(b"odds")
    """Serializes changes of the shards' owners."""
    CAPACITY = int.from_bytes(b"oddv")
    """Serializes the placement decisions that allocate the free capacity of hosts."""


def acquire_transaction_lock(
    connection: Connection, key: LockKey, *, timeout_seconds: int | None = None, terminate_if_idle: bool = False
) -> None:
    """Wait for an exclusive lock that lasts until the transaction ends. On SQLite, do nothing.

    Parameters
    ----------
    connection : Connection
        The connection whose transaction holds the lock.
    key : LockKey
        The lock to acquire.
    timeout_seconds : int, optional
        The longest wait for any lock in the rest of the transaction. By default there is no limit.
    terminate_if_idle : bool, default=False
        Whether PostgreSQL ends the session, and so releases the lock, if this process freezes in the transaction.
    """
    if connection.dialect.name == "sqlite":
        return
    if timeout_seconds is not None:
        connection.execute(select(func.set_config("lock_timeout", f"{timeout_seconds}s", True)))
    settings = [build_idle_timeout_setting()] if terminate_if_idle else []
    connection.execute(select(*settings, func.pg_advisory_xact_lock(key.value)))


def build_idle_timeout_setting() -> ColumnElement[str]:
    """Build the expression that, once selected, makes PostgreSQL end the session if its transaction stays idle."""
    return func.set_config("idle_in_transaction_session_timeout", _MAX_IDLE_IN_TRANSACTION, True)


class SessionLock:
    """An advisory lock on a dedicated connection. It ends with that connection, so an outage releases it.

    Parameters
    ----------
    engine : Engine
        The source of the connection.
    key : LockKey
        The lock to acquire.
    is_shared : bool, default=False
        Whether other sessions may hold the lock in shared mode too.
    retry_after_conflict : bool, default=False
        Whether to keep trying after another session was found holding the lock. A server must not: once another server
        has written, the state in this one's memory is out of date.
    """

    def __init__(
        self, engine: Engine, key: LockKey, *, is_shared: bool = False, retry_after_conflict: bool = False
    ) -> None:
        self._engine = engine
        self._key = key.value
        self._try_lock = (func.pg_try_advisory_lock_shared if is_shared else func.pg_try_advisory_lock)(self._key)
        self._retry_after_conflict = retry_after_conflict
        self._thread_lock = threading.Lock()
        self._connection: Connection | None = None
        self._backend_pid: int | None = None
        self._is_permanently_lost = False

    def try_acquire(self) -> bool:
        """Return whether the lock is held, after acquiring it again if its connection was lost."""
        with self._thread_lock:
            if self._connection:
                with suppress(DBAPIError):
                    return bool(self._connection.scalar(select(1)))
                self.close()
            if self._is_permanently_lost:
                return False
            self._connection = self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")
            is_acquired = False
            try:
                is_acquired = self._request_lock(self._connection)
            finally:
                if not is_acquired:
                    self.close()
            return is_acquired

    def close(self) -> None:
        """Release the lock."""
        if self._connection:
            self._connection.invalidate()  # returned to the pool, the connection would keep the lock
            self._connection.close()
            self._connection = None

    def _request_lock(self, connection: Connection) -> bool:
        is_acquired, backend_pid = connection.execute(select(self._try_lock, func.pg_backend_pid())).one()
        if is_acquired:
            self._backend_pid = backend_pid
        elif not self._retry_after_conflict:
            # After a network failure, the holder may be this object's own previous session.
            holder_pid = connection.scalar(_SELECT_HOLDER_PID, {"key": self._key})
            self._is_permanently_lost = holder_pid not in (None, self._backend_pid)
        return bool(is_acquired)
