"""Results depend on the records and verdicts so far, and on nothing else."""

import copy
import dataclasses
import itertools

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oddhost import Monitor
from tests.engine.synthetic import HostProfile, SyntheticHost, give_verdict, to_datetime


def generate_fleet():
    """Return two hosts with short and long faults, missing values, and a metric that appears during an incident."""
    frames = []
    for seed, name in enumerate(["web", "db"]):
        host = SyntheticHost(HostProfile(seed, 300, 5, 1.0, 0.3), 5, name)
        for names, start, duration in (("m0", 40, 1), ("m1 m2", 60, 1), ("m3", 73, 30), ("m1 m2", 110, 12.5)):
            host.inject_offset(names, start + seed, duration, 25)
        host.columns["m4"][host.rng.random(len(host.hours)) < 0.2] = np.nan
        host.columns["late"] = np.where(host.hours > 60.5, host.generate_metric(), np.nan)
        frames.append(host.to_frame())
    return pl.concat(frames).sort("time", maintain_order=True)


FLEET = generate_fleet()
VERDICT_ROW = FLEET["time"].search_sorted(to_datetime(75))


def replay_fleet(split_rows, after_batch=lambda monitor: monitor, convert=lambda frame: frame):
    """Observe FLEET in batches, give verdicts at VERDICT_ROW, and return every result."""
    monitor, results = Monitor(timezone="Asia/Kolkata"), []
    for start, end in itertools.pairwise(sorted({0, VERDICT_ROW, len(FLEET), *split_rows})):
        results.append(monitor.observe(convert(FLEET[start:end])))
        if end == VERDICT_ROW:
            give_verdict(monitor, (40, 41), False)
            give_verdict(monitor, (60, 61), True, "backup")
            give_verdict(monitor, (73, 75), False)
        monitor = after_batch(monitor)
    incidents = monitor.incidents()
    traces = [repr(dataclasses.astuple(trace)) for incident in incidents for trace in monitor.traces(incident)]
    return pl.concat(results).rows(), incidents, traces, monitor.hosts(), monitor.verdicts()


@pytest.fixture(scope="module")
def expected():
    results = replay_fleet([])
    assert {incident.ending for incident in results[1]} == {"recovered", "accepted", "new normal", None}
    return results


def test_observe_row_by_row_gives_same_results(expected):
    assert replay_fleet(range(len(FLEET))) == expected


@settings(max_examples=15)
@given(st.lists(st.integers(0, len(FLEET)), max_size=12))
def test_observe_in_any_batches_with_restarts_gives_same_results(expected, tmp_path_factory, split_rows):
    path = tmp_path_factory.mktemp("state") / "state"

    def restart(monitor):
        monitor.incidents()
        monitor.save(path)
        return Monitor.load(path)

    assert replay_fleet(split_rows, restart) == expected


def test_deep_copy_continues_with_same_results(expected):
    assert replay_fleet([999, 1500], copy.deepcopy) == expected


def test_observe_ignores_frame_library_and_column_order(expected):
    assert replay_fleet([999], convert=lambda frame: frame.select(reversed(frame.columns)).to_pandas()) == expected


def test_observe_returns_shuffled_rows_in_their_order():
    order = np.random.default_rng(0).permutation(len(FLEET))
    assert Monitor().observe(FLEET[order]).equals(Monitor().observe(FLEET)[order])


def test_observe_with_threads_gives_same_results():
    frame = pl.concat([SyntheticHost(HostProfile(seed, 60, 12, 1), 2, f"host{seed}").to_frame() for seed in range(4)])
    assert Monitor(threads=3).observe(frame).equals(Monitor().observe(frame))


def test_observe_isolates_hosts():
    assert Monitor().observe(FLEET).filter(host="db").equals(Monitor().observe(FLEET.filter(host="db")))
