"""The fleet's heat map: a strip of anomaly scores for each host, with markers for its incidents."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from oddhost.core.incident import Incident, is_no_data
from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_HOUR
from oddhost.report.axes import Extent, LinearScale
from oddhost.report.timeline import WIDTH, HeatStrip, get_score_level
from oddhost.server.detection.score_buckets import BUCKET_COUNT, BUCKET_US, decode_score, shift_buckets
from oddhost.server.store.database import Connection
from oddhost.server.store.host_queries import FleetSummary
from oddhost.server.store.hosts import HostRow
from oddhost.server.store.incident_queries import IncidentFilter, list_incidents
from oddhost.server.store.record_queries import get_max_scores_by_bucket

_LEVELS_BY_ENCODED_SCORE = ["unscored", *(get_score_level(decode_score(encoded)) for encoded in range(1, 256))]
_MAX_INCIDENT_MARKERS = 1_000

# A small fleet with a short history would fill too few half-hour buckets, so it gets finer ones from its records.
_FINE_MAX_HISTORY_US = 6 * SECONDS_PER_HOUR * MICROSECONDS_PER_SECOND
_FINE_MAX_HOSTS = 10
_FINE_MAX_BUCKETS = 180
_FINE_MIN_RECORDS_PER_BUCKET = 1.5


@dataclass(frozen=True)
class HeatMapWindow:
    """The time buckets of the heat map. They end at the newest record, regardless of its age."""

    start_us: int
    bucket_us: int
    bucket_count: int

    @classmethod
    def from_fleet(cls, fleet: FleetSummary) -> "HeatMapWindow":
        """Choose the last day in half-hour buckets, or the whole history of a small, new fleet in finer ones."""
        history_us = fleet.last_us - fleet.first_us
        if history_us < _FINE_MAX_HISTORY_US and fleet.host_count <= _FINE_MAX_HOSTS:
            min_bucket_us = round(_FINE_MIN_RECORDS_PER_BUCKET * fleet.max_interval * MICROSECONDS_PER_SECOND)
            bucket_us = max(history_us // _FINE_MAX_BUCKETS + 1, min_bucket_us)
            if bucket_us < BUCKET_US:
                return cls(fleet.first_us, bucket_us, history_us // bucket_us + 1)
        return cls((fleet.last_us // BUCKET_US + 1 - BUCKET_COUNT) * BUCKET_US, BUCKET_US, BUCKET_COUNT)

    @property
    def end_us(self) -> int:
        """The last microsecond of the last bucket."""
        return self.start_us + self.bucket_count * self.bucket_us - 1

    @property
    def time_scale(self) -> LinearScale:
        """The horizontal scale, in seconds since the epoch."""
        return LinearScale(self.start_us / MICROSECONDS_PER_SECOND, self.end_us / MICROSECONDS_PER_SECOND)


def load_heat_strips(connection: Connection, hosts: Sequence[HostRow], window: HeatMapWindow) -> dict[str, HeatStrip]:
    """Return the strip of each host, by name."""
    hosts_by_name = {host.name: host for host in hosts}
    incident_filter = IncidentFilter(hosts=list(hosts_by_name), since_us=window.start_us, until_us=window.end_us)
    time_scale, markers = window.time_scale, defaultdict(list)
    for incident in reversed(list_incidents(connection, incident_filter, limit=_MAX_INCIDENT_MARKERS)):
        extent = _compute_marker_extent(incident, hosts_by_name[incident.host], time_scale)
        markers[incident.host].append((incident, extent))
    return {
        name: HeatStrip(name, _build_level_paths(_load_score_levels(connection, host, window)), markers[name])
        for name, host in hosts_by_name.items()
    }


def _compute_marker_extent(incident: Incident, host: HostRow, time_scale: LinearScale) -> Extent:
    """An open incident extends to the host's last record, and one about missing scores to the end of the map."""
    if incident.end:
        end_seconds = incident.end.timestamp()
    else:
        is_unscored = is_no_data(incident) or incident.cause is not None
        end_seconds = time_scale.high if is_unscored else host.last_us / MICROSECONDS_PER_SECOND
    return time_scale.get_extent(incident.start.timestamp(), end_seconds)


def _load_score_levels(connection: Connection, host: HostRow, window: HeatMapWindow) -> list[str]:
    """Return the level of the host's highest score in each bucket."""
    if window.bucket_us == BUCKET_US:
        buckets = shift_buckets(host.score_buckets, host.last_us, window.end_us)
        return [_LEVELS_BY_ENCODED_SCORE[encoded] for encoded in buckets]
    scores = get_max_scores_by_bucket(connection, host.name, window.start_us, window.bucket_us)
    return [get_score_level(scores[index]) if index in scores else "unscored" for index in range(window.bucket_count)]


def _build_level_paths(levels: list[str]) -> dict[str, str]:
    """Return SVG path data by level, with one line segment for each run of equal levels."""
    paths: dict[str, str] = defaultdict(str)
    end_index = 0
    for level, run in groupby(levels):
        start_index, end_index = end_index, end_index + len(list(run))
        paths[level] += f"M{start_index * WIDTH // len(levels)} 1H{end_index * WIDTH // len(levels)}"
    return dict(paths)
