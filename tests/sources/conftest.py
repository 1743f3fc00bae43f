import pytest

from oddhost.sources import spill, text
from oddhost.sources.tabular import parquet


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes to a file and returns its path."""

    def write_file(content, name="m.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture(params=["one chunk", "many chunks"])
def chunk_size(request, monkeypatch):
    """Run a test a second time with one or two lines per chunk, as if the file were very large."""
    if request.param == "many chunks":
        monkeypatch.setattr(text, "BLOCK_BYTES", 40)
        monkeypatch.setattr(parquet, "MAX_CELLS_PER_TABLE", 8)
        monkeypatch.setattr(spill, "MAX_BUFFER_BYTES", 200)
