"""The new normal: metrics that a verdict accepts at the level where an incident found them."""

from dataclasses import replace

import numpy as np

from oddhost.core.arrays import BoolArray
from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY, get_local_day_and_second
from oddhost.engine import parameters as params
from oddhost.engine.components import HostState, MetricState
from oddhost.engine.features.baseline import BaselineState, retain_rebaselines, start_rebaseline
from oddhost.engine.features.preprocessing import MetadataState
from oddhost.engine.features.seasonality import DAILY_HISTORY_DAYS, PROFILE_BINS
from oddhost.engine.feedback.store import FeedbackRecord, LevelShift
from oddhost.engine.incidents.record import IncidentRecord
from oddhost.engine.metric_registry import MetricRegistry


def rebaseline_frozen_metrics(host: HostState, registry: MetricRegistry, until_us: int) -> tuple[LevelShift, ...]:
    """Accept the current level of every metric that was frozen by `until_us`, and return those shifts."""
    shifts, day, profile_bin = [], host.calendar.day, host.calendar.profile_bin
    is_frozen = BaselineState.is_frozen.get_column(registry.states)
    for index in np.flatnonzero(is_frozen & ~_find_later_freezes(host, registry, until_us)).tolist():
        metric = registry.get_state(index)
        baseline, seasonality = metric.baseline, metric.seasonality
        start_rebaseline(baseline)
        expected = float(seasonality.profile[profile_bin]) if seasonality.profile_days else metric.scale.median
        old_level, new_level = expected + baseline.ewma_slow, expected + baseline.frozen_level
        shifts.append(LevelShift(registry.names[index], old_level, new_level, day, profile_bin))
    return tuple(shifts)


def find_accepted_shifts(
    incident: IncidentRecord, registry: MetricRegistry, timezone: str | None
) -> tuple[LevelShift, ...]:
    """Return the shifts of the metrics that an ended incident left at a new level."""
    if incident.ending != "accepted":
        return ()
    shifts, is_during = [], (incident.times_us >= incident.start_us) & (incident.times_us <= incident.end_us)
    for column, (metric, band_width) in enumerate(zip(incident.attributions, incident.band_widths, strict=False)):
        actual, expected = incident.values[:, column].T
        outside_rows = np.flatnonzero(is_during & (np.abs(actual - expected) > band_width))
        if metric.name in registry.names and 2 * len(outside_rows) > is_during.sum():
            row = outside_rows[len(outside_rows) // 2]
            origin = registry.get_state(registry.names.index(metric.name)).preprocessing.origin
            day, second = get_local_day_and_second(incident.times_us[row], timezone)
            old_level, new_level = float(expected[row] - origin), float(actual[row] - origin)
            shifts.append(LevelShift(metric.name, old_level, new_level, day, second * PROFILE_BINS // SECONDS_PER_DAY))
    return tuple(shifts)


def has_later_freeze(host: HostState, registry: MetricRegistry, until_us: int) -> bool:
    """Return whether a metric that is not muted froze after `until_us`."""
    is_muted = MetadataState.is_muted.get_column(registry.states)
    return bool((_find_later_freezes(host, registry, until_us) & ~is_muted).any())


def _find_later_freezes(host: HostState, registry: MetricRegistry, until_us: int) -> BoolArray:
    smoothing_lag = host.clock.interval / params.SMOOTHING_ALPHA  # by which a freeze may follow its cause
    deadline = until_us / MICROSECONDS_PER_SECOND + smoothing_lag
    is_later = BaselineState.frozen_since.get_column(registry.states) > deadline
    return np.asarray(BaselineState.is_frozen.get_column(registry.states) & is_later)


def review_level_shifts(
    feedback: list[FeedbackRecord], known_reversions: list[str], host: HostState, registry: MetricRegistry
) -> tuple[list[FeedbackRecord], list[str]]:
    """Return `feedback` without the shifts that have reverted, and the keys of those shifts for the next review.

    A later confirmation in a dismissed range cancels its shifts too. Every rebaseline that has no shift left is ended.
    """
    indices, known = {name: index for index, name in enumerate(registry.names)}, set(known_reversions)
    is_shifted, reviewed, reversions = np.zeros(len(indices), bool), [], []
    for position, record in enumerate(feedback):
        lasting = []
        is_cancelled = record.shifts and any(
            later.anomalous and later.overlaps(record.start_us, record.end_us) for later in feedback[position + 1 :]
        )
        for shift in (shift for shift in record.shifts if shift.name in indices and not is_cancelled):
            key = f"{record.id} {record.given_us} {shift.name}"
            if key in known or _has_reverted(shift, record, host, registry.get_state(indices[shift.name])):
                reversions.append(key)
            else:
                lasting.append(shift)
                is_shifted[indices[shift.name]] = True
        reviewed.append(replace(record, shifts=tuple(lasting)) if record.shifts else record)
    retain_rebaselines(registry.states, is_shifted)
    return reviewed, reversions


def _has_reverted(shift: LevelShift, record: FeedbackRecord, host: HostState, metric: MetricState) -> bool:
    """Return whether the metric went back to its old level at once or, as after a weekend, within a week."""
    age = (host.clock.last_us - record.given_us) / MICROSECONDS_PER_SECOND
    if age < params.FREEZE_MAX_DURATION and metric.baseline.has_reverted:
        return True
    today = host.calendar.day
    days = np.arange(max(shift.day + 1, today - DAILY_HISTORY_DAYS + 1), min(today + 1, shift.day + DAILY_HISTORY_DAYS))
    levels = metric.seasonality.bin_means[days % DAILY_HISTORY_DAYS, shift.profile_bin]
    return bool((np.abs(levels - shift.old_level) < np.abs(levels - shift.new_level)).any())
