import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from oddhost import OddhostError, read
from oddhost.cli import run_command
from oddhost.core.incident import Verdict
from oddhost.demo import RECORDING
from oddhost.pipelines.methods import METHODS, PUBLISHED_METHODS
from oddhost.pipelines.model import LabelledSample, PipelineModel, TrainingSet
from oddhost.pipelines.monitor import PaperMonitor
from tests.engine.synthetic import HostProfile, SyntheticHost, get_incidents_between, give_verdict, to_datetime

FAULT_START_HOURS = (50, 75, 100, 125)

parametrize_methods = pytest.mark.parametrize("method", METHODS)


@pytest.fixture(scope="module")
def synthetic_host():
    host = SyntheticHost(HostProfile(1, 300, 8, 1e3), 6)
    host.columns["constant"] = np.ones(len(host.hours))
    host.columns["m5"][::7] = np.nan
    for start in FAULT_START_HOURS:
        host.inject_offset("m0 m1 m2", start, 2, 25)
    return host


def evaluate_last_fault(synthetic_host, method, *, dismiss_false_positives, published=True):
    """Confirm the first three faults. Return the monitor, and the alarm rates in and around the fourth."""
    monitor, observed_hours = PaperMonitor(method, published=published), 0
    for start in FAULT_START_HOURS[:-1]:
        monitor.observe(synthetic_host.to_frame(observed_hours, start + 5))
        observed_hours = start + 5
        give_verdict(monitor, (start, start + 2), True)
        for incident in monitor.incidents() if dismiss_false_positives else ():
            is_recent = incident.end and incident.start >= to_datetime(start - 20)
            if is_recent and (incident.end < to_datetime(start) or incident.start > to_datetime(start + 2)):
                monitor.verdict(incident.host, incident.start, incident.end, anomalous=False)
    results = monitor.observe(synthetic_host.to_frame(observed_hours))
    is_faulty = pl.col("time").is_between(to_datetime(125), to_datetime(127), "left")
    return monitor, results.filter(is_faulty)["alarm"].mean(), results.filter(~is_faulty)["alarm"].mean()


# The measured rates are 0.124, 0.052, 0.255, 0.005 and 0.005. One anomalous record is in alarm for three records.
@pytest.mark.parametrize(
    ("method", "max_false_positive_rate"),
    [("aad", 0.15), ("had", 0.07), ("bayesian", 0.28), ("subspace", 0.02), ("ufklda", 0.02)],
)
def test_published_pipeline_detects_next_fault_after_confirmed_faults(synthetic_host, method, max_false_positive_rate):
    monitor, sensitivity, false_positive_rate = evaluate_last_fault(
        synthetic_host, method, dismiss_false_positives=False
    )
    assert sensitivity > 0.9
    assert false_positive_rate < max_false_positive_rate
    incident = max(get_incidents_between(monitor, 125, 127), key=lambda incident: incident.score)
    assert {metric.name for metric in incident.metrics} == {"m0", "m1", "m2"}


@parametrize_methods
def test_published_pipeline_has_few_false_positives_after_dismissals(synthetic_host, method):
    """Without verdicts, every method has at least 12% of these normal records in alarm."""
    _, sensitivity, false_positive_rate = evaluate_last_fault(synthetic_host, method, dismiss_false_positives=True)
    assert sensitivity > 0.9
    assert false_positive_rate < 0.1


@parametrize_methods
def test_drift_corrected_pipeline_detects_next_fault(synthetic_host, method):
    monitor, sensitivity, false_positive_rate = evaluate_last_fault(
        synthetic_host, method, dismiss_false_positives=True, published=False
    )
    assert sensitivity > 0.9
    assert false_positive_rate < 0.1
    incident = max(get_incidents_between(monitor, 125, 127), key=lambda incident: incident.score)
    assert {metric.name for metric in incident.metrics} == {"m0", "m1", "m2"}


@parametrize_methods
@pytest.mark.parametrize("published", [False, True])
def test_observe_is_independent_of_batching(synthetic_host, method, published):
    unbatched, batched = PaperMonitor(method, published=published), PaperMonitor(method, published=published)
    frame = synthetic_host.to_frame(0, 60)
    expected, actual = unbatched.observe(frame), pl.concat(map(batched.observe, frame.iter_slices(37)))
    assert expected["score"].null_count() == 300
    assert expected["alarm"].equals(actual["alarm"])
    assert np.allclose(expected["score"], actual["score"], rtol=1e-4, equal_nan=True)
    assert [(i.id, i.end) for i in unbatched.incidents()] == [(i.id, i.end) for i in batched.incidents()]


def test_verdict_during_warm_up_raises_error(synthetic_host):
    monitor = PaperMonitor("had")
    monitor.observe(synthetic_host.to_frame(0, 5))
    assert monitor.hosts()[0].records_needed == 241
    with pytest.raises(OddhostError, match="warming up"):
        give_verdict(monitor, (1, 2), True)


@parametrize_methods
def test_scan_and_evaluate_accept_detector_option(method, capsys, tmp_path):
    assert (
        run_command(["scan", str(RECORDING), "--detector", method, "--json", "--report", str(tmp_path / "page.html")])
        == 0
    )
    assert json.loads(capsys.readouterr().out)
    assert f"Detector: {method}" in (tmp_path / "page.html").read_text()
    labels = str(RECORDING.with_name("faults.csv"))
    assert run_command(["evaluate", str(RECORDING), "--labels", labels, "--detector", method, "--operator"]) == 0
    assert f"Detector: {method}" in capsys.readouterr().out


def test_published_option_reaches_scan_and_evaluate(capsys):
    labels = str(RECORDING.with_name("faults.csv"))
    assert run_command(["evaluate", str(RECORDING), "--labels", labels, "--detector", "had", "--published"]) == 0
    assert "Detector: had, as published" in capsys.readouterr().out
    assert run_command(["scan", str(RECORDING), "--detector", "had", "--published", "--json"]) == 0
    monitor = PaperMonitor("had", published=True)
    monitor.observe(read(RECORDING))
    assert [item["id"] for item in json.loads(capsys.readouterr().out)] == [item.id for item in monitor.incidents()]


@parametrize_methods
def test_transformer_is_refitted_only_for_confirmed_faults(method):
    row_counts, stages = [], PUBLISHED_METHODS[method]

    def fit_transformer(rows, labels):
        row_counts.append(len(rows))
        return stages.fit_transformer(rows, labels)

    rows, samples = np.random.default_rng(0).normal(size=(100, 3)), []
    training = TrainingSet(np.arange(100), rows, np.zeros(3), trained_us=99)
    model = PipelineModel(replace(stages, fit_transformer=fit_transformer), training, None)
    for row in rows[:5]:
        for anomalous in (False, True):
            model.update_fit(samples)
            verdict = Verdict("id", "web", to_datetime(0), to_datetime(1), anomalous, None, None)
            samples.append(LabelledSample(verdict, row[None] + 9 * anomalous, given_us=100))
    model.update_fit(samples)
    assert row_counts == ([100, 102, 104, 108] if stages.is_incremental else [100, 102, 104, 106, 108, 110])
