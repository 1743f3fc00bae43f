"""`serve --ray` on two real nodes and PostgreSQL. test_cluster.py runs this module in its own namespaces."""

import json
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import httpx
import numpy as np
import polars as pl
import pytest
from sqlalchemy import func, select

from oddhost import Monitor
from oddhost.core.ray_cluster import connect_to_ray
from oddhost.server.detection.options import ServiceOptions
from oddhost.server.ingest.adapters import FrameAdapter
from oddhost.server.sharding.shard import ShardConfig
from oddhost.server.sharding.supervisor import ShardSupervisor
from oddhost.server.store import schema, shards
from oddhost.server.store.database import Database
from tests.engine.synthetic import to_datetime
from tests.ray_cluster import start_two_node_cluster
from tests.server.notify.harness import MockWebhook, serve_webhook
from tests.server.processes import ODDHOST_COMMAND, post_records, run_server_process, serialize_incidents
from tests.server.sharding.fleet import HOST_NAMES, create_faulty_fleet
from tests.servers import wait_until
from tests.sources.prometheus.servers import PrometheusServer, make_node_series
from tests.sources.prometheus.write_requests import HEADERS, encode_request_body

# Each pair has one host on each of two shards.
PUSHED_HOSTS = {"remote_write": ["web-1", "web-4"], "otlp": ["db-1", "db-4"]}
PULLED_HOSTS = ["app-1", "app-4"]
SILENT_HOSTS = ["cache-1", "cache-4"]


@pytest.fixture(autouse=True)
def _disable_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="module")
def nodes():
    with start_two_node_cluster() as nodes:
        yield nodes


def list_actor_pids():
    """Return the process ids of the shards. The PID namespace contains only the processes of these tests."""
    result = subprocess.run(["pgrep", "-f", "^ray::ShardActor"], capture_output=True, text=True)
    return [int(pid) for pid in result.stdout.split()]


def list_shards(database):
    with database.open_connection() as connection:
        return shards.list_shards(connection)


def list_owners(database):
    return [shard.owner for shard in list_shards(database)]


def retry_request(send_request):
    """Repeat a request until it succeeds, as a sender would, and return the JSON of the response."""
    return wait_until(lambda: (response := send_request()).is_success and response, 120, httpx.TransportError).json()


def fetch_incidents(client):
    wait_until(lambda: client.post("/api/v1/records", json=[]).json()["judged"], 120)
    incidents = client.get("/api/v1/incidents?limit=1000").json()["incidents"]
    return sorted(incidents, key=lambda incident: (incident["start"], incident["host"]))


def fetch_incident_summaries(client):
    """Omit the numbers, because the sums of Prometheus differ in their last bit between queries."""
    keys = ("id", "host", "start", "end", "severity", "fault")
    return [{key: incident[key] for key in keys} for incident in fetch_incidents(client)]


def load_record_values(database):
    """Return the stored values by host and time, in that order."""
    with database.open_connection() as connection:
        rows = sorted(connection.execute(select(schema.records.c["host", "time_us", "readings"])).all())
    return {(host, time_us): np.frombuffer(values) for host, time_us, values in rows}


def wait_for_records(database, count):
    wait_until(lambda: len(load_record_values(database)) == count, 120)
    return load_record_values(database)


def generate_cpu_usage(seed, times, is_faulty):
    """Return the fraction of CPU time in use. A fault covers the last ten minutes."""
    noise = 0.01 * np.random.default_rng(seed).standard_normal(len(times))
    return 0.2 + noise + 0.7 * is_faulty * (times > times[-11])


def push_cpu_counters(client, protocol, host, times, selection):
    """Push the `selection` of a host's counters. Their rates need the samples of an earlier request."""
    usage = generate_cpu_usage(1, times, host == "web-4")
    totals_by_mode = {"user": np.cumsum(60 * usage), "idle": np.cumsum(60 * (1 - usage))}
    samples = [
        (mode, int(sample_time), total)
        for mode, totals in totals_by_mode.items()
        for sample_time, total in zip(times[selection], totals[selection], strict=True)
    ]
    if protocol == "remote_write":
        labels = {"__name__": "node_cpu_seconds_total", "instance": host, "cpu": "0"}
        body = encode_request_body([(labels | {"mode": mode}, *sample) for mode, *sample in samples])
        client.post("/api/v1/write", content=body, headers=HEADERS).raise_for_status()
    else:
        client.post("/v1/metrics", json=make_otlp_request(host, samples)).raise_for_status()


