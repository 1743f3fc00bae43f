"""The service's wall time, protected against steps of the system clock."""

import logging
import threading
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY
from oddhost.server.store import cursors
from oddhost.server.store.database import Connection, Database

STEP_DELAY_US = 120 * MICROSECONDS_PER_SECOND
"""A step of the system clock is followed once it has lasted this long."""
STEP_TOLERANCE_US = 10 * MICROSECONDS_PER_SECOND
"""A smaller step is followed at once."""
_CONFIRMATION_DELAY_US = SECONDS_PER_DAY * MICROSECONDS_PER_SECOND
_REVERSAL_FRACTION = 0.1
_CONFIRMED_CURSOR_NAME = "clock confirmed"
_CANDIDATE_CURSOR_NAME = "clock candidate"
_CANDIDATE_AGE_CURSOR_NAME = "clock candidate age"
_BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")

logger = logging.getLogger(__name__)


def get_wall_time_us() -> int:
    """Return the system clock's time in microseconds since 1970."""
    return time.time_ns() // 1000


def get_monotonic_time_us() -> int:
    """Return microseconds on a clock that is never stepped. On Linux it includes the time spent suspended."""
    has_boot_time = hasattr(time, "CLOCK_BOOTTIME")
    return (time.clock_gettime_ns(time.CLOCK_BOOTTIME) if has_boot_time else time.monotonic_ns()) // 1000


class _PendingStep(NamedTuple):
    offset_us: int
    since_monotonic_us: int


class ServiceClock:
    """A wall clock that ignores short steps of the system clock, and reports how much of its time is unconfirmed.

    Its time is the monotonic time plus an offset. A second, *confirmed* offset excludes the steps and the downtime of
    the last day, because a start with a wrong clock cannot be told from downtime. Both persist across restarts: the
    first only until the machine reboots. Any thread may call it.

    Parameters
    ----------
    database : Database
        Holds the state that `save_state` has written.
    wall_clock, monotonic_clock : callable
        Return microseconds.

    Attributes
    ----------
    step_count : int
        The number of steps that it has followed.
    """

    def __init__(
        self,
        database: Database,
        wall_clock: Callable[[], int] = get_wall_time_us,
        monotonic_clock: Callable[[], int] = get_monotonic_time_us,
    ) -> None:
        self._wall_clock = wall_clock
        self._monotonic_clock = monotonic_clock
        self._lock = threading.Lock()
        with database.open_connection() as connection:
            stored_us = cursors.load_cursors(connection)
        monotonic_us = monotonic_clock()
        self._offset_us = stored_us.get(_get_offset_cursor_name(), wall_clock() - monotonic_us)
        self._confirmed_offset_us = stored_us.get(_CONFIRMED_CURSOR_NAME, monotonic_us + self._offset_us) - monotonic_us
        # The candidate is confirmed after a day of total uptime, so that daily restarts do not accumulate downtime.
        self._candidate_offset_us = stored_us.get(_CANDIDATE_CURSOR_NAME, monotonic_us + self._offset_us) - monotonic_us
        self._candidate_since_monotonic_us = monotonic_us - stored_us.get(_CANDIDATE_AGE_CURSOR_NAME, 0)
        self._stable_since_monotonic_us = monotonic_us
        self._pending_step: _PendingStep | None = None
        self.step_count = 0

    def get_time_us(self) -> int:
        """Return the wall time in microseconds since 1970."""
        with self._lock:
            monotonic_us = self._monotonic_clock()
            offset_us = self._wall_clock() - monotonic_us
            if abs(offset_us - self._offset_us) <= STEP_TOLERANCE_US:
                self._offset_us, self._pending_step = offset_us, None
            else:
                self._handle_step(offset_us, monotonic_us)
            if monotonic_us - self._candidate_since_monotonic_us >= _CONFIRMATION_DELAY_US:
                candidate_offset_us = min(self._candidate_offset_us, self._offset_us)
                self._confirmed_offset_us = max(self._confirmed_offset_us, candidate_offset_us)
                self._reset_candidate(monotonic_us)
            if monotonic_us - self._stable_since_monotonic_us >= _CONFIRMATION_DELAY_US:
                self._confirmed_offset_us = self._offset_us
            return monotonic_us + self._offset_us

    @property
    def pending_step_us(self) -> int:
        """How far the system clock is ahead of this one, while a step is not yet followed."""
        step = self._pending_step
        return step.offset_us - self._offset_us if step else 0

    @property
    def stable_duration_us(self) -> int:
        """The time that has elapsed since the start, or since the last step that it followed."""
        return self._monotonic_clock() - self._stable_since_monotonic_us

    @property
    def unconfirmed_us(self) -> int:
        """The part of the time that consists of recent forward steps and downtime. Nothing may expire because of it."""
        return max(self._offset_us - self._confirmed_offset_us, 0)

    @property
    def may_be_behind(self) -> bool:
        """Whether the time is earlier than the confirmed time, so that later stored times may be correct."""
        return self._offset_us < self._confirmed_offset_us - STEP_TOLERANCE_US

    def save_state(self, connection: Connection) -> None:
        """Store the offsets in the caller's transaction."""
        with self._lock:
            monotonic_us = self._monotonic_clock()
            times_us = {
                _CONFIRMED_CURSOR_NAME: monotonic_us + self._confirmed_offset_us,
                _CANDIDATE_CURSOR_NAME: monotonic_us + self._candidate_offset_us,
                _CANDIDATE_AGE_CURSOR_NAME: monotonic_us - self._candidate_since_monotonic_us,
            }
        if name := _get_offset_cursor_name():
            times_us[name] = self._offset_us
        cursors.save_cursors(connection, times_us)

    def _handle_step(self, offset_us: int, monotonic_us: int) -> None:
        step_seconds = (offset_us - self._offset_us) / MICROSECONDS_PER_SECOND
        if self._pending_step is None or abs(offset_us - self._pending_step.offset_us) > STEP_TOLERANCE_US:
            logger.warning("The system clock has stepped by %+.0f s", step_seconds)
            self._pending_step = _PendingStep(offset_us, monotonic_us)
        old_error_us, new_error_us = (abs(us - self._confirmed_offset_us) for us in (self._offset_us, offset_us))
        is_reversal = new_error_us < _REVERSAL_FRACTION * old_error_us
        if is_reversal or monotonic_us - self._pending_step.since_monotonic_us >= STEP_DELAY_US:
            logger.warning("Following the system clock's step of %+.0f s", step_seconds)
            self._offset_us, self._pending_step, self._stable_since_monotonic_us = offset_us, None, monotonic_us
            self._reset_candidate(monotonic_us)
            self.step_count += 1

    def _reset_candidate(self, monotonic_us: int) -> None:
        self._candidate_offset_us, self._candidate_since_monotonic_us = self._offset_us, monotonic_us


@cache
def _get_offset_cursor_name() -> str:
    """Return a name that is unique to this boot, in which alone an offset is valid, or "" without a boot id."""
    try:
        return f"clock offset {_BOOT_ID_PATH.read_text(encoding='ascii').strip()}"
    except OSError:
        return ""
