import polars as pl
import pytest

from oddhost import InputError, read

pytestmark = pytest.mark.filterwarnings("error")

LONG_TABLE = pl.DataFrame(
    [(1_706_702_400, "2024-01-31", host, metric, "sda", 0) for host in ("db:9100", "007", "é") for metric in "rw"],
    schema=["time", "day", "host", "metric", "device", "core"],
    orient="row",
).with_columns(value=pl.row_index() + 0.5)


@pytest.mark.parametrize("writer", ["write_parquet", "write_csv", "write_ndjson"])
@pytest.mark.parametrize("keys", ["host", "day host", "host metric", "metric device day"])
def test_read_takes_columns_from_partition_directories(tmp_path, writer, keys):
    LONG_TABLE.drop("day").write_parquet(tmp_path / "whole")
    for cells, part in LONG_TABLE.partition_by(keys.split(), as_dict=True, include_key=False).items():
        directory_names = (f"{key}={cell.replace(':', '%3A')}" for key, cell in zip(keys.split(), cells, strict=True))
        (directory := tmp_path.joinpath("parts", *directory_names)).mkdir(parents=True)
        getattr(part.drop("day", strict=False), writer)(directory / "data")
    assert read(tmp_path / "parts").equals(read(tmp_path / "whole"))


def test_read_prefers_host_column_to_partition_and_skips_blank_rows(write_file, tmp_path):
    write_file("time,host,cpu\n1706702400,own,1\n", "host=a/data")
    write_file("time,cpu\n1706702400,2\n,\n", "host=b/data")
    assert read(tmp_path).drop("time").rows() == [("b", 2), ("own", 1)]


def test_read_skips_sidecar_files(write_file, tmp_path):
    for name in ("_SUCCESS", "_metadata", "_common_metadata", "host=a/.data.crc"):
        write_file(b"PAR1 and no records", name)
    write_file("time,cpu\n1706702400,2\n", "host=a/data")
    assert read(tmp_path).drop("time").rows() == [("a", 2)]


def test_read_rejects_table_without_metrics(write_file):
    with pytest.raises(InputError, match="no column contains numbers"):
        read(write_file("time,host\n1706702400,a\n"))
