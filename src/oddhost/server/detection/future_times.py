"""Repair the hosts whose stored times are in the future, because they were stored while the clock was ahead."""

import logging
from dataclasses import replace

from oddhost.server.detection.runner import DetectionRunner
from oddhost.server.ingest.reorder_buffer import MAX_CLOCK_SKEW_US, ReorderBuffer
from oddhost.server.store import checkpoints, hosts, records
from oddhost.server.store.database import Database

_TOLERANCE_US = 2 * MAX_CLOCK_SKEW_US

logger = logging.getLogger(__name__)


def correct_future_times(
    database: Database, runner: DetectionRunner, reorder_buffer: ReorderBuffer, now_us: int
) -> None:
    """Move the hosts' times back to `now_us` or earlier. No row may be staged. After a failure, it can be repeated.

    A future arrival time would suppress `no data`, and a future record would make all real ones late. Such a record
    stays stored, and is removed only from the detector, once the host has sent a current one.
    """
    max_time_us = now_us + _TOLERANCE_US
    future_hosts = [host for host in runner.hosts.values() if max(host.arrived_wall_us, host.last_us) > max_time_us]
    for host in future_hosts:
        row = host
        if host.arrived_wall_us > max_time_us:
            # The last record's time is the best remaining estimate of its arrival.
            arrived_us = min(host.last_us, now_us)
            row = replace(row, arrived_wall_us=arrived_us, evaluated_wall_us=min(row.evaluated_wall_us, arrived_us))
        if host.last_us > max_time_us:
            with database.open_connection() as connection:
                last_us = records.get_last_time_us(connection, host.name, now_us + MAX_CLOCK_SKEW_US)
            if last_us is not None and last_us > now_us - _TOLERANCE_US:
                row = replace(row, last_us=last_us, score=None, score_buckets=b"")
        if row is host:
            continue
        with database.begin_transaction() as connection:
            hosts.save_hosts(connection, [row])
            records.exclude_records_after(connection, row.name, row.last_us)
            checkpoints.delete_checkpoint_after(connection, row.name, row.last_us)
        runner.replace_host(row)
        reorder_buffer.rewind_host(row.name, row.last_us)
        if row.last_us != host.last_us:
            logger.warning("Host %r has records from the future; its detector continues without them", row.name)
