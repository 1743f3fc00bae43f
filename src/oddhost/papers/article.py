"""The experiments of the UFKLDA article (Wang et al., 2019)."""

import warnings
from pathlib import Path

from sklearn.exceptions import ConvergenceWarning

from oddhost.estimators.discriminant import SmallClusterWarning
from oddhost.papers.fault_detection import run_fault_detection
from oddhost.papers.separability import run_separability

_MISSING_DATA_NOTE = "The article's Tables 1, 3 and 4 are left out, because they need the DBSherlock data."


def run_experiments(output_directory: Path, data_directory: Path | None, *, quick: bool = False) -> str:
    """Save the figures and return the results as Markdown. The parameters are those of `reproduce_papers`."""
    with warnings.catch_warnings():
        # Small clusters are part of what is measured, and no measure here depends on where ICA's rotation stops.
        warnings.simplefilter("ignore", SmallClusterWarning)
        warnings.filterwarnings("ignore", "FastICA", ConvergenceWarning)
        if data_directory:
            detection = run_fault_detection(output_directory, data_directory / "dbsherlock.parquet", quick)
        else:
            detection = _MISSING_DATA_NOTE
        return f"{run_separability(output_directory, data_directory, quick)}\n\n{detection}"
