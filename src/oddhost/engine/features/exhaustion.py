"""Exhaustion: when a metric that has a capacity will reach it.

*Headroom* is the distance to the capacity. After each quarter hour, lines are fitted to the headroom over windows from
an hour to six days. A *ramp* is a window that a line explains, that is not levelling off, and whose line reaches zero
within a few times its own length. A ramp that ends in a drop is remembered as a *reset*, such as a log rotation, and
later ramps count only once they pass its peak.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from oddhost.core.arrays import Float64Array, StructuredArray
from oddhost.core.jit import compile_subroutine
from oddhost.core.time import SECONDS_PER_DAY
from oddhost.engine import parameters as params
from oddhost.engine.features.seasonality import DAILY_HISTORY_DAYS, PROFILE_BINS
from oddhost.engine.state import State, declare_scalar

if TYPE_CHECKING:
    from oddhost.engine.components import MetricState

BIN_SECONDS = SECONDS_PER_DAY // PROFILE_BINS
_WINDOW_BINS = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 144, 192, 288, 384, 572)  # today's ring row holds no older day
_MIN_POINTS = 4


class ExhaustionState(State, name="exhaustion"):
    """Per metric. Headroom is in the metric's unit."""

    is_forecast = declare_scalar(bool, "Exhaustion is forecast, or has happened after a forecast")
    is_at_risk = declare_scalar(bool, "The resource is full or forecast to be, so its level must not become normal")
    exhausted_at = declare_scalar(float, "Time at which the ramp's line reaches the capacity")
    slope = declare_scalar(float, "Loss of headroom per second on that line")
    confirmed_at = declare_scalar(float, "Time at which a ramp last supported the forecast")
    full_since = declare_scalar(float, "Start of a period at capacity, or NaN", default=math.nan)
    max_headroom = declare_scalar(float, "Largest headroom so far")
    ramp_duration = declare_scalar(float, "Seconds in the latest ramp's window")
    ramp_loss = declare_scalar(float, "Headroom lost in that window, or 0 once it has been reset")
    ramp_headroom = declare_scalar(float, "Smallest headroom since that ramp")
    reset_headroom = declare_scalar(float, "Headroom before the latest reset", default=math.inf)
    reset_at = declare_scalar(float, "Time of that reset", default=-math.inf)
    dismissed_headroom = declare_scalar(float, "Headroom when a verdict dismissed a forecast", default=math.inf)


class _Line(NamedTuple):
    headroom: float  # at the latest bin
    slope: float  # loss per bin
    r_squared: float
    residual: float  # root mean square


