"""The controller with the real engine, store and webhook. All tests but one replace libvirt with a fake."""

import json
from dataclasses import replace

import pytest

from benchmarks.simulated_cluster import apply_move
from oddhost.core.errors import OddhostError
from oddhost.engine.settings import EngineSettings
from oddhost.knowledge import Knowledge
from oddhost.placement import inventory_loader, migration
from oddhost.placement.inventory import Inventory, InventoryHost, Vm
from oddhost.server.bootstrap import run_server_components
from oddhost.server.config import ServerConfig
from oddhost.server.detection.options import ServiceOptions
from oddhost.server.notify.messages import MessageBuilder
from oddhost.server.notify.notifier import Notifier
from oddhost.server.notify.settings import NotifySettings
from oddhost.server.placement_controller.controller import PlacementController
from oddhost.server.placement_controller.settings import PlacementSettings
from oddhost.server.store import silences
from tests.engine.synthetic import HostProfile, SyntheticHost
from tests.server.detection.harness import list_incidents, send_records
from tests.server.placement_controller.harness import run_controller_round
from tests.servers import wait_until

START_HOUR, STEP_HOURS = 48, 2 / 60
METRIC_NAMES = {"m0": "cpu.%user", "m1": "disk[sda].await", "m2": "net[eth0].rxkB/s", "m3": "net[eth0].rxerr/s"}


