"""The compiled main loop against its reference implementation, record by record."""

from dataclasses import astuple
from datetime import timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from oddhost import Monitor
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.engine import parameters as params
from oddhost.engine.batch import RecordBatch
from oddhost.engine.features.findings import DRIFT, EXCESS_COST
from oddhost.engine.incidents.history import RECENT_RECORDS
from tests.engine import reference
from tests.engine.synthetic import DAY, MINUTE, MONDAY, HostProfile, SyntheticHost, give_verdict, to_datetime

TOLERANCE = 2e-5
"""The largest error: relative for values above 1, and absolute below.

The reference computes in float64. The engine stores profiles, blocks and features in float32, with a relative error
of 6e-8. Residuals are differences of values some ten times their size, and the evidence is the root of a difference
of squares, so that error grows: to 2e-6 at most in these scenarios. The rest is a margin for processors on which the
engine's sums are ordered differently.
"""


def assert_close(actual, expected, description):
    error = abs(actual - expected) / max(abs(expected), 1)
    assert error <= TOLERANCE, f"{description}: the engine has {actual}, the reference {expected}"


def copy_finding(state):
    return reference.Finding(state.kind, state.size, state.actual, state.expected)


class Comparison:
    """Feeds a synthetic host to the engine and to the reference, and asserts after each record that they agree."""

    def __init__(self, host, start=MONDAY, **settings):
        self.host, self.monitor = host, Monitor(**settings)
        engine, settings = self.monitor.engine, self.monitor.engine.settings
        engine.add_host(host.host)
        self.detector = engine._get_detector(host.host)
        self.reference = reference.ReferenceDetector(
            settings.knowledge.about, ZoneInfo(settings.timezone or "UTC"), settings.threshold_multiplier, settings.mute
        )
        times_us = np.round(start.timestamp() + host.hours * 3600).astype(np.int64) * MICROSECONDS_PER_SECOND
        values = np.column_stack(list(host.columns.values()))
        self.batch = RecordBatch.from_arrays(tuple(host.columns), times_us, values, settings.timezone)
        self.next_row, self.results, self.confirmed_ranges = 0, {}, {}

    def run_until(self, end=np.inf):
        """Compare the remaining records before the hour `end`."""
        while self.next_row < len(self.host.hours) and self.host.hours[self.next_row] < end - 1e-9:
            self.compare_record(self.next_row)
            self.next_row += 1
        return self

    def get_results(self, start=0, end=np.inf):
        """Return the reference's results from the hour `start` to before the hour `end`."""
        return [result for hour, result in self.results.items() if start - 1e-9 <= hour < end - 1e-9]

    def get_features(self, name, start=0, end=np.inf):
        return [result.features[name] for result in self.get_results(start, end)]

    def has_alarm(self, start, end):
        return any(result.is_alarm_open for result in self.get_results(start, end))

    def give_verdict(self, span, anomalous):
        """Label `span` when it has ended, and pass on to the reference what that does to an open incident."""
        self.run_until(span[1])
        was_open = self.detector.host.alarm.is_open
        verdict_id = give_verdict(self.monitor, span, anomalous)
        if anomalous:
            self.confirmed_ranges[verdict_id] = to_datetime(span[0]).timestamp(), to_datetime(span[1]).timestamp() - 1
        elif was_open:
            names = [name for name, state in self.get_metric_states().items() if state.baseline.is_rebaselined]
            self.reference.dismiss_incident(names)
        return verdict_id

    def withdraw_confirmation(self, verdict_id):
        self.monitor.withdraw(verdict_id)
        del self.confirmed_ranges[verdict_id]

    def get_metric_states(self):
        registry = self.detector.registry
        return {name: registry.get_state(index) for index, name in enumerate(registry.names)}

    def copy_models(self, metric_states):
        detector, state = self.detector, self.detector.host
        svdd = detector.svdd
        return reference.Models(
            reference.Svdd(svdd.support_vectors, svdd.weights, svdd.gamma, state.svdd.sample_period),
            reference.Classifier(**detector.classifier._asdict()),
            detector.suppression_rules,
            state.calendar.disabled_bins.copy(),
            state.calendar.normal_days.copy(),
            {name: metric.baseline.confirmed_direction for name, metric in metric_states.items()},
            list(self.confirmed_ranges.values()),
            state.threshold.dismissal_factor,
        )

    def process_in_engine(self, row):
        """Return the reference's inputs: the models before the record, and the findings during it."""
        states = self.get_metric_states()
        models, findings = self.copy_models(states), {}
        unexpired = {
            name: copy_finding(state.finding) for name, state in states.items() if state.finding.records_left > 1
        }
        self.monitor.engine.process(self.host.host, self.batch, np.array([row]))
        for name, state in self.get_metric_states().items():
            after = copy_finding(state.finding)
            before = unexpired.get(name, reference.Finding()) if after.kind == EXCESS_COST else after
            findings[name] = reference.Findings(before, after, state.trend.max_lag)
        return models, findings

    def compare_record(self, row):
        batch, state, hour = self.batch, self.detector.host, self.host.hours[row]
        time = int(batch.times_us[row]) / MICROSECONDS_PER_SECOND
        readings = dict(zip(batch.names, batch.values[row].tolist(), strict=True))
        refit_at, location = state.svdd.refit_at, f"at row {row}, hour {hour:.3f}"
        result = self.reference.process_record(time, readings, *self.process_in_engine(row))

        assert state.clock.stale_count == self.reference.stale_count, location
        assert np.isfinite(batch.scores[row]) == (result is not None and result.is_warm), location
        if result is None:
            return
        self.results[hour] = result
        history_row = (state.clock.record_count - 1) % RECENT_RECORDS
        score = batch.scores[row] if result.is_warm else float(state.history.scores[history_row])
        assert_close(score, result.score, f"score {location}")
        assert_close(float(state.history.alert_ratios[history_row]), result.alert_ratio, f"alert ratio {location}")
        assert batch.alarms[row] == result.is_alarm_open, location
        assert state.alarm.is_open == self.reference.alarm.is_open, location
        assert_close(state.clock.interval, self.reference.clock.interval, f"interval {location}")
        assert_close(state.threshold.value, self.reference.threshold.value, f"threshold {location}")
        assert_close(state.threshold.joint_value, self.reference.threshold.joint_value, f"joint threshold {location}")
        assert state.baseline.held_at == self.reference.held_at, location
        assert state.alarm.is_level_accepted == self.reference.alarm.is_level_accepted, location
        has_reversion = any(metric.has_reverted for metric in result.features.values())
        assert state.baseline.has_reversion == has_reversion, location
        invalid_count = sum(metric.invalid_count for metric in self.reference.metrics.values())
        assert state.validity.invalid_value_count == invalid_count, location
        if result.is_alarm_open:
            self.compare_attribution(location)
        if state.svdd.refit_at == refit_at:
            assert state.svdd.sample_count == len(self.reference.svdd_samples), location
        else:
            self.compare_svdd_samples(location)
            self.reference.svdd_samples.clear()

    def compare_svdd_samples(self, location):
        for actual, expected in zip(self.detector.svdd.new_samples.tolist(), self.reference.svdd_samples, strict=False):
            for actual_residual, expected_residual in zip(actual, expected, strict=False):  # without newer metrics
                assert_close(actual_residual, expected_residual, f"SVDD sample {location}")

    def compare_attribution(self, location):
        totals, expected = self.detector.host.attribution, self.reference.attribution
        assert_close(totals.max_score, expected.max_score, f"max_score {location}")
        assert totals.critical_record_count == expected.critical_record_count, location
        for name, state in self.get_metric_states().items():
            actual, furthest = state.attribution, expected.furthest_values.get(name)
            assert_close(actual.contribution, expected.contributions[name], f"contribution of {name} {location}")
            assert_close(actual.total_weight, expected.total_weights[name], f"total_weight of {name} {location}")
            if furthest is None:
                assert_close(actual.max_distance, 0, f"max_distance of {name} {location}")
            else:
                values = (actual.max_distance, actual.actual, actual.expected, actual.finding_kind)
                assert values == pytest.approx(
                    astuple(furthest), rel=TOLERANCE, abs=TOLERANCE * state.scale.sustained_scale
                ), f"furthest value of {name} {location}"


