"""Acknowledged requests survive kills, outages, a full disk and overload of a real server."""

import random
import resource
import threading
from contextlib import suppress
from dataclasses import replace
from itertools import count

import httpx

from oddhost import Monitor
from tests.server.detection.harness import block_worker
from tests.server.processes import (
    create_faulty_host,
    fetch_incidents,
    post_records,
    run_server_process,
    serialize_incidents,
)
from tests.servers import wait_until


def test_sigkill_changes_no_incident_and_loses_no_verdict(tmp_path):
    host, rng, monitor, data_directory = create_faulty_host(), random.Random(5), Monitor(), tmp_path / "data"
    with run_server_process(data_directory) as (_, client):
        post_records(client, host.to_frame(0, 14))
        monitor.observe(host.to_frame(0, 14))
        label = {"anomalous": True, "fault": "deploy"}
        verdict = client.post("/api/v1/verdicts", json={"incident": monitor.incidents()[0].id, **label}).json()
        monitor.verdict_on(monitor.incidents()[0].id, **label, author="operator")
    hour = 14  # that server was killed too, just after the verdict
    for kill_hour in (20, 30.25):  # as an incident opens, and in the middle of one
        with run_server_process(data_directory) as (process, client), suppress(httpx.TransportError):
            while True:
                if hour >= kill_hour:
                    threading.Timer(rng.uniform(0, 0.04), process.kill).start()
                post_records(client, host.to_frame(hour, hour + 0.25)).raise_for_status()
                hour += 0.25
        assert hour >= kill_hour
    with run_server_process(data_directory) as (_, client):
        post_records(client, host.to_frame(hour))
        monitor.observe(host.to_frame(14))
        assert fetch_incidents(client) == serialize_incidents(monitor)
        assert [incident.fault for incident in monitor.incidents()].count("deploy") > 1
        assert client.get("/api/v1/verdicts").json()["verdicts"] == [verdict]


def test_postgresql_outage_returns_503_until_recovery(tmp_path, postgres):
    host = create_faulty_host()
    with run_server_process(tmp_path / "data", "--database", postgres.create_database()) as (_, client):
        post_records(client, host.to_frame(0, 20.25)).raise_for_status()
        postgres.stop()
        try:
            response = post_records(client, host.to_frame(20.25))
            assert (response.status_code, response.headers["Retry-After"]) == (503, "5")
            assert client.get("/api/v1/incidents").status_code == 503
            assert client.get("/api/v1/incidents", headers={"Authorization": "Bearer other"}).status_code == 503
            wait_until(lambda: client.get("/healthz").status_code == 503)
        finally:
            postgres.start()
        wait_until(lambda: client.get("/healthz").is_success)
        post_records(client, host.to_frame(20.25)).raise_for_status()
        assert fetch_incidents(client) == serialize_incidents(host.scan())


def test_full_disk_returns_503_until_space_is_available(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python 3.11 would cache bytecode that the limit truncated.
    host, data_directory = create_faulty_host(), tmp_path / "data"
    with run_server_process(data_directory) as (process, client):
        post_records(client, host.to_frame(0, 20.25)).raise_for_status()

        def limit_file_size(max_bytes):
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (max_bytes, resource.RLIM_INFINITY))

        def post_with_minimal_space():
            """Raise the limit until the request fits in the inbox, while the rows that result from it do not."""
            for max_bytes in count((data_directory / "oddhost.db-wal").stat().st_size, 8_192):
                limit_file_size(max_bytes)
                if post_records(client, host.to_frame(20.25, 34)).status_code != 503:
                    return

        sender = threading.Thread(target=post_with_minimal_space)
        sender.start()
        wait_until(lambda: client.get("/healthz").status_code == 503)
        limit_file_size(1)
        assert post_records(client, host.to_frame(34)).status_code == 503
        limit_file_size(resource.RLIM_INFINITY)
        sender.join()
        wait_until(lambda: client.get("/healthz").is_success)
        post_records(client, host.to_frame(34)).raise_for_status()
        assert fetch_incidents(client) == serialize_incidents(host.scan())


def test_overloaded_server_acknowledges_stored_request_and_refuses_more(serve, monkeypatch):
    host, (server, client) = create_faulty_host(), serve()
    monkeypatch.setattr("oddhost.server.api.records._FLUSH_TIMEOUT_SECONDS", 0.01)
    server.service.options = replace(server.service.options, max_backlog_bytes=1_000)
    with block_worker(server.service):
        assert post_records(client, host.to_frame(0, 24)).json() == {
            "accepted": 1440,
            "future": 0,
            "judged": False,
            "late_count": 0,
        }
        assert post_records(client, host.to_frame(24)).status_code == 503
    wait_until(lambda: post_records(client, host.to_frame(24)).is_success)
    server.service.flush()
    monkeypatch.undo()
    assert fetch_incidents(client) == serialize_incidents(host.scan())
