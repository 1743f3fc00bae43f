"""A real Prometheus server, and generated history for it."""

import json
import ssl
import subprocess
import time
from contextlib import ExitStack

import httpx
import numpy as np

from tests.servers import EMPTY_SSL_CONTEXT, find_free_port, run_process, wait_until

USER, PASSWORD = "reader", "s3cret-word"
_PASSWORD_HASH = "$2b$04$DtPCC2RpmZVHNNSV6n7UxesNVWIyGq/3.97I803AuEkDKCuk.Gc0."
HOUR, DAY = 3_600, 86_400
_EDGE_CASE_LABELS = 'job="edge"'


class PrometheusServer(ExitStack):
    def __init__(self, program, directory, *flags, targets=(), secure=False):
        super().__init__()
        self.program, self.directory, self.flags = program, directory, flags
        self.address = f"127.0.0.1:{find_free_port()}"
        self.url = f"http{'s' * secure}://{self.address}"
        self.ca_file = directory / "cert.pem" if secure else None
        job = {"job_name": "node", "scrape_interval": "1s", "static_configs": [{"targets": list(targets)}]}
        (directory / "config.yml").write_text(json.dumps({"scrape_configs": [job]}))
        (directory / "web.yml").write_text(json.dumps(self._create_secure_web_config() if secure else {}))

    def _create_secure_web_config(self):
        arguments = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        command = [self.program("openssl"), *arguments.split(), "-keyout", "key.pem", "-out", "cert.pem"]
        subprocess.run(command, cwd=self.directory, check=True, capture_output=True)
        tls = {"cert_file": "cert.pem", "key_file": "key.pem"}
        return {"tls_server_config": tls, "basic_auth_users": {USER: _PASSWORD_HASH}}

    def load(self, series):
        """Write `series`, which maps each name with its labels to times and values, to the storage directory."""
        with (self.directory / "history").open("w") as file:
            for name, (times, values) in series.items():
                file.writelines(f"{name} {value} {timestamp}\n" for timestamp, value in zip(times, values, strict=True))
            file.write("# EOF\n")
        command = "tsdb create-blocks-from --max-block-duration=200h openmetrics history data"
        subprocess.run(
            [self.program("promtool"), *command.split()], cwd=self.directory, check=True, capture_output=True
        )
        return self

    def start(self):
        flags = f"--config.file=config.yml --web.config.file=web.yml --web.listen-address={self.address}".split()
        command = [self.program("prometheus"), *flags, "--storage.tsdb.path=data", *self.flags]
        self.enter_context(run_process(command, cwd=self.directory))
        ssl_context = ssl.create_default_context(cafile=self.ca_file) if self.ca_file else EMPTY_SSL_CONTEXT
        options = {"auth": (USER, PASSWORD), "verify": ssl_context}
        wait_until(
            lambda: httpx.get(f"{self.url}/-/ready", **options).is_success, ignored_exceptions=httpx.TransportError
        )
        return self


def make_node_series(host, times, user=0.2, received=2048.0, labels='job="node"'):
    """Generate the series of a host with two CPUs. `user` is a fraction of CPU time; `received` is bytes per second."""
    seconds, ones = np.diff(times, prepend=times[0] - 1), np.ones(len(times))
    series = {
        ("node_load1", ""): 2 * user * ones,
        ("node_memory_MemTotal_bytes", ""): 8e9 * ones,
        ("node_memory_MemAvailable_bytes", ""): 6e9 * ones,
        ("node_memory_SwapTotal_bytes", ""): 0 * ones,
        ("node_memory_SwapFree_bytes", ""): 0 * ones,
    }
    for cpu in "01":
        for mode, fraction in {"user": user, "idle": 1 - user}.items():
            series["node_cpu_seconds_total", f',cpu="{cpu}",mode="{mode}"'] = np.cumsum(fraction * seconds)
    for interface in ("eth0", "lo"):
        series["node_network_receive_bytes_total", f',device="{interface}"'] = np.cumsum(received * seconds)
    return {
        f'{name}{{instance="{host}",{labels}{extra_labels}}}': (times, values)
        for (name, extra_labels), values in series.items()
    }


class FleetHistory:
    """Two days of two hosts, scraped each minute, with a CPU fault on one; and one hour of edge-case hosts."""

    def __init__(self):
        self.end = int(time.time()) // 60 * 60 - 60
        self.fault = (self.end - 5 * HOUR, self.end - 5 * HOUR + 1_200)
        self.edge_case_end = self.end - 12 * HOUR
        times, rng = np.arange(self.end - 2 * DAY, self.end + 1, 60) - 7, np.random.default_rng(0)
        normal, faulty = 0.2 + 0.01 * rng.standard_normal((2, len(times)))
        faulty[(times > self.fault[0]) & (times <= self.fault[1])] = 0.95
        self.series = make_node_series("web-1", times, faulty) | make_node_series("web-2", times, normal)
        for interval in (1, 15, 60):
            times = np.arange(self.edge_case_end - HOUR, self.edge_case_end + 1, interval)
            self.series |= make_node_series(
                f"every-{interval}", times, labels='job="edge",rack="r1"' if interval == 1 else _EDGE_CASE_LABELS
            )
        self.series |= make_node_series("every-60", times, labels='job="edge",replica="second"')
        rebooted = (
            make_node_series("rebooted", times[:30], labels=_EDGE_CASE_LABELS),
            make_node_series("rebooted", times[30:], labels=_EDGE_CASE_LABELS),
        )
        self.series |= {name: (times, np.append(rebooted[0][name][1], rebooted[1][name][1])) for name in rebooted[0]}
        for queue in ("mail", "print"):
            self.series[f'waiting{{instance="app",job="app",queue="{queue}"}}'] = (times, np.full(len(times), 3.0))
        self.series['up{instance="app",job="app"}'] = (times, np.ones(len(times)))
