"""The detection service in an API process of a cluster. Requests go to the shared inbox, and verdicts to a shard."""

import logging
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from itertools import chain, zip_longest
from typing import Any

import ray

from oddhost.core.errors import OddhostError, UnavailableError
from oddhost.core.incident import Suggestion, Verdict, VerdictInput
from oddhost.core.periodic import PeriodicTask
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.server.detection.feedback import FeedbackHandler
from oddhost.server.detection.service import DEFAULT_TIMEOUT_SECONDS, OVERLOADED_MESSAGE, DetectionService
from oddhost.server.detection.worker_thread import Result
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.outcomes import RequestOutcome
from oddhost.server.sharding.shard import SHARD_UNAVAILABLE_MESSAGE, ShardConfig
from oddhost.server.sharding.supervisor import ShardSupervisor
from oddhost.server.store import hosts, inbox, incidents, shards, verdicts
from oddhost.server.store.database import Connection, Database, translate_outage_errors
from oddhost.server.store.locks import LockKey, SessionLock, acquire_transaction_lock

_REFRESH_INTERVAL_SECONDS = 0.5
_MAX_REPORT_AGE_US = 30 * MICROSECONDS_PER_SECOND
# A shard times out first, once on the inbox and once on its queue, so a refused verdict is never applied later.
_VERDICT_TIMEOUT_SECONDS = 3 * DEFAULT_TIMEOUT_SECONDS

logger = logging.getLogger(__name__)


