"""Suppression rules: a dismissed false positive suppresses its own pattern, up to a little more than its own size.

A rule is a box of deviations. A host's rules are one array: by rule, UPPER or LOWER, metric, and MEDIUM or SUSTAINED.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from oddhost.core.arrays import BoolArray, Float32Array
from oddhost.core.jit import compile_subroutine
from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY, get_local_day_and_second
from oddhost.engine import parameters as params
from oddhost.engine.features.quantization import MEDIUM, SUSTAINED, dequantize_codes
from oddhost.engine.features.seasonality import (
    DAILY_HISTORY_DAYS,
    DAYS_PER_WEEK,
    LOWER,
    TOLERANCE_BINS,
    UPPER,
    WEEKLY_HISTORY_DAYS,
)
from oddhost.engine.state import State, declare_scalar

if TYPE_CHECKING:
    from oddhost.engine.components import HostState
    from oddhost.engine.features.extraction import MetricFeatures
    from oddhost.engine.feedback.store import FeedbackRecord
    from oddhost.engine.metric_registry import MetricRegistry

NO_RULE = -1
_MAX_RESCALING = 1e6  # keeps a box finite where a metric has no scale


class SuppressionState(State, name="suppression"):
    """Per host."""

    last_match_index = declare_scalar(int, "Index of the latest record that matched a rule")


@compile_subroutine
def compute_excess_energy(deviation: float, noise: float) -> float:
    """Return the part of the squared deviation above the squared noise level."""
    return max(deviation * deviation - noise * noise, 0.0)


@compile_subroutine
def apply_suppression_rules(
    host: HostState, rules: Float32Array, features: MetricFeatures, noise: float, energy: float, frozen_deviation: float
) -> tuple[float, float, int]:
    """Return what the best rule leaves of `energy` and `frozen_deviation`, and the last rule that matched.

    Changes no state.
    """
    deviations, state, matched_rule = features.deviations, host.suppression, NO_RULE
    # A pattern loses its shape as it fades, so for a few records after a match no rule needs one.
    is_fading = host.clock.record_count <= state.last_match_index + params.SUPPRESSION_STICKY_RECORDS
    for rule in range(len(rules)):
        if _compute_rule_similarity(deviations, rules, rule) >= params.SUPPRESSION_MIN_SIMILARITY:
            matched_rule = rule
        elif not is_fading:
            continue
        remaining_energy = remaining_deviation = 0.0
        for index in range(len(deviations)):
            remaining_energy += compute_excess_energy(_get_overshoot(deviations, rules, rule, index, MEDIUM), noise)
            if features.freeze_levels[index]:
                remaining_deviation = max(
                    remaining_deviation, _get_overshoot(deviations, rules, rule, index, SUSTAINED)
                )
        energy, frozen_deviation = min(energy, remaining_energy), min(frozen_deviation, remaining_deviation)
    return energy, frozen_deviation, matched_rule


@compile_subroutine
def _get_overshoot(deviations: Float32Array, rules: Float32Array, rule: int, index: int, kind: int) -> float:
    deviation = deviations[index, kind]
    return float(max(deviation - rules[rule, UPPER, index, kind], rules[rule, LOWER, index, kind] - deviation, 0))


@compile_subroutine
def _compute_rule_similarity(deviations: Float32Array, rules: Float32Array, rule: int) -> float:
    """Return the cosine between the record and the rule, on the square roots of each metric's magnitude."""
    product = record_total = rule_total = 1e-9
    for index in range(len(deviations)):
        magnitude = max(abs(deviations[index, MEDIUM]), abs(deviations[index, SUSTAINED]))
        magnitude *= magnitude > params.SUPPRESSION_MIN_DEVIATION
        box = rules[rule, :, index]
        bound = max(box[UPPER, MEDIUM], box[UPPER, SUSTAINED], -box[LOWER, MEDIUM], -box[LOWER, SUSTAINED])
        product += math.sqrt(magnitude * bound)
        record_total += magnitude
        rule_total += bound
    return product / math.sqrt(record_total * rule_total)


