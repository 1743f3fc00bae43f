"""Load: predict a metric from the host's demand, and report a cost that the demand does not explain.

Each metric has at most one *predictor*, on which it is regressed over windows of a few records. A *break* is a series
of windows far from the regression line. It is reported if the relation has been tight, and has rarely broken as far.

Predictors are found in linear time. Each metric keeps a count sketch of its recent windows, from which its correlation
with any other can be estimated. In each window one metric is the *candidate*, and all others compare themselves with
it. Demand is preferred. Otherwise a predictor must precede its metric, so the relations form trees: metrics that
duplicate each other cannot only predict each other, and so hide a fault that they share.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from oddhost.core.jit import compile_subroutine
from oddhost.core.time import SECONDS_PER_DAY
from oddhost.engine import parameters as params
from oddhost.engine.features.findings import EXCESS_COST, FLATLINE, has_new_level, report_finding, try_accept_finding
from oddhost.engine.features.preprocessing import DEMAND, NO_ROLE
from oddhost.engine.features.seasonality import PROFILE_BINS
from oddhost.engine.incidents.history import ACTUAL, VALUE_RECORDS
from oddhost.engine.scoring.threshold import get_volatility
from oddhost.engine.state import State, declare_scalar, declare_table

if TYPE_CHECKING:
    from oddhost.engine.components import HostState, MetricState, MetricStates

WINDOW_RECORDS = 3
BREAK_WINDOWS = params.FREEZE_OPENING_RECORDS // WINDOW_RECORDS
SKETCH_LENGTH = 16
NO_PREDICTOR = -1


class LoadState(State, name="load"):
    """Per metric. `x` is the predictor's mean over a window, and `y` is the metric's."""

    metric_id = declare_scalar(int, "Identifies the metric while its index changes, or 0. Increases with the index")
    predictor_id = declare_scalar(int, "The predictor's metric_id, or 0")
    predictor_index = declare_scalar(int, "The predictor's index when it was last used")
    window_count = declare_scalar(int, "Windows that the regression has learned")
    mean_x = declare_scalar(float, "Exponentially weighted mean of x")
    mean_y = declare_scalar(float, "Exponentially weighted mean of y")
    variance_x = declare_scalar(float, "Exponentially weighted variance of x")
    variance_y = declare_scalar(float, "Exponentially weighted variance of y")
    covariance = declare_scalar(float, "Exponentially weighted covariance of x and y")
    outlier_count = declare_scalar(int, "Recent windows beyond the limit less those within it, 0 to BREAK_WINDOWS")
    break_duration = declare_scalar(float, "Recent seconds in breaks less those between them, at least 0")
    break_rate = declare_scalar(float, "Decaying count of breaks, in which one that was cut short is a fraction")
    peak_size = declare_scalar(float, "Largest outlier of the current series, in limits")
    usual_size = declare_scalar(float, "Largest outlier of earlier series; decays")
    is_broken = declare_scalar(bool, "A break is in progress")
    is_reported = declare_scalar(bool, "The current break is a finding")
    sketch_count = declare_scalar(int, "Windows in the sketch")
    sketch_center = declare_scalar(float, "Exponentially weighted mean of those windows")
    sketch = declare_table(np.float32, SKETCH_LENGTH, "Decaying sums of y less that mean, with pseudo-random signs")


class HostLoadState(State, name="load"):
    """Per host."""

    last_metric_id = declare_scalar(int, "The latest metric_id that was assigned")
    demand_index = declare_scalar(int, "Index of the demand metric that was last the candidate")


class _Window(NamedTuple):
    x: float
    y: float


@compile_subroutine
def reset_load(state: LoadState) -> None:
    """Discard the history."""
    state.predictor_id = state.sketch_count = 0
    for slot in range(SKETCH_LENGTH):
        state.sketch[slot] = 0.0
    _reset_regression(state)


@compile_subroutine
def _reset_regression(state: LoadState) -> None:
    state.window_count = state.outlier_count = 0
    state.mean_x = state.mean_y = state.variance_x = state.variance_y = state.covariance = 0.0
    state.break_duration = state.break_rate = state.peak_size = state.usual_size = 0.0
    state.is_broken = state.is_reported = False


@compile_subroutine
def update_load(host: HostState, metrics: MetricStates) -> None:
    """If the record in progress completes a window, evaluate the window and then learn from it."""
    if (host.clock.record_count + 1) % WINDOW_RECORDS or len(metrics) < 2:
        return
    window_index = host.clock.record_count // WINDOW_RECORDS
    for index in range(len(metrics)):
        _update_sketch(host, metrics[index], window_index)
    candidate_index = _select_candidate(host, metrics, window_index)
    for index in range(len(metrics)):
        metric = metrics[index]
        if metric.metadata.role == DEMAND:
            continue
        predictor_index = find_predictor(metrics, metric.load)
        if predictor_index == NO_PREDICTOR or not metrics[predictor_index].preprocessing.is_warm:
            predictor_index = NO_PREDICTOR
            if metric.load.predictor_id:
                metric.load.predictor_id = 0
                _reset_regression(metric.load)
        else:
            metric.load.predictor_index = predictor_index
            _update_relation(host, metric, metrics[predictor_index])
        if _is_better_predictor(metrics, index, candidate_index, predictor_index):
            metric.load.predictor_id = metrics[candidate_index].load.metric_id
            metric.load.predictor_index = candidate_index
            _reset_regression(metric.load)


@compile_subroutine
def find_predictor(metrics: MetricStates, state: LoadState) -> int:
    """Return the index of a metric's predictor, or NO_PREDICTOR."""
    if not state.predictor_id:
        return NO_PREDICTOR
    index = state.predictor_index
    if 0 <= index < len(metrics) and metrics[index].load.metric_id == state.predictor_id:
        return index
    low, high = 0, len(metrics) - 1  # metrics have been evicted, which keeps the order of the others
    while low < high:
        middle = (low + high) // 2
        if 0 < metrics[middle].load.metric_id < state.predictor_id:
            low = middle + 1
        else:
            high = middle
    return low if metrics[low].load.metric_id == state.predictor_id else NO_PREDICTOR


