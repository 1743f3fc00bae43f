"""Assembly of pushed samples into records. Times are seconds since START."""

import random
from math import nan

import pytest

from oddhost.server.detection.options import ServiceOptions
from oddhost.server.ingest import series_adapter
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.scrape_buffer import MAX_PENDING_SCRAPES
from oddhost.server.ingest.sender_router import SenderRouter
from oddhost.server.ingest.series_adapter import SeriesAdapter
from oddhost.sources.prometheus.remote_write import RemoteWriteDecoder
from oddhost.sources.prometheus.senders import SenderRegistry
from tests.sources.prometheus.write_requests import STALE_MARKER, encode_request_body

START = 1_800_000_000
EXPECTED_METRICS = {"cpu.%user": 25, "cpu.%system": 0, "load.ldavg-1": 2, "memory.%memused": 75, "net[eth0].rxkB/s": 2}


def make_scrape(time, host="web", boot_time=-1000, **extra_labels):
    """Return the samples of one node_exporter scrape, as (labels, time, value)."""
    uptime = time - boot_time
    cpu_fractions = {"user": 0.25, "system": 0, "idle": 0.75}
    series = [
        *(
            ("node_cpu_seconds_total", {"cpu": cpu, "mode": mode}, fraction * uptime)
            for cpu in "01"
            for mode, fraction in cpu_fractions.items()
        ),
        ("node_load1", {}, 2),
        ("node_memory_MemAvailable_bytes", {}, 1e9),
        ("node_memory_MemTotal_bytes", {}, 4e9),
        ("node_network_receive_bytes_total", {"device": "eth0"}, 2048 * uptime),
        ("node_network_receive_bytes_total", {"device": "lo"}, uptime),
        ("go_goroutines", {}, 8),
    ]
    return [
        ({"__name__": name, "instance": host, **labels, **extra_labels}, START + time, value)
        for name, labels, value in series
    ]


def approx_metrics(**overrides):
    return pytest.approx(EXPECTED_METRICS | overrides, nan_ok=True)


class AdapterDriver:
    def __init__(self, keep=(), max_series=1000, store=None):
        self.dropped = DropCounter()
        decoder = RemoteWriteDecoder("instance", keep, 10**7)
        router = SenderRouter(SenderRegistry(store), ServiceOptions.grace, self.dropped)
        self.adapter = SeriesAdapter(decoder.decode, ServiceOptions(), max_series, self.dropped, router=router)

    def push_samples(self, now, samples=()):
        """Add samples that arrive at `now`, and return the metrics of the ready records by host and time."""
        now_us = round((START + now) * 1e6)
        self.adapter.add_payload(self.adapter.decode(encode_request_body(samples)), now_us)
        return {
            (record.host, record.time_us / 1e6 - START): dict(zip(record.names, record.values.tolist(), strict=True))
            for record in self.adapter.pop_ready_records(now_us)
        }


@pytest.fixture
def driver():
    """An adapter that has released the first scrape of the host `web`."""
    driver = AdapterDriver()
    assert not driver.push_samples(0, make_scrape(0))
    assert list(driver.push_samples(10)) == [("web", 0)]
    return driver


def test_scrape_is_released_as_soon_as_complete(driver):
    assert not driver.push_samples(15, make_scrape(15)[1:])
    assert driver.push_samples(105, make_scrape(15)[:1]) == {("web", 15): approx_metrics()}
    assert not driver.dropped


@pytest.mark.parametrize("seed", range(5))
def test_lagging_and_resending_sender_shards_give_same_records(driver, seed):
    rng, requests, all_records = random.Random(seed), [], {}
    for shard in range(4):
        delay = rng.uniform(0, 90)
        for time in range(15, 300, 15):
            requests += [(time + delay, make_scrape(time)[shard::4])] * rng.choice([1, 1, 2])
    for now, samples in sorted(requests, key=lambda request: request[0]):
        records = driver.push_samples(now, samples)
        assert not records.keys() & all_records.keys()
        all_records |= records
    assert all_records == {("web", time): approx_metrics() for time in range(15, 300, 15)}
    assert set(driver.dropped) == {"duplicate"}


