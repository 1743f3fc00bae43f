"""The backtest loop, which feeds records to a detector and keeps only its scores and alarms."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from oddhost.core.arrays import BoolArray, Float64Array, Int64Array
from oddhost.core.errors import OddhostError
from oddhost.core.incident import Incident
from oddhost.core.records import KEY_COLUMNS, TIME_DTYPE, normalize_records
from oddhost.core.time import to_us
from oddhost.evaluate.detector import Detector
from oddhost.evaluate.history import HostHistory, find_first_incident, group_incidents_by_host
from oddhost.evaluate.labels import Label
from oddhost.evaluate.operator import AlarmSeries, Operator, OperatorSession
from oddhost.evaluate.results import Backtest
from oddhost.sources.errors import quote_value, quote_values


def backtest(
    detector_factory: Callable[[], Detector],
    records: Any,
    labels: Iterable[Label],
    *,
    since: datetime | None = None,
    operator: Operator | None = None,
) -> Backtest:
    """Replay records through a new detector, and compare its output with the labels.

    Parameters
    ----------
    detector_factory : callable
        Takes no arguments and returns a new `Detector`, as `oddhost.Monitor` does.
    records : DataFrame or iterable of DataFrame
        A Polars or pandas frame, or frames that follow each other in time.
    labels : iterable of Label
        The ground truth. All time outside the labels counts as normal.
    since : datetime or None, default=None
        The detector learns from earlier records, but they count in no figure. None evaluates each host from its first
        record that got a score.
    operator : Operator or None, default=None
        A simulated operator, whose verdicts are the detector's only access to the labels. None gives no verdicts.

    Returns
    -------
    Backtest
        Each host's scores, alarms and labels, from which the figures are computed.

    Raises
    ------
    OddhostError
        If no record can be evaluated, a host's times do not increase, or a label lacks a host although the records
        have several.
    """
    detector, labels = detector_factory(), list(labels)
    requires_single_host = any(label.host is None for label in labels)
    log = _ReplayLog(None if since is None else to_us(since), requires_single_host)
    input_frames = [records] if hasattr(records, "columns") else records
    frames = (log.prepare_records(normalize_records(frame)) for frame in input_frames)
    if operator is None:
        for frame in frames:
            log.add_output(detector.observe(frame))
        return _build_result(log, labels, detector.incidents(), {})
    session = OperatorSession(operator, detector, labels)
    for visit_us, slices in groupby(_split_at_visits(frames, operator.visit), key=lambda item: item[0]):
        for _, frame in slices:
            log.add_output(detector.observe(frame))
        session.run_visit(visit_us, log.pop_new_alarms())
    result = _build_result(log, labels, detector.incidents(), session.incidents_before_verdict)
    return replace(result, verdict_times_us=session.verdict_times_us, verdict_errors=session.verdict_errors)


class _HostOutput(NamedTuple):
    """Growable columns of one host's evaluated records: 17 bytes a record, however many metrics it had."""

    times_us: "array[int]"
    scores: "array[float]"
    alarms: "array[int]"


