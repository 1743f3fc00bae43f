"""`oddhost experiment`: record the campaigns that a directory lacks, and compare the detectors on them."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from oddhost.cli.commands.inject import (
    DEFAULT_DISK_DIRECTORY,
    DiskDirectoryOption,
    YesOption,
    confirm_injection,
    print_injection_notice,
)
from oddhost.cli.output import print_json, print_stderr


def run_experiment(
    output_directory: Annotated[
        Path, Argument(metavar="DIR", help="Where to write the two recordings and results.md.")
    ],
    seed: Annotated[
        int, Option(metavar="N", help="The random seed of the training campaign. The test campaign uses N + 1.")
    ] = 1,
    seconds: Annotated[int, Option(metavar="N", min=1, help="The duration of each fault.")] = 15,
    gap: Annotated[int, Option(metavar="N", min=1, help="Seconds between faults.")] = 20,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
    disk_directory: DiskDirectoryOption = DEFAULT_DISK_DIRECTORY,
    yes: YesOption = False,
) -> None:
    """Repeat the papers' fault-injection experiment on this machine."""
    from oddhost.papers.experiment.planning import plan_campaigns

    campaigns = plan_campaigns(output_directory, seed, seconds, gap, disk_directory)
    if campaigns:
        schedule = [step for campaign in campaigns.values() for step in campaign.steps]
        confirm_injection(schedule, sum(campaign.seconds for campaign in campaigns.values()), skip_prompt=yes)
    for directory, campaign in campaigns.items():
        print_stderr(f"Recording {directory} for {campaign.seconds / 60:.0f} minutes. Keep the machine otherwise idle.")
        campaign.record(directory, print_injection_notice)
    _compare_detectors(output_directory, as_json)


def _compare_detectors(output_directory: Path, as_json: bool) -> None:
    from oddhost.cli.progress import show_compile_notice
    from oddhost.papers.experiment.planning import TEST_DIRECTORY
    from oddhost.papers.experiment.results import evaluate_experiment

    print_stderr(f"Comparing the detectors on {output_directory / TEST_DIRECTORY}")
    with show_compile_notice():
        results = evaluate_experiment(output_directory)
    if as_json:
        print_json(results.to_dict())
    else:
        print(results.format_summary())
    print_stderr(f"Results: {results.path}")
