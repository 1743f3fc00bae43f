"""An HA pair of real Prometheus servers sends one node_exporter by remote write."""

import json
import statistics
import time
from contextlib import ExitStack
from itertools import pairwise

import pytest
from sqlalchemy import select

from oddhost.server.store import schema
from tests.server.detection.harness import fetch_rows
from tests.servers import find_free_port, run_process, wait_until


def measure_failover(server, program, directory, target, interval, queue_config):
    """Start two replicas and stop the first. Return the delay until each record was stored, by time, in seconds."""
    delays = {}

    def start_replica(stack, name):
        remote_write = {
            "url": f"{server.config.url}/api/v1/write",
            "authorization": {"credentials": server.first_token},
        }
        settings = {
            "global": {"scrape_interval": f"{interval}s", "external_labels": {"replica_id": name}},
            "scrape_configs": [{"job_name": "node", "static_configs": [{"targets": [target]}]}],
            "remote_write": [remote_write | {"queue_config": queue_config}],
        }
        (directory / f"{name}.yml").write_text(json.dumps(settings))
        flags = [f"--config.file={name}.yml", f"--storage.tsdb.path={name}"]
        address = f"--web.listen-address=127.0.0.1:{find_free_port()}"
        return stack.enter_context(run_process([program("prometheus"), *flags, address], cwd=directory))

    def wait_for_records(record_count):
        def has_records():
            for (time_us,) in fetch_rows(server.service, select(schema.records.c.time_us)):
                delays.setdefault(time_us / 1e6, time.time() - time_us / 1e6)
            return len(delays) >= expected_count

        expected_count = len(delays) + record_count
        wait_until(has_records, timeout_seconds=60 + record_count * interval)

    def count_senders():
        return sum(len(json.loads(state)) for (state,) in fetch_rows(server.service, select(schema.senders.c.state)))

    with ExitStack() as stack:
        first_replica = start_replica(stack, "a")
        wait_for_records(1)
        start_replica(stack, "b")
        while count_senders() < 2:
            assert len(delays) < 60
            wait_for_records(1)
        start_time = time.time()
        wait_for_records(4)
        first_replica.kill()
        wait_for_records(4)
    return {record_time: delay for record_time, delay in sorted(delays.items()) if record_time > start_time}


@pytest.mark.slow
def test_pair_gives_one_prompt_record_per_interval_through_failover(serve, program, tmp_path, exporter):
    server, _ = serve()
    interval = 2
    delays = measure_failover(server, program, tmp_path, exporter[0], interval, {"batch_send_deadline": "200ms"})
    gaps = [later - earlier for earlier, later in pairwise(delays)]
    assert min(gaps) > 0.85 * interval
    assert max(gaps) < 2.5 * interval
    assert statistics.median(delays.values()) < interval
    assert max(delays.values()) < server.config.grace_seconds / 4
    assert fetch_rows(server.service, select(schema.hosts.c.name)) == [(exporter[0],)]
    assert not server.service.dropped