def test_sum_with_missing_series_is_nan(driver):
    samples = make_scrape(15)
    late_sample = samples.pop(2)
    assert not driver.push_samples(15, samples)
    assert not driver.push_samples(134)
    assert driver.push_samples(135) == {("web", 15): approx_metrics(**{"cpu.%user": nan, "cpu.%system": nan})}
    assert not driver.push_samples(136, [late_sample])
    assert driver.dropped == {"incomplete_scrape": 1}
    assert driver.push_samples(137, make_scrape(30)) == {("web", 30): approx_metrics()}


def test_stale_series_are_excluded_from_sums_and_not_awaited(driver):
    samples = [
        (labels, time, STALE_MARKER if labels.get("cpu") == "1" else value) for labels, time, value in make_scrape(15)
    ]
    assert driver.push_samples(15, samples) == {("web", 15): approx_metrics()}
    samples = [sample for sample in make_scrape(30) if sample[0].get("cpu") != "1"]
    assert driver.push_samples(30, samples) == {("web", 30): approx_metrics()}


def test_failed_scrape_gives_no_record(driver):
    assert not driver.push_samples(15, [(labels, time, STALE_MARKER) for labels, time, _ in make_scrape(15)])
    assert not driver.push_samples(30, make_scrape(30)[:3])
    assert driver.push_samples(30, make_scrape(30)[3:])["web", 30]["load.ldavg-1"] == 2


def test_counter_reset_loses_rates_of_one_interval(driver):
    missing_rates = dict.fromkeys(["cpu.%user", "cpu.%system", "net[eth0].rxkB/s"], nan)
    assert driver.push_samples(15, make_scrape(15, boot_time=10)) == {("web", 15): approx_metrics(**missing_rates)}
    assert driver.push_samples(30, make_scrape(30, boot_time=10)) == {("web", 30): approx_metrics()}


def test_invalid_samples_are_counted_and_do_not_affect_others(driver):
    labels = {"__name__": "node_load1", "instance": "web"}
    invalid_samples = [
        (labels, START + 9999, 1),
        (labels, -4, 1),
        ({"__name__": "node_load1"}, START, 1),
        (labels | {"instance": "a\0"}, START, 1),
        (labels | {"note": "x" * 20_000}, START, 1),
    ]
    assert driver.push_samples(15, invalid_samples + make_scrape(15)) == {("web", 15): approx_metrics()}
    assert driver.dropped == dict.fromkeys(["future", "no_time", "no_host", "bad_name", "labels_too_large"], 1)


def test_kept_series_have_labels_in_metric_name():
    driver = AdapterDriver(keep=["http_*"])
    labels = {"__name__": "http_requests_total", "instance": "web", "job": "app", "code": "500"}
    driver.push_samples(0, [(labels, START + time, 3 * time) for time in (0, 15)])
    assert driver.push_samples(15)["web", 15] == {"http_requests[code=500]/s": 3}


def test_ratio_with_zero_divisor_is_zero():
    driver, names = AdapterDriver(), ("node_memory_SwapFree_bytes", "node_memory_SwapTotal_bytes")
    driver.push_samples(0, [({"__name__": name, "instance": "web"}, START, 0) for name in names])
    assert driver.push_samples(10) == {("web", 0): {"swap.%swpused": 0}}


def test_expired_series_free_capacity():
    series_count = len(make_scrape(0)) - 2  # two are unmapped
    driver = AdapterDriver(max_series=series_count)
    driver.push_samples(0, make_scrape(0) + make_scrape(0, "db"))
    assert driver.dropped == {"too_many_series": series_count}
    assert list(driver.push_samples(4000)) == [("web", 0)]
    driver.push_samples(4000, make_scrape(3985, "db") + make_scrape(4000, "db"))
    assert driver.push_samples(4010)["db", 4000] == approx_metrics()


