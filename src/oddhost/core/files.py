"""Atomic file replacement."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from oddhost.core.temporary import create_temporary_directory


def resolve_symlinks(path: Path) -> Path:
    """Return the target of `path`, so that a write goes through a symbolic link and does not replace it."""
    return Path(os.path.realpath(path))


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    The temporary file has a directory of its own, which is removed in either case, or after a kill by the next
    write to the same directory. An existing file's permissions are kept.
    """
    path = resolve_symlinks(path)
    with create_temporary_directory(path.parent) as temporary_directory:
        temporary_path = temporary_directory / "output"
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
