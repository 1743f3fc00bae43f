"""Scale: how large each of a metric's deviations typically is.

Records are summarized in blocks, and a scale is the winsorized root mean square (RMS) over the blocks. A spike or a
fault affects only the blocks that it falls in, so it widens no scale, while a metric that spikes on most days gets a
wide one. Blocks start short and double, so that a new metric has as many as an old one.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from oddhost.core.arrays import Float32Array
from oddhost.core.jit import compile_subroutine, inline_subroutine
from oddhost.engine import parameters as params
from oddhost.engine.features.baseline import Deviations, clip_magnitude, is_level_held, translate_baseline
from oddhost.engine.features.order_statistics import compute_quantile, insert_sorted
from oddhost.engine.features.seasonality import subtract_tolerance
from oddhost.engine.scoring.threshold import get_volatility
from oddhost.engine.state import State, declare_scalar, declare_table

if TYPE_CHECKING:
    from oddhost.engine.components import HostState, MetricState

MAX_BLOCKS = 32
_MIN_VARIANCE = 1e-30  # an EWMA of zeros decays into subnormal numbers, which are very slow
# A block's statistics: four RMS values, the mean, and three extremes.
_STATISTIC_COUNT = 8
_MEDIUM, _SUSTAINED, _FAST, _RESIDUAL, _MEAN, _MEDIUM_PEAK, _MIN, _MAX = range(_STATISTIC_COUNT)


class ScaleState(State, name="scale"):
    """Per metric. Values are in the metric's unit."""

    median = declare_scalar(float, "Median of the blocks' means, relative to the origin")
    floor = declare_scalar(float, "A value that the metric rarely falls below, or 0 if it comes near 0")
    ceiling = declare_scalar(float, "A value that the metric often reaches")
    residual_scale = declare_scalar(float, "Typical residual")
    fast_scale = declare_scalar(float, "Typical fast deviation")
    medium_scale = declare_scalar(float, "Typical medium deviation")
    sustained_scale = declare_scalar(float, "Typical sustained deviation, or 0 if the metric has never moved")
    medium_peak = declare_scalar(float, "Typical largest medium deviation of a block")
    spike_variance = declare_scalar(float, "EWMA of the squared medium deviation, in scales", default=1.0)
    resolution = declare_scalar(float, "Smallest scale of a metric that is nearly always constant, else 0")
    block_length = declare_scalar(int, "Records in a full block")
    block_fill = declare_scalar(int, "Records in the current block")
    block_count = declare_scalar(int, "Full blocks kept")
    current_block = declare_table(np.float64, _STATISTIC_COUNT, "Running sums and extremes of the current block")
    blocks = declare_table(np.float32, (_STATISTIC_COUNT, MAX_BLOCKS), "Statistics of full blocks, oldest first")


@compile_subroutine
def reset_scale(state: ScaleState) -> None:
    """Discard the history."""
    state.block_length, state.block_count = params.FIRST_BLOCK_LENGTH, 0
    state.median = state.sustained_scale = state.floor = state.resolution = state.medium_scale = 0.0
    state.spike_variance = 1.0
    _start_block(state)


@compile_subroutine
def update_spike_variance(state: ScaleState, medium_deviation: float) -> None:
    """Learn from a smoothed medium deviation. Unlike the scales, this variance takes in spikes and faults."""
    squared = min((medium_deviation / state.medium_scale) ** 2, params.SPIKE_CLIP**2)
    state.spike_variance += params.VARIANCE_ALPHA * (max(squared, _MIN_VARIANCE) - state.spike_variance)


@compile_subroutine
def _start_block(state: ScaleState) -> None:
    for statistic in range(_MIN):
        state.current_block[statistic] = 0.0
    state.current_block[_MIN], state.current_block[_MAX] = math.inf, -math.inf
    state.block_fill = 0


