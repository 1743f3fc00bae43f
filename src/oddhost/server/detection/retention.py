"""Schedule the deletion of expired data. The statements are in `oddhost.server.store.retention`."""

import logging

from oddhost.core.periodic import PeriodicTask
from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY, SECONDS_PER_HOUR
from oddhost.server.detection.assignment import HostAssignment, InboxProgress
from oddhost.server.detection.clock import ServiceClock
from oddhost.server.detection.options import ServiceOptions, seconds_to_us
from oddhost.server.detection.runner import DetectionRunner
from oddhost.server.ingest.reorder_buffer import ReorderBuffer
from oddhost.server.store import inbox, retention
from oddhost.server.store.database import Database

_HOSTS_PER_STEP = 100
_RATE_LOOKBACK_US = 120 * MICROSECONDS_PER_SECOND
_MAX_STARTUP_GRACE_US = SECONDS_PER_DAY * MICROSECONDS_PER_SECOND

logger = logging.getLogger(__name__)


class RetentionEnforcer:
    """Deletes expired data in small steps, so that it never delays the worker for long.

    Each step trims the inbox and covers some of the worker's hosts. The step after a full pass over the hosts deletes
    expired incidents and silences instead. Ages exclude the clock's unconfirmed time, so a wrong clock deletes nothing.
    """

    def __init__(
        self,
        database: Database,
        options: ServiceOptions,
        assignment: HostAssignment,
        runner: DetectionRunner,
        reorder_buffer: ReorderBuffer,
        clock: ServiceClock,
    ) -> None:
        self._database = database
        self._assignment = assignment
        self._runner = runner
        self._clock = clock
        self._reorder_buffer = reorder_buffer
        self._record_retention_us = seconds_to_us(options.keep_records)
        self._incident_retention_us = seconds_to_us(options.keep_incidents)
        # A sample may wait in its adapter and again in the reorder buffer, and a rate needs the preceding sample.
        self._inbox_retention_us = 2 * seconds_to_us(options.grace) + _RATE_LOOKBACK_US
        # Downtime of the service must not expire hosts, so after a start each gets up to a day to report again.
        self._hosts_expire_after_uptime_us = min(self._record_retention_us, _MAX_STARTUP_GRACE_US)
        self._remaining_names: list[str] = []

    def delete_expired_data(self, progress: InboxProgress) -> None:
        """Run one step at the wall time of `progress`. If the transaction fails, the step can be repeated."""
        now_us = min(progress.processed_wall_us, self._clock.get_time_us()) - self._clock.unconfirmed_us
        step_names = self._remaining_names[-_HOSTS_PER_STEP:]
        can_expire_hosts = self._clock.stable_duration_us > self._hosts_expire_after_uptime_us
        hosts = [self._runner.hosts[name] for name in step_names if name in self._runner.hosts]
        expired_names = [
            host.name
            for host in hosts
            if can_expire_hosts
            and host.arrived_wall_us < now_us - self._record_retention_us
            and not self._reorder_buffer.has_pending_records(host.name)
        ]
        with self._database.begin_transaction() as connection:
            processed_id, processed_wall_us = self._assignment.get_min_progress(connection, progress)
            inbox.delete_processed_requests(
                connection, through_id=processed_id, now_us=processed_wall_us, retention_us=self._inbox_retention_us
            )
            self._clock.save_state(connection)
            retention.delete_expired_records(connection, hosts, now_us, self._record_retention_us)
            for name in expired_names:
                retention.delete_host(connection, name)
            if not step_names:
                retention.delete_expired_history(connection, now_us, self._incident_retention_us)
        for name in expired_names:
            self._runner.remove_host(name)
            self._reorder_buffer.remove_host(name)
        self._remaining_names = self._remaining_names[:-_HOSTS_PER_STEP] if step_names else list(self._runner.hosts)


class LayoutCleaner:
    """Deletes unused layouts in its own thread: after `initial_delay_seconds`, and then daily."""

    def __init__(self, database: Database, initial_delay_seconds: float = SECONDS_PER_HOUR) -> None:
        self._task = PeriodicTask(
            "layout-cleaner",
            lambda: retention.delete_unused_layouts(database),
            SECONDS_PER_DAY,
            initial_delay_seconds=initial_delay_seconds,
            error_message="Could not delete the unused lists of metric names",
            logger=logger,
        )

    def start(self) -> None:
        self._task.start()

    def stop(self) -> None:
        """Stop without waiting for a scan in progress, which has written nothing."""
        self._task.stop(0)
