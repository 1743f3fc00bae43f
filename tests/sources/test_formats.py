import bz2
import gzip
import io
import json
import lzma
import random
import sys
from datetime import UTC, datetime
from decimal import Decimal

import polars as pl
import pytest

from oddhost import InputError, InputWarning, read
from oddhost.sources import limits, text

NOON = datetime(2024, 1, 31, 12, tzinfo=UTC)
CSV = b"time,cpu\n1706702400,1.5\n"
LINE = '{"time": 1706702400, "host": "a", "cpu": 1.5}\n'


@pytest.mark.parametrize("codec", [gzip, bz2, lzma])
def test_read_detects_compression_from_content(write_file, codec):
    compressed = codec.compress(CSV)
    assert read(write_file(compressed, "data")).rows() == [(NOON, "localhost", 1.5)]
    with pytest.raises(InputError, match="truncated"):
        read(write_file(compressed[:-9]))


def test_read_accepts_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CSV))))
    assert read("-", host="a").rows() == [(NOON, "a", 1.5)]


def test_read_parquet_converts_column_types(tmp_path):
    times = pl.Series([NOON]).cast(pl.Datetime("ns", "Asia/Tokyo"))
    columns = {"seen": times, "Node": 7, "n": Decimal("1.5"), "up": True, "io": [{"reads": 2}], "tags": [[1]]}
    pl.DataFrame(columns).write_parquet(tmp_path / "[a]*")
    with pytest.warns(InputWarning, match="'tags'"):
        records = read(tmp_path / "[a]*", timezone="Europe/Berlin")
    assert records.to_dicts() == [{"time": NOON, "host": "7", "n": 1.5, "up": 1, "io.reads": 2}]


def test_read_parquet_reports_invalid_row_and_corrupt_file(tmp_path, write_file):
    pl.DataFrame({"time": [NOON, None], "cpu": 1}).write_parquet(tmp_path / "p")
    with pytest.raises(InputError, match=r"row 2: .*no time"):
        read(tmp_path / "p")
    with pytest.raises(InputError, match="corrupt"):
        read(write_file((tmp_path / "p").read_bytes()[:-20]))


@pytest.mark.usefixtures("chunk_size")
@pytest.mark.parametrize("blank_line", ["", "\n"])
@pytest.mark.parametrize(("cpu", "value"), [("NaN", None), ('"2"', 2), ("null", None), (2**64, 2**64), ("true", 1)])
def test_read_json_accepts_changing_keys_and_types(write_file, blank_line, cpu, value):
    path = write_file(
        f'{LINE}{blank_line}{{"io": {{"reads": 3}}, "cpu": {cpu}, "host": "b", "time": "2024-01-31T12:00:00Z"}}'
    )
    records = read(path)
    assert records.width == 4
    assert records.select("time", "host", "cpu", "io.reads").rows() == [(NOON, "a", 1.5, None), (NOON, "b", value, 3)]


@pytest.mark.usefixtures("chunk_size")
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (LINE[:20], "not valid JSON"),
        (LINE.strip() * 2, "not valid JSON"),
        ("[1]", "not a JSON object"),
        (LINE.replace("1.5", '"high"'), "'high' in column 'cpu'"),
        (LINE.replace("1.5", "[1]"), "in column 'cpu'"),
        ('{"host": "a", "cpu": 1}', "no time"),
        ('{"time": 1706702400, "cpu": 1}', "no host"),
        pytest.param('{"a":' * 100_000 + "1" + "}" * 100_000, "nested more than 16", id="deep"),
    ],
)
def test_read_json_reports_line_of_invalid_object(write_file, line, cause):
    with pytest.raises(InputError, match=f":3: .*{cause}"):
        read(write_file(LINE * 2 + line))


def test_read_json_ignores_brackets_in_strings(write_file):
    assert read(write_file(LINE.replace('"a"', '"\\"' + "[" * 40 + '"')))["host"][0] == '"' + "[" * 40


