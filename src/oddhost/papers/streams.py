"""Fully labelled streams for the dissertation's detectors. The first batch of each holds only normal rows."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from sklearn.decomposition import PCA, FastICA
from sklearn.feature_selection import VarianceThreshold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from oddhost.core.arrays import BoolArray, Float64Array, Int64Array
from oddhost.estimators import MRMR

DBSHERLOCK_METADATA_COLUMNS = ("run", "time", "label", "fault", "ignore")

_ANOMALY_FRACTION = 0.08
_EXPLAINED_VARIANCE = 0.8


class LabelledBatch(NamedTuple):
    """Rows, and a label for each: +1 for normal, -1 for anomalous."""

    rows: Float64Array
    labels: Int64Array

    def select_normal(self) -> "LabelledBatch":
        """Return the normal rows."""
        return LabelledBatch(self.rows[self.labels > 0], self.labels[self.labels > 0])


def _split_batches(rows: Float64Array, anomalous: BoolArray, batch_size: int, initial_size: int) -> list[LabelledBatch]:
    labels = np.where(anomalous, -1, 1)
    initial = LabelledBatch(rows[:initial_size], labels[:initial_size]).select_normal()
    slices = (slice(start, start + batch_size) for start in range(initial_size, len(rows), batch_size))
    return [initial, *(LabelledBatch(rows[batch], labels[batch]) for batch in slices)]


def make_crescent_stream(batch_count: int, seed: int) -> list[LabelledBatch]:
    """Return an initial batch and `batch_count` batches of 100 rows in the plane.

    Normal rows lie on an arc. Anomalies lie on its concave side and beyond its ends.
    """
    rng = np.random.default_rng(seed)
    row_count = 200 + 100 * batch_count
    angles = rng.uniform(-0.15, 1.15, row_count) * np.pi
    rows = 2 * np.column_stack([np.cos(angles), np.sin(angles)]) + rng.normal(0, 0.25, (row_count, 2))
    anomalous = rng.random(row_count) < _ANOMALY_FRACTION
    centres = rng.choice([[0, 0.3], [0, -0.8], [2.6, 2.2], [-2.4, -2]], row_count)
    anomalies = centres + rng.normal(0, 0.35, (row_count, 2))
    return _split_batches(np.where(anomalous[:, None], anomalies, rows), anomalous, batch_size=100, initial_size=200)


def make_workload_stream(batch_count: int, seed: int) -> list[LabelledBatch]:
    """Return an initial batch and `batch_count` batches of 200 rows of six metrics.

    There are three workloads, and four faults that each shift a row by 4 standard deviations.
    """
    rng = np.random.default_rng(seed)
    row_count = 400 + 200 * batch_count
    rows = rng.choice(rng.normal(0, 1.5, (3, 6)), row_count) + rng.normal(size=(row_count, 6))
    shifts = rng.normal(size=(4, 6))
    shifts *= 4 / np.linalg.norm(shifts, axis=1, keepdims=True)
    anomalous = rng.random(row_count) < _ANOMALY_FRACTION
    rows = rows + anomalous[:, None] * rng.choice(shifts, row_count)
    return _split_batches(rows, anomalous, batch_size=200, initial_size=400)


def load_dbsherlock_stream(path: Path, max_batches: int | None, seed: int) -> list[LabelledBatch]:
    """Return an initial batch and one batch per DBSherlock run, in random order, as independent components.

    A tenth of the runs fit the feature pipeline and supply the initial batch.
    """
    runs = pl.read_parquet(path).filter(~pl.col("ignore").cast(pl.Boolean)).partition_by("run")
    runs = [runs[index] for index in np.random.default_rng(seed).permutation(len(runs))]
    training_count = max(len(runs) // 10, 1)
    training, *batches = (
        LabelledBatch(run.drop(DBSHERLOCK_METADATA_COLUMNS).to_numpy(), 1 - 2 * run["label"].to_numpy().astype(int))
        for run in [pl.concat(runs[:training_count]), *runs[training_count:][:max_batches]]
    )
    pipeline = make_pipeline(
        VarianceThreshold(),
        MRMR(n_features_to_select=14),
        StandardScaler(),
        PCA(_EXPLAINED_VARIANCE),
        FastICA(max_iter=1000, random_state=seed),
    ).fit(*training)
    return [LabelledBatch(pipeline.transform(rows), labels) for rows, labels in [training.select_normal(), *batches]]
