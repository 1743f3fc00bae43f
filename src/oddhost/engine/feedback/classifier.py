"""HAD's two-class model: an SVM between confirmed faults and the host's other records. It only ever raises scores."""

import math
from itertools import compress
from typing import NamedTuple

import numpy as np

from oddhost.core.arrays import Float32Array, Int64Array
from oddhost.core.jit import compile_subroutine
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.engine import parameters as params
from oddhost.engine.features.quantization import STEPS_PER_DOUBLING, to_feature_matrix
from oddhost.engine.feedback.store import FeedbackRecord, select_latest_verdicts
from oddhost.engine.incidents.history import THINNED_RECORDS, RecordWindow
from oddhost.engine.scoring.svdd import fill_squared_distances
from oddhost.engine.state import State, declare_scalar
from oddhost.svm import Kernel, fast_exp, fit_svm
from oddhost.svm.learning_rules import Credibility, compute_blend_weights, select_new_samples

_NORMAL_MARGIN = math.tanh(1)  # the squashed decision value of a record on the margin of the normal class


class ClassifierState(State, name="classifier"):
    """Per host."""

    smoothed_score = declare_scalar(float, "EWMA of the classifier's score, for the anomaly score")
    persistent_score = declare_scalar(float, "EWMA of it over the length of the confirmed faults, for incidents")


class FeedbackClassifier(NamedTuple):
    """A fitted SVM with an RBF kernel. The defaults are a classifier that has not been trained."""

    support_vectors: Float32Array = np.zeros((0, 0), np.float32)
    coefficients: Float32Array = np.zeros(0, np.float32)
    selected_features: Int64Array = np.zeros(0, np.int64)
    gamma: float = 0.0
    offset: float = 0.0
    weight: float = 0.0  # relative to the detector's, by HAD's blend
    persistence_alpha: float = 1.0  # small if the faults were long, so that brief lookalikes open no incident

    def compute_min_decision(self, features: Float32Array) -> float | None:
        """Return the lowest decision value of the rows of `features`, or None if the classifier is not trained."""
        if not len(self.coefficients):
            return None
        distances = ((features[:, None, self.selected_features] - self.support_vectors) ** 2).sum(axis=2)
        return float((np.exp(-self.gamma * distances) @ self.coefficients + self.offset).min())


@compile_subroutine
def compute_classifier_score(
    classifier: FeedbackClassifier, codes: Int64Array, point: Float32Array, distances: Float32Array
) -> float:
    """Return the weighted tendency towards "anomalous": 0 on the margin of the normal class and beyond."""
    if not len(classifier.coefficients):
        return 0.0
    for column in range(len(classifier.selected_features)):
        point[column] = codes[classifier.selected_features[column]] / STEPS_PER_DOUBLING
    fill_squared_distances(classifier.support_vectors, point, distances)
    total = np.float32(0)
    for row in range(len(classifier.coefficients)):
        total += classifier.coefficients[row] * fast_exp(np.float32(-classifier.gamma) * distances[row])
    return classifier.weight * max(_NORMAL_MARGIN - math.tanh(total + classifier.offset), 0.0)


@compile_subroutine
def update_classifier_state(state: ClassifierState, score: float, persistence_alpha: float) -> None:
    """Add a record's classifier score to the EWMAs."""
    state.smoothed_score += params.SMOOTHING_ALPHA * (score - state.smoothed_score)
    state.persistent_score += persistence_alpha * (score - state.persistent_score)


@compile_subroutine
def boost_alert_ratio(state: ClassifierState, alert_ratio: float, score: float, is_alarm_open: bool) -> float:
    """Raise `alert_ratio` by the classifier's score. If that persists, a faint fault alerts on its shape alone."""
    if score == 0:
        return alert_ratio
    hysteresis = params.CLASSIFIER_HYSTERESIS if is_alarm_open else 1.0
    shape_ratio = state.persistent_score / params.CLASSIFIER_OPENING_SCORE * hysteresis
    return max(alert_ratio * math.exp(params.CLASSIFIER_ALERT_GAIN * score), shape_ratio)


def reset_classifier_state(state: ClassifierState) -> None:
    """Discard the scores of a classifier that no longer counts."""
    state.smoothed_score = state.persistent_score = 0.0


