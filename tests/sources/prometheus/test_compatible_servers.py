"""The responses and syntax of Thanos, VictoriaMetrics and Prometheus 3, against a mock."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from oddhost import InputError
from oddhost.sources.prometheus.puller import PrometheusPuller, PullOptions

EMPTY_RESPONSE = {"status": "success", "data": {"result": []}}


@pytest.fixture
def mock_server(monkeypatch):
    """A server that answers with the status and body that `respond(parameters)` returns, and keeps its `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            server.requests.append(parameters := {"path": url.path, **dict(parse_qsl(url.query))})
            status, body = server.respond(parameters)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def fetch_pages(server, **options):
    with closing(PrometheusPuller(server.url, PullOptions(**options), pytest.fail)) as puller:
        return list(puller.fetch_pages(60, 1200))


@pytest.mark.parametrize(
    "fields", [{"warnings": ["fetch series for store: rpc error: code = Unavailable"]}, {"isPartial": True}]
)
def test_partial_response_is_refused(mock_server, fields):
    mock_server.respond = lambda _: (200, EMPTY_RESPONSE | fields)
    with pytest.raises(InputError, match="the response is partial"):
        fetch_pages(mock_server)
    assert mock_server.requests[0].items() >= {"partial_response": "false", "deny_partial_response": "1"}.items()


@pytest.mark.parametrize(
    "cause",
    [
        "cannot select more than -search.maxSamplesPerQuery=1000000000 samples",
        "timeout exceeded during the query: 30.000 seconds",
        "too many points for the given start",
        "not enough memory for processing",
    ],
)
def test_limit_error_of_victoriametrics_shrinks_page(mock_server, cause):
    error = {"status": "error", "errorType": "422", "error": f"error when executing query={'x' * 500}: {cause}"}
    mock_server.respond = lambda query: (
        (422, error) if int(query["end"]) - int(query["start"]) > 300 else (200, EMPTY_RESPONSE)
    )
    assert fetch_pages(mock_server)[-1].last_step == 1200


def test_utf8_label_names_are_quoted(mock_server):
    def respond(parameters):
        if "query" not in parameters:
            return 200, {"status": "success", "data": ["web"]}
        times = range(int(parameters["start"]), int(parameters["end"]) + 1, 60)
        result = [
            {
                "metric": {"host.name": "web", "k8s.cluster": cluster},
                "values": [[time, str(boot_time if "boot" in parameters["query"] else time)] for time in times],
            }
            for cluster, boot_time in (("a", -100), ("b", -200))
        ]
        return 200, {"status": "success", "data": {"result": result}}

    mock_server.respond = respond
    pages = fetch_pages(mock_server, host_label="host.name", selector='{"région"="nord"}')
    assert set(pages[0].values["host"]) == {"web", "web{k8s.cluster=b}"}
    queries = [request["query"] for request in mock_server.requests]
    assert '1.0 * max by ("host.name", "k8s.cluster") (node_load1{"région"="nord"})' in queries
    with closing(PrometheusPuller(mock_server.url, PullOptions(host_label="my_host.name"), pytest.fail)) as puller:
        assert puller.fetch_instances() == {"web"}
    assert mock_server.requests[-1]["path"] == "/api/v1/label/U__my__host_2e_name/values"
