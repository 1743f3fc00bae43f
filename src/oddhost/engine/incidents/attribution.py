"""Attribution: which metrics an open incident is about, and how severe it is."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from oddhost.core.arrays import Float32Array, Int64Array, StructuredArray
from oddhost.core.incident import MetricAttribution
from oddhost.core.jit import compile_subroutine
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.engine import parameters as params
from oddhost.engine.features.findings import DRIFT, FLATLINE, NO_FINDING
from oddhost.engine.features.preprocessing import PreprocessingState
from oddhost.engine.features.quantization import MEDIUM, SUSTAINED
from oddhost.engine.features.scale import ScaleState
from oddhost.engine.incidents.history import ACTUAL, EXPECTED, VALUE_RECORDS
from oddhost.engine.state import State, declare_scalar

if TYPE_CHECKING:
    from oddhost.engine.components import HostState, MetricStates
    from oddhost.engine.metric_registry import MetricRegistry
    from oddhost.knowledge import Knowledge


class AttributionState(State, name="attribution"):
    """Per metric, for the open incident."""

    contribution = declare_scalar(float, "Weighted sum of its deviations over the anomalous records")
    total_weight = declare_scalar(float, "Sum of those weights")
    max_distance = declare_scalar(float, "Largest distance from the expected value")
    actual = declare_scalar(float, "The value at that distance")
    expected = declare_scalar(float, "The expected value at that distance")
    finding_kind = declare_scalar(int, "The kind of finding that gave those two values, or NO_FINDING")


class HostAttributionState(State, name="attribution"):
    """Per host, for the open incident."""

    max_score = declare_scalar(float, "Highest anomaly score")
    critical_record_count = declare_scalar(int, "Records with at least CRITICAL_ALERT_RATIO")


@compile_subroutine
def reset_attribution(host: HostState, metrics: MetricStates) -> None:
    """Start the attribution of a new incident."""
    host.attribution.max_score, host.attribution.critical_record_count = 0.0, 0
    for index in range(len(metrics)):
        state = metrics[index].attribution
        state.contribution = state.total_weight = state.max_distance = 0.0
        state.finding_kind = NO_FINDING


@compile_subroutine
def is_first_day(host: HostState) -> bool:
    """Return whether the open incident is younger than `FREEZE_MAX_DURATION`."""
    return host.clock.last_us - host.alarm.opened_us < params.FREEZE_MAX_DURATION * MICROSECONDS_PER_SECOND


@compile_subroutine
def is_in_incident(state: AttributionState) -> bool:
    """Return whether a metric's mean deviation in the open incident is above the noise."""
    return state.contribution > params.NOISE_DEVIATION * state.total_weight


@compile_subroutine
def update_attribution(
    host: HostState, metrics: MetricStates, deviations: Float32Array, alert_ratio: float, score: float
) -> None:
    """Distribute an anomalous record among the metrics, and keep each one's furthest value."""
    host.attribution.max_score = max(host.attribution.max_score, score)
    host.attribution.critical_record_count += alert_ratio >= params.CRITICAL_ALERT_RATIO
    row = host.clock.record_count % VALUE_RECORDS
    # After the first day, a fault in a further metric gets an incident of its own (alarm.py).
    may_add_metrics = is_first_day(host)
    for index in range(len(metrics)):
        metric = metrics[index]
        if not may_add_metrics and not is_in_incident(metric.attribution):
            continue
        state, finding, sustained = metric.attribution, metric.finding, deviations[index, SUSTAINED]
        if finding.kind:  # it counts even where the actual value is the expected one, as in a flatline
            actual, expected = finding.actual, finding.expected
            distance = max(abs(actual - expected), metric.scale.sustained_scale) if sustained else 0.0
        else:
            actual, expected = metric.history.values[row, ACTUAL], metric.history.values[row, EXPECTED]
            distance = abs(actual - expected) if (actual - expected) * sustained > 0 else 0.0
        # Either deviation can raise an alarm. A ramp widens its own sustained scale, and shows only in the medium one.
        size = max(abs(deviations[index, MEDIUM]), abs(sustained)) if distance else 0.0
        state.contribution += size * size / (1 + size) * alert_ratio
        state.total_weight += alert_ratio
        if distance > 0 and (finding.kind, distance) > (state.finding_kind, state.max_distance):
            state.finding_kind, state.max_distance = finding.kind, distance
            state.actual, state.expected = actual, expected


def rank_metrics(metrics: StructuredArray) -> Int64Array:
    """Return the indices of the metrics that the incident lists, the largest contribution first."""
    distances = AttributionState.max_distance.get_column(metrics)
    contributions = np.where(distances > 0, AttributionState.contribution.get_column(metrics), 0)
    order = np.argsort(-contributions, kind="stable")[: params.MAX_ATTRIBUTIONS]
    scales = np.minimum(ScaleState.sustained_scale.get_column(metrics), ScaleState.fast_scale.get_column(metrics))
    is_significant = distances[order] > params.ATTRIBUTION_MIN_DEVIATION * scales[order]
    # In a long incident every metric has an outlier, so the mean deviation must be above the noise too.
    total_weights = AttributionState.total_weight.get_column(metrics)
    is_significant &= contributions[order] > params.NOISE_DEVIATION * total_weights[order]
    is_significant[:1] = True
    min_contribution = params.ATTRIBUTION_MIN_FRACTION * contributions.max(initial=0)
    return order.compress(is_significant & (contributions[order] > min_contribution))


def get_attributions(registry: MetricRegistry, indices: Int64Array) -> tuple[MetricAttribution, ...]:
    """Describe the metrics at `indices`."""
    fields = (
        AttributionState.actual,
        AttributionState.expected,
        PreprocessingState.is_rate,
        AttributionState.finding_kind,
    )
    columns = (field.get_column(registry.states)[indices].tolist() for field in fields)
    return tuple(
        MetricAttribution(registry.names[index], actual, expected, is_rate, kind == DRIFT, stuck=kind == FLATLINE)
        for index, actual, expected, is_rate, kind in zip(indices, *columns, strict=True)
    )


def get_main_subsystem(registry: MetricRegistry, indices: Int64Array, knowledge: Knowledge) -> str | None:
    """Return the subsystem of the first metric, which is the one that an incident's summary quotes."""
    return knowledge.about(registry.names[indices[0]]).subsystem if len(indices) else None
