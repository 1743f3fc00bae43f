"""A circuit breaker, so that an unresponsive libvirt host delays only the first of many queries."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from oddhost.core.background import Result, run_in_background
from oddhost.core.errors import OddhostError
from oddhost.placement.libvirt_connection import call_host

_MIN_SLOW_FAILURE_SECONDS = 1.0
"""A failure that takes less, such as a refused connection, is cheap to repeat and does not open the circuit."""
_PROBE_WAIT_SECONDS = 0.25


@dataclass
class _OpenCircuit:
    error: str
    probe: Future[Any] | None = None


class CircuitBreaker:
    """Makes read-only calls to hosts. After a slow failure, a host's calls fail at once until a probe succeeds.

    A probe repeats the call in the background, one at a time for each host. The class is thread-safe.
    """

    def __init__(self) -> None:
        self._open_circuits: dict[str, _OpenCircuit] = {}
        self._lock = threading.Lock()

    def call_host(self, host_name: str, uri: str, function: Callable[[Any], Result]) -> Result:
        """Call `function` with a connection to the host, or raise OddhostError with the host's last error."""

        def call_function() -> Result:
            return call_host(host_name, uri, function)

        self._check_circuit(uri, call_function)
        start_time = time.monotonic()
        try:
            return call_function()
        except OddhostError as error:
            if time.monotonic() - start_time >= _MIN_SLOW_FAILURE_SECONDS:
                with self._lock:
                    self._open_circuits.setdefault(uri, _OpenCircuit(str(error)))
            raise

    def _check_circuit(self, uri: str, run_probe: Callable[[], object]) -> None:
        """Raise OddhostError if the circuit of `uri` is open, and close it if a probe has succeeded."""
        with self._lock:
            if (circuit := self._open_circuits.get(uri)) is None:
                return
            probe, wait_seconds = circuit.probe, 0.0
            if probe is None or (probe.done() and probe.exception()):
                probe = circuit.probe = run_in_background(run_probe, "libvirt-probe")
                wait_seconds = _PROBE_WAIT_SECONDS
        if not wait([probe], wait_seconds).done or probe.exception():
            raise OddhostError(circuit.error)
        with self._lock:
            self._open_circuits.pop(uri, None)
