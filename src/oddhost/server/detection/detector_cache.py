"""Decide which hosts' detectors the engine holds in memory.

Any other detector is rebuilt on demand from its last checkpoint and the records stored since.
"""

import logging
import socket
import zlib
from collections import OrderedDict
from dataclasses import dataclass

from oddhost.core.errors import OddhostError
from oddhost.core.memory import get_total_memory
from oddhost.core.time import MICROSECONDS_PER_SECOND, NEVER_US
from oddhost.engine.batch import RecordBatch
from oddhost.engine.interface import Engine
from oddhost.server.detection.write_batch import WriteBatch
from oddhost.server.store import checkpoints, records, shards
from oddhost.server.store.checkpoints import Checkpoint
from oddhost.server.store.database import Connection, Database

MACHINE_NAME = socket.gethostname()
_CHECKPOINT_INTERVAL_RECORDS = 400
"""Approximately the largest number of records that a restart replays for one host."""
_IDLE_TIMEOUT_US = 1_800 * MICROSECONDS_PER_SECOND
_DEFAULT_MEMORY_FRACTION = 0.5
_EVICTION_TARGET_FRACTION = 0.95
"""The remainder is headroom for hosts that are loaded briefly. Without it, each would need its own transaction."""

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _CacheEntry:
    checkpoint_record_count: int
    last_used_us: int
    size_bytes: int = 0


class DetectorCache:
    """Loads detectors into the engine, checkpoints them, and evicts them to bound their memory.

    Parameters
    ----------
    database : Database
        Holds the checkpoints and the records.
    engine : Engine
        Only this cache may add hosts to it and remove them.
    max_bytes : int
        The memory limit for all detectors. The attribute of this name may be changed at any time.
    """

    def __init__(self, database: Database, engine: Engine, max_bytes: int) -> None:
        self._database = database
        self._engine = engine
        self.max_bytes = max_bytes
        self._entries: OrderedDict[str, _CacheEntry] = OrderedDict()  # least recently used first
        self._size_bytes = 0

    def __contains__(self, host: str) -> bool:
        return host in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def is_over_limit(self) -> bool:
        return self._size_bytes > self.max_bytes

    def ensure_loaded(self, host: str, now_us: int, *, is_new: bool = False) -> None:
        """Make sure that the engine has the host's detector. With `is_new`, nothing stored is loaded into it."""
        if host not in self._entries:
            if is_new:
                self._engine.add_host(host)
            self._entries[host] = _CacheEntry(0 if is_new else self._load_detector(host), now_us)
            self._update_size(host)
        self._entries.move_to_end(host)
        self._entries[host].last_used_us = now_us

    def stage_checkpoint(self, host: str, batch: WriteBatch) -> None:
        """Add the current state of a loaded detector to `batch`."""
        progress = self._engine.get_progress(host)
        batch.checkpoints[host] = Checkpoint(host, progress.last_us, zlib.compress(self._engine.export_host(host), 1))
        self._entries[host].checkpoint_record_count = progress.record_count

    def track_update(self, host: str, batch: WriteBatch) -> None:
        """Account for a detector that has processed records: update its size, and stage a checkpoint if one is due."""
        self._update_size(host)
        # The offset staggers the checkpoints of hosts that started together.
        offset = zlib.crc32(host.encode()) % _CHECKPOINT_INTERVAL_RECORDS
        current_period = (self._engine.get_progress(host).record_count + offset) // _CHECKPOINT_INTERVAL_RECORDS
        if current_period > (self._entries[host].checkpoint_record_count + offset) // _CHECKPOINT_INTERVAL_RECORDS:
            self.stage_checkpoint(host, batch)

    def evict_detectors(self, now_us: int) -> None:
        """Remove the idle detectors, and more if over the limit. All staged rows must have been written."""
        while self._entries:
            host, entry = next(iter(self._entries.items()))
            if now_us - entry.last_used_us < _IDLE_TIMEOUT_US:
                break
            self.remove_detector(host)
        if self.is_over_limit:
            # Hosts report in rotation, so LRU would evict exactly the detector that is needed next.
            hosts_by_next_use = sorted(self._entries, key=self._predict_next_use_us)
            while self._size_bytes > _EVICTION_TARGET_FRACTION * self.max_bytes:
                self.remove_detector(hosts_by_next_use.pop())

    def remove_detector(self, host: str) -> None:
        """Discard a detector, if it is loaded. Its next use rebuilds it from the database."""
        self._engine.remove_host(host)
        if entry := self._entries.pop(host, None):
            self._size_bytes -= entry.size_bytes

    def _predict_next_use_us(self, host: str) -> float:
        return self._entries[host].last_used_us + self._engine.get_progress(host).interval * MICROSECONDS_PER_SECOND

    def _update_size(self, host: str) -> None:
        entry, size_bytes = self._entries[host], self._engine.estimate_memory(host)
        self._size_bytes += size_bytes - entry.size_bytes
        entry.size_bytes = size_bytes

    def _load_detector(self, host: str) -> int:
        """Rebuild a detector in the engine, and return the number of records that its checkpoint covers."""
        try:
            with self._database.open_connection() as connection:
                through_us = self._restore_checkpoint(connection, host)
                blocks = list(records.read_blocks(connection, host, through_us + 1, -NEVER_US, evaluated_only=True))
            checkpoint_record_count = self._engine.get_progress(host).record_count
            timezone = self._engine.settings.timezone
            for block in blocks:
                self._engine.process(host, RecordBatch.from_arrays(block.names, block.times_us, block.values, timezone))
        except Exception:
            self._engine.remove_host(host)
            raise
        self._engine.release_incidents(host)  # they were stored when these records were first evaluated
        return checkpoint_record_count

    def _restore_checkpoint(self, connection: Connection, host: str) -> int:
        """Add the host to the engine, from its checkpoint if that is valid. Return the time of its last record."""
        if checkpoint := checkpoints.get_checkpoint(connection, host):
            try:
                self._engine.import_host(zlib.decompress(checkpoint.state))
            except (OddhostError, zlib.error) as error:
                logger.error("The checkpoint of %r is damaged (%s); relearning from its stored records", host, error)
            else:
                return checkpoint.through_us
        self._engine.add_host(host)
        return NEVER_US


def compute_cache_limit(connection: Connection, configured_bytes: int | None) -> int:
    """Return `configured_bytes`, or by default this worker's equal part of half of the machine's memory."""
    if configured_bytes is not None:
        return configured_bytes
    # A shard that has not yet reported its machine may be on this one.
    worker_count = sum(shard.status.machine_name in (None, MACHINE_NAME) for shard in shards.list_shards(connection))
    return int(_DEFAULT_MEMORY_FRACTION * get_total_memory() / max(worker_count, 1))
