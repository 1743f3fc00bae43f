"""The thread that owns the engine, and its queue of requests and calls. A single server and each shard have one."""

import logging
import queue
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from oddhost.core.errors import UnavailableError
from oddhost.core.periodic import PeriodicTask
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.engine.interface import compile_engine
from oddhost.server.detection.assignment import HostAssignment, InboxProgress
from oddhost.server.detection.clock import ServiceClock
from oddhost.server.detection.feedback import FeedbackHandler
from oddhost.server.detection.options import ServiceOptions
from oddhost.server.detection.worker import load_worker
from oddhost.server.ingest.adapters import IngestAdapter
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.inbox_reader import InboxEntry, InboxPage
from oddhost.server.store.database import Database

Result = TypeVar("Result")

_MAX_ROUND_WAIT_SECONDS = 0.25
_MAX_ENTRIES_PER_ROUND = 200
_RETRY_DELAY_SECONDS = 1.0

logger = logging.getLogger(__name__)


class _QueuedEntry(NamedTuple):
    entry: InboxEntry
    size_bytes: int


class _StopRequested(BaseException):
    """Ends the thread while it waits for the database. Whatever it has not committed is still in the inbox."""


class WorkerThread:
    """Runs a `DetectionWorker` on queued inbox entries, and runs calls between its rounds, in queue order.

    Parameters
    ----------
    database, options, adapters, assignment, dropped, clock
        Passed to `load_worker`.
    get_watermark_us : callable
        Returns a wall time up to which every request that has arrived has been queued.
    on_failure : callable
        Called, while the exception is being handled, if an unexpected error ends the thread.

    Attributes
    ----------
    outage : str or None
        The database error for as long as the thread is waiting for the database.
    """

    def __init__(
        self,
        database: Database,
        options: ServiceOptions,
        adapters: Mapping[str, IngestAdapter],
        assignment: HostAssignment,
        dropped: DropCounter,
        clock: ServiceClock,
        *,
        get_watermark_us: Callable[[], int],
        on_failure: Callable[[], None],
    ) -> None:
        self._clock = clock.get_time_us
        self._get_watermark_us = get_watermark_us
        self._on_failure = on_failure
        self._max_maintenance_lag_seconds = options.grace / 4
        self._queue: queue.SimpleQueue[_QueuedEntry | Callable[[], None]] = queue.SimpleQueue()
        # Each of these two counters has one writer at a time, so that their difference needs no lock.
        self._enqueued_bytes = 0
        self._processed_bytes = 0
        self._oldest_arrival_us: int | None = None
        self._task = PeriodicTask("worker", self._run_step, 0.0)
        self.outage: str | None = None
        self._worker, self._feedback = load_worker(
            database, options, adapters, assignment, dropped, clock, self._retry_until_available
        )

    @property
    def backlog_bytes(self) -> int:
        """The size of the entries that have been queued and not yet processed."""
        return self._enqueued_bytes - self._processed_bytes

    @property
    def lag(self) -> float:
        """The seconds since the arrival of the oldest request that is being processed; 0 if there is none."""
        arrival_us = self._oldest_arrival_us
        return 0.0 if arrival_us is None else max(self._clock() - arrival_us, 0) / MICROSECONDS_PER_SECOND

    @property
    def progress(self) -> InboxProgress:
        return self._worker.progress

    @property
    def commit_count(self) -> int:
        return self._worker.commit_count + self._feedback.commit_count

    @property
    def host_count(self) -> int:
        return self._worker.host_count

    @property
    def hosts_in_memory(self) -> int:
        return self._worker.hosts_in_memory

    def has_host(self, host: str) -> bool:
        return self._worker.has_host(host)

    def is_alive(self) -> bool:
        return self._task.is_alive()

    def start(self, stored_pages: Iterable[InboxPage]) -> None:
        """Replay the requests that were acknowledged before this start, in the caller's thread. Then start."""
        compile_engine()
        self._worker.replay_pages(stored_pages, self._clock())
        self._worker.reset_no_data_timeouts(self._clock())
        self._task.start()

    def stop(self) -> None:
        """Stop after the current round, and wait for that."""
        self._task.stop_event.set()
        self._queue.put(lambda: None)  # ends the wait for entries
        self._task.join()

    def enqueue_entry(self, entry: InboxEntry, size_bytes: int) -> None:
        """Queue an entry. Callers must do so one at a time, in the order of the entries' ids."""
        self._enqueued_bytes += size_bytes
        self._queue.put(_QueuedEntry(entry, size_bytes))

    def call(self, action: Callable[[FeedbackHandler], Result], timeout: float) -> Result:
        """Run `action` in this thread, after all entries that were queued before it, and return its result.

        If it has not started within `timeout` seconds, or at once during an outage, it is cancelled and
        UnavailableError is raised. Once it has started, its result is always awaited.
        """
        future: Future[Result] = Future()

        def run_action() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action(self._feedback))
                except Exception as error:
                    future.set_exception(error)

        self._queue.put(run_action)
        try:
            return future.result(0 if self.outage else timeout)
        except TimeoutError:
            if future.cancel():
                raise UnavailableError(self.outage or "the service is overloaded; try again later") from None
            return future.result()

    def _run_step(self) -> None:
        try:
            self._run_round()
        except _StopRequested:
            pass
        except Exception:
            logger.exception("The worker has stopped. No acknowledged request is lost; restart the service")
            self._on_failure()
            self._task.stop_event.set()

    def _run_round(self) -> None:
        queued_entries, action = self._dequeue_round()
        entries = [queued.entry for queued in queued_entries]
        self._oldest_arrival_us = entries[0].arrived_us if entries else None
        self._worker.process_entries(entries, self._get_round_time_us(entries))
        self._processed_bytes += sum(queued.size_bytes for queued in queued_entries)
        if self._queue.empty() or self.lag < self._max_maintenance_lag_seconds:
            self._worker.run_maintenance()
        if self._queue.empty():
            self._oldest_arrival_us = None
        if action:
            action()

    def _dequeue_round(self) -> tuple[list[_QueuedEntry], Callable[[], None] | None]:
        """Collect entries until there are enough, the wait is over, or a call follows them. Return that call too."""
        entries: list[_QueuedEntry] = []
        deadline = time.monotonic() + _MAX_ROUND_WAIT_SECONDS
        while len(entries) < _MAX_ENTRIES_PER_ROUND:
            try:
                item = self._queue.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                break
            if not isinstance(item, _QueuedEntry):
                return entries, item
            entries.append(item)
        return entries, None

    def _get_round_time_us(self, entries: list[InboxEntry]) -> int:
        """Return the round's wall time. Under a backlog it lags, so that no timeout expires for queued data."""
        watermark_us = self._get_watermark_us()  # read first, because entries are queued before it advances
        if self._queue.empty():
            return watermark_us
        return entries[-1].arrived_us if entries else self._worker.progress.processed_wall_us

    def _retry_until_available(self, action: Callable[[], Result]) -> Result:
        while True:
            try:
                result = action()
            except UnavailableError as error:
                if self.outage is None:
                    logger.error("Waiting for the database: %s", error)
                self.outage = str(error)
                if self._task.stop_event.wait(_RETRY_DELAY_SECONDS):
                    raise _StopRequested from None
            else:
                if self.outage is not None:
                    logger.warning("The database is available again")
                    self.outage = None
                    self._worker.reset_no_data_timeouts(self._clock())
                return result
