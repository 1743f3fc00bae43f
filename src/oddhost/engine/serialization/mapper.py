"""The current stored format as plain dictionaries with fixed keys, and the mapping between it and the engine's classes.

The keys are the format. Renaming a class or an attribute changes only the functions here. A new key is `NotRequired`,
with a default where it is read. Any other change needs a new `FORMAT_VERSION` and a step in migration.py.
"""

from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np
from msgspec import Meta

from oddhost.core.arrays import StructuredArray
from oddhost.core.incident import Ending, MetricAttribution
from oddhost.engine.components import HOST_LAYOUT, METRIC_LAYOUT
from oddhost.engine.detector import HostDetector
from oddhost.engine.feedback.classifier import FeedbackClassifier
from oddhost.engine.feedback.store import FeedbackRecord, LevelShift
from oddhost.engine.incidents.history import RecordWindow
from oddhost.engine.incidents.record import IncidentRecord, IncidentRecorder
from oddhost.engine.incidents.sample import DeviationSample
from oddhost.engine.metric_registry import MetricRegistry
from oddhost.engine.scoring.svdd import Svdd
from oddhost.engine.serialization.blob import NameList
from oddhost.engine.state import StateLayout

FORMAT_VERSION = 2

_Array = np.ndarray[Any, Any]  # validation.py checks dtypes and shapes
_Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
_MAX_STATE_GROWTH = 16  # a small file must not expand to any size


class StoredWindow(TypedDict):
    times_us: _Array
    alert_ratios: _Array
    scores: _Array
    codes: _Array


class StoredSample(TypedDict):
    names: NameList
    rows: StoredWindow
    bounds: _Array
    scales: _Array


class StoredAttribution(TypedDict):
    name: str
    actual: float
    expected: float
    rate: bool
    gradual: bool
    stuck: NotRequired[bool]


class StoredIncident(TypedDict):
    id: str
    start_us: _Int64
    end_us: _Int64
    ending: Ending | None
    critical: bool
    score: float
    attributions: list[StoredAttribution]
    subsystem: str | None
    learned_fault: str | None
    sample: StoredSample
    times_us: _Array
    values: _Array
    band_widths: _Array
    daily_means: _Array
    exhaustion_us: NotRequired[_Int64 | None]


class StoredShift(TypedDict):
    name: str
    old_level: float
    new_level: float
    day: _Int64
    profile_bin: _Int64


class StoredFeedback(TypedDict):
    id: str
    host: str
    start_us: _Int64
    end_us: _Int64
    anomalous: bool
    fault: str | None
    author: str | None
    given_us: _Int64
    sample: StoredSample
    alarmed: bool
    decision: float | None
    bias_correction: float
    shifts: list[StoredShift]
    forecast_id: NotRequired[str | None]


class StoredRecorder(TypedDict):
    start_us: _Int64
    first_index: _Int64
    collected_count: _Int64
    record_indices: _Array
    window: StoredWindow
    values: _Array


class StoredSvdd(TypedDict):
    rows: _Array
    coefficients: _Array
    new_samples: _Array
    support_vectors: _Array
    weights: _Array
    gamma: float


class StoredClassifier(TypedDict):
    support_vectors: _Array
    coefficients: _Array
    selected_features: _Array
    gamma: float
    offset: float
    weight: float
    persistence_alpha: float


class StoredHost(TypedDict):
    name: str
    host_state: _Array
    metric_names: NameList
    metric_states: _Array
    svdd: StoredSvdd
    classifier: StoredClassifier
    suppression_rules: _Array
    reverted_shifts: list[str]
    recorder: StoredRecorder | None
    incidents: list[StoredIncident]
    tail_index: _Int64 | None
    collect_at: _Int64
    forecasts: NotRequired[list[StoredIncident]]
    waiting_names: NotRequired[list[str]]
    before_gap: NotRequired["StoredHost | None"]