def make_otlp_request(host, samples):
    def make_attributes(key, value):
        return {"attributes": [{"key": key, "value": {"stringValue": value}}]}

    points = [
        {"timeUnixNano": sample_time * 10**9, "asDouble": total, **make_attributes("state", mode)}
        for mode, sample_time, total in samples
    ]
    cumulative_sum = {"aggregationTemporality": 2, "isMonotonic": True, "dataPoints": points}
    scope_metrics = [{"metrics": [{"name": "system.cpu.time", "sum": cumulative_sum}]}]
    return {"resourceMetrics": [{"resource": make_attributes("host.name", host), "scopeMetrics": scope_metrics}]}


def post_heartbeats(client, hosts, times):
    records = [{"time": record_time, "host": host, "up": 1} for host in hosts for record_time in times]
    client.post("/api/v1/records", json=records).raise_for_status()


def post_heartbeats_until(client, stop_event):
    while not stop_event.wait(0.3):
        post_heartbeats(client, ["steady"], [time.time()])


def list_notifications(webhook, path_suffix):
    messages = zip(webhook.requests, webhook.summarize_messages(), strict=False)
    return sorted(summary for (path, _), summary in messages if path.endswith(path_suffix))


def test_cluster_matches_single_process_for_all_inputs_and_notifications(nodes, postgres, program, serve, tmp_path):
    for hosts in [*PUSHED_HOSTS.values(), PULLED_HOSTS, SILENT_HOSTS]:
        assert {shards.get_shard_index(host, 2) for host in hosts} == {0, 1}
    times, history = int(time.time()) // 60 * 60 - 60 * np.arange(400, 0, -1), {}
    for seed, host in enumerate(PULLED_HOSTS):
        history |= make_node_series(host, times - 3_600, generate_cpu_usage(seed, times, True))

    def push_all_hosts(client, selection):
        for protocol, hosts in PUSHED_HOSTS.items():
            for host in hosts:
                push_cpu_counters(client, protocol, host, times, selection)

    with ExitStack() as stack:
        webhook = stack.enter_context(serve_webhook(MockWebhook()))
        prometheus = stack.enter_context(PrometheusServer(program, tmp_path)).load(history).start()
        database = stack.enter_context(closing(Database(database_url := postgres.create_database())))
        settings = {"grace_seconds": 1, "no_data_seconds": 5, "prometheus": {"url": prometheus.url, "backfill": "12h"}}
        notify = {name: {"webhook": f"{webhook.url}/{name}", "group_wait_seconds": 0} for name in ("single", "cluster")}
        cluster_settings = settings | {"notify": notify["cluster"]}
        variables = {f"ODDHOST_{name.upper()}": json.dumps(value) for name, value in cluster_settings.items()}
        options = ["--database", database_url, "--ray", nodes[0].address, "--shards", 2]
        first_client, second_client = (
            stack.enter_context(run_server_process(tmp_path, *options, env=os.environ | variables, stderr=None))[1]
            for _ in range(2)
        )
        single_server, single_client = serve(**settings, notify=notify["single"])
        push_all_hosts(single_client, slice(None))
        push_all_hosts(first_client, slice(None, 200))
        push_all_hosts(second_client, slice(200, 395))
        wait_until(lambda: first_client.get("/healthz").is_success, 180)

        # A supervisor that was presumed dead writes once more, with its own number of shards.
        with database.begin_transaction() as connection:
            shards.assign_owners(connection, {0: "stale-0", 2: "stale-2"})
        push_all_hosts(second_client, slice(395, None))
        wait_until(lambda: [shard.index for shard in list_shards(database)] == [0, 1])
        actual = wait_for_records(database, 6 * 400)
        expected = wait_for_records(single_server.service.database, 6 * 400)
        assert actual.keys() == expected.keys()
        np.testing.assert_allclose(np.concatenate([*actual.values()]), np.concatenate([*expected.values()]), rtol=1e-12)
        assert fetch_incident_summaries(first_client) == fetch_incident_summaries(single_client)
        assert {incident["host"] for incident in fetch_incident_summaries(first_client)} == {"web-4", *PULLED_HOSTS}

        stop_event, pool = threading.Event(), stack.enter_context(ThreadPoolExecutor())
        stack.callback(stop_event.set)
        for client in (single_client, second_client):
            post_heartbeats(client, ["steady"], range(int(time.time()) - 400, int(time.time())))
            pool.submit(post_heartbeats_until, client, stop_event)
            post_heartbeats(client, SILENT_HOSTS, range(int(time.time()) - 400, int(time.time())))
        expected_notifications = [("firing", host) for host in (*SILENT_HOSTS, "web-4")]
        wait_until(lambda: len(webhook.accepted) >= 2 * len(expected_notifications))
        time.sleep(1.5)  # long enough for the other API process to send duplicates
        assert list_notifications(webhook, "cluster") == expected_notifications
        assert list_notifications(webhook, "single") == expected_notifications
        for client in (single_client, first_client):
            no_data_hosts = [incident["host"] for incident in fetch_incidents(client) if incident["fault"] == "no data"]
            assert sorted(no_data_hosts) == SILENT_HOSTS


