"""A host's metrics. They match by name, and those that are no longer reported make room for new ones."""

from dataclasses import dataclass, field

import numpy as np

from oddhost.core.arrays import BoolArray, Float64Array, IndexArray, Int64Array, StructuredArray
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.engine import parameters as params
from oddhost.engine.components import METRIC_LAYOUT, MetricState
from oddhost.engine.features.clock import ClockState
from oddhost.engine.features.preprocessing import PreprocessingState, apply_metadata, start_metrics
from oddhost.engine.features.scale import ScaleState
from oddhost.engine.settings import EngineSettings


@dataclass
class MetricRegistry:
    """The names of a host's metrics, and the state of each."""

    names: tuple[str, ...] = ()
    states: StructuredArray = field(default_factory=lambda: METRIC_LAYOUT.create_array(0))

    def __post_init__(self) -> None:
        self._last_match: tuple[tuple[str, ...], tuple[Int64Array, Int64Array]] | None = None

    def get_state(self, index: int) -> MetricState:
        """Return a view of one metric's state."""
        return MetricState(self.states[index])

    def match_columns(self, columns: tuple[str, ...]) -> tuple[Int64Array, Int64Array]:
        """Return each metric's index in `columns` or -1, and the indices of the columns that are no metric yet."""
        if self._last_match is None or self._last_match[0] != columns:
            unmatched = {name: index for index, name in enumerate(columns)}
            matched = np.array([unmatched.pop(name, -1) for name in self.names], np.int64)
            self._last_match = (columns, (matched, np.array(list(unmatched.values()), np.int64)))
        return self._last_match[1]

    def get_scales(self) -> Float64Array:
        """Return the scales by metric, and MEDIUM or SUSTAINED."""
        fields = (ScaleState.medium_scale, ScaleState.sustained_scale)
        return np.stack([scale.get_column(self.states) for scale in fields], axis=1)

    def configure(self, settings: EngineSettings) -> None:
        """Apply the metric metadata and the mute patterns of `settings`."""
        self._configure_metrics(settings, 0)

    def _configure_metrics(self, settings: EngineSettings, start: int) -> None:
        names = self.names[start:]
        metadata = [settings.knowledge.about(name) for name in names]
        apply_metadata(self.states[start:], metadata, [settings.is_muted(name) for name in names])

    def select_evictions(self, clock: ClockState, is_protected: BoolArray, required_count: int) -> BoolArray:
        """Mark the metrics to remove: those that have expired, and further dead ones up to `required_count`.

        A dead metric is kept for `METRIC_EXPIRY` in case it returns. On a host with many, where names come and go, it
        is kept only for as long as it had lived. The shortest-lived give way first.
        """
        last_read_at = PreprocessingState.last_read_at.get_column(self.states)
        absence = clock.last_us / MICROSECONDS_PER_SECOND - last_read_at
        lifetime = last_read_at - PreprocessingState.first_read_at.get_column(self.states)
        interval = np.maximum(PreprocessingState.interval.get_column(self.states), clock.interval)
        overdue = np.where(is_protected, 0, absence - params.DEAD_METRIC_INTERVALS * interval)
        is_evicted: BoolArray = (overdue > 0) & (absence > params.METRIC_EXPIRY)
        is_transient = overdue > np.maximum(lifetime, 0)
        # A metric with one reading may only be slow, such as a daily one.
        may_be_slow = is_transient & (lifetime <= 0) & (absence < params.SLOW_METRIC_INTERVAL)
        if np.count_nonzero(may_be_slow) <= params.MAX_SLOW_METRICS:
            is_transient &= ~may_be_slow
        if np.count_nonzero(is_transient) > params.SPARE_DEAD_METRICS:
            is_evicted |= is_transient
        if (missing_count := required_count - np.count_nonzero(is_evicted)) > 0:
            candidates = np.flatnonzero((overdue > 0) & ~is_evicted)
            is_evicted[candidates[np.argsort(lifetime[candidates], kind="stable")[:missing_count]]] = True
        return is_evicted

    def replace_metrics(self, retained: IndexArray, new_names: list[str], now: float, settings: EngineSettings) -> None:
        """Keep the metrics at the indices `retained`, and append new ones that first appear at `now`."""
        self.states = METRIC_LAYOUT.select_and_extend(self.states, retained, len(new_names))
        self.names, self._last_match = (*(self.names[index] for index in retained.tolist()), *new_names), None
        start_metrics(self.states[len(retained) :], now)
        self._configure_metrics(settings, len(retained))
