"""Which incidents cause events for the notifier, and when `no data` incidents open and close."""

import polars as pl
import pytest
from sqlalchemy import select

from oddhost import Monitor
from oddhost.core.time import to_us
from oddhost.server.store import schema, silences
from tests.engine.synthetic import HostProfile, SyntheticHost, get_start_hours, to_datetime
from tests.server.detection.harness import fetch_rows, list_events, list_incidents, send_live, send_records


@pytest.fixture
def hosts():
    return [SyntheticHost(HostProfile(seed, 300, 3, 1), 4, name) for seed, name in enumerate(["web", "db", "cache"])]


@pytest.fixture
def service(start_service, clock, hosts):
    """A service after a backfill with one incident that has ended and a warning that is open."""
    hosts[0].inject_offset("m0", 60, 1, 30)
    hosts[1].inject_offset("m0", 79, 2, 7)
    clock.hours = 80
    service = start_service(no_data_after=2400)
    for host in hosts:
        send_records(service, host.to_frame(0, 80), backfill=True)
    return service


@pytest.fixture
def web_and_db(clock):
    clock.hours = 24
    return [SyntheticHost(HostProfile(seed, 600, 2, 1), 6, name) for seed, name in enumerate(["web", "db"])]


def add_maintenance_window(service, pattern, start_hour, end_hour):
    span_us = (to_us(to_datetime(start_hour)), to_us(to_datetime(end_hour)))
    with service.database.begin_transaction() as connection:
        silences.add_silence(connection, pattern, span_us, True, None, None, 0)


def list_no_data_events(service):
    return [(host, change) for host, fault, change in list_events(service) if fault == "no data"]


def test_events_skip_backfill_and_open_live_incident_once(start_service, service, clock, hosts):
    hosts[2].inject_offset("m1", 82, 1, 30)
    send_live(service, clock, hosts, 80, 82.5)
    assert list_events(service) == [("cache", None, "opened")]
    service = start_service(no_data_after=2400)
    send_live(service, clock, hosts, 82.5, 85)
    assert get_start_hours(list_incidents(service)) == [60, 79.17, 82]
    assert list_events(service) == [("cache", None, "opened"), ("cache", None, "closed")]


@pytest.mark.parametrize(("sigmas", "expected_changes"), [(30, ["opened", "closed"]), (7, [])])
def test_incident_that_outlasts_backfill_is_sent_if_critical(start_service, clock, hosts, sigmas, expected_changes):
    hosts[0].inject_offset("m0", 60, 1, 30)
    hosts[0].inject_offset("m0", 79, 2, sigmas)
    clock.hours = 80
    service = start_service()
    send_records(service, hosts[0].to_frame(0, 60.5), backfill=True)
    send_records(service, hosts[0].to_frame(60.5, 80), backfill=True)
    assert (list_incidents(service)[-1].end, list_events(service)) == (None, [])
    service = start_service()
    send_live(service, clock, hosts[:1], 80, 83)
    assert [change for _, _, change in list_events(service)] == expected_changes


@pytest.mark.parametrize("restarts", [False, True])
def test_maintenance_window_records_are_evaluated_only_to_end_incident(start_service, service, clock, hosts, restarts):
    web = hosts[0]
    web.inject_offset("m1", 81, 1, 30)
    web.inject_offset("m1", 83, 1, 50)
    add_maintenance_window(service, "web", 81.5, 85)
    for hour in range(80, 87):
        send_live(service, clock, hosts, hour, hour + 1, step=0.5)
        service = start_service(no_data_after=2400) if restarts else service
        if hour == 82:
            assert list_events(service) == [("web", None, "opened"), ("web", None, "closed")]
    monitor = Monitor()
    expected = monitor.observe(pl.concat([web.to_frame(0, 82.5), web.to_frame(85.01, 87)]))
    assert [incident for incident in list_incidents(service) if incident.host == "web"] == monitor.incidents()
    query = select(schema.records.c.score).where(schema.records.c.host == "web", schema.records.c.judged)
    assert [score for (score,) in fetch_rows(service, query.order_by("time_us"))] == expected["score"].to_list()


