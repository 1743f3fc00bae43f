"""The HTTP server: the listening socket, TLS and Uvicorn."""

import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from oddhost.core.errors import OddhostError
from oddhost.server.app import create_app
from oddhost.server.bootstrap import run_server_components
from oddhost.server.config import ServerConfig
from oddhost.server.context import ServerContext


class HttpServer:
    """Serves the API and the console on a bound socket.

    Attributes
    ----------
    server : ServerContext
        The running components.
    uvicorn_server : uvicorn.Server
        The ASGI server. Set its `should_exit` to make `run` return.
    """

    def __init__(self, server: ServerContext, bound_socket: socket.socket) -> None:
        self.server = server
        self._socket = bound_socket
        bound_socket.listen()  # Connections are now queued instead of refused.
        self.uvicorn_server = uvicorn.Server(
            uvicorn.Config(
                create_app(server),
                access_log=False,  # A login link contains a token.
                log_config=None,
                server_header=False,
                timeout_graceful_shutdown=5,
                timeout_keep_alive=75,
                ssl_certfile=server.config.tls_certificate,
                ssl_keyfile=server.config.tls_key,
            )
        )

    def run(self) -> None:
        """Serve until shutdown. Raise OddhostError if the detection service fails, so that a supervisor restarts it."""
        service_failed = threading.Event()

        def handle_service_failure() -> None:
            service_failed.set()
            self.uvicorn_server.should_exit = True

        self.server.service.on_failure = handle_service_failure
        self.uvicorn_server.run([self._socket])
        if service_failed.is_set():
            raise OddhostError("the worker failed, as logged above; no acknowledged request is lost")


@contextmanager
def open_http_server(config: ServerConfig) -> Iterator[HttpServer]:
    """Bind the port, start the server's components and yield the `HttpServer`.

    The port is bound first, so that a port in use is reported immediately. Port 0 selects a free port.
    """
    _check_tls_files(config)
    with socket.socket(socket.AF_INET6 if ":" in config.listen else socket.AF_INET) as bound_socket:
        bound_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            bound_socket.bind((config.listen, config.port))
        except OSError as error:
            raise OddhostError(f"cannot listen on {config.listen} port {config.port}: {error.strerror}") from None
        with run_server_components(config.model_copy(update={"port": bound_socket.getsockname()[1]})) as server:
            yield HttpServer(server, bound_socket)


def _check_tls_files(config: ServerConfig) -> None:
    certificate_path, key_path = config.tls_certificate, config.tls_key
    if not certificate_path:
        if key_path:
            raise OddhostError("setting tls_key: it needs tls_certificate too")
        return
    for path in filter(None, (certificate_path, key_path)):
        path.open().close()  # OpenSSL's error does not name the unreadable file.

    def reject_passphrase() -> str:
        raise OddhostError(f"{key_path or certificate_path}: the key has a passphrase; remove it with `openssl pkey`")

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate_path, key_path, reject_passphrase)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise OddhostError(f"{certificate_path}: the key is not this certificate's") from None
        raise OddhostError(f"{certificate_path}: TLS needs a certificate and its key, as PEM") from None
