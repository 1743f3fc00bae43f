"""An incident as the engine keeps it: what to show of it, and a sample of its records for verdicts at any age."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from oddhost.core.arrays import Float64Array, IndexArray, Int64Array
from oddhost.core.incident import Ending, MetricAttribution, Trace, compute_stable_id
from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY
from oddhost.engine import parameters as params
from oddhost.engine.features.baseline import BaselineState
from oddhost.engine.features.findings import DRIFT
from oddhost.engine.features.preprocessing import PreprocessingState
from oddhost.engine.features.scale import ScaleState
from oddhost.engine.features.trend import TREND_DAYS, TREND_HISTORY_DAYS, TrendState
from oddhost.engine.incidents.attribution import get_attributions, get_main_subsystem, rank_metrics
from oddhost.engine.incidents.history import (
    ACTUAL,
    VALUE_RECORDS,
    RecordWindow,
    concatenate_windows,
    read_latest,
)
from oddhost.engine.incidents.sample import DeviationSample

if TYPE_CHECKING:
    from oddhost.engine.components import HostState, MetricState
    from oddhost.engine.metric_registry import MetricRegistry
    from oddhost.knowledge import Knowledge

MAX_TRACES = 4


@dataclass(frozen=True)
class IncidentRecord:
    """An incident with the data behind its charts. The first `MAX_TRACES` attributed metrics are traced."""

    id: str
    start_us: int
    end_us: int  # the last anomalous record
    ending: Ending | None
    is_critical: bool
    score: float
    attributions: tuple[MetricAttribution, ...]
    subsystem: str | None
    learned_fault: str | None
    sample: DeviationSample
    times_us: Int64Array
    values: Float64Array  # by record, traced metric, and ACTUAL or EXPECTED
    band_widths: Float64Array  # by traced metric: half the width of the expected band
    daily_means: Float64Array  # by traced metric and day, for the days before `end_us`
    exhaustion_us: int | None = None  # set only in a forecast, whose `end_us` is its latest update

    def get_traces(self) -> list[Trace]:
        """Return the chart data of each traced metric."""
        traces = []
        for column, (metric, width) in enumerate(zip(self.attributions, self.band_widths, strict=False)):
            times_us, (actual, expected) = self.times_us, self.values[:, column].T
            if metric.gradual:  # an hour of a leak shows nothing
                midday_offsets = np.arange(1 - TREND_DAYS, 1) * SECONDS_PER_DAY - SECONDS_PER_DAY // 2
                times_us = self.end_us + np.append(midday_offsets, 0) * MICROSECONDS_PER_SECOND
                actual = np.append(self.daily_means[column], metric.actual)
                expected = np.full(len(actual), metric.expected)
                width = min(width, abs(metric.actual - metric.expected) / 2)
            times = times_us.astype("datetime64[us]")
            traces.append(Trace(metric.name, metric.rate, times, actual, expected, expected - width, expected + width))
        return traces

    def extend_traces(self, host: HostState, registry: MetricRegistry, count: int) -> IncidentRecord:
        """Return a copy whose traces include the host's last `count` records."""
        indices = [registry.names.index(metric.name) for metric in self.attributions[:MAX_TRACES]]
        window, values = read_latest(host, registry.states, count)
        times_us = np.concatenate([self.times_us, window.times_us])
        return replace(self, times_us=times_us, values=np.concatenate([self.values, values[:, indices]]))


