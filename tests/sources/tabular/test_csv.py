import re
from datetime import UTC, datetime

import polars as pl
import pytest

from oddhost import InputError, InputWarning, read
from oddhost.core.records import TIME_DTYPE

pytestmark = [pytest.mark.usefixtures("chunk_size"), pytest.mark.filterwarnings("error")]

T0, T1, T2 = (f"2024-01-31 12:0{minute}:00" for minute in range(3))
BASE_CSV = f"time,host,cpu,mem\n{T0},a,1.5,1234.5\n{T1},a,2.25,7\n{T2},b,-3,8\n"
HEADER, *ROWS = BASE_CSV.splitlines(keepends=True)
DECIMAL_COMMAS = BASE_CSV.replace(",", ";").replace(".", ",")
TIMES = [datetime(2024, 1, 31, 12, minute, tzinfo=UTC) for minute in range(3)]
RECORDS = [(TIMES[0], "a", 1.5, 1234.5), (TIMES[1], "a", 2.25, 7), (TIMES[2], "b", -3, 8)]

VARIATIONS = {
    "clean": BASE_CSV,
    "BOM": "\ufeff" + BASE_CSV,
    "UTF-16 from Excel": BASE_CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": ("\ufeff" + BASE_CSV).encode("utf-16-be"),
    "CRLF": BASE_CSV.replace("\n", "\r\n"),
    "CR": BASE_CSV.replace("\n", "\r"),
    "no final newline": BASE_CSV.strip(),
    "tabs": BASE_CSV.replace(",", "\t"),
    "decimal commas": DECIMAL_COMMAS,
    "thousands points": DECIMAL_COMMAS.replace("1234", "1.234"),
    "thousands spaces": DECIMAL_COMMAS.replace("1234", "1\u00a0234"),
    "thousands commas": BASE_CSV.replace("1234.5", '"1,234.5"'),
    "spaces": BASE_CSV.replace(",", " , "),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', BASE_CSV),
    "spaces and quotes": re.sub(r"[^,\n]+", r' "\g<0>"', BASE_CSV),
    "titles": f"sep=,\nWeekly report,,,\nDate,2024-02-01\n# by host\n\n{BASE_CSV}",
    "blank rows": BASE_CSV.replace("\n", "\n\n  \n,,,\n"),
    "comment": BASE_CSV + "# the end, at last, of it, all\n",
    "last column empty": BASE_CSV.replace("\n", ",\n"),
    "unsorted and duplicated": "".join([HEADER, *ROWS[::-1], *ROWS]),
    "other names": BASE_CSV.replace("time,host", "@TimeStamp ,Host Name"),
    "pandas index": BASE_CSV.removeprefix("time"),
    "separate date and time columns": BASE_CSV.replace("time", "Date,Time").replace(" ", ","),
    "concatenated with BOMs": f"\ufeff{HEADER}{ROWS[0]}\ufeff{HEADER}{ROWS[1]}{ROWS[2]}",
    "title in Latin-1": f"Übersicht\n{BASE_CSV}".encode("latin-1"),
    "concatenated with other columns": f"{HEADER}{ROWS[0]}{ROWS[1]}mem,cpu,host,time\n8,-3,b,{T2}\n",
    "percent signs": BASE_CSV.replace("1.5", "1.5%").replace(",-3", ",\u22123 %"),
    "mixed times": BASE_CSV.replace(T1, "1706702460").replace(T2, "2024-01-31T13:02:00+01:00"),
    "long": "Instance,Metric,Time,Value\n"
    + "".join(f"{h},{name},{t},{v}\n" for t, h, *vs in RECORDS for name, v in zip(("cpu", "mem"), vs, strict=True)),
}


@pytest.mark.parametrize("name", VARIATIONS)
def test_read_csv_variation_equals_base(write_file, name):
    records = read(write_file(VARIATIONS[name]))
    assert records.schema == {"time": TIME_DTYPE, "host": pl.String, "cpu": pl.Float64, "mem": pl.Float64}
    assert records.rows() == RECORDS


