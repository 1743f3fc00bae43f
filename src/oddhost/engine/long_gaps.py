"""Long gaps: the records after one may be wrongly dated, so a detector can be rolled back to before it."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import TYPE_CHECKING

from oddhost.core.time import MICROSECONDS_PER_SECOND, NEVER_US
from oddhost.engine.features.baseline import clear_deviations, clear_future_holds
from oddhost.engine.features.calendar import rewind_calendar
from oddhost.engine.features.clock import cancel_gap, set_skipped_counts, start_gap
from oddhost.engine.features.preprocessing import clear_readings
from oddhost.engine.incidents.history import clear_history

if TYPE_CHECKING:
    from oddhost.engine.detector import HostDetector, SharedContext


def enter_gap(detector: HostDetector, end_us: int, context: SharedContext) -> None:
    """Note a long gap up to `end_us`, and keep a copy of the detector if an earlier record may still arrive."""
    detector.before_gap = None
    if not context.settings.is_input_ordered:
        detector.before_gap = copy.deepcopy(detector)
    start_gap(detector.host.clock, end_us)


def undo_gap(detector: HostDetector, context: SharedContext) -> None:
    """Discard the records after the latest long gap, or all of them if there was none, as wrongly dated."""
    clock = detector.host.clock
    counts = clock.stale_count, clock.misdated_count + clock.record_count - clock.gap_record_count
    if detector.before_gap or clock.gap_end_us == NEVER_US:
        vars(detector).update(vars(detector.before_gap or type(detector)(detector.name)))
        detector.configure(context.settings)
    else:
        _rewind_detector(detector, context)
    set_skipped_counts(detector.host.clock, *counts)
    detector.retrain(context)


def _rewind_detector(detector: HostDetector, context: SharedContext) -> None:
    """Undo a gap without a copy. The seasonal history that the gap has cleared is lost."""
    host, metrics = detector.host, detector.registry.states
    cancel_gap(host.clock)
    last_us = host.clock.last_us
    detector.close_incident("gone", context)
    detector.ended_incidents = [
        replace(incident, end_us=min(incident.end_us, last_us))
        for incident in detector.ended_incidents
        if incident.start_us <= last_us
    ]
    detector.forecasts = [record for record in detector.forecasts if record.end_us <= last_us]
    detector.stop_tracing()
    rewind_calendar(host, context.settings.timezone)
    clear_history(host.history, last_us)
    clear_readings(metrics, last_us / MICROSECONDS_PER_SECOND)
    clear_deviations(metrics, adopt_level=False)
    clear_future_holds(host.baseline, metrics, last_us / MICROSECONDS_PER_SECOND)
