"""The list of migration plans with the cluster's hosts, and the page of one plan."""

from fastapi import Request, Response

from oddhost.core.errors import OddhostError
from oddhost.server.api import responses
from oddhost.server.api.parameters import PlanId, split_page
from oddhost.server.api.placement import ControllerDependency, serialize_cluster_hosts
from oddhost.server.auth import OperatorPrincipal
from oddhost.server.console.rendering import (
    HOSTS_PER_PAGE,
    PageNumber,
    Pagination,
    SearchQuery,
    create_page_router,
    render_page,
)
from oddhost.server.context import ServerDependency
from oddhost.server.placement_controller.controller import PlacementController
from oddhost.server.placement_controller.snapshot import ClusterSnapshot
from oddhost.server.store.plans import ACTIVE_STATUSES, StoredPlan, list_plans

_MAX_ADVICE_PLANS = 10
_OTHER_PLANS_PER_PAGE = 10

router = create_page_router()


@router.get("/plans")
def show_plans(
    request: Request,
    server: ServerDependency,
    controller: ControllerDependency,
    principal: OperatorPrincipal,
    search: SearchQuery = "",
    page: PageNumber = 1,
    before: PlanId | None = None,
) -> Response:
    """Show the open plans, the other plans with an id below `before`, and one page of the cluster's hosts."""
    snapshot, inventory_error = _try_get_snapshot(controller)
    with server.database.open_connection() as connection:
        open_plans = list_plans(connection, statuses=ACTIVE_STATUSES)
        open_plans += list_plans(connection, statuses=["advice"], limit=_MAX_ADVICE_PLANS)
        other_plans = list_plans(
            connection, exclude_ids=[plan.id for plan in open_plans], before_id=before, limit=_OTHER_PLANS_PER_PAGE + 1
        )
    other_plans_page, next_cursor = split_page(other_plans, _OTHER_PLANS_PER_PAGE, lambda plan: plan.id)
    hosts = _search_cluster_hosts(snapshot, search) if snapshot else []
    pagination = Pagination(page, HOSTS_PER_PAGE, len(hosts))
    return render_page(
        request,
        "plans.html",
        principal,
        inventory_error=inventory_error,
        connection_errors=snapshot.inventory.unreachable if snapshot else {},
        open_plans=[(plan, _get_blocking_reason(plan, snapshot)) for plan in open_plans],
        other_plans=other_plans_page,
        next_cursor=next_cursor,
        hosts=hosts[pagination.item_slice],
        pagination=pagination,
    )


@router.get("/plans/{plan_id}")
def show_plan(
    request: Request, controller: ControllerDependency, principal: OperatorPrincipal, plan_id: PlanId
) -> Response:
    """Show one plan. The cluster is read only if the plan can still be approved."""
    stored_plan = controller.get_plan(plan_id)
    if stored_plan.status == "advice":
        snapshot, inventory_error = _try_get_snapshot(controller)
    else:
        snapshot, inventory_error = None, controller.inventory_error
    return render_page(
        request,
        "plan.html",
        principal,
        stored_plan=stored_plan,
        blocking_reason=_get_blocking_reason(stored_plan, snapshot),
        inventory_error=inventory_error,
    )


def _try_get_snapshot(controller: PlacementController) -> tuple[ClusterSnapshot | None, str | None]:
    """Return the cluster's snapshot and None, or None and the error that prevents reading it."""
    try:
        return controller.get_cached_snapshot(), None
    except OddhostError as error:
        return None, str(error)


def _search_cluster_hosts(snapshot: ClusterSnapshot, search: str) -> list[responses.Member]:
    """Return the hosts for which each word of `search` occurs in the host's or a VM's name, least healthy first."""
    words = search.casefold().split()

    def matches_search(host: responses.Member) -> bool:
        names = " ".join([host.name, *(vm.name for vm in host.vms)]).casefold()
        return all(word in names for word in words)

    hosts = serialize_cluster_hosts(snapshot.inventory, snapshot.health_by_host)
    return sorted(filter(matches_search, hosts), key=lambda host: (host.health, host.name))


def _get_blocking_reason(stored_plan: StoredPlan, snapshot: ClusterSnapshot | None) -> str | None:
    """Return the reason why the plan cannot be approved, or None if it can."""
    if snapshot is None:
        return "the cluster cannot be read"
    return snapshot.get_stale_reason(stored_plan) or snapshot.get_advice_only_reason(stored_plan.plan)