@pytest.mark.parametrize("phase", ["start", "round"])
def test_supervisor_replaces_actor_that_hangs(nodes, postgres, monkeypatch, tmp_path, caplog, phase):
    hang_file = tmp_path / "hang"

    def hang_once():
        if hang_file.exists():
            hang_file.unlink()
            time.sleep(3_600)

    class HangingAdapter(FrameAdapter):
        def pop_ready_records(self, now_us):
            hang_once()
            return super().pop_ready_records(now_us)

    def create_adapters(_):
        hang_once()
        return {"hanging": HangingAdapter()}

    with closing(Database(database_url := postgres.create_database())) as database, connect_to_ray(nodes[0].address):
        database.migrate()
        supervisor = ShardSupervisor(database, ShardConfig(database_url, ServiceOptions(), create_adapters), 1)

        def poll_shard():
            supervisor.reconcile_actors()
            return list_shards(database)[0]

        if phase == "round":
            wait_until(lambda: poll_shard().status.reported_wall_us, 240)
        hang_file.touch()
        hung_owner = poll_shard().owner
        wait_until(lambda: not hang_file.exists(), 120)
        with monkeypatch.context() as patch:
            patch.setattr("oddhost.server.sharding.watchdog.PROGRESS_TIMEOUT_SECONDS", 2)
            wait_until(lambda: poll_shard().owner != hung_owner)
        wait_until(lambda: poll_shard().status.reported_wall_us, 240)
        supervisor.stop()
    assert f"its {'start' if phase == 'start' else 'worker'} has made no progress for 2 s" in caplog.text
    wait_until(lambda: not list_actor_pids())


def test_supervisor_replaces_only_frozen_actor(nodes, postgres, monkeypatch):
    monkeypatch.setattr("oddhost.server.sharding.watchdog.REPORT_TIMEOUT_SECONDS", 4)
    with closing(Database(database_url := postgres.create_database())) as database, connect_to_ray(nodes[0].address):
        database.migrate()
        supervisor = ShardSupervisor(database, ShardConfig(database_url, ServiceOptions(), lambda _: {}), 2)

        def poll_reporting_owners():
            supervisor.reconcile_actors()
            return {shard.owner for shard in list_shards(database) if shard.status.reported_wall_us}

        wait_until(lambda: len(poll_reporting_owners()) == 2, 120)
        initial_owners, frozen_pid = poll_reporting_owners(), list_actor_pids()[0]
        os.kill(frozen_pid, signal.SIGSTOP)
        wait_until(lambda: poll_reporting_owners() - initial_owners, 120)
        assert len(poll_reporting_owners() & initial_owners) == 1
        with suppress(ProcessLookupError):
            os.kill(frozen_pid, signal.SIGCONT)
        wait_until(lambda: frozen_pid not in list_actor_pids())
        supervisor.stop()
    wait_until(lambda: not list_actor_pids())


