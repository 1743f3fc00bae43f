"""The saved state of a pipeline: a signature line, a blob of JSON and arrays, and a CRC-32. Loading runs no code.

It holds each model's inputs and not the fitted estimators, so it does not depend on scikit-learn's attributes.
"""

import json
import math
import zlib
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any, TypedDict

import msgspec
import numpy as np

from oddhost.core.errors import InputError
from oddhost.core.files import replace_atomically
from oddhost.core.incident import Incident, MetricAttribution, Severity, Verdict
from oddhost.core.time import NEVER_US, from_us, to_us
from oddhost.engine.serialization import DECODE_ERRORS
from oddhost.engine.serialization.blob import decode_blob, encode_blob
from oddhost.engine.serialization.signature import encode_signature, read_pipeline_name
from oddhost.engine.settings import EngineSettings
from oddhost.knowledge import Knowledge
from oddhost.pipelines.drift import CONTEXT_RECORDS, RESIDUALS_PER_METRIC, DriftCorrector
from oddhost.pipelines.host import HISTORY_RECORDS, HostProgress, PipelineHostDetector, PipelineSettings, RecordHistory
from oddhost.pipelines.incidents import IncidentTracker
from oddhost.pipelines.methods import get_method
from oddhost.pipelines.model import MAX_ROWS_PER_VERDICT, LabelledSample, TrainingSet

FORMAT_VERSION = 1

_BLOB_KIND = "pipeline state"
_CHECKSUM_BYTES = 4
_MAX_STORED_MAGNITUDE = 1e40  # above any residual of valid readings, and small enough to square


class _StoredIncident(TypedDict):
    id: str
    start_us: int
    end_us: int | None
    severity: Severity
    fault: str | None
    score: float
    metrics: list[tuple[str, float, float, bool]]  # name, actual, expected, and whether these are rates


class _StoredVerdict(TypedDict):
    id: str
    start_us: int
    end_us: int
    given_us: int
    anomalous: bool
    fault: str | None
    author: str | None
    rows: Any


class _StoredHost(TypedDict):
    name: str
    first_us: int
    last_us: int
    first_scored_us: int
    interval: float | None
    record_count: int
    stale_count: int
    misdated_count: int
    metric_names: list[str]
    history: tuple[Any, Any]  # times and rows
    training: tuple[Any, Any, Any, int] | None  # times, rows, levels and the time of training
    drift: tuple[Any, Any, Any] | None  # the mask of counters, times and readings
    last_alarm_index: int
    last_alarm_us: int
    incidents: list[_StoredIncident]
    verdicts: list[_StoredVerdict]


class _StoredState(TypedDict):
    published: bool
    timezone: str | None
    mute: list[str]
    knowledge: str  # JSON, so that no metric's name can be read as a reference to an array
    hosts: list[_StoredHost]


def save_state(path: Path, settings: PipelineSettings, detectors: Iterable[PipelineHostDetector]) -> None:
    """Write `settings` and `detectors` to `path`, atomically."""
    state = _StoredState(
        published=settings.published,
        timezone=settings.shared.timezone,
        mute=list(settings.shared.mute),
        knowledge=json.dumps(settings.shared.knowledge.overrides),
        hosts=[_store_host(detector) for detector in detectors],
    )
    data = encode_signature(settings.method) + encode_blob(FORMAT_VERSION, _BLOB_KIND, state)
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines([data, _compute_checksum(data)])


def load_state(path: Path) -> tuple[PipelineSettings, list[PipelineHostDetector]]:
    """Invert `save_state`. Raises InputError if the file is damaged, in a later format, or not a pipeline's state."""
    if (method := read_pipeline_name(path)) is None:
        raise InputError(str(path), "is not a state that one of the papers' pipelines saved")
    data = path.read_bytes()
    data, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    try:
        _check_condition(checksum == _compute_checksum(data), "its checksum does not match")
        blob = decode_blob(data[len(encode_signature(method)) :], {})
        if isinstance(blob.version, int) and blob.version > FORMAT_VERSION:
            cause = f"is in pipeline format {blob.version}; this oddhost reads up to {FORMAT_VERSION}, so upgrade it"
            raise InputError(str(path), cause)
        _check_condition((blob.version, blob.kind) == (FORMAT_VERSION, _BLOB_KIND), "its kind or version is invalid")
        state = msgspec.convert(blob.value, _StoredState)
        get_method(method, published=state["published"])
        shared = EngineSettings(state["timezone"], Knowledge(json.loads(state["knowledge"])), mute=tuple(state["mute"]))
        settings = PipelineSettings(method, state["published"], shared)
        _check_condition(len({host["name"] for host in state["hosts"]}) == len(state["hosts"]), "a host occurs twice")
        return settings, [_restore_host(host, settings) for host in state["hosts"]]
    except InputError:
        raise
    except DECODE_ERRORS as error:
        raise InputError(str(path), f"the saved state is damaged ({error})") from None


