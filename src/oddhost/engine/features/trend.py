"""Trend: a steady drift, such as a leak, over anything from about a day to five weeks.

The recent past is cut into equal segments. It shows a *drift* if the mean step from one segment's mean to the next is
significant by a t-test. A line's fit would not do: a random walk is often close to a line, but its steps average to
zero. Segments of whole days are blind to the daily cycle, and segments of a week to the weekly one.

A drift is reported once. The profile then lags behind it for days, and that lag is no further anomaly.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from oddhost.core.arrays import Float32Array, StructuredArray
from oddhost.core.jit import compile_subroutine
from oddhost.core.time import SECONDS_PER_DAY
from oddhost.engine import parameters as params
from oddhost.engine.features.findings import DRIFT, report_finding
from oddhost.engine.features.load import NO_PREDICTOR, find_predictor, get_slope, is_relation_tight
from oddhost.engine.features.order_statistics import insert_sorted
from oddhost.engine.features.preprocessing import DEMAND, UTILIZATION
from oddhost.engine.features.seasonality import (
    DAILY_HISTORY_DAYS,
    DAYS_PER_WEEK,
    PROFILE_BINS,
    WEEKLY_HISTORY_DAYS,
    get_expected_value,
)
from oddhost.engine.state import State, declare_scalar, declare_table

if TYPE_CHECKING:
    from oddhost.engine.components import HostState, MetricState, MetricStates

TREND_DAYS = 7
"""The number of daily means in a drift's chart."""
TREND_HISTORY_DAYS = 5 * DAYS_PER_WEEK + 1  # and today
SEGMENTATIONS = ((10, 11), (PROFILE_BINS, 5), (3 * PROFILE_BINS, 4), (DAYS_PER_WEEK * PROFILE_BINS, 4))
"""Quarter hours in a segment, and the fewest steps of a drift. The shortest drift outlasts any daily saw-tooth."""
CHECK_BINS = 8
"""Quarter hours between searches for a drift. Segments of whole days are searched once a day."""


class TrendState(State, name="trend"):
    """Per metric. Levels are relative to the origin."""

    alert_records_left = declare_scalar(int, "Records for which the latest drift is still reported")
    max_lag = declare_scalar(float, "Signed residual that the drift explains, or 0 once the profile includes it")
    start_level = declare_scalar(float, "Level at which the drift began")
    end_level = declare_scalar(float, "Level when it was last confirmed")
    daily_change = declare_scalar(float, "Its change in a day")
    confirmed_at = declare_scalar(float, "Time at which a window last showed it", key="reported_at")
    daily_means = declare_table(
        np.float32, TREND_HISTORY_DAYS, "Ring buffer of trimmed daily means", default=math.nan, key="day_means"
    )


class HostTrendState(State, name="trend"):
    """Per host."""

    checked_bin = declare_scalar(int, "Quarter hour of the latest search, counted from the Unix epoch in local time")


class _Window(NamedTuple):
    end_bin: int  # exclusive
    segment_bins: int
    step_count: int


@compile_subroutine
def reset_trend(state: TrendState) -> None:
    """Discard the history."""
    state.alert_records_left, state.max_lag, state.confirmed_at = 0, 0.0, -math.inf
    for day in range(TREND_HISTORY_DAYS):
        state.daily_means[day] = math.nan


@compile_subroutine
def add_daily_means(metric: MetricState, ended_day: int, new_day: int, sort_buffer: Float32Array) -> None:
    """Store the interquartile mean of the day that has ended, and clear the days from then to `new_day`."""
    means = metric.trend.daily_means
    for day in range(ended_day - DAILY_HISTORY_DAYS + 1, ended_day + 1):
        if math.isnan(means[day % TREND_HISTORY_DAYS]):  # a state of version 0.1.0 lacks the earlier days too
            count = 0
            for index in range(PROFILE_BINS):
                count = insert_sorted(sort_buffer, count, metric.seasonality.bin_means[day % DAILY_HISTORY_DAYS, index])
            if count >= params.TREND_MIN_BINS:
                total, trimmed_count = 0.0, count // 4
                for index in range(trimmed_count, count - trimmed_count):
                    total += sort_buffer[index]
                means[day % TREND_HISTORY_DAYS] = total / (count - 2 * trimmed_count)
    for day in range(max(ended_day, new_day - TREND_HISTORY_DAYS) + 1, new_day + 1):
        means[day % TREND_HISTORY_DAYS] = math.nan


