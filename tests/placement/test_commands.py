import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from oddhost import Monitor
from oddhost.cli import run_command

CLUSTER = {
    "hosts": [{"name": name, "cpus": 8, "memory_gb": 32} for name in ("a", "b", "c")],
    "vms": [
        {"name": "web", "host": "a", "cpus": 2, "memory_gb": 4},
        {"name": "vast", "host": "a", "cpus": 2, "memory_gb": 64},
        {"name": "db", "host": "c", "cpus": 4, "memory_gb": 8},
    ],
}


@pytest.fixture
def run_placement_command(tmp_path, capsys):
    (tmp_path / "cluster.json").write_text(json.dumps(CLUSTER))

    def run_with_inventory(command, *arguments):
        status = run_command([command, "--inventory", str(tmp_path / "cluster.json"), *map(str, arguments)])
        return status, *capsys.readouterr()

    return run_with_inventory


def make_records(now):
    """Return records in which the disk latency of `b` is high at the end, and `c` is not monitored."""
    times = [now - timedelta(minutes=age) for age in range(400, 0, -1)]
    latencies = np.random.default_rng(0).normal(5, 0.2, (2, 400))
    latencies[1, -20:] += 200
    return pl.concat(
        pl.DataFrame({"time": times, "host": host, "disk[sda].await": latency})
        for host, latency in zip("ab", latencies, strict=True)
    )


def test_plan_command_prints_moves_and_unplaced_vms(run_placement_command):
    status, stdout, _ = run_placement_command("plan", "--evacuate", "a", "--json")
    plan = json.loads(stdout)
    assert (status, plan["unplaced"], plan["proven_best"]) == (0, ["vast"], True)
    assert [(move["vm"], move["from"], move["to"]) for move in plan["moves"]] == [("web", "a", "b")]
    assert (
        json.loads(run_placement_command("plan", "--evacuate", "a", "--avoid", "b", "--json")[1])["moves"][0]["to"]
        == "c"
    )
    assert (
        "Cannot move vast: of the other hosts, 2 have too little memory free"
        in run_placement_command("plan", "--evacuate", "a")[1]
    )


@pytest.mark.parametrize("source", ["state", "server"])
def test_commands_read_health_from_state_or_server(run_placement_command, source, tmp_path, serve, monkeypatch):
    if source == "state":
        monitor = Monitor()
        monitor.observe(make_records(datetime(2020, 1, 1, tzinfo=UTC)))
        monitor.save(source_argument := tmp_path / "state")
    else:
        server, client = serve()
        server.service.accept_records(make_records(datetime.now(UTC)))
        server.service.flush()
        monkeypatch.setenv("ODDHOST_TOKEN", server.first_token)
        source_argument = client.base_url
    _, stdout, stderr = run_placement_command(
        "place", "--cpus", 1, "--memory-gb", 1, f"--{source}", source_argument, "--json"
    )
    assert json.loads(stdout)["placed"] == [{"vm": "new VM", "host": "c"}]
    assert "no metrics of c," in stderr
    _, stdout, _ = run_placement_command("plan", "--respond", "b", f"--{source}", source_argument)
    assert stdout.startswith("b has a disk incident that none of its VMs accounts for")
    (metrics_file := tmp_path / "metrics.toml").write_text('["disk[sda].await"]\nleast_change = 1000')
    assert (
        "no resource is saturated"
        in run_placement_command(
            "plan", "--respond", "b", f"--{source}", source_argument, "--metrics-file", metrics_file
        )[1]
    )
    assert (
        "a has no open incident" in run_placement_command("plan", "--respond", "a", f"--{source}", source_argument)[2]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "--evacuate", "z"], "no host 'z'"),
        (["plan", "--evacuate", "a", "--avoid", "z"], "--avoid names the host 'z'"),
        (["plan", "--relieve", "a", "--share", "25"], "at most 1"),
        (["plan", "--respond", "a"], "needs the incidents"),
        (["plan"], "one of"),
        (["place", "--cpus", "1"], "either"),
        (["place", "--cpus", "1", "--memory-gb", "1", "--start"], "either"),
        (["place", "--cpus", "nan", "--memory-gb", "1"], "must be finite and above 0"),
        (["place", "missing.xml"], "missing.xml: No such file"),
    ],
)
def test_commands_report_invalid_arguments_in_one_line(run_placement_command, arguments, message):
    status, stdout, stderr = run_placement_command(*arguments)
    assert (bool(status), stdout, stderr.count("\n")) == (True, "", 1)
    assert message in stderr


@pytest.mark.usefixtures("libvirt")
def test_place_command_starts_vm_on_chosen_host(tmp_path, capsys):
    domain = tmp_path / "new.xml"
    domain.write_text(
        "<domain type='test'><name>new</name><memory unit='MiB'>64</memory><vcpu>1</vcpu>"
        "<os><type>hvm</type></os></domain>"
    )
    node = tmp_path / "node.xml"
    node.write_text("<node><cpu><active>8</active></cpu><memory>33554432</memory></node>")
    assert run_command(["place", str(domain), "--connect", f"one=test://{node}", "--start"]) == 0
    assert "Started new on one" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [("--evacuate", "c"), ("--evacuate", "a"), ("--relieve", "c")])
def test_plan_command_imports_no_engine_or_solver(tmp_path, arguments):
    (tmp_path / "cluster.json").write_text(json.dumps(CLUSTER))
    command = [sys.executable, "-X", "importtime", "-m", "oddhost", "plan", "--inventory", "cluster.json"]
    process = subprocess.run([*command, *arguments], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert not [
        module
        for module in ("numba", "polars", "sklearn", "libvirt", "scipy", "httpx")
        if f" {module}\n" in process.stderr
    ]
