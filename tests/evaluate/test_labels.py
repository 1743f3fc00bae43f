import pytest

from oddhost import InputError
from oddhost.evaluate import Label, read_labels
from tests.cli.recordings import get_time_at_minute

TIME_RANGE = "2026-03-02 01:00,2026-03-02 01:30"


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, encoding="utf-8", **options):
        (tmp_path / "labels.csv").write_text(text, encoding)
        return read_labels(tmp_path / "labels.csv", **options)

    return read_text


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (f"host,start,end,fault\na,{TIME_RANGE},cpu\n", {}),
        (f"Outages\n\nServer,Start Time,End Time,Fault,Notes\n a ,{TIME_RANGE},cpu,x\n,,,,\n", {"encoding": "utf-16"}),
        ("\ufeffhost;from;to;fault\r\na;02.03.2026 02:00;02.03.2026 02:30;cpu", {"timezone": "Europe/Berlin"}),
        ("fault\tend\tstart\ncpu\t2026-03-02T03:30:00+02:00\t1772413200\n", {"host": "a", "timezone": "Asia/Tokyo"}),
        ("box,start,end,fault\na,3/2/2026 1:00 AM,3/2/2026 1:30 AM,cpu\n", {"date_order": "mdy", "host_column": "box"}),
    ],
)
def test_read_labels_accepts_common_csv_variants(read_text, text, options):
    assert read_text(text, **options) == [Label("a", get_time_at_minute(60), get_time_at_minute(90), "cpu")]


@pytest.mark.parametrize(
    ("cell", "names"),
    [("a  b", ("a", "b")), ("CPU load; b", ("CPU load", "b")), ("a{x=1,y=2 3} b", ("a{x=1,y=2 3}", "b")), ("", ())],
)
def test_metric_names_are_split_outside_braces(read_text, cell, names):
    assert read_text(f'start,end,metrics\n{TIME_RANGE},"{cell}"\n')[0].metrics == names


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("2026-03-02 02:00,2026-03-02 01:00", "before it starts"),
        ("2026-03-02 02:00,soon", "is not a time"),
        ("2026-03-02 02:00,", "both a start and an end"),
        ("2026-03-02,2026-03-02", "no time of day"),
        ("03/04/2026 02:00,03/04/2026 03:00", "--date-order"),
        ("2026-10-25 01:00,2026-10-25 02:30", "occurred twice"),
    ],
)
def test_errors_name_file_and_line(read_text, row, cause):
    with pytest.raises(InputError, match=rf"labels\.csv:4: .*{cause}"):
        read_text(f"start,end\n{TIME_RANGE}\n\n{row}\n", timezone="Europe/Berlin")


@pytest.mark.parametrize("text", ["", "host,time\na,1\n", f"start,length\n{TIME_RANGE}\n"])
def test_missing_columns_are_rejected(read_text, text):
    with pytest.raises(InputError, match="end"):
        read_text(text)


def test_header_only_file_has_no_labels(read_text):
    assert read_text("start,end\n") == []