class ShardedDetectionService(DetectionService):
    """Forwards calls to the shards, mirrors their status, and competes to become their supervisor.

    Parameters
    ----------
    database : Database
        The shared PostgreSQL database.
    config : ShardConfig
        The options and adapters, both of this process and of the shards that it starts.
    shard_count : int or None
        The number of shards if this process becomes the supervisor. None gives one for each CPU of the cluster.

    Attributes
    ----------
    on_elected : callable
        Called once, if this process becomes the supervisor.
    """

    def __init__(self, database: Database, config: ShardConfig, shard_count: int | None) -> None:
        super().__init__(database, config.options, config.create_adapters(DropCounter()))
        self.on_elected: Callable[[], None] = lambda: None
        self._supervisor = ShardSupervisor(database, config, shard_count)
        self._supervisor_lock = SessionLock(database.engine, LockKey.SUPERVISOR, retry_after_conflict=True)
        self._is_supervisor = False
        self._actors_by_owner: dict[str, Any] = {}
        self._statuses: list[shards.ShardStatus] = []
        self._backlog_bytes = 0
        self._host_names = frozenset[str]()
        self._host_names_checksum: tuple[int, ...] = ()
        self._outage: str | None = None
        self._task = PeriodicTask("supervisor", self._run_step, _REFRESH_INTERVAL_SECONDS, on_exit=self._resign)

    def start(self) -> None:
        # Ray has no public setting that keeps its messages about lost workers off stdout. The supervisor logs them.
        ray._private.worker._worker_logs_enabled = False
        self._task.start()

    def stop(self) -> None:
        self._task.stop()

    @property
    def outage(self) -> str | None:
        return self._outage

    @property
    def is_healthy(self) -> bool:
        oldest_report_us = min((status.reported_wall_us for status in self._statuses), default=0)
        return self._outage is None and self._task.is_alive() and oldest_report_us > self.clock() - _MAX_REPORT_AGE_US

    @property
    def lag(self) -> float:
        return float(max((status.lag_seconds for status in self._statuses), default=0))

    @property
    def commit_count(self) -> int:
        return sum(status.commit_count for status in self._statuses)

    @property
    def hosts_in_memory(self) -> int:
        return sum(status.hosts_in_memory for status in self._statuses)

    @property
    def host_count(self) -> int:
        return len(self._host_names)

    def has_host(self, host: str) -> bool:
        return host in self._host_names

    def accept_request(self, adapter_name: str, body: bytes) -> Any:
        if self._backlog_bytes > self.options.max_backlog_bytes:
            raise UnavailableError(OVERLOADED_MESSAGE)
        payload = self.adapters[adapter_name].decode(body)
        with self.database.begin_transaction() as connection:
            # Shards read the inbox by id, so ids must become visible in order, whichever process inserts them.
            acquire_transaction_lock(connection, LockKey.INBOX, terminate_if_idle=True)
            inbox.insert_request(connection, adapter_name, self.clock(), body)
        return payload

    def flush(self, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        self._call_shards(lambda _: None, timeout=timeout, queue_timeout=timeout)

    def wait_for_outcome(self, request_key: str, timeout: float) -> RequestOutcome:
        outcomes = self._call_shards(
            lambda handler: handler.outcomes.pop_outcome(request_key), timeout=timeout, queue_timeout=timeout
        )
        return RequestOutcome(*map(sum, zip(*outcomes, strict=True)))

    def label_range(
        self, host: str, start: datetime, end: datetime, verdict: VerdictInput, note: str | None = None
    ) -> Verdict:
        return self._change_verdicts(
            lambda _: host, lambda handler: handler.label_range(host, start, end, verdict, note)
        )

    def label_incident(self, incident_id: str, verdict: VerdictInput, note: str | None = None) -> Verdict:
        return self._change_verdicts(
            lambda connection: incidents.get_incident_host(connection, incident_id),
            lambda handler: handler.label_incident(incident_id, verdict, note),
        )

    def withdraw_verdict(self, verdict_id: str) -> Verdict:
        return self._change_verdicts(
            lambda connection: verdicts.get_verdict_host(connection, verdict_id),
            lambda handler: handler.withdraw_verdict(verdict_id),
        )

    def get_suggestions(self, count: int = 10) -> list[Suggestion]:
        """Interleave the shards' suggestions: the best of each shard, then the second best of each, and so on."""
        suggestions_by_shard = self._call_shards(lambda handler: handler.get_suggestions(count))
        return list(filter(None, chain(*zip_longest(*suggestions_by_shard))))[:count]

    def refresh_status(self) -> None:
        """Reload the shards' reports, the backlog and the host names, from which the properties are answered."""
        with self.database.open_connection() as connection:
            self._statuses = statuses = [shard.status for shard in shards.list_shards(connection)]
            processed_id = min((status.processed_id for status in statuses), default=0)
            self._backlog_bytes = inbox.get_backlog_bytes(connection, after_id=processed_id)
            checksum = hosts.compute_host_names_checksum(connection)
            if checksum != self._host_names_checksum:
                self._host_names, self._host_names_checksum = frozenset(hosts.list_host_names(connection)), checksum
        self.dropped = DropCounter(sum((Counter(status.dropped) for status in statuses), Counter[str]()))

    def _run_step(self) -> None:
        try:
            self._supervise_if_elected()
            self.refresh_status()
            self._outage = None
        except UnavailableError as error:
            self._outage = str(error)
            self._supervisor.reset_timeouts()
        except Exception as error:
            is_unexpected = not isinstance(error, OddhostError | ray.exceptions.RayError)
            logger.error("This process cannot continue, and must be restarted: %s", error, exc_info=is_unexpected)
            self._task.stop_event.set()
            self.on_failure()

    def _supervise_if_elected(self) -> None:
        with translate_outage_errors():
            has_lock = self._supervisor_lock.try_acquire()
        if has_lock:
            self._supervisor.reconcile_actors()
            if not self._is_supervisor:
                self.on_elected()
                self._is_supervisor = True
        elif self._is_supervisor:
            raise OddhostError("another API process has become the supervisor of the shards")

    def _resign(self) -> None:
        try:
            self._supervisor_lock.close()
        finally:
            self._supervisor.stop()

    def _change_verdicts(
        self, find_host: Callable[[Connection], str | None], action: Callable[[FeedbackHandler], Verdict]
    ) -> Verdict:
        """Run `action` in the shard of the host that `find_host` returns."""
        self.flush()  # fault names apply to every host, so all shards must first evaluate the earlier records
        with self.database.open_connection() as connection:
            host = find_host(connection) or ""  # any shard can report that an id does not exist
        (verdict,) = self._call_shards(action, host=host, timeout=_VERDICT_TIMEOUT_SECONDS)
        return verdict

    def _call_shards(
        self,
        action: Callable[[FeedbackHandler], Result],
        *,
        host: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        queue_timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> list[Result]:
        """Run `action` in the shard of `host`, or by default in every shard, and return the results.

        Ray serializes `action`, so it must not refer to this service. `timeout` limits the whole call, and
        `queue_timeout` the wait in a shard's queue, both in seconds.
        """
        with self.database.open_connection() as connection:
            owners = [shard.owner for shard in shards.list_shards(connection)]
        if not owners:
            raise UnavailableError(SHARD_UNAVAILABLE_MESSAGE)
        try:
            actors = {owner: self._actors_by_owner.get(owner) or ray.get_actor(owner) for owner in owners}
        except (ValueError, ray.exceptions.RayError):
            raise UnavailableError(SHARD_UNAVAILABLE_MESSAGE) from None
        self._actors_by_owner = actors
        if host is not None:
            owners = [owners[shards.get_shard_index(host, len(owners))]]
        try:
            calls = [actors[owner].call.remote(action, queue_timeout) for owner in owners]
            return list(ray.get(calls, timeout=timeout))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError:
            raise UnavailableError(SHARD_UNAVAILABLE_MESSAGE) from None
