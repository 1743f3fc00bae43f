"""Parsing of libvirt domain XML, and the placement constraints that are stored in its metadata."""

import re
from xml.etree.ElementTree import Element, SubElement, TreeBuilder, tostring
from xml.parsers import expat

from oddhost.core.errors import InputError
from oddhost.placement.inventory import Vm

_ERROR_SOURCE = "domain XML"
MAX_XML_LENGTH = 4 * 2**20
_BYTES_PER_GIB = 2**30
BYTES_PER_MEMORY_UNIT = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtpe", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
METADATA_PREFIX, METADATA_NAMESPACE = "oddhost", "urn:oddhost:placement:1"
_HOST_DEVICE_PATHS = ("hostdev", "interface[@type='hostdev']", "filesystem", "tpm/backend[@type='passthrough']")


def parse_domain(xml: str) -> Element:
    """Return the <domain> element of `xml`. Raise InputError if it is invalid, too long, or has a DOCTYPE."""
    if len(xml) > MAX_XML_LENGTH:
        raise InputError(_ERROR_SOURCE, f"it is longer than {MAX_XML_LENGTH:,} characters")
    parser, builder = expat.ParserCreate(), TreeBuilder()

    def reject_doctype(*_: object) -> None:
        raise InputError(_ERROR_SOURCE, "a DOCTYPE is not allowed", parser.CurrentLineNumber)

    parser.StartDoctypeDeclHandler = reject_doctype  # This prevents entity expansion attacks.
    parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = (
        builder.start,
        builder.end,
        builder.data,
    )
    try:
        parser.Parse(xml, True)
    except expat.ExpatError as error:
        raise InputError(_ERROR_SOURCE, expat.ErrorString(error.code), error.lineno) from None
    except UnicodeError:
        raise InputError(_ERROR_SOURCE, "it is not valid text") from None
    domain = builder.close()
    if domain.tag != "domain":
        raise InputError(_ERROR_SOURCE, f"it must describe a <domain>, not a <{domain.tag:.40}>")
    return domain


def build_vm(domain: Element) -> Vm:
    """Return the unplaced VM that the <domain> element describes."""
    name = domain.findtext("name", "")
    if not name.strip():
        raise InputError(_ERROR_SOURCE, "it has no <name>")
    vcpu = domain.find("vcpu")
    cpus = 1 if vcpu is None else _parse_positive_integer(vcpu.get("current", vcpu.text), f"<vcpu> of {name!r}")
    rules = [
        rule
        for element in domain.iterfind("metadata/*")
        if element.tag == f"{METADATA_PREFIX}:rules"
        for rule in element
    ]
    group = next((rule.text for rule in rules if rule.tag == f"{METADATA_PREFIX}:group"), None)
    hosts = tuple(rule.text or "" for rule in rules if rule.tag == f"{METADATA_PREFIX}:host")
    return Vm(name, "", float(cpus), _get_memory_bytes(domain, name) / _BYTES_PER_GIB, group, hosts=hosts or None)


def format_constraints(vm: Vm) -> str:
    """Return the group and hosts of `vm` as domain metadata, which migrates with it. libvirt adds the prefix."""
    rules = Element("rules")
    for tag, text in [("group", vm.group), *(("host", host) for host in vm.hosts or ())]:
        if text is not None:
            SubElement(rules, tag).text = text
    return tostring(rules, "unicode")


def has_host_devices(domain: Element) -> bool:
    """Return whether the VM uses a device or directory of its host, and therefore cannot migrate."""
    return any(domain.find(f"devices/{device}") is not None for device in _HOST_DEVICE_PATHS)


def _get_memory_bytes(domain: Element, name: str) -> int:
    """Return the guest's maximum memory. NUMA cells override <memory>; <currentMemory> varies with the balloon."""
    sizes = [(cell.get("memory"), cell.get("unit")) for cell in domain.findall("cpu/numa/cell[@memory!='0']")]
    modules = domain.findall("devices/memory/target/size") if sizes else domain.findall("memory")[:1]
    sizes += [(module.text, module.get("unit")) for module in modules]
    if not sizes:
        raise InputError(_ERROR_SOURCE, f"{name!r} has no <memory>")
    total = 0
    for amount, unit in sizes:
        if (scale := BYTES_PER_MEMORY_UNIT.get((unit or "KiB").lower())) is None:
            raise InputError(
                _ERROR_SOURCE, f"<memory> of {name!r} has the unit {unit!r:.40}; use one like KiB, MiB or GiB"
            )
        total += _parse_positive_integer(amount, f"<memory> of {name!r}") * scale
    return total


def _parse_positive_integer(text: str | None, description: str) -> int:
    if text is None or not re.fullmatch(r"\s*[0-9]{1,19}\s*", text) or int(text) == 0:
        raise InputError(_ERROR_SOURCE, f"{description} must be a positive integer, got {text or ''!r:.40}")
    return int(text)
