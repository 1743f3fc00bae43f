"""The interface of a score component. docs/architecture.md shows how to add one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

from oddhost.core.jit import inline_subroutine
from oddhost.engine.features.extraction import MetricFeatures, RecordSummary
from oddhost.engine.state import State

if TYPE_CHECKING:
    from oddhost.engine.components import HostState, MetricStates
    from oddhost.engine.scoring.svdd import SvddModel


class RecordContext(NamedTuple):
    """What a score component is given for one record."""

    host: HostState
    metrics: MetricStates
    features: MetricFeatures
    summary: RecordSummary
    svdd_model: SvddModel
    svdd_distance: float


class Contribution(NamedTuple):
    """What a score component says about one record."""

    log_score: float  # added to the logarithm of the anomaly score
    alert_ratio: float  # from 1, the record is anomalous whatever the others say; 0 to leave incidents to them


ScoreFunction = Callable[[RecordContext], Contribution]
LearnFunction = Callable[[RecordContext, bool], None]


@dataclass(frozen=True)
class ScoreComponent:
    """A term of the anomaly score, which may also open incidents.

    Parameters
    ----------
    score : compiled subroutine
        Returns a record's `Contribution`, and changes no state.
    learn : compiled subroutine, optional
        Updates the component's own state from a record, after every component has scored it. Its second argument
        says whether the record is below the thresholds.
    host_state, metric_state : State subclass, optional
        The component's state for each host and each metric, which is stored and loaded with the rest.
    """

    score: ScoreFunction
    learn: LearnFunction | None = None
    host_state: type[State] | None = None
    metric_state: type[State] | None = None


def combine_components(components: Sequence[ScoreComponent]) -> tuple[ScoreFunction, LearnFunction]:
    """Return one subroutine that scores with all of `components`, and one that lets them all learn."""
    score = reduce(_chain_scores, [component.score for component in components])
    learn = reduce(_chain_learning, [component.learn for component in components if component.learn])
    return score, learn


def _chain_scores(first: ScoreFunction, second: ScoreFunction) -> ScoreFunction:
    @inline_subroutine
    def score_both(context: RecordContext) -> Contribution:
        left, right = first(context), second(context)
        return Contribution(left.log_score + right.log_score, max(left.alert_ratio, right.alert_ratio))

    return score_both


def _chain_learning(first: LearnFunction, second: LearnFunction) -> LearnFunction:
    @inline_subroutine
    def learn_both(context: RecordContext, is_normal: bool) -> None:
        first(context, is_normal)
        second(context, is_normal)

    return learn_both
