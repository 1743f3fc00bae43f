"""The JSON API of a real server, on both databases."""

import json
import socket
import tracemalloc
from datetime import datetime

import httpx
import pytest

from oddhost import OddhostError
from oddhost.core.time import to_us
from oddhost.knowledge import Knowledge
from oddhost.report.serialization import serialize_incident
from oddhost.server.auth import COOKIE_NAME, CSRF_HEADER
from oddhost.server.ingest import json_adapter
from oddhost.server.store import schema, tokens
from tests.engine.synthetic import HOST_PROFILES, SyntheticHost, to_datetime

RECORD = {"time": "2026-03-02T14:00:00Z", "host": "web", "cpu": 1}


@pytest.fixture
def client(serve, database_url):
    return serve(database=database_url)[1]


def test_api_incidents_match_scan_and_verdicts_are_given_and_withdrawn(client):
    synthetic_host = SyntheticHost(HOST_PROFILES[0], 1)
    synthetic_host.inject_offset("m1 m2", 12, 0.5, 15)
    synthetic_host.inject_offset("m3 m4", 23.7, 1, 15)
    synthetic_host.columns["m0"][100:110] = float("nan")
    response = client.post("/api/v1/records", content=synthetic_host.to_frame().write_json())
    assert response.json() == {"accepted": 1440, "future": 0, "judged": True, "late_count": 0}
    *earlier, firing = (serialize_incident(incident, Knowledge()) for incident in synthetic_host.scan().incidents())
    (ended,) = (incident for incident in earlier if "T12:0" in incident["start"])

    def fetch_incidents(**filters):
        return client.get("/api/v1/incidents", params=filters).json()["incidents"]

    assert fetch_incidents() == fetch_incidents(host="web") == [firing, *earlier[::-1]]
    assert fetch_incidents(open=True) == fetch_incidents(since=to_datetime(23.9).isoformat()) == [firing]
    assert fetch_incidents(open=False) == fetch_incidents(until=to_datetime(23.5).isoformat()) == earlier[::-1]
    assert fetch_incidents(host="db") == []
    assert [(host["name"], host["records_needed"]) for host in client.get("/api/v1/hosts").json()["hosts"]] == [
        ("web", 0)
    ]

    verdict_fields = {"anomalous": True, "fault": "deploy", "note": "<b>é"}
    first = client.post("/api/v1/verdicts", json={"incident": ended["id"], **verdict_fields}).json()
    assert first.items() >= {**verdict_fields, "author": "operator", "start": ended["start"]}.items()
    assert client.get(f"/api/v1/incidents/{ended['id']}").json()["fault"] == "deploy"
    time_range = {
        "host": "web",
        "start": to_datetime(18).isoformat(),
        "end": to_datetime(19).timestamp(),
        "anomalous": False,
    }
    second = client.post("/api/v1/verdicts", json=time_range).json()
    page = client.get("/api/v1/verdicts?limit=1").json()
    assert page["verdicts"] == [second]
    assert client.get("/api/v1/verdicts", params={"cursor": page["next"]}).json() == {"verdicts": [first], "next": None}
    assert [client.delete(f"/api/v1/verdicts/{first['id']}").status_code for _ in range(2)] == [200, 404]
    assert client.get("/api/v1/verdicts").json()["verdicts"] == [second]
    assert client.get(f"/api/v1/incidents/{ended['id']}").json()["anomalous"] is None


