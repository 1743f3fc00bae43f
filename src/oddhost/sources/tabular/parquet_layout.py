"""Measure and validate a Parquet file from its footer and page headers, without decoding any values.

Polars allocates whatever sizes a file declares, and aborts the process if that fails, so this must come first. The
field ids are those of parquet.thrift in the Apache Parquet format.
"""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from oddhost.core.errors import InputError
from oddhost.sources.errors import check_column_count
from oddhost.sources.tabular.thrift import ThriftStruct, decode_struct

BYTES_PER_VALUE = 8

_MAX_SCHEMA_DEPTH = 48  # 16 nested lists. Polars' recursion overflows the stack on a deep schema.
_TRAILER_BYTES = 8

_FILE_SCHEMA, _FILE_ROW_COUNT, _FILE_ROW_GROUPS = 2, 3, 4
_ELEMENT_TYPE, _ELEMENT_TYPE_LENGTH, _ELEMENT_REPETITION, _ELEMENT_CHILD_COUNT = 1, 2, 3, 5
_GROUP_CHUNKS, _GROUP_ROW_COUNT = 1, 3
_CHUNK_METADATA = 3
_CHUNK_VALUE_COUNT, _CHUNK_STORED_BYTES, _CHUNK_DATA_OFFSET, _CHUNK_DICTIONARY_OFFSET = 5, 7, 9, 11
_PAGE_TYPE, _PAGE_BYTES, _PAGE_STORED_BYTES = 1, 2, 3
_PAGE_VALUE_COUNT = 1
_DICTIONARY_PAGE = 2
# By page type, the field of its own header, and the field of the encoding in that header.
_PAGE_FIELDS = {0: (5, 2), _DICTIONARY_PAGE: (7, 2), 3: (8, 4)}
_REPEATED, _FIXED_LENGTH_BYTE_ARRAY = 2, 7
_DELTA_ENCODINGS = (5, 6, 7)  # DELTA_BINARY_PACKED, DELTA_LENGTH_BYTE_ARRAY and DELTA_BYTE_ARRAY


@dataclass
class ColumnLayout:
    """The sizes of one top-level column, summed over its leaves."""

    element_count: int = 0  # of lists
    decoded_bytes: int = 0  # not counting the repetition of strings by a dictionary or by prefix encoding
    max_page_bytes: int = 0
    has_delta_encoding: bool = False


@dataclass
class ParquetLayout:
    """The sizes of a Parquet file."""

    row_count: int
    columns: list[ColumnLayout] = field(default_factory=list)


class _Leaf(NamedTuple):
    column: ColumnLayout
    is_repeated: bool
    value_bytes: int


