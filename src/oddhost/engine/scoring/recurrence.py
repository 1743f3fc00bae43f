"""Recurrence: an excursion that the host has often had before, or has on a schedule, is no incident.

An *excursion* is a run of records near or above the threshold, whether or not it opened an incident. The latest ones
are kept with each metric's peak. An earlier excursion *explains* the part of a record that lies within those peaks.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from oddhost.core.arrays import Float32Array
from oddhost.core.jit import compile_subroutine
from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY, SECONDS_PER_HOUR
from oddhost.engine import parameters as params
from oddhost.engine.features.findings import EXCESS_COST, NO_FINDING
from oddhost.engine.features.order_statistics import insert_sorted
from oddhost.engine.features.preprocessing import SYMPTOM
from oddhost.engine.features.quantization import MEDIUM, SUSTAINED
from oddhost.engine.feedback.suppression import compute_excess_energy
from oddhost.engine.scoring.threshold import get_volatility
from oddhost.engine.state import State, declare_scalar, declare_table

if TYPE_CHECKING:
    from oddhost.engine.components import HostState, MetricState, MetricStates

MAX_EXCURSIONS = 32
_WEEK = 7 * SECONDS_PER_DAY  # the period in which `sensitivity` is stated
_SCHEDULE_REPEATS = 3  # two earlier excursions give a period, and a third shows that it is no coincidence


class RecurrenceState(State, name="recurrence"):
    """Per metric."""

    peaks = declare_table(np.float32, MAX_EXCURSIONS, "Ring buffer of each excursion's largest sustained deviation")


class HostRecurrenceState(State, name="recurrence"):
    """Per host. The tables are ring buffers."""

    excursion_count = declare_scalar(int, "Excursions so far, with the one in progress")
    starts = declare_table(np.float64, MAX_EXCURSIONS, "Time of each excursion's first record")
    ends = declare_table(np.float64, MAX_EXCURSIONS, "Time of its last record")
    is_confirmed = declare_table(np.int8, MAX_EXCURSIONS, "1 if a verdict says that it was a fault")


@compile_subroutine
def _is_in_progress(state: HostRecurrenceState, now: float, max_gap: float) -> bool:
    return state.excursion_count > 0 and 0 <= now - state.ends[(state.excursion_count - 1) % MAX_EXCURSIONS] <= max_gap


@compile_subroutine
def compute_novelty(
    host: HostState, metrics: MetricStates, deviations: Float32Array, now: float, max_gap: float, buffer: Float32Array
) -> float:
    """Return the fraction of a record's evidence that recurring excursions do not explain. Changes no state.

    Records that are at most `max_gap` seconds apart belong to one excursion.
    """
    state = host.recurrence
    is_in_progress = _is_in_progress(state, now, max_gap)
    past_count = state.excursion_count - is_in_progress
    start = state.starts[past_count % MAX_EXCURSIONS] if is_in_progress else now
    # An incident that resolved early may have a faint tail, such as the writeback after a disk fault.
    has_just_resolved = (
        not host.alarm.is_open and now - host.alarm.last_anomalous_us / MICROSECONDS_PER_SECOND < max_gap
    )
    if is_in_progress and has_just_resolved:
        fraction = _compute_unexplained_fraction(metrics, deviations, past_count % MAX_EXCURSIONS, params.TAIL_FRACTION)
        if fraction < params.RECURRENCE_MAX_UNEXPLAINED:
            return fraction
    frequent, ages, fractions = buffer, buffer[MAX_EXCURSIONS:], buffer[2 * MAX_EXCURSIONS :]
    similar_count, frequent_count, counted_age = 0, 0, -math.inf
    for offset in range(min(past_count, MAX_EXCURSIONS - 1)):
        row = (past_count - 1 - offset) % MAX_EXCURSIONS
        age = start - state.starts[row]
        fraction = _compute_unexplained_fraction(metrics, deviations, row, params.TOLERANCE_MARGIN)
        if age <= 0 or fraction >= params.RECURRENCE_MAX_UNEXPLAINED:  # an age is negative after a clock was set back
            continue
        if state.is_confirmed[row]:
            return 1.0
        if now - start > 2 * (state.ends[row] - state.starts[row]) + max_gap:  # a job that does not end is a fault
            continue
        ages[similar_count], fractions[similar_count] = age, fraction
        similar_count += 1
        # A burst counts once, or a fault that flaps would explain itself.
        if age < _WEEK and age - counted_age >= SECONDS_PER_HOUR:
            frequent_count, counted_age = insert_sorted(frequent, frequent_count, fraction), age
    novelty = 1.0
    for latest in range(min(similar_count, _SCHEDULE_REPEATS)):
        novelty = min(novelty, _match_schedule(ages[:similar_count], fractions, latest, host.clock.interval))
    if frequent_count >= params.RECURRENCE_COUNT:
        # A volatile host's thresholds allow for its blips already, so what is far above them is a recurring fault.
        floor = params.RECURRENCE_MAX_UNEXPLAINED if get_volatility(host.threshold) >= params.VOLATILE_HOST else 0.0
        novelty = min(novelty, max(frequent[params.RECURRENCE_COUNT - 1], floor))
    return novelty


@compile_subroutine
def _match_schedule(ages: Float32Array, fractions: Float32Array, latest: int, interval: float) -> float:
    """Return what a job leaves unexplained, if the similar excursions show one whose last run was at `latest`.

    A run may be missing between two others, as a seasonal tolerance can hide it.
    """
    period, run_count, run_age, fraction = ages[latest], 1, ages[latest], fractions[latest]
    tolerance = min(params.SCHEDULE_JITTER, period / 10) + interval
    for index in range(latest + 1, len(ages)):
        gap = ages[index] - run_age
        if min(abs(gap - period), abs(gap - 2 * period)) <= tolerance:
            run_count, run_age, fraction = run_count + 1, ages[index], max(fraction, fractions[index])
            if run_count == _SCHEDULE_REPEATS:
                return float(fraction)
    return 1.0


@compile_subroutine
def _compute_unexplained_fraction(metrics: MetricStates, deviations: Float32Array, row: int, gain: float) -> float:
    """Return the fraction of a record's deviations beyond `gain` times the peaks of the excursion in `row`."""
    total = unexplained = 1e-9
    for index in range(len(metrics)):
        size = max(abs(deviations[index, MEDIUM]), abs(deviations[index, SUSTAINED]))
        energy, metric, remainder = compute_excess_energy(size, params.NOISE_DEVIATION), metrics[index], 1.0
        if energy:
            deviation = _get_deviation(metric)
            # Errors and latency are no less harmful for being frequent.
            if metric.metadata.role != SYMPTOM and deviation:
                explained = gain * metric.recurrence.peaks[row]
                remainder = min(max(1 - explained / deviation, 0.0), 1.0)
            total += energy
            unexplained += energy * remainder * remainder
    return math.sqrt(unexplained / total)


