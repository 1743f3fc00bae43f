"""Records that arrive after later ones were evaluated, and the receipts for them."""

import time

import numpy as np
import polars as pl
import pytest
from sqlalchemy import select

from oddhost import Monitor
from oddhost.server.detection import late_records
from oddhost.server.store import schema
from tests.engine.synthetic import MINUTE, HostProfile, SyntheticHost
from tests.server.detection.harness import (
    advance_clock,
    count_rows,
    fetch_rows,
    list_events,
    list_incidents,
    read_records,
    send_records,
)


@pytest.fixture
def host(clock):
    clock.hours = 24
    host = SyntheticHost(HostProfile(1, 60, 4, 1), 2)
    host.inject_offset("m0", 12, 1, 30)
    return host


def list_scores(service):
    return [score for (score,) in fetch_rows(service, select(schema.records.c.score).order_by("time_us"))]


def send_first_record(service, clock, frame):
    send_records(service, frame)
    advance_clock(service, clock, MINUTE / 10)


def test_backlog_of_second_sender_is_merged_and_does_not_change_results_after_restart(start_service, host):
    frame, service = host.to_frame(), start_service()
    evaluated = frame[:1440].drop("m3").with_columns(m2=pl.when(pl.int_range(1440) < 1410).then("m2"))
    send_records(service, evaluated)
    send_records(service, frame[1410:1440].drop("m0"))
    assert service.dropped == {"late": 60, "duplicate": 30}
    assert read_records(service, "web")[1410:].select(frame.columns).equals(frame[1410:1440])
    with service.database.begin_transaction() as connection:
        connection.execute(schema.checkpoints.delete())  # so that the merged records are replayed
    service = start_service()
    send_records(service, frame[1440:1444])
    expected = Monitor().observe(pl.concat([evaluated, frame[1440:1444]], how="diagonal"))
    assert list_scores(service) == expected["score"].to_list()


def test_only_stored_values_are_duplicates(start_service, host):
    frame, service = host.to_frame(0, 24), start_service(keep_records=20 * 3600)
    send_records(service, pl.concat([frame[100:1000], frame[1010:]]))
    send_records(service, frame[:2])
    send_records(service, frame[995:1010])
    send_records(service, frame[1005:1006].with_columns(m0=-1.0))
    assert service.dropped == {"too_old": 8, "duplicate": 23, "late": 40, "conflict": 1}
    assert read_records(service, "web").equals(frame[100:])


@pytest.mark.parametrize("order", ["one request", "oldest first", "latest first"])
def test_history_of_warming_host_is_evaluated_like_scan(start_service, clock, host, order):
    host.inject_offset("m1", 23.9, 2, 60)
    frame, service = host.to_frame(0, 24), start_service()
    send_first_record(service, clock, frame[-1:])
    parts = [frame[:-1]] if order == "one request" else list(frame[:-1].iter_slices(256))
    for part in parts[::-1] if order == "latest first" else parts:
        send_records(service, part)
    assert list_incidents(service)[-2:] == host.scan(24).incidents()[-2:]
    assert list_scores(service) == Monitor().observe(frame)["score"].to_list()
    assert not service.dropped
    assert list_events(service) == []
    clock.hours = 24.1
    send_records(service, host.to_frame(24, 24.1))
    assert list_events(service) == [("web", None, "opened")]  # only the one that is open and critical
    service, clock.hours = start_service(), 30
    send_records(service, host.to_frame(24.1, 30))
    assert list_incidents(service) == host.scan(30).incidents()


def test_rebuilds_are_bounded_and_excess_history_is_stored(start_service, clock, host, monkeypatch):
    monkeypatch.setattr(late_records, "_MAX_REBUILD_COST", 300 * late_records._MIN_RECORD_COST)
    frame, service = host.to_frame(0, 24), start_service()
    send_first_record(service, clock, frame[-1:])
    send_records(service, frame[:-1])
    assert service.dropped == {"late": 4 * 1140}
    assert read_records(service, "web").equals(frame)
    assert list_scores(service)[-300:] == Monitor().observe(frame[-300:])["score"].to_list()


def test_next_record_waits_for_sender_that_was_late(start_service, clock, host):
    frame, service = host.to_frame(), start_service()
    send_records(service, frame[:1440].drop("m3"))
    for index in (1439, 1440, 1441):
        send_records(service, frame[index].drop("m3"))
        send_records(service, frame[index].select("time", "host", "m3"))
    assert service.dropped == {"duplicate": 3, "late": 1}


def test_dead_metrics_do_not_delay_records(start_service, clock, host):
    frame, service = host.to_frame(), start_service()
    send_records(service, frame[:1430])
    for index in range(1430, 1440):
        devices = {f"veth{index}.{number}": 1.0 for number in range(10 * (index % 3))}
        send_records(service, frame[index].with_columns(**devices))
        assert count_rows(service, schema.records) == index + 1


def test_record_over_max_metrics_keeps_known_metrics(start_service, clock, host):
    service, clock.hours = start_service(max_metrics=6), 48
    send_records(service, host.to_frame(0, 11))
    for hour in np.arange(11, 14, 0.5):
        devices = {f"a{hour}.{number}": 1.0 for number in range(10)}
        send_records(
            service,
            host.to_frame(hour, hour + 0.5).select(
                "time", "host", *[pl.lit(1.0).alias(name) for name in devices], *host.columns
            ),
        )
    assert read_records(service, "web").select(*host.columns).equals(host.to_frame(0, 14).select(*host.columns))
    assert list_incidents(service)[-1].id == host.scan(14).incidents()[-1].id
    assert set(service.dropped) == {"too_many_metrics"}


def test_receipt_counts_late_and_rejected_records(serve):
    server, client = serve(grace_seconds=0)
    now = int(time.time())

    def post_ages(ages, cpu=0.5):
        records = [{"time": now - age, "host": "web", "cpu": cpu} for age in ages]
        receipt = client.post("/api/v1/records", json=records).json()
        assert receipt["judged"]
        return receipt["accepted"], receipt["late_count"]

    assert post_ages(range(0, 2_000, 10)) == (200, 0)
    assert post_ages(range(2_000, 52_000, 10)) == (5_000, 5_000)
    assert count_rows(server.service, schema.records) == 5_200
    assert post_ages([0, 2_000]) == (2, 1)
    assert post_ages([0, 15 * 86_400, -3_600], cpu=0.6) == (0, 0)


def test_request_with_records_that_pending_clock_step_would_admit_is_retried(serve, monkeypatch):
    client, system_time_ns = serve()[1], time.time_ns
    now = time.time()
    monkeypatch.setattr(time, "time_ns", lambda: system_time_ns() + 3_600 * 10**9)
    responses = [
        client.post("/api/v1/records", json=[{"time": int(now) + lead, "host": "web", "cpu": 1}]) for lead in (0, 3_600)
    ]
    assert [response.status_code for response in responses] == [200, 503]


def test_known_metrics_are_kept_after_record_without_them_and_restart(start_service, clock, host):
    frame, service = host.to_frame(), start_service(max_metrics=6)
    send_records(service, frame[:1430])
    send_records(service, frame[1430].select("time", "host", other=1.0))
    advance_clock(service, clock, 3 * MINUTE)
    service = start_service(max_metrics=6)
    devices = [pl.lit(1.0).alias(f"veth{number}") for number in range(10)]
    for start, end in [(1431, 1440), (1430, 1431)]:
        send_records(service, frame[start:end].select("time", "host", *devices, *host.columns))
    assert read_records(service, "web").select(frame.columns).equals(frame[:1440])
