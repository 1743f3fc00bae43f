"""Host health scores for placement, computed from incidents and verdicts."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from oddhost.core.incident import Incident, Verdict
from oddhost.core.text import format_count
from oddhost.placement.inventory import Inventory

HEALTH_WINDOW = timedelta(days=14)
"""Incidents that ended longer ago do not affect health."""
_PENALTY_HALF_LIFE = timedelta(days=2)
_CONFIRMED_PENALTY = 0.7
_UNLABELLED_PENALTIES = {"critical": 0.3, "warning": 0.1}


@dataclass(frozen=True)
class HostHealth:
    """The health of one host.

    Attributes
    ----------
    score : float, default=1.0
        From 1, for no recent incidents, down to 0.
    is_unhealthy : bool, default=False
        Whether the host must receive no VMs: it has an open incident that is not dismissed, or it is cordoned.
    reason : str, default="no recent incidents"
        The explanation of `score`.
    exclusion_reason : str, default="has an open incident"
        For an unhealthy host, `reason` without its details. Messages count excluded hosts by this text.
    """

    score: float = 1.0
    is_unhealthy: bool = False
    reason: str = "no recent incidents"
    exclusion_reason: str = "has an open incident"

    @classmethod
    def create_cordoned(cls, reason: str) -> Self:
        """Return the health of a host that must receive no VMs for a `reason` other than an incident."""
        return cls(0.0, True, reason, reason)


UNREACHABLE = HostHealth.create_cordoned("is unreachable")

HealthByHost = Mapping[str, HostHealth]
"""Health by inventory host name. A host that is absent is healthy."""


def affects_health(incident: Incident) -> bool:
    """Return whether `incident` may be a fault of its host. A `not evaluated` incident concerns only its metrics."""
    is_distant = incident.kind == "forecast" and incident.severity != "critical"
    return incident.anomalous is not False and incident.cause is None and not is_distant


def compute_host_health(
    inventory: Inventory, incidents: Iterable[Incident], now: datetime, verdicts: Iterable[Verdict] = ()
) -> dict[str, HostHealth]:
    """Return the health of every host at the time `now`. `verdicts` add reported faults that raised no incident."""
    incidents_by_host: dict[str, list[Incident]] = defaultdict(list)
    for incident in incidents:
        if affects_health(incident) and now - (incident.end or now) < HEALTH_WINDOW:
            incidents_by_host[incident.host].append(incident)
    missed_fault_ends: dict[str, list[datetime]] = defaultdict(list)
    for verdict in verdicts:
        overlaps_incident = any(
            incident.start <= verdict.end and verdict.start <= (incident.end or now)
            for incident in incidents_by_host[verdict.host]
        )
        if verdict.anomalous and not overlaps_incident and now - verdict.end < HEALTH_WINDOW:
            missed_fault_ends[verdict.host].append(verdict.end)
    return {
        host.name: _compute_health(incidents_by_host[host.monitored_name], missed_fault_ends[host.monitored_name], now)
        for host in inventory.hosts
    }


def _compute_health(incidents: list[Incident], missed_fault_ends: list[datetime], now: datetime) -> HostHealth:
    if open_incident := next((incident for incident in incidents if incident.end is None), None):
        return HostHealth(0.0, True, f"has an open incident ({open_incident.fault or open_incident.severity})")
    penalties = [
        (_CONFIRMED_PENALTY if incident.anomalous else _UNLABELLED_PENALTIES[incident.severity], incident.end or now)
        for incident in incidents
    ]
    penalties += [(_CONFIRMED_PENALTY, end) for end in missed_fault_ends]
    if not penalties:
        return HostHealth()
    total_penalty = sum(penalty * 0.5 ** max((now - end) / _PENALTY_HALF_LIFE, 0) for penalty, end in penalties)
    confirmed_count = len(missed_fault_ends) + sum(bool(incident.anomalous) for incident in incidents)
    reason = f"{format_count(len(penalties), 'incident')} in {HEALTH_WINDOW.days} days, {confirmed_count} confirmed"
    return HostHealth(math.exp(-total_penalty), False, reason)
