"""A saved state between scans: its lock, and the verdicts in it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path

import polars as pl
from filelock import FileLock, Timeout

from oddhost.core.errors import OddhostError
from oddhost.core.files import resolve_symlinks
from oddhost.core.incident import Suggestion, Verdict, VerdictInput
from oddhost.engine.interface import get_replay_start
from oddhost.engine.monitor import Monitor
from oddhost.scan.detector import AnyMonitor, load_monitor
from oddhost.scan.job import ProgressCallback
from oddhost.scan.outputs import check_output_paths
from oddhost.sources.options import ReaderOptions
from oddhost.sources.reading import open_recording


@contextmanager
def lock_state(state_path: Path, on_lock_wait: Callable[[Path], None] | None = None) -> Iterator[Path]:
    """Hold the exclusive lock of a state file, and yield its path with symbolic links resolved.

    If another process holds the lock, call `on_lock_wait(state_path)` and wait without a timeout.
    """
    resolved_path = resolve_symlinks(state_path)
    lock = FileLock(resolved_path.with_name(f".{resolved_path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if on_lock_wait:
            on_lock_wait(state_path)
        lock.acquire()
    try:
        yield resolved_path
    finally:
        lock.release()


@contextmanager
def open_state(
    state_path: Path, timezone: str | None, *, writable: bool, on_lock_wait: Callable[[Path], None] | None = None
) -> Iterator[AnyMonitor]:
    """Yield the monitor of an existing state. If `writable`, lock the file, and save it when the block succeeds."""
    if not state_path.is_file():
        raise OddhostError(f"{state_path}: no saved state; create one with `oddhost scan --state {state_path}`")
    if not writable:
        yield load_monitor(state_path, timezone)
        return
    check_output_paths({"--state": state_path})
    with lock_state(state_path, on_lock_wait) as resolved_path:
        monitor = load_monitor(resolved_path, timezone)
        yield monitor
        monitor.save(resolved_path)


@dataclass(frozen=True)
class LocalVerdictStore:
    """The verdicts of a monitor, behind the same methods as `oddhost.server.client.ApiClient`.

    `sources` are read with `reader_options` to label a range that is no longer in the host's history buffer.
    """

    monitor: AnyMonitor
    sources: Sequence[str]
    reader_options: ReaderOptions
    progress: ProgressCallback

    def list_verdicts(self) -> list[Verdict]:
        """Return the active verdicts, oldest first."""
        return self.monitor.verdicts()

    def list_suggestions(self) -> list[Suggestion]:
        """Return the ranges that are suggested for labelling, most informative first."""
        if not isinstance(self.monitor, Monitor):
            raise OddhostError(f"--suggest needs a state of the default detector, not of {self.monitor.method}")
        return self.monitor.worth_a_look()

    def label_incident(self, incident_id: str, label: VerdictInput) -> Verdict:
        """Add a verdict on an incident."""
        verdict_id = self.monitor.verdict_on(incident_id, label.anomalous, label.fault, author=label.author)
        return self._get_verdict(verdict_id)

    def label_range(self, host: str, start: datetime, end: datetime, label: VerdictInput) -> Verdict:
        """Add a verdict on an inclusive time range."""
        records = self._read_records(host, start, end) if self.sources else None
        verdict_id = self.monitor.verdict(
            host, start, end, label.anomalous, label.fault, author=label.author, records=records
        )
        return self._get_verdict(verdict_id)

    def withdraw_verdict(self, verdict_id: str) -> Verdict:
        """Withdraw a verdict and return it."""
        verdict = self._get_verdict(verdict_id)
        self.monitor.withdraw(verdict_id)
        return verdict

    def _get_verdict(self, verdict_id: str) -> Verdict:
        for verdict in self.monitor.verdicts():
            if verdict.id == verdict_id:
                return verdict
        raise OddhostError(f"there is no verdict {verdict_id!r}; --list shows the active verdicts")

    def _read_records(self, host: str, start: datetime, end: datetime) -> pl.DataFrame:
        """Read the records of a range, with the lead-in from which the engine computes its first rates and trends."""
        is_selected = (pl.col("host") == host) & pl.col("time").is_between(get_replay_start(start), end)
        options = replace(self.reader_options, timezone=self.monitor.timezone)
        with open_recording(self.sources, options, progress=partial(self.progress, "Reading")) as recording:
            return pl.concat([records.filter(is_selected) for records in recording], how="diagonal")
