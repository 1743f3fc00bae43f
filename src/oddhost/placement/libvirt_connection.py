"""Calls to libvirt daemons, with a timeout and with one-line errors that name the host."""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from oddhost.core.background import Result, run_in_background
from oddhost.core.errors import OddhostError

CALL_TIMEOUT_SECONDS = 20.0
MAX_CONCURRENT_CALLS = 32
_UNDEFINE_KEEP_TPM = 64
"""`VIR_DOMAIN_UNDEFINE_KEEP_TPM`, which bindings before 8.9 lack."""

Item = TypeVar("Item")


@cache
def import_libvirt() -> Any:
    """Return the `libvirt` module, or raise OddhostError if the optional binding is not installed."""
    try:
        import libvirt
    except ImportError:
        raise OddhostError("libvirt access needs the `libvirt` extra: pip install 'oddhost[libvirt]'") from None
    libvirt.registerErrorHandler(lambda *_: None, None)  # The default handler prints every error that is raised.
    return libvirt


def redact_uris(text: str) -> str:
    """Return `text` as one line, without the passwords and query strings of the URIs in it."""
    text = re.sub(r"(://[^/:@\s]*):\S*@", r"\1@", text)
    return " ".join(re.sub(r"(://[^\s?]*)\?[^\s']*", r"\1", text).split())


@contextmanager
def open_connection(host_name: str, uri: str | None, *, writable: bool = False) -> Iterator[Any]:
    """Yield a libvirt connection, and convert libvirt errors in the block to an OddhostError with `host_name`."""
    if uri is None:
        raise OddhostError(f"host {host_name!r} has no libvirt URI in the inventory")
    # libvirt's XML parser would report a missing file on stderr, bypassing the error handler.
    test_file_match = re.fullmatch(r"test://[^/]*(/(?!default$)[^?%]*)", uri)
    if test_file_match and not Path(test_file_match[1]).is_file():
        raise OddhostError(f"host {host_name!r}: the file in its test URI does not exist")
    libvirt = import_libvirt()
    try:
        connection = libvirt.open(uri) if writable else libvirt.openReadOnly(uri)
        try:
            yield connection
        finally:
            with suppress(libvirt.libvirtError):
                connection.close()
    except libvirt.libvirtError as error:
        # A password may contain any character, so the URI that libvirt quotes is replaced as a whole.
        redacted_uri = re.sub(r"(://[^/:@]*):.*@", r"\1@", uri)
        raise OddhostError(f"host {host_name!r}: {redact_uris(str(error).replace(uri, redacted_uri))}") from None


def call_host(host_name: str, uri: str | None, function: Callable[[Any], Result], *, writable: bool = False) -> Result:
    """Call `function` with a connection to the host. Raise OddhostError after `CALL_TIMEOUT_SECONDS`."""

    def call_function() -> Result:
        with open_connection(host_name, uri, writable=writable) as connection:
            return function(connection)

    future = run_in_background(call_function, "libvirt")  # A libvirt call cannot be interrupted.
    if not wait([future], CALL_TIMEOUT_SECONDS).done:
        raise OddhostError(f"host {host_name!r}: libvirt did not respond within {CALL_TIMEOUT_SECONDS:g} s")
    return future.result()


def map_concurrently(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `function` to `items` in at most `MAX_CONCURRENT_CALLS` threads, and return the results in order."""
    with ThreadPoolExecutor(MAX_CONCURRENT_CALLS) as pool:
        return list(pool.map(function, items))


def find_domain(connection: Any, name: str) -> Any | None:
    """Return the domain `name`, or None if the host has none."""
    return next((domain for domain in connection.listAllDomains() if domain.name() == name), None)


def is_paused_for_migration(domain: Any) -> bool:
    """Return whether `domain` is an incoming copy, or an outgoing copy in the final phase of a migration."""
    libvirt = import_libvirt()
    state, reason = domain.state()
    migration_reasons = (
        libvirt.VIR_DOMAIN_PAUSED_MIGRATION,
        libvirt.VIR_DOMAIN_PAUSED_STARTING_UP,
        libvirt.VIR_DOMAIN_PAUSED_POSTCOPY,
    )
    return bool(state == libvirt.VIR_DOMAIN_PAUSED and reason in migration_reasons)


def count_snapshots(domain: Any) -> int:
    """Return the number of snapshots of `domain`, which is 0 if its driver has no snapshots."""
    libvirt = import_libvirt()
    try:
        return int(domain.snapshotNum())
    except libvirt.libvirtError as error:
        if error.get_error_code() != libvirt.VIR_ERR_NO_SUPPORT:
            raise
        return 0


def undefine_domain(domain: Any) -> None:
    """Remove only the definition of `domain`, because a copy on another host may share its NVRAM and TPM state.

    libvirt raises an error and removes nothing if the domain has snapshots, checkpoints or a managed save image, or
    if it has a TPM and the daemon is older than 8.9.
    """
    xml = domain.XMLDesc()
    # Drivers reject flags that they do not implement, so each is set only for a domain that needs it.
    flags = import_libvirt().VIR_DOMAIN_UNDEFINE_KEEP_NVRAM if re.search("<nvram|<os firmware='efi'", xml) else 0
    domain.undefineFlags(flags | (_UNDEFINE_KEEP_TPM if "<tpm" in xml else 0))
