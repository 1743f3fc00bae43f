"""Apply verdicts to the engine and to the database.

Each verdict is committed together with a checkpoint of its host, so a restart never has to replay a verdict.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

from oddhost.core.errors import NotFoundError, OddhostError
from oddhost.core.incident import Suggestion, Verdict, VerdictInput
from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_HOUR, from_us, to_us
from oddhost.engine.batch import RecordBatch
from oddhost.engine.incidents.record import IncidentRecord
from oddhost.engine.interface import Engine, get_replay_start
from oddhost.server.detection.detector_cache import DetectorCache
from oddhost.server.detection.runner import MAX_LIVE_AGE_US, DetectionRunner
from oddhost.server.detection.write_batch import WriteBatch
from oddhost.server.ingest.outcomes import OutcomeLog
from oddhost.server.store import incidents, records, verdicts
from oddhost.server.store.database import Connection, Database

_MAX_REPLAY_US = 72 * SECONDS_PER_HOUR * MICROSECONDS_PER_SECOND


class FeedbackHandler:
    """Gives and withdraws verdicts, and suggests ranges to label. Only the worker thread may call it.

    The public methods are documented in `DetectionService`.

    Attributes
    ----------
    commit_count : int
        The number of transactions that it has committed.
    outcomes : OutcomeLog
        What became of recent requests. Calls into the worker thread reach it here.
    """

    def __init__(
        self,
        database: Database,
        engine: Engine,
        cache: DetectorCache,
        runner: DetectionRunner,
        clock: Callable[[], int],
        outcomes: OutcomeLog,
    ) -> None:
        self._database = database
        self._engine = engine
        self._cache = cache
        self._runner = runner
        self._clock = clock
        self.commit_count = 0
        self.outcomes = outcomes

    def label_range(
        self, host: str, start: datetime, end: datetime, verdict: VerdictInput, note: str | None = None
    ) -> Verdict:
        return self._add_verdict(host, to_us(start), to_us(end), verdict, note)

    def label_incident(self, incident_id: str, verdict: VerdictInput, note: str | None = None) -> Verdict:
        with self._database.open_connection() as connection:
            incident = incidents.get_incident(connection, incident_id)
            record = incidents.get_incident_record(connection, incident_id)
        if incident is None:
            raise NotFoundError(f"there is no incident {incident_id!r}")
        if record is None:
            raise OddhostError("a `no data` incident has no records to learn from; silence the host instead")
        return self._add_verdict(incident.host, record.start_us, record.end_us, verdict, note, record)

    def withdraw_verdict(self, verdict_id: str) -> Verdict:
        now_us, feedback = self._clock(), self._engine.get_verdict(verdict_id)
        self._cache.ensure_loaded(feedback.host, now_us)
        persisted_incidents = self._load_persisted_incidents(feedback.host, feedback.start_us, feedback.end_us)
        with self._begin_feedback_change(feedback.host, persisted_incidents, now_us) as connection:
            self._engine.withdraw_verdict(verdict_id, persisted_incidents)
            verdicts.mark_withdrawn(connection, verdict_id, now_us)
        return feedback.to_verdict()

    def get_suggestions(self, count: int) -> list[Suggestion]:
        return self._engine.get_suggestions(count, self._load_incident_ranges)

    def _add_verdict(
        self,
        host: str,
        start_us: int,
        end_us: int,
        verdict: VerdictInput,
        note: str | None,
        incident: IncidentRecord | None = None,
    ) -> Verdict:
        if host not in self._runner.hosts:
            raise NotFoundError(f"no records of a host named {host!r} have been seen")
        now_us = self._clock()
        self._cache.ensure_loaded(host, now_us)
        persisted_incidents = self._load_persisted_incidents(host, start_us, end_us)
        has_sample = persisted_incidents or (incident and incident.exhaustion_us is not None)
        replay_records = None if has_sample else self._load_replay_records(host, start_us, end_us)
        with self._begin_feedback_change(host, persisted_incidents, now_us) as connection:
            feedback = self._engine.add_verdict(
                host,
                start_us,
                end_us,
                verdict,
                records=replay_records,
                persisted_incidents=persisted_incidents,
                incident_id=incident.id if incident else None,
            )
            verdicts.insert_verdict(connection, feedback, note, now_us)
        return feedback.to_verdict()

    def _load_persisted_incidents(self, host: str, start_us: int, end_us: int) -> list[IncidentRecord]:
        """Return the ended incidents in a range that the engine has released to the database."""
        retained_ids = {record.id for record in self._engine.get_incident_records(host) if record.ending is not None}
        with self._database.open_connection() as connection:
            stored_records = incidents.list_ended_records(connection, host, start_us, end_us)
        return [record for record in stored_records if record.id not in retained_ids]

    def _load_replay_records(self, host: str, start_us: int, end_us: int) -> RecordBatch | None:
        """Return the stored records of a range and of its lead-in, if it starts before the engine's history buffer.

        Within that buffer the engine needs no records, and gives the same result as in a scan.
        """
        history_start_us = self._engine.get_history_start_us(host)
        if start_us >= history_start_us:
            return None
        replay_start_us = to_us(get_replay_start(from_us(start_us)))
        with self._database.open_connection() as connection:
            frame = records.read_frame(connection, host, replay_start_us, min(end_us, start_us + _MAX_REPLAY_US))
        if len(frame):
            return RecordBatch.from_frame(frame, self._engine.settings.timezone)
        if end_us < history_start_us:
            raise OddhostError(f"no records of {host} are stored for that range")
        return None

    def _load_incident_ranges(self, host: str) -> list[tuple[int, int]]:
        with self._database.open_connection() as connection:
            return incidents.list_time_ranges(connection, host, self._engine.get_history_start_us(host))

    @contextmanager
    def _begin_feedback_change(
        self, host: str, persisted_incidents: list[IncidentRecord], now_us: int
    ) -> Iterator[Connection]:
        """Make the block's change of the verdicts take effect both in the engine and in the database, or in neither."""
        previous_feedback, previous_fault_names = self._engine.feedback, self._engine.get_fault_names()
        previous_open_ids = {record.id for record in self._engine.get_incident_records(host) if record.ending is None}
        try:
            with self._database.begin_transaction() as connection:
                yield connection
                update_fault_names(connection, previous_fault_names, self._engine)
                batch = WriteBatch()
                self._runner.stage_incident_records(host, persisted_incidents, batch)
                current_ids = self._runner.stage_incidents(host, batch)
                if now_us - self._engine.get_progress(host).last_us < MAX_LIVE_AGE_US:
                    batch.live.update(
                        key for key in current_ids - previous_open_ids if batch.incidents[key]["end_us"] is None
                    )
                if host in self._runner.hosts:
                    self._cache.stage_checkpoint(host, batch)
                batch.write(connection, now_us)
                incidents.delete_incidents(connection, previous_open_ids - current_ids)  # now part of a reopened one
        except Exception:
            self._engine.replace_feedback(previous_feedback)
            self._cache.remove_detector(host)
            raise
        self.commit_count += 1


def update_fault_names(connection: Connection, previous_fault_names: set[str], engine: Engine) -> None:
    """Update the fault names of the stored incidents after a change of the engine's verdicts.

    As in a Monitor, an incident has a learned fault name only while an active verdict uses that name.
    """
    fault_names = engine.get_fault_names()
    incidents.reset_fault_names(connection, previous_fault_names - fault_names)
    # Restoring a name reads every incident, so it is skipped for a name that the newest verdict is the first to use.
    if restored_names := verdicts.find_previously_used_faults(connection, fault_names - previous_fault_names):
        renamed_incidents = [
            incident
            for host, record in incidents.iter_records(connection)
            for incident in engine.to_incidents(host, [record])
            if incident.fault in restored_names
        ]
        for incident in renamed_incidents:
            incidents.set_fault_name(connection, incident.id, incident.fault)
