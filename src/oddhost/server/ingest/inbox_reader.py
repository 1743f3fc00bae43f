"""Read requests back from the inbox: after a restart, and continuously in a shard."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import polars as pl

from oddhost.core.errors import OddhostError
from oddhost.server.ingest.adapters import IngestAdapter
from oddhost.server.store import inbox
from oddhost.server.store.database import Database

_PAGE_SIZE = 50

logger = logging.getLogger(__name__)


class InboxEntry(NamedTuple):
    """A stored request, with its body decoded into the adapter's payload."""

    id: int
    adapter_name: str
    arrived_us: int
    payload: Any


class InboxPage(NamedTuple):
    """Consecutive requests of the inbox. `entries` omits those that can no longer be decoded."""

    entries: list[InboxEntry]
    last_arrived_us: int


class InboxReader:
    """A cursor over the inbox, in the order of request ids.

    Attributes
    ----------
    last_read_id : int
        The id of the last request that was read, or 0.
    """

    def __init__(self, database: Database, adapters: Mapping[str, IngestAdapter]) -> None:
        self._database = database
        self._adapters = adapters
        self.last_read_id = 0

    def read_page(self) -> InboxPage | None:
        """Return the next unread requests, or None at the end of the inbox."""
        with self._database.open_connection() as connection:
            rows = inbox.list_requests(connection, after_id=self.last_read_id, limit=_PAGE_SIZE)
        if not rows:
            return None
        self.last_read_id = rows[-1].id
        return InboxPage([entry for row in rows if (entry := self._decode_row(row))], rows[-1].arrived_wall_us)

    def _decode_row(self, row: inbox.InboxRow) -> InboxEntry | None:
        try:
            payload = self._adapters[row.adapter_name].decode(row.body)
        except (OddhostError, KeyError, pl.exceptions.PolarsError):
            logger.exception("Skipping inbox request %d, which adapter %r cannot decode", row.id, row.adapter_name)
            return None
        return InboxEntry(row.id, row.adapter_name, row.arrived_wall_us, payload)
