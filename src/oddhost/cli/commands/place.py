"""`oddhost place`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from oddhost.cli.options.cluster import ClusterGroup
from oddhost.cli.options.validation import UsageError
from oddhost.cli.output import print_json, print_stdout
from oddhost.core.errors import OddhostError
from oddhost.core.text import format_count

if TYPE_CHECKING:
    from oddhost.placement.ranking import PlacementResult

_MAX_HOSTS_IN_TABLE = 10


def run_place(
    *,
    domain_paths: Annotated[
        list[Path] | None, Argument(metavar="XML", help="The libvirt domain XML of each new VM.")
    ] = None,
    cpus: Annotated[float | None, Option(metavar="N", help="Without XML: the CPUs of each VM.")] = None,
    memory_gb: Annotated[float | None, Option(metavar="N", help="Without XML: the memory of each VM.")] = None,
    count: Annotated[
        int | None, Option(metavar="N", min=1, max=1_000, help="Without XML: the number of VMs. Default: 1.")
    ] = None,
    group: Annotated[str | None, Option(metavar="NAME", help="The VMs' group, whose placement rules apply.")] = None,
    start: Annotated[bool, Option("--start", help="Define and start the VMs on the chosen hosts.")] = False,
    cluster_options: ClusterGroup,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Rank the hosts for new VMs by capacity, load and health."""
    from oddhost.placement.ranking import choose_hosts, create_sized_vms

    if domain_paths and (cpus, memory_gb, count) == (None, None, None):
        from oddhost.placement.provisioning import read_domain_files

        vms, domain_xmls = read_domain_files(domain_paths, group)
    elif not domain_paths and not start and cpus is not None and memory_gb is not None:
        vms, domain_xmls = create_sized_vms(count or 1, cpus, memory_gb, group), []
    else:
        raise UsageError("specify either XML files [--start], or --cpus and --memory-gb [--count]")
    cluster = cluster_options.load_cluster()
    placement = choose_hosts(cluster.inventory, vms, cluster.health_by_host)
    is_started = start and bool(placement.hosts)
    if is_started:
        from oddhost.placement.provisioning import start_vms

        start_vms(cluster.inventory, list(zip(placement.hosts.values(), domain_xmls, strict=True)), vms)
    if as_json:
        print_json(placement.to_json() | {"started": is_started})
    else:
        _print_placement(placement, is_started)
    if start and not is_started:
        raise OddhostError("nothing was started")


def _print_placement(placement: "PlacementResult", is_started: bool) -> None:
    from oddhost.cli.plain_table import print_plain_table

    rows = [("HOST", "FITS", "LOAD", "HEALTH", "REASON")]
    for candidate in placement.ranking[:_MAX_HOSTS_IN_TABLE]:
        fits, reasons = "yes" if candidate.fits else "no", "; ".join(candidate.reasons)
        rows.append((candidate.host, fits, f"{candidate.load:.0%}", f"{candidate.health:.2f}", reasons))
    print_plain_table(rows)
    if omitted := placement.ranking[_MAX_HOSTS_IN_TABLE:]:
        print_stdout(f"and {format_count(len(omitted), 'more host')}; --json lists all")
    print_stdout("")
    for vm, host in placement.hosts.items():
        print_stdout(f"Started {vm} on {host}" if is_started else f"Place {vm} on {host}")
    for vm, reason in placement.unplaced.items():
        print_stdout(f"Cannot place {vm}: {reason}")
