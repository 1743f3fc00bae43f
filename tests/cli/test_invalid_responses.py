"""Commands against a server whose JSON responses are neither oddhost's nor Prometheus's."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

TIMES = {"start": "2026-01-01T00:00:00Z", "end": "2026-01-01T01:00:00Z"}
VERDICT = {"id": "v", "host": "a", "anomalous": True, "fault": None, "author": None, **TIMES}
COLLECTIONS = ("verdicts", "suggestions", "incidents", "hosts")


def make_page(items, next_cursor=None):
    return dict.fromkeys(COLLECTIONS, items) | {"next": next_cursor}


@pytest.fixture(scope="module")
def stub_server():
    class Handler(BaseHTTPRequestHandler):
        def send_body(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(json.dumps(server.body).encode())

        do_GET = do_POST = do_DELETE = send_body

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def _set_environment(monkeypatch):
    monkeypatch.setenv("ODDHOST_TOKEN", "any")
    monkeypatch.setenv("no_proxy", "*")


@pytest.mark.parametrize(
    ("status", "body"),
    [
        *((200, body) for body in (None, [], {"ok": True}, make_page(7), make_page([7]), make_page([{}]))),
        *(
            (200, make_page([VERDICT | invalid_fields]) | VERDICT | invalid_fields)
            for invalid_fields in ({"host": 7}, {"end": None}, {"end": "soon"})
        ),
        (404, ["no"]),
    ],
)
def test_commands_reject_response_of_wrong_shape(oddhost, stub_server, tmp_path, status, body):
    stub_server.status, stub_server.body = status, body
    (tmp_path / "c.json").write_text(json.dumps({"hosts": [{"name": "a", "cpus": 1, "memory_gb": 1}]}))
    verdicts = (f"verdict {arguments}" for arguments in ("--list", "--suggest", "--withdraw v", "i --real"))
    for command in (
        *verdicts,
        "plan --inventory c.json --evacuate a",
        "place --inventory c.json --cpus 1 --memory-gb 1",
    ):
        error = oddhost(*command.split(), "--server", stub_server.url).error
        assert error == f"error: --server: the response (HTTP {status}) is not from an oddhost server"


def test_client_ignores_unknown_fields_and_rejects_repeated_cursor(oddhost, stub_server):
    stub_server.status, stub_server.body = 200, make_page([VERDICT | {"new": 1}])
    assert oddhost("verdict", "--list", "--json", "--server", stub_server.url).json == [VERDICT]
    stub_server.body = make_page([VERDICT], "again")
    assert "is not from an oddhost server" in oddhost("verdict", "--list", "--server", stub_server.url).error


@pytest.mark.parametrize("data", [None, [], {}, {"result": []}, {"result": [{"value": [0, "1e9"]}]}])
def test_scan_rejects_success_response_not_from_prometheus(oddhost, stub_server, data):
    stub_server.status, stub_server.body = 200, {"status": "success", "data": data}
    assert "the answer is not from Prometheus" in oddhost("scan", stub_server.url).error


def test_verdict_withdraw_rejects_id_with_invalid_bytes(oddhost, stub_server):
    assert "is not valid UTF-8" in oddhost("verdict", "--withdraw", "a\udcff", "--server", stub_server.url).error
