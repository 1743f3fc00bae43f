"""Detection figures on labelled fleets: without verdicts, with an operator, and with one who is sometimes wrong.

python -m benchmarks.detection [--part held-out|tuning|all] FLEET_DIR...
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from benchmarks.fleets import Fleet, add_part_option
from oddhost import Monitor
from oddhost.evaluate import Backtest, Detector, Figures, Operator, figures_of
from oddhost.evaluate.summary import FIGURE_FORMATS

SETUPS: dict[str, tuple[str, list[Operator | None]]] = {
    "no_verdicts": ("No verdicts", [None]),
    "operator": ("Operator", [Operator()]),
    "wrong": ("Operator, 10% wrong", [Operator(wrong=0.1, seed=seed) for seed in range(3)]),
}


def create_detector(name: str, published: bool) -> Detector:
    if name == "default":
        return Monitor()
    from oddhost.pipelines.monitor import PaperMonitor

    return PaperMonitor(name, published=published)


def compute_mean_figures(seeds: list[list[Backtest]]) -> Figures:
    """Each seed has a backtest for each fleet."""
    per_seed = [asdict(figures_of(history for result in seed for history in result.histories)) for seed in seeds]
    defined = {name: [figures[name] for figures in per_seed if figures[name] is not None] for name in per_seed[0]}
    return Figures(**{name: fmean(values) if values else None for name, values in defined.items()})


def measure_fleets(
    fleets: list[Fleet], setups: list[str], detector: str, by_host: bool, published: bool = False
) -> dict[str, dict[str, Figures]]:
    tables: dict[str, dict[str, Figures]] = {"overall": {}, **{fleet.name: {} for fleet in fleets}}
    for setup in setups:
        seeds = [
            [fleet.replay(lambda: create_detector(detector, published), operator) for fleet in fleets]
            for operator in SETUPS[setup][1]
        ]
        tables["overall"][setup] = compute_mean_figures(seeds)
        for index, fleet in enumerate(fleets):
            tables[fleet.name][setup] = compute_mean_figures([[seed[index]] for seed in seeds])
        for history in (history for result in seeds[0] for history in result.histories if by_host):
            tables.setdefault(history.host, {})[setup] = figures_of([history])
    return tables


def format_table(title: str, columns: dict[str, Figures]) -> str:
    rows = [[title, *(SETUPS[setup][0] for setup in columns)], ["---", *["--:"] * len(columns)]]
    rows += [[figure.name, *map(figure.format_figure, columns.values())] for figure in FIGURE_FORMATS]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fleets", nargs="+", type=Path, metavar="FLEET_DIR")
    add_part_option(parser, default="all")
    parser.add_argument("--hosts", nargs="+", metavar="NAME", help="replay only these hosts")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS), help="run only these columns")
    parser.add_argument("--detector", default="default", help="or one of the papers' pipelines")
    parser.add_argument("--published", action="store_true", help="run that pipeline on raw values")
    parser.add_argument("--by-host", action="store_true", help="add a table for each host")
    parser.add_argument("--json", action="store_true", help="print {table: {setup: {figure: value}}}")
    options = parser.parse_args()
    fleets = [Fleet.read(directory, options.part, options.hosts) for directory in options.fleets]
    if unknown := set(options.hosts or ()).difference(*(fleet.records["host"].unique() for fleet in fleets)):
        parser.error(f"no fleet has the hosts {sorted(unknown)}")
    tables = measure_fleets(
        [fleet for fleet in fleets if fleet.records.height],
        options.setups,
        options.detector,
        options.by_host,
        options.published,
    )
    if options.json:
        print(json.dumps(tables, default=asdict, indent=2))
    else:
        print("\n\n".join(format_table(title, columns) for title, columns in tables.items()))


if __name__ == "__main__":
    main()
