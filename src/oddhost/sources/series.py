"""Pushed samples of any protocol, and the mapping of each series to the metrics of its host."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from oddhost.core.arrays import Float64Array, Int64Array
from oddhost.core.errors import OddhostError
from oddhost.sources.prometheus.preset import MetricRule, SeriesTerm
from oddhost.sources.prometheus.sender_labels import SenderMatcher

MAX_SAMPLES = 200_000  # per request
MAX_NAME_LENGTH = 512  # of a host or a metric


class RequestTooLargeError(OddhostError):
    """A request exceeds a documented size limit."""


class SeriesMapping(NamedTuple):
    """The contribution of a series to one metric.

    The value of the series, or its rate if `is_rate`, is added to the metric's term, or to its divisor if `in_divisor`.
    `is_ratio` says whether the metric has a divisor. `scale` and `complement` are as in `MetricRule`.
    """

    metric: str
    is_rate: bool
    in_divisor: bool = False
    is_ratio: bool = False
    scale: float = 1.0
    complement: bool = False


class SeriesRole(IntEnum):
    """What a series shows about its sender. Each role implies those before it."""

    OTHER = 0
    NODE = 1
    """It is in node_exporter's preset."""
    LIVENESS = 2
    """Any node_exporter target has it."""
    BOOT_TIME = 3


class MappedSeries(NamedTuple):
    """A series that contributes to the metrics of a host.

    A host may have several senders (exporters, or Prometheus replicas), each with its own timestamps.
    """

    host: str
    sender: tuple[str, ...]
    mappings: tuple[SeriesMapping, ...]
    role: SeriesRole = SeriesRole.OTHER
    remap: "Callable[[SenderMatcher], MappedSeries] | None" = None
    """If the sender and the metric names depend on the host's node_exporter senders, computes them from those."""


class SampleBatch(NamedTuple):
    """The samples of one request, one row each. Rows with equal `keys` belong to the same series."""

    keys: Int64Array
    times_us: Int64Array
    values: Float64Array
    resolve_series: Callable[[int], MappedSeries | str]
    """Returns a row's series, or the reason to drop it, which is "" if no metric uses it. Slow, so cache it by key."""
    rejected: Mapping[str, int] = {}
    """The number of data points that have no row, by reason."""
    retained_bytes: int | None = None
    """The size of the data that `resolve_series` references, if it is known."""
    start_times_us: Int64Array | None = None
    """When each row's counter started from zero, or 0 if that is unknown. No rate spans two start times."""

    def estimate_size(self) -> int:
        """Estimate the memory of this batch in bytes."""
        retained_bytes = 1_000 * len(self.keys) if self.retained_bytes is None else self.retained_bytes
        return 48 * len(self.keys) + retained_bytes


class RuleIndex:
    """An index of metric rules by the names of the series that they use."""

    def __init__(self, rules: Iterable[MetricRule]) -> None:
        self._terms_by_series: dict[str, list[tuple[MetricRule, SeriesTerm, bool]]] = defaultdict(list)
        self._relevant_labels: dict[str, set[str]] = defaultdict(set)
        for rule in rules:
            for term, in_divisor in ((rule.term, False), (rule.divisor, True)):
                if term:
                    self._terms_by_series[term.series].append((rule, term, in_divisor))
                    self._relevant_labels[term.series] |= {*term.include, *term.exclude, *filter(None, [rule.group_by])}
        self._match_rules_cached = lru_cache(4096)(self._match_rules)  # most hosts have the same relevant labels

    def __contains__(self, name: str) -> bool:
        return name in self._terms_by_series

    def get_mappings(self, name: str, labels: Mapping[str, str]) -> tuple[SeriesMapping, ...]:
        """Return the contributions of the series with this name and these labels to the metrics of the rules."""
        if name not in self._terms_by_series:
            return ()
        label_pairs = tuple((label, labels.get(label, "")) for label in self._relevant_labels[name])
        return self._match_rules_cached(name, label_pairs)

    def _match_rules(self, name: str, label_pairs: tuple[tuple[str, str], ...]) -> tuple[SeriesMapping, ...]:
        labels = dict(label_pairs)
        return tuple(
            SeriesMapping(
                metric=rule.format_name(labels),
                is_rate=term.is_rate,
                in_divisor=in_divisor,
                is_ratio=rule.divisor is not None,
                scale=rule.scale,
                complement=rule.complement,
            )
            for rule, term, in_divisor in self._terms_by_series[name]
            if all(re.fullmatch(pattern, labels[label]) for label, pattern in term.include.items())
            and not any(re.fullmatch(pattern, labels[label]) for label, pattern in term.exclude.items())
        )


def make_direct_mapping(name: str, labels: Mapping[str, str], *, is_rate: bool) -> SeriesMapping:
    """Map a series to a metric of its own, named `name[label=value,...]`, with the suffix `/s` for a rate."""
    label_text = ",".join(f"{label}={value}" for label, value in sorted(labels.items()))
    stem = name.removesuffix("_total") if is_rate else name
    return SeriesMapping(stem + (f"[{label_text}]" if label_text else "") + ("/s" if is_rate else ""), is_rate)


def validate_series(series: MappedSeries) -> MappedSeries | str:
    """Return the series, or the reason to drop it. Nothing is raised, so one invalid name affects no other series."""
    if not series.mappings and series.role != SeriesRole.BOOT_TIME:
        return ""
    if not series.host:
        return "no_host"
    names = (series.host, *(mapping.metric for mapping in series.mappings))
    return series if all(0 < len(name) <= MAX_NAME_LENGTH and "\0" not in name for name in names) else "bad_name"
