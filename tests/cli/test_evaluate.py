from pathlib import Path

import pytest

from oddhost.demo import FAULTS, RECORDING
from tests.cli.recordings import get_time_at_minute, write_export

FAULT_RANGE = f"{get_time_at_minute(2000)},{get_time_at_minute(2029)}"


def write_labels(*rows):
    Path("labels.csv").write_text("\n".join(["host,start,end,metrics", *rows]))
    return "--labels", "labels.csv"


def test_evaluate_demo_with_operator(oddhost):
    result = oddhost("evaluate", RECORDING, "--labels", FAULTS, "--operator", "--json").json
    for run in (result["no_verdicts"], result["operator"]):
        assert [run["overall"][name] for name in ("anomalies", "caught", "fault_names_right")] == [4, 1, 1]
        assert run["overall"]["top_metrics_right"] is None
    assert result["operator"]["verdicts"] >= 4
    assert result["operator"]["rounds"][-1]["verdicts"] >= 2


def test_evaluate_output_shows_both_runs_each_host_and_skipped_labels(oddhost):
    sources = write_export(), write_export("other.csv", slice(1900), host="<b>db")
    label_options = write_labels(
        f"web-1,{FAULT_RANGE},cpu_percent", f"web-2,{FAULT_RANGE},", f"web-1,{FAULT_RANGE},cpu"
    )
    result = oddhost(
        "evaluate", *sources, *label_options, "--operator", "--from", get_time_at_minute(1500), "--report", "page.html"
    )
    assert "1,300 records" in result.out
    assert ["Anomalies", "caught", "100.0%", "100.0%"] in map(str.split, result.out.splitlines())
    assert ["<b>db", "0", "-"] in [line.split()[:3] for line in result.out.splitlines()]
    assert "labels.csv:3: label left out: the records have no host 'web-2'" in result.err
    assert "labels.csv:4: lists metrics that the records lack: 'cpu'" in result.err
    page = Path("page.html").read_text()
    assert (page.count("<polyline"), "&lt;b&gt;db" in page, "<b>db" in page) == (12, True, False)
    assert "label left out" in page


def test_evaluate_applies_mute_patterns(oddhost):
    arguments = "evaluate", write_export(), *write_labels(f"web-1,{FAULT_RANGE},"), "--json"
    caught = [oddhost(*arguments, *mute).json["no_verdicts"]["overall"]["caught"] for mute in ([], ["--mute", "cpu*"])]
    assert caught == [1, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--wrong", "0.1"], "require --operator"),
        (["--operator", "--wrong", "10"], "from 0 to 1"),
        (["--operator", "--visit", "often"], "a number and a unit"),
        (["--operator", "--visit", "0s"], "more than zero"),
        (["--from", "noon"], "--from: 'noon' is not a time"),
        (["--from", "2030-01-01"], "no records to evaluate"),
        (["--from", get_time_at_minute(2100)], "labels.csv:2: no label matches"),
        (["--report", "labels.csv"], "is also an input"),
    ],
)
def test_evaluate_rejects_invalid_options(oddhost, options, message):
    assert message in oddhost("evaluate", write_export(), *write_labels(f"web-1,{FAULT_RANGE},"), *options).error