@compile_subroutine
def _get_headroom(metric: MetricState, bin_index: int) -> float:
    """Return the headroom of a bin, counted from the Unix epoch in local time, or NaN if it has no data."""
    mean = metric.seasonality.bin_means[bin_index // PROFILE_BINS % DAILY_HISTORY_DAYS, bin_index % PROFILE_BINS]
    return float((metric.metadata.capacity - metric.preprocessing.origin - mean) * metric.metadata.fill_direction)


@compile_subroutine
def _fit_line(metric: MetricState, last_bin: int, bin_count: int) -> _Line:
    """Fit the headroom from `bin_count` bins before `last_bin` to that bin, by least squares."""
    count = age_sum = age_squares = total = squares = products = 0.0
    reference = math.nan  # subtracted, so that the sums lose no precision
    for age in range(bin_count + 1):
        headroom = _get_headroom(metric, last_bin - age)
        if not math.isnan(headroom):
            reference = headroom if count == 0 else reference
            headroom -= reference
            count, age_sum, age_squares = count + 1, age_sum + age, age_squares + age * age
            total, squares, products = total + headroom, squares + headroom * headroom, products + age * headroom
    covariance = products - age_sum * total / count
    slope = covariance / (age_squares - age_sum * age_sum / count)
    variation = squares - total * total / count
    r_squared = slope * covariance / variation if count >= _MIN_POINTS else math.nan
    residual = math.sqrt(max(variation - slope * covariance, 0.0) / count)
    return _Line(reference + (total - slope * age_sum) / count, slope, r_squared, residual)


@compile_subroutine
def _is_levelling_off(metric: MetricState, last_bin: int, part_bins: int, headroom: float, noise: float) -> bool:
    """Compare the last two parts of a window. Losses that shrink by a constant factor have a finite sum."""
    recent = _fit_line(metric, last_bin, part_bins).slope
    earlier = _fit_line(metric, last_bin - part_bins, part_bins).slope
    standard_error = noise * math.sqrt(24 / (part_bins * (part_bins + 1) * (part_bins + 2)))  # of their difference
    return recent <= 0 or recent * recent * part_bins < headroom * (earlier - recent + standard_error)


@compile_subroutine
def _fit_ramp(metric: MetricState, last_bin: int, bin_count: int, leniency: float) -> _Line:
    """Return a window's line if it is a ramp, and otherwise a line that explains nothing."""
    line, recent = _fit_line(metric, last_bin, bin_count), _fit_line(metric, last_bin, bin_count // 2)
    # To open a forecast, the data must rule out levelling off despite its noise.
    noise = 0.0 if metric.exhaustion.is_forecast else params.RAMP_STANDARD_ERRORS * line.residual
    if recent.slope > line.slope and recent.r_squared > line.r_squared:  # the window began before the ramp
        line = _Line(recent.headroom, recent.slope, line.r_squared, line.residual)
    if (
        1 - line.r_squared <= params.RAMP_MAX_UNEXPLAINED * leniency
        and line.slope * bin_count * params.RAMP_MAX_EXTRAPOLATION * leniency > max(line.headroom, 0.0)
        and not _is_levelling_off(metric, last_bin, bin_count // 2, line.headroom / leniency, noise)
        and not _is_levelling_off(metric, last_bin, bin_count // 4, line.headroom / leniency, noise)
    ):
        return line
    return _Line(0.0, 0.0, 0.0, 0.0)


@compile_subroutine
def update_exhaustion(metric: MetricState, last_bin: int, now: float) -> bool:
    """Update the forecast after `last_bin` has closed. Return whether there is one, or was one until now."""
    state, headroom = metric.exhaustion, _get_headroom(metric, last_bin)
    was_forecast = state.is_forecast
    is_disabled = metric.metadata.is_muted or metric.preprocessing.is_rate or not metric.metadata.fill_direction
    if is_disabled or math.isnan(headroom):
        is_absent = (
            now - metric.preprocessing.last_read_at > params.DEAD_METRIC_INTERVALS * metric.preprocessing.interval
        )
        if is_disabled or is_absent:
            state.is_forecast = state.is_at_risk = False
        return was_forecast != state.is_forecast
    state.max_headroom = max(state.max_headroom, headroom)
    full_headroom = params.FULL_FRACTION * max(abs(metric.metadata.capacity), state.max_headroom)
    is_full = headroom <= full_headroom
    if not is_full or math.isnan(state.full_since):
        state.full_since = now if is_full else math.nan
    if headroom > 2 * (state.dismissed_headroom + full_headroom):  # the dismissed ramp is over
        state.dismissed_headroom, state.reset_at = math.inf, now
    has_dismissal = math.isfinite(state.dismissed_headroom)
    is_dismissed = has_dismissal and (
        headroom > state.dismissed_headroom / 2 or state.dismissed_headroom <= full_headroom
    )
    state.ramp_headroom = min(state.ramp_headroom, headroom)
    if state.ramp_loss > 0 and headroom > state.ramp_headroom + params.RESET_MIN_FRACTION * state.ramp_loss:
        state.reset_headroom = math.inf if state.ramp_headroom <= 0.01 * state.max_headroom else state.ramp_headroom
        state.reset_at, state.ramp_loss, state.is_forecast = now, 0.0, False

    leniency = params.FORECAST_HYSTERESIS if state.is_forecast else 1.0
    best, best_bin_count = _Line(0.0, 0.0, 0.0, 0.0), 0
    for bin_count in _WINDOW_BINS:
        oldest, age = math.nan, bin_count
        while math.isnan(oldest) and age > max(bin_count - 4, 0):  # hourly records fill one bin in four
            oldest, age = _get_headroom(metric, last_bin - age), age - 1
        loss = oldest - headroom  # a cheap test that rules out nearly every window
        if loss > metric.metadata.min_change and loss * params.RAMP_MAX_EXTRAPOLATION * 2 * leniency > headroom:
            line = _fit_ramp(metric, last_bin, bin_count, leniency)
            if line.r_squared > best.r_squared:
                best, best_bin_count = line, bin_count

    if best_bin_count:
        slope, duration = best.slope / BIN_SECONDS, best_bin_count * BIN_SECONDS
        seconds_left = max(best.headroom / slope - BIN_SECONDS / 2, 0.0)  # a bin's mean belongs to its midpoint
        # A window that spans several resets and is still linear shows a trend on top of them.
        is_reset_recent = duration / 2 < now - state.reset_at < params.RESET_MEMORY
        is_usual = is_reset_recent and headroom > params.RESET_MARGIN * state.reset_headroom
        if seconds_left > params.CRITICAL_TIME_LEFT:  # a level that the day before reached is no news yet
            for age in range(best_bin_count + 1, min(best_bin_count + PROFILE_BINS, _WINDOW_BINS[-1])):
                is_usual |= _get_headroom(metric, last_bin - age) <= headroom
        state.ramp_duration, state.ramp_loss, state.ramp_headroom = duration, best.slope * best_bin_count, headroom
        if seconds_left <= params.FORECAST_HORIZON * leniency and (state.is_forecast or not (is_usual or is_dismissed)):
            state.is_forecast, state.confirmed_at = True, now
            state.exhausted_at, state.slope = now + seconds_left, slope
    has_filled = now - state.full_since >= params.FORECAST_MIN_TIMEOUT and state.max_headroom > 2 * full_headroom
    if has_filled and not (state.is_forecast or is_dismissed):  # it filled too fast for a ramp
        state.is_forecast, state.confirmed_at, state.exhausted_at, state.slope = True, now, state.full_since, 0.0
        state.ramp_duration = 2 * params.FORECAST_MIN_TIMEOUT
    timeout = min(state.ramp_duration, state.exhausted_at - state.confirmed_at) / params.RAMP_MAX_EXTRAPOLATION
    timeout = max(timeout, params.FORECAST_MIN_TIMEOUT)
    if now - state.confirmed_at >= timeout and not is_full:
        state.is_forecast = False
    state.is_at_risk = is_full or state.is_forecast
    return was_forecast or state.is_forecast


def set_dismissed_headroom(metrics: StructuredArray, dismissed_headroom: Float64Array) -> None:
    """Store each metric's headroom at its latest dismissed forecast, or infinity."""
    ExhaustionState.dismissed_headroom.get_column(metrics)[:] = dismissed_headroom


def resume_forecast(state: ExhaustionState) -> None:
    """Undo `end_forecast`."""
    state.is_forecast = True


def end_forecast(state: ExhaustionState) -> None:
    """End the forecast whatever the records say, as a verdict does."""
    state.is_forecast = False
