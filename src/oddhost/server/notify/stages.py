"""The stages that decide when an incident is sent, and whether alone. Each takes the time and returns a reason."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.server.store.silences import Silence

GROUP_WINDOW_US = 300 * MICROSECONDS_PER_SECOND
"""Incidents that are sent within this time of each other can belong to one fleet-wide event."""
_MIN_FLEET_WIDE_HOSTS = 3
_MAX_WAIT_FACTOR = 7  # With the default group wait, this slightly exceeds a scrape interval of one minute.


class DispatchReason(StrEnum):
    """Why an incident was or was not sent."""

    SILENCED = "silenced"
    ENDED_IN_SILENCE = "ended in a silence"
    GROUP_WAIT = "waiting for other hosts"
    STILL_FIRING = "reopened before its notification was resolved"
    SENT_ALONE = "sent alone"
    SENT_FLEET_WIDE = "sent fleet-wide"


class PendingIncident(NamedTuple):
    """An incident that has not been sent yet. `opened_us` is the wall-clock time of its `opened` event."""

    incident_id: str
    host: str
    kind: str
    opened_us: int
    has_ended: bool
    is_dismissed: bool = False


def apply_silences(pending: PendingIncident, silences: Sequence[Silence], now_us: int) -> DispatchReason | None:
    """Return the reason why `silences` suppress the incident, or None if they do not."""
    times_us = (now_us, pending.opened_us) if pending.has_ended else (now_us,)
    if any(silence.covers(pending.host, time_us) for silence in silences for time_us in times_us):
        return DispatchReason.ENDED_IN_SILENCE if pending.has_ended else DispatchReason.SILENCED
    return None


def apply_migration_silences(
    pending: PendingIncident, silences: Sequence[Silence], now_us: int
) -> DispatchReason | None:
    """Apply the silences of migrations. They discard an ended incident only if it is dismissed, and defer others."""
    return apply_silences(pending._replace(has_ended=pending.has_ended and pending.is_dismissed), silences, now_us)


def apply_grouping(
    group: Sequence[PendingIncident], recently_sent_hosts: set[str], fleet_size: int, group_wait_us: int, now_us: int
) -> list[DispatchReason]:
    """Decide for each incident whether it waits, is sent alone, or is sent in a fleet-wide notification.

    Parameters
    ----------
    group : sequence of PendingIncident
        The unsilenced pending incidents of one kind. There is at least one.
    recently_sent_hosts : set of str
        The hosts whose incidents of that kind were sent within `GROUP_WINDOW_US`.
    fleet_size : int
        The number of hosts that are being evaluated.
    group_wait_us : int
        The minimum time that an incident waits for others.
    now_us : int
        The wall-clock time.

    Returns
    -------
    list of DispatchReason
        A reason for each element of `group`.
    """
    affected_count = len(recently_sent_hosts | {pending.host for pending in group})
    ages_us = [now_us - pending.opened_us for pending in group]
    max_age_us, max_wait_us = max(ages_us), _MAX_WAIT_FACTOR * group_wait_us
    if affected_count >= _MIN_FLEET_WIDE_HOSTS and 2 * affected_count > fleet_size:
        is_complete = min(ages_us) >= group_wait_us or max_age_us >= max_wait_us
        return [DispatchReason.SENT_FLEET_WIDE if is_complete else DispatchReason.GROUP_WAIT] * len(group)
    # Scrapes are staggered. Extend the wait only while incidents open fast enough to reach half the fleet in time.
    is_spreading = (
        affected_count > 1
        and fleet_size >= _MIN_FLEET_WIDE_HOSTS
        and 2 * affected_count * max_wait_us > fleet_size * max_age_us
    )
    if is_spreading and max_age_us < max_wait_us:
        return [DispatchReason.GROUP_WAIT] * len(group)
    return [DispatchReason.SENT_ALONE if age_us >= group_wait_us else DispatchReason.GROUP_WAIT for age_us in ages_us]
