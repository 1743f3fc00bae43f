"""The one interface through which scans, the service and Ray workers drive the engine."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import is_dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np

from oddhost.core.arrays import Float64Array, Int64Array
from oddhost.core.errors import NotFoundError
from oddhost.core.incident import HostStatus, Incident, Suggestion, VerdictInput
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.engine import parameters as params
from oddhost.engine.batch import RecordBatch
from oddhost.engine.detector import HostDetector, SharedContext
from oddhost.engine.features.preprocessing import is_counter_like
from oddhost.engine.feedback.classifier import FeedbackClassifier
from oddhost.engine.feedback.resumption import retrain_and_resume
from oddhost.engine.feedback.store import FeedbackRecord, FeedbackStore
from oddhost.engine.feedback.suggestions import TimeRanges, find_suggestions
from oddhost.engine.feedback.verdicts import apply_verdict, sample_range
from oddhost.engine.incidents.converters import to_host_status, to_incidents
from oddhost.engine.incidents.record import IncidentRecord
from oddhost.engine.incidents.sample import DeviationSample
from oddhost.engine.long_gaps import undo_gap
from oddhost.engine.serialization import dump_host, load_host
from oddhost.engine.settings import EngineSettings

_HOST_OVERHEAD_BYTES, _METRIC_OVERHEAD_BYTES = 6_000, 120  # Python's objects, beside the arrays


class HostProgress(NamedTuple):
    """How far a host's detector has come."""

    record_count: int
    last_us: int
    interval: float


