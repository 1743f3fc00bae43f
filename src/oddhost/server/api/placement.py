"""The routes that place new VMs, describe the cluster, and propose, approve and dismiss migration plans."""

from collections import defaultdict
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends
from pydantic import BaseModel, ConfigDict, Field, StrictBool

from oddhost.core.errors import NotFoundError, OddhostError
from oddhost.placement.capacity_model import CPU, MEMORY, CapacityModel
from oddhost.placement.health import HealthByHost
from oddhost.placement.inventory import Inventory, Vm
from oddhost.placement.provisioning import parse_vm
from oddhost.placement.ranking import MAX_NEW_VMS, choose_hosts
from oddhost.server.api import responses
from oddhost.server.api.parameters import API_PREFIX, DEFAULT_PAGE_SIZE, Name, PageSize, PlanId, split_page
from oddhost.server.auth import OperatorPrincipal
from oddhost.server.context import ServerDependency
from oddhost.server.placement_controller.controller import PlacementController

router = APIRouter(prefix=API_PREFIX, tags=["placement"])


async def _get_controller(_: OperatorPrincipal, server: ServerDependency) -> PlacementController:
    if server.placement_controller is None:
        raise NotFoundError("placement is not set up: give `inventory` or `uris` under [placement]")
    return server.placement_controller


ControllerDependency = Annotated[PlacementController, Depends(_get_controller)]
"""The placement controller. The request needs an operator's token, and gets 404 if placement is not configured."""
_ResourceAmount = Annotated[float, Field(gt=0, le=1e6, strict=True)]


class NewVm(BaseModel):
    """A VM to place, given by its libvirt domain `xml`, or by its `name`, `cpus` and `memory_gb`."""

    model_config = ConfigDict(extra="forbid")

    name: Name | None = None
    cpus: _ResourceAmount | None = None
    memory_gb: _ResourceAmount | None = None
    xml: Annotated[str, Field(min_length=1)] | None = None
    group: Name | None = None
    hosts: Annotated[tuple[Name, ...], Field(min_length=1)] | None = None

    def to_vm(self) -> Vm:
        """Convert the request to the inventory's type. `group` and `hosts` override those in `xml`."""
        if self.xml and not (self.name or self.cpus or self.memory_gb):
            vm = parse_vm(self.xml)
        elif self.name and self.cpus and self.memory_gb and not self.xml:
            vm = Vm(self.name, "", self.cpus, self.memory_gb)
        else:
            raise OddhostError("give each VM either `xml`, or all of `name`, `cpus` and `memory_gb`")
        return replace(vm, group=self.group or vm.group, hosts=self.hosts or vm.hosts)


class NewPlacement(BaseModel):
    model_config = ConfigDict(extra="forbid")

    vms: Annotated[list[NewVm], Field(min_length=1, max_length=MAX_NEW_VMS)]
    start: StrictBool = False


class NewPlan(BaseModel):
    model_config = ConfigDict(extra="forbid")

    host: Name
    kind: Literal["evacuate", "relieve"] = "evacuate"


@router.post("/placements", response_model=responses.Placement)
def place_vms(principal: OperatorPrincipal, controller: ControllerDependency, body: NewPlacement) -> Any:
    """Choose hosts for all of the VMs, or for none. Without `start`, no capacity is reserved."""
    vms = [new_vm.to_vm() for new_vm in body.vms]
    if not body.start:
        inventory, health_by_host = controller.load_cluster()
        return choose_hosts(inventory, vms, health_by_host).to_json() | {"started": False}
    if not all(new_vm.xml for new_vm in body.vms):
        raise OddhostError("a VM can only be started from its `xml`")
    xml_by_name = {vm.name: new_vm.xml for vm, new_vm in zip(vms, body.vms, strict=True) if new_vm.xml}
    placement = controller.start_vms(vms, xml_by_name, principal.name)
    return placement.to_json() | {"started": bool(placement.hosts)}


@router.get("/cluster")
def get_cluster(controller: ControllerDependency) -> responses.Cluster:
    """Get the cluster's hosts, with their capacity, health and VMs."""
    return responses.Cluster(hosts=serialize_cluster_hosts(*controller.load_cluster()))


@router.get("/plans", response_model=responses.Plans)
def list_plans(
    controller: ControllerDependency, cursor: PlanId | None = None, limit: PageSize = DEFAULT_PAGE_SIZE
) -> Any:
    """List the plans, newest first."""
    page, next_cursor = split_page(controller.list_plans(limit + 1, cursor), limit, lambda plan: plan.id)
    return {"plans": [plan.to_json() for plan in page], "next": next_cursor}


@router.get("/plans/{plan_id}", response_model=responses.Plan)
def get_plan(controller: ControllerDependency, plan_id: PlanId) -> Any:
    """Get one plan."""
    return controller.get_plan(plan_id).to_json()


@router.post("/plans", response_model=responses.Plan)
def propose_plan(principal: OperatorPrincipal, controller: ControllerDependency, body: NewPlan) -> Any:
    """Create a plan for a host. Its status is `advice` until it is approved."""
    return controller.propose_plan(body.host, body.kind, principal.name).to_json()


@router.post("/plans/{plan_id}/approve", response_model=responses.Plan)
def approve_plan(principal: OperatorPrincipal, controller: ControllerDependency, plan_id: PlanId) -> Any:
    """Approve a plan. The response is sent before the VMs have migrated."""
    return controller.approve_plan(plan_id, principal.name).to_json()


@router.post("/plans/{plan_id}/dismiss", response_model=responses.Plan)
def dismiss_plan(principal: OperatorPrincipal, controller: ControllerDependency, plan_id: PlanId) -> Any:
    """Dismiss a plan, and stop it if it is running."""
    return controller.dismiss_plan(plan_id, principal.name).to_json()


def serialize_cluster_hosts(inventory: Inventory, health_by_host: HealthByHost) -> list[responses.Member]:
    """Describe the cluster's hosts for the API and the console. URIs are omitted, since they may contain a password."""
    vms_by_host = defaultdict(list)
    for vm in inventory.vms:
        vms_by_host[vm.host].append(
            responses.Guest(
                name=vm.name, cpus=vm.cpus, memory_gb=vm.memory_gb, group=vm.group, pinned=inventory.is_pinned(vm)
            )
        )
    model = CapacityModel(inventory, health_by_host)
    return [
        responses.Member(
            name=host.name,
            cpus=capacity[CPU],
            memory_gb=capacity[MEMORY],
            allocated_cpus=allocated[CPU],
            allocated_memory_gb=allocated[MEMORY],
            health=round(health.score, 4),
            unwell=health.is_unhealthy,
            reason=health.reason,
            advice_only=host.uri is None,
            vms=vms_by_host[host.name],
        )
        for host, capacity, allocated, health in zip(
            inventory.hosts, model.capacity, model.used, model.host_health, strict=True
        )
    ]
