"""Measure fault naming on DBSherlock: label two runs of each of its ten causes, and classify the other runs.

Usage: python benchmarks/naming.py DATA_DIR. The directory contains dbsherlock.parquet. docs/naming.md has the method.
"""

import argparse
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from oddhost import Monitor
from oddhost.core.time import from_us, to_us
from oddhost.engine.features.quantization import STEPS_PER_DOUBLING, SUSTAINED
from oddhost.engine.feedback.naming import classify_fault, compute_match_scores
from oddhost.engine.incidents.sample import DeviationSample
from oddhost.estimators import MRMR, SVM, UFKLDA
from oddhost.papers.markdown import format_table

METADATA_COLUMNS = ["run", "time", "label", "fault", "ignore"]
COUNTER_COLUMNS = ["dbmsCumChangedRows", "dbmsCumFlushedPages"]
IDLE_ROWS = 11  # Every run begins before its workload does.
MAX_LABEL_LAG_ROWS = 14  # A fault can begin this long before its label, and must stay out of the warm-up.
MIN_NORMAL_ROWS = 14
WARM_UP_ROWS = 360
CONTROL_ROWS = 10
WEAK_FAULT_SCALE = 0.25
TRAINING_RUNS_PER_CAUSE = 2
START_TIME = datetime(2026, 3, 2, tzinfo=UTC)
# What is classified: the labelled range, the engine's incident, a weakened copy of the range, normal rows against
# examples of faults, and normal rows against examples of normal rows.
SEGMENT_KINDS = ("range", "incident", "weak", "normal", "control")


@dataclass(frozen=True)
class Segment:
    """A time range of a run, to be labelled or classified."""

    start: datetime
    end: datetime
    sample: DeviationSample


@dataclass(frozen=True)
class Run:
    host: str
    cause: str
    is_held_out: bool  # The classifier was tuned on the odd-numbered runs only.
    segments: dict[str, Segment]

    def get_training_segment(self, kind):
        """Return the segment to label. It is the fault's range for weak and normal segments, or without an incident."""
        return self.segments["range" if kind in ("weak", "normal") or kind not in self.segments else kind]


def get_row_time(row_index):
    return START_TIME + timedelta(seconds=int(row_index))


def observe_rows(monitor, host, rows, metric_names):
    times = pl.Series([get_row_time(index) for index in range(len(rows))])
    monitor.observe(pl.DataFrame(rows, schema=metric_names, orient="row").with_columns(time=times, host=pl.lit(host)))


def create_segment(monitor, host, start, end):
    """Return a segment with the sample that a verdict on this range would store."""
    return Segment(start, end, monitor.engine.sample_range(host, to_us(start), to_us(end)))


def replay_run(monitor, frame, rng):
    """Replay a run as one host and a weakened copy as another, after a warm-up on rows from before the fault."""
    host, metrics = frame["run"][0], frame.drop(METADATA_COLUMNS + COUNTER_COLUMNS)
    rows, (first_index, last_index) = metrics.to_numpy(), np.flatnonzero(frame["label"])[[0, -1]]
    normal_count = min(first_index, max(MIN_NORMAL_ROWS, first_index - MAX_LABEL_LAG_ROWS))
    normal_rows = rows[:normal_count][frame["ignore"][:normal_count].to_numpy() == 0]
    warm_up_rows = rng.choice(normal_rows, WARM_UP_ROWS)
    weak_rows = rng.choice(normal_rows, len(rows)) + WEAK_FAULT_SCALE * (rows - normal_rows.mean(axis=0))
    observe_rows(monitor, host, np.concatenate([warm_up_rows, rows]), metrics.columns)
    observe_rows(monitor, f"{host} weak", np.concatenate([warm_up_rows, weak_rows]), metrics.columns)
    start, end = get_row_time(WARM_UP_ROWS + first_index), get_row_time(WARM_UP_ROWS + last_index)
    control = create_segment(monitor, host, get_row_time(WARM_UP_ROWS), get_row_time(WARM_UP_ROWS + CONTROL_ROWS - 1))
    segments = {
        "range": create_segment(monitor, host, start, end),
        "weak": create_segment(monitor, f"{host} weak", start, end),
        "normal": control,
        "control": control,
    }

    def compute_overlap_us(incident):
        return min(incident.end_us, to_us(end)) - max(incident.start_us, to_us(start))

    incident = max(monitor.engine.get_incident_records(host), key=compute_overlap_us, default=None)
    if incident and compute_overlap_us(incident) >= 0:
        segments["incident"] = Segment(from_us(incident.start_us), from_us(incident.end_us), incident.sample)
    return Run(host, frame["fault"][int(first_index)], int(host[-2:]) % 2 == 0, segments)


