"""The agent's log. The agent runs for months, so a persistent failure is logged only once."""

import sys
from collections.abc import Callable

from oddhost.core.text import escape_unprintable

LogFunction = Callable[[str], None]


def log_to_stderr(message: str) -> None:
    """Write `message` as one line, in a single write so that the lines of two threads do not interleave."""
    sys.stderr.write(escape_unprintable(message) + "\n")


class DeduplicatingLogger:
    """Logs a failure when it starts or its message changes, and `recovery_message` when it ends."""

    def __init__(self, log: LogFunction, recovery_message: str) -> None:
        self._log = log
        self._recovery_message = recovery_message
        self._last_warning = ""

    def report_failure(self, message: str) -> None:
        """Log `message` as a warning, unless it repeats the current one."""
        if message != self._last_warning:
            self._log(f"warning: {message}")
        self._last_warning = message

    def report_success(self) -> None:
        """Log the recovery message if a failure was reported since the last success."""
        if self._last_warning:
            self._log(self._recovery_message)
        self._last_warning = ""
