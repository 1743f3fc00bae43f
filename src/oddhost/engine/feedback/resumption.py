"""Resumption: reopen an incident that a verdict ended by mistake, while its fault goes on."""

from collections.abc import Sequence
from dataclasses import replace

from oddhost.core.arrays import BoolArray
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.engine import parameters as params
from oddhost.engine.detector import HostDetector, SharedContext
from oddhost.engine.features.acceptance import is_harmful_level
from oddhost.engine.features.baseline import BaselineState, get_acceptance_time, revoke_acceptance
from oddhost.engine.features.exhaustion import BIN_SECONDS, resume_forecast
from oddhost.engine.feedback.store import FeedbackRecord
from oddhost.engine.incidents.forecasts import find_resource_metrics
from oddhost.engine.incidents.record import IncidentRecord


def retrain_and_resume(
    detector: HostDetector, context: SharedContext, changed: FeedbackRecord, incidents: Sequence[IncidentRecord]
) -> None:
    """Retrain a host after the verdict `changed` was given or withdrawn, and reopen an incident in its range.

    `incidents` includes those in that range that the detector has released.
    """
    is_rebaselined = BaselineState.is_rebaselined.get_column(detector.registry.states)
    was_rebaselined = is_rebaselined.copy()
    detector.retrain(context)
    active = context.feedback.get_active_feedback(detector.name)
    for incident in sorted(incidents, key=lambda incident: incident.start_us):
        if incident.ending not in ("new normal", "accepted") or not changed.applies_to(incident):
            continue
        label = next((record.anomalous for record in reversed(active) if record.applies_to(incident)), None)
        if label is False or (incident.ending == "accepted" and not label):
            continue
        if incident.exhaustion_us is not None:
            _resume_forecast(detector, context, incident)
        elif _restore_freezes(detector, incident, was_rebaselined & ~is_rebaselined, is_confirmed=bool(label)):
            detector.reopen_incident(incident)
            detector.retrain(context)
            return


def _restore_freezes(
    detector: HostDetector, incident: IncidentRecord, is_restored: BoolArray, *, is_confirmed: bool
) -> bool:
    """Freeze again the incident's metrics that should not have been accepted. Return whether the fault goes on.

    `is_restored` marks the metrics whose rebaseline has just ended.
    """
    registry, clock = detector.registry, detector.host.clock
    start, end, now = (
        time_us / MICROSECONDS_PER_SECOND for time_us in (incident.start_us, incident.end_us, clock.last_us)
    )
    names = {metric.name for metric in incident.attributions}
    for index in (index for index, name in enumerate(registry.names) if name in names):
        metric = registry.get_state(index)
        was_accepted = start < get_acceptance_time(metric.baseline) <= end + params.FREEZE_MAX_DURATION + BIN_SECONDS
        if was_accepted and (is_confirmed or is_harmful_level(metric)):
            noise = params.NOISE_DEVIATION * metric.scale.sustained_scale
            is_restored[index] |= revoke_acceptance(metric.baseline, noise)
    # An incident without a freeze goes on if its alarm would not have closed yet.
    return bool(is_restored.any()) or now - end < params.FREEZE_OPENING_RECORDS * clock.interval


def _resume_forecast(detector: HostDetector, context: SharedContext, forecast: IncidentRecord) -> None:
    """Reopen a forecast unless its resource has stopped filling. It replaces a later forecast of that resource."""
    registry, (attribution,) = detector.registry, forecast.attributions
    if attribution.name not in registry.names:
        return
    metric, end = registry.get_state(registry.names.index(attribution.name)), forecast.end_us / MICROSECONDS_PER_SECOND
    is_recent = detector.host.clock.last_us / MICROSECONDS_PER_SECOND - end < params.FORECAST_MIN_TIMEOUT
    has_filled = (metric.preprocessing.last_reading - attribution.actual) * metric.metadata.fill_direction > 0
    if metric.exhaustion.reset_at > end or not (is_recent or has_filled or metric.exhaustion.is_at_risk):
        return
    resume_forecast(metric.exhaustion)
    resource_names = {
        registry.names[index] for index in find_resource_metrics(forecast, registry, context.settings.knowledge)
    }
    others = [
        other
        for other in detector.forecasts
        if other.id != forecast.id and (other.ending or other.attributions[0].name not in resource_names)
    ]
    detector.forecasts = sorted([*others, replace(forecast, ending=None)], key=lambda record: record.start_us)
