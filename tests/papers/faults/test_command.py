import json
import os
import signal
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddhost.evaluate import read_labels
from oddhost.papers.faults.campaign import build_schedule
from oddhost.papers.faults.catalogue import FAULTS
from tests.papers.faults.processes import list_children, list_descendants, list_session_processes
from tests.servers import wait_until

COMMAND = [sys.executable, "-m", "oddhost", "inject"]


def run_inject(directory, *arguments, answer="", **options):
    return subprocess.run(
        [*COMMAND, *arguments], cwd=directory, input=answer, capture_output=True, text=True, **options
    )


def test_inject_list_json_matches_catalogue_and_docs(tmp_path):
    entries = json.loads(run_inject(tmp_path, "--list", "--json").stdout)
    assert [(fault["name"], fault["type"]) for fault in entries] == [
        (fault.name, fault.type) for fault in FAULTS.values()
    ]
    page = (Path(__file__).parents[3] / "docs/inject.md").read_text()
    assert all(f"| `{fault['name']}` | {fault['about']} |" in page for fault in entries)


@pytest.mark.parametrize("answer", ["", "n\n", "\n"])
def test_inject_starts_nothing_without_confirmation(tmp_path, answer):
    result = run_inject(tmp_path, "network-udp", answer=answer)
    assert result.returncode == 1
    assert "nothing was started" in result.stderr
    assert not list(tmp_path.iterdir())


def test_inject_appends_labels_that_evaluate_reads(disk_directory):
    options = ["--seconds", "1", "--intensity", "0.01", "--folder", disk_directory, "--host", "web, 1"]
    assert run_inject(disk_directory, "network-udp", *options, answer="y\n").returncode == 0
    assert run_inject(disk_directory, "memory-leak", "DISK-IO", *options, "--yes").returncode == 0
    labels = read_labels(disk_directory / "labels.csv")
    assert [(label.host, label.fault) for label in labels] == [
        ("web, 1", name) for name in ("network", "memory", "disk")
    ]
    assert labels[0].end < labels[1].start == labels[2].start
    assert [path.name for path in disk_directory.iterdir()] == ["labels.csv"]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_inject_leaves_no_process_or_file_after_signal(disk_directory, program, signal_number):
    program("stress-ng")
    arguments = ["cpu-hog", "disk-fill", "--intensity", "0.01", "--seconds", "60", "--folder", disk_directory, "--yes"]
    with subprocess.Popen([*COMMAND, *arguments], cwd=disk_directory, stdout=subprocess.DEVNULL) as command:
        wait_until(lambda: len(list_descendants(command.pid)) >= 2 + len(os.sched_getaffinity(0)))
        workers = list_children(command.pid)
        command.send_signal(signal_number)
    wait_until(lambda: not any(map(list_session_processes, workers)), 10)
    assert [path.name for path in disk_directory.iterdir()] == ["labels.csv"]
    labels = read_labels(disk_directory / "labels.csv")
    assert len(labels) == (0 if signal_number == signal.SIGKILL else 2)
    assert all((label.end - label.start).total_seconds() < 50 for label in labels)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cpu-fire"], "unknown fault 'cpu-fire'"),
        (["disk-io", "disk-io"], "one fault, or two different"),
        (["disk-io", "cpu-forks", "memory-leak"], "one fault, or two different"),
        (["disk-io", "--intensity", "50"], "intensity must be"),
        (["disk-io", "--intensity", "nan"], "intensity must be"),
        (["disk-io", "--seconds", "86400"], "seconds must be from"),
        (["disk-io", "--seconds", "0"], "seconds must be from"),
        (["disk-io", "--folder", "/dev/shm"], "local disk"),
        (["disk-io", "--folder", "nowhere"], "nowhere: No such file"),
        (["cpu-forks", "--labels", "nowhere/labels.csv"], "No such file"),
        (["cpu-forks", "--labels", "other.csv"], "other.csv:1: is not a file of injected faults"),
        (["--campaign", "--gap", "-1"], "gap must be"),
        (["--campaign", "--intensity", "1"], "--campaign takes"),
        ([], "one of"),
    ],
)
def test_inject_rejects_invalid_arguments(tmp_path, arguments, message):
    (tmp_path / "other.csv").write_text("a,b\n")
    result = run_inject(tmp_path, *arguments, "--yes")
    assert result.returncode
    assert message in result.stderr
    assert "Injecting" not in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["a,b\n"]


def test_inject_rejects_labels_file_with_invalid_utf8(tmp_path):
    content = b"host,start,end,fault,subtype,intensity\n\xff\n"
    (tmp_path / "labels.csv").write_bytes(content)
    result = run_inject(tmp_path, "cpu-forks", "--yes")
    assert "labels.csv: is not a file of injected faults" in result.stderr
    assert (tmp_path / "labels.csv").read_bytes() == content


def test_inject_names_missing_program(tmp_path):
    assert "needs the program stress-ng" in run_inject(tmp_path, "cpu-hog", "--yes", env={"PATH": str(tmp_path)}).stderr


def test_inject_writes_no_label_for_failed_fault(tmp_path):
    result = run_inject(tmp_path, "cpu-forks", "--yes", env={"PATH": str(tmp_path)})
    assert "cpu-forks failed" in result.stderr
    assert read_labels(tmp_path / "labels.csv") == []


@given(st.integers(), st.integers(1, 600), st.integers(0, 600))
def test_build_schedule_has_every_fault_twice_and_six_pairs(seed, seconds, gap):
    steps = build_schedule(seed, seconds, gap, Path())
    assert steps == build_schedule(seed, seconds, gap, Path()) != build_schedule(abs(seed) + 1, seconds, gap, Path())
    assert len({step.injection for step in steps}) == 40
    assert Counter(len(step.injection.faults) for step in steps) == {1: 34, 2: 6}
    assert all(
        0.75 * gap <= later.start_seconds - earlier.end_seconds <= 1.25 * gap for earlier, later in pairwise(steps)
    )


def test_inject_dry_run_prints_schedule(tmp_path):
    assert len(run_inject(tmp_path, "--campaign", "--seed", "3", "--dry-run").stdout.splitlines()) == 40
    assert not list(tmp_path.iterdir())
