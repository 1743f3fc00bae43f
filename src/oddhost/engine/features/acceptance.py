"""Acceptance: when the level of a frozen metric becomes its baseline without a verdict.

A level is accepted after a day (see `get_acceptance_delay`), unless it is confirmed, still worsening, a symptom or
near capacity.

While one metric of a host is *held* for such a reason, no other is accepted, or the recovery would be a fault in that
one.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from oddhost.core.jit import compile_subroutine
from oddhost.engine import parameters as params
from oddhost.engine.features.baseline import accept_level, is_freeze_overdue, mark_level_accepted, mark_level_held
from oddhost.engine.features.exhaustion import BIN_SECONDS
from oddhost.engine.features.preprocessing import NO_ROLE, SYMPTOM
from oddhost.engine.features.seasonality import DAILY_HISTORY_DAYS, PROFILE_BINS
from oddhost.engine.scoring.threshold import get_acceptance_delay

if TYPE_CHECKING:
    from oddhost.engine.components import HostState, MetricState, MetricStates

_PART_COUNT = 4


def is_harmful_level(metric: MetricState) -> bool:
    """Return whether the metric is a symptom or near its capacity, so that a lasting change in it needs a person."""
    metadata, reading = metric.metadata, metric.preprocessing.last_reading
    if metadata.role == SYMPTOM or metric.exhaustion.is_at_risk:
        return True
    if metadata.fill_direction:
        headroom = (metadata.capacity - reading) * metadata.fill_direction
        return headroom < params.NEAR_CAPACITY * max(abs(metadata.capacity), metric.exhaustion.max_headroom)
    headroom = reading if metadata.benign_direction > 0 else metadata.full_scale - reading
    return abs(headroom) < params.NEAR_CAPACITY * metadata.full_scale


_is_harmful_level = compile_subroutine(is_harmful_level)


@compile_subroutine
def is_acceptance_blocked(metric: MetricState) -> bool:
    """Return whether a lasting change in the metric is confirmed, a symptom or near capacity."""
    return metric.baseline.confirmed_direction != 0 or _is_harmful_level(metric)


@compile_subroutine
def accept_lasting_levels(host: HostState, metrics: MetricStates, last_bin: int, now: float) -> None:
    """Accept the levels that are due after `last_bin`, which is counted from the Unix epoch in local time."""
    for index in range(len(metrics)):
        metric = metrics[index]
        duration = get_acceptance_delay(host.threshold, metric.metadata.role != NO_ROLE)
        if (
            _is_in_fault(metric, now)
            and not metric.metadata.is_muted
            and now - metric.baseline.frozen_since >= params.HOLD_DELAY
            and (is_acceptance_blocked(metric) or _is_worsening(metric, last_bin, now, duration))
        ):
            mark_level_held(host.baseline, now)
    # The delay covers a noisy reading, and the records in which other metrics follow a recovery.
    is_held = now - host.baseline.held_at < max(params.HOLD_DELAY, params.FREEZE_OPENING_RECORDS * host.clock.interval)
    for index in range(len(metrics)):
        metric = metrics[index]
        duration = get_acceptance_delay(host.threshold, metric.metadata.role != NO_ROLE)
        is_in_fault = _is_in_fault(metric, now)
        if is_freeze_overdue(metric.baseline, now, duration) and (
            metric.baseline.is_rebaselined or (is_in_fault and not is_held)
        ):
            accept_level(metric.baseline, now)
            if is_in_fault and not metric.metadata.is_muted:
                mark_level_accepted(host.baseline)


@compile_subroutine
def _is_in_fault(metric: MetricState, now: float) -> bool:
    preprocessing = metric.preprocessing
    is_present = now - preprocessing.last_read_at <= params.CARRY_FORWARD_INTERVALS * preprocessing.interval
    return metric.baseline.is_frozen and not metric.baseline.is_rebaselined and is_present


@compile_subroutine
def _is_worsening(metric: MetricState, last_bin: int, now: float, duration: float) -> bool:
    """Return whether an overdue metric was further out in the last part of `duration` than in each earlier part."""
    if not is_freeze_overdue(metric.baseline, now, duration):
        return False
    seasonality, direction = metric.seasonality, math.copysign(1.0, metric.baseline.sustained_deviation)
    part_bins, latest = int(duration / BIN_SECONDS) // _PART_COUNT, math.nan
    for part in range(_PART_COUNT):
        total = count = 0.0
        for index in range(last_bin - (part + 1) * part_bins + 1, last_bin - part * part_bins + 1):
            mean = seasonality.bin_means[index // PROFILE_BINS % DAILY_HISTORY_DAYS, index % PROFILE_BINS]
            if not math.isnan(mean):
                total += mean - (seasonality.profile[index % PROFILE_BINS] if seasonality.profile_days else 0.0)
                count += 1
        if part == 0:
            latest = direction * total / count
        elif not count or latest < direction * total / count + metric.scale.medium_scale:
            return False
    return not math.isnan(latest)
