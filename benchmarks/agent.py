"""Measure the CPU time and memory of `oddhost agent` and its child processes while it sends to a real server over TLS.

Linux only. It measures CPU time, not wall time, so the figures are valid on a busy machine too.
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

ODDHOST_COMMAND = [sys.executable, "-m", "oddhost"]
MAX_CPU_PERCENT, MAX_MEMORY_MB = 1, 60


def iter_process_tree(pid):
    with suppress(OSError):
        yield pid
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in (task / "children").read_text().split():
                yield from iter_process_tree(int(child))


def measure_cpu_seconds(pid):
    """Sum the scheduler's nanoseconds for running processes, and the clock ticks of children that have exited."""
    total = 0
    for process_id in iter_process_tree(pid):
        with suppress(OSError):
            tasks = Path(f"/proc/{process_id}/task").iterdir()
            total += sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9
            fields = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()
            total += (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
    return total


def measure_memory_mb(pid):
    """Return the sum of resident set sizes, and that sum with each page of a shared library counted once."""
    rss_sum, private, libraries, seen_commands = 0, 0, {}, set()
    for process_id in iter_process_tree(pid):
        with suppress(OSError):
            # Between vfork and exec, a child shares its parent's memory under another PID.
            if (command := Path(f"/proc/{process_id}/cmdline").read_bytes()) in seen_commands:
                continue
            seen_commands.add(command)
            for line in Path(f"/proc/{process_id}/smaps").read_text().splitlines():
                key, *fields = line.split()
                if not key.endswith(":"):
                    mapping = (fields[1], *fields[2:4])
                elif key == "Rss:":
                    resident = int(fields[0])
                elif key == "Anonymous:":
                    rss_sum, private = rss_sum + resident, private + int(fields[0])
                    libraries[mapping] = max(libraries.get(mapping, 0), resident - int(fields[0]))
    return rss_sum * 1024 / 1e6, (private + sum(libraries.values())) * 1024 / 1e6


@contextmanager
def run_process(command, **options):
    with subprocess.Popen([str(part) for part in command], **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def run_server(directory):
    """Run a server with TLS, and yield the options with which an agent sends to it."""
    certificate, key = directory / "cert.pem", directory / "key.pem"
    request = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=oddhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    data_options = ["--data", directory / "data"]
    command = [
        *ODDHOST_COMMAND,
        "serve",
        "--port",
        port,
        "--tls-certificate",
        certificate,
        "--tls-key",
        key,
        *data_options,
    ]
    with run_process(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        with (directory / "token").open("w") as file:
            add_token_command = [*ODDHOST_COMMAND, "token", "add", "agent", "--sender", *data_options]
            subprocess.run(add_token_command, check=True, stdout=file, stderr=subprocess.DEVNULL)
        yield ["--server", f"https://127.0.0.1:{port}", "--ca-file", certificate, "--token-file", directory / "token"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interval", type=int, default=10)
    parser.add_argument("--records", type=int, default=30, help="how many intervals to measure, after the first")
    parser.add_argument("--libvirt", default="none", metavar="URI", help="such as test:///default")
    parser.add_argument("--software-events", action="store_true", help="keep perf running without hardware counters")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, run_server(Path(directory)) as server_options:
        if arguments.software_events:
            events = "cpu-clock,task-clock,page-faults,major-faults,context-switches,cpu-migrations"
            Path(directory, "perf").write_text(f'#!/bin/sh\nexec {shutil.which("perf")} "$@" -e {events}\n')
            Path(directory, "perf").chmod(0o755)
            os.environ["PATH"] = f"{directory}:{os.environ['PATH']}"
        options = [
            "--interval",
            arguments.interval,
            "--libvirt",
            arguments.libvirt,
            "--spool",
            Path(directory, "spool"),
        ]
        with run_process(
            [*ODDHOST_COMMAND, "agent", *server_options, *options], stderr=subprocess.PIPE, text=True
        ) as agent:
            peaks = (0, 0)

            def sample_for(seconds):
                nonlocal peaks
                end = time.monotonic() + seconds
                while time.monotonic() < end:
                    peaks = tuple(map(max, peaks, measure_memory_mb(agent.pid)))
                    time.sleep(0.002)
                return measure_cpu_seconds(agent.pid)

            startup_cpu_seconds = sample_for(arguments.interval + 2.5)
            startup_peaks, peaks = peaks, (0, 0)
            seconds = arguments.records * arguments.interval
            percent = 100 * (sample_for(seconds) - startup_cpu_seconds) / seconds
            agent.terminate()
            stderr = agent.stderr.read()
    print(stderr, end="")
    print(f"CPU: {percent:.3f}% of a core over {seconds} s, after {startup_cpu_seconds:.2f} s to start")
    for phase, (rss_sum, deduplicated) in (("at the start", startup_peaks), ("afterwards", peaks)):
        print(f"Peak memory {phase}: {deduplicated:.1f} MB; {rss_sum:.1f} MB as a sum of resident set sizes")
    if agent.returncode or "warning" in stderr:
        sys.exit("The agent failed or logged a warning, so these figures are not representative.")
    if percent * arguments.interval / 10 >= MAX_CPU_PERCENT or max(startup_peaks[1], peaks[1]) >= MAX_MEMORY_MB:
        sys.exit(f"This exceeds the limit of {MAX_CPU_PERCENT}% of a core at 10 s, or of {MAX_MEMORY_MB} MB.")


if __name__ == "__main__":
    main()
