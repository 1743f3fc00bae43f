"""A simulated operator, who knows the labels but gives the detector verdicts only about the past."""

import random
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from oddhost.core.arrays import BoolArray, Int64Array
from oddhost.core.errors import OddhostError
from oddhost.core.incident import Incident
from oddhost.core.time import from_us, to_us
from oddhost.evaluate.detector import Detector
from oddhost.evaluate.history import find_first_incident, find_true_runs, group_incidents_by_host
from oddhost.evaluate.labels import Label

_VISIT_INTERVALS = [timedelta(seconds=seconds) for seconds in (3600, 1800, 900, 300, 120, 60, 30, 15, 5, 1)]
_MIN_VISIT_COUNT = 24


class AlarmSeries(NamedTuple):
    """The times of one host's records, and whether each was in alarm."""

    times_us: Int64Array
    alarms: BoolArray


@dataclass(frozen=True)
class Operator:
    """Settings of a simulated operator, who at each visit reports the ended anomalies and dismisses false positives.

    Parameters
    ----------
    visit : timedelta, default=1 hour
        The interval between visits.
    wrong : float, default=0
        The probability that a verdict is inverted, from 0 to 1.
    seed : int, default=0
        The seed that selects the inverted verdicts.
    """

    visit: timedelta = timedelta(hours=1)
    wrong: float = 0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.visit <= timedelta(0):
            raise OddhostError(
                f"visit, the interval between visits, must be more than zero, got {self.visit.total_seconds():g} s"
            )
        if not 0 <= self.wrong <= 1:
            raise OddhostError(f"wrong, the fraction of wrong verdicts, must be from 0 to 1, got {self.wrong}")


def get_default_visit_interval(labelled_duration: timedelta) -> timedelta:
    """Return one hour, or a shorter round interval if `labelled_duration` is under a day."""
    intervals = (interval for interval in _VISIT_INTERVALS if interval * _MIN_VISIT_COUNT <= labelled_duration)
    return next(intervals, _VISIT_INTERVALS[-1])


class OperatorSession:
    """The state of a simulated operator during one backtest.

    Attributes
    ----------
    verdict_times_us : list of int
        The visit time of each verdict that the detector accepted.
    verdict_errors : list of str
        The error message of each verdict that it rejected.
    incidents_before_verdict : dict of Label to Incident or None
        The first incident of each reported label with a fault name. A verdict renames its incident, so the name that
        the detector chose has to be recorded first.
    """

    def __init__(self, operator: Operator, detector: Detector, labels: Sequence[Label]) -> None:
        self._detector = detector
        self._wrong_probability = operator.wrong
        self._rng = random.Random(operator.seed)
        self._pending_labels = deque(sorted(labels, key=lambda label: label.end))
        self._label_ranges_us: dict[str | None, list[tuple[int, int]]] = defaultdict(list)
        for label in labels:
            self._label_ranges_us[label.host].append((to_us(label.start), to_us(label.end)))
        self._first_record_us: dict[str, int] = {}
        self._open_alarm_start_us: dict[str, int] = {}
        self.verdict_times_us: list[int] = []
        self.verdict_errors: list[str] = []
        self.incidents_before_verdict: dict[Label, Incident | None] = {}

    def run_visit(self, now_us: int, new_alarms: Mapping[str, AlarmSeries]) -> None:
        """Give the verdicts that are due at `now_us`. `new_alarms` has each host's output since the last visit."""
        for host, series in new_alarms.items():
            self._first_record_us.setdefault(host, int(series.times_us[0]))
        self._report_anomalies(now_us)
        for host, series in new_alarms.items():
            self._dismiss_false_positives(now_us, host, series)

    def _report_anomalies(self, now_us: int) -> None:
        ended_labels = []
        while self._pending_labels and to_us(self._pending_labels[0].end) < now_us:
            ended_labels.append(self._pending_labels.popleft())
        if named_labels := [label for label in ended_labels if label.fault]:
            incidents = group_incidents_by_host(self._detector.incidents())
            for label in named_labels:
                self.incidents_before_verdict[label] = find_first_incident(label, incidents[label.host])
        for label in ended_labels:
            host = label.host or next(iter(self._first_record_us), "")
            if self._first_record_us.get(host, now_us) <= to_us(label.end):
                self._give_verdict(now_us, host, label.start, label.end, anomalous=True, fault=label.fault)

    def _dismiss_false_positives(self, now_us: int, host: str, series: AlarmSeries) -> None:
        times_us, alarms = series
        earlier_start_us = self._open_alarm_start_us.pop(host, None)
        for rows in find_true_runs(alarms) if alarms.any() else ():
            first_us, last_us = int(times_us[rows.start]), int(times_us[rows.stop - 1])
            # An alarm that was open at the last visit keeps its start: outlasting an anomaly does not make it false.
            alarm_start_us = first_us if rows.start or earlier_start_us is None else earlier_start_us
            if rows.stop == len(alarms):
                self._open_alarm_start_us[host] = alarm_start_us
            label_ranges_us = self._label_ranges_us[host] + self._label_ranges_us[None]
            if not any(start_us <= last_us and alarm_start_us <= end_us for start_us, end_us in label_ranges_us):
                self._give_verdict(now_us, host, from_us(first_us), from_us(last_us), anomalous=False, fault=None)

    def _give_verdict(
        self, now_us: int, host: str, start: datetime, end: datetime, *, anomalous: bool, fault: str | None
    ) -> None:
        if self._rng.random() < self._wrong_probability:
            anomalous, fault = not anomalous, None
        try:
            self._detector.verdict(host, start, end, anomalous=anomalous, fault=fault)
            self.verdict_times_us.append(now_us)
        except OddhostError as error:
            self.verdict_errors.append(str(error))
