"""Detect a file's format from its content, and dispatch to the reader of that format."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from oddhost.sources.decoding import decode_text
from oddhost.sources.errors import NotARecordingError
from oddhost.sources.files import InputFile, decompress_file, read_head, wrap_os_errors
from oddhost.sources.merging import RecordChunk
from oddhost.sources.options import ReaderOptions
from oddhost.sources.sysstat.reading import is_sysstat, read_sysstat
from oddhost.sources.tabular.delimited import CsvReader, find_header
from oddhost.sources.tabular.jsonlines import read_json_tables
from oddhost.sources.tabular.normalizer import TableNormalizer
from oddhost.sources.tabular.parquet import limit_distinct_names, read_parquet_tables

FractionCallback = Callable[[float], None]

# This also matches below up to three stray lines, so that the JSON reader reports them.
_JSON_START = re.compile(r'(?:.*\n){0,3}\s*+(\{\s*["}]|\[\s*[\[{\]])', re.ASCII)
# Decides an ambiguous 1,234: spreadsheets separate by semicolons where the comma is the decimal mark.
_DECIMAL_MARK_BY_SEPARATOR = {",": ".", ";": ","}
_BINARY_PROBE_LENGTH = 256


class FileFormat(NamedTuple):
    """A supported file format."""

    matches: Callable[[bytes], bool]
    """Takes the first bytes of the decompressed file."""
    read: Callable[[InputFile, ReaderOptions, FractionCallback], Iterator[RecordChunk]]
    """Takes the decompressed file, the options, and the callback of `read_chunks`."""


def read_chunks(
    file: InputFile, options: ReaderOptions, on_progress: FractionCallback = lambda _: None
) -> Iterator[RecordChunk]:
    """Read the records of a file in any format. `on_progress` receives the fraction of the file that has been read."""
    with wrap_os_errors(file.name), decompress_file(file) as path:
        head = read_head(path)
        for file_format in FILE_FORMATS:
            if file_format.matches(head):
                yield from file_format.read(replace(file, path=path), options, on_progress)
                return
        if _decode_head(head).strip():
            raise NotARecordingError(file.name, "is binary, but neither Parquet nor sysstat data; export it as CSV")
        raise NotARecordingError(file.name, "is empty")


def _decode_head(head: bytes) -> str:
    return decode_text(head, errors="replace")  # the head may be binary, or end inside a character


def _is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1")


def _is_text(head: bytes) -> bool:
    text = _decode_head(head)
    return bool(text.strip()) and "\0" not in text[:_BINARY_PROBE_LENGTH]


def _is_json(head: bytes) -> bool:
    return _is_text(head) and _JSON_START.match(_decode_head(head)) is not None


def _read_sysstat(file: InputFile, options: ReaderOptions, _: FractionCallback) -> Iterator[RecordChunk]:
    return iter(read_sysstat(file, options))


def _read_parquet(file: InputFile, options: ReaderOptions, on_progress: FractionCallback) -> Iterator[RecordChunk]:
    normalizer = TableNormalizer(file.name, options, has_lines=False)
    chunks = normalizer.normalize_tables(lambda: read_parquet_tables(file, options), on_progress)
    return limit_distinct_names(chunks, file)


def _read_json(file: InputFile, options: ReaderOptions, on_progress: FractionCallback) -> Iterator[RecordChunk]:
    normalizer = TableNormalizer(file.name, options)
    return normalizer.normalize_tables(
        lambda: read_json_tables(file.path, file.name, normalizer.select_numeric_columns), on_progress
    )


def _read_csv(file: InputFile, options: ReaderOptions, on_progress: FractionCallback) -> Iterator[RecordChunk]:
    path, source = file.path, file.name
    header = find_header(path, source, options)
    normalizer = TableNormalizer(source, options, _DECIMAL_MARK_BY_SEPARATOR.get(header.separator))
    return normalizer.normalize_tables(
        lambda: CsvReader(header, options, normalizer.select_numeric_columns).read_tables(path, source), on_progress
    )


FILE_FORMATS = (
    FileFormat(is_sysstat, _read_sysstat),
    FileFormat(_is_parquet, _read_parquet),
    FileFormat(_is_json, _read_json),
    FileFormat(_is_text, _read_csv),
)
"""The first format that matches is used. CSV matches any text, so it comes last."""
