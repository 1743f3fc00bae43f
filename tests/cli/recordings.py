"""A small CSV export: one record per minute, with high CPU usage for half an hour."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

START_TIME = datetime(2026, 3, 2, tzinfo=UTC)
RECORD_COUNT, FAULT_ROWS = 2400, slice(2000, 2030)


def get_time_at_minute(minute):
    return START_TIME + timedelta(minutes=minute)


def write_export(
    name="metrics.csv", rows=slice(None), host="web-1", cpu_metric="cpu_percent", record_count=RECORD_COUNT
):
    rng = np.random.default_rng(1)
    cpu_usage = rng.normal(20, 1.5, record_count)
    cpu_usage[FAULT_ROWS] += 70
    columns = {
        "time": [get_time_at_minute(minute) for minute in range(record_count)],
        "host": host,
        cpu_metric: cpu_usage,
        "memory_percent": rng.normal(50, 1, record_count),
        "requests": rng.normal(300, 12, record_count),
    }
    pl.DataFrame(columns)[rows].write_csv(name, float_precision=2, datetime_format="%Y-%m-%dT%H:%M:%SZ")
    return Path(name)
