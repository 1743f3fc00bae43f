"""Dropped values, hosts that are not evaluated and damaged incidents, in the API, the console and `/metrics`."""

import re
import time
from pathlib import Path

import pytest

import oddhost
from oddhost.report.drop_reasons import DROP_REASONS
from oddhost.report.serialization import parse_incident
from oddhost.server.store import schema
from tests.server.console.fleets import SPECIAL_NAME, backfill_records, create_host, fetch_incident_ids
from tests.server.console.test_pages import PAGES, extract_text
from tests.servers import wait_until


def post_record(server, client, host, seconds):
    client.post("/api/v1/records", json=[{"time": seconds, "host": host, "cpu": 1}]).raise_for_status()
    server.service.flush()


def test_every_recorded_reason_has_an_explanation():
    source = "".join(path.read_text() for path in (Path(oddhost.__file__).parent / "server").rglob("*.py"))
    assert set() < set(re.findall(r'\.record\([^,()]+, "(\w+)"', source)) <= DROP_REASONS.keys()


def test_drops_show_on_their_host(serve):
    server, client = serve(grace_seconds=0)
    now = int(time.time())
    post_record(server, client, "web", now)
    wait_until(lambda: server.service.has_host("web"))
    post_record(server, client, "web", now)
    assert "info 1 value counted as duplicate" in extract_text(client.get("/hosts/web"))
    assert "dropped" not in extract_text(client.get("/"))
    assert 'host="web",reason' not in client.get("/metrics").text

    post_record(server, client, "web", now + 3_600)
    (host,) = client.get("/api/v1/hosts").json()["hosts"]
    assert [(drop["reason"], drop["count"], drop["harmless"]) for drop in host["drops"]] == [
        ("future", 1, False),
        ("duplicate", 1, True),
    ]
    assert f"warning 1 value counted as future {host['drops'][0]['explanation']}" in extract_text(
        client.get("/hosts/web")
    )
    assert "values dropped" in extract_text(client.get("/"))
    assert 'oddhost_host_dropped_samples_total{host="web",reason="future"} 1.0' in client.get("/metrics").text
    assert client.get("/api/v1/drops").json() == {"drops": []}


def test_request_refused_for_too_many_hosts_is_counted(serve, caplog):
    _, client = serve(max_hosts=1)
    records = [{"time": 1, "host": host, "cpu": 1, "load": 2} for host in ("a", "b")]
    assert [client.post("/api/v1/records", json=records).status_code for _ in range(2)] == [413, 413]
    drops = client.get("/api/v1/drops").json()["drops"]
    assert [(drop["host"], drop["count"]) for drop in drops] == [("a", 4), ("b", 4)]
    assert "8 values counted as too_many_hosts from a , b" in extract_text(client.get("/"))
    assert caplog.text.count("(too_many_hosts)") == 1
    assert 'oddhost_dropped_samples_total{reason="too_many_hosts"} 8.0' in client.get("/metrics").text


def test_dropped_notification_shows_on_its_incident(serve):
    server, client = serve()
    backfill_records(server, create_host().to_frame())
    incident_id, other_id, *_ = fetch_incident_ids(client)
    fields = {"receiver": "webhook 1", "status": "firing", "reason": "refused with HTTP status 400"}
    with server.database.begin_transaction() as connection:
        connection.execute(
            schema.dropped_notifications.insert(), fields | {"incident": incident_id, "dropped_wall_us": 0}
        )
    incident = client.get(f"/api/v1/incidents/{incident_id}").json()
    assert incident["dropped_notifications"] == [fields | {"time": "1970-01-01T00:00:00Z"}]
    assert "dropped_notifications" not in client.get(f"/api/v1/incidents/{other_id}").json()
    assert "refused with HTTP status 400" in extract_text(client.get(f"/incidents/{incident_id}"))


def test_host_without_stored_records_shows_with_its_incident(serve):
    server, client = serve(no_data_seconds=1)

    def send_and_list_incidents():
        post_record(server, client, SPECIAL_NAME, time.time() + 3_600)
        return client.get("/api/v1/incidents").json()["incidents"]

    (incident,) = wait_until(send_and_list_incidents)
    assert (incident["fault"], parse_incident(incident).cause) == ("not evaluated", "future")
    assert "is reporting, but has not been evaluated" in incident["summary"]
    explanation = DROP_REASONS["future"].explanation
    assert explanation in extract_text(client.get(f"/incidents/{incident['id']}"))
    assert explanation in extract_text(client.get("/hosts/", params={"name": SPECIAL_NAME}))
    assert "oddhost_hosts_not_evaluated 1.0" in client.get("/metrics").text
    assert [drop["host"] for drop in client.get("/api/v1/drops").json()["drops"]] == [SPECIAL_NAME]
    empty_page = client.get("/")
    assert "<img" not in empty_page.text
    assert f"future from {SPECIAL_NAME} {explanation}" in extract_text(empty_page)
    post_record(server, client, "web", time.time())
    wait_until(lambda: "Dropped values of no known host warning" in extract_text(client.get("/")))


@pytest.mark.parametrize(
    "damage",
    ["episode = x'00ff'", "episode = 'text'", "metrics = '[{'", """metrics = '[{"name": 1}]'""", "ending = 'unknown'"],
)
def test_damaged_incident_affects_no_page_list_or_verdict(serve, damage):
    server, client = serve()
    backfill_records(server, create_host().to_frame())
    damaged_id, similar_id, *_ = incident_ids = fetch_incident_ids(client)
    with server.database.begin_transaction() as connection:
        connection.exec_driver_sql(f"UPDATE incidents SET fault = 'leak', {damage} WHERE id = ?", (damaged_id,))
    assert fetch_incident_ids(client) == incident_ids
    for path in [*PAGES, "/hosts/web", f"/incidents/{similar_id}", f"/api/v1/incidents/{damaged_id}"]:
        assert client.get(path).status_code == 200, path
    assert ("is damaged" in extract_text(client.get(f"/incidents/{damaged_id}"))) == damage.startswith("episode")
    for _ in range(2):  # withdrawing resets the fault name, and giving it again restores it
        verdict = client.post("/api/v1/verdicts", json={"incident": similar_id, "anomalous": True, "fault": "leak"})
        client.delete(f"/api/v1/verdicts/{verdict.raise_for_status().json()['id']}").raise_for_status()
    damaged = client.get(f"/api/v1/incidents/{damaged_id}").json()
    overlapping_range = {"host": "web", "start": damaged["start"], "end": damaged["end"], "anomalous": False}
    client.post("/api/v1/verdicts", json=overlapping_range).raise_for_status()
