"""Connections, transactions and schema migration for SQLite and PostgreSQL."""

import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Table, create_engine, event, make_url
from sqlalchemy import Connection as Connection
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import (
    ArgumentError,
    DatabaseError,
    DataError,
    IntegrityError,
    InterfaceError,
    InternalError,
    OperationalError,
)
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from oddhost.core.errors import OddhostError, UnavailableError
from oddhost.server.store.locks import LockKey, SessionLock, acquire_transaction_lock

_CONNECT_TIMEOUT_SECONDS = 10
_SERVER_LOCK_MESSAGE = "another oddhost is serving from this database"
_UNESCAPED_AT_IN_PASSWORD = re.compile(r"://[^:/]*:[^@]*@[^=]*@")


class WriteRejectedError(Exception):
    """The database rejected a value or a constraint failed, so the same write would fail again."""


class Database:
    """A connection pool for one database. Errors that may be temporary are raised as UnavailableError.

    Parameters
    ----------
    url : str or URL
        The address of a SQLite file or of a PostgreSQL database.
    fence : callable, optional
        Runs first in each write transaction, and raises to forbid it.
    """

    def __init__(self, url: str | URL, *, fence: Callable[[Connection], None] | None = None) -> None:
        parsed_url = _parse_url(url)
        self.is_sqlite = parsed_url.get_backend_name() == "sqlite"
        if self.is_sqlite:
            # SQLite would create it readable by everyone. Its other files inherit this file's mode.
            Path(str(parsed_url.database)).touch(0o600)
        self.engine = create_engine(
            parsed_url if self.is_sqlite else parsed_url.set(drivername="postgresql+psycopg"),
            connect_args={"timeout" if self.is_sqlite else "connect_timeout": _CONNECT_TIMEOUT_SECONDS},
            pool_pre_ping=not self.is_sqlite,
            pool_size=10,
            max_overflow=40,
            pool_timeout=_CONNECT_TIMEOUT_SECONDS,
            hide_parameters=True,
        )
        event.listen(self.engine, "connect", _configure_sqlite if self.is_sqlite else _configure_postgresql)
        self._fence = fence
        self._server_lock: SessionLock | None = None
        # SQLite allows one writer at a time, and without this lock the others would poll.
        self._write_lock = threading.Lock() if self.is_sqlite else nullcontext()

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Open the SQLite database at `path`."""
        return cls(make_sqlite_url(path))

    @contextmanager
    def hold_server_lock(self, *, is_shared: bool = False) -> Iterator[None]:
        """Exclude other servers from a PostgreSQL database; with `is_shared`, only those that do not share the lock.

        On SQLite this does nothing, because the lock on the data directory has the same effect.
        """
        if self.is_sqlite:
            yield
            return
        with closing(SessionLock(self.engine, LockKey.SERVER, is_shared=is_shared)) as lock:
            with translate_outage_errors():
                if not lock.try_acquire():
                    raise OddhostError(_SERVER_LOCK_MESSAGE)
            self._server_lock = lock
            try:
                yield
            finally:
                self._server_lock = None

    @contextmanager
    def open_connection(self) -> Iterator[Connection]:
        """Provide a connection for reading. Nothing is committed."""
        with translate_outage_errors(), self.engine.connect() as connection:
            yield connection

    @contextmanager
    def begin_snapshot(self) -> Iterator[Connection]:
        """Provide a connection on which every query sees the database as the first query did."""
        with self.open_connection() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextmanager
    def begin_transaction(self) -> Iterator[Connection]:
        """Provide a connection for one write transaction, which is durable once the block ends."""
        with translate_outage_errors(), self._write_lock, self.engine.begin() as connection:
            if self._server_lock and not self._server_lock.try_acquire():
                raise UnavailableError(_SERVER_LOCK_MESSAGE)
            if self._fence:
                self._fence(connection)
            yield connection

    def migrate(self) -> None:
        """Create the tables, or upgrade them to the current schema."""
        try:
            with self.begin_transaction() as connection:
                if self.is_sqlite:  # its driver starts no transaction for schema changes
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                acquire_transaction_lock(connection, LockKey.MIGRATION)  # a cluster's processes may start together
                command.upgrade(make_alembic_config(connection), "head")
        except CommandError:
            raise OddhostError("the database was written by a later oddhost; upgrade this one") from None
        except DatabaseError as error:  # a file that is not a database, or a user who may not create tables
            raise OddhostError(_describe_database_error(error)) from None

    def close(self) -> None:
        self.engine.dispose()


def _parse_url(url: str | URL) -> URL:
    """Validate a database URL. The messages never quote it, because it may contain a password."""
    try:
        parsed_url = make_url(url)
    except (ArgumentError, ValueError):
        raise OddhostError("the database URL should look like postgresql://user:password@host/name") from None
    backend = parsed_url.get_backend_name()
    if backend == "sqlite":
        if parsed_url.database in (None, "", ":memory:"):
            raise OddhostError("a SQLite database must be a file, as in sqlite:////var/lib/oddhost/oddhost.db")
    elif backend not in ("postgresql", "postgres"):
        raise OddhostError(f"the database must be SQLite or PostgreSQL, not {backend}")
    elif _UNESCAPED_AT_IN_PASSWORD.search(str(url)):  # the rest of the password would be logged as the host
        raise OddhostError("write an @ in the database's password as %40")
    elif not find_spec("psycopg"):
        raise OddhostError("PostgreSQL needs the `postgres` extra: pip install 'oddhost[postgres]'")
    return parsed_url


def make_sqlite_url(path: Path) -> URL:
    """Return the SQLAlchemy URL of a SQLite file."""
    return URL.create("sqlite", database=str(path))


def make_alembic_config(connection: Connection) -> Config:
    """Create the configuration with which Alembic's commands run on `connection`."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    return config


