"""The detection service in one process."""

import threading
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from oddhost.core.errors import UnavailableError
from oddhost.core.incident import Suggestion, Verdict, VerdictInput
from oddhost.server.detection.assignment import AllHostsAssignment
from oddhost.server.detection.clock import get_monotonic_time_us, get_wall_time_us
from oddhost.server.detection.feedback import FeedbackHandler
from oddhost.server.detection.options import ServiceOptions
from oddhost.server.detection.service import (
    DEFAULT_TIMEOUT_SECONDS,
    OVERLOADED_MESSAGE,
    DetectionService,
)
from oddhost.server.detection.worker_thread import Result, WorkerThread
from oddhost.server.ingest.adapters import IngestAdapter
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.inbox_reader import InboxEntry, InboxReader
from oddhost.server.ingest.outcomes import RequestOutcome
from oddhost.server.store import inbox
from oddhost.server.store.database import Database


class LocalDetectionService(DetectionService):
    """Commits each request to the inbox, and queues it for one worker thread. See `DetectionService`."""

    def __init__(
        self,
        database: Database,
        options: ServiceOptions | None = None,
        adapters: Mapping[str, IngestAdapter] | None = None,
        dropped: DropCounter | None = None,
        clock: Callable[[], int] = get_wall_time_us,
        monotonic_clock: Callable[[], int] = get_monotonic_time_us,
    ) -> None:
        super().__init__(database, options, adapters, dropped, clock, monotonic_clock)
        self._enqueue_lock = threading.Lock()
        self._worker_thread = WorkerThread(
            database,
            self.options,
            self.adapters,
            AllHostsAssignment(),
            self.dropped,
            self.service_clock,
            get_watermark_us=self.clock,
            on_failure=lambda: self.on_failure(),  # the attribute is assigned later
        )

    def start(self) -> None:
        self._worker_thread.start(iter(InboxReader(self.database, self.adapters).read_page, None))

    def stop(self) -> None:
        self._worker_thread.stop()

    @property
    def outage(self) -> str | None:
        return self._worker_thread.outage

    @property
    def is_healthy(self) -> bool:
        return self._worker_thread.is_alive() and self.outage is None

    @property
    def lag(self) -> float:
        return self._worker_thread.lag

    @property
    def commit_count(self) -> int:
        return self._worker_thread.commit_count

    @property
    def hosts_in_memory(self) -> int:
        return self._worker_thread.hosts_in_memory

    @property
    def host_count(self) -> int:
        return self._worker_thread.host_count

    def has_host(self, host: str) -> bool:
        return self._worker_thread.has_host(host)

    def accept_request(self, adapter_name: str, body: bytes) -> Any:
        if self._worker_thread.backlog_bytes > self.options.max_backlog_bytes or not self._worker_thread.is_alive():
            raise UnavailableError(OVERLOADED_MESSAGE)
        adapter = self.adapters[adapter_name]
        payload = adapter.decode(body)
        with self._enqueue_lock:  # the queue must have the order of the inbox
            with self.database.begin_transaction() as connection:
                arrived_us = self.clock()
                request_id = inbox.insert_request(connection, adapter_name, arrived_us, body)
            entry = InboxEntry(request_id, adapter_name, arrived_us, payload)
            self._worker_thread.enqueue_entry(entry, max(len(body), adapter.estimate_size(payload)))
        return payload

    def flush(self, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        self._worker_thread.call(lambda _: None, timeout)

    def wait_for_outcome(self, request_key: str, timeout: float) -> RequestOutcome:
        return self._worker_thread.call(lambda handler: handler.outcomes.pop_outcome(request_key), timeout)

    def label_range(
        self, host: str, start: datetime, end: datetime, verdict: VerdictInput, note: str | None = None
    ) -> Verdict:
        return self._call_worker(lambda handler: handler.label_range(host, start, end, verdict, note))

    def label_incident(self, incident_id: str, verdict: VerdictInput, note: str | None = None) -> Verdict:
        return self._call_worker(lambda handler: handler.label_incident(incident_id, verdict, note))

    def withdraw_verdict(self, verdict_id: str) -> Verdict:
        return self._call_worker(lambda handler: handler.withdraw_verdict(verdict_id))

    def get_suggestions(self, count: int = 10) -> list[Suggestion]:
        return self._call_worker(lambda handler: handler.get_suggestions(count))

    def _call_worker(self, action: Callable[[FeedbackHandler], Result]) -> Result:
        return self._worker_thread.call(action, DEFAULT_TIMEOUT_SECONDS)
