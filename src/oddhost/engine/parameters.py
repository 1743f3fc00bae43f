"""The engine's tuning constants, each with its unit, meaning and origin.

The origins are:

- `_derived`: follows from the papers, from arithmetic or from another constant.
- `_tuned`: adjusted while watching results on the benchmark hosts or the fault-injection campaign.
- `_arbitrary`: a round value chosen by judgement, with no recorded measurement.

A *scale* is a metric's typical deviation (features/scale.py), so a value in scales is a robust z-score. An *alpha* is
the smoothing factor of an exponentially weighted moving average (EWMA). Sizes of stored arrays are not tunable, and
are defined beside their fields.

Numba compiles these values into the code. For experiments, `ODDHOST_ENGINE_PARAMETERS` takes a JSON object of
overrides by name, which is read at import.
"""

import json
import math
import os
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

from oddhost.core.errors import OddhostError
from oddhost.core.time import SECONDS_PER_DAY, SECONDS_PER_HOUR

OVERRIDES_VARIABLE = "ODDHOST_ENGINE_PARAMETERS"

_Number = TypeVar("_Number", int, float)
_Origin = Literal["derived", "tuned", "arbitrary"]


class Parameter(NamedTuple):
    """One row of the table."""

    default: float
    unit: str
    meaning: str
    origin: _Origin


_rows: list[Parameter] = []


def _create_definer(origin: _Origin) -> Callable[[_Number, str, str], _Number]:
    def define(default: _Number, unit: str, meaning: str) -> _Number:
        _rows.append(Parameter(default, unit, meaning, origin))
        return default

    return define


def _to_alpha(half_life: float) -> float:
    return 1 - math.pow(0.5, 1 / half_life)


_derived, _tuned, _arbitrary = _create_definer("derived"), _create_definer("tuned"), _create_definer("arbitrary")
_names_before_table = {*globals(), "_names_before_table"}

# features/clock.py
WARM_UP_RECORDS = _arbitrary(120, "records", "A host or a metric gets no score before this many")
WARM_UP_SECONDS = _arbitrary(300, "s", "A host gets no score before this long")
INTERVAL_MIN_STEP = _arbitrary(0.02, "fraction", "Smallest limit on the change of the interval estimate per record")
LONG_GAP = _arbitrary(SECONDS_PER_DAY, "s", "A longer gap between records may come from a wrong timestamp")
LONG_GAP_INTERVALS = _arbitrary(10, "intervals", "Such a gap is also longer than this")
GAP_MERGE_RECORDS = _arbitrary(10, "records", "A further gap within this many belongs to the same wrong times")
GAP_CONFIRMATION_RECORDS = _arbitrary(
    120, "records", "Until this many follow such a gap, a record inside it undoes them"
)
SHORT_INTERVAL = _tuned(45, "s", "At shorter intervals, a fault of a minute has a visible start and end")

# features/preprocessing.py
WRAPPED_READING = _derived(1e17, "value", "A 64-bit counter that went backwards gives rates above this")
WRAPPED_JUMP = _arbitrary(1e6, "factor", "Such a reading is invalid if it exceeds the previous one by this much")
COUNTER_RISES_PER_FALL = _arbitrary(24, "rises", "A metric of unknown kind is a counter from this many per fall")
GAUGE_FALLS = _arbitrary(2, "falls", "A metric of unknown kind is a gauge after more than this many")
COUNTER_FALL_DECAY = _arbitrary(0.98, "per record", "Decay of an inferred counter's count of falls")
COUNTER_MAX_FALLS = _arbitrary(3.5, "falls", "An inferred counter becomes a gauge at this decayed count")
COUNTER_RESET_FRACTION = _arbitrary(0.9, "fraction", "A counter that falls below this much of its reading was reset")
WRAP_MAX_GROWTH = _arbitrary(10, "factor", "A fall is a 32-bit wrap if it implies at most this times the last increase")
WRAP_MAX_FRACTION = _arbitrary(0.75, "fraction", "It must also imply at most this much of 2**32")
GAP_INTERVALS = _arbitrary(4, "intervals", "A longer time between a metric's readings is a gap")
METRIC_INTERVAL_ALPHA = _arbitrary(0.1, "alpha", "EWMA of the time between a metric's readings")
CARRY_FORWARD_INTERVALS = _arbitrary(3, "intervals", "A missing metric keeps its deviations for this long")
METRIC_EXPIRY = _arbitrary(8 * SECONDS_PER_DAY, "s", "A metric absent for this long gives up its state")
DEAD_METRIC_INTERVALS = _arbitrary(10, "intervals", "A metric absent for this long is dead, and gives way at the limit")
SLOW_METRIC_INTERVAL = _arbitrary(2 * SECONDS_PER_DAY, "s", "A metric with one reading waits this long for a second")
MAX_SLOW_METRICS = _arbitrary(512, "metrics", "Above this many such metrics, none waits")
SPARE_DEAD_METRICS = _arbitrary(32, "metrics", "Above this many, dead metrics are kept only as long as they lived")

