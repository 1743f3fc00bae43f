"""Raise the incidents about hosts that are not being monitored.

`no data` is for a host that has stopped reporting, or for the whole feed if all hosts have. `not evaluated` is for a
host that reports, but none of whose values can be evaluated.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from oddhost.core.incident import NO_DATA, NOT_EVALUATED, WHOLE_FEED, Ending, Incident, compute_stable_id
from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY, SECONDS_PER_HOUR, from_us, to_us
from oddhost.report.drop_reasons import get_drop_reason
from oddhost.server.detection.runner import MAX_LIVE_AGE_US
from oddhost.server.detection.write_batch import WriteBatch
from oddhost.server.store.database import Connection
from oddhost.server.store.drops import DropTotal, list_drops_since_evaluation
from oddhost.server.store.hosts import HostActivity
from oddhost.server.store.incidents import incident_to_row
from oddhost.server.store.silences import Silence

_MIN_MISSED_INTERVALS = 3
_MIN_GONE_US = SECONDS_PER_DAY * MICROSECONDS_PER_SECOND
_MAX_UNKNOWN_INTERVAL_US = SECONDS_PER_HOUR * MICROSECONDS_PER_SECOND
"""A host whose interval is unknown counts as reporting for this long after a drop."""
_MAX_DROP_LEAD_US = SECONDS_PER_HOUR * MICROSECONDS_PER_SECOND
"""A drop that is dated further ahead than this was counted before the clock stepped back, and is ignored."""


class _DropStreak(NamedTuple):
    """Drops of one host with no evaluated value between them."""

    start_us: int
    evaluated_wall_us: int
    """The host's value at `start_us`. The streak ends when it changes."""


