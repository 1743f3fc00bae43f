"""The interfaces through which backtests and scans drive a detector. `oddhost.Monitor` implements both."""

from collections.abc import Sequence
from datetime import datetime
from typing import Protocol

import polars as pl

from oddhost.core.incident import HostStatus, Incident, Trace


class Detector(Protocol):
    """The methods that a backtest calls."""

    def observe(self, records: pl.DataFrame, /) -> pl.DataFrame:
        """Score `records`, which are later than all records passed before.

        Parameters
        ----------
        records : polars.DataFrame
            Columns `time` and `host`, and one column for each metric.

        Returns
        -------
        polars.DataFrame
            Columns `time`, `host`, `score` and `alarm`, with one row for each record in the same order. A higher score
            is more anomalous, and a null score is unknown.
        """

    def verdict(self, host: str, start: datetime, end: datetime, /, *, anomalous: bool, fault: str | None) -> object:
        """Learn from a label on a past time range. Raises OddhostError if the label cannot be used.

        Parameters
        ----------
        host : str
            The host's name.
        start, end : datetime
            The range, both ends included.
        anomalous : bool
            Whether the host was faulty in the range.
        fault : str or None
            The name of the fault, if known.
        """

    def incidents(self) -> Sequence[Incident]:
        """Return every incident so far."""


class ReportingDetector(Detector, Protocol):
    """A detector that also supplies what the output of a scan needs."""

    def hosts(self) -> Sequence[HostStatus]:
        """Return the status of each host, ordered by name."""

    def traces(self, incident: Incident, /) -> Sequence[Trace]:
        """Return the chart data of the metrics that contributed most to `incident`."""
