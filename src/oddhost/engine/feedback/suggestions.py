"""Active learning: find the time ranges that raised no incident and whose verdict would be most informative."""

from collections.abc import Callable, Iterable

import numpy as np

from oddhost.core.arrays import Float64Array, IndexArray
from oddhost.core.incident import Suggestion
from oddhost.core.time import MICROSECONDS_PER_SECOND, from_us
from oddhost.engine import parameters as params
from oddhost.engine.detector import HostDetector, SharedContext
from oddhost.engine.features.quantization import dequantize_codes, to_feature_matrix
from oddhost.engine.feedback.store import FeedbackRecord
from oddhost.engine.incidents.history import RecordWindow
from oddhost.svm.learning_rules import compute_query_costs

TimeRanges = list[tuple[int, int]]


def find_suggestions(
    detectors: Iterable[HostDetector],
    context: SharedContext,
    count: int,
    load_incident_ranges: Callable[[str], TimeRanges] | None,
) -> list[Suggestion]:
    """Return up to `count` suggestions, best first. `Engine.get_suggestions` describes the parameters."""
    detectors = sorted(detectors, key=lambda detector: (-_get_nearest_miss(detector), detector.name))
    ranked = []
    for detector in detectors[: params.SUGGESTION_HOSTS * count]:
        persisted_ranges = load_incident_ranges(detector.name) if load_incident_ranges else []
        ranked += _rank_host_suggestions(detector, context, count, persisted_ranges)
    return [suggestion for _, suggestion in sorted(ranked, key=lambda pair: (pair[0], pair[1].host))[:count]]


def _get_nearest_miss(detector: HostDetector) -> float:
    alert_ratios = detector.host.history.alert_ratios
    return float(alert_ratios.max(where=alert_ratios < 1, initial=0))


def _rank_host_suggestions(
    detector: HostDetector, context: SharedContext, count: int, persisted_ranges: TimeRanges
) -> list[tuple[float, Suggestion]]:
    """Return the best ranges in a host's history buffer, each with its cost by the query rule."""
    history, feedback = detector.read_history(), context.feedback.get_host_feedback(detector.name)
    spacing_us = int(params.SUGGESTION_SPACING * detector.host.clock.interval * MICROSECONDS_PER_SECOND)
    known_ranges = [
        (incident.start_us, incident.end_us)
        for incident in detector.get_incident_records(context)
        if incident.exhaustion_us is None
    ]
    known_ranges += [(record.start_us, record.end_us) for record in feedback]
    is_unlabelled = np.ones(len(history), bool)
    for start_us, end_us in known_ranges + persisted_ranges:
        is_unlabelled[slice(*np.searchsorted(history.times_us, [start_us - spacing_us, end_us + spacing_us + 1]))] = (
            False
        )
    history = history[is_unlabelled]
    candidates = np.argsort(-history.alert_ratios, kind="stable")[: params.SUGGESTION_CANDIDATES]
    candidates = candidates[history.alert_ratios[candidates] >= params.SUGGESTION_MIN_RATIO]
    if not len(candidates):
        return []

    costs = _compute_costs(history, candidates, feedback, detector.registry.names)
    ranked: list[tuple[float, Suggestion]] = []
    is_used = np.zeros(len(history), bool)
    for index in np.argsort(costs, kind="stable"):
        if not is_used[row := candidates[index]] and len(ranked) < count:
            distances_us = np.abs(history.times_us - history.times_us[row])
            is_elevated = history.alert_ratios >= history.alert_ratios[row] / 2
            window = history[(distances_us <= spacing_us) & ~is_used & is_elevated]
            ranked.append((float(costs[index]), _to_suggestion(detector, window)))
            is_used |= distances_us <= 2 * spacing_us
    return ranked


def _compute_costs(
    history: RecordWindow, candidates: IndexArray, feedback: list[FeedbackRecord], names: tuple[str, ...]
) -> Float64Array:
    labelled_codes = [record.sample.get_aligned_rows(names).codes for record in feedback]
    features = to_feature_matrix(np.concatenate([history.codes, *labelled_codes]))
    signs = [0, *(-1 if record.anomalous else 1 for record in feedback)]
    labels = np.repeat(np.array(signs, np.int8), [len(history), *map(len, labelled_codes)])
    distances = np.square(features).sum(axis=1) - 2 * features[candidates] @ features.T
    neighbours = np.argsort(distances, axis=1, kind="stable")[:, : params.SUGGESTION_NEIGHBOURS + 1]
    # An extra decision value of 1, that of a record with no evidence, puts every host's costs on one scale.
    decisions = np.append(1 - history.alert_ratios[candidates].astype(float), 1.0)
    return compute_query_costs(decisions, labels[np.vstack([neighbours, neighbours[:1]])])[:-1]


def _to_suggestion(detector: HostDetector, window: RecordWindow) -> Suggestion:
    magnitudes = np.abs(dequantize_codes(window.codes[window.alert_ratios.argmax()])).max(axis=1)
    indices = np.argsort(-magnitudes, kind="stable")[: params.SUGGESTION_METRICS]
    min_magnitude = min(params.NOISE_DEVIATION, magnitudes.max())
    names = tuple(detector.registry.names[index] for index in indices if magnitudes[index] >= min_magnitude)
    start, end = from_us(window.times_us[0]), from_us(window.times_us[-1])
    return Suggestion(detector.name, start, end, float(window.alert_ratios.max()), names)
