"""Helpers for tests that run `oddhost serve` in a subprocess."""

import subprocess
import sys
from contextlib import contextmanager

from oddhost.knowledge import Knowledge
from oddhost.report.serialization import serialize_incident
from tests.engine.synthetic import HOST_PROFILES, SyntheticHost
from tests.servers import create_http_client, run_process

ODDHOST_COMMAND = [sys.executable, "-m", "oddhost"]


@contextmanager
def run_server_process(data_directory, *flags, **popen_options):
    """Yield the server's process and an HTTP client with an operator's token."""
    command = [*ODDHOST_COMMAND, "serve", "--port", 0, "--data", data_directory, *flags]
    with run_process(command, stdout=subprocess.PIPE, text=True, **popen_options) as process:
        url = process.stdout.readline().removeprefix("Console: ").strip()
        assert url, "the server did not start"
        with create_http_client(url, (data_directory / "token").read_text().strip()) as client:
            yield process, client


def post_records(client, frame):
    return client.post("/api/v1/records", content=frame.write_json())


def fetch_incidents(client):
    """Wait until all accepted records are evaluated, and return the incidents oldest first, as a Monitor does."""
    assert client.post("/api/v1/records", json=[]).json()["judged"]
    return client.get("/api/v1/incidents?limit=1000").json()["incidents"][::-1]


def serialize_incidents(monitor):
    return [serialize_incident(incident, Knowledge()) for incident in monitor.incidents()]


def create_faulty_host():
    """Create two days of a synthetic host with four faults."""
    host = SyntheticHost(HOST_PROFILES[0], 2)
    for start_hour in (12, 20, 30, 41):
        host.inject_offset("m1 m2", start_hour, 0.5, 15)
    return host
