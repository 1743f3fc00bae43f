"""The `[placement]` table of the service's configuration."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from oddhost.core.time import SECONDS_PER_DAY
from oddhost.placement.disruption_budget import (
    DEFAULT_COOL_DOWN_SECONDS,
    DEFAULT_MAX_DISRUPTED_FRACTION,
    DEFAULT_MIN_INCIDENT_SECONDS,
)
from oddhost.server.notify.settings import Endpoints

_MAX_SECONDS = 30 * SECONDS_PER_DAY


class PlacementSettings(BaseModel):
    """The settings of the placement controller.

    Attributes
    ----------
    inventory : Path or None, default=None
        The inventory file.
    uris : tuple of str, default=()
        Additional libvirt hosts, each as `URI` or `NAME=URI`.
    webhook : list of Endpoint or None, default=None
        The receivers of messages about plans.
    automatic : bool, default=False
        Whether plans for incidents are approved without a user.
    lasting_seconds : float, default=300
        The minimum duration of an incident that gets a plan.
    cool_down_seconds : float, default=1800
        The minimum time between a migration and the next automatic approval.
    most_share : float, default=0.2
        The maximum fraction of unhealthy or drained hosts at which automatic mode still approves plans.
    drained_seconds : float, default=21600
        The time for which a host receives no VMs after a plan has moved VMs off it.
    migration_seconds : float, default=1800
        The timeout of one migration.
    settling_seconds : float, default=900
        The time after a migration in which a new incident can be attributed to it.
    outcome_seconds : float, default=1800
        The time after the last migration within which the plan's incident is expected to end.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    inventory: Path | None = None
    uris: tuple[str, ...] = ()
    webhook: Endpoints = None
    automatic: bool = False
    lasting_seconds: float = Field(default=DEFAULT_MIN_INCIDENT_SECONDS, ge=0, le=_MAX_SECONDS)
    cool_down_seconds: float = Field(default=DEFAULT_COOL_DOWN_SECONDS, ge=0, le=_MAX_SECONDS)
    most_share: float = Field(default=DEFAULT_MAX_DISRUPTED_FRACTION, gt=0, le=1)
    drained_seconds: float = Field(default=21_600, ge=0, le=_MAX_SECONDS)
    migration_seconds: float = Field(default=1_800, gt=0, le=SECONDS_PER_DAY)
    settling_seconds: float = Field(default=900, ge=0, le=SECONDS_PER_DAY)
    outcome_seconds: float = Field(default=1_800, ge=0, le=_MAX_SECONDS)
