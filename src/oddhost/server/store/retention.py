"""Delete expired data, which bounds the size of the database. Verdicts and labelled incidents are never deleted."""

from collections.abc import Collection, Iterable

from sqlalchemy import Connection, bindparam, delete, exists, func, select, update

from oddhost.server.store.database import Database
from oddhost.server.store.hosts import HostRow
from oddhost.server.store.incidents import IS_NO_DATA, IS_OPEN
from oddhost.server.store.schema import checkpoints, events, hosts, incidents, layouts, records, silences

MIN_UNUSED_LAYOUTS = 100
"""Finding unused layouts scans every record, which is not worthwhile for fewer candidates than this."""


def delete_expired_records(
    connection: Connection, host_rows: Iterable[HostRow], now_us: int, retention_us: int
) -> None:
    """Delete these hosts' records that are older than `retention_us`, except those that a restart must replay.

    Age is measured from each host's own last record, so that old data can be replayed into the service, or from
    `now_us` if that is earlier.
    """
    cutoffs = [
        {"name": host.name, "before_us": before_us}
        for host in host_rows
        if host.first_us < (before_us := min(host.last_us, now_us) - retention_us)
    ]
    if cutoffs:
        name = bindparam("name", type_=records.c.host.type)
        checkpoint_us = select(checkpoints.c.through_us).where(checkpoints.c.host == name).scalar_subquery()
        is_expired = records.c.time_us < bindparam("before_us")
        needs_no_replay = (records.c.time_us <= checkpoint_us) | ~records.c.judged
        connection.execute(delete(records).where(records.c.host == name, is_expired, needs_no_replay), cutoffs)


def delete_host(connection: Connection, name: str) -> None:
    """Delete a host with its records and its checkpoint, and end its open incidents as `gone`."""
    for column in (records.c.host, checkpoints.c.host, hosts.c.name):
        connection.execute(delete(column.table).where(column == name))
    open_incidents = update(incidents).where(incidents.c.host == name, IS_OPEN)
    connection.execute(open_incidents.values(end_us=incidents.c.start_us, ending="gone"))


def delete_superseded_incidents(connection: Connection, host: str, start_us: int, kept_ids: Collection[str]) -> None:
    """Delete a host's anomalies from `start_us` on that a rebuilt detector no longer finds, unless sent or labelled."""
    is_unused = incidents.c.anomalous.is_(None) & ~exists().where(events.c.incident == incidents.c.id)
    is_superseded = (incidents.c.start_us >= start_us) & incidents.c.id.not_in(kept_ids)
    connection.execute(delete(incidents).where(incidents.c.host == host, ~IS_NO_DATA, is_superseded, is_unused))


def delete_expired_history(connection: Connection, now_us: int, retention_us: int) -> None:
    """Delete the unlabelled incidents, their events, and the silences that ended over `retention_us` ago.

    An incident's age is measured from its host's last record, or from `now_us` if that is earlier or the host no
    longer exists.
    """
    last_us = select(hosts.c.last_us).where(hosts.c.name == incidents.c.host).scalar_subquery()
    is_expired = incidents.c.end_us < func.coalesce(last_us, now_us) - retention_us
    is_expired &= incidents.c.end_us < now_us - retention_us
    connection.execute(delete(incidents).where(is_expired, incidents.c.anomalous.is_(None)))
    # With NOT IN, PostgreSQL would scan all incidents for each event.
    connection.execute(delete(events).where(~exists().where(incidents.c.id == events.c.incident)))
    connection.execute(delete(silences).where(silences.c.end_us < now_us - retention_us))


def delete_unused_layouts(database: Database) -> None:
    """Delete the layouts that no host or record refers to. Short-lived containers leave many.

    The scan of all records runs in a snapshot, and blocks no writer. Only the records that were stored meanwhile are
    then checked with the writers locked out. Late records cannot be found by their time, so they mark their layouts.
    """
    select_time_ranges = select(hosts.c.name, hosts.c.first_us, hosts.c.last_us)
    select_late_marks = select(layouts.c.id, layouts.c.late_wall_us).where(layouts.c.late_wall_us.is_not(None))
    with database.begin_snapshot() as connection:
        unused_ids = set(connection.scalars(select(layouts.c.id).except_(select(hosts.c.layout))))
        if len(unused_ids) < MIN_UNUSED_LAYOUTS:
            return
        unused_ids -= set(connection.scalars(select(records.c.layout).distinct()))
        late_marks = set(connection.execute(select_late_marks))
        # The key includes `first_us`, because a host may be deleted and created again after the snapshot.
        scanned_through_us = {
            (name, first_us): last_us for name, first_us, last_us in connection.execute(select_time_ranges)
        }
    if not unused_ids:
        return
    with database.begin_transaction() as connection:
        if not database.is_sqlite:
            connection.exec_driver_sql("LOCK TABLE layouts IN EXCLUSIVE MODE")
        for name, first_us, last_us in connection.execute(select_time_ranges).all():
            if last_us != (through_us := scanned_through_us.get((name, first_us), first_us - 1)):
                new_layouts = select(records.c.layout).where(records.c.host == name, records.c.time_us > through_us)
                unused_ids -= set(connection.scalars(new_layouts.distinct()))
        unused_ids -= {layout_id for layout_id, _ in set(connection.execute(select_late_marks)) - late_marks}
        for layout_id in unused_ids:
            connection.execute(delete(layouts).where(layouts.c.id == layout_id))
