from collections import Counter
from pathlib import Path

import polars as pl
import pytest

import oddhost
from oddhost.scan import ReaderOptions, parquet_dataset
from oddhost.scan.parquet_dataset import ParquetReader, ReadDiagnostics, find_parquet_files
from oddhost.scan.partitioning import HostSize, partition_hosts
from tests.network_isolation import run_isolated_tests
from tests.scan.isolated_ray_scan import DAY, FLEET, write_dataset


@pytest.mark.slow
def test_scan_on_ray_matches_local_scan():
    run_isolated_tests(Path(__file__).with_name("isolated_ray_scan.py"))


def test_read_takes_missing_host_from_partition_directory(tmp_path):
    records = pl.DataFrame({"time": [1_700_000_000], "load": [1.0]})
    frames_by_directory = {
        "host=web%2F1/day=1": records,
        "day=2/instance=db": records,
        "host=ignored": records.with_columns(host=pl.lit("own")),
        "host=__HIVE_DEFAULT_PARTITION__": records,
    }
    for directory, frame in frames_by_directory.items():
        frame.write_parquet(tmp_path / directory / "0.parquet", mkdir=True)
    assert oddhost.read(tmp_path, host="given")["host"].to_list() == ["db", "given", "own", "web/1"]


def test_partition_hosts_makes_small_partitions_without_shared_files():
    hosts = [HostSize(f"{index:02}", 10**7, 10, {index}) for index in range(64)]
    assert len(partition_hosts(hosts, worker_count=2)) == 32


@pytest.mark.parametrize("host_count", [100, 400, 6_400])
@pytest.mark.parametrize("bucket_count", [1, 64], ids=["by time", "by time and a hash of the host"])
def test_partition_hosts_bounds_file_reads_and_batch_size(host_count, bucket_count):
    hosts = [
        HostSize(f"{index:04}", 10**7, 518, {day * bucket_count + index % bucket_count for day in range(30)})
        for index in range(host_count)
    ]
    partitions = partition_hosts(hosts, worker_count=2)
    assert max(Counter(index for partition in partitions for index in partition.file_indices).values()) <= 2
    assert max(len(batch) for partition in partitions for batch in partition.batches) * 518 <= 25_000
    assert sorted(name for partition in partitions for name in partition.hosts) == [host.name for host in hosts]


def test_parquet_reader_reads_each_file_once_and_spills_to_anonymous_files(tmp_path, monkeypatch):
    files = find_parquet_files([str(write_dataset(tmp_path / "data", by=[DAY]))], ReaderOptions(), ReadDiagnostics())
    batches, opened_paths, read_tables = [["web-0"], ["web-1", "web-3"]], [], parquet_dataset.read_parquet_tables
    monkeypatch.setattr(
        parquet_dataset,
        "read_parquet_tables",
        lambda file, *rest: opened_paths.append(file.path) or read_tables(file, *rest),
    )
    monkeypatch.setattr("oddhost.sources.spill.MAX_BUFFER_BYTES", 100_000)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for hosts, frames in zip(batches, ParquetReader(files, ReaderOptions(), batches).read_batches(), strict=True):
        assert pl.concat(frames).sort("time", "host").equals(FLEET.filter(pl.col("host").is_in(hosts)))
        assert [path.name for path in tmp_path.iterdir()] == ["data"]
    assert opened_paths == [file.path for file in files.values()]
