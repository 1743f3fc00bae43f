"""Section 3.2 of Pannu's dissertation: two moons and iris from a few labels, and the criterion for the kernel width."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.base import clone
from sklearn.datasets import load_iris, make_moons
from sklearn.decomposition import PCA
from sklearn.preprocessing import scale
from sklearn.semi_supervised import LabelSpreading
from sklearn.svm import SVC

from oddhost.core.arrays import Float64Array, IndexArray
from oddhost.estimators import HomogeneousClusterLabeling
from oddhost.estimators.width import best_width, width_criterion
from oddhost.papers.markdown import format_table, save_figure

# As in the dissertation, each data set has its own parameters: outlines for the moons, only the dense cores for iris.
_TUNED_MODELS = {
    "two moons": HomogeneousClusterLabeling(nu=0.02, cluster_gamma=12.5),
    "iris": HomogeneousClusterLabeling(nu=0.6, cluster_gamma=6.0),
}
_LABEL_SPREADING_GAMMAS = (5, 20, 100)


class _PartlyLabelledData(NamedTuple):
    rows: Float64Array
    classes: IndexArray
    labels: IndexArray  # the class, or -1 where it is hidden

    def select_labelled(self) -> tuple[Float64Array, IndexArray]:
        return self.rows[self.labels >= 0], self.labels[self.labels >= 0]


def run_experiments(output_directory: Path, data_directory: Path | None, *, quick: bool = False) -> str:
    """Run the experiments of section 3.2.

    Parameters
    ----------
    output_directory : Path
        An existing directory for the figures.
    data_directory : Path or None
        Not used: the moons are generated, and iris comes with scikit-learn.
    quick : bool, default=False
        Whether to draw the labels 2 times in place of 30.

    Returns
    -------
    str
        The results as Markdown.
    """
    draw_count = 2 if quick else 30
    header = ["Data", "Labels per class", "Cluster labelling, defaults", "Cluster labelling, set for the data"]
    header += ["SVM on the labels", "LabelSpreading, defaults", "LabelSpreading, tuned"]
    table_rows = [
        [name, labels_per_class, *_compare_models(name, labels_per_class, draw_count)]
        for name in _TUNED_MODELS
        for labels_per_class in (1, 5)
    ]
    caption = "Clusters and class boundaries from one label per class"
    sections = [
        "## Homogeneous cluster labelling",
        f"Accuracy on the unlabelled rows, as the mean of {draw_count} draws of the labels. Iris (Fisher, 1936) is "
        f"reduced to two principal components. Tuned means alpha = 0.99 and the best gamma of "
        f"{_LABEL_SPREADING_GAMMAS}.",
        format_table(header, table_rows),
        save_figure(_plot_boundaries(), output_directory, "cluster-labelling", caption),
        "## The automatic width",
        *_evaluate_width_criterion(output_directory, draw_count),
    ]
    return "\n\n".join(sections)


def _draw_labels(dataset_name: str, labels_per_class: int, seed: int) -> _PartlyLabelledData:
    if dataset_name == "iris":
        rows, classes = load_iris(return_X_y=True)
        rows = PCA(2).fit_transform(rows)
    else:
        rows, classes = make_moons(200, noise=0.06, random_state=seed)
        rows = scale(rows)
    rng, labels = np.random.default_rng(seed), np.full(len(classes), -1)
    for label in np.unique(classes):
        labels[rng.choice(np.flatnonzero(classes == label), labels_per_class, replace=False)] = label
    return _PartlyLabelledData(rows, classes, labels)


def _fit_supervised(data: _PartlyLabelledData, gamma: float | str = "scale") -> Any:
    return SVC(C=10, gamma=gamma).fit(*data.select_labelled())


def _score_unlabelled(model: Any, data: _PartlyLabelledData) -> float:
    return float(model.score(data.rows[data.labels < 0], data.classes[data.labels < 0]))


def _score_width(data: _PartlyLabelledData, sigma: float) -> float:
    return _score_unlabelled(_fit_supervised(data, 0.5 / sigma**2), data)


def _compare_models(dataset_name: str, labels_per_class: int, draw_count: int) -> list[float]:
    """Return the mean accuracy for each column of the table. The last is the best of the tuned LabelSpreadings."""
    scores = []
    for seed in range(draw_count):
        data = _draw_labels(dataset_name, labels_per_class, seed)
        cluster_labelers = [HomogeneousClusterLabeling(), clone(_TUNED_MODELS[dataset_name])]
        spreaders = [LabelSpreading()]
        spreaders += [LabelSpreading(gamma=gamma, alpha=0.99, max_iter=2000) for gamma in _LABEL_SPREADING_GAMMAS]
        models = [
            *(model.fit(data.rows, data.labels) for model in cluster_labelers),
            _fit_supervised(data),
            *(model.fit(data.rows, data.labels) for model in spreaders),
        ]
        scores.append([_score_unlabelled(model, data) for model in models])
    means = np.mean(scores, axis=0).tolist()
    return [*means[:4], max(means[4:])]


def _plot_boundaries() -> Figure:
    figure = Figure(figsize=(12, 7), layout="constrained")
    for name, axes in zip(_TUNED_MODELS, figure.subplots(2, 3), strict=True):
        data = _draw_labels(name, 1, 0)
        model = clone(_TUNED_MODELS[name]).fit(data.rows, data.labels)
        clustering = model.clustering_
        axes[0].scatter(*data.rows.T, c=clustering.labels_ % 20, cmap="tab20", s=14)
        axes[0].scatter(*clustering.boundary_vectors_.T, s=50, facecolors="none", edgecolors="black", linewidths=0.5)
        axes[0].set_title(f"{name}: {clustering.n_clusters_} clusters, free vectors ringed")
        _plot_classes(axes[1], "cluster labelling", model, data)
        _plot_classes(axes[2], "SVM on the starred rows", _fit_supervised(data), data)
    return figure


def _plot_classes(axes: Axes, title: str, model: Any, data: _PartlyLabelledData) -> None:
    x, y = np.meshgrid(*np.linspace(data.rows.min(axis=0) - 0.3, data.rows.max(axis=0) + 0.3, 150).T)
    predictions = model.predict(np.column_stack([x.ravel(), y.ravel()]))
    axes.pcolormesh(x, y, predictions.reshape(x.shape), cmap="brg", vmin=0, vmax=2, alpha=0.15)
    axes.scatter(data.rows[:, 0], data.rows[:, 1], c=data.classes, cmap="brg", vmin=0, vmax=2, s=14)
    labelled_rows, _ = data.select_labelled()
    axes.scatter(labelled_rows[:, 0], labelled_rows[:, 1], marker="*", s=220, c="yellow", edgecolors="black")
    axes.set_title(f"{title}: {_score_unlabelled(model, data):.0%} correct")


def _evaluate_width_criterion(output_directory: Path, draw_count: int) -> list[str]:
    """Compare the width that minimises the criterion J with the best fixed width, and return Markdown sections."""
    figure, sigmas, table_rows = Figure(figsize=(10, 3.6), layout="constrained"), np.geomspace(0.02, 50, 25), []
    for name, axes in zip(_TUNED_MODELS, figure.subplots(1, 2), strict=True):
        draws = [_draw_labels(name, 15, seed) for seed in range(draw_count)]
        selected_sigmas = [best_width(*data.select_labelled()) for data in draws]
        scores = np.mean([[_score_width(data, sigma) for sigma in sigmas] for data in draws], axis=0)
        selected_score = np.mean([_score_width(*pair) for pair in zip(draws, selected_sigmas, strict=True)])
        table_rows.append([name, np.median(selected_sigmas), selected_score, sigmas[scores.argmax()], scores.max()])
        criterion = np.mean([width_criterion(*data.select_labelled(), sigmas) for data in draws], axis=0)
        axes.semilogx(sigmas, criterion, label="J")
        axes.semilogx(sigmas, 1 - scores, label="SVM's error")
        axes.axvline(float(np.median(selected_sigmas)), color="grey", linestyle=":", label="least J")
        axes.set(title=name, xlabel="sigma")
        axes.legend()
    header = ["Data", "Median sigma of least J", "Accuracy there", "Best fixed sigma", "Accuracy there"]
    return [
        f"An SVM with C = 10 on 15 labels per class, scored on the other rows over {draw_count} draws.",
        format_table(header, table_rows),
        save_figure(figure, output_directory, "width-criterion", "J(sigma) beside the error of an SVM of that width"),
    ]
