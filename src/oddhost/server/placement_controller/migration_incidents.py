"""The incidents that opened with migrations, and the stored evidence of what those migrations can account for."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

import polars as pl

from oddhost.core.incident import Incident
from oddhost.core.time import MICROSECONDS_PER_SECOND, to_us
from oddhost.knowledge import Knowledge
from oddhost.knowledge.workload import parse_vm_metric
from oddhost.placement.migration_effects import MigrationFootprint, MigrationRole, Resources, is_explained_by_migration
from oddhost.server.placement_controller.journal import SYSTEM_AUTHOR
from oddhost.server.placement_controller.settings import PlacementSettings
from oddhost.server.store.database import Connection
from oddhost.server.store.placement_incidents import get_last_verdict_wall_us, list_unlabelled_incidents
from oddhost.server.store.records import read_frame
from oddhost.server.store.vm_migrations import VmMigration, list_recent_migrations

TIME_MARGIN_US = 60 * MICROSECONDS_PER_SECOND
"""Allows for clock skew between hosts, and for a verdict to be given before its silence ends."""
LOOKBACK_US = 3_600 * MICROSECONDS_PER_SECOND
"""A migration is still followed up for this long after its follow-up was due, for example after an outage."""
_SOURCE_USAGE_WINDOW_US = 900 * MICROSECONDS_PER_SECOND
"""The time before a migration in which the VM's usage on the source is measured."""


@dataclass(frozen=True)
class MigrationIncident:
    """An incident that `migrations` explain. Unless `is_final`, their result or later records may change that."""

    incident: Incident
    migrations: list[VmMigration]
    is_final: bool


def list_followed_migrations(connection: Connection, settings: PlacementSettings, now_us: int) -> list[VmMigration]:
    """Return the running and the recent successful migrations, oldest first. A failed one explains nothing."""
    since_us = now_us - LOOKBACK_US - round(settings.settling_seconds * MICROSECONDS_PER_SECOND)
    return [migration for migration in list_recent_migrations(connection, since_us) if not migration.has_failed]


def find_explained_incidents(
    connection: Connection, settings: PlacementSettings, knowledge: Knowledge, now_us: int
) -> list[MigrationIncident]:
    """Return the unsent incidents, with neither a verdict nor a plan, that recent migrations account for."""
    settling_us = round(settings.settling_seconds * MICROSECONDS_PER_SECOND)
    migrations = list_followed_migrations(connection, settings, now_us)
    first_matches: dict[str, tuple[Incident, int]] = {}
    for index, migration in enumerate(migrations):
        start_us = migration.start_wall_us
        hosts, opened_span_us = list(migration.roles), (start_us, _get_end_us(migration, now_us) + settling_us)
        for incident in list_unlabelled_incidents(connection, hosts, start_us - TIME_MARGIN_US, opened_span_us):
            first_matches.setdefault(incident.id, (incident, index))
    # Migrations that follow the incident's opening add their load to it.
    return [
        explained
        for incident, index in first_matches.values()
        if (explained := _explain_incident(connection, incident, migrations[index:], knowledge, now_us))
    ]


def _explain_incident(
    connection: Connection, incident: Incident, migrations: list[VmMigration], knowledge: Knowledge, now_us: int
) -> MigrationIncident | None:
    # A VM's load is part of the baseline after one verdict, and cannot account for another incident.
    last_verdict_us = get_last_verdict_wall_us(connection, incident.host, SYSTEM_AUTHOR)
    migrations_by_role: dict[MigrationRole, list[VmMigration]] = defaultdict(list)
    for migration in migrations:
        if incident.host in migration.roles and (migration.end_wall_us or last_verdict_us + 1) > last_verdict_us:
            migrations_by_role[migration.roles[incident.host]].append(migration)
    for role, role_migrations in migrations_by_role.items():
        footprint = _load_footprint(connection, incident, role, role_migrations, now_us)
        if is_explained_by_migration(footprint, incident, knowledge):
            is_final = role_migrations[-1].end_wall_us is not None and is_explained_by_migration(
                replace(footprint, settled_values=footprint.settled_values or {}), incident, knowledge
            )
            return MigrationIncident(incident, role_migrations, is_final)
    return None


def _load_footprint(
    connection: Connection, incident: Incident, role: MigrationRole, migrations: list[VmMigration], now_us: int
) -> MigrationFootprint:
    first_us = migrations[0].start_wall_us - (_SOURCE_USAGE_WINDOW_US if role == "source" else 0)
    frame = read_frame(connection, incident.host, first_us, now_us + TIME_MARGIN_US).fill_nan(None)
    vm_sizes = {migration.vm: migration.get_size("vm") for migration in migrations}
    start_us, end_us = to_us(incident.start), migrations[-1].end_wall_us
    return MigrationFootprint(
        role=role,
        vm_names=vm_sizes.keys(),
        vm_size=Resources(*map(sum, zip(*vm_sizes.values(), strict=True))),
        host_size=migrations[-1].get_size(role),
        vm_usage=_compute_vm_usage(frame, vm_sizes.keys()),
        has_started_during_move=start_us <= _get_end_us(migrations[-1], now_us) + TIME_MARGIN_US,
        settled_values=None if end_us is None else _compute_settled_values(frame, incident, end_us),
    )


def _get_end_us(migration: VmMigration, now_us: int) -> int:
    return now_us if migration.end_wall_us is None else migration.end_wall_us


def _compute_vm_usage(frame: pl.DataFrame, vm_names: Collection[str]) -> dict[str, float]:
    """Return the sum of the VMs' peaks, for each demand column that `frame` has for all of them."""
    peaks_by_column = defaultdict(list)
    for name in frame.columns:
        vm_metric = parse_vm_metric(name)
        if vm_metric and vm_metric.vm_name in vm_names and vm_metric.is_demand and frame[name].count():
            peaks_by_column[vm_metric.column].append(float(frame[name].drop_nulls().to_numpy().max()))
    return {column: sum(peaks) for column, peaks in peaks_by_column.items() if len(peaks) == len(vm_names)}


def _compute_settled_values(frame: pl.DataFrame, incident: Incident, end_us: int) -> dict[str, float] | None:
    """Return the incident's metrics in the last record, or None unless its whole interval follows `end_us`."""
    times_us = frame["time"].dt.epoch("us").tail(2).to_list()
    if len(times_us) < 2 or times_us[0] < end_us or times_us[1] <= end_us + TIME_MARGIN_US:
        return None
    interval_seconds = (times_us[1] - times_us[0]) / MICROSECONDS_PER_SECOND
    values = {}
    for metric in incident.metrics:
        if metric.name in frame.columns:
            previous, last = frame[metric.name].tail(2).to_numpy()
            values[metric.name] = float((last - previous) / interval_seconds if metric.rate else last)
    return values
