"""The history buffers: recent records, so that a verdict can be given on them and a chart can show what came before.

A host keeps the codes of its last `RECENT_RECORDS` records, and of the most anomalous record in each of the last
`THINNED_RECORDS` groups of `THINNING`. It keeps the actual and expected values of the last `VALUE_RECORDS`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from oddhost.core.arrays import Float32Array, Float64Array, Int8Array, Int64Array, StructuredArray
from oddhost.core.jit import compile_subroutine
from oddhost.core.time import NEVER_US
from oddhost.engine.features.quantization import MEDIUM, SUSTAINED
from oddhost.engine.state import State, declare_table

if TYPE_CHECKING:
    from oddhost.engine.components import HostState, MetricState, MetricStates

RECENT_RECORDS, THINNED_RECORDS, THINNING = 256, 512, 12
VALUE_RECORDS = 40
ACTUAL, EXPECTED = 0, 1
_CAPACITY = RECENT_RECORDS + THINNED_RECORDS


class HistoryState(State, name="history"):
    """Per metric."""

    values = declare_table(
        np.float64, (VALUE_RECORDS, 2), "Ring buffer of actual and expected values", default=math.nan
    )
    codes = declare_table(np.int8, (_CAPACITY, 2), "Quantized deviations of the recent, then the thinned records")


class HostHistoryState(State, name="history"):
    """Per host. Each table is two ring buffers: the recent records, then the thinned ones."""

    times_us = declare_table(np.int64, _CAPACITY, "Time of each record", default=NEVER_US)
    alert_ratios = declare_table(np.float32, _CAPACITY, "Alert ratio of each record, 0 during the warm-up")
    scores = declare_table(np.float32, _CAPACITY, "Anomaly score of each record")


@compile_subroutine
def compute_expected_value(metric: MetricState, profile_value: float, is_counted: bool) -> float:
    """Return `profile_value` plus the baseline, or NaN if there is no value before the current one."""
    baseline, preprocessing = metric.baseline, metric.preprocessing
    level = baseline.rebaselined_level if baseline.is_rebaselined else baseline.ewma_slow
    return preprocessing.origin + profile_value + level if preprocessing.sample_count > is_counted else math.nan


@compile_subroutine
def append_value(metric: MetricState, record_index: int, value: float, expected: float) -> None:
    """Buffer a metric's value beside `expected`, or beside what its finding expects."""
    row = record_index % VALUE_RECORDS
    metric.history.values[row, ACTUAL] = value
    metric.history.values[row, EXPECTED] = metric.finding.expected if metric.finding.kind else expected


@compile_subroutine
def append_record(host: HostState, metrics: MetricStates, codes: Int64Array, alert_ratio: float, score: float) -> None:
    """Buffer the record in progress."""
    state, record_index = host.history, host.clock.record_count
    _write_record(host, metrics, record_index % RECENT_RECORDS, codes, alert_ratio, score)
    row = RECENT_RECORDS + record_index // THINNING % THINNED_RECORDS
    buffered = (state.alert_ratios[row], state.scores[row])
    if record_index % THINNING == 0 or (np.float32(alert_ratio), np.float32(score)) > buffered:
        _write_record(host, metrics, row, codes, alert_ratio, score)


@compile_subroutine
def _write_record(
    host: HostState, metrics: MetricStates, row: int, codes: Int64Array, alert_ratio: float, score: float
) -> None:
    state = host.history
    state.times_us[row], state.alert_ratios[row], state.scores[row] = host.clock.last_us, alert_ratio, score
    for index in range(len(metrics)):
        buffer = metrics[index].history.codes
        buffer[row, MEDIUM], buffer[row, SUSTAINED] = codes[2 * index + MEDIUM], codes[2 * index + SUSTAINED]


def clear_history(state: HostHistoryState, after_us: int = NEVER_US) -> None:
    """Mark the rows of the records after `after_us`, by default all, as unused."""
    state.times_us[state.times_us > after_us] = NEVER_US


@dataclass(frozen=True)
class RecordWindow:
    """Some records of a host, in time order."""

    times_us: Int64Array
    alert_ratios: Float32Array
    scores: Float32Array
    codes: Int8Array  # by record, metric, and MEDIUM or SUSTAINED

    def __getitem__(self, rows: Any) -> RecordWindow:
        return RecordWindow(self.times_us[rows], self.alert_ratios[rows], self.scores[rows], self.codes[rows])

    def __len__(self) -> int:
        return len(self.times_us)

    def select_range(self, start_us: int, end_us: int) -> RecordWindow:
        """Return the records from `start_us` to `end_us`, both included."""
        return self[(self.times_us >= start_us) & (self.times_us <= end_us)]


def concatenate_windows(*windows: RecordWindow) -> RecordWindow:
    """Join windows that have the same metrics."""
    columns = zip(*((part.times_us, part.alert_ratios, part.scores, part.codes) for part in windows), strict=True)
    return RecordWindow(*map(np.concatenate, columns))


def _read_rows(state: HostHistoryState, metrics: StructuredArray, rows: Int64Array) -> RecordWindow:
    codes = HistoryState.codes.get_column(metrics).take(rows, axis=1).transpose(1, 0, 2)
    return RecordWindow(state.times_us[rows], state.alert_ratios[rows], state.scores[rows], codes)


def read_history(state: HostHistoryState, metrics: StructuredArray) -> RecordWindow:
    """Return every buffered record once."""
    times_us, rows = np.unique(state.times_us, return_index=True)
    return _read_rows(state, metrics, rows[times_us != NEVER_US])


def read_latest(host: HostState, metrics: StructuredArray, count: int) -> tuple[RecordWindow, Float64Array]:
    """Return the last `count` records, at most `VALUE_RECORDS`, and their values by record, metric and kind."""
    record_count = host.clock.record_count
    indices = np.arange(max(record_count - count, 0), record_count)
    values = HistoryState.values.get_column(metrics).take(indices % VALUE_RECORDS, axis=1).transpose(1, 0, 2)
    return _read_rows(host.history, metrics, indices % RECENT_RECORDS), values
