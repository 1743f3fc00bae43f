"""The work of `oddhost evaluate`: backtest sources against a label file, without and with a simulated operator."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta, tzinfo
from functools import partial
from os import PathLike
from pathlib import Path
from warnings import catch_warnings

import polars as pl

from oddhost.core.errors import InputError, InputWarning
from oddhost.core.files import replace_atomically
from oddhost.core.text import format_count, format_iso_time, format_time_range
from oddhost.evaluate.detector import Detector
from oddhost.evaluate.html_report import render_evaluation
from oddhost.evaluate.labels import read_labels
from oddhost.evaluate.operator import Operator, get_default_visit_interval
from oddhost.evaluate.replay import backtest
from oddhost.evaluate.results import Backtest
from oddhost.evaluate.summary import BacktestSummary
from oddhost.sources.errors import quote_values
from oddhost.sources.options import ReaderOptions
from oddhost.sources.prometheus.history import HistoryQuery
from oddhost.sources.reading import open_recording

_MAX_LISTED_LABELS = 10

ProgressCallback = Callable[[str, int, int], object]


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate_sources`.

    Attributes
    ----------
    summaries : list of BacktestSummary
        The backtest without verdicts, followed by the one with the operator if that was requested.
    labels_path : str
        The label file, for messages.
    """

    summaries: list[BacktestSummary]
    labels_path: str

    @property
    def metrics(self) -> frozenset[str]:
        """The names of all metrics in the records."""
        return self.summaries[0].backtest.metrics

    def to_json(self) -> dict[str, object]:
        """Return the output of `oddhost evaluate --json`."""
        baseline, *with_operator = self.summaries
        start, end = map(format_iso_time, baseline.backtest.get_time_range())
        return {
            "start": start,
            "end": end,
            "no_verdicts": baseline.to_json(),
            "operator": with_operator[0].to_json() if with_operator else None,
            "unmatched_labels": [
                {
                    "line": label.line,
                    "host": label.host,
                    "start": format_iso_time(label.start),
                    "end": format_iso_time(label.end),
                    "reason": reason,
                }
                for label, reason in baseline.backtest.unmatched
            ],
        }

    def format_notes(self, zone: tzinfo, settings_notes: Sequence[str] = ()) -> list[str]:
        """Return a line about the records with their times in `zone`, then `settings_notes`, then the operator."""
        baseline = self.summaries[0]
        time_range = format_time_range(*baseline.backtest.get_time_range(), zone)
        records_note = f"{format_count(baseline.overall.records, 'record')}, {time_range}"
        return [records_note, *settings_notes, *self.summaries[-1].format_operator_notes()]

    def format_warnings(self) -> list[str]:
        """Return warnings about unmatched labels, unknown metric names and rejected verdicts."""
        result, path = self.summaries[-1].backtest, self.labels_path
        lines = [
            f"{path}:{label.line}: label left out: {reason}" for label, reason in result.unmatched[:_MAX_LISTED_LABELS]
        ]
        if unlisted := result.unmatched[_MAX_LISTED_LABELS:]:
            lines.append(f"{path}: {format_count(len(unlisted), 'more label')} left out; --json lists all")
        if unknown_metrics := list(result.iter_unknown_metrics()):
            first_label, _ = unknown_metrics[0]
            names = quote_values(list(dict.fromkeys(name for _, name in unknown_metrics)))
            lines.append(f"{path}:{first_label.line}: lists metrics that the records lack: {names}")
        if result.verdict_errors:
            first_cause = result.verdict_errors[0].partition("; ")[0]  # The remedy after it is for a real operator.
            verdicts = format_count(len(result.verdict_errors), "verdict")
            lines.append(f"{verdicts} could not be used; the first because {first_cause}")
        return lines

    def write_report(
        self, path: Path, zone: tzinfo = UTC, notes: Sequence[str] = (), warnings: Sequence[str] = ()
    ) -> None:
        """Write the HTML report to `path` atomically, with times in `zone` and with `notes` and `warnings` on top."""
        with replace_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
            file.writelines(render_evaluation(self.summaries, zone, notes, warnings))


