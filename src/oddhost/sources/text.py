"""Read a text file in blocks of complete lines, each small enough to parse at once."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from oddhost.core.arrays import BoolArray, UInt8Array
from oddhost.core.errors import InputError
from oddhost.sources import limits
from oddhost.sources.decoding import decode_chunks

BLOCK_BYTES = 4 << 20


@dataclass(frozen=True)
class TextBlock:
    """Consecutive lines of a file."""

    text: str  # every line ends in \n
    source: str
    first_line: int
    line_count: int
    progress: float  # the fraction of the file that has been read

    @cached_property
    def utf8(self) -> bytes:
        """The text as UTF-8, for Polars. Raises InputError if the file has invalid bytes in these lines."""
        try:
            return self.text.encode()
        except UnicodeEncodeError as error:
            line_number = self.first_line + self.text.count("\n", 0, error.start)
            raise InputError(self.source, "is not UTF-8 text; save it as UTF-8", line_number) from None

    def check_encoding(self) -> None:
        """Raise InputError if the file has invalid bytes in these lines."""
        _ = self.utf8


def read_blocks(
    path: Path,
    source: str,
    *,
    skip_lines: int = 0,
    multiline_cells: bool = False,
    errors: str = "surrogateescape",
    block_bytes: int | None = None,
) -> Iterator[TextBlock]:
    """Read a text file as blocks of complete lines.

    Parameters
    ----------
    path : Path
        An uncompressed file.
    source : str
        The name of the file in messages.
    skip_lines : int, default=0
        Number of leading lines to skip.
    multiline_cells : bool, default=False
        Whether to avoid ending a block inside a quoted cell that spans lines.
    errors : str, default="surrogateescape"
        Handler for invalid bytes. The default defers the error to `TextBlock.utf8`, so skipped lines cause none.
    block_bytes : int or None, default=None
        Approximate block size. None means BLOCK_BYTES.
    """
    file_size, first_line = path.stat().st_size, skip_lines + 1

    def make_block(text: str) -> TextBlock:
        nonlocal first_line
        _check_line_lengths(text, source, first_line)
        block = TextBlock(text, source, first_line, text.count("\n"), file.tell() / file_size)
        first_line += block.line_count
        return block

    with path.open("rb") as file:
        pending = ""
        for chunk in _skip_lines(_read_chunks(file, source, errors, block_bytes or BLOCK_BYTES), skip_lines):
            pending += chunk
            if file.peek(1) and (end := _find_block_end(pending, multiline_cells)):
                text, pending = pending[:end], pending[end:]
                yield make_block(text)
        if pending:
            yield make_block(pending if pending.endswith("\n") else pending + "\n")


def read_text(path: Path, source: str, errors: str) -> str:
    """Read a whole text file, with no limit on the line length. `errors` is the handler for invalid bytes."""
    with path.open("rb") as file:
        return "".join(_read_chunks(file, source, errors, BLOCK_BYTES))


def view_as_array(data: bytes) -> UInt8Array:
    """View bytes as an array, without a copy."""
    return np.frombuffer(data, dtype=np.uint8)


def mask_outside_quotes(data: bytes) -> BoolArray:
    """Mark each byte up to which the number of double quotes is even, by a prefix XOR over 64 bytes at a time."""
    bits = np.packbits(view_as_array(data) == ord('"'), bitorder="little")
    words = np.pad(bits, (0, -len(bits) % 8)).view("<u8")
    for shift in (1, 2, 4, 8, 16, 32):
        words ^= words << shift
    words[1:] ^= -np.bitwise_xor.accumulate(words[:-1] >> 63)
    return np.unpackbits(~words.view(np.uint8), count=len(data), bitorder="little").view(bool)


def _read_chunks(file: io.BufferedReader, source: str, errors: str, chunk_bytes: int) -> Iterator[str]:
    """Decode a file chunk by chunk, with universal newlines."""
    newline_decoder = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for text in decode_chunks(iter(partial(file.read, chunk_bytes), b""), errors):
            # Files that were concatenated have further byte-order marks inside.
            if "\ufeff" in text:  # much faster than a replace that finds nothing
                text = text.replace("\ufeff", "")
            yield newline_decoder.decode(text)
    except UnicodeDecodeError as error:
        raise InputError(source, f"the UTF-16 text is corrupt or truncated ({error.reason})") from None
    yield newline_decoder.decode("", final=True)


def _skip_lines(chunks: Iterable[str], line_count: int) -> Iterator[str]:
    for chunk in chunks:
        *skipped, remainder = chunk.split("\n", line_count)
        line_count -= len(skipped)
        if not line_count:
            yield remainder


def _find_block_end(text: str, multiline_cells: bool) -> int:
    """Return the offset after the last line at which a block may end, or 0 if more text is needed."""
    end = last_line_end = text.rfind("\n") + 1
    is_in_quotes = multiline_cells and '"' in text and text.count('"', 0, end) % 2 == 1
    while is_in_quotes:
        line_start = text.rfind("\n", 0, end - 1) + 1
        is_in_quotes = text.count('"', line_start, end) % 2 == 0
        end = line_start
    if len(text) - last_line_end > limits.MAX_LINE_LENGTH:
        return len(text)  # the length check rejects this block
    # A quote that stays open for this long is a stray one, and must not make the block grow without bound.
    return last_line_end if last_line_end - end > limits.MAX_LINE_LENGTH else end


def _check_line_lengths(text: str, source: str, first_line: int) -> None:
    start = 0
    while start < len(text):
        end = text.rfind("\n", start, start + limits.MAX_LINE_LENGTH)
        if end < 0:
            cause = f"the line is longer than the limit of {limits.MAX_LINE_LENGTH:,} characters"
            raise InputError(source, cause, first_line + text.count("\n", 0, start))
        start = end + 1
