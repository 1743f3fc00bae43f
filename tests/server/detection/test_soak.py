"""A seeded mix of churn, duplicates, late data, clock steps and restarts, after which every value is accounted for."""

import math
import random
from collections import Counter

import numpy as np
import pytest

from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.engine.interface import Engine
from oddhost.server.ingest import json_adapter
from oddhost.server.ingest.adapters import HostRecord
from oddhost.server.store import records
from tests.engine.synthetic import DAY, MINUTE
from tests.server.detection.harness import advance_clock, list_incidents

HOSTS = ("web", "db", "cache")
STABLE_NAMES = ("cpu", "memory", "load")
MAX_METRICS, STEP_COUNT = 12, 170
MINUTE_US = 60 * MICROSECONDS_PER_SECOND
DISCARD_REASONS = ("duplicate", "conflict", "future", "too_old", "too_many_metrics")


class SoakDriver:
    """Sends records to a service that it restarts, and keeps what was acknowledged and what was counted as dropped."""

    def __init__(self, start_service, clock, seed):
        self.clock, self.rng = clock, random.Random(seed)
        self._start_service = lambda: start_service(max_metrics=MAX_METRICS)
        self.service = self._start_service()
        self.acknowledged, self.backlog, self.dropped = [], [], Counter()

    def create_record(self, host, time_us, names):
        return HostRecord(host, time_us, tuple(names), np.array([self.rng.gauss(50, 1) for _ in names]))

    def send_records(self, host_records):
        if host_records:
            self.service.accept_request(json_adapter.ADAPTER_NAME, json_adapter.encode_records(host_records))
            self.acknowledged += host_records

    def restart_service(self):
        self.service.stop()
        self.dropped += self.service.dropped
        self.service = self._start_service()

    def run_step(self, step):
        rng, now_us = self.rng, self.clock()
        for host in HOSTS:
            device_names = [f"veth{step // 3 + index}" for index in range(rng.choice([0, 2, 2, 4, 20]) * (step > 0))]
            record = self.create_record(host, now_us, [*device_names, *STABLE_NAMES])
            if step and rng.random() < 0.1:
                self.backlog.append(record)
            else:
                self.send_records([record])
        self.backlog.append(self.create_record("web", now_us, ["second sender"]))
        if rng.random() < 0.1:
            rng.shuffle(self.backlog)
            self.send_records(self.backlog)
            self.backlog = []
        if rng.random() < 0.2:
            self.send_records(rng.choices(self.acknowledged, k=5))
        if rng.random() < 0.1:
            host, time_us, names = rng.choice(self.acknowledged)[:3]
            self.send_records([self.create_record(host, time_us, names)])
        if step > 5 and rng.random() < 0.1:
            offset_us = rng.choice([-30, 400]) * DAY * 60 * MINUTE_US
            self.send_records([self.create_record(rng.choice(HOSTS), now_us + offset_us, ["cpu"])])
        if rng.random() < 0.15:
            self.clock.error_hours = rng.choice([15, -15]) * DAY
        if rng.random() < 0.05:
            self.restart_service()
        advance_clock(self.service, self.clock, MINUTE / 3)
        self.clock.error_hours = 0
        self.service.clock()  # as the worker does several times a second
        advance_clock(self.service, self.clock, 2 * MINUTE / 3)

    def read_stored_records(self):
        with self.service.database.open_connection() as connection:
            return {host: list(records.iter_records_backwards(connection, host, 2**62)) for host in HOSTS}


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_every_acknowledged_value_is_stored_or_counted(start_service, clock, monkeypatch):
    # The values that a detector skips are stored too, so counting them would make the sum inexact.
    process = Engine.process
    monkeypatch.setattr(Engine, "process", lambda *arguments: 0 * process(*arguments))
    clock.hours = 0
    driver = SoakDriver(start_service, clock, seed=1)
    for step in range(STEP_COUNT):
        driver.run_step(step)
    driver.send_records(driver.backlog)
    advance_clock(driver.service, clock, 3 * MINUTE)
    stored_records, dropped = driver.read_stored_records(), driver.dropped + driver.service.dropped

    sent_values = [
        (record.host, record.time_us, name, value)
        for record in driver.acknowledged
        for name, value in zip(record.names, record.values.tolist(), strict=True)
    ]
    stored_values = {
        (host, record.time_us, name, value)
        for host in HOSTS
        for record in stored_records[host]
        for name, value in zip(record.names, record.values.tolist(), strict=True)
        if not math.isnan(value)
    }
    assert stored_values <= set(sent_values)
    assert set(dropped) == {*DISCARD_REASONS, "late"}
    discarded_count = sum(dropped[reason] for reason in DISCARD_REASONS)
    assert len(stored_values) + discarded_count == len(sent_values)
    for host in HOSTS:
        assert len(stored_records[host]) == STEP_COUNT
        assert all(set(STABLE_NAMES) <= set(record.names) for record in stored_records[host])
        assert any(record.score is not None for record in stored_records[host][:5])
    assert {incident.fault for incident in list_incidents(driver.service)}.isdisjoint({"no data", "not evaluated"})
