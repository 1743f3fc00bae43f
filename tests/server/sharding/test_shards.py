"""Shards and API processes on PostgreSQL, without Ray between them, so that a test controls the order of events."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from importlib.util import find_spec

import polars as pl
import pytest
from sqlalchemy import func, select, text, update

from oddhost import Monitor, OddhostError
from oddhost.core.errors import UnavailableError
from oddhost.core.incident import VerdictInput
from oddhost.server.detection.options import ServiceOptions
from oddhost.server.detection.service import get_wall_time_us
from oddhost.server.ingest.adapters import LIVE_FRAME_ADAPTER_NAME, FrameAdapter, encode_frame
from oddhost.server.sharding.shard import ShardConfig, ShardService
from oddhost.server.store import inbox, locks, schema, shards
from oddhost.server.store.database import Database
from tests.server.detection.harness import (
    block_worker,
    count_rows,
    enqueue_flush_calls,
    fetch_rows,
    get_worker,
    get_worker_queue,
    list_incidents,
)
from tests.server.notify.harness import add_hosts
from tests.server.sharding.fleet import create_faulty_fleet
from tests.servers import wait_until
from tests.support import skip_missing_dependency

HOSTS_BY_SHARD = {shards.get_shard_index(host.host, 2): host for host in create_faulty_fleet()}
HOUR_US = 3_600 * 10**6


class ClusterHarness(ExitStack):
    """An API process that is not started, the shards that a test creates, and a Monitor with the same records."""

    def __init__(self, database_url):
        super().__init__()
        self.database_url = database_url
        self.database = self.enter_context(closing(Database(database_url)))
        self.database.migrate()
        self.monitor = Monitor()
        self.service = self.create_service()

    def create_service(self):
        from oddhost.server.sharding.service import ShardedDetectionService  # imports Ray

        return ShardedDetectionService(self.database, ShardConfig(self.database_url, ServiceOptions(), lambda _: {}), 2)

    def create_shards(self, shard_count, adapters=None, **options):
        """Return new shards that are not started, and fence all previous ones."""
        owners = {index: f"{index} of {shard_count}" for index in range(shard_count)}
        with self.database.begin_transaction() as connection:
            shards.assign_owners(connection, owners, replace_all=True)
        config = ShardConfig(self.database_url, ServiceOptions(**options), lambda _: adapters or {})
        services = [ShardService(config, owner, index, shard_count) for index, owner in owners.items()]
        for shard in services:
            self.callback(shard.database.close)
            self.callback(shard.stop)
        return services

    def send_hours(self, start, end):
        frame = pl.concat(host.to_frame(start, end) for host in HOSTS_BY_SHARD.values())
        self.monitor.observe(frame)
        self.service.accept_records(frame)

    def insert_request(self, frame, arrived_us, adapter_name=LIVE_FRAME_ADAPTER_NAME):
        with self.database.begin_transaction() as connection:
            return inbox.insert_request(connection, adapter_name, arrived_us, encode_frame(frame))


@pytest.fixture
def cluster(postgres):
    if not find_spec("ray"):
        skip_missing_dependency("Ray is not installed")
    with ClusterHarness(postgres.create_database()) as cluster:
        yield cluster


def flush_shards(*services):
    for shard in services:
        shard.call(lambda _: None)


def run_retention(shard):
    worker = get_worker(shard)
    shard.call(lambda _: worker._retention.delete_expired_data(worker.progress))


def test_get_shard_index_rejects_invalid_unicode():
    with pytest.raises(OddhostError, match="host must be valid Unicode"):
        shards.get_shard_index("web\udcff", 2)


def test_shard_starts_and_responds_while_requests_keep_arriving(cluster):
    frame, inserted_ids = HOSTS_BY_SHARD[0].to_frame(0, 1), []

    class RefillingAdapter(FrameAdapter):
        def decode(self, body):
            if len(inserted_ids) < 300:
                inserted_ids.append(cluster.insert_request(frame, 1, "refilling"))
            return super().decode(body)

    cluster.insert_request(frame, 1, "refilling")
    (shard,) = cluster.create_shards(1, {"refilling": RefillingAdapter()})
    shard.start()
    assert len(inserted_ids) < 300
    flush_shards(shard)
    assert len(inserted_ids) < 300


def test_shard_reports_progress_but_not_health_while_it_catches_up(cluster):
    request_id, statuses = cluster.insert_request(HOSTS_BY_SHARD[0].to_frame(0, 1), 1), []
    (shard,) = cluster.create_shards(1)
    read_pages = shard._read_pages_through

    def read_pages_then_wait(last_request_id):
        yield from read_pages(last_request_id)
        query = select(schema.shards.c.reported_wall_us).where(schema.shards.c.done_id == request_id)
        statuses.extend(wait_until(lambda: fetch_rows(cluster, query)))

    shard._read_pages_through = read_pages_then_wait
    shard.start()
    assert statuses == [(0,)]


def test_overloaded_shard_refuses_call_instead_of_running_it_after_timeout(cluster, monkeypatch):
    monkeypatch.setattr("oddhost.server.sharding.shard._CATCH_UP_TIMEOUT_SECONDS", 0.1)
    (shard,) = cluster.create_shards(1, max_backlog_bytes=1)
    shard.start()
    with block_worker(shard):
        cluster.send_hours(0, 1)
        wait_until(lambda: shard._is_backlog_full)
        cluster.send_hours(1, 2)
        with pytest.raises(UnavailableError):
            shard.call(lambda handler: handler.withdraw_verdict("any"))
        assert shard.is_alive()


def test_lagging_shard_accepts_records_that_arrived_within_grace_period(cluster):
    (shard,) = cluster.create_shards(1, grace=1)
    shard.start()
    host, start_us = HOSTS_BY_SHARD[0], get_wall_time_us()
    cluster.service.accept_records(host.to_frame(0, 1))
    flush_shards(shard)
    with block_worker(shard):
        cluster.insert_request(host.to_frame(2, 2.01), start_us)
        wait_until(lambda: get_worker_queue(shard).qsize() == 1)
        enqueue_flush_calls(shard, 2)
        cluster.insert_request(host.to_frame(1, 2), start_us + 1)
        wait_until(lambda: shard._watermark_us > start_us + 1_200_000)
    flush_shards(shard)
    assert (count_rows(shard, schema.records), shard.dropped) == (61, {})


def test_inbox_keeps_requests_of_lagging_shard_for_successors(cluster):
    for hour in range(0, 72, 12):
        cluster.send_hours(hour, hour + 12)
    with cluster.database.begin_transaction() as connection:
        connection.execute(update(schema.inbox).values(arrived_wall_us=schema.inbox.c.arrived_wall_us - HOUR_US))
    started_shard, _ = cluster.create_shards(2)
    started_shard.start()
    wait_until(lambda: fetch_rows(cluster, select(func.max(schema.shards.c.done_id))) == [(6,)])
    run_retention(started_shard)
    successors = cluster.create_shards(3)
    wait_until(lambda: not started_shard.is_alive())
    for shard in successors:
        shard.start()
    flush_shards(*successors)
    assert list_incidents(cluster) == cluster.monitor.incidents()
    wait_until(lambda: run_retention(successors[0]) or count_rows(cluster, schema.inbox) == 0)


def test_fault_name_withdrawn_during_round_of_other_shard_is_removed(cluster):
    labelling_shard, other_shard = cluster.create_shards(2)
    cluster.send_hours(0, 20)
    labelling_shard.start()
    other_shard.start()
    flush_shards(labelling_shard, other_shard)
    incident = next(incident for incident in cluster.monitor.incidents() if incident.host == HOSTS_BY_SHARD[0].host)
    verdict = labelling_shard.call(lambda handler: handler.label_incident(incident.id, VerdictInput(True, "cache")))
    commit, staged_faults = get_worker(other_shard).commit, []

    def withdraw_then_commit(batch, now_us):
        if not staged_faults:
            staged_faults.extend(row["fault"] for row in batch.incidents.values())
            labelling_shard.call(lambda handler: handler.withdraw_verdict(verdict.id))
        commit(batch, now_us)

    get_worker(other_shard).commit = withdraw_then_commit
    cluster.send_hours(20, 44)
    flush_shards(other_shard, other_shard, labelling_shard)
    assert "cache" in staged_faults
    expected_faults = [incident.fault for incident in cluster.monitor.incidents()]
    assert [incident.fault for incident in list_incidents(cluster)] == expected_faults


def test_api_process_that_freezes_with_inbox_lock_is_disconnected(cluster, monkeypatch):
    monkeypatch.setattr(locks, "_MAX_IDLE_IN_TRANSACTION", "200ms")
    frozen, released = threading.Event(), threading.Event()

    def freeze_then_get_time():
        frozen.set()
        released.wait(10)
        released.set()
        return 1

    frozen_service = cluster.create_service()
    frozen_service.clock = freeze_then_get_time
    with ThreadPoolExecutor() as pool:
        frozen_call = pool.submit(frozen_service.accept_records, HOSTS_BY_SHARD[0].to_frame(0, 1))
        frozen.wait()
        cluster.send_hours(0, 1)
        assert not released.is_set()
        released.set()
    assert isinstance(frozen_call.exception(), UnavailableError)


def test_postgresql_connections_use_short_tcp_keepalive(cluster):
    """By default, a lost node would keep its locks for two hours."""
    assert fetch_rows(cluster, text("show tcp_keepalives_idle")) == [("10",)]


def test_refresh_status_detects_replaced_host(cluster):
    add_hosts(cluster.database, ["old"], 1)
    cluster.service.refresh_status()
    with cluster.database.begin_transaction() as connection:
        connection.execute(update(schema.hosts).values(name="new"))
    cluster.service.refresh_status()
    assert (cluster.service.has_host("old"), cluster.service.has_host("new")) == (False, True)
