"""A background thread that calls a function repeatedly until it is stopped."""

import logging
import threading
from collections.abc import Callable


class PeriodicTask:
    """Call `step` in a daemon thread, with a delay between the end of one call and the start of the next.

    Parameters
    ----------
    name : str
        The thread is named `oddhost-<name>`.
    step : callable
        Takes no arguments. Returns None to wait `interval_seconds`, or the seconds to wait before the next call only;
        0 means that more work is ready.
    interval_seconds : float
        Default delay between calls.
    initial_delay_seconds : float, default=0.0
        Delay before the first call.
    error_message : str or None, default=None
        If given, an exception from `step` is logged with this message and the loop continues. If None, an exception
        ends the thread.
    error_delay_seconds : float or None, default=None
        Delay after a logged exception. None means `interval_seconds`.
    logger : logging.Logger or None, default=None
        Logger for `error_message`. None means this module's logger.
    stop_event : threading.Event or None, default=None
        Ends the loop when set. Pass one to share it with other tasks, or with code in `step` that waits on it.
    on_exit : callable or None, default=None
        Called in the thread when the loop ends, for whatever reason.

    Attributes
    ----------
    stop_event : threading.Event
        The event that ends the loop.
    """

    def __init__(
        self,
        name: str,
        step: Callable[[], float | None],
        interval_seconds: float,
        *,
        initial_delay_seconds: float = 0.0,
        error_message: str | None = None,
        error_delay_seconds: float | None = None,
        logger: logging.Logger | None = None,
        stop_event: threading.Event | None = None,
        on_exit: Callable[[], None] | None = None,
    ) -> None:
        self.stop_event = stop_event or threading.Event()
        self._step = step
        self._interval_seconds = interval_seconds
        self._initial_delay_seconds = initial_delay_seconds
        self._error_message = error_message
        self._error_delay_seconds = error_delay_seconds
        self._logger = logger or logging.getLogger(__name__)
        self._on_exit = on_exit
        self._thread = threading.Thread(target=self._run_loop, name=f"oddhost-{name}", daemon=True)

    def start(self) -> None:
        """Start the thread. A task can be started only once."""
        self._thread.start()

    def stop(self, timeout_seconds: float | None = None) -> None:
        """Set `stop_event`, then wait for the thread to end, as `join` does."""
        self.stop_event.set()
        self.join(timeout_seconds)

    def join(self, timeout_seconds: float | None = None) -> None:
        """Wait up to `timeout_seconds` for the thread to end. Returns at once before `start` and inside `step`."""
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout_seconds)

    def is_alive(self) -> bool:
        """Return whether the thread has started and not yet ended."""
        return self._thread.is_alive()

    def _run_loop(self) -> None:
        delay_seconds = self._initial_delay_seconds
        try:
            while not self.stop_event.wait(delay_seconds):
                requested_seconds = self._run_step()
                delay_seconds = self._interval_seconds if requested_seconds is None else requested_seconds
        finally:
            if self._on_exit:
                self._on_exit()

    def _run_step(self) -> float | None:
        try:
            return self._step()
        except Exception:
            if self._error_message is None:
                raise
            self._logger.exception(self._error_message)
            return self._error_delay_seconds