def restore_state_array(stored: _Array, layout: StateLayout) -> StructuredArray:
    """Copy stored fields by key. A field that was not stored gets its default, and one that is unknown is dropped."""
    if stored.ndim != 1 or not stored.dtype.names or stored.dtype.itemsize * _MAX_STATE_GROWTH < layout.dtype.itemsize:
        raise ValueError(f"a state array of shape {stored.shape} and item size {stored.dtype.itemsize} is not valid")
    if stored.dtype == layout.stored_dtype:
        return stored.view(layout.dtype)
    array = layout.create_array(len(stored))
    by_key = array.view(layout.stored_dtype)
    for key in set(stored.dtype.names).intersection(layout.stored_dtype.names or ()):
        if stored[key].shape != by_key[key].shape:
            raise ValueError(f"{key} has the wrong shape: expected {by_key[key].shape}, got {stored[key].shape}")
        np.copyto(by_key[key], stored[key], "unsafe" if by_key[key].dtype == bool else "same_kind")
    return array


def _store_window(window: RecordWindow) -> StoredWindow:
    return StoredWindow(
        times_us=window.times_us, alert_ratios=window.alert_ratios, scores=window.scores, codes=window.codes
    )


def _restore_window(stored: StoredWindow) -> RecordWindow:
    return RecordWindow(stored["times_us"], stored["alert_ratios"], stored["scores"], stored["codes"])


def _store_sample(sample: DeviationSample) -> StoredSample:
    return StoredSample(
        names=NameList(sample.names), rows=_store_window(sample.rows), bounds=sample.bounds, scales=sample.scales
    )


def _restore_sample(stored: StoredSample) -> DeviationSample:
    return DeviationSample(stored["names"].names, _restore_window(stored["rows"]), stored["bounds"], stored["scales"])


def store_incident(record: IncidentRecord) -> StoredIncident:
    """Map an incident to its stored form."""
    return StoredIncident(
        id=record.id,
        start_us=record.start_us,
        end_us=record.end_us,
        ending=record.ending,
        critical=record.is_critical,
        score=record.score,
        attributions=[
            StoredAttribution(
                name=metric.name,
                actual=metric.actual,
                expected=metric.expected,
                rate=metric.rate,
                gradual=metric.gradual,
                stuck=metric.stuck,
            )
            for metric in record.attributions
        ],
        subsystem=record.subsystem,
        learned_fault=record.learned_fault,
        sample=_store_sample(record.sample),
        times_us=record.times_us,
        values=record.values,
        band_widths=record.band_widths,
        daily_means=record.daily_means,
        exhaustion_us=record.exhaustion_us,
    )


def restore_incident(stored: StoredIncident) -> IncidentRecord:
    """Map a stored incident back."""
    is_forecast = stored.get("exhaustion_us") is not None
    return IncidentRecord(
        id=stored["id"],
        start_us=stored["start_us"],
        end_us=stored["end_us"],
        ending=stored["ending"],
        is_critical=stored["critical"],
        score=stored["score"],
        attributions=tuple(
            MetricAttribution(
                metric["name"],
                metric["actual"],
                metric["expected"],
                metric["rate"],
                metric["gradual"],
                is_forecast,
                metric.get("stuck", False),
            )
            for metric in stored["attributions"]
        ),
        subsystem=stored["subsystem"],
        learned_fault=stored["learned_fault"],
        sample=_restore_sample(stored["sample"]),
        times_us=stored["times_us"],
        values=stored["values"],
        band_widths=stored["band_widths"],
        daily_means=stored["daily_means"],
        exhaustion_us=stored.get("exhaustion_us"),
    )


def store_feedback(record: FeedbackRecord) -> StoredFeedback:
    """Map a verdict to its stored form."""
    return StoredFeedback(
        id=record.id,
        host=record.host,
        start_us=record.start_us,
        end_us=record.end_us,
        anomalous=record.anomalous,
        fault=record.fault,
        author=record.author,
        given_us=record.given_us,
        sample=_store_sample(record.sample),
        alarmed=record.alarmed,
        decision=record.decision,
        bias_correction=record.bias_correction,
        forecast_id=record.forecast_id,
        shifts=[
            StoredShift(
                name=shift.name,
                old_level=shift.old_level,
                new_level=shift.new_level,
                day=shift.day,
                profile_bin=shift.profile_bin,
            )
            for shift in record.shifts
        ],
    )