# features/seasonality.py
PROFILE_MIN_BINS = _arbitrary(24, "bins", "A daily profile needs this many quarter hours with data")
PROFILE_SETTLED_DAYS = _tuned(3, "days", "A profile is trusted from this many")
MEDIAN_FILTER_MAX_INTERVAL = _arbitrary(150, "s", "Up to this interval, one-record spikes do not widen tolerances")
TOLERANCE_MARGIN = _tuned(1.3, "factor", "Margin on a recurring peak, whose size varies")
TOLERANCE_TYPICAL_QUANTILE = _tuned(0.4, "quantile", "The peak that most days reach")
TOLERANCE_NOISE_FACTOR = _tuned(1.6, "factor", "A peak gets a tolerance above this multiple of the median peak")
TOLERANCE_NOISE_DISCOUNT = _tuned(0.7, "fraction", "The part of that noise level subtracted from a tolerance")

# features/baseline.py
SMOOTHING_ALPHA = _tuned(_to_alpha(2), "alpha", "EWMA of deviations and scores, with a half-life of 2 records")
FAST_ALPHA = _tuned(0.25, "alpha", "The fast EWMA of the residual")
MEDIUM_ALPHA = _tuned(_to_alpha(20), "alpha", "The medium EWMA of the residual, with a half-life of 20 records")
ADAPTIVE_HALF_LIFE = _tuned(600, "s", "Half-life of EWMAs that must follow the daily curve themselves")
SLOW_HALF_LIFE = _tuned(3 * SECONDS_PER_HOUR, "s", "Half-life of the slow EWMA of the residual")
MEDIUM_DEVIATION_BOUND = _tuned(2, "factor", "The medium deviation is at most this multiple of the sustained one")
NOVEL_CHANGE_BOUND = _tuned(5, "factor", "A fast deviation is novel up to this multiple of the sustained one")
SUSTAINED_MEMORY_CLIP = _tuned(2, "freeze limits", "Clip on the memory of the smoothed deviations")
VANISHED_FRACTION = _arbitrary(0.02, "fraction", "A metric below this much of its floor has vanished")
RESET_RATIO = _tuned(8, "factor", "An EWMA is reset only if it is this many times as far as the residual")
FREEZE_EXIT = _tuned(0.5, "freeze limits", "The slow EWMA resumes below this sustained deviation")
FREEZE_MAX_DURATION = _arbitrary(SECONDS_PER_DAY, "s", "A level that lasts this long becomes the baseline")
NEAR_CAPACITY = _arbitrary(0.1, "fraction", "A level with less than this much headroom is not accepted")
HOLD_DELAY = _arbitrary(SECONDS_PER_HOUR, "s", "A freeze of this length can hold a host's levels, for this long")
CONFIRMED_FRACTION = _arbitrary(0.75, "fraction", "A confirmation of this much of an open incident holds its levels")
FREEZE_OPENING_RECORDS = _tuned(10, "records", "A freeze of this length opens an incident by itself")
BRIEF_FREEZE_DURATION = _tuned(300, "s", "At short intervals, a freeze younger than this can end in one record")
FROZEN_JUMP = _arbitrary(4, "standard deviations", "A frozen metric's level follows a larger step at once")
FROZEN_VARIANCE_ALPHA = _arbitrary(0.1, "alpha", "EWMA of the variance around a frozen metric's level")

