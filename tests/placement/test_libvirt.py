"""Discovery of hosts and start of VMs, against libvirt's test driver."""

import json
import socket
import uuid

import pytest

from oddhost.core.errors import InputError, InputWarning, OddhostError
from oddhost.placement.domain_xml import BYTES_PER_MEMORY_UNIT
from oddhost.placement.inventory import InventoryHost, Vm
from oddhost.placement.inventory_loader import load_inventory
from oddhost.placement.libvirt_connection import open_connection
from oddhost.placement.plan import PlannedMove
from oddhost.placement.planner import find_move_violation, plan_evacuation
from oddhost.placement.provisioning import parse_vm, start_vms

DEFAULT_URI = "test:///default"
FIXED_UUID = f"<uuid>{uuid.UUID(int=7)}</uuid>"
SHUT_OFF = "<runstate xmlns='http://libvirt.org/schemas/domain/test/1.0'>5</runstate>"
PCI_DEVICE = """<devices><hostdev mode='subsystem' type='pci'>
<source><address domain='0' bus='6' slot='0' function='0'/></source></hostdev></devices>"""


def make_domain_xml(name, extra_xml="", memory="<memory unit='GiB'>2</memory>"):
    return f"<domain type='test'><name>{name}</name>{memory}<os><type>hvm</type></os>{extra_xml}</domain>"


@pytest.fixture
def create_node(libvirt, tmp_path):
    """Return a function that creates a host with 8 CPUs, 64 GiB and the given domains, and returns its URI."""

    def create_node(name, *domains):
        cpu = "<cpu><nodes>1</nodes><sockets>1</sockets><cores>8</cores><threads>1</threads><active>8</active></cpu>"
        (tmp_path / f"{name}.xml").write_text(f"<node>{cpu}<memory>{64 * 2**20}</memory>{''.join(domains)}</node>")
        return f"test://{tmp_path}/{name}.xml"

    return create_node


@pytest.fixture
def default_connection(libvirt):
    """Yield a connection to the default test host. Its state persists as long as one connection is open."""
    with open_connection("default", DEFAULT_URI, writable=True) as connection:
        yield connection


def test_load_inventory_applies_file_constraints_to_discovered_vms(create_node, tmp_path):
    a = create_node("a", make_domain_xml("web", "<vcpu current='2'>4</vcpu>"), make_domain_xml("off", SHUT_OFF))
    b = create_node("b", make_domain_xml("gpu", PCI_DEVICE))
    vm_entries = [{"name": "web", "host": "b", "cpus": 9, "group": "g"}, {"name": "gpu", "pinned": False}]
    vm_entries += [{"name": "off", "pinned": True}, {"name": "wbe", "pinned": True}]
    file = tmp_path / "cluster.json"
    file.write_text(json.dumps({"hosts": [{"name": "a", "uri": a, "cpus": 6}], "vms": vm_entries}))
    with pytest.warns(InputWarning, match="no host has a VM 'wbe'") as warnings:
        inventory = load_inventory(file, [b])
    assert len(warnings) == 1
    assert inventory.hosts == (InventoryHost("a", 6, 60.8, a), InventoryHost("b", 8, 60.8, b))
    assert inventory.vms == (Vm("web", "a", 2, 2, "g"), Vm("gpu", "b", 1, 2, pinned=True))


def test_discovery_renames_duplicate_names_and_rejects_duplicate_vm(create_node):
    inventory = load_inventory(
        None, [f"x={create_node('a', make_domain_xml('dns'))}", create_node("b", make_domain_xml("dns"))]
    )
    assert [(vm.name, vm.pinned) for vm in inventory.vms] == [("dns@x", True), ("dns@b", True)]
    with pytest.raises(OddhostError, match="'dns' is active on both 'a' and 'b'"):
        load_inventory(None, [create_node(name, make_domain_xml("dns", FIXED_UUID)) for name in "ab"])


def test_fingerprint_ignores_ballooning_and_pausing(default_connection):
    before = load_inventory(None, [DEFAULT_URI]).compute_fingerprint()
    default_connection.lookupByName("test").setMemory(2**19)
    default_connection.lookupByName("test").suspend()
    assert load_inventory(None, [DEFAULT_URI]).compute_fingerprint() == before


@pytest.mark.parametrize(
    "uri",
    [
        "qemu+unix:///system?socket={}/none",
        "test://{}/none.xml",
        "test://me:hunter2@{}/none.xml",
        "test://me:hun ter2@[{}/none.xml",
    ],
)
def test_connection_error_names_host_without_password_or_output(create_node, tmp_path, capfd, uri):
    with pytest.raises(OddhostError, match=r"^host 'gone': ") as raised:
        load_inventory(None, [unreachable_uri := f"gone={uri.format(tmp_path)}"])
    assert "ter2" not in str(raised.value)
    assert load_inventory(None, [create_node("a"), unreachable_uri]).unreachable == {"gone": str(raised.value)}
    assert capfd.readouterr().err == ""


