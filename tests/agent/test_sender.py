"""Delivery to a real server, checked in its database. A proxy between the two injects failures."""

import json
import socket
import subprocess
import threading
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from oddhost.agent.client import RecordsClient, RecordsRejectedError, ServerUnavailableError
from oddhost.agent.sender import BackgroundSender, BatchUploader
from oddhost.agent.spool import Spool
from oddhost.server.store.records import read_blocks
from tests.agent.support import make_record, start_agent, wait_for_exit, wait_for_lines
from tests.servers import wait_until


def read_stored_values(server, metric="cpu.%user", host="web-1"):
    server.service.flush()
    with server.service.database.open_connection() as connection:
        blocks = list(read_blocks(connection, host, 0, 2**62))
    return [value for block in blocks for value in block.values[:, block.names.index(metric)]]


@pytest.fixture
def messages():
    return []


@pytest.fixture
def spool(tmp_path, messages):
    with closing(Spool(tmp_path / "spool", 10**7, messages.append)) as spool:
        yield spool


@pytest.fixture
def start_server(serve, tmp_path):
    def start_server(**settings):
        server, api = serve(grace_seconds=0, **settings)
        (tmp_path / "token").write_text(server.first_token + "\n")
        return server, api

    return start_server


@pytest.fixture
def send_records(spool, messages, tmp_path):
    def send_records(url, *records, ca_file=None):
        for record in records:
            spool.append(record.to_json().encode())
        BatchUploader(spool, RecordsClient(url, tmp_path / "token", ca_file), messages.append).drain_spool()

    return send_records


