"""Cases that a new recording cannot provide: other versions, dates and time zones, and corrupt files."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddhost.core.errors import InputError, InputWarning
from oddhost.sources.files import InputFile
from oddhost.sources.options import ReaderOptions
from oddhost.sources.spill import SpillBuffer
from oddhost.sources.sysstat.reading import is_sysstat, read_sysstat

SADF_HEADER = "# hostname;interval;timestamp;proc/s;cswch/s\n"
SADF_ROW = "db;600;2024-03-01 10:00:00 UTC;1.00;2.00\n"


def make_sar_report(date, *rows, host="db", header="proc/s cswch/s"):
    time_of_day = rows[0].rsplit(" ", 2)[0]
    return "\n".join([f"Linux 6.1.0 ({host}) \t{date} \t_x86_64_\t(2 CPU)", "", f"{time_of_day} {header}", *rows, ""])


def merge_chunks(chunks):
    buffer = SpillBuffer(spill_path=None)
    for chunk in chunks:
        buffer.add(chunk)
    return buffer.build_frame()


def make_sadf_json(**sample):
    timestamp = {"date": "2024-03-01", "time": "10:00:00", "tz": "UTC", "interval": 600}
    host = {"nodename": "db", "statistics": [{"timestamp": timestamp, **sample}], "restarts": []}
    return json.dumps({"sysstat": {"hosts": [host]}})


@pytest.fixture(scope="module")
def read_content(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "file"

    def read_content(text, timezone=None, date_order=None):
        data = text.encode() if isinstance(text, str) else text
        path.write_bytes(data)
        assert is_sysstat(data)
        return merge_chunks(
            read_sysstat(InputFile(path, "file", len(data)), ReaderOptions(timezone=timezone, date_order=date_order))
        )

    return read_content


@pytest.mark.parametrize("head", [b"", b"time,host,%idle\n", b"time,os\n1,Linux 6.1 (db) 5\n", b'{"sysstat": 3}'])
def test_is_sysstat_rejects_other_formats(head):
    assert not is_sysstat(head)


@pytest.mark.parametrize(
    ("date", "row", "order", "expected"),
    [
        ("03/01/24", "13:00:00 1.00 2.00", None, "2024-03-01 13"),
        ("03/01/24", "13:00:00 1.00 2.00", "dmy", "2024-01-03 13"),
        ("13/01/24", "13:00:00 1.00 2.00", None, "2024-01-13 13"),
        ("03/01/2024", "12:00:00 AM 1.00 2.00", None, "2024-03-01 00"),
        ("03/01/2024", "12:00:00 PM 1.00 2.00", None, "2024-03-01 12"),
        ("03/14/2024", "13:00:00 1.00 2.00", None, "2024-03-14 13"),
        ("03.01.2024", "13:00:00 1,00 2,00", None, "2024-01-03 13"),
        ("03.14.2024", "13:00:00 1,00 2,00", None, "2024-03-14 13"),
        ("03/03/2024", "13:00:00 1,00 2,00", None, "2024-03-03 13"),
        ("2024-03-01", "13:00:00 1.00 2.00", "dmy", "2024-03-01 13"),
    ],
)
def test_sar_date_is_parsed_from_banner(read_content, date, row, order, expected):
    assert f"{read_content(make_sar_report(date, row), date_order=order)['time'][0]:%F %H}" == expected


@given(st.integers(0, 86_399), st.lists(st.integers(1, 20 * 3600), min_size=1, max_size=12), st.booleans())
def test_sar_days_are_counted_from_time_of_day(read_content, first, steps, twelve_hours):
    times = [datetime(2024, 2, 27, tzinfo=UTC) + timedelta(seconds=first + sum(steps[:n])) for n in range(len(steps))]
    rows = [f"{time:{'%I:%M:%S %p' if twelve_hours else '%T'}} 1.00 2.00" for time in times]
    second_activity = make_sar_report("", *rows, header="pswpin/s pswpout/s").split("\n", 1)[1]
    records = read_content(make_sar_report("02/27/24", *rows) + "Average: 1.00 2.00\n" + second_activity)
    assert records["time"].to_list() == times
    assert records.drop_nulls().shape == (len(times), 6)


def test_sar_repeated_hour_is_kept_twice(read_content):
    times_of_day = ["01:30", "02:00", "02:30", "02:00", "02:30", "03:00"]
    records = read_content(
        make_sar_report("27.10.2024", *(f"{time_of_day}:00 {n},00 2,00" for n, time_of_day in enumerate(times_of_day))),
        "Europe/Berlin",
    )
    start = datetime(2024, 10, 26, 23, 30, tzinfo=UTC)
    assert records.select("time", "tasks.proc/s").rows() == [(start + timedelta(minutes=30 * n), n) for n in range(6)]


def test_concatenated_sar_reports_keep_hosts_and_dates(read_content):
    reports = [("03/02/24", "web"), ("03/02/24", "db"), ("03/01/24", "db"), ("03/01/24", "db")]
    records = read_content("".join(make_sar_report(date, "10:00:00 1.00 2.00", host=host) for date, host in reports))
    assert [(host, time.day) for time, host in records["time", "host"].rows()] == [("db", 1), ("db", 2), ("web", 2)]


@pytest.mark.parametrize(
    ("columns", "values", "expected"),
    [
        ("DEV;rd_sec/s;avgqu-sz;svctm", "sda;10.00;3.00;1.00", {"disk[sda].rkB/s": 5, "disk[sda].aqu-sz": 3}),
        ("atmptf/s;retrseg/s", "1.00;2.00", {"tcp.atmptf/s": 1, "tcp.retrans/s": 2}),
        ("INTR;intr/s", "-1;7.00", {"interrupts.intr/s": 7}),
        (
            "CPU;%usr;%sys;%irq;%soft;%guest",
            "-1;1.10;2.00;4.00;8.00;2.20",
            {"cpu.%user": 3.3, "cpu.%system": 14, "cpu.%soft": 8},
        ),
    ],
)
def test_column_aliases_map_to_one_metric(read_content, columns, values, expected):
    records = read_content(f"# hostname;interval;timestamp;{columns}\ndb;600;1709287200;{values}\n")
    assert records.drop("time", "host").row(0, named=True) == expected


def test_sadf_json_accepts_keys_of_other_versions(read_content):
    records = read_content(
        make_sadf_json(disk=[{"disk-device": "sda", "rd_sec": 10}], network={"net-etcp": {"retrseg": 2}})
    )
    assert records.row(0) == (datetime(2024, 3, 1, 10, tzinfo=UTC), "db", 5, 2)


@pytest.mark.parametrize(("separator", "quote"), [(",", ""), ("\t", ""), ("; ", ""), (",", '"')])
def test_sadf_text_accepts_spreadsheet_formatting(read_content, separator, quote):
    rows = [[*line.split(";"), "", ""] for line in (SADF_HEADER + SADF_ROW).splitlines()]
    text = "\n".join(separator.join(quote + cell + quote for cell in row) for row in rows)
    assert read_content(text).equals(read_content(SADF_HEADER + SADF_ROW))


def test_sadf_json_accepts_sorted_keys(read_content):
    text = make_sadf_json(io={"tps": 1, "rtps": None})
    assert read_content(json.dumps(json.loads(text), sort_keys=True)).row(0)[1:] == ("db", 1, None)


def test_sar_mount_point_may_contain_spaces(read_content):
    text = make_sar_report("03/01/24", "10:00:00 9 1.00", header="MBfsfree %fsused MOUNTPOINT").rstrip() + " /my disk\n"
    assert read_content(text).columns[2:] == ["fs[/my disk].MBfsfree", "fs[/my disk].%fsused"]


@pytest.mark.parametrize(
    "base_text",
    [SADF_HEADER + SADF_ROW, make_sar_report("03/01/24", "10:00:00 1.00 2.00"), make_sadf_json(io={"tps": 1})],
)
def test_text_variations_equal_base(read_content, base_text):
    for text in [
        "\ufeff" + base_text,
        base_text.replace("\n", "\r\n\r\n"),
        "Last week\n" + base_text,
        base_text.rstrip(),
        base_text * 2,
    ]:
        assert read_content(text).equals(read_content(base_text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SADF_HEADER + SADF_ROW + SADF_ROW.replace("2.00", "two"), "file:3: 'two' under cswch/s is not a number"),
        (SADF_HEADER + SADF_ROW.replace(";2.00", "") + SADF_ROW, "file:2: .* does not match the 2 columns"),
        (SADF_HEADER + SADF_ROW.replace("03-01", "13-01"), "file:2: .* is not a time"),
        (SADF_HEADER + SADF_ROW.replace("UTC", "CST"), "file:2: .*'CST'.*--timezone"),
        (SADF_ROW + SADF_HEADER + SADF_ROW, "file:1: .* no header"),
        (SADF_HEADER + SADF_ROW.replace("2.00", "385,144"), "file:2: '385,144' under cswch/s"),
        (SADF_HEADER, "no samples"),
        (
            SADF_HEADER.replace("proc/s;cswch/s", "DEV;tps[...];IFACE;rxpck/s[...]") + "db;1;9;odd;1.00;lo;1.00",
            "without -h",
        ),
        (make_sar_report("03/01/2024", "10:00:00 1.00 2.00"), "file:1: .*--date-order"),
        (make_sar_report("03/01/24", "10:00:00 1,00 2,00"), "file:1: .*--date-order"),
        (make_sar_report("31/31/24", "10:00:00 1.00 2.00"), "file:1: .*not a date"),
        (make_sar_report("03/01/24", "10:00:00 1.00 2.00").split("\n")[0], "no samples"),
        ("10:00:00  CPU  %user  %nice  %idle\n10:10:00 all 1.00 0.00 99.00\n", "file:1: .*no date or host"),
        (make_sadf_json(io={"tps": "many"}), "'many' under tps"),
        (make_sadf_json(io=3), "not in the format of sadf -j"),
        (make_sadf_json(io={"tps": 1}).replace(": 1}", ": }"), "file:1: not valid JSON"),
    ],
)
def test_invalid_input_reports_line_and_cause(read_content, text, message):
    with pytest.raises(InputError, match=message):
        read_content(text)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        (SADF_ROW[:-6], "file:3: skipped 1 line truncated"),
        (SADF_ROW[:12], "file:3: skipped 1 line without a sample"),
        (SADF_HEADER.replace("proc/s;cswch/s", "new/s;newer/s") + SADF_ROW, "file:4: .*unknown header"),
        (SADF_ROW.replace("2.00", "3.00"), "1 conflicting value"),
    ],
)
def test_skipped_input_emits_warning(read_content, suffix, message):
    with pytest.warns(InputWarning, match=message):
        assert read_content(SADF_HEADER + SADF_ROW + suffix)["tasks.cswch/s"].to_list() == [2]


def test_sar_accepts_translated_words_in_any_encoding(read_content):
    report = make_sar_report("03/01/24", "10:00:00 1.00 2.00")
    assert read_content(f"{report}Média: 1.00 2.00\n".encode("latin-1")).equals(read_content(report))
    assert read_content(report.encode("utf-16")).equals(read_content(report))


def test_host_name_with_invalid_bytes_is_rejected(read_content):
    with pytest.raises(InputError, match=r"file:4: .*not UTF-8"):
        read_content(make_sar_report("03/01/24", "10:00:00 1.00 2.00", host="café").encode("latin-1"))
