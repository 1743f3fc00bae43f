"""Record the bundled demo: sysstat data of a small web workload with four injected faults.

    python scripts/record_demo.py src/oddhost/demo

Takes 15 minutes on an otherwise idle machine. Needs sysstat, stress-ng and iperf3.
All traffic stays on loopback.
"""

import argparse
import gzip
import math
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from datetime import UTC, datetime
from pathlib import Path

RECORDING_SECONDS = 900
FAULT_SECONDS = 40
WEB_PORT, FLOOD_PORT = 18080, 15201
ACTIVITIES = "-u -w -q -B -b -r -S -W -v -d -n DEV,EDEV,SOCK,TCP"
FAULTS = [
    (480, "cpu", f"stress-ng --quiet --cpu 2 --cpu-method matrixprod --timeout {FAULT_SECONDS}"),
    (
        590,
        "memory",
        f"stress-ng --quiet --vm 1 --vm-bytes 4G --vm-hang 0 --vm-method write64 --timeout {FAULT_SECONDS}",
    ),
    (700, "disk", f"stress-ng --quiet --hdd 1 --hdd-bytes 256M --hdd-opts direct,dsync --timeout {FAULT_SECONDS}"),
    (810, "network", f"iperf3 --client 127.0.0.1 --port {FLOOD_PORT} --bitrate 800M --time {FAULT_SECONDS}"),
]


def request_pages(deadline: float) -> None:
    """Request pages at a rate that varies sinusoidally."""
    rng = random.Random(1)
    while (now := time.monotonic()) < deadline:
        rate = 60 + 25 * math.sin(now / 23) + 15 * math.sin(now / 7)
        with urllib.request.urlopen(f"http://127.0.0.1:{WEB_PORT}/{rng.randrange(20)}.bin") as page:
            page.read()
        time.sleep(rng.expovariate(rate))


def archive_logs(directory: Path, deadline: float) -> None:
    """Compress and sync a log every few seconds, as a batch job would."""
    rng = random.Random(2)
    while time.monotonic() < deadline:
        with (directory / "log.gz").open("wb") as log:
            log.write(gzip.compress(rng.randbytes(rng.randrange(200_000, 1_500_000)).hex().encode()))
            os.fsync(log.fileno())
        time.sleep(rng.uniform(0.5, 3))


def format_utc_now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def record_workload(directory: Path) -> list[str]:
    """Write the sysstat file `sa` in `directory`, and return a CSV row for each fault."""
    for page in range(20):
        (directory / f"{page}.bin").write_bytes(os.urandom(4_000 * (page + 1)))

    def start_process(command: str) -> subprocess.Popen[bytes]:
        return subprocess.Popen(command.split(), cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    servers = [
        start_process(f"{sys.executable} -m http.server --bind 127.0.0.1 {WEB_PORT}"),
        start_process(f"iperf3 --server --bind 127.0.0.1 --port {FLOOD_PORT}"),
    ]
    try:
        time.sleep(2)
        start_time, label_rows = time.monotonic(), []
        threading.Thread(target=request_pages, args=(start_time + RECORDING_SECONDS,), daemon=True).start()
        threading.Thread(target=archive_logs, args=(directory, start_time + RECORDING_SECONDS), daemon=True).start()
        recorder = start_process(f"sar -A -o sa 1 {RECORDING_SECONDS}")
        for offset, fault, command in FAULTS:
            time.sleep(start_time + offset - time.monotonic())
            fault_start = format_utc_now()
            if start_process(command).wait():
                raise SystemExit(f"failed: {command}")
            label_rows.append(f"{os.uname().nodename},{fault_start},{format_utc_now()},{fault}")
        recorder.wait()
        return label_rows
    finally:
        for server in servers:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    with tempfile.TemporaryDirectory() as directory:
        label_rows = record_workload(Path(directory))
        command = ["sadf", "-d", f"{directory}/sa", "--", *ACTIVITIES.split()]
        text = subprocess.check_output(command, env=os.environ | {"LC_ALL": "C"})
    (output / "recording.sadf.gz").write_bytes(gzip.compress(text, mtime=0))
    (output / "faults.csv").write_text("\n".join(["host,start,end,fault", *label_rows, ""]))


if __name__ == "__main__":
    main()