def _compute_checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)


def _store_host(detector: PipelineHostDetector) -> _StoredHost:
    progress, history, corrector, tracker = detector.progress, detector.history, detector.corrector, detector.tracker
    training = detector.model.training if detector.model else None
    return _StoredHost(
        name=detector.host,
        first_us=progress.first_us,
        last_us=progress.last_us,
        first_scored_us=progress.first_scored_us,
        interval=progress.interval,
        record_count=progress.record_count,
        stale_count=progress.stale_count,
        misdated_count=progress.misdated_count,
        metric_names=history.metric_names,
        history=(history.times_us, history.rows),
        training=(training.times_us, training.rows, training.levels, training.trained_us) if training else None,
        drift=(corrector.is_counter, corrector.times_us, corrector.readings) if corrector else None,
        last_alarm_index=tracker.last_alarm_index,
        last_alarm_us=tracker.last_alarm_us,
        incidents=[_store_incident(incident) for incident in tracker.incidents],
        verdicts=[_store_verdict(sample) for sample in detector.samples],
    )


def _restore_host(stored: _StoredHost, settings: PipelineSettings) -> PipelineHostDetector:
    _validate_arrays(stored, settings.published)
    _validate_progress(stored)
    name = stored["name"]
    detector = PipelineHostDetector(name, settings)
    detector.progress = HostProgress(
        first_us=stored["first_us"],
        last_us=stored["last_us"],
        first_scored_us=stored["first_scored_us"],
        interval=stored["interval"],
        record_count=stored["record_count"],
        stale_count=stored["stale_count"],
        misdated_count=stored["misdated_count"],
    )
    detector.history = RecordHistory(stored["metric_names"], *stored["history"])
    detector.corrector = DriftCorrector(*stored["drift"]) if stored["drift"] else None
    if stored["training"]:
        detector.set_training(TrainingSet(*stored["training"]))
    incidents = [_restore_incident(incident, name) for incident in stored["incidents"]]
    detector.tracker = IncidentTracker(name, incidents, stored["last_alarm_index"], stored["last_alarm_us"])
    detector.samples = [_restore_verdict(verdict, name) for verdict in stored["verdicts"]]
    _check_condition(
        detector.get_status().records_needed > 0 or bool(detector.model), "a warm host has no training set"
    )
    return detector


def _store_incident(incident: Incident) -> _StoredIncident:
    return _StoredIncident(
        id=incident.id,
        start_us=to_us(incident.start),
        end_us=None if incident.end is None else to_us(incident.end),
        severity=incident.severity,
        fault=incident.fault,
        score=incident.score,
        metrics=[(metric.name, metric.actual, metric.expected, metric.rate) for metric in incident.metrics],
    )


def _restore_incident(stored: _StoredIncident, host: str) -> Incident:
    numbers = [stored["score"], *(value for metric in stored["metrics"] for value in metric[1:3])]
    _check_condition(all(map(math.isfinite, numbers)), "an incident has a value that is not finite")
    end = None if stored["end_us"] is None else from_us(stored["end_us"])
    return Incident(
        id=stored["id"],
        host=host,
        start=from_us(stored["start_us"]),
        end=end,
        severity=stored["severity"],
        fault=stored["fault"],
        metrics=tuple(MetricAttribution(*metric) for metric in stored["metrics"]),
        score=stored["score"],
        ending=None if end is None else "recovered",
    )


def _store_verdict(sample: LabelledSample) -> _StoredVerdict:
    verdict = sample.verdict
    return _StoredVerdict(
        id=verdict.id,
        start_us=to_us(verdict.start),
        end_us=to_us(verdict.end),
        given_us=sample.given_us,
        anomalous=verdict.anomalous,
        fault=verdict.fault,
        author=verdict.author,
        rows=sample.rows,
    )


