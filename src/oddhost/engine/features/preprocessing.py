"""Preprocessing: turn a reading into a value, or into NaN. Handles gaps, impossible values and counters."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from oddhost.core.arrays import Float32Array, StructuredArray
from oddhost.core.jit import compile_subroutine, inline_subroutine
from oddhost.engine import parameters as params
from oddhost.engine.features.baseline import postpone_freeze
from oddhost.engine.features.scale import update_scales
from oddhost.engine.state import State, declare_scalar

if TYPE_CHECKING:
    from oddhost.engine.components import HostState, MetricState
    from oddhost.knowledge import MetricMetadata

MAX_SAMPLE_COUNT = 1 << 30
NO_ROLE, DEMAND, UTILIZATION, SATURATION, SYMPTOM = range(5)
_ROLES = {None: NO_ROLE, "demand": DEMAND, "utilization": UTILIZATION, "saturation": SATURATION, "symptom": SYMPTOM}
_UNKNOWN, _GAUGE, _COUNTER = 0, 1, 2
_KINDS = {None: _UNKNOWN, "gauge": _GAUGE, "counter": _COUNTER}
_BENIGN_DIRECTIONS = {"both": 0, "up": -1, "down": 1}
_COUNTER_MODULUS = 2.0**32
_MAX_READING = 1e30  # history is float32
_MAX_FRACTION = 2.0  # rounding and bursts take a fraction somewhat above 1


class MetadataState(State, name="metadata"):
    """Per metric: what its name and the settings say about it."""

    valid_low = declare_scalar(float, "Lowest possible reading")
    valid_high = declare_scalar(float, "Highest possible reading")
    min_absolute_change = declare_scalar(float, "Smallest change that matters at any level, in the metric's unit")
    min_relative_change = declare_scalar(float, "Smallest change that matters, as a fraction of the median")
    min_change = declare_scalar(float, "The larger of those two as of the latest reading, in the metric's unit")
    may_be_fraction = declare_scalar(bool, "The metric is a percentage that may be stored as 0 to 1")
    benign_direction = declare_scalar(int, "Sign of a change that is harmless, or 0")
    capacity = declare_scalar(float, "Value at which the resource is exhausted")
    fill_direction = declare_scalar(int, "Sign of a change towards the capacity, or 0 if there is none")
    role = declare_scalar(int, "NO_ROLE, DEMAND, UTILIZATION, SATURATION or SYMPTOM")
    full_scale = declare_scalar(float, "Value that stands for the whole of a resource, or 0 if it is unknown")
    is_muted = declare_scalar(bool, "The metric is tracked but not evaluated")
    is_kind_declared = declare_scalar(bool, "The metadata says whether it is a gauge or a counter")


class PreprocessingState(State, name="preprocessing"):
    """Per metric."""

    is_rate = declare_scalar(bool, "Values are the increases per second of a counter")
    has_stepped_back = declare_scalar(bool, "The counter's last reading fell, by too little for a reset")
    is_fractional = declare_scalar(bool, "Some reading was not an integer")
    exceeds_fraction = declare_scalar(bool, "An ordinary reading was too large for a percentage stored as 0 to 1")
    is_warm = declare_scalar(bool, "There are enough samples to evaluate the metric")
    kind = declare_scalar(int, "0 unknown, 1 gauge, 2 counter")
    sample_count = declare_scalar(int, "Values since the metric began or changed kind")
    origin = declare_scalar(float, "The first value. Other state is relative to it, to keep float32 precise")
    last_reading = declare_scalar(float, "Latest valid reading", default=math.nan)
    first_read_at = declare_scalar(float, "Time at which the metric appeared")
    last_read_at = declare_scalar(float, "Time of the latest valid reading")
    interval = declare_scalar(float, "EWMA of the seconds between readings")
    last_increase = declare_scalar(float, "A counter's latest increase between two readings")
    reading_before_fall = declare_scalar(
        float, "The reading before the latest one, if that was a fall", default=math.inf
    )
    rise_count = declare_scalar(float, "Rises seen while the kind is unknown")
    fall_count = declare_scalar(float, "Falls seen while the kind is unknown; decays once it is read as a counter")


class ValidityState(State, name="validity"):
    """Per host."""

    invalid_value_count = declare_scalar(int, "Impossible readings, which were treated as missing")
    untracked_value_count = declare_scalar(int, "Values of new metrics that were skipped at the limit on metrics")


def is_counter_like(rise_count: float, fall_count: float) -> bool:
    """Return whether a metric of unknown kind only rises, apart from rare resets."""
    return rise_count >= params.COUNTER_RISES_PER_FALL * (1 + fall_count)


_is_counter_like = compile_subroutine(is_counter_like)


def apply_metadata(metrics: StructuredArray, metadata: list[MetricMetadata], is_muted: list[bool]) -> None:
    """Set every metric's metadata. A metric whose values change between readings and rates starts a new history."""
    MetadataState.valid_low.get_column(metrics)[:] = [item.low for item in metadata]
    MetadataState.valid_high.get_column(metrics)[:] = [item.high for item in metadata]
    MetadataState.min_absolute_change.get_column(metrics)[:] = [item.least_change for item in metadata]
    MetadataState.min_relative_change.get_column(metrics)[:] = [item.relative_least_change for item in metadata]
    MetadataState.may_be_fraction.get_column(metrics)[:] = [item.may_be_fraction for item in metadata]
    MetadataState.benign_direction.get_column(metrics)[:] = [_BENIGN_DIRECTIONS[item.bad] for item in metadata]
    MetadataState.capacity.get_column(metrics)[:] = [item.capacity or 0 for item in metadata]
    MetadataState.fill_direction.get_column(metrics)[:] = [item.fill_direction for item in metadata]
    MetadataState.role.get_column(metrics)[:] = [_ROLES[item.role] for item in metadata]
    MetadataState.full_scale.get_column(metrics)[:] = [item.full_scale for item in metadata]
    MetadataState.is_muted.get_column(metrics)[:] = is_muted
    kinds, is_rate = np.array([_KINDS[item.kind] for item in metadata]), PreprocessingState.is_rate.get_column(metrics)
    is_declared = kinds != _UNKNOWN
    is_assigned = is_declared | MetadataState.is_kind_declared.get_column(metrics)  # an inferred kind stays
    PreprocessingState.kind.get_column(metrics)[is_assigned] = kinds[is_assigned]
    MetadataState.is_kind_declared.get_column(metrics)[:] = is_declared
    is_converted = is_declared & (is_rate != (kinds == _COUNTER))
    is_rate[is_converted] ^= True
    PreprocessingState.sample_count.get_column(metrics)[is_converted] = 0
    PreprocessingState.is_warm.get_column(metrics)[is_converted] = False


