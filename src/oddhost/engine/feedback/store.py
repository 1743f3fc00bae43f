"""Verdicts with their training data, and the log of them that all hosts share."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from oddhost.core.incident import Verdict
from oddhost.core.time import from_us
from oddhost.engine import parameters as params
from oddhost.engine.incidents.record import IncidentRecord
from oddhost.engine.incidents.sample import DeviationSample


@dataclass(frozen=True)
class LevelShift:
    """A metric that a verdict accepted at a new level. Levels are relative to the metric's origin."""

    name: str
    old_level: float
    new_level: float
    day: int
    profile_bin: int


@dataclass
class FeedbackRecord:
    """A verdict with a sample of its records."""

    id: str
    host: str
    start_us: int
    end_us: int
    anomalous: bool
    fault: str | None
    author: str | None
    given_us: int
    """The time of the host's latest record when the verdict was given. It applies to later records."""
    sample: DeviationSample
    alarmed: bool
    """Whether the detector had found the range anomalous, which HAD counts towards its credibility."""
    decision: float | None
    """The feedback classifier's lowest decision value on the range, if there was one. Below 0 is anomalous."""
    bias_correction: float = 1.0
    """The factor by which the smoothed deviations had yet to rise, if the incident had only just begun."""
    shifts: tuple[LevelShift, ...] = ()
    """The metrics whose level this verdict made the baseline."""
    forecast_id: str | None = None
    """The forecast that the verdict is about. Such a verdict applies to no other incident, and trains nothing."""

    def to_verdict(self) -> Verdict:
        """Return the public part."""
        start, end = from_us(self.start_us), from_us(self.end_us)
        return Verdict(self.id, self.host, start, end, self.anomalous, self.fault, self.author)

    def overlaps(self, start_us: int, end_us: int) -> bool:
        """Return whether the verdict's range overlaps another. Both include their ends."""
        return self.start_us <= end_us and start_us <= self.end_us

    def applies_to(self, incident: IncidentRecord) -> bool:
        """Return whether the verdict labels an incident of its host."""
        if self.forecast_id or incident.exhaustion_us is not None:
            return self.forecast_id == incident.id
        return self.overlaps(incident.start_us, incident.end_us)

    def supersedes(self, earlier: "FeedbackRecord") -> bool:
        """Return whether this verdict's range covers all the sampled records of an earlier one on the same host."""
        if self.forecast_id or earlier.forecast_id:
            return self.forecast_id == earlier.forecast_id
        if not self.overlaps(earlier.start_us, earlier.end_us):
            return False
        times_us = earlier.sample.rows.times_us
        return bool(self.start_us <= times_us[0] and times_us[-1] <= self.end_us)


def select_latest_verdicts(feedback: list[FeedbackRecord]) -> list[FeedbackRecord]:
    """Return the last `MAX_VERDICTS` confirmations and the last `MAX_VERDICTS` dismissals, in the order given."""
    indices = [
        index
        for label in (False, True)
        for index in [index for index, record in enumerate(feedback) if record.anomalous == label][
            -params.MAX_VERDICTS :
        ]
    ]
    return [feedback[index] for index in sorted(indices)]


class FeedbackStore:
    """The verdicts that have not been withdrawn, in the order given, indexed by host and by fault name."""

    def __init__(self, records: Iterable[FeedbackRecord] = ()) -> None:
        self.replace_all(records)

    def replace_all(self, records: Iterable[FeedbackRecord]) -> None:
        """Make `records` the whole log."""
        records = list(records)
        self.records: list[FeedbackRecord] = []
        self._by_host: dict[str, list[FeedbackRecord]] = {}
        self._active_by_host: dict[str, list[FeedbackRecord]] = {}
        self._examples: dict[str, dict[str, tuple[int, FeedbackRecord]]] = {}  # by fault and id, with the log's index
        for record in records:
            self.add(record)

    def add(self, record: FeedbackRecord) -> None:
        """Append a verdict, which deactivates those that it supersedes."""
        self._by_host.setdefault(record.host, []).append(record)
        active = self._active_by_host.setdefault(record.host, [])
        if superseded := {earlier.id: earlier.fault for earlier in active if record.supersedes(earlier)}:
            active[:] = [earlier for earlier in active if earlier.id not in superseded]
            for verdict_id, fault in superseded.items():
                if fault and not record.forecast_id:
                    del self._examples[fault][verdict_id]
        active.append(record)
        if record.fault and not record.forecast_id:
            self._examples.setdefault(record.fault, {})[record.id] = (len(self.records), record)
        self.records.append(record)

    def remove(self, record: FeedbackRecord) -> None:
        """Remove a verdict, which reactivates those that it superseded."""
        self.replace_all(other for other in self.records if other is not record)

    def get_host_feedback(self, host: str) -> list[FeedbackRecord]:
        """Return every verdict on a host."""
        return self._by_host.get(host, [])

    def get_active_feedback(self, host: str) -> list[FeedbackRecord]:
        """Return the verdicts on a host that no later one has superseded."""
        return self._active_by_host.get(host, [])

    def get_fault_examples(self, host: str, end_us: int) -> list[FeedbackRecord]:
        """Return the latest examples of each fault name that an incident on `host` may use, in the order given.

        Another host's verdict counts only if it was given before `end_us`, so that the order of hosts has no effect.
        """
        latest: dict[int, FeedbackRecord] = {}
        for examples in self._examples.values():
            usable = (
                (index, record)
                for index, record in reversed(examples.values())
                if record.host == host or record.given_us < end_us
            )
            latest.update(islice(usable, params.MAX_VERDICTS))
        return [latest[index] for index in sorted(latest)]

    def get_fault_names(self) -> set[str]:
        """Return the fault names that some active verdict gives."""
        return {fault for fault, examples in self._examples.items() if examples}