def remove_records(host, start, duration):
    is_kept = ~host.get_mask(start, duration)
    host.hours = host.hours[is_kept]
    host.columns = {name: values[is_kept] for name, values in host.columns.items()}


def test_spikes_and_faults_on_a_host_with_many_metrics():
    host = SyntheticHost(HostProfile(1, 60, 24, 1e9, 0.5), days=0.38)
    early_fault = host.inject_offset("m1", 2.5, 20 * MINUTE, 60)
    spike = host.inject_offset("m2", 7, MINUTE, 1e4)
    shared_fault = host.inject_offset(" ".join(list(host.columns)[:20]), 8.5, 15 * MINUTE, -5)
    comparison = Comparison(host).run_until()

    assert [result.is_warm for result in comparison.get_results()].index(True) == params.WARM_UP_RECORDS
    assert all(comparison.has_alarm(*span) for span in (early_fault, spike, shared_fault))
    onset, metrics = comparison.get_results(*shared_fault)[0], comparison.reference.metrics
    assert onset.alert_ratio > onset.magnitude_ratio  # the joint evidence
    assert metrics["m2"].scale.spike_variance > 2 * metrics["m23"].scale.spike_variance
    assert len(comparison.detector.svdd.weights) > 1


def test_early_resolution_at_a_short_interval():
    host = SyntheticHost(HostProfile(2, 2, 3, 1e-4), days=1500 * 2 / 86400)
    to_hours = host.records_to_hours
    contiguous = host.inject_offset("m0", to_hours(500), to_hours(20), 60)
    long_contiguous = host.inject_offset("m2", to_hours(700), to_hours(90), 60)
    bursts = [host.inject_offset("m1", to_hours(1000 + 16 * index), to_hours(10), 60) for index in range(4)]
    host.inject_offset("m2", to_hours(1200), to_hours(200), 60)
    comparison = Comparison(host).run_until()

    def count_alarms_after(span):
        return sum(result.is_alarm_open for result in comparison.get_results(span[1], span[1] + to_hours(50)))

    assert [result.is_warm for result in comparison.get_results()].index(True) == params.WARM_UP_SECONDS // 2
    assert 0 < count_alarms_after(contiguous) < count_alarms_after(long_contiguous) < count_alarms_after(bursts[-1])


