"""`oddhost plan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from oddhost.cli.options.cluster import ClusterGroup
from oddhost.cli.options.validation import UsageError
from oddhost.cli.output import print_json, print_stdout
from oddhost.core.errors import OddhostError
from oddhost.core.text import format_count

if TYPE_CHECKING:
    from oddhost.placement.plan import MigrationPlan


def run_plan(
    *,
    evacuate: Annotated[str | None, Option(metavar="HOST", help="Migrate every VM off this host.")] = None,
    relieve: Annotated[str | None, Option(metavar="HOST", help="Migrate a fraction of this host's load.")] = None,
    respond: Annotated[
        str | None, Option(metavar="HOST", help="Choose the migrations from this host's open incident.")
    ] = None,
    fraction: Annotated[
        float | None, Option("--share", metavar="N", help="With --relieve: the fraction, from 0 to 1. Default: 0.25.")
    ] = None,
    avoid: Annotated[
        list[str] | None, Option(metavar="HOST", help="Exclude this host as a destination. Repeatable.")
    ] = None,
    time_limit: Annotated[float, Option(metavar="SECONDS", min=0.1, max=3_600, help="The solver's time limit.")] = 0.4,
    metrics_file: Annotated[
        Path | None,
        Option(metavar="FILE", help="With --respond: a TOML file of metric metadata. Default: the state's."),
    ] = None,
    cluster_options: ClusterGroup,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Plan the fewest VM migrations that evacuate or relieve a host. Migrates nothing."""
    action_count = sum(host is not None for host in (evacuate, relieve, respond))
    if action_count != 1 or (fraction is not None and relieve is None):
        raise UsageError("specify one of: --evacuate HOST; --relieve HOST [--share N]; --respond HOST")
    if respond is not None and not (cluster_options.state or cluster_options.server):
        raise UsageError("--respond needs the incidents of --state or --server")
    if metrics_file and respond is None:
        raise UsageError("--metrics-file requires --respond")
    from oddhost.knowledge import Knowledge
    from oddhost.placement import planner

    cluster = cluster_options.load_cluster()
    inventory, health = cluster.inventory, cluster.health_by_host
    inventory.check_host_names("--avoid", avoid or [])
    constraints: dict[str, Any] = {"excluded_hosts": avoid or [], "time_limit_seconds": time_limit}
    if evacuate is not None:
        plan = planner.plan_evacuation(inventory, evacuate, health, **constraints)
    elif relieve is not None:
        fraction = planner.DEFAULT_RELIEF_FRACTION if fraction is None else fraction
        plan = planner.plan_relief(inventory, relieve, health, fraction, **constraints)
    else:
        host = str(respond)
        if (incident := cluster.get_open_incident(host)) is None:
            raise OddhostError(f"{host} has no open incident; to evacuate it anyway, use --evacuate")
        knowledge = Knowledge.from_file(metrics_file) if metrics_file else cluster.knowledge
        plan = planner.plan_incident_response(
            inventory, host, incident, health, cluster.incidents, knowledge=knowledge, **constraints
        )
    if as_json:
        print_json(plan.to_json())
    else:
        _print_plan(plan)


def _print_plan(plan: "MigrationPlan") -> None:
    from oddhost.cli.plain_table import print_plain_table

    print_stdout(plan.reason if plan.kind == "noisy" else f"{plan.reason}: {format_count(len(plan.moves), 'move')}")
    if plan.moves:
        rows = [(move.vm, move.source, move.destination, move.reason) for move in plan.moves]
        print_stdout("")
        print_plain_table([("VM", "FROM", "TO", "REASON"), *rows])
    if plan.unplaced or not plan.is_optimal:
        print_stdout("")
    for vm, reason in plan.unplaced.items():
        print_stdout(f"Cannot move {vm}: {reason}")
    if not plan.is_optimal:
        print_stdout("This is the best plan found; it is not proven optimal.")