def split_runs(runs, seed):
    """Return the training runs and the test runs."""
    rng, training_hosts = np.random.default_rng(seed), set()
    for cause in sorted({run.cause for run in runs}):
        hosts = [run.host for run in runs if run.cause == cause]
        training_hosts.update(rng.choice(hosts, TRAINING_RUNS_PER_CAUSE, replace=False))
    return [run for run in runs if run.host in training_hosts], [run for run in runs if run.host not in training_hosts]


def normalize_rows(rows):
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-6)


def get_deviations(sample):
    return sample.rows.codes[:, :, SUSTAINED] / STEPS_PER_DOUBLING


def compute_signed_square(values):
    return values * np.abs(values)


def predict_with_alternatives(feedback, test_samples):
    """Return each alternative classifier's name for each test sample. None of them abstains."""
    training_samples = [record.sample for record in feedback]
    faults = np.array([record.fault for record in feedback])
    training_signatures = np.array([sample.signature for sample in training_samples])
    test_signatures = np.array([sample.signature for sample in test_samples])
    training_rows = np.concatenate([get_deviations(sample) for sample in training_samples])
    row_faults = np.repeat(faults, [len(sample.rows) for sample in training_samples])

    def predict_by_match_score(metrics):
        scores = [
            [compute_match_scores(np.stack([signature, example])) for example in training_signatures[:, metrics]]
            for signature in test_signatures[:, metrics]
        ]
        return faults[np.argmax(scores, axis=1)]

    def predict_by_cosine(transform):
        cosines = normalize_rows(transform(test_signatures)) @ normalize_rows(transform(training_signatures)).T
        return faults[cosines.argmax(axis=1)]

    def predict_by_svm(transform):
        model = SVM(C=10, gamma=1.0).fit(normalize_rows(transform(training_rows)), row_faults)
        predictions = (model.predict(normalize_rows(transform(get_deviations(sample)))) for sample in test_samples)
        votes = (np.unique(prediction, return_counts=True) for prediction in predictions)
        return [names[counts.argmax()] for names, counts in votes]

    def predict_by_ufklda():
        model = UFKLDA(len(set(faults)), n_init=3, random_state=0).fit(normalize_rows(training_rows))
        training_features, test_features = (
            np.array([model.transform(normalize_rows(get_deviations(sample))).mean(axis=0) for sample in samples])
            for samples in (training_samples, test_samples)
        )
        return faults[np.linalg.norm(test_features[:, None] - training_features, axis=2).argmin(axis=1)]

    directions = normalize_rows(training_signatures)
    within_variance = np.var(directions - [directions[faults == fault].mean(axis=0) for fault in faults], axis=0)
    within_scale = np.sqrt(within_variance + within_variance.mean())
    return {
        "Match score, as in the engine": predict_by_match_score(slice(None)),
        "Plain cosine": predict_by_cosine(lambda values: values),
        "Cosine of signed squares": predict_by_cosine(compute_signed_square),
        "Cosine, scaled by the variance within a cause": predict_by_cosine(lambda values: values / within_scale),
        "Multi-class SVM on records": predict_by_svm(lambda values: values),
        "Multi-class SVM on signed squares": predict_by_svm(compute_signed_square),
        **{
            f"Match score on mRMR's {count} metrics": predict_by_match_score(
                MRMR(count).fit(training_rows, row_faults).selected_
            )
            for count in (14, 40)
        },
        "Nearest neighbour on UFKLDA's features": predict_by_ufklda(),
    }


