"""Constructed incidents, traces and scores, for cases that a real scan rarely produces."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl

from oddhost.core.incident import HostStatus, Incident, MetricAttribution, Trace
from oddhost.knowledge import Knowledge
from oddhost.report.html_report import render_report
from oddhost.report.timeline import ScoreSummary

START = datetime(2026, 3, 2, tzinfo=UTC)
RECORD_COUNT = 300


def get_time_at_minute(minute):
    return START + timedelta(minutes=minute)


def make_incident(**changes):
    metrics = (MetricAttribution("cpu_load", 97.0, 20.0), MetricAttribution("requests", 5.0, 300.0))
    start, end = get_time_at_minute(150), get_time_at_minute(180)
    return replace(Incident("a1b2c3d4", "web-1", start, end, "critical", "cpu", metrics, 4.2, "recovered"), **changes)


def make_host(name="web-1", **changes):
    last, warm_from = get_time_at_minute(RECORD_COUNT - 1), get_time_at_minute(60)
    return replace(HostStatus(name, START, last, RECORD_COUNT, 2, 60.0, warm_from, 0, 0, 0), **changes)


def make_trace(metric, **changes):
    times = np.datetime64("2026-03-02", "us") + np.arange(RECORD_COUNT) * np.timedelta64(1, "m")
    expected = metric.expected * (1 + 0.1 * np.sin(np.arange(RECORD_COUNT) / 30))
    actual = expected * np.random.default_rng(0).normal(1, 0.05, RECORD_COUNT)
    actual[150:181] = metric.actual
    return replace(Trace(metric.name, metric.rate, times, actual, expected, expected * 0.8, expected * 1.2), **changes)


def make_scores(host_names):
    scores = np.abs(np.random.default_rng(0).normal(0, 0.2, RECORD_COUNT))
    scores[:60], scores[150:181] = np.nan, 4.2
    times = [get_time_at_minute(minute) for minute in range(RECORD_COUNT)]
    frame = pl.DataFrame({"time": times, "score": scores}).fill_nan(None)
    return frame.join(pl.DataFrame({"host": host_names}), how="cross")


def render_page(incidents, hosts):
    def get_traces(incident):
        return [make_trace(metric) for metric in incident.metrics]

    scores = ScoreSummary()
    scores.add(make_scores([status.host for status in hosts]))
    return "".join(render_report(incidents, hosts, get_traces, scores, Knowledge()))
