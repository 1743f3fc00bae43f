"""A deadline for a whole HTTP request. The timeouts of httpx apply to each read, so a slow peer never reaches them."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from typing import Any

import httpx

from oddhost.core.background import Result, run_in_background


def run_with_deadline(send_request: Callable[[dict[str, Any]], Result], timeout_seconds: float) -> Result:
    """Return the result of `send_request`, or abort its connection and raise a timeout after `timeout_seconds`.

    `send_request` must pass its argument to httpx as `extensions`, and must not reuse a connection. It runs in another
    thread, because name resolution cannot be interrupted.
    """
    connections = _AbortableConnections()
    try:
        future = run_in_background(lambda: send_request({"trace": connections.handle_event}), "oddhost-request")
        if not wait([future], timeout_seconds).done:
            raise httpx.TimeoutException(f"no response within {timeout_seconds:g} s")
        return future.result()
    finally:
        connections.abort()


class _AbortableConnections:
    """The sockets of one request. One that connects after `abort` is shut down at once, so it sends nothing."""

    def __init__(self) -> None:
        self._sockets: list[socket.socket] = []
        self._is_aborted = False
        self._lock = threading.Lock()

    def handle_event(self, name: str, details: dict[str, Any]) -> None:
        if name.endswith(".connect_tcp.complete"):
            with self._lock:
                # A duplicate stays valid when TLS takes over the original.
                self._sockets.append(details["return_value"].get_extra_info("socket").dup())
            if self._is_aborted:
                self.abort()

    def abort(self) -> None:
        with self._lock:
            self._is_aborted = True
            while self._sockets:
                with self._sockets.pop() as duplicate, suppress(OSError):
                    duplicate.shutdown(socket.SHUT_RDWR)
