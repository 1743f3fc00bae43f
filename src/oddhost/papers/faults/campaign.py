"""Build and run schedules of injections."""

import random
import time
from collections.abc import Callable, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from oddhost.core.errors import OddhostError
from oddhost.papers.faults.catalogue import ARTICLE_FAULTS, FAULTS, get_fault
from oddhost.papers.faults.injection import MAX_SECONDS, Injection
from oddhost.papers.faults.parameters import FaultParameters

STRONG_INTENSITY, FAINT_INTENSITY = 1.0, 0.25


class ScheduledInjection(NamedTuple):
    """An injection, and its start in seconds from the start of the schedule."""

    start_seconds: float
    injection: Injection

    @property
    def end_seconds(self) -> float:
        """The end of the injection in seconds from the start of the schedule."""
        return self.start_seconds + self.injection.parameters.seconds


def schedule_faults(
    names: Sequence[str], intensity: float, seconds: float, disk_directory: Path
) -> list[ScheduledInjection]:
    """Return a schedule that injects the named faults concurrently and immediately."""
    faults = tuple(map(get_fault, names))
    return [ScheduledInjection(0, Injection(faults, FaultParameters(intensity, seconds, disk_directory)))]


def build_schedule(
    seed: int, fault_seconds: float, gap_seconds: float, disk_directory: Path
) -> list[ScheduledInjection]:
    """Return a campaign: every fault at both intensities, and the six pairs of the article's four, in random order.

    Parameters
    ----------
    seed : int
        Determines the order and the gaps.
    fault_seconds : float
        The duration of each injection.
    gap_seconds : float
        The mean time between injections. Each gap has a jitter of up to a quarter of it, in whole seconds, so that
        the faults have no period that a detector could learn.
    disk_directory : Path
        A directory on the disk that disk faults use.
    """
    if not 0 <= gap_seconds <= MAX_SECONDS:
        raise OddhostError(f"gap must be from 0 to {MAX_SECONDS:,} seconds, got {gap_seconds:g}")
    strong = FaultParameters(STRONG_INTENSITY, fault_seconds, disk_directory)
    faint = FaultParameters(FAINT_INTENSITY, fault_seconds, disk_directory)
    injections = [Injection((fault,), parameters) for fault in FAULTS.values() for parameters in (strong, faint)]
    injections += [Injection(pair, strong) for pair in combinations(map(get_fault, ARTICLE_FAULTS), 2)]
    rng, max_jitter = random.Random(seed), int(gap_seconds / 4)
    steps, start_seconds = [], 0.0
    for injection in rng.sample(injections, len(injections)):
        steps.append(ScheduledInjection(start_seconds, injection))
        start_seconds += fault_seconds + gap_seconds + rng.randint(-max_jitter, max_jitter)
    return steps


def run_schedule(steps: Sequence[ScheduledInjection], inject: Callable[[Injection], None]) -> None:
    """Call `inject` with each injection at its start time, counted from now."""
    start_time = time.monotonic()
    for step in steps:
        time.sleep(max(start_time + step.start_seconds - time.monotonic(), 0))
        inject(step.injection)
