"""`scan_sources`, the Python entry point. tests/cli covers the behaviour that it shares with `oddhost scan`."""

import json
from pathlib import Path

import polars as pl
import pytest

from oddhost import Monitor, OddhostError, read
from oddhost.cli import run_command
from oddhost.scan import DetectorOptions, ReaderOptions, scan_sources
from tests.cli.recordings import RECORD_COUNT, write_export


@pytest.fixture(autouse=True)
def _use_empty_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("sources", ["metrics.csv", Path("metrics.csv"), [Path("metrics.csv")]], ids=repr)
def test_scan_sources_matches_monitor(sources):
    monitor = Monitor()
    monitor.observe(read(write_export()))
    result = scan_sources(sources)
    assert len(result.incidents) == 1
    assert (result.incidents, result.hosts) == (monitor.incidents(), monitor.hosts())
    assert (result.warnings, result.settings) == ([], [])


def test_scan_result_json_matches_command(capsys):
    assert run_command(["scan", str(write_export()), "--json"]) == 0
    assert scan_sources("metrics.csv").to_json() == json.loads(capsys.readouterr().out)


def test_scan_sources_writes_outputs_and_prints_nothing(capsys):
    stages = []
    result = scan_sources(
        write_export(),
        state="state",
        scores="scores.csv",
        report="report.html",
        progress=lambda stage, done, total: stages.append(stage),
    )
    assert Monitor.load("state").incidents() == result.incidents
    assert pl.read_csv("scores.csv").height == RECORD_COUNT
    assert result.incidents[0].id in Path("report.html").read_text(encoding="utf-8")
    assert list(dict.fromkeys(stages)) == ["Reading", "Scanning", "Writing the report"]
    assert capsys.readouterr() == ("", "")


def test_scan_sources_resumes_with_saved_settings():
    first = scan_sources(
        write_export(rows=slice(1500)),
        reader_options=ReaderOptions(timezone="Asia/Tokyo"),
        detector_options=DetectorOptions(sensitivity=5, mute="swap*"),
        state="state",
    )
    assert first.warnings == ["--mute swap* matches no metric in these records"]
    second = scan_sources(write_export(), state="state")
    assert (str(second.timezone), second.settings) == ("Asia/Tokyo", ["Sensitivity: 5", "Muted: swap*"])
    assert second.warnings == ["skipped 1,500 records no later than the host's last in the state"]


def test_scan_sources_rejects_different_metric_metadata():
    scan_sources(write_export(rows=slice(5)), state="state")
    Path("metrics.toml").write_text("[requests]\nleast_change = 10\n")
    with pytest.raises(OddhostError, match="different metric metadata"):
        scan_sources("metrics.csv", state="state", detector_options=DetectorOptions(metrics_file="metrics.toml"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 2}, "workers=2 requires ray"),
        ({"ray": "local", "workers": 0}, "workers must be at least 1, got 0"),
        ({"ray": "local", "detector_options": DetectorOptions(detector="aad")}, "'aad' cannot be used with ray"),
        ({"detector_options": DetectorOptions(detector="aad", sensitivity=1)}, "takes no --sensitivity"),
        ({"detector_options": DetectorOptions(published=True)}, "--published requires --detector"),
        ({"detector_options": DetectorOptions(detector="other")}, "'other'"),
        ({"report": "metrics.csv"}, "is also an input"),
    ],
)
def test_scan_sources_rejects_invalid_options(options, message):
    with pytest.raises(OddhostError, match=message):
        scan_sources(write_export(rows=slice(5)), **options)
