"""The fleet timeline: each host's scores as a heat strip, built from a summary of bounded size."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import tzinfo

import polars as pl

from oddhost.core.incident import HostStatus, Incident
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.report.axes import Extent, LinearScale, Tick, compute_time_ticks

MAX_CELLS = 256
"""The maximum number of time cells for each host."""
WIDTH = 1000
"""The width of a strip's SVG view box."""

_SCORE_LEVELS = (("quiet", 2.0), ("elevated", 3.0), ("moderate", 5.0), ("high", 10.0), ("extreme", float("inf")))
"""Each level's CSS class and maximum score. A normal record scores about 1, but a cell shows its highest score."""
_UNSCORED_LEVEL = "unscored"
_MAX_BRIDGED_INTERVALS = 1.5
"""Cells that are further apart than this many of a host's sampling intervals have a gap between them."""


def get_score_level(score: float) -> str:
    """Return the CSS class that colours `score`. NaN is unscored."""
    return next((level for level, max_score in _SCORE_LEVELS if score <= max_score), _UNSCORED_LEVEL)


class ScoreSummary:
    """The highest score of each host in each time cell. Cells double in length as the time range grows.

    Attributes
    ----------
    cell_seconds : int
        The length of a cell.
    cells : polars.DataFrame
        Columns `host`, `cell` (seconds since the Unix epoch, divided by `cell_seconds`) and `score`.
    time_range : LinearScale or None
        From the first record to the last, in seconds since the Unix epoch. None until there is a record.
    """

    def __init__(self) -> None:
        self.cell_seconds = 1
        self.cells = pl.DataFrame(schema={"host": pl.String, "cell": pl.Int64, "score": pl.Float64})
        self.time_range: LinearScale | None = None

    def add(self, scores: pl.DataFrame) -> None:
        """Merge a frame that `Monitor.observe` returned into the summary."""
        if scores.is_empty():
            return
        seconds = scores["time"].dt.epoch("us") // MICROSECONDS_PER_SECOND
        bounds = [*seconds.to_frame().select(low=pl.min("time"), high=pl.max("time")).row(0)]
        bounds += [self.time_range.low, self.time_range.high] if self.time_range else []
        self.time_range = LinearScale(min(bounds), max(bounds))
        old_cell_seconds = self.cell_seconds
        while self.time_range.high // self.cell_seconds - self.time_range.low // self.cell_seconds >= MAX_CELLS:
            self.cell_seconds *= 2
        old_cells = self.cells.with_columns(pl.col("cell") // (self.cell_seconds // old_cell_seconds))
        new_cells = scores.select("host", (seconds // self.cell_seconds).alias("cell"), "score").cast(old_cells.schema)
        self.cells = pl.concat([old_cells, new_cells]).group_by("host", "cell").agg(pl.max("score"))


@dataclass(frozen=True)
class HeatStrip:
    """One host's row of the timeline: SVG path data for each score level, and the position of each incident."""

    host: str
    level_paths: dict[str, str]
    marks: list[tuple[Incident, Extent]]


@dataclass(frozen=True)
class Timeline:
    """The heat strips of all hosts on one time axis.

    Attributes
    ----------
    strips : list of HeatStrip
        Ordered by the number of critical incidents, then of all incidents, highest first.
    ticks : list of Tick
        Ticks of the time axis.
    out_of_range_count : int
        The number of incidents, from a saved state, that lie outside the time range of the scores.
    """

    strips: list[HeatStrip]
    ticks: list[Tick]
    out_of_range_count: int


def build_timeline(
    summary: ScoreSummary, hosts: Sequence[HostStatus], incidents: Sequence[Incident], zone: tzinfo
) -> Timeline | None:
    """Lay out a strip for each host. Returns None if `summary` has no record."""
    if summary.time_range is None:
        return None
    scale = LinearScale(summary.time_range.low, summary.time_range.high + 1)
    last_record_times = {status.host: status.last for status in hosts}
    marks = defaultdict(list)
    for incident in incidents:
        start, end = incident.start.timestamp(), (incident.end or last_record_times[incident.host]).timestamp()
        if end >= scale.low and start <= scale.high:
            marks[incident.host].append((incident, scale.get_extent(start, end)))
    level_paths = _build_level_paths(summary, hosts, scale)
    strips = [HeatStrip(status.host, level_paths.get(status.host, {}), marks[status.host]) for status in hosts]
    out_of_range_count = len(incidents) - sum(len(strip.marks) for strip in strips)
    return Timeline(sorted(strips, key=_get_sort_key), compute_time_ticks(scale, zone, max_count=8), out_of_range_count)


def _get_sort_key(strip: HeatStrip) -> tuple[int, int, str]:
    critical_count = sum(incident.severity == "critical" for incident, _ in strip.marks)
    return -critical_count, -len(strip.marks), strip.host


def _build_level_paths(
    summary: ScoreSummary, hosts: Sequence[HostStatus], scale: LinearScale
) -> dict[str, dict[str, str]]:
    """Return SVG path data by host and score level, with adjacent cells of one level merged into bars.

    A cell extends to the host's next cell, unless records are missing between the two.
    """
    cell_seconds = summary.cell_seconds
    max_steps = {status.host: cell_seconds + _MAX_BRIDGED_INTERVALS * (status.interval or 0) for status in hosts}
    max_step = pl.col("host").replace_strict(max_steps, default=cell_seconds, return_dtype=pl.Float64)
    start = pl.col("cell") * cell_seconds
    next_start = start.shift(-1).over("host")
    level = pl.coalesce(
        *(pl.when(pl.col("score") <= max_score).then(pl.lit(name)) for name, max_score in _SCORE_LEVELS),
        pl.lit(_UNSCORED_LEVEL),
    )

    def to_x(seconds: pl.Expr) -> pl.Expr:
        return ((seconds - scale.low) / (scale.high - scale.low) * WIDTH).clip(0, WIDTH).round().cast(pl.Int32)

    left, right = pl.col("left"), pl.col("right")
    bars = (
        summary.cells.sort("host", "cell")
        .select(
            "host",
            level=level,
            left=to_x(start),
            right=to_x(pl.when(next_start - start <= max_step).then(next_start).otherwise(start + cell_seconds)),
        )
        .with_columns(
            run=(left.ne_missing(right.shift()) | pl.col("level").ne_missing(pl.col("level").shift())).cum_sum()
        )
        .group_by("host", "level", "run", maintain_order=True)
        .agg(left.first(), right.last())
        .group_by("host", "level", maintain_order=True)
        .agg(pl.format("M{} 1H{}", left, right).str.join(""))
    )
    level_paths: dict[str, dict[str, str]] = defaultdict(dict)
    for host, level_name, path in bars.iter_rows():
        level_paths[host][level_name] = path
    return level_paths
