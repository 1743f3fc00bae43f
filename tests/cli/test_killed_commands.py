"""What a command leaves on disk when it receives SIGKILL, and after the next run."""

import gzip
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from oddhost.server.store.backup import create_backup
from oddhost.server.store.database import Database
from tests.cli.recordings import write_export

KILL_AT_CALL = """
import os, pkgutil, signal, sys
from oddhost.cli import run_command
from oddhost.sources import spill
spill.MAX_BUFFER_BYTES = 100
owner, _, name = sys.argv[1].rpartition(".")
setattr(pkgutil.resolve_name(owner), name, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
run_command(sys.argv[2:])
"""


@pytest.fixture
def run_oddhost(tmp_path):
    (tmp_path / "tmp").mkdir()

    def run_oddhost(*arguments, kill_at=None, stdin=b""):
        program = ["-c", KILL_AT_CALL, kill_at] if kill_at else ["-m", "oddhost"]
        environment = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
        command = [sys.executable, *program, *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=environment, input=stdin, capture_output=True)
        assert result.returncode == (-signal.SIGKILL if kill_at else 0), result.stderr

    return run_oddhost


@pytest.fixture
def backup_path(tmp_path):
    with closing(Database.from_file(tmp_path / "original")) as database:
        database.migrate()
        create_backup(database, tmp_path / "backup")
    return tmp_path / "backup"


@pytest.mark.parametrize("kill_at", ["oddhost.sources.spill.SpillBuffer._load_windows", "os.fsync"])
def test_scan_removes_files_of_killed_scan(run_oddhost, tmp_path, kill_at):
    stdin = gzip.compress(write_export(tmp_path / "a.csv", slice(0, 50)).read_bytes())
    (tmp_path / "out").mkdir()
    arguments = ["scan", "-", "--scores", "out/scores.parquet"]
    run_oddhost(*arguments, kill_at=kill_at, stdin=stdin)
    assert not any((tmp_path / "tmp").iterdir())
    assert any((tmp_path / "out").iterdir())
    run_oddhost(*arguments, stdin=stdin)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["scores.parquet"]


def test_restore_and_backup_remove_files_of_killed_runs(run_oddhost, tmp_path, backup_path):
    for arguments in (["restore", backup_path, "--data", "data"], ["backup", "copy", "--data", "data"]):
        run_oddhost(*arguments, kill_at="oddhost.server.store.backup._copy_tables")
        assert len(list(tmp_path.rglob(".oddhost-*"))) == 1
        run_oddhost(*arguments)
        assert not list(tmp_path.rglob(".oddhost-*"))


def test_serve_removes_files_of_killed_restore(run_oddhost, tmp_path, backup_path):
    run_oddhost("restore", backup_path, "--data", "data", kill_at="oddhost.server.store.backup._copy_tables")
    run_oddhost("serve", "--data", "data", kill_at="oddhost.server.http_server.open_http_server")
    assert not list(tmp_path.rglob(".oddhost-*"))
