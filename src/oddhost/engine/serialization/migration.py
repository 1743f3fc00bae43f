"""Migration from format 1, which release 0.1.0 wrote. This is the only module that knows its names.

A format 1 blob has no version. Its objects have a `type` and the field names of that release's classes, and its two
state arrays refer to fixed layouts by name. Nothing here may depend on the current classes or constants.
"""

from typing import Any

import numpy as np

from oddhost.engine.serialization.blob import Blob, NameList

# Each state field of format 1, in memory order: its name there, its type, and its key in format 2.
_METRIC_FIELDS: list[tuple[str, Any, str]] = [
    ("valid_low", "f8", "metadata.valid_low"),
    ("valid_high", "f8", "metadata.valid_high"),
    ("least_change", "f8", "metadata.min_change"),
    ("kind", "i1", "preprocessing.kind"),
    ("harmless", "i1", "metadata.benign_direction"),
    ("muted", "i1", "metadata.is_muted"),
    ("is_rate", "i1", "preprocessing.is_rate"),
    ("stepped_back", "i1", "preprocessing.has_stepped_back"),
    ("fractional", "i1", "preprocessing.is_fractional"),
    ("reading", "f8", "preprocessing.last_reading"),
    ("read_at", "f8", "preprocessing.last_read_at"),
    ("gap", "f8", "preprocessing.interval"),
    ("rises", "f8", "preprocessing.rise_count"),
    ("falls", "f8", "preprocessing.fall_count"),
    ("warm", "i1", "preprocessing.is_warm"),
    ("held", "i1", "baseline.is_frozen"),
    ("excused", "i1", "baseline.is_rebaselined"),
    ("came_back", "i1", "baseline.has_reverted"),
    ("drifting", "i1", "trend.alert_records_left"),
    ("count", "i4", "preprocessing.sample_count"),
    ("origin", "f8", "preprocessing.origin"),
    ("before", "f8", "seasonality.last_value"),
    ("before_last", "f8", "seasonality.second_last_value"),
    ("quick_level", "f8", "baseline.ewma_fast"),
    ("level", "f8", "baseline.ewma_medium"),
    ("raw_level", "f8", "baseline.ewma_raw"),
    ("base", "f8", "baseline.ewma_slow"),
    ("sudden", "f8", "baseline.medium_deviation"),
    ("far", "f8", "baseline.sustained_deviation"),
    ("unrest", "f8", "baseline.recent_variance"),
    ("held_since", "f8", "baseline.frozen_since"),
    ("held_offset", "f8", "baseline.frozen_level"),
    ("held_noise", "f8", "baseline.frozen_variance"),
    ("excused_offset", "f8", "baseline.rebaselined_level"),
    ("excused_far", "f8", "baseline.rebaselined_deviation"),
    ("shift", "f8", "baseline.accepted_shift"),
    ("shifted_until", "f8", "baseline.shift_absorbed_at"),
    ("centre", "f8", "scale.median"),
    ("floor", "f8", "scale.floor"),
    ("ceiling", "f8", "scale.ceiling"),
    ("spread", "f8", "scale.sustained_scale"),
    ("residual_spread", "f8", "scale.residual_scale"),
    ("sudden_spread", "f8", "scale.medium_scale"),
    ("sudden_peak", "f8", "scale.medium_peak"),
    ("change_spread", "f8", "scale.fast_scale"),
    ("resolution", "f8", "scale.resolution"),
    ("block_length", "i4", "scale.block_length"),
    ("block_filled", "i4", "scale.block_fill"),
    ("blocks_kept", "i4", "scale.block_count"),
    ("block", ("f8", 8), "scale.current_block"),
    ("days", "i4", "seasonality.profile_days"),
    ("allowance_up", "f8", "seasonality.upper_tolerance"),
    ("allowance_down", "f8", "seasonality.lower_tolerance"),
    ("slot_sum", "f8", "seasonality.bin_sum"),
    ("slot_count", "f8", "seasonality.bin_count"),
    ("slot_high", "f8", "seasonality.bin_max"),
    ("slot_low", "f8", "seasonality.bin_negated_min"),
    ("slot_rise", "f8", "seasonality.bin_max_rise"),
    ("slot_fall", "f8", "seasonality.bin_max_fall"),
    ("drift_from", "f8", "trend.start_level"),
    ("drift_to", "f8", "trend.end_level"),
    ("drift_reported_at", "f8", "trend.reported_at"),
    ("worst_gradual", "i1", ""),
    ("extent", "f8", ""),
    ("charge", "f8", "attribution.contribution"),
    ("worst", "f8", "attribution.max_distance"),
    ("worst_actual", "f8", "attribution.actual"),
    ("worst_expected", "f8", "attribution.expected"),
    ("profile", ("f4", 96), "seasonality.profile"),
    ("charted", ("f8", (40, 2)), "history.values"),
    ("codes", ("i1", (768, 2)), "history.codes"),
    ("blocks", ("f4", (8, 32)), "scale.blocks"),
    ("allowances", ("f4", (2, 48)), "seasonality.tolerances"),
    ("means", ("f4", (7, 96)), "seasonality.bin_means"),
    ("extremes", ("f4", (2, 7, 48)), "seasonality.extremes"),
    ("weekly", ("f4", (2, 14, 12)), "seasonality.weekly_extremes"),
    ("daily", ("f4", 8), ""),
]
# An empty key marks a field that moved out of the array, repeated another, or only lived for one record.
_HOST_FIELDS: list[tuple[str, Any, str]] = [
    ("first_us", "i8", "clock.first_us"),
    ("last_us", "i8", "clock.last_us"),
    ("warm_from_us", "i8", "clock.warm_from_us"),
    ("records", "i8", "clock.record_count"),
    ("stale", "i8", "clock.stale_count"),
    ("bad_values", "i8", "validity.invalid_value_count"),
    ("day", "i8", "calendar.day"),
    ("slot", "i8", "calendar.profile_bin"),
    ("interval", "f8", "clock.interval"),
    ("log_score", "f8", "score.log_score"),
    ("afterglow", "f8", "score.log_floor"),
    ("ten_minute_rate", "f8", "baseline.adaptive_alpha"),
    ("three_hour_rate", "f8", "baseline.slow_alpha"),
    ("threshold", "f8", "threshold.value"),
    ("tolerance", "f8", "threshold.multiplier"),
    ("peak", "f8", "threshold.window_peak"),
    ("held_share", "f8", ""),
    ("held_lately", "f8", ""),
    ("peak_length", "i8", "threshold.window_length"),
    ("peak_filled", "i8", "threshold.window_fill"),
    ("peaks_kept", "i8", "threshold.peak_count"),
    ("peaks", ("f4", 56), "threshold.peaks"),
    ("open", "i8", "alarm.is_open"),
    ("quiet", "i8", "alarm.below_threshold_count"),
    ("last_loud_us", "i8", "alarm.last_anomalous_us"),
    ("accepted", "i8", "alarm.is_level_accepted"),
    ("excusing", "i8", ""),
    ("chart_at", "i8", ""),
    ("grave_records", "i8", "attribution.critical_record_count"),
    ("pardon_in_use", "i8", ""),
    ("pardon_used_at", "i8", "suppression.last_match_index"),
    ("top_score", "f8", "attribution.max_score"),
    ("refit_at", "i8", "svdd.refit_at"),
    ("sample_every", "i8", "svdd.sample_period"),
    ("sampled", "i8", "svdd.sample_count"),
    ("must_relearn", "i8", ""),
    ("novelty_gamma", "f8", ""),
    ("svm_gamma", "f8", ""),
    ("svm_offset", "f8", ""),
    ("trust", "f8", ""),
    ("lasting_rate", "f8", ""),
    ("suspicion", "f8", "classifier.smoothed_score"),
    ("lasting_suspicion", "f8", "classifier.persistent_score"),
    ("disallowed", ("i1", 48), "calendar.disabled_bins"),
    ("vouched", ("i1", 14), "calendar.normal_days"),
    ("recall_us", ("i8", 768), "history.times_us"),
    ("recall_strength", ("f4", 768), "history.alert_ratios"),
    ("recall_score", ("f4", 768), "history.scores"),
]

