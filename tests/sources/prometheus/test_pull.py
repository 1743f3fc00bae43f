from contextlib import closing
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from oddhost import InputError, InputWarning, OddhostError, read
from oddhost.sources.prometheus import puller
from oddhost.sources.prometheus.puller import PrometheusPuller, PullOptions
from tests.servers import wait_until
from tests.sources.prometheus.servers import HOUR, PrometheusServer, make_node_series


def to_datetime(seconds):
    return datetime.fromtimestamp(seconds, UTC)


def filter_host(records, host):
    return records.filter(pl.col("host") == host)


@pytest.fixture
def read_edge_cases(url, fleet):
    time_range = {
        "since": to_datetime(fleet.edge_case_end - 2 * HOUR),
        "until": to_datetime(fleet.edge_case_end + HOUR),
    }
    return lambda **options: read(url, **{**time_range, "selector": 'job="edge"', **options})


@pytest.mark.parametrize("step", [15, 60, 600])
def test_read_gives_correct_values_at_any_scrape_interval(read_edge_cases, fleet, step):
    records = read_edge_cases(step=step)
    expected = {"cpu.%user": 20, "load.ldavg-1": 0.4, "memory.%memused": 25, "swap.%swpused": 0, "net[eth0].rxkB/s": 2}
    assert records.columns[2:] == list(expected)
    for interval in (1, 15, 60):
        host_records = filter_host(records, f"every-{interval}")
        assert host_records.height - HOUR // max(step, interval) in (0, 1)
        assert host_records["time"].max() < to_datetime(fleet.edge_case_end + step)
        for name, value in expected.items():
            assert not host_records[name][1:].has_nulls()
            np.testing.assert_allclose(host_records[name].drop_nulls(), value)


def test_read_has_one_step_without_rates_after_reboot(read_edge_cases):
    host_records = filter_host(read_edge_cases(), "rebooted")[1:]
    for name, value in {"cpu.%user": 20, "net[eth0].rxkB/s": 2}.items():
        assert host_records[name].null_count() == 1
        np.testing.assert_allclose(host_records[name].drop_nulls(), value)


def test_custom_query_keeps_labels_and_ends_with_target(read_edge_cases, fleet):
    host_records = filter_host(
        read_edge_cases(queries={"jobs": "waiting", "nothing": "waiting / 0", "absent": "no_such_series"}), "app"
    )
    assert [name for name in host_records.columns[2:] if host_records[name].count()] == [
        "jobs[queue=mail]",
        "jobs[queue=print]",
    ]
    assert (host_records.height, host_records["time"].max()) == (61, to_datetime(fleet.edge_case_end))


def test_read_warns_about_series_without_host_label(read_edge_cases):
    with pytest.warns(InputWarning, match="without the label 'rack'"):
        assert set(read_edge_cases(host_label="rack")["host"]) == {"r1"}


def test_read_exceeds_step_limit_of_one_query(url, fleet):
    records = read(url, since="3d", step="10s", selector='{instance="web-2"}')
    times, values = fleet.series['node_load1{instance="web-2",job="node"}']
    assert records["time"].to_list() == [to_datetime(time + 7) for time in times.tolist()]
    np.testing.assert_allclose(records["load.ldavg-1"], values)


def test_fetch_pages_bounds_page_size_without_changing_values(url, fleet, monkeypatch):
    def fetch_pages():
        with closing(PrometheusPuller(url, PullOptions(), pytest.fail)) as source:
            return [page.values for page in source.fetch_pages(fleet.edge_case_end - 3 * HOUR, fleet.edge_case_end)]

    expected = pl.concat(fetch_pages())
    monkeypatch.setattr(puller, "TARGET_PAGE_VALUES", 300)
    small_pages = fetch_pages()
    assert max(map(len, small_pages)) <= 2 * 300 < expected.height
    assert_frame_equal(pl.concat(small_pages), expected, check_row_order=False)


def test_fetch_pages_splits_page_that_server_rejects(program, tmp_path, fleet):
    with PrometheusServer(program, tmp_path, "--query.max-samples=600") as prometheus:
        prometheus.load(make_node_series("a", np.arange(fleet.end - 3 * HOUR, fleet.end, 60))).start()
        assert read(prometheus.url, since="4h")["cpu.%user"].count() == 179


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"queries": {"mine": "rate("}}, "query 'mine': .*parse error"),
        ({"queries": {"time": "up"}}, "cannot be named 'time'"),
        ({"selector": "job=node"}, "should look like"),
        ({"selector": 'job="none"'}, 'no node_exporter series that match job="none".*--query NAME=PROMQL'),
        ({"host_label": "a\n"}, "not a valid label name"),
        ({"step": "0.5s"}, "whole seconds"),
        ({"since": "last week"}, "since: .*such as 7d"),
        ({"since": "1h", "until": "2h"}, "later than until"),
        ({"ca_file": "absent.pem"}, "absent.pem: No such file"),
    ],
)
def test_read_rejects_invalid_option(url, options, message):
    with pytest.raises(OddhostError, match=message):
        read(url, **{"since": "1h", **options})


def test_read_covers_lifetime_of_real_exporter(program, tmp_path, exporter):
    address, process = exporter
    with PrometheusServer(program, tmp_path, targets=[address]).start() as prometheus:

        def read_last_minute(**options):
            return read(prometheus.url, since="1m", step=1, **options)

        wait_until(lambda: read_last_minute().height > 2, ignored_exceptions=InputError)
        process.kill()
        process.wait()
        stop_time = datetime.now(UTC).timestamp()
        with closing(PrometheusPuller(prometheus.url, PullOptions(step=1), pytest.fail)) as source:
            wait_until(lambda: source.fetch_latest_step() > stop_time + 2)
        records = read_last_minute(queries={"forks": "rate(node_forks_total[1m])"})
    assert set(records["host"]) == {address}
    assert records["time"].max() <= to_datetime(stop_time + 1)
    assert {"cpu.%system", "load.runq-sz", "kernel.file-nr", "sockets.tcpsck", "forks"} <= set(records.columns)
    assert not [name for name in records.columns if "[lo]" in name]
    assert 0 < records["memory.%memused"].mean() < 100
    assert records["tasks.cswch/s"].min() > 0


def test_read_rejects_secret_file_with_invalid_bytes(url, write_file):
    with pytest.raises(InputError, match=r"password: .*UTF-8"):
        read(url, username="reader", password_file=write_file(b"caf\xe9", "password"))
