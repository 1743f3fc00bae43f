"""Tables without styles or wrapping. Unlike `tables`, this module does not import Rich's console, which is slow."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from oddhost.cli.output import print_stdout
from oddhost.core.text import escape_unprintable


def print_plain_table(rows: Iterable[Sequence[str]]) -> None:
    """Print rows in aligned columns."""
    text_rows = [list(map(escape_unprintable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*text_rows, strict=True)]
    for row in text_rows:
        padded = [text + " " * (width - cell_len(text)) for text, width in zip(row[:-1], widths, strict=False)]
        print_stdout("  ".join([*padded, row[-1]]))
