"""OTLP requests through the adapter and the reorder buffer, on a simulated clock and with default settings."""

import itertools
import math
import random
from collections import defaultdict
from itertools import pairwise

import pytest

from oddhost.server.detection.options import ServiceOptions
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.merging import count_values
from oddhost.server.ingest.otlp_adapter import OtlpAdapter
from oddhost.server.ingest.outcomes import OutcomeLog
from oddhost.server.ingest.reorder_buffer import ReorderBuffer
from oddhost.server.ingest.sender_merger import MAX_SENDERS_PER_HOST
from tests.sources.otlp.export_requests import (
    HOST_RESOURCE,
    build_memory_metric,
    build_metric,
    build_resource,
    encode_request,
)

START = 1_700_000_000
SDK_RESOURCE = HOST_RESOURCE | {"service.name": "shop", "telemetry.sdk.name": "opentelemetry"}


class Pipeline:
    """Runs a round for each request and each second. `released` has the record time, release time and values."""

    def __init__(self, requests):
        options, self.dropped, self.released = ServiceOptions(), DropCounter(), []
        adapter = OtlpAdapter(options, 100_000, self.dropped)
        limits = (round(options.grace * 1e6), options.max_hosts, options.max_metrics)
        buffer = ReorderBuffer(*limits, self.dropped, OutcomeLog(), lambda host: ())
        rounds = [(seconds, None) for seconds in range(START, int(max(request[0] for request in requests)) + 300)]
        for seconds, resources in sorted(rounds + requests, key=lambda event: event[0]):
            now_us = round(seconds * 1e6)
            if resources:
                adapter.add_payload(adapter.decode(encode_request(*resources)), now_us)
            for record in adapter.pop_ready_records(now_us):
                buffer.add_record(record, now_us)
            for released in buffer.pop_ready_records(now_us):
                for record in released.records:
                    pairs = zip(record.names, record.values.tolist(), strict=True)
                    values = {name: value for name, value in pairs if not math.isnan(value)}
                    self.released.append((record.time_us / 1e6, seconds, values))
        late_records = itertools.chain(*buffer.pop_late_records().values())
        self.late_count = sum(count_values(record.values) for record in late_records)
        self.dropped.record(None, "late", self.late_count)

    def get_values_by_metric(self):
        values_by_metric = defaultdict(list)
        for _, _, values in self.released:
            for name, value in values.items():
                values_by_metric[name].append(value)
        return dict(values_by_metric)


def evaluate_memory(metrics, **options):
    pipeline = Pipeline([(START, [build_resource(metrics, scraper="memory", **options)])])
    return {name: value for name, value in pipeline.released[0][2].items() if name.startswith("memory.")}


@pytest.mark.parametrize("version", ["0.137.0", "v1.12.0", "latest"])
@pytest.mark.parametrize(
    ("name", "attributes", "value"),
    [
        ("system.memory.utilization", {"state": "used"}, 0.95),
        ("system.memory.limit", {}, 102_400),
        ("system.linux.memory.available", {}, 5_120),
        ("system.memory.linux.available", {}, 5_120),
    ],
)
def test_memory_usage_with_overlapping_states(version, name, attributes, value):
    usage = build_memory_metric(START, used=97_280, free=2_048, buffered=0, cached=55_296, slab_reclaimable=1_024)
    total = build_metric(name, START, [(attributes, value)])
    assert evaluate_memory([usage, total], version=version) == {"memory.%memused": pytest.approx(95)}
    assert evaluate_memory([usage], version=version) == {"memory.kbmemused": 95}


@pytest.mark.parametrize(
    ("version", "os_type", "states"),
    [
        ("0.136.0", "linux", {"free": 2, "buffered": 1, "cached": 2, "slab_reclaimable": 1, "slab_unreclaimable": 1}),
        ("0.140.0", "windows", {"free": 5}),
        ("0.140.0", "darwin", {"free": 2, "inactive": 3}),
    ],
)
def test_memory_usage_with_disjoint_states(version, os_type, states):
    usage, attributes = build_memory_metric(START, used=95, **states), HOST_RESOURCE | {"os.type": os_type}
    assert evaluate_memory([usage], version=version, attributes=attributes) == {"memory.%memused": pytest.approx(95)}


def build_order_request(seconds, count, attributes, **options):
    metric = build_metric("orders", START + seconds, [({}, count)], is_counter=True, **options)
    return START + seconds, [build_resource([metric], attributes=SDK_RESOURCE | attributes)]


