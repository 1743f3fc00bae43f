"""Read a time range from Prometheus as chunks of records."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from oddhost.core.errors import InputError, OddhostError
from oddhost.sources.errors import emit_warning
from oddhost.sources.merging import RecordChunk
from oddhost.sources.options import ReaderOptions
from oddhost.sources.prometheus.puller import PrometheusPuller, PullOptions
from oddhost.sources.prometheus.senders import SenderRegistry, get_instance
from oddhost.sources.timestamps import DURATION_PATTERN, parse_duration, parse_time

DEFAULT_SINCE = "7d"

TimeBound = str | datetime | timedelta


@dataclass(frozen=True, kw_only=True)
class HistoryQuery(PullOptions):
    """The time range to read from Prometheus, in addition to the fields of `PullOptions`.

    Attributes
    ----------
    since, until : str, datetime, timedelta or None, default=None
        A time, or a duration before now. The default range is from DEFAULT_SINCE to now.
    last_seen : mapping of str to datetime, default={}
        The last time of each host that was read before. Reading resumes after the latest that the server knows.
    """

    since: TimeBound | None = None
    until: TimeBound | None = None
    last_seen: Mapping[str, datetime] = field(default_factory=dict)


def fetch_history(
    url: str, query: HistoryQuery, options: ReaderOptions, progress: Callable[[int, int], object] | None
) -> Iterator[RecordChunk]:
    """Yield one chunk for each page of the time range. `progress` receives the seconds done and in total."""
    registry = SenderRegistry(known_hosts=query.last_seen)
    with closing(PrometheusPuller(url, query, lambda warning: emit_warning(puller.name, warning), registry)) as puller:
        now = puller.fetch_latest_step()
        start = _resolve_bound("since", query.since or DEFAULT_SINCE, now, options)
        end = min(_resolve_bound("until", query.until, now, options), now) if query.until else now
        if start > end:
            raise OddhostError(f"since ({_format_time(start)}) is later than until ({_format_time(end)})")
        # A saved state may also contain hosts from other sources, which do not show how far this one was read.
        instances = puller.fetch_instances() if query.last_seen else set()
        known_hosts = {host for host in query.last_seen if host in instances or get_instance(host) in instances}
        if known_hosts:
            resume_time = int(max(query.last_seen[host] for host in known_hosts).timestamp()) + 1
            start = max(start, resume_time) if query.since else resume_time
        is_empty = True
        for page in puller.fetch_pages(start, end):
            if progress:
                progress(page.last_step - start + 1, end - start + 1)
            if page.values.height:
                is_empty = False
                yield RecordChunk(page.values, puller.name, is_long=True)
        if is_empty and not known_hosts:
            cause = f"{puller.describe_empty_result()} from {_format_time(start)} to {_format_time(end)}"
            advice = "configure it to scrape node_exporter, or define metrics with --query NAME=PROMQL"
            if end == now:
                advice += "; if it has only just started, wait a minute or use a shorter --step"
            raise InputError(puller.name, f"{cause}; {advice}")


def _resolve_bound(name: str, bound: TimeBound, now: int, options: ReaderOptions) -> int:
    """Convert the parameter `name` to seconds since 1970."""
    if isinstance(bound, timedelta) or (isinstance(bound, str) and DURATION_PATTERN.fullmatch(bound)):
        return max(now - int(parse_duration(name, bound).total_seconds()), 0)
    if bound == "now":
        return now
    try:
        return int(parse_time(str(bound), options.timezone, options.date_order).timestamp())
    except OddhostError as error:
        raise OddhostError(f"{name}: {error}, or a duration before now, such as 7d") from None


def _format_time(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"
