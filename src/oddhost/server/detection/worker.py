"""The worker's processing round: from decoded requests, through the engine, to committed rows."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

from oddhost.core.time import MICROSECONDS_PER_SECOND, NEVER_US
from oddhost.engine.interface import Engine
from oddhost.server.detection.assignment import HostAssignment, InboxProgress
from oddhost.server.detection.batch_repair import repair_batch
from oddhost.server.detection.clock import STEP_TOLERANCE_US, ServiceClock
from oddhost.server.detection.detector_cache import DetectorCache, compute_cache_limit
from oddhost.server.detection.drop_journal import DropJournal
from oddhost.server.detection.feedback import FeedbackHandler
from oddhost.server.detection.future_times import correct_future_times
from oddhost.server.detection.late_records import LateRecordHandler
from oddhost.server.detection.no_data import NoDataMonitor
from oddhost.server.detection.options import ServiceOptions, seconds_to_us
from oddhost.server.detection.retention import RetentionEnforcer
from oddhost.server.detection.runner import DetectionRunner
from oddhost.server.detection.write_batch import WriteBatch
from oddhost.server.ingest.adapters import HostRecord, IngestAdapter
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.inbox_reader import InboxEntry, InboxPage
from oddhost.server.ingest.outcomes import OutcomeLog
from oddhost.server.ingest.reorder_buffer import ReorderBuffer
from oddhost.server.store import hosts, incidents, records, silences, verdicts
from oddhost.server.store.database import Database, WriteRejectedError, translate_rejection_errors

_MAX_RECORDS_PER_TRANSACTION = 5_000
_MAX_MAINTENANCE_INTERVAL_US = 5 * MICROSECONDS_PER_SECOND

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class RetryFunction(Protocol):
    """Runs an action, repeats it for as long as it raises UnavailableError, and returns its result."""

    def __call__(self, action: Callable[[], Result], /) -> Result: ...


class DetectionWorker:
    """Evaluates requests in rounds, and commits the results of each. Use `load_worker` to create one.

    Only one thread may call its methods, except `has_host`. Any thread may read its attributes and properties.

    Attributes
    ----------
    progress : InboxProgress
        The end of the last completed round.
    commit_count : int
        The number of transactions with results that it has committed.
    """

    def __init__(
        self,
        *,
        database: Database,
        options: ServiceOptions,
        adapters: Mapping[str, IngestAdapter],
        assignment: HostAssignment,
        retry: RetryFunction,
        clock: ServiceClock,
        dropped: DropCounter,
        outcomes: OutcomeLog,
        reorder_buffer: ReorderBuffer,
        engine: Engine,
        cache: DetectorCache,
        runner: DetectionRunner,
        late_handler: LateRecordHandler,
        drop_journal: DropJournal,
        no_data_monitor: NoDataMonitor,
        retention: RetentionEnforcer,
    ) -> None:
        self._database = database
        self._options = options
        self._adapters = adapters
        self._assignment = assignment
        self._retry = retry
        self._clock = clock
        self._dropped = dropped
        self._outcomes = outcomes
        self._reorder_buffer = reorder_buffer
        self._engine = engine
        self._cache = cache
        self._runner = runner
        self._late_handler = late_handler
        self._drop_journal = drop_journal
        self._no_data_monitor = no_data_monitor
        self._retention = retention
        self._batch = WriteBatch()
        self._maintenance_windows: list[silences.Silence] = []
        """The windows that may cover the records of the current round."""
        self._staged_records: dict[str, list[HostRecord]] = {}
        """The records from which `_batch` results, by host."""
        self._clock_step_count = clock.step_count
        self._last_entry_id = 0
        self._maintenance_interval_us = min(_MAX_MAINTENANCE_INTERVAL_US, seconds_to_us(options.no_data_after) // 4)
        self._last_maintenance_us = NEVER_US
        self.progress = InboxProgress(0, 0)
        self.commit_count = 0

    @property
    def host_count(self) -> int:
        return len(self._runner.hosts)

    @property
    def hosts_in_memory(self) -> int:
        return len(self._cache)

    def has_host(self, host: str) -> bool:
        return host in self._runner.hosts

    def reset_no_data_timeouts(self, now_us: int) -> None:
        """Give every host its full timeout again, after a period in which no record could arrive."""
        self._no_data_monitor.reset_timeouts(now_us)

    def replay_pages(self, pages: Iterable[InboxPage], now_us: int) -> None:
        """Process the requests that were acknowledged before this start, without counting their drops twice."""
        for page in self._drop_journal.iter_replay_pages(pages, now_us):
            self.process_entries(page.entries, page.last_arrived_us)

    def process_entries(self, entries: Iterable[InboxEntry], now_us: int) -> None:
        """Run one round. `now_us` must not be later than the arrival of any entry that a later round will get."""
        for entry in entries:
            self._add_entry(entry)
        for adapter in self._adapters.values():
            self._drain_adapter(adapter, now_us)
        ready = list(self._reorder_buffer.pop_ready_records(now_us))
        late_records = self._reorder_buffer.pop_late_records()
        start_times_us = [released.records[0].time_us for released in ready]
        for host, host_records in late_records.items():  # a rebuild evaluates the host's stored records too
            start_times_us += (self._runner.hosts[host].first_us, min(record.time_us for record in host_records))
        self._retry(partial(self._refresh_shared_state, min(start_times_us, default=None)))
        # Late records come first: they read what earlier rounds stored, and history must precede newer records.
        for host, host_records in late_records.items():
            self._retry(
                partial(self._late_handler.store_records, host_records, self._maintenance_windows, now_us, self._batch)
            )
            self._track_staged_records(host, host_records, now_us)
        if self._batch:
            self._flush_batch(now_us)
        for released in ready:
            self._retry(partial(self._runner.evaluate_records, released, self._maintenance_windows, self._batch))
            self._track_staged_records(released.host, released.records, now_us)
        self._flush_batch(now_us)
        self.progress = InboxProgress(self._last_entry_id, now_us)

    def run_maintenance(self) -> None:
        """If it is due, check for silent hosts and delete some expired data. There must be no significant backlog."""
        now_us = self.progress.processed_wall_us
        if abs(now_us - self._last_maintenance_us) < self._maintenance_interval_us:
            return
        self._last_maintenance_us = now_us
        self._retry(self._handle_clock_steps)
        if now_us > self._clock.get_time_us() + STEP_TOLERANCE_US:
            return  # the round's time precedes a backward step
        self._late_handler.discard_expired_budgets()
        self._retry(self._update_cache_limit)
        self._retry(self._check_silent_hosts)
        self._flush_batch(now_us)
        self._retry(partial(self._retention.delete_expired_data, self.progress))

    def commit(self, batch: WriteBatch, now_us: int) -> None:
        """Write a batch in one transaction, or raise WriteRejectedError or UnavailableError."""
        with translate_rejection_errors(), self._database.begin_transaction() as connection:
            batch.write(connection, now_us)
            self._drop_journal.write(connection, self._last_entry_id, now_us, self.has_host)
        self._drop_journal.confirm_commit(now_us)
        self.commit_count += 1

    def _add_entry(self, entry: InboxEntry) -> None:
        adapter = self._adapters[entry.adapter_name]
        try:
            adapter.add_payload(entry.payload, entry.arrived_us)
            self._drain_adapter(adapter, entry.arrived_us)
        except Exception:  # if it propagated, the same request would stop the worker after every restart
            logger.exception("Skipping inbox request %d, on which adapter %r failed", entry.id, entry.adapter_name)
        self._last_entry_id = entry.id

    def _drain_adapter(self, adapter: IngestAdapter, now_us: int) -> None:
        for record in adapter.pop_ready_records(now_us):
            if self._assignment.owns_host(record.host):
                self._reorder_buffer.add_record(record, now_us)

    def _refresh_shared_state(self, earliest_record_us: int | None) -> None:
        """Reload what other threads and processes change: maintenance windows, and verdicts."""
        with self._database.open_connection() as connection:
            if earliest_record_us is not None:
                self._maintenance_windows = silences.list_maintenance_windows(connection, earliest_record_us)
            self._assignment.sync_feedback(connection, self._engine)

    def _track_staged_records(self, host: str, host_records: list[HostRecord], now_us: int) -> None:
        """Note that a host's records are in the batch, and write the batch if it is full."""
        self._staged_records[host] = host_records
        if len(self._batch.records) >= _MAX_RECORDS_PER_TRANSACTION or self._cache.is_over_limit:
            self._flush_batch(now_us)

    def _flush_batch(self, now_us: int) -> None:
        if self._batch or self._drop_journal.needs_commit(now_us):
            try:
                self._retry(partial(self.commit, self._batch, now_us))
            except WriteRejectedError:
                self._commit_hosts_separately(now_us)
            self._batch = WriteBatch()
        self._staged_records.clear()
        self._cache.evict_detectors(now_us)

    def _commit_hosts_separately(self, now_us: int) -> None:
        """Drop the values that the database rejects, because it would reject them after a restart too."""
        for host, batch in self._batch.split_by_host().items():
            try:
                self._retry(partial(self.commit, batch, now_us))
            except WriteRejectedError as error:
                logger.error("The database rejected a value of host %r: %s", host, error)
                self._commit_accepted_values(host, batch, now_us)

    def _commit_accepted_values(self, host: str, batch: WriteBatch, now_us: int) -> None:
        if host in self._cache:  # the stored records will lack values that the detector has seen
            self._cache.stage_checkpoint(host, batch)
        repaired = self._retry(partial(repair_batch, self._database, batch, now_us))
        try:
            self._retry(partial(self.commit, repaired.batch, now_us))
        except WriteRejectedError:  # such as by a deferred constraint, which no probe reaches
            self._runner.roll_back_host(host, batch)
            rejected_times_us = {row["time_us"] for row in batch.records}
        else:
            self._dropped.record(host, "not_stored", repaired.rejected_value_count)
            rejected_times_us = repaired.rejected_times_us
        for record in self._staged_records.get(host, ()):
            if record.time_us in rejected_times_us:
                self._outcomes.count_record(record, is_stored=False)

    def _handle_clock_steps(self) -> None:
        """Keep a step of the clock from counting as a host's silence, and from leaving times in the future."""
        now_us = self._clock.get_time_us()
        if (step_count := self._clock.step_count) != self._clock_step_count:
            self._clock_step_count = step_count
            self._no_data_monitor.reset_timeouts(self._clock.get_time_us())
        self._no_data_monitor.unconfirmed_us = self._clock.unconfirmed_us
        if not self._clock.may_be_behind:
            correct_future_times(self._database, self._runner, self._reorder_buffer, now_us)

    def _update_cache_limit(self) -> None:
        """Recompute the limit, because the number of shards and a container's memory limit can change."""
        with self._database.open_connection() as connection:
            self._cache.max_bytes = compute_cache_limit(connection, self._options.max_cache_bytes)

    def _check_silent_hosts(self) -> None:
        now_us, own_hosts = self.progress.processed_wall_us, self._runner.hosts
        with self._database.open_connection() as connection:
            min_progress = self._assignment.get_min_progress(connection, self.progress)
            monitored_hosts = self._assignment.get_no_data_hosts(connection, own_hosts)
            arrivals_us = (host.arrived_wall_us for host in (monitored_hosts or own_hosts).values())
            windows = silences.list_maintenance_windows(connection, min(arrivals_us, default=now_us))
            if monitored_hosts is not None:
                self._no_data_monitor.load_drops(connection, now_us)
        self._runner.end_incidents_of_gone_hosts(
            lambda host: self._no_data_monitor.is_gone_and_overdue(host, windows, now_us), self._batch
        )
        if monitored_hosts is not None:
            self._no_data_monitor.check_hosts(monitored_hosts, windows, min_progress.processed_wall_us, self._batch)


