"""The types in which detection results and verdicts are exchanged. Importing them loads no numerical library."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

NO_DATA = "no data"
"""The `fault` of an incident about a host that has stopped reporting."""
NOT_EVALUATED = "not evaluated"
"""The `fault` of an incident about a host that reports, but none of whose values can be evaluated."""
WHOLE_FEED = "*"
"""The `host` of the incident that reports that every host has stopped reporting."""

Kind = Literal["anomaly", "forecast", "no data", "not evaluated"]
Severity = Literal["warning", "critical"]
Ending = Literal["recovered", "absorbed", "accepted", "new normal", "superseded", "gone"]


@dataclass(frozen=True)
class MetricAttribution:
    """A metric that contributed to an incident, at the time when it was furthest from its expected value.

    Attributes
    ----------
    name : str
        The metric's name.
    actual, expected : float
        The observed and the expected value.
    rate : bool, default=False
        Whether the metric is a counter, so that both values are increases per second.
    gradual : bool, default=False
        Whether the metric drifted over days, as in a leak. `expected` is then its level at the start.
    is_expected_capacity : bool, default=False
        Whether `expected` is the capacity that a forecast expects the metric to reach.
    stuck : bool, default=False
        Whether the metric repeats the value `actual`, although it usually varies.
    """

    name: str
    actual: float
    expected: float
    rate: bool = False
    gradual: bool = False
    is_expected_capacity: bool = False
    stuck: bool = False


@dataclass(frozen=True)
class Incident:
    """An anomalous time range on one host.

    Attributes
    ----------
    id : str
        A hash of `host` and `start`.
    host : str
        The host's name.
    start : datetime
        The time of the record that opened the incident, in UTC.
    end : datetime or None
        The time of the last anomalous record, or None while the incident is open.
    severity : {"warning", "critical"}
        Critical if three records had four times the evidence that opens an incident.
    fault : str or None
        A name learned from verdicts, else the subsystem of the first metric, else None.
    metrics : tuple of MetricAttribution
        Up to eight contributing metrics, the largest contribution first.
    score : float
        The highest anomaly score so far.
    ending : {"recovered", "absorbed", "accepted", "new normal", "superseded", "gone"} or None
        How it ended. `absorbed`: the change stayed, but was too small to keep the incident open. `accepted`: it
        lasted so long that it became the baseline. `new normal`: a verdict made it the baseline. `superseded`: a
        further fault began after its first day, and a new incident covers both. `gone`: the service stopped waiting
        for the host.
    anomalous : bool or None
        The latest verdict on it, if there is one.
    cause : str or None
        Only for the service's `not evaluated` incidents: the reason for which the host's values are dropped.
    kind : {"anomaly", "forecast", "no data", "not evaluated"}
        A forecast says that a resource is running out. Its one metric has the capacity as its `expected` value.
    exhaustion_time : datetime or None
        When the resource is forecast to run out. None unless the incident is a forecast.
    seconds_left : float or None
        The time from the forecast's latest update until then.
    """

    id: str
    host: str
    start: datetime
    end: datetime | None
    severity: Severity
    fault: str | None
    metrics: tuple[MetricAttribution, ...]
    score: float
    ending: Ending | None = None
    anomalous: bool | None = None
    cause: str | None = None
    exhaustion_time: datetime | None = None
    seconds_left: float | None = None

    @property
    def kind(self) -> Kind:
        """What the incident reports."""
        if self.exhaustion_time:
            return "forecast"
        return "not evaluated" if self.cause is not None else "no data" if is_no_data(self) else "anomaly"


@dataclass(frozen=True)
class Trace:
    """A contributing metric before, during and after its incident, downsampled to a few hundred points.

    Attributes
    ----------
    name : str
        The metric's name.
    rate : bool
        Whether the values are a counter's increases per second.
    times : ndarray of datetime64
        The time of each point, in UTC.
    actual, expected : ndarray of float64
        The observed and the expected values. NaN marks a missing value.
    low, high : ndarray of float64
        The bounds of the expected band.
    """

    name: str
    rate: bool
    times: NDArray[np.datetime64]
    actual: NDArray[np.float64]
    expected: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]


@dataclass(frozen=True)
class Suggestion:
    """A time range that raised no incident, and whose verdict would be informative.

    Attributes
    ----------
    host : str
        The host's name.
    start, end : datetime
        The first and the last record of the range.
    closeness : float
        The highest evidence as a fraction of the threshold, from 0 to 1.
    metrics : tuple of str
        Up to three metrics that deviated most.
    """

    host: str
    start: datetime
    end: datetime
    closeness: float
    metrics: tuple[str, ...]


@dataclass(frozen=True)
class HostStatus:
    """The progress of one host's detector.

    Attributes
    ----------
    host : str
        The host's name.
    first, last : datetime
        The times of its first and latest records.
    records, metrics : int
        The numbers of evaluated records and of tracked metrics.
    interval : float or None
        The typical seconds between records, or None until there are two.
    warm_from : datetime or None
        The first record that got a score, or None during the warm-up.
    records_needed : int
        How many more records the warm-up needs.
    stale_records : int
        The number of records that were skipped because they were no later than the latest.
    bad_values : int
        The number of impossible values, which were treated as missing.
    untracked_values : int
        The number of values that were skipped because the host had no room for another metric.
    misdated_records : int
        The number of records that were discarded because they proved to be dated too far ahead.
    """

    host: str
    first: datetime
    last: datetime
    records: int
    metrics: int
    interval: float | None
    warm_from: datetime | None
    records_needed: int
    stale_records: int
    bad_values: int
    untracked_values: int = 0
    misdated_records: int = 0


@dataclass(frozen=True)
class VerdictInput:
    """The label, optional fault name and author that an operator gives to a time range."""

    anomalous: bool
    fault: str | None = None
    author: str | None = None


@dataclass(frozen=True)
class Verdict:
    """An operator's label on a time range of one host.

    Attributes
    ----------
    id : str
        A hash of the other attributes.
    host : str
        The host's name.
    start, end : datetime
        The range, both ends included.
    anomalous : bool
        True for a fault, False for normal behaviour.
    fault, author : str or None
        The fault's name, and who gave the verdict.
    """

    id: str
    host: str
    start: datetime
    end: datetime
    anomalous: bool
    fault: str | None
    author: str | None


def is_no_data(incident: Incident) -> bool:
    """Return whether an incident reports missing data. An operator may give any incident the name `NO_DATA`."""
    return incident.fault == NO_DATA and not incident.metrics


def compute_stable_id(*parts: str | int | bool | tuple[int, ...] | None) -> str:
    """Hash `parts` to an id. Ids are stored, so parts are limited to built-in types, whose `repr` is stable."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
