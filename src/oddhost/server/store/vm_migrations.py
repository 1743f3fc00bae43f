"""The `migrations` table: the VM migrations that plans have started.

Migrations run one at a time, so their ids are in the order of their end times, and only the last one can be
unfinished. The queries rely on this to read the latest rows without scanning the table.
"""

from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, exists, func, insert, select, update

from oddhost.placement.migration_effects import MigrationRole, Resources
from oddhost.server.store.plans import ACTIVE_STATUSES
from oddhost.server.store.schema import migrations, plans

_earlier = migrations.alias("earlier")


@dataclass(frozen=True)
class VmMigration:
    """A row of the table.

    Attributes
    ----------
    id, plan_id : int
        The primary keys of the migration and of its plan.
    move_index : int
        The index in the plan's `moves`.
    vm : str
        The inventory name of the VM.
    roles : dict of str to MigrationRole
        The roles of the source, the destination and the VM, by monitored name.
    silence_ids : dict of str to int
        The silences that were created for them, by monitored name.
    start_wall_us : int
        The wall-clock time of the start.
    end_wall_us : int or None
        The wall-clock time of the end, or None if it is unfinished.
    has_failed : bool
        Whether it ended, and the VM is not known to run on the destination.
    sizes : dict of MigrationRole to list of float
        The CPUs and the memory in GB of each role. It is empty for a migration of release 0.1.0.
    """

    id: int
    plan_id: int
    move_index: int
    vm: str
    roles: dict[str, MigrationRole]
    silence_ids: dict[str, int]
    start_wall_us: int
    end_wall_us: int | None
    has_failed: bool
    sizes: dict[MigrationRole, list[float]]

    def get_size(self, role: MigrationRole) -> Resources:
        """Return the size of the VM or of a host, which is zero if it is unknown."""
        return Resources(*self.sizes.get(role, (0.0, 0.0)))


class PendingOutcome(NamedTuple):
    """A finished plan that moved a VM in response to an incident, and has no outcome yet."""

    plan_id: int
    incident_id: str
    last_move_end_us: int


def _follows_last_match(condition: ColumnElement[bool]) -> ColumnElement[bool]:
    last_match_id = select(_earlier.c.id).where(condition).order_by(_earlier.c.id.desc()).limit(1).scalar_subquery()
    return migrations.c.id > func.coalesce(last_match_id, 0)


_IS_UNFINISHED = _follows_last_match(_earlier.c.end_wall_us.is_not(None))


def _ends_after(time_us: int) -> ColumnElement[bool]:
    """Return the condition that a migration ended after `time_us` or is unfinished."""
    return _follows_last_match(_earlier.c.end_wall_us <= time_us)


def insert_migration(
    connection: Connection,
    plan_id: int,
    move_index: int,
    vm: str,
    roles: dict[str, MigrationRole],
    sizes: dict[MigrationRole, Resources],
    silence_ids: dict[str, int],
    now_us: int,
) -> int:
    """Insert an unfinished migration and return its id. `VmMigration` describes the parameters."""
    statement = insert(migrations).values(
        plan=plan_id,
        position=move_index,
        vm=vm,
        roles=roles,
        sizes=sizes,
        silences=silence_ids,
        start_wall_us=now_us,
        arrived=False,
    )
    return int(connection.execute(statement.returning(migrations.c.id)).scalar_one())


def finish_migration(connection: Connection, migration_id: int, has_succeeded: bool, now_us: int) -> list[int]:
    """Record the end of a migration, and return the ids of its silences."""
    statement = update(migrations).where(migrations.c.id == migration_id)
    statement = statement.values(end_wall_us=now_us, arrived=has_succeeded)
    return list(connection.execute(statement.returning(migrations.c.silences)).scalar_one().values())


def list_unfinished_migrations(connection: Connection) -> list[VmMigration]:
    """Return the migrations whose end has not been recorded."""
    return _select_migrations(connection, _IS_UNFINISHED)


def list_recent_migrations(connection: Connection, since_us: int) -> list[VmMigration]:
    """Return the migrations that ended after `since_us` or are unfinished, oldest first."""
    return _select_migrations(connection, _ends_after(since_us))


def get_last_migration_end_us(connection: Connection) -> int | None:
    """Return the end time of the last finished migration, or None if there is none."""
    query = select(migrations.c.end_wall_us).where(migrations.c.end_wall_us.is_not(None))
    end_us: int | None = connection.scalar(query.order_by(migrations.c.id.desc()).limit(1))
    return end_us


def is_migration_in_progress(connection: Connection) -> bool:
    """Return whether a plan is being executed, or the migration of a dismissed plan may still complete."""
    has_active_plan = exists().where(plans.c.status.in_(ACTIVE_STATUSES))
    return bool(connection.scalar(select(has_active_plan | exists().where(_IS_UNFINISHED))))


def list_drained_hosts(connection: Connection, since_us: int) -> set[str]:
    """Return the hosts of the plans that are being executed, or that moved a VM after `since_us`."""
    recent_plan_ids = select(migrations.c.plan).where(migrations.c.arrived, _ends_after(since_us))
    query = select(plans.c.host).where(plans.c.status.in_(ACTIVE_STATUSES) | plans.c.id.in_(recent_plan_ids))
    return set(connection.scalars(query))


def list_pending_outcomes(connection: Connection, since_us: int) -> list[PendingOutcome]:
    """Return the plans that await an outcome and moved a VM after `since_us`."""
    last_moves = (
        select(migrations.c.plan, func.max(migrations.c.end_wall_us).label("end_us"))
        .where(_ends_after(since_us), migrations.c.arrived)
        .group_by(migrations.c.plan)
        .subquery()
    )
    query = (
        select(plans.c.id, plans.c.incident, last_moves.c.end_us)
        .join(last_moves, last_moves.c.plan == plans.c.id)
        .where(plans.c.outcome.is_(None), plans.c.incident.is_not(None), plans.c.status.not_in(ACTIVE_STATUSES))
    )
    return [PendingOutcome(*row) for row in connection.execute(query)]


def _select_migrations(connection: Connection, condition: ColumnElement[bool]) -> list[VmMigration]:
    return [
        VmMigration(
            row.id,
            row.plan,
            row.position,
            row.vm,
            row.roles,
            row.silences,
            row.start_wall_us,
            row.end_wall_us,
            has_failed=row.end_wall_us is not None and not row.arrived,
            sizes=row.sizes or {},
        )
        for row in connection.execute(select(migrations).where(condition).order_by(migrations.c.id))
    ]
