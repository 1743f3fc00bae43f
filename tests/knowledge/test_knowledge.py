import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddhost.core.errors import InputError
from oddhost.knowledge import Knowledge, MetricMetadata, format_value, get_sysstat_columns

get_metadata = Knowledge().about


@pytest.mark.parametrize(
    ("name", "subsystem", "bad", "unit", "kind"),
    [
        ("cpu.%idle", "cpu", "down", "%", "gauge"),
        ("%IDLE", "cpu", "down", "%", "gauge"),
        ("cpu.%iowait", "disk", "up", "%", "gauge"),
        ("tasks.cswch/s", "cpu", "both", "/s", "gauge"),
        ("kbmemfree", "memory", "down", "KB", "gauge"),
        ("net[eth0.100].rxkB/s", "network", "both", "KB/s", "gauge"),
        ("eth0_rxerr/s", "network", "up", "/s", "gauge"),
        ("read/s", None, "both", "/s", "gauge"),
        ('node_cpu_seconds_total{cpu="0",mode="idle"}', "cpu", "down", "s", "counter"),
        ('node_cpu_seconds_total{mode="iowait"}', "disk", "up", "s", "counter"),
        ("node_vmstat_pgmajfault", "memory", "up", "", "counter"),
        ("rate(node_network_receive_bytes_total[5m])", "network", "both", "B/s", "gauge"),
        ("swap_used_kb", "memory", "up", "KB", "gauge"),
        ("swap_kb", "memory", "up", "KB", None),
        ("swap_free", "memory", "down", "", None),
        ("MemFree_kB", "memory", "down", "KB", "gauge"),
        ("memused", "memory", "up", "", "gauge"),
        ("memory", "memory", "up", "", "gauge"),
        ("mem_total", "memory", "both", "", None),
        ("mem_bytes_total", "memory", "both", "B", None),
        ("cpu_total", "cpu", "both", "", None),
        ("cpu_idle", "cpu", "down", "", None),
        ("CPUUtilization", "cpu", "both", "", None),
        ("cpu_io_wait", "disk", "up", "", None),
        ("cpu_context_switches", None, "both", "", None),
        ("load_15", "cpu", "up", "", None),
        ("page_load_ms", None, "both", "ms", None),
        ("net_errors", "network", "up", "", None),
        ("net_io_bytes_total", "network", "both", "B", "counter"),
        ("io_ops", "disk", "both", "", None),
        ("disk_write_kb_s", "disk", "both", "KB/s", "gauge"),
        ("Disk used (%)", "disk", "up", "%", "gauge"),
        ("http_requests_total", None, "both", "", "counter"),
        ("requests_per_second", None, "both", "/s", "gauge"),
        ("error_rate", None, "up", "", "gauge"),
        ("http_5xx", None, "up", "", None),
        ("latency_p99_ms", None, "up", "ms", None),
    ],
)
def test_metadata_follows_from_name(name, subsystem, bad, unit, kind):
    metadata = get_metadata(name)
    assert (metadata.subsystem, metadata.bad, metadata.unit, metadata.kind) == (subsystem, bad, unit, kind)


@pytest.mark.parametrize("name", ["m17", "members", "planet", "ratio", "download", "total", ""])
def test_inference_matches_only_whole_words(name):
    assert get_metadata(name) == MetricMetadata()


@pytest.mark.parametrize(
    ("name", "value", "is_valid"),
    [
        ("%idle", 112, False),
        ("cpu.%user", 400, False),
        ("tps", 3.7e18, False),
        ("disk_iops", 3.7e18, False),
        ("net[lo].rxkB/s", -1, False),
        ("%usr", 400, True),
        ("%commit", 250, True),
        ("%vmeff", 180, True),
        ("disk[sda].%util", 101.3, True),
        ("cpu_percent", 780, True),
        ("cpu_idle", 4e9, True),
        ("mem_change_mb", -20, True),
    ],
)
def test_valid_range_excludes_only_impossible_values(name, value, is_valid):
    assert (get_metadata(name).low <= value <= get_metadata(name).high) == is_valid


@pytest.mark.parametrize(
    ("name", "change", "is_significant"),
    [
        ("kbswpused", 4, False),
        ("swap_used_kb", 4, False),
        ("swap_bytes", 4096, False),
        ("swap_used_gb", 0.5, True),
        ("cpu.%user", 2, False),
        ("cpu_percent", 2, False),
        ("net_errors", 200, True),
        ("net[eth0].rxerr/s", 200, True),
    ],
)
def test_least_change_separates_noise_from_significant_change(name, change, is_significant):
    assert (change > get_metadata(name).least_change) == is_significant


def test_label_includes_device():
    assert get_metadata("disk[vda].%util").label == "busy time on vda"
    assert (
        get_metadata('node_filesystem_avail_bytes{device="/dev/a",mountpoint="/srv"}').label
        == "available space on /srv"
    )


def test_table_fully_describes_every_sysstat_column():
    for activity, columns in get_sysstat_columns().items():
        for column in columns:
            metadata = get_metadata(f"{activity}.{column}")
            assert metadata.label
            assert metadata.subsystem in ("cpu", "memory", "disk", "network", None)
            assert metadata.bad in ("up", "down", "both")
            assert metadata.low == 0 < metadata.least_change < metadata.high < 1e15