def test_counters_and_invalid_readings():
    host = SyntheticHost(HostProfile(3, 120, 2, 1), days=1.5)
    columns, counter = host.columns, "node_network_receive_bytes_total"
    columns[counter] = np.cumsum(1e6 * host.generate_metric())
    columns[counter][400:] -= columns[counter][399]  # a reset
    columns[counter][500] = 0.99 * columns[counter][499]  # a step back
    columns[counter][600] = -1
    columns["inferred"] = np.cumsum(host.generate_metric())
    columns["inferred"][700:] = host.generate_metric()[700:]
    columns["late"] = np.where(host.hours < 10, np.nan, host.generate_metric())
    columns["m0"][[300, 310, 320]] = 1.8e19, 1e35, np.inf
    fault = host.inject_offset("m1", 28, 2, 30)
    columns["m1"][host.rng.random(len(host.hours)) < 0.1] = np.nan
    columns["m1"][host.get_mask(28.5, 0.5)] = np.nan
    host.hours[200], host.hours[210] = host.hours[199], host.hours[205]
    comparison = Comparison(host).run_until(20)
    metrics = comparison.reference.metrics
    assert metrics["inferred"].preprocessor.is_rate
    comparison.run_until()

    assert not metrics["inferred"].preprocessor.is_rate
    assert comparison.reference.stale_count == 2
    assert (metrics["m0"].invalid_count, metrics[counter].invalid_count) == (2, 1)
    assert sum(np.isnan(features.actual) for features in comparison.get_features(counter)) == 5
    assert metrics["late"].is_warm
    assert comparison.has_alarm(*fault)
    missing = comparison.get_features("m1", 28.5, 29)
    assert (missing[0].is_evaluated, missing[-1].is_evaluated) == (True, False)


