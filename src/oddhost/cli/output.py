"""Plain output. Results go to standard output, and all else to standard error, with control characters escaped."""

import sys
from pathlib import Path

from oddhost.core.text import escape_unprintable


def print_stdout(line: str) -> None:
    """Print one line of results."""
    print(escape_unprintable(line), flush=True)


def print_stderr(line: str) -> None:
    """Print one line that is no result."""
    print(escape_unprintable(line), file=sys.stderr, flush=True)


def print_warning(message: str) -> None:
    """Print a warning to standard error."""
    print_stderr(f"warning: {message}")


def print_json(value: object) -> None:
    """Print a value as indented JSON."""
    import json

    print(json.dumps(value, indent=2), flush=True)


def print_report_path(path: Path) -> None:
    """Say where the HTML report is."""
    print_stdout("")
    print_stdout(f"Report: {path}")


def print_lock_notice(state_path: Path) -> None:
    """Say that another process holds the state file."""
    print_stderr(f"Waiting for another oddhost command to release {state_path}.")