@given(st.text() | st.lists(st.sampled_from([*"_[]{}%/=", "mem", "total", "kb", "s", "%idle", "tps"])).map("".join))
def test_metadata_is_consistent_for_any_name(name):
    metadata = get_metadata(name)
    assert metadata.low < metadata.high
    assert 0 <= metadata.least_change < math.inf


def test_overrides_are_layered_and_round_trip_through_json():
    overrides = {
        "disk[vda].%util": {"least_change": 30},
        "disk[*].%util": {"least_change": 20, "high": math.inf, "subsystem": ""},
        "disk[vd?].*": {"bad": "both"},
    }
    saved = json.dumps(Knowledge(overrides).overrides, allow_nan=False)
    knowledge = Knowledge(json.loads(saved))
    assert knowledge.about("disk[vda].%util") == MetricMetadata(
        None, "%", "gauge", 0, math.inf, "both", 30, "busy time on vda", role="utilization", limit=100
    )
    assert knowledge.about("disk[sda].%util").least_change == 20
    assert knowledge.about("disk[sda].%util").bad == "up"
    assert knowledge.about("io.tps") == get_metadata("io.tps")


def test_from_file_extends_builtin_table(tmp_path):
    (tmp_path / "m.toml").write_text('\ufeff["job_*"]\nbad = "up"\nleast_change = 10\n', encoding="utf-8")
    assert Knowledge.from_file(tmp_path / "m.toml").about("job_mail") == MetricMetadata(bad="up", least_change=10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("[a]\nbad = up", "not valid TOML.*line 2"),
        ("bad = 'up'", "not a table"),
        ("[a]\nworse = 'up'", "unknown setting 'worse'.*least_change"),
        ("[io.tps]\nbad = 'up'", r'\["io.tps"\]'),
        ("[a]\nbad = 'high'", "'up' or 'down' or 'both'"),
        ("[a]\nlow = '0'", "must be a number"),
        ("[a]\nhigh = nan", "must be a number"),
        ("[a]\nleast_change = -1", "at least 0"),
        ("[a]\nunit = 3", "must be a string"),
        ("[a]\nlow = 2\nhigh = 1", r"low \(2\) is above high \(1\)"),
    ],
)
def test_from_file_reports_invalid_content(tmp_path, text, message):
    if text:
        (tmp_path / "m.toml").write_text(text)
    with pytest.raises(InputError, match=f"m.toml: .*{message}"):
        Knowledge.from_file(tmp_path / "m.toml")


@pytest.mark.parametrize(
    ("value", "unit", "rate", "text"),
    [
        (4_089_446, "KB", False, "3.9 GB"),
        (97.2, "%", False, "97%"),
        (1200.4, "/s", False, "1,200/s"),
        (1200.4, "", True, "1,200/s"),
        (4096, "sectors/s", False, "2 MB/s"),
        (0, "sectors/s", False, "0 KB/s"),
        (-1536, "B", True, "-1.5 KB/s"),
        (0.25, "s", False, "250 ms"),
        (2500, "ms", False, "2.5 s"),
        (9.99, "", False, "10"),
        (0.0123, "", False, "0.012"),
        (-0.0, "jobs", False, "0 jobs"),
        (3.7e18, "/s", False, "3.7e+18/s"),
        (math.nan, "%", False, "no value"),
    ],
)
def test_format_value_scales_and_rounds(value, unit, rate, text):
    assert format_value(value, MetricMetadata(unit=unit), rate) == text


@pytest.mark.parametrize(
    ("capacity", "names"),
    [
        (100, "fs[/a].%fsused mem_pct disk_used_percent[/mnt/free] disk_used_percent[/var/cache] DiskSpaceUtilization"),
        (100, "vfs.fs.size[/,pused] swap_usage_percent"),
        (1, "fd_usage_ratio"),
        (0, "memory.kbavail disk_free_bytes system.mem.pct_usable disk_unused_percent vfs.fs.size[/,pfree]"),
        (None, "cpu_pct mem_free_bytes disk_util_pct disk_queue_percent redis_mem_fragmentation_ratio disk_used_bytes"),
        (None, "VolumeThroughputPercentage memory.kbmemfree"),
    ],
)
def test_capacity_follows_from_name(capacity, names):
    assert {name: Knowledge().about(name).capacity for name in names.split()} == dict.fromkeys(names.split(), capacity)


@pytest.mark.parametrize("name", ["node_netstat_TcpExt_TCPBacklogDrop", "usage_usec", "tcp_listen_queue_overflows"])
def test_running_total_with_a_level_word_is_no_gauge(name):
    assert Knowledge().about(name).kind != "gauge"


@pytest.mark.parametrize(
    ("name", "builtin_name", "factor"),
    [
        ("CPU usage [%]", "cpu.%user", 1),
        ("system.cpu.utilization", "cpu.%user", 0.01),
        ("percentageMemory(%)", "memory.%memused", 1),
        ("mem_used_mb", "memory.kbmemused", 2**-10),
        ("disk_used_percent", "fs.%fsused", 1),
        ("Disk read throughput [KB/s]", "disk.rkB/s", 1),
        ("net_bytes_recv", "net.rxkB/s", 2**10),
        ("network_in_mbps", "net.rxkB/s", 2**10 * 8e-6),
        ("disk_latency_seconds", "disk.await", 1e-3),
        ("system_load1", "load.ldavg-1", 1),
    ],
)
def test_inferred_least_change_matches_builtin_table(name, builtin_name, factor):
    assert get_metadata(name).least_change == pytest.approx(factor * get_metadata(builtin_name).least_change)