FORMAT_1_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype([(key or old_name, kind) for old_name, kind, key in fields], align=True)
    for name, fields in (("host", _HOST_FIELDS), ("metric", _METRIC_FIELDS))
}
"""The two layouts of format 1, with the keys of format 2 as their field names."""

# By the type of a format 1 object, the keys that changed.
_RENAMED_KEYS: dict[str, dict[str, str]] = {
    "Blame": {},
    "Episode": {
        "blames": "attributions",
        "taught_name": "learned_fault",
        "charted": "values",
        "bands": "band_widths",
        "trends": "daily_means",
    },
    "Host": {
        "cell": "host_state",
        "novelty": "svdd",
        "taught": "classifier",
        "pardons": "suppression_rules",
        "returned": "reverted_shifts",
        "episodes": "incidents",
        "tail_from": "tail_index",
    },
    "Lesson": {"still_rising": "bias_correction"},
    "Novelty": {"samples": "new_samples", "support": "support_vectors"},
    "Recalled": {"strength": "alert_ratios"},
    "Recorder": {
        "first": "first_index",
        "numbers": "record_indices",
        "rows": "window",
        "charted": "values",
        "collected": "collected_count",
    },
    "Roster": {"names": "metric_names", "metrics": "metric_states"},
    "Sample": {"reach": "bounds", "spreads": "scales"},
    "Shift": {"slot": "profile_bin"},
    "Taught": {
        "support": "support_vectors",
        "weights": "coefficients",
        "picked": "selected_features",
        "trust": "weight",
        "lasting_rate": "persistence_alpha",
    },
}
_NEVER_US, _DAY_US = -(2**62), 86_400_000_000
_KINDS = {"Episode": "incident", "Host": "host", "Lesson": "feedback"}


