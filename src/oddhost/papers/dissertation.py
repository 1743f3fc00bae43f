"""Chapter 6 of Pannu's dissertation: how AAD and HAD adapt, and how they compare with its two baselines."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from oddhost.core.arrays import Float64Array, Int64Array
from oddhost.estimators import AAD, HAD, BayesianEnsemble, SubspaceRegularization
from oddhost.estimators.criteria import sensitivity, specificity
from oddhost.estimators.streaming import StreamingDetector
from oddhost.papers.markdown import format_table, save_figure
from oddhost.papers.streams import LabelledBatch, load_dbsherlock_stream, make_crescent_stream, make_workload_stream

# The predicted labels of each batch after the first.
Predictions = Iterator[Int64Array]

_MAX_SUBSPACE_ROWS = 1300  # as many as the other detectors retain
_CONTOUR_GRID = np.meshgrid(np.linspace(-4, 4, 161), np.linspace(-3.5, 3.5, 141))
_MAX_PLOTTED_ROWS = 800


def run_experiments(output_directory: Path, data_directory: Path | None, *, quick: bool = False) -> str:
    """Run the experiments of chapter 6.

    Parameters
    ----------
    output_directory : Path
        An existing directory for the figures.
    data_directory : Path or None
        Holds `dbsherlock.parquet`. With None, only generated streams are used.
    quick : bool, default=False
        Whether to run 6 batches with one seed, in place of 30 with three.

    Returns
    -------
    str
        The results as Markdown.
    """
    batch_count, seeds = (6, range(1)) if quick else (30, range(3))
    test_batch = LabelledBatch(*map(np.concatenate, zip(*make_crescent_stream(50, seed=1)[1:], strict=True)))
    contours, contour_rows = plot_contours(make_crescent_stream(batch_count, seed=0), test_batch)
    curves, credibility_rows = _plot_credibilities(make_workload_stream(batch_count, seed=0))
    sections = [
        "## Contours over the rounds of adaptation",
        save_figure(contours, output_directory, "adaptation-contours", "The normal region, as verdicts arrive"),
        format_table(["Detector", "Verdicts", "Normal fraction of plot", "Sensitivity", "Specificity"], contour_rows),
        "## Credibility",
        save_figure(curves, output_directory, "credibility", "The credibility of HAD's two machines"),
        format_table(["Rule", "SVDD at the end", "SVM at the end", "Range in the second half"], credibility_rows),
        "## AAD and HAD against the baselines",
        "Each batch is evaluated before its verdicts are learnt. Figures are means over the seeds, and the range is"
        " across seeds. The dissertation reports 0.921 and 0.838 for both AAD and HAD, and sensitivities of 0.725 for"
        " the ensemble and 0.678 for subspace regularization, on data that it does not publish.",
        "### A generated stream",
        _compare_detectors([make_workload_stream(batch_count, seed) for seed in seeds]),
        "### DBSherlock",
    ]
    if data_directory is None:
        return "\n\n".join([*sections, "Left out: it needs `dbsherlock.parquet` in a data directory."])
    path = data_directory / "dbsherlock.parquet"
    streams = [load_dbsherlock_stream(path, batch_count if quick else None, seed) for seed in seeds]
    attribution = (
        "Faults induced and marked by Yoon, Niu and Mozafari (DBSherlock, SIGMOD 2016). A batch is a whole run."
        f" Independent components, by seed: {', '.join(str(stream[0].rows.shape[1]) for stream in streams)}."
    )
    return "\n\n".join([*sections, attribution, _compare_detectors(streams)])


def _compute_rates(labels: ArrayLike, predictions: ArrayLike) -> tuple[float, float]:
    return sensitivity(labels, predictions, normal=1), specificity(labels, predictions, normal=1)


def plot_contours(stream: list[LabelledBatch], test_batch: LabelledBatch) -> tuple[Figure, list[list[object]]]:
    """Plot each detector's decision boundary at four points of a two-dimensional `stream`.

    Also return a table row per plot: the detector, its verdict count, the fraction of the plot that it classifies as
    normal, and its sensitivity and specificity on `test_batch`.
    """
    plotted_indices = [0, len(stream) // 10 + 1, len(stream) // 3 + 1, len(stream) - 1]
    detectors = {"AAD": AAD(), "AAD, published": AAD(rule="published"), "HAD": HAD()}
    figure = Figure(figsize=(12, 8.4), layout="constrained")
    grid = figure.subplots(3, 4, sharex=True, sharey=True)
    table_rows: list[list[object]] = []
    for axes_row, (name, detector) in zip(grid, detectors.items(), strict=True):
        for index, (rows, labels) in enumerate(stream):
            detector.partial_fit(rows, labels=labels if index else None)
            if index in plotted_indices:
                axes, verdict_count = axes_row[plotted_indices.index(index)], int(detector.confusion_.sum())
                axes.set_title(f"{name}: {verdict_count:,} verdicts", fontsize=10)
                normal_fraction = _plot_boundary(axes, detector, test_batch)
                rates = _compute_rates(test_batch.labels, detector.predict(test_batch.rows))
                table_rows.append([name, verdict_count, normal_fraction, *rates])
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, markerscale=2)
    return figure, table_rows


def _plot_boundary(axes: Axes, detector: AAD | HAD, batch: LabelledBatch) -> float:
    """Plot the normal region and `batch`, and return the fraction of the plot that the region covers."""
    grid_points = np.column_stack([coordinates.ravel() for coordinates in _CONTOUR_GRID])
    decisions = detector.decision_function(grid_points).reshape(_CONTOUR_GRID[0].shape)
    axes.contourf(*_CONTOUR_GRID, decisions, [0, np.inf], colors=["#dcebf7"])
    for label, name, marker, colour in (1, "normal", ".", "tab:blue"), (-1, "anomaly", "+", "tab:red"):
        points = batch.rows[:_MAX_PLOTTED_ROWS][batch.labels[:_MAX_PLOTTED_ROWS] == label]
        axes.scatter(points[:, 0], points[:, 1], s=12, marker=marker, color=colour, linewidths=0.7, label=name)
    axes.contour(*_CONTOUR_GRID, decisions, [0], colors="black", linewidths=1)
    return float((decisions >= 0).mean())


def _plot_credibilities(stream: list[LabelledBatch]) -> tuple[Figure, list[list[object]]]:
    """Plot the credibilities of HAD's models (equation 57) after each batch, and tabulate their final values."""
    figure = Figure(figsize=(10, 3.5), layout="constrained")
    table_rows: list[list[object]] = []
    for axes, detector in zip(figure.subplots(1, 2, sharey=True), (HAD(), HAD(rule="published")), strict=True):
        detector.fit(stream[0].rows)
        curves = np.array([detector.partial_fit(rows, labels=labels).credibilities_ for rows, labels in stream[1:]])
        axes.plot(np.cumsum([len(batch.rows) for batch in stream[1:]]), curves, label=["SVDD", "SVM"])
        axes.set(title=f"HAD, {detector.rule} rule", xlabel="verdicts", ylabel="credibility", ylim=(-0.03, 1.03))
        axes.legend(loc="lower right")
        table_rows.append([detector.rule, *curves[-1], np.ptp(curves[len(curves) // 2 :], axis=0).max()])
    return figure, table_rows


def _compare_detectors(streams: list[list[LabelledBatch]]) -> str:
    results: dict[str, list[Float64Array]] = {}
    for stream in streams:
        for name, predictions in _predict_with_each_detector(stream).items():
            results.setdefault(name, []).append(_compute_rates_by_segment(stream, predictions))
    table_rows = []
    for name, rates_by_seed in results.items():
        accuracies, mean_rates = np.array(rates_by_seed)[:, 0].mean(axis=1), np.mean(rates_by_seed, axis=0)
        accuracy_range = f"{accuracies.min():.2f}-{accuracies.max():.2f}"
        table_rows.append([name, *mean_rates[0], accuracies.mean(), accuracy_range, *mean_rates[1:].mean(axis=1)])
    header = ["Detector", "Sensitivity", "Specificity", "Their mean", "Range", "First third", "Last third"]
    return format_table(header, table_rows)


def _predict_with_each_detector(stream: list[LabelledBatch]) -> dict[str, Predictions]:
    unadapted = AAD().fit(stream[0].rows)
    return {
        "SVDD, never adapted": (unadapted.predict(batch.rows) for batch in stream[1:]),
        "AAD": _predict_online(AAD(), stream),
        "AAD, published": _predict_online(AAD(rule="published"), stream),
        "HAD": _predict_online(HAD(), stream),
        "HAD, published": _predict_online(HAD(rule="published"), stream),
        "Bayesian ensemble": _predict_online(BayesianEnsemble(random_state=0), stream),
        "Bayesian ensemble, published": _predict_online(BayesianEnsemble(rule="published", random_state=0), stream),
        "Subspace regularization": _predict_with_refits(SubspaceRegularization(unlabelled=0), stream),
        "Subspace regularization, kernel": _predict_with_refits(
            SubspaceRegularization(5, kernel="rbf", n_landmarks=50, unlabelled=0, random_state=0), stream
        ),
    }


def _predict_online(detector: StreamingDetector, stream: list[LabelledBatch]) -> Predictions:
    """Predict each batch before learning from its labels."""
    detector.fit(stream[0].rows)
    for rows, labels in stream[1:]:
        yield detector.predict(rows)
        detector.partial_fit(rows, labels=labels)


def _predict_with_refits(classifier: SubspaceRegularization, stream: list[LabelledBatch]) -> Predictions:
    """Predict each batch after a refit on the latest labelled rows and on the batch itself, without its labels."""
    past_rows, past_labels = stream[0]
    for rows, labels in stream[1:]:
        past_rows, past_labels = past_rows[-_MAX_SUBSPACE_ROWS:], past_labels[-_MAX_SUBSPACE_ROWS:]
        if len(set(past_labels)) == 1:
            yield np.full(len(rows), past_labels[0])
        else:
            yield classifier.fit(np.vstack([past_rows, rows]), np.r_[past_labels, np.zeros_like(labels)]).predict(rows)
        past_rows, past_labels = np.vstack([past_rows, rows]), np.r_[past_labels, labels]


def _compute_rates_by_segment(stream: list[LabelledBatch], predictions: Predictions) -> Float64Array:
    """Return the sensitivity and specificity on the whole stream, on its first third and on its last third."""
    labels = np.concatenate([batch.labels for batch in stream[1:]])
    predicted, third = np.concatenate(list(predictions)), len(labels) // 3
    segments = slice(None), slice(third), slice(-third, None)
    return np.array([_compute_rates(labels[segment], predicted[segment]) for segment in segments])
