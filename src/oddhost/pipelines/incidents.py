"""Group one host's anomalous records into incidents.

The rule is deliberately simpler than the engine's, so that the alarms show the decisions of the papers' methods.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from operator import attrgetter

import numpy as np

from oddhost.core.arrays import BoolArray, Float64Array, Int64Array
from oddhost.core.incident import Incident, MetricAttribution, Severity, Verdict, compute_stable_id
from oddhost.core.time import NEVER_US, from_us, to_us
from oddhost.pipelines.model import ALARM_SCORE

_CRITICAL_SCORE = 6.0

Attribution = tuple[tuple[MetricAttribution, ...], str | None]
"""The metrics that contribute to a record's score, and the subsystem of the first."""


@dataclass
class IncidentTracker:
    """The `incidents` of `host`, oldest first, and the record index and time of its latest anomalous record."""

    host: str
    incidents: list[Incident] = field(default_factory=list)
    last_alarm_index: int = NEVER_US  # both start far below any real value
    last_alarm_us: int = NEVER_US

    def update_incidents(
        self,
        record_indices: Int64Array,
        times_us: Int64Array,
        scores: Float64Array,
        resolve_after_records: int,
        attribute_record: Callable[[int], Attribution],
    ) -> BoolArray:
        """Open, extend and close incidents for the host's next records, and return which of them are in alarm.

        An incident closes at the last of `resolve_after_records` normal records. `attribute_record` takes an index
        into `scores`.
        """
        is_anomalous = scores > ALARM_SCORE
        last_alarm_indices = np.maximum.accumulate(np.where(is_anomalous, record_indices, self.last_alarm_index))
        for index in np.flatnonzero(is_anomalous).tolist():
            if record_indices[index] - self.last_alarm_index > resolve_after_records:
                self._close_incident()
                self._open_incident(int(times_us[index]))
            if (score := float(scores[index])) > self.incidents[-1].score:
                self._update_peak(score, attribute_record(index))
            self.last_alarm_index, self.last_alarm_us = int(record_indices[index]), int(times_us[index])
        if record_indices[-1] - self.last_alarm_index >= resolve_after_records:
            self._close_incident()
        return np.asarray(record_indices - last_alarm_indices < resolve_after_records)

    def get_end_us(self, incident: Incident) -> int:
        """Return the time of the last anomalous record of `incident` so far."""
        return self.last_alarm_us if incident.end is None else to_us(incident.end)

    def label_incidents(self, verdicts: Iterable[Verdict]) -> list[Incident]:
        """Return the incidents, each with the label and fault name of the last of `verdicts` that overlaps it."""
        incidents = self.incidents.copy()
        for verdict in verdicts:
            for index in reversed(range(bisect_right(incidents, verdict.end, key=attrgetter("start")))):
                incident = self.incidents[index]
                if self.get_end_us(incident) < to_us(verdict.start):
                    break
                incidents[index] = replace(incident, anomalous=verdict.anomalous, fault=verdict.fault or incident.fault)
        return incidents

    def _open_incident(self, start_us: int) -> None:
        incident_id = compute_stable_id(self.host, start_us)
        self.incidents.append(Incident(incident_id, self.host, from_us(start_us), None, "warning", None, (), 0))

    def _close_incident(self) -> None:
        if self.incidents and self.incidents[-1].end is None:
            self.incidents[-1] = replace(self.incidents[-1], end=from_us(self.last_alarm_us), ending="recovered")

    def _update_peak(self, score: float, attribution: Attribution) -> None:
        metrics, fault = attribution
        severity: Severity = "critical" if score > _CRITICAL_SCORE else "warning"
        self.incidents[-1] = replace(self.incidents[-1], score=score, metrics=metrics, fault=fault, severity=severity)
