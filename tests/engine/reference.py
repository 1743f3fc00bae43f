"""A slow reference implementation of the engine's main loop, in plain Python and float64.

docs/detection.md explains the method. Start at `ReferenceDetector.process_record`, at the end of this file.

Only constants are imported from the engine. What the engine does between two stops of its loop is not implemented:
fitted models are an input (`Models`), and an expired metric is never replaced. The findings of load, flatline and
drift are an input too (`Findings`), as those components have reference implementations in their own tests. Forecasts of
exhaustion, and the acceptance that they block, are not implemented. The buffers for charts and verdicts, the guards
against overflow and the flushing of subnormal numbers are omitted, as they change no result at ordinary magnitudes.
Times are seconds since the Unix epoch.
"""

import math
import statistics
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import groupby

import numpy as np
from scipy.special import logsumexp

from oddhost.core.time import SECONDS_PER_DAY, SECONDS_PER_HOUR
from oddhost.engine import parameters as params
from oddhost.engine.features.findings import EXCESS_COST, NO_FINDING
from oddhost.engine.features.quantization import MEDIUM, STEPS_PER_DOUBLING, SUSTAINED
from oddhost.engine.features.scale import MAX_BLOCKS
from oddhost.engine.features.seasonality import (
    DAILY_HISTORY_DAYS,
    DAYS_PER_WEEK,
    LOWER,
    PROFILE_BINS,
    TOLERANCE_BINS,
    UPPER,
    WEEKLY_BINS,
    WEEKLY_HISTORY_DAYS,
)
from oddhost.engine.incidents.history import RECENT_RECORDS
from oddhost.engine.scoring.recurrence import MAX_EXCURSIONS
from oddhost.engine.scoring.threshold import MAX_PEAKS

MAX_READING = 1e30
MAX_CODE = 127
ABOVE, BELOW = 1, -1  # a side of the profile, as the sign that makes its extremes maxima
BIN_SECONDS = SECONDS_PER_DAY // PROFILE_BINS
BIN_MIDPOINTS = (np.arange(PROFILE_BINS) + 0.5) * BIN_SECONDS
BINS_PER_TOLERANCE = PROFILE_BINS // TOLERANCE_BINS
WORSENING_PARTS = 4
SCHEDULE_REPEATS = 3
TOP_METRICS = 3


def clip(value, low, high):
    return min(max(value, low), high)


def clip_magnitude(value, limit):
    return clip(value, -limit, limit)


def min_by_magnitude(first, second):
    return first if abs(first) < abs(second) else second


def update_ewma(average, value, alpha):
    return average + alpha * (value - average)


def compute_rms(values):
    return math.sqrt(sum(value**2 for value in values) / max(len(values), 1))


def drop_nan(values):
    return values[~np.isnan(values)]


# Clock


@dataclass
class Clock:
    record_count: int = 0  # without the record in progress
    first_time: float = math.nan
    now: float = -math.inf
    warm_from: float | None = None
    interval: float = 1.0

    def advance_to(self, time):
        elapsed, self.now = time - self.now, time
        if self.record_count == 0:
            self.first_time = time
        elif self.record_count == 1:
            self.interval = elapsed
        else:  # a streaming median: a bounded step towards each sample
            max_factor = 1 + max(2 / self.record_count, params.INTERVAL_MIN_STEP)
            self.interval = clip(elapsed, self.interval / max_factor, self.interval * max_factor)
        is_warm = self.record_count >= params.WARM_UP_RECORDS and time - self.first_time >= params.WARM_UP_SECONDS
        if is_warm and self.warm_from is None:
            self.warm_from = time

    @property
    def adaptive_alpha(self):
        return min(1 - 0.5 ** (self.interval / params.ADAPTIVE_HALF_LIFE), params.FAST_ALPHA)

    @property
    def slow_alpha(self):
        return min(1 - 0.5 ** (self.interval / params.SLOW_HALF_LIFE), params.MEDIUM_ALPHA)

    @property
    def resolve_duration(self):
        shortest, longest = params.RESOLVE_MIN_RECORDS * self.interval, params.RESOLVE_MAX_RECORDS * self.interval
        return clip(params.RESOLVE_DURATION, shortest, longest)


# Thresholds


@dataclass
class Threshold:
    """The magnitude and the joint evidence that open an incident, from their peaks in past windows."""

    value: float = params.INITIAL_THRESHOLD
    joint_value: float = params.INITIAL_JOINT_THRESHOLD
    window: list = field(default_factory=list)  # (magnitude, joint evidence) by record
    window_length: int = params.FIRST_PEAK_WINDOW
    peaks: deque = field(default_factory=lambda: deque(maxlen=MAX_PEAKS))  # their maxima by window

    @property
    def volatility(self):
        return max(self.value / params.VOLATILITY_START, 1)

    @property
    def freeze_threshold(self):
        return params.CALM_FREEZE_THRESHOLD + max(self.value - params.VOLATILITY_START, 0)

    def learn_evidence(self, evidence, held_at, clock):
        (magnitude, _), has_frozen_metric = evidence.measure_excess(), any(evidence.is_frozen)
        is_warm = clock.warm_from is not None
        is_young = not is_warm or clock.now - clock.warm_from < params.YOUNG_HOST_DURATION
        is_anomalous = has_frozen_metric or magnitude >= self.value or evidence.joint >= self.joint_value
        is_early_fault, is_held = is_warm and is_young and is_anomalous, clock.now - held_at < params.HOLD_DELAY - 0.5
        if clock.record_count > params.WARM_UP_RECORDS // 2 and not (is_early_fault or is_held):
            self.window.append((magnitude, evidence.joint))
            if len(self.window) >= self.window_length:
                self.close_window(clock.interval, is_young)

    def close_window(self, interval, is_young):
        self.peaks.append(np.max(self.window, axis=0))
        self.window = []
        if len(self.peaks) >= params.MIN_PEAKS:
            self.estimate_values(self.window_length * interval, is_young)
        full_length = round(params.PEAK_WINDOW / interval)
        if len(self.peaks) == MAX_PEAKS and self.window_length < params.PEAK_WINDOW_REACHED * full_length:
            self.peaks = deque(np.reshape(self.peaks, (-1, 2, 2)).max(axis=1), MAX_PEAKS)
            self.window_length = min(2 * self.window_length, full_length)

    def estimate_values(self, window_duration, is_young):
        magnitude_peaks, joint_peaks = np.transpose(self.peaks)
        growth = max(params.PEAK_WINDOW / window_duration, 1) ** params.PEAK_WINDOW_POWER
        margin = 1 + params.SMALL_SAMPLE_PEAKS / len(self.peaks)

        lower, upper = np.quantile(magnitude_peaks, [0.5, 0.5] if is_young else [0.25, 0.75]).tolist()
        dispersion = math.hypot(upper, params.NOISE_DEVIATION) / math.hypot(lower, params.NOISE_DEVIATION)
        tail_factor = min(dispersion**params.PEAK_DISPERSION_POWER, params.MAX_DISPERSION_FACTOR)
        tail = tail_factor * math.hypot(growth * upper, params.NOISE_DEVIATION)
        self.value = margin * max(tail, params.MIN_THRESHOLD)

        joint_peak = growth * float(np.quantile(joint_peaks, 0.75))
        estimate = params.JOINT_THRESHOLD_GAIN * joint_peak**params.JOINT_THRESHOLD_POWER
        self.joint_value = margin * max(estimate, params.MIN_JOINT_THRESHOLD)


# Preprocessing


@dataclass
class Preprocessor:
    """A metric's readings: whether they are possible, how often they come, and whether they are a counter's."""

    kind: str | None  # "gauge", "counter", or None while it is inferred
    is_rate: bool
    last_read_at: float
    last_reading: float = math.nan
    interval: float = 0.0
    is_fractional: bool = False
    has_stepped_back: bool = False
    rise_count: int = 0
    fall_count: float = 0.0

    def is_impossible(self, reading, metadata):
        is_jump = abs(reading) > params.WRAPPED_JUMP * abs(self.last_reading)
        has_wrapped = is_jump and abs(reading) > params.WRAPPED_READING
        return has_wrapped or abs(reading) > MAX_READING or not metadata.low <= reading <= metadata.high

    def infer_kind(self, reading, is_frozen):
        """Read a metric that only rises as a counter, until it falls repeatedly."""
        has_fallen = reading < self.last_reading
        if self.is_rate:
            self.fall_count = params.COUNTER_FALL_DECAY * self.fall_count + has_fallen
            if self.fall_count >= params.COUNTER_MAX_FALLS:
                self.kind, self.is_rate = "gauge", False
            return
        self.rise_count += reading > self.last_reading
        self.fall_count += has_fallen
        if self.fall_count > params.GAUGE_FALLS:
            self.kind = "gauge"
        elif self.rise_count >= params.COUNTER_RISES_PER_FALL * (1 + self.fall_count) and not is_frozen:
            self.is_rate, self.fall_count = True, 0.0

    def update_interval(self, clock):
        """Learn the time since the last reading, and return how many seconds of it were a gap."""
        elapsed = clock.now - self.last_read_at
        gap = max(elapsed - params.GAP_INTERVALS * self.interval, 0)
        elapsed = min(elapsed, params.GAP_INTERVALS * max(self.interval, clock.interval))
        self.interval = update_ewma(self.interval, elapsed, params.METRIC_INTERVAL_ALPHA)
        return gap

    def convert_reading(self, reading, now):
        """Return a gauge's reading, a counter's increase per second, or NaN."""
        previous, elapsed = self.last_reading, now - self.last_read_at
        self.last_reading, self.last_read_at = reading, now
        if not self.is_rate:
            return reading
        is_usable = reading >= previous and not self.has_stepped_back
        self.has_stepped_back = params.COUNTER_RESET_FRACTION * previous < reading < previous
        return (reading - previous) / elapsed if is_usable else math.nan