def test_read_enforces_size_limits(write_file, monkeypatch):
    indices = range(limits.MAX_COLUMNS + 1)
    monkeypatch.setattr(limits, "DECOMPRESSED_BYTES", limits.DECOMPRESSED_BYTES._replace(minimum=1 << 20))
    for content, cause in [
        ("time," + ",".join(f"m{n}" for n in indices), "10,000 columns"),
        ("time,metric,value\n" + "".join(f"{n},m{n},1\n" for n in indices), "100,000,000 cells.*sources.stream"),
        ("time,metric,value\n" + "".join(f"1,m{n},1\n" for n in indices), "10,001 metrics at .* is 10,000"),
        (json.dumps({"time": 1} | {f"m{n}": 1 for n in indices}), "10,000 columns"),
        (CSV + b"1" * (limits.MAX_LINE_LENGTH + 1), ":3: the line is longer"),
        (gzip.compress(CSV + b"\n" * (2 << 20)), "expands to more than 200"),
    ]:
        with pytest.raises(InputError, match=cause):
            read(write_file(content))


def test_read_directory_warns_about_skipped_files(write_file, tmp_path):
    for name, content in {"a/b/m": CSV, "README": "Our metrics.", "logo": b"\x89PNG\0", ".old": CSV}.items():
        write_file(content, name)
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    with pytest.warns(InputWarning, match="skipped") as warnings:
        assert read(tmp_path).height == 1
    assert len(warnings) == 3


def test_read_directory_rejects_corrupt_recording(write_file, tmp_path):
    write_file(CSV + b"1706702401,oops\n")
    with pytest.raises(InputError, match=r"m\.csv:3"):
        read(tmp_path)


def test_read_rejects_missing_file(tmp_path):
    with pytest.raises(InputError, match="gone: No such file"):
        read(tmp_path / "gone")


def test_read_json_keeps_key_that_first_occurs_late(write_file):
    path = write_file(LINE.replace("1.5", "1") * 200 + '{"time": 1706702400.5, "host": "a", "cpu": 2.5, "mem": 7}')
    assert read(path).select("cpu", "mem").rows() == [(1, None), (2.5, 7)]


def test_read_json_reports_invalid_first_line(write_file):
    with pytest.raises(InputError, match=":1: is not valid JSON"):
        read(write_file("// exported today\n" + LINE))


@pytest.mark.parametrize("nested", [False, True])
def test_read_json_preserves_key_order_of_large_objects(write_file, nested):
    names = [f"m{number}" for number in random.Random(0).sample(range(90), 90)]
    rows = [{"time": 1706702400 + row, **dict.fromkeys(names[:width], 1)} for row, width in enumerate([40, 90, 50])]
    rows[-1] |= {"disk": {"writes": 1, "reads": 2}} if nested else {}
    records = read(write_file("\n".join(map(json.dumps, rows))))
    assert records.columns[2:] == names + ["disk.writes", "disk.reads"] * nested


@pytest.mark.parametrize("length", [0, 1, 63, 64, 65, 1000])
def test_mask_outside_quotes_matches_quote_count(length):
    data = bytes(random.Random(length).choices(b'"abc', k=length))
    assert text.mask_outside_quotes(data).tolist() == [data[: end + 1].count(b'"') % 2 == 0 for end in range(length)]


@pytest.mark.parametrize("total", ["-1", "-1.0", "-1,00"])
def test_read_sadf_finds_total_row_with_spreadsheet_decimals(write_file, total):
    rows = (f"a;600;2024-01-31 12:00:00 UTC;{cpu};{user}\n" for cpu, user in [(total, 5), ("0.0", 9)])
    records = read(write_file("# hostname;interval;timestamp;CPU;%user\n" + "".join(rows)))
    assert records.drop("time", "host").to_dicts() == [{"cpu.%user": 5}]
