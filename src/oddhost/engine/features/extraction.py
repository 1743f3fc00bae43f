"""Feature extraction: pass a record's readings through the per-metric components, and standardize the deviations."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from oddhost.core.arrays import Float32Array, Float64Array, Int64Array
from oddhost.core.jit import compile_subroutine, inline_subroutine
from oddhost.engine import parameters as params
from oddhost.engine.features.baseline import (
    Deviations,
    clip_magnitude,
    compute_deviations,
    flush_subnormals,
    min_by_magnitude,
    reset_baseline,
    update_baseline,
)
from oddhost.engine.features.findings import expire_finding
from oddhost.engine.features.flatline import reset_flatline, update_flatline
from oddhost.engine.features.load import reset_load, update_load
from oddhost.engine.features.preprocessing import count_sample, preprocess_reading
from oddhost.engine.features.quantization import FROZEN, FROZEN_LONG, MEDIUM, NOT_FROZEN, SUSTAINED, quantize_deviation
from oddhost.engine.features.scale import add_to_block, close_block, reset_scale, set_resolution, update_spike_variance
from oddhost.engine.features.seasonality import get_expected_value, reset_seasonality, update_seasonality
from oddhost.engine.features.trend import detect_drifts, is_profile_lag, report_drift, reset_trend
from oddhost.engine.incidents.history import append_value, compute_expected_value
from oddhost.engine.scoring.recurrence import reset_recurrence
from oddhost.engine.scoring.threshold import get_freeze_threshold

if TYPE_CHECKING:
    from oddhost.engine.components import HostState, MetricState, MetricStates

_MAX_DEVIATION = 1e15  # in scales; its square still fits float32
_MAX_PRODUCT = 1e200  # one more factor still fits float64
_FLUSH_PERIOD_RECORDS = 32


class MetricFeatures(NamedTuple):
    """One record's features by metric, in scales. They are 0 for a metric that is not evaluated."""

    residuals: Float32Array
    deviations: Float32Array  # by metric, and MEDIUM or SUSTAINED
    codes: Int64Array  # `deviations`, quantized and flattened
    freeze_levels: Int64Array  # NOT_FROZEN, FROZEN or FROZEN_LONG


class RecordSummary(NamedTuple):
    """One record's features over all metrics."""

    change_rms: float  # root mean square of the fast deviations
    co_deviation: float  # root mean log of the novel fast deviations, which grows with the number of metrics that move
    top_deviation: float  # geometric mean of 1 + the three largest medium deviations, relative to their recent sizes
    peak_exceedance: float  # root mean log of the medium deviations, relative to their typical peaks
    has_rebaselined_metric: bool


