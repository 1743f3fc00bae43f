"""The demo recording and a generated fleet give the pinned incidents and scores, so that no change goes unnoticed."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import oddhost
from oddhost.demo import RECORDING
from tests.compatibility.snapshot import load_snapshot

# Vectorised sums round differently on different processors.
RELATIVE_TOLERANCE = 1e-5

START = datetime(2026, 3, 2, tzinfo=UTC)
INTERVAL = timedelta(minutes=5)
RECORDS_PER_DAY = 288
DAY_COUNT = 18
HOSTS = ("db-1", "web-1", "web-2")
# host, metric, first day, duration in records, offset
FAULTS = [
    ("web-1", "cpu.%user", 2.4, 12, 45),
    ("web-1", "cpu.%user", 9.6, 12, 35),
    ("web-1", "cpu.%user", 15.3, 12, 14),
    ("web-1", "queue_length", 5.8, 6, 7),
    ("web-1", "queue_length", 13.2, 6, 12),
    ("web-2", "latency_ms", 3.3, 8, 60),
    ("web-2", "latency_ms", 8.7, 8, 55),
    ("web-2", "latency_ms", 14.1, 8, 200),
    ("web-2", "cpu.%user", 11.8, 1000, 30),
    ("db-1", "io.wtps", 4.5, 20, 900),
    ("db-1", "io.wtps", 12.9, 20, 700),
    ("db-1", "queue_length", 7.2, 400, 25),
]


def generate_fleet():
    """Generate hosts with daily and weekly seasonality, a nightly job, a counter, a leak, gaps and `FAULTS`."""
    rng = np.random.RandomState(13)  # Unlike Generator, its stream is the same in every NumPy version.
    record_count = DAY_COUNT * RECORDS_PER_DAY
    days = np.arange(record_count) / RECORDS_PER_DAY
    times = pl.datetime_range(START, START + (record_count - 1) * INTERVAL, INTERVAL, eager=True)
    frames = []
    for host in HOSTS:
        load = (1 + 0.5 * np.sin(2 * np.pi * days)) * np.where(days % 7 < 5, 1, 0.7)
        noise = rng.standard_normal((6, record_count))
        metrics = {
            "cpu.%user": 20 * load + 2 * noise[0],
            "memory.kbmemused": 4e6 + 2e4 * noise[1] + (host == "db-1") * 3e5 * np.maximum(days - 9, 0),
            "io.wtps": 100 * load + 8 * noise[2] + 400 * (np.abs(days % 1 - 0.1) < 0.015),
            "latency_ms": 30 * np.exp(0.1 * noise[3]),
            "queue_length": np.abs(3 * load + 1.5 * noise[4]),
            "requests_total": np.cumsum(3000 * load + 100 * noise[5]),
        }
        for fault_host, metric, day, duration, offset in FAULTS:
            if fault_host == host:
                metrics[metric][round(day * RECORDS_PER_DAY) :][:duration] += offset
        metrics["latency_ms"][rng.random_sample(record_count) < 0.01] = np.nan
        frame = pl.DataFrame({name: values.round(3) for name, values in metrics.items()})
        frames.append(frame.with_columns(time=times, host=pl.lit(host)).filter(np.abs(days - 10.3) > 0.05))
    return pl.concat(frames).sort("time", "host")


def give_verdicts(monitor, day):
    """Confirm CPU and disk incidents, dismiss the others, report one missed fault and withdraw one verdict."""
    for incident in monitor.incidents():
        if incident.anomalous is None:
            fault = {"cpu.%user": "runaway job", "io.wtps": "compaction"}.get(incident.metrics[0].name)
            monitor.verdict_on(incident, fault is not None, fault)
    if day == 6:
        start = START + round(5.8 * RECORDS_PER_DAY) * INTERVAL
        monitor.verdict("web-1", start, start + 5 * INTERVAL, True, "backlog")
        monitor.withdraw(monitor.verdict("db-1", start, start + 5 * INTERVAL, True))


def summarize_results(monitor, scores, block_size):
    """Return the incidents, and for each host the mean score and the alarm count of each block of records."""
    incidents = [
        {
            "id": incident.id,
            "host": incident.host,
            "start": incident.start.isoformat(),
            "end": incident.end and incident.end.isoformat(),
            "severity": incident.severity,
            "fault": incident.fault,
            "ending": incident.ending,
            "anomalous": incident.anomalous,
            "metrics": [metric.name for metric in incident.metrics],
            "score": incident.score,
        }
        for incident in monitor.incidents()
    ]
    results = {"incidents": incidents, "mean_scores": {}, "alarm_counts": {}}
    for (host,), frame in scores.partition_by("host", as_dict=True).items():
        blocks = list(frame.iter_slices(block_size))
        results["mean_scores"][host] = [block["score"].mean() for block in blocks]
        results["alarm_counts"][host] = [block["alarm"].sum() for block in blocks]
    return results


def run_demo():
    monitor = oddhost.Monitor()
    return summarize_results(monitor, monitor.observe(oddhost.read(RECORDING)), block_size=5)


def run_fleet(with_verdicts):
    monitor, records, scores = oddhost.Monitor(), generate_fleet(), []
    for day in range(0, DAY_COUNT, 3):
        if with_verdicts:
            give_verdicts(monitor, day)
        start = START + timedelta(days=day)
        scores.append(monitor.observe(records.filter(pl.col("time").is_between(start, start + timedelta(3), "left"))))
    return summarize_results(monitor, pl.concat(scores), block_size=RECORDS_PER_DAY // 3)


def assert_same_results(actual, expected):
    assert actual["incidents"] == [
        incident | {"score": pytest.approx(incident["score"], rel=RELATIVE_TOLERANCE)}
        for incident in expected["incidents"]
    ]
    assert actual["alarm_counts"] == expected["alarm_counts"]
    for host, mean_scores in expected["mean_scores"].items():
        # A block within the warm-up has no score, and its None becomes NaN.
        actual_scores, expected_scores = np.array([actual["mean_scores"][host], mean_scores], float)
        np.testing.assert_allclose(actual_scores, expected_scores, rtol=RELATIVE_TOLERANCE, err_msg=host)


def test_demo_gives_pinned_results():
    assert_same_results(run_demo(), load_snapshot("demo"))


def test_fleet_without_verdicts_gives_pinned_results():
    assert_same_results(run_fleet(with_verdicts=False), load_snapshot("fleet"))


def test_fleet_with_verdicts_gives_pinned_results():
    assert_same_results(run_fleet(with_verdicts=True), load_snapshot("fleet_with_verdicts"))
