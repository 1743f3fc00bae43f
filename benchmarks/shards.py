"""Sustain a large fleet in `oddhost serve --ray`, on PostgreSQL, with the sender on the same machine.

python -m benchmarks.shards [--hosts 10000] [--metrics 50] [--minutes 3]

It runs itself in a network namespace with only loopback. Hosts are first warmed up with history, which is inserted
directly into the inbox.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import numpy as np
import polars as pl
from sqlalchemy import func, select

from oddhost.core.records import TIME_DTYPE
from oddhost.server.detection.service import get_wall_time_us
from oddhost.server.ingest.adapters import BACKFILL_FRAME_ADAPTER_NAME, encode_frame
from oddhost.server.store import inbox, schema
from oddhost.server.store.database import Database
from tests.network_isolation import build_isolated_command
from tests.server.processes import post_records, run_server_process
from tests.servers import PostgresCluster, wait_until

HISTORY_RECORDS = 125
HOSTS_PER_REQUEST = 100
SHARD_COUNT = 2
INTERVAL_US = 60_000_000
# By a substring of the command line. Every other process is Ray's.
PROCESS_KINDS = {"ShardActor": "shards", "serve\0--port": "API", "postgres": "PostgreSQL", "benchmarks": "sender"}


def generate_records(hosts: range, metric_count: int, times_us: np.ndarray, rng: np.random.Generator) -> pl.DataFrame:
    values = rng.normal(100, 5, (len(hosts) * len(times_us), metric_count)).round(2)
    names = [f"host-{index}" for index in hosts]
    keys = {"time": np.tile(times_us, len(hosts)), "host": np.repeat(names, len(times_us))}
    return pl.DataFrame(keys).with_columns(pl.col("time").cast(TIME_DTYPE)).hstack(pl.DataFrame(values))


def read_resource_usage() -> tuple[Counter, Counter]:
    """Return CPU seconds and memory (PSS, in bytes) by kind of process. Only this run's processes are visible."""
    cpu_seconds, memory_bytes = Counter(), Counter()
    for directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, StopIteration):
            command_line = (directory / "cmdline").read_text()
            fields = (directory / "stat").read_text().rpartition(")")[2].split()
            kind = next((kind for substring, kind in PROCESS_KINDS.items() if substring in command_line), "Ray")
            cpu_seconds[kind] += (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
            lines = (directory / "smaps_rollup").read_text().splitlines()
            memory_bytes[kind] += 1024 * next(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return cpu_seconds, memory_bytes


def query_value(database: Database, query):
    with database.open_connection() as connection:
        return connection.scalar(query)


def warm_up_hosts(database: Database, host_groups: list[range], metric_count: int, rng: np.random.Generator) -> int:
    """Insert each host's history, wait until it is evaluated, and return the time of its last record."""
    host_count, start = sum(map(len, host_groups)), time.monotonic()
    times_us = get_wall_time_us() - INTERVAL_US * np.arange(HISTORY_RECORDS, 0, -1)
    for group in host_groups:
        body = encode_frame(generate_records(group, metric_count, times_us, rng))
        with database.begin_transaction() as connection:
            inbox.insert_request(connection, BACKFILL_FRAME_ADAPTER_NAME, get_wall_time_us(), body)
    while query_value(database, select(func.count()).where(schema.hosts.c.records_needed == 0)) < host_count:
        time.sleep(2)
    print(f"Warm-up: {host_count * HISTORY_RECORDS:,} records in {time.monotonic() - start:.0f} s", flush=True)
    return int(times_us[-1])


def measure_sustained_load(
    client: httpx.Client, database: Database, host_groups: list[range], metric_count: int, minutes: int
) -> None:
    rng, host_count = np.random.default_rng(0), sum(map(len, host_groups))
    history_end_us = warm_up_hosts(database, host_groups, metric_count, rng)
    start_cpu_seconds, _ = read_resource_usage()
    start, latencies, max_delay = time.monotonic(), [], 0.0
    for minute in range(minutes):
        for index, group in enumerate(host_groups):
            scheduled_time = start + 60 * (minute + index / len(host_groups))
            max_delay = max(max_delay, time.monotonic() - scheduled_time)
            time.sleep(max(scheduled_time - time.monotonic(), 0))
            frame = generate_records(group, metric_count, np.array([history_end_us + INTERVAL_US * (minute + 1)]), rng)
            request_start = time.monotonic()
            post_records(client, frame).raise_for_status()
            latencies.append(time.monotonic() - request_start)
    cpu_seconds, memory_bytes = read_resource_usage()
    elapsed = time.monotonic() - start
    record_count = query_value(database, select(func.count()).select_from(schema.records))
    table_bytes = query_value(database, select(func.pg_total_relation_size("records")))
    print(f"Stored: {record_count - host_count * HISTORY_RECORDS:,} of {host_count * minutes:,} live records")
    print(f"Until stored and evaluated: median {np.median(latencies):.2f} s, max {max(latencies):.2f} s")
    print(f"The sender was at most {max_delay:.2f} s late")
    print(f"On disk: {table_bytes / record_count:.0f} bytes a record")
    print("\n| Processes | Fraction of a core | Memory |\n|---|--:|--:|")
    for kind in sorted(memory_bytes):
        cores = (cpu_seconds[kind] - start_cpu_seconds[kind]) / elapsed
        print(f"| {kind} | {cores:.1%} | {memory_bytes[kind] / 1e9:.2f} GB |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("hosts", 10_000), ("metrics", 50), ("minutes", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.isolated:
        command = build_isolated_command(sys.executable, "-m", "benchmarks.shards", "--isolated", *sys.argv[1:])
        os.execvp(command[0], command)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = PostgresCluster(max(Path("/usr/lib/postgresql").glob("*/bin")), directory)
        postgres.start(durable=True)
        stack.callback(postgres.stop)
        url = postgres.create_database()
        flags = "--database", url, "--ray", "local", "--shards", SHARD_COUNT
        _, client = stack.enter_context(run_server_process(directory / "oddhost", *flags, stderr=None))
        wait_until(lambda: client.get("/healthz").is_success, 180)
        hosts = range(options.hosts)
        host_groups = [hosts[start : start + HOSTS_PER_REQUEST] for start in hosts[::HOSTS_PER_REQUEST]]
        database = stack.enter_context(closing(Database(url)))
        measure_sustained_load(client, database, host_groups, options.metrics, options.minutes)


if __name__ == "__main__":
    main()
