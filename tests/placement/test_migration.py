"""Real live migrations of an emulated guest between two libvirt daemons."""

import signal
import subprocess
import sys
import time

import pytest

from benchmarks.simulated_cluster import apply_move
from oddhost.core.errors import OddhostError
from oddhost.placement import libvirt_connection
from oddhost.placement.circuit_breaker import CircuitBreaker
from oddhost.placement.inventory_loader import load_inventory
from oddhost.placement.migration import MigrationError, migrate_vm, reconcile_migration
from oddhost.placement.plan import PlannedMove
from oddhost.placement.planner import find_move_violation, plan_evacuation
from oddhost.placement.provisioning import start_vms
from tests.placement.daemons import GUEST
from tests.servers import run_process, wait_until

MOVE = PlannedMove(GUEST, "a", "b", "a test")
MIGRATE_SCRIPT = """
import sys, pathlib
from oddhost.placement import inventory_loader, migration, plan
inventory = inventory_loader.load_inventory(pathlib.Path(sys.argv[1]))
migration.migrate_vm(inventory, plan.PlannedMove("guest", "a", "b", ""))
"""


@pytest.fixture
def cluster(two_daemons, daemons):
    return two_daemons, *daemons


def set_bandwidth(daemon, mib_per_second):
    daemon.query_guest(lambda domain: domain.migrateSetMaxSpeed(mib_per_second))


def is_migrating(daemon):
    return daemon.query_guest(lambda domain: domain.jobStats().get("data_processed", 0) > 0)


def test_migrate_vm_moves_definition_and_autostart(cluster):
    file, a, b = cluster
    a.query_guest(lambda domain: domain.setAutostart(True))
    before = load_inventory(file)
    migrate_vm(before, MOVE)
    assert b.is_running_guest()
    assert b.query_guest(lambda domain: (domain.isPersistent(), domain.autostart())) == (1, 1)
    assert a.query_guest(bool) is None
    assert load_inventory(file).compute_fingerprint() == apply_move(before, GUEST, "b").compute_fingerprint()
    with pytest.raises(MigrationError, match="it is absent on a; nothing was changed"):
        migrate_vm(before, MOVE)
    assert reconcile_migration(before, MOVE) == "b"


def test_migrate_vm_cancellation_leaves_guest_on_source(cluster):
    file, a, b = cluster
    before, states_during_migration = load_inventory(file), []
    set_bandwidth(a, 1)

    def is_cancelled():
        if is_migrating(a):
            states_during_migration.append((b.query_guest(lambda domain: domain.isActive()), load_inventory(file)))
        return bool(states_during_migration)

    with pytest.raises(MigrationError, match="it was cancelled; it still runs on a"):
        migrate_vm(before, MOVE, is_cancelled=is_cancelled)
    assert states_during_migration == [(1, before)]
    assert a.is_running_guest()
    assert b.query_guest(bool) is None


def test_migrate_vm_aborts_after_timeout(cluster):
    file, a, b = cluster
    set_bandwidth(a, 1)
    with pytest.raises(MigrationError, match=r"within 0\.1 s; it still runs on a"):
        migrate_vm(load_inventory(file), MOVE, timeout_seconds=0.1)
    assert a.is_running_guest()
    assert b.query_guest(bool) is None


def test_migrate_vm_keeps_guest_when_destination_daemon_dies(cluster):
    file, a, b = cluster
    set_bandwidth(a, 2)

    def kill_destination():
        if is_migrating(a):
            b.kill()
        return False

    with pytest.raises(MigrationError, match="it still runs on a"):
        migrate_vm(load_inventory(file), MOVE, is_cancelled=kill_destination)
    assert a.is_running_guest()
    b.start()
    wait_until(lambda: b.query_guest(bool) is None, ignored_exceptions=libvirt_connection.import_libvirt().libvirtError)


@pytest.mark.parametrize("expected_host", ["a", "b"])
def test_reconcile_migration_finds_guest_after_caller_is_killed(cluster, expected_host):
    file, a, b = cluster
    set_bandwidth(a, 1)
    with run_process([sys.executable, "-c", MIGRATE_SCRIPT, file]):
        wait_until(lambda: is_migrating(a))
    if expected_host == "b":
        set_bandwidth(a, 1000)
        wait_until(b.is_running_guest)
    assert reconcile_migration(load_inventory(file), MOVE) == expected_host
    owner, other = (a, b) if expected_host == "a" else (b, a)
    assert owner.is_running_guest()
    assert owner.query_guest(lambda domain: domain.isPersistent())
    assert other.query_guest(bool) is None


