"""Count the values of requests that are refused before they reach the inbox, where the worker would count them."""

from collections import Counter
from collections.abc import Iterable

from oddhost.server.context import ServerContext
from oddhost.server.detection.drop_journal import get_stored_host_name
from oddhost.server.ingest.adapters import HostRecord
from oddhost.server.store.drops import add_drops


def count_refused_records(server: ServerContext, records: Iterable[HostRecord], reason: str) -> None:
    """Store and log the values of `records`, which must not be empty, as dropped for `reason`."""
    counts, now_us = Counter[tuple[str, str]](), server.service.clock()
    for record in records:
        counts[get_stored_host_name(record.host), reason] += len(record.names)
    with server.database.begin_transaction() as connection:
        add_drops(connection, counts, now_us, server.service.has_host)
    server.refusal_log.log_counts(counts, now_us)
