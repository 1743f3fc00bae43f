"""Which hosts a worker evaluates, and what it needs to know about the hosts of other workers."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from oddhost.engine.interface import Engine
from oddhost.server.store.database import Connection
from oddhost.server.store.hosts import HostActivity


class InboxProgress(NamedTuple):
    """How far the inbox has been evaluated and committed: the last request id, and the wall time."""

    processed_id: int
    processed_wall_us: int


class HostAssignment(Protocol):
    """A worker's part of the fleet. `oddhost.server.sharding.shard.ShardAssignment` is that of a shard."""

    shard: tuple[int, int]
    """The worker's index, and the number of workers."""

    def owns_host(self, host: str) -> bool:
        """Return whether this worker evaluates the host's records."""

    def sync_feedback(self, connection: Connection, engine: Engine) -> None:
        """Update the engine with the verdicts that other workers have given or withdrawn."""

    def get_min_progress(self, connection: Connection, own_progress: InboxProgress) -> InboxProgress:
        """Return the progress of the slowest worker."""

    def get_no_data_hosts(
        self, connection: Connection, own_hosts: Mapping[str, HostActivity]
    ) -> Mapping[str, HostActivity] | None:
        """Return the hosts for which this worker raises `no data`, or None if another worker does so for all."""


class AllHostsAssignment:
    """The assignment of a worker that is the only one."""

    shard = (0, 1)

    def owns_host(self, host: str) -> bool:
        return True

    def sync_feedback(self, connection: Connection, engine: Engine) -> None:
        pass

    def get_min_progress(self, connection: Connection, own_progress: InboxProgress) -> InboxProgress:
        return own_progress

    def get_no_data_hosts(
        self, connection: Connection, own_hosts: Mapping[str, HostActivity]
    ) -> Mapping[str, HostActivity] | None:
        return own_hosts