def test_constant_integer_benign_muted_and_vanishing_metrics():
    host = SyntheticHost(HostProfile(4, 300, 2, 1), days=4)
    columns = host.columns
    columns["constant"] = np.where(host.get_mask(30, 1), 7.25, 0.5)
    columns["early_move"] = np.where(host.get_mask(1, 0.1), 7.25, 0.5)
    columns["rounded"] = np.round(host.generate_metric()) + 0.5 * (host.hours > 50)
    columns["events"] = host.rng.poisson(0.3, len(host.hours)).astype(float)
    columns["errors"] = host.generate_metric()
    columns["mem_available_bytes"] = 1e6 * host.generate_metric()
    benign, muted = host.inject_offset("errors", 40, 6, -20), host.inject_offset("m1", 60, 20, 40)
    columns["mem_available_bytes"][host.get_mask(55, 1)] -= 5e7
    columns["m0"][host.get_mask(85, 1)] = 0
    comparison = Comparison(host, mute="m1").run_until()

    assert not any(features.is_evaluated for features in comparison.get_features("constant", 0, 30))
    assert comparison.has_alarm(30, 31)
    assert comparison.get_features("early_move", 20, 21)[0].is_evaluated
    assert min(features.sustained for features in comparison.get_features("errors", *benign)) == -2
    assert min(features.medium for features in comparison.get_features("mem_available_bytes", 55, 56)) == -2
    assert comparison.reference.metrics["m1"].baseline.accepted_shift > 0
    assert not comparison.has_alarm(*muted)
    assert comparison.has_alarm(85, 86)


def test_nightly_job_weekend_and_leak_across_a_clock_change():
    """Berlin's clocks go back on day 13. The nightly job and the weekend follow local time."""
    host = SyntheticHost(HostProfile(5, 900, 3, 1e3), days=20)
    start, zone = MONDAY + timedelta(weeks=32), ZoneInfo("Europe/Berlin")
    local_times = [(start + timedelta(hours=hour)).astimezone(zone) for hour in host.hours]
    is_job = np.array([time.hour == 4 and time.minute < 30 for time in local_times]) & (host.hours > 3 * DAY)
    is_weekend = np.array([time.weekday() == 5 and 10 <= time.hour < 16 for time in local_times])
    host.columns["m0"] += is_job * host.sigma * host.rng.uniform(30, 45, len(host.hours))
    host.columns["m1"] -= is_weekend * 20 * host.sigma
    host.columns["m2"] += np.maximum(host.hours / DAY - 7, 0) * host.sigma
    comparison = Comparison(host, start, timezone=zone.key).run_until()

    assert local_times[0].utcoffset() != local_times[-1].utcoffset()
    alarms = np.array([result.is_alarm_open for result in comparison.get_results()])
    assert alarms[is_job & (host.hours < 4 * DAY)].any()
    assert not alarms[is_job & (host.hours > 17 * DAY)].any()
    assert [comparison.has_alarm(day * DAY + 8, day * DAY + 16) for day in (5, 12, 19)] == [True, True, False]
    incidents = comparison.monitor.incidents()
    assert [metric.name for incident in incidents for metric in incident.metrics if metric.gradual] == ["m2"]


def test_acceptance_of_a_level_and_gaps_in_the_data():
    host = SyntheticHost(HostProfile(6, 900, 2, 1), days=23)
    host.inject_offset("m0", 4 * DAY, 30 * DAY, 25)
    faint = host.inject_offset("m1", 6 * DAY, 8, 12)
    remove_records(host, 4 * DAY + 3, 5)
    remove_records(host, 12 * DAY + 10, 8 * DAY)
    comparison = Comparison(host, sensitivity=0.3).run_until(20 * DAY + 11)
    assert comparison.reference.metrics["m0"].seasonality.profile_days == 0
    comparison.run_until()

    opening = next(result for result in comparison.get_results(*faint) if result.is_alarm_open)
    assert opening.features["m1"].is_frozen_long
    (incident,) = [incident for incident in comparison.monitor.incidents() if incident.ending == "accepted"]
    assert incident.end - incident.start > timedelta(seconds=params.FREEZE_MAX_DURATION, hours=3)
    assert comparison.reference.metrics["m0"].seasonality.profile_days > 0


def test_eviction_of_old_history_at_an_hourly_interval():
    host = SyntheticHost(HostProfile(11, 3600, 1, 1), days=48)
    host.columns["m0"] += host.hours / DAY * host.sigma
    comparison = Comparison(host).run_until()

    scale = comparison.reference.metrics["m0"].scale
    assert len(host.hours) > scale.block_length * (scale.blocks.maxlen + 1)
    threshold = comparison.reference.threshold
    assert len(host.hours) > threshold.window_length * (threshold.peaks.maxlen + 1)
    assert any(features.finding.kind == DRIFT for features in comparison.get_features("m0"))


