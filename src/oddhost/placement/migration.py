"""Live migration of one VM, and reconciliation of a migration that was interrupted."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from oddhost.core.background import run_in_background
from oddhost.core.errors import OddhostError
from oddhost.placement.inventory import Inventory, InventoryHost
from oddhost.placement.libvirt_connection import (
    call_host,
    find_domain,
    import_libvirt,
    is_paused_for_migration,
    open_connection,
    undefine_domain,
)
from oddhost.placement.plan import PlannedMove

_POLL_INTERVAL_SECONDS = 0.2
_ABORT_TIMEOUT_SECONDS = 60.0
"""Longer than a libvirt daemon takes to detect that its peer is gone."""


class MigrationError(OddhostError):
    """A migration failed. The message gives the cause, and either the VM's host or its state on both hosts."""


@dataclass(frozen=True)
class _DomainStatus:
    """The status of the VM's domain on one host. `error` is set if the state is "unknown"."""

    state: Literal["absent", "shut off", "active", "migrating out", "paused by a migration", "unknown"]
    uuid: str | None = None
    is_persistent: bool = False
    has_autostart: bool = False
    error: str = ""

    @property
    def is_migrating(self) -> bool:
        return self.state in ("migrating out", "paused by a migration")

    @property
    def is_running(self) -> bool:
        return self.state in ("active", "migrating out")


