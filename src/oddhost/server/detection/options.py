"""The options of the detection service."""

from dataclasses import dataclass, field

from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY
from oddhost.engine.settings import EngineSettings


@dataclass(frozen=True)
class ServiceOptions:
    """The timeouts, retention periods and limits of the service. Durations are in seconds."""

    engine: EngineSettings = field(default_factory=EngineSettings)
    grace: float = 120
    """How long a record waits for late samples."""
    no_data_after: float = 300
    """How long a host must send nothing before a `no data` incident opens."""
    keep_records: float = 14 * SECONDS_PER_DAY
    keep_incidents: float = 400 * SECONDS_PER_DAY
    max_hosts: int = 50_000
    max_metrics: int = 5_000
    """The limit for each host."""
    max_cache_bytes: int | None = None
    """The memory for the detectors of one worker. None derives it from the memory of the worker's machine."""
    max_backlog_bytes: int = 128_000_000
    """Requests are refused while the decoded size of those acknowledged but not yet evaluated exceeds this."""


def seconds_to_us(seconds: float) -> int:
    """Convert seconds to whole microseconds."""
    return round(seconds * MICROSECONDS_PER_SECOND)
