"""A scan on Ray. No host learns from another's records, so any worker can scan any partition of the hosts.

Workers read a directory of Parquet files themselves. Any other source is read by the driver, which sends its records
to the workers in chunks.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, pairwise
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import polars as pl

from oddhost.core.incident import HostStatus, Incident, Trace
from oddhost.engine.monitor import Monitor, MonitorSnapshot
from oddhost.scan.job import DetectionOutput, ScanJob
from oddhost.scan.parquet_dataset import ParquetReader, ReadDiagnostics, find_parquet_files
from oddhost.scan.partitioning import HostPartition, HostSize, IpcChunk, partition_hosts, spill_by_group
from oddhost.scan.ray_tasks import RayJob, count_cluster_cpus, run_jobs
from oddhost.sources.files import InputFile
from oddhost.sources.reading import has_prometheus_options, open_recording

_MEASURING_JOBS_PER_WORKER = 4


class _TaskOptions(NamedTuple):
    """What a task returns to the driver."""

    return_scores: bool
    return_snapshot: bool
    return_traces: bool


@dataclass
class _TaskResult:
    """The result of scanning one batch or chunk: a snapshot, or the far smaller incidents, hosts and traces."""

    scores: list[pl.DataFrame] = field(default_factory=list)
    metric_names: set[str] = field(default_factory=set)
    diagnostics: ReadDiagnostics = field(default_factory=ReadDiagnostics)
    snapshot: MonitorSnapshot | None = None
    incidents: list[Incident] = field(default_factory=list)
    hosts: list[HostStatus] = field(default_factory=list)
    traces_by_incident_id: dict[str, list[Trace]] = field(default_factory=dict)


def _scan_frames(snapshot: MonitorSnapshot, frames: Iterable[pl.DataFrame], options: _TaskOptions) -> _TaskResult:
    """Restore a monitor from `snapshot` and run it on `frames`. This and the next two functions run on a worker."""
    monitor, result = Monitor.from_snapshot(snapshot), _TaskResult()
    for records in frames:
        scores = monitor.observe(records)
        result.metric_names.update(records.columns[2:])
        if options.return_scores:
            result.scores.append(scores)
    if options.return_snapshot:
        result.snapshot = monitor.export_snapshot(host.host for host in monitor.hosts())
        return result
    result.incidents, result.hosts = monitor.incidents(), monitor.hosts()
    if options.return_traces:
        result.traces_by_incident_id = {incident.id: monitor.traces(incident) for incident in result.incidents}
    return result


def _scan_chunk(snapshot: MonitorSnapshot, chunk: IpcChunk, options: _TaskOptions) -> _TaskResult:
    return _scan_frames(snapshot, map(pl.read_ipc_stream, chunk), options)


def _scan_files(snapshots: list[MonitorSnapshot], reader: ParquetReader, options: _TaskOptions) -> list[_TaskResult]:
    batches = zip(snapshots, reader.read_batches(), strict=True)
    results = [_scan_frames(snapshot, frames, options) for snapshot, frames in batches]
    return [*results, _TaskResult(diagnostics=reader.diagnostics)]


def _create_measuring_job(reader: ParquetReader) -> RayJob[Any]:
    return (yield reader.measure_files)


class DistributedScan:
    """The driver of one scan on the connected Ray cluster.

    `monitor` supplies the settings, the verdicts and the hosts' initial state. It receives their final state only if
    `job.needs_state`. `worker_count` defaults to the number of CPUs in the cluster.
    """

    def __init__(self, job: ScanJob, monitor: Monitor, worker_count: int | None = None) -> None:
        self._job = job
        self._monitor = monitor
        self._worker_count = worker_count or count_cluster_cpus()
        self._task_options = _TaskOptions(bool(job.score_sinks), job.needs_state, job.needs_traces)
        self._merged = _TaskResult()

    def run(self) -> DetectionOutput:
        """Scan the job's sources, with the same result as in one process."""
        job, merged = self._job, self._merged
        files = {}
        if not has_prometheus_options(job.history):
            files = find_parquet_files(job.sources, job.reader_options, merged.diagnostics)
        if partitions := partition_hosts(self._measure_hosts(files), self._worker_count):
            self._run_partitions(partitions, (self._create_file_job(partition, files) for partition in partitions))
            merged.diagnostics.emit_warnings()
        else:
            self._scan_through_driver()
        if job.needs_state:
            return DetectionOutput.from_detector(self._monitor, merged.metric_names)
        return DetectionOutput(
            sorted(merged.incidents, key=lambda incident: (incident.start, incident.host)),
            sorted(merged.hosts, key=lambda host: host.host),
            merged.metric_names,
            lambda incident: merged.traces_by_incident_id[incident.id],
        )

    def _measure_hosts(self, files: dict[int, InputFile]) -> list[HostSize]:
        """Have the workers find the hosts in `files` and estimate the size of each."""
        items, hosts = list(files.items()), dict[str, HostSize]()
        files_per_job = max(1, len(items) // (_MEASURING_JOBS_PER_WORKER * self._worker_count))
        boundaries = [*range(0, len(items), files_per_job), len(items)]
        ray_jobs = (
            _create_measuring_job(ParquetReader(dict(items[start:end]), self._job.reader_options))
            for start, end in pairwise(boundaries)
        )
        for done, (sizes, diagnostics) in zip(boundaries[1:], run_jobs(ray_jobs, self._worker_count), strict=True):
            self._job.progress("Reading", done, len(items))
            self._merged.diagnostics.merge(diagnostics)
            for file_index, (row_counts, column_count) in sizes.items():
                for name, row_count in row_counts.items():
                    host = hosts.setdefault(name, HostSize(name))
                    host.value_count += row_count * column_count
                    host.series_count = max(host.series_count, column_count)
                    host.file_indices.add(file_index)
        return list(hosts.values())

    def _scan_through_driver(self) -> None:
        """Read the sources in this process, spill them by partition, and send them to the workers."""
        job = self._job
        with TemporaryFile() as spill_file:
            with open_recording(
                job.sources, job.reader_options, history=job.history, progress=partial(job.progress, "Reading")
            ) as recording:
                frames = recording.group_by_group()
                if (first_frame := next(frames, None)) is None:
                    return
                width = first_frame.width
                hosts = [HostSize(name, row_count * width, width) for name, row_count in recording.hosts.items()]
                partitions = partition_hosts(hosts, self._worker_count)
                host_groups = [partition.hosts for partition in partitions]
                chunks_by_partition = spill_by_group(chain([first_frame], frames), host_groups, spill_file)
            self._run_partitions(partitions, map(self._create_chunk_job, partitions, chunks_by_partition))

    def _run_partitions(self, partitions: list[HostPartition], ray_jobs: Iterable[RayJob[list[_TaskResult]]]) -> None:
        done, total = 0, sum(partition.value_count for partition in partitions)
        self._job.progress("Scanning", done, total)
        for partition, results in zip(partitions, run_jobs(ray_jobs, self._worker_count), strict=True):
            for result in results:
                self._merge_result(result)
            done += partition.value_count
            self._job.progress("Scanning", done, total)

    def _merge_result(self, result: _TaskResult) -> None:
        if result.scores:
            self._job.emit_scores(pl.concat(result.scores))
        if result.snapshot:
            self._monitor.import_snapshot(result.snapshot)
        merged = self._merged
        merged.metric_names |= result.metric_names
        merged.diagnostics.merge(result.diagnostics)
        merged.incidents += result.incidents
        merged.hosts += result.hosts
        merged.traces_by_incident_id |= result.traces_by_incident_id

    def _create_file_job(self, partition: HostPartition, files: dict[int, InputFile]) -> RayJob[list[_TaskResult]]:
        """Scan a partition in one task, which reads the partition's files."""
        partition_files = {index: files[index] for index in sorted(partition.file_indices)}
        reader = ParquetReader(partition_files, self._job.reader_options, partition.batches)
        snapshots = [self._monitor.export_snapshot(batch) for batch in partition.batches]
        results: list[_TaskResult] = yield partial(_scan_files, snapshots, reader, self._task_options)
        return results

    def _create_chunk_job(self, partition: HostPartition, chunks: Iterator[IpcChunk]) -> RayJob[list[_TaskResult]]:
        """Scan a partition in one task per chunk. The state passes through the driver, so a retry repeats one chunk."""
        snapshot, results = self._monitor.export_snapshot(partition.hosts), []
        intermediate_options = self._task_options._replace(return_snapshot=True)
        chunk = next(chunks)
        for next_chunk in chunks:
            result = yield partial(_scan_chunk, snapshot, chunk, intermediate_options)
            snapshot, result.snapshot = result.snapshot, None
            results.append(result)
            chunk = next_chunk
        return [*results, (yield partial(_scan_chunk, snapshot, chunk, self._task_options))]
