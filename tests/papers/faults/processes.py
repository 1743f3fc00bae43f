"""Query the process tree through /proc."""

from contextlib import suppress
from pathlib import Path


def _iter_live_processes():
    """Yield the PID, parent PID and session ID of each process that is not a zombie."""
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent, _, session = path.read_text().rpartition(")")[2].split()[:4]
            if state != "Z":
                yield int(path.parent.name), int(parent), int(session)


def list_children(pid):
    return [child for child, parent, _ in _iter_live_processes() if parent == pid]


def list_descendants(pid):
    return [descendant for child in list_children(pid) for descendant in (child, *list_descendants(child))]


def list_session_processes(leader_pid):
    return [pid for pid, _, session in _iter_live_processes() if session == leader_pid]
