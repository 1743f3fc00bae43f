"""Generate PromQL for the metric rules.

A counter's rate is its increase since the previous step, divided by the time between the two scrapes. Unlike `rate()`,
this needs no window that suits the scrape interval, misses no increase between windows, and is correct from the second
sample of a series.
"""

import json
import re
from collections.abc import Iterable

from oddhost.core.errors import OddhostError
from oddhost.sources.errors import quote_value
from oddhost.sources.prometheus.preset import MetricRule, SeriesTerm
from oddhost.sources.prometheus.sender_labels import NODE_SERIES_LABELS
from oddhost.sources.prometheus.senders import BOOT_TIME_SERIES

FIRST_SCRAPE_RESOLUTION_SECONDS = 300

_LEGACY_LABEL_NAME = r"[a-zA-Z_][a-zA-Z0-9_]*"
_STRING = r"""("([^"\\]|\\.)*"|'([^'\\]|\\.)*')"""
_LABEL_MATCHER = rf"\s*({_LEGACY_LABEL_NAME}|{_STRING})\s*(=|!=|=~|!~)\s*{_STRING}\s*"
# Each has one series per host. They come from three collectors, since any one may be disabled.
LIVENESS_TERMS = (
    SeriesTerm("node_load1"),
    SeriesTerm("node_memory_MemTotal_bytes"),
    SeriesTerm("node_cpu_seconds_total", include={"cpu": "0", "mode": "idle"}),
)


class QueryBuilder:
    """Builds queries that are grouped by `host_label` and restricted by the label matchers in `selector`."""

    def __init__(self, host_label: str, selector: str | None, step_seconds: int) -> None:
        self._host_label = host_label
        self._step_seconds = step_seconds
        self._selector = (selector or "").strip().removeprefix("{").removesuffix("}").rstrip(", ")
        if not (host_label and host_label.isprintable()):
            raise OddhostError(f"host_label {quote_value(host_label)} is not a valid label name")
        if self._selector and not re.fullmatch(f"{_LABEL_MATCHER}(,{_LABEL_MATCHER})*", self._selector):
            example = 'job="node","host.name"=~"web.*"'
            raise OddhostError(f"selector {quote_value(selector)} should look like '{example}'")

    def build_node_scrape_query(self, instances: Iterable[str] = ()) -> str:
        """Build the query for the time of each sender's last scrape, for the given instances or else for all."""
        pattern = "|".join(re.sub(r"([\\.+*?()|[\]{}^$])", r"\\\1", instance) for instance in instances)
        matchers = [f"{_quote_label_name(self._host_label)}=~{_quote_string(pattern)}"] if pattern else []
        timestamps = " or ".join(f"timestamp({self._build_selector(term, *matchers)})" for term in LIVENESS_TERMS)
        return f"max without ({', '.join(sorted(NODE_SERIES_LABELS))}) ({timestamps})"

    def build_first_scrape_query(self, instances: Iterable[str]) -> str:
        """Build the query for the time of the first scrape of each sender of `instances`, within 30 days."""
        return f"min_over_time(({self.build_node_scrape_query(instances)})[30d:{FIRST_SCRAPE_RESOLUTION_SECONDS}s])"

    def build_boot_time_query(self) -> str:
        """Build the query for the boot time that each sender reports."""
        return self._build_selector(SeriesTerm(BOOT_TIME_SERIES))

    def build_target_scrape_query(self, sender_labels: Iterable[str] = ()) -> str:
        """Build the query for the time at which any target of each host was last scraped, or 0 if that failed."""
        return f"max by ({self._join_labels(sender_labels)}) (timestamp(up) * up)"

    def build_rule_query(self, rule: MetricRule, sender_labels: Iterable[str] = ()) -> str:
        """Build the query for a rule, with a result for each value of `sender_labels`.

        If `returns_increase(rule)`, the caller divides by the time between scrapes.
        """
        labels = self._join_labels([*sender_labels, *filter(None, [rule.group_by])])
        if rule.divisor is None:  # such a term has one series for each sender
            return f"{rule.scale!r} * {self._build_aggregation('max', rule.term, labels)}"
        value, divisor = (self._build_aggregation("sum", term, labels) for term in (rule.term, rule.divisor))
        ratio = f"{'1 - ' if rule.complement else ''}{value} / ({divisor} > 0)"
        return f"{rule.scale!r} * ({ratio}) or {divisor} == 0"

    def _join_labels(self, labels: Iterable[str]) -> str:
        return ", ".join(map(_quote_label_name, [self._host_label, *labels]))

    def _build_aggregation(self, operator: str, term: SeriesTerm, labels: str) -> str:
        selector = self._build_selector(term)
        if term.is_rate:  # a counter that decreased was reset, and its increase is unknown
            return f"({operator} by ({labels}) ({selector} - {selector} offset {self._step_seconds}s) >= 0)"
        return f"{operator} by ({labels}) ({selector})"

    def _build_selector(self, term: SeriesTerm, *extra_matchers: str) -> str:
        matchers = [
            *extra_matchers,
            *(f"{label}=~{json.dumps(pattern)}" for label, pattern in term.include.items()),
            *(f"{label}!~{json.dumps(pattern)}" for label, pattern in term.exclude.items()),
            *filter(None, [self._selector]),
        ]
        return f"{term.series}{{{','.join(matchers)}}}"


def _quote_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # PromQL has no surrogate pairs


def _quote_label_name(name: str) -> str:
    """Quote only a UTF-8 name, since servers before Prometheus 3 accept no quoted names."""
    return name if re.fullmatch(_LEGACY_LABEL_NAME, name) else _quote_string(name)


def escape_label_name(name: str) -> str:
    """Return a label name as the path of an API request needs it: a UTF-8 name is in Prometheus's `U__` escaping."""
    if re.fullmatch(_LEGACY_LABEL_NAME, name):
        return name
    return "U__" + re.sub(
        "^[0-9]|[^a-zA-Z0-9]", lambda match: "__" if match[0] == "_" else f"_{ord(match[0]):x}_", name
    )


def returns_increase(rule: MetricRule) -> bool:
    """Return whether the rule's query gives the increase per step rather than the final value."""
    return rule.term.is_rate and rule.divisor is None