@compile_subroutine
def extract_features(
    host: HostState,
    metrics: MetricStates,
    readings: Float64Array,
    columns: Int64Array,
    now: float,
    second_of_day: int,
    features: MetricFeatures,
    sort_buffer: Float32Array,
) -> RecordSummary:
    """Measure each reading against its metric's state, learn from it, and fill `features`.

    `columns` gives each metric's index in `readings`, or -1.
    """
    residuals, deviations, codes, freeze_levels = features
    squared_changes, co_deviation, exceedance, evaluated_count, has_rebaselined_metric = 0.0, 0.0, 0.0, 0, False
    co_deviation_product = exceedance_product = 1.0  # products avoid a logarithm for each metric
    first = second = third = 0.0  # the largest relative deviations
    # During the host's warm-up its metrics start early, so that it has a threshold by the end.
    warm_up_count = params.WARM_UP_RECORDS
    if host.clock.record_count <= params.WARM_UP_RECORDS:
        warm_up_count //= 2
    detect_drifts(host, metrics, now)
    for index in range(len(metrics)):
        metric, column = metrics[index], columns[index]
        preprocessing, scale = metric.preprocessing, metric.scale
        value = preprocess_reading(host, metric, readings[column], now, sort_buffer) if column >= 0 else math.nan
        residuals[index] = deviations[index, MEDIUM] = deviations[index, SUSTAINED] = freeze_levels[index] = 0
        expire_finding(metric.finding)
        is_present = not math.isnan(value)
        if is_present:
            if preprocessing.sample_count == 0:
                _reset_metric(metric)
            count_sample(preprocessing, value, warm_up_count)
        expected = get_expected_value(metric.seasonality, second_of_day, scale.median)
        baseline_value = compute_expected_value(metric, expected, is_present)
        report_drift(metric)
        if is_present:
            update_flatline(host, metric, value, baseline_value)
        append_value(metric, host.clock.record_count, value, baseline_value)
        # A metric that misses a record or two is taken to be where it was.
        residual, fast, medium, novel = metric.baseline.ewma_fast, 0.0, 0.0, 0.0
        prior_variance = metric.baseline.recent_variance
        if is_present:
            value -= preprocessing.origin
            measured = compute_deviations(metric, value, expected, now)
            residual, sustained = _learn_value(host, metric, value, expected, measured, now, sort_buffer)
            fast, medium = measured.fast, measured.medium
            novel = min_by_magnitude(fast, params.NOVEL_CHANGE_BOUND * sustained)
        is_absent = now - preprocessing.last_read_at > params.CARRY_FORWARD_INTERVALS * preprocessing.interval
        if not preprocessing.is_warm or metric.metadata.is_muted or scale.sustained_scale == 0 or is_absent:
            continue
        residuals[index] = _standardize(metric, residual, scale.residual_scale)
        deviations[index, MEDIUM], deviations[index, SUSTAINED], freeze_levels[index] = _standardize_smoothed(
            host, metric, prior_variance, now
        )
        if metric.finding.kind or metric.trend.max_lag:
            _apply_findings(host, metric, residual, features, index)
        has_rebaselined_metric |= metric.baseline.is_rebaselined
        squared_changes += _standardize(metric, fast, scale.fast_scale) ** 2
        # For the top deviation, recent spikes and faults widen the scale too.
        variance_ratio = (1 + prior_variance / scale.medium_scale**2) / (1 + scale.spike_variance)
        relative = abs(deviations[index, MEDIUM]) * math.sqrt(variance_ratio)
        update_spike_variance(scale, metric.baseline.medium_deviation)
        if relative > third:
            first, second, third = max(first, relative), min(max(second, relative), first), min(relative, second)
        exceedance_product *= 1 + _standardize(metric, medium, scale.medium_peak) ** 2
        co_deviation_product *= 1 + (_standardize(metric, novel, scale.fast_scale) / params.NOISE_DEVIATION) ** 2
        evaluated_count += 1
        if max(co_deviation_product, exceedance_product) > _MAX_PRODUCT:
            co_deviation += math.log(co_deviation_product)
            exceedance += math.log(exceedance_product)
            co_deviation_product = exceedance_product = 1.0
    update_load(host, metrics)
    for index in range(len(metrics)):
        codes[2 * index + MEDIUM] = quantize_deviation(deviations[index, MEDIUM])
        codes[2 * index + SUSTAINED] = quantize_deviation(deviations[index, SUSTAINED])
    evaluated_count = max(evaluated_count, 1)
    return RecordSummary(
        math.sqrt(squared_changes / evaluated_count),
        math.sqrt(
            (co_deviation + math.log(co_deviation_product)) / max(evaluated_count, params.CO_DEVIATION_MIN_METRICS)
        ),
        ((1 + first) * (1 + second) * (1 + third)) ** (1 / min(evaluated_count, 3)),
        math.sqrt((exceedance + math.log(exceedance_product)) / evaluated_count),
        has_rebaselined_metric,
    )


@compile_subroutine
def _reset_metric(metric: MetricState) -> None:
    """Begin a metric's history: at its first value, or when it proves to be of another kind."""
    reset_seasonality(metric.seasonality)
    reset_baseline(metric.baseline)
    reset_scale(metric.scale)
    reset_trend(metric.trend)
    reset_flatline(metric.flatline)
    reset_load(metric.load)
    reset_recurrence(metric.recurrence)