@compile_subroutine
def record_rule_match(state: SuppressionState, rule: int, record_index: int) -> None:
    """Note that a record matched a rule, unless `rule` is `NO_RULE`."""
    if rule != NO_RULE:
        state.last_match_index = record_index


def build_suppression_rules(feedback: list[FeedbackRecord], registry: MetricRegistry) -> Float32Array:
    """Return the rules of the dismissals in `feedback`, in the host's current scales."""
    rules: list[Float32Array] = []
    names, scales = registry.names, np.maximum(registry.get_scales(), 1e-300)
    for record in feedback:
        sample = record.sample
        rescaling = np.minimum(sample.align_metrics(sample.scales[None], names) / scales, _MAX_RESCALING)
        rescaling = rescaling.astype(np.float32)
        if record.anomalous:
            # A confirmed fault that a rule would hide shows that the rule was a mistake, or too wide.
            deviations = dequantize_codes(sample.get_aligned_rows(names).codes) * rescaling
            rules = [rule for rule in rules if not _would_hide(rule, deviations)]
        else:
            bounds = dequantize_codes(sample.align_metrics(sample.bounds, names))
            # A fault on top of a new level must be found. If the level reverts, the shift is dropped and it is covered.
            bounds[:, [names.index(shift.name) for shift in record.shifts if shift.name in names]] = 0
            box = np.where(np.abs(bounds) > params.SUPPRESSION_MIN_DEVIATION, bounds * rescaling, np.float32(0))
            rules.append(np.float32(params.SUPPRESSION_MARGIN * record.bias_correction) * box)
    return np.array(rules, np.float32).reshape(len(rules), 2, len(names), 2)


def _would_hide(rule: Float32Array, deviations: Float32Array) -> bool:
    remainder = deviations - np.clip(deviations, rule[LOWER], rule[UPPER])
    energy, remaining_energy = (
        np.maximum(table[..., MEDIUM] ** 2 - params.NOISE_DEVIATION**2, 0).sum(axis=1).max()
        for table in (deviations, remainder)
    )
    return bool(remaining_energy < energy - remaining_energy)  # it hides more than it leaves


def find_disabled_bins(feedback: list[FeedbackRecord], now_us: int, timezone: str | None) -> BoolArray:
    """Mark the half hours with a confirmed fault in the daily history. What recurs in them is no nightly job."""
    is_disabled = np.zeros(TOLERANCE_BINS, bool)
    for record in feedback:
        if record.anomalous and now_us - record.end_us < DAILY_HISTORY_DAYS * SECONDS_PER_DAY * MICROSECONDS_PER_SECOND:
            for time_us in record.sample.rows.times_us:
                is_disabled[get_local_day_and_second(time_us, timezone)[1] * TOLERANCE_BINS // SECONDS_PER_DAY] = True
    return is_disabled


def find_normal_days(feedback: list[FeedbackRecord], today: int, timezone: str | None) -> BoolArray:
    """Mark the days of the last week that a long dismissal covers or precedes, as Saturday precedes Sunday.

    What happened on them is tolerated a week later, without having to recur first.
    """
    is_normal = np.zeros(WEEKLY_HISTORY_DAYS, bool)
    for record in feedback:
        is_long = record.end_us - record.start_us >= params.NORMAL_DAY_MIN_DURATION * MICROSECONDS_PER_SECOND
        if is_long and not record.anomalous and not record.shifts:
            first, last = (
                get_local_day_and_second(time_us, timezone)[0] for time_us in (record.start_us, record.end_us)
            )
            is_normal[np.arange(max(first, today - DAYS_PER_WEEK), min(last + 1, today) + 1) % WEEKLY_HISTORY_DAYS] = (
                True
            )
    return is_normal
