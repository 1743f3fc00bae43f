"""Saved states and blobs: what is stored, under which keys, and what is rejected."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import get_type_hints, is_typeddict

import numpy as np
import pytest

from oddhost import InputError, Monitor, OddhostError
from oddhost.engine.components import HOST_LAYOUT, METRIC_LAYOUT
from oddhost.engine.serialization import (
    dump_feedback,
    dump_feedback_log,
    dump_incident,
    load_feedback,
    load_incident,
    mapper,
)
from oddhost.engine.serialization.blob import decode_blob, describe_dtype, encode_blob, parse_dtype
from oddhost.engine.serialization.migration import FORMAT_1_DTYPES
from oddhost.engine.state import State, StateLayout, declare_component, declare_scalar, declare_table
from tests.engine.synthetic import HOST_PROFILES, HostProfile, SyntheticHost, give_verdict


@pytest.fixture(scope="module")
def monitor():
    host = SyntheticHost(HOST_PROFILES[2], 3)
    fault = host.inject_offset("m1", 50, 3, 30)
    give_verdict(monitor := host.scan(), fault, anomalous=True)
    return monitor


@pytest.fixture
def state_path(tmp_path):
    SyntheticHost(HOST_PROFILES[1], 2).scan().save(tmp_path / "state")
    return tmp_path / "state"


def rewrite_member(path, member, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if name == member else data)


def test_save_keeps_settings(tmp_path):
    Monitor(timezone="Europe/Berlin", sensitivity=np.float32(1), mute=["swap*"]).save(tmp_path / "state")
    loaded = Monitor.load(tmp_path / "state")
    assert (loaded.timezone, loaded.sensitivity, loaded.mute) == ("Europe/Berlin", 1, ("swap*",))


def test_state_size_is_small_and_constant_over_a_year(tmp_path):
    host, monitor, sizes = SyntheticHost(HostProfile(1, 600, 10, 1), 365), Monitor(), []
    for start, end in ((0, 30), (30, 365)):
        monitor.observe(host.to_frame(24 * start, 24 * end))
        monitor.save(tmp_path / "state")
        sizes.append((tmp_path / "state").stat().st_size)
    assert sizes[1] < 1.05 * sizes[0] < 10 * 18_000


def test_load_rejects_later_format(state_path):
    rewrite_member(state_path, "monitor.json", lambda data: json.dumps(json.loads(data) | {"version": 99}))
    with pytest.raises(InputError, match="state format 99"):
        Monitor.load(state_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"\0\0\0", b"\0\1\0", 900)),
        lambda path: rewrite_member(path, "hosts/0", lambda data: data[:-8]),
        lambda path: rewrite_member(path, "hosts/0", lambda data: data.replace(b'"m0", ', b"")),
        lambda path: rewrite_member(path, "hosts/0", lambda data: data.replace(b'"svdd"', b'"eval"')),
        lambda path: rewrite_member(path, "hosts/0", lambda data: data.replace(b":float32:96:", b":float32:95:")),
        lambda path: rewrite_member(path, "hosts/0", lambda data: data.replace(b":float64::", b":object::")),
    ],
)
def test_load_rejects_damaged_state(state_path, damage):
    damage(state_path)
    with pytest.raises(InputError, match="damaged"):
        Monitor.load(state_path)


def test_every_blob_has_version_and_kind(monitor):
    engine = monitor.engine
    blobs = {
        "host": engine.export_host("web"),
        "incident": dump_incident(engine.get_incident_records("web")[0]),
        "feedback": dump_feedback(engine.feedback[0]),
        "feedback log": dump_feedback_log(engine.feedback),
    }
    for kind, data in blobs.items():
        header = json.loads(data.partition(b"\n")[0])
        assert (header["version"], header["kind"]) == (2, kind)


def test_load_incident_reports_later_format(monitor):
    data = dump_incident(monitor.engine.get_incident_records("web")[0]).replace(b'"version": 2', b'"version": 3')
    with pytest.raises(OddhostError, match=r"the incident is in state format 3; .* upgrade"):
        load_incident(data, "the incident")


def test_load_feedback_rejects_wrong_shape(monitor):
    (record,) = monitor.engine.feedback
    assert load_feedback(dump_feedback(record), "the verdict").id == record.id
    with pytest.raises(OddhostError, match="wrong shape"):
        load_feedback(dump_feedback(replace(record, sample=replace(record.sample, names=("one",)))), "the verdict")


def test_decode_blob_rejects_overlapping_arrays():
    data = encode_blob(2, "arrays", [np.zeros(2), np.ones(2)])
    with pytest.raises(ValueError, match="must start at byte 16, got 0"):
        decode_blob(data.replace(b'"start": 16', b'"start": 0'), {})


def test_restore_state_array_copies_fields_by_key():
    class OldLevel(State, name="level"):
        floor = declare_scalar(float, "Swaps its position")
        ceiling = declare_scalar(float, "Swaps its position")
        count = declare_scalar(int, "Is renamed")
        obsolete = declare_scalar(float, "Is removed")

    class NewLevel(State, name="range", key="level"):
        is_new = declare_scalar(bool, "Is added", default=True)
        ceiling = declare_scalar(float, "Swaps its position")
        floor = declare_scalar(float, "Swaps its position")
        sample_count = declare_scalar(int, "Is renamed", key="count")

    class Added(State, name="added"):
        table = declare_table(np.float32, 2, "Is in a new component", default=7)

    class Old(State):
        level = declare_component(OldLevel)

    class New(State):
        range = declare_component(NewLevel)

    old_layout = StateLayout(Old)
    array = old_layout.create_array(1)
    old = Old(array[0]).level
    old.floor, old.ceiling, old.count, old.obsolete = 1.5, 2.5, 3, 4.5
    stored = decode_blob(encode_blob(2, "array", array.view(old_layout.stored_dtype)), {}).value
    new = New(mapper.restore_state_array(stored, StateLayout(New, [Added]))[0])
    assert (new.range.floor, new.range.ceiling, new.range.sample_count, new.range.is_new) == (1.5, 2.5, 3, True)
    assert Added(new["added"]).table.tolist() == [7, 7]


@pytest.mark.parametrize("layout", [HOST_LAYOUT, METRIC_LAYOUT])
def test_parse_dtype_inverts_describe_dtype(layout):
    assert parse_dtype(describe_dtype(layout.stored_dtype)) == layout.stored_dtype


def list_stored_keys():
    keys = {name: sorted(get_type_hints(kind)) for name, kind in vars(mapper).items() if is_typeddict(kind)}
    for name, layout in (("host_state", HOST_LAYOUT), ("metric_states", METRIC_LAYOUT)):
        dtype = layout.stored_dtype
        keys[name] = sorted(f"{key} {dtype[key].base} {list(dtype[key].shape)}" for key in dtype.names)
    return keys


def test_format_keeps_its_keys():
    """Keys may be added. To rename a field, pass `key=`. Any other change needs a new version and a migration."""
    pinned = json.loads(Path(__file__).with_name(f"format_{mapper.FORMAT_VERSION}_keys.json").read_text())
    current = list_stored_keys()
    assert {name: sorted(set(keys).difference(current[name])) for name, keys in pinned.items()} == {
        name: [] for name in pinned
    }


@pytest.mark.parametrize(("name", "layout"), [("host", HOST_LAYOUT), ("metric", METRIC_LAYOUT)])
def test_migration_maps_format_1_fields_to_current_keys(name, layout):
    migrated_keys = {key for key in FORMAT_1_DTYPES[name].names if "." in key}
    assert migrated_keys <= set(layout.stored_dtype.names)
