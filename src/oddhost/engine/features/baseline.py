"""Baseline: track a metric's level, and measure how far each value is from it.

The residual is the value less the seasonal profile. Three EWMAs follow it, and give three deviations:

- The *fast* deviation is from the last few records. It sees spikes and edges.
- The *medium* deviation is from the last few dozen. It sees the start of a fault, and fades as the EWMA catches up.
- The *sustained* deviation is from the slow EWMA, of the last hours. It sees a fault that continues.

At a large sustained deviation the slow EWMA is *frozen*, so that a long fault is not learned. It stays so until the
metric recovers, or until its level is accepted (acceptance.py). A verdict can *rebaseline* a frozen metric, which is
then measured from its new level.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from oddhost.core.arrays import BoolArray, Int64Array, StructuredArray
from oddhost.core.jit import compile_subroutine, inline_subroutine
from oddhost.core.time import SECONDS_PER_DAY
from oddhost.engine import parameters as params
from oddhost.engine.features.seasonality import DAILY_HISTORY_DAYS, subtract_tolerance
from oddhost.engine.state import State, declare_scalar

if TYPE_CHECKING:
    from oddhost.engine.components import HostState, MetricState

_NEGLIGIBLE_SCALES = 1e-9
_PROFILE_SECONDS = DAILY_HISTORY_DAYS * SECONDS_PER_DAY


class BaselineState(State, name="baseline"):
    """Per metric. Levels are residuals, in the metric's unit."""

    is_frozen = declare_scalar(bool, "The slow EWMA is not being updated")
    is_rebaselined = declare_scalar(bool, "A verdict has accepted the frozen level")
    has_reverted = declare_scalar(bool, "The metric has left that level for its old one")
    confirmed_direction = declare_scalar(int, "Sign of its deviation in the open incident if that is confirmed, else 0")
    ewma_fast = declare_scalar(float, "EWMA of the residual over a few records")
    ewma_medium = declare_scalar(float, "EWMA of the residual over a few dozen records")
    ewma_slow = declare_scalar(float, "EWMA of the residual over hours")
    ewma_raw = declare_scalar(float, "Medium EWMA of the value itself, for use until the profile is trusted")
    medium_deviation = declare_scalar(float, "Smoothed distance from the medium EWMA")
    sustained_deviation = declare_scalar(float, "Smoothed distance from the slow EWMA")
    recent_variance = declare_scalar(float, "EWMA of the squared medium deviation")
    frozen_since = declare_scalar(float, "Start of the freeze, moved forward by gaps in the data")
    frozen_level = declare_scalar(float, "Level during the freeze")
    frozen_variance = declare_scalar(float, "Variance around that level")
    onset_step = declare_scalar(float, "Step that began the freeze if the metric had no profile then, else 0")
    rebaselined_level = declare_scalar(float, "Level that a verdict accepted")
    rebaselined_deviation = declare_scalar(float, "Smoothed distance from that level")
    accepted_shift = declare_scalar(float, "Level that was accepted because it lasted, as far as it still does")
    shift_absorbed_at = declare_scalar(float, "Time by which the profile includes that shift")


class HostBaselineState(State, name="baseline"):
    """Per host. The flags describe the current record."""

    adaptive_alpha = declare_scalar(float, "Alpha of ADAPTIVE_HALF_LIFE at the host's interval")
    slow_alpha = declare_scalar(float, "Alpha of SLOW_HALF_LIFE at the host's interval")
    held_at = declare_scalar(float, "Time at which some frozen level last could not be accepted", default=-math.inf)
    has_accepted_level = declare_scalar(bool, "Some metric's freeze ended because its level lasted")
    has_reversion = declare_scalar(bool, "Some rebaselined metric returned to its old level")


class Deviations(NamedTuple):
    """One value's deviations before smoothing, in the metric's unit."""

    residual: float
    fast: float
    medium: float
    sustained: float
    is_shifted: bool  # an accepted shift has not reached the profile yet
    is_settled: bool  # the profile can be trusted


@compile_subroutine
def min_by_magnitude(first: float, second: float) -> float:
    """Return the argument that is closer to 0."""
    return first if abs(first) < abs(second) else second


