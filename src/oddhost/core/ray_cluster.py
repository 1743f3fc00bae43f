"""Connection to a Ray cluster: an existing one, or a temporary one on this machine."""

import logging
import os
import re
import secrets
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from oddhost.core.errors import OddhostError
from oddhost.core.temporary import create_temporary_directory

LOCAL_ADDRESS = "local"
_CONNECT_TIMEOUT_SECONDS = 5
_MIN_VERSION_WITH_TOKEN = (2, 52)


@contextmanager
def connect_to_ray(address: str, namespace: str = "oddhost") -> Iterator[None]:
    """Connect this process to Ray for the duration of the block.

    `address` is "local" to start a temporary cluster on loopback, "auto" for the cluster that this machine belongs to,
    or the HOST:PORT of a head node. Raises OddhostError if Ray is not installed, if it lacks the token
    authentication that `address` or `RAY_AUTH_MODE` requires, or if the connection fails.
    """
    if not find_spec("ray"):
        raise OddhostError("--ray needs the `ray` extra: pip install 'oddhost[ray]'")
    if address == LOCAL_ADDRESS or os.environ.get("RAY_AUTH_MODE", "").lower() == "token":
        _check_token_support(address)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == LOCAL_ADDRESS:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Binds Ray to loopback, on any operating system.
        # Ray executes any code that it receives. A token that is never written to a file excludes other local users.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    elif address != "auto":
        _check_reachable(address)
    import ray

    init_options: dict[str, Any] = {"namespace": namespace, "logging_level": logging.ERROR, "log_to_driver": False}
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        try:
            if address == LOCAL_ADDRESS:
                _start_local_cluster(str(stack.enter_context(create_temporary_directory())), init_options)
            else:
                ray.init(address, **init_options)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise OddhostError(f"--ray {address}: {str(error).strip().splitlines()[0]}") from None
        stack.callback(ray.shutdown)
        if threading.current_thread() is threading.main_thread():
            # Ray's own handler prints a stack dump and drains the node for 30 s.
            signal.signal(signal.SIGTERM, sigterm_handler)
        yield


def _check_token_support(address: str) -> None:
    """Refuse a Ray that would ignore the token, and accept code from anyone who can connect."""
    from importlib.metadata import version  # The import is slow, and only `--ray` needs it.

    installed_version = version("ray")
    if tuple(map(int, re.findall(r"\d+", installed_version)[:2])) < _MIN_VERSION_WITH_TOKEN:
        min_version = ".".join(map(str, _MIN_VERSION_WITH_TOKEN))
        raise OddhostError(
            f"--ray {address} needs Ray {min_version} or later for token authentication, got {installed_version}: "
            f"pip install 'ray>={min_version}'"
        )


def _check_reachable(address: str) -> None:
    """Fail at once if nothing listens at `address`, because Ray would retry for many minutes."""
    if not (match := re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)):
        raise OddhostError(f"--ray must be local, auto, or the HOST:PORT of a Ray head node, got {address!r}")
    try:
        socket.create_connection((match[1], int(match[2])), _CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise OddhostError(f"--ray {address}: cannot connect to Ray ({error})") from None


def _start_local_cluster(temp_directory: str, init_options: dict[str, Any]) -> None:
    """Start Ray with all its files in `temp_directory`."""
    import ray

    # Even with usage statistics disabled, Ray queries the metadata services of three clouds unless $HOME has this file.
    Path(temp_directory, "ray_bootstrap_config.yaml").write_text("{}\n")
    home = str(Path.home())
    os.environ["HOME"] = temp_directory
    try:
        ray.init(
            LOCAL_ADDRESS,
            include_dashboard=False,
            runtime_env={"env_vars": {"HOME": home}},
            _temp_dir=temp_directory,
            **init_options,
        )
    finally:
        os.environ["HOME"] = home