class _ReplayLog:
    """The hosts and metrics of the records in a replay, and the detector's output for those that are evaluated."""

    def __init__(self, since_us: int | None, requires_single_host: bool) -> None:
        self.since_us = since_us
        self.hosts: set[str] = set()
        self.metrics: set[str] = set()
        self.outputs: dict[str, _HostOutput] = {}
        self._requires_single_host = requires_single_host
        self._first_new_rows: dict[str, int] = {}

    def prepare_records(self, records: pl.DataFrame) -> pl.DataFrame:
        """Register the hosts and metrics of `records`, and return them sorted by time."""
        self.hosts.update(records["host"].unique())
        self.metrics.update(records.columns[len(KEY_COLUMNS) :])
        if self._requires_single_host and len(self.hosts) > 1:
            raise OddhostError(
                f"a label names no host, but the records have several: {quote_values(sorted(self.hosts))}"
            )
        return records if records["time"].is_sorted() else records.sort("time", maintain_order=True)

    def add_output(self, output: pl.DataFrame) -> None:
        """Store the rows of `output` from `since_us` on or, if that is None, from each host's first score on."""
        times_us = output["time"].cast(TIME_DTYPE).to_physical().to_numpy()
        if self.since_us is not None and not (times_us >= self.since_us).any():
            return
        scores, alarms = output["score"].cast(pl.Float64).to_numpy(), output["alarm"].to_numpy()
        rows_by_host = defaultdict(list)
        for row, host in enumerate(output["host"].to_list()):
            rows_by_host[host].append(row)
        for host, row_list in rows_by_host.items():
            rows = np.array(row_list)
            if self.since_us is not None:
                rows = rows[times_us[rows] >= self.since_us]
            elif host not in self.outputs:
                rows = rows[np.logical_or.accumulate(~np.isnan(scores[rows]))]
            if len(rows):
                self._append_rows(host, times_us[rows], np.fmax(scores[rows], -np.inf), alarms[rows])

    def pop_new_alarms(self) -> dict[str, AlarmSeries]:
        """Return each host's rows that were added since the last call."""
        first_rows, self._first_new_rows = self._first_new_rows, {}
        return {
            host: AlarmSeries(
                np.asarray(self.outputs[host].times_us[first_row:]),
                np.asarray(self.outputs[host].alarms[first_row:]).view(bool),
            )
            for host, first_row in first_rows.items()
        }

    def _append_rows(self, host: str, times_us: Int64Array, scores: Float64Array, alarms: BoolArray) -> None:
        output = self.outputs.setdefault(host, _HostOutput(array("q"), array("d"), array("b")))
        previous_us = output.times_us[-1] if output.times_us else times_us[0] - 1
        if (np.diff(times_us, prepend=previous_us) <= 0).any():
            raise OddhostError(
                f"the records of {quote_value(host)} repeat a time, or go back from one frame to the next"
            )
        self._first_new_rows.setdefault(host, len(output.times_us))
        output.times_us.frombytes(times_us.tobytes())
        output.scores.frombytes(scores.tobytes())
        output.alarms.frombytes(alarms.tobytes())


def _split_at_visits(frames: Iterable[pl.DataFrame], interval: timedelta) -> Iterator[tuple[int, pl.DataFrame]]:
    """Yield slices of `frames`, each with the time of the operator's visit that follows it."""
    interval_us = interval // timedelta(microseconds=1)
    for frame in frames:
        visits_us = (frame["time"].to_physical().to_numpy() // interval_us + 1) * interval_us
        start_rows = np.flatnonzero(np.diff(visits_us, prepend=visits_us[:1] - 1)).tolist()
        for start, stop in pairwise([*start_rows, frame.height]):
            yield int(visits_us[start]), frame.slice(start, stop - start)


def _build_result(
    log: _ReplayLog,
    labels: Sequence[Label],
    incidents: Sequence[Incident],
    incidents_before_verdict: Mapping[Label, Incident | None],
) -> Backtest:
    """Match each label with its host's records and with its first incident."""
    if not log.outputs:
        cause = "none got a score" if log.since_us is None else "all are from before the labels begin"
        raise OddhostError(f"there are no records to evaluate: {cause}")
    labels_by_host, incidents_by_host = defaultdict(list), group_incidents_by_host(incidents)
    for label in dict.fromkeys(labels):
        labels_by_host[label.host or min(log.hosts)].append(label)
    histories = []
    for host, (times_us, scores, alarms) in sorted(log.outputs.items()):
        history = HostHistory(host, np.asarray(times_us), np.asarray(scores), np.asarray(alarms).view(bool), (), ())
        host_labels = [label for label in labels_by_host[host] if len(history.times_us[history.get_label_rows(label)])]
        detections = [
            (label, incident)
            for label in host_labels
            if (incident := incidents_before_verdict.get(label, find_first_incident(label, incidents_by_host[host])))
        ]
        histories.append(replace(history, labels=host_labels, detections=detections))
    matched_labels = {label for history in histories for label in history.labels}
    unmatched = [(label, _explain_unmatched_label(label, log)) for label in labels if label not in matched_labels]
    return Backtest(histories, unmatched, frozenset(log.metrics))


def _explain_unmatched_label(label: Label, log: _ReplayLog) -> str:
    host = label.host or min(log.hosts)
    if host not in log.hosts:
        return f"the records have no host {quote_value(host)}, only {quote_values(sorted(log.hosts))}"
    if log.since_us is not None and to_us(label.end) < log.since_us:
        return "it ends before the labels begin"
    if log.since_us is None and (host not in log.outputs or to_us(label.end) < log.outputs[host].times_us[0]):
        return f"it ends before the warm-up of {quote_value(host)} does"
    return f"{quote_value(host)} has no record in this range"
