"""Metric turnover: register a host's new metrics, and evict dead ones to make room."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from oddhost.core.arrays import BoolArray
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.engine.batch import RecordBatch
from oddhost.engine.incidents.attribution import rank_metrics

if TYPE_CHECKING:
    from oddhost.engine.detector import HostDetector, SharedContext


def add_metrics(detector: HostDetector, batch: RecordBatch, row: int, context: SharedContext) -> int:
    """Register the new metrics of a record as far as there is room, and return how many were left out."""
    columns, unknown_columns = detector.registry.match_columns(batch.names)
    has_value = np.isfinite(batch.values[row])
    new_names = {batch.names[column] for column in unknown_columns[has_value[unknown_columns]].tolist()}
    # Names that have waited longest come first, or short-lived ones could keep a stable one out for ever.
    names = [name for name in detector.waiting_names if name in new_names] + sorted(
        new_names.difference(detector.waiting_names)
    )
    now, old_names = batch.times_us[row] / MICROSECONDS_PER_SECOND, detector.registry.names
    added_count = replace_metrics(detector, names, (columns >= 0) & has_value[columns], now, context)
    if detector.registry.names is not old_names:
        detector.retrain(context)
    detector.waiting_names = names[added_count:]
    return len(detector.waiting_names)


def replace_metrics(
    detector: HostDetector, new_names: list[str], is_present: BoolArray, now: float, context: SharedContext
) -> int:
    """Evict dead metrics, append as many of `new_names` as fit, and return their number. Retrain afterwards."""
    registry, is_protected = detector.registry, is_present.copy()
    if detector.recorder:  # an incident's metrics stay until its traces are complete
        is_protected[rank_metrics(registry.states)] = True
    elif detector.tail_index is not None:
        is_protected[[registry.names.index(metric.name) for metric in detector.ended_incidents[-1].attributions]] = True
    excess_count = len(registry.names) + len(new_names) - context.settings.max_metrics
    retained = np.flatnonzero(~registry.select_evictions(detector.host.clock, is_protected, excess_count))
    new_names = new_names[: max(context.settings.max_metrics - len(retained), 0)]
    if new_names or len(retained) < len(registry.names):
        registry.replace_metrics(retained, new_names, now, context.settings)
        detector.svdd.replace_columns(retained, len(new_names))
        if detector.recorder:
            detector.recorder.replace_columns(retained, len(new_names))
    return len(new_names)
