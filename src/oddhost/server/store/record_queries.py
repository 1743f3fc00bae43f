"""Read-only queries on records, for the console's charts."""

from collections.abc import Iterator
from itertools import pairwise

from sqlalchemy import Connection, func, select

from oddhost.server.store.records import RecordBlock, get_metric_names, read_blocks
from oddhost.server.store.schema import records

_MAX_RECORDS_PER_QUERY = 2_000


def stream_blocks(connection: Connection, host: str, start_us: int, end_us: int) -> Iterator[RecordBlock]:
    """Yield the same records as `read_blocks`, but fetch a bounded number at a time to limit memory usage."""
    query = select(records.c.time_us).where(records.c.host == host, records.c.time_us.between(start_us, end_us))
    chunk_starts_us = connection.scalars(query.order_by(records.c.time_us)).all()[::_MAX_RECORDS_PER_QUERY]
    for chunk_start_us, next_start_us in pairwise([*chunk_starts_us, end_us + 1]):
        yield from read_blocks(connection, host, chunk_start_us, next_start_us - 1)


def get_recent_metric_names(connection: Connection, host: str, until_us: int, *, record_count: int) -> set[str]:
    """Return the names of the metrics in the host's last `record_count` records up to `until_us`."""
    query = select(records.c.layout).where(records.c.host == host, records.c.time_us <= until_us)
    layout_ids = set(connection.scalars(query.order_by(records.c.time_us.desc()).limit(record_count)))
    return {name for layout_id in layout_ids for name in get_metric_names(connection, layout_id)}


def get_max_scores_by_bucket(connection: Connection, host: str, start_us: int, bucket_us: int) -> dict[int, float]:
    """Return the host's highest score in each bucket that has one, by the bucket's index from `start_us`."""
    bucketed = (
        select(((records.c.time_us - start_us) // bucket_us).label("bucket"), records.c.score)
        .where(records.c.host == host, records.c.score.is_not(None))
        .subquery()
    )
    query = select(bucketed.c.bucket, func.max(bucketed.c.score)).group_by(bucketed.c.bucket)
    return dict(connection.execute(query).all())