def read_layout(path: Path, source: str) -> ParquetLayout:
    """Measure a file. Raises InputError if its footer and its pages contradict each other."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            return _measure_file(data, source)
        except ValueError as error:
            raise make_corruption_error(source, str(error)) from None
        except (LookupError, TypeError, AttributeError, RecursionError, OverflowError):
            raise make_corruption_error(source, "its footer or a page header is invalid") from None


def make_corruption_error(source: str, cause: str) -> InputError:
    """Create the error for an invalid Parquet file."""
    return InputError(source, f"the Parquet file is corrupt or truncated ({cause})")


def _measure_file(data: mmap.mmap, source: str) -> ParquetLayout:
    footer_offset = len(data) - _TRAILER_BYTES - int.from_bytes(data[-_TRAILER_BYTES:-4], "little")
    if data[-4:] != b"PAR1" or footer_offset < 4:
        raise ValueError("it does not end with a footer")
    footer, _ = decode_struct(data[footer_offset:-_TRAILER_BYTES], 0)
    layout, leaves = ParquetLayout(footer[_FILE_ROW_COUNT]), list[_Leaf]()
    elements = iter(footer[_FILE_SCHEMA])
    for _ in range(next(elements, ThriftStruct()).get(_ELEMENT_CHILD_COUNT, 0)):
        layout.columns.append(ColumnLayout())
        leaves += _list_leaves(elements, layout.columns[-1], depth=1, is_repeated=False)
    check_column_count(source, len(leaves))
    groups = footer[_FILE_ROW_GROUPS]
    row_counts = [group[_GROUP_ROW_COUNT] for group in groups]
    if sum(row_counts) != layout.row_count or min(row_counts, default=0) < 0:
        raise ValueError(f"the footer declares {layout.row_count:,} rows, but its row groups {sum(row_counts):,}")
    stored_bytes = 0
    for group, row_count in zip(groups, row_counts, strict=True):
        if len(group[_GROUP_CHUNKS]) != len(leaves):
            raise ValueError("the columns of a row group differ from the schema")
        for leaf, chunk in zip(leaves, group[_GROUP_CHUNKS], strict=True):
            stored_bytes += abs(chunk[_CHUNK_METADATA][_CHUNK_STORED_BYTES])
            if stored_bytes > footer_offset:
                raise ValueError("the footer declares more data than the file contains")
            _measure_chunk(data, chunk[_CHUNK_METADATA], leaf, row_count)
    return layout


def _list_leaves(elements: Iterator[ThriftStruct], column: ColumnLayout, depth: int, is_repeated: bool) -> list[_Leaf]:
    """Consume one subtree of the schema, which is stored in depth-first order."""
    if (element := next(elements, None)) is None:
        raise ValueError("the schema declares more fields than it contains")
    if depth > _MAX_SCHEMA_DEPTH:
        raise ValueError(f"the schema is nested more than {_MAX_SCHEMA_DEPTH} levels deep, which is the limit")
    is_repeated |= element.get(_ELEMENT_REPETITION) == _REPEATED
    child_count, value_type = element.get(_ELEMENT_CHILD_COUNT, 0), element.get(_ELEMENT_TYPE)
    if child_count or value_type is None:
        return [leaf for _ in range(child_count) for leaf in _list_leaves(elements, column, depth + 1, is_repeated)]
    length = element[_ELEMENT_TYPE_LENGTH] if value_type == _FIXED_LENGTH_BYTE_ARRAY else 0
    return [_Leaf(column, is_repeated, max(BYTES_PER_VALUE, length))]


def _measure_chunk(data: mmap.mmap, chunk: ThriftStruct, leaf: _Leaf, row_count: int) -> None:
    """Add the pages of one leaf in one row group to its column."""
    column, declared_count = leaf.column, chunk[_CHUNK_VALUE_COUNT]
    if declared_count < row_count or (declared_count > row_count and not leaf.is_repeated):
        raise ValueError(f"a row group declares {row_count:,} rows, but has a column of {declared_count:,} values")
    offset = chunk.get(_CHUNK_DICTIONARY_OFFSET) or chunk[_CHUNK_DATA_OFFSET]
    end_offset, value_count, total_bytes = offset + chunk[_CHUNK_STORED_BYTES], 0, 0
    while value_count < declared_count and 0 <= offset < end_offset:
        page, offset = decode_struct(data, offset)
        header_field, encoding_field = _PAGE_FIELDS[page[_PAGE_TYPE]]
        header, page_bytes = page[header_field], page[_PAGE_BYTES]
        page_count, is_dictionary = header[_PAGE_VALUE_COUNT], page[_PAGE_TYPE] == _DICTIONARY_PAGE
        if min(page_count, page_bytes, page[_PAGE_STORED_BYTES]) < 0 or (is_dictionary and page_count > page_bytes):
            raise ValueError(f"a page of {page_bytes:,} bytes declares {page_count:,} values")
        offset += page[_PAGE_STORED_BYTES]
        value_count += 0 if is_dictionary else page_count
        total_bytes += page_bytes
        column.max_page_bytes = max(column.max_page_bytes, page_bytes)
        column.has_delta_encoding |= header[encoding_field] in _DELTA_ENCODINGS
    if value_count != declared_count:
        raise ValueError(f"a column declares {declared_count:,} values, but its pages contain {value_count:,}")
    if offset > min(end_offset, len(data)):
        raise ValueError("a page extends beyond the end of its column")
    column.element_count += value_count if leaf.is_repeated else 0
    column.decoded_bytes += max(total_bytes, value_count * leaf.value_bytes)