@compile_subroutine
def _read_window(host: HostState, metric: MetricState, predictor: MetricState) -> _Window:
    """Return the means over the window's records that have both metrics, or NaN."""
    count = sum_x = sum_y = 0.0
    for age in range(WINDOW_RECORDS):
        row = (host.clock.record_count - age) % VALUE_RECORDS
        x, y = predictor.history.values[row, ACTUAL], metric.history.values[row, ACTUAL]
        if not (math.isnan(x) or math.isnan(y)):
            count, sum_x, sum_y = count + 1, sum_x + x, sum_y + y
    return _Window(sum_x / count, sum_y / count)


@compile_subroutine
def _update_sketch(host: HostState, metric: MetricState, window_index: int) -> None:
    state, value, slot = metric.load, _read_window(host, metric, metric).y, window_index % SKETCH_LENGTH
    if not state.metric_id:
        state.metric_id = host.load.last_metric_id = host.load.last_metric_id + 1
    alpha = min(WINDOW_RECORDS * host.clock.interval / SECONDS_PER_DAY, 0.5 / SKETCH_LENGTH)
    total = state.sketch[slot] * (1 - SKETCH_LENGTH * alpha)
    if metric.preprocessing.is_warm and not math.isnan(value):
        state.sketch_count += 1
        state.sketch_center += max(alpha, 1 / state.sketch_count) * (value - state.sketch_center)
        sign = 1 - 2 * ((window_index % 65521) ** 3 % 65521 % 2)  # without a period that a metric could share
        total += sign * (value - state.sketch_center)
    state.sketch[slot] = total


@compile_subroutine
def _select_candidate(host: HostState, metrics: MetricStates, window_index: int) -> int:
    """Take all metrics in turn, and in every other window the demand metrics."""
    if window_index % 2:
        for step in range(1, len(metrics) + 1):
            index = (host.load.demand_index + step) % len(metrics)
            if metrics[index].metadata.role == DEMAND:
                host.load.demand_index = index
                return index
        return (window_index + len(metrics)) // 2 % len(metrics)
    return window_index // 2 % len(metrics)


@compile_subroutine
def _estimate_unexplained(metric: MetricState, predictor: MetricState) -> float:
    """Return 1 less the squared correlation of two sketches. Only known demand may correlate negatively."""
    first, second = metric.load, predictor.load
    product = first_squares = second_squares = 0.0
    for slot in range(SKETCH_LENGTH):
        left, right = np.float64(first.sketch[slot]), np.float64(second.sketch[slot])
        product += left * right
        first_squares, second_squares = first_squares + left * left, second_squares + right * right
    is_related = product > 0 or (product < 0 and predictor.metadata.role == DEMAND)
    return 1 - product * product / (first_squares * second_squares) if is_related else 1.0


