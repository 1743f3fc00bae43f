"""Each fault has its described effect, as measured by the kernel's counters."""

import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from oddhost.core.memory import get_available_memory
from oddhost.papers.faults.catalogue import FAULTS
from oddhost.papers.faults.injection import WORKER_MODULE, Injection
from oddhost.papers.faults.parameters import KB, MB, FaultParameters, get_disk_budget, get_memory_budget, limit_rate
from oddhost.papers.faults.processes import spawn_child
from tests.papers.faults.processes import list_descendants, list_session_processes
from tests.servers import wait_until

INTENSITY = 0.05


def read_proc_field(pid, file, name):
    return int(re.search(rf"^{name}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text(), re.M)[1])


def read_proc_stat(pid, field_number):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[field_number - 3])


def read_snmp_counter(protocol, name):
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines() if protocol in line[:4])
    return int(values[names.index(name)])


def list_open_files(pid):
    return list(Path(f"/proc/{pid}/fd").iterdir())


def read_loopback_bytes():
    return int(re.search(r"lo: *(\d+)", Path("/proc/net/dev").read_text())[1])


def has_allocated_budget(pid, name):
    return read_proc_field(pid, "status", name) * KB > 0.8 * INTENSITY * get_memory_budget()


def build_effect_checks(disk_directory):
    initial_opens, initial_overflows, initial_bytes = (
        read_snmp_counter("Tcp:", "PassiveOpens"),
        read_snmp_counter("Udp:", "RcvbufErrors"),
        read_loopback_bytes(),
    )
    return {
        "cpu-hog": lambda pid: any(read_proc_stat(child, 14) > 1 for child in list_descendants(pid)),
        "cpu-miner": lambda pid: any(read_proc_stat(child, 19) == 19 for child in list_descendants(pid)),
        "cpu-kernel": lambda pid: read_proc_stat(pid, 15) > 4,
        "cpu-switches": lambda pid: any(
            read_proc_field(child, "status", "voluntary_ctxt_switches") > 500 for child in list_descendants(pid)
        ),
        "cpu-forks": lambda pid: read_proc_stat(pid, 11) > 500,
        "memory-leak": lambda pid: read_proc_field(pid, "status", "RssAnon") * KB > 25 * MB,
        "memory-surge": lambda pid: has_allocated_budget(pid, "RssAnon"),
        "memory-overcommit": lambda pid: (
            has_allocated_budget(pid, "VmData") and not has_allocated_budget(pid, "RssAnon")
        ),
        "memory-churn": lambda pid: (
            read_proc_stat(pid, 10) > 6_000 and read_proc_field(pid, "status", "VmHWM") * KB < 40 * MB
        ),
        "disk-io": lambda pid: (
            min(read_proc_field(pid, "io", "read_bytes"), read_proc_field(pid, "io", "write_bytes")) >= 2 * MB
        ),
        "disk-seeks": lambda pid: (
            read_proc_field(pid, "io", "write_bytes") >= MB and read_proc_field(pid, "io", "read_bytes") > 200 * KB
        ),
        "disk-syncs": lambda pid: read_proc_field(pid, "io", "write_bytes") > 8 * 4 * KB,
        "disk-fill": lambda pid: any(
            file.stat().st_blocks * 512 > 0.8 * INTENSITY * get_disk_budget(disk_directory)
            for file in list_open_files(pid)
        ),
        "network-http": lambda _: read_snmp_counter("Tcp:", "PassiveOpens") > initial_opens + 40,
        "network-bulk": lambda _: read_loopback_bytes() > initial_bytes + 3 * MB,
        "network-udp": lambda _: read_snmp_counter("Udp:", "RcvbufErrors") > initial_overflows + 100,
        "network-sockets": lambda pid: len(list_open_files(pid)) > 30,
    }


@pytest.mark.parametrize("name", FAULTS)
def test_fault_has_its_effect_and_leaves_no_process_or_file(name, disk_directory, program):
    if FAULTS[name].required_program:
        program(FAULTS[name].required_program)
    check_effect = build_effect_checks(disk_directory)[name]

    def has_effect():
        try:
            return check_effect(worker.pid)
        except FileNotFoundError:  # a file was closed or a child exited during the check
            return False

    with spawn_child(WORKER_MODULE, name, INTENSITY, time.monotonic() + 15, disk_directory) as worker:
        wait_until(has_effect)
        assert worker.poll() is None
        assert not list(disk_directory.iterdir())
    wait_until(lambda: not list_session_processes(worker.pid))


def test_catalogue_has_seventeen_faults_of_four_types():
    assert len(FAULTS) == 17
    assert {fault.type for fault in FAULTS.values()} == {"cpu", "memory", "disk", "network"}


def test_memory_budget_is_at_most_a_quarter_of_available_memory():
    assert 0 < get_memory_budget() <= 0.26 * get_available_memory()


def test_worker_terminates_at_deadline(disk_directory):
    with spawn_child(WORKER_MODULE, "network-udp", 0.01, time.monotonic() + 0.2, disk_directory) as worker:
        assert worker.wait(30) == -signal.SIGALRM


def test_injection_reports_time_range_of_fault(disk_directory):
    reports, initial_system_time = [], resource.getrusage(resource.RUSAGE_CHILDREN).ru_stime
    Injection((FAULTS["cpu-kernel"],), FaultParameters(1, 1, disk_directory)).run(
        lambda *arguments: reports.append(arguments)
    )
    ((_, start, end),) = reports
    assert (end - start).total_seconds() == pytest.approx(1, abs=0.01)
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_stime > initial_system_time


def test_limit_rate_does_not_exceed_rate():
    start_time = time.monotonic()
    for _ in zip(range(101), limit_rate(1_000), strict=False):
        pass
    assert time.monotonic() - start_time > 0.09


def test_worker_imports_no_numerical_library():
    code = f"import sys, {WORKER_MODULE}; print(sorted({{'numba', 'numpy', 'polars'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