@compile_subroutine
def clip_magnitude(value: float, limit: float) -> float:
    """Clip `value` to the range from `-limit` to `limit`."""
    return min(max(value, -limit), limit)


@inline_subroutine
def compute_deviations(metric: MetricState, value: float, expected: float, now: float) -> Deviations:
    """Measure `value`, which is relative to the metric's origin, against the baseline. Changes no state."""
    state, seasonality, scale = metric.baseline, metric.seasonality, metric.scale
    is_shifted = now < state.shift_absorbed_at
    is_settled = seasonality.profile_days >= params.PROFILE_SETTLED_DAYS and not is_shifted
    residual = value - expected
    # Being at the profile is as normal as being at the slow EWMA, and a return to either is no sudden event.
    sustained = subtract_tolerance(seasonality, residual - state.ewma_slow)
    if seasonality.profile_days or not state.is_frozen:  # a new metric's median follows a long fault
        sustained = min_by_magnitude(sustained, subtract_tolerance(seasonality, residual))
    if is_shifted:  # the slow EWMA leaves an accepted level whenever the metric does, however briefly
        sustained = min_by_magnitude(sustained, subtract_tolerance(seasonality, residual - state.accepted_shift))
    medium = min_by_magnitude(residual - state.ewma_medium, params.MEDIUM_DEVIATION_BOUND * sustained)
    if not is_settled:  # the profile may jump by itself, so the value has to move too
        medium = min_by_magnitude(medium, params.MEDIUM_DEVIATION_BOUND * (value - state.ewma_raw))
    has_vanished = metric.preprocessing.origin + value < params.VANISHED_FRACTION * scale.floor
    if has_vanished and scale.floor > 0 and sustained < 0 and not (is_shifted and state.accepted_shift < 0):
        # Traffic that never stops has stopped. That counts as much at night as it would at the peak.
        weight = max(scale.ceiling / max(-sustained, params.VANISHED_FRACTION * scale.ceiling), 1.0)
        sustained, medium = weight * sustained, weight * min(medium, 0.0)
    return Deviations(residual, residual - state.ewma_fast, medium, sustained, is_shifted, is_settled)


@inline_subroutine
def update_baseline(
    host: HostState, metric: MetricState, value: float, deviations: Deviations, freeze_limit: float, now: float
) -> float:
    """Learn from a value, and return its sustained deviation from the nearest accepted level.

    `freeze_limit` is the sustained deviation, in the metric's unit, at which the slow EWMA freezes.
    """
    state, sustained = metric.baseline, deviations.sustained
    memory_clip = params.SUSTAINED_MEMORY_CLIP * freeze_limit
    state.medium_deviation = _smooth_deviation(state.medium_deviation, deviations.medium, memory_clip)
    state.sustained_deviation = _smooth_deviation(state.sustained_deviation, sustained, memory_clip)
    is_brief = state.is_frozen and now - state.frozen_since < params.BRIEF_FREEZE_DURATION
    has_dropped = abs(sustained) < min(freeze_limit, abs(state.sustained_deviation)) * params.FREEZE_EXIT
    if is_brief and has_dropped and host.clock.interval < params.SHORT_INTERVAL:
        # The metric recovered in one step, so its deviations need not fade through the EWMAs.
        state.sustained_deviation, state.ewma_raw = sustained, value
        state.medium_deviation = min_by_magnitude(deviations.medium, sustained)
    if state.is_rebaselined:
        distance = _update_rebaselined_level(host, metric, deviations.residual, freeze_limit)
        sustained = min_by_magnitude(sustained, distance)
        state.rebaselined_deviation = _smooth_deviation(state.rebaselined_deviation, sustained, memory_clip)
    _update_freeze(host, metric, deviations, freeze_limit, now)
    _update_ewmas(host, metric, value, deviations.residual, freeze_limit, deviations.is_settled)
    return sustained


@compile_subroutine
def _smooth_deviation(previous: float, deviation: float, memory_clip: float) -> float:
    """Update an EWMA whose memory is clipped, so that it settles within a few records after a fault of any size."""
    previous = clip_magnitude(previous, max(memory_clip, abs(deviation)))
    return previous + params.SMOOTHING_ALPHA * (deviation - previous)


