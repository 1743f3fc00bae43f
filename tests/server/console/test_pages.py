"""The HTML of the console's pages."""

import re
import subprocess
import sys
from html import unescape

import httpx
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import insert

from oddhost.core.incident import NO_DATA, WHOLE_FEED, Incident
from oddhost.server.console.rendering import build_host_url
from oddhost.server.console.series import downsample_min_max
from oddhost.server.store import schema
from oddhost.server.store.incidents import incident_to_row
from tests.engine.synthetic import to_datetime
from tests.server.console.fleets import SPECIAL_NAME, backfill_records, create_host, fetch_incident_ids
from tests.server.credentials import issue_token
from tests.servers import run_process

PAGES = ["/", "/incidents", "/review", "/learning", "/silences"]


def extract_text(response):
    assert response.status_code == 200, response.text
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def extract_host_names(response):
    return [unescape(name) for name in re.findall(r'class="name" href="[^"]*" title="([^"]*)"', response.text)]


def test_login_sets_secure_cookie_for_operator_and_redirects_only_locally(serve):
    server, client = serve(public_url="https://oddhost.example")
    del client.headers["Authorization"]
    for path in [*PAGES, "/hosts/web", "/incidents/any"]:
        assert client.get(path).headers["location"].startswith("/login")
    assert client.get("/pulse").status_code == 401
    assert client.get("/", headers={"Authorization": "Bearer wrong"}).status_code == 401
    sender_token = issue_token(server, "prometheus", "sender")
    for token in ("wrong", sender_token):
        rejected = client.get("/login", params={"token": token})
        assert (rejected.status_code, rejected.headers.get("set-cookie")) == (401, None)
    for next_url, expected_location in [
        ("/review?a=1", "/review?a=1"),
        ("//other.example", "/"),
        ("/\\other", "/"),
        ("x:y", "/"),
    ]:
        signed_in = client.post("/login", data={"token": server.first_token, "next": next_url})
        assert signed_in.headers["location"] == expected_location
    assert {"HttpOnly", "SameSite=lax", "Secure"} <= set(signed_in.headers["set-cookie"].split("; "))


def test_pages_render_on_each_database(serve, database_url):
    server, client = serve(database=database_url, timezone="Asia/Kolkata")
    assert "remote_write" in extract_text(client.get("/"))
    assert all(extract_text(client.get(path)) for path in PAGES)

    backfill_records(server, create_host().to_frame(0, 0.1))
    assert "Warming up: scores begin after" in extract_text(client.get("/hosts/web"))
    backfill_records(server, create_host().to_frame(0.1, 5))
    assert 'class="quiet"' in client.get("/").text
    backfill_records(server, create_host().to_frame(5, 20))
    verdict = {"incident": fetch_incident_ids(client)[0], "anomalous": True, "fault": "backup", "note": "ran late"}
    client.post("/api/v1/verdicts", json=verdict).raise_for_status()
    backfill_records(
        server,
        create_host().to_frame(20),
        create_host("calm", 2).to_frame(0, 10),
        create_host("a new one").to_frame(47.8),
    )
    first, second, other, firing = fetch_incident_ids(client)

    fleet_page = client.get("/")
    assert "1 open incident Newest record: 2026-03-04 05:28:00" in extract_text(fleet_page)
    assert extract_host_names(fleet_page) == ["web", "a new one", "calm"]
    assert extract_host_names(client.get("/?q=CAL")) == ["calm"]
    assert extract_host_names(client.get("/?q=%25")) == []
    page = client.get(f"/incidents/{second}")
    assert re.search(r"Similar earlier incidents critical backup on web confirmed .* similar Undo", extract_text(page))
    assert re.findall(r'incidents/(\w+)" data-(?:key="[jk]"|navigable)', page.text) == [other, first, first]
    assert "None found" in extract_text(client.get(f"/incidents/{other}"))
    assert "Labelled by operator: real, backup ran late" in extract_text(client.get(f"/incidents/{first}"))
    for show, expected in [("open", [firing]), ("real", [first]), ("unjudged", [firing, other, second])]:
        assert re.findall(r'incidents/(\w+)" data-navigable', client.get(f"/incidents?show={show}").text) == expected
    learning_text = extract_text(client.get("/learning"))
    assert "1 real 0 false alarm or new normal 3 unlabelled" in learning_text
    assert "Auto-classified backup 1 1 1" in learning_text
    host_page = client.get("/hosts/web?seconds=604800").text
    assert (host_page.count("<figure>"), host_page.count('class="span'), host_page.count('class="verdict-range')) == (
        6,
        6 * 4,
        6,
    )
    assert client.get("/hosts/web?q=M3").text.count("<figure>") == 2
    assert "No records are stored" in extract_text(client.get("/hosts/web?start=5&end=9"))
    assert "m4" in extract_text(client.get("/review"))
    for path in ("/hosts/none", "/incidents/none", "/static/none"):
        assert client.get(path).status_code == 404
    for path in ("/?page=0", "/?q=%00", "/incidents?show=x", "/hosts/web?start=9&end=5", f"/hosts/web?end={10**20}"):
        assert client.get(path).status_code == 400


