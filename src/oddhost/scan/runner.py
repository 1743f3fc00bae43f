"""Orchestration of a scan: check the outputs, lock the state, run the detector, write the report, save the state."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from datetime import UTC, datetime, tzinfo
from functools import partial
from operator import attrgetter
from pathlib import Path

from oddhost.core.errors import OddhostError
from oddhost.core.files import replace_atomically
from oddhost.core.incident import HostStatus, Incident
from oddhost.core.ray_cluster import connect_to_ray
from oddhost.core.text import format_count
from oddhost.core.time import get_timezone, to_us
from oddhost.engine.monitor import Monitor
from oddhost.evaluate.detector import ReportingDetector
from oddhost.knowledge import Knowledge
from oddhost.report import schemas
from oddhost.report.serialization import serialize_incident
from oddhost.report.timeline import ScoreSummary
from oddhost.report.wording import format_warming_hosts
from oddhost.scan.detector import (
    AnyMonitor,
    DetectorOptions,
    format_settings,
    format_unmatched_mutes,
    open_monitor,
)
from oddhost.scan.job import DetectionOutput, ProgressCallback, ScanJob
from oddhost.scan.outputs import check_output_paths, open_score_writer
from oddhost.scan.state import lock_state
from oddhost.sources.options import ReaderOptions
from oddhost.sources.prometheus.access import is_url
from oddhost.sources.prometheus.history import HistoryQuery
from oddhost.sources.reading import open_recording

StrPath = str | os.PathLike[str]


_SKIP_WARNINGS = (
    ("stale_records", "record", "skipped {} no later than the host's last in the state"),
    ("misdated_records", "record", "discarded {} dated far ahead of the host's other records"),
    ("bad_values", "out-of-range value", "treated {} as missing"),
    ("untracked_values", "value", "skipped {} of new metrics on a host that is at its limit of metrics"),
)


@dataclass(frozen=True)
class ScanResult:
    """What `scan_sources` returns. With a saved state, `incidents` and `hosts` include those of earlier scans.

    Attributes
    ----------
    incidents : list of Incident
        The incidents, sorted by start and host.
    hosts : list of HostStatus
        The status of each host, sorted by name.
    warnings : list of str
        Problems that did not stop the scan: unmatched mute patterns, skipped records, invalid values and hosts that
        are still warming up. Problems in reading the sources are issued as `InputWarning` instead.
    settings : list of str
        A line for each non-default setting, such as "Sensitivity: 5".
    timezone : datetime.tzinfo
        The effective time zone.
    knowledge : Knowledge
        The effective metric metadata.
    """

    incidents: list[Incident]
    hosts: list[HostStatus]
    warnings: list[str]
    settings: list[str]
    timezone: tzinfo
    knowledge: Knowledge

    def to_json(self) -> list[schemas.Incident]:
        """Return the incidents as the JSON values that `oddhost scan --json` prints."""
        return [serialize_incident(incident, self.knowledge) for incident in self.incidents]


def scan_sources(
    sources: StrPath | Iterable[StrPath],
    *,
    reader_options: ReaderOptions | None = None,
    detector_options: DetectorOptions | None = None,
    history: HistoryQuery | None = None,
    state: StrPath | None = None,
    scores: StrPath | None = None,
    report: StrPath | None = None,
    ray: str | None = None,
    workers: int | None = None,
    progress: ProgressCallback | None = None,
    on_lock_wait: Callable[[Path], None] | None = None,
) -> ScanResult:
    """Detect the incidents in recorded metrics, as `oddhost scan` does. The records need not fit in memory.

    Parameters
    ----------
    sources : str, path-like or iterable of them
        Files, directories, "-" for standard input, or Prometheus URLs.
    reader_options : ReaderOptions, optional
        Column names, default host, time zone and date order of the sources.
    detector_options : DetectorOptions, optional
        Sensitivity, mute patterns, metric metadata and choice of detector.
    history : HistoryQuery, optional
        Time range, queries and credentials for Prometheus sources.
    state : str or path-like, optional
        State file to resume from, if it exists, and to save afterwards. It is locked during the scan.
    scores : str or path-like, optional
        File to write each record's score to. The name must end in .csv or .parquet.
    report : str or path-like, optional
        File to write the HTML report to.
    ray : str, optional
        Ray cluster to distribute the hosts over: "local", "auto" or "HOST:PORT". By default the scan runs in this
        process. With a cluster, the process must not be connected to Ray already.
    workers : int, optional
        Maximum number of concurrent Ray tasks. The default is the number of CPUs in the cluster.
    progress : callable, optional
        Called as `progress(stage, done, total)`, where `total` is None if it is unknown.
    on_lock_wait : callable, optional
        Called with the path of `state` before waiting for another process to release it.

    Returns
    -------
    ScanResult
        The incidents, the status of each host, and warnings.

    Raises
    ------
    OddhostError
        If a source, an output path, the state or an option is invalid. The state file is then unchanged.
    """
    source_names = [os.fspath(source) for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    reader_options, options = reader_options or ReaderOptions(), detector_options or DetectorOptions()
    _check_ray_options(ray, workers, options)
    check_output_paths(
        {"--report": report, "--scores": scores, "--state": state}, [*source_names, options.metrics_file]
    )
    score_writer = open_score_writer(Path(scores)) if scores else nullcontext()
    with lock_state(Path(state), on_lock_wait) if state else nullcontext() as state_path:
        monitor = open_monitor(state_path, reader_options.timezone, options)
        previous_hosts, score_summary = monitor.hosts(), ScoreSummary()
        _discard_future_records(monitor, now := datetime.now(UTC))
        with score_writer as write_scores:
            job = ScanJob(
                source_names,
                replace(reader_options, timezone=monitor.timezone),
                replace(history or HistoryQuery(), last_seen={host.host: host.last for host in monitor.hosts()}),
                score_sinks=[sink for sink in (write_scores, score_summary.add if report else None) if sink],
                progress=progress or (lambda *_: None),
                needs_state=bool(state),
                needs_traces=bool(report),
            )
            if ray is not None and isinstance(monitor, Monitor):
                output = _detect_on_ray(job, monitor, ray, workers)
            else:
                metric_names = _detect_locally(job, monitor)
                _discard_future_records(monitor, now)
                output = DetectionOutput.from_detector(monitor, metric_names)
        result = ScanResult(
            output.incidents,
            output.hosts,
            warnings=_collect_warnings(job, options, previous_hosts, output),
            settings=format_settings(monitor),
            timezone=get_timezone(monitor.timezone),
            knowledge=monitor.knowledge,
        )
        if report:
            job.progress("Writing the report", 0, None)
            _write_report(Path(report), result, output, score_summary)
        # The state is saved last, so that the same scan can be repeated after any failure.
        if state_path:
            monitor.save(state_path)
    return result


def _check_ray_options(ray: str | None, workers: int | None, options: DetectorOptions) -> None:
    if workers is not None and ray is None:
        raise OddhostError(f"workers={workers} requires ray")
    if workers is not None and workers < 1:
        raise OddhostError(f"workers must be at least 1, got {workers}")
    if ray is not None and not options.uses_engine:
        raise OddhostError(f"detector={options.detector!r} cannot be used with ray")


def _discard_future_records(monitor: AnyMonitor, now: datetime) -> None:
    """Keep a record that is dated far after `now` from making the later records of its host stale."""
    if isinstance(monitor, Monitor):
        monitor.engine.discard_future_records(to_us(now))
    else:
        monitor.set_current_time(now)


def _detect_locally(job: ScanJob, detector: ReportingDetector) -> set[str]:
    """Pass the records to `detector`, and return the names of their metrics."""
    metric_names: set[str] = set()
    with open_recording(
        job.sources, job.reader_options, history=job.history, progress=partial(job.progress, "Reading")
    ) as recording:
        done, total = 0, recording.total
        for records in recording.group_by_group():
            job.progress("Scanning", done, total)
            job.emit_scores(detector.observe(records))
            done += len(records)
            metric_names.update(records.columns[2:])
    return metric_names


def _detect_on_ray(job: ScanJob, monitor: Monitor, address: str, workers: int | None) -> DetectionOutput:
    # Ray reports lost workers on standard output, which is reserved for results.
    with redirect_stdout(sys.stderr), connect_to_ray(address):
        from oddhost.scan.distributed import DistributedScan  # Imports Ray, which is only now known to be installed.

        return DistributedScan(job, monitor, workers).run()


def _write_report(path: Path, result: ScanResult, output: DetectionOutput, scores: ScoreSummary) -> None:
    from oddhost.report.html_report import render_report  # Jinja is not needed otherwise, nor by Ray's workers.

    chunks = render_report(
        result.incidents, result.hosts, output.get_traces, scores, result.knowledge, result.timezone, result.settings
    )
    with replace_atomically(path) as temp_path, temp_path.open("w", encoding="utf-8") as file:
        file.writelines(chunks)


def _collect_warnings(
    job: ScanJob, options: DetectorOptions, previous_hosts: Sequence[HostStatus], output: DetectionOutput
) -> list[str]:
    hosts, warnings = output.hosts, format_unmatched_mutes(options, output.metric_names)
    for counter, noun, message in _SKIP_WARNINGS:
        get_count = attrgetter(counter)  # a host's counters include earlier scans
        if (count := sum(map(get_count, hosts)) - sum(map(get_count, previous_hosts))) > 0:
            warnings.append(message.format(format_count(count, noun)))
    warnings += format_warming_hosts(hosts)
    if any(map(is_url, job.sources)) and all(host.records_needed for host in hosts):
        warnings.append("Prometheus returned too little history; set --step to its scrape interval to get more records")
    return warnings