@compile_subroutine
def _update_rebaselined_level(host: HostState, metric: MetricState, residual: float, freeze_limit: float) -> float:
    """Follow a level that a verdict accepted, and return the distance from it. Its noise may have grown with it."""
    state = metric.baseline
    growth = max(math.sqrt(state.frozen_variance) / metric.scale.medium_scale, 1.0)
    distance = residual - state.rebaselined_level
    if abs(state.rebaselined_deviation) < freeze_limit:
        state.rebaselined_level += host.baseline.adaptive_alpha * clip_magnitude(distance, freeze_limit * growth)
    return distance / growth


@inline_subroutine
def _update_freeze(
    host: HostState, metric: MetricState, deviations: Deviations, freeze_limit: float, now: float
) -> None:
    state, exit_limit = metric.baseline, freeze_limit * params.FREEZE_EXIT
    if state.is_frozen and state.onset_step:
        _follow_onset(host, state, deviations.residual, now)
    distance = abs(state.sustained_deviation)
    if not state.is_frozen:
        if state.sustained_deviation * state.confirmed_direction > exit_limit or (
            distance > freeze_limit
            and state.sustained_deviation * metric.metadata.benign_direction <= 0
            and (deviations.is_settled or abs(state.medium_deviation) > exit_limit)
        ):
            state.is_frozen, state.has_reverted = True, False
            if not state.confirmed_direction:  # a faint confirmed fault freezes on and off
                state.frozen_since = now
            state.frozen_level = state.ewma_slow + state.sustained_deviation
            state.frozen_variance = metric.scale.medium_scale**2
            state.onset_step = 0.0 if metric.seasonality.profile_days else deviations.sustained
    elif distance < exit_limit:
        if state.is_rebaselined:  # the verdict was about a transient, so it becomes a suppression rule
            state.has_reverted = host.baseline.has_reversion = True
        state.is_frozen = state.is_rebaselined = False
        state.ewma_medium = state.ewma_fast = state.ewma_slow
        state.medium_deviation = min_by_magnitude(state.medium_deviation, state.sustained_deviation)


@compile_subroutine
def _follow_onset(host: HostState, state: BaselineState, residual: float, now: float) -> None:
    """Take a step back of about the onset's size as the recovery, wherever the unknown daily curve has led since."""
    offset = state.frozen_level - state.ewma_slow
    if now - state.frozen_since < params.FREEZE_OPENING_RECORDS * host.clock.interval:
        state.onset_step = offset if abs(offset) > abs(state.onset_step) else state.onset_step
        return
    step_back = (state.frozen_level - residual) * math.copysign(1.0, state.onset_step)
    if step_back > max(
        params.FREEZE_EXIT * abs(state.onset_step), params.FROZEN_JUMP * math.sqrt(state.frozen_variance)
    ):
        state.ewma_slow, state.sustained_deviation = residual, 0.0


@compile_subroutine
def is_freeze_overdue(state: BaselineState, now: float, duration: float) -> bool:
    """Return whether the metric has been frozen for `duration` seconds."""
    return state.is_frozen and now - state.frozen_since >= duration


@compile_subroutine
def is_level_held(state: BaselineState, now: float) -> bool:
    """Return whether the metric's fault has outlasted `FREEZE_MAX_DURATION`, so that nothing may be learned from it."""
    is_in_fault = state.is_frozen or state.confirmed_direction != 0
    return is_in_fault and not state.is_rebaselined and now - state.frozen_since >= params.FREEZE_MAX_DURATION


@compile_subroutine
def accept_level(state: BaselineState, now: float) -> None:
    """End a freeze by making its level the baseline."""
    state.is_frozen = state.is_rebaselined = False
    state.ewma_slow = state.ewma_medium = state.accepted_shift = state.frozen_level
    state.shift_absorbed_at = now + _PROFILE_SECONDS
    state.medium_deviation = state.sustained_deviation = 0.0


@compile_subroutine
def mark_level_accepted(state: HostBaselineState) -> None:
    """Note that a level of the open incident became the baseline in the current record."""
    state.has_accepted_level = True


