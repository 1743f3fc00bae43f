"""One host's detector: it runs the main loop over records, and does what the loop stops for."""

from dataclasses import dataclass, field, replace

import numpy as np

from oddhost.core.arrays import Float32Array, Int64Array, StructuredArray
from oddhost.core.incident import Ending
from oddhost.core.time import MICROSECONDS_PER_SECOND, NEVER_US
from oddhost.engine import loop
from oddhost.engine import parameters as params
from oddhost.engine.batch import RecordBatch
from oddhost.engine.components import HOST_LAYOUT, HostState
from oddhost.engine.features.baseline import clear_confirmations, set_confirmed_directions
from oddhost.engine.features.calendar import align_calendar, set_seasonal_overrides
from oddhost.engine.features.preprocessing import count_untracked_values
from oddhost.engine.feedback.classifier import FeedbackClassifier, fit_classifier, reset_classifier_state
from oddhost.engine.feedback.confirmation import find_confirmed_directions, find_fault_start_us
from oddhost.engine.feedback.level_shifts import review_level_shifts
from oddhost.engine.feedback.naming import classify_fault
from oddhost.engine.feedback.store import FeedbackStore, select_latest_verdicts
from oddhost.engine.feedback.suppression import build_suppression_rules, find_disabled_bins, find_normal_days
from oddhost.engine.incidents.alarm import close_alarm, reopen_alarm
from oddhost.engine.incidents.forecasts import apply_forecast_verdicts, update_forecasts
from oddhost.engine.incidents.history import RecordWindow, read_history
from oddhost.engine.incidents.record import IncidentRecord, IncidentRecorder
from oddhost.engine.long_gaps import enter_gap, undo_gap
from oddhost.engine.metric_registry import MetricRegistry
from oddhost.engine.metric_turnover import add_metrics, replace_metrics
from oddhost.engine.scoring.recurrence import mark_confirmed_excursions
from oddhost.engine.scoring.svdd import Svdd
from oddhost.engine.scoring.threshold import set_dismissal_factor, set_threshold_multiplier
from oddhost.engine.settings import EngineSettings

_NOT_DUE = 2**62
_WORKSPACE = loop.Workspace()


@dataclass
class SharedContext:
    """All that the hosts' detectors share: the settings and the log of verdicts."""

    settings: EngineSettings
    feedback: FeedbackStore = field(default_factory=FeedbackStore)