# features/scale.py
FIRST_BLOCK_LENGTH = _arbitrary(8, "records", "Length of a new metric's blocks")
MAX_BLOCK_DURATION = _tuned(36 * SECONDS_PER_HOUR, "s", "Blocks double up to this duration")
WINSORIZE_QUANTILE = _tuned(0.85, "quantile", "Blocks above this are capped in a scale")
RANGE_QUANTILE = _tuned(0.95, "quantile", "Blocks above this do not count towards a metric's range")
MIN_SCALE_OF_RANGE = _tuned(0.02, "fraction", "A scale is at least this much of the metric's range")
MIN_SCALE_DIVISOR = _arbitrary(10, "divisor", "A scale is at least the smallest relevant change over this")
SMALL_SAMPLE_RECORDS = _tuned(30, "records", "Scales are multiplied by 1 + this / the number of samples")
PEAK_MIN_SCALES = _tuned(3, "minimum scales", "Added to a metric's typical peak")
FLOOR_QUANTILE = _arbitrary(0.1, "quantile", "A metric's floor, among the blocks' minima")
CEILING_QUANTILE = _arbitrary(0.75, "quantile", "A metric's ceiling, among the blocks' maxima")
MIN_FLOOR_FRACTION = _arbitrary(0.03, "fraction", "A floor below this much of the median is no floor")
LARGE_INTEGER = _arbitrary(10, "value", "From this size, an integer metric is a rounded value and not an event count")
ROUNDING_SCALE = _derived(0.5, "value", "Smallest scale of a rounded metric")
EVENT_COUNT_SCALE = _arbitrary(0.2, "value", "Smallest scale of a metric that counts single events")
FIRST_MOVE_SCALES = _arbitrary(100, "scales", "The size given to the first move of a constant metric")
LEARNING_CLIP = _tuned(3, "scales", "The scales learn a larger deviation as 1, or as the host's cubed volatility")
VARIANCE_ALPHA = _tuned(_to_alpha(100), "alpha", "EWMA of the squared medium deviation, half-life 100 records")
SPIKE_CLIP = _arbitrary(40, "scales", "Clip on the deviations that enter the spike variance")
DESEASONALIZED_MAX_SUSTAINED = _tuned(2, "fast scales", "With a first profile, cap on earlier sustained deviations")
DESEASONALIZED_MIN_MEDIUM = _tuned(0.8, "fast scales", "With a first profile, floor of earlier medium deviations")

# features/trend.py
TREND_MIN_BINS = _arbitrary(19, "bins", "A daily mean needs this many quarter hours with data")
TREND_MIN_FRACTION = _arbitrary(0.03, "fraction", "Smallest relative change that is a drift")
TREND_MIN_SCORE = _tuned(13.0, "squared z-score", "Significance of a drift over days, or of one in a utilization")
TREND_STRICT_SCORE = _tuned(22.0, "squared z-score", "Significance of any other drift")
TREND_MAX_SLOWDOWN = _tuned(0.1, "fraction", "A smooth drift that loses more of its slope is levelling off")

