"""Records per second on one core, learning included, beside River's half-space trees and Random Cut Forest.

    python -m benchmarks.speed FLEET_DIR

The directory holds metrics.parquet, scaled to 0..1 as River's model needs. Needs river and krcf.
"""

import os

for _pool in ("POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ[_pool] = "1"

import argparse  # noqa: E402
import tempfile  # noqa: E402
import time  # noqa: E402
from collections.abc import Callable  # noqa: E402
from datetime import timedelta  # noqa: E402
from pathlib import Path  # noqa: E402

import polars as pl  # noqa: E402
from krcf import RandomCutForest  # noqa: E402
from river.anomaly import HalfSpaceTrees  # noqa: E402

from benchmarks.generated import generate_records  # noqa: E402
from oddhost import Monitor  # noqa: E402

Runner = Callable[[pl.DataFrame], None]
PEER_SECONDS = 4.0


def create_monitor() -> Runner:
    monitor = Monitor()
    return lambda frame: monitor.observe(frame) is None


def create_river() -> Runner:
    models: dict[str, HalfSpaceTrees] = {}

    def run(frame: pl.DataFrame) -> None:
        for _, host, *values in frame.iter_rows():
            if host not in models:
                models[host] = HalfSpaceTrees(seed=0)
            record = dict(enumerate(values))
            models[host].score_one(record)
            models[host].learn_one(record)

    return run


def create_forest() -> Runner:
    models: dict[str, RandomCutForest] = {}

    def run(frame: pl.DataFrame) -> None:
        for _, host, *values in frame.iter_rows():
            if host not in models:
                settings = {"dimensions": len(values), "shingle_size": 4, "num_trees": 30, "random_seed": 1}
                models[host] = RandomCutForest(settings)
            models[host].score(values)
            models[host].update(values)

    return run


def measure_rate(create_runner: Callable[[], Runner], frame: pl.DataFrame, warm_up: int, size: int) -> float:
    """Feed `size` rows a call after the first `warm_up`. A peer stops when PEER_SECONDS have passed."""
    run = create_runner()
    run(frame[:warm_up])
    batches = list(frame[warm_up:].iter_slices(size if create_runner is create_monitor else min(size, 1000)))
    start_time, record_count = time.perf_counter(), 0
    for batch in batches:
        run(batch)
        record_count += len(batch)
        if create_runner is not create_monitor and time.perf_counter() - start_time > PEER_SECONDS:
            break
    return record_count / (time.perf_counter() - start_time)


def measure_state_per_metric(days: list[int]) -> list[float]:
    frame, monitor, sizes, end_row = generate_records(1, 38, max(days) * 288, 300), Monitor(), [], 0
    with tempfile.TemporaryDirectory() as directory:
        for day in days:
            monitor.observe(frame[end_row : (end_row := day * 288)])
            monitor.save(Path(directory, "state"))
            sizes.append(Path(directory, "state").stat().st_size / 38)
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fleet", type=Path)
    fleet = pl.read_parquet(parser.parse_args().fleet / "metrics.parquet").sort("time", "host")
    hosts, first = fleet["host"].n_unique(), fleet.filter(host=fleet["host"][0])
    hour = hosts * (timedelta(hours=1) // (first["time"][1] - first["time"][0]))
    create_monitor()(first[:2000])  # loads the compiled code
    cases = {
        "The fleet in one call": (fleet, 300 * hosts, len(fleet)),
        "The fleet, an hour a call": (fleet, 300 * hosts, hour),
        "One record a call": (first[:20_000], 300, 1),
        "518 generated metrics": (generate_records(1, 518, 20_000), 300, 20_000),
        "1,000 generated hosts of 38 metrics, one record each a call": (generate_records(1000, 38, 460), 260_000, 1000),
    }
    print("| Records a second | oddhost | River | Random Cut Forest | oddhost over River |\n|---|---|---|---|---|")
    for name, (frame, warm_up, size) in cases.items():
        # The forest would take minutes to warm up on 1,000 hosts, and is no faster warm.
        rates = [
            measure_rate(create_monitor, frame, warm_up, size),
            measure_rate(create_river, frame, warm_up, size),
            measure_rate(create_forest, frame, min(warm_up, 3000), size),
        ]
        print(f"| {name} | {' | '.join(f'{rate:,.0f}' for rate in rates)} | {rates[0] / rates[1]:.1f}x |", flush=True)
    days = [7, 30, 365]
    print(
        "\nState per metric:",
        ", ".join(
            f"{size:,.0f} B on day {day}" for day, size in zip(days, measure_state_per_metric(days), strict=True)
        ),
    )


if __name__ == "__main__":
    main()
