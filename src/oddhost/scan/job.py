"""The input and the output of the detection step of a scan, which runs in this process or on Ray."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import polars as pl

from oddhost.core.incident import HostStatus, Incident, Trace
from oddhost.evaluate.detector import ReportingDetector
from oddhost.sources.options import ReaderOptions
from oddhost.sources.prometheus.history import HistoryQuery

ProgressCallback = Callable[[str, float, float | None], None]
"""Takes the name of a stage, the amount of work done, and the total amount or None if that is unknown."""

ScoreSink = Callable[[pl.DataFrame], None]
"""Takes a frame that `Detector.observe` returned."""


@dataclass(frozen=True)
class ScanJob:
    """What the detection step reads, and what the caller needs from it."""

    sources: list[str]
    reader_options: ReaderOptions
    history: HistoryQuery
    score_sinks: list[ScoreSink]
    progress: ProgressCallback
    needs_state: bool
    """The monitor will be saved, so Ray's workers must return their hosts' state to it."""
    needs_traces: bool
    """A report will be written, so Ray's workers must return the traces of their incidents."""

    def emit_scores(self, scores: pl.DataFrame) -> None:
        """Pass a frame of scores to every sink."""
        for sink in self.score_sinks:
            sink(scores)


@dataclass(frozen=True)
class DetectionOutput:
    """What the detection step found. `metric_names` covers only the records of this scan."""

    incidents: list[Incident]
    hosts: list[HostStatus]
    metric_names: set[str]
    get_traces: Callable[[Incident], Sequence[Trace]]

    @classmethod
    def from_detector(cls, detector: ReportingDetector, metric_names: set[str]) -> Self:
        return cls(list(detector.incidents()), list(detector.hosts()), metric_names, detector.traces)
