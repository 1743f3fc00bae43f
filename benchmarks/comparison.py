"""oddhost with default settings beside its peers, on hosts that had no part in its tuning.

    python -m benchmarks.comparison [--part held-out|tuning|all] FLEET_DIR...

Each table gives each peer, in hindsight, the best smoothing for each figure and the lowest threshold within the budget.
Nothing is chosen for oddhost. An unlabelled fleet gives only oddhost's incidents per host-day. Needs river.
"""

import argparse
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from benchmarks.fleets import Fleet, add_part_option
from benchmarks.peers import PEERS, HostSeries, compute_peer_scores
from oddhost import Monitor
from oddhost.evaluate import Figures, Operator, figures_of
from oddhost.evaluate.history import HostHistory
from oddhost.evaluate.summary import get_figure_formats

OPERATORS = {"oddhost": None, "oddhost, with an operator": Operator()}
SMOOTHING_HALF_LIVES = (0, 2, 6)  # In records. 0 is no smoothing.
KEEP_FIRING_US = 15 * 60 * 10**6
# The candidate thresholds, as fractions of records above them. Adjacent fractions differ by 4%.
ALARM_FRACTIONS = np.append(np.geomspace(1, 1e-5, 300), 0)
COLUMNS = get_figure_formats(
    "average_precision", "score_sensitivity", "caught", "false_per_host_day", "normal_in_alarm"
)

# The output of each detector for each host.
Outputs = dict[str, list[HostHistory]]


class Budget(NamedTuple):
    """Upper limits on the fields of `Figures` with the same names."""

    false_per_host_day: float
    normal_in_alarm: float


BUDGET = Budget(0.5, 0.02)


def run_detectors(fleet: Fleet, peers: Iterable[str]) -> Outputs:
    """Run oddhost and `peers` on a labelled fleet. A peer's histories have scores, and no alarms yet."""
    outputs = {name: list(fleet.replay(Monitor, operator).histories) for name, operator in OPERATORS.items()}
    for history in outputs["oddhost"]:
        series = HostSeries.from_records(fleet.records.filter(host=history.host), fleet.since)
        unscored = replace(history, alarms=np.zeros_like(history.alarms), detections=())
        for peer in peers:
            outputs.setdefault(peer, []).append(replace(unscored, scores=compute_peer_scores(peer, series)))
    return outputs


def smooth_scores(history: HostHistory, half_life: float) -> HostHistory:
    """Replace the scores with their exponentially weighted mean."""
    if not half_life:
        return history
    return replace(history, scores=pl.Series(history.scores).ewm_mean(half_life=half_life).to_numpy())


def set_best_alarms(histories: Sequence[HostHistory], budget: Budget) -> list[HostHistory]:
    """Set the alarms of the lowest threshold, one for all hosts, that is within `budget`."""
    held_scores = [
        pl.Series(history.scores).rolling_max_by(pl.Series(history.times_us), f"{KEEP_FIRING_US}i").to_numpy()
        for history in histories
    ]
    thresholds = np.unique(np.quantile(np.concatenate(held_scores), 1 - ALARM_FRACTIONS))

    def apply_threshold(threshold: float) -> list[HostHistory]:
        return [replace(each, alarms=scores > threshold) for each, scores in zip(histories, held_scores, strict=True)]

    def measure_alarms(threshold: float) -> Figures:
        # Constant scores save the sort for the ranking figures, which do not depend on the threshold.
        return figures_of(replace(each, scores=np.zeros(len(each.scores))) for each in apply_threshold(threshold))

    # The time in alarm falls as the threshold rises. The number of false incidents may not, because alarms split.
    start = bisect_left(
        thresholds, True, key=lambda value: measure_alarms(value).normal_in_alarm <= budget.normal_in_alarm
    )
    return apply_threshold(
        next(
            value
            for value in thresholds[start:]
            if measure_alarms(value).false_per_host_day <= budget.false_per_host_day
        )
    )


def tune_peer(histories: Sequence[HostHistory], budget: Budget) -> list[list[HostHistory]]:
    """Return a peer's output with each smoothing, and with its best alarms within `budget`."""
    return [
        set_best_alarms([smooth_scores(history, half_life) for history in histories], budget)
        for half_life in SMOOTHING_HALF_LIVES
    ]


