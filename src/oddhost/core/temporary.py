"""Temporary files and directories that do not accumulate when a process is killed.

A file has no name, so the kernel frees it. A directory contains a file that its process keeps locked, so a later
process can tell that it is abandoned. Unlike a process id, a lock is valid across containers, reboots and NFS clients.
"""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

if sys.platform != "win32":
    import fcntl

_PREFIX = ".oddhost-"
_DIRECTORY_NAME = re.compile(re.escape(_PREFIX) + r"\w{8}")
_LOCK_NAME = "oddhost-temporary.lock"


@contextmanager
def create_temporary_file() -> Iterator[Path]:
    """Yield the path of an empty file in the temporary directory, which child processes can open too."""
    with tempfile.TemporaryFile() as file:
        path = Path(os.path.realpath("/proc/self"), "fd", str(file.fileno()))
        if os.access(path, os.R_OK | os.W_OK):
            yield path
            return
    with create_temporary_directory() as directory:  # Without /proc, a file that has no name has no path.
        (directory / "file").touch()
        yield directory / "file"


@contextmanager
def create_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a new private directory in `parent`, by default the temporary directory, and remove it afterwards.

    Abandoned directories in `parent` are removed first.
    """
    remove_abandoned_directories(parent)
    directory = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with (directory / f"{_LOCK_NAME}.new").open("wb") as lock_file:
            # The file gets its name only once it is locked, so the directory never appears abandoned while in use.
            if _try_lock(lock_file):
                Path(lock_file.name).rename(directory / _LOCK_NAME)
            try:
                yield directory
            finally:
                _remove_contents(directory)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def remove_abandoned_directories(parent: Path | None = None) -> None:
    """Remove the directories of `create_temporary_directory` in `parent` whose process has ended.

    Symbolic links, other users' directories and directories without the lock file are kept. Errors are ignored.
    """
    if sys.platform == "win32":
        return
    with suppress(OSError), os.scandir(parent or tempfile.gettempdir()) as entries:
        for entry in entries:
            with suppress(OSError):
                if _is_own_directory(entry):
                    _remove_if_abandoned(Path(entry.path))


def _is_own_directory(entry: os.DirEntry[str]) -> bool:
    return (
        _DIRECTORY_NAME.fullmatch(entry.name) is not None
        and entry.is_dir(follow_symlinks=False)
        and entry.stat(follow_symlinks=False).st_uid == os.geteuid()
    )


def _remove_if_abandoned(directory: Path) -> None:
    with (directory / _LOCK_NAME).open("r+b") as lock_file:
        if not _try_lock(lock_file):
            return
        _remove_contents(directory)
    shutil.rmtree(directory)


def _remove_contents(directory: Path) -> None:
    """Remove all but the lock file, so that a later process completes a removal that is interrupted."""
    with suppress(OSError):
        for path in list(directory.iterdir()):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != _LOCK_NAME:
                path.unlink()


def _try_lock(file: IO[bytes]) -> bool:
    """Lock `file` until it is closed. Return False if it is locked already, or if locks are not supported."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
