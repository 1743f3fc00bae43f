"""End-to-end tests of the agent with the real sysstat."""

import os
import re
import signal
import socket
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import polars as pl
import pytest
import typer

import oddhost
from oddhost.agent.__main__ import main
from oddhost.agent.sar import EXTRA_COLUMNS
from oddhost.cli import run_command
from oddhost.knowledge.table import find_builtin_metadata
from tests.agent.support import install_stub_programs, start_agent, wait_for_exit, wait_for_lines
from tests.servers import run_process, wait_until

ROOT = Path(__file__).parents[2]
DATAGRAM_COUNT = 20_000


@pytest.fixture(scope="module")
def recordings(program, tmp_path_factory):
    """Return the agent's records, its sar's data file and an independent sar's, all over a burst of UDP."""
    directory, sar = tmp_path_factory.mktemp("recordings"), program("sar")
    recorded, sar_file, independent = directory / "agent.csv", directory / "sar-data", directory / "independent"
    options = ("--record", recorded, "--count", 4, "--libvirt", "test:///default")
    program("virsh")
    with (
        run_process([sar, "-o", independent, 1, 6], stdout=subprocess.DEVNULL) as independent_sar,
        start_agent(
            *options, PATH=install_stub_programs(directory, sar=f'exec {sar} -o {sar_file} "$@"'), S_COLORS="always"
        ) as process,
        socket.socket(type=socket.SOCK_DGRAM) as loopback,
    ):
        wait_for_lines(recorded, 2)
        loopback.bind(("127.0.0.1", 0))
        for _ in range(DATAGRAM_COUNT):
            loopback.sendto(bytes(1000), loopback.getsockname())
            loopback.recv(1000)
        wait_for_exit(process)
        independent_sar.wait()
    return oddhost.read(recorded), oddhost.read(sar_file), oddhost.read(independent)


def test_agent_matches_sysstat_reader_in_names_times_and_values(recordings):
    recorded, sar_file, _ = recordings
    extra_columns = {column for columns in EXTRA_COLUMNS.values() for column in columns}
    common_columns = [
        name
        for name in recorded.columns
        if name.rpartition(".")[2] not in extra_columns and name[:3] not in ("vm[", "per")
    ]
    assert recorded.height == 4
    assert recorded.select(common_columns).equals(sar_file.select(common_columns).head(4))
    # sar -o adds partitions.
    assert not [
        name for name in sar_file.columns if name not in common_columns and not re.match(r"disk\[|net\[veth", name)
    ]


def test_agent_matches_independent_sar(recordings):
    recorded, _, independent = recordings
    for metric, minimum in [
        ("udp.odgm/s", DATAGRAM_COUNT),
        ("udp.idgm/s", DATAGRAM_COUNT),
        ("net[lo].rxkB/s", DATAGRAM_COUNT),
    ]:
        assert min(recorded[metric].sum(), independent[metric].sum()) > 0.9 * minimum
    assert recorded["udp.odgm/s"].sum() == pytest.approx(independent["udp.odgm/s"].sum(), rel=0.1)
    for metric in [name for name in recorded.columns if name.endswith(("%fsused", "%Iused", "%swpused"))]:
        assert recorded[metric].mean() == pytest.approx(independent[metric].mean(), abs=1)


def test_agent_metrics_have_metadata_and_include_documented_ones(recordings):
    names = recordings[0].columns[2:]
    assert [name for name in names if find_builtin_metadata(name) is None] == []
    section = (ROOT / "docs/agent.md").read_text().split("### The dissertation's tables")[1].split("\n#")[0]
    documented = re.findall(r"`(\w+)(?:\[\w+\])?\.([^`]+)`", section)
    assert len(documented) > 40
    collected = {re.sub(r"\[.*\]", "", name) for name in names}
    assert {f"{activity}.{column}" for activity, column in documented} <= collected
    assert recordings[0]["vm[test].running"].to_list() == [1] * 4


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_agent_exits_cleanly_on_signal_and_needs_no_privileges(program, tmp_path, signal_number):
    path = tmp_path / "rec"
    # Root without any capability can do no more in /proc than another user, and can still read this checkout.
    python = [program("setpriv"), "--bounding-set=-all", sys.executable] if os.geteuid() == 0 else [sys.executable]
    before = datetime.now(UTC)
    with start_agent("--record", path, "--host", "db, 1", "--ignore", "nfs*", python=python) as process:
        wait_for_lines(path, 1)
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        process.send_signal(signal_number)
        assert "warning" not in wait_for_exit(process)
    records = oddhost.read(path)
    assert records["host"][0] == "db, 1"
    assert before < records["time"][0] <= datetime.now(UTC)
    assert "cpu.%idle" in records.columns
    assert not [name for name in records.columns if name.startswith("nfs")]
    assert children
    assert not [child for child in children if Path("/proc", child).exists()]


