"""The service polls a real Prometheus."""

import time
from itertools import pairwise

import httpx
from sqlalchemy import select

from oddhost.server.bootstrap import run_server_components
from oddhost.server.config import ServerConfig
from oddhost.server.store import schema
from tests.server.detection.harness import count_rows, fetch_rows
from tests.servers import wait_until
from tests.sources.prometheus.servers import PASSWORD, USER, PrometheusServer
from tests.sources.prometheus.write_requests import HEADERS, encode_request_body


def list_record_times(server, host=None):
    """Return the times of the stored records of one host or of all, in whole seconds and ascending."""
    query = select(schema.records.c.time_us).order_by("time_us")
    rows = fetch_rows(server.service, query.where(schema.records.c.host == host) if host else query)
    return [time_us // 10**6 for (time_us,) in rows]


def wait_for_new_record(server):
    min_time = time.time() + 1
    wait_until(lambda: max(list_record_times(server), default=0) > min_time)


def test_backfill_warms_up_hosts_and_matches_scan_without_events(oddhost, url, tmp_path, database_url):
    (scanned,) = oddhost("scan", url, "--selector", 'job="node"', "--json").json
    config = ServerConfig(data=tmp_path, database=database_url, prometheus={"url": url, "selector": 'job="node"'})
    with run_server_components(config) as server:
        service = server.service
        wait_until(lambda: server.poller.progress == 1)
        service.flush()
        assert server.poller.error is None
        incidents = fetch_rows(service, select(schema.incidents.c.id, schema.incidents.c.backfilled))
        assert incidents == [(scanned["id"], True)]
        assert fetch_rows(service, select(schema.hosts.c.records_needed)) == [(0,), (0,)]
        assert count_rows(service, schema.events) == 0


def test_poller_explains_missing_node_exporter_and_keeps_backfill_range(url, tmp_path):
    def make_config(selector):
        return ServerConfig(data=tmp_path, prometheus={"url": url, "selector": selector})

    with run_server_components(make_config('job="app"')) as server:
        assert "have it scrape node_exporter" in wait_until(lambda: server.poller.error)
    with run_server_components(make_config('instance="every-60"')) as server:
        wait_until(lambda: count_rows(server.service, schema.records) == 61)


def test_poller_reads_late_scrapes_once(program, tmp_path):
    def write_samples(host, steps):
        samples = [({"__name__": "node_load1", "instance": host}, step - 0.5, 1.0) for step in steps]
        body = encode_request_body(samples)
        httpx.post(f"{prometheus.url}/api/v1/write", content=body, headers=HEADERS).raise_for_status()

    with PrometheusServer(program, tmp_path, "--web.enable-remote-write-receiver") as prometheus:
        settings = {"url": prometheus.start().url, "step": 1, "backfill": "1m"}
        config = ServerConfig(data=tmp_path / "oddhost", grace_seconds=1, prometheus=settings)
        with run_server_components(config) as server:
            wait_until(lambda: server.poller.progress == 1)
            steps = [int(time.time()) + offset for offset in range(3)]
            write_samples("on time", steps)
            wait_until(lambda: list_record_times(server, "on time") == steps)
            write_samples("late", steps)
            wait_until(lambda: list_record_times(server, "late") == steps)
            assert (server.poller.error, server.service.dropped) == (None, {})
        write_samples("during restart", steps)
        with run_server_components(config) as server:
            wait_until(lambda: list_record_times(server, "during restart") == steps)
            assert (server.poller.error, server.service.dropped) == (None, {})


def test_poller_loses_no_step_when_either_side_restarts(program, tmp_path, exporter, caplog):
    with PrometheusServer(program, tmp_path, targets=[exporter[0]], secure=True) as prometheus:
        credentials = {"username": USER, "password": PASSWORD, "ca_file": prometheus.ca_file}
        settings = {"url": prometheus.url, "step": 1, "backfill": "1m", **credentials}
        config = ServerConfig(data=tmp_path / "oddhost", grace_seconds=1, prometheus=settings)
        with run_server_components(config) as server:
            assert "cannot connect" in wait_until(lambda: server.poller.error)
            prometheus.start()
            wait_for_new_record(server)
            assert server.poller.error is None
        time.sleep(3)  # steps pass while oddhost is stopped
        with run_server_components(config) as server:
            wait_for_new_record(server)
            # A delayed scrape can leave a single step empty.
            assert max(later - earlier for earlier, later in pairwise(list_record_times(server))) <= 2
    assert caplog.text.count("cannot connect") == 1
    assert PASSWORD not in caplog.text + repr(config)


def test_poller_reads_backlog_of_second_machine(program, tmp_path):
    def write_samples(cluster, boot_time, steps):
        labels = {"instance": "web", "cluster": cluster}
        values = {"node_load1": 1, "node_boot_time_seconds": boot_time}
        samples = [
            ({"__name__": name, **labels}, step - 0.5, value) for step in steps for name, value in values.items()
        ]
        body = encode_request_body(samples)
        httpx.post(f"{prometheus.url}/api/v1/write", content=body, headers=HEADERS).raise_for_status()

    with PrometheusServer(program, tmp_path, "--web.enable-remote-write-receiver") as prometheus:
        settings = {"url": prometheus.start().url, "step": 1, "backfill": "10m"}
        config = ServerConfig(data=tmp_path / "oddhost", grace_seconds=1, prometheus=settings)
        steps = list(range(int(time.time()) - 300, int(time.time()) - 5))
        write_samples("a", 100, steps)
        write_samples("b", 200, steps[:10])
        with run_server_components(config) as server:
            wait_until(lambda: list_record_times(server, "web{cluster=b}") == steps[:10])
            steps += range(steps[-1] + 1, int(time.time()))
            write_samples("b", 200, steps[10:])
            wait_until(lambda: list_record_times(server, "web{cluster=b}") == steps)


def test_poller_counts_query_results_without_host(url, tmp_path):
    settings = {"url": url, "selector": 'job="node"', "backfill": "1h", "queries": {"total": "sum(node_load1)"}}
    with run_server_components(ServerConfig(data=tmp_path, prometheus=settings)) as server:
        rows = wait_until(lambda: fetch_rows(server.service, select(schema.drops.c.reason)))
        assert rows == [("no_host",)]
