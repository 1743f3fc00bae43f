"""Synthetic hosts with daily seasonality, into which tests inject faults. Times are hours since a Monday's midnight."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter

from oddhost import Monitor

MONDAY = datetime(2026, 3, 2, tzinfo=UTC)
DAY, MINUTE = 24, 1 / 60


@dataclass(frozen=True)
class HostProfile:
    """The random seed, sampling interval in seconds, metric count and value scale of a synthetic host."""

    seed: int
    interval: int
    metrics: int
    unit: float
    autocorrelation: float = 0.0
    """The correlation of a metric's noise between consecutive records."""

    def __str__(self):
        return f"{self.interval}s-{self.metrics}x{self.unit:g}"


HOST_PROFILES = [
    HostProfile(1, 60, 6, 1),
    HostProfile(2, 300, 20, 1e9, 0.5),
    HostProfile(3, 600, 4, 1e-4),
    HostProfile(4, 120, 40, 1e3, 0.8),
]
parametrize_profiles = pytest.mark.parametrize("profile", HOST_PROFILES, ids=str)


def to_datetime(hours):
    return MONDAY + timedelta(hours=hours)


class SyntheticHost:
    """Metrics m0, m1, ... of about 100 units each, with a daily cycle and noise of standard deviation `sigma`."""

    def __init__(self, profile, days, host="web"):
        self.profile, self.host, self.rng = profile, host, np.random.default_rng(profile.seed)
        self.hours = np.arange(round(days * 86400 / profile.interval)) * profile.interval / 3600
        self.sigma = 2 * profile.unit
        self.columns = {f"m{index}": self.generate_metric() for index in range(profile.metrics)}

    def generate_noise(self):
        """Return first-order autoregressive noise of variance 1."""
        white_noise = self.rng.normal(size=len(self.hours))
        correlation = self.profile.autocorrelation
        return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], white_noise)

    def generate_daily_cycle(self):
        return np.sin((self.hours - self.rng.uniform(6, 10)) * 2 * np.pi / DAY)

    def generate_metric(self):
        amplitude = self.rng.uniform(0, 25)
        return self.profile.unit * (100 + amplitude * self.generate_daily_cycle()) + self.sigma * self.generate_noise()

    def get_mask(self, start, duration):
        return (self.hours >= start - 1e-9) & (self.hours < start + duration - 1e-9)

    def inject_offset(self, names, start, duration, sigmas):
        """Add `sigmas` standard deviations to the metrics in the space-separated `names`. Returns (start, end)."""
        for name in names.split():
            self.columns[name][self.get_mask(start, duration)] += sigmas * self.sigma
        return start, start + duration

    def records_to_hours(self, record_count):
        return record_count * self.profile.interval / 3600

    def to_frame(self, start=0, end=np.inf):
        times = np.datetime64(MONDAY.replace(tzinfo=None), "us") + np.round(self.hours * 3600).astype("m8[s]")
        frame = pl.DataFrame({"time": times, "host": self.host, **self.columns})
        return frame.with_columns(pl.col("time").dt.replace_time_zone("UTC")).filter(self.get_mask(start, end - start))

    def scan(self, end=np.inf, **settings):
        """Return a new Monitor that has observed the records before `end`."""
        monitor = Monitor(**settings)
        monitor.observe(self.to_frame(0, end))
        return monitor


def get_incidents_between(monitor, start, end=10_000):
    """Return the incidents that overlap the hours from `start` to `end`."""
    return [
        incident
        for incident in monitor.incidents()
        if incident.start < to_datetime(end) and (incident.end is None or incident.end >= to_datetime(start))
    ]


def get_start_hours(incidents):
    return [round((incident.start - MONDAY) / timedelta(hours=1), 2) for incident in incidents]


def give_verdict(monitor, span, anomalous, fault=None, host="web", **options):
    """Label the hours in `span`, excluding its end."""
    start, end = to_datetime(span[0]), to_datetime(span[1]) - timedelta(seconds=1)
    return monitor.verdict(host, start, end, anomalous, fault, **options)
