"""Confirmation of an open incident: which metrics must not have their levels accepted or learned."""

import numpy as np

from oddhost.core.arrays import Int64Array
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.engine import parameters as params
from oddhost.engine.components import HostState
from oddhost.engine.features.baseline import BaselineState
from oddhost.engine.features.quantization import SUSTAINED, dequantize_codes
from oddhost.engine.feedback.store import FeedbackRecord
from oddhost.engine.metric_registry import MetricRegistry


def find_confirmed_directions(
    feedback: list[FeedbackRecord], start_us: int, host: HostState, names: tuple[str, ...]
) -> Int64Array:
    """Return the sign of each metric's deviation in the confirmed fault of the incident open since `start_us`, or 0.

    A range that ended before its verdict was given describes a fault that is over, such as a restart, which may have
    left a harmless shift. It counts only if it covers most of the incident until then, or a whole day of it.
    """
    directions = np.zeros(len(names), np.int64)
    for record in feedback:
        if not (record.anomalous and record.overlaps(start_us, host.clock.last_us)):
            continue
        lateness, covered, age = (
            duration_us / MICROSECONDS_PER_SECOND
            for duration_us in (
                record.given_us - record.end_us,
                record.end_us - max(record.start_us, start_us),
                record.given_us - start_us,
            )
        )
        if lateness <= host.clock.interval or covered >= params.CONFIRMED_FRACTION * min(
            age, params.FREEZE_MAX_DURATION
        ):
            deviations = dequantize_codes(record.sample.get_aligned_rows(names).codes[..., SUSTAINED]).mean(axis=0)
            is_deviating = np.abs(deviations) > params.NOISE_DEVIATION
            directions[is_deviating] = np.sign(deviations[is_deviating])
    return directions


def find_fault_start_us(incident_start_us: int, host: HostState, registry: MetricRegistry) -> int:
    """Return when the open incident's fault began. That of a successor began with the earliest freeze that lasts."""
    if not host.alarm.is_successor:
        return incident_start_us
    is_frozen = BaselineState.is_frozen.get_column(registry.states)
    starts_us = BaselineState.frozen_since.get_column(registry.states)[is_frozen] * MICROSECONDS_PER_SECOND
    return int(starts_us.min(initial=incident_start_us))
