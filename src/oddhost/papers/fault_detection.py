"""The UFKLDA article's Tables 1, 3 and 4, on DBSherlock's database server runs in place of its private VM data."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from oddhost.core.arrays import Float64Array
from oddhost.estimators import SVM
from oddhost.estimators.criteria import sensitivity, separation, specificity
from oddhost.papers.extractors import EXTRACTOR_NAMES, build_extractors
from oddhost.papers.markdown import format_table, save_figure
from oddhost.papers.separability import LabelledRows
from oddhost.papers.streams import DBSHERLOCK_METADATA_COLUMNS

# The closest to the article's CPU, memory, disk and network faults. DBSherlock has no memory leak.
_ARTICLE_SCENARIOS = ("cpu_saturation", "workload_spike", "io_saturation", "network_congestion")
_FEATURE_COUNT = 16
_MAX_TRAINING_ROWS = 500
_MIN_COUNTER_RISES_PER_FALL = 10  # a counter decreases only when it is reset
_INPUT_NAMES = ["no extraction", *EXTRACTOR_NAMES]


def run_fault_detection(output_directory: Path, dbsherlock_path: Path, quick: bool) -> str:
    """Return Tables 1, 3 and 4 as Markdown."""
    runs = read_runs(dbsherlock_path)
    seeds = range(1 if quick else 3)
    is_compound = pl.col("run").str.starts_with("compound")
    single, compound = (_evaluate_scenarios(runs.filter(mask), seeds) for mask in (~is_compound, is_compound))
    metric_count = _get_metric_values(runs).shape[1]
    figure = _plot_detection(single | compound)
    return "\n\n".join(
        [
            "## UFKLDA: 16 features of a server's metrics (Table 1)",
            f"DBSherlock (Yoon, Niu and Mozafari, SIGMOD 2016; DBSeer, PVLDB 8(12), 2015): {metric_count} "
            "metrics that vary and are not cumulative. Normal rows and four faults in equal numbers, five clusters. "
            f"Measured on held-out runs; mean of {len(seeds)} splits. Whitened, eta is at most 4 / features.",
            _build_separation_table(runs.filter(pl.col("scenario").is_in(_ARTICLE_SCENARIOS)), seeds),
            "## UFKLDA: C-SVM on single faults (Table 3)",
            f"Sensitivity / specificity on held-out runs. One balanced C-SVM per fault, fitted to {_MAX_TRAINING_ROWS} "
            "rows, on 16 features from two clusters.",
            _format_detection_table(single),
            "## UFKLDA: C-SVM on combined faults (Table 4)",
            _format_detection_table(compound),
            save_figure(figure, output_directory, "ufklda-detection", "Balanced accuracy by fault"),
        ]
    )


def read_runs(path: Path) -> pl.DataFrame:
    """Return DBSherlock's labelled rows, with a `scenario` column that names the fault of each run.

    Constant columns are dropped. So are counters, which would leak the time and the run to a classifier.
    """
    frame = pl.read_parquet(path).sort("run", "time")
    differences = frame.select(pl.exclude(DBSHERLOCK_METADATA_COLUMNS).diff().over("run"))
    frame = frame.drop(
        column.name for column in differences if (column > 0).sum() >= _MIN_COUNTER_RISES_PER_FALL * (column < 0).sum()
    )
    return frame.with_columns(scenario=pl.col("fault").max().over("run")).filter(pl.col("ignore") == 0)


def split_by_run(runs: pl.DataFrame, seed: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return a training set with two thirds of each scenario's runs, and a test set with the rest."""
    rng = np.random.default_rng(seed)
    training_runs: list[str] = []
    for scenario in runs.sort("scenario").partition_by("scenario"):
        names = rng.permutation(scenario["run"].unique().sort().to_list())
        training_runs += names[: 2 * len(names) // 3].tolist()
    is_training = pl.col("run").is_in(training_runs)
    return runs.filter(is_training), runs.filter(~is_training)


def _get_metric_values(runs: pl.DataFrame) -> Float64Array:
    return runs.drop(*DBSHERLOCK_METADATA_COLUMNS, "scenario").to_numpy()


def _sample_balanced(runs: pl.DataFrame, max_rows: int, seed: int) -> LabelledRows:
    """Return up to `max_rows` rows, with the same number from each class."""
    groups = runs.sort("fault", maintain_order=True).partition_by("fault")
    class_size = min(max_rows // len(groups), *map(len, groups))
    sample = pl.concat(group.sample(class_size, seed=seed) for group in groups)
    return _get_metric_values(sample), np.arange(len(groups)).repeat(class_size)


def _build_separation_table(runs: pl.DataFrame, seeds: Sequence[int]) -> str:
    table_rows = []
    for max_rows in (500, 1000):
        means = np.mean([_measure_separations(runs, max_rows, seed) for seed in seeds], axis=0)
        table_rows += [[max_rows, name, *values] for name, values in zip(EXTRACTOR_NAMES, means, strict=True)]
    return format_table(["rows", "method", "dW", "dB", "eta", "eta, whitened", "the same, of 4 features"], table_rows)


def _measure_separations(runs: pl.DataFrame, max_rows: int, seed: int) -> list[list[float]]:
    """Return, for each extractor, dW, dB and eta of 16 features, and the whitened eta of 16 and of 4."""
    (training, _), (test, classes) = (_sample_balanced(part, max_rows, seed) for part in split_by_run(runs, seed))
    results = []
    for pair in zip(*(build_extractors(5, count, seed).values() for count in (_FEATURE_COUNT, 4)), strict=True):
        features = [make_pipeline(StandardScaler(), extractor).fit(training).transform(test) for extractor in pair]
        unwhitened = separation(features[0], classes)
        whitened_etas = [separation(values, classes, whiten=True).eta for values in features]
        results.append([*unwhitened, unwhitened.eta, *whitened_etas])
    return results


def _evaluate_scenarios(runs: pl.DataFrame, seeds: Sequence[int]) -> dict[str, Float64Array]:
    """Return, for each scenario, the mean sensitivity and specificity with each of `_INPUT_NAMES`."""
    return {
        scenario["scenario"][0]: np.mean([_evaluate_split(scenario, seed) for seed in seeds], axis=0)
        for scenario in runs.sort("scenario", maintain_order=True).partition_by("scenario")
    }


def _evaluate_split(runs: pl.DataFrame, seed: int) -> list[tuple[float, float]]:
    training, test = split_by_run(runs, seed)
    training = training.sample(min(_MAX_TRAINING_ROWS, len(training)), seed=seed)
    rates = []
    for extractor in ["passthrough", *build_extractors(2, _FEATURE_COUNT, seed).values()]:
        model = make_pipeline(StandardScaler(), extractor, SVM(class_weight="balanced"))
        model.fit(_get_metric_values(training), training["label"].to_numpy())
        predictions = model.predict(_get_metric_values(test))
        rates.append((sensitivity(test["label"], predictions), specificity(test["label"], predictions)))
    return rates


def _format_detection_table(results: dict[str, Float64Array]) -> str:
    results = results | {"mean": np.mean(list(results.values()), axis=0)}
    table_rows = ([name, *(f"{pair[0]:.3f} / {pair[1]:.3f}" for pair in rates)] for name, rates in results.items())
    return format_table(["fault", *_INPUT_NAMES], table_rows)


def _plot_detection(results: dict[str, Float64Array]) -> Figure:
    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.subplots()
    accuracies = np.mean(list(results.values()), axis=2)
    for name, marker, values in zip(_INPUT_NAMES, "osv^Dx", accuracies.T, strict=True):
        axes.plot(values, list(results), marker, label=name, fillstyle="none")
    axes.set_xlabel("Mean of sensitivity and specificity, on held-out runs")
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(_INPUT_NAMES))
    return figure
