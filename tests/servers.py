"""Real servers for tests, on the loopback interface. The fixtures here are available to every test."""

import os
import shutil
import socket
import ssl
import subprocess
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

from tests.support import skip_missing_dependency

# httpx otherwise loads every CA certificate for each client, even for plain HTTP. This context trusts none.
EMPTY_SSL_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_seconds=60, ignored_exceptions=()):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            if result := condition():
                return result
        except ignored_exceptions:
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} s"
        time.sleep(0.05)


@contextmanager
def run_process(command, **popen_options):
    """Yield the process of `command`, and kill it on exit."""
    arguments = [str(argument) for argument in command]
    with subprocess.Popen(arguments, **{"stderr": subprocess.DEVNULL, **popen_options}) as process:
        try:
            yield process
        finally:
            process.kill()


def create_http_client(base_url, token):
    """Create a client that authenticates with `token` and ignores proxy settings."""
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.Client(base_url=base_url, headers=headers, timeout=60, trust_env=False, verify=EMPTY_SSL_CONTEXT)


class PostgresCluster:
    """A temporary PostgreSQL cluster. PostgreSQL does not run as root, so root runs it as the user `postgres`."""

    def __init__(self, bin_directory, directory):
        self.bin_directory, self.directory, self.port = bin_directory, directory, find_free_port()
        self.user = "postgres" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(directory, self.user)
        self._run_program("initdb", "--auth=trust", "--username=oddhost", "--encoding=UTF8", "--no-sync")

    def _run_program(self, program, *arguments):
        command = [self.bin_directory / program, "-D", self.directory / "data", *arguments]
        subprocess.run(command, user=self.user, cwd=self.directory, check=True, stdout=subprocess.DEVNULL)

    def start(self, durable=False):
        """Start the server, with fsync only if `durable`."""
        options = f"-h 127.0.0.1 -p {self.port} -k ''" + ("" if durable else " -F")
        self._run_program("pg_ctl", "start", "-l", self.directory / "log", "-o", options)

    def stop(self):
        self._run_program("pg_ctl", "stop", "--mode=immediate")

    def create_database(self):
        """Create an empty database and return its URL."""
        import psycopg

        name, server_url = f"test_{uuid.uuid4().hex}", f"postgresql://oddhost@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server_url}/postgres", autocommit=True) as connection:
            connection.execute(f"create database {name}")
        return f"{server_url}/{name}"


@pytest.fixture(scope="session")
def postgres():
    initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None) or shutil.which("initdb")
    if not initdb:
        skip_missing_dependency("PostgreSQL is not installed")
    try:
        import psycopg  # noqa: F401
    except ImportError:
        skip_missing_dependency("psycopg is not installed")
    with tempfile.TemporaryDirectory() as directory:
        cluster = PostgresCluster(Path(initdb).parent, Path(directory))
        cluster.start()
        yield cluster
        cluster.stop()


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """The URL of an empty database of each dialect."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/oddhost.db"
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture
def serve(tmp_path):
    """A function that starts a server in this process with the given settings.

    It returns the server's `ServerContext` and an HTTP client with an operator's token.
    """
    from oddhost.server.config import ServerConfig
    from oddhost.server.http_server import open_http_server

    with ExitStack() as stack:

        def start_server(**settings):
            config = ServerConfig(**{"data": tmp_path / "data", "port": 0, **settings})
            http_server = stack.enter_context(open_http_server(config))
            thread, server = threading.Thread(target=http_server.run), http_server.server
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, http_server.uvicorn_server, "should_exit", True)
            wait_until(lambda: http_server.uvicorn_server.started)
            client = create_http_client(f"http://127.0.0.1:{server.config.port}", server.first_token)
            return server, stack.enter_context(client)

        yield start_server
