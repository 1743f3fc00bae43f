"""Loading of the current inventory, which merges the inventory file with what libvirt reports."""

import re
import socket
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from oddhost.core.errors import InputError, InputWarning, OddhostError
from oddhost.placement.circuit_breaker import CircuitBreaker
from oddhost.placement.discovery import DiscoveryResult, discover_cluster
from oddhost.placement.inventory import Inventory, InventoryHost, Vm, VmGroup
from oddhost.placement.inventory_file import HostEntry, InventoryFile, VmEntry, read_inventory_file
from oddhost.placement.libvirt_connection import redact_uris


def load_inventory(
    file: Path | None, uris: Sequence[str] = (), circuit_breaker: CircuitBreaker | None = None
) -> Inventory:
    """Load the inventory from a file, from libvirt, or from both.

    Parameters
    ----------
    file : Path or None
        The JSON inventory file.
    uris : sequence of str, default=()
        Additional libvirt hosts, each as `URI` or `NAME=URI`.
    circuit_breaker : CircuitBreaker, default=None
        A caller that loads repeatedly passes the same one, so that it waits only once for an unresponsive host.

    Returns
    -------
    Inventory
        The inventory. Hosts that do not respond are in its `unreachable`.

    Raises
    ------
    OddhostError
        If the file or a URI is invalid, or if every host is unreachable.
    """
    if file is None and not uris:
        raise OddhostError("give an inventory file, or the libvirt URIs of the hosts")
    declared = InventoryFile() if file is None else read_inventory_file(file)
    declared_uris = {entry.name: entry.uri for entry in declared.hosts if entry.uri}
    circuit_breaker = circuit_breaker or CircuitBreaker()
    extra_uris = _parse_uris(uris, {uri: name for name, uri in declared_uris.items()}, circuit_breaker)
    discovered = discover_cluster(declared_uris | extra_uris, circuit_breaker)
    try:
        inventory = _merge_inventory(declared, discovered)
    except OddhostError as error:
        if file is None:
            raise
        raise InputError(str(file), str(error)) from None
    if len(inventory.unreachable) == len(inventory.hosts):
        raise OddhostError(inventory.hosts[0].connection_error)
    if not inventory.unreachable:
        known_names = discovered.defined_vm_names | {vm.name for vm in inventory.vms}
        for name in sorted({entry.name for entry in declared.vms} - known_names):
            warnings.warn(f"{file}: no host has a VM {name!r}, so its entry has no effect", InputWarning, stacklevel=2)
    return inventory


def _parse_uris(
    arguments: Sequence[str], declared_names_by_uri: dict[str, str], circuit_breaker: CircuitBreaker
) -> dict[str, str]:
    """Parse `URI` and `NAME=URI` arguments, and return the URIs by host name."""
    uris: dict[str, str] = {}
    for argument in arguments:
        match = re.fullmatch(r"(?:([^=:/]+)=)?([a-zA-Z][\w+.-]*://.*)", argument)
        if match is None or not argument.isprintable():
            # The argument may contain a password, so the message does not quote it.
            raise OddhostError("a libvirt URI must be like qemu+ssh://node1/system, or NAME=qemu+ssh://node1/system")
        uri = match[2]
        name = match[1] or declared_names_by_uri.get(uri) or _resolve_host_name(uri, circuit_breaker)
        if uris.setdefault(name, uri) != uri:
            raise OddhostError(f"two URIs refer to a host named {name!r}; give them distinct names with NAME=URI")
    return uris


def _resolve_host_name(uri: str, circuit_breaker: CircuitBreaker) -> str:
    if remote_match := re.match(r"[^/]*//(?:[^/:@]*(?::.*)?@)?(\[[^]]+\]|[^/:?@]+)", uri):
        return remote_match[1].strip("[]")
    if uri.startswith("test:"):  # Every host of libvirt's test driver reports the local host name.
        return PurePosixPath(uri).stem
    try:
        return str(circuit_breaker.call_host(redact_uris(uri), uri, lambda connection: connection.getHostname()))
    except OddhostError:  # Discovery reports the host as unreachable. A URI without a host refers to this machine.
        return socket.gethostname()


def _merge_inventory(declared: InventoryFile, discovered: DiscoveryResult) -> Inventory:
    inventory = Inventory(
        _merge_hosts(declared, discovered),
        _merge_vms(declared, discovered),
        tuple(VmGroup(entry.name, entry.anti_affinity, entry.pinned, entry.hosts) for entry in declared.groups),
        declared.cpu_overcommit,
        declared.memory_overcommit,
    )
    for entry in declared.vms:
        if entry.host:
            inventory.check_host_names(f"VM {entry.name!r}", [entry.host])
    return inventory


def _merge_hosts(declared: InventoryFile, discovered: DiscoveryResult) -> tuple[InventoryHost, ...]:
    """Return the declared hosts and then the others. Declared values take precedence over discovered ones."""
    hosts = {}
    for entry in declared.hosts:
        if entry.name in discovered.hosts:
            declared_fields = _get_declared_fields(entry, "cpus", "memory_gb", "monitored_as")
            hosts[entry.name] = replace(discovered.hosts[entry.name], **declared_fields)
        elif entry.cpus is None or entry.memory_gb is None:
            missing_key = "cpus" if entry.cpus is None else "memory_gb"
            raise OddhostError(f"host {entry.name!r}, which has no 'uri', lacks {missing_key!r}")
        else:
            hosts[entry.name] = InventoryHost(entry.name, entry.cpus, entry.memory_gb, None, entry.monitored_as)
    if not hosts and not discovered.hosts:
        raise OddhostError("the inventory lists no 'hosts'")
    return (*hosts.values(), *(host for name, host in discovered.hosts.items() if name not in hosts))


def _get_declared_fields(entry: HostEntry | VmEntry, *keys: str) -> dict[str, Any]:
    return {key: value for key in keys if (value := getattr(entry, key)) is not None}


def _merge_vms(declared: InventoryFile, discovered: DiscoveryResult) -> tuple[Vm, ...]:
    """Return the discovered VMs with their declared constraints, and then the VMs of hosts without libvirt."""
    host_names = {*(entry.name for entry in declared.hosts), *discovered.hosts}
    entries = {entry.name: entry for entry in declared.vms}
    vms = [_apply_constraints(vm, entries.get(name), host_names) for name, vm in discovered.active_vms]
    active_names = {name for name, _ in discovered.active_vms}
    for entry in declared.vms:
        is_on_libvirt_host = entry.host in discovered.hosts if entry.host else bool(discovered.hosts)
        if entry.name not in active_names and not is_on_libvirt_host:
            vms.append(_build_declared_vm(entry))
    return tuple(vms)


def _build_declared_vm(entry: VmEntry) -> Vm:
    if entry.host is None or entry.cpus is None or entry.memory_gb is None:
        missing_key = next(key for key in ("host", "cpus", "memory_gb") if getattr(entry, key) is None)
        raise OddhostError(f"VM {entry.name!r} lacks {missing_key!r}")
    return Vm(
        entry.name, entry.host, entry.cpus, entry.memory_gb, entry.group, entry.pinned, entry.hosts, entry.monitored_as
    )


def _apply_constraints(vm: Vm, entry: VmEntry | None, host_names: set[str]) -> Vm:
    # A host in the VM's libvirt metadata may have left the cluster since the VM was started.
    vm = replace(vm, hosts=vm.hosts and tuple(name for name in vm.hosts if name in host_names))
    if entry is None:
        return vm
    constraints = _get_declared_fields(entry, "group", "hosts", "monitored_as")
    return replace(vm, pinned=vm.pinned or entry.pinned, **constraints)
