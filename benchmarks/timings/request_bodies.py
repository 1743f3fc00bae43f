"""Request bodies for the service, built before the timing starts."""

import time

import numpy as np
import polars as pl
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from benchmarks.load_sender import INTERVAL_MS, SERIES_PER_HOST, RemoteWriteSender

SCRAPE_COUNT = 14
GAUGES_PER_HOST = 31
_RECORDS_PER_REQUEST = 4_000


def build_json_bodies(records: pl.DataFrame) -> list[bytes]:
    return [part.write_json().encode() for part in records.iter_slices(_RECORDS_PER_REQUEST)]


def _generate_scrape_times_ms() -> np.ndarray:
    return int(time.time() - 3_600) * 1000 + np.arange(SCRAPE_COUNT) * INTERVAL_MS


def build_remote_write_bodies(host_count: int) -> list[bytes]:
    """Build a request for each scrape, with all series of every node_exporter."""
    sender = RemoteWriteSender(0, "", host_count, 0)
    template = sender.create_template(slice(None), range(SERIES_PER_HOST), 1)
    values_by_scrape = sender.generate_values(slice(None), np.arange(SCRAPE_COUNT))
    return [
        template.render_body(np.full(values.size, time_ms), values)
        for time_ms, values in zip(_generate_scrape_times_ms(), values_by_scrape, strict=True)
    ]


def build_otlp_bodies(host_count: int) -> list[bytes]:
    """Build a request for each export, with the gauges of every host."""
    rng, bodies = np.random.default_rng(3), []
    for time_ms in _generate_scrape_times_ms().tolist():
        request = ExportMetricsServiceRequest()
        for host in range(host_count):
            resource_metrics = request.resource_metrics.add()
            resource_metrics.resource.attributes.add(key="host.name").value.string_value = f"app-{host}"
            metrics = resource_metrics.scope_metrics.add().metrics
            for index, value in enumerate(rng.normal(40, 3, GAUGES_PER_HOST)):
                points = metrics.add(name=f"queue{index}.depth").gauge.data_points
                points.add(time_unix_nano=time_ms * 10**6, as_double=value)
        bodies.append(request.SerializeToString())
    return bodies
