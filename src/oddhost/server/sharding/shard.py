"""One shard: it polls the shared inbox, and evaluates the hosts whose names hash to its index."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from oddhost.core.errors import UnavailableError
from oddhost.core.periodic import PeriodicTask
from oddhost.engine.feedback.store import FeedbackRecord
from oddhost.engine.interface import Engine
from oddhost.server.detection.assignment import InboxProgress
from oddhost.server.detection.clock import ServiceClock
from oddhost.server.detection.detector_cache import MACHINE_NAME
from oddhost.server.detection.feedback import FeedbackHandler, update_fault_names
from oddhost.server.detection.options import ServiceOptions
from oddhost.server.detection.service import DEFAULT_TIMEOUT_SECONDS
from oddhost.server.detection.worker_thread import Result, WorkerThread
from oddhost.server.ingest.adapters import IngestAdapter, create_frame_adapters
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.inbox_reader import InboxPage, InboxReader
from oddhost.server.store import hosts, inbox, shards, verdicts
from oddhost.server.store.database import Connection, Database
from oddhost.server.store.hosts import HostActivity

SHARD_UNAVAILABLE_MESSAGE = "a shard is starting or overloaded; try again later"
_CATCH_UP_TIMEOUT_SECONDS = DEFAULT_TIMEOUT_SECONDS
_POLL_INTERVAL_SECONDS = 0.2
_REPORT_INTERVAL_SECONDS = 0.5

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ShardConfig:
    """Everything that a shard needs. It is sent through Ray, so nodes need none of the server's files."""

    database_url: str
    options: ServiceOptions
    create_adapters: Callable[[DropCounter], Mapping[str, IngestAdapter]]
    """Creates the ingest adapters by name, given the counter for the values that they drop."""


class ShardAssignment:
    """The `HostAssignment` of the shard with `index`, out of `shard_count`."""

    def __init__(self, database: Database, index: int, shard_count: int) -> None:
        self._database = database
        self.shard = (index, shard_count)
        self._index = index
        self._shard_count = shard_count
        self._verdict_log_version: tuple[int, ...] = ()
        self._loaded_feedback: dict[int, FeedbackRecord | None] = {}
        """The verdicts of other shards, by number. None marks a damaged one."""

    def owns_host(self, host: str) -> bool:
        return shards.get_shard_index(host, self._shard_count) == self._index

    def sync_feedback(self, connection: Connection, engine: Engine) -> None:
        log_version = verdicts.get_log_version(connection)
        if log_version == self._verdict_log_version:
            return
        own_feedback = {record.id: record for record in engine.feedback if self.owns_host(record.host)}
        feedback = []
        for number, verdict_id in verdicts.list_active_ids(connection):
            if verdict_id not in own_feedback and number not in self._loaded_feedback:
                self._loaded_feedback[number] = verdicts.get_feedback(connection, number)
            if record := own_feedback.get(verdict_id) or self._loaded_feedback[number]:
                feedback.append(record)
        # This shard may have written incidents with the previous fault names while another shard changed them. Its own
        # engine is updated last, so that a failed transaction is repeated.
        updated_engine = Engine(engine.settings, feedback)
        if updated_engine.get_fault_names() != engine.get_fault_names():
            with self._database.begin_transaction() as write_connection:
                update_fault_names(write_connection, engine.get_fault_names(), updated_engine)
        engine.replace_feedback(feedback)
        self._verdict_log_version = log_version

    def get_min_progress(self, connection: Connection, own_progress: InboxProgress) -> InboxProgress:
        statuses = [shard.status for shard in shards.list_shards(connection)]
        if not statuses:
            return own_progress
        return InboxProgress(
            min(status.processed_id for status in statuses), min(status.processed_wall_us for status in statuses)
        )

    def get_no_data_hosts(
        self, connection: Connection, own_hosts: Mapping[str, HostActivity]
    ) -> Mapping[str, HostActivity] | None:
        """Shard 0 monitors all hosts, because a feed that stops must be one incident."""
        return None if self._index else {host.name: host for host in hosts.list_host_activity(connection)}


