"""`oddhost serve`."""

import shlex
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlencode

from typer import Option

from oddhost.cli.options.server import ConfigGroup
from oddhost.cli.output import print_stdout

if TYPE_CHECKING:
    from oddhost.server.config import ServerConfig
    from oddhost.server.context import ServerContext

URL_FILE_NAME = "url"
"""The file in the data directory that tells `oddhost token link` the URL, which depends on the options of `serve`."""


def run_serve(
    *,
    port: Annotated[
        int | None, Option(metavar="N", help="The port to listen on; 0 selects a free one. Default: 8460.")
    ] = None,
    listen: Annotated[
        str | None, Option(metavar="ADDRESS", help="The address to bind. Default: 127.0.0.1, this machine only.")
    ] = None,
    prometheus: Annotated[str | None, Option(metavar="URL", help="Pull metrics from this Prometheus.")] = None,
    public_url: Annotated[str | None, Option(metavar="URL", help="The external URL, behind a reverse proxy.")] = None,
    tls_certificate: Annotated[Path | None, Option(metavar="FILE", help="Serve HTTPS with this PEM chain.")] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="The certificate's private key.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Shard the hosts over this Ray cluster.")] = None,
    shards: Annotated[
        int | None, Option(metavar="N", help="With --ray: the number of shards. Default: one per CPU.")
    ] = None,
    config_options: ConfigGroup,
) -> None:
    """Monitor live metrics, with a web console and an API."""
    config = config_options.load_config(
        port=port,
        listen=listen,
        prometheus={"url": prometheus} if prometheus else None,
        public_url=public_url,
        tls_certificate=tls_certificate,
        tls_key=tls_key,
        ray=ray,
        shards=shards,
    )
    _run_server(config)


def _run_server(config: "ServerConfig") -> None:
    import logging

    from oddhost.cli.progress import show_compile_notice
    from oddhost.core.temporary import remove_abandoned_directories
    from oddhost.server.http_server import open_http_server

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("oddhost").setLevel(logging.INFO)
    # SIGTERM is the normal way to stop a server. Uvicorn completes its requests and then re-raises the signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    remove_abandoned_directories(config.data)  # A killed restore leaves a copy of its backup.
    with show_compile_notice(), open_http_server(config) as http_server:
        (config.data / URL_FILE_NAME).write_text(http_server.server.config.url)
        print_startup_message(http_server.server)
        http_server.run()


def print_startup_message(server: "ServerContext") -> None:
    """Print the console's URL. The token is printed only to a terminal, because any other output may be logged."""
    config = server.config
    print_stdout(f"Console: {config.url}")
    if sys.stdout.isatty():
        print_stdout(f"Log in:  {build_login_link(config.url, server.first_token)}")
    else:
        command = shlex.join(["oddhost", "token", "link", "--data", str(config.data)])
        location = "your settings" if config.token else config.data / "token"
        print_stdout(f"The token is in {location}; for a login link, run: {command}")


def build_login_link(url: str, token: str) -> str:
    """Return the link that logs in to the console at `url` with `token`."""
    return f"{url}/login?{urlencode({'token': token})}"