def load_worker(
    database: Database,
    options: ServiceOptions,
    adapters: Mapping[str, IngestAdapter],
    assignment: HostAssignment,
    dropped: DropCounter,
    clock: ServiceClock,
    retry: RetryFunction,
) -> tuple[DetectionWorker, FeedbackHandler]:
    """Load the stored state of the assigned hosts, and build a worker and a feedback handler on one engine."""
    started_us, outcomes = clock.get_time_us(), OutcomeLog()
    with database.open_connection() as connection:
        feedback = verdicts.load_active_feedback(connection)
        host_rows = [host for host in hosts.list_hosts(connection) if assignment.owns_host(host.name)]
        no_data_incidents = incidents.list_open_no_data_incidents(connection)
        anomaly_rows = [
            row for row in incidents.list_open_anomaly_rows(connection) if assignment.owns_host(row["host"])
        ]
        drop_journal = DropJournal(connection, dropped, assignment.shard)
        names_by_layout_id = records.load_current_layouts(connection)
        max_cache_bytes = compute_cache_limit(connection, options.max_cache_bytes)
    engine = Engine(replace(options.engine, max_metrics=options.max_metrics, is_input_ordered=True), feedback)
    cache = DetectorCache(database, engine, max_cache_bytes)
    runner = DetectionRunner(engine, cache, host_rows, anomaly_rows, dropped)
    reorder_buffer = ReorderBuffer(
        seconds_to_us(options.grace),
        options.max_hosts,
        options.max_metrics,
        dropped,
        outcomes,
        lambda host: retry(partial(runner.get_tracked_names, host)),
    )
    for host in host_rows:
        interval_us = seconds_to_us(host.interval or 0)
        reorder_buffer.restore_host(host.name, host.last_us, interval_us, names_by_layout_id.get(host.layout_id, ()))
    worker = DetectionWorker(
        database=database,
        options=options,
        adapters=adapters,
        assignment=assignment,
        retry=retry,
        clock=clock,
        dropped=dropped,
        outcomes=outcomes,
        reorder_buffer=reorder_buffer,
        engine=engine,
        cache=cache,
        runner=runner,
        late_handler=LateRecordHandler(database, options, runner, reorder_buffer, dropped, outcomes),
        drop_journal=drop_journal,
        no_data_monitor=NoDataMonitor(seconds_to_us(options.no_data_after), started_us, no_data_incidents),
        retention=RetentionEnforcer(database, options, assignment, runner, reorder_buffer, clock),
    )
    return worker, FeedbackHandler(database, engine, cache, runner, clock.get_time_us, outcomes)