def test_cluster_loses_no_acknowledged_request(nodes, postgres, tmp_path):
    """This removes a node, so it must be the last test that uses the cluster."""
    assert {shards.get_shard_index(host, 2) for host in HOST_NAMES} == {0, 1}
    cluster, worker_node = nodes
    database_url, hosts, monitor = postgres.create_database(), create_faulty_fleet(), Monitor()

    def send_hours(client, start, end):
        frame = pl.concat(host.to_frame(start, end) for host in hosts)
        monitor.observe(frame)
        retry_request(lambda: post_records(client, frame))

    with ExitStack() as stack:
        database = stack.enter_context(closing(Database(database_url)))

        def start_server(*options):
            environment = os.environ | {"PYTHONUNBUFFERED": "1"}
            return stack.enter_context(
                run_server_process(tmp_path, "--database", database_url, *options, stderr=None, env=environment)
            )

        supervisor_process, first_client = start_server("--ray", cluster.address, "--shards", 2)
        wait_until(lambda: first_client.get("/healthz").is_success, 180)
        standby_process, second_client = start_server("--ray", cluster.address, "--shards", 3)
        send_hours(first_client, 0, 12)
        send_hours(second_client, 12, 18)
        assert fetch_incidents(second_client) == serialize_incidents(monitor) != []

        # Either API process forwards verdicts.
        labelled_incident = monitor.incidents()[0]
        monitor.verdict_on(labelled_incident, fault="cache", author="operator")
        incident_label = {"incident": labelled_incident.id, "anomalous": True, "fault": "cache"}
        retry_request(lambda: second_client.post("/api/v1/verdicts", json=incident_label))
        start, end = to_datetime(5).isoformat(), to_datetime(17).isoformat()
        range_label = {"host": "db-2", "start": start, "end": end, "anomalous": False}
        verdict = retry_request(lambda: first_client.post("/api/v1/verdicts", json=range_label))
        second_client.delete(f"/api/v1/verdicts/{verdict['id']}")
        assert first_client.post("/api/v1/verdicts", json={"incident": "none", "anomalous": True}).status_code == 404

        # An actor is killed while a request is waiting for it.
        previous_owners, actor_pid = list_owners(database), list_actor_pids()[0]
        os.kill(actor_pid, signal.SIGSTOP)
        with pytest.raises(httpx.ReadTimeout):
            first_client.post("/api/v1/records", content=hosts[0].to_frame(18, 19).write_json(), timeout=1)
        os.kill(actor_pid, signal.SIGKILL)
        send_hours(second_client, 18, 30)
        assert fetch_incidents(first_client) == serialize_incidents(monitor)
        (replaced_owner,) = set(previous_owners) - set(list_owners(database))
        with pytest.raises(shards.ShardFencedError), database.begin_transaction() as connection:
            shards.lock_ownership(connection, replaced_owner)

        cluster.remove_node(worker_node, allow_graceful=False)
        send_hours(first_client, 30, 42)
        assert fetch_incidents(first_client) == serialize_incidents(monitor)

        # The standby process takes over, with its own number of shards.
        supervisor_process.kill()
        assert "raylet" not in supervisor_process.stdout.read()
        send_hours(second_client, 42, 54)
        assert fetch_incidents(second_client) == serialize_incidents(monitor)
        assert len(list_owners(database)) == 3
        named_hosts = {incident.host for incident in monitor.incidents() if incident.fault == "cache"}
        assert {shards.get_shard_index(host, 2) for host in named_hosts} == {0, 1}

        # A single server can use the database only after the cluster has stopped.
        command = [*ODDHOST_COMMAND, "serve", "--port", "0", "--data", tmp_path / "other", "--database", database_url]
        assert "another oddhost is serving" in subprocess.run(command, capture_output=True, text=True).stderr
        standby_process.terminate()
        assert standby_process.wait(60) == 0
        wait_until(lambda: not list_actor_pids())

        _, single_client = start_server()
        send_hours(single_client, 54, 72)
        assert fetch_incidents(single_client) == serialize_incidents(monitor)
        assert [verdict["fault"] for verdict in single_client.get("/api/v1/verdicts").json()["verdicts"]] == ["cache"]
        with database.open_connection() as connection:
            record_count = connection.scalar(select(func.count()).select_from(schema.records))
        assert record_count == sum(status.records for status in monitor.hosts())


def test_cluster_requires_postgresql(tmp_path):
    command = [*ODDHOST_COMMAND, "serve", "--port", "0", "--data", tmp_path, "--ray", "local"]
    assert b"--ray needs PostgreSQL" in subprocess.run(command, capture_output=True).stderr
