"""Dropped values and `not evaluated` incidents when the hosts are spread over shards."""

import polars as pl
from sqlalchemy import select

from oddhost.core.time import from_us
from oddhost.server.detection.service import get_wall_time_us
from oddhost.server.store import schema
from tests.server.detection.harness import fetch_rows, list_incidents
from tests.server.sharding.test_shards import HOSTS_BY_SHARD, HOUR_US, cluster, flush_shards  # noqa: F401
from tests.servers import wait_until


def test_drops_of_all_shards_raise_incidents_and_are_counted_once(cluster):  # noqa: F811
    names, request_ids = sorted(host.host for host in HOSTS_BY_SHARD.values()), []
    frame = pl.DataFrame({"time": from_us(get_wall_time_us() + HOUR_US), "host": names, "cpu": 1.0})

    def start_shards(shard_count):
        services = cluster.create_shards(shard_count, no_data_after=1)
        for shard in services:
            shard.start()
        return services

    def send_and_check_incidents():
        request_ids.append(cluster.insert_request(frame, get_wall_time_us()))
        flush_shards(*services)
        return len(list_incidents(cluster)) == len(names)

    services = start_shards(2)
    wait_until(send_and_check_incidents)
    for shard_count in (2, 3):
        for shard in services:
            shard.stop()
        services = start_shards(shard_count)
        flush_shards(*services)
        counts = {row.host: row.value_count for row in fetch_rows(cluster, select(schema.drops))}
        assert counts == dict.fromkeys(names, len(request_ids))
    assert sorted((item.host, item.cause) for item in list_incidents(cluster)) == [(name, "future") for name in names]
