"""Detect that the database refuses writes although it answers queries, as on a full disk, and that it has recovered."""

import os
import sqlite3
import threading
import time
import uuid
from contextlib import suppress

from sqlalchemy import delete, event, insert
from sqlalchemy.engine import ExceptionContext

from oddhost.core.errors import UnavailableError
from oddhost.server.store.database import Database
from oddhost.server.store.schema import write_probes

_SQLITE_WRITE_ERROR_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY)
_POSTGRESQL_WRITE_ERROR_CODES = ("53100", "58030", "25006")  # disk full, I/O error, read-only transaction
_PROBE_BYTES = 1_000_000
"""Small writes can succeed on a full disk, in pages that are already allocated, so they prove nothing."""
_MIN_PROBE_INTERVAL_SECONDS = 1.0


class WriteHealth:
    """Observes the errors of all connections of `database`. Any thread may call it.

    After a failed write, only a successful probe restores the health. Waiting for the next request would not do,
    because a load balancer sends none to an unhealthy server.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._is_failing = False
        self._next_probe_time = 0.0
        self._probe_lock = threading.Lock()
        event.listen(database.engine, "handle_error", self._handle_error)

    @property
    def is_failing(self) -> bool:
        """Whether a write has failed, and no probe has succeeded since."""
        return self._is_failing

    def check_writable(self) -> bool:
        """Return whether writes succeed. While they fail, this probes the database at most once a second."""
        if self._is_failing and time.monotonic() >= self._next_probe_time and self._probe_lock.acquire(blocking=False):
            try:
                with suppress(UnavailableError):
                    self._write_probe()
                    self._is_failing = False
            finally:
                self._next_probe_time = time.monotonic() + _MIN_PROBE_INTERVAL_SECONDS
                self._probe_lock.release()
        return not self._is_failing

    def _write_probe(self) -> None:
        # The data is random, because PostgreSQL compresses it, and is committed, because SQLite buffers it until then.
        with self._database.begin_transaction() as connection:
            connection.execute(insert(write_probes).values(id=uuid.uuid4().hex, data=os.urandom(_PROBE_BYTES)))
        with self._database.begin_transaction() as connection:
            connection.execute(delete(write_probes))

    def _handle_error(self, context: ExceptionContext) -> None:
        error = context.original_exception
        sqlite_code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # the higher bits are the extended code
        if (
            sqlite_code in _SQLITE_WRITE_ERROR_CODES
            or getattr(error, "sqlstate", None) in _POSTGRESQL_WRITE_ERROR_CODES
        ):
            self._is_failing = True