def classify_test_runs(monitor, runs, kind, seed, with_alternatives):
    """Return a row for each test run, with its predicted name, and that without any example of its own cause."""
    training_runs, test_runs = split_runs(runs, seed)
    test_runs = [run for run in test_runs if kind in run.segments]
    verdict_ids = []
    for run in training_runs:
        segment = run.get_training_segment(kind)
        verdict_ids.append(monitor.verdict(run.host, segment.start, segment.end, fault=run.cause))
    feedback, rows = monitor.engine.feedback, []
    for run in test_runs:
        sample, other_causes = run.segments[kind].sample, [record for record in feedback if record.fault != run.cause]
        rows.append(
            {
                "kind": kind,
                "seed": seed,
                "cause": run.cause,
                "held_out": run.is_held_out,
                "predicted": classify_fault(sample, feedback) or "",
                "predicted_if_unknown": classify_fault(sample, other_causes) or "",
            }
        )
    test_samples = [run.segments[kind].sample for run in test_runs]
    alternatives = predict_with_alternatives(feedback, test_samples) if with_alternatives else {}
    for verdict_id in verdict_ids:
        monitor.withdraw(verdict_id)
    return pl.DataFrame(rows).with_columns(pl.Series(name, list(faults)) for name, faults in alternatives.items())


def format_rate(mask):
    return f"{mask.mean():.1%}"


def print_engine_results(results):
    results = results.with_columns(correct=pl.col("predicted") == pl.col("cause"))
    table_rows = []
    for (kind,), all_runs in results.group_by("kind", maintain_order=True):
        held_out = all_runs.filter("held_out")
        accuracies = held_out.group_by("seed").agg(pl.mean("correct"))["correct"]
        masks = held_out["predicted"] == "", held_out["predicted_if_unknown"] == "", all_runs["correct"]
        accuracy_range = f"{accuracies.min():.0%} to {accuracies.max():.0%}"
        table_rows.append([kind, format_rate(held_out["correct"]), accuracy_range, *map(format_rate, masks)])
    header = ["Segment", "Accuracy", "By draw", "No name", "No name if unknown", "Accuracy, all runs"]
    print(format_table(header, table_rows), end="\n\n")
    by_cause = results.filter("held_out").pivot("kind", index="cause", values="correct", aggregate_function="mean")
    print(format_table(by_cause.columns, by_cause.rows()))


def print_alternative_results(results):
    frames = results.filter("held_out").partition_by("kind")
    classifiers = results.columns[results.columns.index("predicted_if_unknown") + 1 :]
    table_rows = [[name, *(format_rate(frame[name] == frame["cause"]) for frame in frames)] for name in classifiers]
    print(format_table(["Classifier", *(frame["kind"][0] for frame in frames)], table_rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--draws", type=int, default=20, help="number of random splits into training and test runs")
    parser.add_argument("--rivals", action="store_true", help="compare alternative classifiers")
    arguments = parser.parse_args()
    if not (path := arguments.data / "dbsherlock.parquet").is_file():
        parser.error(f"{arguments.data} contains no dbsherlock.parquet")
    frames = pl.read_parquet(path).filter(~pl.col("run").str.starts_with("compound")).partition_by("run")
    monitor, rng = Monitor(), np.random.default_rng(0)
    runs = [replay_run(monitor, frame[IDLE_ROWS:], rng) for frame in frames]
    detected = [run for run in runs if "incident" in run.segments]
    print(f"{len(runs)} runs, {sum(run.is_held_out for run in runs)} held out.", end=" ")
    print(f"{len(detected)} raised an incident, {sum(run.is_held_out for run in detected)} of them held out.\n")
    seeds = range(100, 100 + arguments.draws)
    results = pl.concat(
        classify_test_runs(monitor, runs, kind, seed, arguments.rivals) for kind in SEGMENT_KINDS for seed in seeds
    )
    (print_alternative_results if arguments.rivals else print_engine_results)(results)


if __name__ == "__main__":
    main()
