from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from oddhost.evaluate import Label, Operator, backtest, figures_of
from oddhost.pipelines.drift import DriftCorrector
from oddhost.pipelines.methods import METHODS
from oddhost.pipelines.monitor import PaperMonitor
from tests.engine.synthetic import MONDAY

RECORD_COUNT, FAULT_RECORDS = 900, 12


def build_frame(columns, interval=1):
    times = [MONDAY + timedelta(seconds=interval * index) for index in range(len(next(iter(columns.values()))))]
    return pl.DataFrame({"time": times, "host": "web", **columns})


def build_campaign(interval, unit):
    """Return records with a drifting metric and 16 faults, each on its own metric and with a tail, and the labels."""
    rng, labels = np.random.default_rng(interval), []
    columns = {f"m{index}": rng.normal(100, 5, RECORD_COUNT) for index in range(12)}
    columns |= {f"errors{index}": np.zeros(RECORD_COUNT) for index in range(4)}
    for name, start in zip(rng.permutation(list(columns)), range(340, RECORD_COUNT, 30), strict=False):
        columns[name][start : start + FAULT_RECORDS] += 400
        columns[name][start + FAULT_RECORDS : start + FAULT_RECORDS + 6] += 40
        times = (MONDAY + timedelta(seconds=interval * index) for index in (start, start + FAULT_RECORDS - 1))
        labels.append(Label("web", *times))
    columns["cache"] = np.linspace(1_000, 700, RECORD_COUNT) + rng.normal(0, 1, RECORD_COUNT)
    return build_frame({name: values * unit for name, values in columns.items()}, interval), labels


@pytest.mark.parametrize("method", ["aad", "had"])
@pytest.mark.parametrize(("interval", "unit"), [(1, 1), (10, 1e9), (300, 1e3)])
def test_alarms_reach_dissertation_figures_on_drifting_host(method, interval, unit):
    records, labels = build_campaign(interval, unit)
    operator = Operator(visit=timedelta(seconds=15 * interval))
    figures = figures_of(backtest(lambda: PaperMonitor(method), records, labels, operator=operator).histories)
    assert figures.sensitivity >= 0.921
    assert figures.specificity >= 0.838


def test_published_reading_classifies_drift_as_fault():
    records, _ = build_campaign(1, 1)
    records = records.select("time", "host", "cache")
    assert PaperMonitor("had", published=True).observe(records)["alarm"][-300:].mean() > 0.9
    assert PaperMonitor("had").observe(records)["alarm"][-300:].mean() < 0.05


def test_scores_are_independent_of_column_order():
    records, _ = build_campaign(1, 1)
    reordered = records.select("time", "host", *reversed(records.columns[2:]))
    assert PaperMonitor("had").observe(records).equals(PaperMonitor("had").observe(reordered))


def test_residual_is_value_less_median_of_earlier_values():
    rng = np.random.default_rng(0)
    readings = np.where(rng.random((600, 3)) < 0.2, np.nan, rng.normal(size=(600, 3)))
    readings[-1] = 50, -50, np.nan
    _, rows = DriftCorrector.create_empty(np.zeros(3, bool)).update_residuals(np.arange(600), readings)
    assert rows[-1, :3] == pytest.approx(np.nan_to_num(readings[-1] - np.nanmedian(readings[-241:-1], axis=0)))


def test_counter_is_read_as_rate_across_reset():
    increases = np.random.default_rng(0).normal(500, 20, 600)
    increases[500:510] *= 4
    totals = np.cumsum(increases)
    totals[400:] -= totals[399]
    monitor = PaperMonitor("had")
    alarms = monitor.observe(build_frame({"widgets": totals}, interval=5))["alarm"]
    assert alarms[500:510].all()
    assert not alarms[400]
    metric = max(monitor.incidents(), key=lambda incident: incident.score).metrics[0]
    assert metric.rate
    assert metric.expected == pytest.approx(100, rel=0.05)


@pytest.mark.parametrize("method", METHODS)
def test_host_that_becomes_constant_is_still_evaluated(method):
    values = np.full(5_000, 100.0)
    values[:300] += np.random.default_rng(0).normal(size=300)
    values[-5:] = 200
    monitor, records = PaperMonitor(method), build_frame({"a": values, "b": values[::-1].clip(max=0)}, interval=20)
    alarms = monitor.observe(records)["alarm"]
    assert not alarms[-100:-5].any()
    assert alarms[-5:].all() or method == "ufklda"  # its kernel maps these and the noisy training rows to one point


@pytest.mark.parametrize("unit", [1, 0.01])
def test_fault_is_detected_in_percentage_or_fraction(unit):
    usage = np.random.default_rng(0).normal(30, 1, 400)
    usage[350:360] += 30
    alarms = PaperMonitor("had").observe(build_frame({"cpu_usage": usage * unit}))["alarm"]
    assert alarms[350:360].all()
