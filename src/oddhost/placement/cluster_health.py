"""The health of a cluster outside the service, from a saved monitor state or another source of incidents."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from oddhost.core.incident import Incident, Verdict
from oddhost.knowledge import Knowledge
from oddhost.placement.diagnosis import BUILT_IN_KNOWLEDGE
from oddhost.placement.health import HealthByHost, affects_health, compute_host_health
from oddhost.placement.inventory import Inventory


@dataclass(frozen=True)
class MonitoringHistory:
    """The monitoring results from which health is computed.

    Attributes
    ----------
    incidents : sequence of Incident
        The incidents of at least the last `HEALTH_WINDOW`.
    verdicts : sequence of Verdict
        The active verdicts.
    monitored_hosts : set of str
        The monitored names of all hosts that have metrics.
    now : datetime
        The time from which the ages of incidents are measured.
    knowledge : Knowledge, default=the built-in metadata
        The metric metadata that detection used.
    """

    incidents: Sequence[Incident]
    verdicts: Sequence[Verdict]
    monitored_hosts: set[str]
    now: datetime
    knowledge: Knowledge = BUILT_IN_KNOWLEDGE


@dataclass(frozen=True)
class ClusterHealth:
    """An inventory with the health and the incidents of its hosts.

    Attributes
    ----------
    inventory : Inventory
        The cluster.
    health_by_host : mapping of str to HostHealth
        Health by inventory host name. A host that is absent is healthy.
    incidents : sequence of Incident, default=()
        The incidents of all monitored hosts and VMs.
    knowledge : Knowledge, default=the built-in metadata
        The metric metadata.
    unmonitored_hosts : sequence of str, default=()
        The inventory hosts of which the history has no metrics, so that their health is unknown.
    """

    inventory: Inventory
    health_by_host: HealthByHost
    incidents: Sequence[Incident] = ()
    knowledge: Knowledge = BUILT_IN_KNOWLEDGE
    unmonitored_hosts: Sequence[str] = ()

    def get_open_incident(self, host_name: str) -> Incident | None:
        """Return the host's open incident unless it is dismissed. Raise NotFoundError if `host_name` is unknown."""
        monitored_name = self.inventory.get_host(host_name).monitored_name
        for incident in self.incidents:
            is_open_fault = incident.end is None and incident.kind != "forecast" and affects_health(incident)
            if incident.host == monitored_name and is_open_fault:
                return incident
        return None


def load_monitoring_history(state_path: Path) -> MonitoringHistory:
    """Read the history from a saved `Monitor` state. Ages are measured from the state's last record."""
    from oddhost.engine.monitor import Monitor  # It imports Numba, which planning does not otherwise need.

    monitor = Monitor.load(state_path)
    statuses = monitor.hosts()
    now = max((status.last for status in statuses), default=datetime.now(UTC))
    monitored_hosts = {status.host for status in statuses}
    return MonitoringHistory(monitor.incidents(), monitor.verdicts(), monitored_hosts, now, monitor.knowledge)


def assess_cluster_health(inventory: Inventory, history: MonitoringHistory | None = None) -> ClusterHealth:
    """Compute the health of the hosts in `inventory`. Without a `history`, all hosts are healthy."""
    if history is None:
        return ClusterHealth(inventory, {})
    return ClusterHealth(
        inventory,
        compute_host_health(inventory, history.incidents, history.now, history.verdicts),
        history.incidents,
        history.knowledge,
        [host.name for host in inventory.hosts if host.monitored_name not in history.monitored_hosts],
    )
