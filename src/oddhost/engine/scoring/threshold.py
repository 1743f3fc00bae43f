"""Thresholds: how much evidence opens an incident on this host, and how large a deviation freezes a baseline.

Both kinds of evidence (evidence.py) have their own threshold, from the quartiles of their peaks in the last week.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from oddhost.core.arrays import Float32Array
from oddhost.core.jit import compile_subroutine
from oddhost.core.time import MICROSECONDS_PER_SECOND, NEVER_US
from oddhost.engine import parameters as params
from oddhost.engine.features.order_statistics import compute_quantile
from oddhost.engine.state import State, declare_scalar, declare_table

if TYPE_CHECKING:
    from oddhost.engine.components import HostState
    from oddhost.engine.scoring.evidence import Evidence

MAX_PEAKS = 56  # a week of full-length windows


class ThresholdState(State, name="threshold"):
    """Per host. The tables hold the full windows, oldest first."""

    value = declare_scalar(float, "Magnitude that opens an incident", default=params.INITIAL_THRESHOLD)
    joint_value = declare_scalar(float, "Joint evidence that does", default=params.INITIAL_JOINT_THRESHOLD)
    multiplier = declare_scalar(float, "Factor on the thresholds, from the sensitivity setting", default=1.0)
    dismissal_factor = declare_scalar(float, "Further factor, from the last week's dismissals", default=1.0)
    window_peak = declare_scalar(float, "Highest magnitude in the current window")
    joint_window_peak = declare_scalar(float, "Highest joint evidence in the current window")
    window_length = declare_scalar(int, "Records in a full window", default=params.FIRST_PEAK_WINDOW)
    window_fill = declare_scalar(int, "Records in the current window")
    peak_count = declare_scalar(int, "Full windows kept")
    peaks = declare_table(np.float32, MAX_PEAKS, "Highest magnitude of each window")
    joint_peaks = declare_table(np.float32, MAX_PEAKS, "Highest joint evidence of each window, or 0 if unknown")


def set_threshold_multiplier(state: ThresholdState, multiplier: float) -> None:
    """Apply the sensitivity setting."""
    state.multiplier = multiplier


def set_dismissal_factor(state: ThresholdState, dismissed_us: list[int], now_us: int, sensitivity: float) -> None:
    """Raise the thresholds in proportion if the last week had more false positives than `sensitivity` allows.

    `dismissed_us` are the start times of the dismissed ranges. Those in one peak window count once.
    """
    window_us = params.PEAK_WINDOW * MICROSECONDS_PER_SECOND
    windows = {time_us // window_us for time_us in dismissed_us if now_us - time_us < MAX_PEAKS * window_us}
    state.dismissal_factor = min(max(len(windows) / max(sensitivity, 1.0), 1.0), params.MAX_DISMISSAL_FACTOR)


@compile_subroutine
def get_multiplier(state: ThresholdState) -> float:
    """Return the factor on the thresholds."""
    return state.multiplier * state.dismissal_factor


@compile_subroutine
def get_volatility(state: ThresholdState) -> float:
    """Return 1 for a host on which only faults stand out, and more for one with spikes and steps on most days."""
    return max(state.value / params.VOLATILITY_START, 1.0)


@compile_subroutine
def get_acceptance_delay(state: ThresholdState, has_role: bool) -> float:
    """Return the seconds after which a frozen level may become the baseline.

    On a volatile host levels change so often that a day for each would keep it in alarm, so only a metric whose role
    is known gets the whole day.
    """
    excess = 1.0 if has_role else max(get_volatility(state) / params.VOLATILE_HOST, 1.0)
    return max(params.FREEZE_MAX_DURATION / excess**2, params.PEAK_WINDOW)


@compile_subroutine
def get_freeze_threshold(state: ThresholdState) -> float:
    """Return the sustained deviation, in scales, that freezes a baseline."""
    return params.CALM_FREEZE_THRESHOLD + max(state.value - params.VOLATILITY_START, 0.0)


@compile_subroutine
def update_threshold(host: HostState, evidence: Evidence, sort_buffer: Float32Array) -> None:
    """Learn from a record's evidence."""
    state, clock = host.threshold, host.clock
    magnitude, has_frozen_metric = math.sqrt(evidence.energy), evidence.max_freeze_level > 0
    # A new host has so few peaks that a bad half hour would set its threshold, and hide the faults that follow.
    is_warm = clock.warm_from_us != NEVER_US
    is_young = not is_warm or clock.last_us - clock.warm_from_us < params.YOUNG_HOST_DURATION * MICROSECONDS_PER_SECOND
    is_anomalous = has_frozen_metric or magnitude >= state.value or evidence.joint >= state.joint_value
    # A fault that is held for days would fill the week's peaks.
    is_held = clock.last_us / MICROSECONDS_PER_SECOND - host.baseline.held_at < params.HOLD_DELAY - 0.5
    if clock.record_count > params.WARM_UP_RECORDS // 2 and not (is_held or (is_young and is_warm and is_anomalous)):
        state.window_peak = max(state.window_peak, magnitude)
        state.joint_window_peak = max(state.joint_window_peak, evidence.joint)
        state.window_fill += 1
        if state.window_fill >= state.window_length:
            _store_window(state)
            _estimate_thresholds(state, clock.interval, is_young, sort_buffer)
            _lengthen_windows(state, clock.interval)


