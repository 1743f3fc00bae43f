import gzip
import json
import time

import cramjam
import pytest
from google.protobuf import json_format
from google.rpc import code_pb2
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.metrics import Observation
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.sdk.metrics import Counter, MeterProvider
from opentelemetry.sdk.metrics.export import AggregationTemporality, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource

from oddhost.core.errors import UnavailableError
from oddhost.server.bootstrap import run_server_components
from oddhost.server.config import ServerConfig
from oddhost.server.store import records
from oddhost.sources.prometheus.preset import NODE_EXPORTER_RULES
from tests.server.credentials import issue_token
from tests.servers import find_free_port, run_process, wait_until
from tests.sources.otlp.export_requests import build_memory_metric, build_resource, encode_request
from tests.sources.prometheus.write_requests import HEADERS, encode_request_body

JSON_HEADERS = {"Content-Type": "application/json"}


def wait_for_records(server, host, record_count):
    def read_rows():
        with server.database.open_connection() as connection:
            frame = records.read_frame(connection, host, 0, 2**62)
        return len(frame) >= record_count and frame.to_dicts()

    return wait_until(read_rows)


def test_remote_write_records_match_prometheus_queries(serve, program, tmp_path):
    server, client = serve()
    node_address, prometheus_address = (f"127.0.0.1:{find_free_port()}" for _ in range(2))
    queue = {"batch_send_deadline": "100ms", "min_shards": 3, "max_samples_per_send": 50}
    target = {
        "url": f"{server.config.url}/api/v1/write",
        "authorization": {"credentials": issue_token(server, "pusher", "sender")},
    }
    settings = {
        "global": {"scrape_interval": "1s"},
        "scrape_configs": [{"job_name": "node", "static_configs": [{"targets": [node_address]}]}],
        "remote_write": [target | {"queue_config": queue}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
    collectors = [f"--collector.{name}" for name in ("disable-defaults", "cpu", "meminfo", "loadavg", "stat", "netdev")]
    flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/tsdb"]
    with (
        run_process([program("prometheus-node-exporter"), f"--web.listen-address={node_address}", *collectors]),
        run_process([program("prometheus"), f"--web.listen-address={prometheus_address}", *flags]),
    ):
        row = wait_for_records(server, node_address, 4)[-1]
        queries = {
            "cpu.%user": '100 * sum(irate(node_cpu_seconds_total{mode=~"user|nice"}[1m]))'
            " / sum(irate(node_cpu_seconds_total[1m]))",
            "memory.%memused": "100 * (1 - node_memory_MemAvailable_bytes / node_memory_MemTotal_bytes)",
            "tasks.cswch/s": "irate(node_context_switches_total[1m])",
            "load.ldavg-1": "node_load1",
        }
        for name, query in queries.items():
            response = client.get(
                f"http://{prometheus_address}/api/v1/query", params={"query": query, "time": row["time"].isoformat()}
            )
            assert row[name] == pytest.approx(float(response.json()["data"]["result"][0]["value"][1]))
    assert {name for name in row if "[" not in name} <= {"time", "host", *(rule.name for rule in NODE_EXPORTER_RULES)}
    assert "net[lo].rxkB/s" not in row
    assert not server.service.dropped


def test_otlp_accepts_deltas_and_totals_from_sdk(serve):
    server, _ = serve(grace_seconds=0)
    exporter = OTLPMetricExporter(
        f"{server.config.url}/v1/metrics",
        headers={"Authorization": f"Bearer {issue_token(server, 'pusher', 'sender')}"},
        compression=Compression.Gzip,
        preferred_temporality={Counter: AggregationTemporality.DELTA},
    )
    reader = PeriodicExportingMetricReader(exporter, export_interval_millis=float("inf"))
    provider = MeterProvider([reader], Resource({"host.name": "web", "service.name": "shop"}))
    meter, ticks = provider.get_meter("test"), iter(range(1, 100))

    def observe_cpu_time(_):
        tick = next(ticks)
        return [Observation(weight * tick, {"state": state}) for state, weight in (("user", 1), ("idle", 3))]

    meter.create_observable_counter("system.cpu.time", [observe_cpu_time])
    orders, queue = meter.create_counter("orders"), meter.create_gauge("queue")
    for record_count in (1, 2):
        orders.add(5)
        queue.set(7, {"name": "mail"})
        provider.force_flush()
        stored_rows = wait_for_records(server, "web", record_count)
    provider.shutdown()
    assert stored_rows[1]["cpu.%user"] == pytest.approx(25)
    assert stored_rows[1]["queue[name=mail]"] == 7
    assert stored_rows[1]["orders/s"] == pytest.approx(
        5 / (stored_rows[1]["time"] - stored_rows[0]["time"]).total_seconds(), rel=0.05
    )


def test_otlp_json_request_gets_rejections_in_json(serve):
    server, client = serve(grace_seconds=0)
    now = time.time_ns()
    points = [
        {"timeUnixNano": str(now - age_seconds * 10**9), "asInt": str(100 - 2 * age_seconds)}
        for age_seconds in (20, 10)
    ]
    metrics = [
        {"name": "sent", "sum": {"aggregationTemporality": 2, "isMonotonic": True, "dataPoints": points}},
        {"name": "open", "gauge": {"dataPoints": [{"timeUnixNano": str(now - 10**10 + 10**6), "asDouble": 1.5}]}},
        {"name": "took", "histogram": {"dataPoints": [{"timeUnixNano": str(now), "count": "1"}]}},
    ]
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "shop"}}]}
    scopes = {"scopeMetrics": [{"metrics": metrics}], "yetToBeInvented": 1}
    response = client.post("/v1/metrics", json={"resourceMetrics": [scopes | {"resource": resource}, scopes]})
    assert response.json()["partialSuccess"]["rejectedDataPoints"] == "5"
    row = wait_for_records(server, "shop", 2)[1]
    assert (row["sent/s"], row["open"]) == (2, 1.5)
    assert server.service.dropped == {"histogram": 1, "no_host": 4, "no_rate": 1}


