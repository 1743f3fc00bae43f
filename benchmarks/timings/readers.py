"""Time `oddhost.read` on each format, against a tool that only parses or exports it. Polars leaves times as text."""

import lzma
import os
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import oddhost
from benchmarks.generated import generate_records
from benchmarks.timings.measurement import CaseResult, time_fastest_run

SIZES = (1, 12, 120)
_HOST_COUNT, _METRIC_COUNT, _RECORDS_PER_SIZE, _SAMPLES_PER_SIZE = 7, 29, 170, 120
_RECORDING_PATH = Path(__file__).parents[2] / "tests/sources/sysstat/memory-fault.sa.xz"
_FIRST_SECOND, _RECORDED_SAMPLE_COUNT = 1_799_059_850, 360

_TABLE_CASES = {
    "read CSV": ("wide.csv", pl.DataFrame.write_csv, pl.read_csv),
    "read long CSV": (
        "long.csv",
        lambda frame, path: frame.unpivot(index=["time", "host"], variable_name="metric").sort("time").write_csv(path),
        pl.read_csv,
    ),
    "read JSON Lines": ("records.jsonl", pl.DataFrame.write_ndjson, pl.read_ndjson),
    "read Parquet": ("records.parquet", pl.DataFrame.write_parquet, pl.read_parquet),
}
_SADF_COMMAND = ["sadf", "-d", "sa04", "--", "-A"]
_SYSSTAT_CASES = {
    "read sa binary": _SADF_COMMAND,
    "read sadf text": _SADF_COMMAND,
    "read sar text": ["sar", "-A", "-f", "sa04"],
}
_DIRECTORY_CASE = "read a directory of sa files"
CASES = [*_TABLE_CASES, *_SYSSTAT_CASES, _DIRECTORY_CASE]


def generate_binary_recording(sample_count: int, first_sample: int = 0) -> bytes:
    """Repeat the samples of a real sa file. Each starts with its uptime in centiseconds and its time in seconds."""
    data = lzma.decompress(_RECORDING_PATH.read_bytes())
    first_offset, second_offset = (data.index((_FIRST_SECOND + n).to_bytes(8, "little")) - 8 for n in range(2))
    recorded = np.frombuffer(
        data, np.uint8, _RECORDED_SAMPLE_COUNT * (second_offset - first_offset), first_offset
    ).reshape(_RECORDED_SAMPLE_COUNT, -1)
    indices = np.arange(first_sample, first_sample + sample_count)
    rows, seconds = recorded[indices % _RECORDED_SAMPLE_COUNT], _FIRST_SECOND + indices
    rows[:, :16] = np.column_stack([10**6 + 100 * indices, seconds]).astype("<u8").view(np.uint8)
    rows[:, 21:24] = np.column_stack([seconds // 3600 % 24, seconds // 60 % 60, seconds % 60])
    return data[:first_offset] + rows.tobytes()


def _run_export(command: list[str], path: Path) -> None:
    with path.open("wb") as file:
        environment = os.environ | {"LC_ALL": "C", "TZ": "UTC"}
        subprocess.run(command, stdout=file, cwd=path.parent, env=environment, check=True)


def _export_directory(directory: Path) -> None:
    for path in sorted(directory.iterdir()):
        _run_export([part.replace("sa04", str(path)) for part in _SADF_COMMAND], directory.parent / "export.txt")


def measure_cases(case_names: list[str], size: int, directory: Path) -> Iterator[tuple[str, CaseResult]]:
    """Yield the name and the result of each case in `case_names`, with input files in `directory`."""
    frame = generate_records(_HOST_COUNT, _METRIC_COUNT, size * _RECORDS_PER_SIZE, 45).with_columns(
        pl.col(pl.Float64).round(4)
    )
    (directory / "sa04").write_bytes(generate_binary_recording(size * _SAMPLES_PER_SIZE))
    for name in case_names:
        if name in _TABLE_CASES:
            file, write, parse = _TABLE_CASES[name]
            write(frame, path := directory / file)
            peer = "Polars", time_fastest_run(partial(parse, path))
        elif name == _DIRECTORY_CASE:
            (path := directory / "sysstat").mkdir()
            for day in range(size):
                (path / f"sa{day:08}").write_bytes(
                    generate_binary_recording(_SAMPLES_PER_SIZE, day * _SAMPLES_PER_SIZE)
                )
            peer = "sadf writing them", time_fastest_run(partial(_export_directory, path))
        else:
            path = directory / "export.txt"
            peer = (
                f"{_SYSSTAT_CASES[name][0]} writing it",
                time_fastest_run(partial(_run_export, _SYSSTAT_CASES[name], path)),
            )
            path = directory / "sa04" if name == "read sa binary" else path
        if size == SIZES[0]:
            oddhost.read(path)  # exclude the imports from the timing
        shapes = []
        timing = time_fastest_run(lambda path=path, shapes=shapes: shapes.append(oddhost.read(path).shape))
        record_count, column_count = shapes[0]
        megabytes = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path])) / 1e6
        yield name, CaseResult(f"{record_count:,} records x {column_count - 2}, {megabytes:.1f} MB", timing, *peer)
