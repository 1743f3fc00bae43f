"""Gaps, counters, impossible values, and metrics that appear and disappear."""

import numpy as np
import polars as pl
import pytest

from oddhost import Monitor, OddhostError
from oddhost.engine.settings import MAX_METRICS
from tests.engine.synthetic import DAY, HOST_PROFILES, SyntheticHost, get_start_hours, parametrize_profiles, to_datetime


@parametrize_profiles
def test_missing_values_are_not_zero_and_other_metrics_are_scored(profile):
    host = SyntheticHost(profile, 8)
    start, _ = host.inject_offset("m1", 150, host.records_to_hours(20), 20)
    for values in host.columns.values():
        is_missing = host.rng.random(len(values)) < 0.15
        values[is_missing] = host.rng.choice([np.nan, np.inf, -np.inf], is_missing.sum())
    host.columns["m0"][host.get_mask(100, 10)] = np.nan
    frame = host.to_frame().with_columns(pl.col("m2").fill_nan(None), empty=None)
    monitor = Monitor()
    output = monitor.observe(frame.filter(host.rng.random(len(frame)) > 1 / 3))
    assert get_start_hours(monitor.incidents()) == pytest.approx([start], abs=host.records_to_hours(6))
    assert monitor.incidents()[0].metrics[0].name == "m1"
    assert output["score"][130:].is_finite().fill_null(False).all()


@parametrize_profiles
@pytest.mark.parametrize("gap", [5, 30, 20 * DAY])
def test_scoring_resumes_after_gap(profile, gap):
    host = SyntheticHost(profile, 12 + gap / DAY)
    start, _ = host.inject_offset("m1", 8 * DAY + gap + 20, 1, 25)
    monitor = host.scan(8 * DAY)
    assert monitor.observe(host.to_frame(8 * DAY + gap))["score"].null_count() == 0
    assert get_start_hours(monitor.incidents()) == pytest.approx([start], abs=host.records_to_hours(2))


@parametrize_profiles
@pytest.mark.parametrize("name", ["work_total", "odometer"])
def test_counter_becomes_rate_despite_decrease_and_reset(profile, name):
    host = SyntheticHost(profile, 9)
    host.columns["rate"] = host.generate_metric() / profile.unit
    host.columns["rate"][host.get_mask(190, 1)] *= 3
    counter = 1e9 + np.cumsum(host.columns.pop("rate") * profile.interval)
    decrease_row, reboot_row = np.searchsorted(host.hours, [120, 189.5])
    counter[decrease_row] = counter[decrease_row - 1] - 0.01
    counter[reboot_row:] -= counter[reboot_row] - 5
    host.columns[name] = counter
    (incident,) = host.scan().incidents()
    attribution = incident.metrics[0]
    assert (get_start_hours([incident]), attribution.name, attribution.rate) == ([190], name, True)
    assert 2.5 < attribution.actual / attribution.expected < 3.6