# Seasonality


@dataclass
class DayHistory:
    """One local day of a metric, by bin, with NaN where there was no data. Extremes are multiplied by their side."""

    means: np.ndarray = field(default_factory=lambda: np.full(PROFILE_BINS, np.nan))
    is_flagged: np.ndarray = field(default_factory=lambda: np.zeros(PROFILE_BINS, bool))  # the host had an incident
    is_excluded: np.ndarray = field(default_factory=lambda: np.zeros(PROFILE_BINS, bool))  # the level was held
    extremes: dict = field(default_factory=lambda: defaultdict(lambda: np.full(TOLERANCE_BINS, np.nan)))
    residual_extremes: dict = field(default_factory=lambda: defaultdict(lambda: np.full(WEEKLY_BINS, np.nan)))


@dataclass
class Seasonality:
    days: dict = field(default_factory=lambda: defaultdict(DayHistory))
    profile_days: int = 0
    profile: np.ndarray | None = None
    tolerances: dict = field(default_factory=lambda: dict.fromkeys((ABOVE, BELOW), np.zeros(TOLERANCE_BINS)))
    dead_band: tuple = (0.0, 0.0)  # the lowest and the highest tolerated residual in the current bin
    last_values: deque = field(default_factory=lambda: deque([0.0, 0.0], maxlen=3))
    bin_samples: list = field(default_factory=list)  # (value, filtered value, expected value)

    def get_expected_value(self, second_of_day, median):
        return float(np.interp(second_of_day, BIN_MIDPOINTS, self.profile)) if self.profile_days else median

    def subtract_tolerance(self, residual):
        return residual - clip(residual, *self.dead_band)

    def add_value(self, value, expected, interval):
        self.last_values.append(value)
        median_of_three = sorted(self.last_values)[1]
        filtered = median_of_three if interval <= params.MEDIAN_FILTER_MAX_INTERVAL else value
        self.bin_samples.append((value, filtered, expected))

    def close_bin(self, day, profile_bin, is_flagged, is_excluded):
        if not self.bin_samples:
            return
        values, filtered, expected = np.transpose(self.bin_samples)
        history, self.bin_samples = self.days[day], []
        history.means[profile_bin] = values.mean()
        history.is_flagged[profile_bin], history.is_excluded[profile_bin] = is_flagged, is_excluded
        for side in (ABOVE, BELOW):
            extremes, index = history.extremes[side], profile_bin * TOLERANCE_BINS // PROFILE_BINS
            extremes[index] = np.fmax(extremes[index], max(side * filtered))
            if self.profile_days and not is_excluded:
                extremes, index = history.residual_extremes[side], profile_bin * WEEKLY_BINS // PROFILE_BINS
                extremes[index] = np.fmax(extremes[index], max(side * (filtered - expected)))

    def select_dead_band(self, tolerance_bin, is_disabled):
        below, above = (float(self.tolerances[side][tolerance_bin]) for side in (BELOW, ABOVE))
        self.dead_band = (0.0, 0.0) if is_disabled else (-below, above)

    def get_days_before(self, today, day_count):
        return [self.days[day] for day in range(today - day_count, today)]

    def exclude_bins(self, absolute_bins):
        for day, profile_bin in (divmod(index, PROFILE_BINS) for index in absolute_bins):
            self.days[day].is_excluded[profile_bin] = True

    def compute_bin_residuals(self, absolute_bins):
        """Return the means less the profile, without NaN. `absolute_bins` count from the epoch in local time."""
        profile = self.profile if self.profile_days else np.zeros(PROFILE_BINS)
        locations = (divmod(index, PROFILE_BINS) for index in absolute_bins)
        return drop_nan(np.array([self.days[day].means[index] - profile[index] for day, index in locations]))

    def forecast_day(self, today, median, is_last_week_normal):
        days = self.get_days_before(today, DAILY_HISTORY_DAYS)
        self.forecast_profile(days)
        for side in (ABOVE, BELOW):
            tolerances = np.zeros(TOLERANCE_BINS)
            if self.profile_days:
                tolerances = np.maximum(
                    self.compute_daily_tolerances(days, side, median),
                    self.compute_weekly_tolerances(today, side, is_last_week_normal),
                )
            self.tolerances[side] = tolerances

    def forecast_profile(self, days):
        has_data, is_excluded = np.isfinite([day.means for day in days]), np.array([day.is_excluded for day in days])
        known_count = has_data.any(axis=0).sum()
        medians = np.array([self.forecast_bin(days, index) for index in range(PROFILE_BINS)])
        forecast_bins = np.flatnonzero(np.isfinite(medians))
        if known_count < params.PROFILE_MIN_BINS or not len(forecast_bins):
            self.profile_days = 0
            return
        min_days = self.profile_days if (has_data & is_excluded).any() else 0
        self.profile_days = max(int((has_data & ~is_excluded).sum() // known_count), min_days, 1)
        self.profile = np.interp(range(PROFILE_BINS), forecast_bins, medians[forecast_bins], period=PROFILE_BINS)

    def forecast_bin(self, days, index):
        """Return the median of the days that count, or NaN. An excluded day counts as the previous profile."""
        previous = [self.profile[index]] if self.profile_days else []
        days = [day for day in days if not math.isnan(day.means[index])]
        included = [day for day in days if not day.is_excluded[index]]
        flagged = [day.means[index] for day in included if day.is_flagged[index]]
        values = [day.means[index] for day in included if not day.is_flagged[index]]
        values += previous * (len(days) - len(included))
        is_recurring, is_outvoted = len(flagged) > max(len(days) / 2, 1), len(flagged) < len(days) / 2
        if is_recurring or is_outvoted:
            values += flagged
        if is_recurring and len(values) % 2 == 0:  # the previous profile breaks the tie
            values += previous
        return statistics.median(values) if values else math.nan

    def compute_daily_tolerances(self, days, side, median):
        """Tolerate what most days reached within half an hour of each bin, where that stands out from the noise."""
        is_excluded = np.reshape([day.is_excluded for day in days], (len(days), TOLERANCE_BINS, BINS_PER_TOLERANCE))
        extremes = np.where(is_excluded.any(axis=2), np.nan, [day.extremes[side] for day in days])
        timeline = np.pad(extremes.ravel(), 1, constant_values=np.nan)
        nearby_extremes = np.fmax.reduce([timeline[:-2], timeline[1:-1], timeline[2:]]).reshape(extremes.shape)
        excesses = np.full(TOLERANCE_BINS, np.nan)
        for index in range(TOLERANCE_BINS):
            peaks = np.sort(drop_nan(nearby_extremes[:, index]))
            if len(peaks) >= 2:
                typical = peaks[math.floor(params.TOLERANCE_TYPICAL_QUANTILE * (len(peaks) - 1))]
                max_variation = (params.TOLERANCE_MARGIN - 1) * abs(typical - side * median)
                variation = min(params.TOLERANCE_MARGIN * (peaks[-2] - typical), max_variation)
                interpolated_bins = range(index * BINS_PER_TOLERANCE - 1, (index + 1) * BINS_PER_TOLERANCE + 1)
                excesses[index] = typical + variation - min(side * self.profile.take(interpolated_bins, mode="wrap"))
        noise = params.TOLERANCE_NOISE_FACTOR * estimate_noise_level(excesses)
        tolerances = params.TOLERANCE_MARGIN * excesses - params.TOLERANCE_NOISE_DISCOUNT * noise
        is_retained = np.isnan(excesses) & is_excluded[:, :, 0].any(axis=0)  # exclusions left too few days
        return np.select([excesses > noise, is_retained], [tolerances, self.tolerances[side]], 0)

    def compute_weekly_tolerances(self, today, side, is_last_week_normal):
        """Tolerate the residuals that this weekday had in both of the last two weeks, or in one labelled normal."""
        days = [drop_nan(day.residual_extremes[side]) for day in self.get_days_before(today, WEEKLY_HISTORY_DAYS)]
        noise = estimate_noise_level(np.array([np.median(extremes) for extremes in days if len(extremes)]))
        weekly_peaks = []
        for weeks_ago in [1] if is_last_week_normal else [1, 2]:
            extremes = self.days[today - weeks_ago * DAYS_PER_WEEK].residual_extremes[side]
            padded = np.pad(np.repeat(extremes, TOLERANCE_BINS // WEEKLY_BINS), 1, mode="edge")
            weekly_peaks.append(np.fmax(padded[:-2], padded[2:]))  # half an hour earlier and later
        peaks = np.min(weekly_peaks, axis=0)
        return np.where(peaks > noise, params.TOLERANCE_MARGIN * (peaks - noise), 0)


def estimate_noise_level(peaks):
    peaks = drop_nan(peaks)
    return max(np.median(peaks), 0) if len(peaks) else 0


# Scale


@dataclass
class Block:
    """Statistics of consecutive records. The first four are root mean squares."""

    medium: float
    sustained: float
    fast: float
    residual: float
    medium_peak: float
    mean: float
    low: float
    high: float


def merge_blocks(blocks):
    """Combine blocks of equal length. A single record is a block of length 1."""
    return Block(
        medium=compute_rms([block.medium for block in blocks]),
        sustained=compute_rms([block.sustained for block in blocks]),
        fast=compute_rms([block.fast for block in blocks]),
        residual=compute_rms([block.residual for block in blocks]),
        medium_peak=max(block.medium_peak for block in blocks),
        mean=sum(block.mean for block in blocks) / len(blocks),
        low=min(block.low for block in blocks),
        high=max(block.high for block in blocks),
    )


@dataclass
class Scale:
    """The typical size of each deviation. `sustained` is 0 while the metric has never moved."""

    medium: float = 0.0
    sustained: float = 0.0
    fast: float = 0.0
    residual: float = 0.0
    medium_peak: float = 0.0
    median: float = 0.0
    floor: float = 0.0
    ceiling: float = 0.0
    resolution: float = 0.0
    spike_variance: float = 1.0  # in squared medium scales
    block_length: int = params.FIRST_BLOCK_LENGTH
    records: list = field(default_factory=list)  # of the current block
    blocks: deque = field(default_factory=lambda: deque(maxlen=MAX_BLOCKS))

    def get_statistic(self, name):
        return np.array([getattr(block, name) for block in self.blocks])

    def compute_quantile(self, name, quantile):
        return float(np.quantile(self.get_statistic(name), quantile))

    def compute_winsorized_rms(self, name):
        cap = self.compute_quantile(name, params.WINSORIZE_QUANTILE)
        return compute_rms(np.minimum(self.get_statistic(name), cap))

    def compute_value_range(self):
        return float(self.get_statistic("high").max() - self.get_statistic("low").min()) if self.blocks else 0.0

    def learn_first_move(self, move):
        self.resolution = abs(move) / params.FIRST_MOVE_SCALES
        self.medium = self.sustained = self.fast = self.residual = self.medium_peak = self.resolution

    def update_spike_variance(self, medium_deviation):
        deviation = clip_magnitude(medium_deviation / self.medium, params.SPIKE_CLIP)
        self.spike_variance = update_ewma(self.spike_variance, deviation**2, params.VARIANCE_ALPHA)

    def close_block(self):
        self.blocks.append(merge_blocks(self.records))
        self.records = []

    def double_block_length(self, interval):
        if len(self.blocks) == MAX_BLOCKS and 2 * self.block_length * interval <= params.MAX_BLOCK_DURATION:
            blocks = list(self.blocks)
            self.blocks = deque(map(merge_blocks, zip(blocks[::2], blocks[1::2], strict=True)), MAX_BLOCKS)
            self.block_length *= 2

    def deseasonalize_blocks(self):
        for block in self.blocks:
            block.sustained = min(block.sustained, params.DESEASONALIZED_MAX_SUSTAINED * block.fast)
            block.medium = max(block.medium, params.DESEASONALIZED_MIN_MEDIUM * block.fast)

    def update_scales(self, metric, volatility):
        self.median = self.compute_quantile("mean", 0.5)
        self.ceiling = metric.origin + self.compute_quantile("high", params.CEILING_QUANTILE)
        floor = metric.origin + self.compute_quantile("low", params.FLOOR_QUANTILE)
        self.floor = floor if floor > params.MIN_FLOOR_FRACTION * (metric.origin + self.median) > 0 else 0.0

        inflation = 1 + params.SMALL_SAMPLE_RECORDS / metric.sample_count
        min_scale = self.update_min_scale(metric, volatility)
        self.sustained = inflation * (self.compute_winsorized_rms("sustained") + min_scale)
        self.medium = inflation * (self.compute_winsorized_rms("medium") + min_scale)

        quantile = min(params.RANGE_QUANTILE, 1 - 1 / max(len(self.blocks) - 1, 1))
        overall_range = self.compute_quantile("high", quantile) - self.compute_quantile("low", 1 - quantile)
        min_scale = max(min_scale, params.MIN_SCALE_OF_RANGE * overall_range)
        self.residual = inflation * (self.compute_winsorized_rms("residual") + min_scale)
        self.fast = inflation * (self.compute_winsorized_rms("fast") + min_scale / 2)
        self.medium_peak = inflation * (self.compute_quantile("medium_peak", 0.5) + params.PEAK_MIN_SCALES * min_scale)

    def update_min_scale(self, metric, volatility):
        """Update the resolution, and return the lower bound of the scales."""
        ranges = self.get_statistic("high") - self.get_statistic("low")
        typical_range = float(np.quantile(ranges, params.RANGE_QUANTILE, method="lower"))
        median_range = float(np.quantile(ranges, 0.5, method="higher"))
        if typical_range > 0:
            self.resolution = 0.0
        elif self.resolution == 0:
            self.resolution = self.compute_value_range() / params.FIRST_MOVE_SCALES
        if median_range > 0:
            typical_range = min(typical_range, volatility * median_range)
        rounding = 0.0
        if not (metric.preprocessor.is_fractional or metric.preprocessor.is_rate):
            is_large = abs(metric.origin + self.median) >= params.LARGE_INTEGER
            rounding = params.ROUNDING_SCALE if is_large else params.EVENT_COUNT_SCALE
        relevant_scale = metric.least_change / params.MIN_SCALE_DIVISOR
        return max(params.MIN_SCALE_OF_RANGE * typical_range, self.resolution, relevant_scale, rounding)


# Baseline


@dataclass
class Measurement:
    """A value, relative to its metric's origin, and its deviations before smoothing."""

    value: float
    residual: float
    fast: float
    medium: float
    sustained: float
    is_shifted: bool  # an accepted shift has not reached the profile yet
    is_settled: bool  # the profile is trusted


@dataclass
class Freeze:
    level: float
    variance: float
    onset_step: float  # the step that began it if the metric had no profile, else 0


@dataclass
class Rebaseline:
    level: float
    deviation: float = 0.0


def smooth_deviation(previous, deviation, freeze_limit):
    previous = clip_magnitude(previous, max(params.SUSTAINED_MEMORY_CLIP * freeze_limit, abs(deviation)))
    return update_ewma(previous, deviation, params.SMOOTHING_ALPHA)


@dataclass
class Baseline:
    """The levels of a metric's residual, and the smoothed deviations from them."""

    ewma_fast: float = 0.0
    ewma_medium: float = 0.0
    ewma_slow: float = 0.0
    ewma_raw: float = 0.0  # of the value, not of the residual
    medium_deviation: float = 0.0
    sustained_deviation: float = 0.0
    recent_variance: float = 0.0
    freeze: Freeze | None = None
    rebaseline: Rebaseline | None = None  # only during a freeze
    frozen_since: float = 0.0  # the start of the freeze or of the confirmed fault
    confirmed_direction: int = 0  # the sign of the deviation in a confirmed open incident
    accepted_shift: float = 0.0
    shift_absorbed_at: float = -math.inf

    def set_confirmed_direction(self, direction, now):
        if direction and not (self.freeze or self.confirmed_direction):
            self.frozen_since = now
        self.confirmed_direction = direction

    def is_level_held(self, now):
        """Return whether a fault has outlasted `FREEZE_MAX_DURATION`, so that nothing is learned from it."""
        is_in_fault = bool(self.freeze or self.confirmed_direction) and not self.rebaseline
        return is_in_fault and now - self.frozen_since >= params.FREEZE_MAX_DURATION

    def accept_level(self, now):
        self.ewma_medium = self.ewma_slow = self.accepted_shift = self.freeze.level
        self.shift_absorbed_at = now + DAILY_HISTORY_DAYS * SECONDS_PER_DAY
        self.medium_deviation = self.sustained_deviation = 0.0
        self.freeze = self.rebaseline = None

    def shrink_accepted_shift(self, daily_residual):
        self.accepted_shift = clip(daily_residual, min(self.accepted_shift, 0), max(self.accepted_shift, 0))

    def translate_levels(self, step):
        """Compensate for a jump of `step` in the expected value."""
        self.ewma_fast -= step
        self.ewma_medium -= step
        self.ewma_slow -= step
        self.accepted_shift -= step
        for state in filter(None, (self.freeze, self.rebaseline)):
            state.level -= step

    def measure_value(self, value, expected, metric, now):
        seasonality, scale, residual = metric.seasonality, metric.scale, value - expected
        is_shifted = now < self.shift_absorbed_at
        is_settled = seasonality.profile_days >= params.PROFILE_SETTLED_DAYS and not is_shifted
        normal_levels = [self.ewma_slow]
        if seasonality.profile_days or not self.freeze:
            normal_levels.append(0.0)
        if is_shifted:
            normal_levels.append(self.accepted_shift)
        sustained = min((seasonality.subtract_tolerance(residual - level) for level in normal_levels), key=abs)
        medium = min_by_magnitude(residual - self.ewma_medium, params.MEDIUM_DEVIATION_BOUND * sustained)
        if not is_settled:
            medium = min_by_magnitude(medium, params.MEDIUM_DEVIATION_BOUND * (value - self.ewma_raw))
        has_vanished = scale.floor > 0 and metric.origin + value < params.VANISHED_FRACTION * scale.floor
        if has_vanished and sustained < 0 and not (now < self.shift_absorbed_at and self.accepted_shift < 0):
            weight = clip(scale.ceiling / -sustained, 1, 1 / params.VANISHED_FRACTION)
            sustained, medium = weight * sustained, weight * min(medium, 0)
        return Measurement(value, residual, residual - self.ewma_fast, medium, sustained, is_shifted, is_settled)

    def smooth_deviations(self, measured, freeze_limit, clock):
        self.medium_deviation = smooth_deviation(self.medium_deviation, measured.medium, freeze_limit)
        self.sustained_deviation = smooth_deviation(self.sustained_deviation, measured.sustained, freeze_limit)
        is_brief = self.freeze and clock.now - self.frozen_since < params.BRIEF_FREEZE_DURATION
        has_dropped = abs(measured.sustained) < params.FREEZE_EXIT * min(freeze_limit, abs(self.sustained_deviation))
        if is_brief and has_dropped and clock.interval < params.SHORT_INTERVAL:
            self.sustained_deviation, self.ewma_raw = measured.sustained, measured.value
            self.medium_deviation = min_by_magnitude(measured.medium, measured.sustained)

    def update_rebaseline(self, measured, scale, freeze_limit, clock):
        """Follow the level that a verdict accepted, and smooth the deviation from it or from the old level."""
        state = self.rebaseline
        noise_growth = max(math.sqrt(self.freeze.variance) / scale.medium, 1)
        distance = measured.residual - state.level
        if abs(state.deviation) < freeze_limit:
            state.level += clock.adaptive_alpha * clip_magnitude(distance, freeze_limit * noise_growth)
        sustained = min_by_magnitude(measured.sustained, distance / noise_growth)
        state.deviation = smooth_deviation(state.deviation, sustained, freeze_limit)
        return sustained

    def follow_onset(self, residual, clock):
        """Learn the size of the onset, and afterwards take a step back of about that size as the recovery."""
        freeze = self.freeze
        if clock.now - self.frozen_since < params.FREEZE_OPENING_RECORDS * clock.interval:
            freeze.onset_step = max(freeze.onset_step, freeze.level - self.ewma_slow, key=abs)
            return
        min_step = max(params.FREEZE_EXIT * abs(freeze.onset_step), params.FROZEN_JUMP * math.sqrt(freeze.variance))
        if (freeze.level - residual) * np.sign(freeze.onset_step) > min_step:
            self.ewma_slow, self.sustained_deviation = residual, 0.0

    def update_freeze(self, measured, metric, freeze_limit, clock):
        """Start or end a freeze. Return whether a rebaselined metric has reverted to its old level."""
        if self.freeze and self.freeze.onset_step:
            self.follow_onset(measured.residual, clock)
        deviation, exit_limit, has_reverted = self.sustained_deviation, params.FREEZE_EXIT * freeze_limit, False
        if not self.freeze:
            is_large = abs(deviation) > freeze_limit and not metric.is_benign(deviation)
            is_credible = measured.is_settled or abs(self.medium_deviation) > exit_limit
            if (is_large and is_credible) or deviation * self.confirmed_direction > exit_limit:
                onset_step = 0.0 if metric.seasonality.profile_days else measured.sustained
                self.freeze = Freeze(self.ewma_slow + deviation, metric.scale.medium**2, onset_step)
                if not self.confirmed_direction:
                    self.frozen_since = clock.now
        elif abs(deviation) < exit_limit:
            has_reverted = self.rebaseline is not None
            self.ewma_fast = self.ewma_medium = self.ewma_slow
            self.medium_deviation = min_by_magnitude(self.medium_deviation, deviation)
            self.freeze = self.rebaseline = None
        return has_reverted

    def reset_lagging_ewmas(self, residual, freeze_limit):
        """Reset the EWMAs that followed an excursion from which the metric has returned."""
        max_lag = max(params.FREEZE_EXIT * freeze_limit, params.RESET_RATIO * abs(residual - self.ewma_slow))
        if abs(self.ewma_medium - self.ewma_slow) > max_lag:
            self.ewma_fast = self.ewma_medium = self.ewma_slow
        if abs(self.ewma_slow) > max(freeze_limit, params.RESET_RATIO * abs(residual)):
            self.ewma_fast = self.ewma_medium = self.ewma_slow = 0.0

    def update_levels(self, measured, metric, freeze_limit, clock):
        residual, freeze = measured.residual, self.freeze
        if not freeze:
            self.reset_lagging_ewmas(residual, freeze_limit)
        raw_alpha = max(clock.adaptive_alpha, params.MEDIUM_ALPHA)
        medium_alpha = params.MEDIUM_ALPHA if metric.seasonality.profile_days else raw_alpha
        self.ewma_fast = update_ewma(self.ewma_fast, residual, params.FAST_ALPHA)
        self.ewma_medium = update_ewma(self.ewma_medium, residual, medium_alpha)
        self.ewma_raw = update_ewma(self.ewma_raw, measured.value, raw_alpha)
        if freeze:
            step, noise = residual - freeze.level, math.sqrt(freeze.variance)
            is_jump = abs(step) > max(freeze_limit, params.FROZEN_JUMP * noise)
            freeze.level = residual if is_jump else update_ewma(freeze.level, residual, params.FAST_ALPHA)
            step = clip_magnitude(step, params.FROZEN_JUMP * noise)
            freeze.variance = update_ewma(freeze.variance, step**2, params.FROZEN_VARIANCE_ALPHA)
        else:
            step = clip_magnitude(metric.seasonality.subtract_tolerance(residual - self.ewma_slow), freeze_limit)
            if not self.confirmed_direction:
                self.ewma_slow += (clock.slow_alpha if measured.is_settled else clock.adaptive_alpha) * step
            deviation = clip_magnitude(self.medium_deviation, 2 * params.LEARNING_CLIP * metric.scale.medium)
            self.recent_variance = update_ewma(self.recent_variance, deviation**2, params.VARIANCE_ALPHA)


# Feature extraction


@dataclass(frozen=True)
class Finding:
    kind: int = NO_FINDING
    size: float = 0.0  # in freeze thresholds
    actual: float = 0.0
    expected: float = 0.0


@dataclass(frozen=True)
class Findings:
    """What load, flatline and drift say about one metric in one record."""

    before_features: Finding = Finding()
    after_features: Finding = Finding()  # load reports last, so its finding enters the next record's features
    max_lag: float = 0.0  # the signed residual that a drift explains


@dataclass
class Features:
    """One metric in one record. Deviations are in scales, and 0 if the metric is not evaluated."""

    actual: float  # in the metric's unit, or NaN
    expected: float  # in the metric's unit
    finding: Finding
    has_reverted: bool = False
    is_evaluated: bool = False
    residual: float = 0.0
    fast: float = 0.0
    novel: float = 0.0  # the fast deviation, unless it is a return to the baseline
    peak_ratio: float = 0.0  # the medium deviation before smoothing, over its typical peak
    medium: float = 0.0
    relative: float = 0.0  # the medium deviation's size, in a scale that recent spikes widen
    sustained: float = 0.0
    is_frozen: bool = False
    is_frozen_long: bool = False
    is_rebaselined: bool = False


class Metric:
    """One metric's components. `clock` and `threshold` are its host's, and it only reads them."""

    def __init__(self, metadata, is_muted, clock, threshold):
        self.metadata, self.is_muted, self.clock, self.threshold = metadata, is_muted, clock, threshold
        self.preprocessor = Preprocessor(metadata.kind, metadata.kind == "counter", clock.now)
        self.sample_count = self.invalid_count = 0
        self.least_change, self.exceeds_fraction = 0.0, False
        self.reset_history(origin=0.0)

    def reset_history(self, origin):
        self.origin, self.is_warm = origin, False
        self.seasonality, self.baseline, self.scale = Seasonality(), Baseline(), Scale()

    def is_benign(self, change):
        return {"up": change < 0, "down": change > 0, "both": False}[self.metadata.bad]

    def get_expected_value(self, second_of_day):
        return self.seasonality.get_expected_value(second_of_day, self.scale.median)

    def is_absent(self):
        reading_age = self.clock.now - self.preprocessor.last_read_at
        return reading_age > params.CARRY_FORWARD_INTERVALS * self.preprocessor.interval

    def is_in_fault(self):
        return bool(self.baseline.freeze) and not self.baseline.rebaseline and not self.is_absent()

    def has_fault_after(self, time):
        """Return whether the metric is unmuted, not rebaselined, and in a freeze that began after `time`."""
        baseline = self.baseline
        return bool(baseline.freeze) and not (baseline.rebaseline or self.is_muted) and baseline.frozen_since > time

    def is_frozen_for(self, duration):
        return bool(self.baseline.freeze) and self.clock.now - self.baseline.frozen_since >= duration

    @property
    def acceptance_delay(self):
        fraction = 1 if self.metadata.role else min(params.VOLATILE_HOST / self.threshold.volatility, 1) ** 2
        return max(fraction * params.FREEZE_MAX_DURATION, params.PEAK_WINDOW)

    def is_acceptance_blocked(self):
        """Return whether the metric is confirmed, a symptom, or near the harmful end of its full scale."""
        metadata, reading = self.metadata, self.preprocessor.last_reading
        headroom = reading if metadata.bad == "down" else metadata.full_scale - reading
        is_near_capacity = abs(headroom) < params.NEAR_CAPACITY * metadata.full_scale
        return bool(self.baseline.confirmed_direction) or metadata.role == "symptom" or is_near_capacity

    def is_worsening(self, last_bin, duration):
        """Return whether the last part of `duration` was further out than each earlier part."""
        part_bins, direction = (
            int(duration / BIN_SECONDS) // WORSENING_PARTS,
            np.sign(self.baseline.sustained_deviation),
        )
        latest, *earlier = (
            direction * self.seasonality.compute_bin_residuals(range(end, end - part_bins, -1))
            for end in range(last_bin, last_bin - WORSENING_PARTS * part_bins, -part_bins)
        )
        return len(latest) > 0 and all(
            len(part) and latest.mean() >= part.mean() + self.scale.medium for part in earlier
        )

    def start_day(self, last_bin, today, second_of_day, is_last_week_normal):
        """Forecast `today`. `last_bin` is the bin that has just closed, counted from the epoch in local time."""
        baseline, now = self.baseline, self.clock.now
        read_at = self.preprocessor.last_read_at
        if baseline.is_level_held(read_at - BIN_SECONDS):  # acceptance has had its turn
            fault_bins = int((read_at + self.clock.interval - baseline.frozen_since) / BIN_SECONDS)
            self.seasonality.exclude_bins(range(last_bin - fault_bins, last_bin + 1))
        had_profile, old_expected = self.seasonality.profile_days > 0, self.get_expected_value(second_of_day)
        self.seasonality.forecast_day(today, self.scale.median, is_last_week_normal)
        has_profile = self.seasonality.profile_days > 0
        if has_profile != had_profile:
            self.baseline.translate_levels(self.get_expected_value(second_of_day) - old_expected)
        if has_profile and not had_profile:
            self.scale.deseasonalize_blocks()
            self.update_scales()
        if has_profile and now < baseline.shift_absorbed_at:
            first_bin = last_bin - last_bin % PROFILE_BINS
            residuals = self.seasonality.compute_bin_residuals(range(first_bin, first_bin + PROFILE_BINS))
            if len(residuals):
                baseline.shrink_accepted_shift(float(np.median(residuals)))

    def update_scales(self):
        if self.scale.blocks:
            old_median = self.scale.median
            self.scale.update_scales(self, self.threshold.volatility)
            if not self.seasonality.profile_days:  # the median is the expected value
                self.baseline.translate_levels(self.scale.median - old_median)

    def preprocess_reading(self, reading):
        """Return the value of `reading`, or NaN if it has none."""
        preprocessor, freeze = self.preprocessor, self.baseline.freeze
        if not math.isfinite(reading):
            return math.nan
        if preprocessor.is_impossible(reading, self.metadata):
            self.invalid_count += 1
            return math.nan
        if preprocessor.kind is None:
            was_rate = preprocessor.is_rate
            preprocessor.infer_kind(reading, is_frozen=freeze is not None)
            if preprocessor.is_rate != was_rate:
                self.sample_count = 0
        self.update_least_change(reading)
        if self.sample_count:
            self.baseline.frozen_since += preprocessor.update_interval(self.clock)
        if not preprocessor.is_fractional and not reading.is_integer():
            preprocessor.is_fractional = True
            if self.sample_count:
                self.update_scales()
        return preprocessor.convert_reading(reading, self.clock.now)

    def update_least_change(self, reading):
        level = abs(self.origin + self.scale.median) if self.sample_count else 0.0
        absolute = self.metadata.least_change
        if self.metadata.may_be_fraction and level <= 1:
            self.exceeds_fraction |= 2 < reading < level + absolute
            absolute /= 1 if self.exceeds_fraction else 100
        self.least_change = max(absolute, self.metadata.relative_least_change * level)

    def count_sample(self, value):
        if self.sample_count == 0:
            self.reset_history(origin=value)
        self.sample_count += 1
        is_host_new = self.clock.record_count <= params.WARM_UP_RECORDS
        self.is_warm |= self.sample_count > (params.WARM_UP_RECORDS // 2 if is_host_new else params.WARM_UP_RECORDS)

    def extract_features(self, reading, second_of_day, findings):
        """Measure `reading`, learn from it, and return its features."""
        value = self.preprocess_reading(reading)
        if not math.isnan(value):
            self.count_sample(value)
        baseline, scale, expected = self.baseline, self.scale, self.get_expected_value(second_of_day)
        level = baseline.rebaseline.level if baseline.rebaseline else baseline.ewma_slow
        features = Features(actual=value, expected=self.origin + expected + level, finding=findings.after_features)
        prior_variance = baseline.recent_variance
        if math.isnan(value):  # the metric is carried forward
            residual, fast, novel, medium = baseline.ewma_fast, 0.0, 0.0, 0.0
        else:
            measured = baseline.measure_value(value - self.origin, expected, self, self.clock.now)
            residual, sustained, features.has_reverted = self.learn_measurement(measured, expected)
            fast, medium = measured.fast, measured.medium
            novel = min_by_magnitude(fast, params.NOVEL_CHANGE_BOUND * sustained)

        features.is_evaluated = self.is_warm and scale.sustained > 0 and not (self.is_muted or self.is_absent())
        if features.is_evaluated:
            features.residual = self.standardize_deviation(residual, scale.residual)
            features.fast = self.standardize_deviation(fast, scale.fast)
            features.novel = self.standardize_deviation(novel, scale.fast)
            features.peak_ratio = self.standardize_deviation(medium, scale.medium_peak)
            self.add_smoothed_deviations(features, prior_variance)
            self.apply_findings(features, findings, residual)
            recent_variance = prior_variance / scale.medium**2
            features.relative = abs(features.medium) * math.sqrt((1 + recent_variance) / (1 + scale.spike_variance))
            scale.update_spike_variance(baseline.medium_deviation)
        return features

    def learn_measurement(self, measured, expected):
        """Return the net residual and sustained deviation, and whether a rebaselined metric has reverted."""
        baseline, scale, clock = self.baseline, self.scale, self.clock
        freeze_limit = math.inf
        if self.is_warm:
            if scale.sustained == 0 and measured.medium != 0:
                scale.learn_first_move(measured.medium)
            freeze_limit = max(self.threshold.freeze_threshold * scale.sustained, self.least_change)

        baseline.smooth_deviations(measured, freeze_limit, clock)
        sustained = measured.sustained
        if baseline.rebaseline:
            sustained = baseline.update_rebaseline(measured, scale, freeze_limit, clock)
        has_reverted = baseline.update_freeze(measured, self, freeze_limit, clock)
        baseline.update_levels(measured, self, freeze_limit, clock)
        self.seasonality.add_value(measured.value, expected, clock.interval)

        residual = measured.residual
        if measured.is_shifted:
            residual = min_by_magnitude(residual, residual - baseline.accepted_shift)
        if not baseline.is_level_held(clock.now):
            self.add_to_block(measured, residual)
        return residual, sustained, has_reverted

    def add_to_block(self, measured, net_residual):
        scale, value = self.scale, measured.value
        medium, sustained = self.baseline.medium_deviation, self.seasonality.subtract_tolerance(net_residual)
        if self.is_warm and scale.sustained > 0:
            is_excursion = self.baseline.freeze or abs(medium) > params.LEARNING_CLIP * scale.medium
            limit = max(1 if is_excursion else params.LEARNING_CLIP, self.threshold.volatility**3)
            medium = clip_magnitude(medium, limit * scale.medium)
            sustained = clip_magnitude(sustained, limit * scale.sustained)
        peak = abs(measured.medium)
        scale.records.append(Block(medium, sustained, measured.fast, measured.residual, peak, value, value, value))
        if len(scale.records) == scale.block_length:
            scale.close_block()
            self.update_scales()
            scale.double_block_length(max(self.preprocessor.interval, self.clock.interval))

    def standardize_deviation(self, deviation, scale):
        is_irrelevant = self.is_benign(deviation) or abs(deviation) < self.least_change
        return clip_magnitude(deviation / scale, params.NOISE_DEVIATION) if is_irrelevant else deviation / scale

    def add_smoothed_deviations(self, features, prior_variance):
        baseline, scale = self.baseline, self.scale
        medium, sustained = baseline.medium_deviation, baseline.sustained_deviation
        features.is_frozen = baseline.freeze is not None
        if baseline.rebaseline:
            sustained = baseline.rebaseline.deviation
            medium = min_by_magnitude(medium, sustained)
            features.is_rebaselined = True
            features.is_frozen = abs(sustained) > self.threshold.freeze_threshold * scale.sustained
        opening_duration = params.FREEZE_OPENING_RECORDS * self.clock.interval
        features.is_frozen_long = features.is_frozen and self.is_frozen_for(opening_duration)
        features.medium = self.standardize_deviation(medium, math.sqrt((scale.medium**2 + prior_variance) / 2))
        features.sustained = self.standardize_deviation(sustained, scale.sustained)

    def apply_findings(self, features, findings, residual):
        """Count a finding as a long freeze, or clear the deviations that a drift explains."""
        finding, freeze_threshold = findings.before_features, self.threshold.freeze_threshold
        max_lag = abs(findings.max_lag) + freeze_threshold * self.scale.medium
        if finding.kind and not self.baseline.rebaseline:
            frozen_deviation = features.sustained if features.is_frozen else 0.0
            features.sustained = max(frozen_deviation, finding.size * freeze_threshold, key=abs)
            features.is_frozen = features.is_frozen_long = True
        elif residual * findings.max_lag > 0 and abs(residual) <= max_lag:
            features.residual = features.medium = features.sustained = 0.0
            features.is_frozen = features.is_frozen_long = False


# Fitted models. Their arrays list the metrics in the order of `ReferenceDetector.metrics`.


@dataclass
class Svdd:
    support_vectors: np.ndarray  # by row and metric; metrics that are newer than the array count as 0
    weights: np.ndarray
    gamma: float
    sample_period: int

    def compute_distance(self, residuals):
        vectors = np.zeros((len(self.weights), len(residuals)))
        vectors[:, : self.support_vectors.shape[1]] = self.support_vectors
        log_kernels = -self.gamma * np.square(vectors - residuals).sum(axis=1)
        squared_distance = max(-logsumexp(log_kernels + np.log(self.weights, dtype=float)) / self.gamma, 0)
        return math.sqrt(squared_distance / max(len(residuals), 1)) + params.TERM_OFFSET


def quantize_deviation(deviation):
    """Return the signed log2(1 + |deviation|), linear between powers of 2, and rounded to a step."""
    magnitude = 1 + abs(deviation)
    exponent = math.floor(math.log2(magnitude))
    steps = math.floor(STEPS_PER_DOUBLING * (exponent + magnitude / 2**exponent - 1) + 0.5)
    return math.copysign(min(steps, MAX_CODE) / STEPS_PER_DOUBLING, deviation)


@dataclass
class Classifier:
    support_vectors: np.ndarray
    coefficients: np.ndarray
    selected_features: np.ndarray  # indices into the flattened deviations
    gamma: float
    offset: float
    weight: float
    persistence_alpha: float

    def compute_score(self, deviations):
        if not len(self.coefficients):
            return 0.0
        point = np.array([quantize_deviation(deviation) for deviation in deviations.flat[self.selected_features]])
        kernels = np.exp(-self.gamma * np.square(self.support_vectors - point).sum(axis=1))
        decision = kernels @ self.coefficients + self.offset  # 1 on the margin of the normal class
        return self.weight * max(math.tanh(1) - math.tanh(decision), 0)


@dataclass
class Models:
    """What the engine fits, or derives from verdicts, between two stops of its loop."""

    svdd: Svdd
    classifier: Classifier
    suppression_rules: np.ndarray  # by rule, UPPER or LOWER, metric, and MEDIUM or SUSTAINED
    disabled_bins: np.ndarray  # by tolerance bin
    normal_days: np.ndarray  # by day modulo WEEKLY_HISTORY_DAYS
    confirmed_directions: dict  # by metric name
    confirmed_ranges: list  # (start, end) of each confirmed fault
    dismissal_factor: float  # on the thresholds


# Evidence and suppression


@dataclass
class Evidence:
    deviations: np.ndarray  # by metric, and MEDIUM or SUSTAINED
    is_frozen: np.ndarray  # by metric
    joint: float

    @classmethod
    def from_features(cls, features, svdd_distance, smoothed_log_score):
        evaluated = [metric for metric in features if metric.is_evaluated]
        largest = sorted(metric.relative for metric in evaluated)[-TOP_METRICS:]
        top_deviation = statistics.geometric_mean([1 + size for size in largest] or [1])
        log_sum = sum(math.log1p((metric.novel / params.NOISE_DEVIATION) ** 2) for metric in evaluated)
        co_deviation = math.sqrt(log_sum / max(len(evaluated), params.CO_DEVIATION_MIN_METRICS))
        joint = (
            top_deviation ** (1 - params.CO_DEVIATION_WEIGHT - params.JOINT_SVDD_WEIGHT - params.JOINT_SCORE_WEIGHT)
            * (co_deviation + params.TERM_OFFSET) ** params.CO_DEVIATION_WEIGHT
            * svdd_distance**params.JOINT_SVDD_WEIGHT
            * math.exp(smoothed_log_score) ** params.JOINT_SCORE_WEIGHT
        )
        deviations = np.reshape([(metric.medium, metric.sustained) for metric in features], (-1, 2))
        return cls(deviations, np.array([metric.is_frozen for metric in features], bool), joint)

    def measure_excess(self, rule=None):
        """Return the medium deviations' magnitude and the largest frozen deviation, outside the box of `rule`."""
        excess = self.deviations
        if rule is not None:
            excess = excess - np.clip(excess, rule[LOWER], rule[UPPER])
        noise = max(params.NOISE_DEVIATION, params.NOISE_GROWTH * math.sqrt(2 * math.log(len(excess) + 1)))
        energy = np.maximum(excess[:, MEDIUM] ** 2 - noise**2, 0).sum()
        return math.sqrt(energy), float(np.abs(excess[self.is_frozen, SUSTAINED]).max(initial=0))

    def compute_similarity(self, rule):
        """Return the cosine between the record and `rule`, on the square roots of each metric's magnitude."""
        magnitudes = np.abs(self.deviations).max(axis=1)
        record_vector = np.sqrt(np.where(magnitudes > params.SUPPRESSION_MIN_DEVIATION, magnitudes, 0))
        rule_vector = np.sqrt(np.abs(rule).max(axis=(0, 2)))
        norms = np.linalg.norm(record_vector) * np.linalg.norm(rule_vector)
        if norms == 0:  # two zero vectors are equal
            return float(not record_vector.any() and not rule_vector.any())
        return record_vector @ rule_vector / norms


@dataclass
class Suppression:
    last_match_index: float = -math.inf

    def select_rules(self, rules, evidence, record_index):
        """Return the rules that match the record, or all of them while a matched pattern fades."""
        matches = [rule for rule in rules if evidence.compute_similarity(rule) >= params.SUPPRESSION_MIN_SIMILARITY]
        is_fading = record_index <= self.last_match_index + params.SUPPRESSION_STICKY_RECORDS
        if matches:
            self.last_match_index = record_index
        return list(rules) if is_fading else matches


# Recurrence


def get_recurring_deviation(metric, finding):
    """Return the deviation in the metric's unit, or 0 for a drift or a flatline."""
    if finding.kind == NO_FINDING:
        return metric.baseline.sustained_deviation
    return finding.actual - finding.expected if finding.kind == EXCESS_COST else 0.0


@dataclass
class Excursion:
    start: float
    end: float
    peaks: dict = field(default_factory=lambda: defaultdict(float))  # the largest deviation, by metric name

    def compute_unexplained_fraction(self, metrics, features, gain=params.TOLERANCE_MARGIN):
        """Return the fraction of a record's evidence that lies beyond the peaks."""
        total = unexplained = 0.0
        for name, metric in metrics.items():
            size = max(abs(features[name].medium), abs(features[name].sustained))
            energy = max(size**2 - params.NOISE_DEVIATION**2, 0)
            deviation = get_recurring_deviation(metric, features[name].finding)
            is_explainable = deviation and metric.metadata.role != "symptom"
            explained = clip(gain * self.peaks[name] / deviation, 0, 1) if is_explainable else 0
            total, unexplained = total + energy, unexplained + energy * (1 - explained) ** 2
        return math.sqrt(unexplained / total) if total else 1.0


@dataclass
class Novelty:
    """The fraction of a record's evidence that each rule of recurrence leaves."""

    scheduled: float = 1.0
    frequent: float = 1.0
    tail: float = 1.0


def apply_scheduled_rule(fractions, start, interval):
    """Return the largest fraction in a periodic series up to `start`. `fractions` is by start, the latest first."""
    runs, result = list(fractions.items()), 1.0
    for latest, (last_start, last_fraction) in enumerate(runs[:SCHEDULE_REPEATS]):
        series, period = [last_fraction], start - last_start
        tolerance = min(params.SCHEDULE_JITTER, period / 10) + interval
        for past_start, fraction in runs[latest + 1 :]:
            if any(abs(last_start - past_start - multiple * period) <= tolerance for multiple in (1, 2)):
                series.append(fraction)
                last_start = past_start
        if len(series) >= SCHEDULE_REPEATS:
            result = min(result, max(series[:SCHEDULE_REPEATS]))
    return result


def apply_frequent_rule(fractions, start, volatility):
    """Return the fraction that `RECURRENCE_COUNT` of the last week's excursions, an hour or more apart, stay within."""
    counted, counted_start = [], math.inf
    for past_start, fraction in fractions.items():
        if start - past_start < DAYS_PER_WEEK * SECONDS_PER_DAY and counted_start - past_start >= SECONDS_PER_HOUR:
            counted.append(fraction)
            counted_start = past_start
    if len(counted) < params.RECURRENCE_COUNT:
        return 1.0
    min_fraction = params.RECURRENCE_MAX_UNEXPLAINED if volatility >= params.VOLATILE_HOST else 0.0
    return max(sorted(counted)[params.RECURRENCE_COUNT - 1], min_fraction)


@dataclass
class Recurrence:
    excursions: deque = field(default_factory=lambda: deque(maxlen=MAX_EXCURSIONS))  # the latest first

    def add_record(self, metrics, features, clock):
        if not self.excursions or clock.now - self.excursions[0].end > clock.resolve_duration:
            self.excursions.appendleft(Excursion(clock.now, clock.now))
        current = self.excursions[0]
        current.end = clock.now
        for name, metric in metrics.items():
            deviation = get_recurring_deviation(metric, features[name].finding)
            current.peaks[name] = max(current.peaks[name], deviation, key=abs)

    def compute_tail_fraction(self, metrics, features, clock):
        """Compare a record with a small part of the excursion in progress."""
        if not self.excursions or clock.now - self.excursions[0].end > clock.resolve_duration:
            return 1.0
        return self.excursions[0].compute_unexplained_fraction(metrics, features, params.TAIL_FRACTION)

    def compute_novelty(self, metrics, features, confirmed_ranges, volatility, clock):
        """Compare the record that was last added with the excursions before its own."""
        current, *earlier = self.excursions
        fractions = {}
        for past in earlier:
            fraction = past.compute_unexplained_fraction(metrics, features)
            if fraction >= params.RECURRENCE_MAX_UNEXPLAINED:
                continue
            if any(start <= past.end and end >= past.start for start, end in confirmed_ranges):
                return Novelty()
            if current.end - current.start <= 2 * (past.end - past.start) + clock.resolve_duration:
                fractions[past.start] = fraction
        scheduled = apply_scheduled_rule(fractions, current.start, clock.interval)
        return Novelty(scheduled, apply_frequent_rule(fractions, current.start, volatility))


# Score


def compute_log_score(features, svdd_distance, raw_ratio):
    """Return the logarithm of the weighted geometric mean of the score's four terms."""
    evaluated = [metric for metric in features if metric.is_evaluated]
    change = compute_rms([metric.fast for metric in evaluated])
    exceedance = math.sqrt(sum(math.log1p(metric.peak_ratio**2) for metric in evaluated) / max(len(evaluated), 1))
    return (
        params.SVDD_WEIGHT * math.log(svdd_distance)
        + params.CHANGE_WEIGHT * math.log(change + params.CHANGE_OFFSET)
        + params.PEAK_WEIGHT * math.log(exceedance + params.PEAK_OFFSET)
        + params.ALERT_RATIO_WEIGHT * math.log(raw_ratio + 1)
    )


@dataclass
class ScoreSmoother:
    log_score: float = 0.0
    log_floor: float = 0.0

    def update_score(self, log_score, unsuppressed_fraction, classifier_score):
        self.log_score = update_ewma(self.log_score, log_score, params.SMOOTHING_ALPHA)
        capped = min(self.log_score, params.SCORE_FLOOR_MAX)
        self.log_floor = update_ewma(self.log_floor, capped, params.SCORE_FLOOR_ALPHA)
        score = math.exp(self.log_score) * unsuppressed_fraction**params.SUPPRESSION_WEIGHT
        score = max(score, math.exp(self.log_floor))
        return params.SCORE_SCALE * score * math.exp(params.CLASSIFIER_WEIGHT * classifier_score)


@dataclass
class ClassifierSmoother:
    smoothed_score: float = 0.0
    persistent_score: float = 0.0

    def add_score(self, score, classifier):
        if not classifier.weight:  # the scores of an earlier classifier no longer count
            self.smoothed_score = self.persistent_score = 0.0
        self.smoothed_score = update_ewma(self.smoothed_score, score, params.SMOOTHING_ALPHA)
        self.persistent_score = update_ewma(self.persistent_score, score, classifier.persistence_alpha)

    def boost_alert_ratio(self, alert_ratio, score, is_alarm_open):
        if score == 0:
            return alert_ratio
        hysteresis = params.CLASSIFIER_HYSTERESIS if is_alarm_open else 1
        shape_ratio = hysteresis * self.persistent_score / params.CLASSIFIER_OPENING_SCORE
        return max(alert_ratio * math.exp(params.CLASSIFIER_ALERT_GAIN * score), shape_ratio)


# Alarm and attribution


@dataclass
class Alarm:
    is_open: bool = False
    is_level_accepted: bool = False
    last_anomalous_at: float = -math.inf
    normal_count: int = 0  # consecutive records with an alert ratio below 1
    recent_flags: deque = field(default_factory=lambda: deque(maxlen=RECENT_RECORDS))  # True if anomalous

    def update_state(self, alert_ratio, has_accepted_level, opening_margin, clock):
        self.recent_flags.append(alert_ratio >= 1)
        if clock.warm_from is None:
            return
        self.is_level_accepted |= has_accepted_level
        if alert_ratio >= 1:
            if not self.is_open:
                is_clear = alert_ratio >= 1 + opening_margin
                self.is_open, self.is_level_accepted = is_clear or self.normal_count == 0, False
            self.normal_count, self.last_anomalous_at = 0, clock.now
            return
        self.normal_count += 1
        resolve_count = round(clock.resolve_duration / clock.interval)
        if self.is_open and (
            self.normal_count >= resolve_count
            or (clock.interval < params.SHORT_INTERVAL and self.can_resolve_early(resolve_count))
        ):
            self.is_open = False

    def can_resolve_early(self, resolve_count):
        """Return whether the fault followed normal records, had no gap, and has stopped for long enough."""
        anomalous_count = 0
        for is_anomalous, run in groupby(reversed(list(self.recent_flags)[: -self.normal_count])):
            run_length = len(list(run))
            if is_anomalous:
                anomalous_count += run_length
            elif run_length >= params.MIN_GAP_RECORDS:
                required_count = max(params.MIN_GAP_RECORDS, anomalous_count // params.EARLY_RESOLVE_DIVISOR)
                is_start = run_length >= resolve_count
                return is_start and anomalous_count > params.MIN_GAP_RECORDS and self.normal_count >= required_count
        return False


@dataclass
class FurthestValue:
    distance: float
    actual: float
    expected: float
    finding_kind: int


@dataclass
class Attribution:
    """An incident's severity, and each metric's part in it, by name."""

    start: float
    is_successor: bool  # the previous record superseded an incident
    max_score: float = 0.0
    critical_record_count: int = 0
    total_weights: Counter = field(default_factory=Counter)
    contributions: Counter = field(default_factory=Counter)
    furthest_values: dict = field(default_factory=dict)

    def includes_metric(self, name):
        return self.contributions[name] > params.NOISE_DEVIATION * self.total_weights[name]

    def has_own_fault(self, metrics):
        """Return whether a freeze that began near `start`, or within `FREEZE_MAX_DURATION` after it, continues."""
        earliest, latest = self.start - params.PEAK_WINDOW, self.start + params.FREEZE_MAX_DURATION
        return any(
            metric.has_fault_after(earliest) and not metric.has_fault_after(latest) for metric in metrics.values()
        )

    def has_new_fault(self, metrics, clock):
        """Return whether another metric has a lasting, unconfirmed freeze from after `FREEZE_MAX_DURATION`."""
        return any(
            metric.has_fault_after(self.start + params.FREEZE_MAX_DURATION)
            and metric.is_frozen_for(params.RESOLVE_MIN_RECORDS * clock.interval)
            and not (self.includes_metric(name) or metric.baseline.confirmed_direction)
            for name, metric in metrics.items()
        )

    def add_record(self, metrics, features, alert_ratio, score, now):
        if self.is_successor and not self.has_own_fault(metrics):
            return
        self.max_score = max(self.max_score, score)
        self.critical_record_count += alert_ratio >= params.CRITICAL_ALERT_RATIO
        for name, metric in metrics.items():
            if now - self.start < params.FREEZE_MAX_DURATION or self.includes_metric(name):
                self.add_metric(name, metric, features[name], alert_ratio)

    def add_metric(self, name, metric, features, weight):
        finding = features.finding
        if finding.kind:
            actual, expected, is_counted = finding.actual, finding.expected, features.sustained != 0
            distance = max(abs(actual - expected), metric.scale.sustained)
        else:  # a value that is missing, or on the other side than its deviation, does not count
            actual, expected = features.actual, features.expected
            distance, is_counted = abs(actual - expected), (actual - expected) * features.sustained > 0
        self.total_weights[name] += weight
        if not is_counted:
            return
        size = max(abs(features.medium), abs(features.sustained))
        self.contributions[name] += weight * size**2 / (1 + size)
        furthest = self.furthest_values.get(name)
        if furthest is None or (finding.kind, distance) > (furthest.finding_kind, furthest.distance):
            self.furthest_values[name] = FurthestValue(distance, actual, expected, finding.kind)


# The main loop


@dataclass
class Result:
    """The outcome of one record. The engine publishes no score while `is_warm` is False."""

    is_warm: bool
    score: float
    alert_ratio: float
    is_alarm_open: bool
    raw_ratio: float  # the alert ratio before verdicts and recurrence
    magnitude_ratio: float  # the magnitude over its threshold
    novelty: Novelty
    unsuppressed_fraction: float
    classifier_score: float
    features: dict  # by metric name


class ReferenceDetector:
    """One host's detector. `get_metadata` maps a metric's name to its `MetricMetadata`."""

    def __init__(self, get_metadata, timezone=UTC, threshold_multiplier=1.0, muted_names=()):
        self.get_metadata, self.timezone = get_metadata, timezone
        self.sensitivity_multiplier = self.threshold_multiplier = threshold_multiplier
        self.muted_names, self.is_superseded = muted_names, False  # the last record superseded an incident
        self.clock, self.threshold, self.suppression, self.alarm = Clock(), Threshold(), Suppression(), Alarm()
        self.score_smoother, self.classifier_smoother = ScoreSmoother(), ClassifierSmoother()
        self.metrics, self.svdd_samples, self.recurrence = {}, [], Recurrence()
        self.held_at = -math.inf  # the last time at which some level could not be accepted
        self.attribution = self.day = self.profile_bin = None
        self.stale_count = 0

    def process_record(self, time, readings, models, findings):
        """Return a `Result`, or None if the record is stale. `readings` and `findings` are dicts by metric name."""
        clock, alarm = self.clock, self.alarm
        if time <= clock.now:
            self.stale_count += 1
            return None
        for name, direction in models.confirmed_directions.items():
            self.metrics[name].baseline.set_confirmed_direction(direction, clock.now)
        self.threshold_multiplier = self.sensitivity_multiplier * models.dismissal_factor
        clock.advance_to(time)
        self.add_new_metrics(readings)
        second_of_day, has_accepted_level = self.advance_calendar(models)

        features_by_name = {
            name: metric.extract_features(readings.get(name, math.nan), second_of_day, findings[name])
            for name, metric in self.metrics.items()
        }
        features = list(features_by_name.values())
        svdd_distance = models.svdd.compute_distance([metric.residual for metric in features])
        log_score = compute_log_score(features, svdd_distance, raw_ratio=0)
        smoothed_log_score = update_ewma(self.score_smoother.log_score, log_score, params.SMOOTHING_ALPHA)
        evidence = Evidence.from_features(features, svdd_distance, smoothed_log_score)
        self.threshold.learn_evidence(evidence, self.held_at, clock)
        raw_ratio, alert_ratio, unsuppressed_fraction = self.compute_alert_ratios(evidence, features, models)
        novelty = Novelty()
        is_beyond_noise = any(evidence.is_frozen) or evidence.measure_excess()[0] >= params.JOINT_MIN_MAGNITUDE
        if raw_ratio >= params.EXCURSION_RATIO and is_beyond_noise:
            has_just_resolved = not alarm.is_open and clock.now - alarm.last_anomalous_at < clock.resolve_duration
            tail = (
                self.recurrence.compute_tail_fraction(self.metrics, features_by_name, clock) if has_just_resolved else 1
            )
            self.recurrence.add_record(self.metrics, features_by_name, clock)
            novelty = self.recurrence.compute_novelty(
                self.metrics, features_by_name, models.confirmed_ranges, self.threshold.volatility, clock
            )
            if tail < params.RECURRENCE_MAX_UNEXPLAINED:
                novelty = Novelty(tail=tail)
        alert_ratio *= min(novelty.tail, novelty.scheduled, novelty.frequent)

        classifier_score = models.classifier.compute_score(evidence.deviations)
        self.classifier_smoother.add_score(classifier_score, models.classifier)
        log_score = compute_log_score(features, svdd_distance, raw_ratio)
        score = self.score_smoother.update_score(
            log_score, unsuppressed_fraction, self.classifier_smoother.smoothed_score
        )
        is_sample_due = clock.record_count % models.svdd.sample_period == 0
        is_normal = raw_ratio < 1 and not any(metric.is_rebaselined for metric in features)
        if is_sample_due and is_normal and len(self.svdd_samples) < params.SVDD_SAMPLES_PER_REFIT:
            self.svdd_samples.append([metric.residual for metric in features])

        is_warm, was_open = clock.warm_from is not None, alarm.is_open
        alert_ratio = self.classifier_smoother.boost_alert_ratio(alert_ratio, classifier_score, was_open) * is_warm
        opening_margin = params.OPENING_MARGIN if self.threshold.volatility == 1 and len(self.metrics) != 1 else 0
        alarm.update_state(alert_ratio, has_accepted_level, opening_margin, clock)
        if alarm.is_open and not was_open:
            self.attribution = Attribution(clock.now, is_successor=self.is_superseded)
        if alarm.is_open and alert_ratio >= 1:
            self.attribution.add_record(self.metrics, features_by_name, alert_ratio, score, clock.now)
        is_alarm_open = alarm.is_open  # a superseded incident includes this record
        self.is_superseded = alarm.is_open and alert_ratio >= 1 and self.attribution.has_new_fault(self.metrics, clock)
        if self.is_superseded:
            alarm.is_open = False

        clock.record_count += 1
        magnitude_ratio = evidence.measure_excess()[0] / (self.threshold.value * self.threshold_multiplier)
        details = (raw_ratio, magnitude_ratio, novelty, unsuppressed_fraction, classifier_score, features_by_name)
        return Result(is_warm, score, alert_ratio, is_alarm_open, *details)

    def add_new_metrics(self, readings):
        for name in sorted(readings.keys() - self.metrics.keys()):
            if math.isfinite(readings[name]):
                is_muted = name in self.muted_names
                self.metrics[name] = Metric(self.get_metadata(name), is_muted, self.clock, self.threshold)

    def advance_calendar(self, models):
        """Close the quarter hour and the day if they have ended.

        Return the second of the local day, and whether the level of a fault was accepted.
        """
        utc_offset = datetime.fromtimestamp(self.clock.now, self.timezone).utcoffset().total_seconds()
        day, second_of_day = divmod(math.floor(self.clock.now + utc_offset), SECONDS_PER_DAY)
        profile_bin = second_of_day * PROFILE_BINS // SECONDS_PER_DAY
        if self.day is None:
            self.day, self.profile_bin = day, profile_bin
        day = max(day, self.day)  # local time can go back
        if (day, profile_bin) == (self.day, self.profile_bin):
            return second_of_day, False
        now, last_bin = self.clock.now, self.day * PROFILE_BINS + self.profile_bin
        tolerance_bin = profile_bin // BINS_PER_TOLERANCE
        is_last_week_normal = models.normal_days[(day - DAYS_PER_WEEK) % WEEKLY_HISTORY_DAYS]
        is_flagged = self.alarm.is_open or now - self.alarm.last_anomalous_at <= BIN_SECONDS
        for metric in self.metrics.values():
            metric.seasonality.close_bin(
                self.day, self.profile_bin, is_flagged, metric.baseline.is_level_held(metric.preprocessor.last_read_at)
            )
            if day != self.day:
                metric.start_day(last_bin, day, second_of_day, is_last_week_normal)
            metric.seasonality.select_dead_band(tolerance_bin, models.disabled_bins[tolerance_bin])
        self.day, self.profile_bin = day, profile_bin
        return second_of_day, self.accept_lasting_levels(last_bin)

    def accept_lasting_levels(self, last_bin):
        """Accept the levels that are due, and return whether one of them was the fault of an unmuted metric."""
        clock = self.clock
        faults = [metric for metric in self.metrics.values() if metric.is_in_fault() and not metric.is_muted]
        for metric in faults:
            duration = metric.acceptance_delay
            is_worsening = metric.is_frozen_for(duration) and metric.is_worsening(last_bin, duration)
            if metric.is_frozen_for(params.HOLD_DELAY) and (metric.is_acceptance_blocked() or is_worsening):
                self.held_at = clock.now
        is_held = clock.now - self.held_at < max(params.HOLD_DELAY, params.FREEZE_OPENING_RECORDS * clock.interval)
        for metric in self.metrics.values():
            if metric.is_frozen_for(metric.acceptance_delay) and (
                metric.baseline.rebaseline or (metric.is_in_fault() and not is_held)
            ):
                metric.baseline.accept_level(clock.now)
        return any(not metric.baseline.freeze for metric in faults)

    def compute_medium_ratio(self, magnitude, joint_ratio):
        """Return the higher of the two ratios. Joint evidence reaches 1 only from `JOINT_MIN_MAGNITUDE`."""
        magnitude /= self.threshold_multiplier
        return max(magnitude / self.threshold.value, min(joint_ratio, magnitude / params.JOINT_MIN_MAGNITUDE))

    def compute_alert_ratios(self, evidence, features, models):
        """Return the ratio before suppression, the ratio that decides on the alarm, and the unsuppressed fraction."""
        joint_limit = self.threshold.joint_value * self.threshold_multiplier**params.JOINT_SENSITIVITY_POWER
        frozen_limit = params.FREEZE_EXIT * self.threshold.freeze_threshold
        magnitude, frozen_deviation = evidence.measure_excess()
        joint_ratio, frozen_ratio = (evidence.joint / joint_limit) ** 2, frozen_deviation / frozen_limit
        medium_ratio = self.compute_medium_ratio(magnitude, joint_ratio)
        raw_ratio, unsuppressed_fraction = max(medium_ratio, frozen_ratio), 1.0

        if raw_ratio > params.SUPPRESSION_MIN_RATIO:
            rules = self.suppression.select_rules(models.suppression_rules, evidence, self.clock.record_count)
            if rules:
                remainder, remaining_deviation = np.min([evidence.measure_excess(rule) for rule in rules], 0)
                medium_ratio = self.compute_medium_ratio(remainder, joint_ratio * (remainder / (magnitude or 1)) ** 2)
                frozen_ratio = remaining_deviation / frozen_limit
                unsuppressed_fraction = max(medium_ratio, frozen_ratio, params.SUPPRESSION_MIN_RATIO) / raw_ratio

        if not self.alarm.is_open:  # any freeze keeps an incident open, but only a long one opens it
            has_long_freeze = any(metric.is_frozen_long for metric in features)
            frozen_ratio = frozen_ratio / max(self.sensitivity_multiplier, 1) if has_long_freeze else 0.0
        return raw_ratio, float(max(medium_ratio, frozen_ratio)), unsuppressed_fraction

    def dismiss_incident(self, rebaselined_names):
        """Close the open incident, and measure the frozen metrics in `rebaselined_names` from their current level."""
        self.alarm.is_open = False
        for name in rebaselined_names:
            baseline = self.metrics[name].baseline
            baseline.rebaseline = Rebaseline(baseline.freeze.level)