@pytest.mark.parametrize("key", ["process.pid", "container.id", "service.instance.id"])
@pytest.mark.parametrize("offset_seconds", [0, 0.002, 4])
def test_concurrent_resources_have_separate_rates_across_an_outage(key, offset_seconds):
    ticks = [*range(0, 100, 10), *range(700, 800, 10)]
    requests = [build_order_request(tick, 2 * tick, {key: 1}) for tick in ticks if tick != 700]
    requests += [build_order_request(tick + offset_seconds, 10**6 + 7 * tick, {key: 2}) for tick in ticks]
    pipeline = Pipeline(requests)
    assert pipeline.get_values_by_metric() == {
        "orders/s": pytest.approx([2] * 18),
        f"orders/s{{{key}=2}}": pytest.approx([7] * 19),
    }
    assert not pipeline.dropped


@pytest.mark.parametrize("new_attributes", [{"process.pid": 2}, {"process.pid": 1}])
def test_restarted_process_keeps_the_metric_name_and_starts_a_new_rate(new_attributes):
    requests = [build_order_request(tick, 2 * tick, {"process.pid": 1}) for tick in range(0, 50, 10)]
    requests += [
        build_order_request(tick, 10**6 + 7 * tick, new_attributes, start_seconds=START + 45)
        for tick in range(50, 100, 10)
    ]
    assert Pipeline(requests).get_values_by_metric() == {"orders/s": pytest.approx([2] * 4 + [7] * 4)}


def test_processes_with_identical_resources_give_no_rate_and_are_reported():
    requests = [build_order_request(tick, 2 * tick, {}) for tick in range(0, 50, 10)]
    requests += [build_order_request(tick, 10**6 + tick, {}, start_seconds=START - 9) for tick in range(5, 50, 10)]
    pipeline = Pipeline(requests)
    assert pipeline.get_values_by_metric() == {}
    assert pipeline.dropped["conflicting_senders"]


def build_receiver_requests(scraper, name, interval, offset, duration, rng):
    """Build a receiver's requests. Each value is its own time, and arrives with a random latency."""
    requests = []
    for tick in range(0, duration, interval):
        seconds = START + tick + offset + rng.uniform(0, 0.01)
        resource = build_resource([build_metric(name, seconds, [({}, seconds)])], scraper=scraper)
        requests.append((seconds + rng.uniform(0, 0.5), [resource]))
    return requests


@pytest.mark.parametrize("offset", [0, 0.7, 4])
@pytest.mark.parametrize(("fast", "slow"), [(30, 60), (10, 60), (10, 300), (20, 30), (30, 30), (60, 90)])
@pytest.mark.parametrize("scrapers", [("cpu", "disk"), (None, None)])
def test_two_receivers_are_each_evaluated_within_their_interval(fast, slow, offset, scrapers):
    rng, fast_name, slow_name = random.Random(1), "system.cpu.frequency", "system.disk.pending_operations"
    requests = {
        fast_name: build_receiver_requests(scrapers[0], fast_name, fast, 0, 1_800, rng),
        slow_name: build_receiver_requests(scrapers[1], slow_name, slow, offset, 1_800, rng),
    }
    pipeline = Pipeline(requests[fast_name] + requests[slow_name])
    assert not pipeline.dropped
    for name, interval in ((fast_name, fast), (slow_name, slow)):
        assert len(set(pipeline.get_values_by_metric()[name])) == len(requests[name])
        delays = [seconds - values[name] for _, seconds, values in pipeline.released if name in values]
        assert max(delays[:-1]) <= interval + 12  # a sender's first collection waits 10 s
    times = [time for time, _, _ in pipeline.released if START + 180 < time < START + 1_700]
    assert [later - earlier for earlier, later in pairwise(times)] == pytest.approx([fast] * (len(times) - 1), abs=1)


def test_slow_receiver_is_evaluated_after_the_fast_one_stops():
    rng = random.Random(1)
    requests = build_receiver_requests("cpu", "fast", 10, 0, 300, rng)
    pipeline = Pipeline(requests + build_receiver_requests("disk", "slow", 60, 4, 900, rng))
    delays = [seconds - values["slow"] for _, seconds, values in pipeline.released if "slow" in values]
    assert len(delays) == 15
    assert max(delays) < 22
    assert max(delays[-5:]) < 1


