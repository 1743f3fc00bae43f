"""Give each scrape of remote write to the host that its sender reports."""

import logging
from dataclasses import dataclass, field

from oddhost.core.errors import UnavailableError
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.server.ingest.adapters import HostRecord
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.replica_filter import ReplicaFilter
from oddhost.server.ingest.scrape_buffer import ReleasedScrape, ScrapeBuffer
from oddhost.sources.prometheus.sender_labels import LabelPairs, SenderMatcher, unflatten_labels
from oddhost.sources.prometheus.senders import RELOAD_INTERVAL_SECONDS, Observation, SenderRegistry
from oddhost.sources.series import SeriesRole

_MAX_NAMING_DELAY_US = 90 * MICROSECONDS_PER_SECOND  # for another sender's next scrape, at intervals up to a minute

logger = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class _Route:
    buffer: ScrapeBuffer
    labels: LabelPairs
    host: str | None = None
    scrapes: list[ReleasedScrape] = field(default_factory=list)
    """The scrapes that wait for the sender's host name."""
    queued_us: int = 0


class SenderRouter:
    """Names the host of each scrape, and keeps one record per interval from the replicas of a machine.

    A scrape buffer's `host` is the value of the host label, which several machines may share.
    """

    def __init__(self, registry: SenderRegistry, grace: float, dropped: DropCounter) -> None:
        self._registry = registry
        self._timeout_us = min(round(grace * MICROSECONDS_PER_SECOND), _MAX_NAMING_DELAY_US)
        self._replica_filter = ReplicaFilter(dropped)
        self._routes: dict[str, dict[ScrapeBuffer, _Route]] = {}
        self._queued_routes: list[_Route] = []
        self._matchers: dict[str, SenderMatcher] = {}
        self._last_reload_us: int | None = None

    def update_sender(self, buffer: ScrapeBuffer) -> None:
        """Register a buffer that is new, or whose role has changed."""
        self._routes.setdefault(buffer.host, {}).setdefault(buffer, _Route(buffer, unflatten_labels(buffer.sender)))
        self._matchers.pop(buffer.host, None)

    def remove_sender(self, buffer: ScrapeBuffer) -> None:
        """Forget a buffer that has no series left. Its sender keeps its host name."""
        route = self._routes[buffer.host].pop(buffer)
        if not self._routes[buffer.host]:
            del self._routes[buffer.host]
        self._matchers.pop(buffer.host, None)
        if route.host:
            self._replica_filter.remove_sender(route.host, route.labels)

    def is_known_instance(self, instance: str) -> bool:
        """Return whether an instance has sent node_exporter's series, now or earlier."""
        return bool(self._registry.list_senders(instance))

    def get_matcher(self, instance: str) -> SenderMatcher:
        """Return a matcher for the node_exporter senders of an instance, named or not."""
        if (matcher := self._matchers.get(instance)) is None:
            routes = self._routes.get(instance, {}).values()
            senders = {route.labels for route in routes if route.buffer.role >= SeriesRole.LIVENESS}
            matcher = SenderMatcher(senders.union(self._registry.list_senders(instance)))
            if routes:
                self._matchers[instance] = matcher
        return matcher

    def add_scrapes(self, buffer: ScrapeBuffer, scrapes: list[ReleasedScrape], now_us: int) -> None:
        """Queue scrapes that a buffer has released."""
        route = self._routes[buffer.host][buffer]
        if scrapes and not route.scrapes:
            route.queued_us = now_us
            self._queued_routes.append(route)
        route.scrapes += scrapes

    def pop_ready_records(self, now_us: int) -> list[HostRecord]:
        """Remove the queued scrapes whose host is known, and return the records that are not redundant."""
        node_routes = [route for route in self._queued_routes if self._is_node(route)]
        try:
            self._reload_if_due(now_us)
            self._observe_scrapes(node_routes, is_final=False)
            self._observe_scrapes([route for route in node_routes if self._is_overdue(route, now_us)], is_final=True)
        except UnavailableError as error:  # the worker logs the outage, and the scrapes stay queued
            logger.debug("Cannot save the host names of senders: %s", error)
            return []
        records, is_node = [], set(node_routes).__contains__
        for route in self._queued_routes:
            if is_node(route):
                host = self._registry.get_host(route.buffer.host, route.labels)
            else:
                host = self._match_host(route, now_us)
            if host:
                records += self._release_scrapes(route, host)
        self._queued_routes = [route for route in self._queued_routes if route.scrapes]
        return records

    def _reload_if_due(self, now_us: int) -> None:
        if self._last_reload_us is None:
            self._last_reload_us = now_us
        elif abs(now_us - self._last_reload_us) > RELOAD_INTERVAL_SECONDS * MICROSECONDS_PER_SECOND:
            self._last_reload_us = now_us
            self._registry.reload()

    def _is_overdue(self, route: _Route, now_us: int) -> bool:
        return abs(now_us - route.queued_us) >= self._timeout_us

    def _is_node(self, route: _Route) -> bool:
        """Return whether a sender is a node_exporter target, and not just some series of one with a further label."""
        if route.buffer.role != SeriesRole.NODE:
            return route.buffer.role > SeriesRole.NODE
        return self.get_matcher(route.buffer.host).find_target(dict(route.labels)) in (None, route.labels)

    def _observe_scrapes(self, routes: list[_Route], *, is_final: bool) -> None:
        observations = [
            Observation(route.buffer.host, route.labels, boot_time, record.time_us, record.time_us)
            for route in routes
            for record, boot_time in route.scrapes
        ]
        self._registry.add_observations(observations, is_final=is_final)

    def _match_host(self, route: _Route, now_us: int) -> str | None:
        """Return the host of the node_exporter senders that a sender agrees with, or None while they are unnamed."""
        instance = route.buffer.host
        senders = self.get_matcher(instance).match_series(dict(route.labels)).senders
        hosts = {self._registry.get_host(instance, sender) for sender in senders}
        if None in hosts and not self._is_overdue(route, now_us):
            return None
        return (hosts.pop() if len(hosts) == 1 else None) or instance

    def _has_replicas(self, instance: str, host: str) -> bool:
        senders = self._registry.list_senders(instance)
        return len(senders) > 1 and sum(self._registry.get_host(instance, sender) == host for sender in senders) > 1

    def _release_scrapes(self, route: _Route, host: str) -> list[HostRecord]:
        if route.host and route.host != host:
            self._replica_filter.remove_sender(route.host, route.labels)
        scrapes, route.scrapes, route.host = route.scrapes, [], host
        is_node = route.buffer.role >= SeriesRole.NODE
        records = (record if record.host == host else record._replace(host=host) for record, _ in scrapes)
        if is_node and self._has_replicas(route.buffer.host, host):
            records = (record._replace(has_replicas=True) for record in records)
        selected = (self._replica_filter.filter_record(record, route.labels, is_node=is_node) for record in records)
        return [record for record in selected if record]
