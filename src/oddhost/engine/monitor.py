"""`oddhost.Monitor`: the engine's interface in frames and datetimes."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from oddhost.core.errors import OddhostError
from oddhost.core.incident import HostStatus, Incident, Suggestion, Trace, Verdict, VerdictInput
from oddhost.core.records import normalize_records
from oddhost.core.time import to_us
from oddhost.engine.batch import RecordBatch
from oddhost.engine.incidents.record import IncidentRecord
from oddhost.engine.interface import Engine
from oddhost.engine.serialization import dump_feedback_log, load_feedback_log
from oddhost.engine.serialization.archive import load_archive, save_archive
from oddhost.engine.settings import DEFAULT_SENSITIVITY, MAX_METRICS, EngineSettings, to_patterns
from oddhost.knowledge import Knowledge

_MIN_VALUES_PER_THREAD = 20_000


@dataclass(frozen=True)
class MonitorSnapshot:
    """Some of a monitor's hosts, with its settings and verdicts, in a form that can go to another process."""

    timezone: str | None
    overrides: Any
    sensitivity: float
    mute: tuple[str, ...]
    feedback: bytes
    hosts: list[bytes]


class Monitor:
    """Score hosts' records, raise incidents, and learn from verdicts.

    A monitor must not be called from two threads at once.

    Parameters
    ----------
    timezone : str, optional
        The IANA time zone of the hosts' daily and weekly seasonality. UTC if omitted.
    sensitivity : float, default=3.0
        About how many false incidents a busy host may raise in a week, from 0.1 to 20.
    mute : str or iterable of str, default=()
        Names of metrics that are tracked but never evaluated. `*` and `?` match as in a shell.
    knowledge : Knowledge, optional
        Metric metadata. The built-in table if omitted.
    threads : int, default=1
        How many hosts of one large batch are evaluated in parallel.

    Attributes
    ----------
    engine : Engine
        The engine that holds all state.

    Examples
    --------
    >>> import oddhost
    >>> from oddhost.demo import RECORDING
    >>> monitor = oddhost.Monitor()
    >>> scores = monitor.observe(oddhost.read(RECORDING))
    >>> [incident.fault for incident in monitor.incidents()]
    ['cpu', 'memory', 'disk', 'network']
    """

    def __init__(
        self,
        *,
        timezone: str | None = None,
        sensitivity: float = DEFAULT_SENSITIVITY,
        mute: str | Iterable[str] = (),
        knowledge: Knowledge | None = None,
        threads: int = 1,
    ) -> None:
        self.engine = Engine(EngineSettings(timezone, knowledge or Knowledge(), sensitivity, to_patterns(mute)))
        self.threads = threads

    @property
    def timezone(self) -> str | None:
        """The time zone of the hosts' seasonality, or None for UTC."""
        return self.engine.settings.timezone

    @property
    def knowledge(self) -> Knowledge:
        """The metric metadata."""
        return self.engine.settings.knowledge

    @property
    def sensitivity(self) -> float:
        """False incidents per host-week. Can be assigned at any time."""
        return self.engine.settings.sensitivity

    @sensitivity.setter
    def sensitivity(self, sensitivity: float) -> None:
        self.engine.configure(replace(self.engine.settings, sensitivity=sensitivity))

    @property
    def mute(self) -> tuple[str, ...]:
        """The patterns of muted metrics. Can be assigned at any time."""
        return self.engine.settings.mute

    @mute.setter
    def mute(self, mute: str | Iterable[str]) -> None:
        self.engine.configure(replace(self.engine.settings, mute=to_patterns(mute)))

    def observe(self, records: Any) -> pl.DataFrame:
        """Evaluate records, and learn from them.

        Parameters
        ----------
        records : polars.DataFrame or pandas.DataFrame
            A `time` column, an optional `host` column, and a numeric column for each metric. Rows may be in any order.

        Returns
        -------
        polars.DataFrame
            `time`, `host`, `score` and `alarm` for each row, in the order given. The score is null during a host's
            warm-up, and for a record that is no later than one that the host has already seen.
        """
        frame, engine = normalize_records(records), self.engine
        batch = RecordBatch.from_frame(frame, self.timezone)
        rows_by_host = batch.group_rows_by_host(frame.to_series(1).to_list())
        if (
            len(batch.names) > MAX_METRICS
            and (value_counts := np.isfinite(batch.values).sum(axis=1)).max(initial=0) > MAX_METRICS
        ):
            raise OddhostError(
                f"host {frame['host'][int(value_counts.argmax())]!r} has more than {MAX_METRICS:,} metrics"
            )
        for name in rows_by_host:
            if name not in engine:
                engine.add_host(name)
        host_count = len(rows_by_host)
        if self.threads > 1 and host_count > 1 and batch.values.size > _MIN_VALUES_PER_THREAD * host_count:
            with ThreadPoolExecutor(self.threads) as pool:
                list(pool.map(lambda name: engine.process(name, batch, rows_by_host[name]), rows_by_host))
        else:
            for name, rows in rows_by_host.items():
                engine.process(name, batch, rows)
        return batch.to_result_frame(frame)

    def incidents(self) -> list[Incident]:
        """Return every incident so far, ordered by start."""
        engine = self.engine
        incidents = (
            incident
            for name in engine.host_names
            for incident in engine.to_incidents(name, engine.get_incident_records(name))
        )
        return sorted(incidents, key=lambda incident: (incident.start, incident.host))

    def traces(self, incident: Incident | str) -> list[Trace]:
        """Return the chart data of an incident.

        Parameters
        ----------
        incident : Incident or str
            The incident, or its id.

        Returns
        -------
        list of Trace
            The actual and expected values of up to four metrics, the largest contribution first.
        """
        return self._find_incident(incident)[1].get_traces()

    def _find_incident(self, incident: Incident | str) -> tuple[str, IncidentRecord]:
        incident_id = incident if isinstance(incident, str) else incident.id
        for name in self.engine.host_names if isinstance(incident, str) else [incident.host]:
            for record in self.engine.get_incident_records(name):
                if record.id == incident_id:
                    return name, record
        raise OddhostError(f"there is no incident {incident_id!r}")

    def hosts(self) -> list[HostStatus]:
        """Return each host's warm-up, interval and counts of skipped data, ordered by name."""
        return [self.engine.get_status(name) for name in sorted(self.engine.host_names)]

    def verdict(
        self,
        host: str,
        start: datetime,
        end: datetime,
        anomalous: bool = True,
        fault: str | None = None,
        *,
        author: str | None = None,
        records: Any = None,
    ) -> str:
        """Label a time range of a host as faulty or normal.

        Parameters
        ----------
        host : str
            The host's name.
        start, end : datetime
            The range, both ends included. Times without a zone are UTC.
        anomalous : bool, default=True
            True for a fault, False for normal behaviour.
        fault : str, optional
            The fault's name, which similar incidents on any host will get.
        author : str, optional
            Who gives the verdict.
        records : polars.DataFrame or pandas.DataFrame, optional
            The range's records, best with an hour or more before it. Needed if the host no longer buffers the range.

        Returns
        -------
        str
            The verdict's id.
        """
        batch = None
        if records is not None:
            batch = RecordBatch.from_frame(normalize_records(records).filter(host=host), self.timezone)
        verdict = VerdictInput(anomalous, fault, author)
        return self.engine.add_verdict(host, to_us(start), to_us(end), verdict, records=batch).id

    def verdict_on(
        self, incident: Incident | str, anomalous: bool = True, fault: str | None = None, *, author: str | None = None
    ) -> str:
        """Label an incident. Labelling an open incident normal ends it, and makes the current levels the baseline.

        Parameters
        ----------
        incident : Incident or str
            The incident, or its id.
        anomalous : bool, default=True
            True for a fault, False for a false positive.
        fault : str, optional
            The fault's name, which similar incidents on any host will get.
        author : str, optional
            Who gives the verdict.

        Returns
        -------
        str
            The verdict's id.
        """
        host, record = self._find_incident(incident)
        verdict = VerdictInput(anomalous, fault, author)
        return self.engine.add_verdict(host, record.start_us, record.end_us, verdict, incident_id=record.id).id

    def withdraw(self, verdict_id: str) -> None:
        """Withdraw a verdict, and undo what was learned from it. An incident that it ended reopens if its fault lasts.

        Parameters
        ----------
        verdict_id : str
            The id that `verdict` or `verdict_on` returned.
        """
        self.engine.withdraw_verdict(verdict_id)

    def worth_a_look(self, count: int = 5) -> list[Suggestion]:
        """Suggest recent ranges without an incident whose verdict would be most informative.

        Parameters
        ----------
        count : int, default=5
            The most suggestions to return.

        Returns
        -------
        list of Suggestion
            The best first.
        """
        return self.engine.get_suggestions(count)

    def verdicts(self) -> list[Verdict]:
        """Return the verdicts that have not been withdrawn, in the order given."""
        return [record.to_verdict() for record in self.engine.feedback]

    def export_snapshot(self, hosts: Iterable[str]) -> MonitorSnapshot:
        """Serialize the settings, the verdicts, and those of `hosts` that have been seen."""
        detectors = [self.engine.export_host(name) for name in hosts if name in self.engine]
        feedback = dump_feedback_log(self.engine.feedback)
        return MonitorSnapshot(
            self.timezone, self.knowledge.overrides, self.sensitivity, self.mute, feedback, detectors
        )

    @classmethod
    def from_snapshot(cls, snapshot: MonitorSnapshot) -> Self:
        """Build a monitor from a snapshot."""
        knowledge = Knowledge(snapshot.overrides)
        monitor = cls(
            timezone=snapshot.timezone, sensitivity=snapshot.sensitivity, mute=snapshot.mute, knowledge=knowledge
        )
        monitor.engine.replace_feedback(load_feedback_log(snapshot.feedback, "the snapshot"))
        monitor.import_snapshot(snapshot)
        return monitor

    def import_snapshot(self, snapshot: MonitorSnapshot) -> None:
        """Add or replace the hosts of a snapshot."""
        for data in snapshot.hosts:
            self.engine.import_host(data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole state to one file, atomically.

        Parameters
        ----------
        path : str or path-like
            The file to create or replace.
        """
        save_archive(Path(path), self.engine)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, threads: int = 1) -> Self:
        """Read a state that this or an earlier release saved.

        Parameters
        ----------
        path : str or path-like
            The file that `save` wrote.
        threads : int, default=1
            As in `Monitor`.

        Returns
        -------
        Monitor
            A monitor that continues where the saved one stopped.

        Raises
        ------
        InputError
            If the file is damaged, or in a later format.
        """
        monitor = cls(threads=threads)
        monitor.engine = load_archive(Path(path))
        return monitor
