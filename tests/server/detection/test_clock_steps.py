"""Steps of the server's system clock delete nothing, and neither raise nor suppress `no data`."""

import pytest
from sqlalchemy import select

from oddhost.core.time import to_us
from oddhost.server.detection import clock as clock_module
from oddhost.server.store import schema, silences
from tests.engine.synthetic import DAY, MINUTE, HostProfile, SyntheticHost, to_datetime
from tests.server.detection.harness import (
    advance_clock,
    count_rows,
    fetch_rows,
    list_events,
    send_live,
    send_records,
)

SECOND = MINUTE / 60
TABLES = (schema.records, schema.hosts, schema.checkpoints, schema.incidents, schema.silences)


@pytest.fixture
def hosts():
    hosts = [SyntheticHost(HostProfile(seed, 300, 3, 1), 4, name) for seed, name in enumerate(["web", "db"])]
    hosts[0].inject_offset("m0", 30, 1, 30)
    return hosts


@pytest.fixture
def service(start_service, clock, hosts):
    """A service that has run for two days, with a silence from hour 48 to 49."""
    clock.hours = 0
    service = start_service()
    send_live(service, clock, [], 0, 48, step=48)
    for host in hosts:
        send_records(service, host.to_frame(0, 48))
    with service.database.begin_transaction() as connection:
        silences.add_silence(connection, "lab", (clock(), to_us(to_datetime(49))), False, None, None, 0)
    run_for(service, clock, 20 * SECOND)
    return service


def run_for(service, clock, hours, round_count=4):
    for _ in range(round_count):
        advance_clock(service, clock, hours / round_count)


def count_all_rows(service):
    return [count_rows(service, table) for table in TABLES]


def simulate_reboot(monkeypatch):
    monkeypatch.setattr(clock_module, "_get_offset_cursor_name", lambda: "clock offset of the next boot")


@pytest.mark.parametrize("error_days", [15, 500, -15])
@pytest.mark.parametrize("disruption", ["none", "restart", "reboot", "lasting step"])
def test_wrong_clock_deletes_nothing_and_no_data_still_works(
    start_service, service, clock, hosts, monkeypatch, error_days, disruption
):
    expected_counts, clock.error_hours = count_all_rows(service), error_days * DAY
    if disruption == "reboot":
        simulate_reboot(monkeypatch)
    if disruption in ("restart", "reboot"):
        service = start_service()
    run_for(service, clock, 4 * MINUTE if disruption == "lasting step" else 24 * SECOND, 12)
    run_for(service, clock, 24 * SECOND)
    if disruption in ("none", "restart"):
        assert service.clock() == clock()  # so silences do not expire either
    clock.error_hours = 0
    run_for(service, clock, 24 * SECOND)
    assert service.clock() == clock()
    assert (count_all_rows(service), list_events(service)) == (expected_counts, [])
    send_live(service, clock, hosts[:1], 48, 49)
    assert list_events(service) == [("db", "no data", "opened")]


def test_wrong_clock_keeps_no_data_incident_open(service, clock, hosts):
    send_live(service, clock, hosts[:1], 48, 49)
    clock.error_hours = 15 * DAY
    run_for(service, clock, 4 * MINUTE)
    assert service.clock() == clock.get_system_time_us()
    assert list_events(service) == [("db", "no data", "opened")]


def test_lasting_step_is_confirmed_after_one_day(service, clock):
    clock.error_hours = 15 * DAY
    run_for(service, clock, 23)
    assert service.host_count == 2
    run_for(service, clock, 16)
    assert service.host_count == 0


def test_downtime_does_not_accumulate_if_uptime_is_always_under_one_day(start_service, clock):
    for _ in range(12):
        service = start_service()
        run_for(service, clock, 8)
        service.stop()
        clock.hours += 16
    assert service.service_clock.unconfirmed_us <= 6 * 16 * 3_600_000_000


def test_record_from_sender_with_same_short_step_is_dropped(service, clock, hosts):
    clock.error_hours = 15 * DAY
    send_records(service, hosts[0].to_frame(48, 48.01).with_columns(time=to_datetime(48 + 15 * DAY)))
    assert service.dropped == {"future": 3}


def test_host_recovers_from_record_that_was_stored_while_clock_was_ahead(service, clock, hosts):
    expected_count, clock.error_hours = count_rows(service, schema.records), 15 * DAY
    run_for(service, clock, 4 * MINUTE)
    send_records(service, hosts[0].to_frame(48, 48.01).with_columns(time=to_datetime(48 + 15 * DAY)))
    run_for(service, clock, 3 * MINUTE)
    assert count_rows(service, schema.records) == expected_count + 1
    clock.error_hours = 0
    hosts[0].inject_offset("m1", 49, 1, 30)
    send_live(service, clock, hosts, 48, 49.5)
    assert list_events(service) == [("web", None, "opened")]
    assert max(fetch_rows(service, select(schema.hosts.c.last_us)))[0] <= clock()
