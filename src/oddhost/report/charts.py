"""SVG geometry for a chart of one metric against its expected range, with a time range highlighted."""

from dataclasses import dataclass, replace
from datetime import tzinfo

import numpy as np

from oddhost.core.arrays import BoolArray, Float64Array, IndexArray, Int64Array
from oddhost.core.incident import Incident, Trace
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.knowledge import Knowledge, MetricMetadata
from oddhost.report.axes import Extent, LinearScale, Tick, compute_time_ticks, compute_value_ticks

WIDTH, HEIGHT = 600, 200
"""The size of the SVG view box. Coordinates are integers, which keeps a page with many charts small."""

# A time step is a gap if it exceeds both this multiple of its neighbours and this fraction of the whole trace.
_MIN_GAP_RATIO = 5
_MIN_GAP_FRACTION = 1 / 50


@dataclass(frozen=True)
class Chart:
    """The geometry of one chart.

    Attributes
    ----------
    actual, expected, band : str
        SVG path data of the actual values, the expected values and the expected range.
    highlight : Extent
        The shaded time range.
    time_ticks, value_ticks : list of Tick
        Ticks of the horizontal and the vertical axis.
    """

    actual: str
    expected: str
    band: str
    highlight: Extent
    time_ticks: list[Tick]
    value_ticks: list[Tick]


def build_incident_chart(trace: Trace, incident: Incident, knowledge: Knowledge, zone: tzinfo) -> Chart | None:
    """Chart `trace` with `incident` highlighted. Returns None if the trace has no finite value."""
    highlight = LinearScale(incident.start.timestamp(), incident.end.timestamp() if incident.end else np.inf)
    return build_chart(trace, highlight, knowledge.about(trace.name), zone)


def build_chart(
    trace: Trace, highlight: LinearScale, metadata: MetricMetadata, zone: tzinfo, time_scale: LinearScale | None = None
) -> Chart | None:
    """Chart `trace` with any time range highlighted.

    Parameters
    ----------
    trace : Trace
        The metric's actual and expected values.
    highlight : LinearScale
        The range to shade, in seconds since the Unix epoch.
    metadata : MetricMetadata
        The metric's unit and valid range.
    zone : tzinfo
        Time zone of the tick labels.
    time_scale : LinearScale or None, default=None
        The time axis, in seconds since the Unix epoch. None means from the trace's first point to its last.

    Returns
    -------
    Chart or None
        None if the trace has no finite value.
    """
    if not np.isfinite(trace.actual).any():
        return None
    trace = _clip_band(trace, metadata)
    seconds = trace.times.astype("datetime64[us]").astype(np.int64) / MICROSECONDS_PER_SECOND
    time_scale = time_scale or LinearScale(float(seconds[0]), float(seconds[-1]))
    value_scale = _compute_value_scale(trace)
    x, segment_ids = time_scale.to_percent(seconds) * WIDTH / 100, _label_segments(seconds)

    def build_polylines(*series: Float64Array) -> list[list[Int64Array]]:
        """Return the points of each series, for each run of rows in which all of them have values."""
        heights = [HEIGHT - np.clip(value_scale.to_percent(values), 0, 100) * HEIGHT / 100 for values in series]
        runs = _split_into_runs(np.isfinite(np.sum(series, axis=0)), segment_ids)
        return [[np.column_stack([x[run], y[run]]).round().astype(np.int64) for y in heights] for run in runs]

    outlines = (np.vstack([high, low[::-1]]) for high, low in build_polylines(trace.high, trace.low))
    return Chart(
        actual="".join(_format_path(line) for (line,) in build_polylines(trace.actual)),
        expected="".join(_format_path(line) for (line,) in build_polylines(trace.expected)),
        band="".join(_format_path(outline) + "z" for outline in outlines),
        highlight=time_scale.get_extent(highlight.low, highlight.high),
        time_ticks=compute_time_ticks(time_scale, zone, max_count=5),
        value_ticks=compute_value_ticks(value_scale, metadata, trace.rate),
    )


def _clip_band(trace: Trace, metadata: MetricMetadata) -> Trace:
    """Clip the expected range to the metric's valid range, so that no chart expects 110% idle."""
    # A percentage's limit just above 100 only tolerates rounding. A far higher one is real, as for several cores.
    is_percentage = metadata.unit == "%" and 100 < metadata.high < 110
    upper_limit = max(100, np.nanmax(trace.actual)) if is_percentage else metadata.high
    # A counter's valid range applies to its total, not to its rate.
    limits = (0, np.inf) if trace.rate else (metadata.low, upper_limit)
    return replace(trace, low=trace.low.clip(*limits), high=trace.high.clip(*limits))


def _compute_value_scale(trace: Trace) -> LinearScale:
    """Return a scale that covers every finite value with a margin, and starts at zero if the values come near it."""
    values = np.concatenate([trace.actual, trace.expected, trace.low, trace.high])
    values = values[np.isfinite(values)]
    low, high = float(values.min()), float(values.max())
    is_constant = high - low <= 1e-200
    margin = abs(high) * 0.1 + 1 if is_constant else max((high - low) * 0.06, abs(high) * 1e-9)
    starts_at_zero = not (trace.actual < 0).any() and low < high / 3 + margin
    return LinearScale(0 if starts_at_zero else low - margin, high + margin)


def _label_segments(seconds: Float64Array) -> Int64Array:
    """Return for each point the number of time gaps before it.

    A trace is downsampled unevenly, so each step is compared with its neighbours and not with a fixed interval.
    """
    steps = np.diff(seconds)
    if len(steps) < 3:
        return np.zeros(len(seconds), np.int64)
    padded_steps = np.pad(steps, 1, mode="reflect")
    neighbour_steps = np.maximum(padded_steps[:-2], padded_steps[2:])
    is_gap = (steps > _MIN_GAP_RATIO * neighbour_steps) & (steps > _MIN_GAP_FRACTION * steps.sum())
    return np.concatenate([[0], np.cumsum(is_gap)])


def _split_into_runs(is_present: BoolArray, segment_ids: Int64Array) -> list[IndexArray]:
    """Return the row indices of each run that contains no missing value and no time gap."""
    rows = np.flatnonzero(is_present)
    breaks = np.flatnonzero((np.diff(rows) > 1) | (np.diff(segment_ids[rows]) > 0)) + 1
    return np.split(rows, breaks) if len(rows) else []


def _format_path(points: Int64Array) -> str:
    """Return relative SVG path data, without the inner points of horizontal runs. A single point becomes a dot."""
    y = points[:, 1]
    is_kept = np.ones(len(y), bool)
    is_kept[1:-1] = (y[1:-1] != y[:-2]) | (y[1:-1] != y[2:]) | (points[1:-1, 0] == points[:, 0].max())
    steps = np.diff(points[is_kept], axis=0).ravel().tolist() or [0, 0]
    return f"M{points[0, 0]} {y[0]}l{' '.join(map(str, steps))}".replace(" -", "-")
