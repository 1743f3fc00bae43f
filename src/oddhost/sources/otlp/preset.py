"""Map OpenTelemetry's host metrics to the names that node_exporter's get, and omit the same pseudo devices."""

import math
import re
from collections.abc import Mapping

from oddhost.sources.prometheus.preset import (
    PSEUDO_DISKS,
    PSEUDO_FILESYSTEMS,
    VIRTUAL_INTERFACES,
    MetricRule,
    SeriesTerm,
)
from oddhost.sources.series import RuleIndex, SeriesMapping, make_direct_mapping

# Senders follow different versions of the semantic conventions.
_ATTRIBUTE_ALIASES = {
    "cpu.mode": "state",
    "system.memory.state": "state",
    "system.filesystem.state": "state",
    "disk.io.direction": "direction",
    "network.io.direction": "direction",
    "system.device": "device",
    "network.interface.name": "device",
    "system.filesystem.mountpoint": "mountpoint",
    "system.filesystem.type": "fstype",
    "type": "fstype",
}
# node_exporter omits partitions itself, since their I/O is part of their disk's.
_PARTITIONS = "(h|s|v|xv)d[a-z]+[0-9]+|(nvme[0-9]+n|mmcblk|md|loop|nbd)[0-9]+p[0-9]+"
# By the prefix of a series name: the attribute values that exclude it.
_PSEUDO_DEVICES = {
    "system.disk.": {"device": f"{PSEUDO_DISKS['device']}|{_PARTITIONS}"},
    "system.network.": VIRTUAL_INTERFACES,
    "system.filesystem.": PSEUDO_FILESYSTEMS,
}

MEMORY_USAGE_SERIES = "system.memory.usage"
_MEMORY_PERCENT, _MEMORY_USED_KB = "memory.%memused", "memory.kbmemused"
_MEMORY_UTILIZATION, _MEMORY_LIMIT = "system.memory.utilization", "system.memory.limit"
_MEMORY_AVAILABLE = ("system.linux.memory.available", "system.memory.linux.available")
MEMORY_TOTAL_SERIES = frozenset({_MEMORY_UTILIZATION, _MEMORY_LIMIT, *_MEMORY_AVAILABLE})
"""The series from which the total memory follows."""
_FIRST_VERSION_WITH_OVERLAP = (0, 137)
_SCRAPER_PATTERN = re.compile(
    r"(process)[.]|system[.](?:linux[.])?(cpu[.]load_average|cpu|memory|disk|filesystem|network|paging|processes)[.]"
)


def _make_cpu_rule(name: str, states: str) -> MetricRule:
    term = SeriesTerm("system.cpu.time", is_rate=True, include={"state": states})
    # Guest time is already included in user time.
    total = SeriesTerm("system.cpu.time", is_rate=True, exclude={"state": "guest.*"})
    return MetricRule(f"cpu.{name}", term, total, scale=100)


def _make_device_rule(activity: str, name: str, series: str, direction: str = ".*", scale: float = 1.0) -> MetricRule:
    term = SeriesTerm(f"system.{series}", is_rate=True, include={"direction": direction})
    return MetricRule(f"{activity}[{{}}].{name}", term, scale=scale, group_by="device")


HOST_METRICS_RULES = (
    _make_cpu_rule("%user", "user|nice"),
    _make_cpu_rule("%system", "system|interrupt|irq|softirq"),
    _make_cpu_rule("%iowait", "wait|iowait"),
    _make_cpu_rule("%steal", "steal"),
    MetricRule("load.ldavg-1", SeriesTerm("system.cpu.load_average.1m")),
    MetricRule(_MEMORY_USED_KB, SeriesTerm(MEMORY_USAGE_SERIES, include={"state": "used"}), scale=1 / 1024),
    MetricRule(
        _MEMORY_PERCENT,
        SeriesTerm(MEMORY_USAGE_SERIES, include={"state": "used"}),
        SeriesTerm(MEMORY_USAGE_SERIES, include={"state": "used|free|cached|buffered|buffers|inactive"}),
        scale=100,
    ),
    MetricRule(
        "fs[{}].%fsused",
        SeriesTerm("system.filesystem.usage", include={"state": "used"}),
        SeriesTerm("system.filesystem.usage"),
        scale=100,
        group_by="mountpoint",
    ),
    _make_device_rule("disk", "r/s", "disk.operations", "read"),
    _make_device_rule("disk", "w/s", "disk.operations", "write"),
    _make_device_rule("disk", "rkB/s", "disk.io", "read", 1 / 1024),
    _make_device_rule("disk", "wkB/s", "disk.io", "write", 1 / 1024),
    _make_device_rule("disk", "%util", "disk.io_time", scale=100),
    _make_device_rule("net", "rxkB/s", "network.io", "receive", 1 / 1024),
    _make_device_rule("net", "txkB/s", "network.io", "transmit", 1 / 1024),
    _make_device_rule("net", "rxerr/s", "network.errors", "receive"),
    _make_device_rule("net", "txerr/s", "network.errors", "transmit"),
    _make_device_rule("net", "rxdrop/s", "network.dropped", "receive"),
    _make_device_rule("net", "txdrop/s", "network.dropped", "transmit"),
)
_RULE_INDEX = RuleIndex(HOST_METRICS_RULES)


