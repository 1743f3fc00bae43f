"""Deletion of expired records, hosts, events and layouts."""

from contextlib import closing, contextmanager

import numpy as np
import pytest
from sqlalchemy import event, insert, select, text, update

from oddhost.core.time import SECONDS_PER_DAY, to_us
from oddhost.server.detection.retention import LayoutCleaner
from oddhost.server.detection.write_batch import WriteBatch
from oddhost.server.store import schema
from oddhost.server.store.database import Database
from oddhost.server.store.records import make_record_row
from oddhost.server.store.retention import MIN_UNUSED_LAYOUTS, delete_expired_history, delete_unused_layouts
from tests.engine.synthetic import HOST_PROFILES, HostProfile, SyntheticHost, get_start_hours, to_datetime
from tests.server.detection.harness import (
    advance_clock,
    count_rows,
    get_worker,
    label_hours,
    list_incidents,
    send_records,
)
from tests.servers import wait_until


@pytest.fixture
def database(database_url):
    with closing(Database(database_url)) as database:
        database.migrate()
        yield database


def get_layout_ids(database):
    with database.open_connection() as connection:
        return set(connection.scalars(select(schema.layouts.c.id)))


def insert_layouts(connection, layout_ids):
    connection.execute(insert(schema.layouts), [{"id": layout_id, "names": []} for layout_id in layout_ids])


def insert_record(connection, host, time_us, layout_id):
    record = {"host": host, "time_us": time_us, "layout": layout_id, "readings": b"", "judged": True}
    connection.execute(insert(schema.records).values(record))
    connection.execute(update(schema.hosts).values(last_us=time_us))


def test_retention_bounds_records_and_keeps_verdicts(start_service, clock):
    host = SyntheticHost(HOST_PROFILES[1], 10)
    first_span = host.inject_offset("m0", 50, 1, 20)
    host.inject_offset("m0", 230, 1, 20)
    service = start_service(keep_records=2 * SECONDS_PER_DAY)
    send_records(service, host.to_frame(0, 200))
    label_hours(service, first_span, anomalous=False)
    for _ in range(3):
        advance_clock(service, clock, 1)
    assert count_rows(service, schema.records) == 2 * 288 + 1
    assert count_rows(service, schema.inbox) == 0
    assert service.hosts_in_memory == 0
    service = start_service(keep_records=2 * SECONDS_PER_DAY)
    send_records(service, host.to_frame(200))
    assert get_start_hours(list_incidents(service)) == [50]
    for _ in range(3):
        advance_clock(service, clock, 50)
    assert (service.host_count, count_rows(service, schema.verdicts)) == (0, 1)


def test_retention_keeps_hosts_after_long_downtime(start_service, clock):
    service = start_service()
    send_records(service, SyntheticHost(HOST_PROFILES[1], 1).to_frame())
    service.stop()
    clock.hours += 1_000
    service = start_service()
    for _ in range(4):
        advance_clock(service, clock, 1)
    assert service.host_count == 1


def test_retention_keeps_host_with_pending_record(start_service, clock):
    clock.hours = 24
    host, service = SyntheticHost(HostProfile(0, 600, 2, 1), 6), start_service(keep_records=3600)
    send_records(service, host.to_frame(0, 20))
    advance_clock(service, clock, 0.9)
    advance_clock(service, clock, 0.09)
    send_records(service, host.to_frame(23, 23.1))
    for _ in range(4):
        advance_clock(service, clock, 0.01)
    row = get_worker(service)._runner.hosts["web"]
    assert row.first_us == to_us(to_datetime(0))
    assert row.last_us == to_us(to_datetime(23))


def test_delete_expired_history_uses_anti_join_on_postgresql(postgres):
    """With NOT IN, PostgreSQL scans all incidents for each event once the ids exceed `work_mem`."""
    statements = []
    incident = {"host": "a", "start_us": 0, "severity": "", "score": 0, "metrics": [], "backfilled": False}
    opened = {"change": "opened", "made_wall_us": 0, "handled": True}
    with closing(Database(postgres.create_database())) as database:
        database.migrate()
        with database.begin_transaction() as connection:
            connection.execute(insert(schema.incidents), [incident | {"id": str(index)} for index in range(6_000)])
            connection.execute(insert(schema.events), [opened | {"incident": name} for name in ("1", "deleted")])
            connection.execute(text("set local work_mem = '64kB'; analyze"))
            event.listen(connection, "before_cursor_execute", lambda *arguments: statements.append(arguments[2]))
            delete_expired_history(connection, 0, 0)
            (delete_events,) = [statement for statement in statements if statement.startswith("DELETE FROM events")]
            query_plan = "".join(connection.exec_driver_sql(f"explain {delete_events}").scalars())
            remaining_events = connection.execute(schema.events.select()).all()
    assert "Anti Join" in query_plan, query_plan
    assert [row.incident for row in remaining_events] == ["1"]


def test_delete_unused_layouts_keeps_referenced_layouts_even_if_stored_during_scan(database, monkeypatch):
    host = {"name": "a", "first_us": 0, "last_us": 0, "arrived_wall_us": 0, "records_needed": 0, "heat": b""}
    with database.begin_transaction() as connection:
        insert_layouts(connection, ["current", "stored", "reused", *map(str, range(MIN_UNUSED_LAYOUTS))])
        connection.execute(insert(schema.hosts).values(**host, layout="current"))
        insert_record(connection, "a", 1, "stored")
    begin_snapshot = database.begin_snapshot

    @contextmanager
    def begin_snapshot_then_insert():
        with begin_snapshot() as connection:
            yield connection
        with database.begin_transaction() as connection:
            insert_record(connection, "a", 2, "reused")

    monkeypatch.setattr(database, "begin_snapshot", begin_snapshot_then_insert)
    delete_unused_layouts(database)
    assert get_layout_ids(database) == {"current", "stored", "reused"}


def test_layout_cleaner_runs_in_background(database):
    with database.begin_transaction() as connection:
        insert_layouts(connection, map(str, range(MIN_UNUSED_LAYOUTS)))
    cleaner = LayoutCleaner(database, initial_delay_seconds=0)
    cleaner.start()
    wait_until(lambda: not get_layout_ids(database))
    cleaner.stop()


def test_delete_unused_layouts_keeps_layout_that_late_record_reuses_during_scan(database, monkeypatch):
    with database.begin_transaction() as connection:
        insert_layouts(connection, map(str, range(MIN_UNUSED_LAYOUTS)))
    begin_snapshot = database.begin_snapshot

    @contextmanager
    def begin_snapshot_then_insert():
        with begin_snapshot() as connection:
            yield connection
        with database.begin_transaction() as connection:
            row = make_record_row("a", 1, "7", np.empty(0), 0, None)
            WriteBatch(layouts={"7": ()}, records=[row], late_layout_ids={"7"}).write(connection, 1)

    monkeypatch.setattr(database, "begin_snapshot", begin_snapshot_then_insert)
    delete_unused_layouts(database)
    assert get_layout_ids(database) == {"7"}
