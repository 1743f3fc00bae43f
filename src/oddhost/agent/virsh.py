"""The resource usage of each virtual machine on this host, from `virsh domstats` over a read-only connection."""

import os
import re
import subprocess
import time
from pathlib import Path

from oddhost.agent.log import DeduplicatingLogger, LogFunction
from oddhost.agent.process import build_child_environment, decode_output
from oddhost.sources.sysstat.activities import format_metric_name

DomainStats = dict[str, float]

_SYSTEM_SOCKETS = (Path("/run/libvirt/libvirt-sock-ro"), Path("/run/libvirt/virtqemud-sock-ro"))
# Without --nowait, one domain that is migrating blocks the statistics of all.
_DOMSTATS_ARGUMENTS = "domstats --raw --nowait --list-active --state --cpu-total --balloon --vcpu --interface --block"
_MAX_TIMEOUT_SECONDS = 3
_MAX_TIMEOUT_FRACTION = 0.8  # of the interval
_DEVICE_KEY = re.compile(r"(block|net|vcpu)\.(\d+)\.(.+)")
_STATE_RUNNING = 1
# libvirt's times are in nanoseconds.
_NANOSECONDS_PER_MILLISECOND = 1e6
_NANOSECONDS_PER_PERCENT_SECOND = 1e7
_GAUGE_COLUMNS = {"vcpus": "vcpu.current", "kbmem": "balloon.current", "kbrss": "balloon.rss"}
# For each column, the counters to sum over a domain's devices, and the size of the column's unit.
_RATE_COLUMNS = {
    "tps": (("block.rd.reqs", "block.wr.reqs"), 1),
    "rkB/s": (("block.rd.bytes",), 1024),
    "wkB/s": (("block.wr.bytes",), 1024),
    "rxpck/s": (("net.rx.pkts",), 1),
    "txpck/s": (("net.tx.pkts",), 1),
    "rxkB/s": (("net.rx.bytes",), 1024),
    "txkB/s": (("net.tx.bytes",), 1024),
}


class VmCollector:
    """Collects the metrics of the active domains at the libvirt `uri`.

    If `uri` is None, the system's libvirt is queried whenever its socket exists, so it may start after the agent.
    """

    def __init__(self, uri: str | None, interval_seconds: int, log: LogFunction) -> None:
        self._uri = uri
        self._timeout_seconds = min(_MAX_TIMEOUT_FRACTION * interval_seconds, _MAX_TIMEOUT_SECONDS)
        self._failure_logger = DeduplicatingLogger(log, "libvirt responds again.")
        self._last_stats: dict[str, DomainStats] = {}
        self._last_query_time = 0.0
        self.collect_metrics()  # Reads the counters from which the first rates are computed.

    def collect_metrics(self) -> dict[str, float]:
        """Query libvirt, and return each domain's gauges and its rates since the last call."""
        previous_stats, self._last_stats = self._last_stats, parse_domstats(self._run_domstats())
        now = time.monotonic()
        elapsed_seconds, self._last_query_time = now - self._last_query_time, now
        host_cpu_count = os.cpu_count() or 1
        metrics: dict[str, float] = {}
        for domain, stats in self._last_stats.items():
            columns = compute_vm_metrics(previous_stats.get(domain, {}), stats, elapsed_seconds, host_cpu_count)
            metrics |= {format_metric_name("vm", domain, column): round(value, 2) for column, value in columns.items()}
        return metrics

    def _run_domstats(self) -> str:
        """Return the output of virsh, or an empty string if libvirt is absent or fails."""
        if self._uri is None and not any(map(os.path.exists, _SYSTEM_SOCKETS)):
            return ""
        command = ["virsh", "--readonly", f"--connect={self._uri or 'qemu:///system'}", *_DOMSTATS_ARGUMENTS.split()]
        try:
            result = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=build_child_environment(),
                timeout=self._timeout_seconds,
                start_new_session=True,
            )
        except subprocess.TimeoutExpired:
            cause = f"libvirt timed out after {self._timeout_seconds:.1f} s"
        except OSError as error:
            cause = f"virsh: {error.strerror}"
        else:
            if result.returncode == 0:
                self._failure_logger.report_success()
                return decode_output(result.stdout)
            last_error_line = decode_output(result.stderr).strip().rpartition("\n")[2].removeprefix("error: ")
            cause = last_error_line or f"virsh ended with status {result.returncode}"
        self._failure_logger.report_failure(f"cannot collect VM metrics: {cause}")
        return ""


def parse_domstats(output: str) -> dict[str, DomainStats]:
    """Return the numeric statistics of each domain.

    Devices are keyed by name, as in `block.rd.bytes vda`, because hot-plugging renumbers them.
    """
    domains: dict[str, dict[str, str]] = {}
    fields: dict[str, str] = {}
    for line in output.split("\n"):
        if line.startswith("Domain: '"):
            fields = domains.setdefault(line.removeprefix("Domain: '").removesuffix("'"), {})
        elif "=" in line:
            key, _, value = line.strip().partition("=")
            fields[key] = value
    return {
        domain: {_replace_device_index(key, fields): float(value) for key, value in fields.items() if value.isdecimal()}
        for domain, fields in domains.items()
    }


def _replace_device_index(key: str, fields: dict[str, str]) -> str:
    if not (match := _DEVICE_KEY.fullmatch(key)):
        return key
    device_type, index, field = match.groups()
    return f"{device_type}.{field} {fields.get(f'{device_type}.{index}.name', index)}"


def compute_vm_metrics(
    previous: DomainStats, current: DomainStats, elapsed_seconds: float, host_cpu_count: int
) -> dict[str, float]:
    """Return one domain's metrics by column. A rate is omitted if its counter is missing or has been reset."""
    metrics = {column: current[key] for column, key in _GAUGE_COLUMNS.items() if key in current}
    if "state.state" in current:
        metrics["running"] = float(current["state.state"] == _STATE_RUNNING)
    if current.get("cpu.time", 0) < previous.get("cpu.time", 0):  # The domain has restarted.
        return metrics
    deltas_by_counter: dict[str, list[float]] = {}
    for key in current.keys() & previous.keys():
        deltas_by_counter.setdefault(key.partition(" ")[0], []).append(current[key] - previous[key])

    def compute_rate(*counters: str) -> float | None:
        deltas = [delta for counter in counters for delta in deltas_by_counter.get(counter, ())]
        return sum(deltas) / elapsed_seconds if deltas and min(deltas) >= 0 else None

    if (cpu_rate := compute_rate("cpu.time")) is not None:
        metrics["%cpu"] = cpu_rate / _NANOSECONDS_PER_PERCENT_SECOND / host_cpu_count
    if (delay_rate := compute_rate("vcpu.delay")) is not None:
        metrics["%steal"] = delay_rate / _NANOSECONDS_PER_PERCENT_SECOND / len(deltas_by_counter["vcpu.delay"])
    for column, (counters, unit_size) in _RATE_COLUMNS.items():
        if (rate := compute_rate(*counters)) is not None:
            metrics[column] = rate / unit_size
    if "tps" in metrics and (wait_rate := compute_rate("block.rd.times", "block.wr.times")) is not None:
        metrics["await"] = wait_rate / _NANOSECONDS_PER_MILLISECOND / metrics["tps"] if metrics["tps"] else 0.0
    return metrics