@compile_subroutine
def _store_window(state: ThresholdState) -> None:
    peaks, joint_peaks = state.peaks, state.joint_peaks
    if state.peak_count == MAX_PEAKS:
        state.peak_count -= 1
        for index in range(MAX_PEAKS - 1):
            peaks[index], joint_peaks[index] = peaks[index + 1], joint_peaks[index + 1]
    peaks[state.peak_count], joint_peaks[state.peak_count] = state.window_peak, state.joint_window_peak
    state.peak_count += 1
    state.window_peak, state.joint_window_peak, state.window_fill = 0.0, 0.0, 0


@compile_subroutine
def _lengthen_windows(state: ThresholdState, interval: float) -> None:
    """Merge a full table's windows in pairs. The last step may be less than a doubling, to end at `PEAK_WINDOW`."""
    full_length = round(params.PEAK_WINDOW / interval)
    if state.peak_count == MAX_PEAKS and state.window_length < params.PEAK_WINDOW_REACHED * full_length:
        for table in (state.peaks, state.joint_peaks):
            for pair in range(MAX_PEAKS // 2):
                table[pair] = max(table[2 * pair], table[2 * pair + 1])
        state.peak_count, state.window_length = MAX_PEAKS // 2, min(2 * state.window_length, full_length)


@compile_subroutine
def _estimate_thresholds(state: ThresholdState, interval: float, is_young: bool, sort_buffer: Float32Array) -> None:
    count, noise = state.peak_count, params.NOISE_DEVIATION
    if count < params.MIN_PEAKS:
        return
    # Short windows have lower peaks.
    growth = max(params.PEAK_WINDOW / (state.window_length * interval), 1.0) ** params.PEAK_WINDOW_POWER
    # The magnitude's threshold goes past the tail of its peaks. A young host's few peaks show no tail.
    lower = compute_quantile(state.peaks, count, 0.5 if is_young else 0.25, sort_buffer)
    upper = compute_quantile(state.peaks, count, 0.5 if is_young else 0.75, sort_buffer)
    dispersion = (math.hypot(upper, noise) / math.hypot(lower, noise)) ** params.PEAK_DISPERSION_POWER
    tail = math.hypot(growth * upper, noise) * min(dispersion, params.MAX_DISPERSION_FACTOR)
    state.value = max(params.MIN_THRESHOLD, tail) * (1 + params.SMALL_SAMPLE_PEAKS / count)
    # Where joint peaks are high, many of them are faults, so their threshold rises less than in proportion.
    first = 0
    while first < count and state.joint_peaks[first] == 0:
        first += 1
    if count - first >= params.MIN_PEAKS:
        peak = growth * compute_quantile(state.joint_peaks[first:], count - first, 0.75, sort_buffer)
        margin = 1 + params.SMALL_SAMPLE_PEAKS / (count - first)
        estimate = params.JOINT_THRESHOLD_GAIN * peak**params.JOINT_THRESHOLD_POWER
        state.joint_value = max(params.MIN_JOINT_THRESHOLD, estimate) * margin
