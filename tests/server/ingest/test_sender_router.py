"""Remote write from several senders of one instance. Times are seconds since START."""

import random
from contextlib import closing
from itertools import pairwise

import pytest

from oddhost.core.errors import UnavailableError
from oddhost.server.store.database import Database
from oddhost.server.store.senders import DatabaseSenderStore
from tests.server.ingest.test_series_adapter import START, AdapterDriver, approx_metrics, make_scrape


def make_node_scrape(time, boot_time, jitter=0, **labels):
    boot_sample = ({"__name__": "node_boot_time_seconds", "instance": "web", **labels}, START + time)
    return [*make_scrape(time, boot_time=boot_time, **labels), (*boot_sample, START + boot_time + jitter)]


def push_scrapes(driver, *scrapes):
    """Push each scrape at its own time, and return the metrics by host and time."""
    records = {}
    for samples in sorted(scrapes, key=lambda samples: samples[0][1]):
        records |= driver.push_samples(samples[0][1] - START, samples)
    return records


def make_scrapes(start, end, boot_time, **labels):
    return [make_node_scrape(time, boot_time, **labels) for time in range(start, end, 15)]


def list_times(records, host):
    return sorted(time for record_host, time in records if record_host == host)


@pytest.fixture
def store(database_url):
    with closing(Database(database_url)) as database:
        database.migrate()
        yield DatabaseSenderStore(database, lambda: 0)


@pytest.mark.parametrize("label", ["cluster", "job", "k8s.cluster.name"])
def test_later_machine_gets_qualified_name(label):
    driver = AdapterDriver()
    scrapes = make_scrapes(0, 90, -1000, **{label: "z"}) + make_scrapes(7, 90, -5000, **{label: "b"})
    records = push_scrapes(driver, *scrapes)
    assert list_times(records, "web") == list(range(0, 90, 15))
    assert list_times(records, f"web{{{label}=b}}") == list(range(7, 90, 15))
    assert all(metrics == approx_metrics() for (_, time), metrics in records.items() if time >= 15)
    assert not driver.dropped


@pytest.mark.parametrize("offset", [0, 1, 7, 14])
def test_replicas_give_one_record_per_interval_through_reboot_and_failover(offset):
    driver, rng = AdapterDriver(), random.Random(0)
    scrapes = [
        make_node_scrape(time, -1000 if time < 200 else 195, rng.choice([-1, 0, 1]), replica_id=replica)
        for replica, times in {"a": range(0, 400, 15), "b": range(30 + offset, 600, 15)}.items()
        for time in times
    ]
    records = push_scrapes(driver, *scrapes)
    times = list_times(records, "web")
    assert len(times) == len(records)
    assert times[-1] >= 585
    assert all(14 <= later - earlier < 30 for earlier, later in pairwise(times))
    assert all(metrics == approx_metrics() for (_, time), metrics in records.items() if time > 230)
    assert not driver.dropped


def test_replica_backlog_fills_only_the_gap():
    driver = AdapterDriver()
    push_scrapes(driver, *make_scrapes(0, 300, -1000, ha="a"), *make_scrapes(900, 990, -1000, ha="a"))
    backlog = [sample for samples in make_scrapes(7, 990, -1000, ha="b") for sample in samples]
    records = driver.push_samples(990, backlog) | driver.push_samples(1000)
    assert records == {("web", time): approx_metrics() for time in range(307, 886, 15)}


def test_two_pairs_are_named_by_the_label_that_is_not_the_replicas():
    scrapes = [
        make_scrapes(offset, 90, boot_time, a_replica=replica, site=site)
        for offset, boot_time, replica, site in [
            (0, -99, "0", "x"),
            (2, -999, "1", "y"),
            (4, -99, "1", "x"),
            (6, -999, "0", "y"),
        ]
    ]
    records = push_scrapes(AdapterDriver(), *(samples for sender in scrapes for samples in sender))
    assert {host for host, _ in records} == {"web", "web{site=y}"}
    assert len(records) == 12


