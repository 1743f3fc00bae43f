"""The machine's memory, subject to the limits of the cgroups that contain this process."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

_BYTES_PER_KB = 1024
_STRICT_OVERCOMMIT_MODE = "2"
# Mount point, limit file and usage file, by controller name in /proc/self/cgroup. The name is empty in cgroup v2.
_CGROUP_FILES = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
}


def get_available_memory(root: Path = Path("/")) -> int:
    """Return the bytes that can be allocated before the machine or a cgroup of this process runs out."""
    entries = re.findall(r"(\w+): +(\d+) kB", (root / "proc/meminfo").read_text())
    meminfo = {name: int(size) * _BYTES_PER_KB for name, size in entries}
    headrooms = [meminfo["MemAvailable"]]
    headrooms += [limit - int(usage_path.read_text()) for limit, usage_path in _iter_cgroup_limits(root)]
    # Under strict overcommit, memory that is committed but not yet touched is unavailable too.
    if (root / "proc/sys/vm/overcommit_memory").read_text().strip() == _STRICT_OVERCOMMIT_MODE:
        headrooms.append(meminfo["CommitLimit"] - meminfo["Committed_AS"])
    return max(min(headrooms), 0)


def get_total_memory(root: Path = Path("/")) -> int:
    """Return the machine's physical memory in bytes, or the lowest cgroup limit of this process if that is less."""
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical_bytes, *(limit for limit, _ in _iter_cgroup_limits(root))])


def _iter_cgroup_limits(root: Path) -> Iterator[tuple[int, Path]]:
    """Yield the limit in bytes and the usage file of each limited cgroup of this process, ancestors included."""
    membership_path = root / "proc/self/cgroup"
    for line in membership_path.read_text().splitlines() if membership_path.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount_point, limit_file, usage_file = _CGROUP_FILES[controller]
        cgroup = Path(path.lstrip("/"))
        for directory in (root / mount_point / ancestor for ancestor in (cgroup, *cgroup.parents)):
            limit_path = directory / limit_file
            if limit_path.exists() and (limit := limit_path.read_text().strip()).isdigit():
                yield int(limit), directory / usage_file
