"""Division of the hosts of a distributed scan into partitions, and of their records into chunks on disk."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO

import polars as pl

_PARTITIONS_PER_WORKER = 16
_MIN_VALUES_PER_PARTITION = 2_000_000  # Fewer do not repay the overhead of a task.
_MAX_SERIES_PER_BATCH = 25_000  # About 300 MB of detector state.
_CHUNK_BYTES = 32 << 20

IpcChunk = list[bytes]
"""Consecutive frames of records, each as an Arrow IPC stream."""


@dataclass
class HostSize:
    """The estimated size of a host's input, and the files that contain it."""

    name: str
    value_count: int = 0
    series_count: int = 0
    file_indices: set[int] = field(default_factory=set)


@dataclass
class HostPartition:
    """The hosts of one Ray job. They are divided into batches, and a worker holds one batch in memory at a time."""

    batches: list[list[str]] = field(default_factory=lambda: [[]])
    value_count: int = 0
    file_indices: set[int] = field(default_factory=set)
    _last_batch_series_count: int = 0

    @property
    def hosts(self) -> list[str]:
        return [name for batch in self.batches for name in batch]

    def add_host(self, host: HostSize) -> None:
        if not self._fits_last_batch(host):
            self.batches.append([])
            self._last_batch_series_count = 0
        self.batches[-1].append(host.name)
        self._last_batch_series_count += host.series_count
        self.value_count += host.value_count
        self.file_indices |= host.file_indices

    def accepts_host(self, host: HostSize, target_value_count: float, max_value_count: float) -> bool:
        """Return whether `host` should join this partition. The larger limit applies if they share a file."""
        if self.file_indices.isdisjoint(host.file_indices):
            return self.value_count < target_value_count and self._fits_last_batch(host)
        return self.value_count < max_value_count

    def _fits_last_batch(self, host: HostSize) -> bool:
        series_count = self._last_batch_series_count
        return not series_count or series_count + host.series_count <= _MAX_SERIES_PER_BATCH


def partition_hosts(hosts: list[HostSize], worker_count: int) -> list[HostPartition]:
    """Group hosts that are adjacent in file order into partitions.

    Small partitions balance the load, but a file is read once by each partition that needs it. Hosts that share files
    therefore form one partition for each worker, however many they are.
    """
    max_value_count = sum(host.value_count for host in hosts) / worker_count
    target_value_count = min(max_value_count, max(max_value_count / _PARTITIONS_PER_WORKER, _MIN_VALUES_PER_PARTITION))
    partitions: list[HostPartition] = []
    for host in sorted(hosts, key=lambda host: (min(host.file_indices, default=0), host.name)):
        if not (partitions and partitions[-1].accepts_host(host, target_value_count, max_value_count)):
            partitions.append(HostPartition())
        partitions[-1].add_host(host)
    return partitions


def spill_by_group(
    frames: Iterable[pl.DataFrame], host_groups: list[list[str]], spill_file: IO[bytes]
) -> list[Iterator[IpcChunk]]:
    """Write `frames` to `spill_file`, and return for each group an iterator that reads its chunks in time order."""
    group_index_by_host = {host: index for index, hosts in enumerate(host_groups) for host in hosts}
    extents_by_group: list[list[tuple[int, int]]] = [[] for _ in host_groups]
    for records in frames:
        group_indices = records["host"].replace_strict(group_index_by_host)
        for index in group_indices.unique():
            payload = records.filter(group_indices == index).write_ipc_stream(None).getvalue()
            extents_by_group[index].append((spill_file.tell(), spill_file.write(payload)))
    return [_read_chunks(spill_file, extents) for extents in extents_by_group]


def _read_chunks(spill_file: IO[bytes], extents: list[tuple[int, int]]) -> Iterator[IpcChunk]:
    chunk: IpcChunk = []
    for offset, length in extents:
        if sum(map(len, chunk)) >= _CHUNK_BYTES:
            yield chunk
            chunk = []
        spill_file.seek(offset)
        chunk.append(spill_file.read(length))
    yield chunk