def start_metrics(metrics: StructuredArray, now: float) -> None:
    """Initialize metrics that first appear at `now`."""
    PreprocessingState.first_read_at.get_column(metrics)[:] = now
    clear_readings(metrics, now)


def count_untracked_values(state: ValidityState, value_count: int) -> None:
    """Count values that were skipped because their host had no room for another metric."""
    state.untracked_value_count += value_count


def clear_readings(metrics: StructuredArray, now: float) -> None:
    """Forget the latest readings, as if the metrics had been missing at `now`."""
    PreprocessingState.last_reading.get_column(metrics)[:] = math.nan
    PreprocessingState.last_read_at.get_column(metrics)[:] = now


@inline_subroutine
def preprocess_reading(
    host: HostState, metric: MetricState, reading: float, now: float, sort_buffer: Float32Array
) -> float:
    """Return a gauge's reading, a counter's increase per second, or NaN if there is no usable value."""
    state = metric.preprocessing
    if not math.isfinite(reading):
        return math.nan
    if _is_impossible(metric, reading):
        host.validity.invalid_value_count += 1
        return math.nan
    if _update_kind(state, reading, metric.baseline.is_frozen):
        state.sample_count = 0
    _update_min_change(metric, reading)
    elapsed, previous = now - state.last_read_at, state.last_reading
    if state.sample_count:
        postpone_freeze(metric.baseline, max(elapsed - params.GAP_INTERVALS * state.interval, 0.0))
        max_elapsed = params.GAP_INTERVALS * max(state.interval, host.clock.interval)
        state.interval += params.METRIC_INTERVAL_ALPHA * (min(elapsed, max_elapsed) - state.interval)
    if not state.is_fractional and reading != math.floor(reading):
        state.is_fractional = True
        if state.sample_count and metric.scale.block_count:  # the scales had allowed for rounding
            update_scales(host, metric, sort_buffer)
    state.last_reading, state.last_read_at = reading, now
    if not state.is_rate:
        return reading
    return _compute_rate(state, reading, previous, elapsed)


