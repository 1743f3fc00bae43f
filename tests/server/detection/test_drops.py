"""Dropped values are stored once and logged, and a host that is not evaluated raises an incident."""

import logging
from datetime import timedelta

import polars as pl
import pytest
from sqlalchemy import select

from oddhost.core.errors import UnavailableError
from oddhost.engine.interface import Engine
from oddhost.server.detection.drop_journal import DropJournal
from oddhost.server.ingest.adapters import LIVE_FRAME_ADAPTER_NAME, encode_frame
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.store import drops, inbox, schema
from tests.engine.synthetic import HostProfile, SyntheticHost, to_datetime
from tests.server.detection.harness import (
    advance_clock,
    fetch_rows,
    list_events,
    list_incidents,
    send_live,
    send_records,
)

_MINUTE_HOURS = 1 / 60
_WARM_HOUR = 6


def make_record(clock, host="web", value=1.0, ahead_hours=0.0):
    columns = {"time": [to_datetime(clock.hours + ahead_hours)], "host": [host], "m0": [value]}
    return pl.DataFrame(columns, schema_overrides={"m0": pl.Float64})


def get_drop_counts(service):
    return {(row.host, row.reason): row.value_count for row in fetch_rows(service, select(schema.drops))}


def send_each_minute(service, clock, minute_count, make_frame):
    for _ in range(minute_count):
        clock.hours += _MINUTE_HOURS
        send_records(service, make_frame())
    service.flush()


def get_current_record(host, clock):
    return host.to_frame(clock.hours - 1.5 * _MINUTE_HOURS, clock.hours - 0.5 * _MINUTE_HOURS)


def shift_ahead(frame):
    return frame.with_columns(pl.col("time") + timedelta(hours=2))


def list_service_incidents(service):
    return [(item.host, item.fault, item.cause, item.ending) for item in list_incidents(service) if not item.metrics]


@pytest.fixture
def host():
    return SyntheticHost(HostProfile(1, 60, 3, 1), 1, "web")


@pytest.fixture
def warm_service(start_service, clock, host):
    clock.hours = _WARM_HOUR
    service = start_service()
    send_live(service, clock, [host], 0, _WARM_HOUR, step=_WARM_HOUR)
    return service


def test_drops_survive_restarts_and_are_counted_once(start_service, clock):
    service = start_service()
    send_each_minute(service, clock, 2, lambda: make_record(clock))
    send_records(service, make_record(clock))
    send_records(service, make_record(clock, ahead_hours=1))
    expected_counts = {("web", "duplicate"): 1, ("web", "future"): 1}
    assert get_drop_counts(service) == expected_counts
    service = start_service()
    service.flush()
    assert (get_drop_counts(service), service.dropped) == (expected_counts, {})

    service.stop()
    with service.database.begin_transaction() as connection:  # acknowledged, but not processed before the crash
        inbox.insert_request(
            connection, LIVE_FRAME_ADAPTER_NAME, clock(), encode_frame(make_record(clock, ahead_hours=2))
        )
    for _ in range(2):
        service = start_service()
        service.flush()
        assert get_drop_counts(service) == expected_counts | {("web", "future"): 2}


def test_retry_after_unconfirmed_commit_counts_once(start_service, monkeypatch, clock):
    service, confirm_commit = start_service(), DropJournal.confirm_commit
    service.flush()

    def lose_connection(journal, now_us):
        monkeypatch.setattr(DropJournal, "confirm_commit", confirm_commit)
        raise UnavailableError("connection lost")

    monkeypatch.setattr(DropJournal, "confirm_commit", lose_connection)
    send_records(service, make_record(clock, ahead_hours=1))
    assert get_drop_counts(service) == {("web", "future"): 1}


def test_watermark_survives_a_change_of_the_shard_count(start_service):
    service = start_service()
    service.stop()
    with service.database.begin_transaction() as connection:
        drops.save_watermark(connection, (0, 1), drops.DropWatermark(7, 70))
        DropJournal(connection, DropCounter(), (0, 2)).write(connection, 9, 90, lambda _: False)
        assert [drops.get_watermark(connection, (index, 2)) for index in (0, 1)] == [(9, 90), (7, 70)]


