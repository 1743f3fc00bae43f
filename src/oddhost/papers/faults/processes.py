"""Child processes that the kernel kills when their parent exits, for any reason."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PR_SET_PDEATHSIG = 1


@contextmanager
def spawn_child(module: str, *arguments: object) -> Iterator["subprocess.Popen[str]"]:
    """Run a Python module in a new session with stderr piped, and kill its process group on exit from the context."""
    prctl, parent_pid = ctypes.CDLL(None).prctl, os.getpid()

    def set_parent_death_signal() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent_pid:  # the parent exited before the signal was set
            os._exit(1)

    with subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        errors="replace",  # stderr is only quoted in an error message
        start_new_session=True,
        preexec_fn=set_parent_death_signal,
    ) as process:
        try:
            yield process
        finally:
            _kill_process_group(process)


def read_exit_reason(process: "subprocess.Popen[str]") -> str:
    """Return the last stderr line of a process that has exited, or its exit status if it wrote none."""
    _kill_process_group(process)  # its children would keep the pipe open
    lines = process.communicate()[1].strip().splitlines()
    return lines[-1] if lines else f"exit status {process.returncode}"


def _kill_process_group(process: "subprocess.Popen[str]") -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
