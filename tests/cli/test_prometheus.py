import base64
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from tests.servers import find_free_port
from tests.sources.prometheus import conftest as prometheus_fixtures
from tests.sources.prometheus.servers import HOUR, PASSWORD, USER, PrometheusServer, make_node_series

fleet, url = prometheus_fixtures.fleet, prometheus_fixtures.url

NODE_SELECTOR = ("--selector", 'job="node"')


def test_scan_detects_fault_and_state_resumes_from_last_record(oddhost, url, fleet):
    (incident,) = oddhost("scan", url, *NODE_SELECTOR, "--json").json
    assert (incident["host"], incident["fault"]) == ("web-1", "cpu")
    assert 0 < datetime.fromisoformat(incident["start"]).timestamp() - fleet.fault[0] <= 180
    assert oddhost("scan", url, *NODE_SELECTOR, "--until", "8h", "--state", "state", "--json").json == []
    for range_options in ([], ["--since", "7d"]):
        resumed = oddhost("scan", url, *NODE_SELECTOR, *range_options, "--state", "state", "--json")
        assert (resumed.json, resumed.err) == ([incident], "")


def test_evaluate_reads_prometheus(oddhost, url, fleet, tmp_path):
    (tmp_path / "labels.csv").write_text("host,start,end\nweb-1,{},{}\n".format(*fleet.fault))
    figures = oddhost("evaluate", url, *NODE_SELECTOR, "--since", "1d", "--labels", "labels.csv", "--json").json
    assert figures["unmatched_labels"] == []
    assert datetime.fromisoformat(figures["end"]).timestamp() == fleet.end


def test_scan_suggests_step_for_short_history(oddhost, url):
    assert "--step" in oddhost("scan", url, "--since", "20m").err


def test_scan_rejects_invalid_prometheus_options(oddhost, url):
    assert "NAME=PROMQL" in oddhost("scan", url, "--query", 'up{job="a"}').error
    assert "HTTP 404" in oddhost("scan", f"{url}/graph").error
    assert "not for files" in oddhost("scan", "a.csv", "--since", "1d").error
    assert "Connection refused" in oddhost("scan", f"http://127.0.0.1:{find_free_port()}").error


@pytest.fixture(scope="module")
def secure_prometheus(program, tmp_path_factory, fleet):
    with PrometheusServer(program, tmp_path_factory.mktemp("secure_prometheus"), secure=True) as prometheus:
        yield prometheus.load(make_node_series("a", np.arange(fleet.end - HOUR, fleet.end, 60))).start()


def test_scan_accepts_each_form_of_password(oddhost, secure_prometheus, tmp_path, monkeypatch):
    def get_scan_status(url, *options):
        return oddhost("scan", url, "--since", "10m", "--ca-file", secure_prometheus.ca_file, *options).status

    (tmp_path / "password").write_text(f"{PASSWORD}\r\n", encoding="utf-8-sig")
    assert get_scan_status(secure_prometheus.url) == 1
    assert get_scan_status(secure_prometheus.url, "--username", USER, "--password-file", "password") == 0
    assert get_scan_status(f"https://{USER}:{PASSWORD}@{secure_prometheus.address}/") == 0
    basic = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
    assert get_scan_status(secure_prometheus.url, "--header", f"Authorization: Basic {basic}") == 0
    monkeypatch.setenv("ODDHOST_PROMETHEUS__PASSWORD", PASSWORD)
    assert get_scan_status(secure_prometheus.url, "--username", USER) == 0


def test_scan_errors_name_cause_without_secrets(oddhost, secure_prometheus):
    ca_options, address = ("--ca-file", secure_prometheus.ca_file), secure_prometheus.address
    for arguments, cause in [
        ((f"https://{USER}:s3cret@{address}", *ca_options), "HTTP 401"),
        ((f"https://{USER}:s3cret@{address}",), "not trusted"),
        ((f"http://{USER}:s3cret@{address}",), "https://"),
        ((f"https://{USER}:s3cret/s3cret@{address}",), "should look like"),
        ((f"https://{address}?token=s3cret",), "should look like"),
        ((secure_prometheus.url, "--header", "X-Key: s3cret\ns3cret"), "HTTP does not allow"),
        ((secure_prometheus.url, "--header", "s3cret"), "Name: value"),
    ]:
        error = oddhost("scan", *arguments).error
        assert cause in error
        assert "s3cret" not in error


def test_scan_sends_bearer_token_and_hides_proxy_error_page(oddhost, tmp_path):
    received_headers = []

    class ProxyHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            received_headers.append((self.headers["Authorization"], self.headers["X-Scope-OrgID"]))
            self.send_error(502, explain=str(self.headers))

        def log_message(self, *_):
            pass

    (tmp_path / "token").write_text("s3cret\n")
    with HTTPServer(("127.0.0.1", 0), ProxyHandler) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{proxy.server_port}"
        error = oddhost("scan", url, "--bearer-token-file", "token", "--header", "X-Scope-OrgID: team").error
    assert received_headers == [("Bearer s3cret", "team")]
    assert error == f"error: {url}: HTTP 502 Bad Gateway"
