"""Build OTLP requests in the shape that the Collector's hostmetrics receiver gives them."""

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
from opentelemetry.proto.metrics.v1.metrics_pb2 import (
    AGGREGATION_TEMPORALITY_CUMULATIVE,
    Gauge,
    Metric,
    NumberDataPoint,
    ResourceMetrics,
    ScopeMetrics,
    Sum,
)

BOOT_SECONDS = 1_600_000_000
HOST_RESOURCE = {"host.name": "web", "os.type": "linux"}
_SCRAPERS = "github.com/open-telemetry/opentelemetry-collector-contrib/receiver/hostmetricsreceiver/internal/scraper"


def build_attributes(attributes):
    return [
        KeyValue(key=key, value=AnyValue(int_value=value) if isinstance(value, int) else AnyValue(string_value=value))
        for key, value in attributes.items()
    ]


def build_metric(name, seconds, points, *, is_counter=False, start_seconds=BOOT_SECONDS):
    """Build a gauge or a cumulative counter from pairs of attributes and value."""
    times = {"start_time_unix_nano": round(start_seconds * 1e6) * 1000, "time_unix_nano": round(seconds * 1e6) * 1000}
    data_points = [
        NumberDataPoint(attributes=build_attributes(attributes), as_double=value, **times)
        for attributes, value in points
    ]
    if is_counter:
        temporality = AGGREGATION_TEMPORALITY_CUMULATIVE
        return Metric(
            name=name, sum=Sum(data_points=data_points, is_monotonic=True, aggregation_temporality=temporality)
        )
    return Metric(name=name, gauge=Gauge(data_points=data_points))


def build_resource(metrics, *, scraper=None, version="0.137.0", attributes=HOST_RESOURCE):
    """Build the resource of a scraper, or without `scraper` that of an application."""
    scope = InstrumentationScope(name=f"{_SCRAPERS}/{scraper}scraper" if scraper else "app", version=version)
    resource = ResourceMetrics(scope_metrics=[ScopeMetrics(scope=scope, metrics=metrics)])
    resource.resource.attributes.extend(build_attributes(attributes))
    return resource


def build_memory_metric(seconds, **bytes_by_state):
    points = [({"state": state}, byte_count) for state, byte_count in bytes_by_state.items()]
    return build_metric("system.memory.usage", seconds, points)


def encode_request(*resources):
    return ExportMetricsServiceRequest(resource_metrics=resources).SerializeToString()
