"""Read JSON Lines files, which have one object per line.

Polars parses valid blocks. The json module parses the others, and provides the line number of each error.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from oddhost.core.arrays import BoolArray
from oddhost.core.errors import InputError
from oddhost.sources import limits
from oddhost.sources.errors import NotARecordingError, check_column_count
from oddhost.sources.tabular.table import MAX_TEXT_TABLE_CELLS, NumericColumnSelector, RawTable, flatten_structs
from oddhost.sources.text import TextBlock, mask_outside_quotes, read_blocks, view_as_array

_SCHEMA_SAMPLE_LINES = 20
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def read_json_tables(path: Path, source: str, select_numeric_columns: NumericColumnSelector) -> Iterator[RawTable]:
    """Read the file as tables of bounded size. `source` is its name in messages."""
    for block in read_blocks(path, source):
        _check_depth(block)
        yield from _parse_block(block, select_numeric_columns)


class _SparseBlockError(Exception):
    """A block has so many different keys that its table would be too large."""


def _parse_block(block: TextBlock, select_numeric_columns: NumericColumnSelector) -> Iterator[RawTable]:
    """Parse a block, bisecting it while its keys change too much from line to line."""
    try:
        table = _parse_table(block, select_numeric_columns)
    except _SparseBlockError:
        lines, middle = block.text.split("\n")[:-1], block.line_count // 2
        for offset, half in ((0, lines[:middle]), (middle, lines[middle:])):
            part = replace(
                block, text="\n".join([*half, ""]), first_line=block.first_line + offset, line_count=len(half)
            )
            yield from _parse_block(part, select_numeric_columns)
    else:
        yield table


def _parse_table(block: TextBlock, select_numeric_columns: NumericColumnSelector) -> RawTable:
    cells = _parse_uniform_block(block, select_numeric_columns)
    cells = _parse_heterogeneous_block(block) if cells is None else cells
    if cells is None or cells.height != block.line_count:
        return _parse_block_by_line(block)
    line_numbers = range(block.first_line, block.first_line + cells.height)
    return RawTable(_restore_key_order(cells, block), line_numbers, block.progress)


def _check_table_size(block: TextBlock, column_count: int) -> None:
    if block.line_count == 1:
        check_column_count(block.source, column_count, block.first_line)
    elif column_count > limits.MAX_COLUMNS or column_count * block.line_count > MAX_TEXT_TABLE_CELLS:
        raise _SparseBlockError


def _list_leaf_types(dtype: object) -> list[object]:
    if isinstance(dtype, pl.Struct):
        return [leaf for field in dtype.fields for leaf in _list_leaf_types(field.dtype)]
    return [dtype]


def _count_list_fields(dtype: object) -> int:
    """Count the fields that each element of a list occupies, including those of nested lists."""
    return sum(_count_list_fields(leaf.inner) if isinstance(leaf, pl.List) else 1 for leaf in _list_leaf_types(dtype))


def mask_outside_strings(data: bytes) -> BoolArray:
    """Mark the bytes of a JSON text that are outside its string literals."""
    return mask_outside_quotes(data.replace(b"\\\\", b"  ").replace(b'\\"', b"  "))


def _check_depth(block: TextBlock) -> None:
    """Reject deep nesting before it reaches the parsers, which are recursive."""
    data = view_as_array(block.utf8)
    # In flat objects the only opening bracket is at the start of each line. The index -1 is the block's last newline.
    if b"[" not in block.utf8 and (data[np.flatnonzero(data == ord("{")) - 1] == ord("\n")).all():
        return
    # Setting the bit 0x20 converts square brackets to curly ones.
    opening_offsets = np.flatnonzero(data | 0x20 == ord("{"))
    if len(opening_offsets) <= limits.MAX_JSON_DEPTH:
        return
    line_ends = np.flatnonzero(data == ord("\n"))
    if np.bincount(np.searchsorted(line_ends, opening_offsets)).max() <= limits.MAX_JSON_DEPTH:
        return
    codes = data | 0x20
    bracket_offsets = np.flatnonzero(((codes == ord("{")) | (codes == ord("}"))) & mask_outside_strings(block.utf8))
    is_too_deep = np.cumsum(np.where(codes[bracket_offsets] == ord("{"), 1, -1)) > limits.MAX_JSON_DEPTH
    if is_too_deep.any():
        line_number = block.first_line + int(np.searchsorted(line_ends, bracket_offsets[is_too_deep.argmax()]))
        cause = f"the JSON is nested more than {limits.MAX_JSON_DEPTH} levels deep, which is the limit"
        raise InputError(block.source, cause, line_number)


def _parse_uniform_block(block: TextBlock, select_numeric_columns: NumericColumnSelector) -> pl.DataFrame | None:
    """Parse flat objects whose keys all occur in the first lines, or return None. This halves the parsing time."""
    data = block.utf8
    try:
        inferred = pl.scan_ndjson(data, infer_schema_length=_SCHEMA_SAMPLE_LINES).collect_schema()
        _check_table_size(block, len(inferred))
        if b"\\" in data or any(dtype.is_nested() for dtype in inferred.dtypes()):
            return None
        numeric_columns = select_numeric_columns(inferred.names())
        schema = {
            key: pl.Float64 if key in numeric_columns and dtype.is_numeric() else pl.String
            for key, dtype in inferred.items()
        }
        cells = pl.read_ndjson(data, schema=schema)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        return None
    # Polars ignores keys that are not in the schema. Outside quotes, each key has one ":" and each null one "n".
    codes, is_outside_quotes = view_as_array(data), mask_outside_quotes(data)
    key_count, null_count = (np.count_nonzero((codes == ord(character)) & is_outside_quotes) for character in ":n")
    return cells if key_count - null_count == sum(column.count() for column in cells) else None


def _parse_heterogeneous_block(block: TextBlock) -> pl.DataFrame | None:
    try:
        schema = pl.scan_ndjson(block.utf8, infer_schema_length=None).collect_schema()
        leaf_types = _list_leaf_types(pl.Struct(schema))
        _check_table_size(block, len(leaf_types))
        # Polars gives every object in a list the keys of all the others. Commas bound the number of objects.
        field_count = max((_count_list_fields(dtype) for dtype in leaf_types if isinstance(dtype, pl.List)), default=0)
        if field_count > 1 and field_count * block.utf8.count(b",") > MAX_TEXT_TABLE_CELLS:
            return None
        return flatten_structs(pl.read_ndjson(block.utf8, schema=schema))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        return None


def _restore_key_order(cells: pl.DataFrame, block: TextBlock) -> pl.DataFrame:
    """Order the columns as in the file. Polars' order of the keys of a large object differs between processes."""
    first_rows = sorted({0, *(column.is_not_null().arg_max() or 0 for column in cells if column.has_nulls())})
    lines = block.text.split("\n", first_rows[-1] + 1)
    rows = _parse_lines(((block.first_line + row, lines[row]) for row in first_rows), block.source)
    ranks = {name: rank for rank, name in enumerate(dict.fromkeys(name for _, row in rows for name in row))}
    return cells[sorted(cells.columns, key=lambda name: (ranks.get(name, len(ranks)), name))]


