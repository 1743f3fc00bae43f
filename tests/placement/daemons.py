"""Fixtures for libvirt: the binding, two local daemons, and a small emulated guest to migrate between them."""

import json
import os
import pwd
import random
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from oddhost.core.errors import OddhostError
from oddhost.placement.libvirt_connection import find_domain, import_libvirt
from tests.servers import wait_until
from tests.support import skip_missing_dependency

GUEST = "guest"
# Zero pages are transferred instantly, so the guest loads random data that lets a test slow a migration down.
GUEST_XML = """
<domain type='qemu' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
  <name>{name}</name><memory unit='MiB'>64</memory><vcpu>1</vcpu>
  <os><type arch='x86_64' machine='pc'>hvm</type></os>
  <devices><controller type='usb' model='none'/><memballoon model='virtio'/></devices>
  <qemu:commandline>
    <qemu:arg value='-device'/><qemu:arg value='loader,file={noise},addr=0x1000000,force-raw=on'/>
  </qemu:commandline>
</domain>
"""


class LibvirtDaemon:
    """A session daemon with its own directories. As root it would use the system's, so it then runs as `nobody`."""

    def __init__(self, program, directory):
        self.program, self.directory, self.name = program, directory, directory.name
        self.uri = f"qemu+unix:///session?socket={directory}/libvirt/libvirt-sock"
        (directory / "etc/libvirt").mkdir(parents=True)
        (directory / "etc/libvirt/libvirtd.conf").write_text(f'host_uuid = "{uuid.uuid4()}"\n')
        (directory / "etc/libvirt/qemu.conf").write_text('stdio_handler = "file"\nsecurity_driver = "none"\n')
        self.account = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self.account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (directory, *directory.rglob("*")):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        self.process = None

    def start(self):
        if self.process is None or self.process.poll() is not None:
            home = str(self.directory)
            directories = {
                "HOME": home,
                "XDG_RUNTIME_DIR": home,
                "XDG_CONFIG_HOME": f"{home}/etc",
                "XDG_CACHE_HOME": home,
            }
            environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LIBVIRT_AUTOSTART": "0", **directories}
            with (self.directory / "log").open("a") as log:
                self.process = subprocess.Popen([self.program], env=environment, cwd=home, stderr=log, **self.account)

    def connect(self):
        return closing(
            wait_until(lambda: import_libvirt().open(self.uri), ignored_exceptions=import_libvirt().libvirtError)
        )

    def query_guest(self, query):
        """Return the result of `query` for the guest's domain, or None if this host has no such domain."""
        with self.connect() as connection:
            domain = find_domain(connection, GUEST)
            return None if domain is None else query(domain)

    def is_running_guest(self):
        return bool(self.query_guest(lambda domain: domain.state()[0] == import_libvirt().VIR_DOMAIN_RUNNING))

    def remove_domains(self):
        with self.connect() as connection:
            for domain in connection.listAllDomains():
                is_persistent = domain.isPersistent()
                if domain.isActive():
                    domain.destroy()
                if is_persistent:
                    domain.undefine()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def close(self):
        self.kill()
        for file in self.directory.glob("libvirt/qemu/run/*.pid"):  # Guests outlive their daemon.
            if file.name != "driver.pid":
                with suppress(ProcessLookupError):
                    os.kill(int(file.read_text()), signal.SIGKILL)


@pytest.fixture(scope="session")
def libvirt():
    """Return the `libvirt` module. Every test that opens a libvirt connection must depend on this fixture."""
    try:
        return import_libvirt()
    except OddhostError:
        skip_missing_dependency("libvirt-python is not installed")


@pytest.fixture(scope="session")
def daemons(libvirt, program):
    """Yield the daemons of the hosts `a` and `b`."""
    program("qemu-system-x86_64")
    libvirtd = shutil.which("libvirtd", path="/usr/sbin:/usr/bin") or skip_missing_dependency(
        "libvirtd is not installed"
    )
    # pytest's temporary directories are private, and their paths are too long for a socket.
    with tempfile.TemporaryDirectory(dir="/tmp") as directory, ExitStack() as stack:
        Path(directory).chmod(0o755)
        Path(directory, "noise").write_bytes(random.Random(0).randbytes(24 * 2**20))
        Path(directory, "noise").chmod(0o644)
        yield [stack.enter_context(closing(LibvirtDaemon(libvirtd, Path(directory, name)))) for name in "ab"]


@pytest.fixture
def two_daemons(daemons, tmp_path):
    """Return an inventory file of the hosts `a` and `b`, with the VM `guest` defined and running on `a`."""
    for daemon in daemons:
        daemon.start()
    for daemon in daemons:
        daemon.remove_domains()
    with daemons[0].connect() as connection:
        connection.defineXML(GUEST_XML.format(name=GUEST, noise=daemons[0].directory.parent / "noise")).create()
    file = tmp_path / "cluster.json"
    file.write_text(
        json.dumps(
            {"hosts": [{"name": daemon.name, "uri": daemon.uri, "cpus": 4, "memory_gb": 4} for daemon in daemons]}
        )
    )
    return file