def _configure_sqlite(connection: Any, _: object) -> None:
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "journal_size_limit=67108864", "cache_size=-32000"):
        connection.execute(f"PRAGMA {pragma}")


def _configure_postgresql(connection: Any, _: object) -> None:
    """Shorten the TCP timeouts. By default, PostgreSQL keeps the locks of a client that lost power for two hours."""
    connection.execute(
        "set tcp_keepalives_idle = 10; set tcp_keepalives_interval = 5; set tcp_keepalives_count = 4;"
        " set tcp_user_timeout = '30s'"
    )
    connection.commit()


@contextmanager
def translate_outage_errors() -> Iterator[None]:
    """Raise UnavailableError for the database errors that may be temporary.

    PostgreSQL reports an InternalError when it is read-only, and when it has ended an idle transaction.
    """
    try:
        yield
    except (OperationalError, InterfaceError, InternalError, PoolTimeoutError) as error:
        raise UnavailableError(_describe_database_error(error)) from error


@contextmanager
def translate_rejection_errors() -> Iterator[None]:
    """Raise WriteRejectedError for the database errors that the written values cause."""
    try:
        yield
    except (DataError, IntegrityError) as error:
        raise WriteRejectedError(str(error.orig)) from error


def _describe_database_error(error: Exception) -> str:
    return "the database cannot be used: " + str(getattr(error, "orig", error)).partition("\n")[0]


def upsert(
    connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]], *, keep: Sequence[str] = ()
) -> None:
    """Insert rows. Where the primary key exists, update all columns except those named in `keep`."""
    if rows:
        statement = _build_insert(connection, table)
        key_names = [column.name for column in table.primary_key]
        updates = {name: statement.excluded[name] for name in rows[0] if name not in (*key_names, *keep)}
        connection.execute(statement.on_conflict_do_update(index_elements=key_names, set_=updates), rows)


def insert_missing(connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """Insert the rows that violate no unique constraint, and skip the others."""
    if rows:
        connection.execute(_build_insert(connection, table).on_conflict_do_nothing(), rows)


def _build_insert(connection: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)