def migrate_format_1(value: Any) -> Blob:
    """Convert the value of a format 1 blob to a blob of format 2."""
    return Blob(2, "feedback log" if isinstance(value, list) else _KINDS[value["type"]], _convert(value))


def _convert(value: Any) -> Any:
    if isinstance(value, list):
        return [_convert(item) for item in value]
    if not isinstance(value, dict):
        return value
    old_type = value.pop("type")
    if old_type == "tuple":
        return _convert(value["items"])
    new_keys = _RENAMED_KEYS[old_type]
    if old_type in ("Roster", "Sample") and value["names"] == {"type": "tuple", "items": []}:
        value["names"] = NameList(())
    converted = {new_keys.get(key, key): _convert(item) for key, item in value.items()}
    if old_type == "Host":
        (host_state,) = converted["host_state"]
        for flag in ("alarm.is_open", "must_relearn"):  # these were 64-bit integers
            if host_state[flag] not in (0, 1):
                raise ValueError(f"{flag} must be 0 or 1, got {host_state[flag]}")
        converted |= converted.pop("roster") | {"collect_at": int(host_state["chart_at"])}
        converted["host_state"] = _add_long_gap(converted["host_state"])
        if converted["recorder"]:
            opened_us = converted["recorder"]["start_us"]
            converted["host_state"] = _add_integer_fields(converted["host_state"], {"alarm.opened_us": opened_us})
        converted["svdd"]["gamma"] = float(host_state["novelty_gamma"])
    return converted


def _add_long_gap(host_array: Any) -> Any:
    """Find the longest gap of over a day in the history buffer, which format 1 did not note.

    Without it, a state that once accepted a record dated years ahead would skip every later record.
    """
    times_us = np.unique(host_array["history.times_us"])
    gaps_us = np.diff(times_us := times_us[times_us > _NEVER_US])
    if not len(gaps_us) or gaps_us.max() <= max(_DAY_US, 10e6 * host_array["clock.interval"][0]):
        return host_array
    index = gaps_us.argmax()
    gap_fields = {
        "clock.gap_start_us": times_us[index],
        "clock.gap_end_us": times_us[index + 1],
        "clock.gap_record_count": host_array["clock.record_count"][0] - (len(gaps_us) - index),
    }
    return _add_integer_fields(host_array, gap_fields)


def _add_integer_fields(host_array: Any, values: dict[str, int]) -> Any:
    fields = [(key, host_array.dtype[key]) for key in host_array.dtype.names]
    extended = np.zeros(1, [*fields, *((key, "i8") for key in values)])
    for key in extended.dtype.names or ():
        extended[key] = values[key] if key in values else host_array[key]
    return extended
