"""`oddhost demo`."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from oddhost.cli.commands.scan import print_scan_result
from oddhost.cli.commands.serve import build_login_link
from oddhost.cli.options.validation import UsageError, require_extra
from oddhost.cli.output import print_stdout

if TYPE_CHECKING:
    from oddhost.server.http_server import HttpServer


def run_demo(
    report: Annotated[Path, Option(metavar="FILE", help="Where to write the report.")] = Path("oddhost-demo.html"),
    serve: Annotated[bool, Option("--serve", help="Open the recording in the web console instead.")] = False,
    port: Annotated[
        int, Option(metavar="N", min=0, max=65_535, help="With --serve: the port. 0 selects a free one.")
    ] = 0,
) -> None:
    """Scan a bundled recording and write its report."""
    if port and not serve:
        raise UsageError("--port requires --serve")
    if serve:
        _serve_recording(port)
    else:
        _scan_recording(report)


def _scan_recording(report: Path) -> None:
    from oddhost.cli.progress import show_compile_notice, show_progress_bar
    from oddhost.demo import RECORDING
    from oddhost.scan import scan_sources

    with show_compile_notice(), show_progress_bar() as progress:
        result = scan_sources(RECORDING, report=report, progress=progress)
    print_scan_result(result, report, as_json=False)


def _serve_recording(port: int) -> None:
    require_extra("server")
    import webbrowser

    from oddhost.cli.progress import show_compile_notice

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with show_compile_notice(), open_demo_server(port) as http_server:
        link = build_login_link(http_server.server.config.url, http_server.server.first_token)
        print_stdout(f"Log in: {link}")
        print_stdout("Ctrl+C stops the demo and discards your verdicts.")
        if sys.stdout.isatty():
            threading.Thread(target=webbrowser.open, args=(link,), daemon=True).start()
        http_server.run()


@contextmanager
def open_demo_server(port: int) -> Iterator["HttpServer"]:
    """Yield a server, not yet running, that has processed the recording and keeps its data in a temporary directory."""
    from oddhost import read
    from oddhost.core.temporary import create_temporary_directory
    from oddhost.demo import RECORDING
    from oddhost.server.config import ServerConfig
    from oddhost.server.http_server import open_http_server

    with (
        create_temporary_directory() as data_directory,
        # model_construct ignores the environment, which may name a production database or real receivers.
        open_http_server(ServerConfig.model_construct(data=data_directory, port=port)) as http_server,
    ):
        http_server.server.service.accept_records(read(RECORDING), backfill=True)
        http_server.server.service.flush()
        yield http_server
