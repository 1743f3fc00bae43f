import random
import tempfile
import warnings
from itertools import pairwise

import polars as pl
import pytest

from oddhost import InputError, InputWarning, read
from oddhost.sources import spill, stream, text
from oddhost.sources.tabular import parquet

START = 1_706_702_400


def write_random_file(rng, path):
    """Write a file of random shape, and return its values as (host, time, metric, value) in file order."""
    metrics = rng.sample("wxyz", rng.randint(1, 3))
    rows = [
        {"time": START + rng.randrange(400), "host": rng.choice("abc")}
        | {metric: rng.choice([None, 1.5, 1.5, 1.5, 2.0]) for metric in metrics}
        for _ in range(rng.randint(1, 200))
    ]
    if rng.random() < 0.5:
        rows.sort(key=lambda row: row["time"])
    frame = pl.DataFrame(rows, schema_overrides=dict.fromkeys(metrics, pl.Float64))
    if rng.random() < 0.5:
        frame = frame.unpivot(index=["time", "host"])
    rng.choice([frame.write_csv, frame.write_ndjson, frame.write_parquet])(path)
    return [(row["host"], row["time"], metric, row[metric]) for row in rows for metric in metrics]


@pytest.mark.parametrize("seed", range(20))
def test_read_and_stream_match_dictionary_reference(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(text, "BLOCK_BYTES", 1500)
    monkeypatch.setattr(parquet, "MAX_CELLS_PER_TABLE", 200)
    monkeypatch.setattr(spill, "MAX_BUFFER_BYTES", 3000)
    monkeypatch.setattr(spill, "MIN_HOSTS_PER_GROUP", 1)
    values = [value for number in range(rng.randint(1, 4)) for value in write_random_file(rng, tmp_path / str(number))]
    expected, conflict_count = {}, 0
    for host, time, metric, value in values:
        record = expected.setdefault((host, time), {})
        conflict_count += value is not None and record.setdefault(metric, value) != value
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        records = read(tmp_path)
        with stream(tmp_path) as recording:
            streamed = pl.concat(list(recording.group_by_group() if seed % 2 else recording), how="diagonal")
    actual = [
        ((row.pop("host"), row.pop("time").timestamp()), {name: value for name, value in row.items() if value})
        for row in records.to_dicts()
    ]
    assert actual == sorted(expected.items())
    assert streamed[records.columns].sort("host", maintain_order=True).equals(records)
    assert sum(int(str(warning.message).split()[1]) for warning in caught) == 2 * conflict_count


def test_read_merges_files_without_host_into_one_host(write_file):
    paths = [
        write_file(f"time,{content}\n", str(n))
        for n, content in enumerate(["cpu\n20,2", "cpu\n10,1", "mem,cpu\n20,5,2"])
    ]
    assert read(paths).drop("time").rows() == [("localhost", 1, None), ("localhost", 2, 5)]


def test_read_warns_about_conflict_with_both_values(write_file):
    with pytest.warns(InputWarning, match=r"b: 1 conflicting value .*'cpu' of 'localhost' at 2024.*: 1, then 2"):
        assert read(write_file(f"time,cpu\n{START},1", "a"), write_file(f"time,cpu\n{START},2", "b"))[
            "cpu"
        ].to_list() == [1]


def test_stream_resets_conflict_count_for_each_pass(write_file):
    paths = [write_file("time,cpu\n" + "".join(f"{START + n},{cpu}\n" for n in range(60)), str(cpu)) for cpu in (1, 2)]
    with stream(paths) as recording:
        for _ in range(2):
            with pytest.warns(InputWarning, match=": 60 conflicting values"):
                list(recording)


def test_read_rejects_file_with_many_conflicts(write_file):
    paths = [
        write_file("time,cpu\n" + "".join(f"{START + n},{cpu}\n" for n in range(500)), f"web{cpu}") for cpu in (1, 2)
    ]
    with pytest.raises(InputError, match="host column"):
        read(*paths)


@pytest.mark.parametrize("shuffled", [False, True])
def test_stream_yields_bounded_frames_and_removes_temporary_files(write_file, tmp_path, monkeypatch, shuffled):
    rows = [f"{START + n},{host},{n}\n" for host in "ab" for n in range(20_000)]
    if shuffled:
        random.Random(0).shuffle(rows)
    path, calls = write_file("time,host,cpu\n" + "".join(rows)), []
    monkeypatch.setattr(text, "BLOCK_BYTES", 50_000)
    monkeypatch.setattr(spill, "MAX_BUFFER_BYTES", 200_000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with stream([path], progress=lambda *call: calls.append(call)) as recording:
        heights = [frame.height for frame in recording]
        assert recording.total == sum(heights) == 40_000
    assert max(heights) < 15_000
    assert len(calls) > 10
    assert calls == sorted(calls)
    assert calls[-1] == (path.stat().st_size,) * 2
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("in_one_file", [False, True])
def test_group_by_group_loads_each_segment_about_once(write_file, monkeypatch, in_one_file):
    texts = ["".join(f"{START + n},h{host},{n}\n" for n in range(600)) for host in range(64)]
    paths = [
        write_file(f"time,host,cpu\n{rows}", str(n))
        for n, rows in enumerate(["".join(texts)] if in_one_file else texts)
    ]
    monkeypatch.setattr(text, "BLOCK_BYTES", 10_000)
    monkeypatch.setattr(spill, "MAX_BUFFER_BYTES", 100_000)
    load_segment, loaded = spill._load_segment, []
    monkeypatch.setattr(
        spill,
        "_load_segment",
        lambda file, segment, *time_range: loaded.append(segment) or load_segment(file, segment, *time_range),
    )
    with stream(paths) as recording:
        frames = list(recording.group_by_group())
        assert len(loaded) < 1.5 * len(set(loaded))
        frames_by_time = list(recording)
    assert max(frame["host"].n_unique() for frame in frames) < 20
    assert pl.concat(frames).sort("host", maintain_order=True).equals(read(paths))
    assert all(earlier["time"].max() < later["time"].min() for earlier, later in pairwise(frames_by_time))


def test_group_by_group_omits_metrics_of_other_hosts(write_file, monkeypatch):
    rows = (f"{START + n},h{host},veth{host}-{part},{n}\n" for n in range(50) for host in range(40) for part in "ab")
    path = write_file("time,host,metric,value\n" + "".join(rows))
    monkeypatch.setattr(spill, "MAX_BUFFER_BYTES", 64_000)
    with stream(path) as recording:
        frames = list(recording.group_by_group())
    assert sum(frame.height * (frame.width - 2) for frame in frames) <= 8 * 4_000
    expected = read(path)
    assert pl.concat(frames, how="diagonal")[expected.columns].sort("host", maintain_order=True).equals(expected)
