"""Decode the request bodies of Prometheus remote write."""

import fnmatch
import re
from collections.abc import Iterable
from functools import partial

import cramjam

from oddhost.core.errors import OddhostError
from oddhost.sources.prometheus.preset import NODE_EXPORTER_RULES
from oddhost.sources.prometheus.promql import LIVENESS_TERMS
from oddhost.sources.prometheus.sender_labels import (
    STANDARD_SENDER_LABELS,
    SenderMatcher,
    flatten_labels,
    get_node_sender,
)
from oddhost.sources.prometheus.senders import BOOT_TIME_SERIES
from oddhost.sources.prometheus.wire import parse_labels, parse_samples
from oddhost.sources.series import (
    MappedSeries,
    RequestTooLargeError,
    RuleIndex,
    SampleBatch,
    SeriesRole,
    make_direct_mapping,
)

_ROLES = {term.series: SeriesRole.LIVENESS for term in LIVENESS_TERMS} | {BOOT_TIME_SERIES: SeriesRole.BOOT_TIME}
_COUNTER_SUFFIXES = ("_total", "_count", "_sum", "_bucket")
_MAX_TIME_MS = 2**52  # so that microseconds fit into int64


class RemoteWriteDecoder:
    """Decodes remote write 1.0 requests.

    Parameters
    ----------
    host_label : str
        The label whose value is the host name.
    keep : iterable of str
        Shell patterns for the names of series that become metrics of their own, besides those of node_exporter.
    max_bytes : int
        The limit on the decompressed size of a request.
    """

    def __init__(self, host_label: str, keep: Iterable[str], max_bytes: int) -> None:
        self._host_label = host_label
        self._max_bytes = max_bytes
        self._keep_pattern = re.compile("|".join(map(fnmatch.translate, keep)) or "(?!)")
        self._rule_index = RuleIndex(NODE_EXPORTER_RULES)
        # Compile the kernels now, so that no request waits for the compiler.
        parse_samples(b"")
        parse_labels(b"", 0, 0)

    def decode(self, body: bytes) -> SampleBatch:
        """Decode a Snappy-compressed WriteRequest."""
        message = self._decompress(body)
        samples = parse_samples(message)

        def resolve_series(row: int) -> MappedSeries | str:
            try:
                labels = parse_labels(message, samples.series_starts[row], samples.series_ends[row])
            except UnicodeDecodeError:
                return "bad_name"
            return "labels_too_large" if labels is None else self._map_series(labels)

        times_us = samples.times_ms.clip(0, _MAX_TIME_MS) * 1000
        return SampleBatch(samples.keys, times_us, samples.values, resolve_series, retained_bytes=len(message))

    def _decompress(self, body: bytes) -> bytes:
        try:
            if cramjam.snappy.decompress_raw_len(body) > self._max_bytes:
                raise RequestTooLargeError(f"the decompressed body exceeds the limit of {self._max_bytes:,} bytes")
            return bytes(cramjam.snappy.decompress_raw(body))
        except cramjam.DecompressionError:
            raise OddhostError("the body is not in Snappy's block format") from None

    def _map_series(self, labels: dict[str, str]) -> MappedSeries:
        """Map a series without validating it. One that no metric uses has no mappings."""
        name = labels.pop("__name__", "")
        mappings = self._rule_index.get_mappings(name, labels)
        host = labels.pop(self._host_label, "")
        role = _ROLES.get(name, SeriesRole.NODE if mappings else SeriesRole.OTHER)
        sender = flatten_labels(get_node_sender(labels, self._host_label)) if role else ()
        series = MappedSeries(host, sender, mappings, role)
        if self._keep_pattern.match(name):
            remap = partial(_map_kept_series, series, name, labels)
            return remap(SenderMatcher(()))._replace(remap=remap)
        return series


def _map_kept_series(series: MappedSeries, name: str, labels: dict[str, str], matcher: SenderMatcher) -> MappedSeries:
    """Add a metric of its own to a series. The labels that identify its sender are left out of the name."""
    sender_labels = STANDARD_SENDER_LABELS | matcher.match_series(labels).selecting_labels
    metric_labels = {label: value for label, value in labels.items() if label not in sender_labels}
    mapping = make_direct_mapping(name, metric_labels, is_rate=name.endswith(_COUNTER_SUFFIXES))
    if not series.role:
        sender = matcher.find_target(labels) or tuple(sorted(labels.items() - metric_labels.items()))
        series = series._replace(sender=flatten_labels(sender))
    return series._replace(mappings=(*series.mappings, mapping))
