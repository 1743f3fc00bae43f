"""Lead time and false forecasts of exhaustion, beside alert rules on Prometheus's `predict_linear`.

    python -m benchmarks.forecasts [--seed N] [--part held-out|tuning|all] [FLEET_DIR ...]

Generated disks fill at several speeds, or never do. A FLEET_DIR holds metrics.parquet, and each of its percentages that
has a capacity is a further case, which fills if it stays at 97% or more for a quarter hour.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.signal import lfilter

from benchmarks.fleets import Fleet, add_part_option
from oddhost import Monitor
from oddhost.knowledge import Knowledge

_NAME = "fs[/data].%fsused"
_FULL_PERCENT = 97
_CASES_PER_KIND = 20


class Case(NamedTuple):
    kind: str
    hours: np.ndarray
    percents: np.ndarray


def generate_cases(seed: int) -> Iterator[Case]:
    rng, hours = np.random.default_rng(seed), np.arange(0, 21 * 24, 1 / 12)
    for _ in range(_CASES_PER_KIND):
        level, peak, start = rng.uniform(20, 55), rng.uniform(65, 90), rng.uniform(72, 96)
        period, time_constant = rng.choice([6, 24, 168]), rng.uniform(1, 50)
        shapes = {
            **{
                f"Fills in {name}": np.interp(hours, [start, start + duration], [level, 100])
                for name, duration in (("3 h", 3), ("15 h", 15), ("2 days", 48), ("12 days", 288))
            },
            "Saw-tooth": level + (peak - level) * ((hours + start) % period) / period,
            "Plateau": peak - (peak - level) * np.exp(-np.maximum(hours - start, 0) / time_constant),
            "Daily cycle": level + 10 + 10 * np.sin((hours + start) * 2 * np.pi / 24),
        }
        for kind, shape in shapes.items():
            noise = lfilter([0.6], [1, -0.8], rng.normal(size=len(hours))) * rng.choice([0.02, 0.2, 0.7])
            yield Case(kind, hours, np.clip(shape + noise, 0, 100))


def read_cases(fleet: Fleet) -> Iterator[Case]:
    names = [name for name in fleet.records.columns[2:] if Knowledge().about(name).capacity == 100]
    for rows in fleet.records.partition_by("host"):
        for name in names:
            series = rows.select("time", name).filter(pl.col(name).is_finite())
            hours = (series["time"] - series["time"][0]).dt.total_seconds().to_numpy() / 3600
            yield Case(f"{fleet.name}: {name}", hours, series[name].to_numpy())


def run_oddhost(case: Case) -> list[tuple[float, float]]:
    """Return the first and last hour of each alert."""
    start, monitor = datetime(2026, 1, 5, tzinfo=UTC), Monitor()
    times = pl.Series(np.round(case.hours * 3600).astype(np.int64) * 10**6).cast(pl.Duration("us")) + start
    monitor.observe(pl.DataFrame({"time": times, _NAME: case.percents}))
    return [
        (
            (incident.start - start).total_seconds() / 3600,
            (incident.end - start).total_seconds() / 3600 if incident.end else np.inf,
        )
        for incident in monitor.incidents()
        if incident.kind == "forecast"
    ]


def run_rule(case: Case, horizon_hours: float = 24, max_free_percent: float = 40) -> list[tuple[float, float]]:
    """The node-mixin's warning: under 40% free and `predict_linear(free[6h], 24h) < 0`, for an hour."""
    hours, free = case.hours, 100 - case.percents
    first = np.searchsorted(hours, hours - 6, side="right")
    count, t, y, tt, ty = (
        (total := np.append(0, np.cumsum(values)))[1:] - total[first]
        for values in (np.ones(len(hours)), hours, free, hours * hours, hours * free)
    )
    slope = (ty - t * y / count) / np.maximum(tt - t * t / count, 1e-6)
    predicted = y / count + slope * (hours + horizon_hours - t / count)
    return [(start + 1, end) for start, end in find_runs(hours, (free < max_free_percent) & (predicted < 0), 1)]


def find_runs(hours: np.ndarray, flags: np.ndarray, min_hours: float) -> list[tuple[float, float]]:
    edges = np.flatnonzero(np.diff(np.r_[0, flags, 0])).reshape(-1, 2)
    return [(hours[start], hours[end - 1]) for start, end in edges if hours[end - 1] - hours[start] >= min_hours]


def summarize_cases(cases: list[Case], run: Callable[[Case], list[tuple[float, float]]]) -> str:
    lead_hours, false_count = [], 0
    for case in cases:
        alerts, fills = run(case), find_runs(case.hours, case.percents >= _FULL_PERCENT, 0.25)
        for full_hour, _ in fills[:1]:
            lead_hours.append(max([full_hour - start for start, end in alerts if start <= full_hour <= end], default=0))
        false_count += sum(not any(start <= last and first <= end for first, last in fills) for start, end in alerts)
    months = sum(case.hours[-1] for case in cases) / (30 * 24)
    warned = f"{np.count_nonzero(lead_hours)} of {len(lead_hours)}, {np.median(lead_hours):.1f} h" if lead_hours else ""
    return f"{warned} | {false_count / months:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fleets", nargs="*", type=Path, metavar="FLEET_DIR")
    parser.add_argument("--seed", type=int, default=1)
    add_part_option(parser, default="held-out")
    options = parser.parse_args()
    cases_by_kind = defaultdict(list)
    fleets = [Fleet.read(directory, options.part) for directory in options.fleets]
    for cases in (generate_cases(options.seed), *map(read_cases, fleets)):
        for case in cases:
            cases_by_kind[case.kind].append(case)
    print("| Case | oddhost: warned, median lead | False a month | The rule: warned, median lead | False a month |")
    print("|---|--:|--:|--:|--:|")
    for kind, cases in cases_by_kind.items():
        print(f"| {kind} | {summarize_cases(cases, run_oddhost)} | {summarize_cases(cases, run_rule)} |", flush=True)


if __name__ == "__main__":
    main()
