"""The intensity and duration of a fault, its rate limiter, and its memory and disk budgets."""

import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from oddhost.core.memory import get_available_memory

KB, MB, GB = 2**10, 2**20, 2**30

_BUDGET_FRACTION = 0.25  # of the free memory or disk space
_MAX_MEMORY_BYTES = 4 * GB
_MAX_DISK_BYTES = 8 * GB
_RESERVED_DISK_FRACTION = 0.05  # of the file system's size
_MAX_CATCH_UP_SECONDS = 0.2
_MIN_SLEEP_SECONDS = 0.002  # one sleep per tick would cause a high context switch rate


@dataclass(frozen=True)
class FaultParameters:
    """The settings of one injection.

    Attributes
    ----------
    intensity : float
        In (0, 1]. Every rate and size of a fault is proportional to it.
    seconds : float
        The duration of the fault.
    disk_directory : Path
        A directory on the disk that disk faults use.
    """

    intensity: float
    seconds: float
    disk_directory: Path

    def scale_amount(self, maximum: float) -> int:
        """Return `maximum` times the intensity, rounded, and at least 1."""
        return max(round(self.intensity * maximum), 1)

    def generate_ticks(self, max_per_second: float) -> Iterator[None]:
        """Yield without end, at `max_per_second` times the intensity."""
        return limit_rate(self.intensity * max_per_second)

    def hold_resources(self) -> None:
        """Sleep, so that allocated resources stay allocated until the timer terminates the process."""
        time.sleep(self.seconds)


def limit_rate(ticks_per_second: float) -> Iterator[None]:
    """Yield without end, at most `ticks_per_second` times a second. Ticks missed during a stall are dropped."""
    next_tick_time = time.monotonic()
    while True:
        yield
        now = time.monotonic()
        next_tick_time = max(next_tick_time + 1 / ticks_per_second, now - _MAX_CATCH_UP_SECONDS)
        if next_tick_time > now + _MIN_SLEEP_SECONDS:
            time.sleep(next_tick_time - now)


def get_memory_budget() -> int:
    """Return the number of bytes of memory that a fault may allocate at intensity 1."""
    return int(min(_BUDGET_FRACTION * get_available_memory(), _MAX_MEMORY_BYTES))


def get_disk_budget(directory: Path) -> int:
    """Return the number of bytes that a fault may allocate in `directory` at intensity 1."""
    usage = shutil.disk_usage(directory)
    available_bytes = max(usage.free - _RESERVED_DISK_FRACTION * usage.total, 0)
    return int(min(_BUDGET_FRACTION * available_bytes, _MAX_DISK_BYTES))
