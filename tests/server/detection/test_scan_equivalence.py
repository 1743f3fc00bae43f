"""The service gives the results of a scan, regardless of restarts, eviction and the order in which records arrive."""

import itertools

import numpy as np
import polars as pl
import pytest
from sqlalchemy import select

from oddhost import Monitor
from oddhost.engine.settings import EngineSettings
from oddhost.knowledge import Knowledge
from oddhost.server.store import records, schema
from tests.engine.synthetic import HOST_PROFILES, HostProfile, SyntheticHost, get_start_hours, give_verdict, to_datetime
from tests.engine.test_determinism import FLEET, VERDICT_ROW
from tests.server.detection.harness import (
    advance_clock,
    block_worker,
    count_rows,
    enqueue_flush_calls,
    fetch_rows,
    label_hours,
    list_incidents,
    send_records,
)

VERDICTS = [((40, 41), False, None), ((60, 61), True, "backup"), ((73, 75), False, None)]


@pytest.mark.parametrize("disruption", ["none", "restarts", "eviction"])
def test_service_matches_monitor_in_incidents_scores_and_verdicts(start_service, clock, disruption):
    options = {"max_cache_bytes": 1} if disruption == "eviction" else {}
    service, monitor, expected_results = start_service(**options), Monitor(), []
    boundaries = sorted({0, VERDICT_ROW, len(FLEET), *np.random.default_rng(0).integers(0, len(FLEET), 9).tolist()})
    for start, end in itertools.pairwise(boundaries):
        expected_results.append(monitor.observe(FLEET[start:end]))
        service.accept_records(FLEET[start:end])
        service = start_service() if disruption == "restarts" else service
        advance_clock(service, clock, 0.04)
        for span, anomalous, fault in VERDICTS if end == VERDICT_ROW else ():
            assert label_hours(service, span, anomalous, fault).id == give_verdict(monitor, span, anomalous, fault)
    assert list_incidents(service) == monitor.incidents()
    stored = fetch_rows(service, select(schema.records.c.score).order_by("time_us", schema.records.c.host.desc()))
    assert [score for (score,) in stored] == pl.concat(expected_results)["score"].to_list()


def test_lagging_worker_accepts_records_that_arrived_within_grace_period(start_service, clock):
    host, service = SyntheticHost(HOST_PROFILES[0], 1), start_service()
    send_records(service, host.to_frame(0, 1))
    send_records(service, host.to_frame(2, 2.01))
    with block_worker(service):
        enqueue_flush_calls(service, 2)
        service.accept_records(host.to_frame(1, 2))
        clock.hours += 1
    service.flush()
    assert (count_rows(service, schema.records), service.dropped) == (121, {})


def test_service_handles_resent_split_late_and_future_records(start_service, clock):
    host = SyntheticHost(HostProfile(1, 30, 4, 1), 1)
    host.inject_offset("m0", 20, 1, 30)
    frame, service = host.to_frame(), start_service()
    send_records(service, frame[:2400])
    send_records(service, frame[2300:2400])
    send_records(service, frame[2400:2401].with_columns(time=to_datetime(clock.hours + 24 * 365)))
    send_records(service, frame[2401:2404])
    send_records(service, frame[2400:2401])  # 90 s late
    send_records(service, frame[2404:2406].drop("m0", "m1"))
    send_records(service, frame[2404:2406].drop("m2", "m3"))
    send_records(service, frame[2406:])
    assert list_incidents(service) == host.scan().incidents()
    assert service.dropped == {"duplicate": 400, "future": 4}
    with service.database.open_connection() as connection:
        assert records.read_frame(connection, "web", 0, 2**62).equals(frame)


def test_limits_drop_only_excess_records(start_service):
    frame, service = SyntheticHost(HOST_PROFILES[0], 0.1).to_frame(), start_service(max_hosts=2, max_metrics=6)
    for name in ("a", "b", "c", "a\0"):
        send_records(service, frame[:10].with_columns(host=pl.lit(name)))
    send_records(service, frame[10:12].with_columns(host=pl.lit("a"), extra=1.0))
    assert service.dropped == {"too_many_hosts": 60, "bad_name": 60, "too_many_metrics": 2}
    assert service.host_count == 2


def test_muting_metric_ends_its_open_incident(start_service):
    host, service = SyntheticHost(HOST_PROFILES[1], 6), start_service()
    send_records(service, host.to_frame(0, 99))
    host.inject_offset("m0", 100, 10, 30)
    send_records(service, host.to_frame(99, 101))
    service = start_service(engine=EngineSettings(mute=("m0",)))
    send_records(service, host.to_frame(101, 103))
    assert [incident.end is None for incident in list_incidents(service)] == [False]


def test_changed_timezone_and_metadata_apply_after_restart(start_service):
    host, service = SyntheticHost(HOST_PROFILES[1], 8), start_service()
    host.inject_offset("m0", 170, 1, -30)
    host.inject_offset("m1", 180, 1, -30)
    send_records(service, host.to_frame(0, 144))
    service = start_service(engine=EngineSettings(timezone="Asia/Tokyo", knowledge=Knowledge({"m0": {"bad": "up"}})))
    send_records(service, host.to_frame(144))
    assert [hours for hours in get_start_hours(list_incidents(service)) if hours >= 144] == [180]
