import csv
import re
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from oddhost import Monitor, read
from oddhost.demo import FAULTS, RECORDING
from tests.cli.recordings import FAULT_ROWS, RECORD_COUNT, get_time_at_minute, write_export


def test_demo_detects_and_names_four_faults(oddhost):
    result = oddhost("demo")
    assert (result.status, result.err) == (0, "")
    detected = re.findall(r"^(\S+ \S+) .* (?:warning|critical) +(\w+) +web-1", result.out, re.MULTILINE)
    faults = list(csv.DictReader(FAULTS.read_text().splitlines()))
    assert [name for _, name in detected] == [fault["fault"] for fault in faults]
    for (start, _), fault in zip(detected, faults, strict=True):
        assert abs(datetime.fromisoformat(f"{start}Z") - datetime.fromisoformat(fault["start"])) < timedelta(seconds=20)
    assert result.out.startswith("4 incidents on web-1\n")
    assert max(map(len, result.out.splitlines())) <= 80
    assert Path("oddhost-demo.html").read_text(encoding="utf-8").count("<article") == 4


def test_scan_json_prints_only_incident_array(oddhost):
    (incident,) = oddhost("scan", write_export(), "--json", "--report", "report.html").json
    assert (incident["host"], incident["fault"], incident["metrics"][0]["name"]) == ("web-1", "cpu", "cpu_percent")
    assert (
        get_time_at_minute(FAULT_ROWS.start)
        <= datetime.fromisoformat(incident["start"])
        < get_time_at_minute(FAULT_ROWS.start + 5)
    )
    assert incident["metrics"][0]["actual"] == pytest.approx(90, abs=6)
    assert incident["metrics"][0]["expected"] == pytest.approx(20, abs=3)


@pytest.mark.parametrize("name", ["scores.csv", "scores[1].PARQUET"])
def test_scan_scores_match_monitor(oddhost, name):
    assert oddhost("scan", write_export(), "--scores", name).status == 0
    scores = Monitor().observe(read("metrics.csv"))
    with open(name, "rb") as file:
        written = pl.read_csv(file, schema=scores.schema) if name.endswith("csv") else pl.read_parquet(file)
    assert_frame_equal(written, scores)
    assert {path.name for path in Path().iterdir()} == {"metrics.csv", name}


def test_scan_resumes_from_state_and_skips_old_records(oddhost):
    expected = oddhost("scan", write_export(), "--json").json
    oddhost("scan", write_export("first.csv", slice(0, 2010)), "--state", "state")
    second = oddhost("scan", write_export("second.csv", slice(1900, None)), "--state", "state", "--json")
    assert second.json == expected
    assert "skipped 110 records" in second.err
    repeated = oddhost("scan", "metrics.csv", "--state", "state", "--json", "--report", "report.html")
    assert repeated.json == expected
    assert f"skipped {RECORD_COUNT:,} records" in repeated.err


def test_scan_keeps_state_timezone(oddhost):
    oddhost("scan", write_export(rows=slice(0, 5)), "--state", "state", "--timezone", "Asia/Tokyo")
    assert "2026-03-02 09:00:00 to" in oddhost("scan", write_export(), "--state", "state").out
    assert "Asia/Tokyo" in oddhost("scan", write_export(), "--state", "state", "--timezone", "Europe/Rome").error


def test_scan_reports_remaining_warm_up_records(oddhost):
    result = oddhost("scan", write_export(rows=slice(0, 12)), "--report", "report.html")
    assert result.status == 0
    assert result.out.startswith("Too little data")
    needed = int(re.search(r"has 12 records and needs (\d+) more records \(about \d+ ", result.err)[1])
    assert "needs" in Path("report.html").read_text(encoding="utf-8")
    assert oddhost("scan", write_export(rows=slice(0, 12 + needed + 1))).out.startswith("No incidents")


def test_scan_reports_exact_warm_up_for_one_second_data(oddhost):
    def scan_first_records(count):
        read(RECORDING).head(count).write_parquet("short.parquet")
        return oddhost("scan", "short.parquet")

    needed = int(
        re.search(r"needs (\d+) more records \(about \d+ min.* at one every 1 s\)", scan_first_records(150).err)[1]
    )
    assert scan_first_records(150 + needed - 1).out.startswith("Too little data")
    assert scan_first_records(150 + needed).out.startswith("No incidents")


def test_scan_passes_reader_options(oddhost):
    Path("odd.csv").write_text("seen,load\n03/04/2026 10:00,1\n03/04/2026 10:01,2\n")
    result = oddhost("scan", "odd.csv", "--time-column", "seen", "--date-order", "dmy", "--host", "db-7")
    assert "2026-04-03 10:00:00" in result.out
    assert "db-7" in result.err


def test_scan_escapes_names_for_terminal_and_spreadsheet(oddhost):
    source = write_export(host="=1+1[red]\x1b[2J", cpu_metric="cpu[/b]\x1b]0;x\x07")
    result = oddhost("scan", source, "--scores", "scores.csv")
    assert r"=1+1[red]\x1b[2J" in result.out
    assert r"cpu[/b]\x1b]0;x\x07" in result.out
    assert "\x1b" not in result.out + result.err
    assert pl.read_csv("scores.csv")["host"][0].startswith("'=1+1")


def test_scan_table_fits_long_host_name_in_80_columns(oddhost):
    host = "ip-10-120-33-207.eu-central-1.compute.example.org"
    _, table = oddhost("scan", write_export(host=host)).out.split("\n\n")
    assert host in table
    assert max(map(len, table.splitlines())) <= 80


def test_scan_repeats_headline_after_long_table(oddhost):
    sources = [write_export(f"{number}.csv", host=f"web-{number}") for number in range(11)]
    first, *_, last = oddhost("scan", *sources).out.splitlines()
    assert first == last == "11 incidents on 11 of 11 hosts"
