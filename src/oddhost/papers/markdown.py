"""Markdown tables and figures for result pages."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Matplotlib is optional, and tables do not need it
    from matplotlib.figure import Figure


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table, with floats formatted to three decimals."""
    all_rows = [header, ["---"] * len(header), *rows]
    formatted = ([f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row] for row in all_rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in formatted)


def save_figure(figure: "Figure", output_directory: Path, name: str, caption: str) -> str:
    """Save `figure` as `<name>.png` in `output_directory`, and return the Markdown that embeds it."""
    figure.savefig(output_directory / f"{name}.png", dpi=100, bbox_inches="tight")
    return f"![{caption}]({name}.png)"
