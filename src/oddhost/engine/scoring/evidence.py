"""Evidence: whether a record deserves an incident. Its *alert ratio* is its evidence over the threshold.

There are two kinds of evidence, and either opens an incident:

- The *magnitude* is the norm of the medium deviations beyond noise. One metric suffices, and earlier spikes do not
  lower it, so its threshold lies beyond the host's usual peaks.
- The *joint evidence* is high when several metrics move further than they recently have, and out of the SVDD's
  sphere. It separates faults from a busy host's blips far better, so its threshold can lie among the peaks.

Nothing here changes any state.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from oddhost.core.arrays import Float32Array
from oddhost.core.jit import compile_subroutine, inline_subroutine
from oddhost.engine import parameters as params
from oddhost.engine.features.extraction import MetricFeatures, RecordSummary
from oddhost.engine.features.quantization import FROZEN_LONG, MEDIUM, SUSTAINED
from oddhost.engine.feedback.suppression import NO_RULE, apply_suppression_rules, compute_excess_energy
from oddhost.engine.scoring.smoothing import compute_smoothed_score
from oddhost.engine.scoring.threshold import ThresholdState, get_freeze_threshold, get_multiplier

if TYPE_CHECKING:
    from oddhost.engine.components import HostState


class Evidence(NamedTuple):
    """A record's evidence before verdicts."""

    energy: float  # sum of the squared medium deviations above the noise level
    joint: float  # weighted geometric mean of the top deviation, the co-deviation, the SVDD's distance and the score
    noise: float  # the noise level, in scales
    max_frozen_deviation: float  # largest sustained deviation of a frozen metric
    max_freeze_level: int


class AlertRatios(NamedTuple):
    """A record's evidence relative to the thresholds. From 1, the record is anomalous."""

    raw_ratio: float  # before suppression rules
    alert_ratio: float  # after them
    unsuppressed_fraction: float
    matched_rule: int  # the suppression rule that the record resembles, or NO_RULE


@compile_subroutine
def compute_evidence(
    host: HostState, features: MetricFeatures, summary: RecordSummary, svdd_distance: float, log_score: float
) -> Evidence:
    """Sum up a record's smoothed deviations. `log_score` is the sum of its score components."""
    deviations, freeze_levels = features.deviations, features.freeze_levels
    # The maximum of many metrics' noise is larger, and a host with hundreds should alert no more than one with ten.
    noise = max(params.NOISE_DEVIATION, params.NOISE_GROWTH * math.sqrt(2 * math.log(len(deviations) + 1)))
    energy, max_frozen_deviation, max_freeze_level = 0.0, 0.0, 0
    for index in range(len(deviations)):
        energy += compute_excess_energy(deviations[index, MEDIUM], noise)
        if freeze_levels[index]:
            max_frozen_deviation = max(max_frozen_deviation, abs(deviations[index, SUSTAINED]))
            max_freeze_level = max(max_freeze_level, freeze_levels[index])
    joint = summary.top_deviation ** (
        1 - params.CO_DEVIATION_WEIGHT - params.JOINT_SVDD_WEIGHT - params.JOINT_SCORE_WEIGHT
    )
    joint *= (summary.co_deviation + params.TERM_OFFSET) ** params.CO_DEVIATION_WEIGHT
    joint *= svdd_distance**params.JOINT_SVDD_WEIGHT
    joint *= math.exp(params.JOINT_SCORE_WEIGHT * compute_smoothed_score(host.score, log_score))
    return Evidence(energy, joint, noise, max_frozen_deviation, max_freeze_level)


@inline_subroutine
def compute_alert_ratios(
    host: HostState, evidence: Evidence, features: MetricFeatures, suppression_rules: Float32Array
) -> AlertRatios:
    """Compare the evidence with the host's thresholds, before and after its suppression rules."""
    threshold, energy, frozen_deviation = host.threshold, evidence.energy, evidence.max_frozen_deviation
    joint_threshold = threshold.joint_value * get_multiplier(threshold) ** params.JOINT_SENSITIVITY_POWER
    joint_ratio = (evidence.joint / joint_threshold) ** 2  # that evidence grows about as the root of a fault's size
    medium_ratio = _compute_medium_ratio(threshold, energy, joint_ratio)
    frozen_gain = 1 / (params.FREEZE_EXIT * get_freeze_threshold(threshold))  # anomalous until the freeze ends
    raw_ratio = max(medium_ratio, frozen_gain * frozen_deviation)
    unsuppressed_fraction, matched_rule = 1.0, NO_RULE
    if len(suppression_rules) and raw_ratio > params.SUPPRESSION_MIN_RATIO:
        energy, frozen_deviation, matched_rule = apply_suppression_rules(
            host, suppression_rules, features, evidence.noise, energy, frozen_deviation
        )
        joint_ratio *= energy / max(evidence.energy, 1e-9)
        medium_ratio = _compute_medium_ratio(threshold, energy, joint_ratio)
        remainder = max(medium_ratio, frozen_gain * frozen_deviation, params.SUPPRESSION_MIN_RATIO)
        unsuppressed_fraction = remainder / raw_ratio
    frozen_ratio = frozen_gain * frozen_deviation
    if not host.alarm.is_open:  # the medium deviations decide on a short excursion; a freeze only keeps it open
        frozen_ratio = frozen_ratio / max(threshold.multiplier, 1.0) * (evidence.max_freeze_level == FROZEN_LONG)
    return AlertRatios(raw_ratio, max(medium_ratio, frozen_ratio), unsuppressed_fraction, matched_rule)


@compile_subroutine
def _compute_medium_ratio(threshold: ThresholdState, energy: float, joint_ratio: float) -> float:
    """Return the higher of the two ratios. Joint evidence counts only with a magnitude beyond Gaussian noise."""
    magnitude = math.sqrt(energy) / get_multiplier(threshold)
    return max(magnitude / threshold.value, min(joint_ratio, magnitude / params.JOINT_MIN_MAGNITUDE))


@compile_subroutine
def is_excursion(evidence: Evidence, ratios: AlertRatios) -> bool:
    """Return whether a record is near or above the thresholds, and more than noise."""
    is_beyond_noise = evidence.max_freeze_level > 0 or evidence.energy >= params.JOINT_MIN_MAGNITUDE**2
    return is_beyond_noise and ratios.raw_ratio >= params.EXCURSION_RATIO
