"""Comparison of `scan --ray` with a local scan. test_distributed.py runs this module in isolated namespaces."""

import json
import lzma
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from oddhost.cli import run_command
from tests.ray_cluster import start_two_node_cluster
from tests.scan.churn import write_recording
from tests.sources.prometheus import conftest as prometheus_fixtures
from tests.sources.sysstat.test_recordings import MEMORY_FAULT_PATH

fleet, url = prometheus_fixtures.fleet, prometheus_fixtures.url

RECORDS_PER_HOST = 2_400
START_TIME = datetime(2026, 10, 24, tzinfo=UTC)  # Berlin's clocks go back on the next day


def generate_host_records(index):
    rng = np.random.default_rng(index)
    cpu = rng.normal(20, 1.5, RECORDS_PER_HOST)
    cpu[900 + index : 930] += 70
    cpu[2_000 : 2_030 if index else RECORDS_PER_HOST] += 70
    times = pl.datetime_range(START_TIME, START_TIME + timedelta(minutes=RECORDS_PER_HOST - 1), "1m", eager=True)
    other_metrics = {name: rng.normal(50, 1, RECORDS_PER_HOST) for name in ("memory_percent", "requests")}
    return pl.DataFrame({"time": times, "host": f"web-{index}", "cpu_percent": cpu, **other_metrics})


FLEET = pl.concat(map(generate_host_records, range(4))).sort("time", "host")
DAY = pl.col("time").dt.day().alias("part")


def write_dataset(directory, frame=FLEET, by=("host",), drop=()):
    for keys, part in frame.group_by(*by):
        names = [f"{key if isinstance(key, str) else 'part'}={value}" for key, value in zip(by, keys, strict=True)]
        part.drop(drop).write_parquet(Path(directory, *names, "0.parquet"), mkdir=True)
    return directory


def start_oddhost(*arguments, **options):
    return subprocess.Popen([sys.executable, "-m", "oddhost", *arguments], stdout=subprocess.PIPE, text=True, **options)


def list_processes():
    matches = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            matches[int(path.parent.name)] = path.read_text()
        except OSError:
            continue
    return {pid: line for pid, line in matches.items() if line}


