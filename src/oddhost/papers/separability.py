"""The UFKLDA article's Table 2: how well one extracted feature separates the classes of each artificial data set."""

from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from oddhost.core.arrays import Float64Array, IndexArray
from oddhost.estimators.criteria import Separation, eta_scorer, separation
from oddhost.estimators.datasets import NAMES, make_artificial
from oddhost.papers.extractors import EXTRACTOR_NAMES, build_extractors
from oddhost.papers.markdown import format_table, save_figure

# Rows, and the class of each.
LabelledRows = tuple[Float64Array, IndexArray]

# The article's (dW, dB) for PCA and for UFKLDA, in the order of NAMES.
_PUBLISHED_SEPARATIONS = [
    ((0.7115, 0.9307), (0.5991, 1.1375)),
    ((1.6765, 0.0415), (1.2916, 0.3961)),
    ((1.6890, 0.0213), (1.2035, 0.6113)),
    ((0.8666, 0.1543), (0.6152, 0.6129)),
    ((0.4831, 0.8102), (0.3121, 0.9765)),
    ((1.0078, 0.0037), (0.6929, 0.4026)),
    ((0.4989, 0.9335), (0.3095, 1.0121)),
    ((1.0031, 0.0708), (0.7127, 0.3723)),
]


def run_separability(output_directory: Path, data_directory: Path | None, quick: bool) -> str:
    """Return Table 2 as Markdown. Without `data_directory`, the data sets are generated."""
    datasets = {name: _load_dataset(name, data_directory) for name in NAMES[: 2 if quick else None]}
    fold_count = 2 if quick else 5
    if data_directory:
        source = "L. Kuncheva's sets (two spirals: A. Topchy)"
    else:
        source = "Generated approximations of the article's sets"
    caption = "Each set, coloured by class and by each feature"
    sections = [
        "## UFKLDA: one feature of each artificial set (Table 2)",
        f"{source}. Eta = dB / (dW + dB) on held-out rows, with as many clusters as classes; mean of "
        f"{fold_count} folds. The published UFKLDA has one random start. The last column is the article's own.",
        "Columns standardised, as in the article:",
        _build_eta_table(datasets, fold_count, standardise=True),
        "Columns as they are:",
        _build_eta_table(datasets, fold_count, standardise=False),
        save_figure(_plot_features(datasets), output_directory, "ufklda-features", caption),
    ]
    if data_directory:
        sections.append("PCA's (dW, dB) on all standardised rows, which shows how the article scaled them:")
        sections.append(_build_pca_table(datasets))
    return "\n\n".join(sections)


def _load_dataset(name: str, data_directory: Path | None) -> LabelledRows:
    if data_directory is None:
        return make_artificial(name, random_state=0)
    frame = pl.read_parquet(data_directory / "kuncheva" / f"{name}.parquet")
    return frame.drop("class").to_numpy(), frame["class"].to_numpy()


def _build_eta_table(datasets: dict[str, LabelledRows], fold_count: int, *, standardise: bool) -> str:
    folds = StratifiedKFold(fold_count, shuffle=True, random_state=0)
    etas = []
    for (rows, classes), (_, published) in zip(datasets.values(), _PUBLISHED_SEPARATIONS, strict=False):
        extractors = build_extractors(len(set(classes)), 1, 0).values()
        pipelines = [make_pipeline(StandardScaler(with_std=standardise), extractor) for extractor in extractors]
        scores = [
            cross_val_score(pipeline, rows, classes, scoring=eta_scorer, cv=folds, error_score="raise").mean()
            for pipeline in pipelines
        ]
        etas.append([*scores, Separation(*published).eta])
    named_etas = zip([*datasets, "mean"], [*etas, np.mean(etas, axis=0)], strict=True)
    header = ["set", *EXTRACTOR_NAMES, "article's UFKLDA"]
    return format_table(header, ([name, *values] for name, values in named_etas))


def _build_pca_table(datasets: dict[str, LabelledRows]) -> str:
    table_rows = []
    for (name, (rows, classes)), (published, _) in zip(datasets.items(), _PUBLISHED_SEPARATIONS, strict=False):
        measured = separation(PCA(1).fit_transform(rows / rows.std(axis=0, ddof=1)), classes)
        table_rows.append([name, *(f"{within:.4f}, {between:.4f}" for within, between in (measured, published))])
    return format_table(["set", "measured", "printed"], table_rows)


def _plot_features(datasets: dict[str, LabelledRows]) -> Figure:
    figure = Figure(figsize=(1.8 * len(datasets) + 0.5, 1.7 * (len(EXTRACTOR_NAMES) + 1)), layout="constrained")
    grid = figure.subplots(len(EXTRACTOR_NAMES) + 1, len(datasets), subplot_kw={"xticks": [], "yticks": []})
    for column, (name, (rows, classes)) in zip(grid.T, datasets.items(), strict=True):
        column[0].set_title(name.replace("_", " "))
        column[0].scatter(*rows[:, :2].T, c=classes, s=9, cmap="Dark2")
        for axes, extractor in zip(column[1:], build_extractors(len(set(classes)), 1, 0).values(), strict=True):
            axes.scatter(*rows[:, :2].T, c=extractor.fit_transform(rows)[:, 0], s=9)
    for axes, label in zip(grid[:, 0], ["class", *EXTRACTOR_NAMES], strict=True):
        axes.set_ylabel(label)
    figure.suptitle("First two columns, not standardised, coloured by one extracted feature")
    return figure
