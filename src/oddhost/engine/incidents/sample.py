"""The few records that represent an incident or a verdict. They name their metrics, so they apply to any host."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from oddhost.core.arrays import Float32Array, Float64Array, Int8Array
from oddhost.engine import parameters as params
from oddhost.engine.features.quantization import STEPS_PER_DOUBLING, SUSTAINED
from oddhost.engine.incidents.history import RecordWindow

if TYPE_CHECKING:
    from oddhost.engine.metric_registry import MetricRegistry


@dataclass(frozen=True)
class DeviationSample:
    """Up to `SAMPLE_ROWS` records of a time range, as quantized deviations."""

    names: tuple[str, ...]
    rows: RecordWindow
    bounds: Int8Array  # the extreme codes of all the range's records: by UPPER or LOWER, metric and kind
    scales: Float64Array  # the codes' units at the time: by metric and kind

    @classmethod
    def from_window(cls, registry: MetricRegistry, window: RecordWindow) -> DeviationSample:
        """Sample `window`: half are its most anomalous records, and half are evenly spaced over the others."""
        bounds = np.stack([window.codes.max(axis=0, initial=0), window.codes.min(axis=0, initial=0)])
        if len(window) > params.SAMPLE_ROWS:
            order, half = np.lexsort((-window.scores, -window.alert_ratios)), params.SAMPLE_ROWS // 2
            others = np.sort(order[half:])
            spaced = others[(2 * np.arange(half) + 1) * len(others) // params.SAMPLE_ROWS]
            window = window[np.sort(np.concatenate([order[:half], spaced]))]
        return cls(registry.names, window, bounds, registry.get_scales())

    @cached_property
    def signature(self) -> Float32Array:
        """Each metric's mean sustained deviation, as a signed log2(1 + scales)."""
        return np.asarray(self.rows.codes[:, :, SUSTAINED].mean(axis=0, dtype=np.float32) / STEPS_PER_DOUBLING)

    def get_aligned_rows(self, names: tuple[str, ...]) -> RecordWindow:
        """Return the records with the metrics `names`."""
        return replace(self.rows, codes=self.align_metrics(self.rows.codes, names))

    def align_metrics(self, table: NDArray[Any], names: tuple[str, ...]) -> NDArray[Any]:
        """Reorder the second axis of `table` from this sample's metrics to `names`. Missing metrics get 0."""
        if names == self.names:
            return table
        indices = {name: index for index, name in enumerate(self.names)}
        return np.pad(table, ((0, 0), (0, 1), (0, 0)))[:, [indices.get(name, -1) for name in names]]
