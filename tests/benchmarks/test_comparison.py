"""The benchmark behind the headline figures: its split of hosts, and its fairness to the peers."""

import json
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from benchmarks.comparison import Budget, main, set_best_alarms
from benchmarks.fleets import Fleet, get_host_part
from benchmarks.generated import generate_records
from benchmarks.peers import PEERS, HostSeries, compute_peer_scores
from oddhost.core.time import from_us
from oddhost.evaluate import Label, figures_of
from oddhost.evaluate.history import HostHistory

HOUR_US = 3_600 * 10**6


@pytest.fixture
def fleet_directory(tmp_path):
    """Six hosts for five days, of which two are labelled. Each host has one large fault."""
    records = generate_records(6, 3, 5 * 288, 300)
    since = records["time"][0] + timedelta(days=3)
    start, end = since + timedelta(hours=30), since + timedelta(hours=31)
    records = records.with_columns(pl.col("column_0") + 5 * pl.col("time").is_between(start, end))
    records.write_parquet(tmp_path / "metrics.parquet")
    records.select(pl.col("host").unique(), start=start, end=end).write_csv(tmp_path / "anomalies.csv")
    (tmp_path / "fleet.json").write_text(json.dumps({"labelled_from": since.isoformat()}))
    return tmp_path


def test_split_is_stable():
    """A changed split would move hosts that were used for tuning into the held-out part."""
    assert [host for host in "abcdefgh" if get_host_part(host) == "held-out"] == list("acdeh")


def test_parts_partition_records_and_labels(fleet_directory):
    held_out, tuning, whole = (Fleet.read(fleet_directory, part) for part in ("held-out", "tuning", "all"))
    assert pl.concat([held_out.records, tuning.records]).sort("time", "host").equals(whole.records)
    for fleet in (held_out, tuning):
        assert {label.host for label in fleet.labels} == set(fleet.records["host"]) != set()


@pytest.mark.parametrize("peer", [peer for peer in PEERS if "River" not in peer])
@pytest.mark.parametrize("metric_count", [1, 4])
def test_peer_scores_do_not_depend_on_later_records(peer, metric_count):
    days, values = np.arange(-200, 100) / 96, np.random.default_rng(0).normal(size=(300, metric_count))
    values[220] += 20
    values[250:] *= 100
    scores = compute_peer_scores(peer, HostSeries(days[:250], values[:250]))
    np.testing.assert_allclose(scores, compute_peer_scores(peer, HostSeries(days, values))[:50])
    assert scores[20] > np.quantile(scores, 0.9)


@pytest.mark.parametrize(
    ("budget", "expected_caught", "expected_false_count"),
    [(Budget(1, 0.1), 1, 3), (Budget(0.25, 0.1), 0.5, 2), (Budget(1, 0.005), 0.5, 1), (Budget(0, 0), 0, 0)],
)
def test_peer_gets_lowest_threshold_within_budget(budget, expected_caught, expected_false_count):
    times_us, scores = np.arange(241) * HOUR_US, np.zeros(241)
    scores[[20, 40, 60, 80, 100]] = [5, 4, 3, 2, 1]
    labels = [Label("web", from_us(hour * HOUR_US), from_us(hour * HOUR_US)) for hour in (40, 100)]
    history = HostHistory("web", times_us, scores, np.zeros(241, bool), labels, ())
    figures = figures_of(set_best_alarms([history], budget))
    assert (figures.caught, figures.false_incidents) == (expected_caught, expected_false_count)


def test_comparison_prints_each_fleet_pooled_and_unlabelled(fleet_directory, capsys):
    generate_records(2, 3, 577, 300).write_parquet(fleet_directory / "unlabelled/metrics.parquet", mkdir=True)
    directories = [str(fleet_directory), str(fleet_directory), str(fleet_directory / "unlabelled")]
    main([*directories, "--part", "all", "--peers", "bands"])
    output = capsys.readouterr().out
    rows = [line.strip("| ").split(" | ") for line in output.splitlines()]
    assert [row[3] for row in rows if row[0] in ("oddhost", "Moving bands")] == ["100.0%"] * 6
    assert "### Pooled: 12 hosts, 24 host-days, 12 anomalies" in output
    assert rows[-1][:3] == ["unlabelled", "2", "4"]