@inline_subroutine
def _learn_value(
    host: HostState,
    metric: MetricState,
    value: float,
    expected: float,
    deviations: Deviations,
    now: float,
    sort_buffer: Float32Array,
) -> tuple[float, float]:
    """Update the baseline, seasonality and scale. Return the net residual and sustained deviation."""
    scale, freeze_limit = metric.scale, math.inf
    if metric.preprocessing.is_warm:
        if scale.sustained_scale == 0 and deviations.medium != 0:
            set_resolution(scale, deviations.medium)
        freeze_limit = max(get_freeze_threshold(host.threshold) * scale.sustained_scale, metric.metadata.min_change)
    sustained = update_baseline(host, metric, value, deviations, freeze_limit, now)
    update_seasonality(metric.seasonality, value, expected, host.clock.interval)
    residual = deviations.residual
    if deviations.is_shifted:
        residual = min_by_magnitude(residual, residual - metric.baseline.accepted_shift)
    add_to_block(host, metric, value, deviations, residual, now)
    if host.clock.record_count % _FLUSH_PERIOD_RECORDS == 0:
        flush_subnormals(metric.baseline, scale.sustained_scale)
    if scale.block_fill >= scale.block_length:
        close_block(host, metric, sort_buffer)
    return residual, sustained


@compile_subroutine
def _standardize(metric: MetricState, deviation: float, scale: float) -> float:
    """Divide by `scale`. A benign change, or one too small to matter, never counts for more than noise."""
    is_relevant = deviation * metric.metadata.benign_direction <= 0 and abs(deviation) >= metric.metadata.min_change
    return clip_magnitude(deviation / scale, _MAX_DEVIATION if is_relevant else params.NOISE_DEVIATION)


@inline_subroutine
def _standardize_smoothed(
    host: HostState, metric: MetricState, prior_variance: float, now: float
) -> tuple[float, float, int]:
    """Return the smoothed medium and sustained deviations in scales, and the freeze level."""
    baseline, scale = metric.baseline, metric.scale
    medium, sustained, is_frozen = baseline.medium_deviation, baseline.sustained_deviation, baseline.is_frozen
    if baseline.is_rebaselined:
        sustained = baseline.rebaselined_deviation
        medium = min_by_magnitude(medium, sustained)
        is_frozen = abs(sustained) > get_freeze_threshold(host.threshold) * scale.sustained_scale
    freeze_level = NOT_FROZEN
    if is_frozen:
        is_long = now - baseline.frozen_since >= params.FREEZE_OPENING_RECORDS * host.clock.interval
        freeze_level = FROZEN_LONG if is_long else FROZEN
    # A metric that has been volatile in the last hours needs a larger jump.
    medium = _standardize(metric, medium, math.sqrt((scale.medium_scale**2 + prior_variance) / 2))
    return medium, _standardize(metric, sustained, scale.sustained_scale), freeze_level


@compile_subroutine
def _apply_findings(
    host: HostState, metric: MetricState, residual: float, features: MetricFeatures, index: int
) -> None:
    """Raise a metric's features to the size of its finding, or clear them if a reported drift explains them."""
    deviations, freeze_threshold = features.deviations, get_freeze_threshold(host.threshold)
    if metric.finding.kind and not metric.baseline.is_rebaselined:
        sustained = clip_magnitude(metric.finding.size * freeze_threshold, _MAX_DEVIATION)
        if not features.freeze_levels[index] or abs(deviations[index, SUSTAINED]) < abs(sustained):
            deviations[index, SUSTAINED] = sustained
        features.freeze_levels[index] = FROZEN_LONG
    elif is_profile_lag(metric.trend, residual, freeze_threshold * metric.scale.medium_scale):
        features.residuals[index] = deviations[index, MEDIUM] = deviations[index, SUSTAINED] = 0.0
        features.freeze_levels[index] = NOT_FROZEN
