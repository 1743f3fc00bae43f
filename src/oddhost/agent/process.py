"""Child processes whose output the agent parses: sar, perf and virsh."""

import os
import select
import signal
import subprocess
from contextlib import suppress

_READ_BYTES = 1 << 16


def build_child_environment() -> dict[str, str]:
    """Return the environment without the token and without the S_ variables, which change sysstat's output format."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("S_", "ODDHOST_"))}
    return inherited | {"LC_ALL": "C", "TZ": "UTC0"}


def decode_output(output: bytes) -> str:
    """Decode a child's output as UTF-8.

    The kernel allows any bytes in a device's name. Invalid ones are escaped, so that distinct names stay distinct and
    one device cannot stop the collection of all metrics.
    """
    return output.decode(errors="backslashreplace")


class ChildProcess:
    """A long-running child whose stdout and stderr are read together, line by line.

    If the agent is killed, the child ends with SIGPIPE at its next write.
    """

    def __init__(self, command: list[str]) -> None:
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=build_child_environment(),
            # Ctrl-C must reach only the agent, which then kills the child's whole process group.
            start_new_session=True,
        )
        self._partial_line = b""

    def fileno(self) -> int:
        """Return the file descriptor of the output, for `select`."""
        assert self._process.stdout
        return self._process.stdout.fileno()

    def read_lines(self) -> list[str]:
        """Return the complete lines since the last call, without blocking. Raises EOFError once the child has ended."""
        output = b""
        while select.select([self], [], [], 0)[0]:
            if not (chunk := os.read(self.fileno(), _READ_BYTES)):
                if not output:
                    raise EOFError
                break
            output += chunk
        *lines, self._partial_line = (self._partial_line + output).split(b"\n")
        return [decode_output(line) for line in lines]

    def close(self) -> None:
        """Kill the child and its descendants."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            assert self._process.stdout
            self._process.stdout.close()
            self._process.wait()