def map_series(
    name: str, attributes: Mapping[str, str], *, is_rate: bool, has_memory_overlap: bool
) -> tuple[SeriesMapping, ...]:
    """Return the contributions of a series to its host's metrics. A pseudo device has none."""
    labels = {_ATTRIBUTE_ALIASES.get(key, key): value for key, value in attributes.items()}
    for prefix, patterns in _PSEUDO_DEVICES.items():
        if name.startswith(prefix) and any(re.fullmatch(patterns[key], labels.get(key, "")) for key in patterns):
            return ()
    if name not in _RULE_INDEX:
        return (make_direct_mapping(name, attributes, is_rate=is_rate),)
    mappings = _RULE_INDEX.get_mappings(name, labels)
    return tuple(mapping for mapping in mappings if not (has_memory_overlap and mapping.metric == _MEMORY_PERCENT))


def get_scraper_name(metric_name: str) -> str:
    """Return the group of host metrics that is collected at one interval, or "" for any other metric."""
    match = _SCRAPER_PATTERN.match(metric_name)
    return (match[1] or match[2]) if match else ""


def is_process_scraper(resource: Mapping[str, str], scope_name: str) -> bool:
    """Return whether a resource is one of the Collector's for every process, and not an application's own."""
    is_from_sdk = "telemetry.sdk.name" in resource and not _is_host_metrics_scope(scope_name)
    return "process.pid" in resource and not is_from_sdk


def has_memory_overlap(resource: Mapping[str, str], scope_name: str, scope_version: str) -> bool:
    """Return whether the sender's memory states overlap, so that their sum is not the total.

    From 0.137 the Collector reports Linux's `used` as total less available, which includes the part of `cached` that
    cannot be reclaimed. A version that is not the Collector's own numbering is assumed to be recent.
    """
    if not (_is_host_metrics_scope(scope_name) and resource.get("os.type", "linux") == "linux"):
        return False
    match = re.match(r"v?([0-9]{1,9})[.]([0-9]{1,9})", scope_version)
    return not match or (int(match[1]), int(match[2])) >= _FIRST_VERSION_WITH_OVERLAP


def derive_memory_usage(values: dict[str, float]) -> None:
    """Set `memory.%memused` in the values of a record from the best source that it has.

    `memory.kbmemused` stays only if there is none, so that memory is still evaluated.
    """
    used_bytes = 1024 * values.get(_MEMORY_USED_KB, math.nan)
    fractions = [values.get(f"{_MEMORY_UTILIZATION}[{key}=used]", math.nan) for key in ("state", "system.memory.state")]
    totals = [values.get(_MEMORY_LIMIT, math.nan)]
    if _MEMORY_PERCENT not in values:  # only with overlapping states is `used` the complement of available memory
        totals += (used_bytes + values.get(name, math.nan) for name in _MEMORY_AVAILABLE)
    fractions += (used_bytes / total for total in totals if total > 0)
    if (fraction := next((fraction for fraction in fractions if 0 <= fraction <= 1), None)) is not None:
        values[_MEMORY_PERCENT] = 100 * fraction
    if _MEMORY_PERCENT in values:
        values.pop(_MEMORY_USED_KB, None)


def _is_host_metrics_scope(scope_name: str) -> bool:
    return "hostmetricsreceiver" in scope_name