def test_push_routes_reject_invalid_requests(serve):
    _, client = serve(max_body_mb=0.1)
    write_path, otlp_path, gzip_headers = "/api/v1/write", "/v1/metrics", {"Content-Encoding": "gzip"}
    version_2_headers = {"Content-Type": "application/x-protobuf;proto=io.prometheus.write.v2.Request"}
    cases = [
        (write_path, encode_request_body([]), HEADERS, 204),
        (write_path, encode_request_body([]), HEADERS | {"Authorization": "Bearer wrong"}, 401),
        (write_path, encode_request_body([]), HEADERS | version_2_headers, 415),
        (write_path, encode_request_body([]), HEADERS | {"Content-Encoding": "zstd"}, 415),
        (write_path, b"", HEADERS, 400),
        (write_path, b"\x05not snappy", HEADERS, 400),
        (write_path, b"\xff" * 12, HEADERS, 400),
        (write_path, bytes(cramjam.snappy.compress_raw(b"\x0a\x7f")), HEADERS, 400),
        (write_path, b"\xff\xff\xff\xff\x07", HEADERS, 413),
        (otlp_path, b"", {}, 200),
        (otlp_path, b"", {"Authorization": "Bearer wrong"}, 401),
        (otlp_path, b"\x0a\x7f", {}, 400),
        (otlp_path, b"", {"Content-Type": "text/plain"}, 415),
        (otlp_path, gzip.compress(bytes(200_000)), gzip_headers, 413),
        (otlp_path, gzip.compress(bytes(2_000))[:-9], gzip_headers, 400),
        *(
            (otlp_path, text, JSON_HEADERS, 400)
            for text in (b"{", b"\xff", b"[" * 50_000, b"3", b'{"resourceMetrics": 3}')
        ),
    ]
    for path, body, headers, status in cases:
        assert client.post(path, content=body, headers=headers).status_code == status, (path, body[:20], headers)


def test_restart_keeps_acknowledged_partial_scrape(tmp_path):
    config, now = ServerConfig(data=tmp_path), int(time.time())
    series_labels = [
        {"__name__": f"node_memory_{name}_bytes", "instance": "web"} for name in ("MemAvailable", "MemTotal")
    ]
    with run_server_components(config) as server:
        server.service.accept_request("remote_write", encode_request_body([(series_labels[0], now, 1)]))
    with run_server_components(config) as server:
        server.service.accept_request("remote_write", encode_request_body([(series_labels[1], now, 4)]))
        assert wait_for_records(server, "web", 1)[0]["memory.%memused"] == 75