def format_best_figures(variants: Sequence[Sequence[HostHistory]]) -> list[str]:
    """Format the best ranking figures of any variant, and the alarm figures of the variant that catches most."""
    candidates = [figures_of(histories) for histories in variants]
    best_index = max(range(len(variants)), key=lambda index: candidates[index].caught)
    figures = replace(
        candidates[best_index],
        average_precision=max(candidate.average_precision for candidate in candidates),
        score_sensitivity=max(candidate.score_sensitivity for candidate in candidates),
    )
    worst_rate = max(figures_of([history]).false_per_host_day or 0 for history in variants[best_index])
    return [*(column.format_figure(figures) for column in COLUMNS), f"{worst_rate:.2f}"]


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a Markdown table whose columns after the first are right-aligned."""
    alignments = ["---", *["--:"] * (len(headings) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, alignments, *rows))


def format_comparison(title: str, outputs: Outputs) -> str:
    """Format a section with a row for each detector."""
    own = figures_of(outputs["oddhost"])
    heading = f"### {title}: {len(outputs['oddhost'])} hosts, {own.host_days:.0f} host-days, {own.anomalies} anomalies"
    if not own.anomalies:
        return heading
    rows = []
    for name, histories in outputs.items():
        if name in OPERATORS:
            rows.append([name, *format_best_figures([histories]), ""])
        else:
            matched_variants = tune_peer(histories, Budget(own.false_per_host_day, own.normal_in_alarm))
            matched_caught = max(figures_of(variant).caught for variant in matched_variants)
            rows.append([name, *format_best_figures(tune_peer(histories, BUDGET)), f"{matched_caught:.1%}"])
    headings = ["Detector", *(column.heading for column in COLUMNS), "Worst host", "Caught at oddhost's rates"]
    return f"{heading}\n\n{format_table(headings, rows)}"


def format_incident_rate(fleet: Fleet) -> list[str]:
    """Format the row of an unlabelled fleet. It counts incidents of every kind, forecasts included."""
    monitor = Monitor()
    result = replace(fleet, since=fleet.records["time"].min()).replay(lambda: monitor)
    figures = figures_of(result.histories)
    rate = len(monitor.incidents()) / figures.host_days
    return [
        fleet.name,
        str(len(result.histories)),
        f"{figures.host_days:.0f}",
        f"{rate:.2f}",
        f"{figures.normal_in_alarm:.2%}",
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fleets", nargs="+", type=Path, metavar="FLEET_DIR")
    parser.add_argument("--peers", nargs="*", metavar="WORD", help="run only the peers whose names contain a WORD")
    add_part_option(parser, default="held-out")
    options = parser.parse_args(arguments)
    peers = [peer for peer in PEERS if options.peers is None or any(word in peer for word in options.peers)]
    fleets = [Fleet.read(directory, options.part) for directory in options.fleets]
    if empty_names := [fleet.name for fleet in fleets if fleet.records.is_empty()]:
        parser.error(f"--part {options.part} selects no host of {', '.join(empty_names)}")
    print(
        f"Hosts: {options.part}. The budget is {BUDGET.false_per_host_day} false incidents per host-day and "
        f"{BUDGET.normal_in_alarm:.0%} of normal time in alarm.\n"
        "`Worst host` is the highest rate of false incidents. The last column replaces the budget with the two rates "
        "of oddhost without an operator."
    )
    labelled_fleets, pooled_outputs = [fleet for fleet in fleets if fleet.since], {}
    for fleet in labelled_fleets:
        outputs = run_detectors(fleet, peers)
        print(f"\n{format_comparison(fleet.name, outputs)}", flush=True)
        for name, histories in outputs.items():
            pooled_outputs.setdefault(name, []).extend(histories)
    if len(labelled_fleets) > 1:
        print(f"\n{format_comparison('Pooled', pooled_outputs)}", flush=True)
    if rows := [format_incident_rate(fleet) for fleet in fleets if not fleet.since]:
        headings = ["Fleet", "Hosts", "Host-days", "Incidents per host-day", "In alarm"]
        print(f"\n### Without labels\n\n{format_table(headings, rows)}")


if __name__ == "__main__":
    main()
