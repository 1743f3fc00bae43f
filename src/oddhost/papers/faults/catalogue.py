"""The 17 faults that can be injected, of four types: CPU, memory, disk and network."""

from collections.abc import Callable
from dataclasses import dataclass

from oddhost.core.errors import OddhostError
from oddhost.papers.faults import stressors
from oddhost.papers.faults.parameters import FaultParameters


@dataclass(frozen=True)
class Fault:
    """A fault that can be injected.

    Attributes
    ----------
    name : str
        The type and the subtype, joined by a hyphen.
    stressor : callable
        The function that causes the fault in a worker process.
    description : str
        The effect at intensity 1.
    required_program : str or None
        An executable that must be on `PATH`.
    """

    name: str
    stressor: Callable[[FaultParameters], None]
    description: str
    required_program: str | None = None

    @property
    def type(self) -> str:
        """One of `cpu`, `memory`, `disk` and `network`."""
        return self.name.partition("-")[0]

    def to_dict(self) -> dict[str, str | None]:
        """Return this fault's entry in the output of `oddhost inject --list --json`."""
        return {"name": self.name, "type": self.type, "about": self.description, "needs": self.required_program}


FAULTS = {
    fault.name: fault
    for fault in (
        Fault("cpu-hog", stressors.load_cpu, "uses 90% of every core", "stress-ng"),
        Fault("cpu-miner", stressors.load_cpu_at_low_priority, "uses 90% of every core at nice 19", "stress-ng"),
        Fault("cpu-kernel", stressors.generate_random_bytes, "generates 300 MB/s of random bytes in the kernel"),
        Fault("cpu-switches", stressors.force_context_switches, "forces 40,000 context switches/s", "stress-ng"),
        Fault("cpu-forks", stressors.spawn_processes, "starts 600 processes/s, as a crash loop does"),
        Fault("memory-leak", stressors.leak_memory, "steadily allocates a quarter of free memory, up to 4 GB"),
        Fault("memory-surge", stressors.allocate_memory_at_once, "allocates that amount at once, and holds it"),
        Fault("memory-overcommit", stressors.overcommit_memory, "reserves that amount, and never touches it"),
        Fault("memory-churn", stressors.churn_memory, "maps, touches and frees 600 MB/s"),
        Fault("disk-io", stressors.write_and_read_blocks, "writes and reads 60 MB/s with direct I/O"),
        Fault("disk-seeks", stressors.read_random_pages, "reads 2,000 random pages/s with direct I/O"),
        Fault("disk-syncs", stressors.sync_log_lines, "syncs a log file 300 times a second"),
        Fault("disk-fill", stressors.fill_disk, "allocates a quarter of the free space, up to 8 GB"),
        Fault("network-http", stressors.flood_http, "opens 1,500 HTTP connections/s"),
        Fault("network-bulk", stressors.transfer_bulk_data, "sends 100 MB/s over one connection"),
        Fault("network-udp", stressors.flood_udp, "sends 20,000 datagrams/s that are never read"),
        Fault("network-sockets", stressors.leak_sockets, "opens 1,000 connections, and leaves them idle"),
    )
}
# The four faults of the UFKLDA article.
ARTICLE_FAULTS = ("cpu-hog", "memory-leak", "disk-io", "network-http")


def get_fault(name: str) -> Fault:
    """Return the fault called `name`, ignoring case, or raise `OddhostError`."""
    if name.lower() not in FAULTS:
        raise OddhostError(f"unknown fault {name!r}; `oddhost inject --list` lists the faults")
    return FAULTS[name.lower()]
