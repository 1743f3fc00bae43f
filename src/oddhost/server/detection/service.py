"""The interface of the detection service, whether it runs in one process or is sharded over a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from oddhost.core.incident import Suggestion, Verdict, VerdictInput
from oddhost.core.records import normalize_records
from oddhost.server.detection.clock import ServiceClock, get_monotonic_time_us
from oddhost.server.detection.clock import get_wall_time_us as get_wall_time_us
from oddhost.server.detection.options import ServiceOptions
from oddhost.server.ingest.adapters import (
    BACKFILL_FRAME_ADAPTER_NAME,
    LIVE_FRAME_ADAPTER_NAME,
    IngestAdapter,
    create_frame_adapters,
    encode_frame,
)
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.outcomes import RequestOutcome
from oddhost.server.store.database import Database

DEFAULT_TIMEOUT_SECONDS = 30.0
OVERLOADED_MESSAGE = "the service is overloaded; send this request again later"


class DetectionService(ABC):
    """Accepts records and verdicts. Any thread may call it.

    Every method that needs the database or a worker raises UnavailableError while it cannot be served.

    Parameters
    ----------
    database : Database
        The migrated database.
    options : ServiceOptions, optional
        By default, `ServiceOptions()`.
    adapters : mapping of str to IngestAdapter, optional
        The adapters for protocols other than data frames, by name.
    dropped : DropCounter, optional
        The counter that was also given to those adapters.
    clock : callable, default=get_wall_time_us
        Returns the system clock's time in microseconds.
    monotonic_clock : callable, default=get_monotonic_time_us
        Returns microseconds on a clock that is never stepped.

    Attributes
    ----------
    dropped : DropCounter
        The number of dropped values, by reason. Only one thread writes to it.
    service_clock : ServiceClock
        Filters the steps of the system clock.
    clock : callable
        Returns the wall time of `service_clock`, which every component of the server uses.
    on_failure : callable
        Called if the service cannot continue.
    """

    def __init__(
        self,
        database: Database,
        options: ServiceOptions | None = None,
        adapters: Mapping[str, IngestAdapter] | None = None,
        dropped: DropCounter | None = None,
        clock: Callable[[], int] = get_wall_time_us,
        monotonic_clock: Callable[[], int] = get_monotonic_time_us,
    ) -> None:
        self.database = database
        self.options = options or ServiceOptions()
        self.adapters = {**create_frame_adapters(), **(adapters or {})}
        self.dropped = DropCounter() if dropped is None else dropped
        self.service_clock = ServiceClock(database, clock, monotonic_clock)
        self.clock: Callable[[], int] = self.service_clock.get_time_us
        self.on_failure: Callable[[], None] = lambda: None

    @abstractmethod
    def start(self) -> None:
        """Start evaluating requests in the background, beginning with those that are still in the inbox."""

    @abstractmethod
    def stop(self) -> None:
        """Stop the background work. Requests that were acknowledged and not yet evaluated stay in the inbox."""

    @property
    @abstractmethod
    def outage(self) -> str | None:
        """The database error, for as long as the database cannot be used."""

    @property
    @abstractmethod
    def is_healthy(self) -> bool:
        """Whether records are being evaluated."""

    @property
    @abstractmethod
    def lag(self) -> float:
        """The seconds since the arrival of the oldest request that is being evaluated; 0 if there is none."""

    @property
    @abstractmethod
    def commit_count(self) -> int:
        """A number that changes whenever results or verdicts have been stored."""

    @property
    @abstractmethod
    def hosts_in_memory(self) -> int:
        """The number of hosts whose detectors are loaded."""

    @property
    @abstractmethod
    def host_count(self) -> int:
        """The number of known hosts."""

    @abstractmethod
    def has_host(self, host: str) -> bool:
        """Return whether `host` is a known host."""

    @abstractmethod
    def accept_request(self, adapter_name: str, body: bytes) -> Any:
        """Store a request durably for evaluation, and return the payload that the named adapter decoded from it."""

    def accept_records(self, records: Any, *, backfill: bool = False) -> None:
        """Store a Polars or pandas frame durably for evaluation.

        An incident in a `backfill` is sent only if it is still open and critical at a later, live record.
        """
        adapter_name = BACKFILL_FRAME_ADAPTER_NAME if backfill else LIVE_FRAME_ADAPTER_NAME
        self.accept_request(adapter_name, encode_frame(normalize_records(records)))

    @abstractmethod
    def flush(self, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        """Wait up to `timeout` seconds until all accepted records are evaluated, except those awaiting late data."""

    @abstractmethod
    def wait_for_outcome(self, request_key: str, timeout: float) -> RequestOutcome:
        """Wait as `flush` does, and return what became of the records that have this `request_key`."""

    @abstractmethod
    def label_range(
        self, host: str, start: datetime, end: datetime, verdict: VerdictInput, note: str | None = None
    ) -> Verdict:
        """Give a verdict on a host's records from `start` to `end`. An unknown host raises NotFoundError."""

    @abstractmethod
    def label_incident(self, incident_id: str, verdict: VerdictInput, note: str | None = None) -> Verdict:
        """Give a verdict on the time range of an incident. An unknown id raises NotFoundError."""

    @abstractmethod
    def withdraw_verdict(self, verdict_id: str) -> Verdict:
        """Withdraw an active verdict, and return it. An unknown id raises NotFoundError."""

    @abstractmethod
    def get_suggestions(self, count: int = 10) -> list[Suggestion]:
        """Return up to `count` time ranges that would be most useful to label, among the hosts in memory."""
