import json
import zlib
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from oddhost import Monitor, OddhostError
from oddhost.cli import run_command
from oddhost.engine.serialization.blob import decode_blob, encode_blob
from oddhost.pipelines import host as host_module
from oddhost.pipelines.methods import METHODS
from oddhost.pipelines.monitor import PaperMonitor
from tests.engine.synthetic import HostProfile, SyntheticHost, get_incidents_between, give_verdict, to_datetime

FAULT_START_HOURS = (30, 40, 55, 62)


@pytest.fixture(scope="module")
def synthetic_host():
    host = SyntheticHost(HostProfile(1, 300, 5, 1e3), 3)
    host.columns["m3"][::7] = np.nan
    host.columns["requests_total"] = np.cumsum(host.columns.pop("m4"))
    for start in FAULT_START_HOURS:
        host.inject_offset("m0 m1", start, 2, 60)
    return host


@pytest.fixture
def state_path(synthetic_host, tmp_path):
    monitor = PaperMonitor("had")
    monitor.observe(synthetic_host.to_frame(0, 45))
    give_verdict(monitor, (30, 32), True)
    monitor.save(tmp_path / "state")
    return tmp_path / "state"


@pytest.fixture
def source_path(synthetic_host, tmp_path):
    synthetic_host.to_frame().write_parquet(tmp_path / "all.parquet")
    return tmp_path / "all.parquet"


def run_oddhost(*arguments):
    return run_command(list(map(str, arguments)))


@pytest.mark.parametrize(("method", "published"), [*((method, False) for method in METHODS), ("had", True)])
def test_restarts_change_no_score_incident_or_verdict(synthetic_host, tmp_path, method, published):
    """The restarts are in the warm-up, at its end, in an open incident, and before and after a daily training."""
    continuous, restarted = PaperMonitor(method, published=published), PaperMonitor(method, published=published)
    steps = [(10, None), (25, None), (31, None), (33, (30, 32)), (45, (40, 42)), (58, (55, 57)), (60, None), (72, None)]
    start = 0
    for end, fault_span in steps:
        records, start = synthetic_host.to_frame(start, end), end
        assert restarted.observe(records).equals(continuous.observe(records))
        for monitor in (continuous, restarted) if fault_span else ():
            give_verdict(monitor, fault_span, True, "surge", author="ann")
            give_verdict(monitor, (end - 1, end), False)
        restarted.save(tmp_path / "state")
        restarted = PaperMonitor.load(tmp_path / "state")
        assert restarted.incidents() == continuous.incidents()
        assert restarted.verdicts() == continuous.verdicts()
        assert restarted.hosts() == continuous.hosts()
    assert get_incidents_between(restarted, 62, 64)


def test_withdrawn_verdict_has_no_effect(synthetic_host, state_path):
    expected, actual = PaperMonitor.load(state_path), PaperMonitor.load(state_path)
    verdict_id = give_verdict(actual, (40, 42), False)
    for monitor in (expected, actual):
        monitor.observe(synthetic_host.to_frame(45, 46))
    actual.withdraw(verdict_id)
    assert actual.observe(synthetic_host.to_frame(46)).equals(expected.observe(synthetic_host.to_frame(46)))


def test_verdict_on_old_range_needs_its_records(synthetic_host, monkeypatch):
    monkeypatch.setattr(host_module, "HISTORY_RECORDS", 300)
    monitor = PaperMonitor("had")
    monitor.observe(synthetic_host.to_frame())
    with pytest.raises(OddhostError, match="pass its records"):
        give_verdict(monitor, (30, 32), True)
    give_verdict(monitor, (30, 32), True, records=synthetic_host.to_frame(24, 32))
    assert get_incidents_between(monitor, 30.5, 31)[0].anomalous


def test_scans_with_state_match_one_scan(synthetic_host, source_path, tmp_path, capsys):
    synthetic_host.to_frame(0, 31).write_parquet(tmp_path / "first.parquet")
    outputs, state_option = [], ["--state", tmp_path / "state"]
    for arguments in ([tmp_path / "first.parquet", *state_option], [source_path, *state_option], [source_path]):
        assert run_oddhost("scan", "--detector", "aad", "--json", *arguments) == 0
        outputs.append([(item["id"], item["end"], item["metrics"]) for item in json.loads(capsys.readouterr().out)])
    assert outputs[0] != outputs[1] == outputs[2]


