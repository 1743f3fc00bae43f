"""Evaluate every detector on the test campaign."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from statistics import fmean

import numpy as np
import polars as pl
from sklearn.feature_selection import VarianceThreshold
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from oddhost.core.arrays import Float64Array
from oddhost.engine.monitor import Monitor
from oddhost.estimators import SVM
from oddhost.evaluate import Detector, Label, Operator, backtest, figures_of
from oddhost.evaluate.history import HostHistory
from oddhost.papers.experiment.dataset import CampaignDataset, InjectionKind, RecordedInjection
from oddhost.papers.extractors import build_extractors
from oddhost.pipelines.monitor import PaperMonitor

MAX_PROMPT_RECORDS = 3  # a detection is prompt if it comes within this many records of the fault's start

_OPERATOR = Operator(visit=timedelta(seconds=15))
_DETECTOR_FACTORIES: dict[str, Callable[[], Detector]] = {
    "default": Monitor,
    "AAD": partial(PaperMonitor, "aad"),
    "HAD": partial(PaperMonitor, "had"),
    "AAD, published": partial(PaperMonitor, "aad", published=True),
    "HAD, published": partial(PaperMonitor, "had", published=True),
    "Bayesian ensemble": partial(PaperMonitor, "bayesian"),
    "subspace regularization": partial(PaperMonitor, "subspace"),
}
# The article's values. Its clusters are normal operation and the four fault types.
_CLUSTER_COUNT, _FEATURE_COUNT = 5, 16


@dataclass(frozen=True)
class DetectorResult:
    """One detector's figures. The field names are keys of `oddhost experiment --json`.

    Attributes
    ----------
    detector, taught_by : str
        The name of the detector, and the source of its labels.
    sensitivity, specificity : float or None
        The fraction of faulty records in alarm, and of normal records not in alarm.
    score_sensitivity : float or None
        The sensitivity of the scores alone, at the dissertation's specificity.
    strong, faint, pairs : float
        The mean fraction of records in alarm, over the injections of each kind.
    caught : float or None
        The fraction of injections that were detected.
    prompt : float
        The fraction of injections that were detected within `MAX_PROMPT_RECORDS` records.
    false_incidents : int
        The number of false positive incidents.
    """

    detector: str
    taught_by: str
    sensitivity: float | None
    specificity: float | None
    score_sensitivity: float | None
    strong: float
    faint: float
    pairs: float
    caught: float | None
    prompt: float
    false_incidents: int


@dataclass(frozen=True)
class InjectionResult:
    """The default detector's result on one injection. The field names are keys of `oddhost experiment --json`.

    Attributes
    ----------
    subtypes : tuple of str
        The injected faults.
    kind : {"strong", "faint", "pair"}
        The kind of injection.
    first_alarm : int or None
        The position of the first record in alarm, where 1 is the fault's first record. None if there was no alarm.
    in_alarm : float
        The fraction of the fault's records in alarm.
    type_named, subtype_named : str or None
        The incident's fault name without verdicts, and after the verdicts of the training campaign.
    type_is_right, subtype_is_right : bool
        Whether each of those names matches an injected fault.
    """

    subtypes: tuple[str, ...]
    kind: InjectionKind
    first_alarm: int | None
    in_alarm: float
    type_named: str | None
    subtype_named: str | None
    type_is_right: bool
    subtype_is_right: bool


def compare_detectors(training: CampaignDataset, test: CampaignDataset) -> Iterator[DetectorResult]:
    """Yield the figures on `test` of each online detector, without and with verdicts, and then of each C-SVM."""
    for name, factory in _DETECTOR_FACTORIES.items():
        for taught_by, operator in (("nobody", None), ("an operator", _OPERATOR)):
            yield _summarize_history(name, taught_by, _run_backtest(factory, test, operator), test)
    for name, history in _run_classifiers(training, test):
        yield _summarize_history(f"C-SVM on {name}", "the training campaign", history, test)


def evaluate_injections(training: CampaignDataset, test: CampaignDataset) -> list[InjectionResult]:
    """Return the default detector's result on each injection of `test`.

    Subtypes are learned on `training`, whose host name differs, so only the fault names transfer to `test`.
    """
    trained_monitor = Monitor()
    _run_backtest(lambda: trained_monitor, training, _OPERATOR)
    history = _run_backtest(Monitor, test)
    types, subtypes = _get_fault_names(history), _get_fault_names(_run_backtest(lambda: trained_monitor, test))
    ordered = sorted(test.injections, key=lambda item: (item.kind == "pair", item.subtypes, item.kind == "faint"))
    return [
        InjectionResult(
            subtypes=injection.subtypes,
            kind=injection.kind,
            first_alarm=_find_first_alarm(history, injection),
            in_alarm=_compute_alarm_fraction(history, injection),
            type_named=types.get(injection.label),
            subtype_named=subtypes.get(injection.label),
            type_is_right=types.get(injection.label) in injection.types,
            subtype_is_right=subtypes.get(injection.label) in injection.subtypes,
        )
        for injection in ordered
    ]


def _run_backtest(
    factory: Callable[[], Detector], dataset: CampaignDataset, operator: Operator | None = None
) -> HostHistory:
    result = backtest(factory, dataset.records, dataset.labels, since=dataset.evaluation_start, operator=operator)
    return result.histories[0]


def _run_classifiers(training: CampaignDataset, test: CampaignDataset) -> Iterator[tuple[str, HostHistory]]:
    """Apply the article's method with each extractor: fit a C-SVM to `training`, and classify the records of `test`."""
    metric_names = [name for name in training.records.columns[2:] if name in test.records.columns]
    training_rows, training_history = _prepare_rows(training, metric_names)
    test_rows, test_history = _prepare_rows(test, metric_names)
    extractors = {"raw metrics": "passthrough", **build_extractors(_CLUSTER_COUNT, _FEATURE_COUNT, 0)}
    for name, extractor in extractors.items():
        steps = SimpleImputer(strategy="median"), VarianceThreshold(), StandardScaler(), extractor
        model = make_pipeline(*steps, SVM(class_weight="balanced"))
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # a small cluster, or an empty column
            scores = model.fit(training_rows, training_history.get_ground_truth()).decision_function(test_rows)
        yield name, HostHistory(test_history.host, test_history.times_us, scores, scores > 0, test_history.labels, ())