def restore_feedback(stored: StoredFeedback) -> FeedbackRecord:
    """Map a stored verdict back."""
    return FeedbackRecord(
        id=stored["id"],
        host=stored["host"],
        start_us=stored["start_us"],
        end_us=stored["end_us"],
        anomalous=stored["anomalous"],
        fault=stored["fault"],
        author=stored["author"],
        given_us=stored["given_us"],
        sample=_restore_sample(stored["sample"]),
        alarmed=stored["alarmed"],
        decision=stored["decision"],
        bias_correction=stored["bias_correction"],
        forecast_id=stored.get("forecast_id"),
        shifts=tuple(
            LevelShift(shift["name"], shift["old_level"], shift["new_level"], shift["day"], shift["profile_bin"])
            for shift in stored["shifts"]
        ),
    )


def _store_recorder(recorder: IncidentRecorder) -> StoredRecorder:
    return StoredRecorder(
        start_us=recorder.start_us,
        first_index=recorder.first_index,
        collected_count=recorder.collected_count,
        record_indices=recorder.record_indices,
        window=_store_window(recorder.window),
        values=recorder.values,
    )


def _restore_recorder(stored: StoredRecorder) -> IncidentRecorder:
    return IncidentRecorder(
        start_us=stored["start_us"],
        first_index=stored["first_index"],
        collected_count=stored["collected_count"],
        record_indices=stored["record_indices"],
        window=_restore_window(stored["window"]),
        values=stored["values"],
    )


def store_host(detector: HostDetector) -> StoredHost:
    """Map a detector to its stored form, which shares its arrays."""
    svdd, classifier = detector.svdd, detector.classifier
    return StoredHost(
        name=detector.name,
        host_state=detector.host_array.view(HOST_LAYOUT.stored_dtype),
        metric_names=NameList(detector.registry.names),
        metric_states=detector.registry.states.view(METRIC_LAYOUT.stored_dtype),
        svdd=StoredSvdd(
            rows=svdd.rows,
            coefficients=svdd.coefficients,
            new_samples=svdd.new_samples,
            support_vectors=svdd.support_vectors,
            weights=svdd.weights,
            gamma=svdd.gamma,
        ),
        classifier=StoredClassifier(
            support_vectors=classifier.support_vectors,
            coefficients=classifier.coefficients,
            selected_features=classifier.selected_features,
            gamma=classifier.gamma,
            offset=classifier.offset,
            weight=classifier.weight,
            persistence_alpha=classifier.persistence_alpha,
        ),
        suppression_rules=detector.suppression_rules,
        reverted_shifts=detector.reverted_shifts,
        recorder=_store_recorder(detector.recorder) if detector.recorder else None,
        incidents=[store_incident(record) for record in detector.ended_incidents],
        tail_index=detector.tail_index,
        collect_at=detector.collect_at,
        forecasts=[store_incident(record) for record in detector.forecasts],
        waiting_names=detector.waiting_names,
        before_gap=store_host(detector.before_gap) if detector.before_gap else None,
    )


def restore_host(stored: StoredHost) -> HostDetector:
    """Map a stored detector back."""
    svdd, classifier = stored["svdd"], stored["classifier"]
    return HostDetector(
        name=stored["name"],
        host_array=restore_state_array(stored["host_state"], HOST_LAYOUT),
        registry=MetricRegistry(
            stored["metric_names"].names, restore_state_array(stored["metric_states"], METRIC_LAYOUT)
        ),
        svdd=Svdd(
            rows=svdd["rows"],
            coefficients=svdd["coefficients"],
            new_samples=svdd["new_samples"],
            support_vectors=svdd["support_vectors"],
            weights=svdd["weights"],
            gamma=svdd["gamma"],
        ),
        classifier=FeedbackClassifier(
            support_vectors=classifier["support_vectors"],
            coefficients=classifier["coefficients"],
            selected_features=classifier["selected_features"],
            gamma=classifier["gamma"],
            offset=classifier["offset"],
            weight=classifier["weight"],
            persistence_alpha=classifier["persistence_alpha"],
        ),
        suppression_rules=stored["suppression_rules"],
        reverted_shifts=stored["reverted_shifts"],
        recorder=_restore_recorder(stored["recorder"]) if stored["recorder"] else None,
        ended_incidents=[restore_incident(incident) for incident in stored["incidents"]],
        tail_index=stored["tail_index"],
        collect_at=stored["collect_at"],
        forecasts=[restore_incident(forecast) for forecast in stored.get("forecasts", [])],
        waiting_names=stored.get("waiting_names", []),
        before_gap=restore_host(before_gap) if (before_gap := stored.get("before_gap")) else None,
    )
