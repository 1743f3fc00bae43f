import numpy as np
import polars as pl

from oddhost import Monitor, read
from tests.cli.recordings import get_time_at_minute, write_export


def test_muted_metric_raises_no_incident(oddhost):
    assert len(oddhost("scan", write_export(), "--mute", "mem*", "--json").json) == 1
    result = oddhost("scan", write_export(), "--mute", "mem*", "--mute", "cpu_?ercent", "--json")
    assert (result.json, result.err) == ([], "")


def test_unmatched_mute_pattern_warns(oddhost):
    assert (
        oddhost("scan", write_export(), "--mute", "cpu").err
        == "warning: --mute cpu matches no metric in these records\n"
    )


def test_state_keeps_adds_and_clears_mute_patterns(oddhost):
    def scan_and_get_mutes(*options):
        assert oddhost("scan", write_export(rows=slice(0, 1500)), "--state", "state", *options).status == 0
        return Monitor.load("state").mute

    assert scan_and_get_mutes("--mute", "cpu*") == scan_and_get_mutes() == ("cpu*",)
    assert scan_and_get_mutes("--mute", "requests", "--mute", "cpu*") == ("cpu*", "requests")
    assert scan_and_get_mutes("--clear-mutes", "--mute", "cpu_percent") == ("cpu_percent",)
    assert scan_and_get_mutes("--clear-mutes") == ()
    assert [incident["fault"] for incident in oddhost("scan", write_export(), "--state", "state", "--json").json] == [
        "cpu"
    ]


def test_state_settings_persist_and_are_shown(oddhost, tmp_path):
    source = write_export(rows=slice(0, 5))
    oddhost("scan", source, "--state", "state", "--sensitivity", "10", "--mute", "cpu*")
    oddhost("scan", source, "--state", "state", "--sensitivity", "0.5")
    assert "Sensitivity: 0.5\nMuted: cpu*\n" in oddhost("scan", source, "--state", "state", "--report", "r.html").out
    assert "Muted: cpu*" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_higher_sensitivity_detects_more_incidents(oddhost):
    heavy_tailed = np.random.default_rng(0).standard_t(2, (10_000, 3))
    pl.DataFrame(heavy_tailed).with_columns(
        time=pl.Series([get_time_at_minute(n) for n in range(10_000)])
    ).write_parquet("a.parquet")
    few, many = (oddhost("scan", "a.parquet", "--sensitivity", level, "--json").json for level in (0.1, 20))
    monitor = Monitor(sensitivity=20)
    monitor.observe(read("a.parquet"))
    assert len(few) < len(many)
    assert [incident["id"] for incident in many] == [incident.id for incident in monitor.incidents()]