@pytest.mark.parametrize("cell", ["", " ", '""', "NaN", "inf", "-Infinity", "N/A", "null", "-", "#DIV/0!", "1e999"])
def test_read_csv_parses_missing_value_as_null(write_file, cell):
    records = read(write_file(f"time,cpu,empty\n{T0},1,{cell}\n{T1},{cell},{cell}\n{T2},3,{cell}\n"))
    assert records.drop("time").rows() == [("localhost", 1, None), ("localhost", None, None), ("localhost", 3, None)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (f"{T2},c,high,1", "'high' in column 'cpu' is not a number"),
        (f"{T2},c,12 ms,1", "'12 ms' in column 'cpu' is not a number"),
        (f"{T2},c,\x1b[2J,1", r"'\x1b[2J' in column 'cpu'"),
        (f"{T2},c,1", "the header has 4 cells, but this row has 3"),
        (f"{T2},c,1,5,2", "row has 5"),
        (f"{T2},c,1,5,2\n{T2},d,1", "row has 5"),
        (f"{T2},c,1\n{T2},d,1,5,2", "row has 3"),
        (f'{T2},"c,1,2', "quote"),
        (f"{T2},,1,2", "no host"),
        (",c,1,2", "no time"),
        ("Total,c,1,2", "'Total' is not a time"),
        (f"{T2},caf\xe9,1,2", "not UTF-8"),
    ],
)
@pytest.mark.parametrize("blank_line", ["", "\n"])
def test_read_csv_reports_line_of_invalid_row(write_file, row, cause, blank_line):
    with pytest.raises(InputError, match=re.escape(cause)) as raised:
        read(write_file(f"Title\n{BASE_CSV}{blank_line}{row}\n".encode("latin-1")))
    assert raised.value.line == 6 + len(blank_line)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (HEADER, "contains no records"),
        ("a,b\n1,2\n", "no time column among 'a', 'b'"),
        ("".join(ROWS), "no time column"),
        (ROWS[0] + BASE_CSV, "above the header"),
        (f"time,cpu,cpu\n{T0},1,2\n", "2 columns are named 'cpu'"),
        (f"time,message\n{T0},hello\n", "no column contains numbers"),
        ("time,cpu\n45322.5,1\n", "spreadsheet"),
        (f"time\tcpu\n{T0}\t1,234\n", "decimal comma or a thousands comma"),
        (BASE_CSV.encode("utf-16")[:-1], "UTF-16 text is corrupt"),
    ],
)
def test_read_csv_rejects_unusable_file(write_file, content, cause):
    with pytest.raises(InputError, match=cause):
        read(write_file(content))


def test_read_csv_warns_about_text_column(write_file):
    path = write_file(BASE_CSV.replace("\n", ',"two\nlines, quoted"\n').replace('"two\nlines, quoted"', "status", 1))
    with pytest.warns(InputWarning, match="not metrics: 'status'"):
        assert read(path).rows() == RECORDS


def test_read_csv_uses_column_options(write_file):
    path = write_file(BASE_CSV.replace("time,host,cpu", "Seen,Box,time"))
    records = read(path, time_column="seen", host_column="box")
    assert (records.columns, records.rows()) == (["time", "host", "time_value", "mem"], RECORDS)
    with pytest.raises(InputError, match="no column is named 'rack'"):
        read(path, time_column="seen", host_column="rack")


def test_read_csv_keeps_host_names_as_text(write_file):
    assert read(write_file(f"host,time,cpu\n007,{T0},1\nNA,{T0},1\n"))["host"].to_list() == ["007", "NA"]


def test_read_csv_appends_labels_to_metric_name(write_file):
    long_path = write_file(f"time,device,metric,value\n{T0},sda,reads,1\n{T0},sdb,reads,2\n{T0},,load,3\n")
    wide_path = write_file(f"time,device,reads\n{T0},sda,1\n{T0},sdb,2\n", "wide.csv")
    disks = {"time": TIMES[0], "host": "a", 'reads{device="sda"}': 1, 'reads{device="sdb"}': 2}
    assert read(long_path, host="a").to_dicts() == [{**disks, "load": 3}]
    assert read(wide_path, host="a").to_dicts() == [disks]


def test_read_csv_parses_grafana_series_and_units(write_file):
    names = (f'"{{__name__=""used"", instance=""{host}"", job=""node""}}"' for host in "ab")
    path = write_file(f'"Time",{",".join(names)}\n{T0},512 MiB,2 kB\n{T1},1.5 GiB,0 B\n')
    assert read(path).select("host", "used").rows() == [("a", 2**29), ("a", 1.5 * 2**30), ("b", 2000), ("b", 0)]


def test_read_csv_converts_to_unit_in_column_name(write_file):
    assert read(write_file(f"time,wait_ms\n{T0},12 ms\n{T1},2 s\n"))["wait_ms"].to_list() == pytest.approx([12, 2000])