@compile_subroutine
def _get_unexplained(state: LoadState) -> float:
    """Return the fraction of the metric's variance that the regression leaves."""
    variances = state.variance_x * state.variance_y
    return max(1 - state.covariance**2 / variances, 0.0) if variances > 0 else 1.0


@compile_subroutine
def _is_better_predictor(metrics: MetricStates, index: int, candidate_index: int, predictor_index: int) -> bool:
    metric, candidate = metrics[index], metrics[candidate_index]
    state, is_demand = metric.load, candidate.metadata.role == DEMAND
    precedes = candidate.metadata.role == NO_ROLE and (candidate_index < index or metric.metadata.role != NO_ROLE)
    if not (is_demand or precedes) or candidate_index == predictor_index or candidate.metadata.is_muted:
        return False
    if state.outlier_count or min(state.sketch_count, candidate.load.sketch_count) < SKETCH_LENGTH:
        return False
    unexplained, current = _estimate_unexplained(metric, candidate), 1.0
    if predictor_index != NO_PREDICTOR:
        predictor = metrics[predictor_index]
        if not _is_dead(metric, predictor):
            current = min(_get_unexplained(state), _estimate_unexplained(metric, predictor))
            if predictor.metadata.role == DEMAND and not is_demand and current < params.LOAD_MAX_UNEXPLAINED:
                return False
            if is_demand and predictor.metadata.role != DEMAND and unexplained < params.LOAD_MAX_UNEXPLAINED:
                return True
    return params.LOAD_SWITCH_FACTOR * unexplained + 1e-3 < current  # a switch restarts the regression


@compile_subroutine
def _is_dead(metric: MetricState, predictor: MetricState) -> bool:
    absence = metric.preprocessing.last_read_at - predictor.preprocessing.last_read_at
    return absence > params.DEAD_METRIC_INTERVALS * predictor.preprocessing.interval


@compile_subroutine
def is_relation_tight(state: LoadState) -> bool:
    """Return whether the predictor has explained nearly all of the metric, for long enough."""
    return state.window_count >= params.WARM_UP_RECORDS and _get_unexplained(state) < params.LOAD_MAX_UNEXPLAINED


@compile_subroutine
def get_slope(state: LoadState) -> float:
    """Return the metric's change for each unit of its predictor."""
    return state.covariance / state.variance_x


@compile_subroutine
def _predict_value(state: LoadState, x: float) -> float:
    return state.mean_y + get_slope(state) * (x - state.mean_x)


@compile_subroutine
def _get_leverage(value: float, mean: float, variance: float) -> float:
    """Return the squared distance from the mean, which is 1 at the edge of the range that the regression knows."""
    return (value - mean) ** 2 / (params.LOAD_RANGE**2 * variance)


@compile_subroutine
def _update_relation(host: HostState, metric: MetricState, predictor: MetricState) -> None:
    state, window = metric.load, _read_window(host, metric, predictor)
    if math.isnan(window.x):
        return
    alpha = min(WINDOW_RECORDS * host.clock.interval / params.LOAD_MEMORY, 1 / params.WARM_UP_RECORDS)
    state.break_rate *= 1 - alpha
    state.usual_size *= 1 - alpha
    if is_relation_tight(state) and not _evaluate_window(host, metric, predictor, window):
        return
    state.window_count += 1
    alpha = max(alpha, 1 / state.window_count)
    if state.window_count > params.WARM_UP_RECORDS and state.variance_x > 0:  # a spike must not set the line
        alpha /= max(_get_leverage(window.x, state.mean_x, state.variance_x), 1.0)
    step_x, step_y = window.x - state.mean_x, window.y - state.mean_y
    state.mean_x += alpha * step_x
    state.mean_y += alpha * step_y
    state.variance_x = (1 - alpha) * (state.variance_x + alpha * step_x * step_x)
    state.variance_y = (1 - alpha) * (state.variance_y + alpha * step_y * step_y)
    state.covariance = (1 - alpha) * (state.covariance + alpha * step_x * step_y)


