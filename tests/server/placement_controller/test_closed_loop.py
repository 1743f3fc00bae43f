"""The detection service, the placement controller and the notifier together, with a fake clock."""

import json
from contextlib import closing

import numpy as np
import polars as pl
import pytest
from alembic import command
from sqlalchemy import insert, select, update

from oddhost.core.errors import OddhostError, UnavailableError
from oddhost.core.incident import VerdictInput
from oddhost.knowledge import Knowledge
from oddhost.placement.disruption_budget import check_disruption_budget
from oddhost.server.detection.local_service import LocalDetectionService
from oddhost.server.notify.messages import MessageBuilder
from oddhost.server.notify.notifier import Notifier
from oddhost.server.notify.settings import NotifySettings
from oddhost.server.placement_controller.controller import PlacementController
from oddhost.server.placement_controller.settings import PlacementSettings
from oddhost.server.store import schema
from oddhost.server.store.database import Database, make_alembic_config
from oddhost.server.store.silences import list_silences
from tests.engine.synthetic import to_datetime
from tests.server.detection.harness import FakeClock, fetch_rows, list_incidents
from tests.server.placement_controller.harness import run_controller_round
from tests.servers import find_free_port

BASELINES = {
    "cpu.%user": (20, 1),
    "memory.kbmemused": (4e6, 1e4),
    "disk[sda].await": (5, 0.2),
    "vm[guest].%cpu": (5, 0.3),
}
SLOW_DISK = {"disk[sda].await": 200}