class NoDataMonitor:
    """Opens and closes `no data` and `not evaluated` incidents, on wall time. A host has at most one of them open.

    Only hosts that have warmed up and whose last record was live are monitored for `no data`, so neither a backfill
    nor a short-lived host causes a notification. A host is *overdue* once it has sent nothing for its timeout. It is
    *gone*, and no longer monitored, after a day or twice that timeout, whichever is longer.

    Any host, even one without a stored record, is `not evaluated` once its values have kept being dropped, and none
    has been evaluated, for its timeout. Dropped values count as reports, so such a host is not overdue.

    Parameters
    ----------
    timeout_us : int
        A host's timeout is this, or three of its intervals if that is longer.
    started_us : int
        The wall time since which the service has been able to receive records.
    open_incidents : iterable of Incident
        The stored incidents of both kinds that are open.

    Attributes
    ----------
    unconfirmed_us : int
        The part of the wall time that is recent downtime or clock steps, and does not count towards a host being gone.
    """

    def __init__(self, timeout_us: int, started_us: int, open_incidents: Iterable[Incident]) -> None:
        self.unconfirmed_us = 0
        self._timeout_us = timeout_us
        self._receiving_since_us = started_us
        self._open_incidents = {incident.host: incident for incident in open_incidents}
        self._drops_by_host: dict[str, list[DropTotal]] = {}
        self._drop_streaks: dict[str, _DropStreak] = {}

    def reset_timeouts(self, now_us: int) -> None:
        """Give every host its full timeout again, after a period in which no record could arrive."""
        self._receiving_since_us = now_us
        self._drop_streaks.clear()

    def load_drops(self, connection: Connection, now_us: int) -> None:
        """Read the drops, of all shards, that the next `check_hosts` uses."""
        self._drops_by_host = {}
        # The delay leaves out the hosts that are being evaluated, and only have some of their values dropped.
        for total in list_drops_since_evaluation(connection, self._timeout_us // 2):
            is_activity = get_drop_reason(total.reason).is_host_activity and total.host != WHOLE_FEED
            if is_activity and total.last_wall_us < now_us + _MAX_DROP_LEAD_US:
                self._drops_by_host.setdefault(total.host, []).append(total)

    def check_hosts(
        self, hosts: Mapping[str, HostActivity], windows: Sequence[Silence], now_us: int, batch: WriteBatch
    ) -> None:
        """Add the incidents that open or close at `now_us` to `batch`. `windows` are the maintenance windows."""
        reporting_hosts = self._apply_drops(hosts)
        last_report_us = max((host.arrived_wall_us for host in reporting_hosts.values()), default=0)
        for name, incident in list(self._open_incidents.items()):
            host, start_us = reporting_hosts.get(name), to_us(incident.start)
            if name == WHOLE_FEED:
                if last_report_us > start_us:
                    self._close_incident(incident, last_report_us, "recovered", batch)
                    self.reset_timeouts(last_report_us)
            elif host is None:
                self._close_incident(incident, now_us, "gone", batch)
            elif incident.cause is not None:
                if host.evaluated_wall_us > start_us:
                    self._close_incident(incident, host.evaluated_wall_us, "recovered", batch)
                elif self._has_stopped_reporting(host, now_us):
                    self._close_incident(incident, max(host.arrived_wall_us, start_us), "gone", batch)
            elif host.arrived_wall_us > start_us:
                self._close_incident(incident, host.arrived_wall_us, "recovered", batch)
            elif self._is_gone(host, windows, now_us):
                self._close_incident(incident, now_us, "gone", batch)
        self._check_drop_streaks(reporting_hosts, windows, now_us, batch)
        if WHOLE_FEED in self._open_incidents:
            return
        monitored = [
            reporting_hosts[name]
            for name, host in hosts.items()
            if name not in self._open_incidents
            and _is_live_and_warm(host)
            and not self._is_gone(reporting_hosts[name], windows, now_us)
        ]
        overdue = [host for host in monitored if self._is_overdue(host, windows, now_us)]
        # Hosts on one feed stop within an interval of each other, so by now all are silent for half of the timeout.
        if overdue and len(monitored) > 1 and now_us - last_report_us > self._get_timeout_us(overdue[0]) / 2:
            self._open_incident(WHOLE_FEED, last_report_us, batch)
        else:
            for host in overdue:
                self._open_incident(host.name, host.arrived_wall_us, batch)

    def _apply_drops(self, hosts: Mapping[str, HostActivity]) -> dict[str, HostActivity]:
        """Return `hosts` and the unknown hosts that have drops, with the last report as their arrival time."""
        reporting_hosts = dict(hosts)
        for name, totals in self._drops_by_host.items():
            incident = self._open_incidents.get(name) or self._open_incidents.get(WHOLE_FEED)
            if incident and incident.cause is None:  # a resent request does not end a `no data` incident
                totals = [total for total in totals if not get_drop_reason(total.reason).is_harmless]
            host = hosts.get(name) or HostActivity(name, 0, 0, None, 0)
            last_report_us = max([host.arrived_wall_us, *(total.last_wall_us for total in totals)])
            reporting_hosts[name] = replace(host, arrived_wall_us=last_report_us)
        return reporting_hosts

    def _check_drop_streaks(
        self, hosts: Mapping[str, HostActivity], windows: Sequence[Silence], now_us: int, batch: WriteBatch
    ) -> None:
        previous_streaks, self._drop_streaks = self._drop_streaks, {}
        for name, totals in self._drops_by_host.items():
            host = hosts[name]
            is_excused = name in self._open_incidents or any(window.covers(name, now_us) for window in windows)
            if (
                is_excused
                or host.arrived_wall_us < self._receiving_since_us
                or self._has_stopped_reporting(host, now_us)
            ):
                continue
            streak = previous_streaks.get(name)
            if streak is None or streak.evaluated_wall_us != host.evaluated_wall_us:
                streak = _DropStreak(host.arrived_wall_us, host.evaluated_wall_us)
            timeout_us = self._get_timeout_us(host)
            unevaluated_us = host.arrived_wall_us - (host.evaluated_wall_us or streak.start_us)
            # The second condition keeps a single bad request after a silence from opening an incident.
            if unevaluated_us > timeout_us and host.arrived_wall_us - streak.start_us >= timeout_us / 2:
                self._open_incident(name, streak.start_us, batch, cause=_choose_cause(totals, streak.start_us))
            else:
                self._drop_streaks[name] = streak

    def _has_stopped_reporting(self, host: HostActivity, now_us: int) -> bool:
        timeout_us = max(self._get_timeout_us(host), 0 if host.interval else _MAX_UNKNOWN_INTERVAL_US)
        return now_us - max(host.arrived_wall_us, self._receiving_since_us) >= timeout_us

    def is_gone_and_overdue(self, host: HostActivity, windows: Sequence[Silence], now_us: int) -> bool:
        """Return whether the service has stopped waiting for a host, so that its open anomaly ends too."""
        return self._is_gone(host, windows, now_us) and self._is_overdue(host, windows, now_us)

    def _get_timeout_us(self, host: HostActivity) -> float:
        return max(self._timeout_us, _MIN_MISSED_INTERVALS * (host.interval or 0) * MICROSECONDS_PER_SECOND)

    def _is_gone(self, host: HostActivity, windows: Sequence[Silence], now_us: int) -> bool:
        now_us -= self.unconfirmed_us
        silent_since_us, timeout_us = host.arrived_wall_us, self._get_timeout_us(host)
        if now_us - silent_since_us <= _MIN_GONE_US:
            return False
        # Maintenance that began before the host was overdue hid its silence, and does not count.
        for window in windows:
            if window.start_us > silent_since_us + timeout_us:
                break
            if window.covers(host.name, window.end_us):
                silent_since_us = max(silent_since_us, window.end_us)
        return now_us - silent_since_us > max(_MIN_GONE_US, 2 * timeout_us)

    def _is_overdue(self, host: HostActivity, windows: Sequence[Silence], now_us: int) -> bool:
        cutoff_us = now_us - self._get_timeout_us(host)
        if max(host.arrived_wall_us, self._receiving_since_us) > cutoff_us:
            return False
        return not any(window.covers(host.name, time_us) for window in windows for time_us in (int(cutoff_us), now_us))

    def _open_incident(self, host: str, start_us: int, batch: WriteBatch, *, cause: str | None = None) -> None:
        fault = NO_DATA if cause is None else NOT_EVALUATED
        incident = Incident(
            id=compute_stable_id(host, fault, start_us),
            host=host,
            start=from_us(start_us),
            end=None,
            severity="critical",
            fault=fault,
            metrics=(),
            score=0.0,
            cause=cause,
        )
        self._open_incidents[host] = incident
        batch.incidents[incident.id] = incident_to_row(incident, None, backfilled=False)
        batch.live.add(incident.id)

    def _close_incident(self, incident: Incident, end_us: int, ending: Ending, batch: WriteBatch) -> None:
        del self._open_incidents[incident.host]
        closed_incident = replace(incident, end=from_us(end_us), ending=ending)
        batch.incidents[incident.id] = incident_to_row(closed_incident, None, backfilled=False)


def _is_live_and_warm(host: HostActivity) -> bool:
    return host.arrived_wall_us - host.last_us < MAX_LIVE_AGE_US and not host.records_needed


def _choose_cause(totals: Iterable[DropTotal], since_us: int) -> str:
    """Return the reason of the latest drop since `since_us`, preferring those that are not harmless."""

    def get_priority(total: DropTotal) -> tuple[bool, bool, int, int]:
        is_harmless = get_drop_reason(total.reason).is_harmless
        return total.last_wall_us >= since_us, not is_harmless, total.last_wall_us, total.value_count

    return max(totals, key=get_priority).reason
