"""Alarm: when an incident opens and closes, from the alert ratios of its host's records."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oddhost.core.jit import compile_subroutine
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.engine import parameters as params
from oddhost.engine.incidents.attribution import is_first_day, is_in_incident
from oddhost.engine.incidents.history import RECENT_RECORDS
from oddhost.engine.scoring.threshold import get_volatility
from oddhost.engine.state import State, declare_scalar

if TYPE_CHECKING:
    from oddhost.engine.components import HostState, MetricState, MetricStates
    from oddhost.engine.features.clock import ClockState


class AlarmState(State, name="alarm"):
    """Per host."""

    is_open = declare_scalar(bool, "An incident is open")
    is_level_accepted = declare_scalar(bool, "During the incident, a level lasted long enough to become the baseline")
    is_successor = declare_scalar(bool, "The incident began during another, which it superseded")
    superseded_index = declare_scalar(int, "Index of the last record of the latest superseded incident")
    opened_us = declare_scalar(int, "Time at which the latest incident opened")
    below_threshold_count = declare_scalar(int, "Consecutive records with an alert ratio below 1")
    last_anomalous_us = declare_scalar(int, "Time of the latest record with an alert ratio of at least 1")


def reopen_alarm(state: AlarmState, now_us: int) -> None:
    """Open the alarm as if the record at `now_us` had been anomalous, as the withdrawal of a verdict does."""
    state.is_successor, state.opened_us = False, now_us
    state.is_open, state.is_level_accepted, state.below_threshold_count, state.last_anomalous_us = (
        True,
        False,
        0,
        now_us,
    )


def close_alarm(state: AlarmState) -> None:
    """Close the alarm whatever the records say, as a verdict does."""
    state.is_open = False


@compile_subroutine
def get_resolve_duration(clock: ClockState) -> float:
    """Return the seconds below the threshold that end an incident."""
    shortest, longest = params.RESOLVE_MIN_RECORDS * clock.interval, params.RESOLVE_MAX_RECORDS * clock.interval
    return min(max(params.RESOLVE_DURATION, shortest), longest)


@compile_subroutine
def update_alarm(host: HostState, alert_ratio: float, metric_count: int) -> None:
    """Open or close the alarm for a record that is already in the history buffer."""
    state, interval = host.alarm, host.clock.interval
    state.is_level_accepted |= host.baseline.has_accepted_level
    if alert_ratio >= 1:
        if not state.is_open:
            state.is_level_accepted, state.is_successor = False, host.clock.record_count == state.superseded_index + 1
            state.opened_us = host.clock.last_us
        # Where the threshold is just above the noise of several metrics, one record barely over it is noise too.
        is_clear = alert_ratio >= 1 + params.OPENING_MARGIN or metric_count == 1 or get_volatility(host.threshold) > 1
        state.is_open |= is_clear or state.below_threshold_count == 0
        state.below_threshold_count, state.last_anomalous_us = 0, host.clock.last_us
        return
    state.below_threshold_count += 1
    resolve_count = round(get_resolve_duration(host.clock) / interval)
    if state.below_threshold_count >= resolve_count or (
        state.is_open and interval < params.SHORT_INTERVAL and _can_resolve_early(host, resolve_count)
    ):
        state.is_open = False


@compile_subroutine
def close_on_new_fault(host: HostState, metrics: MetricStates, now: float) -> bool:
    """Close an incident that has been open for over a day if a fault begins on another metric. Return whether it did.

    A held incident can stay open for weeks, and would hide every other fault of its host. The next record opens its
    successor.
    """
    state = host.alarm
    if not state.is_open or is_first_day(host):
        return False
    first_day_end = state.opened_us / MICROSECONDS_PER_SECOND + params.FREEZE_MAX_DURATION
    for index in range(len(metrics)):
        metric = metrics[index]
        is_known = is_in_incident(metric.attribution) or metric.baseline.confirmed_direction != 0
        is_lasting = now - metric.baseline.frozen_since >= params.RESOLVE_MIN_RECORDS * host.clock.interval
        if _is_frozen_after(metric, first_day_end) and is_lasting and not is_known:
            state.is_open = False
            state.superseded_index = host.clock.record_count
            return True
    return False


@compile_subroutine
def is_attributable(host: HostState, metrics: MetricStates) -> bool:
    """Return whether a record counts in the attribution. In a successor, only the new fault's records do."""
    if not host.alarm.is_successor:
        return True
    for index in range(len(metrics)):
        metric, opened_at = metrics[index], host.alarm.opened_us / MICROSECONDS_PER_SECOND
        if _is_frozen_after(metric, opened_at - params.PEAK_WINDOW) and not _is_frozen_after(
            metric, opened_at + params.FREEZE_MAX_DURATION
        ):
            return True
    return False


@compile_subroutine
def _is_frozen_after(metric: MetricState, time: float) -> bool:
    baseline = metric.baseline
    is_fault = baseline.is_frozen and not (baseline.is_rebaselined or metric.metadata.is_muted)
    return is_fault and baseline.frozen_since > time


@compile_subroutine
def _can_resolve_early(host: HostState, resolve_count: float) -> bool:
    """Return whether the fault began after normal records, had no gap, and has stopped for long enough for its length.

    If it recurs it has had a gap, so an intermittent fault raises two incidents at most.
    """
    record_index, normal_count = host.clock.record_count, host.alarm.below_threshold_count
    anomalous_count = gap_length = 0
    for age in range(normal_count, min(RECENT_RECORDS, record_index + 1)):
        if host.history.alert_ratios[(record_index - age) % RECENT_RECORDS] < 1:
            gap_length += 1
            if gap_length >= resolve_count:
                required_count = max(params.MIN_GAP_RECORDS, anomalous_count // params.EARLY_RESOLVE_DIVISOR)
                return anomalous_count > params.MIN_GAP_RECORDS and normal_count >= required_count
        elif gap_length >= params.MIN_GAP_RECORDS:
            break
        else:
            anomalous_count, gap_length = anomalous_count + 1, 0
    return False
