"""The quality figures of a backtest. docs/evaluate.md defines each in full."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from oddhost.core.arrays import BoolArray, Float64Array
from oddhost.core.time import MICROSECONDS_PER_SECOND, NEVER_US, SECONDS_PER_DAY
from oddhost.evaluate.history import HostHistory, find_true_runs

REFERENCE_SPECIFICITY = 0.838
"""The operating point at which the dissertation reports its sensitivity."""

_TOP_METRIC_COUNT = 3
_UNBOUNDED_RANGE_US = (NEVER_US, -NEVER_US)


@dataclass(frozen=True)
class Figures:
    """Detection quality over one or more hosts. A figure that the labels leave undefined is None.

    Attributes
    ----------
    records : int
        The number of evaluated records.
    host_days : float
        The days from each host's first evaluated record to its last, summed over hosts.
    anomalies : int
        The number of runs of consecutive labelled records.
    false_incidents : int
        The number of alarms that overlap no anomaly.
    caught : float or None
        The fraction of anomalies with at least one record in alarm.
    false_per_host_day : float or None
        `false_incidents` divided by `host_days`.
    normal_in_alarm : float or None
        The fraction of normal records in alarm, averaged over hosts.
    sensitivity : float or None
        The fraction of anomalous records in alarm, averaged over hosts.
    specificity : float or None
        The fraction of normal records not in alarm, averaged over hosts.
    score_sensitivity : float or None
        The sensitivity of a threshold on the score at 83.8% specificity, averaged over hosts.
    average_precision : float or None
        The average precision of the score, averaged over hosts.
    delay_seconds, delay_records : float or None
        The median delay from a caught anomaly's first record to its first record in alarm.
    top_metrics_right : float or None
        The fraction of the first incident's top three metrics that the label lists, averaged over labels.
    fault_names_right : float or None
        The fraction of labels whose first incident had the label's fault name before any verdict on it.
    """

    records: int
    host_days: float
    anomalies: int
    false_incidents: int
    caught: float | None
    false_per_host_day: float | None
    normal_in_alarm: float | None
    sensitivity: float | None
    specificity: float | None
    score_sensitivity: float | None
    average_precision: float | None
    delay_seconds: float | None
    delay_records: float | None
    top_metrics_right: float | None
    fault_names_right: float | None


class RankingQuality(NamedTuple):
    """How well scores rank anomalous records above normal ones. `sensitivity` is at REFERENCE_SPECIFICITY."""

    average_precision: float
    sensitivity: float


def compute_ranking_quality(is_anomalous: BoolArray, scores: Float64Array) -> RankingQuality | None:
    """Measure how well `scores` rank the records. Returns None unless there are both normal and anomalous records.

    The results equal those from `sklearn.metrics`, as a test checks. That module is not used because importing it
    takes about a second, which a backtest of `Monitor` does not otherwise pay.
    """
    if is_anomalous.all() or not is_anomalous.any():
        return None
    # Tied scores pass a threshold together, so they form one step of the curve.
    thresholds, threshold_indices = np.unique(-scores, return_inverse=True)
    anomalous_counts = np.bincount(threshold_indices[is_anomalous], minlength=len(thresholds))
    normal_counts = np.bincount(threshold_indices[~is_anomalous], minlength=len(thresholds))
    true_positives, false_positives = anomalous_counts.cumsum(), normal_counts.cumsum()
    average_precision = anomalous_counts @ (true_positives / (true_positives + false_positives)) / true_positives[-1]
    false_positive_rates = np.append(0, false_positives / false_positives[-1])
    true_positive_rates = np.append(0, true_positives / true_positives[-1])
    sensitivity = np.interp(1 - REFERENCE_SPECIFICITY, false_positive_rates, true_positive_rates)
    return RankingQuality(float(average_precision), float(sensitivity))


@dataclass
class _FigureAccumulator:
    """Totals over all hosts, and the values to average: one for each host, caught anomaly or label."""

    record_count: int = 0
    host_days: float = 0
    anomaly_count: int = 0
    false_incident_count: int = 0
    false_positive_rates: list[float] = field(default_factory=list)
    sensitivities: list[float] = field(default_factory=list)
    rankings: list[RankingQuality] = field(default_factory=list)
    delays_seconds: list[float] = field(default_factory=list)
    delays_records: list[int] = field(default_factory=list)
    top_metric_precisions: list[float] = field(default_factory=list)
    fault_name_matches: list[bool] = field(default_factory=list)

    def add_records(self, history: HostHistory, rows: range) -> None:
        """Add the figures in which each record counts by itself."""
        row_slice = slice(rows.start, rows.stop)
        is_anomalous, alarms = history.get_ground_truth()[row_slice], history.alarms[row_slice]
        self.record_count += len(rows)
        # The step to the next row is included, so that consecutive ranges add up to the whole.
        duration_us = float(np.ptp(history.times_us[rows.start : rows.stop + 1]))
        self.host_days += duration_us / (SECONDS_PER_DAY * MICROSECONDS_PER_SECOND)
        for alarm_rates, mask in ((self.sensitivities, is_anomalous), (self.false_positive_rates, ~is_anomalous)):
            if mask.any():
                alarm_rates.append(float(alarms[mask].mean()))
        if ranking := compute_ranking_quality(is_anomalous, history.scores[row_slice]):
            self.rankings.append(ranking)

    def add_events(self, history: HostHistory, rows: range) -> None:
        """Add the anomalies and alarms that start in `rows`, each in its full length."""
        is_anomalous, alarms, times_us = history.get_ground_truth(), history.alarms, history.times_us
        self.false_incident_count += sum(
            not is_anomalous[alarm].any() for alarm in find_true_runs(alarms) if alarm.start in rows
        )
        for anomaly in (anomaly for anomaly in find_true_runs(is_anomalous) if anomaly.start in rows):
            self.anomaly_count += 1
            if alarms[anomaly].any():
                delay_records = int(alarms[anomaly].argmax())
                delay_us = float(times_us[anomaly.start + delay_records] - times_us[anomaly.start])
                self.delays_seconds.append(delay_us / MICROSECONDS_PER_SECOND)
                self.delays_records.append(delay_records)

    def add_explanations(self, history: HostHistory, rows: range) -> None:
        """Add how well incidents named the metrics and the fault of each label that starts in `rows`."""
        for label, incident in history.detections:
            if history.get_label_rows(label).start not in rows:
                continue
            if top_count := min(_TOP_METRIC_COUNT, len(label.metrics)):
                match_count = sum(metric.name in label.metrics for metric in incident.metrics[:top_count])
                self.top_metric_precisions.append(match_count / top_count)
            if label.fault:
                self.fault_name_matches.append((incident.fault or "").casefold() == label.fault.casefold())

    def to_figures(self) -> Figures:
        return Figures(
            records=self.record_count,
            host_days=self.host_days,
            anomalies=self.anomaly_count,
            false_incidents=self.false_incident_count,
            caught=len(self.delays_records) / self.anomaly_count if self.anomaly_count else None,
            false_per_host_day=self.false_incident_count / self.host_days if self.host_days else None,
            normal_in_alarm=_compute_average(self.false_positive_rates),
            sensitivity=_compute_average(self.sensitivities),
            specificity=_compute_average([1 - rate for rate in self.false_positive_rates]),
            score_sensitivity=_compute_average([ranking.sensitivity for ranking in self.rankings]),
            average_precision=_compute_average([ranking.average_precision for ranking in self.rankings]),
            delay_seconds=_compute_average(self.delays_seconds, median),
            delay_records=_compute_average(self.delays_records, median),
            top_metrics_right=_compute_average(self.top_metric_precisions),
            fault_names_right=_compute_average(self.fault_name_matches),
        )


def figures_of(histories: Iterable[HostHistory], span_us: tuple[int, int] = _UNBOUNDED_RANGE_US) -> Figures:
    """Compute the figures of any set of hosts, from one backtest or several.

    Parameters
    ----------
    histories : iterable of HostHistory
        Items of `Backtest.histories`.
    span_us : (int, int), default=all time
        The time range to evaluate, in microseconds since the Unix epoch. The end is excluded.

    Returns
    -------
    Figures
        The figures of the hosts together.
    """
    accumulator = _FigureAccumulator()
    for history in histories:
        if rows := range(*np.searchsorted(history.times_us, span_us).tolist()):
            accumulator.add_records(history, rows)
            accumulator.add_events(history, rows)
            accumulator.add_explanations(history, rows)
    return accumulator.to_figures()


def _compute_average(values: Sequence[float], average: Callable[[Sequence[float]], float] = fmean) -> float | None:
    return average(values) if values else None
