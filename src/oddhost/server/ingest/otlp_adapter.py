"""The adapter for OTLP: a record for each sender's collection, merged into one sequence for each host."""

import heapq
from typing import NamedTuple

from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.server.ingest.adapters import HostRecord
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.reorder_buffer import MAX_CLOCK_SKEW_US, is_valid_name
from oddhost.server.ingest.sender_merger import SenderMerger
from oddhost.server.ingest.series_adapter import IngestLimits, SeriesAdapter
from oddhost.sources.otlp.decoder import OtlpRequest, decode_otlp
from oddhost.sources.otlp.preset import derive_memory_usage

_SENDERS_PER_RESOURCE = 10  # on average; each scraper of the Collector is a sender
_SENDER_EXPIRY_US = 3_600 * MICROSECONDS_PER_SECOND
_EXPIRY_CHECK_INTERVAL_US = 600 * MICROSECONDS_PER_SECOND


class _SeriesLimits(NamedTuple):
    grace: float
    max_hosts: int


class OtlpAdapter:
    """Assembles OTLP requests into host records. The parameters are those of `SeriesAdapter`."""

    def __init__(self, limits: IngestLimits, max_series: int, dropped: DropCounter) -> None:
        # A sender exports its collections in order, so the next one shows that the last one will not be completed.
        self._series_adapter = SeriesAdapter(
            lambda body: decode_otlp(body).samples,
            _SeriesLimits(limits.grace, _SENDERS_PER_RESOURCE * limits.max_hosts),
            max_series,
            dropped,
            max_pending_scrapes=1,
        )
        self._grace_us = round(limits.grace * MICROSECONDS_PER_SECOND)
        self._dropped = dropped
        self._mergers: dict[str, SenderMerger] = {}
        self._deadline_heap: list[tuple[int, str]] = []  # (deadline_us, host); outdated entries are harmless
        self._last_expiry_check_us = 0
        self._latest_wall_us = 0

    def decode(self, body: bytes) -> OtlpRequest:
        return decode_otlp(body)

    def estimate_size(self, payload: OtlpRequest) -> int:
        return payload.samples.estimate_size()

    def add_payload(self, payload: OtlpRequest, arrived_us: int) -> None:
        for (host, reason), point_count in payload.rejected.items():
            self._dropped.record(host if host and is_valid_name(host) else None, reason, point_count)
        self._series_adapter.add_payload(payload.samples, arrived_us)

    def pop_ready_records(self, now_us: int) -> list[HostRecord]:
        records = self._flush_mergers() if now_us < self._latest_wall_us - MAX_CLOCK_SKEW_US else []
        self._latest_wall_us = max(self._latest_wall_us, now_us)
        hosts_to_check: set[str] = set()
        for record in self._series_adapter.pop_ready_records(now_us):
            if record.host not in self._mergers:
                self._mergers[record.host] = SenderMerger(record.host, self._grace_us, self._dropped)
            values = dict(zip(record.names, record.values.tolist(), strict=True))
            derive_memory_usage(values)
            self._mergers[record.host].add_record(record, values, now_us)
            hosts_to_check.add(record.host)
        while self._deadline_heap and self._deadline_heap[0][0] <= now_us:
            hosts_to_check.add(heapq.heappop(self._deadline_heap)[1])
        for host in sorted(hosts_to_check):
            if merger := self._mergers.get(host):
                previous_deadline_us = merger.deadline_us
                records += merger.pop_ready_records(now_us)
                if merger.deadline_us is not None and merger.deadline_us != previous_deadline_us:
                    heapq.heappush(self._deadline_heap, (merger.deadline_us, host))
        if now_us - self._last_expiry_check_us >= _EXPIRY_CHECK_INTERVAL_US:
            self._remove_inactive_senders(now_us)
        return records

    def _flush_mergers(self) -> list[HostRecord]:
        """Return all pending values and reset the mergers, whose times are invalid after the clock has stepped back."""
        overdue_us = self._latest_wall_us + self._grace_us
        records = [record for merger in self._mergers.values() for record in merger.pop_ready_records(overdue_us)]
        self._mergers, self._deadline_heap = {}, []
        self._latest_wall_us = self._last_expiry_check_us = 0
        return records

    def _remove_inactive_senders(self, now_us: int) -> None:
        self._last_expiry_check_us = now_us
        for host, merger in list(self._mergers.items()):
            merger.remove_inactive_senders(now_us - _SENDER_EXPIRY_US)
            if merger.is_empty:
                del self._mergers[host]
