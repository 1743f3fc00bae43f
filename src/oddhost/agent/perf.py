"""Hardware performance counters, from one long-running `perf stat`."""

import re
from collections import defaultdict

from oddhost.agent.log import LogFunction
from oddhost.agent.process import ChildProcess

HARDWARE_EVENTS = ("cycles", "instructions", "cache-references", "cache-misses", "branch-misses", "iTLB-loads")
# perf's timer is independent of sar's. Several counts in each interval keep the two time ranges nearly aligned.
_COUNTS_PER_INTERVAL = 10
# A processor with two core types has cpu_core/cycles/ and cpu_atom/cycles/. A modifier may follow, as in cycles:u.
_COUNT_LINE = re.compile(
    r" *(?P<seconds>\d+\.\d+);(?P<count>\d+(\.\d+)?|<[^;]+>);[^;]*;(?P<event>(\w+/)?(?P<name>[\w-]+)[^;]*);"
)


class PerfParser:
    """Converts the output of `perf stat -x ';' -I` to rates.

    Attributes
    ----------
    supported : dict of str to bool
        Whether the machine supports each event that has appeared in the output.
    """

    def __init__(self) -> None:
        self.supported: dict[str, bool] = {}
        self._last_seconds: dict[str, float] = {}

    def parse_rates(self, lines: list[str]) -> dict[str, float]:
        """Return each event's rate by metric name, from the end of the previous call's lines to the end of `lines`."""
        totals, durations = defaultdict[tuple[str, str], float](float), defaultdict[tuple[str, str], float](float)
        for match in filter(None, map(_COUNT_LINE.match, lines)):
            event, seconds = match["event"], float(match["seconds"])
            self.supported[event] = match["count"] != "<not supported>"
            if not match["count"].startswith("<"):
                totals[event, match["name"]] += float(match["count"])
                durations[event, match["name"]] += seconds - self._last_seconds.get(event, 0)
            self._last_seconds[event] = seconds
        rates = defaultdict[str, float](float)
        for (event, name), total in totals.items():
            if durations[event, name] > 0:
                rates[f"perf.{name}/s"] += total / durations[event, name]
        return {name: round(rate, 2) for name, rate in rates.items()}


class PerfCollector:
    """Collects the rates of `events`. If the machine lacks or forbids them, it logs that once and stops perf."""

    def __init__(self, interval_seconds: int, log: LogFunction, events: tuple[str, ...] = HARDWARE_EVENTS) -> None:
        self._log = log
        self._parser = PerfParser()
        self._error_line = ""
        self._perf: ChildProcess | None = None
        step_ms = interval_seconds * 1000 // _COUNTS_PER_INTERVAL
        try:
            self._perf = ChildProcess(["perf", "stat", "-a", "-x", ";", "-I", str(step_ms), "-e", ",".join(events)])
        except FileNotFoundError:
            self._disable("perf is not installed")
        except OSError as error:
            self._disable(f"perf: {error.strerror}")

    def collect_metrics(self) -> dict[str, float]:
        """Return the rates since the last call, without blocking."""
        if self._perf is None:
            return {}
        try:
            lines = self._perf.read_lines()
        except EOFError:
            self._disable(f"perf ended ({self._error_line})" if self._error_line else "perf ended")
            return {}
        messages = (line.strip() for line in lines if not _COUNT_LINE.match(line))
        self._error_line = next((message for message in messages if message not in ("", "Error:")), self._error_line)
        rates = self._parser.parse_rates(lines)
        if self._parser.supported and not any(self._parser.supported.values()):
            self._disable("this machine has none")
        return rates

    def close(self) -> None:
        """Stop perf."""
        if self._perf:
            self._perf.close()
        self._perf = None

    def _disable(self, cause: str) -> None:
        self._log(f"No hardware counters: {cause}.")
        self.close()
