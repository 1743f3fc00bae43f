"""Discovery of the capacity and the VMs of hosts through libvirt."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from oddhost.core.errors import OddhostError
from oddhost.core.text import format_count
from oddhost.placement import domain_xml
from oddhost.placement.circuit_breaker import CircuitBreaker
from oddhost.placement.inventory import InventoryHost, Vm
from oddhost.placement.libvirt_connection import (
    count_snapshots,
    import_libvirt,
    is_paused_for_migration,
    map_concurrently,
)

# The memory that is reserved for the hypervisor.
_MIN_RESERVED_GB = 1.0
_RESERVED_FRACTION = 0.05


@dataclass(frozen=True)
class DiscoveryResult:
    """What libvirt reports about a set of hosts.

    Attributes
    ----------
    hosts : dict of str to InventoryHost
        The hosts by name, including unreachable ones.
    active_vms : list of (str, Vm)
        The active VMs, each with its libvirt name. That differs from `Vm.name` if several VMs have it.
    defined_vm_names : set of str
        The libvirt names of all VMs, active or not.
    """

    hosts: dict[str, InventoryHost]
    active_vms: list[tuple[str, Vm]]
    defined_vm_names: set[str]


class _DomainObservation(NamedTuple):
    vm: Vm
    uuid: str
    is_paused_for_migration: bool


class _HostObservation(NamedTuple):
    host: InventoryHost
    active_domains: list[_DomainObservation]
    defined_vm_names: list[str]


class _DuplicateDomainError(OddhostError):
    """One VM is active on two hosts."""


def discover_cluster(uris_by_host: Mapping[str, str], circuit_breaker: CircuitBreaker) -> DiscoveryResult:
    """Query all hosts through `circuit_breaker`. Raise OddhostError if a VM is active on two of them."""
    try:
        return _discover_once(uris_by_host, circuit_breaker)
    except _DuplicateDomainError:  # A migration may have finished between the queries to its two hosts.
        return _discover_once(uris_by_host, circuit_breaker)


def _discover_once(uris_by_host: Mapping[str, str], circuit_breaker: CircuitBreaker) -> DiscoveryResult:
    observations = map_concurrently(
        lambda name: _observe_host(name, uris_by_host[name], circuit_breaker), list(uris_by_host)
    )
    hosts = [observation.host for observation in observations]
    copies_by_name: dict[str, dict[str, list[_DomainObservation]]] = defaultdict(lambda: defaultdict(list))
    for observation in observations:
        for domain in observation.active_domains:
            copies_by_name[domain.vm.name][domain.uuid].append(domain)
    active_vms = []
    for name, copies_by_uuid in copies_by_name.items():
        for vm in map(_select_running_copy, copies_by_uuid.values()):
            # libvirt rejects a migration to a host that has a different VM with the same name.
            if len(copies_by_uuid) == 1:
                active_vms.append((name, vm))
            else:
                reason = "has the name of a VM on another host"
                active_vms.append((name, replace(vm, name=f"{name}@{vm.host}", pinned=True, pin_reason=reason)))
    defined_vm_names = {name for observation in observations for name in observation.defined_vm_names}
    return DiscoveryResult({host.name: host for host in hosts}, active_vms, defined_vm_names)


def _select_running_copy(copies: list[_DomainObservation]) -> Vm:
    running_copies = [copy for copy in copies if not copy.is_paused_for_migration]
    if len(running_copies) > 1:
        first, second = running_copies[0].vm, running_copies[1].vm
        raise _DuplicateDomainError(
            f"VM {first.name!r} is active on both {first.host!r} and {second.host!r}: "
            "either it runs twice, or their URIs refer to the same host"
        )
    return (running_copies or copies)[0].vm


def _observe_host(name: str, uri: str, circuit_breaker: CircuitBreaker) -> _HostObservation:
    try:
        return circuit_breaker.call_host(name, uri, lambda connection: _query_host(connection, name, uri))
    except OddhostError as error:
        return _HostObservation(InventoryHost(name, 0.0, 0.0, uri, connection_error=str(error)), [], [])


def _find_pin_reason(domain: Any, element: Element) -> str | None:
    if domain_xml.has_host_devices(element):
        return "is pinned by a device or directory of its host"
    if snapshot_count := count_snapshots(domain):
        return f"has {format_count(snapshot_count, 'snapshot')}, and libvirt migrates no VM that has any"
    return None


def _query_host(connection: Any, name: str, uri: str) -> _HostObservation:
    libvirt = import_libvirt()
    _, memory_mib, cpus, *_ = connection.getInfo()
    memory_gb = memory_mib / 1024
    reserved_gb = max(_MIN_RESERVED_GB, _RESERVED_FRACTION * memory_gb)
    domains, active_domains = connection.listAllDomains(), []
    for domain in domains:
        try:
            if domain.isActive() and domain.ID() != 0:  # Xen lists the host itself as domain 0.
                element = domain_xml.parse_domain(domain.XMLDesc())
                pin_reason = _find_pin_reason(domain, element)
                vm = replace(domain_xml.build_vm(element), host=name, pinned=bool(pin_reason), pin_reason=pin_reason)
                active_domains.append(_DomainObservation(vm, domain.UUIDString(), is_paused_for_migration(domain)))
        except libvirt.libvirtError as error:
            if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:  # The domain was removed after it was listed.
                raise
    active_domains.sort(key=lambda observation: observation.vm.name)
    host = InventoryHost(name, float(cpus), round(max(memory_gb - reserved_gb, 0.0), 2), uri)
    return _HostObservation(host, active_domains, [domain.name() for domain in domains])
