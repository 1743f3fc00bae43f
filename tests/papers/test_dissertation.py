import numpy as np
import polars as pl

from oddhost.papers.dissertation import plot_contours
from oddhost.papers.streams import LabelledBatch, load_dbsherlock_stream, make_crescent_stream


def test_contours_shrink_with_default_rules_and_grow_with_published_aad():
    test_batch = LabelledBatch(*map(np.concatenate, zip(*make_crescent_stream(10, seed=1), strict=True)))
    areas = {}
    for name, _, area, *_ in plot_contours(make_crescent_stream(12, seed=0), test_batch)[1]:
        areas.setdefault(name, []).append(area)
    assert {name: values[-1] < values[0] for name, values in areas.items()} == {
        "AAD": True,
        "AAD, published": False,
        "HAD": True,
    }


def test_dbsherlock_stream_keeps_runs_whole_and_starts_with_normal_rows(tmp_path):
    runs = np.repeat(np.arange(10), 60 + np.arange(10))
    labels = (np.arange(len(runs)) % 5 == 0).astype(np.int8)
    metrics = np.random.default_rng(0).uniform(size=(len(runs), 4)) + labels[:, None] * [1, 0, 0, 0]
    frame = pl.DataFrame(metrics).with_columns(run=runs, time=0, flat=1.0, label=labels, fault=pl.lit(""), ignore=0)
    frame.write_parquet(tmp_path / "runs.parquet")
    initial, *batches = load_dbsherlock_stream(tmp_path / "runs.parquet", None, seed=0)
    sizes = {len(batch.rows) for batch in batches}
    assert len(sizes) == 9
    (initial_run_size,) = set(range(60, 70)) - sizes
    assert initial.labels.tolist() == [1] * np.count_nonzero(labels[runs == initial_run_size - 60] == 0)
