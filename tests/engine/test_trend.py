"""Steady drifts, and the changes that resemble them."""

import numpy as np
import pytest
from scipy.stats import trim_mean

from oddhost.engine import parameters as params
from oddhost.engine.features.trend import CHECK_BINS, SEGMENTATIONS
from tests.engine.synthetic import DAY, HOST_PROFILES, HostProfile, SyntheticHost, get_start_hours, parametrize_profiles


def get_gradual_incidents(monitor):
    return [incident for incident in monitor.incidents() if any(metric.gradual for metric in incident.metrics)]


def generate_level(host, level=50, noise=0.004):
    return level * (1 + noise * host.generate_noise())


def find_first_drift(bin_means):
    """The slow twin: return the quarter hour at which a drift is first found, with its first and last level."""
    daily_means = trim_mean(bin_means.reshape(-1, 96), 0.25, axis=1)
    for end in range(CHECK_BINS, len(bin_means), CHECK_BINS):
        for segment_bins, min_count in SEGMENTATIONS:
            is_daily, day = segment_bins >= 96, (end - 1) // 96
            if is_daily and end % 96:
                continue
            series = np.repeat(daily_means, 96) if is_daily else bin_means
            ends = range(end, 0, -segment_bins)[: (35 if is_daily else 6) * 96 // segment_bins]
            levels = np.array([series[max(last - segment_bins, 0) : last].mean() for last in ends])  # the latest first
            steps, scores = -np.diff(levels), {}
            for count in range(2, len(levels)):
                if steps[:count].sum() ** 2 <= (steps[:count] ** 2).sum():
                    break
                if count >= min_count:
                    t_statistic = steps[:count].mean() / steps[:count].std(ddof=1) * np.sqrt(count)
                    scores[count] = (count - 1.5) * np.log(1 + t_statistic**2 / (count - 1))
            if max(scores.values(), default=0) <= (params.TREND_MIN_SCORE if is_daily else params.TREND_STRICT_SCORE):
                continue
            count = max(scores, key=scores.get)
            change, slopes = levels[0] - levels[count], steps / steps[:count].mean()
            last_slope, middle_slope = slopes[: count // 3 * 2].reshape(2, -1).mean(axis=1)
            is_weekly = count * segment_bins < 672 and day >= 7 and (levels[0] - daily_means[day - 7]) / change < 0.5
            min_fraction = 1 - params.TREND_MAX_SLOWDOWN * np.mean(slopes[:count] ** 2)
            is_steady = last_slope >= min_fraction * max(middle_slope, 1) and not is_weekly
            if is_steady and abs(change) > params.TREND_MIN_FRACTION * levels[count]:
                return end, levels[count], levels[0]
    raise AssertionError("the series has no drift")


@pytest.mark.parametrize(("daily_change", "amplitude"), [(5, 0), (0.6, 0), (0.5, 5), (-0.4, 5), (0.15, 0), (0.07, 0)])
def test_first_drift_matches_slow_twin(daily_change, amplitude):
    host = SyntheticHost(HostProfile(7, 300, 0, 1), 36)
    values = generate_level(host) + amplitude * host.generate_daily_cycle() + daily_change * host.hours / DAY
    host.columns["source"] = values
    end, first_level, last_level = find_first_drift(values.reshape(-1, 3).mean(axis=1))
    assert get_gradual_incidents(host.scan(end / 4)) == []
    (incident,) = get_gradual_incidents(host.scan(end / 4 + 0.2))
    assert (incident.metrics[0].expected, incident.metrics[0].actual) == pytest.approx((first_level, last_level))


@parametrize_profiles
@pytest.mark.parametrize(
    ("name", "daily_fraction", "amplitude", "days"),
    [("heap_used_bytes", 0.04, 0, 2), ("q4", 0.3, 0, 2), ("q4", 0.01, 0.2, 16), ("process_rss", 0.002, 0, 30)],
)
def test_drift_is_one_gradual_incident(profile, name, daily_fraction, amplitude, days):
    host = SyntheticHost(profile, 3 + days)
    growth = daily_fraction * np.clip(host.hours / DAY - 3, 0, None)
    unit = profile.unit if name == "q4" else 1e8
    host.columns[name] = unit * (generate_level(host) + 50 * (growth + amplitude * host.generate_daily_cycle()))
    *onset, incident = host.scan().incidents()
    assert len(onset) <= (daily_fraction > 0.1)  # the bend into a steep ramp may be a brief anomaly of its own
    metric = incident.metrics[0]
    assert (metric.name, metric.gradual, metric.actual > metric.expected) == (name, True, True)


@parametrize_profiles
@pytest.mark.parametrize("start", [0, 5])
def test_ramp_to_capacity_is_one_drift_and_one_forecast(profile, start):
    host = SyntheticHost(profile, start + 14)
    host.columns["memory.%memused"] = (
        generate_level(host, 30, 0.01) + 69 * np.clip(host.hours / DAY - start, 0, 14) / 14
    )
    drift, forecast = host.scan().incidents()
    assert (drift.metrics[0].name, drift.metrics[0].gradual, forecast.kind) == ("memory.%memused", True, "forecast")


@pytest.mark.parametrize("profile", HOST_PROFILES[:2], ids=str)
def test_fault_on_a_drifting_metric_is_found(profile):
    host = SyntheticHost(profile, 14)
    host.columns["q4"] = generate_level(host) + host.hours / DAY + 15 * host.get_mask(300, 1)
    assert get_start_hours(host.scan().incidents())[1:] == pytest.approx([300], abs=0.2)


@parametrize_profiles
def test_steps_cycles_plateaus_and_harmless_growth_are_no_drift(profile):
    host = SyntheticHost(profile, 30)
    days, requests = host.hours / DAY, (1 + 0.02 * host.hours / DAY) * (1 + 0.3 * host.generate_daily_cycle())
    host.columns |= {
        "step": generate_level(host) + 20 * (days > 9.4),
        "weekend": generate_level(host) - 20 * (days % 7 >= 5),
        "daily_sawtooth": generate_level(host) + 20 * (days % 1),
        "cache": generate_level(host) + 30 * (1 - np.exp(-np.clip(days - 4, 0, None))),
        "memory_used_bytes": 1e8 * (generate_level(host) - days),
        "net[eth0].rxkB/s": generate_level(host, 2) + 2.5 * days / 7,
        "http_requests/s": generate_level(host) * requests,
        "cpu.%user": generate_level(host, 20) * requests,
    }
    assert [incident.metrics[0].name for incident in get_gradual_incidents(host.scan())] == []


def test_random_walks_are_rarely_drifts():
    host = SyntheticHost(HostProfile(8, 600, 0, 1), 30)
    host.columns = {f"w{index}": 100 + 0.3 * np.cumsum(host.generate_noise()) for index in range(20)}
    assert len(get_gradual_incidents(host.scan())) <= 4  # in 600 days of a metric


@parametrize_profiles
def test_leak_after_restart_is_reported_again(profile):
    host = SyntheticHost(profile, 24)
    leak_hours = np.clip(host.hours - 100, 0, None) * (host.hours < 300) + np.clip(host.hours - 400, 0, None)
    host.columns["heap_used_bytes"] = 1e8 * (generate_level(host) + 1.5 * leak_hours / DAY)
    first, second = get_start_hours(get_gradual_incidents(host.scan()))
    assert 100 < first < 300 < 400 < second