def test_unknown_hosts_are_bounded_and_expire(start_service, clock):
    service = start_service(max_hosts=1)
    send_records(service, make_record(clock))
    send_records(service, make_record(clock, ahead_hours=1))
    send_records(service, pl.concat(make_record(clock, f"pod-{index}") for index in range(130)))
    counts = get_drop_counts(service)
    assert sum(counts.values()) == 131
    assert len({host for host, _ in counts if host}) == drops.MAX_UNKNOWN_HOSTS
    advance_clock(service, clock, 0.1)
    for _ in range(5):
        advance_clock(service, clock, 5)
    assert get_drop_counts(service) == {("web", "future"): 1}


def test_log_is_rate_limited_and_duplicates_are_no_warning(start_service, clock, caplog):
    caplog.set_level(logging.INFO, "oddhost.server.detection.drop_journal")
    service = start_service()
    send_each_minute(service, clock, 7, lambda: pl.concat([make_record(clock, ahead_hours=1), make_record(clock)]))
    send_records(service, make_record(clock))
    lines = [(record.levelname, record.getMessage().split(". ")[0]) for record in caplog.records]
    assert [level for level, _ in lines] == ["WARNING", "WARNING", "INFO"]
    assert lines[0][1] == "Did not evaluate 1 value of 'web' (future)"
    assert lines[1][1] in {f"Did not evaluate {count} values of 'web' (future)" for count in (5, 6)}


@pytest.mark.parametrize("cause", ["future", "no_values", "engine_error", "duplicate"])
def test_unevaluated_host_raises_incident_that_resolves(warm_service, start_service, clock, host, monkeypatch, cause):
    last_record, process = get_current_record(host, clock), Engine.process

    def fail_for_web(engine, name, batch):
        if name == "web":
            raise ArithmeticError("injected")
        return process(engine, name, batch)

    def make_unusable_frame():
        record = get_current_record(host, clock)
        if cause == "no_values":
            return record.with_columns(pl.col(pl.Float64) * float("nan"))
        return {"future": shift_ahead(record), "duplicate": last_record}.get(cause, record)

    with monkeypatch.context() as patch:
        if cause == "engine_error":
            patch.setattr(Engine, "process", fail_for_web)
        send_each_minute(warm_service, clock, 4, make_unusable_frame)
        assert list_service_incidents(warm_service) == []
        send_each_minute(warm_service, clock, 6, make_unusable_frame)
        assert list_service_incidents(warm_service) == [("web", "not evaluated", cause, None)]
        service = start_service()
        send_each_minute(service, clock, 8, make_unusable_frame)
        assert list_service_incidents(service) == [("web", "not evaluated", cause, None)]
    send_each_minute(service, clock, 4, lambda: get_current_record(host, clock))
    assert list_service_incidents(service) == [("web", "not evaluated", cause, "recovered")]
    assert list_events(service) == [("web", "not evaluated", "opened"), ("web", "not evaluated", "closed")]


def test_unevaluated_host_that_stops_reporting_becomes_silent(warm_service, clock, host):
    send_each_minute(warm_service, clock, 8, lambda: shift_ahead(get_current_record(host, clock)))
    for _ in range(8):
        advance_clock(warm_service, clock, _MINUTE_HOURS)
    assert list_service_incidents(warm_service) == [
        ("web", "not evaluated", "future", "gone"),
        ("web", "no data", None, None),
    ]


def test_partial_drops_and_a_resent_request_raise_no_incident(warm_service, clock, host):
    def make_partly_usable_frame():
        return pl.concat([record := get_current_record(host, clock), shift_ahead(record)])

    send_each_minute(warm_service, clock, 12, make_partly_usable_frame)
    assert list_service_incidents(warm_service) == []
    last_record = get_current_record(host, clock)
    for _ in range(8):
        advance_clock(warm_service, clock, _MINUTE_HOURS)
    send_each_minute(warm_service, clock, 1, lambda: last_record)
    assert list_service_incidents(warm_service) == [("web", "no data", None, None)]


def test_new_host_with_wrong_clock_raises_incident(start_service, clock):
    service = start_service()
    send_each_minute(service, clock, 8, lambda: make_record(clock, ahead_hours=1))
    assert list_service_incidents(service) == [("web", "not evaluated", "future", None)]
    send_each_minute(service, clock, 3, lambda: make_record(clock))
    assert list_service_incidents(service) == [("web", "not evaluated", "future", "recovered")]