@pytest.fixture(autouse=True)
def oddhost(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run_oddhost(*arguments):
        status = run_command(list(arguments))
        out, err = capsys.readouterr()
        return status, out, [line for line in err.splitlines() if not line.startswith("Compiling")]

    return run_oddhost


def test_local_ray_scans_standard_input_and_cleans_up(oddhost, tmp_path_factory):
    FLEET.write_csv("all.csv")
    expected, before = oddhost("scan", "all.csv", "--json")[1], list_processes()
    home = tmp_path_factory.getbasetemp().parent / f"h{os.getpid()}{time.time_ns() % 1000}"  # Socket paths are short.
    home.mkdir()
    with open("all.csv") as file:
        environment = os.environ | {"HOME": str(home), "TMPDIR": str(home)}
        scan = start_oddhost("scan", "-", "--json", "--ray", "local", stdin=file, env=environment)
        assert scan.communicate()[0] == expected
    assert list_processes() == before
    home.rmdir()  # This fails unless the directory is empty.


def test_unreachable_ray_address_is_an_error(oddhost):
    status, _, (line,) = oddhost("scan", write_dataset("data"), "--ray", "127.0.0.1:1")
    assert status == 1
    assert "cannot connect to Ray" in line


@pytest.fixture(scope="module")
def cluster():
    with start_two_node_cluster() as nodes:
        yield nodes


@pytest.fixture(scope="class")
def ray_connection(cluster):
    """One connection for many scans, so that the workers start only once."""
    from oddhost.core.ray_cluster import connect_to_ray

    with connect_to_ray(cluster[0].address), pytest.MonkeyPatch.context() as patch:
        patch.setattr("oddhost.scan.runner.connect_to_ray", nullcontext)
        yield


def compare_scans(oddhost, *arguments):
    """Scan locally and on Ray from the same state, assert that all outputs are equal, and return the result."""
    outcomes = []
    for mode, options in (("local", []), ("ray", ["--ray", "auto"])):
        if "--state" in arguments and Path(f"{mode}.state").exists():
            shutil.copy(f"{mode}.state", "state")
        result = oddhost("scan", *arguments, "--json", "--scores", "scores.csv", "--report", "report.html", *options)
        files = []
        if result[0] == 0:
            files = [sorted(Path("scores.csv").read_text().splitlines()), Path("report.html").read_text()]
        if "--state" in arguments:
            with zipfile.ZipFile(Path("state").replace(f"{mode}.state")) as archive:
                files.append(sorted(map(archive.read, archive.namelist())))
        outcomes.append((result, files))
    assert outcomes[1][0] == outcomes[0][0]
    assert [ray == local for ray, local in zip(outcomes[1][1], outcomes[0][1], strict=True)] == [True] * len(files)
    return result


@pytest.mark.usefixtures("ray_connection")
class TestMatchesLocalScan:
    @pytest.mark.parametrize(
        "layout",
        [{}, {"by": [DAY]}, {"drop": ["host"]}, {"by": [DAY, "host"], "drop": ["host"]}],
        ids=["by host", "by time", "host in the path", "by both"],
    )
    def test_partitioned_directory_is_read_by_workers_only(self, oddhost, layout, monkeypatch):
        monkeypatch.setattr("oddhost.scan.distributed.open_recording", None)
        _, out, err = compare_scans(oddhost, write_dataset("data", **layout))
        assert {incident["host"] for incident in json.loads(out)} == set(FLEET["host"])
        assert err == []

    def test_hosts_exceeding_one_batch(self, oddhost, monkeypatch):
        monkeypatch.setattr("oddhost.scan.partitioning._MAX_SERIES_PER_BATCH", 1)
        compare_scans(oddhost, write_dataset("early", FLEET.head(6_000), by=[DAY]), "--state", "state")
        assert (
            len(
                json.loads(
                    compare_scans(oddhost, write_dataset("late", FLEET.tail(3_600), by=[DAY]), "--state", "state")[1]
                )
            )
            >= 8
        )

    def test_sysstat_source(self, oddhost, program):
        program("sadf")
        Path("sa01").write_bytes(lzma.decompress(MEMORY_FAULT_PATH.read_bytes()))
        assert json.loads(compare_scans(oddhost, "sa01")[1])

    def test_prometheus_source(self, oddhost, url, fleet):
        range_options = ["--since", datetime.fromtimestamp(fleet.end - 86_400, UTC).isoformat()]
        range_options += ["--until", datetime.fromtimestamp(fleet.end, UTC).isoformat()]
        assert "web-1" in [incident["host"] for incident in json.loads(compare_scans(oddhost, url, *range_options)[1])]

    def test_local_times_in_long_format(self, oddhost):
        local = pl.col("time").dt.convert_time_zone("Europe/Berlin").dt.replace_time_zone(None)
        long = FLEET.unpivot(index=["time", "host"]).with_columns(local)
        assert json.loads(
            compare_scans(oddhost, write_dataset("data", long, by=[DAY]), "--timezone", "Europe/Berlin")[1]
        )

    def test_read_warnings(self, oddhost):
        write_dataset("data", FLEET.with_columns(owner=pl.lit("ops")), by=[DAY])
        FLEET.head(4).with_columns(requests=0.0).write_parquet("data/resent.parquet")
        Path("data/notes.txt").touch()
        Path("data/.crc").touch()
        assert len(compare_scans(oddhost, "data", "--mute", "nothing")[2]) == 6

    @pytest.mark.parametrize("fault", ["truncated", "no time", "no host", "no records"])
    def test_read_errors(self, oddhost, fault):
        path = Path(write_dataset("data"), "bad.parquet")
        if fault == "truncated":
            path.write_bytes(b"PAR1 and no more")
        elif fault == "no records":
            shutil.rmtree("data")
            FLEET.clear().write_parquet(path, mkdir=True)
        else:
            FLEET.with_columns(pl.when(pl.row_index() != 7).then(fault[3:])).write_parquet(path)
        status, _, (line,) = compare_scans(oddhost, "data")
        assert status == 1
        assert line.startswith("error: data")

    def test_other_sources_are_sent_in_chunks(self, oddhost, monkeypatch):
        monkeypatch.setattr("oddhost.sources.spill.MAX_BUFFER_BYTES", 100_000)
        monkeypatch.setattr("oddhost.scan.partitioning._CHUNK_BYTES", 50_000)
        FLEET.filter(host="web-0").write_csv(Path(write_dataset("data", FLEET.remove(host="web-0")), "more.csv"))
        assert len(json.loads(compare_scans(oddhost, "data")[1])) >= 8

    @pytest.mark.parametrize("file_format", ["daily sadf", "long Parquet"])
    def test_month_of_short_lived_metrics(self, oddhost, file_format):
        status, output, _ = compare_scans(oddhost, str(write_recording(Path("data"), file_format, 30, 2)))
        assert status == 0
        assert json.loads(output)

    def test_state_with_verdicts_mutes_and_timezone(self, oddhost):
        settings = ["--timezone", "Asia/Tokyo", "--mute", "req*", "--sensitivity", "5"]
        first = json.loads(
            compare_scans(oddhost, write_dataset("early", FLEET.head(6_000)), "--state", "state", *settings)[1]
        )
        assert oddhost("verdict", first[0]["id"], "--state", "ray.state", "--real", "--fault", "spin")[0] == 0
        assert oddhost("verdict", first[1]["id"], "--state", "ray.state", "--false-alarm")[0] == 0
        shutil.copy("ray.state", "local.state")
        late = write_dataset("late", FLEET.tail(4_000).remove(host="web-3"), by=[DAY])
        _, out, (line,) = compare_scans(oddhost, late, "--state", "state")
        assert "spin" in [incident["fault"] for incident in json.loads(out)]
        assert "skipped 300 records" in line


@pytest.mark.parametrize("auth_environment", [{"RAY_AUTH_TOKEN": "invalid"}, {"RAY_AUTH_MODE": "disabled"}], ids=str)
def test_cluster_rejects_missing_or_wrong_token(cluster, auth_environment, tmp_path):
    environment = os.environ | auth_environment | {"HOME": str(tmp_path)}
    scan = start_oddhost(
        "scan", write_dataset("data"), "--ray", cluster[0].address, env=environment, stderr=subprocess.PIPE
    )
    out, err = scan.communicate(timeout=60)
    assert (scan.returncode, out) == (1, "")
    assert "Traceback" not in err
    assert re.fullmatch(r"error: --ray .*token.*", err.splitlines()[-1])


def test_scan_retries_after_worker_and_node_are_killed(oddhost, cluster):
    wide = FLEET.with_columns((pl.col("requests") + index).alias(f"m{index}") for index in range(800))
    expected = oddhost("scan", write_dataset("data", wide), "--json")[1]
    scan = start_oddhost("scan", "data", "--json", "--ray", cluster[0].address)

    def wait_for_busy_workers(count):
        """Return the PIDs of busy workers. The PID namespace contains only this test's cluster."""
        while (
            len(matches := [pid for pid, line in list_processes().items() if line.startswith("ray::scan_task")]) < count
        ):
            assert scan.poll() is None, "the scan ended too soon"
            time.sleep(0.01)
        return matches

    os.kill(wait_for_busy_workers(1)[0], signal.SIGKILL)
    time.sleep(0.1)
    wait_for_busy_workers(2)
    cluster[0].remove_node(cluster[1], allow_graceful=False)
    assert scan.communicate()[0] == expected
