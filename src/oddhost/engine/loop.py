"""The compiled main loop: evaluate a host's records one by one, until something needs Python."""

import math
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from oddhost import svm
from oddhost.core import time
from oddhost.core.arrays import Float32Array, Int64Array
from oddhost.core.jit import compile_entry_point, compute_cache_key
from oddhost.core.time import MICROSECONDS_PER_SECOND, NEVER_US, SECONDS_PER_DAY
from oddhost.engine import parameters as params
from oddhost.engine.batch import BatchArrays
from oddhost.engine.components import HostState, MetricStates, learn_with_components, score_with_components
from oddhost.engine.features.baseline import start_baseline_record
from oddhost.engine.features.calendar import advance_calendar
from oddhost.engine.features.clock import advance_clock, count_record, is_after_long_gap, is_in_unconfirmed_gap
from oddhost.engine.features.extraction import MetricFeatures, extract_features
from oddhost.engine.feedback.classifier import (
    FeedbackClassifier,
    boost_alert_ratio,
    compute_classifier_score,
    update_classifier_state,
)
from oddhost.engine.feedback.suppression import record_rule_match
from oddhost.engine.incidents.alarm import close_on_new_fault, get_resolve_duration, is_attributable, update_alarm
from oddhost.engine.incidents.attribution import reset_attribution, update_attribution
from oddhost.engine.incidents.history import append_record
from oddhost.engine.scoring.component import RecordContext
from oddhost.engine.scoring.evidence import compute_alert_ratios, compute_evidence, is_excursion
from oddhost.engine.scoring.recurrence import add_excursion_record, compute_novelty
from oddhost.engine.scoring.smoothing import compute_score, update_score
from oddhost.engine.scoring.svdd import SvddModel, compute_svdd_distance
from oddhost.engine.scoring.threshold import update_threshold
from oddhost.engine.state import StateArray

# Why the loop stopped, as bit flags. The first seven come after a record is evaluated, and the others before.
OPENED, CLOSED, COLLECT_TRACES, REFIT, RETRAIN, FORECAST, SUPERSEDED = 1, 2, 4, 8, 16, 32, 64
NEW_METRIC, LONG_GAP, INSIDE_GAP = 128, 256, 512
BUFFER_LENGTH = 2048
"""The most support vectors or selected features that a model may have."""

_SOURCES = [Path(__file__).parent, Path(svm.__file__).parent, Path(time.__file__)]
_CACHE_KEY = compute_cache_key(_SOURCES, repr(params.OVERRIDES))


class _Buffers(NamedTuple):
    sort: Float32Array
    bins: Float32Array
    point: Float32Array
    distances: Float32Array


class Workspace(threading.local):
    """Each thread's scratch memory. Python allocates it, so that the loop needs no reference counting."""

    def __init__(self) -> None:
        self._allocate(0)

    def _allocate(self, capacity: int) -> None:
        self._capacity = capacity
        self._arrays = (
            np.empty((4, BUFFER_LENGTH), np.float32),
            np.empty(capacity, np.float32),
            np.empty((capacity, 2), np.float32),
            np.empty(2 * capacity, np.int64),
            np.empty(capacity, np.int64),
        )

    def get_arrays(self, metric_count: int) -> tuple[Any, ...]:
        """Return the memory of `_Buffers`, then that of `MetricFeatures` for at least `metric_count` metrics."""
        if metric_count > self._capacity:
            self._allocate(2 * metric_count)
        return self._arrays


