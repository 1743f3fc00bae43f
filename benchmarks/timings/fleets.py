"""Synthetic hosts with faults at known times."""

import polars as pl

from benchmarks.generated import generate_records

METRIC_COUNT = 23
_INTERVAL_SECONDS = 90
_HEALTHY_RECORDS = 430
_FAULT_PERIOD_RECORDS = 170
_FAULT_LENGTH_RECORDS = 9
_FAULTS_PER_HOST = 5
_RECORDS_PER_HOST = _HEALTHY_RECORDS + _FAULTS_PER_HOST * _FAULT_PERIOD_RECORDS


def generate_faulty_fleet(host_count: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return records and their labels. Each of a host's five faults adds an offset to a different set of metrics."""
    step = pl.int_range(pl.len()) // host_count - _HEALTHY_RECORDS
    is_faulty = (step >= 0) & (step % _FAULT_PERIOD_RECORDS < _FAULT_LENGTH_RECORDS)
    frame = generate_records(host_count, METRIC_COUNT, _RECORDS_PER_HOST, _INTERVAL_SECONDS)
    frame = frame.with_columns(fault=pl.when(is_faulty).then(step // _FAULT_PERIOD_RECORDS))
    metrics = (
        (pl.col(name) + 3 * pl.col("fault").eq_missing(index % _FAULTS_PER_HOST)).round(4)
        for index, name in enumerate(frame.columns[2:-1])
    )
    faults = frame.drop_nulls("fault").group_by("host", "fault", maintain_order=True)
    labels = faults.agg(start=pl.col("time").min(), end=pl.col("time").max())
    return frame.with_columns(metrics).drop("fault"), labels.with_columns(fault=pl.format("fault {}", "fault"))