@compile_subroutine
def mark_level_held(state: HostBaselineState, now: float) -> None:
    """Note that a frozen level cannot be accepted at `now`."""
    state.held_at = now


def get_acceptance_time(state: BaselineState) -> float:
    """Return the time at which the metric's latest level was accepted, or minus infinity."""
    return state.shift_absorbed_at - _PROFILE_SECONDS


@compile_subroutine
def shrink_accepted_shift(state: BaselineState, daily_residual: float) -> None:
    """Drop the part of the accepted shift that the profile has learned, or that the metric has given up."""
    if not math.isnan(daily_residual):
        is_same_side = daily_residual * state.accepted_shift > 0
        state.accepted_shift = min_by_magnitude(state.accepted_shift, daily_residual) * is_same_side


def revoke_acceptance(state: BaselineState, noise: float) -> bool:
    """Freeze the metric again if it is still at its accepted level and off its profile. Return whether it is."""
    if abs(state.accepted_shift) <= noise or state.ewma_fast / state.accepted_shift < params.FREEZE_EXIT:
        return False
    state.is_frozen, state.frozen_since = True, get_acceptance_time(state) - params.FREEZE_MAX_DURATION
    state.frozen_level = state.sustained_deviation = state.ewma_fast
    state.ewma_slow, state.shift_absorbed_at = 0.0, -math.inf
    return True


@inline_subroutine
def _update_ewmas(
    host: HostState, metric: MetricState, value: float, residual: float, freeze_limit: float, is_settled: bool
) -> None:
    """Update the levels. Without a trusted profile, they must be fast enough to follow the daily curve."""
    state, scale = metric.baseline, metric.scale
    if not state.is_frozen:  # EWMAs that followed an excursion are reset once the metric is back
        max_lag = max(params.FREEZE_EXIT * freeze_limit, params.RESET_RATIO * abs(residual - state.ewma_slow))
        if abs(state.ewma_medium - state.ewma_slow) > max_lag:
            state.ewma_medium = state.ewma_fast = state.ewma_slow
        if abs(state.ewma_slow) > max(freeze_limit, params.RESET_RATIO * abs(residual)):
            state.ewma_slow = state.ewma_medium = state.ewma_fast = 0.0
    raw_alpha = max(host.baseline.adaptive_alpha, params.MEDIUM_ALPHA)
    medium_alpha = params.MEDIUM_ALPHA if metric.seasonality.profile_days else raw_alpha
    state.ewma_fast += params.FAST_ALPHA * (residual - state.ewma_fast)
    state.ewma_medium += medium_alpha * (residual - state.ewma_medium)
    state.ewma_raw += raw_alpha * (value - state.ewma_raw)
    if state.is_frozen:
        step, noise = residual - state.frozen_level, math.sqrt(state.frozen_variance)
        is_jump = abs(step) > max(freeze_limit, params.FROZEN_JUMP * noise)
        state.frozen_level += step if is_jump else params.FAST_ALPHA * step
        squared_step = clip_magnitude(step, params.FROZEN_JUMP * noise) ** 2
        state.frozen_variance += params.FROZEN_VARIANCE_ALPHA * (squared_step - state.frozen_variance)
    else:
        slow_alpha = host.baseline.slow_alpha if is_settled else host.baseline.adaptive_alpha
        step = subtract_tolerance(metric.seasonality, residual - state.ewma_slow)
        state.ewma_slow += slow_alpha * clip_magnitude(step, freeze_limit) * (not state.confirmed_direction)
        squared_deviation = clip_magnitude(state.medium_deviation, 2 * params.LEARNING_CLIP * scale.medium_scale) ** 2
        state.recent_variance += params.VARIANCE_ALPHA * (squared_deviation - state.recent_variance)


@compile_subroutine
def start_baseline_record(state: HostBaselineState, interval: float, has_new_interval: bool) -> None:
    """Clear the flags of the previous record, and convert the half-lives to alphas if the interval has changed."""
    state.has_accepted_level = state.has_reversion = False
    if has_new_interval:
        # At long intervals, neither may overtake the next faster EWMA.
        state.adaptive_alpha = min(1 - 0.5 ** (interval / params.ADAPTIVE_HALF_LIFE), params.FAST_ALPHA)
        state.slow_alpha = min(1 - 0.5 ** (interval / params.SLOW_HALF_LIFE), params.MEDIUM_ALPHA)


