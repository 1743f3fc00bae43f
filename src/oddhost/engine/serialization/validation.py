"""Validation of loaded state. Compiled code has no bounds checks, so a damaged count or shape must not reach it."""

from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from oddhost.core.time import MICROSECONDS_PER_SECOND, NEVER_US, SECONDS_PER_DAY, to_us
from oddhost.engine.components import HOST_LAYOUT, METRIC_LAYOUT
from oddhost.engine.detector import HostDetector
from oddhost.engine.features.preprocessing import MAX_SAMPLE_COUNT, PreprocessingState
from oddhost.engine.features.scale import MAX_BLOCKS, ScaleState
from oddhost.engine.features.seasonality import PROFILE_BINS, SeasonalityState
from oddhost.engine.features.trend import TREND_DAYS
from oddhost.engine.feedback.store import FeedbackRecord
from oddhost.engine.incidents.history import VALUE_RECORDS, RecordWindow
from oddhost.engine.incidents.record import MAX_TRACES, IncidentRecord, IncidentRecorder
from oddhost.engine.incidents.sample import DeviationSample
from oddhost.engine.loop import BUFFER_LENGTH
from oddhost.engine.scoring.threshold import MAX_PEAKS

_TIME_RANGE_US = (to_us(datetime.min), to_us(datetime.max))
_DAY_US = SECONDS_PER_DAY * MICROSECONDS_PER_SECOND
_DAY_RANGE = (_TIME_RANGE_US[0] // _DAY_US - 1, _TIME_RANGE_US[1] // _DAY_US + 1)
_MAX_COUNT = 2**62
_MAX_RESIDUAL = 1e16  # the sum of a record's squared residuals must fit float32
_MAX_TRACE_VALUE = 1e300  # far above any accepted reading; the height of a chart must not overflow


def validate_host(detector: HostDetector) -> None:
    """Raise ValueError unless the detector's arrays and counts are consistent."""
    names = detector.registry.names
    _check_array("host_state", detector.host_array, HOST_LAYOUT.dtype, (1,))
    _check_array("metric_states", detector.registry.states, METRIC_LAYOUT.dtype, (len(names),))
    _validate_states(detector)
    _validate_models(detector)
    if detector.before_gap:
        validate_host(detector.before_gap)
    record_count = detector.host.clock.record_count
    for incident in (*detector.ended_incidents, *detector.forecasts):
        validate_incident(incident)
    if detector.recorder:
        _validate_recorder(detector.recorder, len(names))
        _check_range(
            "records since collected_count", record_count - detector.recorder.collected_count, 0, VALUE_RECORDS
        )
    if detector.tail_index is not None:
        _check_range("records since tail_index", record_count - detector.tail_index, 0, VALUE_RECORDS)
        if unknown := {metric.name for metric in detector.ended_incidents[-1].attributions}.difference(names):
            raise ValueError(f"the last incident traces the unknown metric {min(unknown)!r}")


def _validate_states(detector: HostDetector) -> None:
    host, metrics = detector.host, detector.registry.states
    clock = host.clock
    times_us = np.append(
        host.history.times_us, [clock.last_us, clock.warm_from_us, clock.gap_start_us, clock.gap_end_us]
    )
    _check_range("buffered times", times_us[times_us != NEVER_US], *_TIME_RANGE_US)
    _check_range("first_us", clock.first_us, *_TIME_RANGE_US)
    _check_range("last_anomalous_us", host.alarm.last_anomalous_us, *_TIME_RANGE_US)
    _check_range("record_count", clock.record_count, 0, _MAX_COUNT)
    _check_range("interval", clock.interval, 1e-7, 1e12)
    _check_range("day", host.calendar.day, *_DAY_RANGE)
    _check_range("profile_bin", host.calendar.profile_bin, 0, PROFILE_BINS - 1)
    _check_range("excursion_count", host.recurrence.excursion_count, 0, _MAX_COUNT)
    _check_range("peak_count", host.threshold.peak_count, 0, MAX_PEAKS)
    _check_range("block_count", ScaleState.block_count.get_column(metrics), 0, MAX_BLOCKS)
    _check_range("sample_count", PreprocessingState.sample_count.get_column(metrics), 0, MAX_SAMPLE_COUNT)
    if clock.record_count and clock.last_us == NEVER_US:
        raise ValueError(f"record_count is {clock.record_count}, but last_us is not set")
    profiles = SeasonalityState.profile.get_column(metrics)[SeasonalityState.profile_days.get_column(metrics) != 0]
    for name, table in (("residual_scale", ScaleState.residual_scale.get_column(metrics)), ("profile", profiles)):
        if not np.isfinite(table).all():
            raise ValueError(f"{name} must be finite")


def _validate_models(detector: HostDetector) -> None:
    svdd, classifier, rules, state = detector.svdd, detector.classifier, detector.suppression_rules, detector.host.svdd
    metric_count, feature_count = len(detector.registry.names), len(classifier.selected_features)
    _check_array("svdd.rows", svdd.rows, np.float32, (len(svdd.coefficients), metric_count))
    _check_array("svdd.coefficients", svdd.coefficients, np.float64, (len(svdd.rows),))
    _check_array("svdd.new_samples", svdd.new_samples, np.float32, (len(svdd.new_samples), metric_count))
    _check_array("svdd.support_vectors", svdd.support_vectors, np.float32, (len(svdd.weights), metric_count))
    _check_array("svdd.weights", svdd.weights, np.float32, (len(svdd.support_vectors),))
    _check_range("svdd.coefficients", svdd.coefficients, -1e-6, 1e6)
    _check_range("svdd residuals", np.append(svdd.rows, svdd.new_samples), -_MAX_RESIDUAL, _MAX_RESIDUAL)
    _check_range("svdd.sample_count", state.sample_count, 0, len(svdd.new_samples))
    _check_range("svdd.sample_period", state.sample_period, 1, _MAX_COUNT)
    support_count = len(classifier.coefficients)
    _check_array("classifier.support_vectors", classifier.support_vectors, np.float32, (support_count, feature_count))
    _check_array("classifier.coefficients", classifier.coefficients, np.float32, (support_count,))
    _check_array("classifier.selected_features", classifier.selected_features, np.int64, (feature_count,))
    _check_range("classifier.selected_features", classifier.selected_features, 0, 2 * metric_count - 1)
    _check_range("the size of a model", max(len(svdd.weights), support_count, feature_count), 0, BUFFER_LENGTH)
    _check_array("suppression_rules", rules, np.float32, (len(rules), 2, metric_count, 2))


def validate_feedback(record: FeedbackRecord) -> None:
    """Raise ValueError unless the verdict's arrays and times are consistent."""
    _validate_sample(record.sample)
    _check_range("a verdict's times", np.array([record.start_us, record.end_us, record.given_us]), *_TIME_RANGE_US)
    _check_range("a verdict's record count", len(record.sample.rows), 1, _MAX_COUNT)
    for shift in record.shifts:
        _check_range("a shift's day", shift.day, *_DAY_RANGE)
        _check_range("a shift's profile_bin", shift.profile_bin, 0, PROFILE_BINS - 1)


def validate_incident(record: IncidentRecord) -> None:
    """Raise ValueError unless the incident's arrays and times are consistent."""
    point_count, trace_count = len(record.times_us), min(len(record.attributions), MAX_TRACES)
    _validate_sample(record.sample)
    _check_array("times_us", record.times_us, np.int64, (point_count,))
    _check_array("values", record.values, np.float64, (point_count, trace_count, 2))
    _check_array("band_widths", record.band_widths, np.float64, (trace_count,))
    _check_array("daily_means", record.daily_means, np.float64, (trace_count, TREND_DAYS))
    _check_range("an incident's times", np.append(record.times_us, [record.start_us, record.end_us]), *_TIME_RANGE_US)
    if record.exhaustion_us is not None:
        _check_range("exhaustion_us", record.exhaustion_us, *_TIME_RANGE_US)
        _check_range("a forecast's metric count", len(record.attributions), 1, 1)
    _check_range("an incident's point count", point_count, 1, _MAX_COUNT)
    for table in (record.values, record.band_widths, record.daily_means):
        _check_range("traced values", table[np.isfinite(table)], -_MAX_TRACE_VALUE, _MAX_TRACE_VALUE)


def _validate_recorder(recorder: IncidentRecorder, metric_count: int) -> None:
    _validate_window(recorder.window, metric_count)
    _check_array("record_indices", recorder.record_indices, np.int64, (len(recorder.window),))
    _check_array("recorder.values", recorder.values, np.float64, (len(recorder.window), metric_count, 2))
    _check_range("recorder.start_us", recorder.start_us, *_TIME_RANGE_US)
    _check_range("first_index", recorder.first_index, 0, recorder.collected_count - 1)


def _validate_sample(sample: DeviationSample) -> None:
    _validate_window(sample.rows, len(sample.names))
    _check_array("bounds", sample.bounds, np.int8, (2, len(sample.names), 2))
    _check_array("scales", sample.scales, np.float64, (len(sample.names), 2))


def _validate_window(window: RecordWindow, metric_count: int) -> None:
    _check_array("times_us", window.times_us, np.int64, (len(window),))
    _check_array("alert_ratios", window.alert_ratios, np.float32, (len(window),))
    _check_array("scores", window.scores, np.float32, (len(window),))
    _check_array("codes", window.codes, np.int8, (len(window), metric_count, 2))
    _check_range("times_us", window.times_us, *_TIME_RANGE_US)


def _check_array(name: str, array: NDArray[Any], dtype: DTypeLike, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has the wrong shape: expected {shape}, got {array.shape}")
    if array.dtype != dtype:
        raise ValueError(f"{name} has the wrong type: expected {np.dtype(dtype).name}, got {array.dtype.name}")


def _check_range(name: str, value: Any, low: float, high: float) -> None:
    if isinstance(value, np.ndarray):
        for extreme in (value.min(), value.max()) if value.size else ():  # both are NaN if any element is
            _check_range(name, extreme, low, high)
    elif not low <= value <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, got {value}")