@compile_subroutine
def _get_bin_mean(metric: MetricState, bin_index: int) -> float:
    return float(metric.seasonality.bin_means[bin_index // PROFILE_BINS % DAILY_HISTORY_DAYS, bin_index % PROFILE_BINS])


@compile_subroutine
def _compute_segment_mean(metric: MetricState, window: _Window, age: int) -> float:
    """Return the mean of the segment that is `age` segments before the window's last, or NaN if it has no data."""
    end_bin, count, total = window.end_bin - age * window.segment_bins, 0.0, 0.0
    stride = PROFILE_BINS if window.segment_bins >= PROFILE_BINS else 1
    for bin_index in range(end_bin - window.segment_bins, end_bin, stride):
        if stride == 1:
            mean = _get_bin_mean(metric, bin_index)
        else:
            mean = float(metric.trend.daily_means[bin_index // PROFILE_BINS % TREND_HISTORY_DAYS])
        if not math.isnan(mean):
            count, total = count + 1, total + mean
    return total / count


@compile_subroutine
def _compute_change(metric: MetricState, window: _Window) -> float:
    return _compute_segment_mean(metric, window, 0) - _compute_segment_mean(metric, window, window.step_count)


@compile_subroutine
def _find_significant_steps(metric: MetricState, shortest: _Window) -> tuple[int, float]:
    """Return the step count, from that of `shortest`, whose mean step is most significant, or 0 if none is.

    Also return the steadiness of those steps: their squared mean over their mean square.
    """
    is_daily = shortest.segment_bins >= PROFILE_BINS
    history_days = (TREND_HISTORY_DAYS if is_daily else DAILY_HISTORY_DAYS) - 1
    # Short segments are tested far more often, so they need more evidence, unless a leak is likely to begin with.
    is_likely = is_daily or metric.metadata.role == UTILIZATION
    best_count, best_score = 0, params.TREND_MIN_SCORE if is_likely else params.TREND_STRICT_SCORE
    end_level = level = _compute_segment_mean(metric, shortest, 0)
    squared_steps = best_steadiness = 0.0
    for count in range(1, history_days * PROFILE_BINS // shortest.segment_bins):
        previous_level, level = level, _compute_segment_mean(metric, shortest, count)
        squared_steps += (previous_level - level) ** 2
        squared_change = (end_level - level) ** 2
        if count > 1 and not squared_change > squared_steps:  # less than a random walk's, or a segment has no data
            break
        if count >= shortest.step_count:
            # The squared z-score that is about as improbable as the steps' t-statistic.
            steadiness = min(squared_change / (count * squared_steps), 1 - 1e-9)
            score = -(count - 1.5) * math.log(1 - steadiness)
            if score > best_score:
                best_count, best_score, best_steadiness = count, score, steadiness
    return best_count, best_steadiness


@compile_subroutine
def _is_temporary(metric: MetricState, window: _Window, change: float, steadiness: float) -> bool:
    """Return whether the change is levelling off, or mostly returns to the level of a week before."""
    third, end_level = window.step_count // 3, _compute_segment_mean(metric, window, 0)
    last_third = (end_level - _compute_segment_mean(metric, window, third)) / change
    middle_third = (end_level - _compute_segment_mean(metric, window, 2 * third)) / change - last_third
    if last_third < (1 - params.TREND_MAX_SLOWDOWN / steadiness) * max(middle_third, third / window.step_count):
        return True
    week_ago = metric.trend.daily_means[((window.end_bin - 1) // PROFILE_BINS - DAYS_PER_WEEK) % TREND_HISTORY_DAYS]
    is_within_week = window.step_count * window.segment_bins < DAYS_PER_WEEK * PROFILE_BINS
    return is_within_week and (end_level - float(week_ago)) / change < 0.5


@compile_subroutine
def _is_relevant(metric: MetricState, window: _Window, change: float) -> bool:
    start_level = _compute_segment_mean(metric, window, window.step_count)
    magnitude = max(abs(metric.preprocessing.origin + start_level), metric.scale.ceiling - abs(change))
    min_change = max(params.TREND_MIN_FRACTION * magnitude, metric.metadata.min_change, metric.scale.fast_scale)
    return abs(change) > min_change and change * metric.metadata.benign_direction <= 0


@compile_subroutine
def _follows_demand(metrics: MetricStates, metric: MetricState, window: _Window, change: float) -> bool:
    """Return whether a drift is growth of the demand, or is mostly explained by that."""
    if metric.metadata.role == DEMAND:
        return change > 0
    index = find_predictor(metrics, metric.load)
    if index == NO_PREDICTOR or metrics[index].metadata.role != DEMAND or not is_relation_tight(metric.load):
        return False
    return get_slope(metric.load) * _compute_change(metrics[index], window) / change > 0.5


@compile_subroutine
def detect_drifts(host: HostState, metrics: MetricStates, now: float) -> None:
    """Search every metric's windows, if that is due."""
    end_bin, checked_bin = host.calendar.day * PROFILE_BINS + host.calendar.profile_bin, host.trend.checked_bin
    if end_bin // CHECK_BINS == checked_bin // CHECK_BINS:
        return
    host.trend.checked_bin, is_new_day = end_bin, end_bin // PROFILE_BINS != checked_bin // PROFILE_BINS
    for index in range(len(metrics)):
        metric = metrics[index]
        for segment_bins, min_step_count in SEGMENTATIONS:
            is_daily = segment_bins >= PROFILE_BINS
            if not metric.preprocessing.is_warm or (is_daily and not is_new_day):
                break
            window_end = end_bin - is_daily * host.calendar.profile_bin
            step_count, steadiness = _find_significant_steps(metric, _Window(window_end, segment_bins, min_step_count))
            if not step_count:
                continue
            window = _Window(window_end, segment_bins, step_count)
            change = _compute_change(metric, window)
            if _is_relevant(metric, window, change) and not _is_temporary(metric, window, change, steadiness):
                _confirm_drift(metric, window, change, _follows_demand(metrics, metric, window, change), now)
                break
        if metric.trend.max_lag:
            _update_max_lag(metric, end_bin, now)


@compile_subroutine
def _confirm_drift(metric: MetricState, window: _Window, change: float, follows_demand: bool, now: float) -> None:
    state = metric.trend
    level, last_change = _compute_segment_mean(metric, window, 0), state.end_level - state.start_level
    was_reset = (state.end_level - level) * last_change > params.RESET_MIN_FRACTION * last_change**2  # as by a restart
    is_new = was_reset or now - state.confirmed_at > WEEKLY_HISTORY_DAYS * SECONDS_PER_DAY
    state.end_level, state.confirmed_at = level, now
    state.daily_change = change * PROFILE_BINS / (window.segment_bins * window.step_count)
    state.max_lag = math.copysign(math.inf, change)
    if is_new:
        state.start_level = state.end_level - change
        # A forecast has said it already. An anomaly that is open beside the forecast stays open, as this drift.
        if not (follows_demand or (metric.exhaustion.is_forecast and not metric.baseline.is_frozen)):
            state.alert_records_left = params.FREEZE_OPENING_RECORDS


@compile_subroutine
def _update_max_lag(metric: MetricState, end_bin: int, now: float) -> None:
    """Limit the explained residual to the last day's mean, plus the drift from that day's middle to a day from now."""
    state, count, total = metric.trend, 0.0, 0.0
    for bin_index in range(end_bin - PROFILE_BINS, end_bin):
        second = (bin_index % PROFILE_BINS + 0.5) * SECONDS_PER_DAY / PROFILE_BINS
        residual = _get_bin_mean(metric, bin_index) - get_expected_value(
            metric.seasonality, second, metric.scale.median
        )
        if not math.isnan(residual):
            count, total = count + 1, total + residual
    sign = math.copysign(1.0, state.max_lag)
    lag = max(sign * total / max(count, 1.0), 0.0) + 1.5 * abs(state.daily_change)
    is_absorbed = now - state.confirmed_at > DAILY_HISTORY_DAYS * SECONDS_PER_DAY
    state.max_lag = 0.0 if is_absorbed else sign * min(lag, abs(state.max_lag))


@compile_subroutine
def report_drift(metric: MetricState) -> None:
    """Report a new drift for a few records, and then for as long as the baseline stays frozen."""
    state, origin, baseline = metric.trend, metric.preprocessing.origin, metric.baseline
    if state.alert_records_left > 0:
        size = math.copysign(params.FINDING_SIZE, state.end_level - state.start_level)
        report_finding(metric.finding, DRIFT, size, origin + state.end_level, origin + state.start_level, 1)
        is_held = baseline.is_frozen and not baseline.is_rebaselined
        state.alert_records_left = max(state.alert_records_left - 1, int(is_held))


@compile_subroutine
def is_profile_lag(state: TrendState, residual: float, margin: float) -> bool:
    """Return whether a drift explains `residual`, to within `margin`."""
    return residual * state.max_lag > 0 and abs(residual) <= abs(state.max_lag) + margin


def end_drift_alerts(metrics: StructuredArray) -> None:
    """Stop reporting the drifts that have been detected."""
    TrendState.alert_records_left.get_column(metrics)[:] = 0


def shift_daily_means(metrics: StructuredArray, day_count: int) -> None:
    """Renumber the days, after a change of time zone has moved the current one by `day_count`."""
    TrendState.daily_means.get_column(metrics)[:] = np.roll(
        TrendState.daily_means.get_column(metrics), day_count, axis=1
    )
