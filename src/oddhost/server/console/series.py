"""Charts of a host's stored records."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import tzinfo

import numpy as np

from oddhost.core.arrays import Float64Array, Int64Array
from oddhost.core.incident import MetricAttribution, Trace
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.engine.interface import is_counter
from oddhost.knowledge import Knowledge, MetricMetadata, format_value
from oddhost.report import charts
from oddhost.report.axes import LinearScale
from oddhost.server.store.database import Connection
from oddhost.server.store.record_queries import stream_blocks

_DEFAULT_BUCKET_COUNT = charts.WIDTH // 2


@dataclass(frozen=True)
class SeriesPlot:
    """The chart of one metric or of the score, with its caption. `summary` states the range of the values."""

    name: str
    label: str
    summary: str
    chart: charts.Chart


@dataclass(frozen=True)
class HostSeries:
    """The scores and selected metrics of one host over a time range. Missing values are NaN."""

    time_scale: LinearScale
    times_us: Int64Array
    scores: Float64Array
    values_by_metric: dict[str, Float64Array]

    @classmethod
    def load(
        cls, connection: Connection, host: str, metric_names: Sequence[str], start_us: int, end_us: int
    ) -> "HostSeries":
        """Load the records from `start_us` to `end_us` inclusive, keeping only `metric_names` in memory."""
        time_chunks, value_chunks = [np.empty(0, np.int64)], [np.empty((0, len(metric_names) + 1))]
        for block in stream_blocks(connection, host, start_us, end_us):
            block_columns = dict(zip(block.names, block.values.T, strict=True))
            missing = np.full(len(block.scores), np.nan)
            time_chunks.append(block.times_us)
            value_chunks.append(
                np.column_stack([block.scores, *(block_columns.get(name, missing) for name in metric_names)])
            )
        scores, *columns = np.concatenate(value_chunks).T
        time_scale = LinearScale(start_us / MICROSECONDS_PER_SECOND, end_us / MICROSECONDS_PER_SECOND)
        return cls(time_scale, np.concatenate(time_chunks), scores, dict(zip(metric_names, columns, strict=True)))

    def build_score_plot(self, zone: tzinfo) -> SeriesPlot | None:
        """Build the plot of the anomaly score, or return None if no record has a score."""
        return self._build_plot("Anomaly score", self.scores, MetricMetadata(), zone, is_rate=False)

    def build_metric_plots(
        self, knowledge: Knowledge, zone: tzinfo, attributions: Sequence[MetricAttribution] = ()
    ) -> list[SeriesPlot]:
        """Build a plot for each metric that has values.

        A counter is plotted as its rate. Whether a metric is a counter is taken from `attributions`, else from its
        metadata, else from its values.
        """
        is_rate_by_metric = {attribution.name: attribution.rate for attribution in attributions}
        plots = []
        for name, values in self.values_by_metric.items():
            metadata = knowledge.about(name)
            is_rate = is_rate_by_metric.get(name)
            if is_rate is None:
                is_rate = metadata.kind == "counter" if metadata.kind else is_counter(values)
            plotted_values = self._compute_rates(values) if is_rate else values
            if plot := self._build_plot(name, plotted_values, metadata, zone, is_rate=is_rate):
                plots.append(plot)
        return plots

    def _compute_rates(self, values: Float64Array) -> Float64Array:
        """Return a counter's increase per second, which is NaN at a reset."""
        rates = np.diff(values, prepend=np.nan) / np.diff(self.times_us, prepend=np.nan) * MICROSECONDS_PER_SECOND
        return np.where(rates >= 0, rates, np.nan)

    def _build_plot(
        self, name: str, values: Float64Array, metadata: MetricMetadata, zone: tzinfo, *, is_rate: bool
    ) -> SeriesPlot | None:
        values = np.where(np.isfinite(values), values, np.nan)
        indices = downsample_min_max(self.times_us, values)
        times, missing = self.times_us[indices].astype("datetime64[us]"), np.full(len(indices), np.nan)
        trace = Trace(name, is_rate, times, values[indices], missing, missing, missing)
        if not (chart := charts.build_chart(trace, self.time_scale, metadata, zone, self.time_scale)):
            return None
        minimum = format_value(float(np.nanmin(values)), metadata, rate=is_rate)
        maximum = format_value(float(np.nanmax(values)), metadata, rate=is_rate)
        summary = f"steady at {minimum}" if minimum == maximum else f"{minimum} to {maximum}"
        return SeriesPlot(name, metadata.label or name, summary, chart)


def downsample_min_max(
    times_us: Int64Array, values: Float64Array, bucket_count: int = _DEFAULT_BUCKET_COUNT
) -> Int64Array:
    """Return the sorted indices of the minimum and the maximum in each of `bucket_count` equal time buckets.

    A bucket that has only NaN keeps its first index, so that it remains a gap in the chart.
    """
    if len(values) <= 2 * bucket_count:
        return np.arange(len(values))
    buckets = (times_us - times_us[0]) // ((times_us[-1] - times_us[0]) // bucket_count + 1)
    bucket_starts = np.flatnonzero(np.diff(buckets, prepend=-1))
    bucket_sizes, indices = np.diff(bucket_starts, append=len(values)), np.arange(len(values))
    extreme_indices = []
    for reducer in (np.fmin, np.fmax):
        is_extreme = values == np.repeat(reducer.reduceat(values, bucket_starts), bucket_sizes)
        last_extremes = np.maximum.reduceat(np.where(is_extreme, indices, 0), bucket_starts)
        extreme_indices.append(np.maximum(last_extremes, bucket_starts))
    return np.union1d(*extreme_indices)