def migrate_vm(
    inventory: Inventory,
    move: PlannedMove,
    *,
    timeout_seconds: float = 1800,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> None:
    """Live-migrate a VM. Return normally if it runs on the destination, even after a cancellation that came too late.

    Parameters
    ----------
    inventory : Inventory
        The cluster, which has the URIs of the two hosts.
    move : PlannedMove
        The VM, its source and its destination.
    timeout_seconds : float, default=1800
        The time after which the migration is aborted.
    is_cancelled : callable, default=never
        Polled during the migration, which is aborted when it returns true.

    Raises
    ------
    MigrationError
        If the VM does not run on the destination, or if its location is unknown.
    """
    source, destination = inventory.get_host(move.source), inventory.get_host(move.destination)
    failure = f"{move.vm} was not moved to {move.destination}"
    on_source, on_destination = _get_domain_status(source, move.vm), _get_domain_status(destination, move.vm)
    if cause := _check_preconditions(move, on_source, on_destination) or (
        "it was cancelled" if is_cancelled() else None
    ):
        result = f"it still runs on {move.source}" if on_source.state == "active" else "nothing was changed"
        raise MigrationError(f"{failure}: {cause}; {result}")
    job = run_in_background(
        lambda: _run_migration_job(source, destination, move.vm, on_source.is_persistent), "libvirt"
    )
    try:
        cause = _wait_for_job(job, timeout_seconds, is_cancelled)
    finally:
        _abort_until_done(job, source, move.vm)
    try:
        host_name = reconcile_migration(inventory, move)
    except MigrationError as error:
        raise MigrationError(f"moving {move.vm} to {move.destination}: {cause}; {error}") from None
    if host_name != move.destination:
        raise MigrationError(f"{failure}: {cause}; it still runs on {host_name}")
    # libvirt does not migrate the autostart setting.
    if on_source.is_persistent and on_source.has_autostart != on_destination.has_autostart:
        _try_update_domain(destination, move.vm, lambda domain: domain.setAutostart(on_source.has_autostart))


def reconcile_migration(inventory: Inventory, move: PlannedMove) -> str:
    """Abort the migration if it is still running, and return the name of the host that runs the VM.

    Raise MigrationError if the VM is active on both hosts or on neither.
    """
    source, destination = inventory.get_host(move.source), inventory.get_host(move.destination)
    deadline = time.monotonic() + _ABORT_TIMEOUT_SECONDS
    while True:
        on_source, on_destination = _get_domain_status(source, move.vm), _get_domain_status(destination, move.vm)
        if not (on_source.is_migrating or on_destination.is_migrating) or time.monotonic() > deadline:
            break
        _abort_job(source, move.vm)
        time.sleep(_POLL_INTERVAL_SECONDS)
    if on_source.state == "active" and not on_destination.is_running:
        if _is_stale_definition(on_destination, on_source):
            _disable_autostart(destination, move.vm, on_destination)
        return source.name
    if on_destination.state == "active" and not on_source.is_running:
        if _is_stale_definition(on_source, on_destination):
            _disable_autostart(source, move.vm, on_source)
            if on_destination.is_persistent:
                _try_update_domain(source, move.vm, undefine_domain)
                if on_source.has_autostart:
                    _try_update_domain(destination, move.vm, lambda domain: domain.setAutostart(True))
        return destination.name
    errors = "".join(f" ({status.error})" for status in (on_source, on_destination) if status.error)
    raise MigrationError(
        f"cannot determine where {move.vm} runs: it is {on_source.state} on {source.name} and {on_destination.state} "
        f"on {destination.name}{errors}; check both with virsh before starting or stopping it"
    )


def _check_preconditions(move: PlannedMove, on_source: _DomainStatus, on_destination: _DomainStatus) -> str | None:
    """Return the reason why the migration cannot start, or None."""
    if on_source.error or on_destination.error:
        return on_source.error or on_destination.error
    if on_source.state != "active":
        return f"it is {on_source.state} on {move.source}"
    if on_destination.state != "absent" and on_destination.uuid != on_source.uuid:
        return f"another VM on {move.destination} has its name"
    if on_destination.state not in ("absent", "shut off"):
        return f"it is already {on_destination.state} on {move.destination}"
    return None


def _run_migration_job(source: InventoryHost, destination: InventoryHost, vm_name: str, is_persistent: bool) -> None:
    # In peer-to-peer mode, the source's daemon completes the migration even if this process exits. Tunnelling sends
    # guest memory over the daemons' own connection, and not unencrypted over the network.
    libvirt = import_libvirt()
    flags = libvirt.VIR_MIGRATE_LIVE | libvirt.VIR_MIGRATE_PEER2PEER | libvirt.VIR_MIGRATE_TUNNELLED
    flags |= libvirt.VIR_MIGRATE_AUTO_CONVERGE | libvirt.VIR_MIGRATE_ABORT_ON_ERROR
    if is_persistent:
        flags |= libvirt.VIR_MIGRATE_PERSIST_DEST | libvirt.VIR_MIGRATE_UNDEFINE_SOURCE
    with open_connection(source.name, source.uri, writable=True) as connection:
        connection.lookupByName(vm_name).migrateToURI3(destination.uri, {}, flags)


def _wait_for_job(job: Future[None], timeout_seconds: float, is_cancelled: Callable[[], bool]) -> str:
    """Wait until `job` ends, is cancelled or times out, and describe which happened."""
    deadline = time.monotonic() + timeout_seconds
    while not wait([job], _POLL_INTERVAL_SECONDS).done:
        if is_cancelled():
            return "it was cancelled"
        if time.monotonic() > deadline:
            return f"it did not finish within {timeout_seconds:g} s"
    return str(job.exception() or "libvirt reported success")


def _abort_until_done(job: Future[None], source: InventoryHost, vm_name: str) -> None:
    """Abort `job` repeatedly, because an abort has no effect before libvirt has started the job."""
    deadline = time.monotonic() + _ABORT_TIMEOUT_SECONDS
    while not job.done() and time.monotonic() < deadline:
        _abort_job(source, vm_name)
        wait([job], _POLL_INTERVAL_SECONDS)


def _abort_job(source: InventoryHost, vm_name: str) -> None:
    _try_update_domain(source, vm_name, lambda domain: _is_migrating_out(domain) and domain.abortJob())


def _is_stale_definition(status: _DomainStatus, running_status: _DomainStatus) -> bool:
    """Return whether `status` is an inactive definition of the VM that runs on the other host."""
    return status.state == "shut off" and status.uuid == running_status.uuid


def _disable_autostart(host: InventoryHost, vm_name: str, status: _DomainStatus) -> None:
    """Prevent a stale definition from starting a second copy of the VM when `host` boots."""
    if status.has_autostart:
        _try_update_domain(host, vm_name, lambda domain: domain.setAutostart(False))


def _try_update_domain(host: InventoryHost, vm_name: str, update: Callable[[Any], object]) -> None:
    """Apply `update` to the domain and ignore errors, which do not affect where the VM runs."""
    with suppress(OddhostError):
        call_host(host.name, host.uri, lambda connection: update(connection.lookupByName(vm_name)), writable=True)


def _is_migrating_out(domain: Any) -> bool:
    return bool(domain.jobStats().get("operation") == import_libvirt().VIR_DOMAIN_JOB_OPERATION_MIGRATION_OUT)


def _get_domain_status(host: InventoryHost, vm_name: str) -> _DomainStatus:
    def query_status(connection: Any) -> _DomainStatus:
        try:
            return _read_status(find_domain(connection, vm_name))
        except import_libvirt().libvirtError:  # A migration may have finished between two calls.
            time.sleep(_POLL_INTERVAL_SECONDS)
            return _read_status(find_domain(connection, vm_name))

    try:
        return call_host(host.name, host.uri, query_status)
    except OddhostError as error:
        return _DomainStatus("unknown", error=str(error))


def _read_status(domain: Any | None) -> _DomainStatus:
    if domain is None:
        return _DomainStatus("absent")
    definition = domain.UUIDString(), bool(domain.isPersistent()), bool(domain.autostart())
    if not domain.isActive():
        return _DomainStatus("shut off", *definition)
    if is_paused_for_migration(domain):
        return _DomainStatus("paused by a migration", *definition)
    return _DomainStatus("migrating out" if _is_migrating_out(domain) else "active", *definition)
