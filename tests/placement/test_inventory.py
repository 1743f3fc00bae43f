"""Inventories that are read from a file, without libvirt."""

import json
import subprocess
import sys
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddhost.core.errors import InputError
from oddhost.placement import inventory_file
from oddhost.placement.inventory import Inventory, InventoryHost, Vm, VmGroup
from oddhost.placement.inventory_loader import load_inventory

HOST = {"name": "a", "cpus": 8, "memory_gb": 32}
VM = {"name": "web", "host": "a", "cpus": 2, "memory_gb": 4}


def make_inventory_json(**changes):
    return json.dumps({"hosts": [HOST], "vms": [VM | changes]})


@pytest.fixture(scope="module")
def load_text(tmp_path_factory):
    file = tmp_path_factory.mktemp("inventory") / "cluster.json"

    def load_text(text, encoding="utf-8"):
        file.write_text(text, encoding)
        return load_inventory(file)

    return load_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_inventory_reads_every_field(load_text, encoding):
    hosts = (InventoryHost("a", 8, 32, monitored_as="a.example"), InventoryHost("bé", 0, 0.5))
    vms = (Vm("web", "a", 2, 4, "shop", True, ("a", "bé"), "web.example"),)
    inventory = Inventory(hosts, vms, (VmGroup("shop", False, True, ("a",)),), 4, 1.5)
    assert load_text(json.dumps(asdict(inventory), ensure_ascii=False), encoding) == inventory


def test_fingerprint_ignores_number_format_and_custom_keys(load_text):
    custom_keys = {
        "owner": {"team": 1},
        "hostname": "web.example",
        "cost": 3,
        "ports": [80],
        "os": "debian",
        "uuid": "1",
    }
    assert (
        load_text(make_inventory_json(cpus=2.0, **custom_keys)).compute_fingerprint()
        == load_text(make_inventory_json()).compute_fingerprint()
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"hosts": [,]}', "cluster.json:2: not valid JSON"),
        ("[]", "must be a JSON object"),
        ("{}", "lists no 'hosts'"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ('{"hosts": [], "hosts": []}', "the key 'hosts' twice"),
        ('{"hosts": [{"name": "a", "cpus": 1}]}', "host 'a'.* lacks 'memory_gb'"),
        ('{"hosts": [{"cpus": 1}]}', "host number 1 lacks 'name'"),
        (json.dumps({"hosts": [HOST, HOST]}), "host 'a' is listed twice"),
        (json.dumps({"hosts": [HOST], "cpu_overcommit": 0}), "above 0"),
        (json.dumps({"hosts": [HOST], "groups": [{"name": "g", "anti-affinity": True}]}), "mean 'anti_affinity'"),
        (json.dumps({"hosts": [HOST], "groups": [{"name": "g", "vms": ["web"]}]}), "'vms' would have no effect"),
        *[
            (make_inventory_json(cpus=invalid), "VM 'web': 'cpus' must be")
            for invalid in (True, "2", -1, float("nan"), 10**400, [])
        ],
        (json.dumps({"hosts": [HOST], "vms": [VM | {"group": "G "}], "groups": [{"name": "g"}]}), "are almost equal"),
        (json.dumps({"hosts": [HOST, 3]}), "host number 2 must be a JSON object, got 3"),
        (json.dumps({"hosts": {}}), "the inventory: 'hosts' must be a list, got an object"),
        (
            json.dumps({"hosts": [HOST | {"uri": "qemu://u:secret@a\n"}]}),
            "'uri' must be a line of text[^:]* characters$",
        ),
        (make_inventory_json(pinned="false"), "true or false"),
        (make_inventory_json(hosts="a"), "list of host names"),
        (make_inventory_json(name="a\nb"), "VM number 1: 'name' must be"),
        (make_inventory_json(host=None), "VM 'web' lacks 'host'"),
        (make_inventory_json(host="z"), "VM 'web' names the host 'z'"),
        (make_inventory_json(hosts=["z"]), "VM 'web' names the host 'z'"),
        (make_inventory_json(pined=True), "did you mean 'pinned'"),
        (make_inventory_json(Pinned=True), "did you mean 'pinned'"),
        (make_inventory_json(gruop="g"), "did you mean 'group'"),
        (make_inventory_json(hots=["a"]), "did you mean 'hosts'"),
        (make_inventory_json(hostss=["a"]), "did you mean 'hosts'"),
        (make_inventory_json(anti_affinity=True), "would have no effect"),
    ],
)
def test_load_inventory_reports_file_and_entry_of_error(load_text, text, message):
    with pytest.raises(InputError, match=message) as raised:
        load_text(text)
    assert raised.value.source.endswith("cluster.json")


def test_load_inventory_rejects_missing_or_oversized_file(load_text, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="No such file"):
        load_inventory(tmp_path / "none.json")
    monkeypatch.setattr(inventory_file, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(InputError, match="at most 1 MiB"):
        load_text(make_inventory_json() + " " * 2**20)


@given(
    st.sampled_from(inventory_file.VmEntry._fields),
    st.recursive(st.none() | st.booleans() | st.floats() | st.text(), lambda inner: st.lists(inner, max_size=2)),
)
def test_load_inventory_keeps_or_rejects_any_value(load_text, key, value):
    try:
        actual = getattr(load_text(make_inventory_json(**{key: value})).vms[0], key)
    except InputError as error:
        actual = error
    if isinstance(actual, InputError):
        assert "\n" not in str(actual)
    else:
        assert actual == (tuple(value) if isinstance(value, list) else value) or (value is None and not actual)


def test_load_inventory_imports_no_slow_library_and_libvirt_only_for_uris(tmp_path):
    (tmp_path / "cluster.json").write_text(make_inventory_json())
    program = """
import pathlib, sys
sys.modules.update(dict.fromkeys(["libvirt", "polars", "numba", "pydantic"]))
from oddhost.placement.inventory_loader import load_inventory
print(load_inventory(pathlib.Path("cluster.json")).vms[0].name)
load_inventory(None, ["test:///default"])
"""
    process = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout == "web\n"
    assert process.stderr.endswith("pip install 'oddhost[libvirt]'\n")


def test_fingerprint_equals_that_of_release_0_1_0():
    """A different fingerprint would expire the stored plans at an upgrade."""
    hosts = (InventoryHost("a", 8.0, 32.0, "test:///a", "a.example"), InventoryHost("b", 0.0, 0.0, None, None, "down"))
    vms = (Vm("web", "a", 2.0, 4.0, "shop", True, ("a", "b"), "web.example"), Vm("db", "a", 1.0, 0.5))
    inventory = Inventory(hosts, vms, (VmGroup("shop", False, True, ("a",)),), 4.0, 1.5)
    assert inventory.compute_fingerprint() == "99a80d45f33c6a899d5e276fec0e14df934f4ac16cc695d7bf1f144be1ded96c"
