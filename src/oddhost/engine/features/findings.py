"""Findings: how a component reports that a metric is wrong in a way that its baseline cannot see.

Feature extraction turns a finding into the metric's sustained deviation, at the level of a long freeze, and buffers its
expected value. Alarms, severity, charts and verdicts therefore treat it like any other deviation.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from oddhost.core.jit import compile_subroutine
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.engine import parameters as params
from oddhost.engine.features.acceptance import is_acceptance_blocked
from oddhost.engine.features.baseline import get_acceptance_time, mark_level_accepted
from oddhost.engine.state import State, declare_scalar

if TYPE_CHECKING:
    from oddhost.engine.components import HostState, MetricState

NO_FINDING, EXCESS_COST, DRIFT, FLATLINE = range(4)
"""The kinds of finding. A metric has one at a time, and a later kind takes precedence."""
_get_acceptance_time = compile_subroutine(get_acceptance_time)


class FindingState(State, name="finding"):
    """Per metric."""

    kind = declare_scalar(int, "NO_FINDING, EXCESS_COST, DRIFT or FLATLINE")
    records_left = declare_scalar(int, "Records for which it holds unless it is reported again")
    size = declare_scalar(float, "Signed size, in multiples of the component's own limit")
    actual = declare_scalar(float, "The value that the component judged")
    expected = declare_scalar(float, "The value that the component expected")


@compile_subroutine
def report_finding(
    state: FindingState, kind: int, size: float, actual: float, expected: float, record_count: int
) -> None:
    """Report a finding for `record_count` records, starting with the one in progress."""
    if kind >= state.kind:
        state.kind, state.records_left = kind, record_count
        state.size, state.actual, state.expected = size, actual, expected


@compile_subroutine
def expire_finding(state: FindingState) -> None:
    """Count a new record against the finding."""
    if state.kind:
        state.records_left -= 1
        state.kind *= state.records_left > 0


@compile_subroutine
def has_new_level(host: HostState, metric: MetricState, duration: float) -> bool:
    """Return whether a verdict has accepted the metric's level, or its baseline has in the last `duration` seconds."""
    now = host.clock.last_us / MICROSECONDS_PER_SECOND
    return metric.baseline.is_rebaselined or _get_acceptance_time(metric.baseline) >= now - duration


@compile_subroutine
def try_accept_finding(host: HostState, metric: MetricState, duration: float) -> bool:
    """Return whether a finding of `duration` seconds becomes the metric's normal state, as a frozen level would."""
    baseline, now = metric.baseline, host.clock.last_us / MICROSECONDS_PER_SECOND
    if has_new_level(host, metric, duration):
        return True
    is_reported = metric.finding.kind != NO_FINDING and not metric.metadata.is_muted
    is_held = now - host.baseline.held_at < params.HOLD_DELAY or is_acceptance_blocked(metric)
    if duration < params.FREEZE_MAX_DURATION or baseline.is_frozen or (is_reported and is_held):
        return False
    if is_reported:
        mark_level_accepted(host.baseline)
    return True
