import numpy as np
import polars as pl
import pytest

from oddhost.estimators.datasets import NAMES, make_artificial
from oddhost.papers import article
from oddhost.papers.fault_detection import read_runs, split_by_run

FAULTS = ["cpu_saturation", "workload_spike", "io_saturation", "network_congestion", "compound-a+b"]


@pytest.fixture
def data_directory(tmp_path):
    """Return a data directory in which each fault shifts four metrics by 20 standard deviations."""
    (tmp_path / "kuncheva").mkdir()
    for name in NAMES:
        rows, classes = make_artificial(name, 60, random_state=0)
        frame = pl.DataFrame(rows).with_columns(pl.Series("class", classes))
        frame.write_parquet(tmp_path / "kuncheva" / f"{name}.parquet")
    rng, time, runs = np.random.default_rng(0), np.arange(30), []
    for fault_index, fault in enumerate(FAULTS):
        for run_index in range(3):
            label = (time >= 18).astype(int)
            rows = rng.normal(size=(30, 20)) + 20 * np.outer(label, np.arange(20) // 4 == fault_index)
            metadata = {"time": time, "label": label, "fault": np.where(label, fault, ""), "ignore": 1 * (time == 17)}
            runs.append(
                pl.DataFrame(rows).with_columns(run=pl.lit(f"{fault}-{run_index}"), total=time % 25, **metadata)
            )
    pl.concat(runs).write_parquet(tmp_path / "dbsherlock.parquet")
    return tmp_path


def test_read_runs_drops_counters_and_ignored_rows_and_split_keeps_runs_whole(data_directory):
    runs = read_runs(data_directory / "dbsherlock.parquet")
    assert "total" not in runs.columns
    assert len(runs) == 15 * 29
    training, test = split_by_run(runs, 0)
    assert set(training["run"]).isdisjoint(test["run"])
    assert set(training["scenario"]) == set(test["scenario"]) == set(FAULTS)


def test_article_produces_all_four_tables(data_directory):
    page = article.run_experiments(data_directory, data_directory, quick=True)
    assert all(f"(Table {table})" in page for table in (1, 2, 3, 4))
    assert "| cpu_saturation | 1.000 / 1.000 |" in page
    assert "nan" not in page


def test_article_without_data_names_omitted_tables(tmp_path):
    assert "Tables 1, 3 and 4 are left out" in article.run_experiments(tmp_path, None, quick=True)
    assert (tmp_path / "ufklda-features.png").exists()
