"""The inventory of a cluster: its hosts, their VMs, and the placement constraints."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from oddhost.core.errors import NotFoundError, OddhostError

MAX_HOSTS = 20_000
MAX_VMS = 200_000


@dataclass(frozen=True)
class InventoryHost:
    """A hypervisor host.

    Attributes
    ----------
    name : str
        The host's name in the inventory.
    cpus, memory_gb : float
        The capacity that may be allocated to VMs, before overcommit.
    uri : str or None, default=None
        The URI of its libvirt daemon. Without one, plans that involve the host cannot be executed.
    monitored_as : str or None, default=None
        The host's name in the metrics, if that differs from `name`.
    connection_error : str or None, default=None
        The reason why libvirt could not be queried. The host's VMs are then unknown, so no VM moves from or to it.
    """

    name: str
    cpus: float
    memory_gb: float
    uri: str | None = None
    monitored_as: str | None = None
    connection_error: str | None = field(default=None, repr=False)

    @property
    def monitored_name(self) -> str:
        """The host's name in the metrics."""
        return self.monitored_as or self.name


@dataclass(frozen=True)
class Vm:
    """A virtual machine.

    Attributes
    ----------
    name : str
        The VM's name in the inventory.
    host : str
        The name of its host, or "" if it has not been placed yet.
    cpus, memory_gb : float
        The resources that are allocated to it.
    group : str or None, default=None
        The name of its `VmGroup`.
    pinned : bool, default=False
        Whether it must never be moved.
    hosts : tuple of str or None, default=None
        The only hosts that it may move to. None allows all hosts.
    monitored_as : str or None, default=None
        The VM's name in the metrics, if that differs from `name`.
    pin_reason : str or None, default=None
        If it is pinned because libvirt would refuse to migrate it, the reason as a predicate: "has 2 snapshots".
    """

    name: str
    host: str
    cpus: float
    memory_gb: float
    group: str | None = None
    pinned: bool = False
    hosts: tuple[str, ...] | None = None
    monitored_as: str | None = None
    pin_reason: str | None = field(default=None, compare=False)

    @property
    def monitored_name(self) -> str:
        """The VM's name in the metrics."""
        return self.monitored_as or self.name


@dataclass(frozen=True)
class VmGroup:
    """VMs that run one application: the dissertation's reconfigurable distributed VM.

    Attributes
    ----------
    name : str
        The group's name.
    anti_affinity : bool, default=True
        Whether each of its VMs needs a different host.
    pinned : bool, default=False
        Whether its VMs must never be moved.
    hosts : tuple of str or None, default=None
        The only hosts that its VMs may move to. None allows all hosts.
    """

    name: str
    anti_affinity: bool = True
    pinned: bool = False
    hosts: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Inventory:
    """The hosts, VMs and groups of a cluster.

    Attributes
    ----------
    hosts : tuple of InventoryHost
        The hosts. The planner's arrays are in this order.
    vms : tuple of Vm
        The active VMs.
    groups : tuple of VmGroup, default=()
        The groups. A group that a VM names and that is not listed here has the default constraints.
    cpu_overcommit, memory_overcommit : float, default=1.0
        The factors by which every host's capacity is multiplied.
    """

    hosts: tuple[InventoryHost, ...]
    vms: tuple[Vm, ...]
    groups: tuple[VmGroup, ...] = ()
    cpu_overcommit: float = 1.0
    memory_overcommit: float = 1.0

    def __post_init__(self) -> None:
        if len(self.hosts) > MAX_HOSTS or len(self.vms) > MAX_VMS:
            raise OddhostError(
                f"a cluster may have at most {MAX_HOSTS:,} hosts and {MAX_VMS:,} VMs, "
                f"got {len(self.hosts):,} and {len(self.vms):,}"
            )
        for kind, entries in (("hosts", self.hosts), ("VMs", self.vms), ("groups", self.groups)):
            for name, name_count in Counter(entry.name for entry in entries).items():
                if name_count > 1:
                    raise OddhostError(f"{name_count} {kind} are named {name!r}")
        for vm in self.vms:
            self.check_host_names(f"VM {vm.name!r}", (vm.host, *(vm.hosts or ())))
        for group in self.groups:
            self.check_host_names(f"group {group.name!r}", group.hosts or ())

    @cached_property
    def host_indices(self) -> dict[str, int]:
        """The index in `hosts` of each host name."""
        return {host.name: index for index, host in enumerate(self.hosts)}

    @cached_property
    def unreachable(self) -> dict[str, str]:
        """The connection error of each unreachable host, by host name."""
        return {host.name: host.connection_error for host in self.hosts if host.connection_error}

    @cached_property
    def _groups_by_name(self) -> dict[str, VmGroup]:
        return {group.name: group for group in self.groups}

    def check_host_names(self, subject: str, names: Iterable[str]) -> None:
        """Raise OddhostError if any of `names` is not a host. `subject` is the entry or option that contains them."""
        for name in names:
            if name not in self.host_indices:
                raise OddhostError(f"{subject} names the host {name!r}, which is not in the inventory")

    def check_reachable(self, name: str) -> None:
        """Raise OddhostError if the host `name` is unknown or unreachable."""
        if connection_error := self.get_host(name).connection_error:
            raise OddhostError(connection_error)

    def get_host(self, name: str) -> InventoryHost:
        """Return the host `name`, or raise NotFoundError."""
        if name not in self.host_indices:
            raise NotFoundError(f"the inventory has no host {name!r}")
        return self.hosts[self.host_indices[name]]

    def get_vms_on_host(self, host: str) -> list[Vm]:
        """Return the VMs that run on `host`."""
        return [vm for vm in self.vms if vm.host == host]

    def get_group(self, vm: Vm) -> VmGroup | None:
        """Return the group of `vm`, or None if it has none."""
        return None if vm.group is None else self._groups_by_name.get(vm.group) or VmGroup(vm.group)

    def get_anti_affinity_group(self, vm: Vm) -> str | None:
        """Return the name of the group of `vm` if that group has anti-affinity, and otherwise None."""
        group = self.get_group(vm)
        return group.name if group and group.anti_affinity else None

    def is_pinned(self, vm: Vm) -> bool:
        """Return whether `vm` or its group is pinned."""
        group = self.get_group(vm)
        return vm.pinned or bool(group and group.pinned)

    def compute_fingerprint(self) -> str:
        """Return a hash of everything that a plan depends on. It does not depend on the order of the entries.

        Stored plans contain the fingerprint and expire when it changes, so the hashed text is a stored format. It
        must not follow the names of the classes or fields.
        """
        hosts = sorted(
            f"Host(name={host.name!r}, cpus={host.cpus!r}, memory_gb={host.memory_gb!r}, uri={host.uri!r}, "
            f"monitored_as={host.monitored_as!r})"
            for host in self.hosts
        )
        vms = sorted(
            f"Vm(name={vm.name!r}, host={vm.host!r}, cpus={vm.cpus!r}, memory_gb={vm.memory_gb!r}, "
            f"group={vm.group!r}, pinned={vm.pinned!r}, hosts={vm.hosts!r}, monitored_as={vm.monitored_as!r})"
            for vm in self.vms
        )
        groups = sorted(
            f"Group(name={group.name!r}, anti_affinity={group.anti_affinity!r}, pinned={group.pinned!r}, "
            f"hosts={group.hosts!r})"
            for group in self.groups
        )
        content = [[hosts, vms, groups], self.cpu_overcommit, self.memory_overcommit, *sorted(self.unreachable)]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()
