"""A detector's output for one host, together with the ground truth."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from oddhost.core.arrays import BoolArray, Float64Array, Int64Array
from oddhost.core.incident import Incident
from oddhost.core.time import to_us
from oddhost.evaluate.labels import Label


@dataclass(frozen=True)
class HostHistory:
    """The scores, alarms and labels of one host in a backtest.

    Attributes
    ----------
    host : str
        The host's name.
    times_us : ndarray of int64
        The time of each evaluated record, in microseconds since the Unix epoch, ascending.
    scores : ndarray of float64
        The score of each record, or minus infinity if it has none.
    alarms : ndarray of bool
        Whether an incident was open at each record.
    labels : sequence of Label
        The labels that cover at least one of the records.
    detections : sequence of (Label, Incident)
        Each label that an incident overlaps, with the first such incident as it was before a verdict could name it.
    """

    host: str
    times_us: Int64Array
    scores: Float64Array
    alarms: BoolArray
    labels: Sequence[Label]
    detections: Sequence[tuple[Label, Incident]]

    def get_label_rows(self, label: Label) -> slice:
        """Return the rows in the time range of `label`."""
        return slice(*np.searchsorted(self.times_us, [to_us(label.start), to_us(label.end) + 1]).tolist())

    def get_ground_truth(self) -> BoolArray:
        """Return for each record whether a label covers it."""
        is_anomalous = np.zeros(len(self.times_us), bool)
        for label in self.labels:
            is_anomalous[self.get_label_rows(label)] = True
        return is_anomalous


def find_true_runs(mask: BoolArray) -> list[slice]:
    """Return each maximal run of consecutive True values in `mask`."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def group_incidents_by_host(incidents: Iterable[Incident]) -> defaultdict[str | None, list[Incident]]:
    """Group `incidents` by host. The key None has all of them, for labels that name no host."""
    groups = defaultdict[str | None, list[Incident]](list)
    for incident in incidents:
        groups[incident.host].append(incident)
        groups[None].append(incident)
    return groups


def find_first_incident(label: Label, incidents: Iterable[Incident]) -> Incident | None:
    """Return the earliest of `incidents` that overlaps `label`, or None."""
    overlapping = (
        incident
        for incident in incidents
        if label.host in (None, incident.host)
        and incident.start <= label.end
        and (incident.end is None or label.start <= incident.end)
    )
    return min(overlapping, key=lambda incident: incident.start, default=None)
