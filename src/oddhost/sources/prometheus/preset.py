"""Rules that derive host metrics from node_exporter's series, for both remote write and the generated PromQL.

The metrics have sysstat's names and units, so the same metadata applies to them whatever their source.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

PSEUDO_DISKS = {"device": "(loop|ram|zram|fd|sr|nbd)[0-9]+"}
VIRTUAL_INTERFACES = {
    "device": "lo|nodelocaldns|(eni|gke)[0-9a-f]{11}"
    "|(veth|docker|podman|br-|virbr|vnet|tap|cali|cilium_|cni|azv|flannel|kube-ipvs|lxc|ifb|dummy).*"
}
PSEUDO_FILESYSTEMS = {
    "fstype": "tmpfs|devtmpfs|ramfs|rootfs|overlay|squashfs|iso9660|nsfs|autofs|efivarfs|fuse[.](lxcfs|portal|gvfs.*)",
    "mountpoint": "/(dev|proc|sys|run|snap|var/lib/(docker|kubelet|containers))/.*",
}


@dataclass(frozen=True)
class SeriesTerm:
    """The sum of a host's series of one name, or of their rates per second if `is_rate`.

    `include` and `exclude` map label names to regular expressions, which must match the whole value.
    """

    series: str
    is_rate: bool = False
    include: Mapping[str, str] = field(default_factory=dict)
    exclude: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class MetricRule:
    """A metric equal to scale * term, to scale * term / divisor, or with `complement` to scale * (1 - term / divisor).

    With `group_by`, there is one metric for each value of that label, which replaces `{}` in the name.
    If the divisor is zero the metric is zero, as in sysstat for an idle disk or a host without swap.
    """

    name: str
    term: SeriesTerm
    divisor: SeriesTerm | None = None
    scale: float = 1.0
    complement: bool = False
    group_by: str | None = None

    def format_name(self, labels: Mapping[str, str]) -> str:
        """Return the name of the metric to which a series with these labels contributes."""
        return self.name.replace("{}", labels.get(self.group_by, "")) if self.group_by else self.name


def _make_cpu_rule(name: str, modes: str) -> MetricRule:
    series = "node_cpu_seconds_total"
    term = SeriesTerm(series, is_rate=True, include={"mode": modes})
    return MetricRule(f"cpu.{name}", term, SeriesTerm(series, is_rate=True), scale=100)


def _make_rate_rule(name: str, series: str, scale: float = 1.0) -> MetricRule:
    return MetricRule(name, SeriesTerm(series, is_rate=True), scale=scale)


def _make_memory_usage_rule(name: str, free: str, total: str) -> MetricRule:
    term, divisor = (SeriesTerm(f"node_memory_{gauge}_bytes") for gauge in (free, total))
    return MetricRule(name, term, divisor, scale=100, complement=True)


def _make_disk_rule(name: str, counter: str, scale: float = 1.0, divisor_counter: str | None = None) -> MetricRule:
    def make_term(counter: str) -> SeriesTerm:
        return SeriesTerm(f"node_disk_{counter}_total", is_rate=True, exclude=PSEUDO_DISKS)

    divisor = make_term(divisor_counter) if divisor_counter else None
    return MetricRule(f"disk[{{}}].{name}", make_term(counter), divisor, scale=scale, group_by="device")


def _make_filesystem_usage_rule(name: str, free: str, total: str) -> MetricRule:
    term, divisor = (SeriesTerm(f"node_filesystem_{gauge}", exclude=PSEUDO_FILESYSTEMS) for gauge in (free, total))
    return MetricRule(f"fs[{{}}].{name}", term, divisor, scale=100, complement=True, group_by="mountpoint")


def _make_interface_rule(name: str, counter: str, scale: float = 1.0) -> MetricRule:
    term = SeriesTerm(f"node_network_{counter}_total", is_rate=True, exclude=VIRTUAL_INTERFACES)
    return MetricRule(f"net[{{}}].{name}", term, scale=scale, group_by="device")


NODE_EXPORTER_RULES = (
    _make_cpu_rule("%user", "user|nice"),
    _make_cpu_rule("%system", "system|irq|softirq"),
    _make_cpu_rule("%iowait", "iowait"),
    _make_cpu_rule("%steal", "steal"),
    MetricRule("load.runq-sz", SeriesTerm("node_procs_running")),
    MetricRule("load.ldavg-1", SeriesTerm("node_load1")),
    MetricRule("load.blocked", SeriesTerm("node_procs_blocked")),
    _make_rate_rule("tasks.proc/s", "node_forks_total"),
    _make_rate_rule("tasks.cswch/s", "node_context_switches_total"),
    _make_rate_rule("pressure.%scpu", "node_pressure_cpu_waiting_seconds_total", 100),
    _make_rate_rule("pressure.%sio", "node_pressure_io_waiting_seconds_total", 100),
    _make_rate_rule("pressure.%smem", "node_pressure_memory_waiting_seconds_total", 100),
    _make_memory_usage_rule("memory.%memused", "MemAvailable", "MemTotal"),
    _make_rate_rule("memory.oomkill/s", "node_vmstat_oom_kill"),
    _make_memory_usage_rule("swap.%swpused", "SwapFree", "SwapTotal"),
    _make_rate_rule("swap.pswpin/s", "node_vmstat_pswpin"),
    _make_rate_rule("swap.pswpout/s", "node_vmstat_pswpout"),
    _make_rate_rule("paging.fault/s", "node_vmstat_pgfault"),
    _make_rate_rule("paging.majflt/s", "node_vmstat_pgmajfault"),
    _make_disk_rule("r/s", "reads_completed"),
    _make_disk_rule("w/s", "writes_completed"),
    _make_disk_rule("rkB/s", "read_bytes", 1 / 1024),
    _make_disk_rule("wkB/s", "written_bytes", 1 / 1024),
    _make_disk_rule("r_await", "read_time_seconds", 1000, "reads_completed"),
    _make_disk_rule("w_await", "write_time_seconds", 1000, "writes_completed"),
    _make_disk_rule("%util", "io_time_seconds", 100),
    _make_filesystem_usage_rule("%fsused", "free_bytes", "size_bytes"),
    _make_filesystem_usage_rule("%Iused", "files_free", "files"),
    MetricRule("kernel.file-nr", SeriesTerm("node_filefd_allocated")),
    _make_interface_rule("rxkB/s", "receive_bytes", 1 / 1024),
    _make_interface_rule("txkB/s", "transmit_bytes", 1 / 1024),
    _make_interface_rule("rxerr/s", "receive_errs"),
    _make_interface_rule("txerr/s", "transmit_errs"),
    _make_interface_rule("rxdrop/s", "receive_drop"),
    _make_interface_rule("txdrop/s", "transmit_drop"),
    MetricRule("sockets.tcpsck", SeriesTerm("node_sockstat_TCP_inuse")),
    _make_rate_rule("tcp.retrans/s", "node_netstat_Tcp_RetransSegs"),
)