class ShardService:
    """A worker thread, and a thread that feeds it from the inbox and reports its status.

    Parameters
    ----------
    config : ShardConfig
        The database and the service's options.
    owner : str
        The name under which it may write, for as long as the `shards` table has that name.
    index, shard_count : int
        Select its hosts.
    on_failure : callable, optional
        Called, while the exception is being handled, if an unexpected error ends the worker thread.
    """

    def __init__(
        self,
        config: ShardConfig,
        owner: str,
        index: int,
        shard_count: int,
        on_failure: Callable[[], None] = lambda: None,
    ) -> None:
        self.database = Database(config.database_url, fence=lambda connection: shards.lock_ownership(connection, owner))
        self.dropped = DropCounter()
        self._owner = owner
        self._clock = ServiceClock(self.database)
        self._max_backlog_bytes = config.options.max_backlog_bytes
        # Every shard decodes every request, so only shard 0 counts the values that adapters drop.
        self._adapters = {**create_frame_adapters(), **config.create_adapters(DropCounter() if index else self.dropped)}
        self._inbox_reader = InboxReader(self.database, self._adapters)
        self._inbox_lock = threading.Lock()
        self._last_queued_id = 0
        self._watermark_us = 0
        self._next_report_time = 0.0
        self._poll_task = PeriodicTask("inbox-poller", self._poll_inbox, _POLL_INTERVAL_SECONDS)
        self._worker_thread = WorkerThread(
            self.database,
            config.options,
            self._adapters,
            ShardAssignment(self.database, index, shard_count),
            self.dropped,
            self._clock,
            get_watermark_us=lambda: self._watermark_us,
            on_failure=on_failure,
        )

    def start(self) -> None:
        """Catch up with the requests that are in the inbox now, and then start both threads."""
        report_task = PeriodicTask("catch-up-reporter", self._report_catch_up_progress, _REPORT_INTERVAL_SECONDS)
        report_task.start()
        try:
            self._worker_thread.start(self._read_pages_through(self._get_last_request_id()))
        finally:
            report_task.stop()
        self._poll_task.start()

    def stop(self) -> None:
        self._poll_task.stop(0)
        self._worker_thread.stop()

    def is_alive(self) -> bool:
        return self._worker_thread.is_alive() and self._poll_task.is_alive()

    def call(self, action: Callable[[FeedbackHandler], Result], timeout: float = DEFAULT_TIMEOUT_SECONDS) -> Result:
        """Run `action` in the worker thread, after all requests that any API process has accepted so far.

        `timeout` is the longest wait in the worker's queue, in seconds.
        """
        last_request_id, deadline = self._get_last_request_id(), time.monotonic() + _CATCH_UP_TIMEOUT_SECONDS
        while self._last_queued_id < last_request_id and not self._enqueue_next_page():
            delay_seconds = _POLL_INTERVAL_SECONDS if self._is_backlog_full else 0
            if self._poll_task.stop_event.wait(delay_seconds) or time.monotonic() > deadline:
                raise UnavailableError(SHARD_UNAVAILABLE_MESSAGE)
        return self._worker_thread.call(action, timeout)

    @property
    def _is_backlog_full(self) -> bool:
        return self._worker_thread.backlog_bytes > self._max_backlog_bytes

    def _get_last_request_id(self) -> int:
        with self.database.open_connection() as connection:
            return inbox.get_last_request_id(connection)

    def _read_pages_through(self, last_request_id: int) -> Iterator[InboxPage]:
        """Yield pages up to a fixed id. Other processes keep filling the inbox, so its end may never be reached."""
        while self._inbox_reader.last_read_id < last_request_id and (page := self._inbox_reader.read_page()):
            yield page

    def _enqueue_next_page(self) -> bool:
        """Queue the next requests, unless the backlog is full. Return whether the end of the inbox was reached."""
        with self._inbox_lock:
            if self._is_backlog_full:
                return False
            read_started_us = self._clock.get_time_us()
            page = self._inbox_reader.read_page()
            for entry in page.entries if page else ():
                size_bytes = self._adapters[entry.adapter_name].estimate_size(entry.payload)
                self._worker_thread.enqueue_entry(entry, size_bytes)
            self._last_queued_id = self._inbox_reader.last_read_id
            self._watermark_us = page.last_arrived_us if page else read_started_us
            return page is None

    def _poll_inbox(self) -> float:
        """Queue a page and report the status if that is due. Return the seconds until the next poll."""
        is_idle = True
        try:
            is_idle = self._enqueue_next_page() or self._is_backlog_full
            if time.monotonic() >= self._next_report_time:
                self._report_status()
                self._next_report_time = time.monotonic() + _REPORT_INTERVAL_SECONDS
        except shards.ShardFencedError:
            logger.warning("Stopping %s, because another actor has taken over its shard", self._owner)
            self.stop()
        except UnavailableError:
            pass  # the worker thread logs the outage
        return _POLL_INTERVAL_SECONDS if is_idle else 0.0

    def _report_catch_up_progress(self) -> None:
        """Show the supervisor that a long start advances. The shard is not healthy yet, so there is no report time."""
        status = shards.ShardStatus(
            processed_id=self._worker_thread.progress.processed_id, commit_count=self._worker_thread.commit_count
        )
        with suppress(UnavailableError), self.database.begin_transaction() as connection:
            shards.save_status(connection, self._owner, status)

    def _report_status(self) -> None:
        progress = self._worker_thread.progress
        status = shards.ShardStatus(
            processed_id=progress.processed_id,
            processed_wall_us=progress.processed_wall_us,
            reported_wall_us=self._clock.get_time_us(),
            lag_seconds=self._worker_thread.lag,
            commit_count=self._worker_thread.commit_count,
            dropped=dict(self.dropped),
            hosts_in_memory=self._worker_thread.hosts_in_memory,
            machine_name=MACHINE_NAME,
        )
        with self.database.begin_transaction() as connection:
            shards.save_status(connection, self._owner, status)


class ShardActor:
    """The Ray actor of a shard. A new one recovers from the checkpoints, the stored records and the inbox."""

    def __init__(self, config: ShardConfig, owner: str, index: int, shard_count: int) -> None:
        self._exit_reason = "it has stopped"
        self._service = ShardService(config, owner, index, shard_count, self._record_failure)
        self._service.start()

    def call(self, action: Callable[[FeedbackHandler], Result], timeout: float) -> Result:
        """Run `ShardService.call`."""
        return self._service.call(action, timeout)

    def wait_for_exit(self) -> str:
        """Block until the shard has stopped, and return the reason."""
        while self._service.is_alive():
            time.sleep(_POLL_INTERVAL_SECONDS)
        return self._exit_reason

    def _record_failure(self) -> None:
        self._exit_reason = f"its worker failed with {sys.exception()!r}"