def fit_classifier(
    feedback: list[FeedbackRecord], names: tuple[str, ...], history: RecordWindow, interval: float
) -> FeedbackClassifier:
    """Fit the confirmed faults against the dismissed alarms and the host's buffered records."""
    working_set = select_latest_verdicts(_select_working_set(feedback))
    confirmed = [record for record in working_set if record.anomalous]
    dismissed = [record for record in working_set if not record.anomalous]
    history = history[-THINNED_RECORDS:]
    is_normal = np.ones(len(history), bool)
    for record in confirmed:
        is_normal &= (history.times_us < record.start_us) | (history.times_us > record.end_us)
    normal = np.concatenate(
        [to_feature_matrix(history.codes[is_normal]), *(_get_features(record, names) for record in dismissed)]
    )
    if not confirmed or not normal.size:
        return FeedbackClassifier()
    faults = [_get_features(record, names) for record in confirmed]
    selected = _select_features(faults)
    rows = np.concatenate([table[:, selected] for table in (normal, *faults)])
    gamma = params.CLASSIFIER_GAMMA_GAIN / max(float(np.square(rows[: len(normal)]).sum(axis=1).mean()), 1.0)
    signs = np.where(np.arange(len(rows)) < len(normal), 1, -1)
    machine = fit_svm(
        rows, signs, Kernel("rbf", gamma=gamma), params.CLASSIFIER_COST, tolerance=params.SOLVER_TOLERANCE
    )
    is_support = machine.coefficients != 0
    duration = float(np.median([record.end_us - record.start_us for record in confirmed])) / MICROSECONDS_PER_SECOND
    alpha = params.PERSISTENCE_GAIN / (duration / interval + 1)
    return FeedbackClassifier(
        support_vectors=np.ascontiguousarray(rows[is_support]),
        coefficients=machine.coefficients[is_support].astype(np.float32),
        selected_features=selected,
        gamma=gamma,
        offset=float(machine.offset),
        weight=_compute_weight(feedback, 1 - len(normal) / len(rows)),
        persistence_alpha=min(max(alpha, params.PERSISTENCE_MIN_ALPHA), 1.0),
    )


def _select_working_set(feedback: list[FeedbackRecord]) -> list[FeedbackRecord]:
    """Apply HAD's admission rule. The host's own records outnumber the faults, so every fault is admitted."""
    anomalous = np.array([record.anomalous for record in feedback], bool)
    alarmed = np.array([record.alarmed for record in feedback], bool)
    decisions = np.array([record.decision or 0.0 for record in feedback])
    is_misclassified = (alarmed != anomalous) | ((decisions < 0) != anomalous)
    return list(compress(feedback, select_new_samples(anomalous, is_misclassified, decisions, anomaly_fraction=0.0)))


def _get_features(record: FeedbackRecord, names: tuple[str, ...]) -> Float32Array:
    return to_feature_matrix(record.sample.get_aligned_rows(names).codes)


def _select_features(faults: list[Float32Array]) -> Int64Array:
    """Select the features that the faults moved most, so that hundreds of others do not mask a faint fault."""
    magnitudes = np.abs([rows.mean(axis=0) for rows in faults])
    fractions = (magnitudes / np.maximum(magnitudes.max(axis=1, keepdims=True), 1e-6)).max(axis=0)
    best = np.argsort(-fractions, kind="stable")[: params.CLASSIFIER_MAX_FEATURES]
    return np.sort(best[fractions[best] >= params.CLASSIFIER_FEATURE_FRACTION * fractions.max()])


def _compute_weight(feedback: list[FeedbackRecord], anomaly_fraction: float) -> float:
    """Return the classifier's weight relative to the detector's, by HAD's blend of their credibilities."""
    # Nobody gives verdicts on normal records, on which both are nearly always correct.
    prior = params.CLASSIFIER_PRIOR_CORRECT
    detector, classifier = (Credibility([prior, 0.0], [prior, 0.0]) for _ in range(2))
    for record in feedback:
        detector.record_prediction(record.anomalous, record.alarmed == record.anomalous)
        if record.decision is not None:
            classifier.record_prediction(record.anomalous, (record.decision < 0) == record.anomalous)
    detector_weight, classifier_weight = compute_blend_weights(
        detector.compute_score(zero_trust=0), classifier.compute_score(), anomaly_fraction
    )
    return min(classifier_weight / detector_weight, params.CLASSIFIER_MAX_WEIGHT)
