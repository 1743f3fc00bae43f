"""A snapshot of the cluster: the inventory, combined with the stored state of its hosts."""

from dataclasses import dataclass

from oddhost.core.incident import Incident
from oddhost.core.time import MICROSECONDS_PER_SECOND, from_us, to_us
from oddhost.knowledge import Knowledge
from oddhost.placement.diagnosis import diagnose_incident
from oddhost.placement.health import HEALTH_WINDOW, HealthByHost, HostHealth, compute_host_health
from oddhost.placement.inventory import Inventory
from oddhost.placement.plan import MigrationPlan
from oddhost.server.placement_controller.migration_incidents import find_explained_incidents
from oddhost.server.placement_controller.settings import PlacementSettings
from oddhost.server.store.database import Connection
from oddhost.server.store.placement_incidents import (
    list_confirmed_faults,
    list_recent_incidents,
    list_unplanned_incident_ids,
)
from oddhost.server.store.plans import StoredPlan
from oddhost.server.store.silences import list_maintenance_windows
from oddhost.server.store.vm_migrations import get_last_migration_end_us, list_drained_hosts


@dataclass(frozen=True)
class ClusterSnapshot:
    """The state of the cluster at one time. Hosts are identified by their inventory names.

    Attributes
    ----------
    inventory : Inventory
        The hosts and VMs.
    health_by_host : mapping of str to HostHealth
        The health of every host. Hosts that are drained or in maintenance are cordoned.
    unhealthy_hosts : set of str
        The hosts that have an open incident or are unreachable.
    drained_hosts : set of str
        The hosts that a plan is moving VMs off, or did within `drained_seconds`.
    maintenance_hosts : set of str
        The hosts in a maintenance window.
    open_incidents : dict of str to Incident
        The open incidents by id, except those that are dismissed or explained by a migration.
    unplanned_incidents : list of (str, Incident)
        The incidents that need a plan, each with its host.
    seconds_since_last_move : float or None
        The time since the last migration ended, or None if there was none.
    knowledge : Knowledge
        The metric metadata.
    """

    inventory: Inventory
    health_by_host: HealthByHost
    unhealthy_hosts: set[str]
    drained_hosts: set[str]
    maintenance_hosts: set[str]
    open_incidents: dict[str, Incident]
    unplanned_incidents: list[tuple[str, Incident]]
    seconds_since_last_move: float | None
    knowledge: Knowledge

    def get_stale_reason(self, stored: StoredPlan) -> str | None:
        """Return the reason why the plan is no longer valid, or None if it is valid."""
        if stored.plan.fingerprint != self.inventory.compute_fingerprint():
            return "the cluster has changed"
        if stored.incident and stored.incident not in self.open_incidents:
            return "its incident is no longer open"
        if stored.incident and stored.plan.kind == "noisy":
            incident, other_incidents = self.open_incidents[stored.incident], self.open_incidents.values()
            diagnosis = diagnose_incident(self.inventory, stored.plan.host, incident, other_incidents, self.knowledge)
            if diagnosis.kind != "noisy":
                return "its incident has changed"
        for move in stored.plan.moves:
            if (health := self.health_by_host[move.destination]).is_unhealthy:
                return f"{move.destination} {health.reason}"
        return None

    def get_advice_only_reason(self, plan: MigrationPlan) -> str | None:
        """Return the reason why `plan` cannot be executed, or None if it can."""
        if not plan.moves:
            return "it moves nothing"
        names = (name for move in plan.moves for name in (move.source, move.destination))
        return next((f"{name} has no libvirt URI" for name in names if not self.inventory.get_host(name).uri), None)


def build_snapshot(
    connection: Connection, inventory: Inventory, settings: PlacementSettings, knowledge: Knowledge, now_us: int
) -> ClusterSnapshot:
    """Combine `inventory` with the incidents, verdicts, silences and migrations in the database."""
    now = from_us(now_us)
    since_us = to_us(now - HEALTH_WINDOW)
    host_names = {host.monitored_name: host.name for host in inventory.hosts}

    explained_ids = {
        explained.incident.id for explained in find_explained_incidents(connection, settings, knowledge, now_us)
    }
    incidents = [
        incident for incident in list_recent_incidents(connection, since_us) if incident.id not in explained_ids
    ]
    open_incidents = {
        incident.id: incident for incident in incidents if incident.end is None and incident.anomalous is not False
    }
    health_by_host = compute_host_health(inventory, incidents, now, list_confirmed_faults(connection, since_us))
    unhealthy_hosts = {name for name, health in health_by_host.items() if health.is_unhealthy}
    unhealthy_hosts.update(inventory.unreachable)

    windows = list_maintenance_windows(connection, now_us)
    maintenance_hosts = {
        name
        for monitored_name, name in host_names.items()
        if any(window.covers(monitored_name, now_us) for window in windows)
    }
    drained_since_us = now_us - round(settings.drained_seconds * MICROSECONDS_PER_SECOND)
    drained_hosts = list_drained_hosts(connection, drained_since_us) & health_by_host.keys()
    for names, reason in ((maintenance_hosts, "is in maintenance"), (drained_hosts, "is drained")):
        health_by_host |= dict.fromkeys(names - unhealthy_hosts, HostHealth.create_cordoned(reason))

    min_duration_us = round(settings.lasting_seconds * MICROSECONDS_PER_SECOND)
    unplanned_incidents = [
        (host_names[incident.host], incident)
        for incident_id in list_unplanned_incident_ids(connection, list(host_names), min_duration_us)
        if (incident := open_incidents.get(incident_id)) and incident.host in host_names
    ]
    last_move_us = get_last_migration_end_us(connection)
    return ClusterSnapshot(
        inventory=inventory,
        health_by_host=health_by_host,
        unhealthy_hosts=unhealthy_hosts,
        drained_hosts=drained_hosts,
        maintenance_hosts=maintenance_hosts,
        open_incidents=open_incidents,
        unplanned_incidents=unplanned_incidents,
        seconds_since_last_move=None if last_move_us is None else (now_us - last_move_us) / MICROSECONDS_PER_SECOND,
        knowledge=knowledge,
    )
