"""Time `oddhost scan --ray local` on synthetic Parquet data: the speedup of two workers, or a data centre's month.

python benchmarks/ray_scan.py speedup DIRECTORY
python benchmarks/ray_scan.py month DIRECTORY
python benchmarks/ray_scan.py speedup DIRECTORY --by-time

The data is kept in DIRECTORY for the next run. Ray runs in a network namespace that has only loopback.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from generated import generate_records

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.network_isolation import build_isolated_command

METRIC_COUNT, RECORDS_PER_HOST, INTERVAL_SECONDS = 518, 7_200, 360
HOST_COUNT_BY_CASE = {"speedup": 96, "month": 362}


class ScanMeasurement(NamedTuple):
    seconds: float
    table_row: str
    incidents_json: str


def generate_dataset(parent: Path, host_count: int, record_count: int = RECORDS_PER_HOST) -> Path:
    """Write a file for each host: daily seasonality, independent noise, and a two-hour offset in ten metrics."""
    directory = parent / f"{host_count}x{METRIC_COUNT}x{record_count}"
    template = generate_records(1, METRIC_COUNT, record_count, INTERVAL_SECONDS)
    names, seasonality = template.columns[2:], template.drop("time", "host").to_numpy().T.astype(np.float32)

    def write_host(index: int) -> None:
        path, temp_path = directory / f"host=host{index:03}" / "part.parquet", parent / f"temp-{index}"
        if not path.exists():
            rng = np.random.default_rng(index)
            values = seasonality + 0.05 * rng.random(seasonality.shape, np.float32)
            start = rng.integers(record_count // 2, record_count - 20)
            values[rng.choice(METRIC_COUNT, 10), start : start + 20] += 1
            frame = pl.DataFrame([template["time"], *map(pl.Series, names, values)])
            path.parent.mkdir(parents=True, exist_ok=True)
            frame.write_parquet(temp_path, compression="lz4", statistics=False)
            temp_path.replace(path)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write_host, range(host_count)))
    return directory


def repartition_by_day(source: Path) -> Path:
    """Write the records of `source` to a file for each day, with all hosts in time order."""
    directory, temp_path = source.with_name(f"{source.name}-by-time"), source.with_name("temp")
    records = pl.scan_parquet(source, hive_partitioning=True)
    for day in records.select(pl.col("time").dt.date().unique()).collect().to_series():
        if not (path := directory / f"day={day}" / "part.parquet").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            frame = records.filter(pl.col("time").dt.date() == day).collect(engine="streaming").sort("time", "host")
            frame.write_parquet(temp_path, compression="lz4", statistics=False)
            temp_path.replace(path)
    return directory


def list_process_tree(pid: int) -> list[int]:
    children = []
    with suppress(OSError):
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            with suppress(OSError):
                children += map(int, path.read_text().split())
    return [pid, *(descendant for child in children for descendant in list_process_tree(child))]


def measure_scan(directory: Path, worker_count: int) -> ScanMeasurement:
    arguments = ["scan", directory, "--json", "--ray", "local", "--workers", worker_count]
    command = build_isolated_command(sys.executable, "-m", "oddhost", *arguments)
    output_path, peak_kilobytes, cpu_ticks = directory.with_suffix(".json"), 0, {}
    start = time.perf_counter()
    with output_path.open("w") as file, subprocess.Popen(command, stdout=file) as process:
        while process.poll() is None:
            kilobytes = 0
            for pid in list_process_tree(process.pid):
                with suppress(OSError, IndexError):
                    kilobytes += int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0])
                    stat_fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()
                    cpu_ticks[pid] = sum(map(int, stat_fields[11:13]))  # utime and stime
            peak_kilobytes = max(peak_kilobytes, kilobytes)
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
    seconds, incidents_json = time.perf_counter() - start, output_path.read_text()
    if process.returncode:
        sys.exit(f"the scan of {directory} failed")
    cores = [ticks / os.sysconf("SC_CLK_TCK") / seconds for ticks in cpu_ticks.values()]
    cells = [directory.name, worker_count, f"{seconds:.1f} s", f"{sum(cores):.2f}", f"{max(cores):.2f}"]
    cells += [f"{peak_kilobytes * 1024 / 1e9:.2f} GB", len(json.loads(incidents_json))]
    return ScanMeasurement(seconds, f"| {' | '.join(map(str, cells))} |", incidents_json)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=HOST_COUNT_BY_CASE)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--hosts", type=int, help="override the case's number of hosts")
    parser.add_argument("--by-time", action="store_true", help="use a file for each day, not for each host")
    arguments = parser.parse_args()
    start = time.perf_counter()
    dataset = generate_dataset(arguments.directory, arguments.hosts or HOST_COUNT_BY_CASE[arguments.case])
    directory = repartition_by_day(dataset) if arguments.by_time else dataset
    print(f"Generated in {time.perf_counter() - start:.0f} s\n")
    # Fill Numba's cache, so that no timed run compiles.
    warm_up_command = [sys.executable, "-m", "oddhost", "scan", dataset / "host=host000"]
    subprocess.run(warm_up_command, check=True, stdout=subprocess.DEVNULL)
    print("| Hosts x metrics x records | Workers | Time | Cores busy | By the busiest process | Peak PSS | Incidents |")
    print("|---|---|---|---|---|---|---|")
    measurements = []
    for worker_count in (1, 2) if arguments.case == "speedup" else (2,):
        measurements.append(measure_scan(directory, worker_count))
        print(measurements[-1].table_row, flush=True)
    if arguments.case == "speedup":
        one_worker, two_workers = measurements
        if one_worker.incidents_json != two_workers.incidents_json:
            sys.exit("the two runs found different incidents")
        print(f"\nTwo workers give {one_worker.seconds / two_workers.seconds:.2f}x one, with the same incidents.")


if __name__ == "__main__":
    main()