@compile_subroutine
def _evaluate_window(host: HostState, metric: MetricState, predictor: MetricState, window: _Window) -> bool:
    """Follow and report a break of a tight relation. Return whether the window may be learned."""
    state, slope = metric.load, get_slope(metric.load)
    expected = _predict_value(state, window.x)
    residual = window.y - expected
    # Noise often grows with the level.
    growth = max(abs(expected) / max(abs(state.mean_y), math.sqrt(state.variance_y)), 1.0)
    noise = growth * math.sqrt(_get_unexplained(state) * state.variance_y)
    limit = max(params.LOAD_LIMIT * noise, params.LOAD_MIN_FRACTION * abs(expected))
    if predictor.metadata.role != DEMAND:  # a correlation that was found by searching is more often a coincidence
        limit *= params.LOAD_CORRELATION_MARGIN
    duration = WINDOW_RECORDS * host.clock.interval
    state.break_duration = max(state.break_duration + (duration if state.is_broken else -duration), 0.0)
    if abs(residual) < limit and not state.outlier_count:
        return True
    if has_new_level(host, metric, params.FREEZE_MAX_DURATION) or has_new_level(
        host, predictor, params.FREEZE_MAX_DURATION
    ):  # the line is out of date, and would blame the metric that did not move
        _reset_regression(state)
        return False

    # Without roles, either metric may be the demand. The cost is the one that is too high for the other.
    is_reversed = residual * slope < 0 and metric.metadata.role == predictor.metadata.role == NO_ROLE
    leverage = _get_leverage(window.x, state.mean_x, state.variance_x)
    if is_reversed:
        leverage = _get_leverage(window.y, state.mean_y, state.variance_y)
    size = max(abs(residual) - _get_recurring_residual(host, metric, predictor, residual), 0.0) / limit
    is_outlier = size >= params.FREEZE_EXIT if state.is_broken else size >= 1 and leverage <= 1
    if is_outlier and not state.is_broken:
        state.break_rate += 1 / BREAK_WINDOWS
    state.outlier_count = min(max(state.outlier_count + (1 if is_outlier else -1), 0), BREAK_WINDOWS)
    state.is_broken = state.outlier_count >= (1 if state.is_broken else BREAK_WINDOWS)
    is_rare = state.break_rate <= params.LOAD_MAX_BREAKS or size > params.SUPPRESSION_MARGIN * max(state.usual_size, 1)
    state.peak_size = max(state.peak_size, size)
    if not state.outlier_count:
        state.usual_size, state.peak_size = max(state.usual_size, state.peak_size), 0.0
    if not state.is_broken:
        state.is_reported = False
        return leverage > 1 or not is_rare  # new loads and frequent outliers are part of the relation

    cost, demand = (predictor, metric) if is_reversed else (metric, predictor)
    if try_accept_finding(host, cost, state.break_duration):
        _reset_regression(state)
        return False
    actual, excess = (window.x, -residual / slope) if is_reversed else (window.y, residual)
    if not (is_reversed or residual * slope > 0) or excess * cost.metadata.benign_direction > 0:
        return False
    # A frozen metric is reported already, and a demand that is itself wrong predicts nothing.
    is_unreported = not (cost.baseline.is_frozen or demand.baseline.is_frozen or demand.finding.kind == FLATLINE)
    # On a volatile host, correlations that were found by searching break all the time.
    is_trusted = demand.metadata.role == DEMAND or get_volatility(host.threshold) < params.VOLATILE_HOST
    is_outlier_reportable = is_outlier and is_trusted
    state.is_reported |= is_outlier_reportable and is_rare and is_unreported and abs(excess) >= cost.metadata.min_change
    if state.is_reported and is_outlier:
        size = math.copysign(max(min(size, abs(excess) / cost.metadata.min_change), 1.0), excess)
        report_finding(
            cost.finding, EXCESS_COST, size, actual, actual - excess, (BREAK_WINDOWS - 1) * WINDOW_RECORDS + 1
        )
    return False


@compile_subroutine
def _get_recurring_residual(host: HostState, metric: MetricState, predictor: MetricState, residual: float) -> float:
    """Return how far the two profiles are off the line within half an hour, on the side of `residual`.

    That much recurs on most days, as a nightly job does.
    """
    recurring = 0.0
    if metric.seasonality.profile_days > 1 and predictor.seasonality.profile_days > 1:
        for offset in range(-2, 3):
            profile_bin = (host.calendar.profile_bin + offset) % PROFILE_BINS
            x = predictor.preprocessing.origin + predictor.seasonality.profile[profile_bin]
            y = metric.preprocessing.origin + metric.seasonality.profile[profile_bin]
            recurring = max(recurring, math.copysign(1.0, residual) * (y - _predict_value(metric.load, x)))
    return params.TOLERANCE_MARGIN * recurring