def test_symptom_and_worsening_level_delay_acceptance():
    """The interval does not divide `HOLD_DELAY`, because rounding decides a tie with it in the engine."""
    host = SyntheticHost(HostProfile(12, 840, 2, 1), days=11.5)
    host.columns["http_latency_ms"] = host.generate_metric()
    _, recovery = host.inject_offset("http_latency_ms", 80, 3 * DAY, 200)
    host.inject_offset("m0", 80, np.inf, 30)
    ramp_start, ramp_end = 200, 240
    host.columns["m1"] += host.sigma * np.interp(host.hours, [ramp_start, ramp_end], [30, 70], left=0)
    comparison = Comparison(host).run_until(recovery)
    assert comparison.reference.metrics["m0"].is_in_fault()
    assert any(day.is_excluded.all() for day in comparison.reference.metrics["m0"].seasonality.days.values())
    comparison.run_until(ramp_end)
    assert comparison.reference.metrics["m1"].is_frozen_for(params.FREEZE_MAX_DURATION)
    comparison.run_until()

    assert [incident.ending for incident in comparison.monitor.incidents()] == ["accepted", "accepted"]


def test_new_fault_supersedes_a_held_incident():
    host = SyntheticHost(HostProfile(15, 840, 2, 1), days=6)
    host.columns["http_latency_ms"] = host.generate_metric()
    host.inject_offset("http_latency_ms", 80, np.inf, 200)
    host.inject_offset("m0", 120, 4, 60)
    comparison = Comparison(host).run_until()

    assert comparison.reference.attribution.is_successor
    assert comparison.reference.attribution.includes_metric("m0")
    assert [incident.ending for incident in comparison.monitor.incidents()].count("superseded") == 1


def test_scheduled_excursion_is_quiet_until_it_is_confirmed():
    host = SyntheticHost(HostProfile(13, 900, 1, 1), days=9.5)
    sizes = [50, 52, 48, 50, 80, 50, 50]
    jobs = [host.inject_offset("m0", 50 + 29 * index, 0.5, size) for index, size in enumerate(sizes)]
    *learned, quiet, larger, confirmed, repeated = jobs
    comparison = Comparison(host)
    comparison.give_verdict(confirmed, anomalous=True)
    comparison.run_until()

    assert all(comparison.has_alarm(*span) for span in (*learned, repeated))
    assert not comparison.has_alarm(*quiet)
    result = comparison.get_results(*quiet)[-1]
    assert result.novelty.scheduled < result.novelty.frequent == 1 < result.magnitude_ratio
    assert 0 < comparison.get_results(*larger)[-1].novelty.scheduled < 1


def test_frequent_excursion_is_quiet():
    host = SyntheticHost(HostProfile(14, 900, 1, 1), days=7.2)
    # The gaps match no schedule, and are long enough that no two excursions merge.
    starts = 138 + np.cumsum([3.75, 2.75, 3.25, 3.5, 4.0, 3.25, 4.0, 4.25])
    *learned, quiet = [host.inject_offset("m0", start, 0.5, 50) for start in starts]
    comparison = Comparison(host).run_until()

    assert all(comparison.has_alarm(*span) for span in learned)
    assert not comparison.has_alarm(*quiet)
    result = comparison.get_results(*quiet)[-1]
    assert result.novelty.frequent < result.novelty.scheduled == 1 < result.magnitude_ratio


def test_volatile_host():
    host = SyntheticHost(HostProfile(7, 120, 3, 1, 0.8), days=2.5)
    for start in np.arange(0.5, 2.5 * DAY, 1.3):
        name = f"m{host.rng.integers(3)}"
        host.inject_offset(name, start, host.rng.exponential(0.15), host.rng.lognormal(2.8, 0.8))
    fault = host.inject_offset("m0", 2 * DAY, 3, 400)
    comparison = Comparison(host, sensitivity=6).run_until()

    threshold = comparison.reference.threshold
    assert threshold.volatility > params.VOLATILE_HOST
    assert threshold.freeze_threshold > params.CALM_FREEZE_THRESHOLD + 1
    assert threshold.window_length > params.FIRST_PEAK_WINDOW
    assert comparison.has_alarm(*fault)


