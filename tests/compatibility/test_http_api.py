"""The OpenAPI document and `/metrics` of a real `oddhost serve` process keep what was released."""

import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.snapshot import find_incompatibilities, load_snapshot

TOKEN = "compatibility-test-token"
TIMEOUT_SECONDS = 300  # The first run compiles the engine.


class UnavailableHandler(BaseHTTPRequestHandler):
    """Answer 503, as the Prometheus and the webhook without which some metrics are not exported."""

    def do_POST(self):
        self.send_error(503)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def run_unavailable_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), UnavailableHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def wait_until_healthy(client, process):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if client.get("/healthz").is_success:
                return
        time.sleep(0.1)
    pytest.fail(f"oddhost serve did not become healthy; its exit status is {process.poll()}")


@contextmanager
def run_service(directory):
    """Start the service with settings from a flag, the environment and a file, and yield an HTTP client for it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with run_unavailable_server() as url:
        config_path = directory / "oddhost.toml"
        config_path.write_text(f'grace_seconds = 0\n[notify]\nwebhook = "{url}"\n')
        environment = {name: value for name, value in os.environ.items() if not name.startswith("ODDHOST_")}
        environment |= {"ODDHOST_PORT": str(port), "ODDHOST_TOKEN": TOKEN, "ODDHOST_PROMETHEUS__URL": url}
        environment |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-m", "oddhost", "serve", "--config", config_path, "--data", directory / "data"]
        client = httpx.Client(
            base_url=f"http://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {TOKEN}"},
            timeout=TIMEOUT_SECONDS,
            trust_env=False,
        )
        with subprocess.Popen(command, env=environment) as process, client:
            try:
                wait_until_healthy(client, process)
                yield client
            finally:
                process.kill()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with run_service(tmp_path_factory.mktemp("service")) as client:
        yield client


def send_records(client):
    """Send enough records to give a host a score, and one in the future, which is counted as dropped."""
    now = int(time.time())
    times = [*range(now - 1500, now, 10), now + 3600]
    records = [{"time": seconds, "host": "web-1", "cpu": index % 7} for index, seconds in enumerate(times)]
    client.post("/api/v1/records", json=records).raise_for_status()


def describe_metrics(client):
    """Map each metric's name, as a query spells it, to its type and label names."""
    text = client.get("/metrics").raise_for_status().text
    types = re.findall(r"^# TYPE (\S+) (\S+)$", text, re.MULTILINE)
    metrics = {name: {"type": metric_type, "labels": []} for name, metric_type in types}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            metrics.setdefault(sample.name, {})["labels"] = sorted(sample.labels)
    return metrics


def test_openapi_document_keeps_released_operations_and_schemas(client):
    """The snapshot omits descriptions, summaries and titles, so these may change."""
    document = client.get("/openapi.json").raise_for_status().json()
    assert find_incompatibilities(load_snapshot("openapi"), document) == []


def test_metrics_keep_released_names_types_and_labels(client):
    send_records(client)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while "oddhost_host_score{" not in client.get("/metrics").text and time.monotonic() < deadline:
        time.sleep(0.1)
    assert find_incompatibilities(load_snapshot("metrics"), describe_metrics(client)) == []
