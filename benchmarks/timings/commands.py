"""Timings of whole commands, each in a new process."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.plan import generate_cluster
from benchmarks.timings.fleets import METRIC_COUNT, generate_faulty_fleet
from benchmarks.timings.measurement import CaseResult, time_once

SIZES = (2, 20, 200)
_SCAN, _EVALUATE = ["scan", "fleet.parquet"], ["evaluate", "fleet.parquet", "--labels", "labels.csv"]
CASES = {
    "scan cold": _SCAN,
    "scan warm": _SCAN,
    "scan a file for each host": ["scan", "hosts"],
    "scan with a report": [*_SCAN, "--report", "report.html"],
    "evaluate": _EVALUATE,
    "evaluate with an operator": [*_EVALUATE, "--operator"],
    "plan": ["plan", "--inventory", "cluster.json", "--evacuate", "host-0"],
}
_HOSTS_PER_SIZE, _VMS_PER_HOST = 13, 11


def _run_oddhost(arguments: list[str], directory: Path, **environment: str) -> bytes:
    command = [sys.executable, "-m", "oddhost", *arguments]
    process = subprocess.run(command, cwd=directory, env=os.environ | environment, capture_output=True)
    if process.returncode:
        sys.exit(f"oddhost {' '.join(arguments)} failed:\n{process.stderr.decode()}")
    return process.stdout


def measure_cases(case_names: list[str], size: int, directory: Path) -> Iterator[tuple[str, CaseResult]]:
    records, labels = generate_faulty_fleet(size)
    records.write_parquet(directory / "fleet.parquet")
    (directory / "hosts").mkdir()
    for (host,), host_records in records.partition_by("host", as_dict=True).items():
        host_records.write_csv(directory / "hosts" / f"{host}.csv")
    labels.write_csv(directory / "labels.csv")
    cluster = generate_cluster(size * _HOSTS_PER_SIZE, _VMS_PER_HOST, 0.2, False, seed=7)
    (directory / "cluster.json").write_text(json.dumps(cluster))
    incidents = json.loads(_run_oddhost([*_SCAN, "--json"], directory))  # This also fills Numba's cache.
    fleet_description = f"{len(records):,} records x {METRIC_COUNT}, {len(incidents):,} incidents"
    for name in case_names:
        environment = {"NUMBA_CACHE_DIR": str(directory / "empty")} if name == "scan cold" else {}
        description = f"{len(cluster['hosts']):,} hosts of {_VMS_PER_HOST} VMs" if name == "plan" else fleet_description
        if size == SIZES[0] and name not in ("scan cold", "scan warm"):
            _run_oddhost(CASES[name], directory)  # Compiles the functions that only this command needs.
        yield name, CaseResult(description, time_once(partial(_run_oddhost, CASES[name], directory, **environment)))
