"""Backup and restore. A backup of either database is a SQLite file with the same tables and its own application id."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from sqlalchemy import Connection, Table, func, select
from sqlalchemy.exc import DatabaseError

from oddhost.core.errors import InputError, OddhostError
from oddhost.core.files import replace_atomically
from oddhost.core.temporary import create_temporary_directory
from oddhost.server.store.database import Database
from oddhost.server.store.schema import metadata, records

_APPLICATION_ID = b"oddB"
_APPLICATION_ID_OFFSET = 68  # in the header of a SQLite file
_RECORD_ROWS_PER_COPY = 2_000
_OTHER_ROWS_PER_COPY = 20  # such a row may hold a whole request or checkpoint


def create_backup(database: Database, path: Path) -> int:
    """Write a consistent snapshot to `path`, even while a server is writing, and return the number of rows."""
    if path.exists() and path.stat().st_size and not _is_backup(path):
        raise InputError(str(path), "exists and is not an oddhost backup, so it will not be replaced")
    if not path.parent.is_dir():
        raise InputError(str(path.parent), "there is no such directory")
    with replace_atomically(path) as temporary_path:
        with closing(Database.from_file(temporary_path)) as backup:
            backup.migrate()
            with database.begin_snapshot() as source, backup.begin_transaction() as target:
                row_count = _copy_tables(source, target)
        with closing(sqlite3.connect(temporary_path)) as connection:
            connection.execute(f"PRAGMA application_id={int.from_bytes(_APPLICATION_ID)}")
            connection.execute("PRAGMA journal_mode=DELETE")
    return row_count


def restore_backup(database: Database, path: Path, scratch_directory: Path) -> int:
    """Copy the backup at `path` into an empty database in one transaction, and return the number of rows.

    `scratch_directory` must have space for a temporary copy of the backup.
    """
    if not _is_backup(path):
        raise InputError(str(path), "is not an oddhost backup")
    with database.begin_transaction() as target, create_temporary_directory(scratch_directory) as directory:
        if any(target.execute(select(1).select_from(table).limit(1)).first() for table in metadata.sorted_tables):
            raise OddhostError("the database is not empty; restore into a new data directory or a new database")
        # A backup from an earlier release is migrated, which must not change the original file.
        with closing(Database.from_file(Path(shutil.copyfile(path, Path(directory, "backup"))))) as backup:
            _check_integrity(backup, path)
            backup.migrate()
            with backup.begin_snapshot() as source:
                row_count = _copy_tables(source, target)
        if not database.is_sqlite:
            for table in metadata.sorted_tables:
                _advance_sequence(target, table)
    return row_count


def _is_backup(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(_APPLICATION_ID_OFFSET + len(_APPLICATION_ID))[_APPLICATION_ID_OFFSET:] == _APPLICATION_ID


def _check_integrity(backup: Database, path: Path) -> None:
    try:
        with backup.engine.connect() as connection:
            result = connection.exec_driver_sql("PRAGMA quick_check").scalar()
    except DatabaseError as error:
        result = error.orig
    if result != "ok":
        raise InputError(str(path), f"the backup is damaged: {result}")


def _copy_tables(source: Connection, target: Connection) -> int:
    row_count = 0
    for table in metadata.sorted_tables:
        batch_size = _RECORD_ROWS_PER_COPY if table is records else _OTHER_ROWS_PER_COPY
        for rows in source.execute(select(table).execution_options(yield_per=batch_size)).partitions():
            target.execute(table.insert(), [row._asdict() for row in rows])
            row_count += len(rows)
    return row_count


def _advance_sequence(connection: Connection, table: Table) -> None:
    """Move the table's id sequence past the restored rows. PostgreSQL does not do so for explicit ids."""
    if (column := table.autoincrement_column) is not None:
        connection.execute(select(func.setval(func.pg_get_serial_sequence(table.name, column.name), func.max(column))))
