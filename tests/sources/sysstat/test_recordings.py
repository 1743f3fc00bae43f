"""Recordings made by the real sysstat, in every format that it can write."""

import lzma
import os
import subprocess
from datetime import timedelta
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import oddhost
from oddhost.core.errors import InputError, InputWarning
from oddhost.sources.sysstat.reading import is_sysstat
from tests.support import skip_missing_dependency

SAMPLE_COUNT = 4
MEMORY_FAULT_PATH = Path(__file__).with_name("memory-fault.sa.xz")
"""Recorded by `sadc -S DISK 1 371`, with `stress-ng --vm 1 --vm-bytes 3G` near the end: too slow for a test."""


def read_recording(path, timezone=None):
    assert is_sysstat(path.read_bytes()[:65536])
    return oddhost.read(path, timezone=timezone)


@pytest.fixture(scope="module")
def run_command(program):
    locales = subprocess.check_output([program("locale"), "-a"], text=True).lower().replace("-", "").split()

    def run_command(command, locale="C", zone="UTC"):
        if locale.lower().replace("-", "") not in locales:
            skip_missing_dependency(f"the locale {locale} is not installed")
        name, *arguments = command.split()
        return subprocess.check_output([program(name), *arguments], env=os.environ | {"LC_ALL": locale, "TZ": zone})

    return run_command


@pytest.fixture(scope="module")
def recording(run_command, tmp_path_factory):
    path = tmp_path_factory.mktemp("sysstat") / "sa01"
    path.with_name("live").write_bytes(run_command(f"sar -A -o {path} 1 {SAMPLE_COUNT}"))
    return path


@pytest.fixture(scope="module")
def expected(recording):
    return read_recording(recording)


@pytest.fixture
def export_recording(run_command, recording, tmp_path):
    def export_recording(command, **settings):
        (tmp_path / "export").write_bytes(run_command(command.format(recording), **settings))
        return tmp_path / "export"

    return export_recording


def test_binary_values_match_sadf_listing(run_command, recording, expected):
    """The reference is `sadf -p`, which prints one value per line."""
    assert expected.height == SAMPLE_COUNT
    assert expected.schema == {"time": pl.Datetime("us", "UTC"), "host": pl.String} | dict.fromkeys(
        expected.columns[2:], pl.Float64
    )
    for options, metric, device, column in [
        ("-u", "cpu.%idle", "all", "%idle"),
        ("-r", "memory.kbavail", "-", "kbavail"),
        ("-w", "tasks.cswch/s", "-", "cswch/s"),
        ("-b", "io.tps", "-", "tps"),
        ("-n DEV", "net[lo].rxkB/s", "lo", "rxkB/s"),
    ]:
        lines = [line.split("\t") for line in run_command(f"sadf -p -U {recording} -- {options}").decode().splitlines()]
        reference = [(int(line[2]), line[0], float(line[5])) for line in lines if line[3:5] == [device, column]]
        assert expected.select(pl.col("time").dt.epoch("s"), "host", metric).rows() == reference
    assert not [name for name in expected.columns if name.startswith(("cpu[", "interrupts[", "softnet["))]


@pytest.mark.parametrize("locale", ["C", "en_US.UTF-8", "de_DE.UTF-8"])
@pytest.mark.parametrize(
    "command",
    [
        *(f"sadf {flags} {{}} -- -A" for flags in ["-d", "-d -T", "-d -U", "-d -h", "-j", "-j -T"]),
        "sar -A -f {}",
        "sar -A -p -f {}",
    ],
)
def test_all_formats_give_same_frame(export_recording, expected, command, locale):
    path = export_recording(command, locale=locale, zone="Asia/Kolkata")
    assert_frame_equal(read_recording(path, "Asia/Kolkata"), expected, check_exact=True)


