"""Flatline: a metric that used to vary is stuck at one plausible value, as when its collector or its source hangs.

A *run* is a sequence of equal values. A flatline is a run that is far longer than the metric's usual ones, so a metric
that is quantized, rarely updated or constant at night has none. Nor is a run at the metric's lowest or highest value a
flatline: the metric is then idle or saturated, which is for the baseline to judge.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from oddhost.core.jit import compile_subroutine, inline_subroutine
from oddhost.core.time import SECONDS_PER_DAY
from oddhost.engine import parameters as params
from oddhost.engine.features.findings import FLATLINE, report_finding, try_accept_finding
from oddhost.engine.state import State, declare_scalar

if TYPE_CHECKING:
    from oddhost.engine.components import HostState, MetricState


class FlatlineState(State, name="flatline"):
    """Per metric. Durations are in seconds, without gaps in the data."""

    run_value = declare_scalar(float, "The latest value", default=math.nan)
    run_duration = declare_scalar(float, "Time for which it has been repeated")
    usual_duration = declare_scalar(float, "Longest run that was no flatline, or that two flatlines reached; decays")
    flatline_duration = declare_scalar(float, "Duration of the latest flatline")
    flatline_end = declare_scalar(float, "The observed duration at its end")
    observed_duration = declare_scalar(float, "Time before the current run")
    lowest = declare_scalar(float, "Lowest value so far", default=math.inf)
    highest = declare_scalar(float, "Highest value so far", default=-math.inf)


@compile_subroutine
def reset_flatline(state: FlatlineState) -> None:
    """Discard the history."""
    state.run_value, state.lowest, state.highest = math.nan, math.inf, -math.inf
    state.run_duration = state.usual_duration = state.flatline_duration = state.observed_duration = 0.0


@compile_subroutine
def _is_flatline(metric: MetricState) -> bool:
    state = metric.flatline
    return (
        state.run_duration >= params.FLATLINE_MIN_DURATION
        and state.run_duration > params.FLATLINE_MARGIN * (state.usual_duration + metric.preprocessing.interval / 2)
        and state.observed_duration >= SECONDS_PER_DAY  # it may be constant every night
        and state.lowest < state.run_value < state.highest
        and state.run_value != 0
    )


@inline_subroutine
def update_flatline(host: HostState, metric: MetricState, value: float, expected: float) -> None:
    """Add a value to the current run or start a new one, and report a flatline."""
    state, interval = metric.flatline, metric.preprocessing.interval
    if value == state.run_value:
        state.run_duration += interval
        if _is_flatline(metric):
            if try_accept_finding(host, metric, state.run_duration):
                state.usual_duration = state.run_duration
            else:
                record_count = round(params.CARRY_FORWARD_INTERVALS * max(interval / host.clock.interval, 1.0))
                report_finding(metric.finding, FLATLINE, params.FINDING_SIZE, value, expected, record_count)
        return
    if state.run_duration > 0:
        _end_run(metric)
    state.usual_duration *= max(1 - interval / params.RESET_MEMORY, 0.0)
    state.observed_duration += interval
    state.run_value, state.lowest, state.highest = value, min(state.lowest, value), max(state.highest, value)


@compile_subroutine
def _end_run(metric: MetricState) -> None:
    """Learn the run's duration. A flatline must be found again, unless two within a day make such runs usual."""
    state = metric.flatline
    duration = state.run_duration
    if _is_flatline(metric):
        is_daily = state.observed_duration - state.flatline_end < SECONDS_PER_DAY
        duration, state.flatline_duration = min(duration, state.flatline_duration) * is_daily, duration
        state.flatline_end = state.observed_duration + state.run_duration
    state.usual_duration = max(state.usual_duration, duration)
    state.observed_duration += state.run_duration
    state.run_duration = 0.0