@pytest.fixture
def proxy():
    """Respond with each of `failures` first, then forward to `api`. "lost" forwards and drops the response."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            proxy.paths.append(self.path)
            injected = proxy.failures.pop(0) if proxy.failures else None
            if injected in (None, "lost"):
                response = proxy.api.post("/api/v1/records", content=body)
                if injected:
                    return
                injected = (response.status_code, {}, response.content)
            self.send_response(injected[0])
            for header in injected[1].items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(injected[2])

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.url, proxy.failures, proxy.paths = f"http://127.0.0.1:{proxy.server_port}/oddhost/", [], []
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        yield proxy
        proxy.shutdown()


def test_uploader_delivers_once_and_in_order_despite_failures(start_server, proxy, send_records, spool, messages):
    server, proxy.api = start_server()
    proxy.failures = [
        "lost",
        None,
        (503, {"Retry-After": "7"}, b'{"detail": "behind"}'),
        (200, {}, b"<html>Please log in</html>"),
        (307, {"Location": "/elsewhere"}, b""),
        (502, {"Retry-After": "tomorrow"}, b"[]"),
        "lost",
    ]
    retry_delays = []
    for attempt in range(6):
        with pytest.raises(ServerUnavailableError) as error:
            send_records(proxy.url, *map(make_record, range(300 * attempt, 300 * attempt + 300)))
        retry_delays.append(error.value.retry_after_seconds)
    send_records(proxy.url)
    assert read_stored_values(server) == list(range(1800))
    assert (retry_delays, len(spool), messages) == ([0, 7, 0, 0, 0, 0], 0, [])
    assert set(proxy.paths) == {"/oddhost/api/v1/records"}


def test_uploader_keeps_records_until_token_is_valid(start_server, send_records, tmp_path):
    server, _ = start_server()
    (tmp_path / "token").write_text("revoked")
    with pytest.raises(ServerUnavailableError, match="401, unknown token"):
        send_records(
            server.config.url,
            *(make_record(index, **{"m" * 400 + str(suffix): 1 for suffix in range(9)}) for index in range(200)),
        )
    (tmp_path / "token").write_text(server.first_token)
    send_records(server.config.url)
    assert read_stored_values(server) == list(range(200))


def test_uploader_splits_large_batches_and_drops_only_rejected_records(start_server, send_records, messages):
    server, _ = start_server(max_body_mb=0.001)
    too_large, badly_named = {f"metric {index}": 1 for index in range(200)}, {"x" * 513: 1}
    invalid_metrics = {0: too_large, 20: badly_named, 21: too_large}
    send_records(server.config.url, *(make_record(index, **invalid_metrics.get(index, {})) for index in range(50)))
    assert read_stored_values(server) == [index for index in range(50) if index not in invalid_metrics]
    assert "dropped 1 record that the server rejects: status 413" in messages[0]
    assert "dropped 2 records that the server rejects: status 4" in messages[1]


def test_uploader_drops_nothing_while_server_rejects_all(start_server, send_records, spool):
    full_server, api = start_server(max_hosts=1)
    api.post("/api/v1/records", json=[{"time": 1e9 + index, "host": "other", "cpu": 1} for index in range(3)])
    with pytest.raises(RecordsRejectedError, match="max_hosts"):
        send_records(full_server.config.url, *map(make_record, range(9)))
    assert len(spool) == 9
    empty_server, _ = start_server(data=full_server.config.data.parent / "empty")
    send_records(empty_server.config.url)
    assert read_stored_values(empty_server) == list(range(9))


def test_backlog_is_stored_although_second_sender_is_ahead(start_server, send_records, messages):
    server, api = start_server()
    times = [make_record(index).time.isoformat() for index in range(400)]
    api.post("/api/v1/records", json=[{"time": time, "host": "web-1", "other": 1} for time in times])
    send_records(server.config.url, *map(make_record, range(400)))
    assert read_stored_values(server) == list(range(400))
    assert read_stored_values(server, "other") == [1] * 400
    assert (server.service.dropped, messages) == ({"late": 400}, [])


def test_uploader_warns_about_clock_skew(start_server, send_records, messages):
    server, _ = start_server()
    send_records(server.config.url, replace(make_record(0), time=datetime.now(UTC) + timedelta(hours=1)))
    assert "clock is over five minutes ahead" in messages[0]


def test_client_verifies_tls_certificate(start_server, send_records, program, tmp_path):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -nodes -newkey rsa:2048 -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    command = [program("openssl"), *request.split(), "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    server, _ = start_server(tls_certificate=certificate, tls_key=key)
    with pytest.raises(ServerUnavailableError, match="certificate verify failed"):
        send_records(server.config.url, make_record(0), make_record(1))
    send_records(server.config.url, ca_file=certificate)
    assert read_stored_values(server) == [0, 1]


def test_sender_retries_and_logs_failure_once(start_server, proxy, spool, messages, tmp_path):
    server, proxy.api = start_server()
    proxy.failures = [(503, {}, b'{"detail": "behind"}')] * 2
    sender = BackgroundSender(spool, RecordsClient(proxy.url, tmp_path / "token", None), messages.append)
    sender.add_record(make_record(0))
    sender.add_record(make_record(1))
    wait_until(lambda: not len(spool))
    assert sender.stop(60)
    assert read_stored_values(server) == [0, 1]
    warning, recovery = messages
    assert "status 503, behind; records are queued in" in warning
    assert "works again" in recovery


def test_agent_is_not_blocked_by_unresponsive_server_and_survives_kill(start_server, program, tmp_path):
    program("sar")
    recording = tmp_path / "recording"
    options = ("--record", recording, "--host", "web-1")
    environment = {"XDG_STATE_HOME": str(tmp_path)}
    with socket.create_server(("127.0.0.1", 0)) as unresponsive:
        url = f"http://127.0.0.1:{unresponsive.getsockname()[1]}"
        with start_agent("--server", url, *options, ODDHOST_TOKEN="any", **environment):
            server, _ = start_server()
            wait_for_lines(recording, 3)
    options += ("--server", server.config.url, "--token-file", tmp_path / "token", "--count", 1)
    with start_agent(*options, PYTHONPROFILEIMPORTTIME="1", **environment) as process:
        imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in wait_for_exit(process).splitlines()}
    recorded = [json.loads(line)["tasks.cswch/s"] for line in recording.read_text().splitlines()]
    assert read_stored_values(server, "tasks.cswch/s") == recorded
    assert (tmp_path / "oddhost/spool.db").exists()
    assert "sqlite3" in imported
    assert not imported & {"numba", "sklearn", "scipy", "numpy", "polars", "httpx"}


def test_agent_with_count_fails_if_records_remain(proxy, program, tmp_path):
    program("sar")
    proxy.failures = [(404, {}, b"")] * 9
    with start_agent(
        "--server", proxy.url, "--spool", tmp_path / "spool", "--count", 1, ODDHOST_TOKEN="secret-token"
    ) as process:
        messages = wait_for_exit(process, 1)
    assert "error: 1 record not delivered" in messages
    assert "secret-token" not in messages
