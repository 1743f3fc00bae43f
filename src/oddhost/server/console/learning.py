"""The learning page: the verdict log, the learned fault names, and a histogram of incidents by verdict."""

from dataclasses import dataclass

from fastapi import Request, Response

from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY, SECONDS_PER_HOUR, get_timezone, get_utc_offset
from oddhost.report.axes import LinearScale, Tick, compute_time_ticks
from oddhost.server.auth import OperatorPrincipal
from oddhost.server.console.rendering import PageNumber, Pagination, create_page_router, render_page
from oddhost.server.context import ServerDependency
from oddhost.server.store.database import Connection
from oddhost.server.store.host_queries import get_newest_record_time
from oddhost.server.store.incident_queries import count_incidents_by_bucket, get_incident_start_range
from oddhost.server.store.verdict_queries import (
    count_active_verdicts,
    count_all_verdicts,
    list_all_verdicts,
    list_fault_statistics,
)

_VERDICTS_PER_PAGE = 50
_MAX_FAULT_NAMES = 100
_MAX_BUCKETS = 40
_BUCKET_SIZES_SECONDS = (
    60,
    600,
    SECONDS_PER_HOUR,
    6 * SECONDS_PER_HOUR,
    SECONDS_PER_DAY,
    7 * SECONDS_PER_DAY,
    28 * SECONDS_PER_DAY,
)

router = create_page_router()


@dataclass(frozen=True)
class HistogramBucket:
    """The numbers of incidents that started in one time bucket, by verdict."""

    start_us: int
    real: int
    dismissed: int
    unlabelled: int

    @property
    def total(self) -> int:
        return self.real + self.dismissed + self.unlabelled


@dataclass(frozen=True)
class IncidentHistogram:
    """Incident counts over time, with the ticks of the time axis."""

    bucket_seconds: int
    buckets: list[HistogramBucket]
    ticks: list[Tick]


@router.get("/learning")
def show_learning(
    request: Request, server: ServerDependency, principal: OperatorPrincipal, page: PageNumber = 1
) -> Response:
    """Show the verdicts and their effect on incidents."""
    with server.database.open_connection() as connection:
        pagination = Pagination(page, _VERDICTS_PER_PAGE, count_all_verdicts(connection))
        verdicts = list_all_verdicts(connection, limit=pagination.page_size, offset=pagination.offset)
        counts = count_active_verdicts(connection)
        faults = list_fault_statistics(connection, limit=_MAX_FAULT_NAMES)
        histogram = _load_histogram(connection, server.config.timezone)
    return render_page(
        request,
        "learning.html",
        principal,
        counts=counts,
        histogram=histogram,
        faults=faults,
        verdicts=verdicts,
        pagination=pagination,
    )


def _load_histogram(connection: Connection, timezone: str | None) -> IncidentHistogram | None:
    """Count incidents from the first stored one to the newest record. Return None if there is no incident."""
    if (start_range_us := get_incident_start_range(connection)) is None:
        return None
    first_us, last_us = start_range_us
    last_us = max(last_us, get_newest_record_time(connection) or last_us)
    bucket_starts_us = _choose_bucket_starts(first_us, last_us, timezone)
    start_us, end_us, bucket_us = bucket_starts_us.start, bucket_starts_us.stop, bucket_starts_us.step
    counts = count_incidents_by_bucket(connection, start_us, end_us, bucket_us)
    buckets = [
        HistogramBucket(
            bucket_start_us,
            real=counts.get((index, True), 0),
            dismissed=counts.get((index, False), 0),
            unlabelled=counts.get((index, None), 0),
        )
        for index, bucket_start_us in enumerate(bucket_starts_us)
    ]
    time_scale = LinearScale(start_us / MICROSECONDS_PER_SECOND, end_us / MICROSECONDS_PER_SECOND)
    ticks = compute_time_ticks(time_scale, get_timezone(timezone), max_count=6)
    return IncidentHistogram(bucket_us // MICROSECONDS_PER_SECOND, buckets, ticks)


def _choose_bucket_starts(first_us: int, last_us: int, timezone: str | None) -> range:
    """Choose the smallest buckets that cover the range in about `_MAX_BUCKETS`, aligned to local time."""
    sizes_us = [seconds * MICROSECONDS_PER_SECOND for seconds in _BUCKET_SIZES_SECONDS]
    bucket_us = next((size_us for size_us in sizes_us if last_us - first_us < _MAX_BUCKETS * size_us), sizes_us[-1])
    utc_offset_us = get_utc_offset(last_us, timezone) * MICROSECONDS_PER_SECOND
    end_us = last_us - (last_us + utc_offset_us) % bucket_us + bucket_us
    bucket_count = min(-((first_us - end_us) // bucket_us), _MAX_BUCKETS + 1)
    return range(end_us - bucket_count * bucket_us, end_us, bucket_us)
