"""Seasonality: what a metric usually does at this time of day, and on this day of the week.

At each local midnight the past days become today's forecast. It has a *profile* of expected values, and *tolerances*
above and below it at the times when something, such as a nightly job or a weekend, has recurred often enough.
Minima are stored negated, so that both sides are handled alike.

Faults stay out of the profile in two ways. A bin in which the host had an incident is *flagged*: where too few other
days outvote it, it counts only if it recurs on most. A bin of a fault that is held beyond a day is *excluded*, and
counts as its expected value.
"""

import math

import numpy as np

from oddhost.core.arrays import Float32Array, Int8Array, StructuredArray
from oddhost.core.jit import compile_subroutine
from oddhost.core.time import SECONDS_PER_DAY
from oddhost.engine import parameters as params
from oddhost.engine.features.order_statistics import compute_quantile, insert_sorted, interpolate_quantile
from oddhost.engine.state import State, declare_scalar, declare_table

DAYS_PER_WEEK = 7
DAILY_HISTORY_DAYS, WEEKLY_HISTORY_DAYS = 7, 14
PROFILE_BINS, TOLERANCE_BINS, WEEKLY_BINS = 96, 48, 12  # a day in quarter hours, half hours and two hours
UPPER, LOWER = 0, 1


class SeasonalityState(State, name="seasonality"):
    """Per metric. History tables are ring buffers by day, with NaN where there was no data."""

    profile_days = declare_scalar(int, "Days behind the profile, or 0 if there is none")
    upper_tolerance = declare_scalar(float, "Dead band above the profile in the current bin")
    lower_tolerance = declare_scalar(float, "Dead band below the profile in the current bin")
    last_value = declare_scalar(float, "The previous value, for the median filter")
    second_last_value = declare_scalar(float, "The value before that")
    bin_sum = declare_scalar(float, "Sum of the values in the current profile bin")
    bin_count = declare_scalar(float, "Number of those values")
    bin_max = declare_scalar(float, "Largest filtered value in the bin")
    bin_negated_min = declare_scalar(float, "Smallest filtered value in the bin, negated")
    bin_max_rise = declare_scalar(float, "Largest excess over the expected value in the bin")
    bin_max_fall = declare_scalar(float, "Largest shortfall below the expected value in the bin")
    profile = declare_table(np.float32, PROFILE_BINS, "Today's expected value by bin: the median of past days")
    tolerances = declare_table(np.float32, (2, TOLERANCE_BINS), "Today's dead bands by side and bin")
    bin_means = declare_table(np.float32, (DAILY_HISTORY_DAYS, PROFILE_BINS), "Mean value by day and bin")
    excluded_days = declare_table(np.int8, PROFILE_BINS, "Bit mask of the excluded rows of bin_means, by bin")
    extremes = declare_table(np.float32, (2, DAILY_HISTORY_DAYS, TOLERANCE_BINS), "Extreme value by side, day and bin")
    weekly_extremes = declare_table(
        np.float32, (2, WEEKLY_HISTORY_DAYS, WEEKLY_BINS), "Extreme residual by side, day and bin"
    )


@compile_subroutine
def reset_seasonality(state: SeasonalityState) -> None:
    """Discard the history."""
    state.profile_days = 0
    state.last_value = state.second_last_value = state.upper_tolerance = state.lower_tolerance = 0.0
    for side in range(2):
        for index in range(TOLERANCE_BINS):
            state.tolerances[side, index] = 0.0
    _start_bin(state)
    for day in range(WEEKLY_HISTORY_DAYS):
        clear_seasonal_day(state, day)


@compile_subroutine
def get_expected_value(state: SeasonalityState, second_of_day: float, median: float) -> float:
    """Interpolate the profile. Without one, the expected value is `median`."""
    if state.profile_days == 0:
        return median
    position = second_of_day * (PROFILE_BINS / SECONDS_PER_DAY) + 0.5  # a bin's mean belongs to its midpoint
    index = int(position)
    before, after = state.profile[max(index - 1, 0)], state.profile[min(index, PROFILE_BINS - 1)]
    return float(before + (position - index) * (after - before))


@compile_subroutine
def subtract_tolerance(state: SeasonalityState, residual: float) -> float:
    """Return the part of `residual` outside the current dead band."""
    return residual - min(max(residual, -state.lower_tolerance), state.upper_tolerance)