def test_unreachable_host_blocks_its_moves_and_all_starts(create_node, tmp_path):
    hosts = [{"name": "gone", "uri": f"test://{tmp_path}/none.xml", "cpus": 99, "memory_gb": 999}]
    hosts += [{"name": "a", "uri": create_node("a", make_domain_xml("web"))}, {"name": "b", "uri": create_node("b")}]
    (file := tmp_path / "cluster.json").write_text(
        json.dumps({"hosts": hosts, "vms": [{"name": "db", "pinned": True}]})
    )
    inventory = load_inventory(file)
    assert [move.destination for move in plan_evacuation(inventory, "a").moves] == ["b"]
    unplaced = plan_evacuation(inventory, "a", excluded_hosts=["b"]).unplaced
    assert unplaced == {"web": "of the other hosts, 1 is to be avoided; 1 is unreachable"}
    for move in (PlannedMove("db", "gone", "b", ""), PlannedMove("web", "a", "gone", "")):
        assert find_move_violation(move, inventory, {}) == "gone is unreachable"
    with pytest.raises(OddhostError, match=r"^host 'gone'"):
        plan_evacuation(inventory, "gone")
    with pytest.raises(OddhostError, match=r"no VM is started.*host 'gone'"):
        start_vms(inventory, [("b", make_domain_xml("db"))])


def test_unreachable_local_daemon_does_not_prevent_plans(create_node, tmp_path):
    uris = [f"qemu+unix:///system?socket={tmp_path}/none", create_node("a", make_domain_xml("web")), create_node("b")]
    inventory = load_inventory(None, uris)
    assert list(inventory.unreachable) == [socket.gethostname()]
    assert [move.destination for move in plan_evacuation(inventory, "a").moves] == ["b"]


def test_only_libvirt_host_being_unreachable_does_not_prevent_plans_for_others(libvirt, tmp_path):
    hosts = [{"name": name, "cpus": 8, "memory_gb": 8} for name in "ab"]
    hosts.append({"name": "gone", "uri": f"test://{tmp_path}/none.xml"})
    vms = [{"name": "web", "host": "a", "cpus": 1, "memory_gb": 1}]
    (file := tmp_path / "cluster.json").write_text(json.dumps({"hosts": hosts, "vms": vms}))
    assert [move.destination for move in plan_evacuation(load_inventory(file), "a").moves] == ["b"]


def test_parse_vm_reads_memory_as_libvirt_does(default_connection):
    sizes = [
        f"<memory unit='{unit}'>{max(1, 10**12 // scale)}</memory>" for unit, scale in BYTES_PER_MEMORY_UNIT.items()
    ]
    cells = "".join(f"<cell id='{n}' cpus='{n}' memory='3' unit='GiB'/>" for n in (0, 1))
    for memory in [*sizes, "<memory>4096</memory>", f"<vcpu>2</vcpu><cpu><numa>{cells}</numa></cpu>"]:
        xml = make_domain_xml("sized", FIXED_UUID, memory)
        assert parse_vm(xml).memory_gb == pytest.approx(default_connection.defineXML(xml).maxMemory() / 2**20)


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        ("<domain>\n<name>", ":2: no element found"),
        ("<network/>", "not a <network>"),
        ('<!DOCTYPE d [<!ENTITY a "aa">]>' + make_domain_xml("&a;"), "DOCTYPE"),
        (make_domain_xml(""), "no <name>"),
        (make_domain_xml("x", memory=""), "no <memory>"),
        (make_domain_xml("x", memory="<memory>1.5</memory>"), "positive integer"),
        (make_domain_xml("x", memory="<memory unit='gigs'>1</memory>"), "the unit 'gigs'"),
        (make_domain_xml("x", "<vcpu>0</vcpu>"), "<vcpu>"),
    ],
)
def test_parse_vm_rejects_invalid_xml(xml, message):
    with pytest.raises(InputError, match=message):
        parse_vm(xml)


def test_start_vms_defines_and_starts_all(default_connection):
    start_vms(
        load_inventory(None, [DEFAULT_URI]), [("default", make_domain_xml("one")), ("default", make_domain_xml("two"))]
    )
    assert [vm.name for vm in load_inventory(None, [DEFAULT_URI]).vms] == ["one", "test", "two"]
    assert default_connection.lookupByName("one").isPersistent()


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (make_domain_xml("old", FIXED_UUID), "already has its name"),
        (make_domain_xml("new", FIXED_UUID.replace("-", "")), "already has its UUID"),
        (make_domain_xml("one"), "in this request"),
        (make_domain_xml("far"), "on 'b' already has its name"),
        (make_domain_xml("bad", "<on_crash>dance</on_crash>"), "cannot define 'bad'.*no new VM remains"),
    ],
)
def test_start_vms_changes_nothing_on_failure(default_connection, create_node, second, message):
    default_connection.defineXML(make_domain_xml("old", FIXED_UUID))
    before = {vm.XMLDesc() for vm in default_connection.listAllDomains()}
    inventory = load_inventory(None, [DEFAULT_URI, create_node("b", make_domain_xml("far", SHUT_OFF))])
    with pytest.raises(OddhostError, match=message):
        start_vms(inventory, [("default", make_domain_xml("one")), ("default", second)])
    assert {vm.XMLDesc() for vm in default_connection.listAllDomains()} == before


def test_start_vms_stores_constraints_in_metadata(default_connection):
    vm = Vm("kept", "", 1, 2, "<web & co>", hosts=("default", "gone"))
    start_vms(load_inventory(None, [DEFAULT_URI]), [("default", make_domain_xml("kept"))], [vm])
    (started_vm,) = (vm for vm in load_inventory(None, [DEFAULT_URI]).vms if vm.name == "kept")
    assert (started_vm.group, started_vm.hosts) == ("<web & co>", ("default",))