@pytest.mark.parametrize("offset", [0, 0.7, 4])
def test_one_scraper_in_two_receivers_waits_only_for_the_next_collection(offset):
    rng = random.Random(1)
    requests = build_receiver_requests("disk", "fast", 10, 0, 600, rng)
    pipeline = Pipeline(requests + build_receiver_requests("disk", "slow", 60, offset, 540, rng))
    delays = [seconds - value for _, seconds, values in pipeline.released for value in values.values()]
    assert len(delays) + pipeline.late_count == 69  # late values are stored, but not evaluated
    assert offset == 0 or not pipeline.dropped
    assert max(delays) < 12


def test_pending_values_are_released_when_the_clock_steps_back():
    adapter, ahead = OtlpAdapter(ServiceOptions(grace=30), 100, DropCounter()), START + 15 * 86_400
    for seconds, scraper in ((ahead, "cpu"), (ahead + 10, "cpu"), (ahead + 12, "disk")):
        resource = build_resource([build_metric(scraper, seconds, [({}, 1)])], scraper=scraper)
        adapter.add_payload(adapter.decode(encode_request(resource)), seconds * 10**6)
        adapter.pop_ready_records(seconds * 10**6)
    assert adapter.pop_ready_records((ahead + 22) * 10**6) == []
    assert [record.names for record in adapter.pop_ready_records(START * 10**6)] == [("disk",)]


def test_collection_split_over_requests_makes_one_record():
    requests = []
    for tick in range(0, 50, 10):
        for latency, state, weight in ((0, "user", 1), (3, "idle", 3)):
            metric = build_metric("system.cpu.time", START + tick, [({"state": state}, weight * tick)], is_counter=True)
            requests.append((START + tick + latency, [build_resource([metric], scraper="cpu")]))
    assert Pipeline(requests).get_values_by_metric() == {"cpu.%user": [25] * 4}


@pytest.mark.parametrize("service", [{}, {"service.name": "otelcol"}])
def test_processes_and_pseudo_devices_are_omitted_without_drops(service):
    attributes, requests = HOST_RESOURCE | service, []
    devices = {
        "disk": ["sda", "nvme0n1", "dm-0", "md0", "sda1", "xvda15", "nvme0n1p2", "mmcblk0p1", "loop3", "zram0"],
        "network": ["eth0", "lo", "veth12ab", "docker0", "cali0123456789a"],
    }
    for tick in range(0, 30, 10):
        resources = []
        for pid in range(tick, tick + 20):
            metric = build_metric("process.cpu.time", START + tick, [({"state": "user"}, tick)], is_counter=True)
            resources.append(build_resource([metric], scraper="process", attributes=attributes | {"process.pid": pid}))
        for scraper, names in (("disk", ("io_time", "weighted_io_time")), ("network", ("packets",))):
            points = [({"device": device}, tick) for device in devices[scraper]]
            metrics = [
                build_metric(f"system.{scraper}.{name}", START + tick, points, is_counter=True) for name in names
            ]
            resources.append(build_resource(metrics, scraper=scraper, attributes=attributes))
        inodes = build_metric(
            "system.filesystem.inodes.usage", START + tick, [({"type": "squashfs", "mountpoint": "/snap/core/1"}, 5)]
        )
        resources.append(build_resource([inodes], scraper="filesystem", attributes=attributes))
        requests.append((START + tick, resources))
    pipeline = Pipeline(requests)
    assert set(pipeline.get_values_by_metric()) == {
        "system.network.packets[device=eth0]/s",
        *(f"disk[{device}].%util" for device in devices["disk"][:4]),
        *(f"system.disk.weighted_io_time[device={device}]/s" for device in devices["disk"][:4]),
    }
    assert len(pipeline.released) == 3
    assert not pipeline.dropped


def test_application_keeps_its_own_process_metrics():
    metric = build_metric("process.thread.count", START, [({}, 8)])
    pipeline = Pipeline([(START, [build_resource([metric], attributes=SDK_RESOURCE | {"process.pid": 1})])])
    assert pipeline.get_values_by_metric() == {"process.thread.count": [8]}


def test_senders_beyond_the_limit_are_counted():
    metric = build_metric("queue", START, [({}, 8)])
    resources = [
        build_resource([metric], attributes=HOST_RESOURCE | {"container.id": index})
        for index in range(MAX_SENDERS_PER_HOST + 3)
    ]
    assert Pipeline([(START, resources)]).dropped["too_many_series"] == 3