class FakeCluster:
    """Host `a` has two VMs. A move takes two minutes and permanently raises the destination's load."""

    def __init__(self, service, clock, mock_webhook, monkeypatch, names="ab", **settings):
        self.service, self.clock, self.mock_webhook, self.during_move = service, clock, mock_webhook, lambda move: None
        hosts = tuple(InventoryHost(name, 8, 8, f"test:///{name}") for name in names)
        self.inventory = Inventory(hosts, (Vm("one", "a", 1, 1), Vm("two", "a", 1, 1)))
        monkeypatch.setattr(inventory_loader, "load_inventory", lambda *_: self.inventory)
        monkeypatch.setattr(migration, "migrate_vm", self.migrate_vm)
        self.synthetic_hosts = {
            name: SyntheticHost(HostProfile(seed, 60, 4, 0.2), 3, name) for seed, name in enumerate(names)
        }
        clock.hours = START_HOUR
        for synthetic_host in self.synthetic_hosts.values():
            synthetic_host.columns = {METRIC_NAMES[name]: values for name, values in synthetic_host.columns.items()}
            send_records(service, synthetic_host.to_frame(0, START_HOUR), backfill=True)
        settings = PlacementSettings(webhook=f"{mock_webhook.url}/plans", **settings)
        notify_settings = NotifySettings(webhook=mock_webhook.url, group_wait_seconds=0)
        self.notifier = Notifier(
            service.database, notify_settings, MessageBuilder("http://x", Knowledge()), clock, settings.webhook
        )
        self.controller = PlacementController(
            service.database, settings, clock, self.notifier.enqueue_plan_message, service.label_incident
        )

    def migrate_vm(self, inventory, move, *, timeout_seconds, is_cancelled):
        self.during_move(move)
        if is_cancelled():
            raise migration.MigrationError("it was cancelled")
        self.inject_offset(move.destination, "net[eth0].rxkB/s", STEP_HOURS, 5_000)
        self.inject_offset(move.destination, "cpu.%user", sigmas=30)  # 12%, which is almost the VM's one CPU of eight
        self.send_next_records()
        self.inventory = apply_move(inventory, move.vm, move.destination)

    def inject_offset(self, host, metric, hours=24, sigmas=80):
        self.synthetic_hosts[host].inject_offset(metric, self.clock.hours, hours, sigmas)

    def send_next_records(self):
        self.clock.hours += STEP_HOURS
        for synthetic_host in self.synthetic_hosts.values():
            self.service.accept_records(synthetic_host.to_frame(self.clock.hours - STEP_HOURS, self.clock.hours))
        self.service.flush()
        self.notifier.dispatch_events(self.clock())

    def run_minutes(self, minutes):
        for _ in range(minutes // 2):
            self.send_next_records()
            run_controller_round(self.controller)
        for worker in self.notifier.delivery_workers:
            while worker.deliver_next(self.clock()):
                pass

    def inject_disk_fault(self, hosts="a", hours=24):
        for host in hosts:
            self.inject_offset(host, "disk[sda].await", hours)
        self.run_minutes(12)
        return self.controller.list_plans(10)[0]

    def get_paged_hosts(self):
        return [
            message["hosts"]
            for message in self.mock_webhook.accepted
            if message["status"] == "firing" and message["revision"] == 1
        ]

    def get_statuses(self):
        return [stored.status for stored in self.controller.list_plans(10)]

    def get_vm_hosts(self):
        return [vm.host for vm in self.inventory.vms]


@pytest.fixture
def create_cluster(start_service, clock, mock_webhook, monkeypatch):
    return lambda *names, **settings: FakeCluster(start_service(), clock, mock_webhook, monkeypatch, *names, **settings)


def test_control_loop_does_not_page_for_its_own_migration(create_cluster, mock_webhook):
    cluster = create_cluster()
    stored = cluster.inject_disk_fault(hours=0.4)
    assert (cluster.get_statuses(), cluster.get_vm_hosts()) == (["advice"], ["a", "a"])
    cluster.controller.approve_plan(stored.id, "ann")
    cluster.run_minutes(70)
    stored = cluster.controller.get_plan(stored.id)
    assert (stored.status, cluster.get_vm_hosts()) == ("done", ["b", "b"])
    assert stored.outcome.startswith("The incident ended")
    assert {step.author for step in stored.steps if step.text.startswith("Mov")} == {"ann"}
    assert {(item.host, item.anomalous) for item in list_incidents(cluster.service)} == {("a", None), ("b", False)}
    assert cluster.get_paged_hosts() == [["a"]]
    assert [cluster.controller.load_cluster()[1][name].is_unhealthy for name in "ab"] == [True, False]
    sent = list(zip((path for path, _ in mock_webhook.requests), mock_webhook.accepted, strict=True))
    assert all((message["kind"] == "plan") == path.endswith("/plans") for path, message in sent)
    plan_statuses = [message["status"] for _, message in sent if message["kind"] == "plan"]
    assert plan_statuses == ["advice", "approved", "running", "done", "done"]
    cluster.inject_offset("b", "disk[sda].await")
    cluster.run_minutes(6)
    assert cluster.get_paged_hosts() == [["a"], ["b"]]


def test_destination_fault_pages_during_settling_time(create_cluster):
    cluster = create_cluster(automatic=True, outcome_seconds=300)
    stored = cluster.inject_disk_fault()
    cluster.run_minutes(2)
    cluster.inject_offset("b", "net[eth0].rxerr/s", sigmas=60)
    cluster.run_minutes(6)
    assert cluster.get_paged_hosts() == [["a"], ["b"]]
    stored = cluster.controller.get_plan(stored.id)
    assert (stored.approved_by, stored.outcome[:26]) == ("automatic mode", "The incident had not ended")


@pytest.fixture
def create_approved_cluster(create_cluster):
    def create_approved_cluster():
        cluster = create_cluster()
        cluster.controller.approve_plan(cluster.controller.propose_plan("a", "evacuate", "ann").id, "ann")
        return cluster

    return create_approved_cluster


def get_verdicts(cluster):
    return [(incident.host, incident.anomalous) for incident in list_incidents(cluster.service)]


@pytest.mark.parametrize(("metric", "sigmas"), [("cpu.%user", 100), ("net[eth0].rxkB/s", 5_000)])
def test_lasting_load_beyond_that_of_moved_vms_pages(create_approved_cluster, metric, sigmas):
    cluster = create_approved_cluster()
    cluster.during_move = lambda move: move.vm == "two" and cluster.inject_offset("b", metric, sigmas=sigmas)
    cluster.run_minutes(8)
    assert (cluster.get_paged_hosts(), get_verdicts(cluster)) == ([["b"]], [("b", None)])


def test_moved_vms_account_for_only_one_incident(create_approved_cluster):
    cluster = create_approved_cluster()
    cluster.run_minutes(8)
    assert (cluster.get_paged_hosts(), get_verdicts(cluster)) == ([], [("b", False)])
    cluster.inject_offset("b", "cpu.%user")
    cluster.run_minutes(6)
    assert cluster.get_paged_hosts() == [["b"]]


def test_fault_that_ends_during_migration_silence_pages(create_approved_cluster):
    cluster = create_approved_cluster()

    def during_move(_):
        cluster.inject_offset("a", "disk[sda].await", STEP_HOURS)
        for _ in range(10):
            cluster.send_next_records()
        assert list_incidents(cluster.service)[0].end
        cluster.during_move = lambda move: None

    cluster.during_move = during_move
    cluster.run_minutes(8)
    assert cluster.get_paged_hosts() == [["a"]]


def test_incident_deferred_by_migration_pages_when_migration_fails(create_approved_cluster):
    cluster = create_approved_cluster()

    def during_move(_):
        cluster.inject_offset("b", "cpu.%user")
        cluster.send_next_records()
        cluster.controller.follow_up_migrations()
        raise migration.MigrationError("the destination refused it")

    cluster.during_move = during_move
    cluster.run_minutes(4)
    assert (cluster.get_paged_hosts(), get_verdicts(cluster)) == ([["b"]], [("b", None)])


def test_fleet_wide_event_moves_nothing(create_cluster):
    cluster = create_cluster("abcde", automatic=True)
    cluster.inject_disk_fault("abc")
    assert (cluster.get_statuses(), cluster.get_vm_hosts()) == (["advice"] * 3, ["a", "a"])
    assert "3 of 5 hosts" in next(
        item.hold_reason for item in cluster.controller.list_plans(10) if item.plan.host == "a"
    )


def test_expired_plan_is_replaced_until_dismissed(create_cluster):
    cluster = create_cluster()
    stored = cluster.inject_disk_fault()
    cluster.inventory = apply_move(cluster.inventory, "one", "b")
    with pytest.raises(OddhostError, match="the cluster has changed"):
        cluster.controller.approve_plan(stored.id, "ann")
    cluster.run_minutes(2)
    cluster.inject_disk_fault("b")
    renewed = next(item for item in cluster.controller.list_plans(10) if item.plan.host == "a")
    assert cluster.controller.get_plan(stored.id + 1).steps[-1].text.startswith("Expired: b has an open incident")
    cluster.controller.dismiss_plan(renewed.id, "ann")
    cluster.run_minutes(4)
    assert [item.status for item in cluster.controller.list_plans(10) if item.plan.host == "a"] == [
        "dismissed",
        *["expired"] * 2,
    ]


def test_maintenance_prevents_plan_and_missing_uri_prevents_approval(create_cluster, clock):
    cluster = create_cluster(automatic=True, lasting_seconds=600)
    cluster.inventory = replace(cluster.inventory, hosts=(cluster.inventory.hosts[0], InventoryHost("b", 8, 8)))
    cluster.inject_offset("a", "disk[sda].await")
    cluster.run_minutes(6)
    with cluster.service.database.begin_transaction() as connection:
        silences.add_silence(connection, "a", (clock(), clock() + 500 * 10**6), True, None, None, clock())
    cluster.run_minutes(8)
    assert cluster.get_statuses() == []
    cluster.run_minutes(4)
    assert cluster.get_statuses() == ["advice"]
    with pytest.raises(OddhostError, match="b has no libvirt URI"):
        cluster.controller.approve_plan(1, "ann")


@pytest.mark.parametrize(("event", "status"), [("dismissal", "dismissed"), ("crash", "failed"), ("fault", "failed")])
def test_plan_stops_at_first_failure(create_cluster, monkeypatch, event, status):
    cluster = create_cluster()
    stored = cluster.controller.approve_plan(cluster.controller.propose_plan("a", "evacuate", "ann").id, "ann")

    def during_move(_):
        if event == "crash":
            raise SystemExit
        if event == "dismissal":
            cluster.controller.dismiss_plan(stored.id, "bob")
        else:
            cluster.inject_offset("b", "net[eth0].rxerr/s", sigmas=200)
            cluster.send_next_records()

    cluster.during_move = during_move
    monkeypatch.setattr(migration, "reconcile_migration", lambda inventory, move: move.source)
    if event == "crash":
        with pytest.raises(SystemExit):
            cluster.run_minutes(2)
    cluster.run_minutes(4)
    log = [step.text for step in cluster.controller.get_plan(stored.id).steps]
    assert (cluster.get_statuses()[-1], cluster.get_vm_hosts().count("b")) == (status, event == "fault")
    assert sum(text.startswith("Moving") for text in log) == 1
    assert any(text.endswith("It runs on a") for text in log) == (event == "crash")


def test_server_migrates_real_guest_after_approval(two_daemons, daemons, tmp_path):
    with run_server_components(ServerConfig(data=tmp_path / "data", placement={"inventory": two_daemons})) as server:
        controller = server.placement_controller
        stored = controller.approve_plan(controller.propose_plan("a", "evacuate", "ann").id, "bob")
        wait_until(lambda: controller.get_plan(stored.id).status in ("done", "failed"))
        assert controller.get_plan(stored.id).status == "done", json.dumps(controller.get_plan(stored.id).to_json())
        assert [daemon.is_running_guest() for daemon in daemons] == [False, True]
        two_daemons.write_text("{")
        with pytest.raises(OddhostError, match=r"cluster\.json"):
            controller.propose_plan("b", "evacuate", "ann")
        assert "cluster.json" in controller.inventory_error


def test_unreachable_host_is_excluded_logged_and_counted_as_unhealthy(create_cluster, caplog):
    cluster = create_cluster("abc", automatic=True)
    a, b, c = cluster.inventory.hosts
    cluster.inventory = replace(cluster.inventory, hosts=(a, replace(b, connection_error="host 'b': no route"), c))
    stored = cluster.inject_disk_fault("ab")
    assert (cluster.get_statuses(), {move.destination for move in stored.plan.moves}) == (["advice"], {"c"})
    assert stored.hold_reason.startswith("2 of 3 hosts")
    assert caplog.text.count("host 'b': no route") == 1


def test_requested_plan_names_its_author(create_cluster):
    controller = create_cluster().controller
    assert [controller.propose_plan("a", kind, "ann").plan.reason for kind in ("evacuate", "relieve")] == [
        "ann asked to move every VM off a",
        "ann asked to take 25% of its load off a",
    ]


def test_plan_uses_metric_metadata_of_service(start_service, clock, mock_webhook, monkeypatch):
    cluster = FakeCluster(start_service(), clock, mock_webhook, monkeypatch)
    options = ServiceOptions(EngineSettings(knowledge=Knowledge({"disk[sda].await": {"least_change": 1e9}})))
    database, settings = cluster.service.database, cluster.controller.settings
    cluster.controller = PlacementController(
        database, settings, clock, cluster.notifier.enqueue_plan_message, options=options
    )
    assert (cluster.inject_disk_fault().plan.kind, cluster.get_statuses()) == ("noisy", ["advice"])
