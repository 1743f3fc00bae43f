"""Detection of shards that are alive and do no work."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from oddhost.server.store.shards import ShardRow, ShardStatus

REPORT_TIMEOUT_SECONDS = 90.0
"""Longer than PostgreSQL lets an idle transaction keep its locks."""
PROGRESS_TIMEOUT_SECONDS = 180.0
"""Longer than a shard takes to compile the engine, or to evaluate the records of one transaction."""


class _Observation(NamedTuple):
    """A status, and the times at which its report and its progress were first seen."""

    status: ShardStatus
    report_time: float
    progress_time: float


class ShardWatchdog:
    """Finds the shards that have stopped reporting, or whose reports show no progress.

    Times are seconds on the caller's monotonic clock, so that no timeout depends on the clocks of other nodes.
    """

    def __init__(self) -> None:
        self._observations: dict[str, _Observation] = {}
        self._start_timeout_counts = Counter[int]()
        """By shard index, the consecutive actors that timed out before they had caught up."""

    def reset_timeouts(self) -> None:
        """Give every shard its full timeouts again."""
        self._observations = {}

    def find_stalled_shards(self, shards: Iterable[ShardRow], now: float) -> dict[int, str]:
        """Return the reason for replacing each stalled shard, by index. The caller must replace them."""
        self._observations, previous_observations = {}, self._observations
        reasons = {}
        for shard in shards:
            status = shard.status
            previous = previous_observations.get(shard.owner) or _Observation(status, now, now)
            observation = self._observations[shard.owner] = _Observation(
                status,
                previous.report_time if status.reported_wall_us == previous.status.reported_wall_us else now,
                previous.progress_time if _get_progress(status) == _get_progress(previous.status) else now,
            )
            if reason := self._check_timeouts(shard.index, observation, now):
                reasons[shard.index] = reason
        return reasons

    def _check_timeouts(self, index: int, observation: _Observation, now: float) -> str | None:
        if not observation.status.reported_wall_us:
            # The timeout doubles, so that a start that is only slow is not interrupted indefinitely.
            timeout_seconds = PROGRESS_TIMEOUT_SECONDS * 2 ** self._start_timeout_counts[index]
            if now - observation.progress_time <= timeout_seconds:
                return None
            self._start_timeout_counts[index] += 1
            return f"its start has made no progress for {timeout_seconds:.0f} s"
        del self._start_timeout_counts[index]
        if now - observation.report_time > REPORT_TIMEOUT_SECONDS:
            return f"it has not reported for {REPORT_TIMEOUT_SECONDS:.0f} s"
        if now - observation.progress_time > PROGRESS_TIMEOUT_SECONDS:
            return f"its worker has made no progress for {PROGRESS_TIMEOUT_SECONDS:.0f} s"
        return None


def _get_progress(status: ShardStatus) -> tuple[int, ...]:
    """Return the values that a worker advances. `processed_wall_us` advances in every round, even an empty one."""
    return status.processed_id, status.processed_wall_us, status.commit_count
