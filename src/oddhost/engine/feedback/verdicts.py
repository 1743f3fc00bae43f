"""Apply a verdict: sample the records that it is about, and end the incident that it labels normal."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from oddhost.core.errors import OddhostError
from oddhost.core.incident import VerdictInput, compute_stable_id
from oddhost.core.time import MICROSECONDS_PER_SECOND, from_us
from oddhost.engine import parameters as params
from oddhost.engine.batch import RecordBatch
from oddhost.engine.detector import HostDetector, SharedContext
from oddhost.engine.features.baseline import clear_deviations
from oddhost.engine.features.clock import rewind_clock
from oddhost.engine.features.exhaustion import end_forecast
from oddhost.engine.features.preprocessing import clear_readings
from oddhost.engine.features.quantization import to_feature_matrix
from oddhost.engine.features.seasonality import LOWER, UPPER
from oddhost.engine.features.trend import end_drift_alerts
from oddhost.engine.feedback.level_shifts import find_accepted_shifts, has_later_freeze, rebaseline_frozen_metrics
from oddhost.engine.feedback.resumption import retrain_and_resume
from oddhost.engine.feedback.store import FeedbackRecord, LevelShift
from oddhost.engine.incidents.alarm import close_alarm
from oddhost.engine.incidents.forecasts import find_resource_metrics
from oddhost.engine.incidents.history import RECENT_RECORDS, THINNING, RecordWindow, clear_history, concatenate_windows
from oddhost.engine.incidents.record import IncidentRecord
from oddhost.engine.incidents.sample import DeviationSample

_TIME_FORMAT = "%Y-%m-%d %H:%M:%S"


def apply_verdict(
    detector: HostDetector,
    context: SharedContext,
    start_us: int,
    end_us: int,
    verdict: VerdictInput,
    supplied_records: RecordBatch | None,
    persisted_incidents: Sequence[IncidentRecord],
    incident_id: str | None,
) -> FeedbackRecord:
    """Add a verdict to the log, and retrain its host. `Engine.add_verdict` describes the parameters."""
    anomalous, fault = bool(verdict.anomalous), (verdict.fault or "").strip() or None
    if start_us > end_us:
        raise OddhostError(f"the range ends ({from_us(end_us)}) before it starts ({from_us(start_us)})")
    if fault and not anomalous:
        raise OddhostError(f"a range that was normal cannot have the fault {fault!r}")
    incidents = [*persisted_incidents, *detector.get_incident_records(context)]
    forecast = next((item for item in incidents if item.id == incident_id and item.exhaustion_us is not None), None)
    incidents = [
        incident
        for incident in incidents
        if incident.exhaustion_us is None and incident.start_us <= end_us and incident.end_us >= start_us
    ]
    sample = (
        forecast.sample if forecast else sample_range(detector, context, start_us, end_us, incidents, supplied_records)
    )
    record = FeedbackRecord(
        id=compute_stable_id(
            forecast.id if forecast else detector.name, (start_us, end_us), anomalous, fault, verdict.author
        ),
        host=detector.name,
        start_us=start_us,
        end_us=end_us,
        anomalous=anomalous,
        fault=fault,
        author=verdict.author,
        given_us=detector.host.clock.last_us,
        sample=sample,
        alarmed=bool(sample.rows.alert_ratios.max() >= 1),
        decision=None if forecast else detector.classifier.compute_min_decision(to_feature_matrix(sample.rows.codes)),
        forecast_id=forecast.id if forecast else None,
    )
    if forecast and not anomalous:
        _dismiss_forecast(record, forecast, detector, context)
    elif not anomalous:
        _apply_dismissal(record, detector, context, incidents)
    for repeated in [old for old in context.feedback.get_host_feedback(detector.name) if old.id == record.id]:
        record.shifts = record.shifts or repeated.shifts
        context.feedback.remove(repeated)
    context.feedback.add(record)
    retrain_and_resume(detector, context, record, [forecast] if forecast else incidents)
    return record


def _dismiss_forecast(
    record: FeedbackRecord, forecast: IncidentRecord, detector: HostDetector, context: SharedContext
) -> None:
    """Store the level at which a forecast was dismissed, and end it if it is open."""
    registry, knowledge, calendar = detector.registry, context.settings.knowledge, detector.host.calendar
    for index in find_resource_metrics(forecast, registry, knowledge):
        preprocessing = registry.get_state(index).preprocessing
        level = preprocessing.last_reading - preprocessing.origin
        record.shifts += (LevelShift(registry.names[index], level, level, calendar.day, calendar.profile_bin),)
        if forecast.ending is None:
            end_forecast(registry.get_state(index).exhaustion)
    if forecast.ending is None:
        detector.forecasts = [
            replace(item, ending="new normal") if item.id == forecast.id else item for item in detector.forecasts
        ]


def _apply_dismissal(
    record: FeedbackRecord, detector: HostDetector, context: SharedContext, incidents: list[IncidentRecord]
) -> None:
    """Store the levels that a dismissal accepts, and end the open incident if it is the one dismissed."""
    host, registry, recorder = detector.host, detector.registry, detector.recorder
    for incident in incidents:
        record.shifts += find_accepted_shifts(incident, registry, context.settings.timezone)
    for earlier in context.feedback.get_active_feedback(detector.name):
        if record.supersedes(earlier):  # a second dismissal keeps the levels that the first accepted
            record.shifts += tuple(shift for shift in earlier.shifts if shift not in record.shifts)
    if recorder and record.start_us <= host.clock.last_us and record.end_us >= recorder.start_us:
        record.shifts += rebaseline_frozen_metrics(host, registry, record.end_us)
        ewma_progress = 1 - (1 - params.SMOOTHING_ALPHA) ** (host.clock.record_count - recorder.first_index)
        record.bias_correction = min(1 / ewma_progress, params.SUPPRESSION_MARGIN)
        if not has_later_freeze(host, registry, record.end_us):
            detector.close_incident("new normal", context)


def sample_range(
    detector: HostDetector,
    context: SharedContext,
    start_us: int,
    end_us: int,
    incidents: Sequence[IncidentRecord] = (),
    supplied_records: RecordBatch | None = None,
) -> DeviationSample:
    """Sample a range from the history buffer, the samples of `incidents`, and a replay of `supplied_records`."""
    names, history = detector.registry.names, detector.read_history()
    windows, bounds = [history.select_range(start_us, end_us)], []
    for incident in incidents:
        windows.append(incident.sample.get_aligned_rows(names).select_range(start_us, end_us))
        if start_us <= incident.start_us and incident.end_us <= end_us:
            bounds.append(incident.sample.align_metrics(incident.sample.bounds, names))
    if supplied_records is not None:
        windows += _replay_range(detector, context, supplied_records, start_us, end_us)
    window = concatenate_windows(*windows)
    if not len(window) and supplied_records is None:
        window = _find_nearest_record(history, start_us, end_us, detector.host.clock.interval)
    if not len(window):
        raise OddhostError(_describe_empty_range(detector, start_us, end_us, supplied_records is not None))
    sample = DeviationSample.from_window(detector.registry, window[np.unique(window.times_us, return_index=True)[1]])
    all_bounds = np.stack([sample.bounds, *bounds])
    return replace(sample, bounds=np.stack([all_bounds[:, UPPER].max(axis=0), all_bounds[:, LOWER].min(axis=0)]))


def _find_nearest_record(history: RecordWindow, start_us: int, end_us: int, interval: float) -> RecordWindow:
    """For a range between two thinned records, return the nearer one, which represents it. Otherwise return none."""
    distances_us = np.maximum(start_us - history.times_us, history.times_us - end_us)
    is_within_history = history.times_us[0] < start_us < history.times_us[-1]
    if not is_within_history or distances_us.min() > THINNING * interval * MICROSECONDS_PER_SECOND:
        return history[:0]
    return replace(history[[distances_us.argmin()]], times_us=np.array([start_us]))


def _describe_empty_range(detector: HostDetector, start_us: int, end_us: int, has_supplied_records: bool) -> str:
    name, last_us = detector.name, detector.host.clock.last_us
    time_range = f"from {from_us(start_us):{_TIME_FORMAT}} to {from_us(end_us):{_TIME_FORMAT}} UTC"
    if has_supplied_records:
        return f"the supplied records hold none of {name} {time_range}"
    if start_us > last_us:
        return f"{name} has no records {time_range}; its last is from {from_us(last_us):{_TIME_FORMAT}}"
    return f"{name} has no buffered records {time_range}; pass them (records= in Python, --source on the command line)"


def _replay_range(
    detector: HostDetector, context: SharedContext, batch: RecordBatch, start_us: int, end_us: int
) -> list[RecordWindow]:
    """Evaluate old records on a copy of the detector: with today's profile and scales, and the levels of that time."""
    order = np.argsort(batch.times_us, kind="stable")
    times_us = batch.times_us[order]
    lead_in_rows = order[times_us < start_us][-RECENT_RECORDS:]
    range_rows = order[(times_us >= start_us) & (times_us <= end_us)]
    if not len(range_rows):
        return []
    clone = HostDetector(detector.name, *copy.deepcopy((detector.host_array, detector.registry, detector.svdd)))
    host, without_feedback = clone.host, SharedContext(context.settings)
    rewind_clock(host.clock, int(batch.times_us[np.concatenate([lead_in_rows, range_rows])[0]]))
    clear_history(host.history)
    close_alarm(host.alarm)
    clear_readings(clone.registry.states, host.clock.last_us / MICROSECONDS_PER_SECOND)
    clone.retrain(without_feedback)
    clone.process(batch, lead_in_rows, without_feedback)
    # After two time constants, the fast EWMA has reached the lead-in's level.
    clear_deviations(clone.registry.states, adopt_level=len(lead_in_rows) >= 2 / params.FAST_ALPHA)
    end_drift_alerts(clone.registry.states)
    windows = []
    for offset in range(0, len(range_rows), RECENT_RECORDS):
        rows = range_rows[offset : offset + RECENT_RECORDS]
        clone.process(batch, rows, without_feedback)
        window = clone.read_history().select_range(batch.times_us[rows[0]], end_us)
        windows.append(DeviationSample.from_window(clone.registry, window).get_aligned_rows(detector.registry.names))
    return windows
