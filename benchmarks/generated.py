"""Synthetic healthy hosts with daily seasonality and values between 0 and 1, for timing."""

from datetime import UTC, datetime

import numpy as np
import polars as pl


def generate_records(
    host_count: int, metric_count: int, records_per_host: int, interval_seconds: int = 60
) -> pl.DataFrame:
    rng = np.random.default_rng(0)
    seconds = np.repeat(np.arange(records_per_host), host_count) * interval_seconds
    seasonality = np.sin(seconds[:, None] * 2 * np.pi / 86_400 + rng.uniform(0, 2, metric_count))
    values = 0.5 + 0.2 * seasonality + 0.02 * rng.standard_normal(seasonality.shape)
    times = pl.Series("time", seconds * 10**6).cast(pl.Duration("us")) + datetime(2026, 1, 5, tzinfo=UTC)
    hosts = pl.Series("host", [f"host{index}" for index in range(host_count)] * records_per_host)
    return pl.DataFrame([times, hosts]).hstack(pl.DataFrame(values))
