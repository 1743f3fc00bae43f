"""Errors and warnings of the readers, and helpers that format their messages."""

import warnings
from collections.abc import Iterable
from contextvars import ContextVar
from typing import cast

import polars as pl

from oddhost.core.errors import InputError, InputWarning, OddhostError
from oddhost.core.text import join_truncated
from oddhost.sources import limits

_MAX_QUOTED_LENGTH = 60
_MAX_QUOTED_VALUES = 8

DEFERRED_WARNINGS: ContextVar[list[tuple[str, str]]] = ContextVar("deferred warnings")
"""If set, `emit_warning` appends its arguments to this list, so that prefetched files can warn in file order."""


class NotARecordingError(InputError):
    """The file contains no metrics. It is an error for a named file, and a warning for a file in a directory."""


class CellError(OddhostError):
    """A cell cannot be parsed. A caller that knows the file converts the zero-based `row` to a line number."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


def reject_first_cell(is_invalid: pl.Series, cells: pl.Series, cause: str) -> None:
    """Raise CellError for the first of `cells` where `is_invalid` is true, if there is one."""
    if is_invalid.any():
        row = is_invalid.arg_true()[0]
        raise CellError(row, f"{quote_value(cells[row])} {cause}")


def check_column_count(source: str, column_count: int, line_number: int | None = None) -> None:
    """Raise InputError if `column_count` exceeds the limit on columns and metrics."""
    if column_count > limits.MAX_COLUMNS:
        cause = f"exceeds the limit of {limits.MAX_COLUMNS:,} columns or metrics (found {column_count:,})"
        raise InputError(source, cause, line_number)


def get_max_length(names: pl.Series) -> int:
    """Return the number of bytes of the longest string in `names`."""
    return cast(int, names.str.len_bytes().max() or 0)


def check_name_length(source: str, byte_count: int) -> None:
    """Raise InputError if `byte_count` exceeds the limit for the name of a host, a column or a metric."""
    if byte_count > limits.MAX_NAME_BYTES:
        cause = f"a host, column or metric name has {byte_count:,} bytes; the limit is {limits.MAX_NAME_BYTES:,}"
        raise InputError(source, cause)


def check_expansion(source: str, file_size: int, amount: int, unit: str, limit: limits.RelativeLimit) -> None:
    """Raise InputError if a file of `file_size` bytes expands to an `amount` of `unit` that exceeds `limit`."""
    if amount > (maximum := limit.compute_maximum(file_size)):
        cause = f"expands to at least {amount:,} {unit}, and the limit for a file of {file_size:,} bytes is {maximum:,}"
        raise InputError(source, f"{cause}; if it is a valid recording, split it or store it without compression")


def emit_warning(source: str, cause: str) -> None:
    """Emit an InputWarning about `source`, or defer it if DEFERRED_WARNINGS is set."""
    if (deferred := DEFERRED_WARNINGS.get(None)) is None:
        warnings.warn(f"{source}: {cause}", InputWarning, stacklevel=2)
    else:
        deferred.append((source, cause))


def quote_value(value: object) -> str:
    """Format an input value for a message: truncated, quoted, and with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= _MAX_QUOTED_LENGTH else text[: _MAX_QUOTED_LENGTH - 3] + "...")


def quote_values(values: Iterable[str]) -> str:
    """Format the first few input values for a message, followed by the count of the rest."""
    return join_truncated(values, _MAX_QUOTED_VALUES, quote_value)
