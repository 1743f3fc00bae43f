"""The options that describe a cluster of hypervisors and the source of its health, for `plan` and `place`."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from oddhost.cli.options.groups import OptionGroup
from oddhost.cli.options.validation import UsageError
from oddhost.cli.output import print_warning
from oddhost.core.text import join_truncated

if TYPE_CHECKING:
    from oddhost.placement.cluster_health import ClusterHealth, MonitoringHistory

_MAX_HOSTS_IN_WARNING = 5


@dataclass(frozen=True)
class ClusterOptions:
    """The flags that name an inventory and the source of its hosts' health."""

    inventory_path: Annotated[
        Path | None, Option("--inventory", metavar="FILE", help="A JSON file of hosts, VMs and placement rules.")
    ] = None
    uris: Annotated[list[str] | None, Option("--connect", metavar="[NAME=]URI", help="A libvirt host. Repeatable.")] = (
        None
    )
    state: Annotated[Path | None, Option(metavar="PATH", help="Compute host health from this saved state.")] = None
    server: Annotated[
        str | None, Option(metavar="URL", help="Compute it from this server, with the token in ODDHOST_TOKEN.")
    ] = None
    cpu_overcommit: Annotated[
        float | None, Option(metavar="N", min=1, max=100, help="Virtual CPUs per physical CPU.")
    ] = None

    def __post_init__(self) -> None:
        if not (self.inventory_path or self.uris):
            raise UsageError("specify --inventory or --connect")
        if self.state and self.server:
            raise UsageError("specify --state or --server, not both")

    def load_cluster(self) -> "ClusterHealth":
        """Load the inventory and its hosts' health, and warn about unreachable and unmonitored hosts."""
        from oddhost.placement.cluster_health import assess_cluster_health
        from oddhost.placement.inventory_loader import load_inventory

        inventory = load_inventory(self.inventory_path, self.uris or [])
        for connection_error in inventory.unreachable.values():
            print_warning(f"skipped {connection_error}")
        if self.cpu_overcommit:
            inventory = replace(inventory, cpu_overcommit=self.cpu_overcommit)
        cluster = assess_cluster_health(inventory, self._load_history())
        if cluster.unmonitored_hosts:
            names = join_truncated(cluster.unmonitored_hosts, _MAX_HOSTS_IN_WARNING)
            print_warning(f"there are no metrics of {names}, so health is unknown there; see monitored_as")
        return cluster

    def _load_history(self) -> "MonitoringHistory | None":
        from oddhost.placement.cluster_health import MonitoringHistory, load_monitoring_history
        from oddhost.placement.health import HEALTH_WINDOW

        if self.state:
            return load_monitoring_history(self.state)
        if not self.server:
            return None
        from oddhost.server.client import ApiClient

        client, now = ApiClient(self.server), datetime.now(UTC)
        incidents = client.list_incidents(since=now - HEALTH_WINDOW)
        return MonitoringHistory(incidents, client.list_verdicts(), client.list_host_names(), now)


ClusterGroup = Annotated[ClusterOptions, OptionGroup(ClusterOptions)]
