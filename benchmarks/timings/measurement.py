"""Measurement of wall time and CPU time."""

import resource
import time
from collections.abc import Callable
from typing import NamedTuple

_MAX_RUNS = 5


class Timing(NamedTuple):
    """Wall time and CPU time, in seconds."""

    wall: float
    cpu: float


class CaseResult(NamedTuple):
    """The timing of one case at one size and, optionally, that of another library on the same input."""

    input_description: str
    timing: Timing
    peer_name: str = ""
    peer_timing: Timing | None = None


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and of its terminated children."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def time_once(function: Callable[[], object], cpu_clock: Callable[[], float] = get_cpu_seconds) -> Timing:
    start_wall, start_cpu = time.perf_counter(), cpu_clock()
    function()
    return Timing(time.perf_counter() - start_wall, cpu_clock() - start_cpu)


def time_fastest_run(
    function: Callable[[], object], cpu_clock: Callable[[], float] = get_cpu_seconds, seconds: float = 0.4
) -> Timing:
    """Return the fastest of the runs that start within `seconds`, of which there are at most five."""
    timings = [time_once(function, cpu_clock)]
    while len(timings) < _MAX_RUNS and sum(timing.wall for timing in timings) < seconds:
        timings.append(time_once(function, cpu_clock))
    return min(timings)