# features/findings.py, features/flatline.py and features/load.py
FINDING_SIZE = _derived(1.5, "limits", "Size of a finding that has no degrees: enough to open, and not critical")
FLATLINE_MIN_DURATION = _arbitrary(SECONDS_PER_HOUR, "s", "A shorter run of equal values is no flatline")
FLATLINE_MARGIN = _tuned(10, "factor", "A flatline is this many times as long as the usual runs")
LOAD_MEMORY = _arbitrary(3 * SECONDS_PER_DAY, "s", "Time constant of a regression, and of its count of breaks")
LOAD_MAX_UNEXPLAINED = _tuned(0.1, "fraction", "Variance that a tight relation may leave")
LOAD_LIMIT = _tuned(5.0, "standard deviations", "A larger residual is an outlier")
LOAD_MIN_FRACTION = _tuned(0.15, "fraction", "An outlier is also at least this much of the predicted value")
LOAD_CORRELATION_MARGIN = _tuned(1.5, "factor", "Widens both limits where the predictor is not known to be demand")
LOAD_RANGE = _arbitrary(3.0, "standard deviations", "Demand further from its mean is a surge, and opens no break")
LOAD_MAX_BREAKS = _tuned(2.5, "breaks", "A relation that has recently had more reports none")
LOAD_SWITCH_FACTOR = _arbitrary(3, "divisor", "A new predictor must divide the unexplained variance by this")

# features/exhaustion.py and incidents/forecasts.py
FORECAST_HORIZON = _arbitrary(3 * SECONDS_PER_DAY, "s", "Exhaustion within this time opens an incident")
CRITICAL_TIME_LEFT = _arbitrary(12 * SECONDS_PER_HOUR, "s", "Exhaustion within this time is critical")
RAMP_MAX_UNEXPLAINED = _arbitrary(
    0.1, "fraction", "Variance that a ramp's line may leave; for a step it is 0.25 or more"
)
RAMP_MAX_EXTRAPOLATION = _arbitrary(4, "windows", "A ramp's line is trusted this far ahead")
RAMP_STANDARD_ERRORS = _tuned(2.0, "standard errors", "Margin by which a new ramp must not be levelling off")
FORECAST_HYSTERESIS = _arbitrary(1.5, "factor", "Relaxes the conditions above while a forecast is open")
FORECAST_MIN_TIMEOUT = _arbitrary(SECONDS_PER_HOUR, "s", "A forecast ends no sooner than this after its ramp")
FULL_FRACTION = _arbitrary(0.03, "fraction", "A resource with no more than this left is full")
RESET_MIN_FRACTION = _arbitrary(0.3, "fraction", "A ramp was reset if this much of its loss comes back")
RESET_MARGIN = _arbitrary(0.6, "fraction", "A ramp is unusual below this much of the headroom at the last reset")
RESET_MEMORY = _arbitrary(35 * SECONDS_PER_DAY, "s", "A reset is remembered for this long")

# features/extraction.py
NOISE_DEVIATION = _tuned(2.0, "scales", "Deviations up to this are no evidence")
CO_DEVIATION_MIN_METRICS = _tuned(8, "metrics", "The co-deviation is averaged over at least this many")

# scoring/evidence.py
NOISE_GROWTH = _tuned(0.8, "factor", "The noise level is at least this times the expected maximum over the metrics")
CO_DEVIATION_WEIGHT = _tuned(0.2, "exponent", "Weight of the co-deviation in the joint evidence")
JOINT_SVDD_WEIGHT = _tuned(0.1, "exponent", "Weight of the SVDD's distance in it")
JOINT_SCORE_WEIGHT = _tuned(0.25, "exponent", "Weight of the smoothed score in it; the top deviation has the rest")
JOINT_MIN_MAGNITUDE = _tuned(4.0, "evidence", "Joint evidence opens no incident with less magnitude")
TERM_OFFSET = _tuned(0.3, "scales", "Added to the co-deviation and to that distance, so that 0 decides no product")
JOINT_SENSITIVITY_POWER = _tuned(1 / 3, "exponent", "False incidents fall with the sixth power of the joint threshold")

# scoring/recurrence.py
EXCURSION_RATIO = _tuned(0.6, "alert ratio", "Records from this form an excursion")
RECURRENCE_MAX_UNEXPLAINED = _tuned(0.6, "fraction", "An earlier excursion is similar if it leaves less of a record")
RECURRENCE_COUNT = _tuned(7, "excursions", "What had this many similar ones in a week is normal")
TAIL_FRACTION = _arbitrary(0.1, "fraction", "Just after an incident, up to this much of its peak opens no other")
SCHEDULE_JITTER = _arbitrary(1800, "s", "A scheduled job's periods differ by at most this, and by a tenth")

