"""Inference of a metric's role from its name. Roles decide what is urgent, so an ambiguous name gets none."""

from oddhost.knowledge.metadata import MetricKind, Role
from oddhost.knowledge.names import (
    CACHE_WORDS,
    ERROR_WORDS,
    FRACTION_WORDS,
    HEADROOM_WORDS,
    PROCESS_WORDS,
    SWAP_WORDS,
    TRANSFER_WORDS,
    UNIT_BY_WORD,
    USAGE_WORDS,
    UTILIZATION_WORDS,
    WORDS_BY_SUBSYSTEM,
    ParsedName,
    make_word_set,
)

# Settings, identifiers and points in time measure nothing, and client errors are not the service's.
_NO_ROLE_WORDS = make_word_set(
    "limit limits quota capacity threshold config configured setting settings spec desired allocatable reserved "
    "reservation budget objective slo info version id zone timestamp last created uptime score weight bucket "
    "temperature temp frequency credit credits price cost 4xx"
)
_REQUEST_WORDS = make_word_set(
    "request requests req reqs query queries transaction transactions calls invocations responses"
)
_DEMAND_WORDS = _REQUEST_WORDS | make_word_set("qps rps tps traffic throughput pageviews visits")
_NOT_DEMAND_WORDS = CACHE_WORDS | make_word_set(
    "slow long active current concurrent inflight flight progress running outstanding open size length time age "
    "duration retry retries retried denied aborted cancelled canceled invalid bad unauthorized resource cpu mem memory "
    "pull merge 1xx 3xx multicast broadcast compressed icmp"
)
_SERVICE_WORDS = _REQUEST_WORDS | make_word_set("response resp http rpc grpc api ping")
_STATISTIC_WORDS = make_word_set("avg average mean median max p50 p75 p90 p95 p98 p99 p999")
_QUEUE_WORDS = make_word_set("queue queued backlog pending")
_QUEUE_FLOW_WORDS = make_word_set(
    "processed completed sent received published consumed delivered added enqueued dequeued acked out consumers "
    "workers throughput"
)
_CONTENTION_WORDS = make_word_set("iowait steal stall stalls stalled throttle throttles throttled throttling await")
_RESOURCE_WORDS = make_word_set(
    "gpu pool fd fds filefd handles descriptors threads goroutines connections conns sockets"
)
_OCCUPANCY_WORDS = USAGE_WORDS | HEADROOM_WORDS | UTILIZATION_WORDS | make_word_set("busy active open inuse")
_PLAIN_RESOURCE_WORDS = (
    _RESOURCE_WORDS
    | PROCESS_WORDS
    | FRACTION_WORDS
    | CACHE_WORDS
    | _STATISTIC_WORDS
    | UNIT_BY_WORD.keys()
    | make_word_set("system sys node host user time load working set committed alloc partition volume space")
).union(*WORDS_BY_SUBSYSTEM.values()) - {"cpus", "disks"}


def infer_role(name: ParsedName, kind: MetricKind | None) -> Role | None:
    """Return the role of the metric `name`, or None unless its words leave little doubt."""
    if name.has_any(_NO_ROLE_WORDS):
        return None
    if name.has_any(ERROR_WORDS):
        is_other_loss = name.has_any("loss") and not (name.subsystem == "network" or name.has_any("ping"))
        is_duration = name.has_time_unit and not name.is_per_second  # a timeout setting, or a clock's error
        return None if is_other_loss or is_duration or name.has_any("std standard squared absolute") else "symptom"
    if is_availability(name):
        return "symptom"
    if _is_saturation(name, kind):
        return "saturation"
    if _is_latency(name):
        # A sum of durations rises with the number of requests, too.
        is_sum = kind == "counter" or name.is_rate or name.has_any("sum")
        return None if is_sum else "saturation" if name.subsystem in ("disk", "cpu") else "symptom"
    if name.has_any("max maximum") or name.has_any(_QUEUE_WORDS):
        return None
    if _is_demand(name):
        return "demand"
    return "utilization" if _is_utilization(name, kind) else None


