"""Decode an OTLP request into samples.

A sender is what is collected together: one scope of one resource, or one scraper's part of it.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.metrics.v1.metrics_pb2 import (
    AGGREGATION_TEMPORALITY_DELTA,
    DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK,
    Metric,
    NumberDataPoint,
    ResourceMetrics,
)

from oddhost.sources.otlp import preset
from oddhost.sources.otlp.body import parse_request
from oddhost.sources.series import MAX_NAME_LENGTH, MappedSeries, SampleBatch, validate_series

COLLECTION_WINDOW_US = 1_000_000
"""Points this close in time belong to one collection, whose instruments are read one after another."""
_HOST_ATTRIBUTES = ("host.name", "service.instance.id", "service.name")
# The attributes that best tell a host's resources apart come first in a sender.
_PREFERRED_ATTRIBUTES = ("service.name", "k8s.pod.name", "container.name", "service.instance.id", "process.pid")
_ATTRIBUTE_RANKS = {name: rank for rank, name in enumerate(_PREFERRED_ATTRIBUTES)}
_MAX_SENDER_ATTRIBUTES = 16
_MAX_SENDER_LABEL_LENGTH = 100
# Text that many data points share is truncated to this length: still too long to be accepted, but cheap to repeat.
_MAX_SHARED_TEXT_LENGTH = 2 * MAX_NAME_LENGTH


class OtlpRequest(NamedTuple):
    """A decoded request."""

    samples: SampleBatch
    rejected: Counter[tuple[str | None, str]]
    """The number of data points that are not in `samples`, by host and reason."""
    lacks_memory_total: bool
    """Whether a host's memory usage cannot be expressed as a percentage."""


@dataclass(frozen=True, slots=True)
class _Sender:
    host: str
    labels: tuple[str, ...]
    """Some `key=value` pairs to show to users, the last of which is unique to the sender."""
    has_memory_overlap: bool


class _SeriesIdentity(NamedTuple):
    name: str
    attributes: tuple[tuple[str, str], ...]
    is_counter: bool
    is_delta: bool


class _DataPoint(NamedTuple):
    time_us: int
    start_us: int
    """When a cumulative counter started, or 0 if that is unknown."""
    identity: _SeriesIdentity
    value: float


def decode_otlp(body: bytes) -> OtlpRequest:
    """Decode an ExportMetricsServiceRequest in its protobuf encoding."""
    rejected = Counter[tuple[str | None, str]]()
    points_by_sender: dict[_Sender, list[_DataPoint]] = defaultdict(list)
    for resource in parse_request(body).resource_metrics:
        for sender, metrics in _parse_resource(resource):
            sender_points = points_by_sender[sender]
            for metric in metrics:
                sender_points += _parse_metric(metric, sender.host, rejected)
    senders: list[_Sender] = []
    points: list[_DataPoint] = []
    keys: list[int] = []
    times_us: list[int] = []
    for sender, sender_points in points_by_sender.items():
        sender_points.sort(key=lambda point: point.time_us)
        sender_hash = hash(sender)
        sender_keys = [hash((sender_hash, point.identity)) for point in sender_points]
        senders += [sender] * len(sender_points)
        points += sender_points
        keys += sender_keys
        times_us += _align_timestamps(sender_points, sender_keys)
    samples = SampleBatch(
        keys=np.array(keys, np.int64),
        times_us=np.array(times_us, np.int64),
        values=np.array([point.value for point in points], np.float64),
        resolve_series=lambda row: _map_series(senders[row], points[row].identity),
        start_times_us=np.array([point.start_us for point in points], np.int64),
    )
    return OtlpRequest(samples, +rejected, any(_lacks_memory_total(*item) for item in points_by_sender.items()))


def _parse_resource(resource: ResourceMetrics) -> Iterator[tuple[_Sender, Iterable[Metric]]]:
    """Yield a resource's senders with their metrics, without the Collector's per-process metrics."""
    if not resource.scope_metrics:
        return
    attributes = dict(_parse_attributes(resource.resource.attributes))
    host = next(filter(None, map(attributes.get, _HOST_ATTRIBUTES)), "")[:_MAX_SHARED_TEXT_LENGTH]
    resource_labels, resource_digest = _format_labels(attributes), _compute_digest(repr(attributes))
    for scope_metrics in resource.scope_metrics:
        scope = scope_metrics.scope
        has_memory_overlap = preset.has_memory_overlap(attributes, scope.name, scope.version)
        metrics_by_scraper: dict[str, list[Metric]] = defaultdict(list)
        for metric in scope_metrics.metrics:
            metrics_by_scraper[preset.get_scraper_name(metric.name)].append(metric)
        if preset.is_process_scraper(attributes, scope.name):
            metrics_by_scraper.pop("process", None)
        if not metrics_by_scraper:
            continue
        scope_digest = _compute_digest(repr((resource_digest, scope.name, _parse_attributes(scope.attributes))))
        labels = (*resource_labels, *_format_labels({"scope": scope.name}))
        for scraper, metrics in metrics_by_scraper.items():
            yield _Sender(host, (*labels, f"sender={scope_digest}{scraper}"), has_memory_overlap), metrics