# scoring/threshold.py
INITIAL_THRESHOLD = _arbitrary(20.0, "evidence", "The threshold until a host has enough peaks")
INITIAL_JOINT_THRESHOLD = _arbitrary(6.0, "evidence", "The joint threshold until then")
MIN_THRESHOLD = _tuned(5.0, "evidence", "Above Gaussian noise, so that a calm host raises no incidents")
MIN_JOINT_THRESHOLD = _tuned(1.95, "evidence", "Keeps small blips on a calm host from raising incidents")
FIRST_PEAK_WINDOW = _arbitrary(16, "records", "Length of a new host's peak windows")
PEAK_WINDOW = _tuned(3 * SECONDS_PER_HOUR, "s", "Peak windows double up to this duration")
PEAK_WINDOW_REACHED = _arbitrary(0.9, "fraction", "Windows of this much of that duration stop doubling")
PEAK_WINDOW_POWER = _tuned(0.1, "exponent", "Growth of peaks with the window's duration")
MIN_PEAKS = _arbitrary(4, "windows", "The threshold is estimated from this many")
SMALL_SAMPLE_PEAKS = _tuned(2, "windows", "The threshold is multiplied by 1 + this / the number of peaks")
PEAK_DISPERSION_POWER = _tuned(2.5, "exponent", "Growth of the threshold with the ratio of the peaks' quartiles")
MAX_DISPERSION_FACTOR = _tuned(12.0, "factor", "Cap on that growth")
JOINT_THRESHOLD_GAIN = _tuned(1.46, "factor", "The joint threshold is this times a power of the peaks' upper quartile")
JOINT_THRESHOLD_POWER = _tuned(0.65, "exponent", "That power")
MAX_DISMISSAL_FACTOR = _arbitrary(2.0, "factor", "Frequent dismissals raise the thresholds by at most this")
VOLATILITY_START = _tuned(12.0, "evidence", "A host's volatility is its threshold over this, and at least 1")
VOLATILE_HOST = _tuned(1.25, "volatility", "From this, a host accepts levels sooner and trusts no mere correlation")
YOUNG_HOST_DURATION = _tuned(4 * SECONDS_PER_HOUR, "s", "Anomalous records are no peaks for this long after warm-up")
CALM_FREEZE_THRESHOLD = _tuned(4.5, "scales", "Freeze threshold on a calm host")

# scoring/svdd.py
SVDD_NU = _arbitrary(0.1, "fraction", "Upper bound on the training rows outside the sphere")
SVDD_MIN_ROWS = _derived(2, "rows", "Fewest training rows")
SVDD_MAX_ROWS = _arbitrary(96, "rows", "Size of the working set")
SVDD_SAMPLES_PER_REFIT = _arbitrary(24, "rows", "Normal records sampled between two fits")
SVDD_MIN_REFIT_RECORDS = _arbitrary(96, "records", "Shortest time between fits")
SVDD_MAX_REFIT_INTERVAL = _arbitrary(12 * SECONDS_PER_HOUR, "s", "Longest time between fits")
SVDD_REFIT_DIVISOR = _arbitrary(4, "divisor", "Between those bounds, that time is the host's age over this")
SOLVER_TOLERANCE = _arbitrary(1e-2, "KKT violation", "Stopping tolerance of the SVDD and the classifier")

