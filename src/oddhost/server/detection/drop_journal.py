"""Store and log a worker's dropped values, once each, although the inbox is replayed after a restart."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from oddhost.core.text import format_count
from oddhost.core.time import MICROSECONDS_PER_SECOND, NEVER_US
from oddhost.report.drop_reasons import get_drop_reason
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.inbox_reader import InboxPage
from oddhost.server.ingest.reorder_buffer import is_valid_name
from oddhost.server.store import drops
from oddhost.server.store.database import Connection
from oddhost.server.store.drops import NO_HOST, DropWatermark

LOG_INTERVAL_US = 300 * MICROSECONDS_PER_SECOND
"""Each reason is logged at most once in this time."""
_EXPIRY_INTERVAL_US = 600 * MICROSECONDS_PER_SECOND
_MAX_LOGGED_HOSTS = 3

logger = logging.getLogger(__name__)


class DropJournal:
    """Writes the unsaved counts of a `DropCounter` in the worker's transactions, together with a watermark.

    Parameters
    ----------
    connection : Connection
        Used once, to read the stored watermark.
    dropped : DropCounter
        The worker's counter.
    shard : tuple of (int, int)
        The worker's shard index and the number of shards.
    """

    def __init__(self, connection: Connection, dropped: DropCounter, shard: tuple[int, int]) -> None:
        self._dropped = dropped
        self._shard = shard
        self._initial_watermark = drops.get_watermark(connection, shard)
        self._has_committed = False
        self._unconfirmed_watermark: DropWatermark | None = None
        """That of a transaction whose commit has not been confirmed."""
        self._last_expiry_us = NEVER_US
        self._log = DropLog()

    def iter_replay_pages(self, pages: Iterable[InboxPage], now_us: int) -> Iterator[InboxPage]:
        """Yield the stored pages, and mute the counter while the caller processes those that were counted before."""
        processed_id, processed_wall_us = self._initial_watermark
        remaining_pages, first_uncounted_pages = iter(pages), []
        self._dropped.is_muted = True
        for page in remaining_pages:
            counted_entries = [entry for entry in page.entries if entry.id <= processed_id]
            if counted_entries:
                yield InboxPage(counted_entries, counted_entries[-1].arrived_us)
            if uncounted_entries := page.entries[len(counted_entries) :]:
                first_uncounted_pages.append(page._replace(entries=uncounted_entries))
                now_us = uncounted_entries[0].arrived_us
                break
        if processed_id:
            # This round releases the buffered samples whose timeouts had expired before the restart.
            yield InboxPage([], min(processed_wall_us, now_us))
        self._dropped.is_muted = False
        yield from chain(first_uncounted_pages, remaining_pages)

    def needs_commit(self, now_us: int) -> bool:
        """Return whether there are unsaved counts, or expired rows should be deleted."""
        return bool(self._dropped.unsaved) or self._is_expiry_due(now_us)

    def write(self, connection: Connection, processed_id: int, now_us: int, is_own_host: Callable[[str], bool]) -> None:
        """Write the unsaved counts of the requests up to `processed_id`. Call `confirm_commit` after the commit."""
        if self._dropped.is_muted:
            return
        watermark = DropWatermark(processed_id, now_us)
        # A commit may have succeeded although the connection was lost before its confirmation.
        if watermark == self._unconfirmed_watermark and watermark == drops.get_watermark(connection, self._shard):
            return
        if not self._has_committed:
            drops.reshard_watermarks(connection, self._shard[1], self._initial_watermark)
        drops.save_watermark(connection, self._shard, watermark)
        if counts := self._get_unsaved_counts():
            drops.add_drops(connection, counts, now_us, is_own_host)
        if self._is_expiry_due(now_us):
            drops.delete_expired_drops(connection, now_us)
        self._unconfirmed_watermark = watermark

    def confirm_commit(self, now_us: int) -> None:
        """Discard the counts that the last `write` stored, and log them if that is due."""
        if self._dropped.is_muted:
            return
        self._log.log_counts(self._get_unsaved_counts(), now_us)
        self._dropped.unsaved.clear()
        self._has_committed, self._unconfirmed_watermark = True, None
        if self._is_expiry_due(now_us):
            self._last_expiry_us = now_us

    def _is_expiry_due(self, now_us: int) -> bool:
        return not self._dropped.is_muted and abs(now_us - self._last_expiry_us) >= _EXPIRY_INTERVAL_US

    def _get_unsaved_counts(self) -> Mapping[tuple[str, str], int]:
        counts = Counter[tuple[str, str]]()
        for (host, reason), value_count in self._dropped.unsaved.items():
            counts[get_stored_host_name(host), reason] += value_count
        return counts


def get_stored_host_name(host: str | None) -> str:
    """Return `host`, or `NO_HOST` if it is None or cannot be stored."""
    return host if host and is_valid_name(host) else NO_HOST


@dataclass
class _PendingLine:
    host_names: set[str]
    """At most one more than `_MAX_LOGGED_HOSTS`."""
    value_count: int = 0


class DropLog:
    """Logs each reason at once, and then at most every `LOG_INTERVAL_US` with the count since its last line."""

    def __init__(self) -> None:
        self._pending_lines: dict[str, _PendingLine] = {}
        self._last_logged_us: dict[str, int] = {}
        self._totals = Counter[str]()
        self._lock = threading.Lock()

    def get_totals(self) -> Counter[str]:
        """Return the number of values passed to `log_counts`, by reason."""
        with self._lock:
            return self._totals.copy()

    def log_counts(self, counts: Mapping[tuple[str, str], int], now_us: int) -> None:
        """Add `counts`, by host and reason, and log the reasons that are due. Any thread may call this."""
        with self._lock:
            self._add_counts(counts)
            self._emit_due_lines(now_us)

    def _add_counts(self, counts: Mapping[tuple[str, str], int]) -> None:
        for (host, reason), value_count in counts.items():
            line = self._pending_lines.setdefault(reason, _PendingLine(set()))
            line.value_count += value_count
            self._totals[reason] += value_count
            if host and len(line.host_names) <= _MAX_LOGGED_HOSTS:
                line.host_names.add(host)

    def _emit_due_lines(self, now_us: int) -> None:
        for name in list(self._pending_lines):
            if abs(now_us - self._last_logged_us.get(name, NEVER_US)) < LOG_INTERVAL_US:
                continue
            self._last_logged_us[name] = now_us
            line, reason = self._pending_lines.pop(name), get_drop_reason(name)
            hosts = ", ".join(map(repr, sorted(line.host_names)[:_MAX_LOGGED_HOSTS])) or "no known host"
            logger.log(
                logging.INFO if reason.is_harmless else logging.WARNING,
                "Did not evaluate %s of %s%s (%s). %s",
                format_count(line.value_count, "value"),
                hosts,
                " and other hosts" if len(line.host_names) > _MAX_LOGGED_HOSTS else "",
                name,
                reason.explanation,
            )
