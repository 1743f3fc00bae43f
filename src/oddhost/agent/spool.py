"""The spool: a durable queue, of bounded size, of the records that the server has not yet acknowledged."""

import os
import sqlite3
import threading
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from oddhost.agent.log import DeduplicatingLogger, LogFunction
from oddhost.core.errors import InputError
from oddhost.core.text import format_count

_APPLICATION_ID = 0x6F646473
# Records matter most when the disk is full, so this much is queued in memory while the file cannot be written.
_MAX_UNSAVED_BYTES = 4_000_000
_SETUP_SQL = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA wal_autocheckpoint = 64;
    PRAGMA journal_size_limit = 300000;
    PRAGMA cache_size = 64;
    BEGIN;
    PRAGMA application_id = {_APPLICATION_ID};
    CREATE TABLE IF NOT EXISTS records (number INTEGER PRIMARY KEY, body BLOB NOT NULL);
    COMMIT;
"""


class SpoolEntry(NamedTuple):
    """A serialized record and its position in the queue."""

    sequence_number: int
    body: bytes


def get_default_spool_path() -> Path:
    """Return `oddhost/spool.db` in the user's XDG state directory."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "oddhost", "spool.db")


class Spool:
    """A first-in, first-out queue in a SQLite file. One thread may append while another reads and removes.

    Parameters
    ----------
    path : Path
        The file, which is created if necessary and is locked until `close`.
    max_bytes : int
        The file size above which the oldest records are dropped.
    log : callable
        Receives warnings about dropped records and write failures.
    """

    def __init__(self, path: Path, max_bytes: int, log: LogFunction) -> None:
        self.path = path
        self._max_bytes = max_bytes
        self._log = log
        self._failure_logger = DeduplicatingLogger(log, "The spool can be written again.")
        self._lock = threading.Lock()
        self._unsaved_entries: deque[SpoolEntry] = deque()  # compressed, as in the file
        self._dropped_count = 0
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(mode=0o600)
        with self._wrap_database_errors():
            self._database = sqlite3.connect(path, timeout=0, check_same_thread=False)
            try:
                self._lock_and_initialize()
            except BaseException:
                self._database.close()
                raise
            first, last = self._database.execute("SELECT min(number), max(number) FROM records").fetchone()
        # The queue holds the sequence numbers after the first of these, up to and including the second.
        self._last_removed_number: int = (first or 1) - 1
        self._last_appended_number: int = last or 0

    def __len__(self) -> int:
        return self._last_appended_number - self._last_removed_number

    def append(self, body: bytes) -> None:
        """Add a serialized record, and drop the oldest ones if the spool is full."""
        with self._lock:
            self._last_appended_number += 1
            self._unsaved_entries.append(SpoolEntry(self._last_appended_number, zlib.compress(body)))
            self._save_changes()

    def read_oldest(self, max_count: int, max_bytes: int, after: int = 0) -> list[SpoolEntry]:
        """Return the oldest entries with a sequence number above `after`, without removing them.

        Reading stops at `max_count` entries, or with the entry that brings their total size to `max_bytes`.
        """
        entries: list[SpoolEntry] = []
        total_bytes = 0
        with self._lock, self._wrap_database_errors():
            after = max(after, self._last_removed_number)
            query = "SELECT number, body FROM records WHERE number > ? ORDER BY number"
            unsaved_entries = (entry for entry in self._unsaved_entries if entry.sequence_number > after)
            with closing(self._database.execute(query, (after,))) as saved_entries:
                for sequence_number, compressed_body in chain(saved_entries, unsaved_entries):
                    entries.append(SpoolEntry(sequence_number, zlib.decompress(compressed_body)))
                    total_bytes += len(entries[-1].body)
                    if len(entries) == max_count or total_bytes >= max_bytes:
                        break
        return entries

    def remove_through(self, sequence_number: int) -> None:
        """Remove every entry up to and including `sequence_number`."""
        with self._lock:
            self._mark_removed_through(sequence_number)
            self._save_changes()
            self._log_dropped_count()

    def close(self) -> None:
        """Save what can be saved, log what is lost, and release the file."""
        with self._lock:
            self._save_changes()
            self._dropped_count += len(self._unsaved_entries)
            self._log_dropped_count()
            self._database.close()

    def _lock_and_initialize(self) -> None:
        # The operating system releases the lock when the process ends, even if it is killed.
        self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
        if self._read_pragma("application_id") != _APPLICATION_ID and self._read_pragma("schema_version"):
            raise InputError(str(self.path), "exists, and is not a spool; choose another with --spool")
        self._database.executescript(_SETUP_SQL)

    def _save_changes(self) -> None:
        """Write the removals and additions in one transaction. If that fails, they stay pending in memory."""
        try:
            with self._database:
                self._database.execute("DELETE FROM records WHERE number <= ?", (self._last_removed_number,))
                self._database.executemany("INSERT INTO records VALUES (?, ?)", self._unsaved_entries)
                last_evicted_number = self._evict_oldest()
        except sqlite3.Error as error:
            self._failure_logger.report_failure(f"{self.path}: {error}; records are queued in memory instead")
            if sum(len(entry.body) for entry in self._unsaved_entries) > _MAX_UNSAVED_BYTES:
                self._drop_through(self._unsaved_entries[0].sequence_number)
        else:
            self._failure_logger.report_success()
            self._unsaved_entries.clear()
            self._drop_through(last_evicted_number)

    def _evict_oldest(self) -> int:
        """Delete the oldest rows, but never the newest, until the rest fit. Returns the last deleted number."""
        number, max_pages = self._last_removed_number, self._max_bytes // self._read_pragma("page_size")
        while number + 1 < self._last_appended_number and self._count_used_pages() > max_pages:
            number += 1
            self._database.execute("DELETE FROM records WHERE number = ?", (number,))
        return number

    def _drop_through(self, sequence_number: int) -> None:
        if sequence_number > self._last_removed_number:
            if not self._dropped_count:
                self._log(f"warning: the spool {self.path} is full; dropping its oldest records")
            self._dropped_count += sequence_number - self._last_removed_number
            self._mark_removed_through(sequence_number)

    def _mark_removed_through(self, sequence_number: int) -> None:
        self._last_removed_number = max(self._last_removed_number, sequence_number)
        while self._unsaved_entries and self._unsaved_entries[0].sequence_number <= sequence_number:
            self._unsaved_entries.popleft()

    def _log_dropped_count(self) -> None:
        if self._dropped_count:
            self._log(f"warning: dropped {format_count(self._dropped_count, 'record')} because the spool was full")
        self._dropped_count = 0

    def _count_used_pages(self) -> int:
        return self._read_pragma("page_count") - self._read_pragma("freelist_count")

    def _read_pragma(self, name: str) -> int:
        return int(self._database.execute(f"PRAGMA {name}").fetchone()[0])

    @contextmanager
    def _wrap_database_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, zlib.error) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise InputError(str(self.path), "another agent is using this spool; give each its own") from None
            cause = f"cannot be used as a spool ({error}); move it away, or choose another with --spool"
            raise InputError(str(self.path), cause) from None
