"""Evaluate a recorded experiment, and format its figures as Markdown and JSON."""

from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

from oddhost.core.files import replace_atomically
from oddhost.papers.experiment.comparison import (
    MAX_PROMPT_RECORDS,
    DetectorResult,
    InjectionResult,
    compare_detectors,
    evaluate_injections,
)
from oddhost.papers.experiment.dataset import CampaignDataset
from oddhost.papers.experiment.planning import TEST_DIRECTORY, TRAINING_DIRECTORY
from oddhost.papers.markdown import format_table

_DETECTOR_HEADER = (
    "detector",
    "labelled by",
    "sensitivity",
    "specificity",
    "by score at 0.838",
    "strong",
    "faint",
    "pairs",
    "caught",
    f"within {MAX_PROMPT_RECORDS} records",
    "false incidents",
)
_INJECTION_HEADER = (
    "fault",
    "intensity",
    "first alarm at record",
    "in alarm",
    "type with no verdicts",
    "name after two verdicts each",
)


@dataclass(frozen=True)
class ExperimentResults:
    """The figures of each detector and of each injection, and the `path` of the page that shows them."""

    detectors: list[DetectorResult]
    injections: list[InjectionResult]
    path: Path

    def to_dict(self) -> dict[str, list[dict[str, Any]]]:
        """Return the output of `oddhost experiment --json`."""
        return {"detectors": list(map(asdict, self.detectors)), "faults": list(map(asdict, self.injections))}

    def format_summary(self) -> str:
        """Return the table of detectors and the counts of correctly named faults, as Markdown."""
        singles = [result for result in self.injections if result.kind != "pair"]
        type_count = sum(result.type_is_right for result in singles)
        subtype_count = sum(result.subtype_is_right for result in singles)
        return (
            f"{format_table(_DETECTOR_HEADER, map(astuple, self.detectors))}\n\n"
            f"Of {len(singles)} single faults, the default detector named the type of {type_count} with no verdicts, "
            f"and the sub-type of {subtype_count} after two verdicts each. A missed fault counts as wrong."
        )

    def format_page(self) -> str:
        """Return the summary and a table of the injections, as Markdown."""
        table = format_table(_INJECTION_HEADER, map(_to_table_row, self.injections))
        return "\n\n".join(["# Injected faults", self.format_summary(), "## Each fault", table]) + "\n"


def evaluate_experiment(output_directory: Path) -> ExperimentResults:
    """Compare the detectors on the two recordings in `output_directory`, and write `results.md` there."""
    training = CampaignDataset.load(output_directory / TRAINING_DIRECTORY, host=TRAINING_DIRECTORY)
    test = CampaignDataset.load(output_directory / TEST_DIRECTORY, host=TEST_DIRECTORY)
    detectors, injections = list(compare_detectors(training, test)), evaluate_injections(training, test)
    results = ExperimentResults(detectors, injections, output_directory / "results.md")
    with replace_atomically(results.path) as temporary_path:
        temporary_path.write_text(results.format_page(), encoding="utf-8")
    return results


def _to_table_row(result: InjectionResult) -> list[object]:
    return [
        " + ".join(result.subtypes),
        result.kind,
        result.first_alarm or "missed",
        result.in_alarm,
        _format_fault_name(result.type_named, result.type_is_right),
        _format_fault_name(result.subtype_named, result.subtype_is_right),
    ]


def _format_fault_name(name: str | None, is_correct: bool) -> str:
    """Return `name`, in bold if it is wrong or missing."""
    return name if name and is_correct else f"**{name or 'none'}**"
