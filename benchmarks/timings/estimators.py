"""Time each estimator with its default parameters: `fit`, then `predict` or `transform` on the same rows."""

from collections.abc import Callable, Iterator
from functools import partial
from inspect import signature
from pathlib import Path

import numpy as np
from sklearn.svm import SVC, OneClassSVM

from benchmarks.timings.measurement import CaseResult, time_fastest_run
from oddhost import estimators

SIZES = (370, 3_700, 37_000)
CASES = {f"estimator {name}": name for name in estimators.__all__}
_COLUMN_COUNT = 17
_LABEL_STRIDE = 5
_SEMI_SUPERVISED_CLASSIFIERS = ("HomogeneousClusterLabeling", "SubspaceRegularization")
_PEER_FACTORIES = {"SVM": SVC, "SVDD": lambda: OneClassSVM(nu=estimators.SVDD().nu)}


def generate_rows(row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return correlated, heavy-tailed rows, and the mask of the one in nine that is an anomaly."""
    rng, is_anomaly = np.random.default_rng(11), np.arange(row_count) % 9 == 4
    mixing, shift = rng.normal(size=(6, _COLUMN_COUNT)), rng.normal(0, 2, _COLUMN_COUNT)
    rows = rng.standard_t(6, (row_count, 6)) @ mixing + rng.normal(size=(row_count, _COLUMN_COUNT))
    rows[is_anomaly] += shift
    return (rows - rows.mean(axis=0)) / rows.std(axis=0), is_anomaly


def _fit_and_apply(factory: Callable, rows: np.ndarray, is_anomaly: np.ndarray) -> None:
    model, is_labelled = factory(), np.arange(len(rows)) % _LABEL_STRIDE == 0
    if "labels" in signature(model.fit).parameters:
        model.fit(rows, labels=np.where(is_anomaly, -1, 1) * is_labelled)
    elif type(model).__name__ in _SEMI_SUPERVISED_CLASSIFIERS:
        model.fit(rows, np.where(is_labelled, is_anomaly, -1))
    else:
        model.fit(rows, is_anomaly.astype(int))
    if method := getattr(model, "predict", None) or getattr(model, "transform", None):
        method(rows)


def measure_cases(case_names: list[str], size: int, directory: Path) -> Iterator[tuple[str, CaseResult]]:
    data = generate_rows(size)
    for case_name in case_names:
        name = CASES[case_name]
        run_case = partial(_fit_and_apply, getattr(estimators, name), *data)
        if size == SIZES[0]:
            run_case()  # Loads the compiled code.
        peer = ()
        if name in _PEER_FACTORIES:
            peer = "scikit-learn", time_fastest_run(partial(_fit_and_apply, _PEER_FACTORIES[name], *data))
        yield case_name, CaseResult(f"{size:,} rows x {_COLUMN_COUNT}", time_fastest_run(run_case), *peer)
