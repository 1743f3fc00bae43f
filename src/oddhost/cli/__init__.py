"""The `oddhost` command line: option parsing and output. A user error becomes one line on standard error."""

import gc
import signal
import sys
import warnings
from typing import NoReturn

import typer

from oddhost.cli.commands import app
from oddhost.cli.output import print_stderr, print_warning
from oddhost.core.errors import InputWarning, OddhostError


def run_command(arguments: list[str]) -> int:
    """Run the command given by `arguments`, without the program name, and return its exit status."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", InputWarning)
        warnings.showwarning = lambda message, *_, **__: print_warning(str(message))
        try:
            return app(arguments or ["--help"], prog_name="oddhost", standalone_mode=False) or 0
        except typer.TyperException as error:
            print_stderr(f"error: {error.format_message()}")
            return error.exit_code
        except OddhostError as error:
            print_stderr(f"error: {error}")
        except OSError as error:
            print_stderr(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    return 1


def main() -> NoReturn:
    """Run the command in `sys.argv` and exit with its status."""
    # Importing the libraries creates many objects, which the garbage collector would otherwise traverse repeatedly.
    gc.set_threshold(50_000)
    # Unwinding the stack on SIGTERM removes partly written files.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(run_command(sys.argv[1:]))