def infer_limit(name: ParsedName) -> float | None:
    """Return the value at which a utilization metric without a capacity is fully used, if its name implies one."""
    is_space = name.subsystem == "disk" and not name.has_any(UTILIZATION_WORDS | {"busy", "idle", "time"})
    # Free memory is low on a healthy host, a process may use many CPUs, and low-priority work yields.
    if name.subsystem == "memory" or is_space or name.has_any(PROCESS_WORDS | CACHE_WORDS | {"nice"}):
        return None
    if name.has_any(HEADROOM_WORDS):
        return 0.0 if name.full_scale or name.subsystem == "cpu" else None
    return name.full_scale


def is_availability(name: ParsedName) -> bool:
    """Return whether the metric is the share of requests or probes that succeed."""
    is_share = name.full_scale is not None or name.has_any("probe") or (name.is_rate and not name.is_per_second)
    is_success = name.has_any("success") and is_share and not name.has_any("total")
    return (is_success or name.has_any("availability apdex") or name.words == ["up"]) and not name.has_any(ERROR_WORDS)


def _is_saturation(name: ParsedName, kind: MetricKind | None) -> bool:
    if name.has_any(_CONTENTION_WORDS) or name.is_load_average or name.has_any("lag behind majflt pgmajfault"):
        return True
    if name.has_any("pressure psi"):
        return name.subsystem is not None or name.has_any("some full")
    if name.has_any(SWAP_WORDS):
        return name.has_any("in out") and not name.has_any(USAGE_WORDS | HEADROOM_WORDS)
    if name.has_any(_QUEUE_WORDS):
        is_flow = kind == "counter" or name.is_rate or name.has_any(_QUEUE_FLOW_WORDS)
        return not is_flow and (
            name.has_time_unit or (not name.has_any("max maximum") and not name.has_any(HEADROOM_WORDS))
        )
    if name.has_any("wait waits waiting blocked"):  # a socket in TIME_WAIT and a waiting thread are idle
        return name.subsystem in ("cpu", "disk") or name.has_any("lock locks procs processes pool")
    return {"age", "oldest"} <= name.word_set or {"major", "faults"} <= name.word_set


def _is_latency(name: ParsedName) -> bool:
    if name.has_byte_unit or name.full_scale:
        return False
    if name.has_any("latency latencies rtt ttfb"):
        return True
    is_duration = name.has_time_unit or name.has_any("duration time")
    subject_words = name.word_set - _STATISTIC_WORDS - UNIT_BY_WORD.keys()
    is_bare_statistic = subject_words <= {"duration"} and name.has_any("duration p90 p95 p98 p99 p999")
    return is_bare_statistic or (is_duration and name.has_any(_SERVICE_WORDS) and name.subsystem != "cpu")


def _is_demand(name: ParsedName) -> bool:
    # Disk I/O is no demand: a runaway job's I/O must not explain its CPU use, and I/O may stop without an outage.
    if name.subsystem in ("cpu", "memory", "disk") or name.has_any("volume"):
        return False
    if name.has_any(_NOT_DEMAND_WORDS | _OCCUPANCY_WORDS) or name.has_time_unit or name.full_scale:
        return False
    is_traffic = name.has_any("in out rx tx recv receive received sent transmit transmitted")
    is_traffic |= name.has_any("packets pkts bps kbps mbps gbps pps") or name.has_byte_unit
    return name.has_any(_DEMAND_WORDS) or (name.subsystem == "network" and is_traffic)


def _is_utilization(name: ParsedName, kind: MetricKind | None) -> bool:
    if name.subsystem == "disk" and name.has_any(TRANSFER_WORDS):
        return True
    if name.words == ["load"]:
        return False
    is_resource = name.subsystem in ("cpu", "memory", "disk") or name.has_any(_RESOURCE_WORDS)
    if name.has_any(UTILIZATION_WORDS) or (is_resource and name.has_any(_OCCUPANCY_WORDS)):
        return True
    # `mem_total` is a size, whereas `cpu_seconds_total` and `cpu_total_pct` are use.
    is_total_use = name.subsystem == "cpu" and (kind == "counter" or name.full_scale is not None)
    return is_resource and name.word_set - ({"total"} if is_total_use else set()) <= _PLAIN_RESOURCE_WORDS