# scoring/: each term is weight * log(value + offset). The offset keeps a value near 0 from deciding the product.
SVDD_WEIGHT = _tuned(3 / 9, "exponent", "Weight of the SVDD's distance")
CHANGE_WEIGHT = _tuned(4 / 9, "exponent", "Weight of the fast deviations' root mean square")
CHANGE_OFFSET = _tuned(0.2, "scales", "Offset of the fast deviations' root mean square")
PEAK_WEIGHT = _tuned(2 / 9, "exponent", "Weight of the peak exceedance")
PEAK_OFFSET = _tuned(0.05, "exceedance", "Offset of the peak exceedance")
ALERT_RATIO_WEIGHT = _tuned(0.3, "exponent", "Weight of 1 + the alert ratio")
CLASSIFIER_WEIGHT = _tuned(0.45, "per score", "Weight of the classifier's score in the log score")
SUPPRESSION_WEIGHT = _tuned(0.15, "exponent", "Weight of the unsuppressed fraction")
SCORE_FLOOR_ALPHA = _tuned(_to_alpha(15), "alpha", "EWMA under the score, with a half-life of 15 records")
SCORE_FLOOR_MAX = _tuned(math.log(1.75), "log score", "Cap on the values that enter that EWMA")
SCORE_SCALE = _tuned(1.2, "factor", "Gives a typical record a score of about 1")

# incidents/alarm.py
OPENING_MARGIN = _tuned(0.25, "alert ratio", "On a calm host, a single record must exceed 1 by this")
RESOLVE_DURATION = _tuned(600, "s", "An incident closes after this long below the threshold")
RESOLVE_MIN_RECORDS = _tuned(3, "records", "Lower bound of that time")
RESOLVE_MAX_RECORDS = _tuned(10, "records", "Upper bound of that time")
MIN_GAP_RECORDS = _tuned(2, "records", "This many in a row below the threshold are a gap in a fault")
EARLY_RESOLVE_DIVISOR = _tuned(20, "divisor", "A fault without gaps closes after its length over this")

# incidents/attribution.py
CRITICAL_ALERT_RATIO = _arbitrary(4.0, "alert ratio", "Records from this count towards a critical incident")
CRITICAL_RECORDS = _arbitrary(3, "records", "An incident is critical from this many of them")
ATTRIBUTION_MIN_DEVIATION = _arbitrary(3.0, "scales", "Metrics after the first are listed from this deviation")
ATTRIBUTION_MIN_FRACTION = _arbitrary(0.003, "fraction", "Metrics are listed from this much of the top contribution")
MAX_ATTRIBUTIONS = _arbitrary(8, "metrics", "Most metrics that an incident lists")

# incidents/record.py and incidents/sample.py
TRACE_LEAD_IN = _arbitrary(30, "records", "Records charted before an incident")
TRACE_TAIL = _arbitrary(20, "records", "Records charted after an incident")
TRACE_MAX_POINTS = _arbitrary(128, "points", "Longer incidents are downsampled to this")
TRACE_BAND = _arbitrary(3.0, "scales", "Half the width of a chart's expected band")
SAMPLE_ROWS = _arbitrary(16, "records", "Records kept with an incident or a verdict")

# feedback/classifier.py
MAX_VERDICTS = _arbitrary(20, "verdicts", "The latest verdicts of each label, and of each fault name, that are used")
CLASSIFIER_MAX_FEATURES = _arbitrary(96, "features", "Most features that are selected")
CLASSIFIER_FEATURE_FRACTION = _tuned(0.4, "fraction", "A feature is selected from this much of a fault's largest")
CLASSIFIER_GAMMA_GAIN = _tuned(0.35, "factor", "The kernel's gamma is this over the normal rows' mean squared norm")
CLASSIFIER_COST = _tuned(1.0, "C", "The SVM's penalty")
CLASSIFIER_MAX_WEIGHT = _tuned(1.5, "factor", "Cap on the classifier's weight beside the detector")
CLASSIFIER_PRIOR_CORRECT = _arbitrary(10.0, "records", "Correct normal predictions that each credibility starts with")
CLASSIFIER_ALERT_GAIN = _tuned(0.9, "per score", "The alert ratio is multiplied by exp(this * the classifier's score)")
CLASSIFIER_OPENING_SCORE = _tuned(1.25, "score", "A persistent classifier score of this size opens an incident")
CLASSIFIER_HYSTERESIS = _tuned(1.5, "factor", "Gain on the persistent score while an incident is open")
PERSISTENCE_GAIN = _tuned(3, "factor", "The persistent score's alpha is this over the faults' length in records")
PERSISTENCE_MIN_ALPHA = _tuned(0.1, "alpha", "Lower bound of that alpha")