@parametrize_profiles
@pytest.mark.parametrize(
    ("name", "level", "impossible_value"), [("io.tps", 40, 3.7e18), ("cpu.%idle", 80, 112), ("m0", 9, 1e300)]
)
def test_impossible_value_is_counted_and_treated_as_missing(profile, name, level, impossible_value):
    host = SyntheticHost(profile, 6)
    host.columns[name] = level + host.generate_noise()
    outputs = []
    for value in (np.nan, impossible_value):
        host.columns[name][[3, len(host.hours) // 2]] = value
        monitor = Monitor()
        outputs.append(monitor.observe(host.to_frame()))
    assert outputs[0].equals(outputs[1])
    assert (monitor.incidents(), monitor.hosts()[0].bad_values) == ([], 2)


@parametrize_profiles
def test_metrics_can_be_added_removed_and_reordered(profile):
    host = SyntheticHost(profile, 12)
    host.columns["new_disk"] = 40 * host.generate_metric()
    spans = [host.inject_offset("m1", 122, 1, 20), host.inject_offset("new_disk", 250, 1, 40 * 20)]
    monitor = Monitor()
    monitor.observe(host.to_frame(0, 120).drop("new_disk"))
    later = host.to_frame(120).drop("m0")
    assert monitor.observe(later.select(reversed(later.columns)))["score"].null_count() == 0
    assert get_start_hours(monitor.incidents()) == pytest.approx(
        [start for start, _ in spans], abs=host.records_to_hours(2)
    )
    assert [incident.metrics[0].name for incident in monitor.incidents()] == ["m1", "new_disk"]


def test_stale_metrics_are_evicted():
    host, monitor = SyntheticHost(HOST_PROFILES[2], 40), Monitor()
    for day in range(40):
        monitor.observe(host.to_frame(day * DAY, (day + 1) * DAY).rename({"m0": f"container{day}"}))
    assert monitor.hosts()[0].metrics <= 13
    assert monitor.incidents() == []


def test_too_many_metrics_are_rejected_before_state_changes():
    frame = pl.DataFrame(np.ones((1, MAX_METRICS + 1))).with_columns(time=to_datetime(0), host=pl.lit("wide"))
    monitor = Monitor()
    with pytest.raises(OddhostError, match="more than 20,000 metrics"):
        monitor.observe(frame)
    assert monitor.hosts() == []


def test_out_of_order_records_are_counted_and_ignored():
    host, reference, monitor = SyntheticHost(HOST_PROFILES[1], 3), Monitor(), Monitor()
    expected = reference.observe(host.to_frame())
    monitor.observe(host.to_frame(0, 50))
    output = monitor.observe(host.to_frame(40))
    assert output["score"][:120].null_count() == monitor.hosts()[0].stale_records == 120
    assert output[120:].equals(expected[600:])


@parametrize_profiles
def test_warm_up_reports_exact_records_needed(profile):
    frame, monitor = SyntheticHost(profile, 2).to_frame(), Monitor()
    assert monitor.observe(frame[:50])["score"].null_count() == 50
    needed = monitor.hosts()[0].records_needed
    assert monitor.observe(frame[50 : 50 + needed])["score"].is_null().to_list() == [True] * (needed - 1) + [False]


def test_observe_accepts_no_rows_and_no_metrics():
    frame, monitor = SyntheticHost(HOST_PROFILES[0], 1).to_frame(), Monitor()
    assert monitor.observe(frame[:0]).columns == ["time", "host", "score", "alarm"]
    assert not monitor.observe(frame.select("time", "host"))["alarm"].any()


@parametrize_profiles
def test_scores_are_invariant_to_unit_and_offset(profile):
    host = SyntheticHost(profile, 5)
    host.inject_offset("m1", 100, 1, 20)
    frame = host.to_frame()
    transformed = frame.with_columns(pl.exclude("time", "host") * 1000 / profile.unit + 1e12)
    original_output, transformed_output = Monitor().observe(frame), Monitor().observe(transformed)
    assert original_output["alarm"].equals(transformed_output["alarm"])
    assert np.allclose(original_output["score"], transformed_output["score"], rtol=0.02, equal_nan=True)


@pytest.mark.parametrize("name", ["sent_total", "octets"])
def test_counter_that_reads_zero_once_raises_no_incident(name):
    host = SyntheticHost(HOST_PROFILES[0], 2)
    host.columns[name] = 1e9 + np.cumsum(100 * host.generate_metric())
    host.columns[name][[1500, 2200]] = 0
    assert host.scan().incidents() == []


@pytest.mark.parametrize("name", ["sent_total", "octets"])
@pytest.mark.parametrize("records_per_wrap", [10, 400])
def test_fault_is_found_in_counter_that_wraps(name, records_per_wrap):
    host = SyntheticHost(HOST_PROFILES[0], 3)
    increases = (1 + 0.03 * host.generate_noise()) * 2**32 / records_per_wrap
    increases[host.get_mask(60, 0.5)] *= 4
    host.columns[name] = np.cumsum(increases) % 2**32
    (incident,) = host.scan().incidents()
    assert (get_start_hours([incident]), incident.metrics[0].rate) == ([60], True)
    assert incident.metrics[0].actual == pytest.approx(4 * incident.metrics[0].expected, rel=0.15)


@pytest.mark.parametrize("name", ["disk_used_bytes", "replication_lag_seconds", "queue_depth"])
def test_level_that_only_rises_stays_a_gauge(name):
    host = SyntheticHost(HOST_PROFILES[0], 3)
    host.columns[name] = 5e9 + np.cumsum(100 * host.generate_metric())
    host.columns[name][host.get_mask(60, 12)] *= 2
    incident = host.scan().incidents()[-1]
    assert (get_start_hours([incident]), incident.metrics[0].name, incident.metrics[0].rate) == ([60], name, False)
