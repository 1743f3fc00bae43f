import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from oddhost.core.temporary import create_temporary_directory, create_temporary_file, remove_abandoned_directories

HOLD_DIRECTORY = """
import sys
from oddhost.core.temporary import create_temporary_directory
with create_temporary_directory(sys.argv[1]) as directory:
    (directory / "nested").mkdir()
    (directory / "nested" / "link").symlink_to(sys.argv[1])
    print(directory, flush=True)
    sys.stdin.read()
"""


@contextmanager
def hold_directory(parent):
    """Yield the temporary directory of another process, and then kill that process."""
    command = [sys.executable, "-c", HOLD_DIRECTORY, parent]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Path(process.stdout.readline().strip())
        finally:
            process.kill()


def test_directory_is_removed_only_after_its_process_is_killed(tmp_path):
    with create_temporary_directory(tmp_path) as own_directory:
        with hold_directory(tmp_path) as other_directory:
            remove_abandoned_directories(tmp_path)
            assert set(tmp_path.iterdir()) == {own_directory, other_directory}
        remove_abandoned_directories(tmp_path)
        assert list(tmp_path.iterdir()) == [own_directory]
    assert not any(tmp_path.iterdir())


def test_remove_abandoned_directories_keeps_foreign_files(tmp_path):
    with hold_directory(tmp_path) as directory:
        pass
    (tmp_path / ".oddhost-symlink0").symlink_to(directory.rename(tmp_path / "rescued"))
    (tmp_path / ".oddhost-unlocked").mkdir()
    (tmp_path / ".oddhost-unlocked" / "output").touch()
    (tmp_path / ".oddhost-file0000").touch()
    expected = sorted(tmp_path.glob("*/*")), sorted(tmp_path.iterdir())
    remove_abandoned_directories(tmp_path)
    assert (sorted(tmp_path.glob("*/*")), sorted(tmp_path.iterdir())) == expected


def test_remove_abandoned_directories_keeps_those_of_other_users(tmp_path, monkeypatch):
    with hold_directory(tmp_path) as directory:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    remove_abandoned_directories(tmp_path)
    assert directory.is_dir()


@pytest.mark.parametrize("has_proc", [True, False])
def test_temporary_file_is_readable_by_child_process(tmp_path, monkeypatch, has_proc):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if not has_proc:
        monkeypatch.setattr(os, "access", lambda *_: False)
    with create_temporary_file() as path:
        path.write_text("content")
        assert subprocess.check_output(["cat", path]) == b"content"
        assert any(tmp_path.iterdir()) != has_proc
    assert not any(tmp_path.iterdir())
