"""Sustain a fleet's remote write against a real `oddhost serve`, or with --peak compare peak rates with Prometheus.

Linux only. The sender shares the machine with the server.
"""

import argparse
import os
import secrets
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path

import httpx
import numpy as np
from load_sender import INTERVAL_MS, SERIES_PER_HOST, RemoteWriteSender, format_host_name
from prometheus_client.parser import text_string_to_metric_families

HISTORY_SCRAPES = 130
TOKEN = secrets.token_urlsafe(24)


class ServerProcess:
    """A running oddhost or Prometheus, with an HTTP client for it."""

    def __init__(self, process, port, directory):
        self.process, self.port, self.directory = process, port, directory
        headers = {"Authorization": f"Bearer {TOKEN}"}
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120, trust_env=False)

    def wait_until(self, condition, timeout_seconds=600):
        deadline = time.monotonic() + timeout_seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.ConnectError):
                if condition():
                    return
            time.sleep(0.1)
        sys.exit(f"The server exited or timed out:\n{(self.directory / 'log').read_text()[-3000:]}")

    def get_cpu_seconds(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def get_peak_megabytes(self):
        return int(Path(f"/proc/{self.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6

    def query_value(self, query):
        """Return the first value that a query on oddhost's database gives, or None."""
        uri = f"file:{self.directory}/data/oddhost.db?mode=ro"
        with closing(sqlite3.connect(uri, uri=True, timeout=60)) as database:
            row = database.execute(query).fetchone()
        return row and row[0]

    def wait_until_evaluated(self, sender):
        query = f"select count(*) from hosts where last_us >= {(sender.next_scrape_ms - INTERVAL_MS) * 1000}"
        self.wait_until(lambda: self.query_value(query) == sender.host_count)

    def print_totals(self, sender):
        evaluated_count = self.query_value("select count(*) from records where judged")
        incident_count = self.query_value("select count(*) from incidents")
        sent_count = sender.scrape_count * sender.host_count
        print(f"  {evaluated_count:,} of {sent_count:,} scrapes evaluated; {incident_count} incidents")
        dropped = [
            (sample.labels, sample.value)
            for family in text_string_to_metric_families(self.client.get("/metrics").raise_for_status().text)
            for sample in family.samples
            if "dropped" in family.name and sample.value
        ]
        print(f"  dropped: {dropped or 'nothing'}; 503 responses: {sender.refusal_count}")


@contextmanager
def run_server(command, readiness_path):
    """Run a server in a temporary directory. `PORT` in its command is replaced by a free port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory, open(f"{directory}/log", "w") as log:
        settings = {"ODDHOST_TOKEN": TOKEN, "ODDHOST_DATA": f"{directory}/data", "ODDHOST_PORT": str(port)}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("ODDHOST_")} | settings
        arguments = [argument.replace("PORT", str(port)) for argument in command]
        with subprocess.Popen(arguments, cwd=directory, env=environment, stdout=log, stderr=log) as process:
            try:
                server = ServerProcess(process, port, Path(directory))
                server.wait_until(lambda: server.client.get(readiness_path).is_success)
                yield server
            finally:
                process.kill()


def run_oddhost():
    return run_server([sys.executable, "-m", "oddhost", "serve"], "/healthz")


def run_prometheus():
    flags = ["--config.file=/dev/null", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:PORT"]
    return run_server(["prometheus", *flags, "--web.enable-remote-write-receiver"], "/-/ready")


def warm_up_hosts(server, host_count, scrapes_ago):
    """Send each host's history, starting `scrapes_ago` intervals in the past, and return the sender."""
    start = time.time()
    sender = RemoteWriteSender(server.port, TOKEN, host_count, int(start * 1000) - scrapes_ago * INTERVAL_MS)
    sender.send_history(HISTORY_SCRAPES)
    sender.send_scrape()
    server.wait_until_evaluated(sender)
    warming_count = server.query_value("select count(*) from hosts where records_needed > 0")
    print(
        f"{host_count:,} hosts x {SERIES_PER_HOST} series; history took {time.time() - start:.0f} s;"
        f" {warming_count} still warming up"
    )
    sender.refusal_count = 0
    return sender


def measure_page_latencies(server, host_count, sending):
    """Fetch pages until the future `sending` is done, and return their latencies. Print the lag every 30 s."""
    latencies, lags = defaultdict(list), []
    start = last_printed = time.monotonic()
    for iteration in count():
        host_path = f"/hosts/{format_host_name(iteration * 40 % host_count)}"
        pages = {"/": "/", "/hosts/NAME": host_path, "/metrics": "/metrics"}
        if incident_id := server.query_value("select id from incidents order by random()"):
            pages["/incidents/ID"] = f"/incidents/{incident_id}"
        iteration_start = time.monotonic()
        for page, path in pages.items():
            response = server.client.get(path)
            label = page if response.is_success else f"{page} FAILED ({response.status_code})"
            latencies[label].append(response.elapsed.total_seconds())
            if page == "/metrics":
                lags.append(float(response.raise_for_status().text.split("\noddhost_lag_seconds ")[1].split()[0]))
        if time.monotonic() - last_printed >= 30 or sending.done():
            max_age = time.time() - server.query_value("select min(last_us) from hosts") / 1e6
            last_printed = time.monotonic()
            print(
                f"  {last_printed - start:4.0f} s  lag: median {np.median(lags):.2f} s, max {max(lags):.2f} s;"
                f" stalest host {max_age:.1f} s; peak {server.get_peak_megabytes():.0f} MB"
            )
            lags.clear()
            if sending.done():
                break
        time.sleep(max(iteration_start + 0.5 - time.monotonic(), 0))
    return latencies


def measure_sustained_load(host_count, minutes):
    with run_oddhost() as server, ThreadPoolExecutor(1) as pool:
        sender = warm_up_hosts(server, host_count, HISTORY_SCRAPES + 1)
        # Catch up with the scrapes that became due while the history was sent.
        deadline = time.time() + 300
        while sender.next_scrape_ms + INTERVAL_MS < time.time() * 1000 and time.time() < deadline:
            sender.send_scrape()
        sender.send_scrape()  # ends on schedule, so that the measured scrapes take their full interval
        server.wait_until_evaluated(sender)
        sender.refusal_count = 0  # catching up runs at the peak rate
        scrape_count = max(round(minutes * 60_000 / INTERVAL_MS), 1)
        start, start_cpu_seconds = time.monotonic(), server.get_cpu_seconds()
        sending = pool.submit(lambda: [sender.send_scrape() for _ in range(scrape_count)])
        latencies = measure_page_latencies(server, host_count, sending)
        sending.result()
        server.wait_until_evaluated(sender)
        elapsed = time.monotonic() - start
        cores = (server.get_cpu_seconds() - start_cpu_seconds) / elapsed
        print(f"{scrape_count * host_count * SERIES_PER_HOST / elapsed:,.0f} samples a second for {elapsed:.0f} s")
        print(f"  peak RSS {server.get_peak_megabytes():.0f} MB; {cores:.0%} of a core")
        server.print_totals(sender)
        for page, seconds in latencies.items():
            median, p95 = 1000 * np.percentile(seconds, [50, 95])
            print(f"  {page:14} median {median:4.0f} ms, p95 {p95:4.0f} ms, {len(seconds)} requests")


def measure_peak_rate(name, server, sender, seconds, wait_until_processed):
    """Return the samples per second, timed until the server has processed the last of them."""
    start, start_cpu_seconds, first_scrape = time.monotonic(), server.get_cpu_seconds(), sender.scrape_count
    while time.monotonic() - start < seconds:
        sender.send_scrape()
    wait_until_processed(sender)
    elapsed = time.monotonic() - start
    rate = (sender.scrape_count - first_scrape) * sender.host_count * SERIES_PER_HOST / elapsed
    cores = (server.get_cpu_seconds() - start_cpu_seconds) / elapsed
    megabytes = server.get_peak_megabytes()
    print(f"{name}: {rate:,.0f} samples a second for {elapsed:.0f} s; {cores:.2f} cores; {megabytes:.0f} MB")
    return rate


def compare_peak_rates(host_count, seconds):
    # The sender must never reach the present, where it would wait.
    scrapes_ago = HISTORY_SCRAPES + int(seconds * 5e6 / (host_count * SERIES_PER_HOST))
    with run_oddhost() as server:
        sender = warm_up_hosts(server, host_count, scrapes_ago)
        oddhost_rate = measure_peak_rate("oddhost", server, sender, seconds, server.wait_until_evaluated)
        server.print_totals(sender)
    with run_prometheus() as server:
        sender = RemoteWriteSender(server.port, TOKEN, host_count, int(time.time() * 1000) - scrapes_ago * INTERVAL_MS)
        sender.send_scrape()  # so that Prometheus too has registered the series beforehand
        prometheus_rate = measure_peak_rate("Prometheus", server, sender, seconds, lambda _: None)
    print(f"oddhost reaches {oddhost_rate / prometheus_rate:.2f} of Prometheus's rate")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=2_000)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--peak", action="store_true")
    parser.add_argument("--seconds", type=float, default=30, help="the duration for each server, with --peak")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if options.peak:
        compare_peak_rates(options.hosts, options.seconds)
    else:
        measure_sustained_load(options.hosts, options.minutes)