@dataclass
class IncidentRecorder:
    """Records an open incident in every metric, since any of them may come to contribute.

    It keeps the most anomalous record of each segment. Segments double as the incident continues, and are counted
    from its first record, so what is kept does not depend on when it is collected.
    """

    start_us: int
    first_index: int  # the index of the incident's first record among the host's
    collected_count: int  # the host's record count at the last collection
    record_indices: Int64Array
    window: RecordWindow
    values: Float64Array

    @classmethod
    def start(cls, host: HostState, registry: MetricRegistry) -> IncidentRecorder:
        """Begin with the host's latest record, which opened the incident, and the lead-in before it."""
        count = host.clock.record_count
        window, values = read_latest(host, registry.states, params.TRACE_LEAD_IN + 1)
        return cls(host.clock.last_us, count - 1, count, np.arange(count - len(window), count), window, values)

    @property
    def collect_at(self) -> int:
        """The record count by which to collect, before the history buffer overwrites a value."""
        return self.collected_count + VALUE_RECORDS

    def replace_columns(self, retained: IndexArray, new_count: int) -> None:
        """Keep the metrics at the indices `retained`, and append `new_count` metrics without values."""
        padding = ((0, 0), (0, new_count), (0, 0))
        self.window = replace(self.window, codes=np.pad(self.window.codes[:, retained], padding))
        self.values = np.pad(self.values[:, retained], padding, constant_values=np.nan)

    def prepend_incident(self, record: IncidentRecord, names: tuple[str, ...], interval: float) -> None:
        """Continue the earlier incident `record`. Each of its points gets the deviations of the next sampled record."""
        is_earlier, sampled = record.times_us < self.window.times_us[0], record.sample.get_aligned_rows(names)
        times_us = record.times_us[is_earlier]
        if not len(sampled):
            sampled = self.window[:1]
        rows = np.minimum(np.searchsorted(sampled.times_us, times_us), len(sampled) - 1)
        values = np.full((len(times_us), len(names), 2), np.nan)
        for column, metric in enumerate(record.attributions[:MAX_TRACES]):
            if metric.name in names:
                values[:, names.index(metric.name)] = record.values[is_earlier, column]
        ages = np.ceil((self.window.times_us[0] - times_us) / MICROSECONDS_PER_SECOND / interval).astype(np.int64)
        self.record_indices = np.concatenate([self.record_indices[0] - ages, self.record_indices])
        self.window = concatenate_windows(replace(sampled[rows], times_us=times_us), self.window)
        self.values, self.start_us = np.concatenate([values, self.values]), record.start_us
        first_row = min(int(np.searchsorted(self.window.times_us, record.start_us)), len(self.window) - 1)
        self.first_index = max(int(self.record_indices[first_row]), 0)

    def collect(self, host: HostState, registry: MetricRegistry) -> None:
        """Copy the records since the last collection from the history buffer, and downsample."""
        count = host.clock.record_count
        if count == self.collected_count:
            return
        window, values = read_latest(host, registry.states, count - self.collected_count)
        self.record_indices = np.concatenate([self.record_indices, np.arange(self.collected_count, count)])
        self.window, self.values = concatenate_windows(self.window, window), np.concatenate([self.values, values])
        self.collected_count = count
        segment_length = 1 << ((count - 1 - self.first_index) // params.TRACE_MAX_POINTS).bit_length()
        if segment_length > 1:
            offsets = self.record_indices - self.first_index
            segments = np.where(offsets < 0, offsets, offsets // segment_length)
            order = np.lexsort((-self.window.alert_ratios, segments))
            rows = order[np.unique(segments[order], return_index=True)[1]]
            self.record_indices, self.window, self.values = (
                self.record_indices[rows],
                self.window[rows],
                self.values[rows],
            )

    def build_record(
        self, host_name: str, host: HostState, registry: MetricRegistry, knowledge: Knowledge, ending: Ending | None
    ) -> IncidentRecord:
        """Return the incident as it is now. `ending` is None while it is open."""
        self.collect(host, registry)
        metrics, end_us, totals = registry.states, host.alarm.last_anomalous_us, host.attribution
        indices = rank_metrics(metrics)
        traced, attributions = indices[:MAX_TRACES], get_attributions(registry, indices)
        is_confirmed = BaselineState.confirmed_direction.get_column(metrics).any()
        if is_confirmed and ending in ("recovered", "accepted"):  # only a metric that had no part in it was accepted
            ending = "recovered"
        elif ending == "recovered" and attributions:
            last_row = (self.collected_count - 1) % VALUE_RECORDS
            if _has_persisted(registry.get_state(indices[0]), last_row):
                ending = "absorbed"
        days = (host.calendar.day + np.arange(-TREND_DAYS, 0)) % TREND_HISTORY_DAYS
        origins = PreprocessingState.origin.get_column(metrics)[traced, None]
        return IncidentRecord(
            id=compute_stable_id(host_name, self.start_us),
            start_us=self.start_us,
            end_us=end_us,
            ending=ending,
            is_critical=totals.critical_record_count >= params.CRITICAL_RECORDS,
            score=totals.max_score,
            attributions=attributions,
            subsystem=get_main_subsystem(registry, indices, knowledge),
            learned_fault=None,
            sample=DeviationSample.from_window(registry, self.window.select_range(self.start_us, end_us)),
            times_us=self.window.times_us,
            values=self.values[:, traced],
            band_widths=params.TRACE_BAND * ScaleState.sustained_scale.get_column(metrics)[traced],
            daily_means=TrendState.daily_means.get_column(metrics)[traced][:, days] + origins,
        )


def _has_persisted(metric: MetricState, last_row: int) -> bool:
    state, last_value = metric.attribution, metric.history.values[last_row, ACTUAL]
    if state.finding_kind:  # any other finding ends only when its cause has
        return state.finding_kind == DRIFT
    return bool(abs(last_value - state.actual) < abs(last_value - state.expected))
