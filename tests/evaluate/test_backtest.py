from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import average_precision_score, roc_curve

from oddhost import Incident, OddhostError
from oddhost.core.incident import MetricAttribution
from oddhost.evaluate import Label, Operator, backtest
from oddhost.evaluate.figures import REFERENCE_SPECIFICITY, compute_ranking_quality
from tests.cli.recordings import get_time_at_minute


class ThresholdDetector:
    """A detector with predictable output: the score is the metric x, and a score of at least 1 is an alarm."""

    def __init__(self, incidents=()):
        self.stored_incidents, self.verdicts, self.last_time = list(incidents), [], None

    def observe(self, records):
        self.last_time = records["time"].max()
        return records.select("time", "host", score="x", alarm=(pl.col("x") >= 1).fill_null(False))

    def verdict(self, host, start, end, anomalous, fault):
        self.verdicts.append((self.last_time, host, start, end, anomalous, fault))
        self.stored_incidents = [
            replace(incident, fault=fault) if incident.start <= end else incident for incident in self.stored_incidents
        ]

    def incidents(self):
        return self.stored_incidents


def make_records(alarm_rows=(), host="a", record_count=241, unscored=0):
    values = [None if row < unscored else float(row in alarm_rows) for row in range(record_count)]
    return pl.DataFrame({"time": [get_time_at_minute(row) for row in range(record_count)], "host": host, "x": values})


def make_label(first, last, host="a", **fields):
    return Label(host, get_time_at_minute(first), get_time_at_minute(last), **fields)


def make_incident(first, last, fault, *names):
    return Incident(
        "id",
        "a",
        get_time_at_minute(first),
        get_time_at_minute(last),
        "warning",
        fault,
        tuple(MetricAttribution(name, 1, 0) for name in names),
        1,
    )


@pytest.mark.parametrize("seed", range(20))
def test_ranking_matches_scikit_learn_with_ties_and_missing_scores(seed):
    rng = np.random.default_rng(seed)
    is_anomalous = np.append(rng.random(rng.integers(1, 500)) < rng.random(), [True, False])
    scores = (rng.normal(size=len(is_anomalous)) + is_anomalous).round(seed % 4)
    scores[rng.random(len(is_anomalous)) < 0.1] = -np.inf
    finite = np.maximum(scores, -99)
    expected = (
        average_precision_score(is_anomalous, finite),
        np.interp(1 - REFERENCE_SPECIFICITY, *roc_curve(is_anomalous, finite)[:2]),
    )
    assert compute_ranking_quality(is_anomalous, scores) == pytest.approx(expected)


def test_figures_match_manual_calculation():
    labels = [make_label(10, 19), make_label(15, 24), make_label(100, 104)]
    figures = backtest(ThresholdDetector, make_records([*range(13, 27), 50, 51, 200]), labels).figures()
    assert (figures.anomalies, figures.caught, figures.false_incidents) == (2, 0.5, 2)
    assert (figures.delay_seconds, figures.delay_records) == (180, 3)
    assert figures.false_per_host_day == pytest.approx(12)
    assert (figures.sensitivity, figures.specificity) == pytest.approx((12 / 20, 216 / 221))
    assert figures.top_metrics_right is figures.fault_names_right is None


def test_host_without_anomalies_counts_only_towards_false_positives():
    result = backtest(ThresholdDetector, pl.concat([make_records([10]), make_records([30], "b")]), [make_label(10, 10)])
    figures, healthy_figures = result.figures(), result.by_host()["b"]
    assert (figures.average_precision, figures.sensitivity, figures.score_sensitivity, figures.caught) == (1, 1, 1, 1)
    assert figures.false_per_host_day == pytest.approx(3)
    assert healthy_figures.average_precision is healthy_figures.caught is healthy_figures.delay_seconds is None


