"""A real `oddhost serve`, over loopback. The CPU time is that of the server process."""

import ctypes
import json
import sys
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

import polars as pl

from benchmarks.load import ServerProcess, run_server
from benchmarks.load_sender import SERIES_PER_HOST
from benchmarks.plan import generate_cluster
from benchmarks.timings.fleets import METRIC_COUNT, generate_faulty_fleet
from benchmarks.timings.measurement import CaseResult, Timing, time_fastest_run, time_once
from benchmarks.timings.request_bodies import (
    GAUGES_PER_HOST,
    SCRAPE_COUNT,
    build_json_bodies,
    build_otlp_bodies,
    build_remote_write_bodies,
)


class _PushCase(NamedTuple):
    path: str
    build_bodies: Callable[[int], list[bytes]]
    series_per_host: int
    host_prefix: str


SIZES = (2, 17, 170)
_PAGE_CASES = {
    "console fleet": "/",
    "console incidents": "/incidents",
    "console incident": "/incidents/{incident}",
    "console host": "/hosts/host1",
    "console host, a week": "/hosts/host1?seconds=604800",
    "console review": "/review",
    "console learning": "/learning",
    "console silences": "/silences",
    "console plans": "/plans",
}
_PUSH_CASES = {
    "send remote write": _PushCase("/api/v1/write", build_remote_write_bodies, SERIES_PER_HOST, "node-"),
    "send OTLP": _PushCase("/v1/metrics", build_otlp_bodies, GAUGES_PER_HOST, "app-"),
}
CASES = ["send JSON", *_PUSH_CASES, *_PAGE_CASES, "verdict", "restart"]
_VERDICT_COUNT = 5
_UNTIMED_SCRAPES = 3
_PROTOBUF = "application/x-protobuf"


def _run_oddhost(directory: Path, *variables: str):
    command = [sys.executable, "-m", "oddhost", "serve", "--config", str(directory / "oddhost.toml")]
    return run_server(["env", *variables, *command], "/healthz")


def _get_cpu_seconds(server: ServerProcess) -> float:
    """Read the process's CPU clock. A page takes less than one of the ticks that /proc counts."""
    clock_id = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(server.process.pid, ctypes.byref(clock_id))
    return time.clock_gettime(clock_id.value)


def _time_requests(
    server: ServerProcess, path: str, content_type: str, bodies: list[bytes], host_prefix: str, record_count: int
) -> Timing:
    """Post the bodies, and wait until `record_count` records of the hosts with `host_prefix` are evaluated."""

    def send_and_wait() -> None:
        for body in bodies:
            server.client.post(path, content=body, headers={"Content-Type": content_type}).raise_for_status()
        query = f"select count(*) from records where judged and host >= '{host_prefix}' and host < '{host_prefix}~'"
        server.wait_until(lambda: server.query_value(query) >= record_count, timeout_seconds=60)

    return time_once(send_and_wait, partial(_get_cpu_seconds, server))


def _measure_push_cases(server: ServerProcess, host_count: int) -> Iterator[tuple[str, CaseResult]]:
    """Time pushes from known hosts, because a host's first scrape waits ten seconds for the rest of its series."""
    bodies = {name: case.build_bodies(host_count) for name, case in _PUSH_CASES.items()}
    for name, case in _PUSH_CASES.items():
        _time_requests(server, case.path, _PROTOBUF, bodies[name][:_UNTIMED_SCRAPES], case.host_prefix, 0)
    for case in _PUSH_CASES.values():
        _time_requests(server, case.path, _PROTOBUF, [], case.host_prefix, host_count * _UNTIMED_SCRAPES)
    for name, case in _PUSH_CASES.items():
        timed_bodies = bodies[name][_UNTIMED_SCRAPES:]
        timing = _time_requests(server, case.path, _PROTOBUF, timed_bodies, case.host_prefix, host_count * SCRAPE_COUNT)
        yield name, CaseResult(f"{len(timed_bodies)} scrapes of {host_count} hosts x {case.series_per_host}", timing)


def _measure_all_cases(size: int, directory: Path) -> Iterator[tuple[str, CaseResult]]:
    records, _ = generate_faulty_fleet(size)
    records = records.with_columns(pl.col("time") + (datetime.now(UTC) - records["time"].max()))
    with _run_oddhost(directory) as server:
        client, cpu_clock = server.client, partial(_get_cpu_seconds, server)
        timing = _time_requests(
            server, "/api/v1/records", "application/json", build_json_bodies(records), "host", len(records)
        )
        yield "send JSON", CaseResult(f"{len(records):,} records x {METRIC_COUNT}", timing)
        description = f"{size} hosts, {server.query_value('select count(*) from incidents')} incidents"
        response = client.get("/api/v1/incidents", params={"limit": _VERDICT_COUNT + 1}).raise_for_status()
        displayed_id, *unlabelled_ids = (incident["id"] for incident in response.json()["incidents"])

        def give_verdict() -> None:
            verdict = {"incident": unlabelled_ids.pop(), "anomalous": True, "fault": "overload"}
            client.post("/api/v1/verdicts", json=verdict).raise_for_status()

        def fetch_page(path: str) -> None:
            client.get(path).raise_for_status()

        yield "verdict", CaseResult(description, time_fastest_run(give_verdict, cpu_clock))
        for name, path in _PAGE_CASES.items():
            timing = time_fastest_run(partial(fetch_page, path.format(incident=displayed_id)), cpu_clock)
            yield name, CaseResult(description, timing)
        yield from _measure_push_cases(server, size)
        restart_start = time.perf_counter()
        server.process.terminate()
        server.process.wait()
        (server.directory / "data").rename(directory / "data")
    with _run_oddhost(directory, f"ODDHOST_DATA={directory}/data") as server:
        server.client.get("/hosts/host1").raise_for_status()
        yield "restart", CaseResult(description, Timing(time.perf_counter() - restart_start, _get_cpu_seconds(server)))


def measure_cases(case_names: list[str], size: int, directory: Path) -> Iterator[tuple[str, CaseResult]]:
    """Yield the results of `case_names`. Every case runs, because each uses what the earlier ones stored."""
    (directory / "cluster.json").write_text(json.dumps(generate_cluster(size, 11, 0.4, False, seed=7)))
    (directory / "oddhost.toml").write_text(f'[placement]\ninventory = "{directory}/cluster.json"\n')
    return ((name, result) for name, result in _measure_all_cases(size, directory) if name in case_names)
