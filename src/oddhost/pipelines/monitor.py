"""A paper's pipeline behind the methods of `oddhost.Monitor` that scans, backtests and verdicts call."""

import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import polars as pl

from oddhost.core.errors import NotFoundError, OddhostError
from oddhost.core.incident import HostStatus, Incident, Trace, Verdict, compute_stable_id
from oddhost.core.records import normalize_records
from oddhost.core.time import from_us, to_us
from oddhost.engine.batch import RecordBatch
from oddhost.engine.settings import EngineSettings, to_patterns
from oddhost.knowledge import Knowledge
from oddhost.pipelines.host import PipelineHostDetector, PipelineSettings
from oddhost.pipelines.methods import get_method
from oddhost.pipelines.serialization import load_state, save_state


class PaperMonitor:
    """A detector that runs one of the papers' pipelines. It implements `oddhost.evaluate.Detector`.

    Parameters
    ----------
    method : {"aad", "had", "bayesian", "subspace", "ufklda"}
        The pipeline.
    published : bool, default=False
        Whether to run it as its paper does: on raw values, and trained once. By default it runs on each metric's
        deviation from its moving median, and is trained again every day.
    timezone : str, default=None
        An IANA time zone name, as for `Monitor`. The pipelines have no seasonality, so it does not affect scores.
    mute : str or iterable of str, default=()
        Patterns of the names of metrics to ignore.
    knowledge : Knowledge, default=None
        The metric metadata. None uses the built-in metadata. The published reading uses only its subsystems.

    Attributes
    ----------
    method : str
    published : bool
    timezone : str or None
    mute : tuple of str
    knowledge : Knowledge
    """

    def __init__(
        self,
        method: str,
        *,
        published: bool = False,
        timezone: str | None = None,
        mute: str | Iterable[str] = (),
        knowledge: Knowledge | None = None,
    ) -> None:
        get_method(method, published=published)
        self.method = method
        self.published = bool(published)
        self.timezone = timezone
        self.mute = to_patterns(mute)
        self.knowledge = knowledge or Knowledge()
        shared_settings = EngineSettings(timezone, self.knowledge, mute=self.mute)
        self._settings = PipelineSettings(method, self.published, shared_settings)
        self._detectors: dict[str, PipelineHostDetector] = {}
        self._now_us: int | None = None

    def observe(self, records: Any) -> pl.DataFrame:
        """Score records, and update the incidents.

        Parameters
        ----------
        records : DataFrame
            Records in any form that `Monitor.observe` accepts.

        Returns
        -------
        polars.DataFrame
            The columns `time`, `host`, `score` and `alarm`, in the order of `records`. The score is null during a
            host's warm-up, and for a record that is no later than an earlier one of its host.
        """
        frame = normalize_records(records)
        batch = RecordBatch.from_frame(frame.select("time", "host"), None)
        for host, rows in batch.group_rows_by_host(frame["host"].to_list()).items():
            detector = self._detectors.get(host) or PipelineHostDetector(host, self._settings)
            batch.scores[rows], batch.alarms[rows] = detector.process_records(frame[rows], self._now_us)
            self._detectors[host] = detector
        return batch.to_result_frame(frame)

    def set_current_time(self, now: datetime) -> None:
        """Skip future records from now on, since one in a saved state would make all of its host's later ones stale.

        Parameters
        ----------
        now : datetime
            A record that is over a day later is skipped, unless its host's first record is also after `now`.
        """
        self._now_us = to_us(now)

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
        """Label a time range of one host. The host's pipeline learns from it before it scores another record.

        Parameters
        ----------
        host : str
            The name of a host that has finished its warm-up.
        start, end : datetime
            The inclusive range.
        anomalous : bool, default=True
            Whether the range is a real fault.
        fault : str, default=None
            The name for the incidents in the range. The pipelines do not give it to later ones.
        author : str, default=None
            Who gives the verdict.
        records : DataFrame, default=None
            The range's records, best with some hours before it. Needed if it is before the host's last 4,000 records.

        Returns
        -------
        str
            The verdict's id.
        """
        if host not in self._detectors:
            raise NotFoundError(f"no records of a host named {host!r} have been seen")
        start_us, end_us, anomalous, fault = to_us(start), to_us(end), bool(anomalous), (fault or "").strip() or None
        if start_us > end_us:
            raise OddhostError(f"the range ends ({from_us(end_us)}) before it starts ({from_us(start_us)})")
        if fault and not anomalous:
            raise OddhostError(f"a range that was normal cannot have the fault {fault!r}")
        verdict_id = compute_stable_id(host, (start_us, end_us), anomalous, fault, author)
        verdict = Verdict(verdict_id, host, from_us(start_us), from_us(end_us), anomalous, fault, author)
        host_records = None if records is None else normalize_records(records).filter(host=host)
        self._detectors[host].add_verdict(verdict, host_records)
        return verdict_id

    def verdict_on(
        self, incident: Incident | str, anomalous: bool = True, fault: str | None = None, *, author: str | None = None
    ) -> str:
        """Label the range of an incident.

        Parameters
        ----------
        incident : Incident or str
            The incident, or its id. It must contain one of its host's last 4,000 records.
        anomalous : bool, default=True
            True for a fault, False for a false positive.
        fault : str, default=None
            The name for the incident.
        author : str, default=None
            Who gives the verdict.

        Returns
        -------
        str
            The verdict's id.
        """
        incident_id = incident if isinstance(incident, str) else incident.id
        for tracker in (detector.tracker for detector in self._detectors.values()):
            for found in (item for item in tracker.incidents if item.id == incident_id):
                end = from_us(tracker.get_end_us(found))
                return self.verdict(found.host, found.start, end, anomalous, fault, author=author)
        raise NotFoundError(f"there is no incident {incident_id!r}")

    def withdraw(self, verdict_id: str) -> None:
        """Withdraw a verdict, and undo what was learned from it.

        Parameters
        ----------
        verdict_id : str
            The id that `verdict` or `verdict_on` returned.
        """
        for verdict in self.verdicts():
            if verdict.id == verdict_id:
                return self._detectors[verdict.host].remove_verdict(verdict_id)
        raise NotFoundError(f"there is no verdict {verdict_id!r}")

    def verdicts(self) -> list[Verdict]:
        """Return the verdicts that have not been withdrawn, ordered by host and then as they were given."""
        return [sample.verdict for host in sorted(self._detectors) for sample in self._detectors[host].samples]

    def incidents(self) -> list[Incident]:
        """Return the incidents of all hosts, ordered by start and then by host."""
        incidents = (
            incident
            for detector in self._detectors.values()
            for incident in detector.tracker.label_incidents(sample.verdict for sample in detector.samples)
        )
        return sorted(incidents, key=lambda incident: (incident.start, incident.host))

    def traces(self, incident: Incident) -> list[Trace]:
        """Return an empty list, because the pipelines keep no chart data."""
        return []

    def hosts(self) -> list[HostStatus]:
        """Return the status of each host, ordered by name."""
        return [self._detectors[host].get_status() for host in sorted(self._detectors)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole state to one file, atomically.

        Parameters
        ----------
        path : str or path-like
            The file to create or replace.
        """
        save_state(Path(path), self._settings, self._detectors.values())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a state that `save` wrote.

        Parameters
        ----------
        path : str or path-like
            The file.

        Returns
        -------
        PaperMonitor
            A monitor with the saved pipeline and settings, which continues where the saved one stopped.

        Raises
        ------
        InputError
            If the file is damaged, in a later format, or not the state of a pipeline.
        """
        settings, detectors = load_state(Path(path))
        shared = settings.shared
        monitor = cls(
            settings.method,
            published=settings.published,
            timezone=shared.timezone,
            mute=shared.mute,
            knowledge=shared.knowledge,
        )
        monitor._detectors = {detector.host: detector for detector in detectors}
        return monitor
