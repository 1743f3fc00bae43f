"""The perf and libvirt collectors."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from oddhost.agent.perf import HARDWARE_EVENTS, PerfCollector, PerfParser
from oddhost.agent.virsh import VmCollector, compute_vm_metrics, parse_domstats
from oddhost.knowledge.table import find_builtin_metadata
from tests.agent.support import install_stub_programs
from tests.servers import wait_until
from tests.support import skip_missing_dependency


def test_perf_collector_gives_rates_with_real_perf(program):
    """Software events substitute for hardware ones, which most virtual machines lack."""
    program("perf")
    messages = []
    with closing(PerfCollector(1, messages.append, ("cpu-clock", "page-faults"))) as collector:
        wait_until(lambda: collector.collect_metrics() or messages)
        if messages and "Access to performance monitoring" in messages[0]:
            skip_missing_dependency("perf may not count for the whole machine")
        rates = wait_until(lambda: messages or collector.collect_metrics())
    assert not messages
    assert rates.keys() == {"perf.cpu-clock/s", "perf.page-faults/s"}
    # Each CPU's clock runs 1,000 ms a second.
    assert rates["perf.cpu-clock/s"] == pytest.approx(1000 * os.cpu_count(), rel=0.2)


def test_perf_parser_divides_counts_by_covered_time():
    parser = PerfParser()
    first_lines = [
        "     0.500000000;1000;;cpu_core/cycles/;500;100.00;;",
        "     0.500000000;500;;cpu_atom/cycles/;500;50.00;;",
        "     0.500000000;<not counted>;;instructions:u;0;0.00;;",
        "     0.500000000;<not supported>;;iTLB-loads;0;100.00;;",
        "     0.500000000;;;;;;0.25;stalled cycles per insn",
        "     1.000000000;3000;;cpu_core/cycles/;500;100.00;;",
    ]
    assert parser.parse_rates(first_lines) == {"perf.cycles/s": 5000}
    second_lines = [
        "     1.000000000;100;;cpu_atom/cycles/;500;50.00;;",
        "     1.000000000;40;;instructions:u;500;100.00;0.01;insn per cycle",
    ]
    assert parser.parse_rates(second_lines) == {"perf.cycles/s": 200, "perf.instructions/s": 80}
    assert all(find_builtin_metadata(f"perf.{event}/s") for event in HARDWARE_EVENTS)


def test_perf_collector_logs_missing_counters_or_program_once(tmp_path, monkeypatch):
    messages = []
    monkeypatch.setenv(
        "PATH", install_stub_programs(tmp_path, perf="echo ' 0.1;<not supported>;;cycles;0;100.00;;'; sleep 60")
    )
    collector = PerfCollector(1, messages.append)
    wait_until(lambda: collector.collect_metrics() or messages)
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    assert collector.collect_metrics() == PerfCollector(1, messages.append).collect_metrics() == {}
    assert messages == ["No hardware counters: this machine has none.", "No hardware counters: perf is not installed."]


def test_vm_collector_recovers_from_libvirt_failure(program, tmp_path):
    program("virsh")
    messages, node = [], tmp_path / "node.xml"
    collector = VmCollector(f"test://{node}", 10, messages.append)
    assert collector.collect_metrics() == {}
    template = "<domain type='test' xmlns:t='http://libvirt.org/schemas/domain/test/1.0'><name>{}</name>"
    template += "<memory>8192</memory><os><type>hvm</type></os><t:runstate>{}</t:runstate></domain>"
    domains = [template.format(*fields) for fields in [("größe's [1]", 1), ("paused", 3), ("off", 5)]]
    node.write_text(f"<node>{''.join(domains)}</node>", encoding="utf-8")
    metrics = {name: value for name, value in collector.collect_metrics().items() if name.endswith(".running")}
    assert metrics == {"vm[größe's [1]].running": 1, "vm[paused].running": 0}
    warning, recovery = messages
    assert "cannot collect VM metrics" in warning
    assert recovery == "libvirt responds again."


@pytest.fixture
def initial_stats():
    """Parse libvirt 9.0's output for a QEMU domain with two CPUs and two disks. The interface's lines were added."""
    return parse_domstats((Path(__file__).parent / "domstats.txt").read_text())["web-1"]


def add_deltas(stats, deltas):
    assert deltas.keys() <= stats.keys()
    return {key: value + deltas.get(key, 0) for key, value in stats.items()}


def test_vm_metrics_are_percentages_and_rates(initial_stats):
    deltas = {"cpu.time": 12e9, "vcpu.delay 0": 3e9, "vcpu.delay 1": 1e9}
    deltas |= {"block.rd.reqs vda": 100, "block.wr.reqs vdb": 300, "block.rd.times vda": 2e8, "block.wr.times vdb": 6e8}
    deltas |= {"block.rd.bytes vda": 10240, "block.rd.bytes vdb": 20480, "block.wr.bytes vdb": 40960}
    deltas |= {"net.rx.bytes vnet0": 51200, "net.tx.bytes vnet0": 61440}
    deltas |= {"net.rx.pkts vnet0": 70, "net.tx.pkts vnet0": 80}
    metrics = compute_vm_metrics(initial_stats, add_deltas(initial_stats, deltas), elapsed_seconds=10, host_cpu_count=4)
    expected = {
        "running": 1,
        "vcpus": 2,
        "kbmem": 65536,
        "kbrss": initial_stats["balloon.rss"],
        "%cpu": 30,
        "%steal": 20,
    }
    expected |= {"tps": 40, "await": 2, "rkB/s": 3, "wkB/s": 4, "rxkB/s": 5, "txkB/s": 6, "rxpck/s": 7, "txpck/s": 8}
    assert metrics == pytest.approx(expected)
    assert all(find_builtin_metadata(f"vm[web-1].{column}").label.endswith(" on web-1") for column in metrics)


def test_vm_metrics_have_no_spike_after_start_restart_or_hotplug(initial_stats):
    gauges = {"running", "vcpus", "kbmem", "kbrss"}
    assert compute_vm_metrics({}, initial_stats, 10, 4).keys() == gauges
    assert (
        compute_vm_metrics(
            initial_stats, add_deltas(initial_stats, {"cpu.time": -1, "block.rd.bytes vda": 1e9}), 10, 4
        ).keys()
        == gauges
    )
    assert compute_vm_metrics(initial_stats, initial_stats | {"block.rd.bytes vdc": 1e12}, 10, 4)["rkB/s"] == 0
    assert "rkB/s" not in compute_vm_metrics(
        initial_stats, add_deltas(initial_stats, {"block.rd.bytes vda": -1}), 10, 4
    )