@dataclass
class HostDetector:
    """One host's state, fitted models and incidents."""

    name: str
    host_array: StructuredArray = field(default_factory=lambda: HOST_LAYOUT.create_array(1))
    """The `HostState` as an array of one element, which compiled code can write to."""
    registry: MetricRegistry = field(default_factory=MetricRegistry)
    svdd: Svdd = field(default_factory=Svdd)
    classifier: FeedbackClassifier = field(default_factory=FeedbackClassifier)
    suppression_rules: Float32Array = field(default_factory=lambda: np.zeros((0, 2, 0, 2), np.float32))
    reverted_shifts: list[str] = field(default_factory=list)
    """The keys of the level shifts that have reverted. See `review_level_shifts`."""
    recorder: IncidentRecorder | None = None
    """The open incident."""
    ended_incidents: list[IncidentRecord] = field(default_factory=list)
    forecasts: list[IncidentRecord] = field(default_factory=list)
    """The forecast incidents, ended and open, by start."""
    tail_index: int | None = None
    """While the traces of the last ended incident still grow, the index of the first record that they lack."""
    collect_at: int = _NOT_DUE
    """The record count at which the loop stops for the traces."""
    waiting_names: list[str] = field(default_factory=list)
    """The metrics for which there was no room, the oldest first."""
    before_gap: "HostDetector | None" = None
    """A copy from before the latest long gap, until enough records have confirmed the times after it."""

    @property
    def host(self) -> HostState:
        """A view of the host's state."""
        return HostState(self.host_array[0])

    def configure(self, settings: EngineSettings) -> None:
        """Apply the settings, which may differ from those under which the state was learned."""
        set_threshold_multiplier(self.host.threshold, settings.threshold_multiplier)
        self.registry.configure(settings)
        align_calendar(self.host, self.registry.states, settings.timezone)

    def process(self, batch: RecordBatch, rows: Int64Array, context: SharedContext) -> int:
        """Evaluate `rows`, which are in time order, and write their scores and alarms into `batch`.

        Return the number of values that were skipped because the host had no room for their metrics.
        """
        untracked_count = 0
        while len(rows):
            column_map = self.registry.match_columns(batch.names)
            done_count, stop_flags = self._run_loop(batch, rows, column_map)
            rows = rows[done_count:]
            if stop_flags == loop.NEW_METRIC and (skipped_count := add_metrics(self, batch, rows[0], context)):
                untracked_count += skipped_count
                count_untracked_values(self.host.validity, skipped_count)
                columns, unknown_columns = self.registry.match_columns(batch.names)
                rows, (_, stop_flags) = rows[1:], self._run_loop(batch, rows[:1], (columns, unknown_columns[:0]))
            if stop_flags == loop.LONG_GAP:
                enter_gap(self, int(batch.times_us[rows[0]]), context)
            elif stop_flags == loop.INSIDE_GAP:
                undo_gap(self, context)
            elif stop_flags and stop_flags != loop.NEW_METRIC:
                self._handle_stop(stop_flags, context)
        return untracked_count

    def _run_loop(
        self, batch: RecordBatch, rows: Int64Array, column_map: tuple[Int64Array, Int64Array]
    ) -> tuple[int, int]:
        registry, svdd = self.registry, self.svdd
        svdd_model = (svdd.support_vectors, svdd.weights, svdd.gamma, svdd.new_samples)
        models = (svdd_model, self.classifier[:], self.suppression_rules)
        states, workspace = (self.host_array, registry.states), _WORKSPACE.get_arrays(len(registry.names))
        return loop.process_rows(states, batch.get_arrays(), rows, column_map, models, self.collect_at, workspace)

    def _handle_stop(self, stop_flags: int, context: SharedContext) -> None:
        host = self.host
        if stop_flags & (loop.COLLECT_TRACES | loop.OPENED):
            self._collect_traces()
            self.tail_index = None
            if stop_flags & loop.OPENED:
                self.recorder = IncidentRecorder.start(host, self.registry)
            self.collect_at = self.recorder.collect_at if self.recorder else _NOT_DUE
        if stop_flags & loop.CLOSED:
            self.close_incident("accepted" if host.alarm.is_level_accepted else "recovered", context)
        if stop_flags & loop.SUPERSEDED:
            self.close_incident("superseded", context)
        if stop_flags & loop.FORECAST:
            self.forecasts = update_forecasts(
                self.forecasts, self.name, host, self.registry, context.settings.knowledge
            )
        if stop_flags & loop.REFIT:
            if (
                self.before_gap
                and host.clock.record_count - host.clock.gap_record_count >= params.GAP_CONFIRMATION_RECORDS
            ):
                self.before_gap = None
            replace_metrics(self, [], np.zeros(len(self.registry.names), bool), 0.0, context)
            self.svdd.refit(host.svdd, host.clock)
        if stop_flags & (loop.REFIT | loop.RETRAIN):
            self.retrain(context)

    def retrain(self, context: SharedContext) -> None:
        """Rebuild all that follows from verdicts out of the active ones, so that a withdrawn one has no effect."""
        host, timezone = self.host, context.settings.timezone
        clock, calendar = host.clock, host.calendar
        active = context.feedback.get_active_feedback(self.name)
        apply_forecast_verdicts([record for record in active if record.forecast_id], self.registry, clock.last_us)
        feedback = [record for record in active if not record.forecast_id]
        feedback, self.reverted_shifts = review_level_shifts(feedback, self.reverted_shifts, host, self.registry)
        if self.recorder:
            start_us = find_fault_start_us(self.recorder.start_us, host, self.registry)
            directions = find_confirmed_directions(feedback, start_us, host, self.registry.names)
            set_confirmed_directions(self.registry.states, directions, clock.last_us / MICROSECONDS_PER_SECOND)
        latest = select_latest_verdicts(feedback)
        mark_confirmed_excursions(host.recurrence, [(item.start_us, item.end_us) for item in latest if item.anomalous])
        dismissed_us = [item.start_us for item in latest if not item.anomalous]
        set_dismissal_factor(host.threshold, dismissed_us, clock.last_us, context.settings.sensitivity)
        self.suppression_rules = build_suppression_rules(latest, self.registry)
        self.classifier = FeedbackClassifier()
        if feedback:
            self.classifier = fit_classifier(feedback, self.registry.names, self.read_history(), clock.interval)
        if not self.classifier.weight:
            reset_classifier_state(host.classifier)
        disabled_bins = find_disabled_bins(latest, clock.last_us, timezone)
        set_seasonal_overrides(calendar, disabled_bins, find_normal_days(latest, calendar.day, timezone))

    def read_history(self) -> RecordWindow:
        """Return every record in the history buffer."""
        return read_history(self.host.history, self.registry.states)

    def get_history_start_us(self) -> int:
        """Return the time of the oldest record in the history buffer."""
        times_us = self.host.history.times_us
        return int(times_us[times_us != NEVER_US].min(initial=-NEVER_US))

    def stop_tracing(self) -> None:
        """Stop extending the traces of the last ended incident."""
        self.tail_index, self.collect_at = None, _NOT_DUE

    def _collect_traces(self) -> None:
        """Extend the traces of the open incident, or of the one that has just ended, to the latest record."""
        if self.recorder:
            self.recorder.collect(self.host, self.registry)
        elif self.tail_index is not None and self.tail_index < (record_count := self.host.clock.record_count):
            incident = self.ended_incidents[-1]
            self.ended_incidents[-1] = incident.extend_traces(self.host, self.registry, record_count - self.tail_index)
            self.tail_index = record_count

    def _build_open_incident(self, context: SharedContext, ending: Ending | None = None) -> IncidentRecord | None:
        if self.recorder is None:
            return None
        record = self.recorder.build_record(self.name, self.host, self.registry, context.settings.knowledge, ending)
        examples = context.feedback.get_fault_examples(self.name, record.end_us)
        return replace(record, learned_fault=classify_fault(record.sample, examples))

    def close_incident(self, ending: Ending, context: SharedContext) -> None:
        """End the open incident, if there is one."""
        if record := self._build_open_incident(context, ending):
            self.ended_incidents.append(record)
            self.recorder, self.tail_index = None, self.host.clock.record_count
            self.collect_at = self.tail_index + params.TRACE_TAIL
            close_alarm(self.host.alarm)
            if ending != "superseded":  # its successor goes on holding the confirmed levels
                clear_confirmations(self.registry.states)

    def reopen_incident(self, record: IncidentRecord) -> None:
        """Make an ended incident the open one. An incident that is open now becomes part of it."""
        self._collect_traces()
        host = self.host
        self.ended_incidents = [incident for incident in self.ended_incidents if incident.id != record.id]
        self.recorder = self.recorder or IncidentRecorder.start(host, self.registry)
        self.recorder.prepend_incident(record, self.registry.names, host.clock.interval)
        self.tail_index, self.collect_at = None, self.recorder.collect_at
        reopen_alarm(host.alarm, host.clock.last_us)

    def get_incident_records(self, context: SharedContext) -> list[IncidentRecord]:
        """Return the ended incidents that have not been released and the open ones: forecasts, then anomalies."""
        self._collect_traces()
        record = self._build_open_incident(context)
        return [*self.forecasts, *self.ended_incidents, *([record] if record else [])]

    def release_incidents(self) -> None:
        """Drop the ended incidents, which the caller has stored, except one whose traces still grow."""
        self.forecasts = [record for record in self.forecasts if record.ending is None]
        del self.ended_incidents[: len(self.ended_incidents) - (self.tail_index is not None)]