@compile_subroutine
def update_seasonality(state: SeasonalityState, value: float, expected: float, interval: float) -> None:
    """Add a value to the current bin."""
    last, second_last = state.last_value, state.second_last_value
    state.second_last_value, state.last_value = last, value
    filtered = value
    if interval <= params.MEDIAN_FILTER_MAX_INTERVAL:  # a spike of one short record must not be learned as a job
        filtered = max(min(value, last), min(max(value, last), second_last))
    state.bin_sum += value
    state.bin_count += 1
    state.bin_max = max(state.bin_max, filtered)
    state.bin_negated_min = max(state.bin_negated_min, -filtered)
    state.bin_max_rise = max(state.bin_max_rise, filtered - expected)
    state.bin_max_fall = max(state.bin_max_fall, expected - filtered)


@compile_subroutine
def _start_bin(state: SeasonalityState) -> None:
    state.bin_sum = state.bin_count = 0.0
    state.bin_max = state.bin_negated_min = state.bin_max_rise = state.bin_max_fall = -math.inf


@compile_subroutine
def _max_ignoring_nan(first: float, second: float) -> float:
    return first if first > second or math.isnan(second) else second


@compile_subroutine
def set_day_bit(masks: Int8Array, day: int, profile_bin: int, is_set: bool) -> None:
    """Set or clear the bit of `day` in `masks`, which has a bit for each row of the daily history by bin."""
    row = day % DAILY_HISTORY_DAYS
    masks[profile_bin] = masks[profile_bin] & ~(1 << row) | is_set << row


@compile_subroutine
def close_bin(state: SeasonalityState, day: int, profile_bin: int, is_excluded: bool) -> None:
    """Write the current quarter hour to the history."""
    if state.bin_count == 0:
        return
    row, index, extremes = day % DAILY_HISTORY_DAYS, profile_bin * TOLERANCE_BINS // PROFILE_BINS, state.extremes
    state.bin_means[row, profile_bin] = state.bin_sum / state.bin_count
    set_day_bit(state.excluded_days, day, profile_bin, is_excluded)
    extremes[UPPER, row, index] = _max_ignoring_nan(extremes[UPPER, row, index], state.bin_max)
    extremes[LOWER, row, index] = _max_ignoring_nan(extremes[LOWER, row, index], state.bin_negated_min)
    if state.profile_days and not is_excluded:
        row, index, weekly = day % WEEKLY_HISTORY_DAYS, profile_bin * WEEKLY_BINS // PROFILE_BINS, state.weekly_extremes
        weekly[UPPER, row, index] = _max_ignoring_nan(weekly[UPPER, row, index], state.bin_max_rise)
        weekly[LOWER, row, index] = _max_ignoring_nan(weekly[LOWER, row, index], state.bin_max_fall)
    _start_bin(state)


@compile_subroutine
def select_tolerances(state: SeasonalityState, tolerance_bin: int, is_enabled: bool) -> None:
    """Make a bin's dead band the current one."""
    state.upper_tolerance = state.tolerances[UPPER, tolerance_bin] * is_enabled
    state.lower_tolerance = state.tolerances[LOWER, tolerance_bin] * is_enabled


@compile_subroutine
def clear_seasonal_day(state: SeasonalityState, day: int) -> None:
    """Clear the history rows that `day` will fill."""
    for index in range(PROFILE_BINS):
        state.bin_means[day % DAILY_HISTORY_DAYS, index] = math.nan
        set_day_bit(state.excluded_days, day, index, False)
    for side in range(2):
        for index in range(TOLERANCE_BINS):
            state.extremes[side, day % DAILY_HISTORY_DAYS, index] = math.nan
        for index in range(WEEKLY_BINS):
            state.weekly_extremes[side, day % WEEKLY_HISTORY_DAYS, index] = math.nan


@compile_subroutine
def forecast_day(
    state: SeasonalityState,
    day: int,
    median: float,
    is_last_week_normal: bool,
    flagged_days: Int8Array,
    sort_buffer: Float32Array,
    bin_buffer: Float32Array,
) -> None:
    """Compute the profile and the tolerances of `day` from the days before it."""
    _forecast_profile(state, flagged_days, sort_buffer)
    for side in range(2):
        if state.profile_days:
            _set_daily_tolerances(state, side, day, median, sort_buffer, bin_buffer)
            _add_weekly_tolerances(state, side, day, is_last_week_normal, sort_buffer, bin_buffer)
        else:
            for index in range(TOLERANCE_BINS):
                state.tolerances[side, index] = 0.0


@compile_subroutine
def compute_median_residual(state: SeasonalityState, day: int, sort_buffer: Float32Array) -> float:
    """Return the median distance of a past day from the current profile, or NaN if that day has no data."""
    count = 0
    for index in range(PROFILE_BINS):
        residual = state.bin_means[day % DAILY_HISTORY_DAYS, index] - state.profile[index]
        count = insert_sorted(sort_buffer, count, residual)
    return interpolate_quantile(sort_buffer, count, 0.5)


