"""The timeouts after which a shard is replaced."""

import pytest

from oddhost.server.sharding.watchdog import ShardWatchdog
from oddhost.server.store.shards import ShardRow, ShardStatus


def find_first_stall(watchdog, get_status, owner="owner"):
    """Return the second and the reason of the first timeout within an hour, or None."""
    for second in range(1, 3_600):
        if reasons := watchdog.find_stalled_shards([ShardRow(0, owner, get_status(second))], second):
            return second, reasons[0]
    return None


@pytest.mark.parametrize(
    ("get_status", "expected"),
    [
        (lambda second: ShardStatus(reported_wall_us=second, processed_wall_us=second), None),
        (lambda second: ShardStatus(reported_wall_us=second, commit_count=second // 100), None),
        (lambda second: ShardStatus(processed_id=second // 100), None),
        (lambda _: ShardStatus(reported_wall_us=1), (92, "it has not reported for 90 s")),
        (lambda second: ShardStatus(reported_wall_us=second), (182, "its worker has made no progress for 180 s")),
        (lambda _: ShardStatus(), (182, "its start has made no progress for 180 s")),
    ],
    ids=["idle", "long round", "long catch-up", "frozen", "hung worker", "frozen at start"],
)
def test_watchdog_reports_only_stalled_shard(get_status, expected):
    assert find_first_stall(ShardWatchdog(), get_status) == expected


def test_start_timeout_doubles_until_shard_has_caught_up():
    watchdog = ShardWatchdog()
    assert [find_first_stall(watchdog, lambda _: ShardStatus(), owner)[0] for owner in "abc"] == [182, 362, 722]
    watchdog.find_stalled_shards([ShardRow(0, "d", ShardStatus(reported_wall_us=1))], 0)
    assert find_first_stall(watchdog, lambda _: ShardStatus(), "e")[0] == 182
