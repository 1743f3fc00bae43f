"""Small fleets for the console's tests."""

from tests.engine.synthetic import HostProfile, SyntheticHost

SPECIAL_NAME = "a/../b?#%2F \"'></title><img src=x onerror=alert(1)>{{7*7}}é"
"""A name that needs escaping in URLs, HTML and templates."""


def create_host(name="web", seed=1):
    """Create two days with two faults of one type, one of another, a near miss, and a fault that is still firing."""
    host = SyntheticHost(HostProfile(seed, 120, 5, 1), 2, name)
    for start_hour in (14, 26):
        host.inject_offset("m0 m1", start_hour, 0.5, 20)
    host.inject_offset("m2", 32, 0.5, 20)
    host.inject_offset("m4", 43, 0.2, 5)
    host.inject_offset("m3", 47.5, 1, 25)
    return host


def backfill_records(server, *frames):
    for frame in frames:
        server.service.accept_records(frame, backfill=True)
    server.service.flush()


def fetch_incident_ids(client):
    """Return the ids of the incidents, oldest first."""
    incidents = client.get("/api/v1/incidents").json()["incidents"]
    return [incident["id"] for incident in sorted(incidents, key=lambda incident: incident["start"])]


def fetch_verdicts(client):
    return client.get("/api/v1/verdicts").json()["verdicts"]
