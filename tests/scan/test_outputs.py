import polars as pl
import pytest

from oddhost.scan.outputs import open_score_writer
from tests.cli.recordings import get_time_at_minute


@pytest.mark.parametrize(("name", "load"), [("s.csv", pl.read_csv), ("s.parquet", pl.read_parquet)])
def test_score_writer_preserves_order_across_parts(tmp_path, name, load):
    scores = pl.DataFrame(
        {"time": get_time_at_minute(0), "host": "a", "score": [n / 2 for n in range(120)], "alarm": False}
    )
    with open_score_writer(tmp_path / name) as write:
        for part in scores.iter_slices(10):
            write(part)
    assert load(tmp_path / name)["score"].to_list() == scores["score"].to_list()
