"""Pull host metrics from Prometheus, in pages of consecutive steps. Times are whole seconds since 1970."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

import polars as pl

from oddhost.core.errors import InputError, OddhostError
from oddhost.core.records import KEY_COLUMNS, TIME_DTYPE
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.sources.errors import quote_value
from oddhost.sources.prometheus.access import AccessOptions, QueryTooLargeError
from oddhost.sources.prometheus.page_senders import PageSenders, SenderKey
from oddhost.sources.prometheus.preset import NODE_EXPORTER_RULES
from oddhost.sources.prometheus.promql import FIRST_SCRAPE_RESOLUTION_SECONDS, QueryBuilder, returns_increase
from oddhost.sources.prometheus.sender_labels import get_node_sender
from oddhost.sources.prometheus.senders import SenderRegistry
from oddhost.sources.series import make_direct_mapping
from oddhost.sources.timestamps import parse_duration

TARGET_PAGE_VALUES = 250_000

_INITIAL_PAGE_STEPS = 16
_MAX_PAGE_STEPS = 10_000
_PAGE_GROWTH_FACTOR = 8
_MAX_RESPONSE_BYTES = 8 << 20
_MAX_UNSPLITTABLE_RESPONSE_BYTES = 128 << 20
# A sample's timestamp is the start of its scrape, and the default scrape timeout is 10 s.
_MAX_SCRAPE_DELAY_SECONDS = 15
_MAX_LATE_SECONDS = 300
_MAX_LATE_STEPS = 20
_SCHEMA = pl.Schema({"time": pl.Int64, "host": pl.String, "metric": pl.String, "value": pl.Float64})
_POINT_SCHEMA = pl.Schema({"time": pl.Int64, "series": pl.Int64, "value": pl.Float64})
_INSTANCES_PER_QUERY = 20


@dataclass(frozen=True, kw_only=True)
class PullOptions(AccessOptions):
    """What to pull from Prometheus, in addition to the fields of `AccessOptions`.

    Attributes
    ----------
    step : str, float or timedelta, default=60
        The interval between records. A number is in seconds.
    queries : mapping of str to str, default={}
        The PromQL of additional metrics, by metric name.
    host_label : str, default="instance"
        The label whose value is the host name.
    selector : str or None, default=None
        Label matchers for node_exporter's series.
    """

    step: str | float | timedelta = 60
    queries: Mapping[str, str] = field(default_factory=dict)
    host_label: str = "instance"
    selector: str | None = None


class SamplePage(NamedTuple):
    """The values of consecutive steps."""

    values: pl.DataFrame
    """The columns are `time`, `host`, `metric` and `value`."""
    last_step: int
    """The time of the last step that the page covers."""
    skipped_counts: Counter[tuple[str | None, str]]
    """The number of values of custom queries that fit no host or several, by host and drop reason."""


class RecentScrapes(NamedTuple):
    """The steps at which each sender was scraped. `PrometheusPuller.get_host_steps` gives them by host."""

    steps: pl.DataFrame
    """The columns are `time` and `sender`, which is an index into `senders`."""
    senders: list[SenderKey]
    first_step: int
    last_step: int


class _QueryResult(NamedTuple):
    series: list[tuple[str, dict[str, str]]]
    """The value of the host label, and the other labels, of each series."""
    points: pl.DataFrame
    """A frame of _POINT_SCHEMA."""

    def add_columns(self, **values_by_series: pl.Series) -> pl.DataFrame:
        """Return the points, with a column for each argument, which has a value for each series."""
        indices = self.points["series"]
        return self.points.with_columns(**{name: values.gather(indices) for name, values in values_by_series.items()})

    def add_senders(
        self, get_sender: Callable[[str, Mapping[str, str]], int | None], **columns: pl.Series
    ) -> pl.DataFrame:
        """Like `add_columns`, with the column `sender` too."""
        return self.add_columns(
            sender=pl.Series([get_sender(*series) for series in self.series], dtype=pl.Int64), **columns
        )


class PrometheusPuller:
    """Pulls the node_exporter metrics and the custom queries from one server.

    Parameters
    ----------
    url : str
        The URL that precedes /api/v1.
    options : PullOptions
        What to pull, and the credentials.
    on_warning : callable
        Called once with each distinct warning.
    registry : SenderRegistry, optional
        Names the hosts. The default knows no earlier names.

    Attributes
    ----------
    name : str
        The URL without credentials, for messages.
    step : int
        The interval between records, in seconds.
    """

    def __init__(
        self,
        url: str,
        options: PullOptions,
        on_warning: Callable[[str], object],
        registry: SenderRegistry | None = None,
    ) -> None:
        from oddhost.sources.prometheus.client import PrometheusClient  # reading files needs no httpx or Pydantic

        self.step = _parse_step(options.step)
        self._query_builder = QueryBuilder(options.host_label, options.selector, self.step)
        if reserved_names := {"", *KEY_COLUMNS} & set(options.queries):
            raise OddhostError(f"a query cannot be named {reserved_names.pop()!r}")
        self._options = options
        self._registry = registry or SenderRegistry()
        self._on_warning = on_warning
        self._emitted_warnings: set[str] = set()
        self._skipped_counts = Counter[tuple[str | None, str]]()
        self._page_steps = _INITIAL_PAGE_STEPS
        self._client = PrometheusClient(url, options)
        self.name = self._client.name

    def close(self) -> None:
        """Close the connections."""
        self._client.close()

    def fetch_latest_step(self) -> int:
        """Return the time of the last step whose scrapes have all finished, by the server's clock."""
        server_time = int(self._client.fetch_server_time(_MAX_RESPONSE_BYTES))
        complete_time = server_time - min(self.step + 1, _MAX_SCRAPE_DELAY_SECONDS)
        return complete_time - complete_time % self.step

    def fetch_recent_scrapes(self, start: int, end: int) -> RecentScrapes:
        """Return the steps with a scrape, as far before `end` as Prometheus is checked for late samples."""
        first, last = self._align_range(max(start, end - min(_MAX_LATE_SECONDS, _MAX_LATE_STEPS * self.step)), end)
        queries = {"node_exporter": self._query_builder.build_node_scrape_query()}
        if self._options.queries:
            queries["up"] = self._query_builder.build_target_scrape_query()
        senders = PageSenders(self._registry, self._options.host_label)
        steps = [pl.DataFrame(schema={"time": pl.Int64, "sender": pl.Int64})]
        for query_name, query in queries.items() if first <= last else ():
            result = self._query_range(query_name, query, first, last, _MAX_UNSPLITTABLE_RESPONSE_BYTES)
            steps.append(result.add_senders(senders.add_sender).filter(self._is_fresh()).select("time", "sender"))
        return RecentScrapes(pl.concat(steps), senders.keys, first, last)

    def get_host_steps(self, scrapes: RecentScrapes) -> pl.DataFrame:
        """Return the distinct `time` and `host` of `scrapes`, with the host names as they are now."""
        hosts = pl.Series([self._registry.get_host(*key) or key[0] for key in scrapes.senders], dtype=pl.String)
        return _convert_time_column(scrapes.steps.select("time", host=hosts.gather(scrapes.steps["sender"])).unique())

    def fetch_instances(self) -> set[str]:
        """Return all values of the host label."""
        return set(self._client.fetch_label_values(self._options.host_label, _MAX_UNSPLITTABLE_RESPONSE_BYTES))

    def describe_empty_result(self) -> str:
        """Describe what was not found, for the message about a pull without values."""
        selector_text = f" that match {self._options.selector}" if self._options.selector else ""
        queries_text = ", and no results of the queries" if self._options.queries else ""
        return f"no node_exporter series{selector_text} with the label {self._options.host_label!r}{queries_text}"

    def fetch_pages(self, start: int, end: int) -> Iterator[SamplePage]:
        """Yield the values from `start` to `end` inclusive, adapting the page size to the number of series."""
        first, end = self._align_range(start, end)
        max_steps = _MAX_PAGE_STEPS
        while first <= end:
            step_count = min(self._page_steps, (end - first) // self.step + 1)
            last = first + (step_count - 1) * self.step
            try:
                values = self._fetch_page(first, last)
            except QueryTooLargeError:
                if step_count == 1:
                    raise
                self._page_steps, max_steps = max(step_count // _PAGE_GROWTH_FACTOR, 1), step_count // 2
                continue
            target_steps = step_count * TARGET_PAGE_VALUES // max(values.height, 1)
            self._page_steps = max(min(target_steps, _PAGE_GROWTH_FACTOR * self._page_steps, max_steps), 1)
            yield SamplePage(_convert_time_column(values), last, self._skipped_counts)
            first = last + self.step

    def _align_range(self, start: int, end: int) -> tuple[int, int]:
        """Shrink a range to multiples of the step, so that any two pulls agree where they overlap."""
        return start + -start % self.step, end - end % self.step

    def _fetch_page(self, first: int, last: int) -> pl.DataFrame:
        senders = PageSenders(self._registry, self._options.host_label)
        self._skipped_counts = Counter()
        scrapes = self._fetch_scrapes(senders, first, last)
        parts, value_count = [pl.DataFrame(schema=_SCHEMA)], 0
        for fetch_metrics in (self._fetch_node_metrics, self._fetch_custom_metrics):
            for part in fetch_metrics(senders, scrapes, first, last):
                parts.append(part.select(_SCHEMA.names()))
                value_count += part.height
                if value_count > 2 * TARGET_PAGE_VALUES and last > first:
                    raise QueryTooLargeError(self.name, f"the page has too many values ({value_count:,})")
        return pl.concat(parts)

    def _is_fresh(self) -> pl.Expr:
        """Select the steps that contain a scrape. In the others, Prometheus repeats the last value for five minutes."""
        return pl.col("value") > pl.col("time") - self.step

    def _fetch_scrapes(self, senders: PageSenders, first: int, last: int) -> pl.DataFrame:
        """Fill `senders`, and return `time`, `sender`, `host` and the scrape time as `value`, from one step earlier."""
        result = self._query_range(
            "node_exporter", self._query_builder.build_node_scrape_query(), first - self.step, last
        )
        scrapes = result.add_senders(senders.add_sender)
        fresh = scrapes.filter(self._is_fresh(), pl.col("time") >= first).select("time", "sender")
        if fresh.height:
            result = self._query_range("node_exporter", self._query_builder.build_boot_time_query(), first, last)
            boot_times = result.add_senders(senders.add_sender).filter(pl.col("value").is_finite())
            fresh = fresh.join(boot_times.select("time", "sender", boot_time="value"), ["time", "sender"], "left")
        else:
            fresh = fresh.with_columns(boot_time=pl.lit(None, pl.Float64))
        senders.assign_hosts(fresh, lambda instances: self._fetch_first_scrape_times(instances, last))
        return scrapes.select(
            "time", "sender", "value", host=pl.Series(senders.hosts, dtype=pl.String).gather(scrapes["sender"])
        )

    def _fetch_first_scrape_times(self, instances: Collection[str], end: int) -> dict[SenderKey, float]:
        """Look before the requested range, so that reads of different ranges give a machine the same name."""
        first_times: dict[SenderKey, float] = {}
        sorted_instances = sorted(instances)
        for offset in range(0, len(instances), _INSTANCES_PER_QUERY):
            query = self._query_builder.build_first_scrape_query(
                sorted_instances[offset : offset + _INSTANCES_PER_QUERY]
            )
            try:
                result = self._query_range("node_exporter", query, end, end)
            except QueryTooLargeError:  # the order of the labels decides instead
                break
            for _, index, first_time in result.points.iter_rows():
                instance, labels = result.series[index]
                # Rounded up to the subquery's step, so that the offsets of scrapes do not decide.
                first_times[instance, get_node_sender(labels, self._options.host_label)] = -(
                    -first_time // FIRST_SCRAPE_RESOLUTION_SECONDS
                )
        return first_times

    def _fetch_node_metrics(
        self, senders: PageSenders, scrapes: pl.DataFrame, first: int, last: int
    ) -> Iterator[pl.DataFrame]:
        keys = ["time", "sender"]
        previous = scrapes.select(pl.col("time") + self.step, "sender", previous_scrape="value")
        fresh = scrapes.filter(self._is_fresh(), pl.col("time") >= first).join(previous, keys, "left")
        intervals = fresh.select(*keys, "host", interval=pl.col("value") - pl.col("previous_scrape"))
        has_replicas = len(set(senders.hosts)) < len(senders.hosts)
        for rule in NODE_EXPORTER_RULES if fresh.height else ():
            query = self._query_builder.build_rule_query(rule, senders.grouping_labels)
            result = self._query_range(rule.name, query, first, last)
            metrics = pl.Series([rule.format_name(labels) for _, labels in result.series], dtype=pl.String)
            values = result.add_senders(senders.find_sender, metric=metrics).join(
                intervals, keys, maintain_order="left"
            )
            if returns_increase(rule):
                values = values.with_columns(pl.col("value") / pl.col("interval"))
            values = values.filter(pl.col("value").is_finite())
            if has_replicas:
                values = values.sort("sender").unique([*KEY_COLUMNS, "metric"], keep="first", maintain_order=True)
            yield values.sort("metric", maintain_order=True)

    def _fetch_custom_metrics(
        self, senders: PageSenders, scrapes: pl.DataFrame, first: int, last: int
    ) -> Iterator[pl.DataFrame]:
        if not self._options.queries:
            return
        result = self._query_range(
            "up", self._query_builder.build_target_scrape_query(senders.grouping_labels), first, last
        )
        hosts = pl.Series([senders.match_series(*series)[0] for series in result.series], dtype=pl.String)
        all_scrapes = [frame.select(*KEY_COLUMNS, "value") for frame in (scrapes, result.add_columns(host=hosts))]
        stale = pl.concat(all_scrapes).group_by(KEY_COLUMNS).agg(pl.col("value").max()).filter(~self._is_fresh())
        for name, query in self._options.queries.items():
            values = self._name_custom_values(name, self._query_range(name, query, first, last), senders)
            yield values.join(stale, KEY_COLUMNS, "anti", maintain_order="left")

    def _name_custom_values(self, name: str, result: _QueryResult, senders: PageSenders) -> pl.DataFrame:
        """Give a custom query's points their host and metric. Of several replicas, the first with a value is used."""
        hosts, metrics, full_names = list[str | None](), list[str](), list[str]()
        for instance, labels in result.series:
            host, selecting_labels = senders.match_series(instance, labels)
            if host is None:
                self._warn_once(
                    f"query {quote_value(name)}: skipped series that fit several machines with the same "
                    f"{self._options.host_label!r}; keep the labels {', '.join(senders.grouping_labels)} in its result"
                )
            hosts.append(host)
            metrics.append(_format_custom_name(name, labels, selecting_labels))
            full_names.append(_format_custom_name(name, labels, ()))
        columns: dict[str, Iterable[str | None]] = {"host": hosts, "metric": metrics, "full_name": full_names}
        values = result.add_columns(**{key: pl.Series(column, dtype=pl.String) for key, column in columns.items()})
        for index, value_count in values.filter(pl.col("host").is_null())["series"].value_counts().iter_rows():
            self._skipped_counts[result.series[index][0], "ambiguous_host"] += value_count
        values = values.filter(pl.col("host").is_not_null(), pl.col("value").is_finite())
        if values.select(*KEY_COLUMNS, "full_name").is_duplicated().any():
            self._warn_once(f"query {quote_value(name)}: of series that differ only in name or job, the first is used")
        return values.unique([*KEY_COLUMNS, "metric"], keep="first", maintain_order=True).sort(
            "metric", maintain_order=True
        )

    def _query_range(
        self, query_name: str, query: str, first: int, last: int, max_bytes: int | None = None
    ) -> _QueryResult:
        """Evaluate a query, and skip the series that have no host label."""
        max_bytes = max_bytes or (_MAX_RESPONSE_BYTES if last - first > self.step else _MAX_UNSPLITTABLE_RESPONSE_BYTES)
        try:
            result, warnings = self._client.query_range(query, first, last, self.step, max_bytes)
        except InputError as error:
            prefix = f"query {quote_value(query_name)}: " if self._options.queries.get(query_name) == query else ""
            raise type(error)(error.source, prefix + error.cause) from None
        for warning in warnings:
            self._warn_once(warning)
        host_label = self._options.host_label
        times, indices, values = list[float](), list[int](), list[str]()
        labelled_series: list[tuple[str, dict[str, str]]] = []
        for series in result:
            if not (instance := series.metric.pop(host_label, None)):
                if self._options.queries.get(query_name) == query:
                    self._skipped_counts[None, "no_host"] += len(series.values or ())
                if query_name != "up":
                    self._warn_once(f"skipped series of {quote_value(query_name)} without the label {host_label!r}")
            elif points := series.values:
                times += [point[0] for point in points]
                values += [point[1] for point in points]
                indices += [len(labelled_series)] * len(points)
                labelled_series.append((instance, series.metric))
        columns = [pl.Series(times, dtype=pl.Float64), indices, pl.Series(values, dtype=pl.String)]
        frame = pl.DataFrame(dict(zip(_POINT_SCHEMA, columns, strict=True))).cast(_POINT_SCHEMA)
        return _QueryResult(labelled_series, frame)

    def _warn_once(self, warning: str) -> None:
        if warning not in self._emitted_warnings:
            self._emitted_warnings.add(warning)
            self._on_warning(warning)


def _convert_time_column(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns((pl.col("time") * MICROSECONDS_PER_SECOND).cast(TIME_DTYPE))


def _format_custom_name(name: str, labels: Mapping[str, str], sender_labels: Collection[str]) -> str:
    kept_labels = {label: value for label, value in labels.items() if label not in ("__name__", "job", *sender_labels)}
    return make_direct_mapping(name, kept_labels, is_rate=False).metric


def _parse_step(step: str | float | timedelta) -> int:
    duration = step if isinstance(step, timedelta) else f"{step}s" if str(step)[-1:].isdigit() else str(step)
    seconds = parse_duration("step", duration).total_seconds()
    if seconds < 1 or seconds % 1:
        raise OddhostError(f"step must be whole seconds, at least 1, got {step}")
    return int(seconds)