def test_agent_tolerates_failing_collectors_and_missing_pressure_metrics(program, tmp_path):
    sar = f'exec {program("sar")} $(echo "$@" | sed "s/-q ALL/-q LOAD/")'
    path = install_stub_programs(
        tmp_path, sar=sar, perf="echo Error:; echo Access is limited; exit 255", virsh="exec sleep 60"
    )
    with start_agent("--record", tmp_path / "rec", "--count", 2, "--libvirt", "test:///default", PATH=path) as process:
        stderr = wait_for_exit(process)
    assert stderr.count("perf ended (Access is limited)") == stderr.count("libvirt timed out") == 1
    records = oddhost.read(tmp_path / "rec")
    assert records.height == 2
    assert records.select(pl.all().null_count()).sum_horizontal()[0] == 0
    assert "softnet.dropd/s" in records.columns
    assert "pressure.%scpu" not in records.columns


def test_killed_agent_leaves_no_child_process(program, tmp_path):
    program("sar")
    with start_agent("--record", tmp_path / "rec") as process:
        wait_until(lambda: "sar" in get_child_processes(process.pid).values(), ignored_exceptions=OSError)
        children = get_child_processes(process.pid)
    for child in children:
        wait_until(lambda child=child: has_exited(child), 10)


def get_child_processes(pid):
    child_pids = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return {number: Path(f"/proc/{number}/comm").read_text().strip() for number in child_pids}


def has_exited(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def test_sar_failure_message_includes_its_output(tmp_path):
    with start_agent(
        "--record", tmp_path / "rec", PATH=install_stub_programs(tmp_path, sar="echo Usage: sar >&2; exit 1")
    ) as process:
        assert "error: sar ended (Usage: sar)" in wait_for_exit(process, 1)


@pytest.fixture
def in_process_agent(monkeypatch):
    def execv(_, command):
        raise typer.Exit(main(command[-1]))

    monkeypatch.setattr(os, "execv", execv)


@pytest.mark.usefixtures("in_process_agent")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "--record FILE, --server URL or both"),
        ("--record rec --interval 0.2", "--interval"),
        ("--record rec --host=", "--host must be"),
        ("--record rec --spool s", "--token-file, --ca-file and --spool"),
        ("--record missing/rec", "No such file"),
        ("--record .", "Is a directory"),
        ("--server 127.0.0.1:1", "must be like"),
        ("--server http://127.0.0.1:port", "must be like"),
        ("--server http://me:secret@127.0.0.1:1", "no user, password"),
        ("--server http://127.0.0.1:1", "needs a token"),
        ("--server http://127.0.0.1:1 --token-file missing", "missing: No such file"),
        ("--server http://127.0.0.1:1 --token-file /dev/null", "must hold a token"),
        ("--server http://127.0.0.1:1 --ca-file ca.pem", "https://"),
        ("--server https://127.0.0.1:1 --ca-file ca.pem", "ca.pem: No such file"),
    ],
)
def test_invalid_options_give_one_line_error(arguments, cause, program, tmp_path, monkeypatch, capsys):
    program("sar")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ODDHOST_TOKEN", raising=False)
    assert run_command(["agent", "--libvirt", "none", *arguments.split()]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert "secret" not in line
    assert list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("in_process_agent")
def test_missing_sar_error_names_package(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert run_command(["agent", "--libvirt", "none", "--record", str(tmp_path / "rec")]) == 1
    assert "apt install sysstat" in capsys.readouterr().err


def test_systemd_unit_is_valid(program, tmp_path):
    unit = tmp_path / "oddhost-agent.service"
    unit.write_text((ROOT / "deploy" / unit.name).read_text().replace("/opt/oddhost/bin/oddhost", "/bin/true"))
    result = subprocess.run([program("systemd-analyze"), "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0
    assert unit.name not in result.stderr


def test_agent_process_does_not_import_pydantic():
    """Typer imports Pydantic, but only before the command replaces itself with the agent's process."""
    check = "import sys, oddhost.agent.__main__; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
