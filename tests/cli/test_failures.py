"""A failed scan prints one line and changes no file."""

import os
from pathlib import Path

import pytest

from tests.cli.recordings import write_export


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".lock"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "Missing argument"),
        ("missing.csv", "missing.csv: No such file"),
        ("in/a.csv --colour", "No such option"),
        ("in/a.csv --timezone Mars/Olympus", "unknown time zone"),
        ("in/a.csv --sensitivity 0 --state new", "from 0.1 to 20"),
        ("in/a.csv --sensitivity nan", "from 0.1 to 20"),
        ("in/a.csv --date-order ymd", "--date-order"),
        ("in/a.csv --metrics-file missing.csv", "missing.csv"),
        ("in/a.csv --state old.csv", "old.csv"),
        ("in/a.csv --report in/a.csv", "is also an input"),
        ("in/a.csv --scores soft.csv", "is also an input"),
        ("in/a.csv --scores hard.csv", "is also an input"),
        ("in/a.csv --metrics-file old.csv --scores old.csv", "is also an input"),
        ("in --report in/a.csv", "whose files are inputs"),
        ("in --scores in/new.csv", "whose files are inputs"),
        ("missing.csv --report no/report.html", "there is no directory"),
        ("missing.csv --state in", "is a directory"),
        ("missing.csv --report pipe", "not a regular file"),
        ("missing.csv --scores scores.xlsx", ".csv or .parquet"),
        ("missing.csv --report same --state ./same", "name the same file"),
        ("in/a.csv bad.csv --scores old.csv --report new.html --state new", "bad.csv:3"),
    ],
)
def test_scan_error_leaves_files_unchanged(oddhost, arguments, cause):
    Path("in").mkdir()
    write_export("in/a.csv", slice(0, 5))
    Path("soft.csv").symlink_to("in/a.csv")
    Path("hard.csv").hardlink_to("in/a.csv")
    os.mkfifo("pipe")
    Path("old.csv").write_text("kept")
    Path("bad.csv").write_text("time,load\n2026-03-02 10:00,1\ninvalid,2\n2026-03-02 10:02,3\n")
    before = read_files()
    assert cause in oddhost("scan", *arguments.split()).error
    assert read_files() == before


def test_scan_output_follows_symlink_and_keeps_permissions(oddhost):
    Path("private.html").touch(mode=0o600)
    Path("link.html").symlink_to("private.html")
    assert oddhost("scan", write_export(rows=slice(0, 5)), "--report", "link.html").status == 0
    assert "</html>" in Path("private.html").read_text(encoding="utf-8")
    assert Path("private.html").stat().st_mode & 0o777 == 0o600
