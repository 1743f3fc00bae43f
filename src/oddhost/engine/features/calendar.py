"""The host's local calendar: close each quarter hour and each day for the seasonality, trend and exhaustion."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from oddhost.core.arrays import BoolArray, Float32Array, StructuredArray
from oddhost.core.jit import compile_subroutine
from oddhost.core.time import MICROSECONDS_PER_SECOND, NEVER_US, SECONDS_PER_DAY, get_local_day_and_second
from oddhost.engine.features.acceptance import accept_lasting_levels
from oddhost.engine.features.baseline import is_level_held, shrink_accepted_shift, translate_baseline
from oddhost.engine.features.exhaustion import BIN_SECONDS, update_exhaustion
from oddhost.engine.features.scale import deseasonalize_blocks
from oddhost.engine.features.seasonality import (
    DAYS_PER_WEEK,
    PROFILE_BINS,
    TOLERANCE_BINS,
    WEEKLY_HISTORY_DAYS,
    clear_seasonal_day,
    close_bin,
    compute_median_residual,
    exclude_bins,
    forecast_day,
    get_expected_value,
    select_tolerances,
    set_day_bit,
    shift_day_masks,
    shift_seasonality,
)
from oddhost.engine.features.trend import add_daily_means, shift_daily_means
from oddhost.engine.state import State, declare_scalar, declare_table

if TYPE_CHECKING:
    from oddhost.engine.components import HostState, MetricState, MetricStates


class CalendarState(State, name="calendar"):
    """Per host."""

    day = declare_scalar(int, "Local days since the Unix epoch")
    profile_bin = declare_scalar(int, "Quarter hour of the local day")
    disabled_bins = declare_table(np.int8, TOLERANCE_BINS, "1 for half hours without tolerances, after a fault")
    normal_days = declare_table(np.int8, WEEKLY_HISTORY_DAYS, "Ring buffer with 1 for days that are labelled normal")
    flagged_days = declare_table(np.int8, PROFILE_BINS, "Bit mask of the days that had an incident, by quarter hour")


def set_seasonal_overrides(state: CalendarState, disabled_bins: BoolArray, normal_days: BoolArray) -> None:
    """Store what the verdicts say about the host's seasonality."""
    state.disabled_bins[:], state.normal_days[:] = disabled_bins, normal_days


def align_calendar(host: HostState, metrics: StructuredArray, timezone: str | None) -> None:
    """Shift the seasonal history if it was recorded in another time zone, so that each peak keeps its UTC time."""
    state = host.calendar
    if not host.clock.record_count:
        return
    day, second = get_local_day_and_second(host.clock.last_us, timezone)
    profile_bin = second * PROFILE_BINS // SECONDS_PER_DAY
    if profile_bin != state.profile_bin:
        bin_count = (day - state.day) * PROFILE_BINS + profile_bin - state.profile_bin
        shift_seasonality(metrics, bin_count, day, profile_bin)
        state.flagged_days[:] = shift_day_masks(state.flagged_days, bin_count)
        shift_daily_means(metrics, day - state.day)
        state.day, state.profile_bin = day, profile_bin


def rewind_calendar(host: HostState, timezone: str | None) -> None:
    """Go back to the day and the bin of the host's clock."""
    day, second = get_local_day_and_second(host.clock.last_us, timezone)
    host.calendar.day, host.calendar.profile_bin = day, second * PROFILE_BINS // SECONDS_PER_DAY


@compile_subroutine
def advance_calendar(
    host: HostState,
    metrics: MetricStates,
    local_time: int,
    now: float,
    sort_buffer: Float32Array,
    bin_buffer: Float32Array,
) -> bool:
    """Move to the bin and the day of `local_time`, which is in seconds since the Unix epoch on the local clock.

    Return whether a forecast of exhaustion has opened, changed or ended.
    """
    state, second_of_day = host.calendar, local_time % SECONDS_PER_DAY
    if host.clock.record_count == 0:
        state.day = local_time // SECONDS_PER_DAY
    day = max(local_time // SECONDS_PER_DAY, state.day)  # the day never goes back when the clocks do
    profile_bin = second_of_day * PROFILE_BINS // SECONDS_PER_DAY
    if day == state.day and profile_bin == state.profile_bin:
        return False
    tolerance_bin, has_forecast = profile_bin * TOLERANCE_BINS // PROFILE_BINS, False
    is_warm, last_bin = host.clock.warm_from_us != NEVER_US, state.day * PROFILE_BINS + state.profile_bin
    was_anomalous = now - host.alarm.last_anomalous_us / MICROSECONDS_PER_SECOND <= BIN_SECONDS
    set_day_bit(state.flagged_days, state.day, state.profile_bin, is_warm and (host.alarm.is_open or was_anomalous))
    for index in range(len(metrics)):
        metric = metrics[index]
        is_held = is_level_held(metric.baseline, metric.preprocessing.last_read_at)
        close_bin(metric.seasonality, state.day, state.profile_bin, is_held)
        if (
            is_warm
            and metric.preprocessing.sample_count
            and (metric.metadata.fill_direction or metric.exhaustion.is_forecast)
        ):
            has_forecast |= update_exhaustion(metric, last_bin, now)
        if day != state.day:
            _start_day(host, metric, day, second_of_day, now, sort_buffer, bin_buffer)
        select_tolerances(metric.seasonality, tolerance_bin, not state.disabled_bins[tolerance_bin])
    accept_lasting_levels(host, metrics, last_bin, now)
    state.day, state.profile_bin = day, profile_bin
    return has_forecast


@compile_subroutine
def _start_day(
    host: HostState,
    metric: MetricState,
    day: int,
    second_of_day: int,
    now: float,
    sort_buffer: Float32Array,
    bin_buffer: Float32Array,
) -> None:
    previous_day, seasonality, median = host.calendar.day, metric.seasonality, metric.scale.median
    add_daily_means(metric, previous_day, day, sort_buffer)
    for skipped_day in range(max(previous_day + 1, day - WEEKLY_HISTORY_DAYS), day):
        clear_seasonal_day(seasonality, skipped_day)
    had_profile, old_expected = seasonality.profile_days > 0, get_expected_value(seasonality, second_of_day, median)
    is_last_week_normal = host.calendar.normal_days[(day - DAYS_PER_WEEK) % WEEKLY_HISTORY_DAYS] > 0
    # A level that is only now due may yet be accepted. If it was not, the fault's first day is excluded too.
    read_at = metric.preprocessing.last_read_at  # not `now`, since a gap in the data is no part of the fault
    if is_level_held(metric.baseline, read_at - BIN_SECONDS):
        end_bin = previous_day * PROFILE_BINS + host.calendar.profile_bin + 1
        exclude_bins(
            seasonality,
            end_bin - 1 - int((read_at + host.clock.interval - metric.baseline.frozen_since) / BIN_SECONDS),
            end_bin,
        )
    forecast_day(seasonality, day, median, is_last_week_normal, host.calendar.flagged_days, sort_buffer, bin_buffer)
    if had_profile != (seasonality.profile_days > 0):
        translate_baseline(metric.baseline, get_expected_value(seasonality, second_of_day, median) - old_expected)
        if not had_profile:
            deseasonalize_blocks(host, metric, sort_buffer)
    if now < metric.baseline.shift_absorbed_at and seasonality.profile_days:
        shrink_accepted_shift(metric.baseline, compute_median_residual(seasonality, previous_day, sort_buffer))
    clear_seasonal_day(seasonality, day)