@pytest.mark.parametrize(("device", "direction"), [("device", "direction"), ("system.device", "network.io.direction")])
def test_otlp_drops_pseudo_devices_and_overlong_names(serve, device, direction):
    server, client = serve(grace_seconds=0)
    now = time.time_ns()

    def build_point(interface):
        pairs = [
            {"key": key, "value": {"stringValue": text}} for key, text in ((device, interface), (direction, "receive"))
        ]
        return {"attributes": pairs, "startTimeUnixNano": now - 10**10, "timeUnixNano": now, "asInt": 20_480}

    deltas = {"aggregationTemporality": 1, "isMonotonic": True, "dataPoints": [build_point("eth0"), build_point("lo")]}
    metrics = [{"name": name, "sum": deltas} for name in ("system.network.io", "x" * 100_000)]
    resource = {"attributes": [{"key": "host.name", "value": {"stringValue": "web"}}]}
    body = {"resourceMetrics": [{"resource": resource, "scopeMetrics": [{"metrics": metrics}]}]}
    assert client.post("/v1/metrics", json=body).json() == {}
    assert list(wait_for_records(server, "web", 1)[0].items())[2:] == [("net[eth0].rxkB/s", 2)]
    assert server.service.dropped == {"bad_name": 2}


@pytest.mark.parametrize("content_type", ["application/x-protobuf", "application/json; charset=utf-8"])
def test_every_otlp_error_is_a_status(serve, monkeypatch, content_type):
    server, client = serve(max_body_mb=0.1)
    is_json = "json" in content_type

    def check_error(http_status, code, text, *, method="POST", body=b"{}" if is_json else b"", headers=None):
        all_headers = {"Content-Type": content_type, "Connection": "close"} | (headers or {})
        response = client.request(method, "/v1/metrics", content=body, headers=all_headers)
        assert (response.status_code, response.headers["Content-Type"]) == (http_status, content_type.split(";")[0])
        status = json_format.Parse(response.content, Status()) if is_json else Status.FromString(response.content)
        assert status.code == code
        assert text in status.message
        return response

    def make_failing_function(error):
        def raise_error(*_):
            raise error

        return raise_error

    response = check_error(401, code_pb2.UNAUTHENTICATED, "token", headers={"Authorization": "Bearer wrong"})
    assert {"www-authenticate", "x-content-type-options"} <= set(response.headers)
    check_error(400, code_pb2.INVALID_ARGUMENT, "the body is not", body=b"\x0a\x7f")
    check_error(405, code_pb2.UNIMPLEMENTED, "Not Allowed", method="PUT")
    check_error(413, code_pb2.RESOURCE_EXHAUSTED, "0.1 MB", body=bytes(100_001))
    check_error(413, code_pb2.RESOURCE_EXHAUSTED, "0.1 MB", body=iter([bytes(100_001)]))
    check_error(415, code_pb2.INVALID_ARGUMENT, "z" * 200, headers={"Content-Encoding": "z" * 200})
    monkeypatch.setattr(server.service, "accept_request", make_failing_function(RuntimeError("secret")))
    check_error(500, code_pb2.INTERNAL, "internal server error")
    fail_as_unavailable = make_failing_function(UnavailableError("the disk is full"))
    monkeypatch.setattr(server.service, "accept_request", fail_as_unavailable)
    assert check_error(503, code_pb2.UNAVAILABLE, "the disk is full").headers["Retry-After"]
    monkeypatch.setattr("oddhost.server.middleware.authenticate_request", fail_as_unavailable)
    assert check_error(503, code_pb2.UNAVAILABLE, "the disk is full").headers["Retry-After"]


def test_otlp_refuses_compressed_empty_resources(serve):
    _, client = serve()
    body = gzip.compress(b"\x0a\x00" * 4_000_000)
    response = client.post("/v1/metrics", content=body, headers={"Content-Encoding": "gzip"})
    assert response.status_code == 413
    assert "50,000 resources" in Status.FromString(response.content).message


def test_otlp_response_names_the_missing_collector_settings(serve):
    server, client = serve(grace_seconds=0)
    metrics = [build_memory_metric(time.time(), used=2_048, free=1_024, cached=1_024)]

    def export(**options):
        response = client.post(
            "/v1/metrics", content=encode_request(build_resource(metrics, scraper="memory", **options))
        )
        return ExportMetricsServiceResponse.FromString(response.content).partial_success

    result = export(attributes={})
    assert result.rejected_data_points == 3
    assert "resourcedetection" in result.error_message
    result = export()
    assert result.rejected_data_points == 0
    assert "enable system.memory.utilization" in result.error_message
    assert wait_for_records(server, "web", 1)[0]["memory.kbmemused"] == 2
    assert server.service.dropped == {"no_host": 3}
