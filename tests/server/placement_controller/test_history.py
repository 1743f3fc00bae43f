"""Retention of plans, the cost of a long history, and the capacity lock between processes."""

import json
import threading
from contextlib import closing

import pytest
from sqlalchemy import event, insert, select, text, update

from oddhost.core.errors import UnavailableError
from oddhost.placement.plan import MigrationPlan
from oddhost.server.detection.options import ServiceOptions
from oddhost.server.placement_controller.controller import PlacementController
from oddhost.server.placement_controller.settings import PlacementSettings
from oddhost.server.store import plans, schema
from oddhost.server.store.database import Database
from tests.server.placement_controller.harness import run_controller_round
from tests.servers import wait_until

DAY_US = 86_400 * 10**6
NOW_US = 1_000 * DAY_US


@pytest.fixture
def database(database_url):
    with closing(Database(database_url)) as database:
        database.migrate()
        yield database


@pytest.fixture
def create_controller(tmp_path):
    (tmp_path / "cluster.json").write_text(json.dumps({"hosts": [{"name": "a", "cpus": 8, "memory_gb": 8}]}))
    settings = PlacementSettings(inventory=tmp_path / "cluster.json")
    return lambda database, clock=lambda: NOW_US, **options: PlacementController(
        database, settings, clock, lambda *_: None, lambda *_: None, ServiceOptions(**options)
    )


def add_plan(connection, days_ago, status="done", incident=None, has_ended=True, **values):
    time_us = round(NOW_US - days_ago * DAY_US)
    plan_id = plans.insert_plan(connection, MigrationPlan("a", "evacuate", "", (), {}, ""), incident, time_us)
    connection.execute(update(schema.plans).where(schema.plans.c.id == plan_id).values(status=status, **values))
    plans.insert_log_entry(connection, plan_id, "ann", "Moved", time_us)
    move = {"plan": plan_id, "position": 0, "vm": "vm", "roles": {}, "silences": {}, "arrived": has_ended}
    times = {"start_wall_us": time_us, "end_wall_us": time_us if has_ended else None}
    connection.execute(insert(schema.migrations).values(move | times))
    return plan_id


def get_column_values(database, column):
    with database.open_connection() as connection:
        return set(connection.scalars(select(column)))


def test_retention_deletes_old_plans_unless_in_use(database, create_controller):
    open_incident = {"id": "open", "host": "a", "start_us": 0, "severity": "warning", "score": 1, "metrics": []}
    with database.begin_transaction() as connection:
        connection.execute(insert(schema.incidents).values(**open_incident, backfilled=False))
        for status in ("done", "failed", "dismissed"):
            add_plan(connection, 11, status, "over")
        add_plan(connection, 11, "expired", "open")
        kept = {add_plan(connection, 11, status) for status in ("advice", "approved", "running")}
        kept |= {
            add_plan(connection, 11, "dismissed", "open"),
            add_plan(connection, 9),
            recently_updated := add_plan(connection, 11),
        }
        kept.add(add_plan(connection, 11, "dismissed", has_ended=False))
        for plan, days_ago, entry_text in (
            (recently_updated, 9, "Done"),
            (None, 11, "Started old"),
            (None, 9, "Started new"),
        ):
            plans.insert_log_entry(connection, plan, "ann", entry_text, NOW_US - days_ago * DAY_US)
    create_controller(database, keep_incidents=10 * 86_400).delete_old_plans()
    assert (
        get_column_values(database, schema.plans.c.id) == get_column_values(database, schema.migrations.c.plan) == kept
    )
    assert get_column_values(database, schema.plan_steps.c.plan) == {*kept, None}
    assert get_column_values(database, schema.plan_steps.c.text) == {"Moved", "Done", "Started new"}


def test_retention_keeps_plan_that_drains_host(database, create_controller):
    with database.begin_transaction() as connection:
        *_, draining_id = (add_plan(connection, days_ago) for days_ago in (2, 0.2))
    controller = create_controller(database, keep_incidents=60)
    run_controller_round(controller)
    assert get_column_values(database, schema.plans.c.id) == {draining_id}
    assert controller.load_cluster()[1]["a"].reason == "is drained"


def test_round_cost_does_not_grow_with_history(tmp_path, create_controller):
    def count_sqlite_steps(plan_count):
        with closing(Database.from_file(tmp_path / f"{plan_count}.db")) as database:
            database.migrate()
            with database.begin_transaction() as connection:
                for _ in range(plan_count):
                    add_plan(connection, 5, incident="over", outcome="It ended")
            now_us, steps = NOW_US, []
            controller = create_controller(database, lambda: now_us)
            run_controller_round(controller)
            event.listen(
                database.engine,
                "checkout",
                lambda dbapi_connection, *_: dbapi_connection.set_progress_handler(count_step, 1),
            )

            def count_step():
                steps.append(1)

            now_us += 10**6
            run_controller_round(controller)
            return len(steps)

    assert 0 < count_sqlite_steps(200) == count_sqlite_steps(2)


def test_outcome_is_reported_after_long_outage(database, create_controller):
    with database.begin_transaction() as connection:
        plan_id = add_plan(connection, 5, incident="gone")
    controller = create_controller(database)
    run_controller_round(controller)
    assert controller.get_plan(plan_id).outcome == "The incident is no longer stored"


def test_lock_cluster_fails_while_dismissed_plan_is_migrating(database, create_controller):
    with database.begin_transaction() as connection:
        add_plan(connection, 0, "dismissed", has_ended=False)
    with pytest.raises(UnavailableError, match="a plan is moving VMs"), create_controller(database).lock_cluster():
        pass


def test_capacity_lock_serialises_servers_that_share_database(postgres, create_controller):
    url, order = postgres.create_database(), []

    def lock_from_second_server():
        with create_controller(second).lock_cluster():
            order.append("second")

    def is_waiting():
        with first.open_connection() as connection:
            return connection.scalar(text("select count(*) from pg_locks where locktype = 'advisory' and not granted"))

    with closing(Database(url)) as first, closing(Database(url)) as second:
        first.migrate()
        with create_controller(first).lock_cluster():
            (thread := threading.Thread(target=lock_from_second_server)).start()
            wait_until(lambda: order or is_waiting())
            order.append("first")
        thread.join()
    assert order == ["first", "second"]
