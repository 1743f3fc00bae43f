import shlex
from pathlib import Path

import polars as pl
import pytest

from tests.cli.recordings import get_time_at_minute, write_export


@pytest.fixture
def incident(oddhost):
    (detected,) = oddhost("scan", write_export(), "--state", "state", "--json").json
    return detected


@pytest.fixture
def run_verdict(oddhost):
    return lambda *arguments: oddhost("verdict", "--state", "state", *arguments)


def test_verdict_on_incident_is_saved_listed_and_withdrawn(oddhost, run_verdict, incident):
    def get_incident_label():
        return oddhost("scan", "metrics.csv", "--state", "state", "--json").json[0]["anomalous"]

    saved = run_verdict(incident["id"], "--false-alarm", "--author", "on-call", "--json").json
    assert (saved["start"], saved["anomalous"], saved["author"]) == (incident["start"], False, "on-call")
    assert run_verdict("--list", "--json").json == [saved]
    assert saved["id"] in run_verdict("--list").out
    assert get_incident_label() is False
    assert run_verdict("--withdraw", saved["id"]).out.startswith(f"Withdrew verdict {saved['id']}: normal on web-1")
    assert run_verdict("--list").out == "No verdicts.\n"
    assert get_incident_label() is None


def test_verdict_range_is_parsed_in_state_timezone(oddhost, run_verdict):
    oddhost("scan", write_export(), "--state", "state", "--timezone", "Asia/Tokyo")
    times = ("--start", "2026-03-03 18:20", "--end", "2026-03-03 18:49")
    saved = run_verdict("--host", "web-1", *times, "--fault", "runaway job", "--json").json
    assert (saved["start"], saved["anomalous"], saved["fault"]) == ("2026-03-03T09:20:00Z", True, "runaway job")


def test_verdict_on_old_range_requires_source(oddhost, run_verdict):
    oddhost("scan", write_export(record_count=40_000), "--state", "state")
    old_range = ("--host", "web-1", "--start", get_time_at_minute(1500), "--end", get_time_at_minute(1520), "--real")
    assert "--source" in run_verdict(*old_range).error
    assert run_verdict(*old_range, "--source", "metrics.csv", "--json").json["end"] == "2026-03-03T01:20:00Z"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "specify one of"),
        ("abc --list", "specify one of"),
        ("abc", "specify either"),
        ("abc --fault cpu --false-alarm", "specify either"),
        ("--list --real", "take no"),
        ("abc --real --source metrics.csv", "--source requires"),
        ("--host web-1 --real", "needs all of"),
        ("abc --real", "abc"),
        ("--withdraw abc", "no verdict 'abc'"),
        ("--host web-1 --start invalid --end 2026-03-03T10:00 --real", "--start"),
        ("--host web-9 --start 2026-03-03T09:00 --end 2026-03-03T10:00 --real", "web-9"),
        ("--list --state missing", "no saved state"),
    ],
)
@pytest.mark.usefixtures("incident")
def test_verdict_error_leaves_state_unchanged(run_verdict, arguments, cause):
    before = Path("state").read_bytes()
    assert cause in run_verdict(*arguments.split()).error
    assert Path("state").read_bytes() == before


def test_verdict_suggest_prints_runnable_commands(oddhost):
    host, rows = "it's $(a) host", pl.int_range(pl.len())
    records = pl.read_csv(write_export(rows=slice(1900), host=host))
    offsets = sum(rows.is_between(1700 + 45 * step, 1704 + 45 * step) * (4 + 1.5 * step) for step in range(4))
    records.with_columns(pl.col("cpu_percent") + offsets).write_csv("metrics.csv")
    oddhost("scan", "metrics.csv", "--state", "my state")
    suggest = "verdict", "--state", "my state", "--suggest"
    suggestion = oddhost(*suggest, "--json").json[0]
    assert suggestion["commands"]["real"] in oddhost(*suggest).out
    saved = oddhost(*shlex.split(suggestion["commands"]["normal"])[1:], "--json").json
    assert [saved[key] for key in ("host", "start", "end", "anomalous")] == [
        host,
        suggestion["start"],
        suggestion["end"],
        False,
    ]
    assert suggestion["start"] not in [other["start"] for other in oddhost(*suggest, "--json").json]


def test_verdict_suggest_without_candidates(oddhost):
    oddhost("scan", write_export(rows=slice(20)), "--state", "state")
    assert oddhost("verdict", "--state", "state", "--suggest").out.startswith("No suggestions")
    assert "take no" in oddhost("verdict", "--state", "state", "--suggest", "--real").error
