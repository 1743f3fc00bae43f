"""Determine which campaigns an experiment's output directory still needs."""

from pathlib import Path

from oddhost.papers.experiment.recording import Campaign
from oddhost.papers.faults.campaign import build_schedule

TRAINING_DIRECTORY, TEST_DIRECTORY = "training", "test"


def plan_campaigns(
    output_directory: Path, seed: int, fault_seconds: int, gap_seconds: int, disk_directory: Path
) -> dict[Path, Campaign]:
    """Return the campaigns that `output_directory` lacks, keyed by the directory to record each in.

    The training campaign uses `seed`, and the test campaign `seed + 1`. The other parameters are those of
    `build_schedule`.
    """
    campaigns = {}
    for campaign_seed, name in enumerate((TRAINING_DIRECTORY, TEST_DIRECTORY), seed):
        if not (output_directory / name).exists():
            steps = build_schedule(campaign_seed, fault_seconds, gap_seconds, disk_directory)
            campaigns[output_directory / name] = Campaign(campaign_seed, steps, cooldown_seconds=gap_seconds)
    return campaigns
