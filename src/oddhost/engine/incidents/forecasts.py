"""Forecast incidents: one for each resource that is running out, beside the host's anomalies."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from oddhost.core.incident import MetricAttribution, compute_stable_id
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.engine import parameters as params
from oddhost.engine.features.exhaustion import BIN_SECONDS, ExhaustionState, set_dismissed_headroom
from oddhost.engine.features.seasonality import DAILY_HISTORY_DAYS, PROFILE_BINS
from oddhost.engine.features.trend import TREND_DAYS
from oddhost.engine.incidents.history import read_latest
from oddhost.engine.incidents.record import IncidentRecord
from oddhost.engine.incidents.sample import DeviationSample

if TYPE_CHECKING:
    from oddhost.engine.components import HostState
    from oddhost.engine.feedback.store import FeedbackRecord
    from oddhost.engine.metric_registry import MetricRegistry
    from oddhost.knowledge import Knowledge

_PROJECTED_POINTS = 16


def update_forecasts(
    forecasts: list[IncidentRecord], host_name: str, host: HostState, registry: MetricRegistry, knowledge: Knowledge
) -> list[IncidentRecord]:
    """Return `forecasts` with the open ones updated or ended, followed by those that open now."""
    indices = np.flatnonzero(ExhaustionState.is_forecast.get_column(registry.states))
    soonest_first = indices[
        np.argsort(ExhaustionState.exhausted_at.get_column(registry.states)[indices], kind="stable")
    ]
    index_by_resource: dict[str, int] = {}
    for index in soonest_first.tolist():
        index_by_resource.setdefault(_get_resource(registry.names[index], knowledge), index)
    updated = []
    for record in forecasts:
        if record.ending is None:
            index = index_by_resource.pop(_get_resource(record.attributions[0].name, knowledge), None)
            if index is None:
                record = replace(record, ending="recovered")
            else:
                current = _build_forecast(record.id, record.start_us, host, registry, index, knowledge)
                record = replace(current, is_critical=current.is_critical or record.is_critical)
        updated.append(record)
    for resource, index in index_by_resource.items():
        incident_id = compute_stable_id(host_name, "forecast", resource, host.clock.last_us)
        updated.append(_build_forecast(incident_id, host.clock.last_us, host, registry, index, knowledge))
    return updated


def find_resource_metrics(forecast: IncidentRecord, registry: MetricRegistry, knowledge: Knowledge) -> list[int]:
    """Return the indices of the metrics that measure a forecast's resource."""
    resource = _get_resource(forecast.attributions[0].name, knowledge)
    return [index for index, name in enumerate(registry.names) if _get_resource(name, knowledge) == resource]


def apply_forecast_verdicts(verdicts: list[FeedbackRecord], registry: MetricRegistry, now_us: int) -> None:
    """Keep each dismissed forecast from returning until its metric has lost half of the headroom that it had.

    A dismissal lasts until the resource is freed, and at most `RESET_MEMORY`.
    """
    headroom = np.full(len(registry.names), np.inf)
    for record in verdicts:
        for shift in (shift for shift in record.shifts if shift.name in registry.names):
            metric = registry.get_state(index := registry.names.index(shift.name))
            valid_from = max(metric.exhaustion.reset_at, now_us / MICROSECONDS_PER_SECOND - params.RESET_MEMORY)
            if record.given_us / MICROSECONDS_PER_SECOND >= valid_from:
                headroom[index] = abs(metric.metadata.capacity - metric.preprocessing.origin - shift.new_level)
    set_dismissed_headroom(registry.states, headroom)


def _get_resource(metric_name: str, knowledge: Knowledge) -> str:
    return knowledge.about(metric_name).resource or metric_name


def _build_forecast(
    incident_id: str, start_us: int, host: HostState, registry: MetricRegistry, index: int, knowledge: Knowledge
) -> IncidentRecord:
    """Describe a metric's forecast. Its trace is the quarter-hour means, and the ramp's line up to the capacity."""
    name, metric, now_us = registry.names[index], registry.get_state(index), host.clock.last_us
    state, capacity, now = metric.exhaustion, metric.metadata.capacity, now_us / MICROSECONDS_PER_SECOND
    seconds_left = max(state.exhausted_at - now, 0.0)
    bin_count = min(
        max(1.5 * state.ramp_duration, seconds_left) // BIN_SECONDS, (DAILY_HISTORY_DAYS - 1) * PROFILE_BINS
    )
    ages = np.arange(1, int(bin_count) + 1, int(bin_count) // params.TRACE_MAX_POINTS + 1)[::-1]
    bins = host.calendar.day * PROFILE_BINS + host.calendar.profile_bin - ages
    actual = metric.seasonality.bin_means.reshape(-1).take(bins, mode="wrap") + np.float64(metric.preprocessing.origin)
    is_present = np.isfinite(actual)
    future_times = now + np.linspace(0, seconds_left, _PROJECTED_POINTS if seconds_left else 1)
    times = np.append((now - now % BIN_SECONDS - (ages - 0.5) * BIN_SECONDS)[is_present], future_times)
    latest = metric.preprocessing.last_reading
    actual = np.concatenate([actual[is_present], [latest], np.full(len(future_times) - 1, np.nan)])
    line = capacity - metric.metadata.fill_direction * state.slope * np.maximum(state.exhausted_at - times, 0)
    line[times < state.confirmed_at - state.ramp_duration] = np.nan
    window, _ = read_latest(host, registry.states, 1)
    return IncidentRecord(
        id=incident_id,
        start_us=start_us,
        end_us=now_us,
        ending=None,
        is_critical=seconds_left <= params.CRITICAL_TIME_LEFT,
        score=float(window.scores[0]),
        attributions=(MetricAttribution(name, latest, capacity, is_expected_capacity=True),),
        subsystem=knowledge.about(name).subsystem,
        learned_fault=None,
        sample=DeviationSample.from_window(registry, window),
        times_us=np.round(times * MICROSECONDS_PER_SECOND).astype(np.int64),
        values=np.stack([actual, line], axis=1)[:, None],
        band_widths=np.zeros(1),
        daily_means=np.full((1, TREND_DAYS), np.nan),
        exhaustion_us=round(state.exhausted_at) * MICROSECONDS_PER_SECOND,
    )
