"""`oddhost reproduce`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from oddhost.cli.options.validation import require_extra
from oddhost.cli.output import print_stderr, print_stdout


def run_reproduce(
    output_directory: Annotated[Path, Argument(metavar="DIR", help="Where to write results.md and its figures.")],
    data: Annotated[
        Path | None, Option(metavar="DIR", help="A directory with kuncheva/ and dbsherlock.parquet.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Use fewer runs and rows, as a smoke test.")] = False,
) -> None:
    """Reproduce the experiments of the two papers."""
    require_extra("papers")
    from oddhost.papers.reproduce import reproduce_papers

    results_path = reproduce_papers(output_directory, data, quick, lambda name: print_stderr(f"Reproducing {name}"))
    print_stdout(f"Results: {results_path}")