@inline_subroutine
def add_to_block(
    host: HostState,
    metric: MetricState,
    value: float,
    deviations: Deviations,
    net_residual: float,
    now: float,
) -> None:
    """Add a value and its deviations to the current block. `net_residual` excludes an accepted level shift."""
    if is_level_held(metric.baseline, now):
        return
    state, block = metric.scale, metric.scale.current_block
    sustained, medium = subtract_tolerance(metric.seasonality, net_residual), metric.baseline.medium_deviation
    if metric.preprocessing.is_warm and state.sustained_scale > 0:
        # An excursion may be a fault, and counts as a typical deviation unless the host has many.
        is_excursion = metric.baseline.is_frozen or abs(medium) > params.LEARNING_CLIP * state.medium_scale
        clip = max(get_volatility(host.threshold) ** 3, 1.0 if is_excursion else params.LEARNING_CLIP)
        sustained = clip_magnitude(sustained, clip * state.sustained_scale)
        medium = clip_magnitude(medium, clip * state.medium_scale)
    block[_MEDIUM] += medium * medium
    block[_SUSTAINED] += sustained * sustained
    block[_FAST] += deviations.fast * deviations.fast
    block[_RESIDUAL] += deviations.residual * deviations.residual
    block[_MEAN] += value
    block[_MEDIUM_PEAK] = max(block[_MEDIUM_PEAK], abs(deviations.medium))
    block[_MIN] = min(block[_MIN], value)
    block[_MAX] = max(block[_MAX], value)
    state.block_fill += 1


@compile_subroutine
def close_block(host: HostState, metric: MetricState, sort_buffer: Float32Array) -> None:
    """Store the current block, which is full, and update the scales."""
    state = metric.scale
    blocks, block, count = state.blocks, state.current_block, state.block_count
    if count == MAX_BLOCKS:
        count -= 1
        for statistic in range(_STATISTIC_COUNT):
            for index in range(count):
                blocks[statistic, index] = blocks[statistic, index + 1]
    for statistic in range(_STATISTIC_COUNT):
        summary = block[statistic] / state.block_fill if statistic <= _MEAN else block[statistic]
        blocks[statistic, count] = math.sqrt(summary) if statistic < _MEAN else summary
    state.block_count = count + 1
    _start_block(state)
    update_scales(host, metric, sort_buffer)
    interval = max(metric.preprocessing.interval, host.clock.interval)
    if state.block_count == MAX_BLOCKS and 2 * state.block_length * interval <= params.MAX_BLOCK_DURATION:
        _merge_block_pairs(state)


