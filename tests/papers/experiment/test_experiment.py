import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from oddhost.core.errors import OddhostError
from oddhost.papers.experiment.dataset import CampaignDataset
from oddhost.papers.experiment.planning import plan_campaigns
from oddhost.papers.experiment.recording import HOST_NAME, LABELS_FILE, METRICS_FILE, Campaign
from oddhost.papers.faults.campaign import ScheduledInjection, build_schedule
from oddhost.papers.faults.catalogue import FAULTS
from oddhost.papers.faults.injection import Injection
from oddhost.papers.faults.labels import LabelWriter
from oddhost.papers.faults.parameters import FaultParameters


def make_short_campaign(directory):
    injection = Injection((FAULTS["network-udp"],), FaultParameters(0.5, 2, directory))
    steps = [ScheduledInjection(0, injection)]
    return Campaign(1, steps, cooldown_seconds=1, baseline_seconds=1, workload_lead_seconds=0)


def test_record_captures_workload_and_fault_in_labelled_range(tmp_path, program):
    program("sar")
    started = []
    make_short_campaign(tmp_path).record(tmp_path / "test", started.append)
    dataset = CampaignDataset.load(tmp_path / "test", "test")
    (injection,) = dataset.injections
    assert (injection.kind, injection.subtypes, len(started)) == ("faint", ("network-udp",), 1)
    fault_records = dataset.records.filter(pl.col("time").is_between(injection.label.start, injection.label.end))
    assert fault_records["udp.odgm/s"].max() > 2_000
    assert dataset.records["tcp.passive/s"].max() > 3
    assert [path.name for path in tmp_path.iterdir()] == ["test"]


def test_record_leaves_no_directory_after_failure(tmp_path, program):
    program("sar")
    with pytest.raises(OddhostError, match="the workload has stopped"):
        make_short_campaign(tmp_path / "nowhere").record(tmp_path / "test", print)
    assert not list(tmp_path.iterdir())


def test_plan_campaigns_skips_existing_recording(tmp_path):
    (tmp_path / "training").mkdir()
    ((directory, campaign),) = plan_campaigns(tmp_path, 7, 15, 20, Path()).items()
    assert directory == tmp_path / "test"
    assert campaign == Campaign(8, build_schedule(8, 15, 20, Path()), cooldown_seconds=20)


def write_recording(directory, seed):
    """Write a synthetic recording in which each fault but `disk-fill` raises one metric of its own type."""
    directory.mkdir()
    start_time, steps = datetime(2026, 5, 1, seed, tzinfo=UTC), build_schedule(seed, 4, 16, Path())
    record_count, label_writer = 330 + int(steps[-1].end_seconds) + 16, LabelWriter(directory / LABELS_FILE, HOST_NAME)
    rng = np.random.default_rng(seed)
    values = {name: rng.normal(100, 1, record_count) for name in FAULTS}
    for step in steps:
        first_index = 330 + int(step.start_seconds)
        label_writer.write_injection(
            step.injection, *(start_time + timedelta(seconds=second - 0.9) for second in (first_index, first_index + 4))
        )
        for fault in step.injection.faults:
            if fault.name != "disk-fill":
                values[fault.name][first_index : first_index + 4] += 400 * step.injection.parameters.intensity
    times = [start_time + timedelta(seconds=second) for second in range(record_count)]
    columns = {f"{FAULTS[name].type}_m{index}": values[name] for index, name in enumerate(FAULTS)}
    pl.DataFrame({"time": times, "host": HOST_NAME, **columns}).write_ndjson(directory / METRICS_FILE)


def test_experiment_command_compares_every_detector_on_existing_recordings(tmp_path):
    write_recording(tmp_path / "training", 1)
    write_recording(tmp_path / "test", 2)
    result = subprocess.run([sys.executable, "-m", "oddhost", "experiment", tmp_path, "--json"], capture_output=True)
    figures = json.loads(result.stdout)
    rows = {(row["detector"], row["taught_by"]): row for row in figures["detectors"]}
    assert len(rows) == 7 * 2 + 6
    default = rows["default", "nobody"]
    assert default["caught"] == default["prompt"] == 38 / 40
    assert default["strong"] == pytest.approx(16 / 17)
    assert default["pairs"] == 1
    assert rows["C-SVM on raw metrics", "the training campaign"]["specificity"] > 0.95
    single_faults = [fault for fault in figures["faults"] if fault["kind"] != "pair"]
    wrong_subtypes = [fault["subtypes"] for fault in single_faults if not fault["subtype_is_right"]]
    wrong_types = [fault["subtypes"] for fault in figures["faults"] if not fault["type_is_right"]]
    assert wrong_subtypes == wrong_types == [["disk-fill"]] * 2
    assert "| disk-fill | faint | missed | 0.000 | **none** | **none** |" in (tmp_path / "results.md").read_text()
