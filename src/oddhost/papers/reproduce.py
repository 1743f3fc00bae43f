"""Run the experiments of both papers, and collect their tables and figures in one page."""

from collections.abc import Callable
from pathlib import Path

from oddhost.core.errors import OddhostError
from oddhost.papers import article, dissertation, semi_supervised

_EXPERIMENTS = {
    "semi-supervised learning": semi_supervised.run_experiments,
    "the self-evolving detectors": dissertation.run_experiments,
    "UFKLDA": article.run_experiments,
}
_DATA_SETS = ("kuncheva", "dbsherlock.parquet")


def reproduce_papers(
    output_directory: Path, data_directory: Path | None, quick: bool, on_start: Callable[[str], None]
) -> Path:
    """Run every experiment, and return the path of the page of results.

    Parameters
    ----------
    output_directory : Path
        Receives `results.md` and the figures. It is created if necessary.
    data_directory : Path or None
        Holds `kuncheva/` and `dbsherlock.parquet`. With None, the tables that need them use generated data or are
        omitted.
    quick : bool
        Whether to run fewer batches, seeds and folds.
    on_start : callable
        Called with the name of each group of experiments as it starts.
    """
    if data_directory and (missing := [name for name in _DATA_SETS if not (data_directory / name).exists()]):
        raise OddhostError(f"{data_directory} has no {' and no '.join(missing)}")
    output_directory.mkdir(parents=True, exist_ok=True)
    sections = ["# The papers, reproduced"]
    for name, run_experiments in _EXPERIMENTS.items():
        on_start(name)
        sections.append(run_experiments(output_directory, data_directory, quick=quick))
    path = output_directory / "results.md"
    path.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    return path
