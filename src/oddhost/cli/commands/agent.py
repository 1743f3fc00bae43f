"""`oddhost agent`."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from oddhost.cli.options.validation import UsageError


def run_agent(
    record: Annotated[
        Path | None, Option(metavar="FILE", help="Append to this file: *.csv, *.tsv, or else JSON Lines.")
    ] = None,
    server: Annotated[
        str | None, Option(metavar="URL", help="Send to this server, with the token in ODDHOST_TOKEN.")
    ] = None,
    interval: Annotated[int, Option(metavar="SECONDS", min=1, max=3600, help="The sampling interval.")] = 10,
    count: Annotated[int | None, Option(metavar="N", min=1, max=10**9, help="Stop after this many records.")] = None,
    host: Annotated[str | None, Option(metavar="NAME", help="The name in the records. Default: the hostname.")] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Exclude these metrics; * and ? are wildcards. Repeatable.")
    ] = None,
    no_perf: Annotated[bool, Option("--no-perf", help="Do not read hardware performance counters.")] = False,
    libvirt: Annotated[
        str | None,
        Option(metavar="URI", help="The libvirt URI for VM metrics, or `none`. Default: qemu:///system, if present."),
    ] = None,
    token_file: Annotated[Path | None, Option(metavar="FILE", help="Read the token from this file.")] = None,
    ca_file: Annotated[Path | None, Option(metavar="FILE", help="A PEM file of CA certificates to trust.")] = None,
    spool: Annotated[
        Path | None,
        Option(metavar="FILE", help="The queue of unsent records. Default: ~/.local/state/oddhost/spool.db."),
    ] = None,
    spool_mb: Annotated[
        int, Option(metavar="N", min=1, help="The spool's size limit in MB, past which the oldest records are dropped.")
    ] = 100,
) -> None:
    """Collect this host's metrics, for a file or a server."""
    if record is None and server is None:
        raise UsageError("specify --record FILE, --server URL or both")
    if server is None and (token_file or ca_file or spool):
        raise UsageError("--token-file, --ca-file and --spool require --server")
    from oddhost.agent.settings import AgentSettings

    settings = AgentSettings(
        record=record,
        server=server,
        interval=interval,
        count=count,
        host=host,
        ignore=ignore or [],
        perf=not no_perf,
        libvirt=libvirt,
        token_file=token_file,
        ca_file=ca_file,
        spool=spool,
        spool_mb=spool_mb,
    )
    # The agent runs for months. Replacing this process frees the 15 MB that the command line's libraries use.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "oddhost.agent", settings.to_json()])