def test_pending_scrapes_are_bounded(driver):
    samples = [make_scrape(1 + index / 100)[0] for index in range(MAX_PENDING_SCRAPES + 1)]
    assert len(driver.push_samples(15, samples)) == MAX_PENDING_SCRAPES + 1


@pytest.mark.parametrize("request_size", [5, 12, 5000])
def test_backlog_after_live_scrape_gives_records_with_rates(driver, request_size):
    assert list(driver.push_samples(1800, make_scrape(1800))) == [("web", 1800)]
    backlog, records = [sample for time in range(15, 1800, 15) for sample in make_scrape(time)], {}
    for start in range(0, len(backlog), request_size):
        records |= driver.push_samples(1801, backlog[start : start + request_size])
    assert records == {("web", time): approx_metrics() for time in range(15, 1800, 15)}
    assert driver.push_samples(1815, make_scrape(1815)) == {("web", 1815): approx_metrics()}
    assert not driver.dropped


def test_late_series_gives_record_of_its_own_metric(driver):
    samples = make_scrape(15)
    late_sample = samples.pop(9)
    driver.push_samples(15, samples)
    driver.push_samples(135)
    assert driver.push_samples(136, [late_sample]) == {("web", 15): {"net[eth0].rxkB/s": 2}}
    assert not driver.push_samples(137, [late_sample])
    assert driver.dropped.unsaved == {("web", "duplicate"): 1}


def test_unmapped_samples_are_counted_only_for_instances_without_metrics(driver):
    app_sample = ({"__name__": "http_requests_total", "instance": "app"}, START + 15, 1)
    driver.push_samples(15, [app_sample, make_scrape(15, "db")[-1], *make_scrape(15)])
    driver.push_samples(20, make_scrape(15, "db")[:-1])
    driver.push_samples(30, make_scrape(30) + make_scrape(30, "db"))
    driver.push_samples(45)
    assert driver.dropped.unsaved == {(None, "unmapped"): 1}


@pytest.mark.parametrize("has_stale_markers", [True, False])
@pytest.mark.parametrize("limit", ["table", "sender"])
def test_series_churn_leaves_room_for_new_series(monkeypatch, has_stale_markers, limit):
    def make_samples(time, generation, value):
        names = ("node_network_receive_bytes_total", "unmapped_total")
        devices = [f"eth{generation}x{index}" for index in range(10)]
        return [
            ({"__name__": name, "instance": "web", "device": device}, START + time, value)
            for name in names
            for device in devices
        ]

    if limit == "sender":
        monkeypatch.setattr(series_adapter, "MAX_SERIES_PER_SENDER", 70)
    driver, records = AdapterDriver(max_series=90 if limit == "table" else 10**6), {}
    for time in range(0, 1500, 15):
        stale_samples = make_samples(time, time - 15, STALE_MARKER) if has_stale_markers else []
        records |= driver.push_samples(time, make_scrape(time) + make_samples(time, time, 1) + stale_samples)
    records |= driver.push_samples(1500, make_scrape(1485, "db") + make_scrape(1500, "db")) | driver.push_samples(1700)
    assert not driver.dropped
    assert records["db", 1500] == approx_metrics()
    assert all(records["web", time]["cpu.%user"] == pytest.approx(25) for time in range(15, 1500, 15))


def test_drops_are_counted_with_their_host(driver):
    driver.push_samples(
        15, [({"__name__": "node_load1", "instance": "web"}, START + time, 1) for time in (9999, -START)]
    )
    assert driver.dropped.unsaved == {("web", "future"): 1, ("web", "no_time"): 1}


def test_incomplete_scrape_does_not_wait_for_clock_that_stepped_back(driver):
    assert not driver.push_samples(15, make_scrape(15)[1:])
    assert list(driver.push_samples(-86_400)) == [("web", 15)]
