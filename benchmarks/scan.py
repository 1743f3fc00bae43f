"""Time, CPU usage and peak memory of `oddhost scan` on synthetic files of two sizes.

python benchmarks/scan.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HOST_COUNT, METRIC_COUNT, RECORDS_PER_HOST = 20, 38, 25_000
# The input is generated in a separate process, because a child inherits its parent's peak memory.
GENERATOR_SCRIPT = """
import sys
from generated import generate_records
path, *sizes = sys.argv[1:]
frame = generate_records(*map(int, sizes))
frame.write_csv(path, float_precision=4) if path.endswith("csv") else frame.write_parquet(path)
"""


def measure_scan(path: Path) -> str:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "oddhost", "scan", path], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"the scan of {path.name} failed")
    return f"{seconds:.1f} s | {(usage.ru_utime + usage.ru_stime) / seconds:.1f} | {usage.ru_maxrss / 1024:,.0f} MB"


def main() -> None:
    print("| Input | Time | Cores busy | Peak memory |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for suffix in ("csv", "parquet"):
            for record_count in (RECORDS_PER_HOST, 10 * RECORDS_PER_HOST):
                path = Path(directory, f"metrics.{suffix}")
                sizes = map(str, (HOST_COUNT, METRIC_COUNT, record_count))
                subprocess.run(
                    [sys.executable, "-c", GENERATOR_SCRIPT, path, *sizes], check=True, cwd=Path(__file__).parent
                )
                description = f"{HOST_COUNT * record_count:,} records, {suffix}, {path.stat().st_size / 1e6:,.0f} MB"
                print(f"| {description} | {measure_scan(path)} |")


if __name__ == "__main__":
    main()
