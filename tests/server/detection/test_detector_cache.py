"""The memory of the detector cache, and the queries that the worker runs."""

import gc
import tracemalloc
from contextlib import contextmanager

import polars as pl
import pytest
from sqlalchemy import event

from oddhost.core.memory import get_total_memory
from oddhost.engine.interface import Engine
from oddhost.server.config import ServerConfig
from oddhost.server.detection.detector_cache import MACHINE_NAME
from oddhost.server.store import shards
from tests.engine.synthetic import HOST_PROFILES, MINUTE, HostProfile, SyntheticHost
from tests.server.detection.harness import advance_clock, get_worker, send_records

# For the tests that do not depend on the kind of database.
sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@contextmanager
def record_statements(service):
    """Yield a function that counts the executed SQL statements that contain a given text."""
    statements = []

    def record_statement(_connection, _cursor, statement, *_):
        statements.append(statement)

    event.listen(service.database.engine, "before_cursor_execute", record_statement)
    yield lambda text: sum(text in statement for statement in statements)
    event.remove(service.database.engine, "before_cursor_execute", record_statement)


def get_cache(service):
    return get_worker(service)._cache


def get_cached_size(service, host):
    return get_cache(service)._entries[host].size_bytes


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_get_total_memory_respects_cgroup_limit(tmp_path):
    physical_bytes = get_total_memory(tmp_path)
    write_file(tmp_path / "proc/self/cgroup", "0::/a/b")
    write_file(tmp_path / "sys/fs/cgroup/a/b/memory.max", "max\n")
    assert get_total_memory(tmp_path) == physical_bytes > 10**8
    write_file(tmp_path / "sys/fs/cgroup/a/memory.max", "5000\n")
    assert get_total_memory(tmp_path) == 5000


@sqlite_only
def test_cache_limit_is_half_of_memory_divided_among_local_shards_unless_configured(start_service, clock):
    service = start_service(max_cache_bytes=ServerConfig().build_service_options().max_cache_bytes)
    assert get_cache(service).max_bytes == get_total_memory() // 2
    with service.database.begin_transaction() as connection:
        shards.assign_owners(connection, dict(enumerate("abcd")))
        for owner, machine_name in {"a": MACHINE_NAME, "b": "another", "c": "another"}.items():
            shards.save_status(connection, owner, shards.ShardStatus(machine_name=machine_name))
    advance_clock(service, clock, MINUTE)
    assert get_cache(service).max_bytes == get_total_memory() // 4
    service = start_service(max_cache_bytes=ServerConfig(engine_memory_mb=3).build_service_options().max_cache_bytes)
    advance_clock(service, clock, MINUTE)
    assert get_cache(service).max_bytes == 3_000_000


@sqlite_only
@pytest.mark.parametrize(("metric_count", "has_open_incident"), [(3, False), (50, False), (50, True), (400, True)])
def test_cached_size_matches_allocated_memory(start_service, metric_count, has_open_incident):
    host, service = SyntheticHost(HostProfile(1, 60, metric_count, 1), 1), start_service()
    host.inject_offset("m0 m1", 22, 2, 50 * has_open_incident)
    send_records(service, host.to_frame())
    service.stop()
    engine = get_worker(service)._engine
    state = engine.export_host("web")
    assert any(record.ending is None for record in engine.get_incident_records("web")) == has_open_incident
    copies = [Engine() for _ in range(5)]
    gc.collect()
    tracemalloc.start()
    for copy in copies:
        copy.import_host(state)
    gc.collect()
    allocated_bytes = tracemalloc.get_traced_memory()[0] / len(copies)
    tracemalloc.stop()
    assert get_cached_size(service, "web") == pytest.approx(allocated_bytes, rel=0.1)


@sqlite_only
@pytest.mark.parametrize("hosts_per_request", [10, 100])
def test_cache_reloads_only_excess_hosts_that_report_in_rotation(start_service, clock, hosts_per_request):
    frame = SyntheticHost(HostProfile(1, 60, 3, 1), 0.1).to_frame()

    def send_from_all_hosts(service, rows):
        for first_index in range(0, 100, hosts_per_request):
            clock.hours += MINUTE * hosts_per_request / 100
            indices = range(first_index, first_index + hosts_per_request)
            send_records(service, pl.concat(rows.with_columns(host=pl.lit(f"h{index}")) for index in indices))

    service = start_service()
    send_from_all_hosts(service, frame[:10])
    service = start_service(max_cache_bytes=80 * get_cached_size(service, "h0"))
    send_from_all_hosts(service, frame[10])
    for row in range(11, 15):
        with record_statements(service) as count_statements:
            send_from_all_hosts(service, frame[row])
        assert 20 <= count_statements("SELECT checkpoints.host") <= 26
        assert count_statements("INSERT INTO records") <= 100 / hosts_per_request + 6


def test_cache_evicts_short_lived_hosts(start_service, clock):
    frame, service = SyntheticHost(HOST_PROFILES[0], 0.1).to_frame()[:3], start_service(max_cache_bytes=5_000_000)
    send_records(service, pl.concat(frame.with_columns(host=pl.lit(f"pod{index}")) for index in range(600)))
    assert service.host_count == 600
    assert 0 < service.hosts_in_memory < 60
    advance_clock(service, clock, 1)
    assert service.hosts_in_memory == 0


@sqlite_only
def test_idle_round_does_not_query_silences(start_service, clock):
    service = start_service()
    advance_clock(service, clock, 1)
    with record_statements(service) as count_statements:
        for _ in range(5):
            service.flush()
    assert count_statements("FROM silences") == 0