def test_unmatched_labels_are_returned_with_reason():
    labels = [make_label(20, 22, "typo"), make_label(0, 3), make_label(900, 901), make_label(20, 22)]
    reasons = [reason for _, reason in backtest(ThresholdDetector, make_records(unscored=5), labels).unmatched]
    assert len(reasons) == 3
    assert all(part in reason for part, reason in zip(["no host 'typo'", "warm-up", "no record"], reasons, strict=True))
    late_result = backtest(ThresholdDetector, make_records(), [make_label(0, 3)], since=get_time_at_minute(41))
    assert (late_result.figures().records, late_result.unmatched[0][1]) == (200, "it ends before the labels begin")


def test_label_requires_host_if_records_have_several():
    assert backtest(ThresholdDetector, make_records([5]), [make_label(5, 6, None)]).figures().caught == 1
    with pytest.raises(OddhostError, match="names no host"):
        backtest(ThresholdDetector, pl.concat([make_records(), make_records(host="b")]), [make_label(5, 6, None)])


@pytest.mark.parametrize("size", [1, 7, 60, 500])
def test_operator_labels_only_past_and_keeps_alarm_that_outlasts_anomaly(size):
    detector, frames = ThresholdDetector(), make_records([*range(55, 65), 130, 131]).iter_slices(size)
    result = backtest(
        lambda: detector, frames, [make_label(55, 58, fault="cpu"), make_label(110, 125)], operator=Operator()
    )
    assert detector.verdicts == [
        (get_time_at_minute(59), "a", get_time_at_minute(55), get_time_at_minute(58), True, "cpu"),
        (get_time_at_minute(179), "a", get_time_at_minute(110), get_time_at_minute(125), True, None),
        (get_time_at_minute(179), "a", get_time_at_minute(130), get_time_at_minute(131), False, None),
    ]
    assert [round_.verdicts for round_ in result.rounds(4)] == [0, 1, 1, 3]


def test_wrong_verdicts_follow_probability_and_seed():
    def collect_verdicts(wrong, seed):
        detector = ThresholdDetector()
        backtest(
            lambda: detector,
            make_records(range(0, 2000, 2), record_count=2000),
            [],
            operator=Operator(wrong=wrong, seed=seed),
        )
        return [verdict[4] for verdict in detector.verdicts]

    assert collect_verdicts(0.1, 1) == collect_verdicts(0.1, 1) != collect_verdicts(0.1, 2)
    assert [np.mean(collect_verdicts(wrong, 1)) for wrong in (0, 0.1, 1)] == pytest.approx([0, 0.1, 1], abs=0.03)


@pytest.mark.parametrize("operator", [None, Operator(timedelta(minutes=10))])
def test_fault_name_from_verdict_is_not_counted_as_correct(operator):
    incidents = [make_incident(10, 12, "cpu", "x", "q", "y", "z"), make_incident(100, 102, "disk", "x")]
    labels = [
        make_label(10, 12, fault="deploy", metrics=("x", "y", "z")),
        make_label(100, 102, fault="Disk", metrics=("x",)),
    ]
    figures = backtest(
        lambda: ThresholdDetector(incidents), make_records([10, 100]), labels, operator=operator
    ).figures()
    assert (figures.fault_names_right, figures.top_metrics_right) == pytest.approx((0.5, 5 / 6))


@pytest.mark.parametrize("round_count", [1, 2, 5, 9])
def test_rounds_sum_to_overall_figures(round_count):
    result = backtest(
        ThresholdDetector,
        make_records([*range(40, 55), *range(110, 130)]),
        [make_label(100, 125), make_label(240, 240)],
    )
    for name in ("records", "host_days", "anomalies", "false_incidents"):
        parts = [getattr(round_.figures, name) for round_ in result.rounds(round_count)]
        assert sum(parts) == pytest.approx(getattr(result.figures(), name))


def test_backtest_rejects_frames_that_go_back_in_time():
    with pytest.raises(OddhostError, match="go back"):
        backtest(ThresholdDetector, [make_records()[100:], make_records()[:100]], [])
