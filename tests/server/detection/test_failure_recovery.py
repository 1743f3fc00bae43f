"""Extreme values, damaged stored state, and a database that rejects or delays writes."""

import dataclasses

import numpy as np
import polars as pl
import pytest
from sqlalchemy import event, func, select, text, update

from oddhost.core.errors import UnavailableError
from oddhost.report.serialization import serialize_incident
from oddhost.server.store import schema
from tests.engine.synthetic import HOST_PROFILES, HostProfile, SyntheticHost, get_start_hours
from tests.server.detection.harness import (
    block_worker,
    fetch_rows,
    label_hours,
    list_incidents,
    read_records,
    send_records,
)
from tests.servers import wait_until


@pytest.fixture
def faulty_hosts():
    hosts = [SyntheticHost(HostProfile(seed, 300, 3, 1), 2, name) for seed, name in enumerate(["web", "db"])]
    for host in hosts:
        host.inject_offset("m0", 30, 1, 30)
    return hosts


def count_records_by_host(service):
    return dict(fetch_rows(service, select(schema.records.c.host, func.count()).group_by(schema.records.c.host)))


def test_extreme_values_stop_neither_worker_nor_other_hosts(start_service):
    service = start_service()
    for index, value in enumerate([1e38, 1e39, 1e150, 1e300, 1.7e308, -1.7e308, np.inf, np.nan, 5e-324]):
        for unit in (1, 1e-300, 1e305):
            host = SyntheticHost(HostProfile(1, 300, 3, unit), 1, f"odd-{index}-{unit}")
            host.columns["m0"][host.get_mask(20, 1)] = value
            host.columns["m1"][host.get_mask(22, 1)] = value * np.resize([1, -1], 12)
            service.accept_records(host.to_frame())
    service.flush(5)
    assert service.is_healthy
    assert service.host_count == 27
    assert set(service.dropped) == {"impossible_value"}
    assert [serialize_incident(incident, service.options.engine.knowledge) for incident in list_incidents(service)]


def test_damaged_checkpoint_is_rebuilt_from_records(start_service):
    hosts = [
        SyntheticHost(dataclasses.replace(HOST_PROFILES[1], seed=seed), 5, name)
        for seed, name in enumerate(["web", "db"])
    ]
    service = start_service()
    for host in hosts:
        host.inject_offset("m0", 100, 1, 30)
        send_records(service, host.to_frame(0, 90))
    with service.database.begin_transaction() as connection:
        connection.execute(update(schema.checkpoints).where(schema.checkpoints.c.host == "web").values(state=b"junk"))
    service = start_service()
    for host in hosts:
        send_records(service, host.to_frame(90))
    assert get_start_hours(list_incidents(service)) == [100, 100]


def test_damaged_verdict_is_logged_and_skipped(start_service, caplog):
    host, service = SyntheticHost(HOST_PROFILES[1], 6), start_service()
    first_span, _ = (host.inject_offset("m0", hour, 1, 30) for hour in (60, 100))
    send_records(service, host.to_frame(0, 90))
    verdict = label_hours(service, first_span, True, "cache")
    with service.database.begin_transaction() as connection:
        connection.execute(update(schema.verdicts).values(lesson=b"junk"))
    service = start_service()
    send_records(service, host.to_frame(90))
    assert get_start_hours(list_incidents(service)) == [60, 100]
    assert f"the stored verdict {verdict.id} is damaged" in caplog.text


def reject_rows(service, table, sqlite_condition, postgresql_condition=None):
    """Make the database reject the rows that meet a condition, in which `new.` qualifies the columns."""
    statement = (
        f"create trigger reject_{table} before insert on {table} when {sqlite_condition}"
        " begin select raise(abort, 'no'); end"
        if service.database.is_sqlite
        else f"alter table {table} add check (not ({(postgresql_condition or sqlite_condition).replace('new.', '')}))"
    )
    with service.database.begin_transaction() as connection:
        connection.execute(text(statement))


def test_rejected_incident_costs_no_records_even_after_restart(start_service, faulty_hosts):
    service = start_service()
    reject_rows(service, "incidents", "new.host = 'db'")
    send_records(service, pl.concat(host.to_frame(0, 40) for host in faulty_hosts))
    assert service.dropped == {"not_stored": 1}
    service = start_service()
    assert [incident.host for incident in list_incidents(service)] == ["web"]
    send_records(service, pl.concat(host.to_frame(40, 42) for host in faulty_hosts))
    assert service.is_healthy
    assert count_records_by_host(service) == {"web": 504, "db": 504}


def test_rejected_value_or_name_costs_only_its_values(start_service, faulty_hosts):
    host, service = faulty_hosts[0], start_service()
    host.columns["m1"][200] = rejected_value = 100.123
    value_hex = np.float64(rejected_value).tobytes().hex()
    reject_rows(
        service, "records", f"instr(new.readings, x'{value_hex}')", f"position('\\x{value_hex}'::bytea in readings) > 0"
    )
    reject_rows(service, "layouts", "cast(new.names as text) like '%m2%'")
    send_records(service, host.to_frame(0, 30.5))
    assert service.dropped == {"not_stored": 366 + 1}
    service = start_service()
    send_records(service, host.to_frame(30.5))
    expected = host.to_frame().drop("m2").with_columns(pl.col("m1").replace(rejected_value, None))
    assert read_records(service, "web").equals(expected)
    assert list_incidents(service) == host.scan().incidents()


def test_worker_resumes_when_full_or_read_only_database_becomes_writable(start_service, faulty_hosts):
    service = start_service()
    database = service.database

    def forbid_writes(connection):
        connection.exec_driver_sql("pragma max_page_count = 1" if database.is_sqlite else "set transaction read only")

    with block_worker(service):
        service.accept_records(faulty_hosts[0].to_frame())
        event.listen(database.engine, "begin", forbid_writes)
    wait_until(lambda: service.outage, 5)
    with pytest.raises(UnavailableError):
        service.accept_records(faulty_hosts[1].to_frame())
    event.remove(database.engine, "begin", forbid_writes)
    database.engine.dispose()
    wait_until(lambda: service.is_healthy, 5)
    service.flush()
    assert (count_records_by_host(service), len(list_incidents(service))) == ({"web": 576}, 1)


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_worker_retries_transaction_after_deadlock(start_service, faulty_hosts, caplog):
    service = start_service()
    count_waiting_locks = text("select count(*) from pg_locks where not granted")
    with service.database.begin_transaction() as other_connection:
        other_connection.execute(text("set local deadlock_timeout = '30s'; lock table hosts in share mode"))
        service.accept_records(faulty_hosts[0].to_frame())
        wait_until(lambda: fetch_rows(service, count_waiting_locks) != [(0,)])
        other_connection.execute(text("lock table records in share mode"))
    wait_until(lambda: count_records_by_host(service) == {"web": 576})
    assert "deadlock detected" in caplog.text