class ControlLoop:
    """The delivery workers never run, so all messages stay in the outbox."""

    def __init__(self, url, inventory, **settings):
        self.clock, self.minute, self.offsets, self._rng = FakeClock(), 0, {}, np.random.default_rng(1)
        self.clock.hours, self.database, unused_url = 0, Database(url), f"http://127.0.0.1:{find_free_port()}"
        self.database.migrate()
        self.service = LocalDetectionService(self.database, clock=self.clock, monotonic_clock=self.clock)
        self.service.start()
        placement = PlacementSettings(inventory=inventory, webhook=unused_url, **settings)
        notify = NotifySettings(webhook=unused_url, group_wait_seconds=0)
        self.notifier = Notifier(self.database, notify, MessageBuilder("", Knowledge()), self.clock, placement.webhook)
        self.controller = PlacementController(
            self.database, placement, self.clock, self.notifier.enqueue_plan_message, self.service.label_incident
        )
        self.hosts = [host["name"] for host in json.loads(inventory.read_text())["hosts"]]
        self.run_minutes(200, batch_minutes=200)

    def run_minutes(self, minutes, batch_minutes=2):
        for _ in range(minutes // batch_minutes):
            times = [to_datetime((self.minute + number) / 60) for number in range(1, batch_minutes + 1)]
            self.minute += batch_minutes
            self.clock.hours = self.minute / 60
            self.service.accept_records(pl.concat(self._generate_records(host, times) for host in self.hosts))
            self.service.flush()
            run_controller_round(self.controller)
            self.notifier.dispatch_events(self.clock())

    def _generate_records(self, host, times):
        offsets = self.offsets.get(host, {})
        values = {
            name: self._rng.normal(*baseline, len(times)) + offsets.get(name, 0) for name, baseline in BASELINES.items()
        }
        return pl.DataFrame({"time": times, "host": host, **values})

    def get_queued_messages(self, receiver):
        query = select(schema.outbox.c.message).where(schema.outbox.c.receiver == receiver).order_by(schema.outbox.c.id)
        return [row.message for row in fetch_rows(self.service, query)]

    def get_pages(self):
        return [
            (*message["hosts"], message["incident"]["fault"])
            for message in self.get_queued_messages("webhook-1")
            if message["revision"] == 1
        ]

    def get_statuses(self):
        return [stored.status for stored in reversed(self.controller.list_plans(100))]

    def close(self):
        self.service.stop()
        self.notifier.stop()
        self.database.close()


@pytest.fixture
def create_loop(tmp_path):
    loops = []

    def create_loop(inventory, url=f"sqlite:///{tmp_path}/db", **settings):
        loops.append(ControlLoop(url, inventory, **settings))
        return loops[-1]

    yield create_loop
    for loop in loops:
        loop.close()


@pytest.fixture
def offline_inventory(tmp_path):
    """Return an inventory file without URIs, so that its plans cannot be executed."""
    hosts = [{"name": name, "cpus": 8, "memory_gb": 8} for name in "abc"]
    (tmp_path / "offline.json").write_text(
        json.dumps({"hosts": hosts, "vms": [{"name": "guest", "host": "a", "cpus": 1, "memory_gb": 1}]})
    )
    return tmp_path / "offline.json"


def test_lasting_incident_gets_plan_that_expires_when_cluster_changes(create_loop, offline_inventory, database_url):
    loop = create_loop(offline_inventory, database_url)
    loop.offsets["a"] = SLOW_DISK
    loop.run_minutes(4)
    assert loop.get_statuses() == []
    loop.run_minutes(6)
    (first,) = loop.controller.list_plans(10)
    assert (first.status, [(move.vm, move.destination) for move in first.plan.moves]) == ("advice", [("guest", "b")])
    with pytest.raises(OddhostError, match="only advice"):
        loop.controller.approve_plan(first.id, "ann")
    offline_inventory.write_text(offline_inventory.read_text().replace('"cpus": 1', '"cpus": 2'))
    with pytest.raises(OddhostError, match="the cluster has changed"):
        loop.controller.approve_plan(first.id, "ann")
    loop.run_minutes(2)
    loop.controller.dismiss_plan(loop.controller.list_plans(1)[0].id, "ann")
    loop.run_minutes(4)
    assert loop.get_statuses() == ["expired", "dismissed"]
    assert [message["status"] for message in loop.get_queued_messages("placement-1")] == [
        "advice",
        "expired",
        "advice",
        "dismissed",
    ]
    assert loop.get_pages() == [("a", "disk")]


@pytest.mark.parametrize("change", ["recovery", "dismissal", "unhealthy destination"])
def test_plan_expires_when_incident_ends_or_destination_fails(create_loop, offline_inventory, change):
    loop = create_loop(offline_inventory)
    loop.offsets["a"] = SLOW_DISK
    loop.run_minutes(8)
    if change == "dismissal":
        loop.service.label_incident(list_incidents(loop.service)[0].id, VerdictInput(False))
    else:
        loop.offsets = {} if change == "recovery" else {"a": SLOW_DISK, "b": SLOW_DISK}
    loop.run_minutes(20, batch_minutes=10)
    assert loop.get_statuses()[0] == "expired"


def test_noisy_vm_is_named_and_not_moved(create_loop, offline_inventory):
    loop = create_loop(offline_inventory, automatic=True)
    loop.offsets["a"] = {"cpu.%user": 60, "vm[guest].%cpu": 60}
    loop.run_minutes(8)
    (stored,) = loop.controller.list_plans(10)
    assert (stored.plan.kind, stored.plan.moves, stored.status) == ("noisy", (), "advice")
    assert "guest" in stored.plan.reason


def test_real_migration_needs_approval_sends_no_page_and_reports_outcome(create_loop, two_daemons, daemons):
    loop, (a, b) = create_loop(two_daemons), daemons
    loop.offsets["a"] = SLOW_DISK
    loop.run_minutes(10)
    (proposed,) = loop.controller.list_plans(10)
    assert (proposed.status, a.is_running_guest()) == ("advice", True)
    loop.controller.approve_plan(proposed.id, "ann")
    with pytest.raises(UnavailableError, match="a plan is moving VMs"), loop.controller.lock_cluster():
        pass
    loop.run_minutes(2)
    assert (loop.get_statuses(), a.is_running_guest(), b.is_running_guest()) == (["done"], False, True)

    loop.offsets = {"b": {"cpu.%user": 20, "vm[guest].%cpu": 20, "memory.kbmemused": 6e4}}
    loop.run_minutes(12)
    loop.run_minutes(40, batch_minutes=10)
    done = loop.controller.get_plan(proposed.id)
    assert done.outcome.startswith("The incident ended")
    assert {step.author for step in done.steps if step.text.startswith(("Approved", "Mov"))} == {"ann"}
    assert [(item.host, item.anomalous) for item in list_incidents(loop.service)] == [("a", None), ("b", False)]
    assert loop.get_pages() == [("a", "disk")]

    loop.offsets["b"] |= SLOW_DISK
    loop.run_minutes(4)
    assert loop.get_pages() == [("a", "disk"), ("b", "disk")]


def test_fault_on_destination_pages_after_real_migration_has_failed(create_loop, two_daemons, daemons):
    loop, (a, b) = create_loop(two_daemons, migration_seconds=0.5), daemons
    a.query_guest(lambda domain: domain.migrateSetMaxSpeed(1))
    loop.controller.approve_plan(loop.controller.propose_plan("a", "evacuate", "ann").id, "ann")
    loop.run_minutes(2)
    assert (loop.get_statuses(), a.is_running_guest(), b.is_running_guest()) == (["failed"], True, False)
    with loop.database.open_connection() as connection:
        assert list_silences(connection, loop.clock()) == []

    loop.offsets = {"b": {"cpu.%user": 20, "vm[guest].%cpu": 20}}  # A successful migration would explain this.
    loop.run_minutes(4)
    assert [(item.host, item.anomalous, item.end) for item in list_incidents(loop.service)] == [("b", None, None)]
    assert loop.get_pages() == [("b", "cpu")]
    assert loop.controller.load_cluster()[1]["b"].is_unhealthy


def test_automatic_mode_migrates_for_one_host_but_not_for_fleet_wide_event(create_loop, two_daemons, daemons):
    cluster = json.loads(two_daemons.read_text())
    cluster["hosts"] += [{"name": name, "cpus": 0.5, "memory_gb": 1} for name in "cd"]
    two_daemons.write_text(json.dumps(cluster))
    loop, (a, b) = create_loop(two_daemons, automatic=True), daemons
    loop.offsets = dict.fromkeys("acd", SLOW_DISK)
    loop.run_minutes(10)
    (held_plan,) = (stored for stored in loop.controller.list_plans(10) if stored.plan.host == "a")
    assert (held_plan.status, a.is_running_guest()) == ("advice", True)
    assert held_plan.hold_reason.startswith("3 of 4 hosts are unhealthy")
    loop.offsets = {"a": SLOW_DISK}
    loop.run_minutes(60, batch_minutes=20)
    done = loop.controller.get_plan(held_plan.id)
    assert (done.status, done.approved_by, b.is_running_guest()) == ("done", "automatic mode", True)
    assert done.outcome is None or "had not ended" in done.outcome


def test_interrupted_plan_is_reconciled_and_not_resumed(create_loop, two_daemons, daemons):
    loop = create_loop(two_daemons)
    plan_id = loop.controller.propose_plan("a", "evacuate", "ann").id
    with loop.database.begin_transaction() as connection:
        connection.execute(update(schema.plans).values(status="running", approved_by="ann"))
        migration_row = {
            "vm": "guest",
            "position": 0,
            "roles": {},
            "silences": {},
            "start_wall_us": 0,
            "arrived": False,
        }
        connection.execute(insert(schema.migrations).values(plan=plan_id, **migration_row))
    loop.run_minutes(2)
    stored = loop.controller.get_plan(plan_id)
    assert (stored.status, [daemon.is_running_guest() for daemon in daemons]) == ("failed", [True, False])
    assert "The move of guest was interrupted. It runs on a" in [step.text for step in stored.steps]


def test_disruption_budget_counts_drained_hosts_and_cool_down():
    assert check_disruption_budget(2, {"a"}, set(), "a", None) is None
    assert check_disruption_budget(10, {"a"}, {"b"}, "a", 1_800) is None
    assert "3 of 10" in check_disruption_budget(10, {"a"}, {"b", "c"}, "a", None)
    assert "last move" in check_disruption_budget(10, {"a"}, set(), "a", 1_799)


def test_schema_upgrade_adds_plans_and_keeps_rows(database_url):
    with closing(Database(database_url)) as database:
        with database.begin_transaction() as connection:
            command.upgrade(make_alembic_config(connection), "0001")
            connection.execute(insert(schema.cursors).values(name="kept", time_us=7))
        database.migrate()
        with database.open_connection() as connection:
            assert connection.execute(select(schema.cursors)).all() == [("kept", 7)]
            assert connection.execute(select(schema.plans)).all() == []


def test_short_fault_gets_no_plan_while_incident_stays_open(create_loop, offline_inventory):
    loop = create_loop(offline_inventory)
    loop.offsets["a"] = {"cpu.%user": 25}
    loop.run_minutes(1, batch_minutes=1)
    loop.offsets.clear()
    loop.run_minutes(8)
    assert ([incident.end for incident in list_incidents(loop.service)], loop.get_statuses()) == ([None], [])