def test_confirmed_faults_train_the_classifier():
    host = SyntheticHost(HostProfile(8, 300, 4, 1), days=5.2)
    confirmed = [host.inject_offset("m0 m1", start, 1, 8) for start in (74, 82, 90)]
    faint = host.inject_offset("m0 m1", 101, 1, 6)
    host.inject_offset("m0 m1", 122, 1, 8)  # the verdicts are withdrawn during this fault
    job_hours = (23, 23.25, 23, 23.5, 23.75)  # varied, so that the job enters the tolerances but not the profile
    jobs = [host.inject_offset("m3", day * DAY + hour, 0.25, 20) for day, hour in enumerate(job_hours)]
    comparison = Comparison(host)
    verdict_ids = [comparison.give_verdict(span, anomalous=True) for span in (*confirmed, jobs[3])]
    comparison.run_until(122.5)
    assert comparison.get_results()[-1].classifier_score > 0
    for verdict_id in verdict_ids:
        comparison.withdraw_confirmation(verdict_id)
    comparison.run_until()

    assert any(result.raw_ratio < 1 <= result.alert_ratio for result in comparison.get_results(*faint))
    assert not comparison.has_alarm(*jobs[3])
    assert comparison.get_results(*jobs[4])[-1].raw_ratio > 1  # the verdict disabled the tolerance
    assert not any(result.classifier_score for result in comparison.get_results(122.5))


def test_dismissals_suppress_their_patterns():
    host = SyntheticHost(HostProfile(9, 600, 5, 1), days=11)
    first, second = host.inject_offset("m0 m1 m2", 76, 1, 15), host.inject_offset("m3", 86, 4, -15)
    repeated, larger = host.inject_offset("m0 m1 m2", 103, 1, 15), host.inject_offset("m0 m1 m2", 128, 1, 60)
    unrelated = host.inject_offset("m4", 140, 1, 15)
    for start, name in ((160, "m3"), (160.7, "m0 m1 m2"), (185, "m0 m1 m2"), (185.7, "m3")):
        host.inject_offset(name, start, 0.5, -15 if name == "m3" else 15)
    next_week = host.inject_offset("m3", second[0] + 7 * DAY, 4, -15)
    comparison = Comparison(host)
    for start, end in (first, second):
        comparison.give_verdict((start, end + 2), anomalous=False)
    comparison.run_until()

    assert len(comparison.detector.suppression_rules) == 2
    assert all(comparison.has_alarm(*span) for span in (first, second, larger, unrelated))
    assert not comparison.has_alarm(*repeated)
    assert max(result.raw_ratio for result in comparison.get_results(*repeated)) > 1
    assert min(result.unsuppressed_fraction for result in comparison.get_results(*larger)) < 1
    assert max(result.raw_ratio for result in comparison.get_results(*next_week)) < 1  # the weekly tolerance


def test_frequent_dismissals_raise_the_thresholds():
    host = SyntheticHost(HostProfile(16, 900, 3, 1), days=5)
    dismissed = [host.inject_offset("m0", start, 1, 60) for start in (76, 86)]
    host.inject_offset("m1", 100, 6, 12)
    fault = host.inject_offset("m2", 112, 1, 100)
    comparison = Comparison(host, sensitivity=1)
    for start, end in dismissed:
        comparison.give_verdict((start, end + 2), anomalous=False)
    comparison.run_until()

    assert comparison.reference.threshold_multiplier == 2 * comparison.reference.sensitivity_multiplier
    assert comparison.has_alarm(*fault)


def test_dismissals_of_open_incidents_rebaseline():
    host = SyntheticHost(HostProfile(10, 300, 3, 1), days=5.4)
    host.inject_offset("m2", 16, 10, 300)  # the first profile arrives during this freeze
    host.inject_offset("m0", 80, 10 * DAY, 30)
    host.columns["m0"] += (host.hours >= 80) * 2 * host.sigma * host.generate_noise()
    second_fault = host.inject_offset("m0", 86, 1, 60)
    host.inject_offset("m1", 120, 4, -25)
    comparison = Comparison(host)
    for start in (16, 80, 120):
        comparison.give_verdict((start, start + 1.5), anomalous=False)
    comparison.run_until()

    assert all(features.is_rebaselined for features in comparison.get_features("m2", 23, 25))
    assert all(features.is_rebaselined for features in comparison.get_features("m0", 81.5, 92))
    assert not comparison.has_alarm(81.5, 86)
    assert comparison.has_alarm(*second_fault)
    assert comparison.reference.metrics["m0"].baseline.accepted_shift > 0
    assert any(features.has_reverted for features in comparison.get_features("m1", 124, 126))
