"""Compare SemiSupervisedSVDD with coniferest's forests in active learning, with 100 queries to an oracle each.

Usage: python benchmarks/few_labels.py DATA_DIR. The directory contains Parquet tables whose column `label` is 1 for an
anomaly. Requires `pip install coniferest`.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
from coniferest.aadforest import AADForest
from coniferest.pineforest import PineForest
from joblib import Memory
from sklearn.metrics import average_precision_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, RobustScaler, StandardScaler

from oddhost.estimators import SemiSupervisedSVDD
from oddhost.papers.markdown import format_table

QUERY_COUNT = 100
MAX_POOL_ROWS = 2000
MAX_HELD_OUT_ROWS = 5000
SEEDS = range(10, 13)  # The parameters were tuned on the splits of seeds 0 and 1.
FORESTS = {"PineForest": PineForest, "AADForest": AADForest}


def load_split(path, seed):
    """Return the pool and the held-out rows, each followed by its true labels: +1 normal, -1 anomaly."""
    frame = pl.read_parquet(path)
    rows, labels = frame.drop("label").to_numpy().astype(float), 1 - 2 * frame["label"].to_numpy().astype(int)
    order = np.random.default_rng(seed).permutation(len(rows))
    pool_size = min(MAX_POOL_ROWS, len(rows) // 2)
    pool, held_out = order[:pool_size], order[pool_size : pool_size + MAX_HELD_OUT_ROWS]
    return rows[pool], labels[pool], rows[held_out], labels[held_out]


def run_forest(name, pool, true_labels, held_out, seed):
    """Run coniferest's own loop: query the most anomalous unlabelled row, then refit on all labels so far."""
    model = FORESTS[name](n_jobs=1, random_seed=seed).fit(pool)
    labels = np.zeros(len(pool), int)
    for _ in range(QUERY_COUNT):
        index = np.where(labels == 0, model.score_samples(pool), np.inf).argmin()
        labels[index] = true_labels[index]
        model.fit_known(pool, pool[labels != 0], labels[labels != 0])
    return labels, model.score_samples(held_out)


def run_svdd(scaler, model, pool, true_labels, held_out):
    """Run the same loop with a SemiSupervisedSVDD, and return the queried labels and the held-out scores."""
    rows, labels = scaler.fit_transform(pool), np.zeros(len(pool), int)
    for _ in range(QUERY_COUNT):
        indices = model.fit(rows, labels=labels).query(rows, labels=labels, strategy="anomalies")
        labels[indices] = true_labels[indices]
    return labels, model.fit(rows, labels=labels).score_samples(scaler.transform(held_out))


def measure_split(path, seed, run_cached_forest):
    """Return each method's anomalies found and average precision, and the number of anomalies in the pool."""
    pool, pool_labels, held_out, held_out_labels = load_split(path, seed)
    robust_scaler = make_pipeline(RobustScaler(), FunctionTransformer(np.arcsinh))
    tuned_model = SemiSupervisedSVDD(kernel="laplacian", nu=0.3, label_cost=10)
    runs = [
        run_svdd(robust_scaler, tuned_model, pool, pool_labels, held_out),
        *(run_cached_forest(name, pool, pool_labels, held_out, seed) for name in FORESTS),
        run_svdd(StandardScaler(), SemiSupervisedSVDD(), pool, pool_labels, held_out),
    ]
    results = [((labels < 0).sum(), average_precision_score(held_out_labels < 0, -scores)) for labels, scores in runs]
    return results, (pool_labels < 0).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", help="directory in which to cache the forests' results between runs")
    arguments = parser.parse_args()
    paths = sorted(arguments.data.glob("*.parquet"))
    if not paths:
        parser.error(f"{arguments.data} contains no Parquet file")
    run_cached_forest = Memory(arguments.cache, verbose=0).cache(run_forest)
    table_rows, lead_signs = [], []
    for path in paths:
        results, anomaly_counts = zip(*(measure_split(path, seed, run_cached_forest) for seed in SEEDS), strict=True)
        means = np.mean(results, axis=0).round(3)
        cells = (f"{found_count:.1f} / {precision:.3f}" for found_count, precision in means)
        table_rows.append([path.stem, f"{np.mean(anomaly_counts):.0f}", *cells])
        lead_signs.append(np.sign(means[0] - means[1:3].max(axis=0)))
    print(f"Anomalies found in {QUERY_COUNT} queries / average precision on held-out rows; mean of {len(SEEDS)} splits")
    header = ["Set", "Anomalies in pool", "Ours", *FORESTS, "Ours, defaults"]
    print(f"\n{format_table(header, table_rows)}\n")
    for name, signs in zip(("Anomalies found", "Average precision"), np.transpose(lead_signs), strict=True):
        print(f"{name}: ahead of both on {sum(signs > 0)}, tied on {sum(signs == 0)}, behind on {sum(signs < 0)}")


if __name__ == "__main__":
    main()