@pytest.mark.parametrize("locale", ["C", "en_US.UTF-8", "de_DE.UTF-8"])
def test_all_formats_give_same_incidents(run_command, tmp_path, locale):
    def detect_incidents(path):
        monitor = oddhost.Monitor()
        monitor.observe(oddhost.read(path))
        return monitor.incidents()

    binary, export_recording = tmp_path / "sa05", tmp_path / "export"
    binary.write_bytes(lzma.decompress(MEMORY_FAULT_PATH.read_bytes()))
    exports = [
        run_command(command.format(binary), locale)
        for command in ("sadf -d {} -- -A", "sadf -j {} -- -A", "sar -A -f {}")
    ]
    expected_incidents = detect_incidents(binary)
    assert "memory" in [incident.fault for incident in expected_incidents]
    for content in exports:
        export_recording.write_bytes(content)
        assert detect_incidents(export_recording) == expected_incidents


def test_live_report_gives_same_frame(recording, expected):
    assert_frame_equal(read_recording(recording.with_name("live")), expected, check_exact=True)


@pytest.mark.parametrize("command", ["sar -u -f {}", "sadf -d {}", "sadf -j {}", "sadf -dh {} -- -u -P ALL -r"])
def test_short_cpu_report_matches_full_report(export_recording, expected, command):
    records = read_recording(export_recording(command))
    assert "cpu.%system" in records.columns
    assert_frame_equal(records, expected[records.columns], abs_tol=0.021)


def test_single_cpus_are_kept_without_total_row(export_recording):
    assert "cpu[0].%idle" in read_recording(export_recording("sar -P 0 -f {}")).columns


def test_sar_report_crosses_midnight(export_recording, expected):
    middle = expected["time"][1]
    path = export_recording("sar -A -f {}", zone=f"XXX+{middle:%H:%M:%S}")
    offset = timedelta(hours=middle.hour, minutes=middle.minute, seconds=middle.second)
    assert b"23:59:5" in path.read_bytes()
    assert_frame_equal(read_recording(path).with_columns(pl.col("time") + offset), expected)


def test_human_readable_values_are_rejected(export_recording):
    with pytest.raises(InputError, match=r"export:4: .*without that option"):
        read_recording(export_recording("sar -h -r -f {}"))


def test_restarts_and_comments_are_skipped(run_command, recording, expected, export_recording, tmp_path):
    candidates = [f"/usr/{directory}/sadc" for directory in ("lib/sysstat", "libexec/sysstat", "lib64/sa", "lib/sa")]
    sadc = next(filter(os.path.exists, candidates), None) or skip_missing_dependency("sadc is not installed")
    path = tmp_path / "sa02"
    path.write_bytes(recording.read_bytes())
    for arguments in ["-C a;b", "", "1 2"]:
        run_command(f"{sadc} {arguments} {path}")
    records = read_recording(path)
    assert records.height == SAMPLE_COUNT + 1
    for command in [f"sadf -d -C {path} -- -A", f"sadf -j -C {path} -- -A", f"sar -A -C -f {path}"]:
        assert b"a;b" in export_recording(command).read_bytes()
        assert_frame_equal(read_recording(export_recording(command)), records)


@pytest.mark.parametrize("command", [None, "sadf -j {} -- -A", "sadf -dh {} -- -A"])
def test_truncated_file_gives_complete_samples(export_recording, recording, expected, tmp_path, command):
    complete_path = export_recording(command) if command else recording
    (tmp_path / "cut").write_bytes(complete_path.read_bytes()[:-300])
    with pytest.warns(InputWarning, match="truncated") as caught:
        assert_frame_equal(read_recording(tmp_path / "cut"), expected.head(SAMPLE_COUNT - 1))
    assert len(caught) == 1


@pytest.mark.parametrize("magic", [b"\x71\x21", b"\x79\x21"])
def test_binary_of_other_version_is_rejected(recording, tmp_path, magic):
    data = recording.read_bytes()
    (tmp_path / "sa03").write_bytes(data[:2] + magic + data[4:])
    with pytest.raises(InputError, match=r"sa03: .*another version.*sadf -d"):
        read_recording(tmp_path / "sa03")


def test_binary_without_samples_is_rejected(recording, tmp_path):
    (tmp_path / "sa04").write_bytes(recording.read_bytes()[:200])
    with pytest.raises(InputError, match=r"sa04: .*corrupt"):
        read_recording(tmp_path / "sa04")


def test_missing_sadf_error_names_package(recording, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="install sysstat"):
        read_recording(recording)