@compile_subroutine
def _update_min_change(metric: MetricState, reading: float) -> None:
    """Combine the absolute and the relative least change at the metric's median."""
    metadata, state = metric.metadata, metric.preprocessing
    level = abs(state.origin + metric.scale.median) if state.sample_count else 0.0
    min_change = metadata.min_absolute_change
    if metadata.may_be_fraction and level <= 1:
        # A spike is no evidence of the scale, or one bad reading would hide every later fault.
        state.exceeds_fraction |= _MAX_FRACTION < reading < level + min_change
        if not state.exceeds_fraction:
            min_change /= 100
    metadata.min_change = max(min_change, metadata.min_relative_change * level)


@compile_subroutine
def _compute_rate(state: PreprocessingState, reading: float, previous: float, elapsed: float) -> float:
    """Return a counter's increase per second, or NaN where a fall or the recovery from one makes it unknown."""
    before_fall, increase = state.reading_before_fall, reading - previous
    state.reading_before_fall = math.inf
    if increase < 0:
        if _is_wrap(previous, reading, state.last_increase):
            increase += _COUNTER_MODULUS
        else:
            state.reading_before_fall = previous
            state.has_stepped_back = params.COUNTER_RESET_FRACTION * previous < reading
            return math.nan
    # After a reset the counter starts again. After a small step back, the next rise may or may not make up for it.
    # A counter that is back above its old reading in one step was misread, not reset.
    is_unreliable = state.has_stepped_back or reading >= before_fall
    state.has_stepped_back = False
    if is_unreliable:
        return math.nan
    state.last_increase = increase
    return increase / elapsed


@compile_subroutine
def _is_wrap(previous: float, reading: float, last_increase: float) -> bool:
    """Return whether a fall is a 32-bit counter's overflow, which implies an increase like the last one."""
    increase = reading - previous + _COUNTER_MODULUS
    max_increase = min(params.WRAP_MAX_GROWTH * last_increase, params.WRAP_MAX_FRACTION * _COUNTER_MODULUS)
    return reading > 0 and previous < _COUNTER_MODULUS and increase <= max_increase


@compile_subroutine
def _is_impossible(metric: MetricState, reading: float) -> bool:
    magnitude, previous = abs(reading), abs(metric.preprocessing.last_reading)
    has_wrapped = magnitude > params.WRAPPED_READING and magnitude > params.WRAPPED_JUMP * previous
    is_out_of_range = reading < metric.metadata.valid_low or reading > metric.metadata.valid_high
    return has_wrapped or magnitude > _MAX_READING or is_out_of_range


@compile_subroutine
def _update_kind(state: PreprocessingState, reading: float, is_frozen: bool) -> bool:
    """Infer an unknown kind, and return whether values change their meaning.

    A metric that only rises is a counter, until it falls repeatedly.
    """
    if state.kind != _UNKNOWN:
        return False
    has_wrapped = reading < state.last_reading and _is_wrap(state.last_reading, reading, state.last_increase)
    has_fallen = reading < state.last_reading and not has_wrapped
    if state.is_rate:
        state.fall_count = params.COUNTER_FALL_DECAY * state.fall_count + has_fallen
        if state.fall_count < params.COUNTER_MAX_FALLS:
            return False
        state.kind, state.is_rate = _GAUGE, False
        return True
    if reading > state.last_reading:
        state.rise_count, state.last_increase = state.rise_count + 1, reading - state.last_reading
    state.fall_count += has_fallen
    if state.fall_count > params.GAUGE_FALLS:
        state.kind = _GAUGE
    # A gauge that was constant for long and then climbs is a fault, not a counter.
    elif _is_counter_like(state.rise_count, state.fall_count) and not is_frozen:
        state.is_rate, state.fall_count = True, 0.0
        return True
    return False


@compile_subroutine
def count_sample(state: PreprocessingState, value: float, warm_up_count: int) -> None:
    """Count a value. The first one becomes the metric's origin."""
    if state.sample_count == 0:
        state.origin, state.is_warm = value, False
    state.sample_count = min(state.sample_count + 1, MAX_SAMPLE_COUNT)
    state.is_warm |= state.sample_count > warm_up_count
