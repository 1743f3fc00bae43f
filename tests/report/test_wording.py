import pytest

from oddhost.core.incident import MetricAttribution
from oddhost.knowledge import Knowledge
from oddhost.report import wording
from oddhost.report.serialization import parse_incident, serialize_incident
from tests.report.examples import get_time_at_minute, make_host, make_incident, render_page


def test_summary_states_deviations_and_duration():
    assert wording.format_summary(make_incident(), Knowledge()) == (
        "On web-1, cpu_load rose to 97 where 20 was expected, and requests fell to 5 where 300 was expected. "
        "It lasted 30 min. Then the host went back to normal."
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"end": None, "ending": None}, "still firing"),
        ({"ending": "accepted"}, "now taken as normal"),
        ({"ending": "gone"}, "stopped sending data"),
        ({"ending": "new normal"}, "A verdict made this the new normal"),
        ({"end": get_time_at_minute(150)}, "It covers a single sample."),
        ({"metrics": ()}, "unusual in combination"),
    ],
)
def test_summary_states_ending(changes, expected):
    assert expected in wording.format_summary(make_incident(**changes), Knowledge())


def test_drift_is_compared_with_its_start():
    leak = make_incident(
        metrics=(MetricAttribution("heap", 900.0, 300.0, gradual=True), MetricAttribution("requests", 5.0, 300.0)),
        ending="absorbed",
    )
    value = serialize_incident(leak, Knowledge())
    assert value["summary"].startswith("On web-1, heap drifted up to 900 from 300, and requests fell")
    assert value["summary"].endswith("closed after 30 min, but the drift may continue.")
    assert [metric["gradual"] for metric in value["metrics"]] == [True, False]
    assert "<b>900</b> drifted up from 300" in render_page([leak], [make_host()])


def test_difference_hidden_by_rounding_is_shown():
    description = wording.MetricDescription.from_attribution(MetricAttribution("%memused", 50.4, 50.1), Knowledge())
    assert (description.actual, description.expected) == ("50% (+0.3%)", "50%")


def test_hosts_in_warm_up_are_not_reported_healthy():
    warming_hosts = [
        make_host(f"h{index}", warm_from=None, records=10, records_needed=90 + index) for index in range(5)
    ]
    assert wording.format_headline([], warming_hosts) == "Too little data to evaluate"
    first, *_, last = wording.format_warming_hosts([make_host(), *warming_hosts])
    assert first == (
        "h0 is still warming up: it has 10 records and needs 90 more records (about 1 h 30 min at one every 1 min)."
    )
    assert last == "Also warming up: 2 other hosts, needing at most 94 more records."


@pytest.mark.parametrize(
    ("changes", "title", "opening"),
    [
        ({"end": None}, "No data", "web-1 has sent no data since 2026-03-02 02:30:00 UTC."),
        ({}, "No data", "web-1 sent no data for 30 min from 2026-03-02 02:30:00 UTC."),
        ({"ending": "gone"}, "No data", "web-1 sent no data after 2026-03-02 02:30:00 UTC, and is now taken"),
        ({"host": "*", "end": None}, "No data from any host", "No host has sent data since 2026-03-02 02:30:00 UTC."),
        ({"host": "*"}, "No data from any host", "No host sent data for 30 min"),
        ({"metrics": (MetricAttribution("rows", 0.0, 9.0),)}, "no data", "On web-1, rows fell"),
    ],
)
def test_no_data_title_and_summary(changes, title, opening):
    incident = make_incident(**{"fault": "no data", "metrics": (), **changes})
    assert wording.format_title(incident, Knowledge()) == title
    assert wording.format_summary(incident, Knowledge()).startswith(opening)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "CPU anomaly"),
        ({"anomalous": False}, "CPU anomaly"),
        ({"anomalous": True}, "CPU fault"),
        ({"fault": None}, "Anomaly"),
        ({"fault": "bad cache"}, "bad cache"),
    ],
)
def test_title_says_fault_only_after_confirmation(changes, expected):
    assert wording.format_title(make_incident(**changes), Knowledge()) == expected


def test_stuck_metric_is_described_and_survives_json():
    incident = make_incident(metrics=(MetricAttribution("requests", 50.0, 50.1, stuck=True),))
    value = serialize_incident(incident, Knowledge())
    assert value["summary"].startswith("On web-1, requests is stuck at 50, although it usually varies.")
    assert parse_incident(value).metrics == incident.metrics


@pytest.mark.parametrize(
    ("names", "title", "quoted"),
    [
        ("net[eth0].rxkB/s disk[sda].wkB/s", "Disk fault", "data written on sda"),
        ("latency_ms cpu_pct disk_write_kb_s", "Disk fault", "disk_write_kb_s"),
        ("net[eth0].rxkB/s cpu.%user", 'Network fault, named "disk"', "data received on eth0"),
        ("m1 m2", "Disk fault", "m1"),
    ],
)
def test_title_agrees_with_quoted_metric_under_any_fault_name(names, title, quoted):
    metrics = tuple(MetricAttribution(name, 90.0, 10.0) for name in names.split())
    incident = make_incident(fault="disk", anomalous=True, metrics=metrics)
    assert wording.format_title(incident, Knowledge()) == title
    assert serialize_incident(incident, Knowledge())["summary"].startswith(f"On web-1, {quoted} rose")
    assert f"On web-1, {quoted} rose" in render_page([incident], [make_host()])
