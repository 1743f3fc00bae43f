"""From the score components' sum to a record's anomaly score, which is about 1 for a typical record."""

import math

from oddhost.core.jit import compile_subroutine
from oddhost.engine import parameters as params
from oddhost.engine.state import State, declare_scalar


class ScoreState(State, name="score"):
    """Per host."""

    log_score = declare_scalar(float, "EWMA of the sum of the score components")
    log_floor = declare_scalar(float, "Slow, capped EWMA of log_score: a gap within a fault is still mildly anomalous")


@compile_subroutine
def compute_smoothed_score(state: ScoreState, log_score: float) -> float:
    """Return the EWMA as it would be after `log_score`. Changes no state."""
    return state.log_score + params.SMOOTHING_ALPHA * (log_score - state.log_score)


@compile_subroutine
def update_score(state: ScoreState, log_score: float, raw_ratio: float) -> None:
    """Add the sum of a record's score components, and its alert ratio before verdicts, to the EWMAs."""
    state.log_score = compute_smoothed_score(state, log_score + params.ALERT_RATIO_WEIGHT * math.log1p(raw_ratio))
    state.log_floor += params.SCORE_FLOOR_ALPHA * (min(state.log_score, params.SCORE_FLOOR_MAX) - state.log_floor)


@compile_subroutine
def compute_score(state: ScoreState, unsuppressed_fraction: float, classifier_score: float) -> float:
    """Return the anomaly score: lowered by suppression rules, and raised by the feedback classifier."""
    log_score = max(state.log_score + params.SUPPRESSION_WEIGHT * math.log(unsuppressed_fraction), state.log_floor)
    return params.SCORE_SCALE * math.exp(log_score + params.CLASSIFIER_WEIGHT * classifier_score)