def test_incident_pages_list_each_incident_once_when_starts_are_equal(serve, database_url):
    server, client = serve(database=database_url)
    common_fields = {
        "host": "web",
        "severity": "warning",
        "fault": "no data",
        "score": 0,
        "metrics": [],
        "backfilled": False,
    }
    rows = [
        {
            "id": f"i_{index:03}",
            "start_us": to_us(to_datetime(index // 30)),
            "end_us": to_us(to_datetime(9)),
            **common_fields,
        }
        for index in range(200)
    ]
    with server.database.begin_transaction() as connection:
        connection.execute(schema.incidents.insert(), [row | {"anomalous": True} for row in rows])
    first = client.get("/api/v1/incidents").json()
    second = client.get("/api/v1/incidents", params={"cursor": first["next"]}).json()
    assert (len(first["incidents"]), second["next"]) == (100, None)
    assert [incident["id"] for incident in first["incidents"] + second["incidents"]] == [
        row["id"] for row in rows[::-1]
    ]


def test_suggestions_match_scan(serve):
    synthetic_host, client = SyntheticHost(HOST_PROFILES[0], 1), serve()[1]
    synthetic_host.inject_offset("m1", 22, synthetic_host.records_to_hours(2), 6)
    client.post("/api/v1/records", content=synthetic_host.to_frame().write_json())
    expected = [
        (time_range.start.timestamp(), list(time_range.metrics))
        for time_range in synthetic_host.scan().worth_a_look(10)
    ]
    suggestions = client.get("/api/v1/suggestions").json()["suggestions"]
    assert expected
    assert [
        (datetime.fromisoformat(time_range["start"]).timestamp(), time_range["metrics"]) for time_range in suggestions
    ] == expected


def test_parse_records_accepts_mixed_time_formats():
    times = ["2026-03-29T02:30:00Z", "2026-03-29 04:30", "2026-03-29T03:30:00+01:00", 1774751400, 1774751400000.0]
    body = json.dumps([RECORD | {"time": time} for time in times]).encode()
    assert {record.time_us for record in json_adapter.parse_records(body, "Europe/Berlin")} == {1774751400_000_000}


def test_invalid_record_is_identified_and_nothing_is_stored(client):
    times = [None, True, "soon", "9999-12-31T23:59:59Z", "0001-01-01T00:00:00+14:00", 1e300, -5, "\0", float("nan")]
    changes = [
        *({"time": time} for time in times),
        *({"host": host} for host in (None, "", "a\0", "x" * 513, [])),
        *({"cpu": value} for value in ("1", [1], {}, 10**400)),
        {"a\0": 1},
    ]
    for invalid_record in [7, {"time": RECORD["time"], "host": "web"}, *(RECORD | change for change in changes)]:
        response = client.post("/api/v1/records", content=json.dumps([RECORD, invalid_record]))
        assert (response.status_code, response.json()["detail"][:9]) == (400, "record 1 "), invalid_record
    for body in (b"", b"{}", b"[{", b"\xff", b"[" * 100_000, json.dumps([RECORD | {"host": "\ud800"}])):
        assert client.post("/api/v1/records", content=body).status_code == 400
    assert client.get("/api/v1/hosts").json()["hosts"] == []


def test_invalid_strings_and_times_are_rejected(client):
    client.post(
        "/api/v1/records", json=[RECORD | {"time": to_datetime(minute / 60).timestamp()} for minute in range(300)]
    )
    valid_verdict = {
        "host": "web",
        "start": to_datetime(4).isoformat(),
        "end": to_datetime(4.5).isoformat(),
        "anomalous": True,
    }
    texts = [{name: text} for name in ("host", "incident", "fault", "note", "\ud800") for text in ("a\0", "\ud800")]
    times = [{"start": "0001-01-01T00:00:00+14:00"}, {"end": "9999-12-31T23:59:59-14:00"}, {"end": 1e30}]
    for change in [*texts, *times, {"end": to_datetime(3).isoformat()}, {"anomalous": "maybe"}, {"incident": "too"}]:
        response = client.post(
            "/api/v1/verdicts", content=json.dumps(valid_verdict | change), headers={"Content-Type": "application/json"}
        )
        assert response.is_client_error, change
    for path in ("incidents/%00", "incidents/%ED%A0%80", "incidents?host=%00", "incidents?cursor=x", "hosts?limit=0"):
        assert client.get(f"/api/v1/{path}").is_client_error, path
    assert "application/json" in client.post("/api/v1/verdicts", data=valid_verdict).text
    assert client.post("/api/v1/verdicts", json=valid_verdict | {"note": "x" * 300_000}).status_code == 413
    assert client.post("/api/v1/verdicts", json=valid_verdict).status_code == 200


def test_requests_over_limits_are_rejected(serve):
    client = serve(max_hosts=2, max_body_mb=0.001)[1]
    for records, expected_message in [
        ([RECORD | {"host": host} for host in "abc"], "max_hosts"),
        ([RECORD] * 100, "0.001 MB"),
    ]:
        response = client.post("/api/v1/records", json=records)
        assert response.status_code == 413
        assert expected_message in response.text
    for path in ("records", "verdicts"):
        assert client.post(f"/api/v1/{path}", content=iter([b" " * 600] * 3)).status_code == 413
    receipt = client.post("/api/v1/records", json=[RECORD, RECORD | {"time": "2190-01-01T00:00:00Z"}]).json()
    assert (receipt["accepted"], receipt["future"]) == (1, 1)


def test_parse_records_counts_records_before_parsing_and_ignores_brackets_in_names(monkeypatch):
    monkeypatch.setattr(json_adapter, "MAX_RECORDS_PER_REQUEST", 2)
    record = RECORD | {'a\\"{[[[': 1}
    assert len(json_adapter.parse_records(json.dumps([record] * 2).encode(), None)) == 2
    for body in (json.dumps([record] * 3).encode(), b"[[],[],[],"):
        with pytest.raises(OddhostError, match="at most 2 records"):
            json_adapter.parse_records(body, None)


def test_json_adapter_memory_is_linear_when_hosts_share_no_metrics():
    records = [{**RECORD, "host": host, **{f"{host}.{index}": index for index in range(10)}} for host in range(2_000)]
    body = json.dumps(records).encode()
    tracemalloc.start()
    parsed_records = json_adapter.JsonAdapter().decode(
        json_adapter.encode_records(json_adapter.parse_records(body, None))
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * len(body)
    assert (parsed_records[-1].names[-1], parsed_records[-1].values.tolist()) == ("1999.9", [1, *range(10)])


def test_token_is_checked_before_body_is_read(serve):
    port = serve()[0].config.port
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(b"POST /api/v1/verdicts HTTP/1.1\r\nHost: x\r\nContent-Length: 1000\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 401"


def test_cookie_authenticated_write_requires_csrf_token(serve):
    server, client = serve()
    with httpx.Client(base_url=client.base_url, trust_env=False) as browser:
        browser.post("/login", data={"token": server.first_token})
        read_response = browser.get("/api/v1/incidents")
        rejected_response = browser.post("/api/v1/records", json=[])
        csrf_headers = {CSRF_HEADER: tokens.hash_secret(f"csrf {browser.cookies[COOKIE_NAME]}")}
        assert (read_response.status_code, rejected_response.status_code) == (200, 403)
        assert browser.post("/api/v1/records", json=[], headers=csrf_headers).status_code == 200
    for response in (read_response, rejected_response):
        assert response.headers["Content-Security-Policy"].startswith("default-src 'self';")
        assert response.headers["X-Content-Type-Options"] == "nosniff"


@pytest.mark.parametrize("url", ["/api/v1/incidents?host=%FF", "/api/v1/incidents/%FF", "/login?token=%FF"])
def test_url_with_invalid_utf8_is_rejected(serve, url):
    _, client = serve()
    response = client.get(url)
    assert (response.status_code, response.json()) == (400, {"detail": "the URL is not valid UTF-8"})
