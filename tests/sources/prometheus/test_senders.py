"""Pulls from a real Prometheus in which several senders share an instance."""

import time
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest

from oddhost import InputWarning, read
from oddhost.sources.options import ReaderOptions
from oddhost.sources.prometheus.history import HistoryQuery, fetch_history
from tests.sources.prometheus.servers import HOUR, PrometheusServer, make_node_series


@pytest.fixture(scope="module")
def url(program, tmp_path_factory):
    """Two machines named `web.1`, of which the older has two replicas; and `db`, whose labels change at a reboot."""
    times, series = np.arange(-4 * HOUR, 0, 60) + int(time.time()) // 60 * 60 - 67, {}
    boot_times = np.where(times < times[120], times[0] - 999, times[119] + 20) + np.arange(len(times)) % 2
    for instance, labels, rows, offset, user, boot_time in [
        ("web.1", 'cluster="z",replica_id="a"', slice(0, 200), 0, 0.2, boot_times),
        ("web.1", 'cluster="z",replica_id="b"', slice(0, None), 3, 0.2, boot_times),
        ("web.1", 'cluster="b",replica_id="a"', slice(60, None), 1, 0.9, 0 * times + times[0] - 5),
        ("db", 'pod="old"', slice(0, 120), 0, 0.2, boot_times),
        ("db", 'pod="new"', slice(120, None), 0, 0.2, boot_times),
    ]:
        sender_times = times[rows] + offset
        series |= make_node_series(instance, sender_times, user, labels=labels)
        series[f'node_boot_time_seconds{{instance="{instance}",{labels}}}'] = sender_times, boot_time[rows]
    with PrometheusServer(program, tmp_path_factory.mktemp("senders")) as prometheus:
        yield prometheus.load(series).start().url


@pytest.mark.parametrize("since", ["5h", "90min", "20min"])
def test_read_separates_machines_and_merges_replicas(url, since):
    records = read(url, since=since, queries={"mine": "node_load1"})
    expected_usage = {"web.1": 20, "web.1{cluster=b}": 90, "db": 20}
    assert set(records["host"]) == set(expected_usage)
    for (host,), host_records in records.group_by("host"):
        assert host_records["time"].diff().drop_nulls().dt.total_seconds().unique().to_list() == [60]
        assert host_records["cpu.%user"].null_count() <= 2
        np.testing.assert_allclose(host_records["cpu.%user"].drop_nulls(), expected_usage[host])
        # A label that all senders so far share stays in the name.
        custom_values = host_records.select(pl.sum_horizontal("^mine.*$")).to_series()
        np.testing.assert_allclose(custom_values, expected_usage[host] / 50)


def test_query_that_blends_machines_is_skipped(url):
    with pytest.warns(InputWarning, match="keep the labels cluster"):
        records = read(url, since="20min", queries={"mine": "avg by (instance) (node_load1)"})
    assert set(records.drop_nulls("mine")["host"]) == {"db"}


def test_resumed_scan_keeps_names_of_saved_state(url):
    last_seen = dict.fromkeys(["web.1", "web.1{cluster=z}"], datetime.fromtimestamp(time.time() - 600, UTC))
    chunks = fetch_history(url, HistoryQuery(last_seen=last_seen), ReaderOptions(), None)
    assert {host for chunk in chunks for host in chunk.frame["host"]} == {*last_seen, "db"}