# feedback/suppression.py
SUPPRESSION_MARGIN = _tuned(1.5, "factor", "A rule covers this multiple of the dismissed deviations")
SUPPRESSION_MIN_DEVIATION = _tuned(3.0, "scales", "A metric is part of a pattern from this")
SUPPRESSION_MIN_SIMILARITY = _tuned(0.5, "cosine", "A rule matches from this similarity")
SUPPRESSION_STICKY_RECORDS = _tuned(10, "records", "A rule applies this long after a match, as its pattern fades")
SUPPRESSION_MIN_RATIO = _tuned(0.5, "alert ratio", "Rules do not apply below this")
NORMAL_DAY_MIN_DURATION = _arbitrary(3 * SECONDS_PER_HOUR, "s", "A dismissal of this length labels its days normal")

# feedback/verdicts.py and feedback/level_shifts.py
REPLAY_LEAD_IN = _arbitrary(6 * SECONDS_PER_HOUR, "s", "Records before a verdict's range that are fetched for replay")

# feedback/naming.py
MIN_SIMILARITY = _arbitrary(0.6, "cosine", "Incidents are listed as similar from this")
NAMING_CLEAR_MOVE = _tuned(2.0, "log2(1 + scales)", "Metrics that moved less count for less")
NAMING_POWER = _tuned(0.75, "exponent", "Flattens signatures: which metrics moved says more than how far")
NAMING_MIN_SIZE = _tuned(0.6, "norm", "A smaller signature gets no name")
NAMING_FAINT_SIZE = _tuned(1.5, "norm", "From this size, a signature needs the faint fault's match")
NAMING_MEDIUM_SIZE = _tuned(3.0, "norm", "Above this size, the required match rises")
NAMING_STRONG_SIZE = _tuned(9.0, "norm", "From this size, a signature needs the strong fault's match")
NAMING_FAINT_MATCH = _tuned(0.65, "cosine", "Required match of a faint fault, which noise blurs")
NAMING_STRONG_MATCH = _tuned(0.8, "cosine", "Required match of a strong fault")

# feedback/suggestions.py
SUGGESTION_HOSTS = _arbitrary(4, "hosts", "Hosts searched for each suggestion requested")
SUGGESTION_CANDIDATES = _arbitrary(64, "records", "Records ranked on each host")
SUGGESTION_NEIGHBOURS = _arbitrary(10, "records", "Neighbours whose labels enter the query rule")
SUGGESTION_MIN_RATIO = _arbitrary(0.3, "alert ratio", "Records below this are not suggested")
SUGGESTION_SPACING = _arbitrary(15, "records", "Distance of a suggestion from incidents, verdicts and other ones")
SUGGESTION_METRICS = _arbitrary(3, "metrics", "Most metrics that a suggestion names")

TABLE = dict(zip([name for name in globals() if name not in _names_before_table], _rows, strict=True))
"""Every parameter by name."""


def _parse_overrides(text: str) -> dict[str, Any]:
    try:
        overrides = dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise OddhostError(f"{OVERRIDES_VARIABLE} must be a JSON object, got {text!r}") from error
    for name, value in overrides.items():
        if name not in TABLE:
            raise OddhostError(f"{OVERRIDES_VARIABLE} names the unknown parameter {name!r}")
        expected_type = type(TABLE[name].default)
        if type(value) not in (int, expected_type):
            raise OddhostError(f"{OVERRIDES_VARIABLE}: {name} must be of type {expected_type.__name__}, got {value!r}")
    return {name: type(TABLE[name].default)(value) for name, value in overrides.items()}


OVERRIDES = _parse_overrides(os.environ.get(OVERRIDES_VARIABLE) or "{}")
globals().update(OVERRIDES)