def _format_labels(attributes: Mapping[str, str]) -> list[str]:
    keys = sorted(attributes, key=lambda key: _ATTRIBUTE_RANKS.get(key, len(_ATTRIBUTE_RANKS)))
    return [f"{key}={attributes[key]}"[:_MAX_SENDER_LABEL_LENGTH] for key in keys[:_MAX_SENDER_ATTRIBUTES]]


def _compute_digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _parse_metric(metric: Metric, host: str, rejected: Counter[tuple[str | None, str]]) -> Iterator[_DataPoint]:
    """Yield the usable data points, and count the others in `rejected`."""
    data_type = metric.WhichOneof("data")
    points = getattr(metric, data_type).data_points if data_type else ()
    if data_type not in ("gauge", "sum") or not host:
        rejected[(host, "histogram") if host else (None, "no_host")] += len(points)
        return
    name, is_counter = metric.name[:_MAX_SHARED_TEXT_LENGTH], metric.sum.is_monotonic
    is_delta = metric.sum.aggregation_temporality == AGGREGATION_TEMPORALITY_DELTA
    for point in points:
        time_us = point.time_unix_nano // 1000
        interval_seconds = _get_interval_seconds(point) if is_delta else 1.0
        if not (time_us and interval_seconds):
            rejected[host, "no_time"] += 1
            continue
        has_start = is_counter and not is_delta and _get_interval_seconds(point)
        start_us = point.start_time_unix_nano // 1000 if has_start else 0
        identity = _SeriesIdentity(name, _parse_attributes(point.attributes), is_counter, is_delta)
        yield _DataPoint(time_us, start_us, identity, _get_value(point) / interval_seconds)


def _parse_attributes(attributes: Iterable[KeyValue]) -> tuple[tuple[str, str], ...]:
    pairs = ((pair.key, getattr(pair.value, pair.value.WhichOneof("value") or "string_value")) for pair in attributes)
    return tuple(sorted((key, " ".join(str(value).split())) for key, value in pairs))


def _get_interval_seconds(point: NumberDataPoint) -> float:
    """Return the interval over which a sum was accumulated, or 0 if it is unknown."""
    start_ns, end_ns = point.start_time_unix_nano, point.time_unix_nano
    return (end_ns - start_ns) / 1e9 if 0 < start_ns < end_ns else 0.0


def _get_value(point: NumberDataPoint) -> float:
    field = point.WhichOneof("value")
    if field is None or point.flags & DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK:
        return math.nan
    return float(getattr(point, field))


def _align_timestamps(points: list[_DataPoint], keys: list[int]) -> Iterator[int]:
    """Yield for each point, in time order, the time of the first point of its collection."""
    start_us, seen_keys = -COLLECTION_WINDOW_US, set[int]()
    for point, key in zip(points, keys, strict=True):
        if point.time_us - start_us >= COLLECTION_WINDOW_US or (key in seen_keys and point.time_us > start_us):
            start_us, seen_keys = point.time_us, set()
        seen_keys.add(key)
        yield start_us


def _lacks_memory_total(sender: _Sender, points: list[_DataPoint]) -> bool:
    names = {point.identity.name for point in points} if sender.has_memory_overlap else set()
    return preset.MEMORY_USAGE_SERIES in names and names.isdisjoint(preset.MEMORY_TOTAL_SERIES)


def _map_series(sender: _Sender, identity: _SeriesIdentity) -> MappedSeries | str:
    mappings = preset.map_series(
        identity.name,
        dict(identity.attributes),
        is_rate=identity.is_counter or identity.is_delta,
        has_memory_overlap=sender.has_memory_overlap,
    )
    if identity.is_delta:  # the value has already been divided by its interval
        mappings = tuple(mapping._replace(is_rate=False) for mapping in mappings)
    return validate_series(MappedSeries(sender.host, sender.labels, mappings))
