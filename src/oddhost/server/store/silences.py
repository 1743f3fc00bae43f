"""The `silences` table: time ranges in which hosts send no notifications.

A maintenance window is a silence in which records are also excluded from detection and learning.
"""

import fnmatch
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache

from sqlalchemy import Connection, delete, func, insert, select, update

from oddhost.core.errors import NotFoundError, OddhostError
from oddhost.server.store.schema import silences

MAX_SILENCES = 1_000
# Only backslashes before a wildcard are escapes. The others are literal, as in DOMAIN\host.
_WILDCARD = re.compile(r"(\\*)([*?])")


@dataclass(frozen=True)
class Silence:
    """A row of the table.

    Attributes
    ----------
    id : int
        The primary key.
    hosts : str
        A host name, or a pattern with `*` and `?`.
    start_us, end_us : int
        The time range, including both ends.
    maintenance : bool
        Whether it is a maintenance window.
    author, note : str or None
        Who created it, and why.
    """

    id: int
    hosts: str
    start_us: int
    end_us: int
    maintenance: bool
    author: str | None
    note: str | None

    def covers(self, host: str, time_us: int) -> bool:
        """Return whether the silence applies to `host` at `time_us`."""
        return self.start_us <= time_us <= self.end_us and bool(_compile_pattern(self.hosts).fullmatch(host))


def escape_glob(host: str) -> str:
    """Return the pattern that matches `host` and no other name."""
    return _WILDCARD.sub(r"\1\1\\\2", host)


@lru_cache(4 * MAX_SILENCES)
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    def translate_escapes(match: re.Match[str]) -> str:
        backslash_count, is_escaped = divmod(len(match[1]), 2)
        return "\\" * backslash_count + (f"[{match[2]}]" if is_escaped else match[2])

    return re.compile(fnmatch.translate(_WILDCARD.sub(translate_escapes, pattern.replace("[", "[[]"))))


def list_silences(connection: Connection, min_end_us: int) -> list[Silence]:
    """Return the silences that end at or after `min_end_us`, sorted by start."""
    query = select(silences).where(silences.c.end_us >= min_end_us).order_by(silences.c.start_us, silences.c.id)
    return [Silence(*row) for row in connection.execute(query)]


def list_maintenance_windows(connection: Connection, min_end_us: int) -> list[Silence]:
    """Return the maintenance windows that end at or after `min_end_us`, sorted by start."""
    return [silence for silence in list_silences(connection, min_end_us) if silence.maintenance]


def add_silence(
    connection: Connection,
    hosts: str,
    span_us: tuple[int, int],
    maintenance: bool,
    author: str | None,
    note: str | None,
    now_us: int,
) -> Silence:
    """Insert a silence and return it. Raise OddhostError if `span_us` is empty or there are too many silences."""
    start_us, end_us = span_us
    if end_us <= start_us:
        raise OddhostError("a silence must end after it starts")
    if connection.execute(select(func.count()).where(silences.c.end_us >= now_us)).scalar_one() >= MAX_SILENCES:
        raise OddhostError(f"at most {MAX_SILENCES:,} silences can be active or pending; use a pattern such as web-*")
    statement = insert(silences).values(
        hosts=hosts, start_us=start_us, end_us=end_us, maintenance=maintenance, author=author, note=note
    )
    return Silence(**connection.execute(statement.returning(silences)).one()._asdict())


def end_silence(connection: Connection, silence_id: int, now_us: int) -> None:
    """End an active silence, or delete a pending one. The elapsed part is kept, because records can arrive late."""
    has_id = silences.c.id == silence_id
    if connection.scalar(select(silences.c.id).where(has_id)) is None:
        raise NotFoundError(f"there is no silence {silence_id}")
    connection.execute(delete(silences).where(has_id, silences.c.start_us >= now_us))
    truncate_silences(connection, [silence_id], now_us - 1)


def truncate_silences(connection: Connection, silence_ids: Collection[int], end_us: int) -> None:
    """Set the end of the silences to `end_us`, unless they end earlier."""
    statement = update(silences).where(silences.c.id.in_(silence_ids), silences.c.end_us > end_us)
    connection.execute(statement.values(end_us=end_us))