def test_future_record_does_not_block_later_scans(synthetic_host, state_path, tmp_path):
    future = synthetic_host.to_frame(45, 45.05).with_columns(time=pl.lit(datetime.now(UTC) + timedelta(days=365)))
    pl.concat([synthetic_host.to_frame(45, 46), future]).write_parquet(tmp_path / "future.parquet")
    assert run_oddhost("scan", tmp_path / "future.parquet", "--detector", "had", "--state", state_path) == 0
    [status] = PaperMonitor.load(state_path).hosts()
    assert status.misdated_records == 1
    assert status.last < to_datetime(46)


def test_verdict_command_labels_lists_and_withdraws(state_path, capsys):
    [incident] = get_incidents_between(PaperMonitor.load(state_path), 40.5, 41)
    assert run_oddhost("verdict", incident.id, "--state", state_path, "--fault", "surge", "--json") == 0
    verdict = json.loads(capsys.readouterr().out)
    assert replace(incident, anomalous=True, fault="surge") in PaperMonitor.load(state_path).incidents()
    assert run_oddhost("verdict", "--state", state_path, "--list", "--json") == 0
    assert json.loads(capsys.readouterr().out)[-1] == verdict
    assert run_oddhost("verdict", "--state", state_path, "--withdraw", verdict["id"]) == 0
    assert incident in PaperMonitor.load(state_path).incidents()
    assert run_oddhost("verdict", "--state", state_path, "--suggest") == 1
    assert "needs a state of the default detector" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "is a state of --detector had, not of --detector default"),
        ("--detector aad", "is a state of --detector had, not of --detector aad"),
        ("--detector had --published", "not of --detector had --published"),
        ("--detector had --mute m0", "muted metrics cannot change"),
        ("--detector had --timezone Asia/Tokyo", "uses the time zone UTC"),
    ],
)
def test_scan_rejects_state_with_other_settings(state_path, source_path, capsys, options, message):
    saved_bytes = state_path.read_bytes()
    assert run_oddhost("scan", source_path, "--state", state_path, *options.split()) == 1
    assert message in capsys.readouterr().err
    assert state_path.read_bytes() == saved_bytes


def test_pipeline_rejects_state_of_engine(source_path, tmp_path, capsys):
    Monitor().save(tmp_path / "state")
    assert run_oddhost("scan", source_path, "--state", tmp_path / "state", "--detector", "had") == 1
    assert "is a state of --detector default, not of --detector had" in capsys.readouterr().err
    with pytest.raises(OddhostError, match="is not a state that one of the papers' pipelines saved"):
        PaperMonitor.load(tmp_path / "state")


def rewrite_state(path, *, version=1, **host_changes):
    """Apply a function to each named key of the first host, and write a valid checksum."""
    signature, _, data = path.read_bytes()[:-4].partition(b"\n")
    blob = decode_blob(data, {})
    host = blob.value["hosts"][0]
    host |= {key: change(host[key]) for key, change in host_changes.items()}
    data = signature + b"\n" + encode_blob(version, blob.kind, blob.value)
    path.write_bytes(data + zlib.crc32(data).to_bytes(4))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "format 2.*upgrade"),
        ({"metric_names": lambda names: names[1:]}, "history must be an array"),
        ({"history": lambda history: [history[0][::-1], history[1]]}, "ascending order"),
        ({"training": lambda training: [training[0], training[1] * np.nan, *training[2:]]}, "out of range"),
        ({"training": lambda _: None}, "damaged"),
        ({"drift": lambda _: None}, "damaged"),
        ({"record_count": lambda _: -1}, "record_count"),
        ({"last_us": lambda _: "noon"}, "last_us"),
        ({"first_us": lambda _: 10**30}, "damaged"),
        ({"incidents": lambda _: []}, "does not match the incidents"),
        ({"verdicts": lambda verdicts: [verdicts[0] | {"rows": verdicts[0]["rows"][:0]}]}, "1 to 30 rows"),
    ],
)
def test_load_rejects_invalid_state(state_path, changes, message):
    rewrite_state(state_path, **changes)
    with pytest.raises(OddhostError, match=message):
        PaperMonitor.load(state_path)


def test_load_rejects_truncated_or_corrupted_file(state_path):
    data = state_path.read_bytes()
    for damaged in (data[:30], data[:-1], data[:-100] + bytes([data[-100] ^ 1]) + data[-99:]):
        state_path.write_bytes(damaged)
        with pytest.raises(OddhostError, match="checksum"):
            PaperMonitor.load(state_path)
