"""How a metric relates to a workload, for placement: contention, errors, throughput, headroom, or the demand of a VM.

These match substrings of the name, whereas `inference` matches whole words, because they must also cover the
abbreviated columns of the built-in table, such as `rxerr/s` and `kbavail`.
"""

import re
from typing import NamedTuple

from oddhost.knowledge.lookup import Knowledge, get_default_metadata

_CONTENTION = re.compile(
    r"steal|wait|stall|pressure|latency|blocked|aqu-sz|%util|io_time|err|drop|retrans|pswp|oom[_k]", re.I
)
_ERRORS = re.compile(r"err|drop|fail|oom[_k]|corrupt|ecc|edac", re.I)
_NETWORK_TRAFFIC = re.compile(r"[rt]x(pck|kB)|network_(receive|transmit)_(bytes|packets)", re.I)
_HEADROOM = re.compile("idle|free|avail", re.I)
# The name of a VM or device may contain any word, and "interrupt" contains "err".
_IGNORED_SUBSTRINGS = re.compile(r"\[.*\](?=\.)|interrupt", re.DOTALL | re.I)

_VM_METRIC = re.compile(r"vm\[(.*)\]\.([^.]+)", re.DOTALL)
# The agent's demand columns for a VM, each with the host metrics that sum it over all VMs on the same scale.
_HOST_TOTALS = {
    "%cpu": r"cpu\.%(user|idle|guest)",
    "kbmem": r"memory\.kbmemused",
    "kbrss": r"memory\.kbmemused",
    **{column: rf"disk\[.*\]\.{column}" for column in ("tps", "rkB/s", "wkB/s")},
    **{column: rf"net\[.*\]\..x{column[2:]}" for column in ("rxpck/s", "txpck/s", "rxkB/s", "txkB/s")},
}


class VmMetric(NamedTuple):
    """A metric `vm[NAME].COLUMN`, which the agent records on the VM's host."""

    vm_name: str
    column: str

    @property
    def is_demand(self) -> bool:
        """Whether the metric measures the VM's use of a host resource."""
        return self.column in _HOST_TOTALS

    def is_summed_by(self, host_metric_name: str) -> bool:
        """Return whether the host metric includes this demand metric, in the same unit."""
        return re.fullmatch(_HOST_TOTALS[self.column], host_metric_name) is not None

    def is_summed_as_memory_percentage_by(self, host_metric_name: str) -> bool:
        """Return whether the host metric includes this demand metric, in KB, as a percentage of the host's memory."""
        return self.column.startswith("kb") and host_metric_name == "memory.%memused"


def parse_vm_metric(name: str) -> VmMetric | None:
    """Split the name of a VM's metric. Return None for any other name."""
    match = _VM_METRIC.fullmatch(name)
    return VmMetric(match[1], match[2]) if match else None


def is_contention_metric(name: str) -> bool:
    """Return whether the metric measures waiting, queueing, or failures that a lack of capacity can cause."""
    return _matches_name(_CONTENTION, name)


def is_error_metric(name: str) -> bool:
    """Return whether the metric counts errors, drops or out-of-memory kills."""
    return _matches_name(_ERRORS, name)


def is_network_traffic_metric(name: str) -> bool:
    """Return whether the metric counts the bytes or packets of a network interface."""
    return _matches_name(_NETWORK_TRAFFIC, name)


def is_throughput_metric(name: str, knowledge: Knowledge) -> bool:
    """Return whether the metric is a rate of work."""
    return not is_contention_metric(name) and knowledge.about(name).unit.endswith("/s")


def is_headroom_metric(name: str, knowledge: Knowledge) -> bool:
    """Return whether the metric measures unused capacity, so that it falls when demand rises.

    A `bad` direction that the user has overridden takes precedence over the name. A built-in direction does not:
    installed memory is bad when it falls, but it does not fall with demand.
    """
    bad_direction = knowledge.about(name).bad
    is_overridden = bad_direction not in ("both", get_default_metadata(name).bad)
    return bad_direction == "down" if is_overridden else _matches_name(_HEADROOM, name)


def _matches_name(pattern: re.Pattern[str], name: str) -> bool:
    return pattern.search(_IGNORED_SUBSTRINGS.sub("", name)) is not None
