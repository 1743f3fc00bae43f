"""The output of each table reader: a part of a file's cells, before their meaning is inferred."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import polars as pl

MAX_TEXT_TABLE_CELLS = 8_000_000
"""More than a block of text has unless its rows omit most columns. Such a block is read as several tables."""

NumericColumnSelector = Callable[[list[str]], Collection[str]]
"""Selects, from the names of all columns, those that a reader should try to parse directly as Float64."""


@dataclass(frozen=True)
class RawTable:
    """Consecutive rows of a file."""

    cells: pl.DataFrame
    line_numbers: Sequence[int]  # of each row; row numbers in a file without lines
    progress: float  # the fraction of the file that has been read


def flatten_structs(cells: pl.DataFrame) -> pl.DataFrame:
    """Replace each nested object by columns with dotted names."""
    if not any(isinstance(dtype, pl.Struct) for dtype in cells.dtypes):
        return cells
    return pl.DataFrame([leaf for column in cells.get_columns() for leaf in _iterate_leaves(column)])


def _iterate_leaves(column: pl.Series) -> Iterator[pl.Series]:
    if not isinstance(column.dtype, pl.Struct):
        yield column
        return
    for field in column.struct.fields:
        yield from _iterate_leaves(column.struct.field(field).alias(f"{column.name}.{field}"))