@compile_subroutine
def _forecast_bin(state: SeasonalityState, index: int, flagged_mask: int, sort_buffer: Float32Array) -> float:
    """Return the median of a bin over the past days, or NaN if none of them counts."""
    previous = state.profile[index] if state.profile_days else math.nan
    day_count = flagged_count = count = 0
    for row in range(DAILY_HISTORY_DAYS):
        if not math.isnan(state.bin_means[row, index]):
            day_count += 1
            flagged_count += (flagged_mask & ~state.excluded_days[index]) >> row & 1
    is_recurring = flagged_count > max(day_count / 2, 1)
    if is_recurring or flagged_count < day_count / 2:
        flagged_mask = 0
    for row in range(DAILY_HISTORY_DAYS):
        mean = state.bin_means[row, index]
        if state.excluded_days[index] >> row & 1 and not math.isnan(mean):
            count = insert_sorted(sort_buffer, count, previous)
        elif not flagged_mask >> row & 1:
            count = insert_sorted(sort_buffer, count, mean)
    if is_recurring and count % 2 == 0:  # the incidents may have been unrelated, so the old profile breaks the tie
        count = insert_sorted(sort_buffer, count, previous)
    return interpolate_quantile(sort_buffer, count, 0.5)


@compile_subroutine
def _forecast_profile(state: SeasonalityState, flagged_days: Int8Array, sort_buffer: Float32Array) -> None:
    profile, known_bin_count, value_count, last_known, has_exclusion = state.profile, 0, 0, -1, False
    for index in range(PROFILE_BINS):
        profile[index] = _forecast_bin(state, index, flagged_days[index], sort_buffer)
        last_known, is_known = last_known if math.isnan(profile[index]) else index, False
        for row in range(DAILY_HISTORY_DAYS):
            if not math.isnan(state.bin_means[row, index]):
                is_excluded = state.excluded_days[index] >> row & 1 > 0
                is_known, has_exclusion, value_count = (
                    True,
                    has_exclusion or is_excluded,
                    value_count + (not is_excluded),
                )
        known_bin_count += is_known
    if known_bin_count < params.PROFILE_MIN_BINS or last_known < 0:
        state.profile_days = 0
        return
    state.profile_days = max(value_count // known_bin_count, state.profile_days * has_exclusion, 1)
    previous = last_known - PROFILE_BINS  # interpolate across gaps, including the one across midnight
    for index in range(PROFILE_BINS):
        if not math.isnan(profile[index]):
            start = profile[previous % PROFILE_BINS]
            for gap in range(previous + 1, index):
                profile[gap % PROFILE_BINS] = start + (profile[index] - start) * (gap - previous) / (index - previous)
            previous = index


@compile_subroutine
def _set_daily_tolerances(
    state: SeasonalityState, side: int, day: int, median: float, sort_buffer: Float32Array, excesses: Float32Array
) -> None:
    """Tolerate what most days reached within half an hour of each bin."""
    extremes, sign, bin_ratio = state.extremes, 1 - 2 * side, PROFILE_BINS // TOLERANCE_BINS
    for index in range(TOLERANCE_BINS):
        count = 0
        for past_day in range(day - DAILY_HISTORY_DAYS, day):
            peak = math.nan
            for neighbour in range(index - 1, index + 2):
                neighbour_day = past_day + neighbour // TOLERANCE_BINS
                row, column = neighbour_day % DAILY_HISTORY_DAYS, neighbour % TOLERANCE_BINS
                excluded_mask = state.excluded_days[column * bin_ratio] | state.excluded_days[column * bin_ratio + 1]
                # The two ends of the ring buffer are a week apart, and so no neighbours.
                if day - DAILY_HISTORY_DAYS <= neighbour_day < day and not excluded_mask >> row & 1:
                    peak = _max_ignoring_nan(peak, extremes[side, row, column])
            count = insert_sorted(sort_buffer, count, peak)
        if count < 2:
            excesses[index] = math.nan
            continue
        expected = math.inf
        for profile_bin in range(index * bin_ratio - 1, (index + 1) * bin_ratio + 1):  # all that are interpolated
            expected = min(expected, sign * state.profile[profile_bin % PROFILE_BINS])
        typical = sort_buffer[int((count - 1) * params.TOLERANCE_TYPICAL_QUANTILE)]
        # The job's size varies up to its second largest peak, unless that is far enough above to be a fault.
        max_variation = (params.TOLERANCE_MARGIN - 1) * abs(typical - sign * median)
        variation = min(params.TOLERANCE_MARGIN * (sort_buffer[count - 2] - typical), max_variation)
        excesses[index] = typical + variation - expected
    # Noise and the profile's slope give some excess in every bin. Only what stands out from that is an event.
    noise = params.TOLERANCE_NOISE_FACTOR * max(compute_quantile(excesses, TOLERANCE_BINS, 0.5, sort_buffer), 0.0)
    for index in range(TOLERANCE_BINS):
        if excesses[index] > noise:
            discount = params.TOLERANCE_NOISE_DISCOUNT * noise
            state.tolerances[side, index] = params.TOLERANCE_MARGIN * excesses[index] - discount
        elif not (math.isnan(excesses[index]) and state.excluded_days[index * bin_ratio]):  # outlast a long fault
            state.tolerances[side, index] = 0.0


@compile_subroutine
def _add_weekly_tolerances(
    state: SeasonalityState,
    side: int,
    day: int,
    is_last_week_normal: bool,
    sort_buffer: Float32Array,
    daily_medians: Float32Array,
) -> None:
    """Tolerate the residuals that this weekday had in both of the last two weeks, or in one that is labelled normal."""
    weekly = state.weekly_extremes
    for row in range(WEEKLY_HISTORY_DAYS):
        daily_medians[row] = compute_quantile(weekly[side, row], WEEKLY_BINS, 0.5, sort_buffer)
    noise = max(compute_quantile(daily_medians, WEEKLY_HISTORY_DAYS, 0.5, sort_buffer), 0.0)
    last_row = (day - DAYS_PER_WEEK) % WEEKLY_HISTORY_DAYS
    older_row = last_row if is_last_week_normal else day % WEEKLY_HISTORY_DAYS
    for index in range(TOLERANCE_BINS):
        earlier = max(index - 1, 0) * WEEKLY_BINS // TOLERANCE_BINS
        later = min(index + 1, TOLERANCE_BINS - 1) * WEEKLY_BINS // TOLERANCE_BINS
        last = _max_ignoring_nan(weekly[side, last_row, earlier], weekly[side, last_row, later])
        older = _max_ignoring_nan(weekly[side, older_row, earlier], weekly[side, older_row, later])
        if last > noise and older > noise:
            tolerance = params.TOLERANCE_MARGIN * (min(last, older) - noise)
            state.tolerances[side, index] = max(state.tolerances[side, index], tolerance)


@compile_subroutine
def exclude_bins(state: SeasonalityState, first_bin: int, end_bin: int) -> None:
    """Exclude the bins from `first_bin` to before `end_bin`, which are counted from the Unix epoch in local time."""
    for index in range(max(first_bin, end_bin - DAILY_HISTORY_DAYS * PROFILE_BINS), end_bin):
        set_day_bit(state.excluded_days, index // PROFILE_BINS, index % PROFILE_BINS, True)


def shift_day_masks(masks: Int8Array, bin_count: int) -> Int8Array:
    """Return `masks` with every bit `bin_count` profile bins later."""
    bits = np.unpackbits(masks.astype(np.uint8)[..., None, :], axis=-2, count=DAILY_HISTORY_DAYS, bitorder="little")
    timeline = np.roll(bits.reshape(*masks.shape[:-1], DAILY_HISTORY_DAYS * PROFILE_BINS), bin_count, axis=-1)
    return np.packbits(timeline.reshape(bits.shape), axis=-2, bitorder="little")[..., 0, :].astype(np.int8)


def shift_seasonality(metrics: StructuredArray, bin_count: int, day: int, profile_bin: int) -> None:
    """Move the forecast and the history later by `bin_count` profile bins, to end at `profile_bin` of `day`."""
    excluded_days = SeasonalityState.excluded_days.get_column(metrics)
    excluded_days[:] = shift_day_masks(excluded_days, bin_count)
    for field in (SeasonalityState.profile, SeasonalityState.tolerances):
        table = field.get_column(metrics)
        table[:] = _roll_bins(table, bin_count * table.shape[-1] / PROFILE_BINS)
    for field in (SeasonalityState.bin_means, SeasonalityState.extremes, SeasonalityState.weekly_extremes):
        table = field.get_column(metrics)
        day_count, bins_per_day = table.shape[-2:]
        timeline = table.reshape(*table.shape[:-2], day_count * bins_per_day)
        table[:] = _roll_bins(timeline, bin_count * bins_per_day / PROFILE_BINS).reshape(table.shape)
        table[..., day % day_count, profile_bin * bins_per_day // PROFILE_BINS + 1 :] = np.nan


def _roll_bins(table: Float32Array, shift: float) -> Float32Array:
    """Rotate the last axis. After a fractional `shift`, a bin takes the larger of the two that it overlaps."""
    return np.fmax(np.roll(table, math.floor(shift), axis=-1), np.roll(table, math.ceil(shift), axis=-1))