@compile_subroutine
def reset_baseline(state: BaselineState) -> None:
    """Discard the history."""
    state.is_frozen = state.is_rebaselined = False
    state.ewma_fast = state.ewma_medium = state.ewma_slow = state.ewma_raw = 0.0
    state.medium_deviation = state.sustained_deviation = state.recent_variance = 0.0
    state.shift_absorbed_at = -math.inf


@compile_subroutine
def postpone_freeze(state: BaselineState, gap_seconds: float) -> None:
    """Keep a gap in the data from counting towards the duration of a freeze."""
    state.frozen_since += gap_seconds


@compile_subroutine
def translate_baseline(state: BaselineState, step: float) -> None:
    """Compensate for a jump of `step` in the expected value, so that no deviation changes."""
    state.ewma_fast -= step
    state.ewma_medium -= step
    state.ewma_slow -= step
    state.frozen_level -= step
    state.rebaselined_level -= step
    state.accepted_shift -= step


@compile_subroutine
def flush_subnormals(state: BaselineState, scale: float) -> None:
    """Zero negligible values. On a constant metric the EWMAs decay into subnormal numbers, which are very slow."""
    negligible = _NEGLIGIBLE_SCALES * scale
    state.ewma_fast *= abs(state.ewma_fast) > negligible
    state.ewma_medium *= abs(state.ewma_medium) > negligible
    state.ewma_raw *= abs(state.ewma_raw) > negligible
    state.ewma_slow *= abs(state.ewma_slow) > negligible
    state.medium_deviation *= abs(state.medium_deviation) > negligible
    state.sustained_deviation *= abs(state.sustained_deviation) > negligible
    state.recent_variance *= state.recent_variance > negligible * negligible


def start_rebaseline(state: BaselineState) -> None:
    """Measure a frozen metric from its current level."""
    state.is_rebaselined, state.rebaselined_level, state.rebaselined_deviation = True, state.frozen_level, 0.0


def set_confirmed_directions(metrics: StructuredArray, directions: Int64Array, now: float) -> None:
    """Store the sign of each metric's deviation in a confirmed open incident, or 0."""
    is_in_fault = BaselineState.is_frozen.get_column(metrics) | (
        BaselineState.confirmed_direction.get_column(metrics) != 0
    )
    BaselineState.frozen_since.get_column(metrics)[(directions != 0) & ~is_in_fault] = now
    BaselineState.confirmed_direction.get_column(metrics)[:] = directions


def clear_confirmations(metrics: StructuredArray) -> None:
    """Mark every metric as unconfirmed, at the end of an incident."""
    BaselineState.confirmed_direction.get_column(metrics)[:] = 0


def retain_rebaselines(metrics: StructuredArray, is_retained: BoolArray) -> None:
    """End the rebaseline of every metric for which `is_retained` is False."""
    BaselineState.is_rebaselined.get_column(metrics)[~is_retained] = False


def clear_deviations(metrics: StructuredArray, *, adopt_level: bool) -> None:
    """End every freeze and deviation. With `adopt_level`, the fast EWMA becomes the baseline."""
    if adopt_level:
        for ewma in (BaselineState.ewma_medium, BaselineState.ewma_slow):
            ewma.get_column(metrics)[:] = BaselineState.ewma_fast.get_column(metrics)
    clear_confirmations(metrics)
    for flag in (BaselineState.is_frozen, BaselineState.is_rebaselined):
        flag.get_column(metrics)[:] = False
    for deviation in (BaselineState.medium_deviation, BaselineState.sustained_deviation):
        deviation.get_column(metrics)[:] = 0


def clear_future_holds(state: HostBaselineState, metrics: StructuredArray, now: float) -> None:
    """Forget holds and acceptances after `now`, when the clock has been set back to it."""
    if state.held_at > now:
        state.held_at = -math.inf
    absorbed_at = BaselineState.shift_absorbed_at.get_column(metrics)
    absorbed_at[absorbed_at > now + _PROFILE_SECONDS] = -math.inf
