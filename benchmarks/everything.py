"""Time every public entry point on a small input, a large one, and one ten times the large one.

    python -m benchmarks.everything [WORD ...]

The cases whose names contain a WORD are run. A cell is wall time, with CPU time in parentheses. Growth is the ratio of
the CPU time on the tenfold input to that on the large input. Linux only; needs sysstat.
"""

import argparse
import os
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.timings import commands, estimators, readers, service
from benchmarks.timings.measurement import CaseResult, Timing

GROUPS = (readers, commands, estimators, service)


def format_timing(timing: Timing) -> str:
    return f"{timing.wall:.3f} s ({timing.cpu:.3f})"


def format_row(name: str, results: list[CaseResult]) -> str:
    _, large, tenfold = results
    growth = f"{tenfold.timing.cpu / large.timing.cpu:.1f}x"
    peer = ""
    if tenfold.peer_timing:
        ratio = tenfold.timing.wall / tenfold.peer_timing.wall
        peer = f"{tenfold.peer_name}: {format_timing(tenfold.peer_timing)}; we take {ratio:.1f}x"
    timings = [format_timing(result.timing) for result in results]
    return f"| {' | '.join([name, large.input_description, *timings, growth, peer])} |"


def main() -> None:
    names = [name for group in GROUPS for name in group.CASES]
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Cases:\n  " + "\n  ".join(names), formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("words", nargs="*", metavar="WORD")
    words = parser.parse_args().words or [""]
    for word in words:
        if not any(word in name for name in names):
            parser.error(f"no case has {word!r} in its name; --help lists them")
    with tempfile.TemporaryDirectory() as bytecode_directory:
        # An installed package has cached bytecode, so enable the cache even if this environment disables it.
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=bytecode_directory)
        print_table(words)


def print_table(words: list[str]) -> None:
    print("| Case | The large input | Small | Large | 10x large | Growth | Peer at 10x |")
    print("|---|---|--:|--:|--:|--:|---|", flush=True)
    for group in GROUPS:
        if not (case_names := [name for name in group.CASES if any(word in name for word in words)]):
            continue
        results = defaultdict(list)
        for size in group.SIZES:
            with tempfile.TemporaryDirectory() as directory:
                for name, result in group.measure_cases(case_names, size, Path(directory)):
                    results[name].append(result)
        for name in case_names:
            print(format_row(name, results[name]), flush=True)


if __name__ == "__main__":
    main()
