from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import polars as pl
import pytest

from oddhost import InputError, OddhostError, read
from oddhost.sources.timestamps import parse_time
from oddhost.sources.timezones import convert_to_utc

EXPECTED_TIME = datetime(2024, 1, 31, 13, 5, tzinfo=UTC)
TIME_FORMATS = """2024-01-31T13:05:00Z|2024-01-31 13:05:00|2024-01-31 13:05|2024-01-31T13:05:00.000000000Z
2024-01-31T18:35:00+05:30|2024-01-31T08:05:00-0500|2024-01-31 14:05:00+01|2024-01-31 13:05:00 UTC
2024-01-31 14:05:00 +0100 CET|2024-01-31 13:05:00,000|2024/01/31 13:05:00|31/01/2024 13:05|1/31/2024 1:05:00 PM
1/31/24, 1:05 pm|31.01.2024 13:05:00|31 Jan 2024 13:05|31-Jan-24 13:05|January 31, 2024 @ 13:05:00.000
Wed, 31 Jan 2024 13:05:00 GMT|Wed Jan 31 13:05:00 UTC 2024|31/Jan/2024:14:05:00 +0100|20240131T130500Z|20240131130500
202401311305|1706706300|1706706300.0|1706706300000|1706706300000000|1706706300000000000|1.7067063e9| 1706706300 """


@pytest.mark.parametrize("text", TIME_FORMATS.replace("\n", "|").split("|"))
def test_parse_time_accepts_format(text):
    assert parse_time(text) == EXPECTED_TIME


@pytest.mark.parametrize(
    "text", ["", "soon", "13:05", "2024-02-30 10:00:00", "2024-01-31 13:05 CET", "24-01-31 10:00", "-5", "1e30", "nan"]
)
def test_parse_time_rejects_invalid_text(text):
    with pytest.raises(OddhostError):
        parse_time(text)


def test_parse_time_applies_timezone_only_to_naive_times():
    assert parse_time("2024-01-31 14:05", "Europe/Berlin") == EXPECTED_TIME
    assert parse_time("2024-01-31 13:05Z", "Europe/Berlin") == EXPECTED_TIME
    assert parse_time("1706706300", "Europe/Berlin") == EXPECTED_TIME
    with pytest.raises(OddhostError, match="unknown time zone"):
        parse_time("2024-01-31", "Europe/Atlantis")


@pytest.mark.usefixtures("chunk_size")
def test_read_infers_date_order_from_later_chunk(write_file):
    path = write_file("time,cpu\n" + "".join(f"{day:02}/03/2024 10:00,1\n" for day in range(1, 14)))
    assert read(path)["time"].dt.month().to_list() == [3] * 13


def test_read_requires_date_order_for_ambiguous_date(write_file):
    path = write_file("time,cpu\n01/02/2024 10:00,1\n")
    with pytest.raises(InputError, match=r"m.csv:2: .*--date-order"):
        read(path)
    assert [read(path, date_order=order)["time"][0].month for order in ("dmy", "mdy")] == [2, 1]


def make_dst_end_times(interval_minutes, zone="Europe/Berlin", start=datetime(2024, 10, 26, 22, tzinfo=UTC)):
    """Return six hours around the end of daylight saving time, as UTC and as naive local times."""
    times = [start + timedelta(minutes=minute) for minute in range(0, 360, interval_minutes)]
    return times, [time.astimezone(ZoneInfo(zone)).replace(tzinfo=None) for time in times]


@pytest.mark.parametrize("interval_minutes", [1, 10, 40, 60])
@pytest.mark.parametrize(
    "arrange",
    [list, lambda rows: rows[::-1], lambda rows: rows * 3, lambda rows: [row for row in rows for _ in range(4)]],
    ids=["ascending", "descending", "sections", "several rows per time"],
)
def test_convert_to_utc_resolves_repeated_hour(interval_minutes, arrange):
    times, local_times = map(arrange, make_dst_end_times(interval_minutes))
    assert convert_to_utc(pl.Series(local_times), "Europe/Berlin").to_list() == times


@pytest.mark.parametrize("part", [slice(0, 16), slice(20, None)], ids=["ends in the first", "starts in the second"])
def test_convert_to_utc_resolves_single_occurrence_of_repeated_hour(part):
    times, local_times = make_dst_end_times(10)
    assert convert_to_utc(pl.Series(local_times[part]), "Europe/Berlin").to_list() == times[part]


@pytest.mark.usefixtures("chunk_size")
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("header", ["time,host,cpu", "time,metric,value"])
def test_read_resolves_repeated_hour_per_series(write_file, step, header):
    times, local_times = make_dst_end_times(20)
    rows = [f"{local_time},{name},{index}" for name in "ab" for index, local_time in enumerate(local_times)]
    records = read(write_file("\n".join([header, *rows[::step]])), timezone="Europe/Berlin")
    assert set(records.select("time", pl.last()).rows()) == {(time, index) for index, time in enumerate(times)}


def test_read_rejects_nonexistent_local_time(write_file):
    with pytest.raises(InputError, match=r"m.csv:3: .*never occurred"):
        read(write_file("time,cpu\n2024-03-31 01:30,1\n2024-03-31 02:30,1\n"), timezone="Europe/Berlin")


def test_read_accepts_small_epoch_times_only_if_all_are_small(write_file):
    assert read(write_file("time,cpu\n0,1\n60,2\n"))["time"].dt.epoch("s").to_list() == [0, 60]
    with pytest.raises(InputError, match=":3: '17067' is not a time"):
        read(write_file("time,cpu\n1706702400,1\n17067,2\n"))


@pytest.mark.parametrize(("timezone", "text"), [("+01:00", "2024-01-31 14:05"), ("utc", "2024-01-31 13:05")])
def test_parse_time_accepts_fixed_offset_as_timezone(timezone, text):
    assert parse_time(text, timezone) == EXPECTED_TIME


@pytest.mark.parametrize("timezone", ["+25:00", "Factory"])
def test_parse_time_rejects_timezone_unknown_to_polars(timezone):
    with pytest.raises(OddhostError, match="unknown time zone"):
        parse_time("2024-01-31 13:05", timezone)
