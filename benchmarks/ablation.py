"""What each part of the engine contributes: the detection figures with that part disabled by a parameter override.

python -m benchmarks.ablation [--part held-out|tuning|all] FLEET_DIR...
"""

import json
import os
import subprocess
import sys
import tempfile

from oddhost.engine.parameters import OVERRIDES_VARIABLE

Overrides = dict[str, float]

_NEVER = 10**9
# The part, the setup in which it matters, and the overrides that disable it.
ABLATIONS: list[tuple[str, str, Overrides]] = [
    ("Nothing", "no_verdicts", {}),
    ("Joint evidence", "no_verdicts", {"JOINT_MIN_MAGNITUDE": _NEVER}),
    ("The SVDD's distance", "no_verdicts", {"SVDD_WEIGHT": 0, "JOINT_SVDD_WEIGHT": 0}),
    ("Recurrence", "no_verdicts", {"EXCURSION_RATIO": _NEVER}),
    ("The daily profile", "no_verdicts", {"PROFILE_MIN_BINS": _NEVER}),
    ("Load awareness", "no_verdicts", {"LOAD_LIMIT": _NEVER}),
    ("Nothing", "operator", {}),
    ("The feedback classifier", "operator", {"CLASSIFIER_MAX_WEIGHT": 0}),
    ("Suppression rules", "operator", {"SUPPRESSION_MARGIN": 0}),
]
FIGURE_FORMATS = {
    "average_precision": "{:.3f}",
    "score_sensitivity": "{:.3f}",
    "caught": "{:.3f}",
    "false_per_host_day": "{:.2f}",
    "normal_in_alarm": "{:.1%}",
    "top_metrics_right": "{:.3f}",
}


def measure_with_overrides(
    arguments: list[str], setup: str, overrides: Overrides
) -> dict[str, dict[str, dict[str, float]]]:
    """Run the detection benchmark in a new process, because parameters are compiled in, and return its JSON."""
    command = [
        sys.executable,
        "-m",
        "benchmarks.detection",
        *arguments,
        "--json",
        "--setups",
        setup,
    ]
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {OVERRIDES_VARIABLE: json.dumps(overrides), "NUMBA_CACHE_DIR": cache_directory}
        return json.loads(subprocess.check_output(command, env=os.environ | environment))


def main() -> None:
    print(f"| Disabled | Verdicts | {' | '.join(FIGURE_FORMATS)} |\n|---|---|{'--:|' * len(FIGURE_FORMATS)}")
    for part, setup, overrides in ABLATIONS:
        figures = measure_with_overrides(sys.argv[1:], setup, overrides)["overall"][setup]
        cells = " | ".join(template.format(figures[name]) for name, template in FIGURE_FORMATS.items())
        print(f"| {part} | {'operator' if setup == 'operator' else 'none'} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
