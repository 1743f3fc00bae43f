"""Atomic definition and start of new VMs from their domain XML."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from oddhost.core.errors import InputError, OddhostError
from oddhost.placement import domain_xml
from oddhost.placement.inventory import Inventory, InventoryHost, Vm
from oddhost.placement.libvirt_connection import (
    call_host,
    import_libvirt,
    map_concurrently,
    open_connection,
    redact_uris,
    undefine_domain,
)

_Identifier = tuple[str, str]
"""The kind of a VM's identifier, "name" or "UUID", and its value."""


def parse_vm(xml: str) -> Vm:
    """Return the unplaced VM that the domain `xml` describes. Raise InputError if the XML is invalid."""
    return domain_xml.build_vm(domain_xml.parse_domain(xml))


def read_domain_files(paths: Sequence[Path], group: str | None = None) -> tuple[list[Vm], list[str]]:
    """Return the VMs and the texts of domain XML files. `group` replaces the group in each VM's metadata."""
    vms, xml_texts = [], []
    for path in paths:
        try:
            xml_texts.append(path.read_text(encoding="utf-8-sig"))
            vm = parse_vm(xml_texts[-1])
        except (OddhostError, UnicodeDecodeError) as error:
            raise InputError(str(path), str(error)) from None
        vms.append(replace(vm, group=group or vm.group))
    return vms, xml_texts


def start_vms(inventory: Inventory, placements: Sequence[tuple[str, str]], vms: Sequence[Vm] = ()) -> None:
    """Define and start VMs. If any step fails, remove all of them again and raise OddhostError.

    Parameters
    ----------
    inventory : Inventory
        The cluster.
    placements : sequence of (str, str)
        For each VM, the name of its host and its domain XML.
    vms : sequence of Vm, default=()
        The VMs whose `group` and `hosts` are stored in the libvirt metadata of the domain with the same name.
    """
    constraints_xml = {vm.name: domain_xml.format_constraints(vm) for vm in vms if vm.group or vm.hosts}
    hosts = {name: inventory.get_host(name) for name, _ in placements}
    _check_unique_identifiers(inventory, [xml for _, xml in placements])
    with ExitStack() as stack:
        connections = {
            name: stack.enter_context(open_connection(name, host.uri, writable=True)) for name, host in hosts.items()
        }
        defined: list[tuple[str, Any]] = []
        try:
            # Define all domains first, so that no guest accesses its disks unless every definition is valid.
            for host_name, xml in placements:
                operation = f"define {parse_vm(xml).name!r} on {host_name!r}"
                defined.append((host_name, connections[host_name].defineXML(xml)))
            for host_name, domain in defined:
                operation = f"start {domain.name()!r} on {host_name!r}"
                if domain.name() in constraints_xml:
                    _store_constraints(domain, constraints_xml[domain.name()])
                domain.create()
        except import_libvirt().libvirtError as error:
            raise OddhostError(f"cannot {operation}: {redact_uris(str(error))}; {_roll_back(defined)}") from None
        except BaseException:
            _roll_back(defined)
            raise


def _store_constraints(domain: Any, xml: str) -> None:
    libvirt = import_libvirt()
    domain.setMetadata(
        libvirt.VIR_DOMAIN_METADATA_ELEMENT,
        xml,
        domain_xml.METADATA_PREFIX,
        domain_xml.METADATA_NAMESPACE,
        libvirt.VIR_DOMAIN_AFFECT_CONFIG,
    )


def _check_unique_identifiers(inventory: Inventory, xml_texts: Sequence[str]) -> None:
    """Reject a name or UUID that is in use.

    A second definition on the same host would replace the existing VM, and one on another host would share its disks.
    """
    for connection_error in inventory.unreachable.values():
        raise OddhostError(
            f"no VM is started while a host that may have a copy of it is unreachable: {connection_error}"
        )
    locations: dict[_Identifier, str] = {("name", vm.name): f"on {vm.host!r}" for vm in inventory.vms}
    libvirt_hosts = [host for host in inventory.hosts if host.uri]
    for host, identifiers in zip(libvirt_hosts, map_concurrently(_list_identifiers, libvirt_hosts), strict=True):
        locations |= dict.fromkeys(identifiers, f"on {host.name!r}")
    for element in map(domain_xml.parse_domain, xml_texts):
        name = domain_xml.build_vm(element).name
        uuid = "".join(element.findtext("uuid", "").lower().replace("-", "").split())
        for kind, value in [("name", name), *([("UUID", uuid)] if uuid else [])]:
            if location := locations.get((kind, value)):
                raise OddhostError(f"cannot start {name!r}: a VM {location} already has its {kind}")
            locations[kind, value] = "in this request"


def _list_identifiers(host: InventoryHost) -> list[_Identifier]:
    def query_identifiers(connection: Any) -> list[_Identifier]:
        return [
            identifier
            for domain in connection.listAllDomains()
            for identifier in (("name", domain.name()), ("UUID", domain.UUID().hex()))
        ]

    return call_host(host.name, host.uri, query_identifiers)


def _roll_back(defined: list[tuple[str, Any]]) -> str:
    """Stop and undefine the `defined` domains, and describe the result."""
    remaining = []
    for host_name, domain in reversed(defined):
        try:
            if domain.isActive():
                domain.destroy()
            undefine_domain(domain)
        except import_libvirt().libvirtError:
            remaining.append(f"{domain.name()!r} on {host_name!r}")
    return f"could not remove {', '.join(remaining)}" if remaining else "no new VM remains"