@compile_entry_point(_CACHE_KEY)
def process_rows(
    states: tuple[StateArray[HostState], MetricStates],
    batch_arrays: tuple[Any, ...],
    rows: Int64Array,
    column_map: tuple[Int64Array, Int64Array],
    models: tuple[tuple[Any, ...], tuple[Any, ...], Float32Array],
    collect_at: int,
    workspace: tuple[Any, ...],
) -> tuple[int, int]:
    """Evaluate `rows` of a batch. Return how many are done, and the flags of why the loop stopped.

    Python passes plain tuples, because Numba takes microseconds to find the type of a named one.

    Parameters
    ----------
    states
        The host array, of one element, and the metric array.
    batch_arrays
        The fields of `BatchArrays`.
    rows
        Indices into the batch, in time order.
    column_map
        Each metric's column in the batch or -1, and the columns that are no metric yet.
    models
        The fields of `SvddModel`, the fields of `FeedbackClassifier`, and the suppression rules.
    collect_at
        The record count at which to stop with `COLLECT_TRACES`.
    workspace
        The arrays of a `Workspace`.
    """
    host, metrics, (columns, unknown_columns) = states[0][0], states[1], column_map
    batch, svdd_model = BatchArrays(*batch_arrays), SvddModel(*models[0])
    classifier, suppression_rules = FeedbackClassifier(*models[1]), models[2]
    clock, alarm, metric_count = host.clock, host.alarm, len(metrics)
    memory, residuals, deviations, codes, freeze_levels = workspace
    features = MetricFeatures(
        residuals[:metric_count], deviations[:metric_count], codes[: 2 * metric_count], freeze_levels[:metric_count]
    )
    buffers = _Buffers(memory[0], memory[1], memory[2], memory[3])

    for done_count in range(len(rows)):
        row = rows[done_count]
        time_us, local_time, readings = batch.times_us[row], batch.local_times[row], batch.values[row]
        if time_us <= clock.last_us:
            if is_in_unconfirmed_gap(clock, time_us):
                return done_count, INSIDE_GAP
            count_record(clock, True)
            continue
        if is_after_long_gap(clock, time_us):
            return done_count, LONG_GAP
        for column in unknown_columns:
            if math.isfinite(readings[column]):
                return done_count, NEW_METRIC

        # Features. Each value is measured before its metric's components learn from it.
        now, has_new_interval = time_us / MICROSECONDS_PER_SECOND, advance_clock(clock, time_us)
        start_baseline_record(host.baseline, clock.interval, has_new_interval)
        has_forecast = advance_calendar(host, metrics, local_time, now, buffers.sort, buffers.bins)
        summary = extract_features(
            host, metrics, readings, columns, now, local_time % SECONDS_PER_DAY, features, buffers.sort
        )
        svdd_distance = compute_svdd_distance(svdd_model, features.residuals, buffers.distances)

        # Scoring, which changes no state but the thresholds.
        context = RecordContext(host, metrics, features, summary, svdd_model, svdd_distance)
        contribution = score_with_components(context)
        evidence = compute_evidence(host, features, summary, svdd_distance, contribution.log_score)
        update_threshold(host, evidence, buffers.sort)
        ratios = compute_alert_ratios(host, evidence, features, suppression_rules)
        has_excursion, max_gap, novelty = is_excursion(evidence, ratios), get_resolve_duration(clock), 1.0
        if has_excursion:
            novelty = compute_novelty(host, metrics, features.deviations, now, max_gap, buffers.sort)
        classifier_score = compute_classifier_score(classifier, features.codes, buffers.point, buffers.distances)

        # Learning and smoothing.
        learn_with_components(context, ratios.raw_ratio < 1)
        if has_excursion:
            add_excursion_record(host.recurrence, metrics, now, max_gap)
        record_rule_match(host.suppression, ratios.matched_rule, clock.record_count)
        update_classifier_state(host.classifier, classifier_score, classifier.persistence_alpha)
        update_score(host.score, contribution.log_score, ratios.raw_ratio)

        # Alerting.
        was_open, is_warm = alarm.is_open, clock.warm_from_us != NEVER_US
        score = compute_score(host.score, ratios.unsuppressed_fraction, host.classifier.smoothed_score)
        alert_ratio = max(ratios.alert_ratio * novelty, contribution.alert_ratio)
        alert_ratio = boost_alert_ratio(host.classifier, alert_ratio, classifier_score, was_open) if is_warm else 0.0
        append_record(host, metrics, features.codes, alert_ratio, score)
        if is_warm:
            update_alarm(host, alert_ratio, metric_count)
            batch.scores[row], batch.alarms[row] = score, alarm.is_open
        stop_flags = 0 if alarm.is_open == was_open else OPENED if alarm.is_open else CLOSED
        if stop_flags == OPENED:
            reset_attribution(host, metrics)
        if alert_ratio >= 1 and alarm.is_open and is_attributable(host, metrics):
            update_attribution(host, metrics, features.deviations, alert_ratio, score)

        stop_flags |= SUPERSEDED * (alert_ratio >= 1 and close_on_new_fault(host, metrics, now))
        count_record(clock, False)
        stop_flags |= RETRAIN * host.baseline.has_reversion | REFIT * (clock.record_count >= host.svdd.refit_at)
        stop_flags |= COLLECT_TRACES * (clock.record_count >= collect_at) | FORECAST * has_forecast
        if stop_flags:
            return done_count + 1, stop_flags
    return len(rows), 0
