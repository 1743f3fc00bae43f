import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddhost import InputError
from oddhost.sources import limits
from oddhost.sources.text import read_blocks


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("text") / "file"


@given(
    lines=st.lists(st.text('ab"é€𝄞', max_size=6), min_size=1, max_size=12),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be"]),
    block_bytes=st.integers(1, 30),
    skip_lines=st.integers(0, 3),
    multiline_cells=st.booleans(),
)
def test_read_blocks_preserves_lines_at_any_block_size(
    path, lines, newline, encoding, block_bytes, skip_lines, multiline_cells
):
    path.write_bytes(("\ufeff" + "".join(line + newline for line in lines)).encode(encoding))
    options = {"skip_lines": skip_lines, "multiline_cells": multiline_cells, "block_bytes": block_bytes}
    blocks = list(read_blocks(path, "file", **options))
    numbered = [item for block in blocks for item in enumerate(block.text.split("\n")[:-1], block.first_line)]
    assert numbered == list(enumerate(lines, 1))[skip_lines:]
    assert not (multiline_cells and any(block.text.count('"') % 2 for block in blocks[:-1]))


def test_read_blocks_bounds_block_size_after_unclosed_quote(path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_LENGTH", 100)
    path.write_text('5" disk\n' + "row\n" * 1_000)
    assert max(len(block.text) for block in read_blocks(path, "file", multiline_cells=True, block_bytes=50)) < 200


def test_read_blocks_rejects_long_line_across_chunks(path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_LENGTH", 100)
    path.write_text("a\nb\n" + "c" * 1_000 + "\n")
    with pytest.raises(InputError, match="file:3: the line is longer"):
        list(read_blocks(path, "file", block_bytes=30))
