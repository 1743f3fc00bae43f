"""Decode Parquet columns in a child process with a memory limit, to find out whether that is safe in this one.

This is for the delta encodings, whose value counts and string lengths are inside the compressed pages. The child is
reused, because starting it costs more than reading a small file. It exits when its standard input is closed.
"""

import atexit
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import polars as pl

MEMORY_LIMIT_BYTES = 1 << 30

_CHILD_ENVIRONMENT = {"POLARS_MAX_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "RUST_BACKTRACE": "0"}

_idle_children: list["subprocess.Popen[bytes]"] = []
_lock = threading.Lock()


def can_decode_columns(path: Path, column_indices: list[int], row_count: int, rows_per_read: int) -> bool:
    """Return whether each `rows_per_read` rows of the columns can be decoded within MEMORY_LIMIT_BYTES."""
    request = json.dumps([str(path.absolute()), column_indices, row_count, rows_per_read]).encode() + b"\n"
    with _lock:
        # A reused child can fail for reasons other than this file, so only the failure of a new one counts.
        if _idle_children and _send_request(_idle_children.pop(), request):
            return True
        child = subprocess.Popen(
            [sys.executable, "-P", __file__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _CHILD_ENVIRONMENT,
        )
        return _send_request(child, request)


def _send_request(child: "subprocess.Popen[bytes]", request: bytes) -> bool:
    """Return whether `child` completed `request`. If so it becomes idle, and otherwise it is stopped."""
    is_complete = False
    try:
        with suppress(BrokenPipeError):
            if child.stdin and child.stdout:
                child.stdin.write(request)
                is_complete = bool(child.stdout.readline())
    finally:
        if is_complete:
            _idle_children.append(child)
        else:
            _stop_child(child)
    return is_complete


def _stop_child(child: "subprocess.Popen[bytes]") -> None:
    with child:
        child.kill()


@atexit.register
def _stop_idle_children() -> None:
    while _idle_children:
        _stop_child(_idle_children.pop())


def _serve_requests() -> None:
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        inherited_limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
        if not 0 <= inherited_limit <= MEMORY_LIMIT_BYTES:
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    for path, column_indices, row_count, rows_per_read in map(json.loads, sys.stdin):
        table = pl.scan_parquet(path, glob=False, hive_partitioning=False).select(pl.nth(column_indices))
        for offset in range(0, row_count, rows_per_read):
            table.slice(offset, rows_per_read).collect()
        os.write(sys.stdout.fileno(), b"\n")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_children.clear)
if __name__ == "__main__":
    _serve_requests()