def _prepare_rows(dataset: CampaignDataset, metric_names: list[str]) -> tuple[Float64Array, HostHistory]:
    """Return the rows after the warm-up, and a history of them that has labels but no scores.

    Each metric's warm-up median is subtracted, because levels such as the page cache size differ between campaigns.
    """
    is_evaluated = pl.col("time") >= dataset.evaluation_start
    warm_up, records = dataset.records.filter(~is_evaluated), dataset.records.filter(is_evaluated)
    times_us, zeros = records["time"].to_physical().to_numpy(), np.zeros(len(records))
    history = HostHistory(records["host"][0], times_us, zeros, zeros > 0, dataset.labels, ())
    return np.column_stack([(records[name] - warm_up[name].median()).to_numpy() for name in metric_names]), history


def _summarize_history(detector: str, taught_by: str, history: HostHistory, dataset: CampaignDataset) -> DetectorResult:
    def compute_sensitivity(kind: InjectionKind) -> float:
        return fmean(_compute_alarm_fraction(history, item) for item in dataset.injections if item.kind == kind)

    figures = figures_of([history])
    first_alarms = [_find_first_alarm(history, injection) for injection in dataset.injections]
    return DetectorResult(
        detector=detector,
        taught_by=taught_by,
        sensitivity=figures.sensitivity,
        specificity=figures.specificity,
        score_sensitivity=figures.score_sensitivity,
        strong=compute_sensitivity("strong"),
        faint=compute_sensitivity("faint"),
        pairs=compute_sensitivity("pair"),
        caught=figures.caught,
        prompt=fmean(position is not None and position <= MAX_PROMPT_RECORDS for position in first_alarms),
        false_incidents=figures.false_incidents,
    )


def _get_fault_names(history: HostHistory) -> dict[Label, str | None]:
    return {label: incident.fault for label, incident in history.detections}


def _compute_alarm_fraction(history: HostHistory, injection: RecordedInjection) -> float:
    return float(history.alarms[history.get_label_rows(injection.label)].mean())


def _find_first_alarm(history: HostHistory, injection: RecordedInjection) -> int | None:
    alarms = history.alarms[history.get_label_rows(injection.label)]
    return int(alarms.argmax()) + 1 if alarms.any() else None
