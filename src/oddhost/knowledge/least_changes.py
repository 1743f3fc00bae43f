"""Inference of the least change that matters. Where the built-in table has the same quantity, its value is used."""

from oddhost.knowledge.metadata import ACTIVITY_FRACTION, LEVEL_FRACTION, MetricKind, Role
from oddhost.knowledge.names import (
    CACHE_WORDS,
    ERROR_WORDS,
    PROCESS_WORDS,
    SWAP_WORDS,
    TRANSFER_WORDS,
    UTILIZATION_WORDS,
    ParsedName,
)
from oddhost.knowledge.roles import is_availability
from oddhost.knowledge.table import get_least_change
from oddhost.knowledge.units import BYTES_PER_UNIT, SECONDS_PER_UNIT

# Quantities that the table lacks.
_PROCESS_MEMORY_BYTES = 2**20
_LATENCY_SECONDS = 1e-3
_LAG_SECONDS = 1.0
_ERROR_PERCENTAGE_POINTS = 0.1  # the whole budget of a 99.9% objective

_BYTES_PER_BIT_UNIT = {"bits": 1 / 8, "bps": 1 / 8, "kbps": 1e3 / 8, "mbps": 1e6 / 8, "gbps": 1e9 / 8}


def infer_least_change(name: ParsedName, kind: MetricKind | None, role: Role | None) -> float:
    """Return the least change in the unit of the metric `name`, or 0 if its unit or quantity is unknown."""
    is_flow = name.is_per_second or kind == "counter"
    if name.full_scale:
        return _infer_percentage_points(name, role) * name.full_scale / 100
    if name.has_byte_unit:
        return _infer_bytes(name, is_flow) / BYTES_PER_UNIT[name.unit]
    if name.has_time_unit:
        return _infer_seconds(name, role, is_flow) / SECONDS_PER_UNIT[name.unit]
    if name.is_load_average and not name.has_any("norm per percpu"):
        return get_least_change("load.ldavg-1")
    if name.subsystem == "disk" and role == "utilization" and name.has_any("iops ops tps reads writes"):
        return get_least_change("io.tps")
    if name.subsystem == "disk" and role == "saturation" and name.has_any("queue"):
        return get_least_change("disk.aqu-sz")
    if name.subsystem == "network" and role == "demand":
        for word, byte_count in _BYTES_PER_BIT_UNIT.items():
            if name.has_any(word):
                return get_least_change("net.rxkB/s") / byte_count
        return get_least_change("net.rxpck/s") if name.has_any("packets pkts pps") else 0.0
    if name.subsystem == "network" and name.has_any(ERROR_WORDS) and is_flow:
        return get_least_change("net.rxerr/s")
    return get_least_change("tasks.cswch/s") if name.has_any("cswch ctxt switches interrupts intr") else 0.0


def infer_relative_least_change(name: ParsedName, kind: MetricKind | None, role: Role | None) -> float:
    """Return the least change as a fraction of the metric's level, or 0 if the name says nothing about it."""
    if is_availability(name) or (name.full_scale and role != "symptom"):
        return 0.0
    if role is None and name.subsystem is None and not (name.has_byte_unit or name.is_per_second):
        return 0.0
    if role is None and name.has_any("time timestamp uptime seconds temperature temp"):  # 0 is arbitrary
        return 0.0
    is_flow = name.is_rate or kind == "counter" or name.has_any(TRANSFER_WORDS | CACHE_WORDS)
    is_level = role in (None, "utilization") and not is_flow and name.subsystem != "cpu"
    return LEVEL_FRACTION if is_level else ACTIVITY_FRACTION


def _infer_percentage_points(name: ParsedName, role: Role | None) -> float:
    if role == "symptom":
        return _ERROR_PERCENTAGE_POINTS
    is_busy_time = name.has_any(UTILIZATION_WORDS | {"busy", "idle", "time"}) and not name.has_any("space")
    if role == "saturation" or name.subsystem == "cpu" or (name.has_any("gpu") and name.subsystem is None):
        return get_least_change("cpu.%user")
    if name.subsystem == "disk":
        return get_least_change("disk.%util" if is_busy_time else "fs.%fsused")
    if name.subsystem == "network":
        return get_least_change("%ifutil")
    if name.has_any(SWAP_WORDS):
        return get_least_change("swap.%swpused")
    # A ratio of anything else need not run from 0 to 1.
    return get_least_change("memory.%memused") if role or name.unit == "%" else 0.0


def _infer_bytes(name: ParsedName, is_flow: bool) -> float:
    if name.subsystem == "network":
        return get_least_change("net.rxkB/s")
    if name.subsystem == "disk":
        is_transfer = is_flow or name.has_any(TRANSFER_WORDS)
        return get_least_change("disk.rkB/s" if is_transfer else "node_filesystem_avail_bytes")
    if name.subsystem != "memory":
        return 0.0
    if is_flow or name.has_any(PROCESS_WORDS | TRANSFER_WORDS):
        return _PROCESS_MEMORY_BYTES
    if name.has_any(SWAP_WORDS):
        return get_least_change("swap.kbswpused")
    return get_least_change("memory.kbmemfree" if name.has_any(CACHE_WORDS | {"free"}) else "memory.kbmemused")


def _infer_seconds(name: ParsedName, role: Role | None, is_flow: bool) -> float:
    if is_flow:  # seconds per second are a fraction of the time
        return get_least_change("node_cpu_seconds_total") if role else 0.0
    if role == "saturation" and name.has_any("lag behind age"):
        return _LAG_SECONDS
    if role == "saturation" and name.subsystem == "disk":
        return get_least_change("disk.await")
    return _LATENCY_SECONDS if role else 0.0
