"""Time the SVDD and SVM estimators beside scikit-learn's: one thread, the same tolerance, process CPU time.

    python benchmarks/solver.py [--data DIR] [--large] [--only TEXT...] [--first-use]

DIR may hold tabular/*.parquet, whose last column is a label that is 0 for normal rows, and fleets, each a directory
with metrics.parquet (time, host, metrics) and anomalies.csv (host, start, end).
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.preprocessing import scale
from sklearn.svm import SVC, OneClassSVM
from threadpoolctl import threadpool_limits

from oddhost.estimators import SVDD, SVM

NU = 0.05
UPDATE_COUNT = 300
WARM_ROWS = 2000
SCORED_ROWS = 2000
# Rows, columns, kernel and models. OneClassSVM solves SVDD's problem only where k(x, x) is constant.
BOTH_MODELS = ("SVDD", "SVM")
CASES = [
    *((rows, column_count, "rbf", BOTH_MODELS) for rows in (500, 2000) for column_count in (3, 14, 53, 400)),
    (10_000, 14, "rbf", BOTH_MODELS),
    (10_000, 53, "rbf", BOTH_MODELS),
    (5000, 400, "rbf", BOTH_MODELS),
    (50_000, 3, "rbf", ("SVDD",)),
    *((2000, column_count, kernel, ("SVM",)) for kernel in ("linear", "poly", "sigmoid") for column_count in (14, 400)),
    (2000, 14, "rbf", ("SVM, 6 classes",)),
]
LARGE_CASES = [(50_000, 3, "rbf", ("SVM",)), (50_000, 53, "rbf", BOTH_MODELS), (20_000, 400, "rbf", BOTH_MODELS)]
FIRST_USE_SCRIPT = """
import time
start_time = time.process_time()
import numpy as np
from oddhost.estimators import SVDD
rows = np.random.default_rng(0).random((100, 5))
SVDD().fit(rows).decision_function(rows)
print(time.process_time() - start_time)
"""


def measure_min_time(operation):
    """Return the minimum time over 0.1 s of runs. There are at least two runs if the first takes under 0.5 s."""
    times = []
    while sum(times) < (0.5 if len(times) < 2 else 0.1):
        start_time = time.process_time()
        operation()
        times.append(time.process_time() - start_time)
    return min(times)


def make_synthetic_rows(row_count, column_count):
    """Return rows in six overlapping clusters near a subspace of up to eight dimensions, and their clusters."""
    rng, rank = np.random.default_rng(0), min(column_count, 8)
    cluster = rng.integers(6, size=row_count)
    latent = rng.normal(size=(6, rank))[cluster] + rng.normal(size=(row_count, rank))
    return latent @ rng.normal(size=(rank, column_count)) + 0.5 * rng.normal(size=(row_count, column_count)), cluster


def load_real_datasets(directory):
    for path in sorted(directory.glob("tabular/*.parquet")):
        table = pl.read_parquet(path).to_numpy().astype(float)
        yield path.stem, table[:, :-1], table[:, -1] != 0
    for path in sorted(directory.glob("*/metrics.parquet")):
        records = pl.read_parquet(path)
        ranges = pl.read_csv(path.with_name("anomalies.csv"), try_parse_dates=True).select("host", "start", "end")
        in_ranges = [(pl.col("host") == host) & pl.col("time").is_between(*span) for host, *span in ranges.rows()]
        labels = records.select(pl.any_horizontal(in_ranges)).to_series().to_numpy()
        yield path.parent.name, records.drop("time", "host").to_numpy(), labels


def generate_cases(options):
    """Yield a name, rows, labels, a kernel and a model. The last UPDATE_COUNT rows are for incremental updates."""
    for row_count, column_count, kernel, models in CASES + LARGE_CASES * options.large:
        rows, cluster = make_synthetic_rows(row_count + UPDATE_COUNT, column_count)
        for model in models:
            yield "synthetic", rows, cluster if "classes" in model else cluster < 2, kernel, model
    for name, rows, labels in load_real_datasets(options.data) if options.data else ():
        order = np.random.default_rng(0).permutation(len(rows))
        sizes = (WARM_ROWS, 50_000 if options.large else 10_000)
        for row_count in sorted({min(size + UPDATE_COUNT, len(rows)) for size in sizes}):
            for model in BOTH_MODELS:
                yield name, rows[order[:row_count]].astype(float), labels[order[:row_count]], "rbf", model


def compute_objective(model):
    """Return the dual objective, in float64 from the public attributes."""
    weights, points = model.dual_coef_[0], model.support_vectors_
    is_one_class = not hasattr(model, "classes_")
    weights = weights / weights.sum() if is_one_class else weights
    settings = {"metric": model.kernel, "filter_params": True, "gamma": model.gamma, "coef0": model.coef0}
    quadratic = sum(
        weights[start : start + 1000] @ pairwise_kernels(points[start : start + 1000], points, **settings) @ weights
        for start in range(0, len(points), 1000)
    )
    return quadratic / 2 - (0 if is_one_class else np.abs(weights).sum())


def measure_update_time(model, rows, labels):
    """Return the mean time to slide the window by one row, including the first update after `fit`."""
    model.set_params(max_rows=model.n_rows_)
    start_time = time.process_time()
    for index in range(len(rows)):
        model.partial_fit(rows[index : index + 1], labels[index : index + 1])
    return (time.process_time() - start_time) / len(rows)


def compare_models(stream, stream_labels, kernel, model):
    rows, labels = stream[:-UPDATE_COUNT], stream_labels[:-UPDATE_COUNT]
    scored_rows = np.resize(stream[::-1], (SCORED_ROWS, stream.shape[1]))
    settings = {"kernel": kernel, "gamma": 1 / rows.shape[1]} | ({"nu": NU} if model == "SVDD" else {})
    estimator_class, reference_class = (SVDD, OneClassSVM) if model == "SVDD" else (SVM, SVC)
    estimator, reference = estimator_class(**settings), reference_class(**settings)
    fit_seconds = measure_min_time(lambda: estimator.fit(rows, labels))
    reference_fit_seconds = measure_min_time(lambda: reference.fit(rows, labels))
    reference_scoring_seconds = measure_min_time(lambda: reference.decision_function(scored_rows))
    scoring_seconds = measure_min_time(lambda: estimator.decision_function(scored_rows))
    fit_speedup, scoring_speedup = reference_fit_seconds / fit_seconds, reference_scoring_seconds / scoring_seconds
    cells = [f"{fit_seconds * 1e3:.2f}", f"{fit_speedup:.1f}x", "", f"{scoring_speedup:.0f}x", "", "", ""]
    if len(estimator.dual_coef_) == 1:
        expected_objective = compute_objective(reference)
        cells[2] = f"{(compute_objective(estimator) - expected_objective) / abs(expected_objective):+.0e}"
    if len(rows) == WARM_ROWS:
        update_seconds = measure_update_time(estimator, stream[-UPDATE_COUNT:], stream_labels[-UPDATE_COUNT:])
        cells[4:] = (
            f"{update_seconds * 1e6:.0f}",
            f"{reference_fit_seconds / update_seconds:.0f}x",
            f"{fit_seconds / update_seconds:.0f}x",
        )
    return " | ".join(cells)


def measure_first_use():
    with tempfile.TemporaryDirectory() as cache:
        for state in "compiling", "from the disk cache":
            seconds = subprocess.check_output(
                [sys.executable, "-c", FIRST_USE_SCRIPT], env=os.environ | {"NUMBA_CACHE_DIR": cache}
            )
            print(f"Import, first fit and first score, {state}: {float(seconds):.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="DIR")
    parser.add_argument("--large", action="store_true", help="add the cases that take scikit-learn minutes")
    parser.add_argument(
        "--only", default=[""], nargs="+", metavar="TEXT", help="run the cases whose name contains one of these"
    )
    parser.add_argument("--first-use", action="store_true", help="time the compilation and its cache instead")
    options = parser.parse_args()
    if options.first_use:
        return measure_first_use()
    warnings.filterwarnings("ignore", "the sigmoid kernel")
    rows, cluster = make_synthetic_rows(5000, 14)
    for model in SVDD(), SVM():  # keeps compilation out of the times
        model.fit(rows, cluster < 2).predict(rows)
        measure_update_time(model, rows[:UPDATE_COUNT], cluster[:UPDATE_COUNT] < 2)
    print(
        "| input | model | fit, ms | fit | objective above theirs | scoring | update, us | to their refit | to ours |"
    )
    print("|---" * 9 + "|")
    for source, rows, labels, kernel, model in generate_cases(options):
        label = f"{source} {len(rows) - UPDATE_COUNT} x {rows.shape[1]} | {kernel} {model}"
        if any(text in label for text in options.only):
            stream = np.ascontiguousarray(scale(rows))
            print(f"| {label} | {compare_models(stream, labels.astype(int), kernel, model)} |", flush=True)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
