"""The `plans` and `plan_steps` tables: migration plans and their log."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypedDict

from sqlalchemy import ColumnElement, Connection, delete, exists, insert, select, update

from oddhost.core.errors import NotFoundError
from oddhost.core.text import format_iso_time
from oddhost.core.time import from_us
from oddhost.placement.plan import MigrationPlan
from oddhost.server.store.incidents import IS_OPEN
from oddhost.server.store.schema import incidents, migrations, plan_steps, plans

PlanStatus = Literal["advice", "approved", "running", "done", "failed", "dismissed", "expired"]
ACTIVE_STATUSES: tuple[PlanStatus, ...] = ("approved", "running")
"""The statuses of a plan that is being executed."""
_MAX_ID = 2**63 - 1


class PlanLogEntry(NamedTuple):
    """One step in the log of a plan."""

    time: datetime
    author: str
    text: str


class PlanUpdate(TypedDict, total=False):
    """The columns of a plan that can change."""

    status: PlanStatus
    approved_by: str
    held: str | None
    outcome: str


@dataclass(frozen=True)
class StoredPlan:
    """A migration plan with its status and its log.

    Attributes
    ----------
    id : int
        The primary key.
    plan : MigrationPlan
        The planner's result.
    status : PlanStatus
        The stage of its life cycle.
    incident : str or None
        The id of the incident that it responds to, or None if a user requested it.
    created_us : int
        The wall-clock time of its creation.
    approved_by : str or None
        The author of its approval.
    hold_reason : str or None
        The reason why automatic mode does not approve it.
    outcome : str or None
        A sentence that states whether the incident ended after the migrations.
    steps : tuple of PlanLogEntry
        The log, oldest entry first.
    """

    id: int
    plan: MigrationPlan
    status: PlanStatus
    incident: str | None
    created_us: int
    approved_by: str | None
    hold_reason: str | None
    outcome: str | None
    steps: tuple[PlanLogEntry, ...]

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object of the API and of webhook messages."""
        return {
            "id": self.id,
            "status": self.status,
            **self.plan.to_json(),
            "incident": self.incident,
            "made": format_iso_time(from_us(self.created_us)),
            "approved_by": self.approved_by,
            "held": self.hold_reason,
            "outcome": self.outcome,
            "steps": [
                {"time": format_iso_time(step.time), "author": step.author, "text": step.text} for step in self.steps
            ],
        }


def insert_plan(connection: Connection, plan: MigrationPlan, incident_id: str | None, now_us: int) -> int:
    """Insert `plan` with the status `advice`, and return its id."""
    statement = insert(plans).values(
        host=plan.host, plan=plan.to_json(), status="advice", incident=incident_id, made_wall_us=now_us
    )
    return int(connection.execute(statement.returning(plans.c.id)).scalar_one())


def insert_log_entry(connection: Connection, plan_id: int | None, author: str, text: str, now_us: int) -> int:
    """Append to the placement log, and return the entry's id. `plan_id` is None for the start of a new VM."""
    statement = insert(plan_steps).values(plan=plan_id, made_wall_us=now_us, author=author, text=text)
    return int(connection.execute(statement.returning(plan_steps.c.id)).scalar_one())


def update_plan(
    connection: Connection, plan_id: int, expected_statuses: Collection[PlanStatus] | None, changes: PlanUpdate
) -> bool:
    """Apply `changes` if the plan has one of `expected_statuses` (any, if None), and return whether it had."""
    statement = update(plans).where(plans.c.id == plan_id).values(dict(changes))
    if expected_statuses is not None:
        statement = statement.where(plans.c.status.in_(expected_statuses))
    return bool(connection.execute(statement).rowcount)


def get_plan(connection: Connection, plan_id: int) -> StoredPlan:
    """Return the plan `plan_id`, or raise NotFoundError."""
    if not (matches := _select_plans(connection, [plans.c.id == _clamp_id(plan_id)])):
        raise NotFoundError(f"there is no plan {plan_id}")
    return matches[0]


def list_plans(
    connection: Connection,
    *,
    statuses: Collection[PlanStatus] | None = None,
    incident_id: str | None = None,
    exclude_ids: Collection[int] = (),
    before_id: int | None = None,
    limit: int | None = None,
) -> list[StoredPlan]:
    """Return at most `limit` plans that match all the given filters, newest first."""
    conditions: list[ColumnElement[bool]] = []
    if statuses is not None:
        conditions.append(plans.c.status.in_(statuses))
    if incident_id is not None:
        conditions.append(plans.c.incident == incident_id)
    if exclude_ids:
        conditions.append(plans.c.id.not_in(exclude_ids))
    if before_id is not None:
        conditions.append(plans.c.id < _clamp_id(before_id))
    return _select_plans(connection, conditions, limit)


def delete_finished_plans(connection: Connection, before_us: int) -> None:
    """Delete the finished plans whose last log entry precedes `before_us`, with their logs and migrations."""
    has_open_incident = exists().where(incidents.c.id == plans.c.incident, IS_OPEN)
    connection.execute(
        delete(plans).where(
            plans.c.status.not_in(("advice", *ACTIVE_STATUSES)),
            plans.c.made_wall_us < before_us,
            ~exists().where(plan_steps.c.plan == plans.c.id, plan_steps.c.made_wall_us >= before_us),
            plans.c.id.not_in(select(migrations.c.plan).where(migrations.c.end_wall_us.is_(None))),
            # Without its plan, an open incident would get another one.
            (plans.c.status == "expired") | ~has_open_incident,
        )
    )
    for table in (migrations, plan_steps):
        connection.execute(delete(table).where(table.c.plan.is_not(None), ~exists().where(plans.c.id == table.c.plan)))
    connection.execute(delete(plan_steps).where(plan_steps.c.plan.is_(None), plan_steps.c.made_wall_us < before_us))


def _select_plans(
    connection: Connection, conditions: list[ColumnElement[bool]], limit: int | None = None
) -> list[StoredPlan]:
    rows = connection.execute(select(plans).where(*conditions).order_by(plans.c.id.desc()).limit(limit)).all()
    log_query = select(plan_steps).where(plan_steps.c.plan.in_([row.id for row in rows])).order_by(plan_steps.c.id)
    logs = defaultdict(list)
    for step in connection.execute(log_query):
        logs[step.plan].append(PlanLogEntry(from_us(step.made_wall_us), step.author, step.text))
    return [
        StoredPlan(
            id=row.id,
            plan=MigrationPlan.from_json(row.plan),
            status=row.status,
            incident=row.incident,
            created_us=row.made_wall_us,
            approved_by=row.approved_by,
            hold_reason=row.held,
            outcome=row.outcome,
            steps=tuple(logs[row.id]),
        )
        for row in rows
    ]


def _clamp_id(plan_id: int) -> int:
    """Clamp `plan_id` to the range of the column, outside of which the database driver raises an error."""
    return min(max(plan_id, 0), _MAX_ID)