@compile_subroutine
def _merge_block_pairs(state: ScaleState) -> None:
    for statistic in range(_STATISTIC_COUNT):
        for pair in range(MAX_BLOCKS // 2):
            first, second = float(state.blocks[statistic, 2 * pair]), float(state.blocks[statistic, 2 * pair + 1])
            if statistic < _MEAN:
                merged = math.hypot(first, second) / math.sqrt(2)
            elif statistic == _MEAN:
                merged = (first + second) / 2
            else:
                merged = min(first, second) if statistic == _MIN else max(first, second)
            state.blocks[statistic, pair] = merged
    state.block_count = MAX_BLOCKS // 2
    state.block_length *= 2


@compile_subroutine
def _compute_winsorized_rms(values: Float32Array, length: int, sort_buffer: Float32Array) -> float:
    cap, total = compute_quantile(values, length, params.WINSORIZE_QUANTILE, sort_buffer), 0.0
    for index in range(length):
        total += min(float(values[index]), cap) ** 2
    return math.sqrt(total / length)


@compile_subroutine
def update_scales(host: HostState, metric: MetricState, sort_buffer: Float32Array) -> None:
    """Compute the median, the floor, the ceiling and every scale from the full blocks."""
    state, origin = metric.scale, metric.preprocessing.origin
    blocks, count = state.blocks, state.block_count
    median = compute_quantile(blocks[_MEAN], count, 0.5, sort_buffer)
    if metric.seasonality.profile_days == 0:  # the median is the expected value
        translate_baseline(metric.baseline, median - state.median)
    state.median = median
    floor = origin + compute_quantile(blocks[_MIN], count, params.FLOOR_QUANTILE, sort_buffer)
    state.floor = floor if floor > params.MIN_FLOOR_FRACTION * (origin + median) > 0 else 0.0
    state.ceiling = origin + compute_quantile(blocks[_MAX], count, params.CEILING_QUANTILE, sort_buffer)
    # A short history has not shown everything that is normal.
    inflation = 1 + params.SMALL_SAMPLE_RECORDS / metric.preprocessing.sample_count
    min_scale = _update_min_scale(host, metric, sort_buffer)
    state.sustained_scale = inflation * (_compute_winsorized_rms(blocks[_SUSTAINED], count, sort_buffer) + min_scale)
    state.medium_scale = inflation * (_compute_winsorized_rms(blocks[_MEDIUM], count, sort_buffer) + min_scale)
    # The other scales enter only the score, in which a metric that has moved between levels counts for less.
    quantile = min(params.RANGE_QUANTILE, 1 - 1 / max(count - 1, 1))
    high = compute_quantile(blocks[_MAX], count, quantile, sort_buffer)
    low = compute_quantile(blocks[_MIN], count, 1 - quantile, sort_buffer)
    min_scale = max(min_scale, params.MIN_SCALE_OF_RANGE * (high - low))
    state.residual_scale = inflation * (_compute_winsorized_rms(blocks[_RESIDUAL], count, sort_buffer) + min_scale)
    state.fast_scale = inflation * (_compute_winsorized_rms(blocks[_FAST], count, sort_buffer) + min_scale / 2)
    peak = compute_quantile(blocks[_MEDIUM_PEAK], count, 0.5, sort_buffer)
    state.medium_peak = inflation * (peak + params.PEAK_MIN_SCALES * min_scale)


@compile_subroutine
def _update_min_scale(host: HostState, metric: MetricState, ranges: Float32Array) -> float:
    """Update the resolution, and return the smallest scale: mainly a fraction of a block's typical range.

    The widest block never counts, so no single spike does.
    """
    state, preprocessing, count = metric.scale, metric.preprocessing, 0
    for index in range(state.block_count):
        count = insert_sorted(ranges, count, state.blocks[_MAX, index] - state.blocks[_MIN, index])
    typical_range = float(ranges[int(params.RANGE_QUANTILE * (count - 1))])
    if ranges[count // 2] > 0:  # on a calm host, the wider blocks hold faults
        typical_range = min(typical_range, get_volatility(host.threshold) * ranges[count // 2])
    if typical_range > 0:
        state.resolution = 0.0
    elif state.resolution == 0:
        set_resolution(state, get_value_range(state))
    rounding = 0.0
    if not (preprocessing.is_fractional or preprocessing.is_rate):
        # An integer that moves by one has been rounded or, if it is small, has counted a single event.
        is_large = abs(preprocessing.origin + state.median) >= params.LARGE_INTEGER
        rounding = params.ROUNDING_SCALE if is_large else params.EVENT_COUNT_SCALE
    relevant = metric.metadata.min_change / params.MIN_SCALE_DIVISOR
    return max(params.MIN_SCALE_OF_RANGE * typical_range, state.resolution, relevant, rounding)


@compile_subroutine
def get_value_range(state: ScaleState) -> float:
    """Return the distance from the lowest value in the full blocks to the highest."""
    high, low = -math.inf, math.inf
    for index in range(state.block_count):
        high, low = max(high, state.blocks[_MAX, index]), min(low, state.blocks[_MIN, index])
    return max(high - low, 0.0)


@compile_subroutine
def set_resolution(state: ScaleState, first_move: float) -> None:
    """Give a metric that has never moved, and whose name implies no scale, the scales of its first move."""
    state.resolution = abs(first_move) / params.FIRST_MOVE_SCALES
    state.sustained_scale = state.residual_scale = state.fast_scale = state.resolution
    state.medium_scale = state.medium_peak = state.resolution


@compile_subroutine
def deseasonalize_blocks(host: HostState, metric: MetricState, sort_buffer: Float32Array) -> None:
    """Correct the blocks from before the metric's first profile, in which its daily curve counted as noise."""
    blocks = metric.scale.blocks
    for index in range(metric.scale.block_count):
        fast = blocks[_FAST, index]
        blocks[_SUSTAINED, index] = min(blocks[_SUSTAINED, index], params.DESEASONALIZED_MAX_SUSTAINED * fast)
        blocks[_MEDIUM, index] = max(blocks[_MEDIUM, index], params.DESEASONALIZED_MIN_MEDIUM * fast)
    if metric.scale.block_count:
        update_scales(host, metric, sort_buffer)
