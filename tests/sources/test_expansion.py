"""Small files that expand to gigabytes, read in a process with a memory limit."""

import base64
import bz2
import json
import lzma
import os
import re
import subprocess
import sys

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from oddhost import InputError, read
from oddhost.scan import ReaderOptions
from oddhost.scan.parquet_dataset import ParquetReader
from oddhost.sources.files import InputFile
from oddhost.sources.tabular import parquet_probe

START = 1_706_702_400
MEGABYTE_TEXT = "x" * (1 << 20)
READ_SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_DATA, (1500 << 20, 1500 << 20))
from oddhost import InputError
from oddhost.sources import stream
try:
    with stream(sys.argv[1]) as recording:
        print(sum(frame.height for frame in recording.group_by_group()), "records")
except InputError as error:
    print(error)
"""


def stream_with_memory_limit(path):
    environment = os.environ | {"POLARS_MAX_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", READ_SCRIPT, path]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120, check=False)
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


def write_table(path, row_count, *, group_count=1, options=None, **columns):
    """Write `group_count` equal row groups, with consecutive times unless `columns` has others."""
    table = pa.table({"time": np.arange(START, START + row_count), "cpu": np.zeros(row_count)} | columns)
    encodings = {"time": "DELTA_BINARY_PACKED"} | (options or {}).get("column_encoding", {})
    defaults = {
        "compression": "zstd",
        "use_dictionary": [name for name in table.column_names if name not in encodings],
        "max_rows_per_page": 1 << 30,
        "write_statistics": False,
        "store_schema": False,
    }
    with pq.ParquetWriter(path, table.schema, **defaults | (options or {}) | {"column_encoding": encodings}) as writer:
        for _ in range(group_count):
            writer.write_table(table, row_group_size=row_count)


def repeat_text(text, row_count):
    return pa.DictionaryArray.from_arrays(np.zeros(row_count, np.int32), [text])


def repeat_list(length, row_count):
    return pa.ListArray.from_arrays(np.arange(row_count + 1) * length, np.zeros(row_count * length, np.int8))


def write_prefix_encoded_strings(path):
    views = pl.repeat(MEGABYTE_TEXT, 2000, eager=True).to_arrow(compat_level=pl.CompatLevel.newest())
    options = {"column_encoding": {"note": "DELTA_BYTE_ARRAY"}, "data_page_size": 1 << 30, "write_batch_size": 16}
    write_table(path, 2000, note=views, options=options)


def write_wrong_delta_count(path, encoding, value_type):
    """Write a page whose content, unlike its header, declares 2**30 values of zero bits each."""
    values = [value_type(index**5) for index in range(40)]
    write_table(path, 40, note=values, options={"column_encoding": {"note": encoding}, "compression": "none"})
    data, count = bytearray(path.read_bytes()), b"\x80\x80\x80\x80\x04"
    offset = list(re.finditer(rb"\x80[\x01\x02]\x04\x28", data))[-1].start()  # block size, 4 miniblocks, 40 values
    header = count + b"\x04" + count + bytes(6)
    data[offset : offset + len(header)] = header
    path.write_bytes(data)


def write_null_arrays(path):
    """Write null lists under an Arrow schema that declares them as arrays of 100 million numbers."""
    other_path, row_count = path.with_name("schema"), 1000
    write_table(other_path, 1, io=pa.array([None], pa.struct({"all": pa.list_(pa.int64())})))
    schema = pq.read_schema(other_path)
    declared = schema.set(2, pa.field("io", pa.struct({"all": pa.list_(pa.int64(), 10**8)})))
    table = pa.table([np.arange(row_count), np.zeros(row_count), pa.nulls(row_count, schema[2].type)], schema=schema)
    with pq.ParquetWriter(path, schema, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"ARROW:schema": base64.b64encode(declared.serialize())})


def write_deep_schema(path):
    values = pa.array([1])
    for _ in range(60):
        values = pa.StructArray.from_arrays([values], ["a"])
    write_table(path, 1, deep=values)


PARQUET_CASES = {
    "rows": (lambda path: write_table(path, 2_000_000, group_count=30), "60,000,000 rows"),
    "columns": (
        lambda path: write_table(
            path, 2_000_000, **dict.fromkeys(map(str, range(100)), pa.nulls(2_000_000, pa.int8()))
        ),
        "bytes of values",
    ),
    "struct fields": (
        lambda path: write_table(path, 1, io=pa.array([dict.fromkeys(map(str, range(10_001)), 1)])),
        "10,000 columns",
    ),
    "strings": (lambda path: write_table(path, 100_000, host=repeat_text(MEGABYTE_TEXT, 100_000)), "bytes of text"),
    "categories": (
        lambda path: write_table(
            path, 100_000, note=repeat_text(MEGABYTE_TEXT, 100_000), options={"store_schema": True}
        ),
        "bytes of text",
    ),
    "bytes": (
        lambda path: write_table(path, 100_000, note=repeat_text(MEGABYTE_TEXT.encode(), 100_000)),
        "bytes of text",
    ),
    "prefix encoding": (write_prefix_encoded_strings, "delta-encoded columns"),
    "wrong count of strings": (lambda path: write_wrong_delta_count(path, "DELTA_LENGTH_BYTE_ARRAY", str), "corrupt"),
    "wrong count of integers": (lambda path: write_wrong_delta_count(path, "DELTA_BINARY_PACKED", int), "corrupt"),
    "lists": (lambda path: write_table(path, 10, group_count=20, tags=repeat_list(10**6, 10)), "10 records"),
    "lists in a struct": (
        lambda path: write_table(path, 10, io=pa.StructArray.from_arrays([repeat_list(10**6, 10)], ["all"])),
        "10,000,000 list elements",
    ),
    "null arrays": (write_null_arrays, "bytes of values"),
    "deep schema": (write_deep_schema, "levels deep"),
    "hosts": (
        lambda path: write_table(
            path, 3_000_000, host=np.arange(3_000_000), options={"column_encoding": {"host": "DELTA_BINARY_PACKED"}}
        ),
        "names of hosts and metrics",
    ),
    "one repeated row": (lambda path: write_table(path, 3_900_000, time=np.full(3_900_000, START)), "1 records"),
}


@pytest.mark.parametrize("case", PARQUET_CASES)
def test_stream_parquet_stays_within_memory_limit(tmp_path, case):
    write_file, expected = PARQUET_CASES[case]
    write_file(tmp_path / "data")
    assert expected in stream_with_memory_limit(tmp_path / "data")


def test_parquet_limits_apply_to_size_before_outer_decompression(tmp_path):
    write_table(tmp_path / "data", 5_000_000, options={"compression": "none", "use_dictionary": False})
    (tmp_path / "data.bz2").write_bytes(bz2.compress((tmp_path / "data").read_bytes()))
    assert "5,000,000 rows" in stream_with_memory_limit(tmp_path / "data.bz2")


@pytest.mark.parametrize("case", ["rows", "strings", "hosts"])
def test_ray_worker_checks_limits_before_measuring_hosts(tmp_path, case):
    write_file, expected = PARQUET_CASES[case]
    write_file(path := tmp_path / "data")
    with pytest.raises(InputError, match=expected):
        ParquetReader({0: InputFile(path, "data", path.stat().st_size)}, ReaderOptions()).measure_files()


def encode_integer(value):
    """Encode a non-negative Thrift integer in five bytes, so that a replacement moves no offset."""
    return bytes((2 * value >> shift) & 127 | (128 if shift < 28 else 0) for shift in range(0, 35, 7))


@pytest.mark.parametrize("occurrence", range(5), ids=["file", "time chunk", "cpu chunk", "row group", "all"])
@pytest.mark.parametrize("declared_count", [1, 2**31 - 1])
def test_read_rejects_footer_with_wrong_row_count(tmp_path, occurrence, declared_count):
    write_table(path := tmp_path / "data", 777)
    data = path.read_bytes()
    footer_offset = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    footer, *parts = data[footer_offset:-8].split(stored_count := b"\x16\x92\x0c")  # the next field: 777 as an i64
    assert len(parts) == 4
    for index, part in enumerate(parts):
        footer += (b"\x16" + encode_integer(declared_count) if occurrence in (index, 4) else stored_count) + part
    path.write_bytes(data[:footer_offset] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    with pytest.raises(InputError, match=r"corrupt.*declares"):
        read(path)


@pytest.mark.parametrize("writer", ["polars", "pyarrow", "delta"])
def test_read_accepts_month_of_idle_host(tmp_path, writer):
    row_count, path = 30 * 1440, tmp_path / "data"
    columns = dict.fromkeys((f"errors{index}" for index in range(800)), np.zeros(row_count))
    records = pl.DataFrame({"time": START + 60 * np.arange(row_count), "host": "web-1"} | columns)
    if writer == "delta":
        write_table(path, row_count, **columns)
    else:
        records.write_parquet(path, use_pyarrow=writer == "pyarrow")
    assert path.stat().st_size * 500 < records.estimated_size()
    assert stream_with_memory_limit(path) == f"{row_count} records\n"


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_read_accepts_prefix_encoded_names(tmp_path, version):
    hosts = [f"web-{index % 97}-{index % 2}.example.com" for index in range(100_000)]
    options = {"column_encoding": {"host": "DELTA_BYTE_ARRAY"}, "data_page_version": version}
    write_table(tmp_path / "data", len(hosts), host=hosts, options=options)
    assert read(tmp_path / "data").sort("time")["host"].to_list() == hosts


def test_read_reuses_child_process_and_replaces_dead_one(tmp_path):
    write_table(path := tmp_path / "data", 3)
    read(path)
    (child,) = parquet_probe._idle_children
    read(path)
    assert parquet_probe._idle_children == [child]
    child.kill()
    assert read(path).height == 3


MANY_KEYS = dict.fromkeys(map(str, range(9000)), 1)
SADF_HEADER = "# hostname;interval;timestamp;proc/s;cswch/s\n"
TEXT_CASES = {
    "JSON keys": (
        lambda: json.dumps({"time": START} | MANY_KEYS) + f'\n{{"time":{START},"a":1}}' * 100_000,
        "1 records",
    ),
    "JSON list": (
        lambda: json.dumps({"time": START, "cpu": 1, "tags": [MANY_KEYS] + [{}] * 200_000}),
        "1 records",
    ),
    "CSV unnamed columns": (lambda: "time,cpu" + "," * 9000 + f"\n{START},1" * 100_000, "1 records"),
    "CSV column name": (lambda: f"time,device,{'x' * 100_000}" + f"\n{START},a,1" * 100_000, "the limit is 4,096"),
    "CSV repeated row": (lambda: "time,cpu" + "\n1,1" * 20_000_000, "1 records"),
    "sysstat lines": (lambda: SADF_HEADER + "x\n" * 30_000_000, "bytes of sysstat data"),
}


@pytest.mark.parametrize("case", TEXT_CASES)
def test_stream_text_stays_within_memory_limit(write_file, case):
    make_text, expected = TEXT_CASES[case]
    assert expected in stream_with_memory_limit(write_file(lzma.compress(make_text().encode(), preset=0)))
