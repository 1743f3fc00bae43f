from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import oddhost
from oddhost.agent.recorder import FileRecorder
from oddhost.core.errors import InputError
from tests.agent.support import limit_file_size, make_record

FILE_NAMES = ["rec", "rec.jsonl", "rec.csv", "rec.TSV", "rec.parquet", "rec.csv.gz"]
AWKWARD_METRIC_NAMES = ["net[eth0].rxkB/s", 'vm[a,"b"; c].%cpu', "vm[größe\t|].kbrss", "disk[sdb].tps"]


def write_records(path, *records):
    with closing(FileRecorder(path)) as recorder:
        for record in records:
            recorder.add_record(record)


def read_metrics(path):
    rows = oddhost.read(path).drop("time", "host").to_dicts()
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


@given(
    name=st.sampled_from(FILE_NAMES),
    runs=st.lists(
        st.lists(st.dictionaries(st.sampled_from(AWKWARD_METRIC_NAMES), st.integers(0, 10**9)), min_size=1, max_size=4),
        min_size=1,
        max_size=3,
    ),
)
def test_recorder_handles_changing_metrics_within_and_between_runs(tmp_path_factory, name, runs):
    path, written = tmp_path_factory.mktemp("runs") / name, []
    for run in runs:
        records = [
            make_record(index, **{metric: value / 100 for metric, value in metrics.items()})
            for index, metrics in enumerate(run, len(written))
        ]
        write_records(path, *records)
        written += records
    assert read_metrics(path) == [record.metrics for record in written]


@pytest.mark.parametrize("name", ["rec.jsonl", "rec.csv"])
def test_recorder_resumes_file_truncated_at_any_offset(tmp_path, name):
    path = tmp_path / name
    write_records(path, make_record(11), make_record(12))
    content = path.read_bytes()
    for size in [0, *range(content.index(b"%user") + 7, len(content), 2)]:
        path.write_bytes(content[:size])
        write_records(path, make_record(13))
        kept_count = max(content[:size].count(b"\n") - name.endswith("csv"), 0)
        assert [row["cpu.%user"] for row in read_metrics(path)] == [*[11, 12][:kept_count], 13]


@pytest.mark.parametrize("name", ["rec", "rec.csv"])
@pytest.mark.parametrize(
    "content", ["notes", "time,host,disk.reads\n1,a,2", '{"time":"1Z","host":"a","tps":1}', "PAR1\0"]
)
def test_recorder_rejects_foreign_file_without_changing_it(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match="not one of the agent's recordings"):
        FileRecorder(tmp_path / name)
    assert (tmp_path / name).read_text() == content


@pytest.mark.parametrize("name", ["rec", "rec.csv"])
def test_recorder_resumes_file_without_cpu_metrics(tmp_path, name):
    for index in (1, 2):
        write_records(tmp_path / name, replace(make_record(index), metrics={"disk[sda].tps": index}))
    assert read_metrics(tmp_path / name) == [{"disk[sda].tps": 1}, {"disk[sda].tps": 2}]


def test_recorder_locks_file(tmp_path):
    with closing(FileRecorder(tmp_path / "rec")), pytest.raises(InputError, match="another agent"):
        FileRecorder(tmp_path / "rec")


def test_recorder_repeats_header_after_truncation(tmp_path):
    with closing(FileRecorder(tmp_path / "rec.csv")) as recorder:
        recorder.add_record(make_record(1))
        (tmp_path / "rec.csv").write_text("")
        recorder.add_record(make_record(2))
    assert read_metrics(tmp_path / "rec.csv") == [{"cpu.%user": 2}]


def test_recorder_leaves_readable_file_when_disk_is_full(tmp_path):
    with closing(FileRecorder(tmp_path / "rec")) as recorder:
        recorder.add_record(make_record(1))
        with pytest.raises(InputError, match="too large"), limit_file_size(100):
            recorder.add_record(make_record(2))
    assert read_metrics(tmp_path / "rec") == [{"cpu.%user": 1}]