def test_machines_that_booted_together_are_separated_after_a_reboot():
    scrapes = make_scrapes(0, 300, -99, dc="a") + make_scrapes(7, 90, -99, dc="b") + make_scrapes(127, 300, 110, dc="b")
    records = push_scrapes(AdapterDriver(), *scrapes)
    assert list_times(records, "web") == list(range(0, 300, 15))
    assert list_times(records, "web{dc=b}")[-1] == 292


@pytest.mark.parametrize("boot_time", [-1000, 100])
def test_changed_label_keeps_host_name(boot_time):
    scrapes = make_scrapes(0, 90, -1000, pod="old") + make_scrapes(150, 300, boot_time, pod="new")
    assert set(push_scrapes(AdapterDriver(), *scrapes)) == {
        ("web", time) for time in (*range(0, 90, 15), *range(150, 300, 15))
    }


@pytest.mark.parametrize(("label", "expected_hosts"), [("replica", {"web"}), ("dc", {"web", "web{dc=b}"})])
def test_labels_decide_without_boot_times(label, expected_hosts):
    scrapes = [
        make_scrape(time + offset, **{label: value})
        for time in range(0, 90, 15)
        for offset, value in ((0, "a"), (7, "b"))
    ]
    records = push_scrapes(AdapterDriver(), *scrapes)
    assert {host for host, _ in records} == expected_hosts
    assert len(records) == 6 * len(expected_hosts)


def test_kept_series_follow_their_machine():
    def make_app_scrape(time, dc, value):
        return [({"__name__": "queue", "instance": "web", "job": "app", "dc": dc, "env": "prod"}, START + time, value)]

    driver = AdapterDriver(keep=["queue", "go_*"])
    scrapes = make_scrapes(1, 90, -99, job="node", dc="a") + make_scrapes(7, 90, -999, job="node", dc="b")
    scrapes += [make_app_scrape(time, dc, value) for time in range(0, 90, 15) for dc, value in (("a", 1), ("b", 2))]
    records = push_scrapes(driver, *scrapes)
    assert records["web", 75] == {"queue[env=prod]": 1}
    assert records["web{dc=b}", 75] == {"queue[env=prod]": 2}
    assert records["web{dc=b}", 82] == approx_metrics(go_goroutines=8)
    assert not driver.dropped


def test_names_survive_restart_and_reboot_in_any_order(store):
    push_scrapes(AdapterDriver(store=store), *make_scrapes(0, 60, -99, dc="a"), *make_scrapes(7, 60, -999, dc="b"))
    scrapes = make_scrapes(600, 690, 500, dc="b") + make_scrapes(652, 690, 550, dc="a")
    records = push_scrapes(AdapterDriver(store=store), *scrapes)
    assert (list_times(records, "web{dc=b}")[0], list_times(records, "web")[0]) == (600, 652)


def test_shards_agree_although_they_see_senders_in_different_order(store):
    first_shard, second_shard = AdapterDriver(store=store), AdapterDriver(store=store)
    assert list_times(push_scrapes(first_shard, *make_scrapes(0, 60, -99, dc="a")), "web")
    assert {host for host, _ in push_scrapes(second_shard, *make_scrapes(7, 60, -999, dc="b"))} == {"web{dc=b}"}
    assert {host for host, _ in push_scrapes(first_shard, *make_scrapes(67, 120, -999, dc="b"))} == {"web{dc=b}"}


def test_scrapes_wait_while_names_cannot_be_saved(store, monkeypatch):
    def fail_to_save(_):
        raise UnavailableError

    driver = AdapterDriver(store=store)
    with monkeypatch.context() as patch:
        patch.setattr(store, "save_senders", fail_to_save)
        assert not push_scrapes(driver, *make_scrapes(0, 60, -99))
    assert list_times(driver.push_samples(60), "web") == [0, 15, 30, 45]
    assert list(store.load_senders()) == ["web"]


def test_senders_without_host_expire(store, monkeypatch):
    push_scrapes(AdapterDriver(store=store), *make_scrapes(0, 60, -99))
    monkeypatch.setattr(store, "_clock", lambda: 2 * 86_400 * 10**6)
    assert not store.load_senders()
