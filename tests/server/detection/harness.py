"""Helpers that drive a detection service and read what it has stored."""

import threading
from contextlib import contextmanager
from datetime import timedelta

from sqlalchemy import func, select

from oddhost.core.incident import VerdictInput
from oddhost.core.time import to_us
from oddhost.server.store import records, schema
from oddhost.server.store.incidents import SELECT_INCIDENTS, row_to_incident
from tests.engine.synthetic import to_datetime


class FakeClock:
    """A wall clock that tests set in the hours of a SyntheticHost. It starts years after that host's records.

    Calling it gives the true time. The system clock is `error_hours` ahead of that.
    """

    def __init__(self):
        self.hours, self.error_hours = 30_000.0, 0.0

    def __call__(self):
        return to_us(to_datetime(self.hours))

    def get_system_time_us(self):
        return to_us(to_datetime(self.hours + self.error_hours))


def send_records(service, frame, **options):
    service.accept_records(frame, **options)
    service.flush()


def send_live(service, clock, hosts, start, end, step=0.25):
    """Advance the clock from hour `start` to hour `end`, and send the hosts' records of each step as it passes."""
    for index in range(round((end - start) / step)):
        clock.hours = start + (index + 1) * step
        for host in hosts:
            service.accept_records(host.to_frame(start + index * step, clock.hours))
        service.flush()


def advance_clock(service, clock, hours):
    """Advance the clock, and let the worker run a round at the new time."""
    clock.hours += hours
    service.flush()


def label_hours(service, span, anomalous, fault=None):
    """Give a verdict on the host `web`, from the first hour of `span` to just before the second."""
    start, end = to_datetime(span[0]), to_datetime(span[1]) - timedelta(seconds=1)
    return service.label_range("web", start, end, VerdictInput(anomalous, fault))


def get_worker(service):
    return service._worker_thread._worker


def get_worker_queue(service):
    return service._worker_thread._queue


@contextmanager
def block_worker(service):
    """Keep the worker thread of a service or a shard busy until the block ends."""
    blocked, released = threading.Event(), threading.Event()
    get_worker_queue(service).put(lambda: (blocked.set(), released.wait(60)))
    try:
        assert blocked.wait(60)
        yield
    finally:
        released.set()


def enqueue_flush_calls(service, count):
    """Leave the worker's queue as `count` concurrent callers of `flush` do."""
    for _ in range(count):
        get_worker_queue(service).put(lambda: None)


def fetch_rows(service, query):
    with service.database.open_connection() as connection:
        return connection.execute(query).all()


def count_rows(service, table):
    return fetch_rows(service, select(func.count()).select_from(table))[0][0]


def read_records(service, host):
    with service.database.open_connection() as connection:
        return records.read_frame(connection, host, 0, 2**62)


def list_incidents(service):
    return [row_to_incident(row) for row in fetch_rows(service, SELECT_INCIDENTS.order_by("start_us", "host"))]


def list_events(service):
    """Return the host, the fault and the change of each event, oldest first."""
    query = select(schema.incidents.c.host, schema.incidents.c.fault, schema.events.c.change)
    query = query.join(schema.events, schema.events.c.incident == schema.incidents.c.id)
    return [tuple(row) for row in fetch_rows(service, query.order_by(schema.events.c.id))]
