"""A simulation of the placement loop: VM downtime and moves with no action, with thresholds, and with oddhost.

python -m benchmarks.control_loop [SEED ...]. docs/simulation.md explains the method.
"""

import argparse
from functools import partial

from benchmarks.simulated_cluster import FAULT_KINDS, SimulatedCluster
from benchmarks.simulated_policies import AutomaticPolicy, ThresholdPolicy
from benchmarks.simulated_run import MOVE_CAUSES, NoActionPolicy, SimulationResult
from oddhost.papers.markdown import format_table

REPORTED_SEEDS = (101, 102, 103, 104)
POLICIES = {
    "No action": NoActionPolicy,
    **{f"Threshold {percent}%": partial(ThresholdPolicy, percent=percent) for percent in (60, 70, 80, 90)},
    "oddhost": AutomaticPolicy,
}


def format_report(results: dict[str, list[SimulationResult]]) -> str:
    downtimes, moves = [], []
    for name, weeks in results.items():
        kinds = [round(sum(week.downtime[kind] for week in weeks)) for kind in (*FAULT_KINDS, "moving")]
        by_seed = ", ".join(f"{week.downtime.total():.0f}" for week in weeks)
        downtimes.append([name, round(sum(week.downtime.total() for week in weeks)), *kinds, by_seed])
        causes = [sum(week.moves[cause] for week in weeks) for cause in MOVE_CAUSES]
        moves.append([name, sum(causes), *causes])
    return "\n\n".join(
        [
            format_table(["VM-minutes down", "all", *FAULT_KINDS, "moving", "by seed"], downtimes),
            format_table(["Moves", "all", *MOVE_CAUSES], moves),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=REPORTED_SEEDS)
    results = {name: [] for name in POLICIES}
    for seed in parser.parse_args().seeds:
        cluster = SimulatedCluster(seed).add_random_events()
        for name, policy in POLICIES.items():
            results[name].append(policy(cluster).simulate())
    print(f"Simulated, not measured on a real cluster. Sums over one week for each seed.\n\n{format_report(results)}")


if __name__ == "__main__":
    main()