def _restore_verdict(stored: _StoredVerdict, host: str) -> LabelledSample:
    start, end = from_us(stored["start_us"]), from_us(stored["end_us"])
    verdict = Verdict(stored["id"], host, start, end, stored["anomalous"], stored["fault"], stored["author"])
    return LabelledSample(verdict, stored["rows"], stored["given_us"])


def _check_condition(is_valid: bool, cause: str) -> None:
    if not is_valid:
        raise ValueError(cause)


def _check_array(name: str, array: Any, dtype: type, shape: tuple[int, ...], *, allows_nan: bool = False) -> None:
    is_expected = isinstance(array, np.ndarray) and (array.dtype, array.shape) == (dtype, shape)
    _check_condition(is_expected, f"{name} must be an array of {np.dtype(dtype)} with the shape {shape}")
    is_valid = (np.abs(array) < _MAX_STORED_MAGNITUDE) | (allows_nan & np.isnan(array))
    _check_condition(bool(is_valid.all()), f"{name} has a value that is out of range")


def _check_records(name: str, times_us: Any, rows: Any, column_count: int, *, allows_nan: bool = False) -> None:
    _check_array(f"the time column of {name}", times_us, np.int64, (len(times_us),))
    _check_array(name, rows, np.float64, (len(times_us), column_count), allows_nan=allows_nan)
    is_valid = 0 < len(times_us) <= HISTORY_RECORDS and bool((np.diff(times_us) > 0).all())
    _check_condition(is_valid, f"{name} must have 1 to {HISTORY_RECORDS} records in ascending order of time")


def _validate_arrays(stored: _StoredHost, published: bool) -> None:
    metric_count, training, drift = len(stored["metric_names"]), stored["training"], stored["drift"]
    column_count = metric_count * (RESIDUALS_PER_METRIC if drift else 1)
    _check_records("history", *stored["history"], column_count, allows_nan=not training)
    _check_condition(bool(drift) == (bool(training) and not published), "drift does not match the reading")
    if training:
        _check_records("training", training[0], training[1], column_count)
        _check_array("levels", training[2], np.float64, (metric_count,))
        _check_condition(bool(np.ptp(training[1], axis=0).any()), "no column of training varies")
    if drift:
        _check_array("the mask of counters", drift[0], np.bool_, (metric_count,))
        _check_array("the time column of drift", drift[1], np.int64, (CONTEXT_RECORDS,))
        _check_array("drift", drift[2], np.float64, (CONTEXT_RECORDS, metric_count), allows_nan=True)
    for rows in (verdict["rows"] for verdict in stored["verdicts"]):
        _check_array("a verdict's sample", rows, np.float64, (len(rows), column_count))
        is_valid = bool(training) and 0 < len(rows) <= MAX_ROWS_PER_VERDICT
        _check_condition(is_valid, f"a verdict must have 1 to {MAX_ROWS_PER_VERDICT} rows, on a trained host")


def _validate_progress(stored: _StoredHost) -> None:
    times_us, training, incidents = stored["history"][0], stored["training"], stored["incidents"]
    _check_condition(stored["last_us"] == times_us[-1], "last_us must be the time of the last record of history")
    _check_condition(not training or training[0][-1] <= training[3] <= times_us[-1], "training has an invalid time")
    _check_condition(len(times_us) <= stored["record_count"] < -NEVER_US, "record_count is out of range")
    _check_condition(min(stored["stale_count"], stored["misdated_count"]) >= 0, "a count is negative")
    _check_condition(stored["interval"] is None or 0 < stored["interval"] < math.inf, "interval must be positive")
    _check_condition(
        NEVER_US <= stored["last_alarm_index"] < stored["record_count"], "last_alarm_index is out of range"
    )
    is_ordered = all(
        earlier["end_us"] is not None and earlier["start_us"] <= earlier["end_us"] < later["start_us"]
        for earlier, later in pairwise(incidents)
    )
    _check_condition(is_ordered, "the incidents overlap")
    if incidents:
        is_consistent = incidents[-1]["start_us"] <= stored["last_alarm_us"] <= stored["last_us"]
    else:
        is_consistent = stored["last_alarm_index"] == NEVER_US
    _check_condition(is_consistent, "the last alarm does not match the incidents")