def _parse_block_by_line(block: TextBlock) -> RawTable:
    rows, line_numbers, names = [], [], dict[str, Any]()
    for line_number, row in _parse_lines(enumerate(block.text.split("\n"), block.first_line), block.source):
        rows.append(row)
        line_numbers.append(line_number)
        names.update(row)
        _check_table_size(block, len(names))
    return RawTable(pl.DataFrame(rows, schema=dict.fromkeys(names, pl.String)), line_numbers, block.progress)


def _parse_lines(lines: Iterable[tuple[int, str]], source: str) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Yield the line number and the flattened object of each numbered line that is not blank."""
    for line_number, line in lines:
        if line := line.strip():
            yield line_number, dict(_flatten_object(_parse_object(line, source, line_number)))


def _parse_object(line: str, source: str, line_number: int) -> dict[str, Any]:
    if line_number == 1 and (line == "{" or line.startswith("[")):
        cause = "is one JSON document, not one object per line; `jq -c '.[]'` converts an array"
        raise NotARecordingError(source, cause, line_number)
    try:
        row = json.loads(line, parse_int=str, parse_float=str, parse_constant=str)
    except json.JSONDecodeError as error:
        raise InputError(source, f"is not valid JSON: {error.msg} at column {error.colno}", line_number) from None
    except RecursionError:
        raise InputError(source, "the JSON is nested too deeply", line_number) from None
    if not isinstance(row, dict):
        raise InputError(source, "the line is not a JSON object", line_number)
    return row


def _flatten_object(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str | None]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _flatten_object(value, f"{prefix}{key}.")
        else:
            yield _replace_surrogates(prefix + key), None if value is None else _replace_surrogates(str(value))


def _replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which a JSON escape can express and a Polars string cannot."""
    return text if text.isascii() else _LONE_SURROGATE.sub("?", text)
