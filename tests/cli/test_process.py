"""Behaviour that depends on the process: imports, locks, standard input and terminals."""

import os
import pty
import select
import subprocess
import sys

import numba

from oddhost import Monitor, read
from oddhost.cli import progress
from oddhost.scan.state import lock_state
from tests.cli.recordings import write_export

COMMAND = [sys.executable, "-m", "oddhost"]


def test_help_imports_no_heavy_library():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout.split()[:2]) == (0, ["Usage:", "oddhost"])
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numba", "numpy", "polars", "jinja2", "rich", "pydantic"}


def test_scan_waits_for_state_lock_and_keeps_concurrent_changes(tmp_path):
    state, own_source = tmp_path / "state", write_export(tmp_path / "a.csv", slice(0, 5), host="a")
    with lock_state(state), write_export(tmp_path / "b.csv", slice(0, 5), host="b").open() as stdin:
        process = subprocess.Popen([*COMMAND, "scan", "-", "--state", state], stdin=stdin, stderr=subprocess.PIPE)
        assert process.stderr.readline().startswith(b"Waiting for another")
        monitor = Monitor()
        monitor.observe(read(own_source))
        monitor.save(state)
    process.communicate()
    assert [host.host for host in Monitor.load(state).hosts()] == ["a", "b"]


def test_scan_refuses_to_overwrite_standard_input(tmp_path):
    source = write_export(tmp_path / "a.csv", slice(0, 5))
    with source.open() as stdin:
        result = subprocess.run([*COMMAND, "scan", "-", "--scores", source], stdin=stdin, capture_output=True)
    assert (result.returncode, result.stderr.endswith(b"is also an input\n")) == (1, True)


def test_progress_bar_appears_on_terminal(monkeypatch):
    primary_fd, secondary_fd = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    with open(secondary_fd, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        with progress.show_progress_bar() as update_bar:
            update_bar("Reading", 9, 9)
            update_bar("Scanning", 1, 4)
            output = b""
            while b"25%" not in output:
                assert select.select([primary_fd], [], [], 30)[0]
                output += os.read(primary_fd, 4096)
    os.close(primary_fd)
    assert b"Scanning" in output


def test_compile_notice_is_printed_once(capsys):
    def double(number):
        return 2 * number

    double.__module__ = "oddhost.svm"
    with progress.show_compile_notice():
        compiled = numba.njit(double)
        assert (compiled(1), compiled(1.5)) == (2, 3.0)
    assert capsys.readouterr().err.count("Compiling") == 1


def test_remote_commands_do_not_import_numba():
    modules = "oddhost.cli.tables, oddhost.server.client, oddhost.sources.timestamps, oddhost.placement.cluster_health"
    code = f"import sys, {modules}; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_scan_of_files_imports_no_server_library(tmp_path):
    source = write_export(tmp_path / "a.csv", slice(0, 5))
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "scan", source], capture_output=True, text=True, check=True
    )
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert imported & {"polars", "httpx", "sqlalchemy", "sklearn", "ray", "scipy.optimize"} == {"polars"}