class Engine:
    """The detectors of some hosts, with the settings and the log of verdicts that they share.

    The caller decides which hosts are in memory. Naming one that is not raises `NotFoundError`, unless a method says
    otherwise. Different hosts may be processed in different threads; no other call is thread-safe.

    Parameters
    ----------
    settings : EngineSettings, optional
        The settings of every host. The default settings if omitted.
    feedback : iterable of FeedbackRecord, default=()
        The verdicts so far, in the order given.
    """

    def __init__(self, settings: EngineSettings | None = None, feedback: Iterable[FeedbackRecord] = ()) -> None:
        self._context = SharedContext(settings or EngineSettings(), FeedbackStore(feedback))
        self._detectors: dict[str, HostDetector] = {}

    @property
    def settings(self) -> EngineSettings:
        """The settings in force."""
        return self._context.settings

    def configure(self, settings: EngineSettings) -> None:
        """Replace the settings."""
        self._context.settings = settings
        for detector in self._detectors.values():
            detector.configure(settings)

    # Hosts

    @property
    def host_names(self) -> list[str]:
        """The hosts in memory, in the order in which they were added."""
        return list(self._detectors)

    def __contains__(self, name: str) -> bool:
        return name in self._detectors

    def _get_detector(self, name: str) -> HostDetector:
        try:
            return self._detectors[name]
        except KeyError:
            raise NotFoundError(f"no records of a host named {name!r} have been seen") from None

    def _register(self, detector: HostDetector) -> None:
        detector.configure(self.settings)
        self._detectors[detector.name] = detector

    def add_host(self, name: str) -> None:
        """Create a detector with no history."""
        self._register(HostDetector(name))

    def remove_host(self, name: str) -> None:
        """Drop a host from memory, if it is there. Its verdicts stay."""
        self._detectors.pop(name, None)

    def export_host(self, name: str) -> bytes:
        """Serialize a host's detector."""
        return dump_host(self._get_detector(name))

    def import_host(self, data: bytes) -> str:
        """Load a serialized detector and return its host's name. Raises OddhostError if `data` is damaged."""
        detector = load_host(data, "the stored host")
        self._register(detector)
        return detector.name

    def process(self, name: str, batch: RecordBatch, rows: Int64Array | None = None) -> int:
        """Evaluate a host's `rows` of `batch` (by default all), which are in time order, and fill in their results.

        Return the number of values that were skipped: those of new metrics while `max_metrics` others are alive.
        """
        return self._get_detector(name).process(
            batch, np.arange(len(batch.times_us)) if rows is None else rows, self._context
        )

    def discard_future_records(self, now_us: int) -> None:
        """Discard the records of every host that has jumped from before `now_us` to long after it."""
        for detector in self._detectors.values():
            clock = detector.host.clock
            if clock.gap_start_us <= now_us < clock.gap_end_us - params.LONG_GAP * MICROSECONDS_PER_SECOND:
                undo_gap(detector, self._context)

    def is_alarm_open(self, name: str) -> bool:
        """Return whether a host has an open anomaly."""
        return self._get_detector(name).recorder is not None

    def get_metric_names(self, name: str) -> tuple[str, ...]:
        """Return the names of the metrics that a host's detector tracks."""
        return self._get_detector(name).registry.names

    def get_progress(self, name: str) -> HostProgress:
        """Return a host's record count, latest time and interval."""
        clock = self._get_detector(name).host.clock
        return HostProgress(clock.record_count, clock.last_us, clock.interval)

    def get_status(self, name: str) -> HostStatus:
        """Describe a host that has at least one record."""
        return to_host_status(self._get_detector(name))

    def get_history_start_us(self, name: str) -> int:
        """Return the time of a host's oldest buffered record. A verdict on an earlier range needs its records."""
        return self._get_detector(name).get_history_start_us()

    def estimate_memory(self, name: str) -> int:
        """Estimate the bytes that a host's detector occupies."""
        detector = self._get_detector(name)
        return (
            _count_array_bytes(detector) + _HOST_OVERHEAD_BYTES + _METRIC_OVERHEAD_BYTES * len(detector.registry.names)
        )

    # Incidents

    def get_incident_records(self, name: str) -> list[IncidentRecord]:
        """Return a host's ended incidents that have not been released, and its open ones."""
        return self._get_detector(name).get_incident_records(self._context)

    def release_incidents(self, name: str) -> None:
        """Drop a host's ended incidents from memory, once the caller has stored them."""
        self._get_detector(name).release_incidents()

    def to_incidents(self, name: str, records: Sequence[IncidentRecord]) -> list[Incident]:
        """Combine incident records with their verdicts. The host need not be in memory."""
        return to_incidents(name, records, self._context.feedback.get_host_feedback(name), self.get_fault_names())

    # Verdicts

    @property
    def feedback(self) -> list[FeedbackRecord]:
        """A copy of the log of verdicts."""
        return list(self._context.feedback.records)

    def replace_feedback(self, records: Iterable[FeedbackRecord]) -> None:
        """Replace the log of verdicts. Each host uses it from its next retraining."""
        self._context.feedback.replace_all(records)

    def get_fault_names(self) -> set[str]:
        """Return the fault names that some active verdict gives."""
        return self._context.feedback.get_fault_names()

    def add_verdict(
        self,
        name: str,
        start_us: int,
        end_us: int,
        verdict: VerdictInput,
        *,
        records: RecordBatch | None = None,
        persisted_incidents: Sequence[IncidentRecord] = (),
        incident_id: str | None = None,
    ) -> FeedbackRecord:
        """Label a time range of a host, and retrain the host at once.

        Parameters
        ----------
        name : str
            The host.
        start_us, end_us : int
            The range, both ends included.
        verdict : VerdictInput
            The label, fault name and author.
        records : RecordBatch, optional
            The host's records from `get_replay_start` to the range's end, for a range that is no longer buffered.
        persisted_incidents : sequence of IncidentRecord, default=()
            The incidents that overlap the range and that the engine no longer holds.
        incident_id : str, optional
            The incident whose range this is. A verdict applies to a forecast only if it names it.

        Returns
        -------
        FeedbackRecord
            The verdict with its sample of records.
        """
        detector = self._get_detector(name)
        return apply_verdict(
            detector, self._context, start_us, end_us, verdict, records, persisted_incidents, incident_id
        )

    def get_verdict(self, verdict_id: str) -> FeedbackRecord:
        """Return a verdict that has not been withdrawn, or raise `NotFoundError`."""
        for record in self._context.feedback.records:
            if record.id == verdict_id:
                return record
        raise NotFoundError(f"there is no verdict {verdict_id!r}")

    def withdraw_verdict(self, verdict_id: str, persisted_incidents: Sequence[IncidentRecord] = ()) -> FeedbackRecord:
        """Remove a verdict, and retrain its host, which must be in memory.

        An incident that it ended reopens if the fault goes on. `persisted_incidents` is as in `add_verdict`.
        """
        record = self.get_verdict(verdict_id)
        detector = self._get_detector(record.host)
        self._context.feedback.remove(record)
        incidents = [*persisted_incidents, *detector.get_incident_records(self._context)]
        retrain_and_resume(detector, self._context, record, incidents)
        return record

    def sample_range(self, name: str, start_us: int, end_us: int) -> DeviationSample:
        """Sample a range of a host's buffered records, as a verdict would."""
        return sample_range(self._get_detector(name), self._context, start_us, end_us)

    def get_suggestions(
        self, count: int, load_incident_spans: Callable[[str], TimeRanges] | None = None
    ) -> list[Suggestion]:
        """Return up to `count` ranges worth a verdict, best first, among the hosts in memory.

        `load_incident_spans` returns the start and end of each released incident of a host.
        """
        return find_suggestions(self._detectors.values(), self._context, count, load_incident_spans)


def is_counter(values: Float64Array) -> bool:
    """Return whether the engine's rule reads a series of unknown kind as a counter."""
    differences = np.diff(values)
    return is_counter_like(int((differences > 0).sum()), int((differences < 0).sum()))


def get_replay_start(start: datetime) -> datetime:
    """Return the time from which to fetch records for a verdict that begins at `start`.

    The records before a range give its first ones their rates and baselines.
    """
    return start - timedelta(seconds=params.REPLAY_LEAD_IN)


def compile_engine() -> None:
    """Compile the engine, or load it from the cache, so that no request has to wait for that."""
    times_us = np.arange(2 * params.SVDD_MIN_REFIT_RECORDS) * MICROSECONDS_PER_SECOND
    engine = Engine()
    engine.add_host("host")
    engine.process("host", RecordBatch.from_arrays(("metric",), times_us, np.sin(times_us)[:, None], None))


def _count_array_bytes(value: object) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, list | FeedbackClassifier):
        return sum(map(_count_array_bytes, value))
    return sum(map(_count_array_bytes, vars(value).values())) if is_dataclass(value) else 0
