"""`/metrics` and `/healthz`: host scores and the service's health. Both respond during a database outage."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from oddhost.core.errors import UnavailableError
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.report.drop_reasons import DROP_REASONS
from oddhost.server.auth import BearerCredentials, authenticate_request
from oddhost.server.context import ServerContext, ServerDependency
from oddhost.server.notify.receivers import DeliveryOutcome
from oddhost.server.store.drops import list_recent_drops
from oddhost.server.store.host_queries import list_host_scores
from oddhost.server.store.incident_queries import count_open_incidents_by_host, list_unevaluated_hosts
from oddhost.server.store.tokens import hash_secret

router = APIRouter(tags=["metrics"])
health_router = APIRouter()

_TOKEN_CACHE_TTL_US = 600 * MICROSECONDS_PER_SECOND
_MAX_HOST_DROP_SERIES = 1_000
_HARMLESS_REASONS = [name for name, reason in DROP_REASONS.items() if reason.is_harmless]
_DELIVERY_COUNTERS = (
    ("deliveries", "Requests that a receiver accepted.", DeliveryOutcome.DELIVERED),
    ("delivery_failures", "Requests that failed and are retried.", DeliveryOutcome.FAILED),
    ("delivery_refusals", "Messages dropped because a receiver rejected them.", DeliveryOutcome.REFUSED),
)


def _authenticate_scraper(request: Request, server: ServerDependency, bearer: BearerCredentials) -> None:
    """Accept a token of either role. During a database outage, accept the tokens that have scraped recently."""
    token_hash = hash_secret(bearer.credentials if bearer else "")
    now_us, last_scrape_us = server.service.clock(), server.last_scrape_us.get(token_hash)
    is_cached = last_scrape_us is not None and now_us - last_scrape_us < _TOKEN_CACHE_TTL_US
    try:
        if not (is_cached and server.service.outage):
            authenticate_request(request, server)
    except UnavailableError:
        if not is_cached:
            raise
    except HTTPException:
        server.last_scrape_us.pop(token_hash, None)
        raise
    if bearer:
        server.last_scrape_us[token_hash] = now_us


@router.get("/metrics", name="metrics", dependencies=[Depends(_authenticate_scraper)], response_class=PlainTextResponse)
def get_metrics(server: ServerDependency) -> Response:
    """Get the host scores and the service's own metrics in the Prometheus text format."""
    return Response(generate_latest(_ServerCollector(server)), media_type="text/plain; version=0.0.4; charset=utf-8")


@health_router.get("/healthz", name="healthz")
async def get_health(server: ServerDependency) -> JSONResponse:
    """Respond with 200 while records are being accepted and evaluated, and with 503 otherwise. No token is required."""
    if await server.check_health_async():
        return JSONResponse({"status": "ok"})
    return JSONResponse({"status": "unavailable"}, 503)


@dataclass
class _ServerCollector(Collector):
    server: ServerContext

    def collect(self) -> Iterable[Metric]:
        database_metrics: list[Metric] = []
        if not self.server.service.outage:  # Otherwise the scrape would time out while connecting.
            with suppress(UnavailableError):
                database_metrics = list(_collect_database_metrics(self.server))
        return [
            _build_gauge("database_outage", "1 while the database is unavailable.", not database_metrics),
            *_collect_process_metrics(self.server),
            *database_metrics,
        ]


def _collect_process_metrics(server: ServerContext) -> Iterator[Metric]:
    service, notifier = server.service, server.notifier
    yield _build_gauge("working", "1 while records are being evaluated.", server.check_health())
    yield _build_gauge("lag_seconds", "Age of the oldest request that is being evaluated.", service.lag)
    yield _build_gauge("hosts", "Known hosts.", service.host_count)
    yield _build_gauge("hosts_in_memory", "Hosts whose detectors are in memory.", service.hosts_in_memory)
    drop_counts = server.refusal_log.get_totals()
    drop_counts.update(dict(service.dropped))  # copied, because the worker thread may add a reason
    yield _build_counters("dropped_samples", "Samples that were dropped.", "reason", drop_counts)
    if poller := server.poller:
        yield _build_gauge("pull_failing", "1 while polling Prometheus fails.", poller.error is not None)
        yield _build_gauge("backfill_ratio", "Completed fraction of the backfill.", poller.progress)
    for name, help_text, outcome in _DELIVERY_COUNTERS:
        counts = {worker.receiver.name: worker.outcome_counts[outcome] for worker in notifier.delivery_workers}
        yield _build_counters(name, help_text, "receiver", counts)
    overflow_counts = notifier.outbox.overflow_counts
    yield _build_counters("outbox_overflows", "Messages dropped from a full outbox.", "receiver", overflow_counts)


def _collect_database_metrics(server: ServerContext) -> Iterator[Metric]:
    with server.database.open_connection() as connection:
        hosts = list_host_scores(connection)
        open_counts = {host.name: 0 for host in hosts} | count_open_incidents_by_host(connection)
        queued_counts = server.notifier.outbox.count_queued_messages(connection)
        drop_totals = list_recent_drops(connection, excluded_reasons=_HARMLESS_REASONS, limit=_MAX_HOST_DROP_SERIES)
        unevaluated_count = len(list_unevaluated_hosts(connection))
    scores = {host.name: host.score for host in hosts if host.score is not None}
    warming_up_count = sum(host.records_needed > 0 for host in hosts)
    yield _build_gauge("hosts_warming_up", "Hosts with too few records to be evaluated.", warming_up_count)
    yield _build_gauges("outbox_length", "Messages queued for delivery.", "receiver", queued_counts)
    yield _build_gauges("host_score", "Anomaly score of the host's last record.", "host", scores)
    yield _build_gauges("host_open_incidents", "Open incidents; the host * stands for all hosts.", "host", open_counts)
    yield _build_gauge("hosts_not_evaluated", "Hosts that report, but are not being evaluated.", unevaluated_count)
    host_drops = CounterMetricFamily(
        "oddhost_host_dropped_samples",
        "Samples of a host that were dropped or not evaluated.",
        labels=["host", "reason"],
    )
    for total in drop_totals:
        host_drops.add_metric([total.host, total.reason], total.value_count)
    yield host_drops


def _build_gauge(name: str, help_text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"oddhost_{name}", help_text, value)


def _build_gauges(name: str, help_text: str, label_name: str, values: Mapping[str, float]) -> Metric:
    return _add_samples(GaugeMetricFamily(f"oddhost_{name}", help_text, labels=[label_name]), values)


def _build_counters(name: str, help_text: str, label_name: str, values: Mapping[str, float]) -> Metric:
    return _add_samples(CounterMetricFamily(f"oddhost_{name}", help_text, labels=[label_name]), values)


def _add_samples(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, float]) -> Metric:
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family
