"""The process that causes one fault: `python -m oddhost.papers.faults.worker NAME INTENSITY DEADLINE DIRECTORY`.

DEADLINE is a time on the monotonic clock, which all processes share, so start-up time does not extend the fault.
"""

import signal
import sys
import time
from pathlib import Path

from oddhost.papers.faults.catalogue import FAULTS
from oddhost.papers.faults.parameters import FaultParameters


def main(name: str, intensity: str, deadline: str, disk_directory: str) -> None:
    """Cause the fault `name` until SIGALRM terminates this process at `deadline`."""
    seconds = max(float(deadline) - time.monotonic(), 0.001)
    # A kernel timer enforces the deadline even while the parent is suspended.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    Path("/proc/self/oom_score_adj").write_text("1000")  # the OOM killer selects this process first
    FAULTS[name].stressor(FaultParameters(float(intensity), seconds, Path(disk_directory)))


if __name__ == "__main__":
    main(*sys.argv[1:])