@compile_subroutine
def _get_deviation(metric: MetricState) -> float:
    """Return the deviation in the metric's unit, or 0 for a drift or a flatline, which no job explains."""
    finding = metric.finding
    if finding.kind == NO_FINDING:
        return metric.baseline.sustained_deviation
    return finding.actual - finding.expected if finding.kind == EXCESS_COST else 0.0


@compile_subroutine
def add_excursion_record(state: HostRecurrenceState, metrics: MetricStates, now: float, max_gap: float) -> None:
    """Extend the excursion in progress with a record, or start a new one."""
    is_new = not _is_in_progress(state, now, max_gap)
    state.excursion_count += is_new
    row = (state.excursion_count - 1) % MAX_EXCURSIONS
    if is_new:
        state.starts[row], state.is_confirmed[row] = now, 0
    state.ends[row] = now
    for index in range(len(metrics)):
        peaks, deviation = metrics[index].recurrence.peaks, _get_deviation(metrics[index])
        if is_new or abs(deviation) > abs(peaks[row]):
            peaks[row] = deviation


@compile_subroutine
def reset_recurrence(state: RecurrenceState) -> None:
    """Discard a metric's peaks."""
    for row in range(MAX_EXCURSIONS):
        state.peaks[row] = 0.0


def mark_confirmed_excursions(state: HostRecurrenceState, ranges_us: Iterable[tuple[int, int]]) -> None:
    """Mark exactly the excursions that overlap one of the confirmed faults `ranges_us`."""
    ranges = np.array(list(ranges_us), np.float64).reshape(-1, 2, 1) / MICROSECONDS_PER_SECOND
    state.is_confirmed[:] = ((ranges[:, 0] <= state.ends) & (ranges[:, 1] >= state.starts)).any(axis=0)