def test_no_data_opens_once_for_silent_host_and_scoring_resumes(service, clock, hosts):
    hosts[0].inject_offset("m1", 85, 1, 30)
    send_live(service, clock, hosts[1:], 80, 83)
    assert list_events(service) == [("web", "no data", "opened")]
    send_live(service, clock, hosts, 83, 85.5)
    assert list_events(service)[1:] == [("web", "no data", "closed"), ("web", None, "opened")]


def test_no_data_opens_once_for_silent_feed(service, clock, hosts):
    send_live(service, clock, [], 80, 83)
    send_live(service, clock, hosts, 83, 85)
    assert list_events(service) == [("*", "no data", "opened"), ("*", "no data", "closed")]


def test_maintenance_window_suspends_evaluation_and_no_data(service, clock, hosts):
    add_maintenance_window(service, "w*", 81, 84)
    add_maintenance_window(service, "cache", 81, 84)
    hosts[0].inject_offset("m1", 81.5, 2, 50)
    send_live(service, clock, hosts, 80, 81)
    send_live(service, clock, hosts[:2], 81, 84)
    send_live(service, clock, hosts, 84, 86)
    assert (list_events(service), get_start_hours(list_incidents(service))) == ([], [60, 79.17])


def test_no_data_opens_if_host_stays_silent_after_long_maintenance(start_service, clock, web_and_db):
    service, only_db = start_service(no_data_after=3 * 3600), web_and_db[1:]
    send_live(service, clock, web_and_db, 0, 24, step=24)
    add_maintenance_window(service, "web", 24, 72)
    send_live(service, clock, only_db, 24, 72, step=2)
    assert list_no_data_events(service) == []
    send_live(service, clock, only_db, 72, 90, step=2)
    assert list_no_data_events(service) == [("web", "opened")]
    send_live(service, clock, only_db, 90, 100, step=2)
    add_maintenance_window(service, "*", 100, 101)
    send_live(service, clock, only_db, 100, 110, step=2)
    assert list_no_data_events(service) == [("web", "opened"), ("web", "closed")]
    assert all(incident.end for incident in list_incidents(service) if incident.fault == "no data")


@pytest.mark.parametrize("is_still_faulty", [False, True])
def test_anomaly_of_gone_host_ends_with_its_no_data_incident(start_service, clock, web_and_db, is_still_faulty):
    web, db = web_and_db
    web.inject_offset("m0", 23.5, 40 if is_still_faulty else 1, 30)
    service = start_service(no_data_after=5 * 3600)
    send_live(service, clock, web_and_db, 0, 24, step=24)
    send_live(service, clock, [db], 24, 48, step=4)
    assert [incident.end for incident in list_incidents(service)] == [None, None]
    send_live(service, clock, [db], 48, 52, step=4)
    assert [incident.ending for incident in list_incidents(service)] == ["gone", "gone"]
    assert set(list_events(service)[2:]) == {("web", None, "closed"), ("web", "no data", "closed")}
    service = start_service(no_data_after=5 * 3600)
    send_live(service, clock, web_and_db, 52, 54, step=1)
    monitor = Monitor()
    monitor.observe(pl.concat([web.to_frame(0, 24), web.to_frame(52, 54)]))
    assert [incident for incident in list_incidents(service) if incident.fault != "no data"] == monitor.incidents()


def test_no_data_opens_with_timeout_longer_than_one_day(start_service, clock, web_and_db):
    service = start_service(no_data_after=30 * 3600)
    send_live(service, clock, web_and_db, 0, 24, step=24)
    send_live(service, clock, web_and_db[1:], 24, 64, step=4)
    assert list_no_data_events(service) == [("web", "opened")]