def test_reconcile_migration_never_destroys_duplicate_domains(cluster):
    file, a, b = cluster
    inventory = load_inventory(file)
    with b.connect() as connection:
        connection.defineXML(a.query_guest(lambda domain: domain.XMLDesc())).setAutostart(True)
    assert reconcile_migration(inventory, MOVE) == "a"
    assert b.query_guest(lambda domain: domain.autostart()) == 0
    b.query_guest(lambda domain: domain.create())
    with pytest.raises(MigrationError, match="active on a and active on b"):
        reconcile_migration(inventory, MOVE)
    with pytest.raises(MigrationError, match="already active on b"):
        migrate_vm(inventory, MOVE)
    assert a.is_running_guest()
    assert b.is_running_guest()
    a.query_guest(lambda domain: (domain.setAutostart(True), domain.destroy()))
    assert reconcile_migration(inventory, MOVE) == "b"
    assert a.query_guest(bool) is None
    assert b.query_guest(lambda domain: domain.autostart()) == 1


def test_load_inventory_reports_unresponsive_daemon(cluster, monkeypatch):
    file, _, b = cluster
    monkeypatch.setattr(libvirt_connection, "CALL_TIMEOUT_SECONDS", 1.5)
    b.process.send_signal(signal.SIGSTOP)
    try:
        assert load_inventory(file).unreachable == {"b": "host 'b': libvirt did not respond within 1.5 s"}
    finally:
        b.process.send_signal(signal.SIGCONT)


def test_unresponsive_daemon_delays_only_first_load_and_is_used_after_recovery(cluster, monkeypatch):
    (file, _, b), circuit_breaker = cluster, CircuitBreaker()
    b.process.send_signal(signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(libvirt_connection, "CALL_TIMEOUT_SECONDS", 2)
            first = load_inventory(file, (), circuit_breaker)
        start_time = time.monotonic()
        assert [load_inventory(file, (), circuit_breaker) for _ in range(3)] == [first] * 3
        assert time.monotonic() - start_time < libvirt_connection.CALL_TIMEOUT_SECONDS
        assert (list(first.unreachable), [vm.name for vm in first.vms]) == (["b"], [GUEST])
    finally:
        b.process.send_signal(signal.SIGCONT)
    wait_until(lambda: not load_inventory(file, (), circuit_breaker).unreachable)


def test_reconcile_migration_keeps_tpm_state_of_stale_definition(cluster, program):
    program("swtpm")
    file, a, b = cluster
    tpm_xml = "<tpm model='tpm-tis'><backend type='emulator' version='2.0'/></tpm></devices>"
    xml, domain_uuid = a.query_guest(lambda domain: (domain.XMLDesc(), domain.UUIDString()))
    with b.connect() as connection:
        connection.defineXML(xml.replace("</devices>", tpm_xml)).create()
    b.query_guest(lambda domain: domain.destroy())
    state_files = list(b.directory.glob(f"etc/libvirt/qemu/swtpm/{domain_uuid}/tpm2/*.permall"))
    assert reconcile_migration(load_inventory(file), PlannedMove(GUEST, "b", "a", "")) == "a"
    assert b.query_guest(bool) is None
    assert [state_file.exists() for state_file in state_files] == [True]


def test_vm_with_snapshot_is_not_planned(cluster, program, libvirt):
    file, a, _ = cluster
    image = a.directory / "disk.qcow2"
    subprocess.run([program("qemu-img"), "create", "-qf", "qcow2", image, "1M"], check=True, **a.account)
    disk_xml = f"<disk><driver type='qcow2'/><source file='{image}'/><target dev='vda' bus='virtio'/></disk>"
    config_flag = libvirt.VIR_DOMAIN_AFFECT_CONFIG
    a.query_guest(lambda domain: (domain.destroy(), domain.attachDeviceFlags(disk_xml, config_flag), domain.create()))
    a.query_guest(lambda domain: domain.snapshotCreateXML("<domainsnapshot><name>one</name></domainsnapshot>"))
    try:
        inventory = load_inventory(file)
        plan, reason = plan_evacuation(inventory, "a"), "has 1 snapshot, and libvirt migrates no VM that has any"
        assert (plan.moves, plan.unplaced) == ((), {GUEST: f"it {reason}"})
        assert find_move_violation(MOVE, inventory, {}) == f"{GUEST} {reason}"
        with pytest.raises(MigrationError, match="cannot migrate domain with 1 snapshots"):
            migrate_vm(inventory, MOVE)
    finally:
        a.query_guest(lambda domain: domain.snapshotLookupByName("one").delete())
    assert len(plan_evacuation(load_inventory(file), "a").moves) == 1


def test_start_vms_rolls_back_on_all_hosts_when_last_vm_fails(cluster):
    file, _, b = cluster
    xml = "<domain type='qemu'><name>{}</name><memory>32768</memory><os><type arch='x86_64'>hvm</type>{}</os></domain>"
    before = load_inventory(file)
    with pytest.raises(OddhostError, match=r"cannot start 'two' on 'a'.*no new VM remains"):
        start_vms(
            before, [("b", xml.format("one", "")), ("a", xml.format("two", f"<kernel>{b.directory}/none</kernel>"))]
        )
    assert load_inventory(file) == before
    with b.connect() as connection:
        assert connection.listAllDomains() == []