def evaluate_sources(
    detector_factory: Callable[[], Detector],
    sources: Sequence[str | PathLike[str]],
    labels_path: str | PathLike[str],
    *,
    options: ReaderOptions | None = None,
    history: HistoryQuery | None = None,
    since: datetime | None = None,
    with_operator: bool = False,
    visit: timedelta | None = None,
    wrong: float = 0.0,
    progress: ProgressCallback | None = None,
) -> Evaluation:
    """Backtest a detector on files or Prometheus, streaming the records.

    Parameters
    ----------
    detector_factory : callable
        Takes no arguments and returns a new `Detector`, as `oddhost.Monitor` does. It is called once for each pass.
    sources : sequence of str or path
        Anything that `oddhost.read` accepts.
    labels_path : str or path
        A CSV file of labels, as for `read_labels`.
    options : ReaderOptions or None, default=None
        How to read the sources and the labels. None means the defaults.
    history : HistoryQuery or None, default=None
        What to query from a source that is the URL of a Prometheus.
    since : datetime or None, default=None
        The start of the evaluated time. None evaluates each host from the end of its warm-up.
    with_operator : bool, default=False
        Whether to replay the records a second time, with a simulated operator's verdicts.
    visit : timedelta or None, default=None
        The interval between the operator's visits. None means an hour, or less if under a day is evaluated.
    wrong : float, default=0.0
        The probability that a verdict of the operator is inverted.
    progress : callable or None, default=None
        Called with the name of a stage, the work done and the total work.

    Returns
    -------
    Evaluation
        The figures of each pass.

    Raises
    ------
    InputError
        If a source or the label file cannot be read, or if there are labels and none matches the records.
    OddhostError
        If `visit` or `wrong` is invalid, or no record can be evaluated.
    """
    # Created first, so that invalid settings fail before the slow work.
    operator = Operator(wrong=wrong) if visit is None else Operator(visit, wrong)
    options, report_progress = options or ReaderOptions(), progress or (lambda *_: None)
    labels = read_labels(
        labels_path,
        host_column=options.host_column,
        host=options.host,
        timezone=options.timezone,
        date_order=options.date_order,
    )
    with open_recording(sources, options, history=history, progress=partial(report_progress, "Reading")) as recording:
        frames = _track_progress(recording.group_by_group(), recording.total, "Replaying", report_progress)
        baseline = backtest(detector_factory, frames, labels, since=since)
        _check_any_label_matches(baseline, str(labels_path))
        summaries = [BacktestSummary.from_backtest(baseline)]
        if with_operator:
            if visit is None:
                start, end = baseline.get_time_range()
                operator = replace(operator, visit=get_default_visit_interval(end - start))
            frames = _track_progress(recording, recording.total, "Replaying with verdicts", report_progress)
            with catch_warnings(action="ignore", category=InputWarning):  # The first pass has issued them.
                result = backtest(detector_factory, frames, labels, since=since, operator=operator)
            summaries.append(BacktestSummary.from_backtest(result, operator))
    return Evaluation(summaries, str(labels_path))


def _track_progress(
    frames: Iterable[pl.DataFrame], total: int, stage: str, report_progress: ProgressCallback
) -> Iterator[pl.DataFrame]:
    record_count = 0
    for records in frames:
        report_progress(stage, record_count, total)
        yield records
        record_count += len(records)


def _check_any_label_matches(result: Backtest, labels_path: str) -> None:
    if result.unmatched and not any(history.labels for history in result.histories):
        label, reason = result.unmatched[0]
        time_range = " to ".join(map(format_iso_time, result.get_time_range()))
        cause = f"no label matches the records ({time_range}); as for this one, {reason}"
        raise InputError(labels_path, cause, label.line)
