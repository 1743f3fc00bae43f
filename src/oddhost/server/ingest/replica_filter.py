"""Keep one record per scrape interval of a host that several Prometheus replicas send.

A record is passed on unless another replica's record within one interval was. So the replica that delivers first stays
in use, another takes over with its first scrape that is not covered, and no record waits.
"""

from dataclasses import dataclass, field

from oddhost.server.ingest.adapters import HostRecord
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.scrape_buffer import SERIES_STALENESS_US
from oddhost.sources.prometheus.sender_labels import LabelPairs

COVERED_INTERVALS = 0.9  # less than 1, because timestamps jitter
_MAX_CONTIGUOUS_INTERVALS = 1.5
_MAX_RANGES = 32


@dataclass(slots=True)
class _Replica:
    target: tuple[str | None, ...]
    """The labels `job` and `instance`, which the replicas of one target share."""
    last_us: int
    gaps_us: tuple[int, int] = (SERIES_STALENESS_US, SERIES_STALENESS_US)
    """The last two gaps between its records. The shorter is its interval, even if a scrape failed."""
    is_standby: bool = False
    names: tuple[str, ...] = ()
    ranges_us: list[list[int]] = field(default_factory=list)
    """The first and last time of each sequence of its records that were passed on."""

    def add_time(self, time_us: int) -> None:
        margin_us = _MAX_CONTIGUOUS_INTERVALS * min(self.gaps_us)
        for time_range in reversed(self.ranges_us):
            if time_range[0] - margin_us <= time_us <= time_range[1] + margin_us:
                time_range[:] = min(time_range[0], time_us), max(time_range[1], time_us)
                return
        self.ranges_us.append([time_us, time_us])
        del self.ranges_us[:-_MAX_RANGES]

    def covers_time(self, time_us: int, other_interval_us: int) -> bool:
        margin_us = COVERED_INTERVALS * min(*self.gaps_us, other_interval_us)
        return any(first - margin_us < time_us < last + margin_us for first, last in reversed(self.ranges_us))


class ReplicaFilter:
    """Selects among the records of senders that have the same host and metrics. A standby's records are no loss."""

    def __init__(self, dropped: DropCounter) -> None:
        self._dropped = dropped
        self._replicas: dict[str, dict[LabelPairs, _Replica]] = {}

    def filter_record(self, record: HostRecord, labels: LabelPairs, *, is_node: bool) -> HostRecord | None:
        """Return the record of the sender with these labels, or None if another sender has provided its interval."""
        replicas = self._replicas.setdefault(record.host, {})
        if (replica := replicas.get(labels)) is None:
            replica = replicas[labels] = _Replica(tuple(map(dict(labels).get, ("job", "instance"))), record.time_us)
        elif gap_us := abs(record.time_us - replica.last_us):
            replica.last_us, replica.gaps_us = record.time_us, (replica.gaps_us[1], min(gap_us, SERIES_STALENESS_US))
        for other in replicas.values():
            if other is not replica and other.covers_time(record.time_us, min(replica.gaps_us)):
                is_same_target, other_names = other.target == replica.target, set(other.names)
                if not other_names.isdisjoint(record.names) if is_same_target else other_names.issuperset(record.names):
                    if not (is_same_target or is_node):  # two applications export the same names
                        self._dropped.record(record.host, "duplicate", len(record.names))
                    replica.is_standby = True
                    return None
        replica.add_time(record.time_us)
        replica.names = record.names
        if replica.is_standby:  # a failover leaves a gap that no record will fill
            replica.is_standby = False
            return record._replace(is_contiguous=True)
        return record

    def remove_sender(self, host: str, labels: LabelPairs) -> None:
        """Forget a sender that has expired or now belongs to another host."""
        replicas = self._replicas.get(host, {})
        replicas.pop(labels, None)
        if not replicas:
            self._replicas.pop(host, None)