def test_fleet_page_paginates_and_any_host_name_has_page(serve):
    server, client = serve()
    names = [SPECIAL_NAME, ".", "..", "/", "two\nlines", *(f"web-{page_number:02}" for page_number in range(60))]
    backfill_records(
        server, *(pl.DataFrame({"time": to_datetime(hours), "host": names, "load": 1.0}) for hours in (0, 1))
    )
    pages = [extract_host_names(client.get(f"/?page={page_number}")) for page_number in (1, 2, 99)]
    assert (len(pages[0]), len({*pages[0], *pages[1]}), pages[2]) == (50, 65, pages[1])
    for name in names[:5]:
        assert f"{name.replace(chr(10), chr(92) + 'n')} Newest record" in extract_text(client.get(build_host_url(name)))


@pytest.mark.parametrize("host", ["web", WHOLE_FEED])
def test_no_data_incident_has_no_charts_or_verdict_form(serve, host):
    server, client = serve()
    backfill_records(server, create_host().to_frame(0, 8))
    with server.database.begin_transaction() as connection:
        incident = Incident("quiet", host, to_datetime(8), None, "critical", NO_DATA, (), 0.0)
        connection.execute(insert(schema.incidents).values(incident_to_row(incident, None, False)))
    page = client.get("/incidents/quiet")
    assert "data since" in extract_text(page)
    assert "Silence" in extract_text(page)
    assert "<figure>" not in page.text
    assert 'data-action="labelIncident"' not in page.text
    assert "Open critical No data" in extract_text(client.get("/"))


def test_silence_button_escapes_wildcards_in_host_name(serve):
    server, client = serve()
    backfill_records(server, create_host("web*").to_frame())
    assert r'{"hosts": "web\\*"}' in client.get(f"/incidents/{fetch_incident_ids(client)[0]}").text


def test_host_page_plots_counter_as_rate(serve):
    server, client = serve()
    frame = create_host().to_frame(0, 8)
    backfill_records(server, frame.with_columns(requests=pl.int_range(len(frame)) % 150 * 600.0))
    assert "requests steady at 5/s" in extract_text(client.get("/hosts/web"))


@given(st.lists(st.tuples(st.integers(1, 50), st.floats(-9, 9) | st.just(np.nan)), min_size=11, max_size=80))
def test_downsample_min_max_keeps_extremes_of_each_bucket(rows):
    intervals, values = map(np.array, zip(*rows, strict=True))
    times = np.cumsum(intervals)
    indices, buckets = downsample_min_max(times, values, 5), (times - times[0]) // ((times[-1] - times[0]) // 5 + 1)
    assert len(indices) <= 10
    for bucket in set(buckets):
        original, downsampled = (pl.Series(values[rows][buckets[rows] == bucket]) for rows in (slice(None), indices))
        np.testing.assert_equal((downsampled.min(), downsampled.max()), (original.min(), original.max()))


def test_demo_ignores_settings_of_real_server(tmp_path, monkeypatch):
    monkeypatch.setenv("ODDHOST_DATABASE", f"sqlite:///{tmp_path}/real.db")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with run_process([sys.executable, "-m", "oddhost", "demo", "--serve"], stdout=subprocess.PIPE, text=True) as demo:
        with httpx.Client(follow_redirects=True, trust_env=False, timeout=60) as client:
            fleet_page = extract_text(client.get(demo.stdout.readline().split()[-1]))
        demo.terminate()
        assert demo.wait() == 0
    assert re.findall(r"(\w+) anomaly on web-1", fleet_page) == ["Network", "Disk", "Memory", "CPU"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("body", [b"token=%FF", b"token=\xff"])
def test_login_form_rejects_invalid_utf8(serve, body):
    _, client = serve()
    response = client.post("/login", content=body)
    assert (response.status_code, response.headers.get("set-cookie")) == (400, None)
    assert "not valid UTF-8" in response.text


def test_fleet_page_lists_critical_incidents_before_newer_warnings(serve, database_url):
    server, client = serve(database=database_url)
    backfill_records(server, create_host().to_frame(0, 1))
    with server.database.begin_transaction() as connection:
        for hour, severity in enumerate(["warning", "critical", "warning"]):
            incident = Incident(f"id{hour}", "web", to_datetime(hour), None, severity, NO_DATA, (), 0.0)
            connection.execute(insert(schema.incidents).values(incident_to_row(incident, None, False)))
    assert re.findall(r'incidents/(\w+)" data-navigable', client.get("/").text) == ["id1", "id2", "id0"]


def test_fault_named_no_data_is_counted_as_detector_incident(serve):
    server, client = serve()
    backfill_records(server, create_host().to_frame(0, 20))
    (incident_id,) = fetch_incident_ids(client)
    verdict = {"incident": incident_id, "anomalous": True, "fault": NO_DATA}
    client.post("/api/v1/verdicts", json=verdict).raise_for_status()
    assert "1 real 0 false alarm or new normal 0 unlabelled" in extract_text(client.get("/learning"))
