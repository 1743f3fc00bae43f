"""The score component of the deviations: how fast the metrics move, and how many pass their peaks."""

import math

from oddhost.core.jit import inline_subroutine
from oddhost.engine import parameters as params
from oddhost.engine.scoring.component import Contribution, RecordContext, ScoreComponent


@inline_subroutine
def _score_deviations(context: RecordContext) -> Contribution:
    log_score = params.CHANGE_WEIGHT * math.log(context.summary.change_rms + params.CHANGE_OFFSET)
    log_score += params.PEAK_WEIGHT * math.log(context.summary.peak_exceedance + params.PEAK_OFFSET)
    return Contribution(log_score, 0.0)


COMPONENT = ScoreComponent(_score_deviations)
