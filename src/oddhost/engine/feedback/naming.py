"""Fault classification: give an incident the name of the most similar confirmed fault, from any host.

Samples are compared by their signatures, with metrics matched by name.
"""

import numpy as np

from oddhost.core.arrays import Float32Array
from oddhost.engine import parameters as params
from oddhost.engine.feedback.store import FeedbackRecord
from oddhost.engine.incidents.sample import DeviationSample

# The required match score by signature size. Where almost nothing moved, there is nothing to name.
_SIZES = (params.NAMING_MIN_SIZE, params.NAMING_FAINT_SIZE, params.NAMING_MEDIUM_SIZE, params.NAMING_STRONG_SIZE)
_REQUIRED_SCORES = (1.0, params.NAMING_FAINT_MATCH, params.NAMING_FAINT_MATCH, params.NAMING_STRONG_MATCH)


def compute_similarity(first: DeviationSample, second: DeviationSample) -> float:
    """Return 1 if the same metrics moved most and in the same direction, and 0 if none did."""
    (pair,) = _pair_signatures(first, [second])
    return float(_compute_cosines(pair * np.abs(pair)))


def classify_fault(sample: DeviationSample, feedback: list[FeedbackRecord]) -> str | None:
    """Return the fault name of the example that matches best, if it matches well enough. The latest wins a tie."""
    examples: dict[str, list[DeviationSample]] = {}
    for record in reversed(feedback):
        if record.fault and len(examples.setdefault(record.fault, [])) < params.MAX_VERDICTS:
            examples[record.fault].append(record.sample)
    if not examples:
        return None
    by_metrics: dict[tuple[str, ...], list[tuple[str, DeviationSample]]] = {}
    for fault, samples in examples.items():
        for example in samples:
            by_metrics.setdefault(example.names, []).append((fault, example))
    best_scores = dict.fromkeys(examples, -1.0)
    for group in by_metrics.values():
        scores = compute_match_scores(_pair_signatures(sample, [example for _, example in group]))
        for (fault, _), score in zip(group, scores.tolist(), strict=True):
            best_scores[fault] = max(best_scores[fault], score)
    best_fault = max(best_scores, key=best_scores.__getitem__)
    size = np.linalg.norm(sample.signature * _compute_metric_weights(sample.signature[None]))
    return best_fault if best_scores[best_fault] >= np.interp(size, _SIZES, _REQUIRED_SCORES) else None


def compute_match_scores(pairs: Float32Array) -> Float32Array:
    """Return the cosine of each pair of signatures, in which a metric counts fully only if it clearly moved in one.

    Otherwise the noise of a hundred idle metrics would hide a faint fault's resemblance to a strong one.
    """
    return _compute_cosines(np.copysign(np.abs(pairs) ** params.NAMING_POWER, pairs) * _compute_metric_weights(pairs))


def _compute_metric_weights(signatures: Float32Array) -> Float32Array:
    return np.asarray(np.minimum(np.abs(signatures).max(axis=-2, keepdims=True) / params.NAMING_CLEAR_MOVE, 1))


def _pair_signatures(sample: DeviationSample, others: list[DeviationSample]) -> Float32Array:
    """Stack the signature of `sample` on that of each of `others`, which all have the same metrics.

    A metric that only one side has is 0 on the other.
    """
    indices = {name: index for index, name in enumerate(dict.fromkeys(sample.names + others[0].names))}
    pairs = np.zeros((len(others), 2, len(indices)), np.float32)
    pairs[:, 0, : len(sample.names)] = sample.signature
    pairs[:, 1, [indices[name] for name in others[0].names]] = [other.signature for other in others]
    return pairs


def _compute_cosines(pairs: Float32Array) -> Float32Array:
    norms = np.maximum(np.linalg.norm(pairs, axis=-1), 1e-6)
    return np.asarray(pairs.prod(axis=-2).sum(axis=-1) / norms.prod(axis=-1))
