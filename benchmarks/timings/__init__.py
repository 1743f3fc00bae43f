"""The cases of `benchmarks.everything`.

Each group is a module with `CASES`, three `SIZES`, and `measure_cases(case_names, size, directory)`, which yields the
name and the `CaseResult` of each case.
"""

import sys
from pathlib import Path

# The benchmark scripts whose generators are reused here import each other as top-level modules.
sys.path.append(str(Path(__file__).parents[1]))
